// A model's reply as plain data, and how the chunks of a stream add to it.

import { newId } from "./chats.js";

/** Chunks can arrive in a burst, so a rate over a shorter time would say nothing of the model. */
const MIN_TIMED_MS = 50;

/**
 * @typedef {{id: string, name: string, arguments: string, result?: string}} Call It has a result once that is sent.
 * @typedef {{text: string, logprob: number, count: number, candidates: import("./api.js").Candidate[]}} Token
 * @typedef {{firstTokenMs: number, totalMs: number, tokensPerSecond?: number, usage: import("./api.js").Usage}} Timings
 */

/**
 * @typedef {object} Reply
 * @property {"assistant"} role
 * @property {string} id
 * @property {string} model
 * @property {string} text
 * @property {string} reasoning
 * @property {Call[]} calls
 * @property {Token[]} tokens Empty unless logprobs were asked for.
 * @property {boolean} isJson Whether a schema constrained the text.
 * @property {Timings} [timings]
 * @property {string} [finish] The server's `finish_reason`, or `stopped` or `failed`.
 * @property {string} [error]
 */

/**
 * The calls whose results the model is waiting for. A call that was cut short has no whole arguments, and needs none.
 * @param {import("./chats.js").Turn | undefined} turn
 * @returns {Call[]}
 */
export function openCalls(turn) {
  if (turn?.role !== "assistant" || turn.finish !== "tool_calls") return [];
  return turn.calls.filter((call) => call.result === undefined);
}

export class ReplyBuilder {
  #sentAt = performance.now();
  /** @type {{at: number, tokens: number} | undefined} */
  #firstChunk;
  #decoder = new TextDecoder();
  /** @type {import("./api.js").Logprob[]} */
  #partOfCharacter = [];

  /**
   * @param {string} model
   * @param {boolean} isJson
   */
  constructor(model, isJson) {
    /** @type {Reply} */
    this.reply = { role: "assistant", id: newId(), model, text: "", reasoning: "", calls: [], tokens: [], isJson };
  }

  /** @param {import("./api.js").Chunk} chunk */
  add({ model, choices, usage }) {
    const { reply } = this;
    reply.model = model;
    for (const { delta, logprobs, finish_reason } of choices) {
      reply.reasoning += delta.reasoning ?? "";
      reply.text += delta.content ?? "";
      for (const { index, id, function: part } of delta.tool_calls ?? []) {
        reply.calls[index] ??= { id: id ?? "", name: part.name ?? "", arguments: "" };
        reply.calls[index].arguments += part.arguments ?? "";
      }
      for (const logprob of logprobs?.content ?? []) this.#addToken(logprob);
      reply.finish = finish_reason ?? reply.finish;
    }
    if (usage.completion_tokens > 0) this.#time(usage);
  }

  /**
   * A character such as an emoji may take several tokens. They are shown as one, with their joint probability.
   * @param {import("./api.js").Logprob} token
   */
  #addToken(token) {
    this.#partOfCharacter.push(token);
    const text = token.bytes ? this.#decoder.decode(Uint8Array.from(token.bytes), { stream: true }) : token.token;
    if (text === "") return;
    const parts = this.#partOfCharacter.splice(0);
    const logprob = parts.reduce((sum, part) => sum + part.logprob, 0);
    const candidates = parts.length === 1 ? token.top_logprobs.map(({ token, logprob }) => ({ token, logprob })) : [];
    this.reply.tokens.push({ text, logprob, count: parts.length, candidates });
  }

  /**
   * The times are the browser's, so they include the queue and the network.
   * @param {import("./api.js").Usage} usage
   */
  #time(usage) {
    const now = performance.now();
    this.#firstChunk ??= { at: now, tokens: usage.completion_tokens };
    const laterTokens = usage.completion_tokens - this.#firstChunk.tokens;
    const laterMs = now - this.#firstChunk.at;
    this.reply.timings = {
      firstTokenMs: this.#firstChunk.at - this.#sentAt,
      totalMs: now - this.#sentAt,
      tokensPerSecond: laterTokens > 0 && laterMs >= MIN_TIMED_MS ? (1000 * laterTokens) / laterMs : undefined,
      usage,
    };
  }
}
