// The picker of models and adapters. Listing them needs the API key, so this is also where a key is tried.

import * as api from "./api.js";
import { byId, make, onSubmit, setText } from "./dom.js";
import { reason, round } from "./format.js";
import * as key from "./key.js";
import { complain } from "./notices.js";
import { recall, remember } from "./remembered.js";

const KEY_REFUSED = "That key was refused.";
const STATUS_LABELS = { unloaded: "not loaded", failed: "failed" };

const picker = byId("model", HTMLSelectElement);

/** @type {api.Model[]} */
let models = [];
/** @type {"unknown" | "needs a key" | "listed"} */
let listState = "unknown";

/** @returns {api.Model | undefined} */
export function chosen() {
  return models.find((model) => model.id === picker.value);
}

/** @returns {typeof listState} */
export function state() {
  return listState;
}

/** Another server process may have other models, and other keys. */
export function markUnknown() {
  listState = "unknown";
}

/**
 * Asks for a key, after the server has refused the one in use.
 * @param {boolean} takesFocus
 */
export function askForKey(takesFocus) {
  listState = "needs a key";
  show([], "Needs an API key");
  key.ask(key.current() ? KEY_REFUSED : "", takesFocus);
}

export async function refresh() {
  const usedKey = key.current();
  try {
    const listed = await api.models(usedKey);
    if (usedKey !== key.current()) return;
    if (listState !== "listed") key.close();
    accept(listed);
  } catch (error) {
    // After any other error, the server's status says what is wrong, and the next poll tries again.
    if (!api.isUnauthorized(error) || usedKey !== key.current()) return;
    const isTyping = byId("message", HTMLTextAreaElement).value !== "";
    askForKey(!isTyping);
  }
}

async function tryTypedKey() {
  const typed = key.field.value.trim();
  if (typed === "") return key.ask("Enter the key first.", true);
  try {
    accept(await api.models(typed));
    key.use(typed);
    key.close();
    complain("");
  } catch (error) {
    key.ask(api.isUnauthorized(error) ? KEY_REFUSED : reason(error), true);
  }
}

/** @param {api.Model[]} listed */
function accept(listed) {
  listState = "listed";
  const generators = listed.filter((model) => model.task === undefined);
  show(generators, "No model to chat with");
}

/**
 * @param {api.Model[]} listed
 * @param {string} placeholder What the picker says if the list is empty.
 */
function show(listed, placeholder) {
  const before = models.map(label).join();
  models = listed;
  picker.disabled = models.length === 0;
  // Replacing the options would close the list while the user reads it.
  if (picker.disabled || before !== models.map(label).join()) {
    const options = models.map((model) => make("option", { value: model.id }, label(model)));
    picker.replaceChildren(...(picker.disabled ? [make("option", {}, placeholder)] : options));
    const preferred = models.find((model) => model.id === recall("model"));
    if (preferred) picker.value = preferred.id;
  }
  describeChosen();
}

/**
 * @param {api.Model} model
 * @returns {string}
 */
function label({ id, parent, status }) {
  const notes = [parent && `adapter of ${parent}`, status && STATUS_LABELS[status]].filter(Boolean);
  return notes.length > 0 ? `${id} (${notes.join(", ")})` : id;
}

function describeChosen() {
  const model = chosen();
  setText(byId("context", HTMLElement), model ? `${round(model.max_model_len)} tokens of context` : "");
  byId("attach", HTMLButtonElement).hidden = !seesImages();
}

/** @returns {boolean} */
export function seesImages() {
  return chosen()?.input_modalities?.includes("image") ?? false;
}

picker.addEventListener("change", () => {
  remember("model", picker.value);
  describeChosen();
  complain("");
});
// Models and adapters can be loaded at any time. Polling for them would fill the server's log.
picker.addEventListener("focus", refresh);
addEventListener("focus", () => listState === "listed" && refresh());
onSubmit(key.form, tryTypedKey);
byId("forget-key", HTMLButtonElement).addEventListener("click", () => {
  key.use("");
  key.close();
  refresh();
});
