//! The checkpoints in `models/vision` on the engine, against `transformers` in float32.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hilt_executor::kernels::{Cpu, Dtype, Isa};
use hilt_executor::{
    DiskCache, Engine, EngineConfig, Executor, Image, Normalization, Pixels, Refusal, Request, Sampling, VisionConfig,
};
use hilt_testkit::conformance::Outcome;
use hilt_testkit::{TestServer, tiny_model, updated};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::fixture;
use super::processors::request_for;
use crate::lora::engine::{with_drafts, with_lora};
use crate::outside_device::{OutsideDevice, cpu};
use crate::overlap::run_together;
use crate::sliding_windows::assert_scheduling_changes_nothing_for;
use crate::support::{CHAT, Folder, Tensor, largest, mean, numbers, read_json, series, with};

pub(crate) const MODELS: [&str; 9] =
    ["idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4", "gemma4_edge", "gemma4_unified"];

pub(crate) fn folder(model: &str) -> PathBuf {
    tiny_model(&format!("vision/{model}"))
}

pub(crate) fn expected(model: &str) -> Value {
    read_json(&folder(model).join("expected.json"))
}

pub(crate) fn with_vision(config: EngineConfig) -> EngineConfig {
    updated!(EngineConfig { vision: Some(VisionConfig::new(70)), max_seq_len: Some(288), ..config })
}

fn in_f32() -> EngineConfig {
    with_vision(updated!(EngineConfig { kv_dtype: Dtype::F32, ..EngineConfig::default() }))
}

/// A greedy request for each of the model's cases, with the pixels that its processor in `transformers` made.
pub(crate) fn requests(model: &str) -> [Request; 3] {
    let expected = expected(model);
    let channels = |key: &str| serde_json::from_value(expected["normalization"][key].clone()).unwrap();
    let normalization = Normalization { scale: channels("scale"), offset: channels("offset") };
    let image = |tile: &Value| {
        let [first, len, width, height] =
            ["first_token", "tokens", "width", "height"].map(|key| tile[key].as_u64().unwrap() as usize);
        let pixels = Pixels::new(width, height, fixture(tile["rgb"].as_str().unwrap()), normalization);
        Image::new(first..first + len, Arc::new(pixels.unwrap()))
    };
    std::array::from_fn(|index| {
        let case = &expected["cases"][index];
        let ids: Vec<u32> = serde_json::from_value(case["ids"].clone()).unwrap();
        let images = case["images"].as_array().unwrap().iter().map(image).collect();
        let sampling = updated!(Sampling { temperature: 0.0, ..Sampling::default() });
        updated!(Request { images, sampling, logprobs: Some(0), max_tokens: 6, ..Request::new(ids) })
    })
}

/// How far the scores of each case's prompt and greedy tokens are from those of `transformers`. The tokens must be the same.
pub(crate) async fn errors(engine: &Engine, model: &str) -> Vec<f64> {
    let mut errors = Vec::new();
    for (request, case) in requests(model).into_iter().zip(expected(model)["cases"].as_array().unwrap()) {
        let outcome = Outcome::of(engine, updated!(Request { prompt_logprobs: Some(0), ..request })).await.unwrap();
        let generated = outcome.tokens.iter().map(|token| token.logprobs.as_ref().unwrap());
        let scores = Vec::from_iter(outcome.prompt_logprobs.iter().flatten().chain(generated));
        let expected = [numbers(&case["logprobs"]), numbers(&case["greedy_logprobs"])].concat();
        assert_eq!(scores.len(), expected.len());
        errors.extend(scores.iter().zip(expected).map(|(score, expected)| (f64::from(score.logprob) - expected).abs()));
        assert_eq!(json!(outcome.ids()), case["greedy_ids"], "{model} {}: {:.3?}", case["name"], errors);
    }
    errors
}

#[tokio::test]
async fn every_token_matches_in_f32_on_every_instruction_set() {
    for model in MODELS {
        for isa in Isa::available() {
            let engine =
                Engine::start(Cpu::new(isa, 2.try_into().unwrap()).unwrap(), &folder(model), &in_f32()).unwrap();
            let error = largest(&errors(&engine, model).await);
            println!("{model} on {}: largest error {error:.6}", isa.name());
            assert!(error < 0.002, "{model} on {}: {error}", isa.name());
        }
    }
}

#[tokio::test]
async fn in_16_bits_the_mean_error_is_no_worse_than_that_of_transformers_in_bf16() {
    for model in MODELS {
        let device = Cpu::new(Isa::all()[0], 2.try_into().unwrap()).unwrap();
        let engine = Engine::start(device, &folder(model), &with_vision(EngineConfig::default())).unwrap();
        let error = mean(&errors(&engine, model).await);
        assert!(error < expected(model)["bf16_error"]["mean"].as_f64().unwrap(), "{model}: {error}");
    }
}

