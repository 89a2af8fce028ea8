// Messages about the page as a whole.

import { byId, setText } from "./dom.js";

/** @type {Map<string, string>} */
const storageFailures = new Map();

/**
 * Tells screen readers of something that others can see for themselves.
 * @param {string} text
 */
export function announce(text) {
  byId("announcement", HTMLElement).textContent = text;
}

/**
 * Says, above the message field, why something was not done. An empty text clears the message.
 * @param {string} text
 */
export function complain(text) {
  setText(byId("complaint", HTMLElement), text);
}

/**
 * Warns that something is only in this tab's memory, until `storageSucceeded` is called for the same key.
 * @param {string} key
 * @param {string} subject What was not saved, as the start of a sentence.
 * @param {unknown} error
 */
export function storageFailed(key, subject, error) {
  const isFull = error instanceof DOMException && error.name === "QuotaExceededError";
  const cause = isFull ? "is full. Delete some chats to make room" : "cannot be used";
  storageFailures.set(key, `${subject} could not be saved, because the browser's storage ${cause}.`);
  showStorageFailure();
}

/** @param {string} key */
export function storageSucceeded(key) {
  storageFailures.delete(key);
  showStorageFailure();
}

function showStorageFailure() {
  setText(byId("storage-warning", HTMLElement), [...storageFailures.values()].at(-1) ?? "");
}

// The browser asks before it closes a page that has the only copy of something.
addEventListener("beforeunload", (event) => {
  if (storageFailures.size > 0) event.preventDefault();
});
