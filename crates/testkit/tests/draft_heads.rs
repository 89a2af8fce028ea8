//! Speculative decoding with MTP and Eagle3 heads. The executor's own tests compare their guesses with PyTorch's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use futures_util::future::join_all;
use hilt_executor::kernels::{Dtype, KvIntegers, Quantization};
use hilt_executor::{DraftHead, Engine, EngineConfig, Executor, Request, Sampling, Token};
use hilt_serve::Registry;
use hilt_testkit::conformance::{self, Outcome};
use hilt_testkit::{TestServer, eventually, tiny_model, updated};
use serde_json::{Value, json};

use crate::later_families;
use crate::outside_device::{OutsideDevice, cpu};
use crate::support::{COMPLETIONS, Folder, Tensor, prompt, read_json, series, with, with_yaml};

const CONTEXT: usize = 256;
/// The sizes of the tiny `llama3`.
const HIDDEN: usize = 64;
const VOCAB: usize = 1000;

fn fixture(name: &str) -> PathBuf {
    tiny_model(&format!("draft_heads/{name}"))
}

/// Its drafts are as long as they can be, so that no count depends on the machine's speed.
pub(crate) fn fixed(head: DraftHead) -> Option<DraftHead> {
    Some(updated!(DraftHead { adapts_length: false, ..head }))
}

/// Each tiny model that has a head, with that head.
pub(crate) fn models_and_heads(max_draft_len: usize) -> Vec<(PathBuf, DraftHead)> {
    let mtp = ["qwen3_5_text", "qwen3_next", "glm4_moe", "deepseek_v3"];
    let eagle3 = ["eagle3_specforge", "eagle3_nvidia", "eagle3_speculators"];
    let mtp = mtp.map(|name| (fixture(name), DraftHead::mtp(max_draft_len)));
    let eagle3 = eagle3.map(|name| (fixture("llama"), DraftHead::eagle3(fixture(name), max_draft_len)));
    mtp.into_iter().chain(eagle3).collect()
}

/// Greedy or sampled, with a prefix that others have too. Few tokens are favoured, so that even a random head is often right.
pub(crate) fn random_request(rng: &mut Rng) -> Request {
    let tokens = [prompt(rng.u64(..2), rng.usize(60..70)), prompt(rng.u64(..), rng.usize(1..30))].concat();
    let sampling = updated!(Sampling {
        temperature: if rng.bool() { 0.0 } else { 0.8 },
        frequency_penalty: if rng.bool() { 0.0 } else { 0.3 },
        seed: rng.u64(..),
        logit_bias: vec![(10, 30.0), (40, 30.0), (70, 30.0)],
        ..Sampling::default()
    });
    let tokens: Vec<u32> = tokens.into_iter().map(|token| token % 96).collect();
    updated!(Request { max_tokens: rng.usize(20..50), logprobs: Some(3), sampling, ..Request::new(tokens) })
}

/// Compares every token and logprob with those of the same request run alone and without a head.
async fn assert_head_changes_nothing(model: &Path, head: DraftHead, quantization: Quantization) {
    let rng = &mut Rng::with_seed(3);
    let plain =
        updated!(EngineConfig { max_seq_len: Some(CONTEXT), quantization, step_time: None, ..EngineConfig::default() });
    let alone = Engine::start(cpu(), model, &plain).unwrap();
    let mut cases = Vec::new();
    for _ in 0..6 {
        let request = random_request(rng);
        cases.push((Outcome::of(&alone, request.clone()).await.unwrap().tokens, request));
    }

    let tight =
        updated!(EngineConfig { kv_max_tokens: Some(160), max_num_tokens: 29, host_cache_bytes: 1 << 26, ..plain });
    for overlap in [false, true] {
        let config = updated!(EngineConfig { overlap, draft_head: fixed(head.clone()), ..tight.clone() });
        let counts = assert_same_tokens(model, &config, &cases).await;
        assert!(!counts.contains(&0), "{model:?}: accepted, rejected and cached tokens are {counts:?}");
    }
    // Here drafts end where the head's confidence and the machine's speed say.
    let adaptive = updated!(EngineConfig { overlap: true, draft_head: Some(head), ..tight });
    assert_same_tokens(model, &adaptive, &cases).await;
}

