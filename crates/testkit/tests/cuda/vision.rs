//! Vision encoders: the kernels against the reference, and the engine against `transformers`.

use hilt_executor::kernels::{Dtype, check};
use hilt_executor::{Engine, EngineConfig};
use hilt_testkit::updated;

use super::gpu;
use crate::images::engine::{MODELS, errors, expected, folder, with_mtp_head, with_vision};
use crate::lora::engine::with_drafts;
use crate::support::mean;

fn config() -> EngineConfig {
    with_vision(updated!(EngineConfig { max_batch_size: 2, max_num_tokens: 100, ..EngineConfig::for_gpu() }))
}

#[test]
fn the_kernels_match_the_reference() {
    for width in [2, 18, 64, 136] {
        let findings = check::vision(&mut gpu(), Dtype::Bf16, width).unwrap();
        assert!(!findings.is_empty());
        for finding in findings {
            finding.check().unwrap_or_else(|error| panic!("width {width}: {error}"));
        }
    }
}

/// The second case takes several steps, and the greedy tokens come from graphs, under overlap.
#[tokio::test]
async fn the_mean_error_is_no_worse_than_that_of_transformers_in_bf16() {
    for model in MODELS {
        let engine = Engine::start(gpu(), &folder(model), &config()).unwrap();
        let error = mean(&errors(&engine, model).await);
        let in_bf16 = expected(model)["bf16_error"]["mean"].as_f64().unwrap();
        println!("{model}: mean error {error:.4}, and {in_bf16} for transformers in bf16");
        assert!(error < in_bf16, "{model}: {error}");
    }
}

#[tokio::test]
async fn so_it_is_with_a_draft_head_or_a_draft_model() {
    let model = with_mtp_head();
    for config in with_drafts(model.path(), &config()) {
        let error = mean(&errors(&Engine::start(gpu(), model.path(), &config).unwrap(), "qwen3_5").await);
        assert!(error < expected("qwen3_5")["bf16_error"]["mean"].as_f64().unwrap(), "{error}");
    }
}
