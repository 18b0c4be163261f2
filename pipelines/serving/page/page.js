// The upload page. One request for each photo fetches every box down to MIN_THRESHOLD, so a slider needs no upload.

import { ConnectionError, capitalize, createBox, createElement, createSvgElement, fetchJson, getElement, handleUnlockForm, setText } from "./shared.js";
import { Viewer, drawCloseUp } from "./viewer.js";

const MAX_FILE_COUNT = 20;
const MIN_THRESHOLD = 0.01;
const PREVIEW_SIDE = 8192; // so that a close-up shows the photo's own pixels

const viewer = new Viewer(getElement("picture"), separateTags);

let card = null; // the response of /model
let uploads = []; // each has `file`, and later either `report` and `image`, or `error`
let selectedUpload = null;
let thresholdOverrides = {}; // by class
let abortController = null; // aborts the requests in progress

const getThreshold = (label) => thresholdOverrides[label] ?? (getElement("tiled").checked ? card.tile_thresholds : card.thresholds)[label];
const filterDetections = (report) => report.detections.filter(({ label, score }) => score >= getThreshold(label));

async function loadCard(signal) {
  card = await fetchJson("model", { signal });
  setText("serving", `Serving ${card.model}`);
  setText("limits", `. Up to ${MAX_FILE_COUNT} at a time, of ${card.max_bytes / 2 ** 20} MiB and ${card.max_pixels / 1e6} megapixels each.`);
  const demo = card.demo ? "This is a demo model, trained on generated scenes. Do not rely on it for real photos." : "";
  setText("caution", card.problem ? `An earlier model is answering, as ${card.problem}` : demo);
  const hasMask = card.mask_classes.length > 0;
  if (getElement("show-mask").disabled === hasMask) getElement("show-mask").checked = hasMask;
  getElement("show-mask").disabled = !hasMask;
  setText("mask-note", hasMask ? "The thresholds do not change it" : "This model has none");
  if (!getElement("sliders").children.length) getElement("sliders").append(...Object.keys(card.thresholds).map(createSlider));
}

// Each class has its own slider: a shared one would have to move some class's threshold against its direction.
function createSlider(label) {
  const input = createElement("input", { type: "range", id: `threshold-${label}`, name: label, min: MIN_THRESHOLD, max: 1, step: 0.01 });
  input.oninput = () => {
    thresholdOverrides[label] = input.valueAsNumber;
    drawResult();
  };
  const caption = createElement("label", { htmlFor: input.id }, `${capitalize(label)} threshold`);
  return createElement("div", {}, createElement("div", { className: "row" }, caption, createElement("data")), input);
}

async function requestDetections(file, signal) {
  if (file.size > card.max_bytes) throw new Error(`The file is over the limit of ${card.max_bytes / 2 ** 20} MiB.`);
  // fetch() reports an unreadable file as a network error.
  const content = await file.arrayBuffer().catch(() => {
    throw new Error("The browser cannot read it: it is a directory, or it was moved or changed.");
  });
  const body = new FormData();
  body.set("image", new Blob([content]), "image");
  body.set("threshold", Math.min(MIN_THRESHOLD, ...Object.values(card.thresholds)));
  body.set("tiled", getElement("tiled").checked);
  body.set("masks", true);
  body.set("preview", true);
  body.set("preview_side", PREVIEW_SIDE);
  const report = await fetchJson("detect", { method: "POST", body, signal }).catch(async (error) => {
    if (!(error instanceof ConnectionError)) throw new Error(capitalize(error.message.replace(/^image: /, "")));
    // A server that refuses an upload and closes the connection also causes a network error.
    await loadCard(signal);
    throw new Error("The service is running, but the upload was refused or interrupted. A proxy may limit its size.");
  });
  if (report.model !== card.model) await loadCard(signal); // promoted in between
  const image = createElement("img", { id: "photo", alt: getElement("photo").alt, src: report.preview });
  await new Promise((resolve, reject) => {
    image.onload = resolve;
    image.onerror = () => reject(new Error("The browser cannot display an image of this size."));
  });
  return { report, image };
}

