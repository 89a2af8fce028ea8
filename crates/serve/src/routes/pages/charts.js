// Live charts of the server's throughput, queue and KV cache.

import { byId, make, makeSvg } from "./dom.js";
import { round } from "./format.js";

const SPAN_MS = 120_000;

/** @typedef {{at: number, values: number[] | null}} Sample It has no values if the server gave none. */

class Chart {
  /** @type {Sample[]} */
  #samples = [];
  #peak = make("span", { className: "peak" });

  /**
   * @param {string} title
   * @param {string[]} units What follows each line's latest value.
   */
  constructor(title, units) {
    this.lines = units.map((unit, index) => ({
      unit,
      path: makeSvg("path", { class: `line series-${index}` }),
      area: makeSvg("path", { class: `area series-${index}` }),
      legend: make("span", { className: `latest series-${index}` }),
    }));
    const shapes = this.lines.flatMap(({ area, path }) => [area, path]);
    const frame = { viewBox: "0 -8 100 111", preserveAspectRatio: "none", "aria-hidden": "true" };
    const caption = make("figcaption", {}, make("strong", {}, title), this.#peak);
    const legends = make("div", { className: "legends" }, ...this.lines.map(({ legend }) => legend));
    byId("charts", HTMLElement).append(make("figure", {}, caption, legends, makeSvg("svg", frame, ...shapes)));
  }

  /**
   * The chart's top is the highest value in view.
   * @param {number} now
   * @param {number[] | null} values
   */
  add(now, values) {
    this.#samples = [...this.#samples.filter(({ at }) => now - at <= SPAN_MS), { at: now, values }];
    const peak = Math.max(0, ...this.#samples.flatMap((sample) => sample.values ?? []));
    this.#peak.textContent = `peak ${round(peak)}`;
    for (const [index, { unit, path, area, legend }] of this.lines.entries()) {
      const runs = this.#runs(index, now, peak || 1);
      path.setAttribute("d", runs.map((points) => `M${points.join(" ")}`).join(""));
      area.setAttribute("d", runs.map((points) => `M${points[0][0]},100 ${points.join(" ")}V100`).join(""));
      legend.textContent = values ? `${round(values[index])}${unit}` : index === 0 ? "no data" : "";
    }
  }

  /**
   * One line's points, in runs that break wherever the server gave no values.
   * @param {number} index
   * @param {number} now
   * @param {number} top
   * @returns {number[][][]}
   */
  #runs(index, now, top) {
    /** @type {number[][][]} */
    const runs = [[]];
    for (const { at, values } of this.#samples) {
      if (values) runs.at(-1)?.push([100 - (100 * (now - at)) / SPAN_MS, 100 - (100 * values[index]) / top]);
      else runs.push([]);
    }
    return runs.filter((points) => points.length > 0);
  }
}

const output = new Chart("Output", [" tokens/s"]);
const prompts = new Chart("Prompts", [" tokens/s"]);
const requests = new Chart("Requests", [" running", " waiting"]);
const kvCache = new Chart("KV cache", ["% in use"]);

/** @type {{at: number, series: Map<string, number[]>} | null} */
let previous = null;

/** A rate must not be taken across a restart, which sets the counters to zero. */
export function interrupt() {
  previous = null;
}

/**
 * @param {Map<string, number[]>} series
 * @param {string} name
 * @returns {number}
 */
function total(series, name) {
  return (series.get(name) ?? []).reduce((sum, value) => sum + value, 0);
}

/** @param {Map<string, number[]> | null} series Null if the server gave no metrics. */
export function add(series) {
  const at = performance.now();
  /** @param {string} name */
  const rate = (name) => {
    if (!series || !previous) return null;
    const rise = Math.max(0, total(series, name) - total(previous.series, name));
    return [(1000 * rise) / (at - previous.at)];
  };
  output.add(at, rate("generation_tokens_total"));
  prompts.add(at, rate("prompt_tokens_total"));
  requests.add(at, series && [total(series, "num_requests_running"), total(series, "num_requests_waiting")]);
  // Each model has a pool of its own. The fullest one is the one that makes requests wait.
  kvCache.add(at, series && [100 * Math.max(0, ...(series.get("kv_cache_utilization") ?? []))]);
  previous = series && { at, series };
}
