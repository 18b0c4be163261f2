// The cameras and their watchers, and the warnings about them.

import { recordChange, runAction } from "./actions.js";
import { createAge, createBadge, formatCamera, formatCount, formatTime, setLazyImage, updateList } from "./elements.js";
import { createMuteBoxes, createOverlay, openMuteDialog } from "./mutes.js";
import { capitalize, createElement, getElement, sendRequest, setText } from "./shared.js";

const MAX_LISTED_NAMES = 3;
// The label and tone of each camera state, the most urgent first.
const CAMERA_STATES = {
  unwatched: ["Not watched", "danger"],
  dead: ["No frames", "danger"],
  frozen: ["Frozen", "warning"],
  behind: ["Behind", "warning"],
  dark: ["Dark", "neutral"],
  ok: ["Watching", "ok"],
  recording: ["Recording", "neutral"],
};
const WATCHER_STATES = { alive: ["Running", "ok"], stopped: ["Stopped", "warning"], dead: ["Not responding", "danger"] };

const describeState = ({ state }) => CAMERA_STATES[state] ?? [capitalize(state), "warning"];
const isFailing = (camera) => ["danger", "warning"].includes(describeState(camera)[1]);
const getViewPath = ({ camera, view_key }) => `api/view-image?${new URLSearchParams({ camera, view_key })}`;

function joinNames(names) {
  const omittedCount = names.length - MAX_LISTED_NAMES;
  return names.slice(0, MAX_LISTED_NAMES).join(", ") + (omittedCount > 0 ? ` and ${omittedCount} more` : "");
}

/** Return a sentence about the watchers that have died or were stopped, or "" if there are none. */
export function describeWatcherOutage({ watchers }) {
  const failed = watchers.filter(({ state }) => state !== "alive");
  if (!failed.length) return "";
  const [{ host, state, report_time: reportTime }] = failed;
  const time = formatTime(reportTime);
  const cause = state === "dead" ? `The watcher on ${host} has not responded since ${time}` : `The watcher on ${host} was stopped at ${time}`;
  return `${failed.length > 1 ? `${failed.length} watchers are down` : cause}. Not watched: ${joinNames(failed.flatMap(({ cameras }) => cameras))}.`;
}

function describeCameraFailures({ cameras, watchers }) {
  if (!watchers.length) return "No live camera is being watched";
  const failing = cameras.filter((camera) => isFailing(camera) && camera.state !== "unwatched");
  const groups = [...Map.groupBy(failing, (camera) => describeState(camera)[0])];
  return groups.map(([label, group]) => `${label}: ${joinNames(group.map(({ name }) => name))}`).join(" · ");
}

function createViewButton(view) {
  const properties = { type: "button", className: "framed", ariaLabel: `Mute a place on ${formatCamera(view)}` };
  const button = createElement("button", properties, createElement("img", { alt: "" }), createOverlay(), createElement("span", { className: "caption" }));
  button.append(createElement("span", { className: "caption hint" }, "Mute a place"));
  button.onclick = () => openMuteDialog(view, getViewPath(view));
  return button;
}

function updateViewButton({ children: [image, overlay, caption] }, view) {
  setLazyImage(image, `${getViewPath(view)}&reduced=true&time=${view.time}`);
  overlay.replaceChildren(...createMuteBoxes(view));
  caption.replaceChildren(view.view ? `${view.view} · ` : "", createAge(view.time));
}

function createCameraCard(camera) {
  const removeCamera = async () => {
    await sendRequest(`api/cameras?${new URLSearchParams({ name: camera.name })}`, { method: "DELETE" });
    recordChange(`${camera.name}: removed from the list; its events are kept`);
  };
  const historyLink = createElement("a", { href: `#${new URLSearchParams({ page: "history", camera: camera.name })}` }, "History");
  const isRemovable = ["unwatched", "recording"].includes(camera.state);
  return createElement(
    "li",
    { className: `card ${camera.state}` },
    createElement("div", { className: "views" }),
    createElement("div", { className: "row" }, createElement("h2", {}, camera.name), createBadge(...describeState(camera))),
    createElement("p", { className: "reason secondary" }),
    createElement("div", { className: "row" }, createElement("span", { className: "rate" }), historyLink),
    isRemovable && createElement("button", { type: "button", className: "link", onclick: () => runAction(removeCamera) }, "Remove from the list"),
  );
}

function updateCameraCard(card, { views, reason, false_alerts_per_day: rate }) {
  const sortedViews = views.toSorted((first, second) => first.view_key.localeCompare(second.view_key));
  updateList(card.querySelector(".views"), sortedViews, (view) => view.view_key, createViewButton, updateViewButton);
  card.querySelector(".reason").textContent = capitalize(reason);
  card.querySelector(".rate").textContent = `${rate.toFixed(1)} false alerts a day`;
}

function createWatcherRow({ host, model, state, cameras }) {
  const details = createElement("small", {}, `${formatCount(cameras.length, "camera")} · ${model} · last report `, createElement("span"));
  const text = createElement("span", {}, createElement("b", {}, `Watcher on ${host}`), details);
  return createElement("li", { className: "row" }, text, createBadge(...WATCHER_STATES[state]));
}

export function drawCameras(status) {
  const { cameras, watchers } = status;
  const getRank = ({ state }) => Object.keys(CAMERA_STATES).indexOf(state);
  const sortedCameras = cameras.toSorted((first, second) => getRank(first) - getRank(second));
  updateList(getElement("cameras"), sortedCameras, ({ name, state }) => [name, state], createCameraCard, updateCameraCard);
  const updateWatcherRow = (row, watcher) => row.querySelector("small span").replaceChildren(createAge(watcher.report_time));
  updateList(getElement("watchers"), watchers, (watcher) => ({ ...watcher, report_time: 0 }), createWatcherRow, updateWatcherRow);
  getElement("watchers").hidden = !watchers.length;
  const failingCount = cameras.filter(isFailing).length;
  setText("cameras-count", failingCount && String(failingCount));
  setText("camera-warning", describeCameraFailures(status));
  setText("no-cameras", !cameras.length && "No camera has been watched yet. Start `lookout watch` in the console's directory.");
}
