//! A `config.json` as `transformers` writes it: the keys that most families share, and the Llama-like parts that they
//! describe. A family starts from those parts and changes what differs. One whose config is of another form, such as
//! nested in a `text_config`, can reshape it first.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use hilt_kernels::{Activation, Gate, Heads, Routing};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::inert_keys;
use super::rope::{Rope, RopeKeys, check_known_parameters};
use super::spec::{AttentionSpec, DenseSpec, KvSource, LayerSpec, MlpActivation, ModelSpec};
use crate::files::json;

/// Far more layers than any model has, and few enough that allocating a list of them is safe.
const MAX_LAYERS: usize = 1 << 16;

/// A config whose absent keys have been filled in, and whose shared keys have been checked.
pub(super) struct HfConfig {
    all: Map<String, Value>,
    shared: SharedKeys,
    heads: Heads,
    rope: Rope,
    rope_parameters: Map<String, Value>,
    /// The keys that the family has a default for, and so is known to read.
    family_keys: Vec<String>,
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

/// The keys of a value that is written as an object in Hilt's own source.
pub(super) fn object(value: Value) -> Map<String, Value> {
    let Value::Object(keys) = value else { unreachable!("it is written as an object") };
    keys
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
        let defaults = object(defaults);
        let family_keys = defaults.keys().cloned().collect();
        for (key, value) in defaults.into_iter().chain(object(shared_defaults)) {
            all.entry(key).or_insert(value);
        }

        let shared: SharedKeys = json::from_object(&all)?;
        shared.check()?;
        let heads = shared.heads()?;
        let rope_keys: RopeKeys = json::from_object(&all)?;
        let rope = rope_keys.rope(heads.dim)?;
        Ok(Self { rope_parameters: rope_keys.parameters()?, all, shared, heads, rope, family_keys })
    }

    /// Refuses the keys that would change the arithmetic, unless the family has a default for them, and so reads them.
    ///
    /// `fixed` is an object of further keys, each with the list of values that the family's layers implement.
    pub(super) fn refuse_unsupported_keys(&self, fixed: Value) -> Result<(), String> {
        let is_read = |key: &String| self.family_keys.contains(key);
        let mut inert = inert_keys::departures_from_llama();
        inert.retain(|key, _| !is_read(key));
        inert.extend(object(fixed));
        for (key, supported) in &inert {
            inert_keys::check(&self.all, key, supported)?;
        }
        let mut parameters = self.rope_parameters.clone();
        parameters.retain(|key, _| !is_read(key));
        check_known_parameters(&parameters)
    }

    /// Reads the rope parameters that are particular to a family.
    pub(super) fn rope_keys<T: DeserializeOwned>(&self) -> Result<T, String> {
        json::from_object(&self.rope_parameters).map_err(|cause| format!("the rope parameter {cause}"))
    }

    /// Reads the keys that are particular to a family. An error names the key at fault.
    pub(super) fn keys<T: DeserializeOwned>(&self) -> Result<T, String> {
        json::from_object(&self.all)
    }

    /// The value of one key.
    fn key<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, String> {
        let alone = Map::from_iter(self.all.get(name).map(|value| (name.to_owned(), value.clone())));
        Ok(json::from_object::<BTreeMap<String, T>>(&alone)?.into_values().next())
    }

    /// The number of experts. `transformers` has two `names` for it, of which the first is the family's own.
    pub(super) fn expert_count(&self, [own, alias]: [&str; 2]) -> Result<usize, String> {
        // The family's own name may have come from its defaults, so the alias wins.
        let count: Option<u32> = self.key(alias)?.or(self.key(own)?);
        Ok(count.ok_or_else(|| format!("{own} is missing"))? as usize)
    }

    pub(super) fn context(&self) -> usize {
        size(self.shared.max_position_embeddings)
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

    pub(super) fn rope(&self) -> &Rope {
        &self.rope
    }

    /// Llama's attention: full, with rope, and with biases if `attention_bias` says so.
    pub(super) fn attention(&self) -> AttentionSpec {
        AttentionSpec {
            heads: self.heads,
            rope: Some(self.rope.clone()),
            window: None,
            qkv_bias: self.shared.attention_bias,
            o_bias: self.shared.attention_bias,
            qk_norm: None,
            v_norm: false,
            query_scaling: None,
            kv_source: KvSource::Projections,
            sinks: false,
            output_gate: false,
            sees_whole_images: false,
        }
    }

    /// Llama's MLP, without biases.
    pub(super) fn dense_mlp(&self) -> Result<DenseSpec, String> {
        self.dense_mlp_with_activation("hidden_act")
    }

    /// Like `dense_mlp`, for a family that names its activation under another key. That key has a default.
    pub(super) fn dense_mlp_with_activation(&self, key: &str) -> Result<DenseSpec, String> {
        let name: String = self.key(key)?.unwrap_or_default();
        let activation = match name.to_ascii_lowercase().as_str() {
            "silu" | "swish" => MlpActivation::Gated(Activation::Gate(Gate::SwiGlu)),
            "gelu_pytorch_tanh" | "gelu_new" => MlpActivation::Gated(Activation::GeGlu),
            _ => return Err(format!("the {key} `{name}` is not supported; supported: silu, gelu_pytorch_tanh")),
        };
        Ok(DenseSpec { intermediate: self.intermediate_size(), activation, has_bias: false })
    }

    /// The whole model, with `layer(index)` as each of its layers.
    pub(super) fn model(&self, layer: impl Fn(usize) -> LayerSpec) -> ModelSpec {
        ModelSpec {
            hidden: self.hidden_size(),
            nominal_intermediate: self.intermediate_size(),
            vocab: size(self.shared.vocab_size),
            context: self.context().max(self.rope.stretched_context),
            norm_eps: self.shared.rms_norm_eps,
            norms_add_one: false,
            tied_embeddings: self.shared.tie_word_embeddings,
            scales_embeddings: false,
            embedding_multiplier: 1.0,
            logit_multiplier: 1.0,
            per_layer_embeddings: None,
            logit_softcap: None,
            layers: (0..self.layer_count()).map(layer).collect(),
            draft_layers: 0,
            has_fused_qkv: false,
            has_fused_gate_up: false,
            mrope_sections: None,
            renames: Vec::new(),
            class_renames: Vec::new(),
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

pub(super) fn checked_heads(heads @ Heads { query, kv, dim }: Heads) -> Result<Heads, String> {
    if !query.is_multiple_of(kv) {
        return Err(format!("num_attention_heads ({query}) is not a multiple of num_key_value_heads ({kv})"));
    }
    if !(2..=4096).contains(&dim) || !dim.is_multiple_of(2) {
        return Err(format!("head_dim must be an even number from 2 to 4096, not {dim}"));
    }
    Ok(heads)
}

/// Refuses a number that could not be a scale.
pub(super) fn positive(key: &str, value: f32) -> Result<f32, String> {
    if value.is_normal() && value > 0.0 {
        Ok(value)
    } else {
        Err(format!("{key} must be finite and positive, not {value}"))
    }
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
        checked_heads(Heads { query, kv, dim })
    }
}
