// The before-and-after loop of an event, and its two still close-ups.

import { formatDuration, formatTime, getEventPath, loadImage } from "./elements.js";
import { createBox, createElement, getElement, setText } from "./shared.js";
import { Viewer, drawCloseUp } from "./viewer.js";

const BEFORE_COUNT = 8; // frames in the loop, besides the alert's
const AFTER_COUNT = 11;
const OVERVIEW_SIDE = 320; // px
const FRAME_MILLISECONDS = 220;
const TIMEOUT_MILLISECONDS = 60000; // for one frame
const END_MILLISECONDS = 900; // for the first and the last frame

const viewer = new Viewer(getElement("loop"));
const slider = getElement("position");

let event = null;
let frames = []; // the event's frames that are in the loop
let images = new Map(); // by frame time
let abortController = null;
let timer = null;
let isPlaying = true;

const getAlertIndex = () => Math.max(0, frames.findLastIndex(({ time }) => time <= event.start));

/** Return at most `count` evenly spaced `items`, with the first and the last. */
function sampleEvenly(items, count) {
  if (items.length <= count) return items;
  return Array.from({ length: count }, (_, index) => items[Math.round((index * (items.length - 1)) / (count - 1))]);
}

/** Return `box` enlarged by `fraction` of its longer side, and by at least `minMargin` pixels. */
export function padBox([x1, y1, x2, y2], fraction, minMargin = 0) {
  const margin = Math.max(fraction * Math.max(x2 - x1, y2 - y1), minMargin);
  return [x1 - margin, y1 - margin, x2 + margin, y2 + margin];
}

function describeFrame({ time }) {
  if (time === event.start) return "At the alert";
  return `${formatDuration(time - event.start)} ${time < event.start ? "before" : "after"}`;
}

/** Show `newEvent`, or the new frames of the current one. Resolves once the alert's frame has loaded or failed to. */
export async function loadFrames(newEvent) {
  const isNew = newEvent.id !== event?.id;
  const filterFrames = (sign) => newEvent.frames.filter(({ time }) => Math.sign(time - newEvent.start) === sign);
  event = newEvent;
  frames = [...sampleEvenly(filterFrames(-1), BEFORE_COUNT), ...filterFrames(0), ...sampleEvenly(filterFrames(1), AFTER_COUNT)];
  images = new Map(isNew ? [] : [...images].filter(([time]) => frames.some((frame) => frame.time === time)));
  slider.max = frames.length - 1;
  drawScores();
  if (isNew) {
    slider.value = getAlertIndex();
    Object.assign(getElement("loop-frame"), { width: event.width, height: event.height }); // this also clears it
    viewer.setImageSize(event.width, event.height);
    viewer.showBox(event.box);
    drawImages();
    setPlaying(!matchMedia("(prefers-reduced-motion: reduce)").matches);
  }
  if (abortController && !isNew) return; // the download in progress takes up the new frames
  abortController?.abort();
  const { signal } = (abortController = new AbortController());
  await new Promise((resolve) => downloadFrames(signal, resolve).finally(resolve));
}

// One at a time and the most useful first, so that a slow connection stays free for polling and verdicts.
async function downloadFrames(signal, onProgress) {
  const findMissing = () => [frames[getAlertIndex()], frames[0], frames.at(-1), ...frames].find((frame) => frame && !images.has(frame.time));
  try {
    for (let frame; (frame = findMissing()); onProgress()) {
      const path = `${getEventPath(event.id)}/frame?time=${frame.time}`;
      const image = await loadImage(path, new Image(), AbortSignal.any([signal, AbortSignal.timeout(TIMEOUT_MILLISECONDS)]));
      if (signal.aborted) return;
      images.set(frame.time, image);
      drawImages();
    }
  } catch (error) {
    if (!signal.aborted && !images.size) setText("loop-caption", error.message); // the next poll tries again
  } finally {
    if (!signal.aborted) abortController = null;
  }
}

export function unloadFrames() {
  abortController?.abort();
  clearTimeout(timer);
  [event, frames, images, abortController] = [null, [], new Map(), null];
}

