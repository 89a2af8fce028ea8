//! Guided decoding: grammars are written here, and llguidance turns them into token masks.
//!
//! A chat format describes a reply with a [`GrammarBuilder`]. The [`Compiler`] then has `assemble` translate the
//! client's schemas and grammars, and each sequence follows the result with a guide.

mod assemble;
mod builder;
mod client_lark;
mod compiler;
mod ebnf;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod guide;
mod lark;
mod matcher;
mod schema;
mod translation;
mod vocabulary;
mod work;

pub(crate) use self::builder::{Grammar, GrammarBuilder};
pub(crate) use self::compiler::Compiler;
pub(crate) use self::guide::{ReasoningTracker, ThinkingBudget, constraint};
pub(crate) use self::schema::{ArgumentTags, ValueKinds};

/// A terminal for any text.
pub(crate) const TEXT: &str = "TEXT";

/// Exactly this text, in Lark.
pub(crate) fn literal(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f")
}
