// Renders a model's Markdown. This is the only place where a model's text becomes markup, and three things guard it:
// the parser reads HTML as text, the sanitizer allows only Markdown's own elements, and the page's CSP forbids the rest.

import { copyButton } from "./clipboard.js";
import { make } from "./dom.js";
import hljs from "./vendor/highlight.min.js";
import { Marked } from "./vendor/marked.esm.js";
import "./vendor/purify.min.js";

/** Highlighting is redone for each chunk of a stream, so a longer block would make the page stutter. */
const MAX_HIGHLIGHTED_CHARACTERS = 30_000;

const SANITIZER_OPTIONS = {
  ALLOWED_TAGS: "a blockquote br code del em h2 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ALLOWED_URI_REGEXP: /^(https?|mailto):/i,
  ADD_URI_SAFE_ATTR: ["align", "start"],
  RETURN_DOM_FRAGMENT: true,
};

const marked = new Marked({
  breaks: true,
  // With the two rules for HTML turned off, tags are parsed as ordinary text, and are escaped.
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: {
    // Loading an image would send its URL, and whatever the model put in it, to another host.
    image: ({ raw }) => make("span", {}, raw).innerHTML,
    // Small models often write code with no fence, and Markdown would drop its indentation. `false` renders as usual.
    paragraph: ({ raw }) => /\n( {4}|\t)/.test(raw) && verbatim(raw),
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    // A reply's headings all sit under the page's own, whatever levels the model chose.
    heading({ depth, tokens }) {
      return `<h2 class="depth-${depth}">${this.parser.parseInline(tokens)}</h2>`;
    },
  },
});

/**
 * @param {string} text
 * @returns {string} The HTML of a paragraph that shows the text as it was written.
 */
function verbatim(text) {
  return make("p", { className: "verbatim" }, text.trimEnd()).outerHTML;
}

/**
 * @param {string} code
 * @param {string} language
 * @param {string} copied What the button copies, if the code that is shown is shortened.
 * @returns {HTMLElement}
 */
export function codeBlock(code, language, copied = code) {
  const element = make("code", {}, code);
  if (hljs.getLanguage(language) && code.length <= MAX_HIGHLIGHTED_CHARACTERS) {
    element.className = `language-${language}`;
    hljs.highlightElement(element);
  }
  const button = copyButton("Copy code", () => copied);
  const bar = make("div", { className: "code-bar" }, make("span", {}, language), button);
  // The block can take the focus, so that the arrow keys can scroll it.
  return make("div", { className: "code" }, bar, make("pre", { tabIndex: 0 }, element));
}

/**
 * @param {string} html
 * @returns {HTMLElement}
 */
function sanitizedBlock(html) {
  const block = make("div", {}, DOMPurify.sanitize(html, SANITIZER_OPTIONS));
  for (const link of block.querySelectorAll("a")) {
    if (link.hasAttribute("href")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
    else link.replaceWith(...link.childNodes);
  }
  for (const pre of block.querySelectorAll("pre")) {
    const language = pre.firstElementChild?.className.replace("language-", "") ?? "";
    pre.replaceWith(codeBlock(pre.textContent.replace(/\n$/, ""), language));
  }
  for (const table of block.querySelectorAll("table")) table.tabIndex = 0;
  return block;
}

/** Markdown that grows. Only the blocks that changed are replaced, so the others keep their selection and focus. */
export class MarkdownView {
  element = make("div", { className: "markdown" });
  #source = "";
  /** @type {string[]} */
  #blocks = [];

  /** @param {string} source */
  show(source) {
    if (source === this.#source) return;
    this.#source = source;
    const blocks = toHtmlBlocks(source);
    const firstChanged = this.#blocks.findIndex((html, index) => html !== blocks[index]);
    const kept = firstChanged < 0 ? this.#blocks.length : firstChanged;
    for (const stale of [...this.element.children].slice(kept)) stale.remove();
    this.element.append(...blocks.slice(kept).map(sanitizedBlock));
    this.#blocks = blocks;
  }
}

/**
 * @param {string} source
 * @returns {string[]}
 */
function toHtmlBlocks(source) {
  try {
    const tokens = marked.lexer(source);
    return tokens.map((token) => marked.parser([token])).filter(Boolean);
  } catch {
    // A model that repeats `>` thousands of times overflows the parser's stack. Its reply is shown as plain text.
    return [verbatim(source)];
  }
}