#[tokio::test]
async fn a_server_gives_the_greedy_tokens_of_transformers_and_encodes_each_picture_once() {
    for model in MODELS {
        let server = TestServer::cpu(&folder(model), &["--kv-cache-dtype", "f32"]).await.unwrap();
        let mut encoded = Vec::new();
        for case in expected(model)["cases"].as_array().unwrap() {
            let options = json!({"max_tokens": 6, "temperature": 0, "logprobs": true, "ignore_eos": true});
            let reply = server.ok(CHAT, &with(request_for(case), options)).await;
            let tokens = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
            assert_eq!(tokens.len(), 6);
            for (token, expected) in tokens.iter().zip(numbers(&case["greedy_logprobs"])) {
                // The server's resized pixels differ a little from those of the reference.
                assert!((token["logprob"].as_f64().unwrap() - expected).abs() < 0.05, "{model} {}", case["name"]);
            }
            encoded.push(series(&server, "encoded_images_total", "").await);
        }
        // The second case has the picture of the first, in another place, and one more.
        let [one_image, two_images, _] = requests(model).map(|request| request.images.len() as f64);
        assert_eq!(encoded, [one_image, two_images, two_images], "{model}");
    }
}

#[tokio::test]
async fn results_are_the_same_to_the_bit_when_chunked_cached_preempted_speculated_and_overlapped() {
    for model in ["smolvlm", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "gemma4_edge"] {
        let alone = |config: &EngineConfig| {
            let config = updated!(EngineConfig { max_batch_size: 1, enable_block_reuse: false, ..config.clone() });
            Engine::start(cpu(), &folder(model), &config).unwrap()
        };
        let cases = requests(model);
        let with_images = |_: &Engine, requests: Vec<Request>| {
            let show = |(request, case): (Request, &Request)| {
                let max_tokens = request.max_tokens.min(288 - case.prompt.len());
                updated!(Request { prompt: case.prompt.clone(), images: case.images.clone(), max_tokens, ..request })
            };
            requests.into_iter().zip(cases.iter().cycle()).map(show).collect()
        };
        // Without its cache, the encoder runs again for a sequence that was preempted.
        let vision = Some(updated!(VisionConfig { cache_bytes: 0, ..VisionConfig::new(70) }));
        let settings = updated!(EngineConfig { vision, max_batch_size: 6, ..EngineConfig::default() });
        assert_scheduling_changes_nothing_for(&folder(model), &settings, alone, with_images).await;
    }
}

/// The tiny Qwen3.5, with an MTP head that is made of its own tensors.
pub(crate) fn with_mtp_head() -> Folder {
    let model = Folder::of("vision/qwen3_5");
    model.edit("config.json", |config| config["text_config"]["mtp_num_hidden_layers"] = 1.into());
    model.edit_weights(|tensors| {
        for (name, tensor) in tensors.clone() {
            if let Some(part) = name.strip_prefix("model.language_model.layers.1.") {
                tensors.insert(format!("mtp.layers.0.{part}"), tensor);
            }
        }
        for norm in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"] {
            tensors.insert(format!("mtp.{norm}.weight"), tensors["model.language_model.norm.weight"].clone());
        }
        let square = &tensors["mtp.layers.0.mlp.up_proj.weight"];
        tensors.insert("mtp.fc.weight".into(), Tensor { shape: vec![32, 64], data: square.data.repeat(2), ..*square });
    });
    model
}

#[tokio::test]
async fn drafts_from_a_head_or_a_model_that_does_not_see_change_no_score() {
    let model = with_mtp_head();
    for config in with_drafts(model.path(), &in_f32()) {
        let engine = Engine::start(cpu(), model.path(), &config).unwrap();
        assert!(largest(&errors(&engine, "qwen3_5").await) < 0.002);
        let [request, ..] = requests("qwen3_5");
        assert!(Outcome::of(&engine, request).await.unwrap().metrics.drafts.totals().0 > 0);
    }
}

/// The same request, with one byte of its last image changed.
fn retouched(mut request: Request) -> Request {
    let image = request.images.last_mut().unwrap();
    let mut rgb = image.pixels.rgb().to_vec();
    rgb[0] ^= 0x80;
    let pixels = Pixels::new(image.pixels.width(), image.pixels.height(), rgb, image.pixels.normalization());
    image.pixels = Arc::new(pixels.unwrap());
    request
}

