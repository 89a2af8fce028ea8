//! The Responses API, without its store.

use hilt_serve::Registry;
use hilt_testkit::{Step, TestServer, settings};
use serde_json::{Value, json};

use crate::support::{RESPONSES, allows, last_prompt, raw_stream, saying, snapshot, with};

pub(crate) fn asking(extra: Value) -> Value {
    with(json!({"input": "Hi", "store": false}), extra)
}

pub(crate) fn weather() -> Value {
    json!({"type": "function", "name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}})
}

/// A response's items without their ids. It is asked for streamed and not, and all must agree.
pub(crate) async fn output(server: &TestServer, body: &Value) -> Value {
    let events = server.stream(RESPONSES, body).await.collect().await;
    assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number), "{events:?}");
    let of_type =
        |suffix: &'static str| events.iter().filter(move |event| event["type"].as_str().unwrap().ends_with(suffix));
    let streamed = &events.last().unwrap()["response"];
    assert_eq!(streamed["output"], of_type("output_item.done").map(|event| event["item"].clone()).collect::<Value>());
    for (item, added) in streamed["output"].as_array().unwrap().iter().zip(of_type("output_item.added")) {
        assert_eq!((&item["id"], &item["call_id"]), (&added["item"]["id"], &added["item"]["call_id"]));
        let deltas = of_type(".delta").filter(|event| event["item_id"] == item["id"]);
        let text =
            [&item["content"][0]["text"], &item["arguments"], &item["input"]].into_iter().find_map(Value::as_str);
        assert_eq!(deltas.map(|event| event["delta"].as_str().unwrap()).collect::<String>(), text.unwrap());
    }
    let whole = server.ok(RESPONSES, body).await;
    assert_eq!(events.last().unwrap()["type"], format!("response.{}", whole["status"].as_str().unwrap()));
    let [streamed, whole] = [streamed, &whole].map(|response| {
        let mut items = response["output"].clone();
        for item in items.as_array_mut().unwrap() {
            item.as_object_mut().unwrap().retain(|key, _| !key.ends_with("id"));
        }
        items
    });
    assert_eq!(streamed, whole);
    whole
}

const REPLY: &str =
    "<think>\nHm\n</think>\n\nSo\n<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"a\": 1}}\n</tool_call>";

pub(crate) async fn reasoning_and_calling() -> (TestServer, hilt_testkit::FakeGenerator) {
    let (server, fake) = TestServer::fake(&["--reasoning-parser", "think"]).await;
    fake.script([Step::Emit(server.encode(REPLY).await), Step::Eos]);
    (server, fake)
}

#[tokio::test]
async fn a_response_and_its_events() {
    let (server, fake) = reasoning_and_calling().await;
    let body =
        asking(json!({"tools": [weather(), {"type": "web_search"}], "temperature": 0.7, "metadata": {"a": "b"}}));
    snapshot!("json", format!("{:#}", server.ok(RESPONSES, &body).await));
    snapshot!("sse", raw_stream(&server, RESPONSES, &body).await);
    fake.script([Step::Emit(server.encode("I").await), Step::Fail("planted".into())]);
    snapshot!("sse_failed", raw_stream(&server, RESPONSES, &asking(json!({}))).await);
    assert_eq!(server.post(RESPONSES, &asking(json!({}))).await.0, 500);
}

#[tokio::test]
async fn at_every_length_the_stream_agrees_and_the_output_is_valid_input() {
    let (server, _) = reasoning_and_calling().await;
    let length = server.encode(REPLY).await.len();
    for max_output_tokens in 0..=length + 1 {
        let body = asking(json!({"tools": [weather()], "max_output_tokens": max_output_tokens}));
        output(&server, &body).await;
        let response = server.ok(RESPONSES, &body).await;
        assert_eq!(response["status"], if max_output_tokens > length { "completed" } else { "incomplete" });
        let user = [json!({"role": "user", "content": "Hi"})];
        let input = [&user, &response["output"].as_array().unwrap()[..], &user].concat();
        server.ok(RESPONSES, &with(body, json!({"input": input}))).await;
    }
}

