// A model's reply: its reasoning, text, tool calls and timings.

import { CallsView } from "./calls-view.js";
import { copyButton } from "./clipboard.js";
import { iconButton, make, setText } from "./dom.js";
import { round } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { TokenView } from "./token-view.js";

/** @typedef {import("./reply.js").Reply} Reply */

export class ReplyView {
  #reasoningText = make("div", {});
  #reasoning = make("details", { className: "reasoning", open: true }, make("summary", {}, "Reasoning"));
  #markdown = new MarkdownView();
  #outcome = make("p", { className: "outcome" });
  #timings = make("span", { className: "timings" });
  #wantsTokens = true;
  #isStreaming = false;
  #tokensButton = iconButton("tokens", "Show token probabilities", () => {
    this.#wantsTokens = !this.#wantsTokens;
    this.#showText();
  });

  /**
   * @param {Reply} reply
   * @param {import("./transcript.js").Actions} actions
   */
  constructor(reply, actions) {
    this.reply = reply;
    this.tokens = new TokenView(reply.id);
    this.calls = new CallsView(actions.sendResults);
    this.copyButton = copyButton("Copy reply", () => this.reply.text);
    this.retryButton = make("button", { type: "button", onclick: () => actions.regenerate(reply.id) }, "Try again");
    this.regenerateButton = iconButton("regenerate", "Regenerate", () => actions.regenerate(reply.id));
    this.#reasoning.append(this.#reasoningText);
    const buttons = [this.retryButton, this.copyButton, this.regenerateButton, this.#tokensButton];
    const footer = make("div", { className: "actions" }, ...buttons, this.#timings);
    const parts = [this.#reasoning, this.#markdown.element, this.tokens.element, this.calls.element, this.#outcome];
    this.element = make("article", { className: "turn assistant", ariaLabel: "Reply" }, ...parts, footer);
  }

  /**
   * @param {Reply} reply
   * @param {boolean} isStreaming
   */
  update(reply, isStreaming) {
    this.reply = reply;
    this.#isStreaming = isStreaming;
    this.element.ariaBusy = String(isStreaming);
    this.#reasoning.hidden = reply.reasoning === "";
    setText(this.#reasoningText, reply.reasoning.trim());
    this.#showText();
    this.calls.update(reply);

    const hasFailed = reply.finish === "failed";
    this.#outcome.classList.toggle("problem", hasFailed);
    setText(this.#outcome, outcome(reply, isStreaming));
    setText(this.#timings, describeTimings(reply));
    this.copyButton.hidden = reply.text === "";
    this.retryButton.hidden = !hasFailed;
    this.regenerateButton.hidden = isStreaming || hasFailed;
  }

  #showText() {
    const { text, tokens, isJson } = this.reply;
    const showsTokens = this.#wantsTokens && tokens.length > 0;
    this.#tokensButton.hidden = tokens.length === 0;
    this.#tokensButton.ariaPressed = String(showsTokens);
    this.tokens.element.hidden = !showsTokens;
    this.#markdown.element.hidden = showsTokens;
    if (showsTokens) this.tokens.show(tokens);
    // No line of JSON starts with a backtick, so nothing in the text can close this fence.
    else this.#markdown.show(isJson && text ? `\`\`\`json\n${text}\n\`\`\`` : text, this.#isStreaming);
  }
}

/**
 * What to say of a reply that has not simply ended.
 * @param {Reply} reply
 * @param {boolean} isStreaming
 * @returns {string}
 */
export function outcome({ finish, error, timings }, isStreaming) {
  if (isStreaming) return timings ? "" : "Waiting for the first token…";
  if (finish === undefined) return "This reply is unfinished. The page was closed, or another tab is receiving it.";
  if (finish === "stopped") return timings ? "Stopped." : "Stopped before the first token.";
  if (finish === "length") return "The reply reached Max tokens, or the end of the model's context.";
  return error ?? "";
}

/**
 * @param {Reply} reply
 * @returns {string}
 */
function describeTimings({ model, timings }) {
  if (!timings) return "";
  const { firstTokenMs, tokensPerSecond, totalMs, usage } = timings;
  const figures = [
    model,
    `first token ${round(firstTokenMs)} ms`,
    tokensPerSecond && `${round(tokensPerSecond)} tokens/s`,
    `${round(totalMs / 1000)} s in all`,
    `${round(usage.prompt_tokens)} prompt tokens (${round(usage.prompt_tokens_details.cached_tokens)} cached)`,
    `${round(usage.completion_tokens)} output`,
  ];
  return figures.filter(Boolean).join(" · ");
}
