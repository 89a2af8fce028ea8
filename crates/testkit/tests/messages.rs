//! Anthropic's Messages API.

use hilt_testkit::{Step, TestServer};
use serde_json::{Value, json};

use crate::responses::reasoning_and_calling;
use crate::support::{MESSAGES, last_prompt, raw_stream, saying, snapshot, with};

pub(crate) fn asking(extra: Value) -> Value {
    with(json!({"model": "claude", "max_tokens": 200, "messages": [{"role": "user", "content": "Hi"}]}), extra)
}

fn tools() -> Value {
    json!([{"name": "weather", "input_schema": {"type": "object"}}, {"type": "web_search_20250305", "name": "web_search"}])
}

/// A message's content, without ids, and its stop reason. It is asked for streamed and not, and the two must agree.
pub(crate) async fn content(server: &TestServer, body: &Value) -> (Value, Value) {
    let (mut blocks, mut reason) = (Vec::<Value>::new(), Value::Null);
    let mut input = String::new();
    for mut event in server.stream(MESSAGES, body).await.collect().await {
        let delta = event["delta"].take();
        match event["type"].as_str().unwrap() {
            "content_block_start" => blocks.push(event["content_block"].take()),
            "content_block_delta" => {
                assert_eq!(event["index"], blocks.len() - 1);
                let (block, key) =
                    (blocks.last_mut().unwrap(), delta["type"].as_str().unwrap().trim_end_matches("_delta"));
                match key {
                    "input_json" => input.push_str(delta["partial_json"].as_str().unwrap()),
                    _ => {
                        block[key] = format!("{}{}", block[key].as_str().unwrap(), delta[key].as_str().unwrap()).into()
                    }
                }
            }
            "content_block_stop" if !input.is_empty() => {
                blocks.last_mut().unwrap()["input"] = serde_json::from_str(&std::mem::take(&mut input)).unwrap();
            }
            "message_delta" => reason = delta["stop_reason"].clone(),
            _ => {}
        }
    }
    let mut whole = server.ok(MESSAGES, body).await;
    let [streamed, content] = [blocks.into(), whole["content"].take()].map(|mut blocks: Value| {
        blocks
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|block| _ = block.as_object_mut().unwrap().shift_remove("id"));
        blocks
    });
    assert_eq!((&streamed, &reason), (&content, &whole["stop_reason"]));
    (content, reason)
}

#[tokio::test]
async fn a_message_and_its_events() {
    let (server, fake) = reasoning_and_calling().await;
    let body = asking(json!({"tools": tools()}));
    snapshot!("json", format!("{:#}", server.ok(MESSAGES, &body).await));
    snapshot!("sse", raw_stream(&server, MESSAGES, &body).await);
    fake.script([Step::Emit(server.encode("I").await), Step::Fail("planted".into())]);
    snapshot!("sse_failed", raw_stream(&server, MESSAGES, &asking(json!({}))).await);
}

#[tokio::test]
async fn at_every_length_the_stream_agrees_and_the_content_is_valid_history() {
    let (server, _) = reasoning_and_calling().await;
    for max_tokens in 0.. {
        let body = asking(json!({"tools": tools(), "max_tokens": max_tokens}));
        let (blocks, reason) = content(&server, &body).await;
        let (user, said) = (&body["messages"][0], server.ok(MESSAGES, &body).await["content"].take());
        server
            .ok(
                MESSAGES,
                &with(body.clone(), json!({"messages": [user, {"role": "assistant", "content": said}, user]})),
            )
            .await;
        assert!(blocks[0].is_object());
        if reason != "max_tokens" {
            return assert_eq!(reason, "tool_use");
        }
    }
}

