// The message field, with its attached images. Each chat has a draft of its own.

import { newId, releaseImages } from "./chats.js";
import { byId, iconButton, submitOnEnter } from "./dom.js";
import { reason } from "./format.js";
import * as images from "./images.js";
import { announce, complain } from "./notices.js";
import { forget, recall, remember } from "./remembered.js";

export const form = byId("composer", HTMLFormElement);
export const field = byId("message", HTMLTextAreaElement);
export const stopButton = byId("stop", HTMLButtonElement);
const filePicker = byId("files", HTMLInputElement);

let draftKey = "draft.new";
/** @type {string[]} */
let attached = [];

/** @returns {import("./chats.js").Draft} */
export function draft() {
  return { text: field.value, images: attached };
}

/** @returns {boolean} */
export function isEmpty() {
  return field.value.trim() === "" && attached.length === 0;
}

/** @param {string} name A chat's id, or `new`. */
export function openDraft(name) {
  draftKey = `draft.${name}`;
  const stored = JSON.parse(recall(draftKey) ?? "{}");
  field.value = stored.text ?? "";
  showAttached(stored.images ?? []);
}

/**
 * Files what is typed now under another name, when its chat has got a new id or is gone. A draft that is there is kept.
 * @param {string} name
 */
export function moveDraft(name) {
  const typed = draft();
  if (!isEmpty()) forget(draftKey);
  openDraft(name);
  field.value = [field.value, typed.text].filter(Boolean).join("\n\n");
  showAttached([...attached, ...typed.images]);
  saveDraft();
}

/** @param {string} name */
export function discardDraft(name) {
  forget(`draft.${name}`);
}

/**
 * Empties the field. The stored draft stays, since it is the only copy of the message until the chat is saved.
 * @returns {() => void} Drops the stored draft, unless the user has begun another.
 */
export function clear() {
  const key = draftKey;
  const sent = recall(key);
  field.value = "";
  showAttached([]);
  return () => {
    if (recall(key) === sent) forget(key);
  };
}

/**
 * Stop is a button of its own, and Send stays in its place. So the second click of a double click stops nothing.
 * @param {boolean} isStreaming
 */
export function showStreaming(isStreaming) {
  if (!isStreaming && document.activeElement === stopButton) field.focus();
  stopButton.hidden = !isStreaming;
  byId("send", HTMLButtonElement).ariaDisabled = String(isStreaming);
}

function saveDraft() {
  if (isEmpty()) forget(draftKey);
  else remember(draftKey, JSON.stringify(draft()));
}

/** @param {string[]} ids */
function showAttached(ids) {
  attached = ids;
  const thumbnails = ids.map((id) => {
    const thumbnail = images.thumbnail(id);
    thumbnail.append(iconButton("close", "Remove image", () => detach(id)));
    return thumbnail;
  });
  byId("attachments", HTMLElement).replaceChildren(...thumbnails);
}

/** @param {File[]} files */
async function attach(files) {
  complain("");
  for (const file of files) {
    const id = newId();
    try {
      await images.add(id, file);
      showAttached([...attached, id]);
      saveDraft();
      announce(`Attached ${file.name}.`);
    } catch (error) {
      complain(reason(error));
    }
  }
}

/** @param {string} id */
function detach(id) {
  showAttached(attached.filter((other) => other !== id));
  saveDraft();
  releaseImages([id]);
  complain("");
  field.focus();
}

submitOnEnter(field);
field.addEventListener("input", saveDraft);
field.addEventListener("paste", (event) => {
  // Office programs put a picture of the copied text beside the text, and the text is what the user means.
  const data = event.clipboardData;
  if (!data?.files.length || data.types.includes("text/rtf")) return;
  event.preventDefault();
  attach([...data.files]);
});
// Without these, the browser would leave the page to show a dropped file.
for (const type of /** @type {const} */ (["dragenter", "dragover"])) {
  addEventListener(type, (event) => {
    if (event.dataTransfer?.types.includes("Files")) event.preventDefault();
  });
}
addEventListener("drop", (event) => {
  if (!event.dataTransfer?.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
byId("attach", HTMLButtonElement).addEventListener("click", () => filePicker.click());
filePicker.addEventListener("change", () => {
  attach([...(filePicker.files ?? [])]);
  filePicker.value = "";
});
