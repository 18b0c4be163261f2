// The selected event: its facts, its acknowledgement and its verdict.

import { getAuthor, recordChange, runAction } from "./actions.js";
import { createAge, createEventBadge, formatCamera, formatDuration, formatTime, getEventPath } from "./elements.js";
import { openMuteDialog } from "./mutes.js";
import { loadFrames, padBox, unloadFrames } from "./player.js";
import { buildLink, getRoute, replaceRoute } from "./route.js";
import { capitalize, clamp, createElement, fetchJson, getElement, setText } from "./shared.js";

// The next event replaces a reviewed one under the same buttons, so a double tap would otherwise review it unseen.
const INPUT_DELAY_MILLISECONDS = 400;
const FRAME_WAIT_MILLISECONDS = 5000; // for the alert's frame, after which the buttons work without it
const MIN_MUTE_MARGIN = 0.015; // of the frame's width
const COMPASS_POINTS = ["N", "NE", "E", "SE", "S", "SW", "W", "NW"];

const verdictButtons = [...document.querySelectorAll("[data-verdict]")];

let event = null;
let requestCount = 0;
let firstValidRequest = 0; // an earlier one is for another event, or older than what is on screen
let requestedId;

export const getSelectedEvent = () => event;

/** Show the current state of the event `id`, or none if it is undefined. Throws if the request fails. */
export async function loadEvent(id) {
  const requestIndex = ++requestCount;
  if (id !== requestedId) {
    [event, requestedId, firstValidRequest] = [null, id, requestIndex];
    getElement("event").hidden = true;
    unloadFrames();
  }
  if (id === undefined) return;
  const response = await fetchJson(getEventPath(id)).catch((error) => {
    if (requestIndex >= firstValidRequest) throw error;
  });
  if (requestIndex < firstValidRequest) return;
  firstValidRequest = requestIndex;
  drawEvent(response);
}

function drawEvent(newEvent) {
  const previous = event;
  event = newEvent;
  getElement("event").hidden = false;
  getElement("back").href = buildLink({ event: "" });
  if (!previous) getElement("actions").inert = true;
  const timeout = new Promise((resolve) => setTimeout(resolve, FRAME_WAIT_MILLISECONDS));
  Promise.race([loadFrames(event), timeout]).then(() => {
    if (!previous) setTimeout(() => event?.id === newEvent.id && (getElement("actions").inert = false), INPUT_DELAY_MILLISECONDS);
  });
  if (JSON.stringify(previous) === JSON.stringify(event)) return;
  if (previous?.note !== event.note) getElement("note").value = event.note;
  setText("event-title", formatCamera(event));
  getElement("event-summary").replaceChildren(`${capitalize(event.label)}, `, createAge(event.start), event.is_ongoing ? " · still detected" : "");
  getElement("event-state").replaceChildren(createEventBadge(event));
  getElement("facts").replaceChildren(...listFacts().flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]));
  getElement("acknowledge").firstElementChild.textContent = event.acknowledged_time === null ? "Acknowledge" : "Seen";
  getElement("acknowledge").disabled = !event.is_open;
  getElement("acknowledge").classList.toggle("primary", event.is_open);
  for (const button of verdictButtons) button.ariaPressed = button.dataset.verdict === event.verdict;
  getElement("save-note").hidden = !event.verdict;
  getElement("note").placeholder = event.verdict ? "Note" : "Note, saved with the verdict";
}

