// The settings panel. The key is kept only in its field.

import { byId } from "./dom.js";

const EXAMPLE_TOOL = {
  type: "function",
  function: {
    name: "get_weather",
    description: "Gives the weather in a city.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};

const form = byId("settings", HTMLFormElement);
const tools = byId("tools", HTMLTextAreaElement);
export const key = byId("key", HTMLInputElement);

form.addEventListener("submit", (event) => event.preventDefault());
byId("example", HTMLButtonElement).addEventListener("click", () => {
  tools.value = JSON.stringify([EXAMPLE_TOOL], null, 2);
});

export function askForKey() {
  byId("key-field", HTMLLabelElement).hidden = false;
}

/**
 * The chat request for these messages. An empty field is left to the server.
 * @param {import("./api.js").Message[]} messages
 * @returns {object}
 */
export function request(messages) {
  const numbers = [...new FormData(form)]
    .filter(([, value]) => value !== "")
    .map(([name, value]) => [name, Number(value)]);
  const system = byId("system", HTMLTextAreaElement).value;
  return {
    ...Object.fromEntries(numbers),
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    reasoning_effort: byId("effort", HTMLSelectElement).value || null,
    tools: readTools(),
  };
}

/** @returns {unknown} */
function readTools() {
  try {
    return JSON.parse(tools.value.trim() || "null");
  } catch (error) {
    throw new Error(`The tools under Settings are not JSON. ${error}`);
  }
}
