// The open chat, and what the user can do to it. Its id is in the URL, so that a reload and Back both return to it.

import * as chatList from "./chat-list.js";
import * as chats from "./chats.js";
import * as composer from "./composer.js";
import { generate, prepare } from "./generate.js";
import { announce, complain } from "./notices.js";
import { openCalls } from "./reply.js";
import { outcome } from "./reply-view.js";
import * as transcript from "./transcript.js";

const TITLE_CHARACTERS = 60;

let open = chats.create();
/** The id that the URL and the draft have for the open chat. It is empty until the chat's first message. */
let openId = "";

export function openFromUrl() {
  const stored = chats.all.get(location.hash.slice(1));
  open = stored ?? chats.create();
  openId = stored?.id ?? "";
  composer.openDraft(openId || "new");
  complain("");
  transcript.clear();
  render();
  transcript.scrollToEnd();
}

export function render() {
  const id = chats.all.has(open.id) ? open.id : "";
  if (id !== openId) {
    // The chat has got its first message, or has become a copy, or has been deleted.
    openId = id;
    history.replaceState(null, "", `#${id}`);
    if (id === "") open = chats.create();
    composer.moveDraft(id || "new");
  }
  document.title = open.title ? `${open.title} · Hilt` : "Hilt";
  composer.showStreaming(chats.streaming.has(open));
  transcript.show(open, { edit, regenerate, sendResults });
  chatList.show(open);
}

/**
 * The turns that Send would send now. With nothing typed, they are those that led to the last reply.
 * @returns {chats.Turn[]}
 */
export function turnsToSend() {
  if (composer.isEmpty()) return open.turns.slice(0, -1);
  return [...open.turns, { role: "user", id: chats.newId(), ...composer.draft() }];
}

export function send() {
  if (composer.isEmpty()) return;
  if (openCalls(open.turns.at(-1)).length > 0 && !chats.streaming.has(open)) {
    complain("The model is waiting for the tool's result. Send that first, or regenerate the reply.");
    return transcript.focusOpenCall();
  }
  const turns = turnsToSend();
  const options = prepareUnlessStreaming(turns);
  if (!options) return;
  const dropDraft = composer.clear();
  requestReply(turns, options).then((isStored) => isStored && dropDraft());
}

export function stop() {
  chats.streaming.get(open)?.abort();
}

/** @type {transcript.Actions["edit"]} */
function edit(turnId, text) {
  const index = open.turns.findIndex((turn) => turn.id === turnId);
  const images = chats.imagesIn([open.turns[index]]);
  return replaceFrom(index, [{ role: "user", id: chats.newId(), text, images }]);
}

/** @type {transcript.Actions["regenerate"]} */
function regenerate(turnId) {
  const index = open.turns.findIndex((turn) => turn.id === turnId);
  return replaceFrom(index, []);
}

/** @type {transcript.Actions["sendResults"]} */
function sendResults(results) {
  const options = prepareUnlessStreaming(open.turns);
  if (!options) return false;
  for (const [index, call] of openCalls(open.turns.at(-1)).entries()) call.result = results[index];
  requestReply(open.turns, options);
  return true;
}

/**
 * Replaces the turns from an index on. If that would drop something else that the user typed, it is done in a branch.
 * @param {number} index
 * @param {chats.UserTurn[]} replacement
 * @returns {boolean}
 */
function replaceFrom(index, replacement) {
  const turns = [...open.turns.slice(0, index), ...replacement];
  const options = prepareUnlessStreaming(turns);
  if (!options) return false;
  const dropped = open.turns.slice(index + replacement.length);
  if (dropped.some((turn) => turn.role === "user" || turn.calls.some((call) => call.result !== undefined))) {
    open = chats.create(`${open.title.replace(/ \(branch\)$/, "")} (branch)`);
    history.pushState(null, "", `#${open.id}`);
  }
  const isRegenerated = dropped.length === 1 && replacement.length === 0;
  requestReply(turns, options, isRegenerated && dropped[0].text ? dropped[0] : undefined);
  return true;
}

/**
 * @param {chats.Turn[]} turns
 * @returns {import("./generate.js").Options | null}
 */
function prepareUnlessStreaming(turns) {
  if (!chats.streaming.has(open)) return prepare(turns);
  complain("Wait for this reply to end, or stop it.");
  return null;
}

/**
 * @param {chats.Turn[]} turns
 * @param {import("./generate.js").Options} options
 * @param {chats.Turn} [earlier] The reply that is being regenerated. It comes back if the new one never starts.
 * @returns {Promise<boolean>} Whether the turns were stored. It does not wait for the reply.
 */
function requestReply(turns, options, earlier) {
  const chat = open;
  chat.turns = turns;
  chat.title ||= titleFor(turns[0].text);
  generate(chat, options).then((reply) => onReplyEnd(chat, reply, earlier));
  const saved = chats.save(chat);
  render();
  transcript.scrollToEnd();
  // The button that was pressed may be gone now.
  composer.field.focus();
  return saved;
}

/**
 * @param {string} text
 * @returns {string}
 */
function titleFor(text) {
  const characters = [...text.trim().replace(/\s+/g, " ")];
  return characters.slice(0, TITLE_CHARACTERS).join("") || "An image";
}

/**
 * @param {chats.Chat} chat
 * @param {chats.Reply} reply
 * @param {chats.Turn} [earlier]
 */
function onReplyEnd(chat, reply, earlier) {
  const isRestored = earlier && !reply.timings && chats.all.has(chat.id);
  if (isRestored) {
    chat.turns.splice(-1, 1, earlier);
    chats.save(chat);
  }
  render();
  if (chat !== open) return;
  if (isRestored) return complain(`The earlier reply was kept. ${outcome(reply, false)}`);
  complain("");
  announce(outcome(reply, false) || `The model replied: ${reply.text}`);
  // The focus moves only if the user is not busy with something else.
  const isIdle = document.activeElement === composer.field && composer.isEmpty();
  if (isIdle && openCalls(reply).length > 0) transcript.focusOpenCall();
}
