// Renders a model's Markdown. This is the only place where a model's text becomes markup, and three things guard it:
// the parser reads HTML as text, the sanitizer allows only Markdown's own elements, and the page's CSP forbids the rest.

import { copyButton } from "./clipboard.js";
import { make } from "./dom.js";
import hljs from "./vendor/highlight.min.js";
import { Marked } from "./vendor/marked.esm.js";
import "./vendor/purify.min.js";

/** Highlighting is redone for each chunk of a stream, so a longer block would make the page stutter. */
const MAX_HIGHLIGHTED_CHARACTERS = 30_000;

/** More text can change the last block, or join it to the one before, as when `2` becomes a list's `2.`. */
const OPEN_BLOCKS = 2;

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
  /** The start of the source that more text will not change. It is not parsed again while the source grows. */
  #settled = { characters: 0, blocks: 0 };

  /**
   * @param {string} source
   * @param {boolean} isGrowing Once it is false, the whole is parsed, since a link may be defined far from its use.
   */
  show(source, isGrowing) {
    if (source === this.#source && (isGrowing || this.#settled.characters === 0)) return;
    if (!isGrowing || !source.startsWith(this.#source)) this.#settled = { characters: 0, blocks: 0 };
    this.#source = source;
    const start = this.#settled.blocks;
    const { blocks, open } = parse(source.slice(this.#settled.characters));

    let kept = 0;
    while (kept < blocks.length && blocks[kept] === this.#blocks[start + kept]) kept++;
    for (const _ of this.#blocks.splice(start + kept)) this.element.lastElementChild?.remove();
    for (const html of blocks.slice(kept)) {
      this.#blocks.push(html);
      this.element.append(sanitizedBlock(html));
    }
    // The parser changes a few characters, such as carriage returns. Then the open blocks' start is not known.
    if (isGrowing && blocks.length > OPEN_BLOCKS && source.endsWith(open)) {
      this.#settled = { characters: source.length - open.length, blocks: this.#blocks.length - OPEN_BLOCKS };
    }
  }
}

/**
 * @param {string} source
 * @returns {{blocks: string[], open: string}} The HTML of each block, and the source of the last `OPEN_BLOCKS`.
 */
function parse(source) {
  try {
    const tokens = marked.lexer(source);
    const blocks = tokens.map((token, index) => ({ index, html: marked.parser([token]) })).filter(({ html }) => html);
    const open = tokens.slice(blocks.at(-OPEN_BLOCKS)?.index).map((token) => token.raw);
    return { blocks: blocks.map(({ html }) => html), open: open.join("") };
  } catch {
    // A model that repeats `>` thousands of times overflows the parser's stack. Its reply is shown as plain text.
    return { blocks: [verbatim(source)], open: source };
  }
}
