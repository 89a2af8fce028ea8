//! No argument is lost, whether or not a grammar runs.

use hilt_testkit::Step;
use serde_json::{Value, json};

use crate::call_syntaxes::{ALL, CODER, GEMMA, GLM47, HERMES, LLAMA, MINIMAX, MISTRAL_ARGS, Syntax};
use crate::support::{CHAT, allows, chat, parsed, with};

fn tool(parameters: &Value, strict: bool) -> Value {
    json!([{"function": {"name": "read", "parameters": parameters, "strict": strict}}])
}

fn xml_call(arguments: &[(&str, &str)]) -> String {
    let tags: String =
        arguments.iter().map(|(name, text)| format!("<parameter={name}>\n{text}\n</parameter>\n")).collect();
    format!("<tool_call>\n<function=read>\n{tags}</function>\n</tool_call>")
}

/// A call of `read`, as the model would write it.
fn call(syntax: &Syntax, arguments: &Value) -> String {
    syntax.call("read", arguments)
}

fn arguments(turn: &Value) -> Value {
    serde_json::from_str(turn["calls"][0][1].as_str().unwrap_or_else(|| panic!("{turn}"))).unwrap()
}

#[tokio::test]
async fn arguments_may_come_in_any_order_and_what_can_be_enforced_still_is() {
    let integer = json!({"type": "integer"});
    let range = json!({"type": "object", "properties": {"from": integer, "to": integer}, "required": ["from"]});
    let properties = json!({"path": {"type": "string"}, "offset": integer, "limit": integer, "range": range});
    let parameters = json!({"type": "object", "properties": properties, "required": ["path"]});
    for syntax in ALL {
        let (server, fake) = syntax.serve().await;
        for (strict, options) in [
            (false, json!({"parallel_tool_calls": false})),
            (false, json!({"tool_choice": "required"})),
            (true, json!({"tool_choice": {"type": "function", "function": {"name": "read"}}})),
        ] {
            let is_forced = options.get("tool_choice").is_some();
            let body = chat(with(json!({"tools": tool(&parameters, strict)}), options));
            for (written, expected) in [
                (json!({"path": "a", "limit": 2, "offset": 1}), true),
                (json!({"range": {"to": 2, "from": 1}, "path": "a"}), true),
                (json!({"encoding": "utf-8", "path": "a", "limit": 2}), !is_forced),
                (json!({"limit": 2}), false),
                (json!({"path": "a", "limit": "many"}), false),
                (json!({"path": "a", "range": {"to": 2}}), false),
            ] {
                let reply = call(&syntax, &written);
                assert_eq!(allows(&server, &fake, &body, &reply).await, expected, "{reply} for {body}");
            }
        }
    }
}

#[tokio::test]
async fn a_loose_tools_odd_keyword_is_left_out_alone_whatever_the_tool_choice() {
    for syntax in [HERMES, CODER, GLM47, MINIMAX, GEMMA] {
        let (server, fake) = syntax.serve().await;
        for (schema, value) in [
            (json!({"$ref": "#/nowhere"}), json!(1)),
            (json!({"$ref": "https://schemas.test/a.json"}), json!(1)),
            (json!({"type": "wizard", "required": true}), json!(1)),
            (json!({"type": "STRING", "pattern": "(?<=a)b", "format": "path", "minLength": "1"}), json!("ab")),
            (json!({"type": "string", "nullable": true}), json!(null)),
            (json!({"type": "string", "enum": ["x"], "nullable": true}), json!(null)),
            (json!({"type": "string", "format": "date-time"}), json!("2024-01-31T10:00:00")),
            (json!({"type": "array", "uniqueItems": true, "items": "string"}), json!(["a"])),
            (json!({"type": "number", "minimum": 0, "maximum": 1}), json!(1e-7)),
            (json!({"oneOf": [{"type": "number"}, {"type": "integer"}]}), json!(1)),
        ] {
            let parameters = json!({"properties": {"a": schema, "b": {"const": 1}}, "required": ["a", "b"]});
            let body = chat(json!({"tools": tool(&parameters, false), "tool_choice": "required"}));
            for (b, expected) in [(1, true), (2, false)] {
                let reply = call(&syntax, &json!({"b": b, "a": value}));
                assert_eq!(allows(&server, &fake, &body, &reply).await, expected, "{reply} for {schema}");
            }
        }
        let impossible = json!({"properties": {"a": false}, "required": ["a"]});
        let body = |strict| chat(json!({"tools": tool(&impossible, strict), "tool_choice": "required"}));
        assert!(allows(&server, &fake, &body(false), &call(&syntax, &json!({"a": 1}))).await);
        assert_eq!(server.post(CHAT, &body(true)).await.0, 400);
    }
}

