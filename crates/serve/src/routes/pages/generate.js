// Asks the model for a chat's next reply, and streams it into the chat.

import * as api from "./api.js";
import * as chats from "./chats.js";
import { reason } from "./format.js";
import * as key from "./key.js";
import { toMessages } from "./messages.js";
import * as models from "./models.js";
import { complain } from "./notices.js";
import { ReplyBuilder } from "./reply.js";
import * as server from "./server.js";
import * as settings from "./settings.js";

/** A reload in the middle of a reply loses at most this much of it. */
const SAVE_INTERVAL_MS = 500;

/** @typedef {{model: string, fields: Record<string, unknown>, systemPrompt: string}} Options */

/**
 * Checks all that can be checked before a chat is changed. If something is wrong, this says what and gives null.
 * @param {chats.Turn[]} turns
 * @returns {Options | null}
 */
export function prepare(turns) {
  complain("");
  const fields = settings.read();
  if (!fields) return null;
  if (models.state() === "needs a key") {
    models.askForKey(true);
    return null;
  }
  const obstacle = server.obstacle() || modelObstacle(turns);
  if (obstacle) {
    complain(`Nothing was sent. ${obstacle}`);
    return null;
  }
  return { model: models.chosen()?.id ?? "", fields, systemPrompt: settings.systemPrompt.value };
}

/**
 * @param {chats.Turn[]} turns
 * @returns {string}
 */
function modelObstacle(turns) {
  const model = models.chosen();
  // Before the list has arrived, a request names no model, and the server picks its first.
  if (!model) return models.state() === "listed" ? "This server has no model to chat with." : "";
  const hasImages = chats.imagesIn(turns).length > 0;
  return hasImages && !models.seesImages() ? `This chat has an image, and ${model.id} reads only text.` : "";
}

/**
 * @param {chats.Turn[]} turns
 * @param {Options} options
 * @returns {Promise<Record<string, unknown>>}
 */
export async function toRequest(turns, { model, fields, systemPrompt }) {
  return { model: model || undefined, messages: await toMessages(systemPrompt, turns), ...fields };
}

/**
 * Adds a reply to the chat at once, and fills it as the chunks arrive.
 * @param {chats.Chat} chat
 * @param {Options} options
 * @returns {Promise<chats.Reply>}
 */
export async function generate(chat, options) {
  const history = [...chat.turns];
  const builder = new ReplyBuilder(options.model, "response_format" in options.fields);
  const { reply } = builder;
  const controller = new AbortController();
  chat.turns.push(reply);
  chat.updatedAt = Date.now();
  chats.streaming.set(chat, controller);

  // Saving a chat that was deleted meanwhile would bring it back.
  const save = () => chats.all.has(chat.id) && chats.save(chat);
  const timer = setInterval(() => reply.timings && save(), SAVE_INTERVAL_MS);
  try {
    const request = await toRequest(history, options);
    for await (const chunk of api.chat(request, key.current(), controller.signal)) {
      builder.add(chunk);
      chats.notify();
    }
  } catch (error) {
    if (controller.signal.aborted) reply.finish = "stopped";
    else fail(reply, error);
  }
  clearInterval(timer);
  await save();
  chats.streaming.delete(chat);
  return reply;
}

/**
 * @param {chats.Reply} reply
 * @param {unknown} error
 */
function fail(reply, error) {
  reply.finish = "failed";
  reply.error = reason(error);
  if (api.isUnauthorized(error)) {
    reply.error = "The server did not accept the API key.";
    models.askForKey(true);
  } else if (error instanceof api.Refusal) {
    settings.showRefusal(error);
    // A model or an adapter may have been unloaded.
    if (error.status === 404) models.refresh();
  }
}
