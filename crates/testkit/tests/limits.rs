//! Each limit on a request: it is served at the limit, and refused past it by the limit's name.

use hilt_testkit::{Step, TestServer, eventually, tiny_model};
use reqwest::Method;
use serde_json::{Value, json};

use crate::batches;
use crate::database::Database;
use crate::health::PROBE;
use crate::messages::asking;
use crate::support::{
    BATCHES, CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat, completion, fake_with_yaml, with, with_yaml,
};

const TRITON: &str = "/v2/models/tensorrt_llm/generate";

/// A path, and a body of a given size for it.
type Sized<'a> = (&'a str, &'a dyn Fn(usize) -> Value);

#[tokio::test]
async fn each_holds_at_its_setting_and_names_itself_past_it() {
    let numbered = |count: usize| (0..count).map(|index| format!("s{index}")).collect::<Vec<_>>();
    let nested = |depth: usize| (1..depth).fold(json!("[[\\\"{{"), |inner, _| json!([inner]));
    let tools = |count| numbered(count).iter().map(|name| json!({"name": name, "type": "function"})).collect::<Value>();
    let turns = |count| vec![json!({"role": "user", "content": "a"}); count];
    let schema = |bytes: usize| json!({"type": "json", "schema": {"type": "object", "description": "a".repeat(bytes)}});
    let long_tokens = |bytes: usize| "<|endoftext|>".chars().cycle().take(bytes).collect::<String>();
    let cases: [(&str, [usize; 2], Sized); 22] = [
        ("max_prompt_mib: 1", [80_659, 80_660], ("/detokenize", &|n| json!({"tokens": vec![997; n]}))),
        ("max_body_mib: 1", [10, 11], (COMPLETIONS, &|n| json!({"prompt": vec![997; 8000], "echo": true, "n": n}))),
        ("max_stop_strings: 2", [2048, 2049], (CHAT, &|n| chat(json!({"bad_words": ["a".repeat(n)]})))),
        ("max_body_mib: 1", [(1 << 20) - 50, 1 << 20], (COMPLETIONS, &|n| completion(json!({"x": "a".repeat(n)})))),
        ("max_json_depth: 9", [9, 10], (COMPLETIONS, &|n| completion(json!({"x": nested(n)})))),
        ("max_json_values: 50", [47, 48], (COMPLETIONS, &|n| completion(json!({"x": vec![",,"; n]})))),
        (
            "max_scores: 66",
            [10, 11],
            (COMPLETIONS, &|n| json!({"prompt": vec![1; n], "echo": true, "logprobs": 2, "n": 2})),
        ),
        ("max_scores: 20", [5, 6], (CHAT, &|n| chat(json!({"logprobs": true, "top_logprobs": 3, "n": n})))),
        ("max_prompt_mib: 1", [1 << 20, (1 << 20) + 1], ("/tokenize", &|n| json!({"prompt": long_tokens(n)}))),
        (
            "max_prompt_mib: 1",
            [1000, 1 << 20],
            (CHAT, &|n| json!({"messages": [{"role": "user", "content": " ".repeat(n)}]})),
        ),
        (
            "max_json_values: 50",
            [49, 50],
            (CHAT, &|n| {
                let function = json!({"name": "f", "arguments": json!({"a": vec![0; n]}).to_string()});
                json!({"messages": [{"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}]})
            }),
        ),
        ("max_n: 200", [200, 201], (CHAT, &|n| chat(json!({"n": n})))),
        ("max_choices: 6", [3, 4], (COMPLETIONS, &|n| json!({"prompt": numbered(n), "n": 2}))),
        ("max_stop_strings: 2", [2, 3], (TRITON, &|n| json!({"text_input": "Hi", "stop": numbered(n)}))),
        ("max_stop_string_bytes: 4", [4, 5], (MESSAGES, &|n| asking(json!({"stop_sequences": ["a".repeat(n)]})))),
        ("max_tools: 2", [2, 3], (RESPONSES, &|n| json!({"input": "Hi", "store": false, "tools": tools(n)}))),
        ("max_schema_kib: 1", [100, 1024], (CHAT, &|n| chat(json!({"response_format": schema(n)})))),
        ("max_template_steps: 1000", [3, 300], (CHAT, &|n| json!({"messages": turns(n)}))),
        ("max_counted_tokens: 9000", [9000, 9001], ("/tokenize", &|n| json!({"prompt": "\u{1}".repeat(n)}))),
        (
            "max_counted_tokens: 9000",
            [9000, 9001],
            (COMPLETIONS, &|n| json!({"prompt": "\u{1}".repeat(n), "truncate_prompt_tokens": 9})),
        ),
        (
            "max_body_mib: 1",
            [1, 3],
            (CHAT, &|n| {
                let messages = json!([{"role": "assistant", "content": "a".repeat(400_000)}]);
                json!({"messages": messages, "prompt_token_ids": [1], "echo": true, "n": n})
            }),
        ),
        ("max_buffered_mib: 1", [1000, 1 << 20], (COMPLETIONS, &|n| completion(json!({"x": "a".repeat(n)})))),
    ];
    for (setting, [at, past], (path, body)) in cases {
        let (server, _) = fake_with_yaml(&format!("limits_config: {{{setting}}}")).await;
        let body = |size| with(body(size), json!({"max_tokens": 1}));
        let body =
            |size| if path == RESPONSES { with(body(size), json!({"max_output_tokens": 1})) } else { body(size) };
        server.ok(path, &body(at)).await;
        let (status, reply) = server.post(path, &body(past)).await;
        let key = setting.split(':').next().unwrap();
        assert!(
            [400, 413].contains(&status) && reply.to_string().contains(&format!("limits_config.{key}")),
            "{setting}: {reply}"
        );
    }
}

#[tokio::test]
async fn a_scored_reply_with_no_max_tokens_ends_at_its_share_of_the_scores() {
    let (server, fake) = fake_with_yaml("limits_config: {max_scores: 40}").await;
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let reply = server.ok(CHAT, &json!({"messages": messages, "logprobs": true, "top_logprobs": 4, "n": 2})).await;
    assert_eq!(reply["usage"]["completion_tokens"], 8);
    assert_eq!(reply["choices"][1]["finish_reason"], "length");
    server.ok(CHAT, &json!({"messages": messages, "max_tokens": 41})).await;
    assert_eq!(fake.requests().last().unwrap().max_tokens, 41);
}

#[tokio::test]
async fn what_every_choice_would_copy_is_bounded() {
    let (server, _) = TestServer::fake(&[]).await;
    let biases: serde_json::Map<_, _> = (0..900).map(|token| (token.to_string(), 1.into())).collect();
    for (param, value) in [
        ("cache_salt", json!("a".repeat(1025))),
        ("stop_token_ids", json!(vec![1; 1025])),
        ("logit_bias", json!(biases)),
    ] {
        let (status, reply) =
            server.post(COMPLETIONS, &json!({"prompt": vec!["a"; 2048], "max_tokens": 0, param: value})).await;
        assert_eq!((status, &reply["error"]["param"]), (400, &json!(param)));
    }
}

#[tokio::test]
async fn a_batch_may_be_larger_than_a_body_and_its_items_may_not() {
    let database = Database::sqlite();
    let settings =
        with_yaml("limits_config: {max_body_mib: 1, max_batch_body_mib: 2}", &["--store", &database.url]).unwrap();
    let (server, _) = TestServer::fake_with(settings, hilt_serve::Registry::builtin()).await;
    let batch = |sizes: [usize; 2]| {
        let item = |index: usize| json!({"custom_id": format!("item-{index}"), "params": asking(json!({"x": "a".repeat(sizes[index])}))});
        json!({"requests": [item(0), item(1)]})
    };
    assert_eq!(server.post(BATCHES, &batch([1 << 20; 2])).await.0, 413);
    let (counts, lines) = batches::results(&server, &server.ok(BATCHES, &batch([1 << 19, 1 << 20])).await).await;
    assert_eq!(counts, json!({"succeeded": 1, "errored": 1}));
    assert!(lines[1].to_string().contains("max_body_mib"), "{}", lines[1]);
}

#[tokio::test]
async fn what_a_request_takes_from_the_store_is_bounded() {
    let database = Database::sqlite();
    let settings = with_yaml("limits_config: {max_history_mib: 1}", &["--store", &database.url]).unwrap();
    let (server, _) = TestServer::fake_with(settings, hilt_serve::Registry::builtin()).await;
    let image = json!([{"role": "user", "content": [{"type": "input_image", "image_url": "a".repeat(600_000)}]}]);
    let turn = |input: &Value, after: &Value| json!({"input": input, "previous_response_id": after["id"], "max_output_tokens": 1});
    let first = server.ok(RESPONSES, &turn(&image, &Value::Null)).await;
    let second = server.ok(RESPONSES, &turn(&image, &first)).await;
    let references = json!(vec![json!({"id": first["output"][0]["id"]}); 10_000]);
    for body in [turn(&json!("Hi"), &second), turn(&references, &Value::Null)] {
        let (status, reply) = server.post(RESPONSES, &body).await;
        assert!(status == 400 && reply.to_string().contains("max_history_mib"), "{reply}");
    }
    assert_eq!(server.get(&format!("{RESPONSES}/{}/input_items", second["id"].as_str().unwrap())).await.0, 200);
}

#[tokio::test]
async fn the_values_in_a_stored_conversation_are_bounded() {
    let database = Database::sqlite();
    let settings = with_yaml("limits_config: {max_json_values: 1000}", &["--store", &database.url]).unwrap();
    let (server, _) = TestServer::fake_with(settings, hilt_serve::Registry::builtin()).await;
    let input = json!([{"role": "user", "content": "Hi"}, {"type": "unknown_kind", "data": vec![0; 600]}]);
    let turn = |after: &Value| json!({"input": input, "previous_response_id": after["id"], "max_output_tokens": 1});
    let first = server.ok(RESPONSES, &turn(&Value::Null)).await;
    let second = server.ok(RESPONSES, &turn(&first)).await;
    let (status, reply) = server.post(RESPONSES, &turn(&second)).await;
    assert!(status == 400 && reply.to_string().contains("max_json_values"), "{reply}");
}

#[tokio::test]
async fn a_prompt_far_too_long_is_refused_uncounted_and_one_that_just_fits_is_served() {
    for model in ["llama3", "parrot"] {
        let (server, _) = TestServer::fake(&[tiny_model(model).to_str().unwrap(), "--max-seq-len", "20000"]).await;
        let saying = |text: String| json!({"messages": [{"role": "user", "content": text}], "max_tokens": 1});
        let (status, reply) = server.post(CHAT, &saying("word ".repeat(1 << 20))).await;
        assert!(status == 400 && reply.to_string().contains("resulted in more than 20000 tokens"), "{reply}");

        // Its tokens are so long that it is counted piece by piece, and each cut adds some.
        let marker = if model == "parrot" { "<|constrain|>" } else { "<|endoftext|>" };
        let reply = server.ok(COMPLETIONS, &json!({"prompt": marker.repeat(19_999), "max_tokens": 1})).await;
        assert_eq!(reply["usage"]["total_tokens"], 20_000);
    }
}

#[tokio::test]
async fn a_full_queue_is_a_429_in_each_shape_but_not_for_probes_or_urgent_work() {
    let yaml =
        "max_batch_size: 2\nlimits_config: {max_queue_length: 2}\nscheduler_config: {waiting_queue_policy: priority}";
    let (server, fake) = fake_with_yaml(yaml).await;
    fake.script_with(|request| if request.max_tokens == 1 { Vec::new() } else { vec![Step::Hang] });
    let held = [server.stream(CHAT, &chat(json!({"n": 3}))).await, server.stream(CHAT, &chat(json!({}))).await];

    for (path, body, pointer, expected) in [
        (CHAT, chat(json!({})), "/error/code", "rate_limit_exceeded"),
        (RESPONSES, json!({"input": "Hi", "store": false}), "/error/code", "rate_limit_exceeded"),
        (MESSAGES, asking(json!({})), "/error/type", "rate_limit_error"),
        (TRITON, json!({"text_input": "Hi"}), "/error", "the queue is full"),
    ] {
        let response = server.request(Method::POST, path).json(&body).send().await.unwrap();
        assert!(response.status() == 429 && response.headers().contains_key("retry-after"), "{response:?}");
        let reply: Value = response.json().await.unwrap();
        assert!(reply.pointer(pointer).unwrap().as_str().unwrap().starts_with(expected), "{reply}");
    }
    assert_eq!(fake.requests().len(), 4);
    assert_eq!([server.get("/health").await.0, server.get(PROBE).await.0], [200; 2]);
    server.ok(CHAT, &chat(json!({"max_tokens": 1, "priority": 0.9}))).await;

    drop(held);
    eventually("the places are given up", || server.status().running == 0).await;
    // Nor does a refused request keep one.
    for _ in 0..5 {
        assert_eq!(server.post(COMPLETIONS, &json!({"prompt": [1000]})).await.0, 400);
    }
    server.ok(CHAT, &chat(json!({"max_tokens": 1, "n": 9}))).await;
}
