// Finding and making elements. Strings given to these functions become text nodes, never markup.

const SVG = "http://www.w3.org/2000/svg";
const IME_KEY_CODE = 229;

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 * @returns {T}
 */
export function byId(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no #${id}`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {...(Node | string)} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @param {...Node} children
 * @returns {SVGElement}
 */
export function makeSvg(tag, attributes, ...children) {
  const element = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/**
 * A button that shows one of the icons in `console.html`.
 * @param {string} icon
 * @param {string} label
 * @param {() => void} onclick
 * @returns {HTMLButtonElement}
 */
export function iconButton(icon, label, onclick) {
  const picture = makeSvg("svg", { class: "icon", "aria-hidden": "true" }, makeSvg("use", { href: `#icon-${icon}` }));
  return make("button", { type: "button", className: "quiet", ariaLabel: label, title: label, onclick }, picture);
}

/**
 * Leaves an unchanged text alone. That keeps the user's selection, and screen readers do not repeat it.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Shows why a field's value is refused, in the element that describes the field. An empty message clears it.
 * @param {HTMLElement} field
 * @param {string} message
 */
export function setProblem(field, message) {
  field.ariaInvalid = String(message !== "");
  setText(byId(field.getAttribute("aria-describedby") ?? "", HTMLElement), message);
}

/**
 * Whether a key belongs to an input method, as for Japanese. Safari marks the key that ends one only by its code.
 * @param {KeyboardEvent} event
 * @returns {boolean}
 */
export function isComposing(event) {
  return event.isComposing || event.keyCode === IME_KEY_CODE;
}

/**
 * Makes Enter submit a text area's form. Shift+Enter starts a new line, and so does Enter on a touch screen.
 * @param {HTMLTextAreaElement} field
 */
export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    const isTouch = matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || event.shiftKey || isComposing(event) || isTouch) return;
    event.preventDefault();
    field.form?.requestSubmit();
  });
}

/**
 * @param {HTMLFormElement} form
 * @param {() => void} handle
 */
export function onSubmit(form, handle) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
}
