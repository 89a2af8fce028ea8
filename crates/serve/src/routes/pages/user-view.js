// A message of the user's, and the editor that takes its place.

import { copyButton } from "./clipboard.js";
import { iconButton, isComposing, make, onSubmit, submitOnEnter } from "./dom.js";
import { thumbnail } from "./images.js";
import { complain } from "./notices.js";
import { forget, keepValue, recall } from "./remembered.js";

export class UserView {
  #field = make("textarea", { ariaLabel: "Edited message" });
  #editButton = iconButton("edit", "Edit", () => this.#setEditing(true));

  /**
   * @param {import("./chats.js").UserTurn} turn It never changes, since an edit makes a new turn.
   * @param {import("./transcript.js").Actions} actions
   */
  constructor(turn, actions) {
    this.turn = turn;
    this.draftKey = `edit.${turn.id}`;
    const buttons = [copyButton("Copy message", () => turn.text), this.#editButton];
    const bubble = make("div", { className: "bubble" }, turn.text);
    this.message = make("div", { className: "message" }, bubble, make("div", { className: "actions" }, ...buttons));

    const cancel = make("button", { type: "button", onclick: () => this.#cancel() }, "Cancel");
    const submit = make("button", { className: "primary" }, "Save and send");
    this.editor = make("form", { className: "editor" }, this.#field, make("div", {}, cancel, submit));
    this.#field.value = turn.text;
    keepValue(this.#field, this.draftKey);
    submitOnEnter(this.#field);
    onSubmit(this.editor, () => {
      if (this.#field.value.trim() === "" && turn.images.length === 0) return complain("The message is empty.");
      if (actions.edit(turn.id, this.#field.value)) forget(this.draftKey);
    });
    this.editor.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !isComposing(event)) this.#cancel();
    });

    // An edit that a reload interrupted is opened again.
    this.editor.hidden = recall(this.draftKey) === null;
    this.message.hidden = !this.editor.hidden;
    const images = make("div", { className: "thumbnails" }, ...turn.images.map(thumbnail));
    this.element = make("article", { className: "turn user", ariaLabel: "You" }, images, this.message, this.editor);
  }

  /** @param {boolean} isEditing */
  #setEditing(isEditing) {
    this.editor.hidden = !isEditing;
    this.message.hidden = isEditing;
    (isEditing ? this.#field : this.#editButton).focus();
  }

  #cancel() {
    forget(this.draftKey);
    this.#field.value = this.turn.text;
    this.#setEditing(false);
  }
}
