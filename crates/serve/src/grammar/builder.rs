//! Describing a reply in llguidance's dialect of Lark.
//!
//! Methods give expressions to use in further rules. What the client wrote is only recorded here, as a [`Part`],
//! since translating it may be slow.

use std::fmt::Write;

use hilt_protocol::conversation::{Conversation, InputGrammar, ResponseFormat, Tool};
use hilt_protocol::openai::structural_tag::Format;
use serde::Serialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::argument_syntax::ArgumentSyntax;
use super::control_tokens::ControlTokens;
use super::schema::{Strictness, Style};
use super::{ANY_BYTES, TEXT, literal, structural_tag};
use crate::text::Tokenizer;

const RESPONSE_FORMAT: &str = "response_format";

pub(crate) struct GrammarBuilder<'a> {
    tokenizer: &'a Tokenizer,
    /// Whether a response format's schema is refused if part of it cannot be enforced.
    pub(crate) strict_format: bool,
    /// Whether the marker that ends reasoning may be forced at any moment.
    pub(crate) has_thinking_budget: bool,
    rules: String,
    names: usize,
    parts: Vec<Part>,
}

/// The replies that a request allows.
pub(crate) struct Grammar {
    /// A hash that identifies the grammar.
    pub(super) digest: [u8; 32],
    /// The chat format's own rules. They use the rule [`part_rule`] of each part, and do not define it.
    pub(super) rules: String,
    pub(super) parts: Vec<Part>,
}

/// A schema or a grammar that the client wrote.
#[derive(Serialize)]
pub(super) struct Part {
    /// The request field to name in errors.
    pub(super) param: String,
    pub(super) source: Source,
    pub(super) strictness: Strictness,
    /// How a schema's values are written.
    pub(super) style: Style,
    /// The size of `source` in bytes.
    pub(super) bytes: usize,
}

#[derive(Serialize)]
pub(super) enum Source {
    Schema(Value),
    /// The text that a custom tool takes as its one argument.
    InputRegex(String),
    InputLark(String),
    /// The whole text of an answer.
    Regex(String),
    Lark(String),
    Ebnf(String),
}

pub(super) fn part_rule(index: usize) -> String {
    format!("part{index}")
}

impl Grammar {
    /// The request field to name in an error about the grammar as a whole.
    pub(super) fn param(&self) -> &'static str {
        let mut binding = self.parts.iter().filter(|part| part.strictness != Strictness::Advisory);
        if binding.all(|part| part.param == RESPONSE_FORMAT) { RESPONSE_FORMAT } else { "tools" }
    }
}