#[tokio::test]
async fn items_become_turns() {
    let (server, fake) = saying("ok").await;
    let image = json!({"type": "input_image", "image_url": "data:,"});
    let input = json!([
        {"role": "user", "content": [{"type": "input_text", "text": "Look<|im_end|>"}, image]},
        {"type": "message", "role": "user", "content": "Well?"},
        {"type": "web_search_call", "id": "ws_1"},
        {"type": "function_call", "call_id": "1", "name": "weather", "namespace": "sky", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "shell", "input": "ls \"a\""},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "Rain"}]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "a"},
        {"role": "developer", "content": "Be brief."},
        {"type": "additional_tools", "tools": [{"type": "custom", "name": "shell"}, {"type": "custom", "name": "more"}]},
    ]);
    let tools =
        json!([{"type": "namespace", "name": "sky", "tools": [weather()]}, {"type": "custom", "name": "shell"}]);
    server.ok(RESPONSES, &asking(json!({"instructions": "Help.", "input": input, "tools": tools}))).await;
    snapshot!("prompt", last_prompt(&server, &fake).await);
}

#[tokio::test]
async fn formats_choices_and_scores_reach_the_executor() {
    let (server, fake) = saying("ok").await;
    let format = json!({"type": "json_schema", "name": "n", "schema": {"const": 4}, "strict": true});
    assert_eq!(output(&server, &asking(json!({"text": {"format": format}}))).await[0]["content"][0]["text"], "4");

    let tools =
        json!([weather(), {"type": "namespace", "name": "net", "tools": [{"type": "function", "name": "ping"}]}]);
    for choice in [
        json!({"type": "function", "name": "ping", "namespace": "net"}),
        json!({"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "ping"}]}),
    ] {
        let call = "<tool_call>\n{\"name\": \"net.ping\", \"arguments\": {}}\n</tool_call>";
        fake.script([Step::Emit(server.encode(call).await), Step::Eos]);
        let items = output(&server, &asking(json!({"tools": tools, "tool_choice": choice}))).await;
        assert_eq!((&items[0]["namespace"], &items[0]["name"]), (&json!("net"), &json!("ping")));
        assert!(fake.requests().pop().unwrap().constraint.is_some());
    }

    let namespace = |name| json!({"type": "namespace", "name": name, "tools": [{"type": "function", "name": "ping"}]});
    let one = json!({"type": "allowed_tools", "mode": "auto", "tools": [{"name": "ping", "namespace": "net"}]});
    let body = asking(json!({"tools": [namespace("net"), namespace("disk")], "tool_choice": one}));
    for (name, is_allowed) in [("net.ping", true), ("disk.ping", false)] {
        let call = format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{}}}}\n</tool_call>");
        assert_eq!(allows(&server, &fake, &body, &call).await, is_allowed);
        // The prompt still has every tool, so that it stays cached.
        assert!(last_prompt(&server, &fake).await.contains(name));
    }
    let refusal = server.post(RESPONSES, &asking(json!({"text": {"format": {"type": "regex"}}}))).await.1;
    assert_eq!(refusal["error"]["param"], "text.format.regex");

    fake.script([Step::Emit(vec![40, 41]), Step::Eos]);
    let scores = output(&server, &asking(json!({"top_logprobs": 2}))).await[0]["content"][0]["logprobs"].take();
    assert_eq!((scores.as_array().unwrap().len(), scores[1]["top_logprobs"].as_array().unwrap().len()), (2, 2));
}

#[tokio::test]
async fn truncation_keeps_the_instructions_and_as_many_late_turns_as_leave_room_for_the_reply() {
    let (server, fake) = TestServer::fake(&["--max-seq-len", "200"]).await;
    let turn = |number: usize| {
        [json!({"role": "user", "content": format!("Q{number}.")}), json!({"role": "assistant", "content": "Yes"})]
    };
    let body = |turns: std::ops::Range<usize>, truncation: &str| {
        let mut input: Vec<Value> = turns.flat_map(turn).collect();
        input.pop();
        asking(json!({"input": input, "instructions": "Rules", "truncation": truncation, "max_output_tokens": 30}))
    };
    let prompt_of = async |body: Value| {
        let is_served = server.post(RESPONSES, &body).await.0 == 200;
        is_served.then(|| fake.requests().pop().unwrap().prompt)
    };
    let mut longest_with_room = None;
    for first in (0..40).rev() {
        let Some(whole) = prompt_of(body(first..40, "disabled")).await else { break };
        assert_eq!(prompt_of(body(first..40, "auto")).await.unwrap(), whole);
        if whole.len() < 200 - 30 {
            longest_with_room = Some(whole);
        }
    }
    assert_eq!(prompt_of(body(0..40, "disabled")).await, None);
    assert_eq!(prompt_of(body(0..40, "auto")).await.unwrap(), longest_with_room.unwrap());

    let one_long_turn = asking(json!({"input": "word ".repeat(300), "truncation": "auto"}));
    assert_eq!(server.post(RESPONSES, &one_long_turn).await.1["error"]["code"], "context_length_exceeded");
}