#[tokio::test]
async fn the_prefix_cache_goes_by_the_pixels_also_after_a_restart() {
    let disk = TempDir::new().unwrap();
    let config = updated!(EngineConfig { disk_cache: Some(DiskCache::new(disk.path(), 1 << 30)), ..in_f32() });
    // Its images begin at the tokens 54 and 184, and it has 260.
    let [_, request, _] = requests("qwen3_vl");
    let salted = updated!(Request { cache_salt: Some("another tenant".into()), ..request.clone() });
    let runs = [
        vec![(request.clone(), 0, 2), (request.clone(), 256, 2), (retouched(request.clone()), 160, 3), (salted, 0, 5)],
        vec![(request.clone(), 256, 0), (retouched(request), 256, 0)],
    ];
    for run in runs {
        let engine = Engine::start(cpu(), &folder("qwen3_vl"), &config).unwrap();
        for (request, cached_tokens, encoded_images) in run {
            let outcome = Outcome::of(&engine, request).await.unwrap();
            assert_eq!(
                (outcome.metrics.cached_tokens, engine.status().encoded_images),
                (cached_tokens, encoded_images)
            );
        }
        engine.shut_down();
    }
}

#[tokio::test]
async fn an_image_is_encoded_over_many_turns_of_the_engine_with_the_same_result() {
    // With no time to spend, the encoder does its smallest piece between one step and the next.
    let no_time = Some(Duration::from_nanos(1));
    let config = updated!(EngineConfig { step_time: no_time, streaming_step_time: no_time, ..in_f32() });
    let engine = Engine::start(cpu(), &folder("gemma4"), &config).unwrap();
    let [picture, ..] = requests("gemma4");
    let expected = Outcome::of(&Engine::start(cpu(), &folder("gemma4"), &in_f32()).unwrap(), picture.clone()).await;
    let outcome = Outcome::of(&engine, picture).await.unwrap();
    assert_eq!(outcome.tokens, expected.unwrap().tokens);
    // The request's own tokens take about ten steps. Any other sequence could have had a token in each of the rest.
    let turns = engine.status().steps;
    assert!(turns > 40, "{turns}");
}

#[tokio::test]
async fn a_small_image_overtakes_a_large_one_and_neither_changes() {
    let [small, ..] = requests("qwen3_vl");
    let normalization = small.images[0].pixels.normalization();
    let rgb = Vec::from_iter((0..160 * 160 * 3).map(|index: u32| (index % 251) as u8));
    let images = vec![Image::new(1..401, Arc::new(Pixels::new(160, 160, rgb, normalization).unwrap()))];
    let large = updated!(Request { images, prompt: vec![5; 402].into(), ..small.clone() });

    let config = updated!(EngineConfig { vision: Some(VisionConfig::new(400)), max_seq_len: Some(512), ..in_f32() });
    let alone = Engine::start(cpu(), &folder("qwen3_vl"), &config).unwrap();
    let no_time = Some(Duration::from_nanos(1));
    let sliced = updated!(EngineConfig { step_time: no_time, streaming_step_time: no_time, ..config });
    let engine = Engine::start(cpu(), &folder("qwen3_vl"), &sliced).unwrap();
    let timed = |request: &Request| updated!(Request { return_perf_metrics: true, ..request.clone() });
    let outcomes = run_together(&engine, &[timed(&large), timed(&small)]).await;

    let last_step = |outcome: &Outcome| outcome.metrics.perf.as_ref().unwrap().steps.last().unwrap().iteration;
    assert!(2 * last_step(&outcomes[1]) < last_step(&outcomes[0]));
    for (outcome, request) in outcomes.iter().zip([large, small]) {
        assert_eq!(outcome.tokens, Outcome::of(&alone, request).await.unwrap().tokens);
    }
}

/// Qwen's own FP8 checkpoints have both the codes and the scales of their experts transposed.
#[tokio::test]
async fn transposed_experts_in_fp8_give_what_the_same_experts_give_untransposed() {
    const BLOCK: usize = 16;
    let tokens = async |is_transposed: bool| {
        let model = Folder::of("vision/qwen3_vl_moe");
        let scheme =
            json!({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]});
        model.set("config.json", json!({"quantization_config": scheme}));
        // `[expert][row][column]` or `[expert][column][row]`, with a number that follows from each element's place.
        let stacked = |[rows, columns]: [usize; 2]| {
            let shape = if is_transposed { [3, columns, rows] } else { [3, rows, columns] };
            let number = move |index: usize| {
                let [outer, inner] = [index / shape[2] % shape[1], index % shape[2]];
                let [row, column] = if is_transposed { [inner, outer] } else { [outer, inner] };
                fastrand::Rng::with_seed((index / (rows * columns) * 1_000_000 + row * 1000 + column) as u64).u8(..)
            };
            (shape.to_vec(), (0..3 * rows * columns).map(number))
        };
        model.edit_weights(|tensors| {
            for name in tensors.clone().into_keys().filter(|name| name.contains(".experts.")) {
                let sides = if name.ends_with("gate_up_proj") { [128, 32] } else { [32, 64] };
                let (shape, numbers) = stacked(sides);
                let data = numbers.map(|code| code & 0xbf).collect();
                tensors.insert(name.clone(), Tensor { dtype: safetensors::Dtype::F8_E4M3, shape, data });
                let (shape, numbers) = stacked(sides.map(|side| side / BLOCK));
                let data = numbers.flat_map(|number| (f32::from(number) / 500.0).to_le_bytes()).collect();
                tensors.insert(format!("{name}_scale_inv"), Tensor { dtype: safetensors::Dtype::F32, shape, data });
            }
        });
        let [request, ..] = requests("qwen3_vl_moe");
        Outcome::of(&Engine::start(cpu(), model.path(), &in_f32()).unwrap(), request).await.unwrap().tokens
    };
    assert_eq!(tokens(true).await, tokens(false).await);
}

