//! A GGUF file's settings, restated as the `config.json` that they were converted from.
//!
//! This way each family is described once, and loads from either kind of file. Facts that GGUF shows only through its
//! tensors, such as which layers have a bias, are then added to the spec.

use std::ops::Range;

use serde_json::{Map, Value, json};

use super::checkpoint::{GgufLayout, LONG_ROPE_FACTORS, ROPE_DIVISORS, check_tensor, rope_factors};
use super::families::{self, GgufFamily};
use super::spec::{AttentionSpec, ExpertStorage, LayerSpec, MixerSpec, MlpSpec, ModelSpec};
use crate::files::LoadError;
use crate::gguf::{Gguf, Metadata};

/// The keys that every file must have, without the architecture prefix, and their names in `config.json`. A key is not
/// required if the family lists it among its own keys.
const REQUIRED_KEYS: [(&str, &str); 4] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
];

/// The optional keys. An absent one becomes null, which for head sizes means that they are derived from other keys.
const OPTIONAL_KEYS: [(&str, &str); 10] = [
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.causal", "is_causal"),
    ("attention.rope_pattern", "no_rope_layers"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_weights_norm", "norm_topk_prob"),
];

/// The optional keys that go into `rope_parameters`.
///
/// `yarn_attn_factor` is not read, as in llama.cpp. The converter fills it from `attn_factor`, which some configs have
/// and `transformers` ignores.
const ROPE_KEYS: [(&str, &str); 7] = [
    ("rope.freq_base", "rope_theta"),
    ("rope.scale_linear", "factor"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];

/// Keys that change the arithmetic in a way that no layer implements, unless the family lists them. Each is paired with
/// its neutral value.
const UNSUPPORTED_KEYS: [(&str, f32); 9] = [
    ("attention.scale", 0.0),
    ("attention.temperature_scale", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("expert_gating_func", 1.0),
    ("expert_weights_scale", 1.0),
    ("final_logit_softcapping", 0.0),
    ("rope.scaling.attn_factor", 1.0),
    ("rope.scaling.yarn_ext_factor", 1.0),
    ("rope.scaling.yarn_log_multiplier", 0.0),
];

/// The model that a file describes, and how its tensors are laid out.
///
/// This reads only the tensors named `rope_*`, since it is also used to check files of which no other tensors have been
/// downloaded.
pub(super) fn read(file: &Gguf) -> Result<(ModelSpec, GgufLayout), LoadError> {
    let blame = |cause: String| LoadError::new(&file.parts[0].path, cause);
    let settings = Settings::new(&file.metadata).map_err(blame)?;
    let (model_type, family) = families::of_architecture(settings.architecture).map_err(blame)?;
    let mut layout = GgufLayout {
        names: family.names,
        interleaved_head: None,
        draft_blocks: settings.draft_blocks(file).map_err(blame)?,
    };
    for (name, tensor) in &file.tensors {
        check_tensor(name, tensor.ggml_type, &layout)
            .map_err(|cause| LoadError::new(&file.parts[tensor.part].path, cause))?;
    }

    let mut config = settings.config(file, family).map_err(blame)?;
    for (tensor, parameter) in LONG_ROPE_FACTORS {
        if let Some(factors) = rope_factors(file, tensor)? {
            config["rope_parameters"][parameter] = factors.into();
            config["rope_parameters"]["rope_type"] = "longrope".into();
        }
    }
    config.insert("model_type".into(), model_type.into());
    config.insert("num_hidden_layers".into(), layout.draft_blocks.start.into());
    // Qwen has a name of its own for this.
    for key in ["num_nextn_predict_layers", "mtp_num_hidden_layers"] {
        config.insert(key.into(), layout.draft_blocks.len().into());
    }
    (family.complete)(&mut config, file).map_err(blame)?;
    let restated = |cause| blame(format!("{cause} (its settings are named here as in a config.json)"));
    let mut spec = families::read(config).map_err(restated)?;

    settings.check_widths(&spec).map_err(blame)?;
    follow_tensors(&mut spec, file, family);
    if let Some(divisors) = rope_factors(file, ROPE_DIVISORS)? {
        divide_frequencies(&mut spec, &divisors, family).map_err(blame)?;
    }
    layout.interleaved_head = family.interleaves_heads.then_some(spec.first_cache().heads.dim);
    Ok((spec, layout))
}

/// The keys of a file that start with the name of its architecture.
struct Settings<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
}

impl<'a> Settings<'a> {
    fn new(metadata: &'a Metadata) -> Result<Self, String> {
        let architecture = metadata.string("general.architecture")?.ok_or("general.architecture is missing")?;
        Ok(Self { metadata, architecture })
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    fn get(&self, name: &str) -> Option<Value> {
        self.metadata.json(&self.key(name))
    }

    /// The blocks for multi-token prediction. A file counts them among its blocks, after the model's layers.
    fn draft_blocks(&self, file: &Gguf) -> Result<Range<usize>, String> {
        let key = self.key("block_count");
        let blocks = self.metadata.integer(&key)?.ok_or_else(|| format!("{key} is missing"))?;
        if blocks > file.tensors.len() as u64 {
            return Err(format!("{key} is {blocks}, but the file has only {} tensors", file.tensors.len()));
        }
        let draft_key = self.key("nextn_predict_layers");
        match self.metadata.integer(&draft_key)?.unwrap_or(0) {
            drafts if drafts > blocks => Err(format!("{draft_key} ({drafts}) is above {key} ({blocks})")),
            drafts => Ok((blocks - drafts) as usize..blocks as usize),
        }
    }

    fn config(&self, file: &Gguf, family: &GgufFamily) -> Result<Map<String, Value>, String> {
        if let Some(key) = self.metadata.keys().find(|key| key.starts_with("prism.hadamard.")) {
            return Err(format!("{key} says that the layers' inputs are rotated, which is not supported"));
        }
        let is_own = |name: &str| family.keys.iter().any(|&(own, _)| own == name);
        for (name, harmless) in UNSUPPORTED_KEYS.into_iter().filter(|(name, _)| !is_own(name)) {
            if let Some(value) = self.metadata.float(&self.key(name))?.filter(|&value| value != harmless) {
                return Err(format!("{} is {value}, which is not supported", self.key(name)));
            }
        }
        let mut config = Map::new();
        for &(name, usual_name) in REQUIRED_KEYS.iter().filter(|(name, _)| !is_own(name)).chain(family.required_keys) {
            config.insert(usual_name.into(), self.get(name).ok_or_else(|| format!("{} is missing", self.key(name)))?);
        }
        for &(name, usual_name) in OPTIONAL_KEYS.iter().chain(family.keys) {
            config.insert(usual_name.into(), self.get(name).unwrap_or_default());
        }
        let embeddings = file.tensors.get("token_embd.weight").ok_or("the tensor `token_embd.weight` is missing")?;
        config.insert("vocab_size".into(), json!(embeddings.shape.first()));
        config.insert("tie_word_embeddings".into(), json!(!file.tensors.contains_key("output.weight")));
        config.insert("rope_parameters".into(), self.rope_parameters()?.into());
        if let Some(Value::Array(pattern)) = self.get("attention.sliding_window_pattern") {
            let layer_type =
                |slides: &Value| if *slides == true || *slides == 1 { "sliding_attention" } else { "full_attention" };
            config.insert("layer_types".into(), pattern.iter().map(layer_type).collect());
        }
        Ok(config)
    }

    /// As in llama.cpp, theta is 10,000 unless the file says otherwise, and a factor alone means linear scaling.
    fn rope_parameters(&self) -> Result<Map<String, Value>, String> {
        let mut parameters = Map::from_iter([("rope_theta".to_owned(), json!(10_000))]);
        for (name, usual_name) in ROPE_KEYS {
            parameters.extend(self.get(name).map(|value| (usual_name.to_owned(), value)));
        }
        let has_factor = parameters.get("factor").is_some_and(|factor| factor.as_f64() != Some(0.0));
        let rope_type = match self.metadata.string(&self.key("rope.scaling.type"))? {
            Some("linear") | None if has_factor => "linear",
            Some("linear" | "none") | None => "default",
            Some(other) => other,
        };
        parameters.insert("rope_type".into(), rope_type.into());
        Ok(parameters)
    }

    /// Refuses values that are not as long as keys, and a rope of another width than the family has made of the settings.
    fn check_widths(&self, spec: &ModelSpec) -> Result<(), String> {
        // A key that ends in `_swa` is about the windowed layers, and the same key without that is about the full ones.
        let of_kind = |is_windowed| spec.attentions().find(|attention| attention.window.is_some() == is_windowed);
        let Some(first) = spec.attentions().next() else { return Ok(()) };
        // The converter writes the width of a rope even for a model that has none.
        let has_rope = spec.attentions().any(|attention| attention.rope.is_some());
        for (suffix, attention) in [("", of_kind(false).unwrap_or(first)), ("_swa", of_kind(true).unwrap_or(first))] {
            let AttentionSpec { heads, rope, .. } = attention;
            let rope_width = rope.as_ref().map_or(heads.dim, |rope| rope.width());
            let rope_check = has_rope.then_some(("rope.dimension_count", rope_width));
            for (name, width) in rope_check.into_iter().chain([("attention.value_length", heads.dim)]) {
                let key = self.key(&format!("{name}{suffix}"));
                if let Some(len) = self.metadata.integer(&key)?.filter(|&len| len != width as u64) {
                    return Err(format!("{key} is {len}, but only the length of a key, {width}, is supported"));
                }
            }
        }
        Ok(())
    }
}

fn follow_tensors(spec: &mut ModelSpec, file: &Gguf, family: &GgufFamily) {
    // GGUF names are translated from the layers' usual names, so the family's renames do not apply.
    spec.renames.clear();
    // The converter has already added 1 to the norms' weights.
    spec.norms_add_one = false;
    // The converter has also split a fused `gate_up_proj`, unless the family has a GGUF name for it.
    spec.has_fused_gate_up &= family.names.iter().any(|&(usual, _)| usual == "mlp.gate_up_proj");
    for (index, layer) in spec.layers.iter_mut().enumerate() {
        let has_bias = |module: &str| file.tensors.contains_key(&format!("blk.{index}.{module}.bias"));
        match &mut layer.mixer {
            MixerSpec::None => {}
            MixerSpec::Attention(attention) => {
                attention.qkv_bias = has_bias("attn_q");
                attention.o_bias = has_bias("attn_output");
            }
            MixerSpec::LatentAttention(attention) => attention.has_bias = has_bias("attn_output"),
            MixerSpec::DeltaNet(delta_net) => delta_net.heads.is_tiled = family.tiles_value_heads,
            MixerSpec::Mamba2(mamba) => {
                mamba.conv_bias = has_bias("ssm_conv1d");
                mamba.proj_bias = has_bias("ssm_in");
            }
            MixerSpec::ShortConv(convolution) => convolution.has_bias = has_bias("shortconv.conv"),
        }
        if let MlpSpec::Dense(dense) | MlpSpec::DenseAndExperts(dense, _) = &mut layer.mlp {
            dense.has_bias = has_bias("ffn_up");
        }
        if let MlpSpec::Experts(experts) | MlpSpec::DenseAndExperts(_, experts) = &mut layer.mlp {
            experts.storage = ExpertStorage::Modules;
            experts.expert.has_bias = has_bias("ffn_up_exps");
            experts.router_bias = has_bias("ffn_gate_inp");
        }
    }
}

fn divide_frequencies(spec: &mut ModelSpec, divisors: &[f32], family: &GgufFamily) -> Result<(), String> {
    if spec.attentions().next().is_none() {
        return Err(format!("`{ROPE_DIVISORS}` is not supported with latent attention"));
    }
    for attention in spec.layers.iter_mut().filter_map(LayerSpec::attention_mut) {
        let is_divided = attention.window.is_none() || family.divides_windowed_ropes;
        let Some(rope) = attention.rope.as_mut().filter(|_| is_divided) else { continue };
        let pairs = rope.frequencies.len();
        if divisors.len() != pairs {
            return Err(format!("`{ROPE_DIVISORS}` must be {pairs} floats, but is [{}]", divisors.len()));
        }
        rope.frequencies = rope.frequencies.iter().zip(divisors).map(|(frequency, by)| frequency / by).collect();
    }
    Ok(())
}