/// Runs the requests together. Gives the counts of accepted, rejected and cached tokens.
async fn assert_same_tokens(model: &Path, config: &EngineConfig, cases: &[(Vec<Token>, Request)]) -> [usize; 3] {
    let engine = Engine::start(cpu(), model, config).unwrap();
    let outcomes = join_all(cases.iter().map(|(_, request)| Outcome::of(&engine, request.clone()))).await;
    let mut counts = [0; 3];
    for (outcome, (expected, _)) in outcomes.into_iter().map(Result::unwrap).zip(cases) {
        assert_eq!(&outcome.tokens, expected, "{model:?} with {config:?}");
        let (drafted, accepted) = outcome.metrics.drafts.totals();
        for (count, more) in counts.iter_mut().zip([accepted, drafted - accepted, outcome.metrics.cached_tokens]) {
            *count += more;
        }
    }
    eventually("every block is returned", || engine.status().kv_blocks_used == 0).await;
    counts
}

#[tokio::test]
async fn no_head_changes_a_bit_of_any_output() {
    for (index, (model, head)) in models_and_heads(5).into_iter().enumerate() {
        let quantization = if index % 2 == 0 { Quantization::None } else { Quantization::Int8 };
        assert_head_changes_nothing(&model, head, quantization).await;
    }
}

#[tokio::test]
async fn nor_does_the_mtp_head_in_a_gguf_file() {
    for family in ["qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe_lite"] {
        assert_head_changes_nothing(&later_families::model(family), DraftHead::mtp(3), Quantization::None).await;
    }
}

#[tokio::test]
#[ignore = "needs HILT_MODEL_FAMILIES"]
async fn nor_does_the_mtp_head_of_any_outside_family() {
    let root = PathBuf::from(std::env::var_os("HILT_MODEL_FAMILIES").expect("HILT_MODEL_FAMILIES is not set"));
    for family in ["qwen3_5", "qwen3_5_moe", "qwen3_next", "glm4_moe", "glm4_moe_lite", "deepseek_v3"] {
        assert_head_changes_nothing(&root.join(family), DraftHead::mtp(3), Quantization::None).await;
    }
}

#[tokio::test]
async fn an_engine_with_a_head_conforms() {
    let config = updated!(EngineConfig {
        max_seq_len: Some(CONTEXT),
        kv_integers: Some(KvIntegers::Int8),
        draft_head: fixed(DraftHead::mtp(3)),
        ..EngineConfig::default()
    });
    conformance::check(Arc::new(Engine::start(cpu(), &fixture("qwen3_next"), &config).unwrap())).await.unwrap();
}

#[tokio::test]
async fn the_heads_keys_and_values_are_handed_off_with_the_models() {
    let engine = |draft_head| {
        Engine::start(cpu(), &fixture("llama"), &updated!(EngineConfig { draft_head, ..EngineConfig::default() }))
            .unwrap()
    };
    let with_head = |name| engine(fixed(DraftHead::eagle3(fixture(name), 3)));
    let request = random_request(&mut Rng::with_seed(1));
    let exporter = with_head("eagle3_specforge");
    let export = updated!(Request { export_kv: true, max_tokens: 1, ..request.clone() });
    let imported_kv = Outcome::of(&exporter, export).await.unwrap().kv.unwrap();

    let expected = Outcome::of(&with_head("eagle3_specforge"), request.clone()).await.unwrap();
    let got = Outcome::of(&with_head("eagle3_specforge"), updated!(Request { imported_kv, ..request })).await.unwrap();
    assert!(got.metrics.cached_tokens >= 32);
    assert_eq!((got.tokens, got.metrics.drafts), (expected.tokens, expected.metrics.drafts));
    for other in [engine(None), with_head("eagle3_speculators")] {
        assert_ne!(other.kv_format().unwrap().model, exporter.kv_format().unwrap().model);
    }
}

fn tensor(shape: &[usize], value: impl Fn(usize, usize) -> bool) -> Tensor {
    let columns = shape[shape.len() - 1];
    let values: Vec<f32> = (0..shape.iter().product()).map(|at| f32::from(value(at / columns, at % columns))).collect();
    Tensor { dtype: safetensors::Dtype::BF16, shape: shape.into(), data: Dtype::Bf16.encode(&values) }
}

