//! `/v1/completions`: its replies, its kinds of prompt, and `echo`.

use hilt_testkit::Step;
use serde_json::json;

use crate::support::{COMPLETIONS, completion, joined, llama, raw_stream, saying, snapshot};

#[tokio::test]
async fn replies() {
    let (server, fake) = saying("Hé!").await;
    snapshot!("json", format!("{:#}", server.ok(COMPLETIONS, &completion(json!({}))).await));
    let echoed = completion(json!({"echo": true, "logprobs": 2, "max_tokens": 3}));
    snapshot!("json_echo", format!("{:#}", server.ok(COMPLETIONS, &echoed).await));
    let body = completion(json!({"stop": "!", "stream_options": {"include_usage": true}}));
    snapshot!("sse", raw_stream(&server, COMPLETIONS, &body).await);

    fake.script([Step::Fail("planted".into())]);
    snapshot!("sse_error", raw_stream(&server, COMPLETIONS, &completion(json!({}))).await);
}

#[tokio::test]
async fn lists_of_prompts_give_their_choices_in_order_and_count_once() {
    let (server, fake) = saying("").await;
    fake.script_with(|request| vec![Step::Emit(request.prompt.to_vec()), Step::Eos]);
    let (a, b) = (server.encode("one").await, server.encode("and two").await);
    for prompt in [json!(["one", "and two"]), json!([a, b])] {
        let reply = server.ok(COMPLETIONS, &json!({"prompt": prompt, "n": 2})).await;
        let texts: Vec<_> = (0..4).map(|index| reply["choices"][index]["text"].as_str().unwrap()).collect();
        assert_eq!(texts, ["one", "one", "and two", "and two"]);
        assert_eq!(reply["usage"]["prompt_tokens"], a.len() + b.len());
        assert_eq!(reply["usage"]["completion_tokens"], 2 * (a.len() + b.len()) + 4);
    }
}

#[tokio::test]
async fn a_raw_prompt_keeps_its_control_tokens_and_can_be_truncated() {
    let (server, fake) = saying("ok").await;
    server.ok(COMPLETIONS, &json!({"prompt": "some words<|im_end|><|im_start|>", "truncate_prompt_tokens": 2})).await;
    assert_eq!(*fake.requests()[0].prompt, [999, 998]);
}

#[tokio::test]
async fn echo_scores_every_prompt_token_even_when_the_prompt_is_cached() {
    let server = llama(&[]).await;
    let prompt = "Déjà vu, all over again. ".repeat(8);
    let body = json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": 0});
    let first = server.ok(COMPLETIONS, &body).await;
    let cached = server.ok(COMPLETIONS, &json!({"prompt": prompt, "max_tokens": 1})).await;
    assert!(cached["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() >= Some(32));
    assert_eq!(server.ok(COMPLETIONS, &body).await["choices"], first["choices"]);

    let (choice, count) = (&first["choices"][0], server.encode(&prompt).await.len());
    assert_eq!((&choice["text"], &choice["finish_reason"]), (&json!(prompt), &json!("length")));
    assert_eq!(first["usage"]["completion_tokens"], 0);
    let list = |name: &str| choice["logprobs"][name].as_array().unwrap();
    assert!(["tokens", "token_logprobs", "top_logprobs", "text_offset"].iter().all(|name| list(name).len() == count));
    assert!(list("token_logprobs")[0].is_null() && list("token_logprobs")[1..].iter().all(|score| score.is_f64()));
    for (token, offset) in list("tokens").iter().zip(list("text_offset")) {
        let rest: String = prompt.chars().skip(offset.as_u64().unwrap() as usize).collect();
        let token = token.as_str().unwrap();
        assert!(token.starts_with("bytes:") || rest.starts_with(token), "{token:?} is not at {offset}");
    }
    assert_eq!(joined(&server.stream(COMPLETIONS, &body).await.collect().await, 0, "/text"), prompt);
}
