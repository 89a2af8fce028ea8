//! What NGram drafting saves and reports. `engine.rs` shows that it changes no output.

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, llama_with_yaml, series, with};

const YAML: &str = "speculative_config: {decoding_type: NGram, max_draft_len: 4}\nper_request_spec_decode_stats: true";

/// Its output is token 5, over and over.
fn monotone(extra: Value) -> Value {
    with(json!({"prompt": [5, 5, 5, 5], "logit_bias": {"5": 100}, "max_tokens": 23, "detokenize": false}), extra)
}

#[tokio::test]
async fn right_drafts_save_steps_and_never_pass_max_tokens() {
    let server = llama_with_yaml(YAML, &[]).await;
    let choice = server.ok(COMPLETIONS, &monotone(json!({}))).await["choices"][0].take();
    // One token from the prompt, four steps of five, and one of two.
    assert_eq!((&choice["token_ids"], server.status().steps), (&json!(vec![5; 23]), 6));
    let expected = json!({
        "acceptance_rate": 1.0, "total_accepted_draft_tokens": 17, "total_draft_tokens": 17, "num_spec_steps": 5,
        "acceptance_histogram": [0, 1, 0, 0, 4], "num_spec_tokens": 4,
    });
    assert_eq!(choice["speculative_decoding"], expected);
    assert_eq!(series(&server, "spec_decode_num_accepted_tokens_total", "").await, 17.0);
    assert_eq!(series(&server, "spec_decode_drafted_tokens_total", r#"token_position="3""#).await, 4.0);
}

#[tokio::test]
async fn a_stop_inside_a_draft_ends_the_reply_there() {
    let (plain, drafting) = (llama_with_yaml("", &[]).await, llama_with_yaml(YAML, &[]).await);
    let text = plain.decode(&[5; 3]).await;
    for stop in [json!({"stop": text}), json!({"stop_token_ids": [5], "min_tokens": 0})] {
        let body = monotone(stop);
        let (expected, got) = (plain.ok(COMPLETIONS, &body).await, drafting.ok(COMPLETIONS, &body).await);
        assert_eq!(got["choices"][0]["token_ids"], expected["choices"][0]["token_ids"]);
        assert_eq!((&got["usage"], &got["choices"][0]["finish_reason"]), (&expected["usage"], &json!("stop")));
    }
}

#[tokio::test]
async fn a_guided_request_has_no_drafts() {
    let server = llama_with_yaml(YAML, &[]).await;
    let body =
        json!({"prompt": "abababab", "max_tokens": 20, "response_format": {"type": "regex", "regex": "(ab){99}"}});
    let choice = server.ok(COMPLETIONS, &body).await["choices"][0].take();
    assert!(
        choice["text"].as_str().unwrap().starts_with("abab") && choice["speculative_decoding"].is_null(),
        "{choice}"
    );
}
