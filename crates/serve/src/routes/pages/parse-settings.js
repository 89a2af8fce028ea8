// Reads the text of each setting. A parser gives the value for the request, or throws a message for the user.

import { reason } from "./format.js";

/**
 * @param {string} text
 * @param {number} most
 * @returns {number}
 */
function decimal(text, most) {
  if (/^\d*,\d*$/.test(text)) throw new Error(`Use a point, not a comma: ${text.replace(",", ".")}`);
  const value = /^(\d+\.?\d*|\.\d+)(e-?\d+)?$/i.test(text) ? Number(text) : Number.NaN;
  if (Number.isFinite(value) && value <= most) return value;
  throw new Error(`Enter a number ${most === Infinity ? "of 0 or more" : `from 0 to ${most}`}, such as 0.7.`);
}

/**
 * @param {string} text
 * @param {number} least
 * @returns {number}
 */
function wholeNumber(text, least) {
  const value = /^-?\d+$/.test(text) ? Number(text) : Number.NaN;
  if (Number.isNaN(value) || value < least) {
    throw new Error(`Enter a whole number${least === -Infinity ? "" : ` of ${least} or more`}.`);
  }
  if (!Number.isSafeInteger(value)) throw new Error("The browser would round this number. Use at most 15 digits.");
  return value;
}

/**
 * @param {string} text
 * @returns {unknown}
 */
function json(text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Error(`This is not valid JSON. ${reason(error)}`);
  }
}

/**
 * @param {string} text
 * @returns {{function: {name: string}}[]}
 */
export function toolList(text) {
  const tools = json(text);
  if (!Array.isArray(tools)) throw new Error("The tools must be a JSON list. Put [ and ] around them.");
  const nameless = tools.findIndex((tool) => typeof tool?.function?.name !== "string");
  if (nameless >= 0) throw new Error(`Tool ${nameless + 1} needs a "function" that has a "name".`);
  return tools;
}

/**
 * @param {string} text
 * @returns {object}
 */
function responseFormat(text) {
  const schema = json(text);
  if (typeof schema !== "object" || schema === null || Array.isArray(schema)) {
    throw new Error('A schema is a JSON object, such as {"type": "object"}.');
  }
  return { type: "json_schema", json_schema: { name: "reply", schema } };
}

/**
 * Each key is both a field of the request and the id of the element that sets it.
 * @type {Record<string, (text: string) => unknown>}
 */
export const PARSERS = {
  temperature: (text) => decimal(text, Infinity),
  top_p: (text) => decimal(text, 1),
  top_k: (text) => wholeNumber(text, 0),
  max_tokens: (text) => wholeNumber(text, 1),
  seed: (text) => wholeNumber(text, -Infinity),
  reasoning_effort: (text) => text,
  response_format: responseFormat,
  tools: toolList,
};
