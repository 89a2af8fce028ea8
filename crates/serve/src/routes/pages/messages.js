// Turns a chat into the `messages` of a request.

import * as images from "./images.js";

/**
 * @param {string} systemPrompt
 * @param {import("./chats.js").Turn[]} turns
 * @returns {Promise<object[]>}
 */
export async function toMessages(systemPrompt, turns) {
  /** @type {object[]} */
  const messages = systemPrompt.trim() ? [{ role: "system", content: systemPrompt }] : [];
  // Many chat templates refuse two user messages in a row. So those that got no reply are joined to the next.
  /** @type {import("./chats.js").UserTurn[]} */
  const unanswered = [];
  for (const turn of turns) {
    if (turn.role === "user") {
      unanswered.push(turn);
      continue;
    }
    const reply = replyMessages(turn);
    if (reply.length > 0) messages.push(...(await userMessages(unanswered.splice(0))), ...reply);
  }
  return [...messages, ...(await userMessages(unanswered))];
}

/**
 * @param {import("./chats.js").UserTurn[]} turns
 * @returns {Promise<object[]>} One message, or none for no turns.
 */
async function userMessages(turns) {
  if (turns.length === 0) return [];
  const text = turns.map((turn) => turn.text).join("\n\n");
  const urls = await Promise.all(turns.flatMap((turn) => turn.images).map(images.dataUrl));
  const imageParts = urls.filter(Boolean).map((url) => ({ type: "image_url", image_url: { url } }));
  const textParts = text ? [{ type: "text", text }] : [];
  return [{ role: "user", content: imageParts.length > 0 ? [...imageParts, ...textParts] : text }];
}

/**
 * The reply and the result of each of its calls, or nothing if the reply is empty.
 * @param {import("./reply.js").Reply} reply
 * @returns {object[]}
 */
function replyMessages({ text, reasoning, calls }) {
  const answered = calls.filter((call) => call.result !== undefined);
  if (text === "" && answered.length === 0) return [];
  const toolCalls = answered.map((call) => ({
    id: call.id,
    type: "function",
    function: { name: call.name, arguments: call.arguments },
  }));
  const message = {
    role: "assistant",
    content: text,
    reasoning: reasoning || undefined,
    tool_calls: toolCalls.length > 0 ? toolCalls : undefined,
  };
  return [message, ...answered.map((call) => ({ role: "tool", tool_call_id: call.id, content: call.result }))];
}