impl<'a> GrammarBuilder<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self {
            tokenizer,
            strict_format: true,
            has_thinking_budget: false,
            rules: String::new(),
            names: 0,
            parts: Vec::new(),
        }
    }

    pub(crate) fn finish(self, start: &str) -> Grammar {
        let rules = format!("start: {start}\n{}", self.rules);
        let whole = serde_json::to_vec(&(&rules, &self.parts)).expect("parts are plain data");
        Grammar { digest: Sha256::digest(whole).into(), rules, parts: self.parts }
    }

    /// A piece of markup: its control token if it has one, and else its text.
    pub(crate) fn marker(&self, marker: &str) -> String {
        self.tokenizer.control_id(marker).map_or_else(|| literal(marker), |id| format!("<[{id}]>"))
    }

    /// An expression for `text` followed by `marker`. They form one lexeme unless the marker is a control token.
    pub(crate) fn marker_after(&self, text: &str, marker: &'static str) -> String {
        self.markup(&format!("{text}{marker}"), &[marker])
    }

    /// Exactly `text`, in which each of `markers` is its control token if it has one.
    pub(crate) fn markup(&self, text: &str, markers: &[&'static str]) -> String {
        ControlTokens::among(markers, self.tokenizer).spell(text)
    }

    /// A terminal with this body, which is one lexeme.
    pub(crate) fn terminal(&mut self, body: &str) -> String {
        self.define("TERMINAL", "", body)
    }

    /// Any one of `options`.
    pub(crate) fn choice(&mut self, options: impl IntoIterator<Item = String>) -> String {
        self.define("rule", "", &options.into_iter().collect::<Vec<_>>().join(" | "))
    }

    /// A terminal for any one of `texts`.
    pub(crate) fn one_of(&mut self, texts: &[&str]) -> String {
        let options: Vec<String> = texts.iter().map(|text| literal(text)).collect();
        if let [only] = options.as_slice() { only.clone() } else { self.define("ONE_OF", "", &options.join(" | ")) }
    }

    /// A terminal for text that holds none of `markers`, and starts with none of the terminals in `starts`.
    pub(crate) fn text_without(&mut self, markers: &[&str], starts: &[&str]) -> String {
        let anywhere = markers.iter().map(|marker| format!("{TEXT} {}", literal(marker)));
        let excluded = anywhere.chain(starts.iter().map(|&start| start.into()));
        let body: String = excluded.map(|start| format!(" & ~({start} {ANY_BYTES})")).collect();
        self.define("FREE", "", &format!("{TEXT}{body}"))
    }

    /// The terminal `text`, up to and including the first `marker` that the terminal `next` follows.
    pub(crate) fn until(&mut self, text: &str, marker: &str, next: &str) -> String {
        // Lexemes are greedy unless told otherwise, but no text runs over a control token.
        let options = if self.tokenizer.control_id(marker).is_some() { "" } else { "[lazy]" };
        self.define("rule", options, &format!("{text} {} {next}", self.marker(marker)))
    }

    pub(crate) fn response_format(&mut self, format: &ResponseFormat) -> String {
        let Some(structural_tag) = Format::of(format) else { return self.format_part(format) };
        let expression = structural_tag::write(&structural_tag, self.tokenizer, self);
        self.choice([expression])
    }

    fn format_part(&mut self, format: &ResponseFormat) -> String {
        let source = match format {
            ResponseFormat::JsonObject => Source::Schema(json!({"type": "object"})),
            ResponseFormat::JsonSchema { schema, .. } => Source::Schema(schema.clone()),
            ResponseFormat::Regex(pattern) => Source::Regex(pattern.clone()),
            ResponseFormat::Lark(source) => Source::Lark(source.clone()),
            ResponseFormat::Ebnf(source) => Source::Ebnf(source.clone()),
        };
        let param = if matches!(source, Source::Ebnf(_)) { "response_format.ebnf" } else { RESPONSE_FORMAT };
        let strictness = if self.strict_format { Strictness::Strict } else { Strictness::Lenient };
        self.add_part(param.into(), source, strictness, Style::Answer)
    }

    /// A tool's arguments. If they stand between tags, this includes the tag that ends them.
    pub(crate) fn arguments(&mut self, conversation: &Conversation, tool: &Tool, syntax: ArgumentSyntax) -> String {
        let index = conversation.tools.iter().position(|other| other.name == tool.name).unwrap_or_default();
        let (field, source) = match &tool.input_grammar {
            Some(InputGrammar::Regex(pattern)) => ("format", Source::InputRegex(pattern.clone())),
            Some(InputGrammar::Lark(source)) => ("format", Source::InputLark(source.clone())),
            None => ("function.parameters", Source::Schema(parameters(tool, conversation.tool_choice.is_forced()))),
        };
        let strictness = if tool.strict { Strictness::Strict } else { Strictness::Advisory };
        let style =
            Style::Arguments { syntax, control_tokens: ControlTokens::among(&syntax.markers(), self.tokenizer) };
        self.add_part(format!("tools[{index}].{field}"), source, strictness, style)
    }

    fn add_part(&mut self, param: String, source: Source, strictness: Strictness, style: Style) -> String {
        let bytes = serde_json::to_vec(&source).expect("a source is plain data").len();
        self.parts.push(Part { param, source, strictness, style, bytes });
        part_rule(self.parts.len() - 1)
    }

    /// Defines a rule or terminal and returns its name. Lark distinguishes the two by the case of `prefix`.
    fn define(&mut self, prefix: &str, options: &str, body: &str) -> String {
        self.names += 1;
        let name = format!("{prefix}{}", self.names);
        let _ = writeln!(self.rules, "{name}{options}: {body}");
        name
    }
}

impl structural_tag::Rules for GrammarBuilder<'_> {
    fn any_of(&mut self, options: Vec<String>) -> String {
        self.choice(options)
    }

    fn free_text(&mut self, markers: &[&str]) -> String {
        self.text_without(markers, &[])
    }

    fn lexeme(&mut self, body: &str, is_lazy: bool) -> String {
        if is_lazy { self.define("rule", "[lazy]", body) } else { self.terminal(body) }
    }

    fn part(&mut self, format: &ResponseFormat) -> String {
        self.format_part(format)
    }
}

/// The schema of a tool's arguments.
fn parameters(tool: &Tool, is_forced: bool) -> Value {
    let Some(mut schema) = tool.parameters.clone() else {
        return json!({"additionalProperties": false});
    };
    // JSON Schema allows unlisted properties by default, but a strict function should not get any. Nor should a forced
    // call: a model that did not intend to call fills the arguments with the schema's own keywords.
    if let Some(keys) = schema.as_object_mut().filter(|_| tool.strict || is_forced) {
        let lists = |name: &Value| name.as_str().is_some_and(|name| keys["properties"].get(name).is_some());
        let is_plain = keys.contains_key("properties")
            && keys.get("required").and_then(Value::as_array).into_iter().flatten().all(lists)
            && !["allOf", "anyOf", "oneOf", "$ref", "minProperties"].iter().any(|key| keys.contains_key(*key));
        if is_plain {
            keys.entry("additionalProperties").or_insert(false.into());
        }
    }
    schema
}
