//! A `config.json` as `transformers` writes it: the keys that most families share, and the Llama-like parts that they
//! describe. A family starts from those parts and changes what differs. One whose config is of another form, such as
//! nested in a `text_config`, can reshape it first.

use std::num::NonZeroU32;

use hilt_kernels::{Gate, Heads, Routing};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::rope::{Rope, RopeKeys};
use super::spec::{AttentionSpec, DenseSpec, LayerSpec, ModelSpec};
use crate::files::json;

/// Far above any model's, and low enough that a list of layers is no danger.
const MAX_LAYERS: usize = 1 << 16;

/// A config whose absent keys have been filled in, and whose shared keys have been checked.
pub(super) struct HfConfig {
    all: Map<String, Value>,
    shared: SharedKeys,
    heads: Heads,
    rope: Rope,
}

#[derive(Deserialize)]
struct SharedKeys {
    num_hidden_layers: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_attention_heads: NonZeroU32,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    vocab_size: NonZeroU32,
    max_position_embeddings: NonZeroU32,
    rms_norm_eps: f32,
    hidden_act: String,
    attention_bias: bool,
    mlp_bias: bool,
    tie_word_embeddings: bool,
    is_causal: bool,
    per_layer_config: Option<Map<String, Value>>,
    sliding_window: Option<u32>,
    use_sliding_window: bool,
    layer_types: Option<Vec<LayerType>>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    #[serde(alias = "attention")]
    FullAttention,
    SlidingAttention,
}

/// A size from a config, as an index.
pub(super) fn size(key: NonZeroU32) -> usize {
    key.get() as usize
}

impl HfConfig {
    /// `defaults` is an object with the values that `transformers` gives this family's absent keys.
    pub(super) fn new(mut all: Map<String, Value>, defaults: Value) -> Result<Self, String> {
        // For these, null means "none" or "work it out". For any other key it is the same as leaving the key out.
        const NULLABLE: [&str; 3] = ["sliding_window", "num_key_value_heads", "head_dim"];
        all.retain(|key, value| !value.is_null() || NULLABLE.contains(&key.as_str()));

        let shared_defaults = json!({
            "hidden_size": 4096,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "rms_norm_eps": 1e-6,
            "hidden_act": "silu",
            "attention_bias": false,
            "mlp_bias": false,
            "tie_word_embeddings": false,
            "is_causal": true,
            "use_sliding_window": false,
            "default_theta": 10_000,
        });
        for defaults in [defaults, shared_defaults] {
            let Value::Object(defaults) = defaults else { unreachable!("defaults are written as objects") };
            for (key, value) in defaults {
                all.entry(key).or_insert(value);
            }
        }

        let shared: SharedKeys = json::from_object(&all)?;
        shared.check()?;
        let heads = shared.heads()?;
        let rope = json::from_object::<RopeKeys>(&all)?.rope(heads.dim)?;
        Ok(Self { all, shared, heads, rope })
    }

    /// Reads the keys that are particular to a family. An error names the key at fault.
    pub(super) fn keys<T: DeserializeOwned>(&self) -> Result<T, String> {
        json::from_object(&self.all)
    }

    pub(super) fn layer_count(&self) -> usize {
        size(self.shared.num_hidden_layers)
    }

    pub(super) fn hidden_size(&self) -> usize {
        size(self.shared.hidden_size)
    }

    pub(super) fn intermediate_size(&self) -> usize {
        size(self.shared.intermediate_size)
    }

    pub(super) fn mlp_bias(&self) -> bool {
        self.shared.mlp_bias
    }

    pub(super) fn use_sliding_window(&self) -> bool {
        self.shared.use_sliding_window
    }

    pub(super) fn sliding_window(&self) -> Option<usize> {
        self.shared.sliding_window.map(|window| window as usize)
    }

    /// Whether `layer_types` gives this layer a sliding window, or `None` if the config has no such list.
    pub(super) fn is_sliding_layer(&self, index: usize) -> Option<bool> {
        let types = self.shared.layer_types.as_ref()?;
        Some(types[index] == LayerType::SlidingAttention)
    }

    /// Llama's attention: full, with rope, and with biases if `attention_bias` says so.
    pub(super) fn attention(&self) -> AttentionSpec {
        AttentionSpec {
            heads: self.heads,
            rope: Some(self.rope.clone()),
            window: None,
            qkv_bias: self.shared.attention_bias,
            o_bias: self.shared.attention_bias,
            qk_norm: false,
            sinks: false,
        }
    }

    /// Llama's MLP, without biases.
    pub(super) fn dense_mlp(&self) -> Result<DenseSpec, String> {
        let activation = &self.shared.hidden_act;
        let gate = match activation.to_ascii_lowercase().as_str() {
            "silu" | "swish" => Gate::SwiGlu,
            _ => return Err(format!("the hidden_act `{activation}` is not supported; supported: silu")),
        };
        Ok(DenseSpec { intermediate: self.intermediate_size(), gate, has_bias: false })
    }

    /// The whole model, with `layer(index)` as each of its layers.
    pub(super) fn model(&self, layer: impl Fn(usize) -> LayerSpec) -> ModelSpec {
        ModelSpec {
            hidden: self.hidden_size(),
            nominal_intermediate: self.intermediate_size(),
            vocab: size(self.shared.vocab_size),
            context: size(self.shared.max_position_embeddings).max(self.rope.stretched_context),
            norm_eps: self.shared.rms_norm_eps,
            tied_embeddings: self.shared.tie_word_embeddings,
            layers: (0..self.layer_count()).map(layer).collect(),
            renames: Vec::new(),
        }
    }
}

/// Routing to the `top_k` best of `count` experts.
pub(super) fn top_k_routing(top_k: NonZeroU32, count: usize, normalize: bool) -> Result<Routing, String> {
    if size(top_k) > count {
        return Err(format!("num_experts_per_tok ({top_k}) is above the number of experts ({count})"));
    }
    Ok(Routing { top_k: size(top_k), normalize })
}

impl SharedKeys {
    /// Refuses what is out of range, or would change the arithmetic in a way that no layer can follow.
    fn check(&self) -> Result<(), String> {
        if !self.is_causal {
            return Err("`is_causal: false` asks for bidirectional attention, which is not supported".into());
        }
        if self.per_layer_config.as_ref().is_some_and(|layers| !layers.is_empty()) {
            return Err("per_layer_config is not supported".into());
        }
        if !(0.0..f32::INFINITY).contains(&self.rms_norm_eps) {
            return Err(format!("rms_norm_eps must be finite and not negative, but is {}", self.rms_norm_eps));
        }
        let layers = size(self.num_hidden_layers);
        if layers > MAX_LAYERS {
            return Err(format!("num_hidden_layers ({layers}) is above the limit of {MAX_LAYERS}"));
        }
        if self.layer_types.as_ref().is_some_and(|types| types.len() != layers) {
            return Err(format!("layer_types must have one entry for each of the {layers} layers"));
        }
        Ok(())
    }

    fn heads(&self) -> Result<Heads, String> {
        let query = size(self.num_attention_heads);
        let kv = self.num_key_value_heads.map_or(query, size);
        let dim = self.head_dim.map_or(size(self.hidden_size) / query, size);
        if !query.is_multiple_of(kv) {
            return Err(format!("num_attention_heads ({query}) is not a multiple of num_key_value_heads ({kv})"));
        }
        if !(2..=4096).contains(&dim) || !dim.is_multiple_of(2) {
            return Err(format!("head_dim must be an even number from 2 to 4096, not {dim}"));
        }
        Ok(Heads { query, kv, dim })
    }
}
