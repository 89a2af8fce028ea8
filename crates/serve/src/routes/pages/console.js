// The console: a chat with the model, beside the server's load.

import * as api from "./api.js";
import { Charts, round } from "./charts.js";
import { byId } from "./dom.js";
import * as settings from "./settings.js";
import { Reply, UserTurn } from "./turns.js";

const POLL_MS = 1000;

const log = byId("turns", HTMLDivElement);
const message = byId("message", HTMLTextAreaElement);
const error = byId("error", HTMLParagraphElement);
const charts = new Charts(byId("charts", HTMLDivElement));

/** @type {(UserTurn | Reply)[]} */
let turns = [];
/** @type {AbortController | null} */
let running = null;

/** Sends what has been typed. With nothing typed, it sends the results of the last reply's calls. */
async function send() {
  const last = turns.at(-1);
  const typed = message.value.trim() ? [new UserTurn(message.value)] : [];
  if (running || !(typed.length || (last instanceof Reply && last.calls.length))) return;

  const reply = new Reply();
  const added = [...typed, reply];
  const history = [...turns, ...typed].flatMap((turn) => turn.messages());
  turns.push(...added);
  log.append(...added.map((turn) => turn.element));
  log.scrollTop = log.scrollHeight;
  message.value = error.textContent = "";
  const controller = new AbortController();
  setRunning(controller);
  try {
    for await (const chunk of api.chat(settings.request(history), settings.key.value.trim(), controller.signal)) {
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 50;
      reply.add(chunk);
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    }
    reply.calls[0]?.result.focus();
  } catch (cause) {
    if (!controller.signal.aborted) report(cause);
    reply.cutShort(controller.signal.aborted ? "stopped" : "failed");
    if (!reply.hasBegun) {
      // The message goes back where it can be sent again.
      turns = turns.filter((turn) => !added.includes(turn));
      for (const turn of added) turn.element.remove();
      message.value ||= typed[0]?.content ?? "";
    }
  }
  setRunning(null);
}

/** @param {AbortController | null} controller */
function setRunning(controller) {
  running = controller;
  byId("send", HTMLButtonElement).hidden = running !== null;
  byId("stop", HTMLButtonElement).hidden = running === null;
}

/** @param {unknown} cause */
function report(cause) {
  if (cause instanceof api.Unauthorized) settings.askForKey();
  error.textContent = cause instanceof Error ? cause.message : String(cause);
}

async function showModel() {
  try {
    const { id, max_model_len } = await api.model(settings.key.value.trim());
    byId("model", HTMLSpanElement).textContent = `${id} · ${round(max_model_len)} tokens of context`;
    error.textContent = "";
  } catch (cause) {
    report(cause);
  }
}

async function poll() {
  const [trouble, series] = await Promise.all([api.trouble(), api.metrics().catch(() => null)]);
  const health = byId("health", HTMLSpanElement);
  health.textContent = trouble || "Ready";
  health.classList.toggle("failing", trouble !== "");
  if (series) charts.add(series);
  setTimeout(poll, POLL_MS);
}

/** @param {KeyboardEvent} event */
function sendOnEnter(event) {
  const isField = event.target === message || event.target instanceof HTMLInputElement;
  if (isField && event.key === "Enter" && !event.shiftKey && !event.isComposing) {
    event.preventDefault();
    send();
  }
}

message.addEventListener("keydown", sendOnEnter);
log.addEventListener("keydown", sendOnEnter);
byId("composer", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("stop", HTMLButtonElement).addEventListener("click", () => running?.abort());
byId("clear", HTMLButtonElement).addEventListener("click", () => {
  running?.abort();
  turns = [];
  log.replaceChildren();
  error.textContent = "";
});
settings.key.addEventListener("change", showModel);
message.focus();
showModel();
poll();
