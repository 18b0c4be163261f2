// The console's entry point: polling, alarms, navigation and keyboard shortcuts.

import { notifyChange, undoLastChange } from "./actions.js";
import { playAlarm } from "./alarm.js";
import { describeWatcherOutage, drawCameras } from "./cameras.js";
import { formatCount, formatTime, getServerTime, updateAges } from "./elements.js";
import { EVENT_SHORTCUTS, getSelectedEvent, loadEvent } from "./event.js";
import { drawHistory, drawQueue, listEventIds } from "./lists.js";
import { drawMutes } from "./mutes.js";
import { setPlaying, stepFrame } from "./player.js";
import { getRoute, replaceRoute } from "./route.js";
import { capitalize, clamp, fetchJson, forgetToken, getElement, handleUnlockForm, hasToken, setText } from "./shared.js";

const POLL_MILLISECONDS = 2000;
const TIMEOUT_MILLISECONDS = 5000;
const REMINDER_MILLISECONDS = 30000; // between alarms, while an event is open or an outage lasts

const wideScreen = matchMedia("(min-width: 56rem)"); // the list and the event are side by side
const knownEventIds = new Set();

let status = null; // the latest response of api/status
let pollError = null;
let pollCount = 0;
let pollTimer = null;
let eventError = "";
let previousOutage = "";
let previousDeadCount = 0; // of cameras
let lastAlarmTime = 0;

const getFirstEvent = () => status.open[0] ?? status.acknowledged[0] ?? status.fires[0];

async function pollStatus() {
  const pollIndex = ++pollCount;
  clearTimeout(pollTimer);
  const result = await fetchJson("api/status", { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) }).catch((error) => error);
  if (pollIndex !== pollCount) return;
  pollError = result instanceof Error ? result : null;
  if (pollError?.status !== 401) pollTimer = setTimeout(pollStatus, POLL_MILLISECONDS);
  const hasNewEvent = !pollError && recordOpenEvents(result);
  if (!pollError) status = result;
  updateAges(pollError ? null : status.time);
  drawHealth();
  soundAlarm(hasNewEvent);
  if (!pollError) drawPage();
}

/** Return whether an event has opened. One that moves up into a full list is not new. */
function recordOpenEvents({ open, open_count: openCount }) {
  const wasTruncated = status && status.open_count > status.open.length;
  const isNew = ({ id, start }) => !knownEventIds.has(id) && (!wasTruncated || start > status.open.at(-1).start);
  const hasNewEvent = open.some(isNew) || (wasTruncated && openCount > status.open_count);
  for (const { id } of open) knownEventIds.add(id);
  return hasNewEvent;
}

function describeOutage() {
  if (!pollError) return describeWatcherOutage(status);
  if (pollError.status === 401) return status ? "The token is no longer valid. New events will not appear." : "";
  const cause = pollError.status ? `The console cannot read its events (${pollError.message})` : "No connection to the console";
  return `${cause}${status ? ` since ${formatTime(status.time)}` : ""}. New events will not appear.`;
}

function drawHealth() {
  const isLocked = pollError?.status === 401;
  const outage = describeOutage();
  setText("outage", outage);
  setText("token-error", isLocked && pollError.message);
  setText("connection", isLocked ? "Locked" : pollError ? "Offline" : "Online");
  setText("alerts-count", status?.open_count && status.open_count.toLocaleString());
  getElement("connection").className = pollError ? "offline" : "live";
  getElement("main").hidden = getElement("tabs").hidden = isLocked || !status;
  document.body.classList.toggle("stale", Boolean(pollError));
  document.title = `${status?.open_count ? `(${status.open_count}) ` : ""}${pollError ? "OFFLINE · " : outage ? "NOT WATCHING · " : ""}Fire Lookout`;
  if (status) drawPlaceholder();
}

function soundAlarm(hasNewEvent) {
  const outage = describeOutage();
  // A watcher that was stopped on purpose, and a dead camera, sound once.
  const isOutageUrgent = outage && (pollError || status.watchers.some(({ state }) => state === "dead"));
  const isReminderDue = Date.now() - lastAlarmTime > REMINDER_MILLISECONDS;
  const isEventDue = hasNewEvent || (isReminderDue && !pollError && status.open_count > 0);
  const deadCount = status?.cameras.filter(({ state }) => state === "dead").length ?? 0;
  const isOutageDue = (outage && outage !== previousOutage) || deadCount > previousDeadCount || (isReminderDue && isOutageUrgent);
  [previousOutage, previousDeadCount] = [outage, deadCount];
  if (!isEventDue && !isOutageDue) return;
  lastAlarmTime = Date.now();
  playAlarm(isEventDue ? "event" : "outage");
}

