// The two side panels. Where the window is too narrow for one, it becomes a popover that a button in the header opens.

import { byId } from "./dom.js";

const NARROWEST_WINDOWS = { "chats-panel": "68rem", "settings-panel": "52rem" };

for (const [id, width] of Object.entries(NARROWEST_WINDOWS)) {
  const panel = byId(id, HTMLElement);
  const opener = byId(`open-${id}`, HTMLButtonElement);
  const narrow = matchMedia(`(width < ${width})`);
  const layOut = () => {
    panel.popover = narrow.matches ? "auto" : null;
    opener.hidden = !narrow.matches;
  };
  layOut();
  narrow.addEventListener("change", layOut);

  // An open panel must not cover the element that has the focus.
  document.addEventListener("focusin", ({ target }) => {
    const isOutside = target instanceof Node && target !== opener && !panel.contains(target);
    if (isOutside && panel.matches(":popover-open")) panel.hidePopover();
  });
}

/**
 * Focuses a field and scrolls to it, opening its panel if that is closed.
 * @param {HTMLElement} field
 */
export function reveal(field) {
  const panel = field.closest("[popover]:not(:popover-open)");
  if (panel instanceof HTMLElement) panel.showPopover();
  field.focus();
  field.scrollIntoView({ block: "center" });
}
