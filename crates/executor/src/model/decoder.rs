//! The decoder graph. It owns weights only: the cache and the activations are handed to it.

use hilt_kernels::{AttentionOptions, Batch, Device, DeviceError, Expert, Heads, Quantization, StepLimits, Write};

use super::loader::Loader;
use super::{Architecture, Checkpoint, ExpertsConfig, LayerConfig, ModelConfig};
use crate::StartError;

pub(crate) struct Decoder<D: Device> {
    embed_tokens: D::Matrix,
    layers: Vec<Layer<D>>,
    norm: D::Vector,
    /// `None` when tied to the embeddings.
    lm_head: Option<D::Matrix>,
    rope_frequencies: D::Vector,
    rope_scale: f32,
    heads: Heads,
    norm_eps: f32,
}

struct Layer<D: Device> {
    input_layernorm: D::Vector,
    qkv_proj: D::Matrix,
    qk_norm: Option<[D::Vector; 2]>,
    attention: AttentionOptions<D::Vector>,
    o_proj: D::Matrix,
    post_attention_layernorm: D::Vector,
    mlp: Mlp<D>,
}

enum Mlp<D: Device> {
    Dense(Expert<D::Matrix>),
    Mixture { router: D::Matrix, experts: D::Experts },
}

/// The activations of one step, allocated once. Each is `[tokens, width]`.
pub(crate) struct Workspace<D: Device> {
    residual: D::Buffer,
    normed: D::Buffer,
    angles: D::Buffer,
    qkv: D::Buffer,
    attended: D::Buffer,
    gated: D::Buffer,
    expert_scores: D::Buffer,
}

impl<D: Device> Workspace<D> {
    pub(crate) fn new(device: &mut D, config: &ModelConfig, limits: StepLimits) -> Result<Self, DeviceError> {
        let (heads, tokens) = (config.heads, limits.rows);
        device.reserve(limits)?;
        Ok(Self {
            residual: device.alloc_buffer(tokens, config.hidden)?,
            normed: device.alloc_buffer(tokens, config.hidden)?,
            angles: device.alloc_buffer(tokens, heads.dim)?,
            qkv: device.alloc_buffer(tokens, heads.qkv_width())?,
            attended: device.alloc_buffer(tokens, heads.query * heads.dim)?,
            gated: device.alloc_buffer(tokens, config.intermediate)?,
            expert_scores: device.alloc_buffer(tokens, config.experts.map_or(1, |experts| experts.count))?,
        })
    }
}

impl<D: Device> Decoder<D> {
    /// Submits one step. Its picks come from [`Device::wait`].
    pub(crate) fn forward(&self, device: &mut D, batch: Batch, kv: &mut D::KvCache, workspace: &mut Workspace<D>) {
        let Workspace { residual, normed, angles, qkv, attended, gated, expert_scores } = workspace;
        let has_picks = !batch.picks.is_empty();
        device.begin(batch);
        device.embed(&self.embed_tokens, residual);
        device.rope_angles(&self.rope_frequencies, self.rope_scale, angles);
        for (index, layer) in self.layers.iter().enumerate() {
            device.rms_norm(residual, &layer.input_layernorm, self.norm_eps, normed);
            device.linear(normed, &layer.qkv_proj, Write::Replace, qkv);
            if let Some(weights) = &layer.qk_norm {
                device.qk_norm(qkv, self.heads, weights, self.norm_eps);
            }
            device.rope_and_store(qkv, angles, kv, index);
            // Of a row that is not picked from, all that is wanted of the last layer is its keys and values.
            if index + 1 == self.layers.len() {
                if !has_picks {
                    break;
                }
                device.keep_picked_rows(&mut [residual, qkv]);
            }
            device.attention(qkv, kv, index, &layer.attention, attended);
            device.linear(attended, &layer.o_proj, Write::Add, residual);

            device.rms_norm(residual, &layer.post_attention_layernorm, self.norm_eps, normed);
            match &layer.mlp {
                Mlp::Dense(Expert { gate_up, down }) => {
                    device.linear(normed, gate_up, Write::Replace, gated);
                    device.linear(gated, down, Write::Add, residual);
                }
                Mlp::Mixture { router, experts } => {
                    device.linear(normed, router, Write::Replace, expert_scores);
                    device.mix_experts(normed, expert_scores, experts, residual);
                }
            }
        }
        device.rms_norm(residual, &self.norm, self.norm_eps, normed);
        device.submit(normed, self.lm_head.as_ref().unwrap_or(&self.embed_tokens));
    }

    pub(crate) fn load(
        device: &mut D,
        config: &ModelConfig,
        checkpoint: &Checkpoint,
        quantization: Quantization,
    ) -> Result<Self, StartError> {
        let rope_frequencies = device.load_vector(&config.rope.frequencies)?;
        let mut loader = Loader { device, checkpoint, prefix: String::new(), quantization };
        // An error in the head reaches the logits directly, so it never has fewer than eight bits.
        let for_tables = if quantization == Quantization::None { quantization } else { Quantization::Int8 };
        let mut table = |name| loader.with(for_tables).linear(&[(name, config.vocab)], config.hidden, false, None);
        let (embeddings, head) = table_names(config, checkpoint)?;
        let decoder = Self {
            embed_tokens: table(embeddings)?,
            lm_head: head.map(table).transpose()?,
            norm: loader.vector("model.norm.weight", config.hidden)?,
            layers: (config.layers.iter().enumerate())
                .map(|(index, &layer)| Layer::load(&mut loader.within(&format!("model.layers.{index}")), config, layer))
                .collect::<Result<_, _>>()?,
            rope_frequencies,
            rope_scale: config.rope.scale,
            heads: config.heads,
            norm_eps: config.norm_eps,
        };
        checkpoint.warn_of_unused_tensors();
        Ok(decoder)
    }
}

