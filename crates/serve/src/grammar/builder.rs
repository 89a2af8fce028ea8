//! Writing a grammar in llguidance's dialect of Lark.
//!
//! Methods give expressions to use in further rules. A client's schema or grammar is always a nested grammar of
//! its own, so it cannot reach into the rules around it.

use std::fmt::Write;
use std::sync::Arc;

use hilt_protocol::ApiError;
use hilt_protocol::conversation::{Conversation, InputGrammar, ResponseFormat, Tool};
use llguidance::api::GrammarWithLexer;
use serde::Serialize;
use serde_json::{Value, json};

use super::{ebnf, lark, pattern};
use crate::text::Tokenizer;

/// A terminal for any text.
pub(crate) const TEXT: &str = "TEXT";
/// What may stand between JSON tokens: a space, or a line break and its indent. More lets a model stall for ever.
const JSON_WHITESPACE: &str = r"\x20|\n{1,2}[\x20\t]{0,32}";

pub(crate) struct GrammarBuilder<'a> {
    tokenizer: &'a Tokenizer,
    rules: String,
    names: usize,
    nested: Vec<(GrammarWithLexer, Origin)>,
}

pub(crate) struct Grammar {
    /// All the rest, as text.
    pub(super) source: Arc<str>,
    pub(super) rules: GrammarWithLexer,
    pub(super) nested: Vec<(GrammarWithLexer, Origin)>,
}

impl Grammar {
    /// The request field to blame for the whole.
    pub(super) fn param(&self) -> &'static str {
        if self.nested.iter().all(|(_, origin)| origin.param == "response_format") {
            "response_format"
        } else {
            "tools"
        }
    }
}

/// Where a nested grammar came from, and how seriously to take it.
#[derive(Clone, Serialize)]
pub(crate) struct Origin {
    /// The request field to blame.
    pub(super) param: String,
    /// Whether a schema's keywords that cannot be enforced are passed over.
    lenient: bool,
    /// The schema to use if this one does not compile. Without one, that is the client's error.
    pub(super) fallback: Option<Value>,
}

impl Origin {
    /// A tool's schema binds if the tool is strict, and guides if not. It may be given up only if, besides, the
    /// client forced no call: then the grammar is there for some other reason.
    pub(crate) fn tool(conversation: &Conversation, name: &str, fallback: Value) -> Self {
        let index = conversation.tools.iter().position(|tool| tool.name == name).unwrap_or_default();
        let lenient = !conversation.tools[index].strict;
        let fallback = (lenient && !conversation.tool_choice.is_forced()).then_some(fallback);
        let part = if conversation.tools[index].input_grammar.is_some() { "format" } else { "function.parameters" };
        Self { param: format!("tools[{index}].{part}"), lenient, fallback }
    }

    pub(crate) fn refuse(&self, cause: &str) -> Result<(), ApiError> {
        if self.lenient { Ok(()) } else { Err(ApiError::invalid(&self.param, cause)) }
    }
}

fn input_pattern(tool: &Tool, origin: &Origin) -> Result<Option<String>, ApiError> {
    let pattern = tool.input_grammar.as_ref().map(|grammar| match grammar {
        InputGrammar::Lark(source) => lark::to_regex(source).map_err(|cause| ApiError::invalid(&origin.param, cause)),
        InputGrammar::Regex(pattern) => {
            let bare = pattern.strip_prefix('^').unwrap_or(pattern);
            Ok(bare.strip_suffix('$').filter(|rest| !rest.ends_with('\\')).unwrap_or(bare).to_owned())
        }
    });
    pattern.transpose()
}

/// Exactly this text.
pub(crate) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

