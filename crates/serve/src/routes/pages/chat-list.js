// The list of chats, with the latest first.

import * as chats from "./chats.js";
import * as composer from "./composer.js";
import { byId, iconButton, make, setText } from "./dom.js";

const list = byId("chats", HTMLUListElement);
const search = byId("search", HTMLInputElement);

/** What the list shows. It is rebuilt only when that changes, and not for each chunk of a reply. */
let shown = "";

/** @param {chats.Chat} open */
export function show(open) {
  const query = search.value.trim().toLowerCase();
  const found = [...chats.all.values()].filter((chat) => query === "" || mentions(chat, query));
  found.sort((one, other) => other.updatedAt - one.updatedAt);
  const emptyText = query ? "No chat has those words." : "Your chats are kept in this browser.";
  setText(byId("no-chats", HTMLElement), found.length === 0 ? emptyText : "");

  const summary = JSON.stringify(found.map((chat) => [chat.id, chat.title, chat === open, chats.streaming.has(chat)]));
  if (summary === shown) return;
  shown = summary;
  const focusedId = list.contains(document.activeElement) ? document.activeElement?.id : undefined;
  list.replaceChildren(...found.map((chat) => row(chat, chat === open)));
  if (focusedId) (document.getElementById(focusedId) ?? byId("new-chat", HTMLElement)).focus();
}

/**
 * @param {chats.Chat} chat
 * @param {string} query
 * @returns {boolean}
 */
function mentions(chat, query) {
  const texts = [chat.title, ...chat.turns.map((turn) => turn.text)];
  return texts.some((text) => text.toLowerCase().includes(query));
}

/**
 * Only the open chat has buttons, so that Tab passes through the list quickly.
 * @param {chats.Chat} chat
 * @param {boolean} isOpen
 * @returns {HTMLLIElement}
 */
function row(chat, isOpen) {
  const link = make("a", { id: `open-${chat.id}`, href: `#${chat.id}`, title: chat.title }, chat.title);
  const item = make("li", { className: chats.streaming.has(chat) ? "streaming" : "" }, link);
  if (!isOpen) return item;
  link.ariaCurrent = "page";
  link.addEventListener("click", () => composer.field.focus());
  const renameButton = iconButton("edit", "Rename chat", () => rename(chat));
  const deleteButton = iconButton("delete", "Delete chat", () => remove(chat));
  renameButton.id = `rename-${chat.id}`;
  deleteButton.id = `delete-${chat.id}`;
  item.append(renameButton, deleteButton);
  return item;
}

/** @param {chats.Chat} chat */
function rename(chat) {
  const title = prompt("The chat's name", chat.title)?.trim();
  if (!title) return;
  chat.title = title;
  chats.save(chat);
}

/** @param {chats.Chat} chat */
function remove(chat) {
  if (!confirm(`Delete “${chat.title}”? This cannot be undone.`)) return;
  chats.remove(chat);
  composer.discardDraft(chat.id);
}

search.addEventListener("input", chats.notify);
