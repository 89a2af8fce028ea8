//! What must hold of the translations of clients' grammars.

use super::{ebnf, lark, pattern};

/// Each ends, with a grammar or with a cause.
pub fn grammars(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    for outcome in [ebnf::to_lark(&format!("root ::= {text}")), lark::to_regex(&format!("start: {text}"))] {
        assert_ne!(outcome.err().as_deref(), Some(""), "{text:?}");
    }
    pattern::tighten(&mut serde_json::json!({"type": "string", "pattern": text}));
}