impl<'a> GrammarBuilder<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, rules: format!("{TEXT}: /(?s:.*)/\n"), names: 0, nested: Vec::new() }
    }

    pub(crate) fn finish(self, start: &str) -> Grammar {
        let (rules, nested) = (GrammarWithLexer::from_lark(format!("start: {start}\n{}", self.rules)), self.nested);
        Grammar { source: json!([rules, nested]).to_string().into(), rules, nested }
    }

    /// A piece of markup: its control token if it has one, and else its text.
    pub(crate) fn marker(&self, marker: &str) -> String {
        self.tokenizer.control_id(marker).map_or_else(|| literal(marker), |id| format!("<[{id}]>"))
    }

    /// Any one of `options`.
    pub(crate) fn choice(&mut self, options: impl IntoIterator<Item = String>) -> String {
        self.define("rule", "", &options.into_iter().collect::<Vec<_>>().join(" | "))
    }

    /// A terminal for text that holds none of `markers`, and starts with none of the terminals in `starts`.
    pub(crate) fn text_without(&mut self, markers: &[&str], starts: &[&str]) -> String {
        let anywhere = markers.iter().map(|marker| format!("{TEXT} {}", literal(marker)));
        let excluded = anywhere.chain(starts.iter().map(|&start| start.into()));
        let body: String = excluded.map(|start| format!(" & ~({start} {TEXT})")).collect();
        self.define("FREE", "", &format!("{TEXT}{body}"))
    }

    /// The terminal `text`, up to and including the first `marker`.
    pub(crate) fn until(&mut self, text: &str, marker: &str) -> String {
        // Lexemes are greedy unless told otherwise, but no text runs over a control token.
        let options = if self.tokenizer.control_id(marker).is_some() { "" } else { "[lazy]" };
        self.define("rule", options, &format!("{text} {}", self.marker(marker)))
    }

    pub(crate) fn response_format(&mut self, format: &ResponseFormat) -> Result<String, ApiError> {
        let origin = Origin { param: "response_format".into(), lenient: false, fallback: None };
        let grammar = match format {
            ResponseFormat::JsonObject => return Ok(self.json(json!({"type": "object"}), origin)),
            ResponseFormat::JsonSchema { schema, .. } => return Ok(self.json(schema.clone(), origin)),
            ResponseFormat::Regex(pattern) => GrammarWithLexer::from_regex(pattern),
            ResponseFormat::Lark(source) => GrammarWithLexer::from_lark(source.clone()),
            ResponseFormat::Ebnf(source) => GrammarWithLexer::from_lark(
                ebnf::to_lark(source).map_err(|cause| ApiError::invalid("response_format.ebnf", cause))?,
            ),
        };
        Ok(self.nest(grammar, origin))
    }

    /// The text that a tool with a grammar takes, as it is, and then `end`.
    pub(crate) fn tool_input(
        &mut self,
        conversation: &Conversation,
        tool: &Tool,
        end: &str,
    ) -> Result<Option<String>, ApiError> {
        let origin = Origin::tool(conversation, &tool.name, json!({}));
        let end: String = end.chars().map(|character| format!("\\x{{{:x}}}", u32::from(character))).collect();
        let Some(pattern) = input_pattern(tool, &origin)? else { return Ok(None) };
        // Lazy, or a pattern that can match `end` would run over it, and the call could never end.
        let rules = format!("start: text\ntext[lazy]: /(?:{}){end}/", llguidance::regex_to_lark(&pattern, ""));
        Ok(Some(self.nest(GrammarWithLexer::from_lark(rules), origin)))
    }

    /// A tool's arguments, as a JSON object.
    pub(crate) fn arguments(&mut self, conversation: &Conversation, tool: &Tool) -> Result<String, ApiError> {
        let origin = Origin::tool(conversation, &tool.name, json!({"type": "object"}));
        let mut schema = tool.parameters.clone().unwrap_or_else(|| json!({"properties": {}}));
        if let Some(pattern) = input_pattern(tool, &origin)? {
            let input = json!({"type": "string", "pattern": format!("^(?:{pattern})$")});
            schema = json!({"properties": {Tool::INPUT: input}, "required": [Tool::INPUT]});
        }
        if let Some(keys) = schema.as_object_mut() {
            keys.entry("type").or_insert("object".into());
            // The schema allows other arguments than it lists, but no function wants them.
            let lists = |name: &Value| name.as_str().is_some_and(|name| keys["properties"].get(name).is_some());
            let is_plain = keys.contains_key("properties")
                && keys.get("required").and_then(Value::as_array).into_iter().flatten().all(lists)
                && !["allOf", "anyOf", "oneOf", "$ref", "minProperties"].iter().any(|key| keys.contains_key(*key));
            if is_plain {
                keys.entry("additionalProperties").or_insert(false.into());
            }
        }
        Ok(self.json(schema, origin))
    }

    pub(crate) fn json(&mut self, schema: Value, mut origin: Origin) -> String {
        let options =
            json!({"whitespace_pattern": JSON_WHITESPACE, "lenient": origin.lenient, "coerce_one_of": origin.lenient});
        let with_options = |schema: Value| {
            let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
            pattern::tighten(&mut schema);
            schema["x-guidance"] = options.clone();
            schema
        };
        origin.fallback = origin.fallback.map(with_options);
        self.nest(GrammarWithLexer::from_json_schema(with_options(schema)), origin)
    }

    fn nest(&mut self, grammar: GrammarWithLexer, origin: Origin) -> String {
        let name = format!("nested{}", self.nested.len());
        self.nested.push((GrammarWithLexer { name: Some(name.clone()), ..grammar }, origin));
        format!("@{name}")
    }

    /// Lark tells rules from terminals by the case of `prefix`.
    fn define(&mut self, prefix: &str, options: &str, body: &str) -> String {
        self.names += 1;
        let name = format!("{prefix}{}", self.names);
        let _ = writeln!(self.rules, "{name}{options}: {body}");
        name
    }
}
