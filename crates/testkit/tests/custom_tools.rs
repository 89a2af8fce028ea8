//! Tools that take plain text, and their grammars.

use hilt_testkit::{Step, TestServer};
use serde_json::{Value, json};

use crate::responses::{asking, output};
use crate::support::allows;

const EDITS: &str = r#"
// A grammar in the manner of a coding agent's patch tool.
start: "@begin" LF edit+ "@end" LF?
?edit: "+" /(.+)/ LF -> add
     | "-"i NUMBER [".." NUMBER] LF
%import common.LF
%import common.INT -> NUMBER
"#;
const SUMS: &str = "start: sum\nsum: sum \"+\" term | term\nterm: \"0\"..\"9\" ~ 1..2 | \"(\" sum \")\"\n%ignore \" \"";
const CALCULATOR: &str = r#"
?start: sum
?sum: product | sum "+" product | sum "-" product
?product: atom | product "*" atom | product "/" atom
?atom: NUMBER | "-" atom | "(" sum ")"
%import common.NUMBER
"#;
const OPERATORS: &str = r#"start: start "&" start | "!" start | start "?" | "x""#;

fn with_grammar(syntax: &str, definition: &str) -> Value {
    let format = json!({"type": "grammar", "syntax": syntax, "definition": definition});
    asking(json!({"tools": [{"type": "custom", "name": "run", "format": format}]}))
}

#[tokio::test]
async fn a_grammar_binds_the_text_in_every_format() {
    type Spell = fn(&str) -> String;
    let hermes: Spell =
        |text| format!("<tool_call>\n{{\"name\": \"run\", \"arguments\": {}}}\n</tool_call>", json!({"input": text}));
    let xml: Spell = |text| {
        format!("<tool_call>\n<function=run>\n<parameter=input>\n{text}\n</parameter>\n</function>\n</tool_call>")
    };
    let harmony: Spell = |text| format!("<|channel|>commentary to=functions.run<|message|>{}", json!({"input": text}));
    let parrot = hilt_testkit::tiny_model("parrot");
    for (args, spell) in [
        (&[][..], hermes),
        (&["--tool-parser", "qwen3_coder", "--chat-template", "{{ tools | tojson }}{{ messages | tojson }}"], xml),
        (&[parrot.to_str().unwrap()], harmony),
    ] {
        let (server, fake) = TestServer::fake(args).await;
        for (syntax, definition, text, expected) in [
            ("lark", EDITS, "@begin\n+say \"a\\b\"\n-1..20\n@end", true),
            ("lark", EDITS, "@begin\n+one\ntwo\n@end", false),
            ("lark", EDITS, "@begin\n@end", false),
            ("lark", SUMS, "1 + (22+(3 + 4))+5", true),
            ("lark", SUMS, "1 + (2", false),
            ("lark", SUMS, "123", false),
            ("regex", "^a+\"\n$", "aa\"\n", true),
            ("regex", "a|b", "ab", false),
            ("lark", SUMS, " 1", true),
            ("lark", CALCULATOR, &format!("{}---(1-(2/3))", "1+2*3*4-".repeat(20)), true),
            ("lark", CALCULATOR, "1+*2", false),
            ("lark", OPERATORS, &format!("{}x", "!!x??&".repeat(20)), true),
            ("lark", OPERATORS, "x!", false),
            ("regex", r#"[^"]+"#, "a\\\nb", true),
            ("regex", r#"[^"]+"#, "a\"b", false),
            ("regex", r"[^\\\n]+", "a\\b", false),
        ] {
            let allowed = allows(&server, &fake, &with_grammar(syntax, definition), &spell(text)).await;
            assert_eq!(allowed, expected, "{text:?} in {args:?}");
        }
    }
}

#[tokio::test]
async fn a_call_gives_the_text_itself_even_if_it_is_cut_short() {
    let (server, fake) = TestServer::fake(&[]).await;
    let start = "<tool_call>\n{\"name\": \"run\", \"arguments\": {\"input\": \"a\\n\\\"b";
    let body = asking(json!({"tools": [{"type": "custom", "name": "run"}]}));
    for (rest, input) in [("\"}}\n</tool_call>", "a\n\"b"), ("", "a\n\"b")] {
        fake.script([Step::Emit(server.encode(&format!("{start}{rest}")).await), Step::Eos]);
        let item = output(&server, &body).await[0].take();
        assert_eq!(item, json!({"type": "custom_tool_call", "status": "completed", "name": "run", "input": input}));
    }
}

#[tokio::test]
async fn a_grammar_that_would_blow_up_is_refused() {
    let (server, _) = TestServer::fake(&["--max-seq-len", "100000"]).await;
    let doubling: String = (0..60).map(|n| format!("r{n}: r{0} r{0}\n", n + 1)).collect();
    for definition in [
        format!("start: r0\n{doubling}r60: \"a\""),
        format!("start: r0\n{doubling}r60:"),
        format!("start: {}", "(".repeat(5000)),
    ] {
        let (status, reply) = server.post(crate::support::RESPONSES, &with_grammar("lark", &definition)).await;
        assert_eq!((status, &reply["error"]["param"]), (400, &json!("tools[0].format")), "{reply}");
    }
}

#[tokio::test]
async fn a_schemas_pattern_keeps_out_the_quotes_that_it_forbids() {
    let (server, fake) = TestServer::fake(&[]).await;
    let properties = json!({"enum": {"type": "string", "pattern": "^[^\"]*$"}, "b": {"const": {"pattern": "[^a]"}}});
    let format = json!({"type": "json_schema", "name": "s", "schema": {"type": "object", "properties": properties}});
    let body = asking(json!({"text": {"format": format}}));
    for (reply, expected) in
        [(json!({"enum": "a\\b"}), true), (json!({"enum": "a\"b"}), false), (json!({"b": {"pattern": "[^a]"}}), true)]
    {
        assert_eq!(allows(&server, &fake, &body, &reply.to_string()).await, expected, "{reply}");
    }
}
