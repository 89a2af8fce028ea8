//! A bad request gets a 4xx that names the field, and disturbs no other.

use hilt_testkit::{Step, TestServer};
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{CHAT, COMPLETIONS, chat, completion, joined, llama, snapshot, with};

#[tokio::test]
async fn bad_fields_are_named_before_any_stream_begins() {
    let (server, fake) = TestServer::fake(&[]).await;
    fake.script([Step::Hang, Step::Emit(server.encode("fine").await), Step::Eos]);
    let bystander = server.stream(COMPLETIONS, &completion(json!({}))).await;

    let shared = json!([
        {"temperature": -1}, {"temperature": "hot"}, {"temperature": 1e99}, {"top_p": 1.5}, {"top_k": -2},
        {"min_p": 2}, {"n": 0}, {"n": 129}, {"n": 1.5}, {"best_of": 3}, {"max_tokens": -1},
        {"min_tokens": 5, "max_tokens": 4}, {"presence_penalty": 3}, {"frequency_penalty": -3},
        {"repetition_penalty": 0}, {"logit_bias": {"x": 1}}, {"logit_bias": {"1000": 1}}, {"logit_bias": {"1": 101}},
        {"stop": 5}, {"stop_token_ids": [1000]}, {"seed": "a"}, {"cache_salt": ""}, {"priority": 2},
        {"truncate_prompt_tokens": 0}, {"stream_options": {}, "stream": false}, {"stream": "maybe"},
        {"lora_request": {"lora_name": "a"}}, {"use_beam_search": true}, {"guided_json": "{"},
        {"response_format": {"type": "structural_tag"}}, {"response_format": {"type": "regex"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n"}}},
        {"response_format": {"type": "json", "strict": true, "schema": {"type": "array", "uniqueItems": true}}},
        {"response_format": {"type": "json", "strict": true, "schema": {"type": "wizard"}}},
        {"response_format": {"type": "json", "strict": true, "schema": {"$ref": "#/nowhere"}}},
        {"response_format": {"type": "json", "strict": true, "schema": {"$ref": "other.json"}}},
        {"response_format": {"type": "json", "strict": true, "schema": false}},
        {"response_format": {"type": "json", "strict": true, "schema": "x"}},
        {"response_format": {"type": "regex", "regex": "("}}, {"response_format": {"type": "lark", "lark": "start: x"}},
        {"response_format": {"type": "ebnf", "ebnf": "root ::= x"}}, {"response_format": {"type": "ebnf", "ebnf": "root ::= \"a"}},
    ]);
    let completions = json!([
        {"prompt": null}, {"prompt": ""}, {"prompt": []}, {"prompt": [[]]}, {"prompt": [1000]}, {"prompt": [-1]},
        {"prompt": ["a", 1]}, {"prompt": [[1], [1000]]}, {"logprobs": 21}, {"suffix": "end"},
        {"thinking_token_budget": 5},
    ]);
    let chats = json!([
        {"messages": null}, {"messages": []}, {"messages": "Hi"}, {"messages": [{"content": "Hi"}]},
        {"messages": [{"role": "wizard", "content": "Hi"}]}, {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": 5}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
        {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
        {"top_logprobs": 21, "logprobs": true}, {"top_logprobs": 2}, {"max_completion_tokens": -1},
        {"chat_template": "{{ 1 }}"}, {"chat_template_kwargs": {"messages": []}}, {"modalities": ["text", "audio"]},
        {"tool_choice": "required"}, {"tool_choice": "always"}, {"reasoning_effort": "huge"},
        {"tool_choice": {"type": "function", "function": {"name": "g"}}, "tools": [{"function": {"name": "f"}}]},
        {"tools": [{"type": "web_search"}]}, {"tools": [{"function": {"name": "a b"}}]},
        {"tools": [{"function": {"name": "f"}}, {"function": {"name": "f"}}]},
        {"tools": [{"function": {"name": "f", "strict": true, "parameters": {"properties": {"a": {"uniqueItems": true}}}}}]},
        {"tools": [{"function": {"name": "f", "strict": true, "parameters": {"properties": {"a": {"type": "wizard"}}}}}], "tool_choice": "required"},
        {"tools": [{"function": {"name": "f", "parameters": {"type": "string"}}}]},
        {"documents": [{"text": "a"}]}, {"prompt_token_ids": [1000]},
        {"messages": [{"role": "tool", "content": "1"}]}, {"messages": [{"role": "tool", "content": "1", "tool_call_id": "x"}]},
    ]);

    let mut text = String::new();
    for (path, base, cases) in
        [(COMPLETIONS, completion as fn(Value) -> Value, [&shared, &completions]), (CHAT, chat, [&shared, &chats])]
    {
        for case in cases.iter().flat_map(|cases| cases.as_array().unwrap()) {
            let (status, reply) = server.post(path, &base(with(json!({"stream": true}), case.clone()))).await;
            let field = case.as_object().unwrap().keys().next().unwrap();
            assert_eq!(status, if field == "priority" { 422 } else { 400 }, "{case}: {reply}");
            assert!(reply["error"]["param"].as_str().unwrap().starts_with(field.as_str()), "{case}: {reply}");
            if path == COMPLETIONS || !shared.as_array().unwrap().contains(case) {
                text += &format!("{case}\n  {}\n", reply["error"]["message"].as_str().unwrap());
            }
        }
    }
    snapshot!("messages", text);

    assert_eq!(fake.requests().len(), 1);
    fake.resume();
    assert_eq!(joined(&bystander.collect().await, 0, "/text"), "fine");
}

#[tokio::test]
async fn bad_bodies() {
    let (server, _) = TestServer::fake(&["--max-seq-len", "64"]).await;
    let deep = format!(r#"{{"messages": [], "documents": {}{}}}"#, "[".repeat(50_000), "]".repeat(50_000));
    let saying = |text: String| json!({"messages": [{"role": "user", "content": text}]}).to_string().into_bytes();
    let mut text = String::new();
    for (name, body) in [
        ("empty", Vec::new()),
        ("cut short", br#"{"messages": ["#.into()),
        ("not an object", b"[1]".into()),
        ("not UTF-8", b"{\"messages\": \"\xff\"}".into()),
        ("UTF-16", "\u{feff}{}".encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16 with no mark", "{}".encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("UTF-32", "\u{feff}{}".chars().map(u32::from).flat_map(u32::to_le_bytes).collect()),
        ("deep", deep.into()),
        ("too long", saying("word ".repeat(100))),
        ("far too long", saying("a".repeat(3 << 20))),
        ("too large", saying("a".repeat(32 << 20))),
    ] {
        let (status, reply) = server.send(server.request(Method::POST, CHAT).body(body)).await;
        assert!((400..500).contains(&status), "{name}: {reply}");
        text += &format!("{name}\n  {status} {reply}\n");
    }
    snapshot!("bodies", text);
}

#[tokio::test]
async fn no_mix_of_odd_values_fails_the_server() {
    let server = llama(&["--max-seq-len", "48"]).await;
    let schemas = server.get("/openapi.json").await.1["components"]["schemas"].take();
    let names = ["GenerationOptions", "CompletionFields", "ChatFields", "ChatTurns", "ConversationOptions"];
    let fields: Vec<&String> =
        names.iter().flat_map(|name| schemas[name]["properties"].as_object().unwrap().keys()).collect();
    let values = json!([
        0, 1, 2, 20, -1, 999, u64::MAX, i64::MIN, 0.5, 1e-45, 3e38, true, true, false, "", "é", "\u{0}", [], [0], [""],
        [999, 999], [[1], [2]], {}, {"0": -100}, {"999": 100},
    ]);
    let (mut rng, mut served) = (fastrand::Rng::with_seed(5), 0);
    for _ in 0..1500 {
        let (path, mut body) = if rng.bool() { (CHAT, chat(json!({}))) } else { (COMPLETIONS, completion(json!({}))) };
        body["max_tokens"] = 2.into();
        for _ in 0..rng.usize(1..4) {
            body[rng.choice(&fields).unwrap()] = rng.choice(values.as_array().unwrap()).unwrap().clone();
        }
        let (status, reply) = server.post(path, &body).await;
        assert!(status < 500, "{body}: {reply}");
        served += usize::from(status == 200);
    }
    assert!(served > 100, "only {served} requests got past validation");
}
