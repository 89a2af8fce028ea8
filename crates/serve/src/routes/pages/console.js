// The console: chats with the server's models, beside its load. This file starts the page and connects its parts.

import * as chats from "./chats.js";
import "./code-dialog.js";
import * as composer from "./composer.js";
import * as conversation from "./conversation.js";
import { byId, onSubmit } from "./dom.js";
import * as server from "./server.js";
import "./usage-dialog.js";

/** A fast model sends hundreds of chunks a second. The page is drawn once for all that arrive within this time. */
const RENDER_DELAY_MS = 40;

let isRenderScheduled = false;

function scheduleRender() {
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  setTimeout(() => {
    isRenderScheduled = false;
    conversation.render();
  }, RENDER_DELAY_MS);
}

await chats.load();
conversation.openFromUrl();
// Until now, opening the draft would have overwritten whatever was typed.
composer.field.disabled = false;
if (document.activeElement === document.body) composer.field.focus();
server.poll();

chats.events.addEventListener("change", scheduleRender);
addEventListener("hashchange", () => {
  conversation.openFromUrl();
  composer.field.focus();
});
onSubmit(composer.form, conversation.send);
composer.stopButton.addEventListener("click", conversation.stop);
composer.field.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) conversation.stop();
});
byId("new-chat", HTMLButtonElement).addEventListener("click", () => {
  location.hash = "";
  composer.field.focus();
});
