//! Writes the rules for a call whose arguments each stand between tags, as Qwen3-Coder's and GLM's do.
//!
//! A string is written bare, and any other value as JSON. `kinds` has how a reader tells them apart.

use serde_json::Value;

use super::Strictness;
use super::graph::{NodeId, Shape};
use super::members::MemberSyntax;
use super::pattern::Spelling;
use super::text::TextRule;
use super::writer::Writer;
use crate::grammar::argument_syntax::ArgumentTags;
use crate::grammar::{ANY_BYTES, TEXT, literal};

impl MemberSyntax for ArgumentTags {
    fn punctuation(&self, writer: &Writer<'_>) -> [String; 3] {
        [String::new(), String::new(), writer.control_tokens.spell(self.end.unwrap_or_default())]
    }

    fn listed(&self, writer: &mut Writer<'_>, name: &str, value: NodeId) -> Result<String, String> {
        if name.contains(self.name_end) || writer.control_tokens.are_in(name) {
            return Err(format!("this model writes an argument's name in a tag, so {name:?} cannot be one"));
        }
        let [before, after] = self.around_name();
        let tag = writer.control_tokens.spell(&format!("{before}{name}{after}"));
        Ok(format!("{tag} {}", self.value(writer, value)?))
    }

    fn unlisted(&self, writer: &mut Writer<'_>, names: &TextRule, value: NodeId) -> Result<String, String> {
        let [before, after] = self.around_name();
        let name = format!(r#"({} & /[^<>"\n]+/)"#, names.terminal(Spelling::Raw));
        Ok(format!("{} {}", writer.enclosed(&before, &name, &after)?, self.value(writer, value)?))
    }
}

impl ArgumentTags {
    /// A value and its closing tag.
    fn value(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<String, String> {
        let graph = writer.graph;
        let mut strings = Vec::new();
        let mut bare = Vec::new();
        let mut json = Vec::new();
        // The reply parser reads bare text that starts with one of these characters as JSON, which would then bypass
        // its schema.
        let mut json_starts = String::new();
        for &shape in &graph.nodes[node] {
            match &graph.shapes[shape] {
                Shape::Text(rule) => strings.push(rule),
                Shape::Listed(values) => {
                    for value in values {
                        match value {
                            Value::String(text) => bare.push(literal(text)),
                            Value::Array(_) | Value::Object(_) => json.push(writer.exact_value(value)?),
                            scalar => bare.extend(scalar_spellings(scalar)),
                        }
                    }
                }
                other => {
                    json.push(writer.shape(shape)?);
                    json_starts += match other {
                        Shape::Number(number) if number.bounds.is_some() => r"\-0-9",
                        Shape::Array(_) => r"\[",
                        Shape::Object(_) => r"\{",
                        _ => "",
                    };
                }
            }
        }

        let closing = self.closing();
        let mut any_text = self.any_text(writer)?;
        let needs_care = writer.strictness == Strictness::Strict && !json_starts.is_empty();
        if !needs_care && strings.iter().any(|rule| rule.is_free()) {
            if self.close_on_new_line.is_none() || writer.control_tokens.are_in(&closing) {
                return self.bare_value(writer, &any_text);
            }
            // Models sometimes leave out the line break, which is safe to allow where the value has no tag of its own.
            let close_in_line = literal(&format!("{}{}", self.close, self.gap));
            return writer.rule("[lazy]", &format!("{any_text} {} | /[^<]*/ {close_in_line}", literal(&closing)));
        }
        if needs_care {
            any_text += &format!(r" & ~(/\s*[{json_starts}]/ {ANY_BYTES})");
        }
        bare.extend(strings.iter().map(|rule| format!("({} & {any_text})", rule.terminal(Spelling::Raw))));

        let close = writer.control_tokens.spell(&closing);
        let mut options: Vec<String> = json.iter().map(|value| format!("{value} {close}")).collect();
        if !bare.is_empty() {
            options.push(self.bare_value(writer, &format!("({})", bare.join(" | ")))?);
        }
        writer.rule("", &options.join(" | "))
    }

    /// The texts of `terminal`, and the closing tag.
    fn bare_value(&self, writer: &mut Writer<'_>, terminal: &str) -> Result<String, String> {
        let closing = self.closing();
        // Lexemes are greedy unless told otherwise, but no text runs over a control token.
        if writer.control_tokens.are_in(&closing) {
            return writer.enclosed("", terminal, &closing);
        }
        writer.rule("[lazy]", &format!("{terminal} {}", literal(&closing)))
    }

    /// A terminal for text that contains nothing the reply parser would take for the end of the value.
    fn any_text(&self, writer: &mut Writer<'_>) -> Result<String, String> {
        let next_tags: Vec<String> = self.after_close.iter().map(|tag| literal(tag)).collect();
        let mut ends = vec![format!(r"{} /\s*/ ({})", literal(self.close), next_tags.join(" | "))];
        ends.extend(self.abrupt_end.map(literal));
        if !writer.control_tokens.are_in(self.close) {
            ends.push(literal(&self.closing()));
        }
        writer.terminal(&format!("{TEXT} & ~({TEXT} ({}) {ANY_BYTES})", ends.join(" | ")))
    }

    /// The markup before an argument's name, and that between the name and the value.
    fn around_name(&self) -> [String; 2] {
        let Self { open, quote, name_end, gap, .. } = self;
        let value_open = self.value_open.map(|tag| format!("{gap}{tag}")).unwrap_or_default();
        let line_break = if self.close_on_new_line.is_some() { "\n" } else { "" };
        [format!("{open}{quote}"), format!("{quote}{name_end}{value_open}{line_break}")]
    }

    /// The markup after a value.
    fn closing(&self) -> String {
        format!("{}{}", self.close_on_new_line.unwrap_or(self.close), self.gap)
    }
}

/// The accepted spellings of a scalar. Templates render past calls with Python's spellings, and the model imitates
/// them.
fn scalar_spellings(value: &Value) -> Vec<String> {
    let python = match value {
        Value::Null => Some("None"),
        Value::Bool(true) => Some("True"),
        Value::Bool(false) => Some("False"),
        _ => None,
    };
    [literal(&value.to_string())].into_iter().chain(python.map(literal)).collect()
}
