//! Speculative decoding with a draft model.

use std::path::Path;
use std::sync::Arc;

use futures_util::future::join_all;
use hilt_executor::kernels::{Cpu, Isa, KvIntegers};
use hilt_executor::{DraftModel, Engine, EngineConfig};
use hilt_serve::Registry;
use hilt_serve::config::Settings;
use hilt_testkit::{TestServer, conformance, tiny_model, updated};
use serde_json::{Value, json};

use crate::support::{COMPLETIONS, Folder, prompt, series, with, with_yaml};

fn drafting_with(draft: &Path) -> String {
    format!("speculative_config: {{decoding_type: Draft_Target, speculative_model: {draft:?}, max_draft_len: 4}}\n")
}

fn settings(model: &str, yaml: &str) -> Settings {
    with_yaml(yaml, &[tiny_model(model).to_str().unwrap(), "--backend", "cpu"]).unwrap()
}

/// Its drafts are as long as they can be, so that no count depends on the machine's speed.
async fn serve(model: &str, yaml: &str) -> Result<TestServer, String> {
    let mut settings = settings(model, yaml);
    if let Some(draft) = &mut settings.engine.draft_model {
        draft.adapts_length = false;
    }
    TestServer::start(&settings, &Registry::builtin()).await.map_err(|error| format!("{error:#}"))
}

fn greedy(prompt: Vec<u32>, max_tokens: usize) -> Value {
    json!({"prompt": prompt, "temperature": 0, "max_tokens": max_tokens, "ignore_eos": true, "detokenize": false})
}

/// How many tokens it has drafted, and how many of those were right.
async fn drafted_and_accepted(server: &TestServer) -> (f64, f64) {
    let drafted = series(server, "spec_decode_num_draft_tokens_total", "").await;
    (drafted, series(server, "spec_decode_num_accepted_tokens_total", "").await)
}

/// Greedy and sampled, with penalties, stop tokens and shared prefixes.
fn mixed_requests() -> Vec<Value> {
    let request = |seed: u64| {
        let prompt = [prompt(seed % 2, 70), prompt(seed + 9, 1 + 13 * seed as usize)].concat();
        let penalty = if seed % 3 == 2 { 0.4 } else { 0.0 };
        let sampling = json!({
            "temperature": seed as f64 % 2.0 * 0.7, "seed": seed, "top_k": 40, "frequency_penalty": penalty,
            "logprobs": 2, "min_tokens": 20, "stop_token_ids": [seed], "logit_bias": {"996": 1.5},
        });
        with(greedy(prompt, 50), sampling)
    };
    (0..6).map(request).collect()
}

#[tokio::test]
async fn no_draft_model_changes_a_bit_of_any_output() {
    let bodies = mixed_requests();
    // Those with another name have other weights, and 997 logits where the model has 1,024 or the other way round.
    for (model, draft) in [("llama3", "llama3"), ("gpt_oss", "gpt_oss"), ("llama3", "qwen3"), ("qwen3_moe", "llama3")] {
        let plain = serve(model, "").await.unwrap();
        let expected = join_all(bodies.iter().map(|body| plain.ok(COMPLETIONS, body))).await;
        for limits in ["", "kv_cache_config: {max_tokens: 288}\nmax_num_tokens: 29"] {
            let server = serve(model, &(drafting_with(&tiny_model(draft)) + limits)).await.unwrap();
            let mut replies = Vec::new();
            for body in &bodies {
                replies.push(server.ok(COMPLETIONS, body).await);
            }
            replies.extend(join_all(bodies.iter().map(|body| server.ok(COMPLETIONS, body))).await);
            for (reply, expected) in replies.iter().zip(expected.iter().cycle()) {
                assert_eq!(reply["choices"], expected["choices"], "{model} with {draft}, {limits}");
            }
            assert!(drafted_and_accepted(&server).await.0 > 0.0, "{model} with {draft}, {limits}");
            assert_eq!(server.status().kv_blocks_used, 0);
        }
    }
}

