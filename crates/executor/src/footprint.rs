//! How much memory a model will take, from its config and the headers of its weights.

use std::path::Path;

use hilt_kernels::{Dtype, Quantization};

use crate::model::spec::CacheSpec;
use crate::model::{self, LoadError, ModelSpec, PoolingModel, Shard, VisionSpec};
use crate::pooling::step_limits;
use crate::{EngineConfig, LoraConfig, StartError, Task};

/// An estimate of a model's memory, made without reading its weights. It errs on the high side for a GPU, whose activations are
/// narrower. With several ranks it is of all of them together, and counts a weight once even if several have a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// The bytes of its weights and its activations.
    pub fixed: usize,
    /// Those of them that are on the first rank, which also has any draft model and vision encoder.
    pub fixed_on_first_rank: usize,
    /// The bytes of KV that a token takes. It is 0 for a model that keeps none between steps.
    pub kv_per_token: usize,
    /// The longest sequence that it will take, unless its KV pool is smaller.
    pub context: usize,
}

impl Footprint {
    /// That of the model in a folder or a GGUF file, with any draft model, Eagle3 head, vision encoder or slots for adapters that `config` asks for.
    pub fn of(path: &Path, config: &EngineConfig) -> Result<Self, StartError> {
        if Task::of(path, config.task)? != Task::Generate {
            let model = PoolingModel::read(path, config.task)?;
            let limits = step_limits(&model, config)?;
            let weights = model.weight_bytes(config.quantization)?;
            let fixed = weights + activation_bytes(limits.rows, limits.hidden, model.intermediate());
            return Ok(Self { fixed, fixed_on_first_rank: fixed, kv_per_token: 0, context: limits.context });
        }
        let (spec, checkpoint) = model::open(path)?;
        let mut fixed = checkpoint.loaded_bytes(config.quantization);
        let shard = config.first_shard();
        if shard != Shard::default() {
            config.validate()?;
            shard.check(&spec).map_err(StartError::Config)?;
        }
        let rows = config.max_num_tokens.min(EngineConfig::MAX_STEP_TOKENS);
        fixed += config.tp_size * activation_bytes(rows, spec.hidden, spec.nominal_intermediate / config.tp_size);
        let mut undivided = 0;
        if let Some(draft) = &config.draft_model {
            undivided += model::open(&draft.path)?.1.loaded_bytes(draft.quantization);
        }
        if let Some(folder) = config.draft_head.as_ref().and_then(|head| head.eagle3_path.as_ref()) {
            fixed += weight_bytes_in(folder, config.quantization)?;
        }
        // An encoder that cannot be read is not loaded either.
        if let Some(Ok(Some((vision, weights)))) = config.vision.map(|_| VisionSpec::open(path, &spec)) {
            undivided +=
                weights.loaded_bytes(Quantization::None) + vision.activation_bytes(config.max_image_tokens(&spec));
        }
        fixed += config.lora.map_or(0, |lora| config.max_adapters() * adapter_bytes(&spec, lora));
        let context = config.max_seq_len.map_or(spec.context, |len| len.min(spec.context));
        Ok(Self {
            fixed: fixed + undivided,
            fixed_on_first_rank: fixed / config.tp_size + undivided,
            kv_per_token: config.tp_size * kv_per_token(&shard.with_own_heads(&spec), config),
            context,
        })
    }
}

fn weight_bytes_in(folder: &Path, quantization: Quantization) -> Result<usize, LoadError> {
    Ok(model::Checkpoint::in_folder(folder)?.loaded_bytes(quantization))
}

/// A layer has about eight buffers as wide as the residual stream, and two as wide as its MLP.
pub(crate) fn activation_bytes(rows: usize, hidden: usize, intermediate: usize) -> usize {
    rows.saturating_mul((8 * hidden + 2 * intermediate) * Dtype::F32.size())
}

/// What an adapter of the highest rank takes in 16 bits. A rank has a number for each input and each output of a
/// module, and a layer has four modules in its attention and three in its MLP.
fn adapter_bytes(spec: &ModelSpec, lora: LoraConfig) -> usize {
    let per_rank = spec.layers.len() * (4 * 2 * spec.hidden + 3 * (spec.hidden + spec.nominal_intermediate));
    per_rank * Dtype::F16.size() * lora.max_rank.min(LoraConfig::MAX_RANK)
}

fn kv_per_token(spec: &ModelSpec, config: &EngineConfig) -> usize {
    spec.kv_caches().map(|(_, cache)| layer_kv_per_token(cache, config)).sum()
}

pub(crate) fn layer_kv_per_token(cache: CacheSpec, config: &EngineConfig) -> usize {
    let has_bytes = config.kv_fp8 || config.kv_integers == Some(hilt_kernels::KvIntegers::Int8);
    let element_bytes = if has_bytes { 1 } else { config.kv_dtype.size() };
    // Latent attention keeps one vector, which is both the key and the value.
    let vectors = if cache.latent.is_some() { 1 } else { 2 };
    // Integers have a scale for each head. A latent is kept in f16 in place of 16-bit integers.
    let has_scales = config.kv_integers.is_some() && (has_bytes || cache.latent.is_none());
    let scale_bytes = if has_scales { size_of::<f32>() } else { 0 };
    vectors * cache.heads.kv * (cache.heads.dim * element_bytes + scale_bytes)
}
