//! The tiny checkpoints that are kept outside the repository, against what `transformers` computes in float32.
//!
//! `HILT_MODEL_FAMILIES` names the folder that has them. Each is laid out as those in `models/` are.

use std::path::PathBuf;

use hilt_executor::kernels::Isa;
use hilt_testkit::TestServer;

use crate::accuracy::assert_greedy_decoding_matches;
use crate::command_line::{launch, serve};
use crate::support::{errors_against, largest};

const FAMILIES: [&str; 21] = [
    "smollm3",
    "mixtral",
    "mistral3",
    "ministral3",
    "phi3",
    "gemma3_text",
    "gemma3",
    "gemma4_text",
    "gemma4_moe",
    "gemma4_edge",
    "glm4_moe",
    "minimax_m2",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
    "nemotron_h",
    "granitemoehybrid",
    "lfm2",
    "lfm2_moe",
    "deepseek_v3",
    "glm4_moe_lite",
];

pub(crate) fn folders() -> [PathBuf; FAMILIES.len()] {
    let root = PathBuf::from(std::env::var_os("HILT_MODEL_FAMILIES").expect("HILT_MODEL_FAMILIES is not set"));
    FAMILIES.map(|family| root.join(family))
}

#[tokio::test]
#[ignore = "needs HILT_MODEL_FAMILIES"]
async fn every_token_matches_with_f32_kv_on_every_instruction_set() {
    for folder in folders() {
        for isa in Isa::available() {
            let args = ["--kv-cache-dtype", "f32", "--cpu-kernels", isa.name()];
            let server = TestServer::cpu(&folder, &args).await.unwrap();
            let error = largest(&errors_against(&server, &folder).await);
            println!("{} on {}: largest error {error:.6}", folder.display(), isa.name());
            assert!(error < 0.002);
        }
    }
}

#[tokio::test]
#[ignore = "needs HILT_MODEL_FAMILIES"]
async fn greedy_decoding_matches() {
    for folder in folders() {
        assert_greedy_decoding_matches(&folder).await;
    }
}

#[test]
#[ignore = "needs HILT_MODEL_FAMILIES"]
fn the_tensors_that_text_has_no_use_for_get_no_warning() {
    for folder in folders() {
        let log = launch(&mut serve(&[folder.to_str().unwrap(), "--backend", "cpu"])).unwrap().log();
        assert!(!log.contains("no place for"), "{log}");
    }
}