fn ones() -> Tensor {
    tensor(&[HIDDEN], |_, _| true)
}

/// It passes on the first of its `parts` inputs.
fn first_part_of(parts: usize) -> Tensor {
    tensor(&[HIDDEN, parts * HIDDEN], |row, column| row == column)
}

/// The tiny `llama3`, with layers that add nothing, so that its next token depends only on its last.
fn bigram_model(change: impl FnOnce(&mut BTreeMap<String, Tensor>)) -> Folder {
    let folder = Folder::of("llama3");
    folder.edit_weights(|tensors| {
        for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains("o_proj") || name.contains("down_proj"))
        {
            tensor.data.fill(0);
        }
        change(tensors);
    });
    folder
}

/// The tensors of the model's first layer, as this module.
fn first_layer_as(module: &str, tensors: &BTreeMap<String, Tensor>) -> BTreeMap<String, Tensor> {
    let own = tensors.iter().filter_map(|(name, tensor)| Some((name.strip_prefix("model.layers.0.")?, tensor)));
    own.map(|(name, tensor)| (format!("{module}.{name}"), tensor.clone())).collect()
}

/// A model, and an MTP head that computes just what the model will.
fn model_with_a_perfect_mtp_head() -> Folder {
    bigram_model(|tensors| {
        tensors.extend(first_layer_as("mtp.layers.0", tensors));
        tensors.insert("mtp.fc.weight".into(), first_part_of(2));
        tensors.insert("mtp.pre_fc_norm_embedding.weight".into(), ones());
        tensors.insert("mtp.pre_fc_norm_hidden.weight".into(), ones());
        tensors.insert("mtp.norm.weight".into(), tensors["model.norm.weight"].clone());
    })
}

/// A model that counts upwards, and an Eagle3 head whose first guess is right if it has the right hidden state.
fn counting_model_and_eagle3_head() -> [Folder; 2] {
    let mut head = BTreeMap::new();
    let model = bigram_model(|tensors| {
        // With this output head, each token's embedding gives the token that is `step` after it.
        let embeddings = tensors["model.embed_tokens.weight"].clone();
        let lm_head = |step: usize| {
            let mut lm_head = embeddings.clone();
            lm_head.data.rotate_right(step * embeddings.data.len() / VOCAB);
            lm_head
        };
        tensors.insert("lm_head.weight".into(), lm_head(1));
        tensors.insert("model.norm.weight".into(), ones());

        head = first_layer_as("midlayer", tensors);
        for (part, outputs) in [("q", 256), ("k", 128), ("v", 128)] {
            let weights = tensor(&[outputs, 2 * HIDDEN], |row, column| row == column);
            head.insert(format!("midlayer.self_attn.{part}_proj.weight"), weights);
        }
        head.insert("midlayer.hidden_norm.weight".into(), ones());
        head.insert("norm.weight".into(), ones());
        head.insert("fc.weight".into(), first_part_of(3));
        // It has logits for the first 500 tokens alone.
        let mut lm_head = lm_head(2);
        lm_head.shape[0] = 500;
        lm_head.data.truncate(lm_head.data.len() / 2);
        head.insert("lm_head.weight".into(), lm_head);
        head.insert("d2t".into(), Tensor { dtype: safetensors::Dtype::I64, shape: vec![500], data: vec![0; 4000] });
    });
    let folder = Folder::of("llama3");
    folder.edit_weights(|tensors| *tensors = head);
    folder.set("config.json", json!({"num_hidden_layers": 1, "draft_vocab_size": 500}));
    folder.remove("tokenizer.json");
    [model, folder]
}

async fn serve(model: &Path, keys: &str, flags: &[&str]) -> Result<TestServer, String> {
    let args = [&[model.to_str().unwrap()], flags].concat();
    let mut settings = with_yaml(&format!("speculative_config: {{{keys}}}"), &args)?;
    for engine in [&mut settings.engine, &mut settings.gpu_engine] {
        engine.draft_head = engine.draft_head.take().and_then(fixed);
    }
    TestServer::start(&settings, &Registry::builtin()).await.map_err(|error| format!("{error:#}"))
}

