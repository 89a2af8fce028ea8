//! Writes the rules for keyword arguments, strings and constants in Python's syntax, as LFM2 writes them.
//!
//! Its templates write a list or a dict either as Python prints it or as JSON, so both spellings are allowed everywhere.
//! Lists, dicts and numbers have JSON's punctuation, which `json` writes.

use serde_json::Value;

use super::graph::NodeId;
use super::members::MemberSyntax;
use super::pattern::Spelling;
use super::text::TextRule;
use super::writer::Writer;
use crate::grammar::literal;

/// Any string, with any escape. A line break may stand in it as it is, since LFM2.5's first templates escape nothing.
const ANY_STRING: &str = r#"/'(?:[^'\\]|\\(?s:.))*'/ | /"(?:[^"\\]|\\(?s:.))*"/"#;
/// The reply parser treats these as punctuation, even inside a keyword.
const PUNCTUATION: [char; 10] = ['=', ',', '(', ')', '{', '}', '<', '\'', '"', '\n'];
/// The keywords that a model may make up without quoting them.
const PLAIN_KEYWORD: &str = r"/[A-Za-z_][A-Za-z0-9_.:-]*/";

/// The body of a terminal for the strings of `rule`, in either kind of quotes.
pub(super) fn string(rule: &TextRule) -> String {
    if rule.is_free() {
        return format!("({ANY_STRING})");
    }
    format!(r#"("'" {} "'" | QUOTE {} QUOTE)"#, rule.terminal(Spelling::SingleQuoted), rule.terminal(Spelling::Json))
}

/// The body of a terminal for exactly this value, which is neither an array nor an object.
pub(super) fn scalar(value: &Value) -> String {
    let json = literal(&value.to_string());
    let python = match value {
        Value::String(text) => format!("'{}'", Spelling::SingleQuoted.spell(text)),
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        _ => return json,
    };
    format!("({} | {json})", literal(&python))
}

/// `(a=1, b='text')`
pub(super) struct KeywordArguments;

impl MemberSyntax for KeywordArguments {
    fn punctuation(&self, _: &Writer<'_>) -> [String; 3] {
        [literal("("), "COMMA".into(), literal(")")]
    }

    /// Templates write every name bare. A name that the reply parser would then misread is written as a string.
    fn listed(&self, writer: &mut Writer<'_>, name: &str, value: NodeId) -> Result<String, String> {
        let needs_quotes =
            name.is_empty() || name.trim() != name || name.starts_with(['[', ']']) || name.contains(PUNCTUATION);
        let keyword = if needs_quotes {
            writer.terminal(&format!(r#"{} "=""#, scalar(&name.into())))?
        } else {
            literal(&format!("{name}="))
        };
        Ok(format!("{keyword} {}", writer.value(value)?))
    }

    fn unlisted(&self, writer: &mut Writer<'_>, names: &TextRule, value: NodeId) -> Result<String, String> {
        let bare = format!("({} & {PLAIN_KEYWORD})", names.terminal(Spelling::Raw));
        let keyword = writer.terminal(&format!(r#"({bare} | {}) "=""#, string(names)))?;
        Ok(format!("{keyword} {}", writer.value(value)?))
    }
}
