//! Guided decoding: grammars are written here, and llguidance turns them into token masks.
//!
//! A chat format describes a reply with a [`GrammarBuilder`]. The [`Compiler`] then has `assemble` translate the
//! client's schemas and grammars, and each sequence follows the result with a guide.

mod argument_syntax;
mod assemble;
mod builder;
mod client_lark;
mod compiler;
mod control_tokens;
mod ebnf;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod guide;
mod lark;
mod matcher;
mod schema;
mod structural_tag;
mod translation;
mod vocabulary;
mod work;

pub(crate) use self::argument_syntax::{ArgumentSyntax, ArgumentTags};
pub(crate) use self::builder::{Grammar, GrammarBuilder};
pub(crate) use self::compiler::Compiler;
pub(crate) use self::guide::{ReasoningTracker, ThinkingBudget, constraint};
pub(crate) use self::schema::ValueKinds;

/// A terminal for any text.
pub(crate) const TEXT: &str = "TEXT";
/// A terminal for any bytes, to end a pattern that is ruled out. With [`TEXT`] there, llguidance would have to prove that
/// no text is left each time the pattern matches, which soon takes more work than it allows.
const ANY_BYTES: &str = "ANY_BYTES";

/// Exactly this text, in Lark.
pub(crate) fn literal(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f")
}