/// The modules to read the embeddings and the output head from. A head that is the embeddings has none.
///
/// As in `transformers`, `tie_word_embeddings` lets either one stand in for the other, and never discards a stored one.
fn table_names(
    config: &ModelConfig,
    checkpoint: &Checkpoint,
) -> Result<(&'static str, Option<&'static str>), StartError> {
    const EMBEDDINGS: &str = "model.embed_tokens";
    const HEAD: &str = "lm_head";
    if !config.tied_embeddings {
        return Ok((EMBEDDINGS, Some(HEAD)));
    }
    let [embeddings, head] = [EMBEDDINGS, HEAD].map(|module| format!("{module}.weight"));
    if !checkpoint.has(&head) {
        return Ok((EMBEDDINGS, None));
    }
    if !checkpoint.has(&embeddings) {
        return Ok((HEAD, None));
    }
    if checkpoint.are_identical(&embeddings, &head, &[config.vocab, config.hidden])? {
        return Ok((EMBEDDINGS, None));
    }
    tracing::warn!("tie_word_embeddings is true, but the stored lm_head differs from the embeddings, so it is used");
    Ok((EMBEDDINGS, Some(HEAD)))
}

impl<D: Device> Layer<D> {
    fn load(loader: &mut Loader<'_, D>, config: &ModelConfig, layer: LayerConfig) -> Result<Self, StartError> {
        let ModelConfig { hidden, heads, .. } = *config;
        let (query, kv) = (heads.query * heads.dim, heads.kv * heads.dim);
        let input_layernorm = loader.vector("input_layernorm.weight", hidden)?;
        let post_attention_layernorm = loader.vector("post_attention_layernorm.weight", hidden)?;
        let mlp = match config.experts.filter(|_| layer.has_experts) {
            Some(experts) => load_mixture(&mut loader.within("mlp"), config, experts)?,
            None => Mlp::Dense(load_dense(&mut loader.within("mlp"), config, config.intermediate)?),
        };
        let loader = &mut loader.within("self_attn");
        Ok(Self {
            input_layernorm,
            qkv_proj: loader.linear(
                &[("q_proj", query), ("k_proj", kv), ("v_proj", kv)],
                hidden,
                config.qkv_bias,
                None,
            )?,
            qk_norm: match config.qk_norm {
                true => Some([loader.vector("q_norm.weight", heads.dim)?, loader.vector("k_norm.weight", heads.dim)?]),
                false => None,
            },
            attention: AttentionOptions {
                window: layer.window,
                sinks: config.sinks.then(|| loader.vector("sinks", heads.query)).transpose()?,
            },
            o_proj: loader.linear(&[("o_proj", hidden)], query, config.o_bias, None)?,
            post_attention_layernorm,
            mlp,
        })
    }
}

fn load_dense<D: Device>(
    loader: &mut Loader<'_, D>,
    config: &ModelConfig,
    width: usize,
) -> Result<Expert<D::Matrix>, StartError> {
    let ModelConfig { hidden, mlp_bias, gate, .. } = *config;
    Ok(Expert {
        gate_up: loader.linear(&[("gate_proj", width), ("up_proj", width)], hidden, mlp_bias, Some(gate))?,
        down: loader.linear(&[("down_proj", hidden)], width, mlp_bias, None)?,
    })
}

fn load_mixture<D: Device>(
    loader: &mut Loader<'_, D>,
    config: &ModelConfig,
    shape: ExpertsConfig,
) -> Result<Mlp<D>, StartError> {
    let (hidden, ExpertsConfig { count, intermediate, routing, mxfp4 }) = (config.hidden, shape);
    let is_gpt_oss = config.architecture == Architecture::GptOss;
    // A router is small, and a small error in it changes which experts run.
    let router = loader.with(Quantization::None).linear(
        &[(if is_gpt_oss { "router" } else { "gate" }, count)],
        hidden,
        is_gpt_oss,
        None,
    )?;
    let experts = if is_gpt_oss {
        let gate_ups =
            loader.stacked("experts.gate_up_proj", [count, 2 * intermediate, hidden], mxfp4, Some(config.gate))?;
        let downs = loader.stacked("experts.down_proj", [count, hidden, intermediate], mxfp4, None)?;
        gate_ups.into_iter().zip(downs).map(|(gate_up, down)| Expert { gate_up, down }).collect()
    } else if loader.has("experts.gate_up_proj") {
        // `transformers` 5 holds experts this way, and can save them so. A gate's rows come before those that it scales.
        let gate_ups = loader.fused("experts.gate_up_proj", [count, 2 * intermediate, hidden], Some(config.gate))?;
        let downs = loader.fused("experts.down_proj", [count, hidden, intermediate], None)?;
        gate_ups.into_iter().zip(downs).map(|(gate_up, down)| Expert { gate_up, down }).collect()
    } else {
        let expert = |index| load_dense(&mut loader.within(&format!("experts.{index}")), config, intermediate);
        (0..count).map(expert).collect::<Result<_, _>>()?
    };
    Ok(Mlp::Mixture { router, experts: loader.device.group_experts(experts, routing)? })
}
