// Attached images, as data: URLs. They are stored apart from the chats, so that a chat's text is quick to save, and is
// still saved when there is no room for an image.

import { make } from "./dom.js";
import { bytes } from "./format.js";
import { storageFailed, storageSucceeded } from "./notices.js";
import { createStore, del, get, set } from "./vendor/idb-keyval.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
/** This is the server's default for `max_image_mib`. */
const MAX_BYTES = 20 * 1024 * 1024;

const store = createStore("hilt-images", "images");

/** @type {Map<string, string>} */
const unsaved = new Map();

/**
 * Throws an error that names the file if the server could not read it.
 * @param {string} id
 * @param {File} file
 */
export async function add(id, file) {
  if (!TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
  if (file.size > MAX_BYTES) throw new Error(`${file.name} has ${bytes(file.size)}, and an image may have 20 MiB.`);
  const picture = await createImageBitmap(file).catch(() => null);
  if (!picture) throw new Error(`${file.name} is damaged, or is not an image.`);
  picture.close();

  const reader = new FileReader();
  await new Promise((resolve) => {
    reader.onloadend = resolve;
    reader.readAsDataURL(file);
  });
  if (reader.error) throw new Error(`${file.name} could not be read.`);
  await save(id, String(reader.result));
}

/**
 * @param {string} id
 * @param {string} url
 */
async function save(id, url) {
  try {
    await set(id, url, store);
    unsaved.delete(id);
    storageSucceeded(id);
  } catch (error) {
    unsaved.set(id, url);
    storageFailed(id, "An image", error);
  }
}

export function saveUnsaved() {
  for (const [id, url] of unsaved) save(id, url);
}

/**
 * @param {string} id
 * @returns {Promise<string | undefined>} Nothing if the image was never stored.
 */
export async function dataUrl(id) {
  try {
    return unsaved.get(id) ?? (await get(id, store));
  } catch {
    return undefined;
  }
}

/** @param {string} id */
export async function remove(id) {
  unsaved.delete(id);
  storageSucceeded(id);
  try {
    await del(id, store);
  } catch {
    // The storage is blocked, so it has nothing to remove.
  }
}

/**
 * @param {string} id
 * @returns {HTMLElement}
 */
export function thumbnail(id) {
  const frame = make("span", { className: "thumbnail" });
  dataUrl(id).then((src) => {
    frame.prepend(src ? make("img", { src, alt: "Attached image" }) : "This image was not saved, and is not sent.");
  });
  return frame;
}
