// The list of mutes, and the dialog in which one is drawn.

import { getAuthor, recordChange, runAction } from "./actions.js";
import { createBadge, formatCamera, formatTime, loadImage, setLazyImage, updateList } from "./elements.js";
import { capitalize, clamp, createBox, createElement, createSvgElement, fetchJson, getElement, sendRequest, setText } from "./shared.js";

const MIN_SIDE = 0.005; // of the frame; a shorter drag is a tap

const dialog = getElement("mute-dialog");
const canvas = getElement("mute-canvas");

let mutes = [];
let draft = null; // the request that the dialog will send

/** Create an element that covers its parent's image, for boxes in fractions of the frame. */
export function createOverlay(...boxes) {
  const overlay = createSvgElement("svg", { class: "overlay", viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": true });
  overlay.append(...boxes);
  return overlay;
}

export function createMuteBoxes({ camera, view_key: viewKey }) {
  return mutes.filter((mute) => mute.camera === camera && mute.view_key === viewKey).map(({ box }) => createBox("muted", box));
}

const removeMute = ({ id }) => sendRequest(`api/mutes/${id}`, { method: "DELETE" });

function createMuteCard(mute) {
  const image = createElement("img", { alt: "The picture that the mute was drawn on" });
  setLazyImage(image, `api/mutes/${mute.id}/image`);
  const liftMute = async () => {
    await removeMute(mute);
    recordChange(`${mute.camera}: mute lifted`);
  };
  const expiry = mute.expiry_time === null ? createBadge("Until lifted", "warning") : createBadge(`Until ${formatTime(mute.expiry_time)}`, "neutral");
  return createElement(
    "li",
    { className: "card" },
    createElement("div", { className: "framed" }, image, createOverlay(createBox("muted", mute.box))),
    createElement("div", { className: "row" }, createElement("h2", {}, mute.camera), expiry),
    mute.note && createElement("p", {}, mute.note),
    createElement("p", { className: "secondary" }, `Muted ${formatTime(mute.created_time)}`, mute.author && `, by ${mute.author}`),
    createElement("button", { type: "button", onclick: () => runAction(liftMute) }, "Lift the mute"),
  );
}

export function drawMutes(newMutes) {
  mutes = newMutes;
  updateList(getElement("mutes"), mutes, ({ id }) => id, createMuteCard);
  setText("mutes-count", mutes.length && String(mutes.length));
  setText("no-mutes", !mutes.length && "Nothing is muted. Mute a place from an event, or from a picture under Cameras.");
}

/** Let the user draw a mute on the image at `imagePath`, for `view`, which has `camera` and `view_key`. */
export async function openMuteDialog(view, imagePath, { box = null, eventId = null } = {}) {
  const request = (draft = { camera: view.camera, view_key: view.view_key, box, event_id: eventId });
  getElement("mute-form").reset();
  setText("mute-title", `Mute a place on ${formatCamera(view)}`);
  setText("mute-error", "");
  canvas.replaceChildren();
  drawDraft();
  dialog.showModal();
  try {
    const image = await loadImage(imagePath, createElement("img", { alt: "The camera's picture", draggable: false }));
    if (request !== draft) return;
    canvas.style.setProperty("--aspect", image.naturalWidth / image.naturalHeight);
    canvas.replaceChildren(image, createOverlay());
    drawDraft();
  } catch (error) {
    setText("mute-error", capitalize(error.message));
  }
}

function drawDraft() {
  const { box } = draft;
  const percentage = box && 100 * (box[2] - box[0]) * (box[3] - box[1]);
  canvas.querySelector("svg")?.replaceChildren(...createMuteBoxes(draft), ...(box ? [createBox("muted draft", box)] : []));
  getElement("mute-area").textContent = box ? `${percentage < 1 ? "Under 1" : Math.round(percentage)}% of the picture` : "No box yet";
  getElement("confirm-mute").disabled = !box;
}

function getFraction({ clientX, clientY }) {
  const { left, top, width, height } = canvas.getBoundingClientRect();
  return [clamp((clientX - left) / width, 0, 1), clamp((clientY - top) / height, 0, 1)];
}

canvas.onpointerdown = (event) => {
  if (!canvas.children.length) return;
  const [startX, startY] = getFraction(event);
  canvas.setPointerCapture(event.pointerId);
  canvas.onpointermove = (movement) => {
    const [x, y] = getFraction(movement);
    if (movement.pointerId !== event.pointerId || Math.min(Math.abs(x - startX), Math.abs(y - startY)) < MIN_SIDE) return;
    draft.box = [Math.min(x, startX), Math.min(y, startY), Math.max(x, startX), Math.max(y, startY)];
    drawDraft();
  };
};
canvas.onpointerup = canvas.onpointercancel = () => (canvas.onpointermove = null);

getElement("cancel-mute").onclick = () => dialog.close();
getElement("mute-form").onsubmit = async (submission) => {
  submission.preventDefault();
  const json = { ...draft, seconds: Number(getElement("mute-seconds").value) || null, note: getElement("mute-note").value, author: getAuthor() };
  getElement("confirm-mute").disabled = true;
  try {
    const mute = await fetchJson("api/mutes", { method: "POST", json });
    dialog.close();
    recordChange(`${mute.camera}: place muted`, () => removeMute(mute));
  } catch (error) {
    setText("mute-error", `Not saved. ${capitalize(error.message)}`);
    drawDraft();
  }
};
