// Settings and drafts. Web Storage is synchronous, so it has even the last key that was pressed before a reload.
//
// Each value is written twice. The copy in sessionStorage is the tab's own, so two tabs do not overwrite each other.
// The copy in localStorage is what a new tab starts from.

import { storageFailed, storageSucceeded } from "./notices.js";

const PREFIX = "hilt.";

/**
 * What the browser refused to store.
 * @type {Map<string, string>}
 */
const unsaved = new Map();

/**
 * @param {string} key
 * @returns {string | null}
 */
export function recall(key) {
  try {
    return unsaved.get(key) ?? sessionStorage.getItem(PREFIX + key) ?? localStorage.getItem(PREFIX + key);
  } catch {
    // A browser that blocks site data throws on any use of storage.
    return null;
  }
}

/**
 * @param {string} key
 * @param {string} value
 */
export function remember(key, value) {
  try {
    sessionStorage.setItem(PREFIX + key, value);
    localStorage.setItem(PREFIX + key, value);
    unsaved.delete(key);
    storageSucceeded(key);
  } catch (error) {
    unsaved.set(key, value);
    storageFailed(key, "What you typed", error);
  }
}

/** @param {string} key */
export function forget(key) {
  unsaved.delete(key);
  storageSucceeded(key);
  try {
    // A shared copy that differs from this tab's is another tab's draft.
    if (localStorage.getItem(PREFIX + key) === recall(key)) localStorage.removeItem(PREFIX + key);
    sessionStorage.removeItem(PREFIX + key);
  } catch {
    // Storage is blocked, so it has nothing to remove.
  }
}

/**
 * Gives a field the value that it last had, and remembers each change.
 * @param {HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement} field
 * @param {string} key
 */
export function keepValue(field, key) {
  field.value = recall(key) ?? field.value;
  field.addEventListener("input", () => remember(key, field.value));
}
