// Polls the server, and shows its state and its load.

import * as api from "./api.js";
import * as charts from "./charts.js";
import { byId, setText } from "./dom.js";
import { bytes } from "./format.js";
import * as models from "./models.js";
import { complain } from "./notices.js";

const POLL_MS = 1000;

/** @type {Record<api.State, {label: string, explanation: string}>} */
const STATES = {
  ready: { label: "Ready", explanation: "" },
  loading: { label: "Loading", explanation: "The model is loading. You can write your message in the meantime." },
  stopping: { label: "Stopping", explanation: "The server is shutting down. This page will reconnect by itself." },
  failed: { label: "Failed", explanation: "The server has failed." },
  offline: { label: "Offline", explanation: "The server cannot be reached. This page will reconnect by itself." },
  unresponsive: { label: "Not responding", explanation: "The server does not answer. This page keeps trying." },
};

/** @type {api.Status | undefined} */
let latest;

/**
 * A server that has failed, or is slow to answer, may still have a model that works. So a request is let through.
 * @returns {string} Why a request cannot be sent now, or nothing if it can.
 */
export function obstacle() {
  if (latest?.state === "loading") return "The model is still loading.";
  if (latest?.state === "stopping") return "The server is shutting down.";
  if (latest?.state === "offline") return "The server is not running.";
  return "";
}

export async function poll() {
  const status = await api.status();
  const isAnotherProcess = status.instance !== latest?.instance;
  if (isAnotherProcess) {
    charts.interrupt();
    models.markUnknown();
  }
  const hasChanged = status.state !== latest?.state;
  latest = status;

  const isServing = status.state === "ready" || status.state === "failed";
  // The models come first, so that "Ready" never stands beside the name of an earlier server's model.
  if (isServing && (hasChanged || models.state() === "unknown")) await models.refresh();
  if (hasChanged && status.state === "ready") complain("");
  show(status);

  const series = isServing ? await api.metrics().catch(() => null) : null;
  charts.add(series);
  setTimeout(poll, POLL_MS);
}

/** @param {api.Status} status */
function show({ state, cause, progress }) {
  document.body.dataset.state = state;
  setText(byId("health", HTMLElement), STATES[state].label);
  byId("server-notice", HTMLElement).hidden = state === "ready";
  setText(byId("server-explanation", HTMLElement), `${STATES[state].explanation} ${cause ?? ""}`.trim());

  const bar = byId("progress", HTMLProgressElement);
  bar.hidden = state !== "loading";
  // A bar with no value shows activity, and no amount.
  if (progress?.total_bytes) bar.value = progress.done_bytes / progress.total_bytes;
  else bar.removeAttribute("value");
  setText(byId("progress-text", HTMLElement), progress ? describe(progress) : "");
}

/**
 * @param {api.Progress} progress
 * @returns {string}
 */
function describe({ stage, name, done_bytes, total_bytes }) {
  const activity = `${stage === "downloading" ? "Downloading" : "Loading"} ${name}`;
  if (total_bytes) return `${activity}: ${bytes(done_bytes)} of ${bytes(total_bytes)}`;
  return done_bytes > 0 ? `${activity}: ${bytes(done_bytes)}` : activity;
}