function drawPlaceholder() {
  const { page, event } = getRoute();
  const watchedCount = status.cameras.filter(({ state }) => ["ok", "behind", "dark"].includes(state)).length;
  const hasEvents = page === "history" || getFirstEvent();
  const isIdle = !event && !hasEvents && !pollError;
  let texts = ["No open events", `${formatCount(watchedCount, "camera")} being watched. A new event appears here, with a sound.`];
  if (event) texts = eventError ? ["This event cannot be shown", eventError] : ["Loading…", ""];
  else if (hasEvents) texts = ["Select an event", "J and K move through the list."];
  else if (pollError) texts = ["Offline", "There may be events that this page has not received."];
  else if (!watchedCount) texts[1] = "No camera is being watched, so none will be raised.";
  setText("placeholder-title", texts[0]);
  setText("placeholder-text", texts[1]);
  getElement("placeholder").hidden = Boolean(getSelectedEvent()) || (!wideScreen.matches && !event && Boolean(hasEvents));
  getElement("placeholder").classList.toggle("all-clear", isIdle && watchedCount > 0 && !status.cameras.some(({ state }) => ["unwatched", "dead", "frozen"].includes(state)));
}

async function drawPage() {
  if (!status) return;
  const { page, event } = getRoute();
  if (!["alerts", "history", "cameras", "mutes"].includes(page)) return replaceRoute({ page: "" });
  const firstEvent = getFirstEvent();
  if (page === "alerts" && !event && firstEvent && wideScreen.matches) return replaceRoute({ event: firstEvent.id });
  const hasList = page === "alerts" || page === "history";
  for (const tab of getElement("tabs").children) tab.ariaCurrent = tab.dataset.page === page ? "page" : null;
  const visibility = { "events-page": hasList, queue: page === "alerts", history: page === "history", "cameras-page": page === "cameras", "mutes-page": page === "mutes" };
  for (const [id, isVisible] of Object.entries(visibility)) getElement(id).hidden = !isVisible;
  document.body.classList.toggle("has-event", Boolean(hasList && event));
  drawQueue(status);
  drawHistory(status.cameras);
  drawMutes(status.mutes);
  drawCameras(status);
  const loading = loadEvent(hasList && event ? event : undefined).then(() => "", describeEventError);
  drawPlaceholder();
  eventError = await loading;
  drawPlaceholder();
}

function describeEventError({ status: httpStatus, message }) {
  return httpStatus === 404 ? "It is not in the store. Old events are deleted." : capitalize(message);
}

function moveSelection(step) {
  const ids = listEventIds();
  if (getElement("events-page").hidden || !ids.length) return;
  replaceRoute({ event: ids[clamp(ids.indexOf(getRoute().event) + step, 0, ids.length - 1)] });
  document.querySelector(".event-list:not([hidden]) [aria-current='true']")?.scrollIntoView({ block: "nearest" });
}

/** Replace a dismissed event by the first one in the queue. */
function advanceQueue({ detail: dismissedId }) {
  const isOther = ({ id }) => id !== dismissedId;
  if (!status.open.every(isOther)) status.open_count--;
  Object.assign(status, { open: status.open.filter(isOther), acknowledged: status.acknowledged.filter(isOther) });
  const { page, event } = getRoute();
  if (page === "alerts" && event === dismissedId) replaceRoute({ event: status.open[0]?.id });
}

const SHORTCUTS = { ...EVENT_SHORTCUTS, u: undoLastChange, j: () => moveSelection(1), k: () => moveSelection(-1) };
const PLAYER_SHORTCUTS = { " ": () => setPlaying(), arrowleft: () => stepFrame(-1), arrowright: () => stepFrame(1) };

function handleKey(event) {
  const key = event.key?.toLowerCase();
  const isTyping = event.target.matches("select, input:not([type='range'], [type='checkbox'])");
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  const isNativeKey = event.target.matches(key === " " ? "button, input" : "input");
  const handler = SHORTCUTS[key] ?? (getSelectedEvent() && !isNativeKey && PLAYER_SHORTCUTS[key]);
  if (!handler) return;
  event.preventDefault();
  if (!event.repeat || !(key in EVENT_SHORTCUTS || key === "u")) handler();
}

addEventListener("hashchange", () => {
  eventError = "";
  if (!wideScreen.matches && getRoute().event !== getSelectedEvent()?.id) scrollTo(0, 0);
  drawPage();
});
addEventListener("storechange", pollStatus);
addEventListener("eventdismissed", advanceQueue);
for (const type of ["online", "offline"]) addEventListener(type, pollStatus);
wideScreen.onchange = drawPage;
document.addEventListener("keydown", handleKey);
document.addEventListener("visibilitychange", () => {
  if (document.hidden || !status) return;
  // A phone suspends a hidden page, which must not look live with the state from before.
  if (getServerTime() - status.time > (POLL_MILLISECONDS + TIMEOUT_MILLISECONDS) / 1000) {
    pollError ??= new Error("suspended");
    drawHealth();
  }
  notifyChange();
});
new ResizeObserver(() => document.body.style.setProperty("--top-height", `${getElement("top").offsetHeight}px`)).observe(getElement("top"));

getElement("open-settings").onclick = () => {
  getElement("forget-token").hidden = !hasToken();
  getElement("settings").showModal();
};
getElement("forget-token").onclick = () => {
  forgetToken();
  location.reload();
};
handleUnlockForm(pollStatus);
pollStatus();