#[tokio::test]
async fn a_bare_value_takes_its_type_from_wherever_the_schema_gives_it() {
    let (server, fake) = CODER.serve().await;
    let string = json!({"type": "string"});
    let xml = "<a>\n  <parameter name=\"b\">1</parameter>\n</a>";
    for (schema, text, expected) in [
        (json!({"$ref": "#/$defs/code"}), "404", json!("404")),
        (json!({"allOf": [{"$ref": "#/$defs/code"}], "description": "d"}), "404", json!("404")),
        (json!({"enum": ["404", "true"]}), "404", json!("404")),
        (json!({"const": "null"}), "null", json!("null")),
        (json!({"enum": ["404", 500]}), "500", json!(500)),
        (json!({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}), "\"quoted\"", json!("\"quoted\"")),
        (json!({"type": ["string", "integer"]}), "1.10", json!("1.10")),
        (json!({"type": "string", "pattern": "^\"?[0-9]+\"?$"}), "\"12\"", json!("\"12\"")),
        (json!({"type": "string", "format": "date"}), "2024-02-29", json!("2024-02-29")),
        (json!({"type": ["boolean", "null"]}), "None", json!(null)),
        (string, xml, json!(xml)),
    ] {
        let definitions = json!({"code": {"type": "string"}, "call": {"properties": {"a": schema}}});
        for parameters in [
            json!({"properties": {"a": schema}, "$defs": definitions}),
            json!({"$ref": "#/$defs/call", "$defs": definitions}),
            json!({"additionalProperties": schema, "$defs": definitions}),
        ] {
            let reply = xml_call(&[("a", text)]);
            let turn = parsed(&server, &fake, &reply, &chat(json!({"tools": tool(&parameters, false)}))).await;
            assert_eq!(arguments(&turn), json!({"a": expected}), "{parameters}");
            let strict = chat(json!({"tools": tool(&parameters, true)}));
            assert!(allows(&server, &fake, &strict, &reply).await, "{reply} for {parameters}");
        }
    }
}

