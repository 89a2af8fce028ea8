// A request as a `curl` command or a Python program. Both read the API key from the environment, and never contain it.

/** @typedef {{baseUrl: string, needsKey: boolean}} Server */

/**
 * The body is a quoted here-document, so the shell changes nothing in it and it may be of any length.
 * @param {Record<string, unknown>} request
 * @param {Server} server
 * @returns {string}
 */
export function curl(request, { baseUrl, needsKey }) {
  const words = [
    `curl '${baseUrl.replaceAll("'", "%27")}/chat/completions'`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? ['-H "Authorization: Bearer $HILT_API_KEY"'] : []),
    "--data-binary @- <<'JSON'",
  ];
  return `${words.join(" \\\n  ")}\n${JSON.stringify(request, null, 2)}\nJSON\n`;
}

/**
 * @param {Record<string, unknown>} request
 * @param {Server} server
 * @returns {string}
 */
export function python(request, { baseUrl, needsKey }) {
  // OpenAI's client has no parameter for `top_k`.
  const { top_k, ...parameters } = request;
  if (top_k !== undefined) parameters.extra_body = { top_k };
  const apiKey = needsKey ? 'os.environ["HILT_API_KEY"]' : '"unused"';
  const lines = [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${JSON.stringify(baseUrl)}, api_key=${apiKey})`,
    "completion = client.chat.completions.create(",
    ...Object.entries(parameters).map(([name, value]) => `    ${name}=${pythonLiteral(value)},`),
    ")",
    "message = completion.choices[0].message",
    "print(message.tool_calls or message.content)",
  ];
  return `${lines.join("\n")}\n`;
}

/**
 * JSON is valid Python, except for three words. The pattern also matches whole strings, to skip the words inside them.
 * @param {unknown} value
 * @returns {string}
 */
function pythonLiteral(value) {
  /** @type {Record<string, string>} */
  const words = { true: "True", false: "False", null: "None" };
  const json = JSON.stringify(value, null, 4);
  const literal = json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|true|false|null/g, (match) => words[match] ?? match);
  return literal.replaceAll("\n", "\n    ");
}
