// Numbers and errors, as people read them.

/**
 * @param {number} value
 * @returns {string}
 */
export function round(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

/**
 * @param {number} count
 * @returns {string}
 */
export function bytes(count) {
  if (count >= 1e9) return `${round(count / 1e9)} GB`;
  return count >= 1e6 ? `${round(count / 1e6)} MB` : `${round(count / 1e3)} kB`;
}

/**
 * @param {unknown} error
 * @returns {string}
 */
export function reason(error) {
  return error instanceof Error ? error.message : String(error);
}
