// The calls that the console makes to its server.

/**
 * @typedef {{index: number, id?: string, function: {name?: string, arguments?: string}}} CallDelta
 * @typedef {{content?: string, reasoning?: string, tool_calls?: CallDelta[]}} Delta
 * @typedef {{token: string, logprob: number}} Candidate
 * @typedef {Candidate & {bytes: number[] | null, top_logprobs: Candidate[]}} Logprob
 * @typedef {{delta: Delta, logprobs?: {content: Logprob[] | null}, finish_reason: string | null}} Choice
 * @typedef {{prompt_tokens: number, completion_tokens: number, prompt_tokens_details: {cached_tokens: number}}} Usage
 * @typedef {{model: string, choices: Choice[], usage: Usage}} Chunk
 * @typedef {{stage: "downloading" | "loading", name: string, done_bytes: number, total_bytes: number | null}} Progress
 * @typedef {"loading" | "ready" | "stopping" | "failed" | "offline" | "unresponsive"} State
 * @typedef {{state: State, instance?: string, cause?: string, progress?: Progress | null}} Status
 * @typedef {"requests" | "input_tokens" | "cached_tokens" | "output_tokens" | "reasoning_tokens"} Count
 * @typedef {{tenant: string, date: string, model: string} & Record<Count, number>} DailyUsage
 */

/**
 * @typedef {object} Model
 * @property {string} id
 * @property {number} max_model_len
 * @property {string} [task] Only embedding models and rerankers have one.
 * @property {string} [parent] Only adapters have one.
 * @property {string[]} [input_modalities]
 * @property {"unloaded" | "failed"} [status]
 */

/** A frozen server accepts connections and never answers, so only a time limit reveals it. */
const POLL_TIMEOUT_MS = 3000;
const LOOKUP_TIMEOUT_MS = 15_000;
const CONNECTION_LOST = "The connection to the server was lost before the reply ended.";

/** The server answered with an error. */
export class Refusal extends Error {
  /**
   * @param {string} message
   * @param {number} status
   * @param {string} param The request's field that is at fault, if the server named one.
   */
  constructor(message, status, param) {
    super(message);
    this.status = status;
    this.param = param;
  }
}

/**
 * @param {unknown} error
 * @returns {boolean}
 */
export function isUnauthorized(error) {
  return error instanceof Refusal && error.status === 401;
}

/**
 * @param {string} path
 * @param {string} key
 * @param {RequestInit} [options]
 * @returns {Promise<Response>}
 */
async function call(path, key, options = { signal: AbortSignal.timeout(LOOKUP_TIMEOUT_MS) }) {
  // No server has such a key, and the browser would not put it in a header.
  if (/[^ -~]/.test(key)) throw new Refusal("That key was refused.", 401, "");
  const headers = new Headers(key ? { authorization: `Bearer ${key}` } : {});
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch((cause) => {
    throw new Error("The server could not be reached.", { cause });
  });
  if (response.ok) return response;

  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  const wait = response.headers.get("retry-after");
  const advice = wait ? ` (Try again in ${wait} s.)` : "";
  throw new Refusal(message + advice, response.status, body?.error?.param ?? "");
}

/** @returns {Promise<Status>} */
export async function status() {
  const signal = AbortSignal.timeout(POLL_TIMEOUT_MS);
  try {
    const response = await call("console/status", "", { signal });
    return await response.json();
  } catch (error) {
    if (error instanceof Refusal) return { state: "offline", cause: error.message };
    return { state: signal.aborted ? "unresponsive" : "offline" };
  }
}

/**
 * Prometheus's series by name, without their prefix. Each has a value for each set of labels.
 * @returns {Promise<Map<string, number[]>>}
 */
export async function metrics() {
  const response = await call("prometheus/metrics", "", { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
  const text = await response.text();
  const series = new Map();
  for (const [, name, value] of text.matchAll(/^trtllm_(\w+)\{.*\} (\S+)$/gm)) {
    series.set(name, [...(series.get(name) ?? []), Number(value)]);
  }
  return series;
}

/**
 * @param {string} key
 * @returns {Promise<Model[]>}
 */
export async function models(key) {
  const response = await call("v1/models", key);
  return (await response.json()).data;
}

/**
 * @param {"v1/usage" | "admin/usage"} path
 * @param {string} key
 * @param {{start_date: string, end_date: string}} days
 * @returns {Promise<DailyUsage[]>}
 */
export async function usage(path, key, days) {
  const response = await call(`${path}?${new URLSearchParams(days)}`, key);
  return (await response.json()).data;
}

/**
 * The chunks of a chat's reply. Each has the usage so far.
 * @param {object} request
 * @param {string} key
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* chat(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { continuous_usage_stats: true } });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const read = await reader?.read().catch(() => undefined);
    if (read?.value === undefined) throw new Error(CONNECTION_LOST);
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