#[tokio::test]
async fn exported_kv_with_images_continues_in_another_engine_that_encodes_none_of_them() {
    for model in ["qwen3_5", "gemma3"] {
        let engine = || Engine::start(cpu(), &folder(model), &in_f32()).unwrap();
        let [_, mut request, _] = requests(model);
        // Whole blocks must cover the last image.
        request.prompt = [&request.prompt[..], &[5; 15]].concat().into();
        let expected = Outcome::of(&engine(), updated!(Request { export_kv: true, ..request.clone() })).await.unwrap();
        let importer = engine();
        let outcome = Outcome::of(&importer, updated!(Request { imported_kv: expected.kv.unwrap(), ..request })).await;
        assert_eq!((outcome.unwrap().tokens, importer.status().encoded_images), (expected.tokens, 0), "{model}");
    }
}

#[tokio::test]
async fn an_adapter_applies_to_a_prompt_with_images_and_shares_the_encoders_work() {
    let engine = Engine::start(cpu(), &folder("qwen3_5"), &with_vision(with_lora(in_f32()))).unwrap();
    let adapter = Some(engine.load_adapter(&tiny_model("adapters/qwen3_5")).unwrap());
    let [request, ..] = requests("qwen3_5");
    let plain = Outcome::of(&engine, request.clone()).await.unwrap();
    let adapted = Outcome::of(&engine, updated!(Request { adapter, ..request })).await.unwrap();
    assert_ne!(adapted.tokens, plain.tokens);
    assert_eq!((adapted.metrics.cached_tokens, engine.status().encoded_images), (0, 1));
}

#[tokio::test]
async fn an_image_that_does_not_fit_its_tokens_is_refused() {
    let engine = Engine::start(cpu(), &folder("qwen3_vl"), &in_f32()).unwrap();
    let [request, ..] = requests("qwen3_vl");
    let Image { tokens, pixels, .. } = request.images[0].clone();
    let blank =
        |side: usize| Arc::new(Pixels::new(side, side, vec![0; side * side * 3], pixels.normalization()).unwrap());
    for (images, cause) in [
        (vec![Image::new(tokens.start..tokens.end + 1, pixels.clone())], "the prompt gives it 55"),
        (vec![Image::new(70..70 + tokens.len(), pixels.clone())], "must be in the prompt"),
        (vec![request.images[0].clone(); 2], "after those of the image before it"),
        (vec![Image::new(tokens.clone(), blank(33))], "must be a multiple of"),
        (vec![Image::new(tokens.clone(), blank(1024))], "the most is 70"),
    ] {
        let refusal = engine.generate(updated!(Request { images, ..request.clone() })).await.err().unwrap();
        assert!(matches!(&refusal, Refusal::UnfitImage(text) if text.contains(cause)), "{refusal}");
    }
}

#[tokio::test]
async fn a_model_whose_encoder_cannot_run_still_reads_text() {
    let damaged = Folder::of("vision/gemma3");
    damaged.edit_weights(|tensors| tensors.retain(|name, _| !name.contains("post_layernorm")));
    let engines = [
        ("gemma3", Engine::start(cpu(), damaged.path(), &in_f32())),
        ("idefics3", Engine::start(OutsideDevice::new(|| {}), &folder("idefics3"), &in_f32())),
    ];
    for (model, engine) in engines {
        let engine = engine.unwrap();
        let [picture, _, text] = requests(model);
        assert_eq!(engine.max_image_tokens(), None);
        assert!(matches!(engine.generate(picture).await, Err(Refusal::UnfitImage(_))));
        assert_eq!(json!(Outcome::of(&engine, text).await.unwrap().ids()), expected(model)["cases"][2]["greedy_ids"]);
    }
}
