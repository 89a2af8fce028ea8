//! gpt-oss over HTTP, on a checkpoint that has memorised Harmony replies.

use hilt_testkit::{TestServer, tiny_model};
use serde_json::{Value, json};

use crate::support::{CHAT, allows, chat, last_prompt, read_json, turn, with};

async fn parrot() -> TestServer {
    TestServer::cpu(&tiny_model("parrot"), &[]).await.unwrap()
}

fn asking(question: &str, extra: Value) -> Value {
    let tool = |name: &str, key: &str| {
        let parameters =
            json!({"type": "object", "properties": {key: {"type": "string", "maxLength": 12}}, "required": [key]});
        json!({"type": "function", "function": {"name": name, "parameters": parameters}})
    };
    let tools = [tool("get_weather", "city"), tool("get_time", "zone")];
    with(
        json!({"messages": [{"role": "user", "content": question}], "tools": tools, "temperature": 0, "max_tokens": 200}),
        extra,
    )
}

#[tokio::test]
async fn every_case_comes_out_right_at_every_length() {
    let server = parrot().await;
    for case in read_json(&tiny_model("parrot").join("expected.json"))["cases"].as_array().unwrap() {
        let mut body = asking(case["trigger"].as_str().unwrap_or("Something else."), json!({}));
        if case["role"] == "tool" {
            body = asking("What is the weather in Paris?", json!({}));
            let call = server.ok(CHAT, &body).await["choices"][0]["message"].take();
            let result =
                json!({"role": "tool", "tool_call_id": call["tool_calls"][0]["id"], "content": case["trigger"]});
            body["messages"].as_array_mut().unwrap().extend([call, result]);
        }
        let calls: Vec<_> =
            case["tool_calls"].as_array().unwrap().iter().map(|call| [&call["name"], &call["arguments"]]).collect();
        let whole = turn(&server, &body).await;
        assert_eq!([&whole["reasoning"], &whole["content"]], [&case["reasoning"], &case["content"]], "{case}");
        assert_eq!(whole["calls"], json!(Some(&calls).filter(|calls| !calls.is_empty())), "{case}");
        assert_eq!(whole["finish"], if calls.is_empty() { "stop" } else { "tool_calls" });
        assert_eq!(server.ok(CHAT, &body).await["choices"][0]["message"]["content"], case["content"]);

        for max_tokens in (1..case["raw_ids"].as_array().unwrap().len()).step_by(3) {
            let cut = turn(&server, &with(body.clone(), json!({"max_tokens": max_tokens}))).await;
            assert_eq!(cut["finish"], "length");
            for key in ["reasoning", "content"] {
                let [cut, whole] = [&cut, &whole].map(|turn| turn[key].as_str().unwrap_or_default());
                assert!(whole.starts_with(cut.trim_end_matches('\u{fffd}')), "{cut:?} of {whole:?}");
            }
        }
    }
}

#[tokio::test]
async fn choices_logprobs_salts_and_ignore_eos_all_work() {
    let server = parrot().await;
    let body = asking("What is 2 + 2?", json!({"n": 2, "logprobs": true, "cache_salt": "a"}));
    let reply = server.ok(CHAT, &body).await;
    let usage = &reply["usage"];
    for choice in reply["choices"].as_array().unwrap() {
        assert_eq!(choice["message"]["content"], "2 + 2 equals 4.");
        assert_eq!(2 * choice["logprobs"]["content"].as_array().unwrap().len(), usage["completion_tokens"]);
    }
    assert_eq!(
        usage["completion_tokens_details"]["reasoning_tokens"],
        2 * server.encode("Simple sum. Answer four.").await.len()
    );
    for (salt, is_cached) in [("a", true), ("b", false)] {
        let reply = server.ok(CHAT, &with(body.clone(), json!({"cache_salt": salt}))).await;
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"] != 0, is_cached);
    }

    let endless =
        turn(&server, &asking("What is 2 + 2?", json!({"ignore_eos": true, "skip_special_tokens": false}))).await;
    assert!(endless["finish"] == "length" && !endless.to_string().contains("<|"), "{endless}");
}

#[tokio::test]
async fn forced_tools_schemas_and_budgets_all_work() {
    let server = parrot().await;
    let named = json!({"tool_choice": {"type": "function", "function": {"name": "get_time"}}});
    let forced = turn(&server, &asking("What is 2 + 2?", named)).await;
    assert!(forced["reasoning"] == "Simple sum. Answer four." && forced["calls"][0][0] == "get_time", "{forced}");
    assert!(serde_json::from_str::<Value>(forced["calls"][0][1].as_str().unwrap()).unwrap()["zone"].is_string());

    let planned = turn(&server, &asking("Plan my trip to Rome.", json!({"tool_choice": "required"}))).await;
    assert!(planned["content"].is_null() && planned["calls"].is_array(), "{planned}");

    let question = "What is the weather in Paris?";
    let expected = turn(&server, &asking(question, json!({}))).await;
    assert_eq!(turn(&server, &asking(question, json!({"tool_choice": "required"}))).await, expected);
    assert!(turn(&server, &asking(question, json!({"tool_choice": "none"}))).await["calls"].is_null());

    let format = json!({"type": "json", "schema": {"enum": [4]}});
    let shaped =
        turn(&server, &asking("What is 2 + 2?", json!({"response_format": format, "thinking_token_budget": 2}))).await;
    let reasoning = server.decode(&server.encode("Simple sum. Answer four.").await[..2]).await;
    assert_eq!(shaped, json!({"reasoning": reasoning, "content": "4", "finish": "stop"}));
}

#[tokio::test]
async fn a_schema_binds_only_the_final_channel() {
    let (server, fake) = TestServer::fake(&[tiny_model("parrot").to_str().unwrap()]).await;
    let body = chat(json!({"response_format": {"type": "json_object"}}));
    let thought = "<|channel|>analysis<|message|>Any text.<|end|><|start|>assistant";
    for (reply, expected) in [
        (format!("{thought}<|channel|>final <|constrain|>json<|message|>{{}}"), true),
        ("<|channel|>final<|message|>{}".into(), true),
        (format!("{thought}<|channel|>final<|message|>Any text."), false),
        (format!("{thought}<|channel|>commentary<|message|>{{}}"), false),
    ] {
        assert_eq!(allows(&server, &fake, &body, &reply).await, expected, "{reply}");
    }
}

#[tokio::test]
async fn the_effort_and_the_identity_can_be_set_and_a_template_turns_harmony_off() {
    let folder = tiny_model("parrot");
    let (server, fake) = TestServer::fake(&[folder.to_str().unwrap()]).await;
    for (options, expected) in [
        (json!({}), "Reasoning: low"),
        (json!({"reasoning_effort": "xhigh"}), "Reasoning: high"),
        (json!({"chat_template_kwargs": {"reasoning_effort": "medium"}}), "Reasoning: medium"),
        (json!({"chat_template_kwargs": {"model_identity": "Me."}}), "<|start|>system<|message|>Me.\n"),
    ] {
        server.ok(CHAT, &chat(with(options, json!({"max_tokens": 1})))).await;
        assert!(last_prompt(&server, &fake).await.contains(expected));
    }
    let (server, fake) =
        TestServer::fake(&[folder.to_str().unwrap(), "--chat-template", "{{ messages[0].content }}"]).await;
    server.ok(CHAT, &chat(json!({"max_tokens": 1}))).await;
    assert_eq!(last_prompt(&server, &fake).await, "Hi");
}
