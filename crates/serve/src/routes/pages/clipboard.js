// Copying text.

import { iconButton, make } from "./dom.js";
import { announce, complain } from "./notices.js";

const CONFIRMATION_MS = 1500;

/**
 * @param {string} label
 * @param {() => string} text
 * @returns {HTMLButtonElement}
 */
export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    if (!(await copy(text(), button))) return complain("The browser did not allow copying.");
    announce("Copied.");
    const icon = button.querySelector("use");
    icon?.setAttribute("href", "#icon-check");
    setTimeout(() => icon?.setAttribute("href", "#icon-copy"), CONFIRMATION_MS);
  });
  return button;
}

/**
 * @param {string} text
 * @param {HTMLButtonElement} button
 * @returns {Promise<boolean>}
 */
async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that another machine serves over plain HTTP has no `navigator.clipboard`, but may copy a selection.
    const field = make("textarea", { value: text, readOnly: true, className: "visually-hidden" });
    button.after(field);
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    button.focus();
    return isCopied;
  }
}
