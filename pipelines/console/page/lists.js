// The two lists of events: the queue of those that need a person, and the history.

import { showToast } from "./actions.js";
import { createAge, createEventBadge, formatCamera, formatCount, getEventPath, setLazyImage, updateList } from "./elements.js";
import { buildLink, getRoute, replaceRoute } from "./route.js";
import { capitalize, createElement, fetchJson, getElement, sendRequest, setText } from "./shared.js";

const filterForm = getElement("filters");

let historyEvents = [];
let historyQuery = null; // the query string that `historyEvents` answers

function createRow(event) {
  const thumbnail = createElement("img", { alt: "" });
  setLazyImage(thumbnail, `${getEventPath(event.id)}/thumbnail`);
  const text = createElement(
    "span",
    {},
    createElement("b", { className: "truncate" }, formatCamera(event)),
    createElement("small", { className: "truncate" }, createAge(event.start)),
    createElement("small", { className: "truncate" }),
  );
  return createElement("li", { eventId: event.id }, createElement("a", { className: "item" }, thumbnail, text, createElement("span")));
}

function updateRow({ firstElementChild: link }, event) {
  Object.assign(link, { href: buildLink({ event: event.id }), ariaCurrent: event.id === getRoute().event });
  const { className, textContent } = createEventBadge(event);
  Object.assign(link.lastElementChild, { className, textContent });
  link.querySelector("small + small").textContent = event.note || `${capitalize(event.label)} ${event.score.toFixed(2)}`;
}

function drawRows(id, events) {
  updateList(getElement(id), events, (event) => event.id, createRow, updateRow);
}

export function drawQueue({ open, open_count: openCount, acknowledged, fires }) {
  const olderCount = openCount - open.length;
  getElement("queue").classList.toggle("empty", !open.length && !acknowledged.length && !fires.length);
  setText("open-heading", open.length && formatCount(openCount, "open event"));
  setText("open-overflow", olderCount > 0 && `${formatCount(olderCount, "older event")} will follow these.`);
  setText("acknowledged-heading", acknowledged.length && "Seen, without a verdict");
  setText("fire-heading", fires.length && "Fires in the last 24 hours");
  drawRows("open-events", open);
  drawRows("acknowledged-events", acknowledged);
  drawRows("fire-events", fires);
}

/** Return the ids of the events in the current page's list, from the top. */
export function listEventIds() {
  return [...getElement(getRoute().page === "history" ? "history" : "queue").querySelectorAll("li")].map(({ eventId }) => eventId);
}

/** Return the Unix time of local midnight, `dayOffset` days after `date`, which is YYYY-MM-DD. */
function getMidnight(date, dayOffset) {
  const midnight = new Date(`${date}T00:00`);
  return midnight.setDate(midnight.getDate() + dayOffset) / 1000;
}

function buildHistoryQuery() {
  const { camera, verdict, from, to } = getRoute();
  const filters = { camera, verdict, since: from && getMidnight(from, 0), until: to && getMidnight(to, 1) };
  return new URLSearchParams(Object.entries(filters).filter(([, value]) => value || value === 0)).toString();
}

async function loadHistoryPage() {
  const query = historyQuery;
  const previousEvents = historyEvents;
  const last = previousEvents.at(-1);
  const cursor = last ? `&${new URLSearchParams({ before_start: last.start, before_id: last.id })}` : "";
  const page = await fetchJson(`api/events?${query}${cursor}`).catch((error) => ({ error, events: [], has_more: true }));
  if (query !== historyQuery || previousEvents !== historyEvents) return;
  historyEvents = [...previousEvents, ...page.events];
  setText("history-message", page.error?.message ?? (!historyEvents.length && "No event matches."));
  setText("load-more", page.has_more && (page.error ? "Try again" : "Show older events"));
  drawRows("history-events", historyEvents);
}

/** Draw the history for the route's filters. It is read again when they change, and when the page is entered. */
export function drawHistory(cameras) {
  const route = getRoute();
  if (route.page !== "history") return void (historyQuery = null);
  const names = new Set(["", ...cameras.map(({ name }) => name), route.camera ?? ""]);
  updateList(filterForm.camera, [...names], (name) => name, (name) => new Option(name || "All", name));
  if (historyQuery !== buildHistoryQuery()) {
    for (const field of filterForm.elements) if (field !== document.activeElement) field.value = route[field.name] ?? "";
    [historyQuery, historyEvents] = [buildHistoryQuery(), []];
    setText("load-more", "");
    setText("history-message", "Loading…");
    loadHistoryPage();
  }
  drawRows("history-events", historyEvents);
}

async function downloadHistory({ target: button }) {
  button.disabled = true;
  try {
    const response = await sendRequest(`api/export/${button.value}?${historyQuery}`, { signal: null }); // no timeout
    const href = URL.createObjectURL(await response.blob());
    createElement("a", { href, download: `events.${button.value}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  } catch (error) {
    showToast(`Not downloaded. ${capitalize(error.message)}`, { isError: true });
  }
  button.disabled = false;
}

for (const button of getElement("export").children) button.onclick = downloadHistory;
filterForm.onchange = () => replaceRoute({ ...Object.fromEntries(new FormData(filterForm)), event: "" });
filterForm.onsubmit = (submission) => submission.preventDefault();
getElement("load-more").onclick = loadHistoryPage;
addEventListener("eventchange", ({ detail }) => Object.assign(historyEvents.find(({ id }) => id === detail.id) ?? {}, detail));
