//! Runs whole models with random weights, to check a device where there is no model to be had.

use fastrand::Rng;
use hilt_kernels::check::Finding;
use hilt_kernels::{
    Batch, Device, Dtype, Input, Operation, Pick, Reference, Select, Sequence, StateSave, StateUpdate, StepLimits,
};
use serde_json::{Map, Value, json};

use crate::engine::{CacheLayout, KvType};
use crate::error::StartError;
use crate::model::{Checkpoint, Decoder, DecoderOptions, ModelConfig, ModelSpec, Step};

/// The tokens of each step: a prompt, and then single tokens.
const STEPS: [usize; 5] = [100, 1, 1, 1, 1];
const TOKENS: usize = 104;
/// Each group of layers has two blocks of this many tokens.
const BLOCK_SIZE: usize = 64;

/// For each model, the mean error of its tokens' logprobs against the reference in f32.
pub(super) fn check_random_models<D: Device>(device: &mut D, kv: Dtype) -> Result<Vec<Finding>, StartError> {
    let families = [
        json!({"model_type": "llama", "head_dim": 64}),
        json!({"model_type": "qwen3_moe", "head_dim": 128, "num_experts": 5, "moe_intermediate_size": 48}),
        json!({"model_type": "gpt_oss", "num_local_experts": 5, "sliding_window": 20, "quantization_config": {"quant_method": "mxfp4"}}),
        json!({"model_type": "glm4_moe", "head_dim": 64, "n_routed_experts": 5, "moe_intermediate_size": 48}),
        json!({
            "model_type": "gemma4_text", "num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1,
            "head_dim": 32, "global_head_dim": 64, "sliding_window": 20, "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
            "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 300, "final_logit_softcapping": 5,
        }),
        json!({
            "model_type": "qwen3_5_moe_text", "head_dim": 64, "full_attention_interval": 2, "linear_num_key_heads": 1,
            "linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "num_experts": 5,
            "moe_intermediate_size": 48, "shared_expert_intermediate_size": 48,
        }),
        json!({
            "model_type": "nemotron_h", "hybrid_override_pattern": "M*-", "head_dim": 64, "mamba_num_heads": 2,
            "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 32,
        }),
        json!({
            "model_type": "deepseek_v3", "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64,
            "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32,
        }),
    ];
    let shared = json!({
        "num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 4,
        "num_key_value_heads": 2, "vocab_size": 300, "num_experts_per_tok": 2,
    });
    let mut findings = Vec::new();
    for family in &families {
        let keys: Map<_, _> = [&shared, family].into_iter().filter_map(Value::as_object).flat_map(Map::clone).collect();
        let model = ModelConfig::from_json(keys).map_err(StartError::Config)?.into_original();
        if !model.required_operations().into_iter().all(|(operation, _)| device.supports(operation)) {
            continue;
        }
        let name = format!("a whole {} model", family["model_type"].as_str().unwrap_or_default());
        findings.push(compare(device, name, &model, kv)?);
    }
    if device.supports(Operation::KvGroups) {
        findings.push(compare(device, "a model of mixed layers".into(), &ModelSpec::with_mixed_layers(), kv)?);
    }
    Ok(findings)
}

fn compare<D: Device>(device: &mut D, name: String, model: &ModelSpec, kv: Dtype) -> Result<Finding, StartError> {
    let got = logprobs(device, model, kv)?;
    let expected = logprobs(&mut Reference::default(), model, Dtype::F32)?;
    let total_error: f32 = got.iter().zip(&expected).map(|(got, expected)| (got - expected).abs()).sum();
    Ok(Finding {
        name,
        // Rounding can change which expert a token goes to, so single tokens are not bounded.
        error: total_error / TOKENS as f32,
        tolerance: if D::ACTIVATIONS == Dtype::F32 && device.precision() != Dtype::Bf16 { 0.01 } else { 0.1 },
    })
}

/// Scores the same random tokens on any device.
fn logprobs<D: Device>(device: &mut D, model: &ModelSpec, kv_dtype: Dtype) -> Result<Vec<f32>, StartError> {
    let ModelSpec { hidden, vocab, .. } = *model;
    let layout = CacheLayout::new(model, device);
    let kv_type = KvType { floats: kv_dtype, integers: None, is_fp8: false };
    let decoder =
        Decoder::load(device, model, &Checkpoint::random(1.0), DecoderOptions::default(), &layout.places(kv_type))?;
    let heads = model.first_cache().heads;
    let limits = StepLimits { rows: TOKENS, sequences: 1, context: TOKENS, heads, hidden, vocab };
    let mut workspace = decoder.alloc_workspace(device, limits)?;
    let blocks = 2 * layout.group_count();
    let mut kv = layout.alloc(device, blocks, BLOCK_SIZE, kv_type)?;
    let states = layout.states(1);
    if let Some(states) = states {
        device.alloc_states(&mut kv, states)?;
    }

    let token_at = |position: usize| Rng::with_seed(position as u64).u32(..vocab as u32);
    let mut scores = Vec::new();
    for len in STEPS {
        let start = scores.len();
        let score_next = |row| Pick { row, select: Select::Given(token_at(start + row + 1)), logprobs: Some(0) };
        let batch = Batch {
            tokens: (start..start + len).map(|position| Input::Token(token_at(position))).collect(),
            // The block tables run backwards through the pool, to catch a device that ignores them.
            sequences: vec![Sequence { start, len, blocks: (0..blocks as u32).rev().collect() }],
            picks: (0..len).map(score_next).collect(),
        };
        let update = |_| StateUpdate { from: (start > 0).then_some(0), saves: vec![StateSave { rows: len, slot: 0 }] };
        let states = states.map(update).into_iter().collect();
        let step = Step { batch, is_long: vec![false], states, ..Step::default() };
        decoder.forward(device, step, &mut kv, &mut workspace);
        scores.extend(device.wait()?.into_iter().filter_map(|picked| picked?.logprob));
        // A missing score counts as an infinite error.
        scores.resize(start + len, f32::INFINITY);
    }
    Ok(scores)
}