#[tokio::test]
async fn a_strict_bare_value_cannot_pass_for_json_that_breaks_the_schema() {
    let (server, fake) = CODER.serve().await;
    let schema = json!({"type": ["string", "array", "integer"], "items": {"type": "string"}, "maximum": 5});
    let body = chat(json!({"tools": tool(&json!({"properties": {"a": schema}}), true)}));
    for (text, expected) in [("text", true), (r#"["a"]"#, true), ("5", true), ("[1]", false), ("6", false)] {
        assert_eq!(allows(&server, &fake, &body, &xml_call(&[("a", text)])).await, expected, "{text}");
    }
}

#[tokio::test]
async fn a_call_that_the_model_leaves_open_or_misshapen_loses_nothing() {
    let read = |arguments: &str| json!({"calls": [["read", arguments]], "finish": "tool_calls"});
    let text = |content: &str| json!({"content": content, "finish": "stop"});
    let open = "<tool_call>\n<function=read>\n<parameter=";
    for (syntax, reply, expected) in [
        (
            HERMES,
            r#"<tool_call>{"name": "read", "path": "a", "n": [1]}</tool_call>"#.into(),
            read(r#"{"path": "a", "n": [1]}"#),
        ),
        (HERMES, r#"<tool_call>{"arguments": {"n": 1}, "name": "read""#.into(), read(r#"{"n": 1}"#)),
        (HERMES, r#"<tool_call>{"arguments": {"n": 1}"#.into(), text(r#"{"arguments": {"n": 1}"#)),
        (HERMES, r#"<tool_call>{"name": "read"}</tool_call> a <"#.into(), with(read("{}"), json!({"content": "a <"}))),
        (MISTRAL_ARGS, "[TOOL_CALLS]read[ARGS]{} [1] a".into(), with(read("{}"), json!({"content": "[1] a"}))),
        (MISTRAL_ARGS, "[TOOL_CALLS]read[ARGS]".into(), read("{}")),
        (MISTRAL_ARGS, "[TOOL_CALLS]Sorry".into(), text("Sorry")),
        (CODER, format!("{open}n>\n12\n</parameter>"), read(r#"{"n": 12}"#)),
        (CODER, format!("{open}n>\n12"), read(r#"{"n": 12}"#)),
        (CODER, format!("{open}path>\na\n</function>\n</tool_call>"), read(r#"{"path": "a"}"#)),
        (
            CODER,
            format!("{open}path>\ngrep </parameter> \n</parameter>\n</function>"),
            read(r#"{"path": "grep </parameter> "}"#),
        ),
        (CODER, "Write <function=f x>.".into(), text("Write <function=f x>.")),
    ] as [(Syntax, String, Value); 12]
    {
        let (server, fake) = syntax.serve().await;
        let body = chat(json!({"tools": tool(&json!({"properties": {"path": {"type": "string"}}}), false)}));
        assert_eq!(parsed(&server, &fake, &reply, &body).await, expected, "{reply}");
    }
}

#[tokio::test]
async fn a_grammar_allows_the_other_forms_of_a_call_that_the_parser_reads() {
    let body = chat(
        json!({"tools": tool(&json!({"properties": {"path": {"type": "string"}}}), false), "parallel_tool_calls": false}),
    );
    let bare = "<function=read>\n<parameter=path>\na\n</parameter>\n</function>";
    for (syntax, reply) in [
        (LLAMA, r#"{"type": "function", "name": "read", "parameters": {"path": "a"}}"#.to_owned()),
        (CODER, format!("Let me see.\n{bare}")),
        (CODER, format!("{bare}\n</tool_call>")),
    ] {
        let (server, fake) = syntax.serve().await;
        assert!(allows(&server, &fake, &body, &reply).await, "{reply}");
        let unguided = with(body.clone(), json!({"parallel_tool_calls": true}));
        assert_eq!(arguments(&parsed(&server, &fake, &reply, &unguided).await), json!({"path": "a"}));
    }
}

#[tokio::test]
async fn a_bare_value_does_not_swallow_the_next_argument() {
    let (server, fake) = CODER.serve().await;
    let parameters = json!({"properties": {"path": {"type": ["string", "null"]}, "limit": {"type": "integer"}}});
    let body = chat(json!({"tools": tool(&parameters, false)}));
    for path in ["[1] 5\" disk", "a\n<parameter=other>", "a\n<parameter=path>"] {
        let reply = xml_call(&[("path", path), ("limit", "2")]);
        for reply in [reply.replacen("</parameter>\n", "", 1), reply] {
            assert_eq!(arguments(&parsed(&server, &fake, &reply, &body).await), json!({"path": path, "limit": 2}));
        }
    }
}

#[tokio::test]
async fn a_plain_string_stays_one_beside_a_schema_too_large_to_read() {
    let (server, fake) = CODER.serve().await;
    let either = json!({"anyOf": [{"minProperties": 0}, {"minProperties": 1}]});
    let parameters = json!({"properties": {"path": {"type": "string"}}, "allOf": vec![either; 16]});
    let body = chat(json!({"tools": tool(&parameters, false)}));
    assert_eq!(arguments(&parsed(&server, &fake, &xml_call(&[("path", "404")]), &body).await), json!({"path": "404"}));
}

#[tokio::test]
async fn a_listed_value_may_be_spelled_another_way() {
    let (server, fake) = HERMES.serve().await;
    let parameters = json!({"properties": {"a": {"enum": ["café", "cafard", 2, 2.5]}}});
    let body = chat(json!({"tools": tool(&parameters, false), "tool_choice": "required"}));
    for value in [r#""caf\u00e9""#, "2.0"] {
        let reply = call(&HERMES, &json!({"a": null})).replace("null", value);
        assert!(allows(&server, &fake, &body, &reply).await, "{reply}");
    }
}

#[tokio::test]
async fn a_forced_call_has_unlisted_arguments_if_its_schema_allows_them() {
    let (server, fake) = HERMES.serve().await;
    let parameters = json!({"properties": {"path": {}}, "required": ["path"], "additionalProperties": true});
    let body = chat(json!({"tools": tool(&parameters, false), "tool_choice": "required"}));
    assert!(allows(&server, &fake, &body, &call(&HERMES, &json!({"encoding": "utf-8", "path": "a"}))).await);
}

#[tokio::test]
async fn a_strict_call_with_awkward_values_is_allowed_and_read_back_in_every_syntax() {
    let written = json!({
        "code": " if a < b {\n\t\"x\": [1], \\n }, é🦀 \n", "digits": "007", "empty": "", "mode": "a b",
        "ids[]": [1, -2.5e-7], "dc:year": 1999, "dc": 1, "fixed": {"a": ["b", null]}, "map": {"x y": true, "z": false},
        "rows": [{"cells": ["</tool_call>", "},"]}, {"cells": []}], "nothing": null,
    });
    let string = json!({"type": "string"});
    let row = json!({"type": "object", "properties": {"cells": {"type": "array", "items": string}}});
    let parameters = json!({"type": "object", "properties": {
        "code": string, "digits": {"type": "string", "pattern": "^[0-9]+$"}, "empty": string,
        "mode": {"enum": ["a", "a b", 1]}, "ids[]": {"type": "array", "items": {"type": "number"}},
        "dc": {"const": 1}, "dc:year": {"type": "integer", "minimum": 1000},
        "fixed": {"const": written["fixed"]},
        "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
        "rows": {"type": "array", "items": row}, "nothing": {"type": ["integer", "null"]},
    }});
    let body = chat(json!({"tools": tool(&parameters, true), "tool_choice": "required"}));
    for syntax in ALL {
        let (server, fake) = syntax.serve().await;
        let reply = call(&syntax, &written);
        assert!(allows(&server, &fake, &body, &reply).await, "{reply}");
        let unguided = chat(json!({"tools": tool(&parameters, false)}));
        assert_eq!(arguments(&parsed(&server, &fake, &reply, &unguided).await), written, "{reply}");
        for misfit in [json!({"digits": "0a"}), json!({"mode": "b"}), json!({"map": {"x": 1}}), json!({"dc:year": 9})] {
            let reply = call(&syntax, &misfit);
            assert!(!allows(&server, &fake, &body, &reply).await, "{reply}");
        }
    }
}

#[tokio::test]
async fn a_string_is_streamed_before_its_end_in_every_syntax() {
    let body = chat(json!({"tools": tool(&json!({"properties": {"path": {"type": "string"}}}), false)}));
    for syntax in ALL {
        let (server, fake) = syntax.serve().await;
        let reply = call(&syntax, &json!({"path": "so far|later"}));
        let start = server.encode(reply.split_once("|later").unwrap().0).await;
        fake.script([Step::Emit(start), Step::Hang]);
        let mut stream = server.stream(CHAT, &body).await;
        let mut sent = String::new();
        while !sent.ends_with("so far") {
            let event = stream.next().await.unwrap();
            sent += event["choices"][0]["delta"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap_or_default();
        }
    }
}
