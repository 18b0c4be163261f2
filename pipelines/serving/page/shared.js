// DOM construction and authenticated requests, for the upload page and the console. No text is ever parsed as HTML.

const TOKEN_KEY = "lookout-token";
const DEFAULT_TIMEOUT_MILLISECONDS = 20000; // of a request without its own `signal`

let token = readSetting(TOKEN_KEY) ?? "";

/** The server sent no response. */
export class ConnectionError extends Error {}

/** The server responded with an error status. */
export class ResponseError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const getElement = (id) => document.getElementById(id);
export const clamp = (value, min, max) => Math.max(min, Math.min(value, max));
export const capitalize = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Set an element's text, and hide the element if the text is empty. */
export function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== (text || "")) element.textContent = text || ""; // a live region repeats every assignment
  element.hidden = !text;
}

/** Create an element with `properties`. Strings in `children` become text nodes, and falsy children are skipped. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export function createSvgElement(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

export function createBox(className, [x1, y1, x2, y2]) {
  return createSvgElement("rect", { class: className, x: x1, y: y1, width: x2 - x1, height: y2 - y1 });
}

/** Return a value from localStorage, or null if it is unset or the browser blocks storage. */
export function readSetting(key) {
  try {
    return localStorage.getItem(key);
  } catch {
    return null;
  }
}

/** Store `value` in localStorage, or remove the key if it is null. */
export function writeSetting(key, value) {
  try {
    if (value === null) localStorage.removeItem(key);
    else localStorage.setItem(key, value);
  } catch {} // with storage blocked, the setting lasts until the page is reloaded
}

export const hasToken = () => Boolean(token);

export function forgetToken() {
  token = "";
  writeSetting(TOKEN_KEY, null);
}

/** Return a successful response, or throw ConnectionError or ResponseError. Status 401 shows the form #unlock. */
export async function sendRequest(path, { json, signal = AbortSignal.timeout(DEFAULT_TIMEOUT_MILLISECONDS), ...options } = {}) {
  const sentToken = token;
  const headers = { ...(token && { Authorization: `Bearer ${token}` }), ...(json && { "Content-Type": "application/json" }) };
  const response = await fetch(path, { body: json && JSON.stringify(json), ...options, headers, signal }).catch(() => {
    throw new ConnectionError("The server cannot be reached. Is it still running?");
  });
  if (response.ok) getElement("unlock").hidden = true;
  else if (response.status === 401) {
    if (sentToken === token && getElement("unlock").hidden) {
      getElement("unlock").hidden = false;
      getElement("token").focus();
    }
    throw new ResponseError(sentToken ? "That token is wrong." : "", 401);
  } else {
    const { error } = await response.json().catch(() => ({})); // a proxy's error page is not JSON
    const status = `${response.status} ${response.statusText}`.trim();
    throw new ResponseError(error ?? `The request was refused with HTTP status ${status}.`, response.status);
  }
  return response;
}

export const fetchJson = async (path, options) => (await sendRequest(path, options)).json();

/** Call `onSubmit` with each token that is entered in #unlock. It is stored only if #remember is checked. */
export function handleUnlockForm(onSubmit) {
  getElement("unlock").onsubmit = async (event) => {
    event.preventDefault();
    token = getElement("token").value.trim().replace(/[^!-~]/g, "?"); // a header can hold nothing else
    await onSubmit();
    if (!getElement("unlock").hidden) return getElement("token").select();
    getElement("token").value = "";
    writeSetting(TOKEN_KEY, getElement("remember")?.checked ? token : null);
  };
}
