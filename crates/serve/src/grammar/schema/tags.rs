//! Writes the rules for a call whose arguments each stand between tags, as Qwen3-Coder's do.
//!
//! A string is written bare, and any other value as JSON. `kinds` has how a reader tells them apart.

use serde::Serialize;
use serde_json::Value;

use super::Strictness;
use super::graph::{NodeId, ROOT, Shape};
use super::json::exact_value;
use super::members::{MemberSyntax, members};
use super::pattern::Spelling;
use super::text::TextRule;
use super::writer::Writer;
use crate::grammar::{TEXT, literal};

/// An argument is written as `{open}name>`, its value and `{close}`, each on a line of its own.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct ArgumentTags {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
    /// What follows the last argument.
    pub(crate) end: &'static str,
    /// A reader takes `close` for the value's end if one of these comes next, after any whitespace.
    pub(crate) after_close: &'static [&'static str],
    /// A reader takes this for the value's end even without `close`.
    pub(crate) abrupt_end: &'static str,
}

/// All the arguments, and the tag that ends them.
pub(super) fn arguments(writer: &mut Writer<'_>, tags: ArgumentTags) -> Result<String, String> {
    let graph = writer.graph;
    let mut options = Vec::new();
    for &shape in &graph.nodes[ROOT] {
        let Shape::Object(object) = &graph.shapes[shape] else {
            return Err("this model writes arguments one by one, so a schema cannot list whole sets of them".into());
        };
        options.push(members(writer, object, &tags)?);
    }
    writer.choice(&options)
}

impl MemberSyntax for ArgumentTags {
    fn punctuation(&self) -> [String; 3] {
        [String::new(), String::new(), literal(self.end)]
    }

    fn listed(&self, writer: &mut Writer<'_>, name: &str, value: NodeId) -> Result<String, String> {
        if name.contains('>') {
            return Err(format!("this model writes an argument's name in a tag, so {name:?} cannot be one"));
        }
        Ok(format!("{} {}", literal(&format!("{}{name}>\n", self.open)), self.value(writer, value)?))
    }

    fn unlisted(&self, writer: &mut Writer<'_>, names: &TextRule, value: NodeId) -> Result<String, String> {
        let tag = format!(r#"{} ({} & /[^>\n]+/) ">\n""#, literal(self.open), names.terminal(Spelling::Raw));
        Ok(format!("{} {}", writer.terminal(&tag)?, self.value(writer, value)?))
    }
}

impl ArgumentTags {
    /// A value and its closing tag.
    fn value(&self, writer: &mut Writer<'_>, node: NodeId) -> Result<String, String> {
        let graph = writer.graph;
        let mut strings = Vec::new();
        let mut bare = Vec::new();
        let mut json = Vec::new();
        // A reader takes bare text that starts so for JSON, which would then have escaped its schema.
        let mut json_starts = String::new();
        for &shape in &graph.nodes[node] {
            match &graph.shapes[shape] {
                Shape::Text(rule) => strings.push(rule),
                Shape::Listed(values) => {
                    for value in values {
                        match value {
                            Value::String(text) => bare.push(literal(text)),
                            Value::Array(_) | Value::Object(_) => json.push(exact_value(value)),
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

        let close = literal(&format!("\n{}\n", self.close));
        let mut any_text = self.any_text(writer)?;
        let needs_care = writer.strictness == Strictness::Strict && !json_starts.is_empty();
        if !needs_care && strings.iter().any(|rule| rule.is_free()) {
            // Models sometimes leave out the line break, which is safe to allow where the value has no tag of its own.
            let close_in_line = literal(&format!("{}\n", self.close));
            return writer.rule("[lazy]", &format!("{any_text} {close} | /[^<]*/ {close_in_line}"));
        }
        if needs_care {
            any_text += &format!(r" & ~(/\s*[{json_starts}]/ {TEXT})");
        }
        bare.extend(strings.iter().map(|rule| format!("({} & {any_text})", rule.terminal(Spelling::Raw))));

        let mut options: Vec<String> = json.iter().map(|value| format!("{value} {close}")).collect();
        if !bare.is_empty() {
            options.push(writer.rule("[lazy]", &format!("({}) {close}", bare.join(" | ")))?);
        }
        writer.rule("", &options.join(" | "))
    }

    /// A terminal for text in which a reader finds no end of the value.
    fn any_text(&self, writer: &mut Writer<'_>) -> Result<String, String> {
        let next_tags: Vec<String> = self.after_close.iter().map(|tag| literal(tag)).collect();
        let ends = [
            literal(&format!("\n{}\n", self.close)),
            format!(r"{} /\s*/ ({})", literal(self.close), next_tags.join(" | ")),
            literal(self.abrupt_end),
        ];
        writer.terminal(&format!("{TEXT} & ~({TEXT} ({}) {TEXT})", ends.join(" | ")))
    }
}

/// Templates write past calls as Python prints them, and the model follows.
fn scalar_spellings(value: &Value) -> Vec<String> {
    let python = match value {
        Value::Null => Some("None"),
        Value::Bool(true) => Some("True"),
        Value::Bool(false) => Some("False"),
        _ => None,
    };
    [literal(&value.to_string())].into_iter().chain(python.map(literal)).collect()
}