function drawScores() {
  const bars = frames.map(({ time, detections }) => {
    const bar = createElement("span", { className: time === event.start ? "alert" : "" });
    bar.style.height = `${100 * Math.max(0, ...detections.map(({ score }) => score))}%`;
    return bar;
  });
  getElement("scores").replaceChildren(...bars);
}

/** Draw the whole frame with a ring around the event, which shows where the close-up is. */
function drawOverview() {
  const canvas = getElement("overview");
  const image = images.get(frames[getAlertIndex()]?.time);
  canvas.hidden = !image;
  if (!image) return;
  const scale = OVERVIEW_SIDE / Math.max(event.width, event.height);
  const context = Object.assign(canvas, { width: scale * event.width, height: scale * event.height }).getContext("2d");
  const [x1, y1, x2, y2] = event.box.map((edge) => scale * edge);
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  context.arc((x1 + x2) / 2, (y1 + y2) / 2, Math.max(Math.hypot(x2 - x1, y2 - y1) / 2, OVERVIEW_SIDE / 16), 0, 2 * Math.PI);
  Object.assign(context, { strokeStyle: "#ff3b30", lineWidth: OVERVIEW_SIDE / 50 }).stroke();
}

function drawImages() {
  drawFrame();
  drawOverview();
  for (const [id, frame] of [["before", frames[0]], ["after", frames.at(-1)]]) {
    const [canvas, caption] = getElement(id).children;
    const image = images.get(frame?.time);
    if (image) drawCloseUp(canvas, image, padBox(event.box, 0.4, 16));
    else canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
    caption.textContent = frame ? describeFrame(frame) : "";
  }
}

function drawFrame() {
  const frame = frames[slider.valueAsNumber];
  const image = images.get(frame?.time);
  if (image) getElement("loop-frame").getContext("2d").drawImage(image, 0, 0, event.width, event.height);
  else if (images.size) return; // the previous frame stays, with its own caption
  // Boxes are padded, so that they do not cover the plume's edge. A frame without a detection gets
  // the alert's box, dashed, which shows where to look.
  const boxes = image ? frame.detections.map(({ label, box }) => createBox(label, padBox(box, 0.1))) : [];
  getElement("loop-boxes").replaceChildren(...(boxes.length ? boxes : [createBox("reference", padBox(event.box, 0.1))]));
  setText("loop-caption", image ? `${describeFrame(frame)} · ${formatTime(frame.time)}` : frame ? "Loading…" : "No frames are stored");
  slider.ariaValueText = getElement("loop-caption").textContent;
}

function scheduleNextFrame(milliseconds) {
  timer = setTimeout(() => {
    const loadedIndices = [...frames.keys()].filter((index) => images.has(frames[index].time));
    slider.value = loadedIndices.find((index) => index > slider.valueAsNumber) ?? loadedIndices[0] ?? slider.value;
    if (images.size && !document.hidden) drawFrame();
    scheduleNextFrame([0, frames.length - 1].includes(slider.valueAsNumber) ? END_MILLISECONDS : FRAME_MILLISECONDS);
  }, milliseconds);
}

export function setPlaying(value = !isPlaying) {
  clearTimeout(timer);
  isPlaying = value;
  getElement("play").textContent = isPlaying ? "Pause" : "Play";
  if (isPlaying) scheduleNextFrame(END_MILLISECONDS);
}

function showFrame(index) {
  setPlaying(false);
  slider.value = index;
  drawFrame();
}

export const stepFrame = (step) => showFrame(slider.valueAsNumber + step);

getElement("close-up").onclick = () => viewer.showBox(event.box);
slider.oninput = () => stepFrame(0);
getElement("play").onclick = () => setPlaying();
getElement("before").onclick = () => showFrame(0);
getElement("after").onclick = () => showFrame(frames.length - 1);
getElement("show-boxes").onchange = ({ target }) => getElement("loop-boxes").toggleAttribute("hidden", !target.checked);
