// A reply's tokens, coloured by their probabilities. Pointing at one, or moving to it with the arrow keys, shows its rivals.

import { make } from "./dom.js";

/** From the likeliest down. A token is in the first band whose `least` it reaches. */
const BANDS = [
  { least: 0.9, label: "90% or more" },
  { least: 0.5, label: "50 to 90%" },
  { least: 0.1, label: "10 to 50%" },
  { least: 0, label: "under 10%" },
];

/**
 * @param {number} logprob
 * @returns {string}
 */
function percent(logprob) {
  return `${(100 * Math.exp(logprob)).toFixed(1)}%`;
}

export class TokenView {
  /** @type {import("./reply.js").Token[]} */
  #tokens = [];
  #selected = -1;
  #list = make("div", { className: "tokens", role: "listbox", ariaLabel: "Tokens", tabIndex: 0 });
  #details = make("div", { className: "token-details" }, "Point at a token, or use the arrow keys.");

  /** @param {string} id */
  constructor(id) {
    this.id = id;
    const bands = BANDS.map(({ label }, index) => make("span", { className: `band-${index}` }, label));
    const legend = make("div", { className: "token-legend" }, "Probability", ...bands);
    this.element = make("div", {}, this.#list, legend, this.#details);
    this.#list.ariaOrientation = "horizontal";
    this.#list.addEventListener("focus", () => this.#select(Math.max(0, this.#selected)));
    this.#list.addEventListener("keydown", (event) => this.#move(event));
  }

  /** @param {import("./reply.js").Token[]} tokens They only ever grow. */
  show(tokens) {
    this.#tokens = tokens;
    for (let index = this.#list.childElementCount; index < tokens.length; index++) {
      const { text, logprob } = tokens[index];
      const band = BANDS.findIndex(({ least }) => Math.exp(logprob) >= least);
      const option = make("span", { id: `token-${this.id}-${index}`, className: `band-${band}`, role: "option" }, text);
      option.ariaLabel = `${JSON.stringify(text)}, ${percent(logprob)}`;
      option.addEventListener("pointerenter", () => this.#select(index));
      this.#list.append(option);
    }
  }

  /** @param {KeyboardEvent} event */
  #move(event) {
    /** @type {Record<string, number | undefined>} */
    const targets = {
      ArrowLeft: this.#selected - 1,
      ArrowRight: this.#selected + 1,
      Home: 0,
      End: this.#tokens.length - 1,
    };
    const target = targets[event.key];
    if (target === undefined) return;
    event.preventDefault();
    this.#select(target);
    this.#list.children[this.#selected].scrollIntoView({ block: "nearest" });
  }

  /** @param {number} index */
  #select(index) {
    const option = this.#list.children[index];
    if (!option) return;
    this.#list.children[this.#selected]?.removeAttribute("aria-selected");
    this.#selected = index;
    option.ariaSelected = "true";
    this.#list.setAttribute("aria-activedescendant", option.id);

    const { text, logprob, count, candidates } = this.#tokens[index];
    const joined = count > 1 ? `, as ${count} tokens together` : "";
    const figures = ` ${percent(logprob)}, logprob ${logprob.toFixed(3)}${joined}`;
    const rivals = candidates.map((rival) =>
      make("li", {}, make("code", {}, JSON.stringify(rival.token)), ` ${percent(rival.logprob)}`),
    );
    this.#details.replaceChildren(
      make("p", {}, make("code", {}, JSON.stringify(text)), figures),
      make("ol", { ariaLabel: "The likeliest tokens here" }, ...rivals),
    );
  }
}