async function processUploads() {
  abortController?.abort();
  const { signal } = (abortController = new AbortController());
  const selectedFile = selectedUpload?.file;
  uploads = uploads.map(({ file }) => ({ file }));
  selectUpload(uploads.find(({ file }) => file === selectedFile) ?? uploads[0]);
  const cardError = await loadCard(signal).then(() => null, (error) => error.message);
  if (signal.aborted) return;
  setText("error", cardError);
  drawResult();
  for (const upload of uploads) {
    const toFailure = (error) => ({ error: error || "The service needs its token." });
    const result = cardError === null ? await requestDetections(upload.file, signal).catch(({ message }) => toFailure(message)) : toFailure(cardError);
    if (signal.aborted) return;
    Object.assign(upload, result);
    if (upload === selectedUpload) selectUpload(upload);
    else drawUploadList();
  }
}

function selectUpload(upload) {
  selectedUpload = upload;
  getElement("picture").hidden = !upload?.report;
  if (upload?.report) {
    getElement("photo").replaceWith(upload.image);
    viewer.setImageSize(upload.report.width, upload.report.height);
  }
  drawResult();
}

function drawResult() {
  const { report } = selectedUpload ?? {};
  const detections = report ? filterDetections(report) : [];
  const masks = report && getElement("show-mask").checked ? Object.entries(report.masks) : [];
  const boxes = detections.map(({ label, box }) => createBox(label, box));
  getElement("invitation").hidden = Boolean(selectedUpload);
  getElement("detections").hidden = !detections.length;
  getElement("masks").replaceChildren(...masks.map(createMask));
  getElement("boxes").replaceChildren(...boxes);
  getElement("tags").replaceChildren(...detections.map(createTag));
  getElement("found").replaceChildren(...detections.map((detection, index) => createListItem(detection, boxes[index])));
  separateTags();
  drawVerdict(detections);
  drawUploadList();
  for (const slider of getElement("sliders").querySelectorAll("input")) {
    slider.value = getThreshold(slider.name);
    slider.parentElement.querySelector("data").textContent = getThreshold(slider.name)?.toFixed(2);
  }
  getElement("reset").disabled = !Object.keys(thresholdOverrides).length;
}

function summarizeUpload({ report, error }) {
  if (!report) return error ? { text: "Not analysed", tone: "warning" } : { text: "Analysing…", tone: "neutral" };
  const labels = filterDetections(report).map(({ label }) => label);
  const counts = card.classes.map((name) => [name, labels.filter((label) => label === name).length]);
  const parts = counts.filter(([, count]) => count).map(([name, count]) => `${name} (${count})`);
  return parts.length ? { text: `Found ${parts.join(" and ")}`, tone: "danger" } : { text: "No smoke or fire found", tone: "ok" };
}

function drawVerdict(detections) {
  getElement("result").hidden = !selectedUpload;
  if (!selectedUpload) return;
  const { file, report, error } = selectedUpload;
  const { text, tone } = summarizeUpload(selectedUpload);
  const candidate = detections.length ? null : report?.detections[0];
  const describeCandidate = ({ label, score }) =>
    `The best candidate scores ${score.toFixed(2)}, below the ${label} threshold of ${getThreshold(label).toFixed(2)}.`;
  getElement("result").className = `notice tone-${tone}`;
  setText("verdict", text);
  setText("explanation", candidate ? describeCandidate(candidate) : error);
  setText("about", report ? `${file.name}, ${report.width}\u00a0×\u00a0${report.height}. Answered by ${report.model}.` : file.name);
  getElement("show-candidate").hidden = !candidate;
  getElement("show-candidate").onclick = () => {
    thresholdOverrides[candidate.label] = Math.floor(100 * candidate.score) / 100;
    drawResult();
    viewer.showBox(candidate.box);
  };
}

