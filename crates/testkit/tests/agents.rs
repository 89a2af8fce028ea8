//! What coding agents send, and Harmony through their APIs, on real checkpoints.

use hilt_serve::Registry;
use hilt_testkit::{TestServer, tiny_model};
use serde_json::{Value, json};

use crate::database::Database;
use crate::support::{MESSAGES, RESPONSES, read_json, with};
use crate::{messages, responses};

const PARIS: &str = "What is the weather in Paris?";
const SUNNY: &str = r#"{"temperature": 21, "sky": "sunny"}"#;

async fn serve(model: &str) -> (TestServer, Database) {
    let (database, folder) = (Database::sqlite(), tiny_model(model));
    let args = [folder.to_str().unwrap(), "--backend", "cpu", "--num_postprocess_workers", "4"];
    (TestServer::start(&database.settings("", &args), &Registry::builtin()).await.unwrap(), database)
}

fn schema(key: &str) -> Value {
    json!({"type": "object", "properties": {key: {"type": "string"}}, "required": [key]})
}

fn ask_responses(extra: Value) -> Value {
    let tool = |name, key| json!({"type": "function", "name": name, "parameters": schema(key)});
    with(
        json!({"tools": [tool("get_weather", "city"), tool("get_time", "zone")], "temperature": 0, "max_output_tokens": 200}),
        extra,
    )
}

fn ask_messages(messages: Value) -> Value {
    let tool = |name, key| json!({"name": name, "input_schema": schema(key)});
    json!({"tools": [tool("get_weather", "city"), tool("get_time", "zone")], "temperature": 0, "max_tokens": 200, "messages": messages})
}

/// A case's reasoning, content and calls, those that it has, as `[kind, text]`.
fn expected(case: &Value) -> Vec<Value> {
    let texts =
        ["reasoning", "content"].into_iter().filter(|key| case[key].is_string()).map(|key| json!([key, case[key]]));
    texts
        .chain(case["tool_calls"].as_array().unwrap().iter().map(|call| json!([call["name"], call["arguments"]])))
        .collect()
}

fn cases() -> Vec<Value> {
    read_json(&tiny_model("parrot").join("expected.json"))["cases"].as_array().unwrap().clone()
}

#[tokio::test]
async fn every_parrot_case_through_responses_and_a_chain_by_id() {
    let (server, _database) = serve("parrot").await;
    for case in cases() {
        let mut body = ask_responses(json!({"input": case["trigger"].as_str().unwrap_or("Something else.")}));
        if case["role"] == "tool" {
            let events = server.stream(RESPONSES, &ask_responses(json!({"input": PARIS}))).await.collect().await;
            let call = &events.last().unwrap()["response"];
            let result =
                json!({"type": "function_call_output", "call_id": call["output"][1]["call_id"], "output": SUNNY});
            body = ask_responses(json!({"input": [result], "previous_response_id": call["id"]}));
        }
        let items = responses::output(&server, &body).await;
        let got = items.as_array().unwrap().iter().map(|item| match item["type"].as_str().unwrap() {
            "reasoning" => json!(["reasoning", item["content"][0]["text"]]),
            "message" => json!(["content", item["content"][0]["text"]]),
            _ => json!([item["name"], item["arguments"]]),
        });
        assert_eq!(got.collect::<Vec<_>>(), expected(&case));
    }
}

#[tokio::test]
async fn every_parrot_case_through_messages() {
    let (server, _database) = serve("parrot").await;
    let user = |content: Value| json!({"role": "user", "content": content});
    for case in cases() {
        let mut turns = vec![user(case["trigger"].as_str().unwrap_or("Something else.").into())];
        if case["role"] == "tool" {
            let call = server.ok(MESSAGES, &ask_messages(json!([user(PARIS.into())]))).await["content"].take();
            let result = json!([{"type": "tool_result", "tool_use_id": call[1]["id"], "content": SUNNY}]);
            turns = vec![user(PARIS.into()), json!({"role": "assistant", "content": call}), user(result)];
        }
        let (blocks, reason) = messages::content(&server, &ask_messages(turns.into())).await;
        let got = blocks.as_array().unwrap().iter().map(|block| match block["type"].as_str().unwrap() {
            "thinking" => json!(["reasoning", block["thinking"]]),
            "text" => json!(["content", block["text"]]),
            _ => json!([block["name"], block["input"].to_string()]),
        });
        assert_eq!(got.collect::<Vec<_>>(), expected(&case));
        assert_eq!(reason, if case["tool_calls"] == json!([]) { "end_turn" } else { "tool_use" });
    }

    let sum = ask_messages(json!([user("What is 2 + 2?".into())]));
    let think =
        async |thinking: Value| messages::content(&server, &with(sum.clone(), json!({"thinking": thinking}))).await.0;
    let two_tokens = server.decode(&server.encode("Simple sum.").await[..2]).await;
    assert_eq!(think(json!({"type": "enabled", "budget_tokens": 2})).await[0]["thinking"], two_tokens);
    assert_ne!(think(json!({"type": "disabled"})).await[0]["type"], "thinking");
}

