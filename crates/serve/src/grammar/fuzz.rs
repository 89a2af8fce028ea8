//! Fuzz targets for the translation of client-supplied grammars.

use serde_json::{Value, json};

use super::argument_syntax::ArgumentSyntax;
use super::control_tokens::ControlTokens;
use super::schema::{self, Strictness, Style};
use super::work::WorkLimit;
use super::{client_lark, ebnf, lark};

/// Checks that every translation terminates, with either a grammar or an error.
pub fn grammars(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let work = WorkLimit::new(100_000, &|| false);
    let from_schema_in = |syntax: ArgumentSyntax, schema: Value| {
        let style = Style::Arguments { syntax, control_tokens: ControlTokens::default() };
        schema::translate(&schema, "start", Strictness::Strict, &style, &work).err()
    };
    let from_schema = |schema: Value| from_schema_in(ArgumentSyntax::Json, schema);
    let causes = [
        ebnf::to_lark(&format!("root ::= {text}")).err(),
        lark::to_regex(&format!("start: {text}")).err(),
        client_lark::translate(&text, "part", &work).err(),
        from_schema(json!({"properties": {"a": {"type": "string", "pattern": text}}})),
        from_schema(serde_json::from_str(&text).unwrap_or_default()),
        from_schema_in(ArgumentSyntax::BareKeys { quote: "|" }, json!({"properties": {&*text: {"const": [text]}}})),
    ];
    assert!(!causes.contains(&Some(String::new())), "{text:?}");
}