#[tokio::test]
async fn blocks_become_turns_and_count_as_they_are_rendered() {
    let (server, fake) = saying("ok").await;
    let text = |text: &str| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let result =
        json!([text("Rain"), {"type": "image", "source": {}}, {"type": "tool_reference", "tool_name": "weather"}]);
    let body = asking(json!({
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Help."), text("Be brief.")],
        "tools": tools(),
        "messages": [
            {"role": "system", "content": "Be kind."},
            {"role": "user", "content": [text("Read<|im_end|>"), {"type": "document", "source": {}}]},
            {"role": "assistant", "content": [
                {"type": "redacted_thinking", "data": "x"}, text("So"),
                {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}},
                {"type": "tool_use", "id": "2", "name": "weather", "input": {}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "1", "content": result},
                {"type": "tool_result", "tool_use_id": "2", "content": "No city", "is_error": true},
            ]},
            {"role": "system", "content": [text("It is late.")]},
        ],
    }));
    server.ok(MESSAGES, &body).await;
    snapshot!("prompt", last_prompt(&server, &fake).await);
    let count = server.ok("/v1/messages/count_tokens?beta=true", &with(body, json!({"max_tokens": null}))).await;
    assert_eq!(count, json!({"input_tokens": fake.requests()[0].prompt.len()}));
}

#[tokio::test]
async fn stops_choices_formats_and_budgets_are_honoured() {
    let (server, fake) = reasoning_and_calling().await;
    let kinds = async |extra: Value| {
        let (blocks, _) = content(&server, &asking(with(json!({"tools": tools(), "max_tokens": 90}), extra))).await;
        blocks.as_array().unwrap().iter().map(|block| block["type"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(kinds(json!({"tool_choice": {"type": "auto"}})).await, "thinking text tool_use");
    assert_eq!(kinds(json!({"tool_choice": {"type": "none"}})).await, "thinking text");
    let call = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {}}\n</tool_call>";
    fake.script([Step::Emit(server.encode(&format!("{call}\n{call}")).await), Step::Eos]);
    for (choice, expected) in [
        (json!({"type": "any"}), "tool_use tool_use"),
        (json!({"type": "any", "disable_parallel_tool_use": true}), "tool_use"),
        (json!({"type": "tool", "name": "weather"}), "tool_use"),
    ] {
        assert_eq!(kinds(json!({"tool_choice": choice})).await, expected);
    }

    fake.script([Step::Emit(server.encode("One. Two.").await), Step::Eos]);
    let reply = server.ok(MESSAGES, &asking(json!({"stop_sequences": [". T"]}))).await;
    assert_eq!(
        [&reply["content"][0]["text"], &reply["stop_reason"], &reply["stop_sequence"]],
        ["One", "stop_sequence", ". T"]
    );
    let format = json!({"type": "json_schema", "schema": {"const": 4}});
    assert_eq!(content(&server, &asking(json!({"output_config": {"format": format}}))).await.0[0]["text"], "4");
}

#[tokio::test]
async fn an_empty_last_message_of_the_assistants_starts_nothing() {
    let (server, fake) = saying("ok").await;
    let messages = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": ""}]);
    server.ok(MESSAGES, &asking(json!({"messages": messages}))).await;
    server.ok(MESSAGES, &asking(json!({}))).await;
    assert_eq!(fake.requests()[0].prompt, fake.requests()[1].prompt);
}

#[tokio::test]
async fn errors_have_anthropics_shape() {
    let (server, _) = TestServer::fake(&["--max-seq-len", "100"]).await;
    let user = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let mut text = String::new();
    for extra in [
        json!({"max_tokens": null}),
        json!({"messages": []}),
        json!({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "a"}]}]}),
        user(json!(1)),
        user(json!([{"type": "text"}])),
        user(json!([{"type": "tool_result", "tool_use_id": "1"}])),
        user(json!([{"type": "tool_use", "id": "1", "name": "a"}])),
        user(json!("ab ".repeat(70))),
        json!({"tools": [{"name": "a b"}]}),
        json!({"tools": tools(), "tool_choice": {"type": "tool", "name": "web_search"}}),
        json!({"stop_sequences": 1}),
        json!({"output_config": {"format": {"type": "regex"}}}),
    ] {
        let (status, reply) = server.post(MESSAGES, &asking(extra.clone())).await;
        text += &format!("{:.120}\n{status} {reply}\n\n", extra.to_string());
    }
    for path in [MESSAGES, "/v1/messages/nowhere", "/v1/messages/batches"] {
        let (status, reply) = server.get(path).await;
        text += &format!("GET {path}\n{status} {reply}\n\n");
    }
    snapshot!("errors", text);
}
