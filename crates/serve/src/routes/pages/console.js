// The console: chats with the server's models, beside its load. This file starts the page and connects its parts.

import * as chats from "./chats.js";
import "./code-dialog.js";
import * as composer from "./composer.js";
import * as conversation from "./conversation.js";
import { byId, isComposing, onSubmit } from "./dom.js";
import * as server from "./server.js";
import "./usage-dialog.js";

/** A fast model sends hundreds of chunks a second. The page is drawn once for all that arrive within this time. */
const RENDER_DELAY_MS = 40;
/** A huge list or block of code is slow to draw. The page then rests this many times as long, so that it stays usable. */
const REST_PER_RENDER = 8;
const MAX_RENDER_DELAY_MS = 1000;

let renderDelayMs = RENDER_DELAY_MS;
let isRenderScheduled = false;

function scheduleRender() {
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  setTimeout(() => {
    isRenderScheduled = false;
    const start = performance.now();
    conversation.render();
    const restMs = REST_PER_RENDER * (performance.now() - start);
    renderDelayMs = Math.min(Math.max(restMs, RENDER_DELAY_MS), MAX_RENDER_DELAY_MS);
  }, renderDelayMs);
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
  if (event.key === "Escape" && !isComposing(event)) conversation.stop();
});
byId("new-chat", HTMLButtonElement).addEventListener("click", () => {
  location.hash = "";
  composer.field.focus();
});
