//! What a schema or a client's grammar is translated to.

use llguidance::api::GrammarWithLexer;

/// Lark text, and the grammars that it refers to by name.
#[derive(Clone, Default)]
pub(super) struct Translation {
    pub(super) text: String,
    pub(super) nested: Vec<GrammarWithLexer>,
    /// The rules and groups in all of them.
    pub(super) rules: usize,
}

impl Translation {
    pub(super) fn append(&mut self, other: Self) {
        self.text += &other.text;
        self.nested.extend(other.nested);
        self.rules += other.rules;
    }
}
