//! A prompt that is too long is refused in words that agents know, whichever limit it is past.

use hilt_testkit::{TestServer, tiny_model};
use serde_json::{Value, json};

use crate::support::{CHAT, MESSAGES, RESPONSES, chat, fake_with_yaml};

/// Checks the refusal on each API, and gives Anthropic's message.
async fn refusal(server: &TestServer, messages: &Value) -> String {
    for (path, body) in [(CHAT, json!({"messages": messages})), (RESPONSES, json!({"input": messages, "store": false}))]
    {
        let (status, reply) = server.post(path, &body).await;
        assert_eq!((status, &reply["error"]["code"]), (400, &json!("context_length_exceeded")), "{reply}");
        let message = reply["error"]["message"].as_str().unwrap();
        assert!(message.contains("exceeds the context window") && message.contains("prompt is too long"), "{message}");
    }
    let (status, reply) = server.post(MESSAGES, &json!({"messages": messages, "max_tokens": 1})).await;
    let message = reply["error"]["message"].as_str().unwrap();
    assert!(status == 400 && message.starts_with("prompt is too long: "), "{reply}");
    message.into()
}

fn saying(text: &str) -> Value {
    json!([{"role": "user", "content": text}])
}

#[tokio::test]
async fn past_the_context_the_refusal_says_by_how_much() {
    let (server, _) = TestServer::fake(&["--max-seq-len", "64", "--chat-template", "{{ messages[0].content }}"]).await;
    for (tokens, expected) in [(100, "100 tokens > 64 maximum"), (64, "64 tokens > 63 maximum")] {
        assert_eq!(refusal(&server, &saying(&"\u{1}".repeat(tokens))).await, format!("prompt is too long: {expected}"));
    }
    let far = refusal(&server, &saying(&"\u{1}".repeat(200_000))).await;
    let count =
        far.strip_prefix("prompt is too long: at least ").and_then(|rest| rest.strip_suffix(" tokens > 64 maximum"));
    assert!((65..100_000).contains(&count.unwrap().parse::<usize>().unwrap()), "{far}");
}

#[tokio::test]
async fn so_are_the_other_limits_on_length_recognised() {
    let turns: Vec<_> =
        (0..301).map(|turn| json!({"role": (["user", "assistant"][turn % 2]), "content": "a"})).collect();
    for (key, value, messages) in
        [("max_prompt_mib", 1, saying(&" ".repeat(1 << 20))), ("max_template_steps", 1000, json!(turns))]
    {
        let (server, _) = fake_with_yaml(&format!("limits_config: {{{key}: {value}}}")).await;
        assert!(refusal(&server, &messages).await.contains(key));
    }
}

#[tokio::test]
async fn a_small_request_cannot_be_rendered_to_a_huge_text() {
    let mut deep = json!(vec![0; 100_000]);
    for _ in 0..80 {
        deep = json!([deep]);
    }
    let repeats = "{% for _ in range(500) %}{{ messages[0].content }}{% endfor %}";
    for (template, body, key) in [
        (repeats, json!({"messages": saying(&"a".repeat(1 << 20))}), "max_prompt_mib"),
        ("{{ (documents | tojson(indent=8))[0] }}", chat(json!({"documents": deep})), "max_template_steps"),
    ] {
        let (server, _) = TestServer::fake(&["--chat-template", template]).await;
        let (status, reply) = server.post(CHAT, &body).await;
        assert!(status == 400 && reply.to_string().contains(key), "{reply}");
    }

    let (server, _) = fake_with_yaml("limits_config: {max_prompt_mib: 1}").await;
    let (status, reply) = server.post("/detokenize", &json!({"tokens": vec![997; 100_000]})).await;
    assert!(status == 400 && reply.to_string().contains("max_prompt_mib"), "{reply}");
}

#[tokio::test]
async fn harmony_stops_spelling_out_references_that_print_little_and_are_slow_to_read() {
    let (server, _) = TestServer::fake(&[tiny_model("parrot").to_str().unwrap()]).await;
    let definitions = json!({"slow": {"type": "string", "enum": vec![0; 100_000]}});
    let parameters = json!({"anyOf": vec![json!({"$ref": "#/$defs/slow"}); 200], "$defs": definitions});
    let body = chat(json!({"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}));
    let ids: Vec<u32> = serde_json::from_value(server.ok("/tokenize", &body).await["tokens"].take()).unwrap();
    assert!((1..100).contains(&server.decode(&ids).await.matches("string |").count()));
}
