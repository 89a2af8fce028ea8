// The dialog that shows the tokens used, by tenant and model. The admin key stays in its field, and is never stored.

import * as api from "./api.js";
import { byId, make, onSubmit, setProblem, setText } from "./dom.js";
import { reason, round } from "./format.js";
import * as key from "./key.js";

const DAY_MS = 86_400_000;
const DEFAULT_DAYS = 30;

/** @type {api.Count[]} */
const COLUMNS = ["requests", "input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens"];

const dialog = byId("usage-dialog", HTMLDialogElement);
const firstDay = byId("first-day", HTMLInputElement);
const lastDay = byId("last-day", HTMLInputElement);
const adminKey = byId("admin-key", HTMLInputElement);
const table = byId("usage", HTMLTableElement);
const note = byId("usage-note", HTMLElement);

/** Only the answer to the latest query is shown. */
let queries = 0;

function open() {
  firstDay.valueAsNumber = Date.now() - (DEFAULT_DAYS - 1) * DAY_MS;
  lastDay.valueAsNumber = Date.now();
  dialog.showModal();
  load();
}

async function load() {
  const query = ++queries;
  const typedKey = adminKey.value.trim();
  const days = { start_date: firstDay.value, end_date: lastDay.value };
  setProblem(adminKey, "");
  table.hidden = true;
  if (days.start_date > days.end_date) return setText(note, "The first day must not be after the last.");
  setText(note, "Loading…");
  try {
    const usage = await api.usage(typedKey ? "admin/usage" : "v1/usage", typedKey || key.current(), days);
    if (query === queries) show(usage);
  } catch (error) {
    if (query === queries) showError(error, typedKey !== "");
  }
}

/**
 * @param {unknown} error
 * @param {boolean} usedAdminKey
 */
function showError(error, usedAdminKey) {
  if (!api.isUnauthorized(error)) return setText(note, reason(error));
  if (!usedAdminKey) return setText(note, "Enter your API key on the chat's page, or the admin key here.");
  setText(note, "");
  setProblem(adminKey, "That key was refused.");
  adminKey.focus();
}

/** @param {api.DailyUsage[]} usage */
function show(usage) {
  setText(note, usage.length === 0 ? "Nothing was used on these days." : "");
  table.hidden = usage.length === 0;
  const tenants = groupBy(usage, "tenant");
  const rows = tenants.flatMap(([tenant, used]) => [
    row("tenant", tenant, used, usage),
    ...groupBy(used, "model").map(([model, usedOfModel]) => row("model", model, usedOfModel, usage)),
  ]);
  if (tenants.length > 1) rows.push(row("tenant", "All tenants", usage, usage));
  table.tBodies[0].replaceChildren(...rows);
}

/**
 * The groups that used the most tokens come first.
 * @param {api.DailyUsage[]} usage
 * @param {"tenant" | "model"} field
 * @returns {[string, api.DailyUsage[]][]}
 */
function groupBy(usage, field) {
  const names = new Set(usage.map((day) => day[field]));
  /** @type {[string, api.DailyUsage[]][]} */
  const groups = [...names].map((name) => [name, usage.filter((day) => day[field] === name)]);
  return groups.sort(([, one], [, other]) => tokens(other) - tokens(one));
}

/**
 * @param {api.DailyUsage[]} usage
 * @param {api.Count} count
 * @returns {number}
 */
function sum(usage, count) {
  return usage.reduce((total, day) => total + day[count], 0);
}

/**
 * @param {api.DailyUsage[]} usage
 * @returns {number}
 */
function tokens(usage) {
  return sum(usage, "input_tokens") + sum(usage, "output_tokens");
}

/**
 * @param {string} className
 * @param {string} name
 * @param {api.DailyUsage[]} used
 * @param {api.DailyUsage[]} allUsage
 * @returns {HTMLTableRowElement}
 */
function row(className, name, used, allUsage) {
  const cells = COLUMNS.map((count) => make("td", {}, round(sum(used, count))));
  const share = make("meter", { value: tokens(used) / (tokens(allUsage) || 1), ariaLabel: `Share of ${name}` });
  return make("tr", { className }, make("th", { scope: "row" }, name), ...cells, make("td", {}, share));
}

byId("open-usage", HTMLButtonElement).addEventListener("click", open);
onSubmit(byId("usage-query", HTMLFormElement), load);
