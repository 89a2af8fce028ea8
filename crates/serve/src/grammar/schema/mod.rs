//! Translates a JSON schema to Lark.
//!
//! llguidance has a translation of its own, but that writes properties only in the schema's order, gives up a whole
//! schema over one keyword, and can take exponential time and memory. Only bounded numbers are left to it.
//!
//! `resolve` follows references and alternatives, `graph_builder` makes a `graph` of the values that are allowed, and
//! `json`, `bare_keys`, `python` and `tags` write the rules.

mod analysis;
mod bare_keys;
mod constraining;
mod formats;
mod graph;
mod graph_builder;
mod json;
mod keywords;
mod kinds;
mod members;
mod number;
mod object;
mod pattern;
mod python;
mod resolve;
mod tags;
mod text;
mod writer;

use serde::Serialize;
use serde_json::{Value, json};

pub(super) use self::json::TERMINALS;
pub(crate) use self::kinds::ValueKinds;
pub(super) use self::pattern::count_costly_classes;
use self::python::KeywordArguments;
use self::resolve::Document;
use self::writer::Writer;
use super::argument_syntax::ArgumentSyntax;
use super::control_tokens::ControlTokens;
use super::translation::Translation;
use super::work::WorkLimit;

/// What happens to the parts of a schema that cannot be enforced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(super) enum Strictness {
    /// Unenforceable keywords are an error.
    Strict,
    /// Unenforceable keywords are ignored, but a malformed schema is still an error.
    Lenient,
    /// Unenforceable and malformed keywords are both ignored. This is for non-strict tools, whose schemas are only
    /// guidance.
    Advisory,
}

/// How a value is written.
#[derive(Clone, Serialize)]
pub(super) enum Style {
    /// As JSON, with properties in the schema's order.
    Answer,
    /// As a call's arguments, in the order that the model chooses.
    Arguments {
        syntax: ArgumentSyntax,
        /// The syntax's markers that are control tokens.
        control_tokens: ControlTokens,
    },
}

/// Defines `rule` as the texts that match `schema`. The result uses [`TERMINALS`].
pub(super) fn translate(
    schema: &Value,
    rule: &str,
    strictness: Strictness,
    style: &Style,
    work: &WorkLimit<'_>,
) -> Result<Translation, String> {
    let document = Document::new(schema, strictness, work);
    let is_object = json!({"type": "object"});
    let roots = if matches!(style, Style::Answer) { vec![schema] } else { vec![schema, &is_object] };
    let mut graph = graph_builder::build(&document, roots)?;
    analysis::remove_impossible_shapes(&mut graph, work)?;
    if graph.nodes[graph::ROOT].is_empty() {
        return Err("no value matches it".into());
    }
    if strictness == Strictness::Strict {
        analysis::check_one_of(&graph, work)?;
    }

    let mut writer = Writer::new(&graph, rule, strictness, style, work);
    let start = match style {
        Style::Arguments { syntax: ArgumentSyntax::Tags(tags), .. } => members::arguments(&mut writer, *tags)?,
        Style::Arguments { syntax: ArgumentSyntax::Python, .. } => members::arguments(&mut writer, &KeywordArguments)?,
        _ => writer.value(graph::ROOT)?,
    };
    writer.define(rule, &start)?;
    writer.define_pending()?;
    Ok(writer.finish())
}