function drawUploadList() {
  const focusedIndex = [...getElement("files").querySelectorAll("button")].indexOf(document.activeElement);
  const buttons = uploads.map((upload) => {
    const { text, tone } = summarizeUpload(upload);
    const name = createElement("b", { className: "truncate" }, upload.file.name);
    const onclick = () => {
      selectUpload(upload);
      getElement("stage").scrollIntoView({ block: "nearest" });
    };
    const properties = { type: "button", className: "item", ariaCurrent: upload === selectedUpload, onclick };
    return createElement("button", properties, createElement("span", {}, name, createElement("span", { className: `badge tone-${tone}` }, text)));
  });
  getElement("uploads").hidden = uploads.length < 2;
  getElement("files").replaceChildren(...buttons.map((button) => createElement("li", {}, button)));
  buttons[focusedIndex]?.focus({ preventScroll: true });
}

function createMask([label, outlines]) {
  return createSvgElement("path", { class: label, d: outlines.map((points) => `M${points.join(" ")}Z`).join("") });
}

function createTag({ label, score, box: [x1, y1] }) {
  const { width, height } = selectedUpload.report;
  const element = createElement("span", { className: label }, `${label} ${score.toFixed(2)}`);
  element.style.left = `max(0px, min(${(100 * x1) / width}% - 1px, 100% - 88px))`;
  element.style.top = `max(0px, ${(100 * y1) / height}% - 18px)`;
  return element;
}

// Move a tag that overlaps a higher-scoring one down by up to two lines, or else hide it.
function separateTags() {
  const elements = [...getElement("tags").children];
  for (const element of elements) element.style.marginTop = "";
  const occupied = [];
  for (const [element, { left, right, top, height }] of elements.map((tag) => [tag, tag.getBoundingClientRect()])) {
    const overlaps = (other, y) => left < other.right && other.left < right && Math.abs(y - other.top) < height;
    const offset = [0, height, 2 * height].find((down) => !occupied.some((other) => overlaps(other, top + down)));
    if (offset !== undefined) occupied.push({ left, right, top: top + offset });
    Object.assign(element.style, { visibility: offset === undefined ? "hidden" : "", marginTop: `${offset ?? 0}px` });
  }
}

function createListItem({ label, score, box }, outline) {
  const { image, report } = selectedUpload;
  const canvas = createElement("canvas", { width: 144, height: 108 });
  drawCloseUp(canvas, image, box.map((edge) => (edge * image.naturalWidth) / report.width));
  const text = createElement("span", {}, createElement("b", {}, label), createElement("small", {}, box.map(Math.round).join(", ")));
  const button = createElement("button", { type: "button", className: `item ${label}` }, canvas, text, createElement("data", { value: score }, score.toFixed(2)));
  button.onpointerenter = () => outline.classList.add("highlighted");
  button.onpointerleave = () => outline.classList.remove("highlighted");
  button.onclick = () => {
    viewer.showBox(box);
    getElement("picture").scrollIntoView({ block: "nearest" });
  };
  return createElement("li", {}, button);
}

function selectFiles([...files]) {
  if (!files.length) return;
  const skippedNames = files.slice(MAX_FILE_COUNT).map(({ name }) => name);
  const names = skippedNames.slice(0, 5).join(", ") + (skippedNames.length > 5 ? ", …" : "");
  setText("skipped", names && `The limit is ${MAX_FILE_COUNT} photos at a time. ${skippedNames.length} of ${files.length} were not analysed: ${names}`);
  uploads = files.slice(0, MAX_FILE_COUNT).map((file) => ({ file }));
  processUploads();
  scrollTo(0, 0);
}

getElement("choose").onclick = getElement("invitation").onclick = () => getElement("file").click();
getElement("file").onchange = ({ target }) => {
  selectFiles(target.files);
  target.value = ""; // so that choosing the same file sends a new request
};
getElement("tiled").onchange = processUploads;
getElement("show-mask").onchange = drawResult;
getElement("reset").onclick = () => {
  thresholdOverrides = {};
  getElement("sliders").querySelector("input").focus();
  drawResult();
};
handleUnlockForm(async () => {
  await processUploads();
  getElement("choose").focus();
});

document.addEventListener("paste", (event) => selectFiles(event.clipboardData.files));
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  selectFiles(event.dataTransfer.files);
});

processUploads();
