// The calls that the console makes to its server.

/**
 * @typedef {{id: string, type: "function", function: {name: string, arguments: string}}} ToolCall
 * @typedef {{role: string, content: string, reasoning?: string, tool_calls?: ToolCall[], tool_call_id?: string}} Message
 * @typedef {{index: number, id?: string, function: {name?: string, arguments: string}}} CallDelta
 * @typedef {{content?: string, reasoning?: string, tool_calls?: CallDelta[]}} Delta
 * @typedef {{prompt_tokens: number, completion_tokens: number, prompt_tokens_details: {cached_tokens: number}}} Usage
 * @typedef {{choices: {delta: Delta, finish_reason: string | null}[], usage: Usage}} Chunk
 */

export class Unauthorized extends Error {}

/**
 * @param {string} path
 * @param {string} key
 * @param {RequestInit} [options]
 * @returns {Promise<Response>}
 */
async function call(path, key, options) {
  const response = await fetch(path, { ...options, headers: key ? { authorization: `Bearer ${key}` } : {} });
  if (response.ok) return response;
  if (response.status === 401) throw new Unauthorized("This server needs its API key. Enter it under Settings.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

/**
 * @param {string} key
 * @returns {Promise<{id: string, max_model_len: number}>}
 */
export async function model(key) {
  /** @type {{id: string, max_model_len: number, task?: string}[]} */
  const models = (await (await call("v1/models", key)).json()).data;
  // Only embedding models and rerankers have a task.
  const chatModel = models.find(({ task }) => task === undefined);
  if (chatModel === undefined) throw new Error("This server has no model to chat with. Its routes are under API.");
  return chatModel;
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
  for (let read = await reader?.read(); read?.value !== undefined; read = await reader?.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

/**
 * Why the server is not ready, or nothing if it is.
 * @returns {Promise<string>}
 */
export async function trouble() {
  const response = await fetch("health").catch(() => null);
  if (!response) return "The server does not answer";
  return response.ok ? "" : (await response.text()).replace(/^\{.*/s, "Not ready");
}

/**
 * Prometheus's series by name, without their prefix, summed over their labels.
 * @returns {Promise<Map<string, number>>}
 */
export async function metrics() {
  const text = await (await call("prometheus/metrics", "")).text();
  const series = new Map();
  for (const [, name, value] of text.matchAll(/^trtllm_(\w+)\{.*\} (\S+)$/gm)) {
    series.set(name, (series.get(name) ?? 0) + Number(value));
  }
  return series;
}
