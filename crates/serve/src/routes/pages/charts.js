// Live charts of the server's throughput, queue and KV cache.

import { make } from "./dom.js";

const SVG = "http://www.w3.org/2000/svg";
const SPAN_MS = 120_000;

/** @typedef {{at: number, values: number[]}} Sample */

class Chart {
  /** @type {Sample[]} */
  #samples = [];

  /**
   * @param {HTMLElement} parent
   * @param {string} title
   * @param {string[]} labels What follows each line's latest value.
   */
  constructor(parent, title, labels) {
    const svg = document.createElementNS(SVG, "svg");
    svg.setAttribute("viewBox", "0 -10 100 115");
    svg.setAttribute("preserveAspectRatio", "none");
    this.series = labels.map((label, index) => {
      const line = svg.appendChild(document.createElementNS(SVG, "polyline"));
      line.classList.add(`series-${index}`);
      return { label, line, legend: make("span", `latest series-${index}`) };
    });
    this.peak = make("span", "peak");
    const caption = make(
      "figcaption",
      "",
      make("strong", "", title),
      this.peak,
      ...this.series.map(({ legend }) => legend),
    );
    parent.append(make("figure", "", caption, svg));
  }

  /**
   * The chart's top is the highest value in view.
   * @param {number} now
   * @param {number[]} values
   */
  add(now, values) {
    this.#samples = [...this.#samples.filter(({ at }) => now - at <= SPAN_MS), { at: now, values }];
    const peak = Math.max(...this.#samples.flatMap((sample) => sample.values));
    const top = peak || 1;
    this.peak.textContent = `peak ${round(peak)}`;
    for (const [index, { label, line, legend }] of this.series.entries()) {
      const points = this.#samples.map(({ at, values }) => [
        100 - (100 * (now - at)) / SPAN_MS,
        100 - (100 * values[index]) / top,
      ]);
      line.setAttribute("points", points.join(" "));
      legend.textContent = `${round(values[index])}${label}`;
    }
  }
}

/**
 * @param {number} value
 * @returns {string}
 */
export function round(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

export class Charts {
  /** @type {{at: number, series: Map<string, number>} | undefined} */
  #last;

  /** @param {HTMLElement} parent */
  constructor(parent) {
    this.output = new Chart(parent, "Output", [" tokens/s"]);
    this.prompts = new Chart(parent, "Prompts", [" tokens/s"]);
    this.queue = new Chart(parent, "Requests", [" running", " waiting"]);
    this.kv = new Chart(parent, "KV cache", ["% in use"]);
  }

  /** @param {Map<string, number>} series */
  add(series) {
    const at = performance.now();
    const last = this.#last ?? { at: 0, series };
    const value = (/** @type {string} */ name) => series.get(name) ?? 0;
    // A restart takes the counters back to zero.
    const rate = (/** @type {string} */ name) =>
      (1000 * Math.max(0, value(name) - (last.series.get(name) ?? 0))) / (at - last.at);
    this.output.add(at, [rate("generation_tokens_total")]);
    this.prompts.add(at, [rate("prompt_tokens_total")]);
    this.queue.add(at, [value("num_requests_running"), value("num_requests_waiting")]);
    this.kv.add(at, [100 * value("kv_cache_utilization")]);
    this.#last = { at, series };
  }
}
