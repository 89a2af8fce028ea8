// The settings panel.

import { byId, onSubmit, setProblem } from "./dom.js";
import { reason } from "./format.js";
import { reveal } from "./panels.js";
import { PARSERS, toolList } from "./parse-settings.js";
import { keepValue, recall, remember } from "./remembered.js";

/** @typedef {HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement} Field */

const TOP_LOGPROBS = 5;
const EXAMPLE_TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "Gives the weather in a city.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

const fields = Object.keys(PARSERS).map((name) => /** @type {Field} */ (byId(name, HTMLElement)));
const tools = byId("tools", HTMLTextAreaElement);
const logprobs = byId("logprobs", HTMLInputElement);
export const systemPrompt = byId("system", HTMLTextAreaElement);

/**
 * Shows or clears the field's message. An empty field has no value, and is left to the server.
 * @param {Field} field
 * @returns {unknown}
 */
function parse(field) {
  const text = field.value.trim();
  try {
    const value = text === "" ? undefined : PARSERS[field.id](text);
    setProblem(field, "");
    return value;
  } catch (error) {
    setProblem(field, reason(error));
    return undefined;
  }
}

/**
 * The request's fields, other than the model and the messages. If a setting is wrong, this focuses it and gives null.
 * @returns {Record<string, unknown> | null}
 */
export function read() {
  const entries = fields.map((field) => [field.id, parse(field)]);
  const wrong = fields.find((field) => field.ariaInvalid === "true");
  if (wrong) {
    reveal(wrong);
    return null;
  }
  if (logprobs.checked) entries.push(["logprobs", true], ["top_logprobs", TOP_LOGPROBS]);
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}

/**
 * Shows the server's objection at the setting that it names, if it names one.
 * @param {import("./api.js").Refusal} refusal
 */
export function showRefusal({ param, message }) {
  const name = param.split(/[.[]/)[0];
  const field = fields.find((field) => field.id === name);
  if (!field) return;
  setProblem(field, message);
  reveal(field);
}

/** The typed tools are kept. If they cannot be read, nothing is added. */
function addExampleTool() {
  parse(tools);
  if (tools.ariaInvalid === "true") return reveal(tools);
  const typed = toolList(tools.value.trim() || "[]");
  if (typed.some((tool) => tool.function.name === EXAMPLE_TOOL.function.name)) return;
  tools.value = JSON.stringify([...typed, EXAMPLE_TOOL], null, 2);
  tools.dispatchEvent(new Event("input"));
}

for (const field of fields) {
  keepValue(field, `setting.${field.id}`);
  parse(field);
  field.addEventListener("input", () => parse(field));
}
keepValue(systemPrompt, "setting.system");
logprobs.checked = recall("setting.logprobs") === "true";
logprobs.addEventListener("change", () => remember("setting.logprobs", String(logprobs.checked)));
byId("add-example-tool", HTMLButtonElement).addEventListener("click", addExampleTool);
onSubmit(byId("settings", HTMLFormElement), read);
