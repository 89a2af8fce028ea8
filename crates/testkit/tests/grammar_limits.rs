//! Grammars that are large, or that are small and describe something huge.

use hilt_testkit::{Step, TestServer};
use serde_json::{Map, Value, json};

use crate::schemas::asking;
use crate::support::{CHAT, COMPLETIONS, allows, chat, completion, llama, turn};

/// It leaves the tools' schemas out, so that they need not fit the context.
const TEMPLATE: &str =
    "{% for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }}{% endfor %}.";

fn properties(count: usize, schema: &Value) -> Map<String, Value> {
    (0..count).map(|index| (format!("p{index}"), schema.clone())).collect()
}

/// Each level holds two copies of the next, with a keyword beside each reference.
fn doubling_schema() -> Value {
    let level = |index: usize| {
        let next = json!({"type": "object", "$ref": format!("#/$defs/{}", index + 1)});
        (index.to_string(), json!({"properties": {"a": next, "b": next}}))
    };
    let mut schema = json!({"$ref": "#/$defs/0", "$defs": Map::from_iter((0..60).map(level))});
    schema["$defs"]["60"] = json!({});
    schema
}

/// It has 2^40 alternatives.
fn branching_schema() -> Value {
    let branch =
        |index: usize| json!({"anyOf": [{"required": [format!("a{index}")]}, {"required": [format!("b{index}")]}]});
    json!({"type": "object", "allOf": Vec::from_iter((0..40).map(branch))})
}

#[tokio::test]
async fn text_that_is_forced_for_a_billion_bytes_costs_only_what_is_generated() {
    let server = llama(&[]).await;
    let doubling: String = (0..40).map(|level| format!("A{level}: A{0} A{0}\n", level + 1)).collect();
    for (format, start) in [
        (json!({"type": "regex", "regex": "((a{1000}){1000}){1000}"}), "aaa"),
        (json!({"type": "lark", "lark": "start: <[998]> /(a{30000}){30000}/"}), "aa"),
        (json!({"type": "lark", "lark": format!("start: a0\n{}a40: \"a\"", doubling.to_lowercase())}), "aaa"),
        (json!({"type": "json", "schema": {"type": "string", "pattern": "^a{999999999}$"}}), "\"aa"),
    ] {
        let body = completion(json!({"response_format": format, "n": 64, "max_tokens": 4}));
        for choice in server.ok(COMPLETIONS, &body).await["choices"].as_array().unwrap() {
            assert!(choice["text"].as_str().unwrap().contains(start), "{choice} for {format}");
        }
    }
}

