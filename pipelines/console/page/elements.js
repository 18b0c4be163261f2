// Elements that several of the console's pages use: times, images, lists and badges.

import { capitalize, createElement, sendRequest } from "./shared.js";

const MIN_UNIX_TIME = 946684800; // 2000-01-01; a smaller time is an offset into a video
const DURATION_UNITS = [[172800, 86400, "days"], [7200, 3600, "h"], [60, 60, "min"], [0, 1, "s"]]; // from, size, name
const VERDICT_TONES = { fire: "danger", false: "neutral", expected: "warning" };

let clockOffset = 0; // the server's clock minus this device's, in seconds

export const getServerTime = () => Date.now() / 1000 + clockOffset;
export const formatCount = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
export const formatCamera = ({ camera, view }) => (view ? `${camera} · ${view}` : camera);
export const getEventPath = (id) => `api/events/${encodeURIComponent(id)}`;

export function formatDuration(seconds) {
  const [, size, name] = DURATION_UNITS.find(([from]) => Math.abs(seconds) >= from);
  return `${Math.round(Math.abs(seconds) / size)}\u00a0${name}`;
}

/** Format a Unix time in this device's time zone, without the date if it is today's. */
export function formatTime(time) {
  if (time < MIN_UNIX_TIME) return `${formatDuration(time)} into the recording`;
  const date = new Date(1000 * time);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "short" });
}

function formatAge(time) {
  const age = getServerTime() - time;
  return age < 86400 ? `${formatDuration(Math.max(age, 0))} ago` : formatTime(time);
}

/** Create an element such as "5 min ago", which `updateAges` keeps current. */
export function createAge(time) {
  return createElement("time", { unixTime: time, title: formatTime(time) }, formatAge(time));
}

export function updateAges(serverTime) {
  if (serverTime) clockOffset = serverTime - Date.now() / 1000;
  for (const element of document.querySelectorAll("time")) element.textContent = formatAge(element.unixTime);
}

export const createBadge = (text, tone) => createElement("span", { className: `badge tone-${tone}` }, text);

export function createEventBadge(event) {
  if (event.verdict) return createBadge(capitalize(event.verdict), VERDICT_TONES[event.verdict]);
  return event.is_open ? createBadge("Open", "danger solid") : createBadge("Seen", "ok");
}

/** Load `path` into `image`. An <img> cannot send the token itself. */
export async function loadImage(path, image = new Image(), signal = undefined) {
  const url = URL.createObjectURL(await (await sendRequest(path, { signal })).blob());
  try {
    await new Promise((resolve, reject) => {
      Object.assign(image, { onload: resolve, onerror: () => reject(new Error("The image is damaged.")), src: url });
    });
  } finally {
    URL.revokeObjectURL(url);
  }
  return image;
}

const imageObserver = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    imageObserver.unobserve(target);
    loadImage(target.lazyPath, target).catch((error) => {
      if (!error.status && target.isConnected) setTimeout(() => imageObserver.observe(target), 5000); // no response: retry
    });
  }
}, { rootMargin: "200px" });

/** Load `path` into `image` once it is on screen. Its previous content stays until then. */
export function setLazyImage(image, path) {
  if (image.lazyPath !== path) imageObserver.observe(image);
  image.lazyPath = path;
}

/**
 * Give `container` one child for each of `items`. An item keeps its element for as long as its key is the same, so that
 * polling disturbs neither focus, a tap in progress nor a loaded image.
 */
export function updateList(container, items, getKey, createItem, updateItem = () => {}) {
  const existing = new Map([...container.children].map((element) => [element.listKey, element]));
  const elements = items.map((item) => {
    const listKey = JSON.stringify(getKey(item));
    const element = existing.get(listKey) ?? Object.assign(createItem(item), { listKey });
    existing.delete(listKey);
    updateItem(element, item);
    return element;
  });
  for (const element of existing.values()) {
    for (const image of element.querySelectorAll("img")) imageObserver.unobserve(image);
    element.remove();
  }
  elements.forEach((element, index) => container.children[index] === element || container.insertBefore(element, container.children[index]));
}
