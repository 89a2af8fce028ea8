// A reply's tool calls. The console runs no tools, so the user types each result. A result that was sent is fixed.

import { make, onSubmit, setProblem, setText, submitOnEnter } from "./dom.js";
import { forget, keepValue } from "./remembered.js";
import { openCalls } from "./reply.js";

class CallView {
  #arguments = make("div", { className: "arguments" });
  #sentResult = make("div", { className: "result" });
  field = make("textarea", { rows: 1, placeholder: "Type what the tool returned" });

  /**
   * @param {string} id
   * @param {string} name
   */
  constructor(id, name) {
    this.draftKey = `result.${id}`;
    const problem = make("p", { id: `problem-${id}`, className: "problem", role: "alert" });
    this.field.setAttribute("aria-describedby", problem.id);
    keepValue(this.field, this.draftKey);
    submitOnEnter(this.field);
    this.editor = make("div", {}, make("label", {}, `Result of ${name}`, this.field), problem);
    const title = make("strong", { className: "name" }, name);
    this.element = make("div", { className: "call" }, title, this.#arguments, this.#sentResult, this.editor);
  }

  /**
   * @param {import("./reply.js").Call} call
   * @param {boolean} isOpen
   */
  update(call, isOpen) {
    setText(this.#arguments, call.arguments);
    setText(this.#sentResult, call.result ?? "");
    this.editor.hidden = !isOpen;
  }

  /** @returns {boolean} */
  check() {
    const isEmpty = this.field.value.trim() === "";
    setProblem(this.field, isEmpty ? "Type the tool's result first." : "");
    return !isEmpty;
  }
}

export class CallsView {
  /** @type {CallView[]} */
  #calls = [];
  #button = make("button", { className: "primary" });
  element = make("form", { className: "calls" }, this.#button);

  /** @param {(results: string[]) => boolean} send Gives whether the results were sent. */
  constructor(send) {
    onSubmit(this.element, () => {
      const empty = this.#calls.filter((call) => !call.check());
      if (empty.length > 0) return empty[0].field.focus();
      if (!send(this.#calls.map((call) => call.field.value))) return;
      for (const call of this.#calls) forget(call.draftKey);
    });
  }

  /** @param {import("./reply.js").Reply} reply */
  update(reply) {
    const isOpen = openCalls(reply).length > 0;
    for (const [index, call] of reply.calls.entries()) {
      if (!this.#calls[index]) {
        this.#calls[index] = new CallView(`${reply.id}-${index}`, call.name);
        this.#button.before(this.#calls[index].element);
      }
      this.#calls[index].update(call, isOpen);
    }
    this.element.hidden = reply.calls.length === 0;
    this.#button.hidden = !isOpen;
    setText(this.#button, reply.calls.length > 1 ? "Send results" : "Send result");
  }
}