#[tokio::test]
async fn definitions_are_worked_out_once_however_often_they_are_used() {
    let (server, fake) = TestServer::fake(&["--chat-template", TEMPLATE, "--tool-parser", "qwen3_coder"]).await;
    let definition = json!({"type": "object", "properties": properties(50, &json!({"type": "integer"})), "description": "a".repeat(150_000)});
    let parameters = json!({"properties": properties(1000, &json!({"$ref": "#/$defs/d"})), "$defs": {"d": definition}});
    let call = |value: &str| {
        format!("<tool_call>\n<function=f>\n<parameter=p999>\n{value}\n</parameter>\n</function>\n</tool_call>")
    };
    let tools = json!([{"function": {"name": "f", "parameters": parameters, "strict": true}}]);
    let body = chat(json!({"tools": tools, "tool_choice": "required"}));
    assert!(allows(&server, &fake, &body, &call(r#"{"p7": 1}"#)).await);
    assert!(!allows(&server, &fake, &body, &call(r#"{"p7": "1"}"#)).await);

    assert!(allows(&server, &fake, &asking(&doubling_schema(), true), r#"{"a": {"b": {}}}"#).await);
    let lark = format!("start: %json {}", doubling_schema());
    assert!(allows(&server, &fake, &chat(json!({"response_format": {"type": "lark", "lark": lark}})), "{}").await);
}

#[tokio::test]
async fn six_hundred_optional_properties_are_served() {
    let (server, fake) = TestServer::fake(&[]).await;
    let schema = json!({"type": "object", "properties": properties(600, &json!({"type": "integer"}))});
    assert!(allows(&server, &fake, &asking(&schema, true), r#"{"p3": 1, "p599": 2}"#).await);
    assert!(!allows(&server, &fake, &asking(&schema, true), r#"{"p599": "x"}"#).await);
}

#[tokio::test]
async fn a_refusal_names_the_limit_and_shows_no_panic() {
    let (server, _) = TestServer::fake(&[]).await;
    let json = |schema: Value| json!({"type": "json", "schema": schema});
    let lark = |lark: String| json!({"type": "lark", "lark": lark});
    let chain = |links: usize| {
        let rules: String = (0..links).map(|link| format!("r{link}: \"a\" r{}\n", link + 1)).collect();
        lark(format!("start: r0\n{rules}r{links}: \"b\""))
    };
    let classes: String = (0..300).map(|class| format!("%lark {{\nstart: \"a\"\n%ignore \"{class}\"\n}} ")).collect();
    for (format, cause) in [
        (json(json!({"properties": properties(1025, &json!({}))})), "1025 optional properties, and the limit is 1024"),
        (json(branching_schema()), "too large once its references and alternatives are expanded"),
        (json(json!({"type": "é".repeat(99), "minimum": "é".repeat(99)})), "`type` must be one of JSON's types"),
        (json!({"type": "regex", "regex": r"\pL".repeat(5000)}), "more than 1000 Unicode"),
        (chain(16_000), "the limit is 16000"),
        (lark(format!("start: {classes}")), "too large or too intricate"),
    ] {
        let (status, reply) = server.post(CHAT, &chat(json!({"response_format": format}))).await;
        let message = reply["error"]["message"].as_str().unwrap_or_default();
        assert!(status == 400 && message.contains(cause) && !message.contains("panic"), "{cause}: {reply}");
    }
    // The longest chain that is allowed fits the compiler's stack.
    server.ok(CHAT, &chat(json!({"response_format": chain(15_990), "max_tokens": 1}))).await;
}

#[tokio::test]
async fn a_tool_that_is_not_strict_is_never_too_large() {
    let template = ["--chat-template", TEMPLATE, "--tool-parser", "hermes", "--max-seq-len", "100000"];
    let (server, fake) = TestServer::fake(&template).await;
    let small = json!({"function": {"name": "small", "parameters": {"required": ["a"]}, "strict": true}});
    let call = |name: &str, arguments: &str| {
        format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
    };
    for parameters in [
        branching_schema(),
        json!({"description": "a".repeat(600_000)}),
        json!({"properties": properties(2000, &json!({}))}),
    ] {
        let tools = json!([{"function": {"name": "large", "parameters": parameters}}, small]);
        let body = chat(json!({"tools": tools, "tool_choice": "required"}));
        assert!(allows(&server, &fake, &body, &call("large", r#"{"x": 1}"#)).await);
        assert!(!allows(&server, &fake, &body, &call("small", r#"{"x": 1}"#)).await);
    }

    let tool = |index| json!({"function": {"name": format!("f{index}"), "parameters": {"required": ["a"]}}});
    let body = chat(json!({"tools": Vec::from_iter((0..1024).map(tool)), "tool_choice": "required"}));
    assert!(allows(&server, &fake, &body, &call("f1023", r#"{"a": 1}"#)).await);
}

#[tokio::test]
async fn a_reply_goes_on_without_a_loose_schema_that_proves_too_much_to_follow() {
    let (server, fake) = TestServer::fake(&["--chat-template", TEMPLATE, "--tool-parser", "hermes"]).await;
    // Once `a` has begun, all of these objects are alive at once.
    let options =
        (0..1000).map(|index| json!({"type": "object", "properties": properties(8, &json!({"const": index % 2}))}));
    let parameters = json!({"properties": {"a": {"anyOf": Vec::from_iter(options)}}});
    let arguments = r#"{"a": {"p1": 1}}"#;
    let reply = format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>");
    let body = |strict| {
        chat(
            json!({"tools": [{"function": {"name": "f", "parameters": parameters, "strict": strict}}], "parallel_tool_calls": false}),
        )
    };
    assert!(allows(&server, &fake, &body(false), &reply).await);

    fake.script([Step::Emit(server.encode(&reply).await), Step::Eos]);
    assert_eq!(turn(&server, &body(false)).await["calls"], json!([["f", arguments]]));
    let (status, refusal) = server.post(CHAT, &body(true)).await;
    assert!(status == 400 && refusal.to_string().contains("cannot be followed"), "{refusal}");
}
