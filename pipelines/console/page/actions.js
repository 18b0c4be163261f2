// Running the user's changes, reporting their outcome in #toast, and undoing them.

import { capitalize, getElement, readSetting, setText, writeSetting } from "./shared.js";

const AUTHOR_KEY = "lookout-author";
const TOAST_MILLISECONDS = 10000;

const undoStack = [];
let toastTimer = null;

export const getAuthor = () => getElement("author").value.trim();

/** Make the page poll now. */
export const notifyChange = () => dispatchEvent(new Event("storechange"));

export function showToast(text, { canUndo = false, isError = false } = {}) {
  clearTimeout(toastTimer);
  setText("toast-text", text);
  getElement("undo").hidden = !canUndo;
  Object.assign(getElement("toast"), { hidden: false, className: isError ? "error" : "" });
  toastTimer = setTimeout(() => (getElement("toast").hidden = true), TOAST_MILLISECONDS);
}

/** Report a finished change. `undo` is an async function that reverts it. */
export function recordChange(description, undo) {
  if (undo) undoStack.push({ description, undo });
  showToast(description, { canUndo: Boolean(undo) });
  notifyChange();
}

/** Run `action`, unless another is in progress, and report its error. */
export async function runAction(action) {
  if (document.body.classList.contains("busy")) return;
  document.body.classList.add("busy");
  try {
    await action();
  } catch (error) {
    showToast(`Not saved. ${capitalize(error.message)}`, { isError: true });
  } finally {
    document.body.classList.remove("busy");
  }
}

export function undoLastChange() {
  return runAction(async () => {
    const change = undoStack.pop();
    if (!change) return showToast("There is nothing to undo.");
    await change.undo().catch((error) => {
      if (!(error.status < 500)) undoStack.push(change); // a failure that may be temporary
      throw error;
    });
    recordChange(`Undone: ${change.description}`);
  });
}

getElement("toast-text").onclick = () => (getElement("toast").hidden = true);
getElement("undo").onclick = undoLastChange;
getElement("author").value = readSetting(AUTHOR_KEY) ?? "";
getElement("author").oninput = () => writeSetting(AUTHOR_KEY, getAuthor());
