//! LoRA adapters: the kernels against the reference, and the engine against `peft`.

use hilt_executor::kernels::check;
use hilt_executor::{Engine, EngineConfig, LoraConfig};
use hilt_testkit::{tiny_model, updated};

use super::{OUTSIDE_FAMILY_TOLERANCE, errors_of_generated_tokens, gpu};
use crate::lora::engine::{FOR_LLAMA, errors_on, with_adapters, with_lora};
use crate::outside_device::cpu;
use crate::overlap::run_together;
use crate::sliding_windows::scored;
use crate::support::{mean, prompt};

fn config() -> EngineConfig {
    with_lora(updated!(EngineConfig { max_batch_size: 6, max_num_tokens: 60, ..EngineConfig::for_gpu() }))
}

#[test]
fn the_kernels_match_the_reference() {
    let mut findings = check::mixed_adapters(&mut gpu()).unwrap();
    findings.extend(check::adapters(&mut gpu(), [600, 300], &[(40, Some(0)), (1, Some(1)), (17, None)]).unwrap());
    assert_eq!(findings.len(), 9);
    for finding in findings {
        finding.check().unwrap();
    }
}

#[tokio::test]
async fn adapters_are_within_the_bf16_tolerance() {
    for name in ["all_linear", "patterns", "qwen2_dora", "phi3", "qwen3_next", "awq_dora", "ct_fp8_channel"] {
        let error = mean(&errors_on(gpu(), &config(), name).await);
        println!("{name}: mean error {error:.4}");
        assert!(error < OUTSIDE_FAMILY_TOLERANCE, "{name}: {error}");
    }
}

/// A graph that was captured with one adapter in a slot is replayed with another there.
#[tokio::test]
async fn adapters_that_share_steps_and_slots_give_the_scores_of_the_cpu_with_graphs_on_and_off() {
    let lora = Some(updated!(LoraConfig { max_loras: 2, ..LoraConfig::default() }));
    let requests = Vec::from_iter((0..6).map(|seed| scored(prompt(seed, 9), 8)));
    let exact = Engine::start(cpu(), &tiny_model("llama3"), &with_lora(EngineConfig::default()));
    let exact = exact.unwrap();
    for (largest, overlap) in [(0, false), (usize::MAX, true)] {
        let config = updated!(EngineConfig { lora, overlap, ..config() });
        let engine = Engine::start(gpu().with_max_graph_batch(largest), &tiny_model("llama3"), &config).unwrap();
        let outcomes = run_together(&engine, &with_adapters(&engine, &FOR_LLAMA, requests.clone())).await;
        for (request, outcome) in with_adapters(&exact, &FOR_LLAMA, requests.clone()).into_iter().zip(outcomes) {
            let error = mean(&errors_of_generated_tokens(&exact, &request, &outcome).await);
            assert!(error < OUTSIDE_FAMILY_TOLERANCE, "{:?}: {error}", request.adapter);
        }
    }
}
