//! The public summary of a model's shape.

use std::path::Path;

use hilt_kernels::{Heads, Routing};
use serde_json::{Map, Value};

use super::checkpoint::check_scheme;
use super::spec::{AttentionSpec, DenseSpec, ExpertsSpec, LayerSpec, MixerSpec, MlpSpec, ModelSpec};
use super::{families, gguf_config};
use crate::files::{LoadError, read_json};
use crate::gguf::{Gguf, is_gguf};

/// The shape of a decoder.
///
/// Its fields may be changed to describe another model for
/// [`Engine::with_random_weights`](crate::Engine::with_random_weights).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelConfig {
    /// Decoder layers.
    pub layers: Vec<LayerConfig>,
    /// The residual stream's width.
    pub hidden: usize,
    /// The width of a dense feed-forward layer.
    pub intermediate: usize,
    /// The shape of a layer of experts, if the model has any.
    pub experts: Option<ExpertsConfig>,
    /// The attention heads of the first layer that has any. Latent attention has one KV head, as wide as its cache.
    pub heads: Heads,
    /// The number of logits, which may be more than the tokenizer has tokens.
    pub vocab: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    /// The whole description, as it was read.
    original: ModelSpec,
}

/// What differs between layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerConfig {
    /// How many positions a token sees, if not all.
    pub window: Option<usize>,
    /// Whether its feed-forward layer is a mixture of experts.
    pub has_experts: bool,
}

/// The shape of a mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExpertsConfig {
    /// Experts in a layer.
    pub count: usize,
    /// An expert's width.
    pub intermediate: usize,
    /// How they are chosen.
    pub routing: Routing,
}

impl PartialEq for ModelConfig {
    /// Two configs are equal if they describe the same model, whatever they were read from.
    fn eq(&self, other: &Self) -> bool {
        self.experts == other.experts && self.spec() == other.spec()
    }
}

impl ModelConfig {
    /// Reads the `config.json` in `folder`, whose absent keys take the defaults of `transformers`. A quantization that
    /// Hilt cannot compute is refused. `folder` may also be a GGUF file.
    pub fn read(folder: &Path) -> Result<Self, LoadError> {
        if is_gguf(folder) {
            let (spec, _) = gguf_config::read(&Gguf::open(folder)?)?;
            return Ok(Self::summarize(spec));
        }
        let file = &folder.join("config.json");
        let config = Self::from_json(read_json(file)?).map_err(|cause| LoadError::new(file, cause))?;
        check_scheme(folder)?;
        Ok(config)
    }

    pub(crate) fn from_json(keys: Map<String, Value>) -> Result<Self, String> {
        families::read(keys).map(Self::summarize)
    }

    fn summarize(spec: ModelSpec) -> Self {
        let summarize =
            |layer: &LayerSpec| LayerConfig { window: layer.window(), has_experts: layer.mlp.experts().is_some() };
        Self {
            layers: spec.layers.iter().map(summarize).collect(),
            hidden: spec.hidden,
            intermediate: spec.nominal_intermediate,
            experts: spec.first_experts().map(|ExpertsSpec { count, expert, routing, .. }| ExpertsConfig {
                count,
                intermediate: expert.intermediate,
                routing,
            }),
            heads: spec.first_cache().heads,
            vocab: spec.vocab,
            context: spec.context,
            original: spec,
        }
    }

    /// The description that was read.
    pub(crate) fn into_original(self) -> ModelSpec {
        self.original
    }

    /// The description that was read, with any changes that have been made to the public fields since.
    pub(crate) fn spec(&self) -> ModelSpec {
        // Layers that were added repeat the pattern of those that were read.
        let originals = self.original.layers.iter().cycle();
        let layers = self.layers.iter().zip(originals).map(|(&layer, original)| self.layer_spec(layer, original));
        let Self { hidden, intermediate: nominal_intermediate, vocab, context, .. } = *self;
        ModelSpec { hidden, nominal_intermediate, vocab, context, layers: layers.collect(), ..self.original.clone() }
    }

    fn layer_spec(&self, layer: LayerConfig, original: &LayerSpec) -> LayerSpec {
        let mixer = match &original.mixer {
            MixerSpec::Attention(attention) => MixerSpec::Attention(self.attention_spec(layer, attention)),
            other => other.clone(),
        };
        LayerSpec { mixer, mlp: self.mlp_spec(layer, original.mlp), ..*original }
    }

    fn attention_spec(&self, layer: LayerConfig, original: &AttentionSpec) -> AttentionSpec {
        let mut attention = AttentionSpec { window: layer.window, ..original.clone() };
        if original.heads != self.original.first_cache().heads {
            return attention;
        }
        attention.heads = self.heads;
        if let Some(rope) = &mut attention.rope {
            // Rotate the same fraction of each head as in the original.
            let pairs = (rope.frequencies.len() * self.heads.dim / original.heads.dim).max(1);
            let long_frequencies = rope.long.as_mut().map(|long| &mut long.frequencies);
            for frequencies in long_frequencies.into_iter().chain([&mut rope.frequencies]) {
                *frequencies = frequencies.iter().copied().cycle().take(pairs).collect();
            }
        }
        attention
    }

    fn mlp_spec(&self, layer: LayerConfig, original: MlpSpec) -> MlpSpec {
        let dense = match original {
            MlpSpec::None => return MlpSpec::None,
            // A layer that is wider than the model's nominal width stays as many times wider.
            MlpSpec::Dense(dense) | MlpSpec::DenseAndExperts(dense, _) => {
                let times = dense.intermediate / self.original.nominal_intermediate;
                DenseSpec { intermediate: times * self.intermediate, ..dense }
            }
            MlpSpec::Experts(experts) => DenseSpec { intermediate: self.intermediate, ..experts.expert },
        };
        let Some(ExpertsConfig { count, intermediate, routing }) = self.experts.filter(|_| layer.has_experts) else {
            return MlpSpec::Dense(dense);
        };
        let expert = DenseSpec { intermediate, ..dense };
        let experts = match self.original.first_experts() {
            Some(original) => ExpertsSpec { count, expert, routing, ..original },
            None => ExpertsSpec::new(count, expert, routing),
        };
        match original {
            MlpSpec::DenseAndExperts(..) => MlpSpec::DenseAndExperts(dense, experts),
            MlpSpec::None | MlpSpec::Dense(_) | MlpSpec::Experts(_) => MlpSpec::Experts(experts),
        }
    }
}
