// The turns of the conversation, as they are shown and as they are sent back.

import { round } from "./charts.js";
import { make } from "./dom.js";

/** @typedef {import("./api.js").Message} Message */

export class UserTurn {
  /** @param {string} content */
  constructor(content) {
    this.content = content;
    this.element = make("div", "turn user text", content);
  }

  /** @returns {Message[]} */
  messages() {
    return [{ role: "user", content: this.content }];
  }
}

/** A tool call, with a field for its result: the console runs no tools. */
class Call {
  arguments = make("div", "text");
  result = Object.assign(make("input", ""), {
    placeholder: "Type the result, and press Enter",
    ariaLabel: "The tool's result",
  });

  /**
   * @param {string} id
   * @param {string} name
   */
  constructor(id, name) {
    this.id = id;
    this.name = name;
    this.element = make("div", "call", make("strong", "name", name), this.arguments, this.result);
  }
}

export class Reply {
  /** @type {Call[]} */
  calls = [];
  #reasoning = make("div", "text");
  #aside = Object.assign(make("details", "reasoning", make("summary", "", "Reasoning"), this.#reasoning), {
    open: true,
    hidden: true,
  });
  #content = make("div", "content text");
  #timings = make("div", "timings", "Waiting for the first token");
  element = make("div", "turn assistant", this.#aside, this.#content, this.#timings);
  #sent = performance.now();
  /** @type {{at: number, tokens: number} | undefined} */
  #first;
  #finish = "";

  /** @param {import("./api.js").Chunk} chunk */
  add({ choices, usage }) {
    for (const { delta, finish_reason } of choices) {
      this.#aside.hidden &&= !delta.reasoning;
      this.#reasoning.append(delta.reasoning ?? "");
      this.#content.append(delta.content ?? "");
      for (const { index, id, function: part } of delta.tool_calls ?? []) {
        this.calls[index] ??= new Call(id ?? "", part.name ?? "");
        this.calls[index].arguments.append(part.arguments);
        this.#timings.before(this.calls[index].element);
      }
      this.#finish = finish_reason ?? this.#finish;
    }
    if (usage.completion_tokens > 0) this.#time(usage);
  }

  /** Whether the model has written anything. */
  get hasBegun() {
    return this.#first !== undefined;
  }

  /** @param {string} how */
  cutShort(how) {
    this.#timings.append(` · ${how}`);
  }

  /**
   * The times are the browser's, so they include the queue and the network.
   * @param {import("./api.js").Usage} usage
   */
  #time({ prompt_tokens, completion_tokens, prompt_tokens_details }) {
    const now = performance.now();
    this.#first ??= { at: now, tokens: completion_tokens };
    const later = completion_tokens - this.#first.tokens;
    const figures = [
      `first token ${round(this.#first.at - this.#sent)} ms`,
      later > 0 && now > this.#first.at && `${round((1000 * later) / (now - this.#first.at))} tokens/s`,
      `${round((now - this.#sent) / 1000)} s in all`,
      `${prompt_tokens} prompt tokens (${prompt_tokens_details.cached_tokens} cached)`,
      `${completion_tokens} output`,
      this.#finish,
    ];
    this.#timings.textContent = figures.filter(Boolean).join(" · ");
  }

  /**
   * The reply, and the result of each of its calls.
   * @returns {Message[]}
   */
  messages() {
    const reply = {
      role: "assistant",
      content: this.#content.textContent,
      reasoning: this.#reasoning.textContent,
      tool_calls: this.calls.map((call) => ({
        id: call.id,
        type: /** @type {const} */ ("function"),
        function: { name: call.name, arguments: call.arguments.textContent },
      })),
    };
    return [reply, ...this.calls.map((call) => ({ role: "tool", tool_call_id: call.id, content: call.result.value }))];
  }
}
