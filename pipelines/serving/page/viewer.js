// An image viewer that zooms by wheel, pinch, double click, buttons and keys, and pans by dragging.

import { clamp, createElement } from "./shared.js";

const MAX_SCALE = 12; // CSS pixels for each image pixel
const ZOOM_STEP = 1.6;
const BOX_MARGIN = 2.5; // a close-up's side, relative to its box
const MIN_CLOSE_UP_SIDE = 96; // image pixels
const PAN_KEYS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };

export class Viewer {
  #root;
  #content;
  #onChange;
  #size = [4, 3];
  #center = [2, 1.5]; // image pixels
  #zoom = 1; // relative to the scale at which the whole image fits
  #box = null; // the close-up to keep when the viewer is resized
  #pointers = new Map();

  /** `root` contains .viewer-content, whose children all cover the image. */
  constructor(root, onChange = () => {}) {
    this.#root = root;
    this.#content = root.querySelector(".viewer-content");
    this.#onChange = onChange;
    const createButton = (text, label, onclick) => createElement("button", { type: "button", ariaLabel: label, title: label, onclick }, text);
    const buttons = [
      createButton("−", "Zoom out", () => this.#zoomBy(1 / ZOOM_STEP)),
      createButton("+", "Zoom in", () => this.#zoomBy(ZOOM_STEP)),
      createButton("Fit", "Fit the whole image", () => this.showBox(null)),
    ];
    root.append(createElement("div", { className: "viewer-controls" }, ...buttons));
    for (const button of root.querySelectorAll("button")) button.onpointerdown = button.ondblclick = (event) => event.stopPropagation();
    root.onpointerdown = (event) => {
      root.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, this.#getOffset(event));
    };
    root.onpointerup = root.onpointercancel = (event) => this.#pointers.delete(event.pointerId);
    root.onpointermove = (event) => this.#handleDrag(event);
    root.ondblclick = (event) => this.#zoomBy(ZOOM_STEP ** 2, this.#getOffset(event));
    root.onkeydown = (event) => this.#handleKey(event);
    root.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    new ResizeObserver(() => this.#render()).observe(root);
  }

  /** Set the image's width and height in pixels, and show all of it. */
  setImageSize(width, height) {
    this.#size = [width, height];
    this.#root.style.setProperty("--aspect", width / height);
    this.#content.querySelector("svg").setAttribute("viewBox", `0 0 ${width} ${height}`);
    this.showBox(null);
  }

  /** Show a close-up of `box`, [x1, y1, x2, y2] in image pixels, or the whole image if it is null. */
  showBox(box) {
    this.#box = box;
    this.#zoom = 1;
    this.#root.classList.remove("captures-touch");
    this.#render();
  }

  get #viewportSize() {
    return [this.#root.clientWidth, this.#root.clientHeight];
  }

  get #fitScale() {
    return Math.min(...this.#viewportSize.map((side, axis) => side / this.#size[axis]));
  }

  /** Return the pointer's position relative to the viewer's centre, in CSS pixels. */
  #getOffset({ clientX, clientY }) {
    const { left, top, width, height } = this.#root.getBoundingClientRect();
    return [clientX - left - width / 2, clientY - top - height / 2];
  }

  /** Multiply the zoom by `factor`, and move the image point at offset `from` to offset `to`. */
  #zoomBy(factor, from = [0, 0], to = from) {
    const zoom = clamp(this.#zoom * factor, 1, Math.max(MAX_SCALE / this.#fitScale, 2));
    this.#center = this.#center.map((value, axis) => value + (from[axis] / this.#zoom - to[axis] / zoom) / this.#fitScale);
    // One finger scrolls the page until the user zooms, so that an automatic close-up does not block scrolling.
    if (factor !== 1) this.#root.classList.toggle("captures-touch", zoom > 1);
    [this.#zoom, this.#box] = [zoom, null];
    this.#render();
  }

  #handleDrag(event) {
    const previous = this.#pointers.get(event.pointerId);
    if (!previous) return;
    const current = this.#getOffset(event);
    const other = [...this.#pointers.values()].find((offset) => offset !== previous);
    this.#pointers.set(event.pointerId, current);
    if (!other) return this.#zoomBy(1, previous, current);
    const getDistance = ([x, y]) => Math.hypot(x - other[0], y - other[1]) || 1;
    const getMidpoint = (offset) => offset.map((value, axis) => (value + other[axis]) / 2);
    this.#zoomBy(getDistance(current) / getDistance(previous), getMidpoint(previous), getMidpoint(current));
  }

  #handleWheel(event) {
    if (this.#zoom === 1 && event.deltaY >= 0) return; // the page scrolls
    event.preventDefault();
    this.#zoomBy(ZOOM_STEP ** (clamp(-event.deltaY, -100, 100) / 150), this.#getOffset(event));
  }

  #handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in PAN_KEYS) this.#zoomBy(1, [0, 0], PAN_KEYS[event.key].map((direction) => 60 * direction));
    else if ("+=-".includes(event.key)) this.#zoomBy(event.key === "-" ? 1 / ZOOM_STEP : ZOOM_STEP);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  #render() {
    const viewport = this.#viewportSize;
    if (!this.#fitScale) return; // hidden
    if (this.#box) {
      const sides = [0, 1].map((axis) => Math.max(BOX_MARGIN * (this.#box[axis + 2] - this.#box[axis]), MIN_CLOSE_UP_SIDE));
      this.#center = [0, 1].map((axis) => (this.#box[axis] + this.#box[axis + 2]) / 2);
      this.#zoom = Math.max(1, Math.min(...sides.map((side, axis) => viewport[axis] / side)) / this.#fitScale);
    }
    const scale = this.#zoom * this.#fitScale;
    this.#center = this.#center.map((value, axis) => {
      const margin = Math.min(viewport[axis] / scale, this.#size[axis]) / 2;
      return clamp(value, margin, this.#size[axis] - margin);
    });
    const [left, top] = this.#center.map((value, axis) => `${viewport[axis] / 2 - value * scale}px`);
    const [width, height] = this.#size.map((side) => `${side * scale}px`);
    Object.assign(this.#content.style, { left, top, width, height });
    this.#root.classList.toggle("zoomed", this.#zoom > 1);
    this.#onChange();
  }
}

/** Fill `canvas` with a close-up of `box`, which is in pixels of `image`. */
export function drawCloseUp(canvas, image, [x1, y1, x2, y2]) {
  const computeScale = (width, height) => Math.max(width / canvas.width, height / canvas.height);
  const scale = Math.min(1.5 * computeScale(x2 - x1, y2 - y1), computeScale(image.naturalWidth, image.naturalHeight));
  const [width, height] = [scale * canvas.width, scale * canvas.height];
  const computeOffset = (center, side, imageSide) =>
    side > imageSide ? (imageSide - side) / 2 : clamp(center - side / 2, 0, imageSide - side);
  const left = computeOffset((x1 + x2) / 2, width, image.naturalWidth);
  const top = computeOffset((y1 + y2) / 2, height, image.naturalHeight);
  canvas.getContext("2d").drawImage(image, left, top, width, height, 0, 0, canvas.width, canvas.height);
}
