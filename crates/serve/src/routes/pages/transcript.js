// The open chat's turns. Each keeps its elements from one update to the next, and with them its focus and selection.

import { streaming } from "./chats.js";
import { byId } from "./dom.js";
import { ReplyView } from "./reply-view.js";
import { UserView } from "./user-view.js";

/**
 * What the buttons on a turn do. Each function gives whether a request was sent.
 * @typedef {object} Actions
 * @property {(turnId: string, text: string) => boolean} edit
 * @property {(turnId: string) => boolean} regenerate
 * @property {(results: string[]) => boolean} sendResults
 */

/** Within this many pixels of the end, the view follows a reply as it grows. */
const FOLLOW_DISTANCE = 60;

const scroller = byId("transcript", HTMLElement);
const list = byId("turns", HTMLElement);

/** @type {Map<string, UserView | ReplyView>} */
const views = new Map();

/**
 * @param {import("./chats.js").Chat} chat
 * @param {Actions} actions
 */
export function show(chat, actions) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOW_DISTANCE;
  const ids = new Set(chat.turns.map((turn) => turn.id));
  for (const [id, view] of views) {
    if (ids.has(id)) continue;
    view.element.remove();
    views.delete(id);
  }
  for (const [index, turn] of chat.turns.entries()) {
    const known = views.get(turn.id);
    // Only the last reply grows, and only the one before it gets tool results. Another tab's changes are new objects.
    if (known instanceof ReplyView && known.reply === turn && index < chat.turns.length - 2) continue;
    const view = known ?? addView(turn, actions);
    const isStreaming = streaming.has(chat) && turn === chat.turns.at(-1);
    if (view instanceof ReplyView && turn.role === "assistant") view.update(turn, isStreaming);
  }
  byId("welcome", HTMLElement).hidden = chat.turns.length > 0;
  if (isAtEnd) scrollToEnd();
}

/**
 * @param {import("./chats.js").Turn} turn
 * @param {Actions} actions
 * @returns {UserView | ReplyView}
 */
function addView(turn, actions) {
  const view = turn.role === "user" ? new UserView(turn, actions) : new ReplyView(turn, actions);
  views.set(turn.id, view);
  list.append(view.element);
  return view;
}

export function clear() {
  views.clear();
  list.replaceChildren();
}

export function scrollToEnd() {
  scroller.scrollTop = scroller.scrollHeight;
}

/** Focuses the field for the first tool result that the model is waiting for. */
export function focusOpenCall() {
  const field = list.lastElementChild?.querySelector(".calls textarea");
  if (field instanceof HTMLElement) field.focus();
}
