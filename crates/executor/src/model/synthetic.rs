//! Whole models with random weights and no files, to check a device where there is no model to be had.

use std::hash::{DefaultHasher, Hash, Hasher};

use fastrand::Rng;
use hilt_kernels::check::Finding;
use hilt_kernels::{
    Batch, Device, Dtype, Input, KvLayout, Pick, Quantization, Reference, Select, Sequence, StepLimits,
};
use serde_json::{Value, json};

use super::{Checkpoint, Decoder, ModelConfig, Workspace};
use crate::StartError;

/// A prompt, and then single tokens.
const STEPS: [usize; 5] = [100, 1, 1, 1, 1];
const TOKENS: usize = 104;

/// For each model, the mean error of its tokens' logprobs against the reference in f32.
pub(crate) fn check_synthetic_models<D: Device>(device: &mut D, kv: Dtype) -> Result<Vec<Finding>, StartError> {
    let families = [
        json!({"model_type": "llama", "head_dim": 64}),
        json!({"model_type": "qwen3_moe", "head_dim": 128, "num_experts": 5, "moe_intermediate_size": 48}),
        json!({"model_type": "gpt_oss", "num_local_experts": 5, "sliding_window": 20, "quantization_config": {"quant_method": "mxfp4"}}),
    ];
    let shared = json!({
        "num_hidden_layers": 2, "hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 4,
        "num_key_value_heads": 2, "vocab_size": 300, "num_experts_per_tok": 2,
    });
    let check = |family: Value| {
        let keys = [&shared, &family].into_iter().filter_map(Value::as_object).flatten();
        let config = ModelConfig::from_json(keys.map(|(key, value)| (key.clone(), value.clone())).collect())
            .map_err(StartError::Config)?;
        let (got, expected) =
            (logprobs(device, &config, kv)?, logprobs(&mut Reference::default(), &config, Dtype::F32)?);
        Ok(Finding {
            name: format!("a whole {} model", family["model_type"].as_str().unwrap_or_default()),
            error: got.iter().zip(&expected).map(|(got, expected)| (got - expected).abs()).sum::<f32>() / TOKENS as f32,
            // Rounding can change which expert a token goes to, so single tokens are not bounded.
            tolerance: if device.precision() == Dtype::F32 { 0.01 } else { 0.1 },
        })
    };
    families.into_iter().map(check).collect()
}

fn logprobs<D: Device>(device: &mut D, config: &ModelConfig, dtype: Dtype) -> Result<Vec<f32>, StartError> {
    let ModelConfig { heads, hidden, vocab, .. } = *config;
    let decoder = Decoder::load(device, config, &Checkpoint::synthetic(1.0), Quantization::None)?;
    let mut workspace = Workspace::new(
        device,
        config,
        StepLimits { rows: TOKENS, sequences: 1, context: TOKENS, heads, hidden, vocab },
    )?;
    let mut kv =
        device.alloc_kv(KvLayout { layers: config.layers.len(), heads, blocks: 2, tokens_per_block: 64, dtype })?;

    let (token, mut scores) = (|position: usize| Rng::with_seed(position as u64).u32(..vocab as u32), Vec::new());
    for len in STEPS {
        let start = scores.len();
        let batch = Batch {
            tokens: (start..start + len).map(|position| Input::Token(token(position))).collect(),
            sequences: vec![Sequence { start, len, blocks: vec![1, 0] }],
            picks: (0..len)
                .map(|row| Pick { row, select: Select::Given(token(start + row + 1)), logprobs: Some(0) })
                .collect(),
        };
        decoder.forward(device, batch, &mut kv, &mut workspace);
        scores.extend(device.wait()?.into_iter().filter_map(|picked| picked?.logprob));
        // A score that is missing is as wrong as can be.
        scores.resize(start + len, f32::INFINITY);
    }
    Ok(scores)
}

/// Values that depend only on the name, and keep activations near 1. A large tensor repeats them.
pub(super) fn values(name: &str, shape: &[usize], largest_embedding: f32) -> (Vec<u8>, safetensors::Dtype) {
    /// A prime, so that rows differ.
    const PERIOD: usize = 131_071;
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    let (mut rng, len) = (Rng::with_seed(hasher.finish()), shape.iter().product::<usize>().min(PERIOD));
    let mut floats = |centre: f32, spread: f32| {
        let values: Vec<f32> = (0..len).map(|_| centre + spread * (2.0 * rng.f32() - 1.0)).collect();
        (Dtype::Bf16.encode(&values), safetensors::Dtype::BF16)
    };
    match name {
        _ if name.ends_with("norm.weight") => floats(1.0, 0.5),
        _ if name.contains("embed_tokens") => floats(0.0, largest_embedding),
        _ if name.ends_with("router.bias") => floats(0.0, 0.05),
        _ if name.ends_with("_blocks") => ((0..len).map(|_| rng.u8(..)).collect(), safetensors::Dtype::U8),
        _ if name.ends_with("_scales") => ((0..len).map(|_| rng.u8(120..123)).collect(), safetensors::Dtype::U8),
        _ => floats(0.0, 2.5 / (shape[shape.len() - 1] as f32).sqrt()),
    }
}