fn prose(seed: usize, words: usize) -> String {
    (0..words).map(|word| ["the ", "file ", "is ", "in ", "a "][(word * word + seed) % 5]).collect()
}

/// Forced, since these models would call nothing.
fn command_schema() -> Value {
    json!({"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object",
           "properties": {"cmd": {"enum": ["ls"]}}, "required": ["cmd"], "additionalProperties": false})
}

#[tokio::test]
async fn codex_for_three_turns() {
    for model in ["llama3", "parrot"] {
        let (server, database) = serve(model).await;
        let message = |role: &str, texts: &[String]| {
            let content: Vec<_> = texts.iter().map(|text| json!({"type": "input_text", "text": text})).collect();
            json!({"type": "message", "id": format!("msg_{}", texts[0].len()), "role": role, "content": content})
        };
        let mut input = vec![
            message("developer", &[prose(0, 300)]),
            message("developer", &[prose(1, 20), prose(2, 20)]),
            message("user", &["<environment_context></environment_context>".into()]),
            message("user", &["List the files.".into()]),
        ];
        let function = |name| json!({"type": "function", "name": name, "description": "d", "strict": false, "parameters": command_schema()});
        let grammar = json!({"type": "grammar", "syntax": "lark", "definition": "start: /.+/ LF\n%import common.LF"});
        let tools = json!([
            function("exec_command"), {"type": "custom", "name": "apply_patch", "description": "d", "format": grammar},
            {"type": "namespace", "name": "agents", "description": "d", "tools": [function("spawn")]},
            {"type": "web_search", "external_web_access": false}, {"type": "tool_search", "execution": "client"},
        ]);
        let mut earlier = 0.0;
        for turn in 0..3 {
            let body = json!({
                "model": "gpt", "input": input, "tools": tools, "tool_choice": {"type": "function", "name": "exec_command"},
                "parallel_tool_calls": true, "reasoning": {"summary": "auto"}, "store": false, "seed": 1,
                "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "client_metadata": {"a": "b"},
                "text": {"verbosity": "low"}, "thinking_token_budget": 8,
            });
            let mut last = server.stream(RESPONSES, &body).await.collect().await.pop().unwrap();
            let response = last["response"].take();
            assert_eq!(last["type"], "response.completed", "{model}");
            let usage = &response["usage"];
            assert!(
                usage["input_tokens_details"]["cached_tokens"].as_f64().unwrap() >= 0.9 * earlier,
                "{model} {usage}"
            );
            earlier = usage["total_tokens"].as_f64().unwrap();

            let items = response["output"].as_array().unwrap();
            input.extend(items.iter().map(|item| with(item.clone(), json!({"encrypted_content": null}))));
            let call_id = &items.last().unwrap()["call_id"];
            input.push(
                json!({"type": "function_call_output", "id": "o", "call_id": call_id, "output": prose(turn, 30)}),
            );
        }
        assert_eq!(database.number("SELECT COUNT(*) FROM responses").await, 0);
    }
}

#[tokio::test]
async fn claude_code_for_three_turns() {
    for model in ["llama3", "parrot"] {
        let (server, _database) = serve(model).await;
        let text =
            |text: String| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral", "ttl": "1h"}});
        let reminder = |turn: usize| json!({"role": "system", "content": format!("{turn} turns so far.")});
        let mut messages = vec![json!({"role": "user", "content": [text("List the files.".into())]}), reminder(0)];
        let mut earlier = 0.0;
        for turn in 1..=3 {
            let body = json!({
                "model": "claude-opus", "messages": messages, "max_tokens": 32000, "metadata": {"user_id": "{}"}, "seed": 1,
                "system": [text(format!("x-anthropic-billing-header: cch={turn};")), text(prose(0, 500))],
                "tools": [{"name": "mcp__shell__run", "description": "d", "input_schema": command_schema(), "defer_loading": false}],
                "tool_choice": {"type": "tool", "name": "mcp__shell__run"}, "output_config": {"effort": "high"},
                "thinking": {"type": if turn == 1 { "adaptive" } else { "enabled" }, "budget_tokens": 8},
                "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            });
            let events = server.stream("/v1/messages?beta=true", &body).await.collect().await;
            let count = server.ok("/v1/messages/count_tokens", &body).await["input_tokens"].as_f64().unwrap();
            for usage in [&events[0]["message"]["usage"], &events[events.len() - 2]["usage"]] {
                let [new, read, written] = ["", "cache_read_", "cache_creation_"]
                    .map(|kind| usage[format!("{kind}input_tokens")].as_f64().unwrap());
                assert!(new + read + written == count && read >= 0.9 * earlier, "{model} {usage} after {earlier}");
            }
            let reply = server.ok(MESSAGES, &body).await;
            earlier = count + reply["usage"]["output_tokens"].as_f64().unwrap();

            let id = &reply["content"].as_array().unwrap().last().unwrap()["id"];
            let result = json!({"type": "tool_result", "tool_use_id": id, "content": [text(prose(turn, 30))]});
            let answer = json!({"role": "user", "content": [result]});
            messages.extend([json!({"role": "assistant", "content": reply["content"]}), answer, reminder(turn)]);
        }
    }
}