function listFacts() {
  const { start, end, bearing, latitude, longitude, paired_event_id: pairedId } = event;
  const formatChange = (time, author) => formatTime(time) + (author && `, by ${author}`);
  const review = event.reviews.at(-1);
  return [
    ["Alert", `${formatTime(start)}, score ${event.score.toFixed(2)}`],
    ["Detected", end > start && `for ${formatDuration(end - start)}${event.is_ongoing ? " so far" : ""}`],
    ["Bearing", bearing !== null && `${Math.round(bearing) % 360}° ${COMPASS_POINTS[Math.round(bearing / 45) % 8]}`],
    ["Position", latitude !== null && `${latitude.toFixed(4)}, ${longitude.toFixed(4)}`],
    ["Also seen", pairedId && createElement("a", { href: buildLink({ event: pairedId }) }, "by another camera")],
    ["Seen", event.acknowledged_time !== null && formatChange(event.acknowledged_time, event.acknowledged_by)],
    ["Verdict", review && `${capitalize(review.verdict)}, ${formatChange(review.time, review.author)}`],
    ["Model", event.model],
  ].filter(([, value]) => value);
}

/** Send a change of the selected event, and return the changed event. `getUndoPath` gives the path that DELETE reverts. */
async function changeEvent(description, method, path, json, getUndoPath) {
  const { id } = event;
  const label = `${formatCamera(event)}: ${description}`;
  const changedEvent = await fetchJson(`${getEventPath(id)}/${path}`, { method, json: { ...json, author: getAuthor() } });
  dispatchEvent(new CustomEvent("eventchange", { detail: changedEvent }));
  if (event?.id === id) {
    firstValidRequest = requestCount + 1;
    drawEvent(changedEvent);
  }
  recordChange(label, async () => {
    const detail = await fetchJson(`${getEventPath(id)}/${getUndoPath(changedEvent)}`, { method: "DELETE" });
    dispatchEvent(new CustomEvent("eventchange", { detail }));
    replaceRoute({ event: id, page: getRoute().page === "history" ? "history" : "alerts" });
  });
  return changedEvent;
}

function acknowledgeEvent() {
  if (!event?.is_open || getElement("actions").inert) return;
  runAction(() => changeEvent("acknowledged", "PUT", "acknowledgement", {}, () => "acknowledgement"));
}

function reviewEvent(verdict) {
  const note = getElement("note").value;
  if (!event || getElement("actions").inert || (verdict === event.verdict && note === event.note)) return;
  const isFirstVerdict = !event.verdict;
  runAction(async () => {
    const description = verdict === event.verdict ? "note saved" : `marked ${verdict}`;
    const { id } = await changeEvent(description, "POST", "reviews", { verdict, note }, ({ reviews }) => `reviews/${reviews.at(-1).id}`);
    // A fire stays on screen, since the response to it needs its bearing and position.
    if (isFirstVerdict && verdict !== "fire") dispatchEvent(new CustomEvent("eventdismissed", { detail: id }));
  });
}

function muteEventRegion() {
  if (!event) return;
  // A detection that is more than half outside a mute still alerts, and boxes vary from frame to frame.
  const boxes = [event.box, ...event.frames.flatMap(({ detections }) => detections.map(({ box }) => box))];
  const bounds = [Math.min, Math.min, Math.max, Math.max].map((select, index) => select(...boxes.map((box) => box[index])));
  const box = padBox(bounds, 0.1, MIN_MUTE_MARGIN * event.width).map((value, index) => clamp(value / (index % 2 ? event.height : event.width), 0, 1));
  openMuteDialog(event, `${getEventPath(event.id)}/frame?time=${event.start}`, { box, eventId: event.id });
}

export const EVENT_SHORTCUTS = {
  a: acknowledgeEvent,
  f: () => reviewEvent("fire"),
  x: () => reviewEvent("false"),
  e: () => reviewEvent("expected"),
  m: muteEventRegion,
};

getElement("acknowledge").onclick = acknowledgeEvent;
getElement("mute-event").onclick = muteEventRegion;
for (const button of verdictButtons) button.onclick = () => reviewEvent(button.dataset.verdict);
getElement("note-form").onsubmit = (submission) => {
  submission.preventDefault();
  getElement("note").blur(); // so that the next key is a shortcut
  if (event.verdict) reviewEvent(event.verdict);
};