/// If the draft model is the model itself, any wrong guess is a fault in its cache or in its draws.
#[tokio::test]
async fn the_model_itself_always_guesses_right() {
    for model in ["llama3", "gpt_oss"] {
        let folder = tiny_model(model);
        let mut settings = settings(model, &drafting_with(&folder));
        settings.engine.draft_model =
            Some(updated!(DraftModel { adapts_length: false, ..DraftModel::new(&folder, 4) }));
        let server = TestServer::start(&settings, &Registry::builtin()).await.unwrap();
        for body in mixed_requests().iter().chain([&greedy(prompt(1, 700), 300)]) {
            server.ok(COMPLETIONS, body).await;
        }
        join_all(mixed_requests().iter().map(|body| server.ok(COMPLETIONS, body))).await;
        let (drafted, accepted) = drafted_and_accepted(&server).await;
        assert!(drafted > 100.0 && accepted == drafted, "{model}: {accepted} of {drafted}");
    }
}

#[tokio::test]
async fn a_draft_model_that_cannot_pay_for_itself_is_seldom_asked() {
    let yaml = drafting_with(&tiny_model("qwen3"));
    let body = greedy(prompt(1, 20), 1000);
    let fixed = serve("llama3", &yaml).await.unwrap();
    let adaptive = TestServer::start(&settings("llama3", &yaml), &Registry::builtin()).await.unwrap();
    assert_eq!(adaptive.ok(COMPLETIONS, &body).await["choices"], fixed.ok(COMPLETIONS, &body).await["choices"]);
    let drafted = [drafted_and_accepted(&adaptive).await.0, drafted_and_accepted(&fixed).await.0];
    assert!(drafted[0] < 300.0 && drafted[1] > 1000.0, "{drafted:?}");
}

#[tokio::test]
async fn a_sequence_goes_on_past_the_draft_models_context() {
    let draft = Folder::of("llama3");
    draft.set("config.json", json!({"max_position_embeddings": 45}));
    let body = greedy(prompt(1, 30), 60);
    let expected = serve("llama3", "").await.unwrap().ok(COMPLETIONS, &body).await;
    let server = serve("llama3", &drafting_with(draft.path())).await.unwrap();
    assert_eq!(server.ok(COMPLETIONS, &body).await["choices"], expected["choices"]);
    assert!((1.0..=16.0).contains(&drafted_and_accepted(&server).await.1));
}

#[tokio::test]
async fn a_draft_model_with_another_tokenizer_or_no_files_is_refused_by_name() {
    let parrot = tiny_model("parrot");
    let error = serve("llama3", &drafting_with(&parrot)).await.err().unwrap();
    assert!(
        error.contains(&format!("the draft model {} has another tokenizer than llama3", parrot.display())),
        "{error}"
    );
    let error = serve("llama3", &drafting_with(Path::new("/no/such/draft"))).await.err().unwrap();
    assert!(error.contains("the draft model cannot be loaded") && error.contains("/no/such/draft"), "{error}");
}

#[test]
fn the_settings_have_trtllm_serves_spellings() {
    let engine = |keys: &str| {
        with_yaml(&format!("speculative_config: {{max_draft_len: 3, {keys}}}"), &[]).map(|settings| settings.gpu_engine)
    };
    for keys in [
        "decoding_type: Draft_Target, speculative_model: a/b",
        "decoding_type: DraftTarget, speculative_model_dir: a/b",
    ] {
        assert_eq!(engine(keys).unwrap().draft_model, Some(DraftModel::new("a/b", 3)));
    }
    for keys in ["decoding_type: SA", "decoding_type: sa, max_matching_ngram_size: -1, enable_global_pool: false"] {
        let ngram = engine(keys).unwrap().speculation.unwrap();
        assert_eq!((ngram.max_draft_len, ngram.max_matching_ngram_size), (3, 1));
    }
    for (keys, cause) in [
        ("decoding_type: Draft_Target", "needs speculative_model"),
        ("decoding_type: NGram, speculative_model: a/b", "needs `decoding_type: Draft_Target`"),
        ("decoding_type: SA, max_matching_ngram_size: 0", "must be from 1 to 255, or -1"),
    ] {
        assert!(engine(keys).unwrap_err().contains(cause), "{keys}");
    }
}

#[tokio::test]
async fn an_engine_with_a_draft_model_conforms() {
    let config = updated!(EngineConfig {
        max_seq_len: Some(256),
        kv_integers: Some(KvIntegers::Int8),
        draft_model: Some(updated!(DraftModel { adapts_length: false, ..DraftModel::new(tiny_model("llama3"), 3) })),
        ..EngineConfig::default()
    });
    let cpu = Cpu::new(Isa::all()[0], 2.try_into().unwrap()).unwrap();
    conformance::check(Arc::new(Engine::start(cpu, &tiny_model("llama3"), &config).unwrap())).await.unwrap();
}
