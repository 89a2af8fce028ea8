//! Batching, the prefix cache, preemption and cancellation, on a real model.

use futures_util::future::join_all;
use hilt_testkit::{TestServer, eventually};
use serde_json::{Value, json};

use crate::support::{COMPLETIONS, Folder, llama, llama_with_yaml, prompt, series, with};

async fn cached_tokens(server: &TestServer, body: Value) -> u64 {
    let reply = server.ok(COMPLETIONS, &with(json!({"max_tokens": 1}), body)).await;
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[tokio::test]
async fn a_reply_does_not_depend_on_the_rest_of_the_batch() {
    let bodies: Vec<Value> = (0..12)
        .map(|seed| {
            let prompt = [prompt(seed % 3, 70 * (seed as usize % 5)), prompt(100 + seed, 9)].concat();
            json!({"prompt": prompt, "seed": seed, "max_tokens": 60, "ignore_eos": true, "logprobs": 2, "echo": seed % 4 == 0})
        })
        .collect();
    let alone = llama_with_yaml("kv_cache_config: {enable_block_reuse: false}", &["--threads", "1"]).await;
    let mut expected = Vec::new();
    for body in &bodies {
        expected.push(alone.ok(COMPLETIONS, body).await["choices"].take());
    }

    // Batched, chunked, cached, on more threads, and with so little KV that requests are preempted.
    let crowded = llama_with_yaml("kv_cache_config: {max_tokens: 400}\nmax_num_tokens: 50", &["--threads", "3"]).await;
    let replies = join_all(bodies.iter().map(|body| crowded.ok(COMPLETIONS, body))).await;
    assert!(crowded.status().preemptions > 0);
    for (reply, expected) in replies.iter().zip(&expected) {
        assert_eq!(reply["choices"], *expected);
    }
    assert_eq!(crowded.status().kv_blocks_used, 0);
}

#[tokio::test]
async fn logprobs_are_the_same_to_the_bit_alone_crowded_chunked_cached_preempted_and_speculated() {
    let mut rng = fastrand::Rng::with_seed(5);
    let bodies: Vec<Value> = (0..10)
        .map(|seed| {
            // A few favoured tokens make a random model repeat itself, so that drafts are often right.
            let bias: serde_json::Map<_, _> = (0..rng.usize(2..4)).map(|id| (id.to_string(), 30.into())).collect();
            let penalty = rng.choice([0.0, 0.05]);
            json!({
                "prompt": ([prompt(seed % 2, rng.usize(0..150)), prompt(100 + seed, 9)].concat()), "seed": seed,
                "temperature": rng.choice([0.0, 0.7]), "max_tokens": rng.usize(40..90), "logprobs": 2, "logit_bias": bias,
                "frequency_penalty": penalty, "repetition_penalty": 1.0 + penalty.unwrap(), "echo": seed % 4 == 0,
                "min_tokens": 30, "stop_token_ids": [seed % 6],
            })
        })
        .collect();
    let alone = llama_with_yaml("kv_cache_config: {enable_block_reuse: false}", &[]).await;
    let mut expected = Vec::new();
    for body in &bodies {
        expected.push(alone.ok(COMPLETIONS, body).await["choices"].take());
    }

    let (tight, ngram) =
        ("kv_cache_config: {max_tokens: 288}\n", "speculative_config: {decoding_type: NGram, max_draft_len: 7}\n");
    for (yaml, proof) in [
        ("kv_cache_config: {enable_block_reuse: false}".to_owned(), None),
        ("max_num_tokens: 13".into(), Some("kv_cache_reused_blocks_total")),
        (tight.into(), Some("num_preemptions_total")),
        (format!("{ngram}max_batch_size: 1"), Some("spec_decode_num_accepted_tokens_total")),
        (format!("{ngram}{tight}max_num_tokens: 29"), Some("spec_decode_num_accepted_tokens_total")),
    ] {
        let server = llama_with_yaml(&yaml, &[]).await;
        let replies = join_all(bodies.iter().map(|body| server.ok(COMPLETIONS, body))).await;
        for (reply, expected) in replies.iter().zip(&expected) {
            assert_eq!(reply["choices"], *expected, "{yaml}");
        }
        if let Some(name) = proof {
            assert!(series(&server, name, "").await > 0.0, "{yaml} left {name} at 0");
        }
        assert_eq!(server.status().kv_blocks_used, 0);
    }
}

#[tokio::test]
async fn whole_blocks_of_a_prefix_are_cached_under_their_salt() {
    let server = llama(&[]).await;
    let first = prompt(1, 100);
    assert_eq!(cached_tokens(&server, json!({"prompt": first})).await, 0);
    assert_eq!(cached_tokens(&server, json!({"prompt": first})).await, 96);
    assert_eq!(cached_tokens(&server, json!({"prompt": ([&first[..70], &[1; 40]].concat())})).await, 64);
    assert_eq!(cached_tokens(&server, json!({"prompt": first, "cache_salt": "a"})).await, 0);
    assert_eq!(cached_tokens(&server, json!({"prompt": first, "cache_salt": "a", "n": 3})).await, 96);
    assert_eq!(cached_tokens(&server, json!({"prompt": first, "cache_salt": "b"})).await, 0);
}

#[tokio::test]
async fn requests_that_arrive_together_compute_their_prefix_once() {
    let server = llama(&["--max-num-tokens", "100"]).await;
    let bodies = (0..8).map(|seed| json!({"prompt": ([prompt(99, 640), prompt(seed, 10)].concat())}));
    let cached: u64 = join_all(bodies.map(|body| cached_tokens(&server, body))).await.iter().sum();
    assert_eq!(cached, 7 * 640);
}

#[tokio::test]
async fn a_disconnect_frees_running_and_waiting_work() {
    let server = llama(&["--max-batch-size", "2"]).await;
    let mut stream = server.stream(COMPLETIONS, &json!({"prompt": prompt(1, 50), "n": 5, "ignore_eos": true})).await;
    stream.next().await.unwrap();
    assert!(server.status().running <= 2 && server.status().waiting >= 3, "{:?}", server.status());
    drop(stream);
    eventually("the engine is idle", || server.status().running + server.status().waiting == 0).await;
    assert_eq!(server.status().kv_blocks_used, 0);
    // Left to run, the five would take three times 8,142 steps.
    assert!(server.status().steps < 8000, "{:?}", server.status());
}

#[tokio::test]
async fn the_context_shrinks_to_the_pool_and_max_tokens_to_the_context() {
    let server = llama_with_yaml("kv_cache_config: {max_tokens: 64}", &[]).await;
    assert_eq!(server.get("/v1/models").await.1["data"][0]["max_model_len"], 64);
    let body = json!({"prompt": prompt(1, 60), "max_tokens": u64::MAX, "ignore_eos": true});
    let reply = server.ok(COMPLETIONS, &body).await;
    assert_eq!(
        (&reply["usage"]["total_tokens"], &reply["choices"][0]["finish_reason"]),
        (&json!(64), &json!("length"))
    );
    let (status, reply) = server.post(COMPLETIONS, &json!({"prompt": prompt(1, 64)})).await;
    assert_eq!((status, &reply["error"]["code"]), (400, &json!("context_length_exceeded")));
}

#[tokio::test]
async fn logits_that_are_not_finite_fail_their_request_alone() {
    let folder = Folder::of("llama3");
    // Token 0's embedding becomes NaN.
    folder.edit_weights(|tensors| tensors.get_mut("model.embed_tokens.weight").unwrap().data[..2].fill(0xff));
    let server = folder.serve(&[]).await;
    let good = json!({"prompt": [5, 6], "max_tokens": 3, "temperature": 0});
    let before = server.ok(COMPLETIONS, &good).await;
    assert_eq!(server.post(COMPLETIONS, &json!({"prompt": vec![0; 20]})).await.0, 500);
    // This one is given the block that now holds NaN.
    assert_eq!(server.ok(COMPLETIONS, &good).await["choices"], before["choices"]);
}

#[tokio::test]
async fn windows_sinks_and_experts_do_not_depend_on_chunking_or_the_cache() {
    for model in ["mistral", "qwen3_moe", "gpt_oss"] {
        let body =
            json!({"prompt": prompt(1, 600), "max_tokens": 20, "seed": 1, "logprobs": 1, "n": 3, "ignore_eos": true});
        let mut replies = Vec::new();
        for args in [&["--threads", "1", "--max-batch-size", "1"], &["--threads", "3", "--max-num-tokens", "45"]] {
            let server = TestServer::cpu(&hilt_testkit::tiny_model(model), args).await.unwrap();
            replies.push(server.ok(COMPLETIONS, &body).await["choices"].take());
        }
        assert_eq!(replies[0], replies[1], "{model}");
    }
}

#[tokio::test]
async fn a_displaced_request_resumes_with_the_same_text() {
    let yaml = "scheduler_config: {waiting_queue_policy: priority}\nkv_cache_config: {enable_block_reuse: false}";
    let server = llama_with_yaml(yaml, &["--max-batch-size", "1"]).await;
    let low = json!({"prompt": prompt(1, 50), "priority": 0, "seed": 1, "ignore_eos": true, "max_tokens": 3000});
    let mut stream = server.stream(COMPLETIONS, &low).await;
    let mut events = vec![stream.next().await.unwrap()];
    server.ok(COMPLETIONS, &json!({"prompt": prompt(2, 50), "max_tokens": 2})).await;
    assert_eq!(server.status().preemptions, 1);
    events.extend(stream.collect().await);
    assert_eq!(crate::support::joined(&events, 0, "/text"), server.ok(COMPLETIONS, &low).await["choices"][0]["text"]);
}