/// Serves each of the two heads that are built to be right, and gives the share of its guesses that were.
pub(crate) async fn acceptance_of_perfect_heads(flags: &[&str]) -> [f64; 2] {
    let acceptance = async |server: TestServer, method: &str, sampling: &[Value]| {
        let request = |(index, sampling): (usize, &Value)| {
            let prompt = [prompt(1, 40), vec![100 * index as u32]].concat();
            with(json!({"prompt": prompt, "max_tokens": 24, "ignore_eos": true, "detokenize": false}), sampling.clone())
        };
        let bodies: Vec<Value> = sampling.iter().enumerate().map(request).collect();
        join_all(bodies.iter().map(|body| server.ok(COMPLETIONS, body))).await;
        assert_eq!(series(&server, "speculative_config_info", &format!(r#"method="{method}""#)).await, 1.0);
        let drafted = series(&server, "spec_decode_num_draft_tokens_total", "").await;
        assert!(drafted > 25.0, "{method} drafted {drafted} tokens");
        series(&server, "spec_decode_num_accepted_tokens_total", "").await / drafted
    };
    let greedy = json!({"temperature": 0});
    let sampled = json!({"temperature": 0.7, "seed": 1, "top_k": 5});
    let penalized = json!({"temperature": 0, "frequency_penalty": 2});

    let model = model_with_a_perfect_mtp_head();
    let server = serve(model.path(), "decoding_type: MTP, num_nextn_predict_layers: 3", flags).await.unwrap();
    let mtp = acceptance(server, "MTP", &[greedy.clone(), sampled, penalized.clone()]).await;

    let [model, head] = counting_model_and_eagle3_head();
    let keys = "decoding_type: Eagle3, max_draft_len: 1, eagle3_layers_to_capture: [0, 1, 2]";
    let server = serve(model.path(), &format!("{keys}, speculative_model: {}", head.arg()), flags).await.unwrap();
    [mtp, acceptance(server, "Eagle3", &[greedy.clone(), greedy, penalized]).await]
}

#[tokio::test]
async fn a_head_that_is_built_to_predict_the_model_is_always_right() {
    assert_eq!(acceptance_of_perfect_heads(&["--backend", "cpu", "--kv-cache-dtype", "f32"]).await, [1.0; 2]);
}

#[tokio::test]
async fn a_head_that_is_never_right_is_seldom_asked() {
    let drafted = async |head: Option<DraftHead>| {
        let config = updated!(EngineConfig { draft_head: head, ..EngineConfig::default() });
        let engine = Engine::start(cpu(), &fixture("glm4_moe"), &config).unwrap();
        let request = updated!(Request { max_tokens: 400, ..Request::new([1, 2, 3]) });
        Outcome::of(&engine, request).await.unwrap().metrics.drafts.totals().0
    };
    let counts = [drafted(Some(DraftHead::mtp(4))).await, drafted(fixed(DraftHead::mtp(4))).await];
    assert!(2 * counts[0] < counts[1], "{counts:?}");
}

fn refusal(model: &Path, head: DraftHead) -> String {
    let config = updated!(EngineConfig { draft_head: Some(head), ..EngineConfig::default() });
    Engine::start(cpu(), model, &config).err().expect("it started").to_string()
}

#[test]
fn a_missing_head_and_a_device_that_cannot_run_one_are_refused() {
    let error = refusal(&fixture("llama"), DraftHead::mtp(1));
    assert!(error.contains("MTP needs a model with an MTP head") && error.contains("model.layers.8.hnorm"), "{error}");
    assert!(refusal(&later_families::model("nemotron_h"), DraftHead::mtp(1)).contains("MTP is not supported"));

    let head = DraftHead::eagle3(fixture("eagle3_specforge"), 1);
    let config = updated!(EngineConfig { draft_head: Some(head), ..EngineConfig::default() });
    let error = Engine::start(OutsideDevice::new(|| {}), &fixture("llama"), &config).err().unwrap().to_string();
    assert!(error.contains("`Device::gather_rows`") && error.contains("it has a draft head"), "{error}");
}

#[test]
fn an_eagle3_head_that_does_not_fit_is_refused_with_the_cause() {
    let head = || Folder::of("draft_heads/eagle3_specforge");
    for (model, cause) in [
        (tiny_model("llama3"), "its hidden_size is 32, and the model's is 64"),
        (fixture("deepseek_v3"), "the model has latent attention"),
        (fixture("glm4_moe"), "only 2 layers, so set eagle3_layers_to_capture"),
    ] {
        let error = refusal(&model, DraftHead::eagle3(head().path(), 2));
        assert!(error.contains(cause), "{error}");
    }
    for (keys, cause) in [
        (json!({"vocab_size": 97}), "its vocab_size is 97, and the model's is 96"),
        (json!({"draft_vocab_size": 4_000_000_000_u32}), "its draft_vocab_size is 4000000000"),
        (json!({"draft_vocab_size": 47}), "`d2t` has the shape [48]"),
        (json!({"num_hidden_layers": 2}), "num_hidden_layers is 2, which is not supported for an Eagle3 head"),
        (json!({"layer_types": ["sliding_attention"]}), "layer_types is"),
        (json!({"eagle_config": {"use_mtp_layernorm": true}}), "use_mtp_layernorm is true"),
        (json!({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}), "the output of layer 8, and the model has 8 layers"),
        (json!({"eagle_aux_hidden_state_layer_ids": [1, 2]}), "`fc.weight` has the shape [32, 96]"),
    ] {
        let head = head();
        head.set("config.json", keys);
        let error = refusal(&fixture("llama"), DraftHead::eagle3(head.path(), 2));
        assert!(error.contains(cause), "{error} with {}", read_json(&head.file("config.json")));
    }

    let damaged = head();
    damaged.edit_weights(|tensors| tensors.get_mut("d2t").unwrap().data.fill(0xff));
    assert!(refusal(&fixture("llama"), DraftHead::eagle3(damaged.path(), 2)).contains("maps logit 0 to token -1"));
    damaged.edit_weights(|tensors| drop(tensors.remove("d2t")));
    assert!(refusal(&fixture("llama"), DraftHead::eagle3(damaged.path(), 2)).contains("no `d2t`"));
}

#[test]
fn the_settings_have_trtllm_serves_spellings() {
    let head = |keys: &str| {
        with_yaml(&format!("speculative_config: {{{keys}}}"), &[])
            .map(|settings| settings.gpu_engine.draft_head.unwrap())
    };
    let eagle3 = DraftHead::eagle3("a/b", 3);
    for (keys, expected) in [
        ("decoding_type: MTP", DraftHead::mtp(1)),
        (
            "decoding_type: MTP, num_nextn_predict_layers: 3, use_relaxed_acceptance_for_thinking: false",
            DraftHead::mtp(3),
        ),
        ("decoding_type: mtp, num_nextn_predict_layers: 1, max_draft_len: 2", DraftHead::mtp(2)),
        ("decoding_type: Eagle, max_draft_len: 3, speculative_model_dir: a/b, eagle3_one_model: true", eagle3.clone()),
        (
            "decoding_type: Eagle3, max_draft_len: 3, speculative_model: a/b, eagle3_layers_to_capture: [1, 5, 9]",
            updated!(DraftHead { eagle3_layers_to_capture: vec![1, 5, 9], ..eagle3 }),
        ),
    ] {
        assert_eq!(head(keys).unwrap(), expected);
    }
    for (keys, cause) in [
        (
            "MTP, use_relaxed_acceptance_for_thinking: true",
            "use_relaxed_acceptance_for_thinking: true` is not supported",
        ),
        ("MTP, use_mtp_vanilla: true", "use_mtp_vanilla: true` is not supported"),
        ("MTP, speculative_model: a/b", "needs `decoding_type: Draft_Target` or `Eagle3`"),
        ("Eagle3, max_draft_len: 3", "needs speculative_model"),
        ("Eagle3, use_dynamic_tree: true", "use_dynamic_tree: true` is not supported"),
        ("Eagle3, eagle_choices: [[0], [1]]", "eagle_choices"),
        ("Eagle3, max_draft_len: 3, max_total_draft_tokens: 12", "trees of drafts are not supported"),
    ] {
        let error = head(&format!("decoding_type: {keys}")).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
