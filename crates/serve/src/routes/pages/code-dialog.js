// The dialog that shows the open chat's request as code.

import { turnsToSend } from "./conversation.js";
import { byId } from "./dom.js";
import { toRequest } from "./generate.js";
import * as key from "./key.js";
import { codeBlock } from "./markdown.js";
import * as models from "./models.js";
import * as settings from "./settings.js";
import { curl, python } from "./snippets.js";

/** @type {import("./chats.js").UserTurn} */
const EXAMPLE_TURN = { role: "user", id: "example", text: "Hello!", images: [] };

const dialog = byId("code-dialog", HTMLDialogElement);

/** @type {Record<string, unknown>} */
let request = {};

async function open() {
  const fields = settings.read();
  if (!fields) return;
  const turns = turnsToSend();
  const options = { model: models.chosen()?.id ?? "MODEL", fields, systemPrompt: settings.systemPrompt.value };
  request = await toRequest(turns.length > 0 ? turns : [EXAMPLE_TURN], options);
  show();
  dialog.showModal();
}

function show() {
  const needsKey = key.current() !== "" || models.state() === "needs a key";
  const server = { baseUrl: new URL("v1", location.href).href, needsKey };
  const isPython = byId("as-python", HTMLInputElement).checked;
  const code = isPython ? python(request, server) : curl(request, server);
  // An image is megabytes of base64. It is copied whole, and shown shortened.
  const shortened = code.replace(/("data:image\/\w+;base64,[^"]{24})[^"]+/g, "$1…");
  byId("snippet", HTMLElement).replaceChildren(codeBlock(shortened.trimEnd(), isPython ? "python" : "bash", code));
}

byId("open-code", HTMLButtonElement).addEventListener("click", open);
dialog.addEventListener("change", show);
