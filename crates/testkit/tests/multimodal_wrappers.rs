//! A decoder that is saved beside a vision encoder is served as text.

use hilt_testkit::{TestServer, tiny_model};
use serde_json::json;

use crate::command_line::{launch, serve};
use crate::support::{CHAT, Folder, chat, errors, largest, prompt_logprobs, with};

const VISION_TENSORS: [&str; 2] = ["vision_tower.ln_pre.weight", "model.multi_modal_projector.norm.weight"];

/// A copy of a tiny model as the decoder of a `mistral3`, with each of its tensors renamed.
pub(crate) fn wrapped(model: &str, rename: impl Fn(&str) -> String) -> Folder {
    let folder = Folder::of(model);
    folder.edit("config.json", |config| {
        let mut decoder = with(config.take(), json!({"model_type": "mistral"}));
        let quantization = decoder["quantization_config"].take();
        *config = json!({"model_type": "mistral3", "text_config": decoder, "quantization_config": quantization});
    });
    folder.edit_weights(|tensors| {
        let norm = tensors["model.norm.weight"].clone();
        *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (rename(&name), tensor)).collect();
        tensors.extend(VISION_TENSORS.map(|name| (name.into(), norm.clone())));
    });
    folder
}

pub(crate) fn as_on_the_hub(name: &str) -> String {
    format!("language_model.{name}")
}

#[tokio::test]
async fn either_place_for_the_decoder_gives_the_same_model() {
    let in_memory = |name: &str| name.replacen("model.", "model.language_model.", 1);
    for folder in [wrapped("mistral", as_on_the_hub), wrapped("mistral", in_memory)] {
        let error = largest(&errors(&folder.serve(&["--kv-cache-dtype", "f32"]).await, "mistral").await);
        assert!(error < 0.001, "{error}");
    }
}

#[tokio::test]
async fn a_quantized_decoder_gives_the_scores_that_it_does_alone() {
    let tokenizer = tiny_model("quantized/tokenizer");
    let args = ["--tokenizer", tokenizer.to_str().unwrap()];
    for model in ["quantized/ct_mixed", "quantized/gptq_desc_act"] {
        let nested = wrapped(model, as_on_the_hub);
        nested.edit("config.json", |config| {
            config["text_config"]["quantization_config"] = config["quantization_config"].take();
        });
        let mut scores = Vec::new();
        for folder in [Folder::of(model), wrapped(model, as_on_the_hub), nested] {
            scores.push(prompt_logprobs(&folder.serve(&args).await, &json!("Wrapped, or not")).await);
        }
        assert!(scores.iter().all(|each| *each == scores[0]), "{model}: {scores:?}");
    }
}

#[test]
fn only_the_decoders_spare_tensors_get_a_warning() {
    let folder = wrapped("mistral", as_on_the_hub);
    let log = || launch(&mut serve(&[folder.arg(), "--backend", "cpu"])).unwrap().log();
    assert!(!log().contains("no place for"));
    folder.edit("config.json", |config| config["text_config"]["num_hidden_layers"] = 1.into());
    assert!(log().contains("such as `language_model.model.layers.1."));
}

#[tokio::test]
async fn a_reply_ends_at_the_decoders_eos_token() {
    let folder = wrapped("mistral", as_on_the_hub);
    folder.edit("config.json", |config| config["text_config"]["eos_token_id"] = 7.into());
    let (server, fake) = TestServer::fake(&[folder.arg()]).await;
    server.ok(CHAT, &chat(json!({"max_tokens": 1}))).await;
    assert!(fake.requests().pop().unwrap().stop_tokens.contains(&7));
}