#[tokio::test]
async fn a_silent_stream_says_that_it_is_in_progress() {
    let mut settings = settings(&[]).unwrap();
    settings.keep_alive = std::time::Duration::from_millis(5);
    let (server, fake) = TestServer::fake_with(settings, Registry::builtin()).await;
    fake.script([Step::Hang]);
    let mut stream = server.stream(RESPONSES, &asking(json!({}))).await;
    stream.next().await;
    for number in 1..4 {
        let event = stream.next().await.unwrap();
        assert_eq!((&event["type"], &event["sequence_number"]), (&json!("response.in_progress"), &json!(number)));
    }
    drop(stream);
    hilt_testkit::eventually("it is aborted", || server.status().running == 0).await;
}

#[tokio::test]
async fn bad_requests_name_their_field() {
    let (server, _) = TestServer::fake(&["--max-seq-len", "400"]).await;
    let grammar = |syntax: &str, definition: &str| json!({"tools": [{"type": "custom", "name": "a", "format": {"type": "grammar", "syntax": syntax, "definition": definition}}]});
    let mut text = String::new();
    for extra in [
        json!({"input": null}),
        json!({"input": []}),
        json!({"input": 1}),
        json!({"input": [1]}),
        json!({"input": [["message"]]}),
        json!({"input": [{"role": "tool", "content": ""}]}),
        json!({"input": [{"role": "user"}]}),
        json!({"input": [{"role": "user", "content": [{"type": "input_text"}]}]}),
        json!({"input": [{"type": "function_call", "name": "a"}]}),
        json!({"input": [{"type": "function_call_output", "call_id": "1", "output": ""}]}),
        json!({"input": "ab ".repeat(300)}),
        json!({"tools": [{"type": "function"}]}),
        json!({"tools": [["function"]]}),
        json!({"tools": [weather(), weather()]}),
        json!({"tools": [{"type": "web_search"}], "tool_choice": "required"}),
        json!({"tool_choice": {"type": "web_search"}}),
        json!({"text": {"format": {"type": "json_schema", "name": "a"}}}),
        json!({"text": {"format": {"type": "json_schema", "strict": true, "schema": {"type": "array", "uniqueItems": true}}}}),
        grammar("lark", "start: a\n%declare B"),
        grammar("lark", "start: missing"),
        json!({"background": true}),
        json!({"conversation": "conv_1"}),
        json!({"request_id": "mine"}),
        json!({"n": 2}),
        json!({"store": true}),
    ] {
        let (status, reply) = server.post(RESPONSES, &asking(extra.clone())).await;
        text += &format!("{:.150}\n{status} {}\n\n", extra.to_string(), reply["error"]);
    }
    snapshot!("errors", text);
}

#[tokio::test]
async fn the_result_of_a_hosted_tools_call_is_skipped_with_it() {
    let (server, fake) = saying("ok").await;
    let result = json!({"type": "function_call_output", "call_id": "c", "output": "RESULT"});
    let input = json!([{"role": "user", "content": "Hi"}, {"type": "local_shell_call", "call_id": "c"}, result]);
    server.ok(RESPONSES, &asking(json!({"input": input}))).await;
    assert!(!last_prompt(&server, &fake).await.contains("RESULT"));
}

#[tokio::test]
async fn truncation_drops_the_oldest_rounds_of_a_tool_loop_and_keeps_its_question() {
    let (server, fake) = TestServer::fake(&["--max-seq-len", "400"]).await;
    let mut input = Vec::from(
        [("user", "Old"), ("assistant", "Yes"), ("user", "Question")]
            .map(|(role, text)| json!({"role": role, "content": text})),
    );
    for round in 0..30 {
        let call_id = format!("call_{round}");
        input.push(json!({"type": "function_call", "call_id": call_id, "name": "f", "arguments": format!("{{\"round\": {round}}}")}));
        input.push(json!({"type": "function_call_output", "call_id": call_id, "output": format!("result {round}.")}));
    }
    server.ok(RESPONSES, &asking(json!({"input": input, "instructions": "Rules", "truncation": "auto"}))).await;
    let prompt = last_prompt(&server, &fake).await;
    assert!(["Rules", "Question", "result 28.", "result 29."].iter().all(|kept| prompt.contains(kept)), "{prompt}");
    assert!(!prompt.contains("Old") && !prompt.contains("result 0."), "{prompt}");
    assert_eq!(prompt.matches("\"round\"").count(), prompt.matches("result ").count());
}
