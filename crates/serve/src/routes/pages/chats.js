// The chats. They are all in memory, and each change is written to IndexedDB and announced to the other tabs.

import * as images from "./images.js";
import { storageFailed, storageSucceeded } from "./notices.js";
import { createStore, del, get, update, values } from "./vendor/idb-keyval.js";

/**
 * @typedef {{text: string, images: string[]}} Draft The images are ids in `images.js`.
 * @typedef {Draft & {role: "user", id: string}} UserTurn
 * @typedef {import("./reply.js").Reply} Reply
 * @typedef {UserTurn | Reply} Turn
 * @typedef {{id: string, title: string, turns: Turn[], updatedAt: number, revision: number}} Chat
 */

class ChangedInAnotherTab extends Error {}

const store = createStore("hilt-chats", "chats");
const otherTabs = new BroadcastChannel("hilt-chats");

/** @type {Map<string, Chat>} */
export const all = new Map();

/**
 * The chats that a reply is streaming into, each with the way to stop it.
 * @type {Map<Chat, AbortController>}
 */
export const streaming = new Map();

/** Fires `change` after any chat has changed. */
export const events = new EventTarget();

/**
 * The chats whose latest write is waiting or has failed, each with that write.
 * @type {Map<Chat, Promise<boolean>>}
 */
const unsaved = new Map();

/** Writes run one at a time, since each must know the revision that the last one left. */
let lastWrite = Promise.resolve(true);

/**
 * `crypto.randomUUID` is missing on a page that another machine serves over plain HTTP.
 * @returns {string}
 */
export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/**
 * A chat that is in no list until it is saved.
 * @param {string} title
 * @param {Turn[]} turns
 * @returns {Chat}
 */
export function create(title = "", turns = []) {
  return { id: newId(), title, turns, updatedAt: Date.now(), revision: 0 };
}

export function notify() {
  events.dispatchEvent(new Event("change"));
}

export async function load() {
  try {
    for (const chat of /** @type {Chat[]} */ (await values(store))) all.set(chat.id, chat);
  } catch {
    // The storage is blocked, which the first write will report.
  }
}

/**
 * @param {Chat} chat
 * @returns {Promise<boolean>} Whether the browser stored it.
 */
export async function save(chat) {
  all.set(chat.id, chat);
  const thisWrite = lastWrite.then(() => write(chat));
  lastWrite = thisWrite;
  unsaved.set(chat, thisWrite);
  notify();
  const isStored = await thisWrite;
  if (isStored && unsaved.get(chat) === thisWrite) unsaved.delete(chat);
  return isStored;
}

/**
 * @param {Chat} chat
 * @returns {Promise<boolean>}
 */
async function write(chat) {
  /** @param {Chat | undefined} stored */
  const nextRevision = (stored) => {
    if (stored && stored.revision !== chat.revision) throw new ChangedInAnotherTab();
    return { ...chat, revision: chat.revision + 1 };
  };
  try {
    await update(chat.id, nextRevision, store);
  } catch (error) {
    if (error instanceof ChangedInAnotherTab) return writeAsCopy(chat);
    storageFailed(chat.id, `The chat “${chat.title}”`, error);
    return false;
  }
  chat.revision += 1;
  storageSucceeded(chat.id);
  otherTabs.postMessage(chat.id);
  return true;
}

/**
 * Two tabs have added to one chat. The other tab's version keeps the id, so that neither is lost.
 * @param {Chat} chat
 * @returns {Promise<boolean>}
 */
async function writeAsCopy(chat) {
  const sharedId = chat.id;
  all.delete(sharedId);
  storageSucceeded(sharedId);
  chat.id = newId();
  chat.title += " (copy)";
  all.set(chat.id, chat);
  await reread(sharedId);
  return write(chat);
}

/** @param {string} id */
async function reread(id) {
  /** @type {Chat | undefined} */
  const stored = await get(id, store);
  const own = all.get(id);
  // This tab has changes of its own. Its next write finds the conflict, and keeps both versions.
  if (own && (streaming.has(own) || unsaved.has(own))) return;
  if (stored) all.set(id, Object.assign(own ?? {}, stored));
  else all.delete(id);
  notify();
}

/** @param {Chat} chat */
export async function remove(chat) {
  streaming.get(chat)?.abort();
  all.delete(chat.id);
  notify();
  await lastWrite;
  unsaved.delete(chat);
  storageSucceeded(chat.id);
  try {
    await del(chat.id, store);
  } catch (error) {
    storageFailed(chat.id, "The deletion", error);
  }
  otherTabs.postMessage(chat.id);

  await releaseImages(imagesIn(chat.turns));

  // There may now be room for what did not fit.
  for (const waiting of [...unsaved.keys()]) save(waiting);
  images.saveUnsaved();
}

/**
 * Deletes those of the images that no chat has. A branch shares its chat's images, and a new tab shares a draft's.
 * @param {string[]} ids
 */
export async function releaseImages(ids) {
  const inUse = new Set([...all.values()].flatMap(({ turns }) => imagesIn(turns)));
  await Promise.all(ids.map((id) => inUse.has(id) || images.remove(id)));
}

/**
 * @param {Turn[]} turns
 * @returns {string[]}
 */
export function imagesIn(turns) {
  return turns.flatMap((turn) => (turn.role === "user" ? turn.images : []));
}

otherTabs.addEventListener("message", (event) => reread(event.data));
