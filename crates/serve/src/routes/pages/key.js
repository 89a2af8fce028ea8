// The API key, and the form that asks for it. The key is kept in sessionStorage, so it outlives a reload but not the tab.

import { byId, setProblem } from "./dom.js";

/** Servers under one proxy's prefixes share their storage, and none may be sent another's key. */
const STORAGE_KEY = `hilt.key.${location.pathname}`;

export const form = byId("key-form", HTMLFormElement);
export const field = byId("key", HTMLInputElement);
const changeButton = byId("change-key", HTMLButtonElement);
const forgetButton = byId("forget-key", HTMLButtonElement);
const cancelButton = byId("keep-key", HTMLButtonElement);

let key = "";
try {
  key = sessionStorage.getItem(STORAGE_KEY) ?? "";
} catch {
  // The browser blocks storage, so the key lasts until a reload.
}

/** @returns {string} */
export function current() {
  return key;
}

/**
 * Keeps a key that the server has accepted. An empty one forgets the key.
 * @param {string} accepted
 */
export function use(accepted) {
  key = accepted;
  try {
    sessionStorage.setItem(STORAGE_KEY, key);
  } catch {
    // The storage is blocked or full, so the key lasts until a reload.
  }
}

/**
 * @param {string} problem
 * @param {boolean} takesFocus
 */
export function ask(problem, takesFocus) {
  form.hidden = false;
  forgetButton.hidden = key === "";
  cancelButton.hidden = key === "";
  setProblem(field, problem);
  if (!takesFocus) return;
  field.focus();
  field.select();
}

export function close() {
  if (form.contains(document.activeElement)) byId("message", HTMLElement).focus();
  form.hidden = true;
  field.value = "";
  changeButton.hidden = key === "";
}

changeButton.addEventListener("click", () => ask("", true));
cancelButton.addEventListener("click", close);
form.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && key !== "") close();
});
