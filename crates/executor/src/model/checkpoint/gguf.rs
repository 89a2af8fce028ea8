//! The tensors of a GGUF file, under the names and in the order of rows that `transformers` has them.

use std::collections::BTreeSet;
use std::path::Path;

use hilt_kernels::Dtype;

use super::ggml::{BlockType, SUPPORTED};
use super::tensor::{ElementType, StoredTensor, TensorBytes, TensorSource};
use crate::files::LoadError;
use crate::gguf::{GgmlType, Gguf};

/// The names of modules in `transformers` and in GGUF. Those that do not start with `model` or `lm_head` are
/// within a layer. A name with a dot in GGUF is that of a single tensor.
const NAMES: &[(&str, &str)] = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.sinks", "attn_sinks"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.shared_experts.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_experts.up_proj", "ffn_up_shexp"),
    ("mlp.shared_experts.down_proj", "ffn_down_shexp"),
];

/// The divisors of the rope's frequencies. They are part of the model's settings, so no layer asks for them.
pub(crate) const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// The same goes for LongRoPE's. Each is given with its name among a config's rope parameters.
pub(crate) const LONG_ROPE_FACTORS: [(&str, &str); 2] =
    [("rope_factors_short.weight", "short_factor"), ("rope_factors_long.weight", "long_factor")];

fn is_setting(tensor: &str) -> bool {
    tensor == ROPE_DIVISORS || LONG_ROPE_FACTORS.iter().any(|&(name, _)| name == tensor)
}

/// What llama.cpp's converter does differently for one architecture.
#[derive(Clone, Copy)]
pub(crate) struct GgufLayout {
    /// These come before the usual names.
    pub(crate) names: &'static [(&'static str, &'static str)],
    /// The length of a head, if the two halves of each query head and key head have been interleaved.
    pub(crate) interleaved_head: Option<usize>,
}

pub(super) struct GgufTensors {
    pub(super) file: Gguf,
    pub(super) layout: GgufLayout,
}

/// Where a tensor of `transformers` is in the file.
struct Place {
    name: String,
    /// Its index, if the stored tensor is all the experts'.
    expert: Option<usize>,
    is_query_or_key: bool,
}

impl GgufTensors {
    fn place(&self, name: &str) -> Option<Place> {
        let (module, suffix) = match name.rsplit_once('.') {
            Some((module, suffix @ ("weight" | "bias"))) => (module, suffix),
            _ => (name, "weight"),
        };
        let (prefix, module) = match module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
            Some((layer, module)) => (format!("blk.{layer}."), module),
            None => (String::new(), module),
        };
        let (expert, module) = match module.strip_prefix("mlp.experts.").and_then(|rest| rest.split_once('.')) {
            Some((index, projection)) => (Some(index.parse().ok()?), format!("mlp.experts.{projection}")),
            None => (None, module.to_owned()),
        };
        let (_, stored) = self.layout.names.iter().chain(NAMES).find(|(usual, _)| *usual == module)?;
        let is_query_or_key = matches!(*stored, "attn_q" | "attn_k");
        let name =
            if stored.contains('.') { format!("{prefix}{stored}") } else { format!("{prefix}{stored}.{suffix}") };
        Some(Place { name, expert, is_query_or_key })
    }
}

impl TensorSource for GgufTensors {
    fn path(&self) -> &Path {
        &self.file.parts[0].path
    }

    fn names(&self) -> BTreeSet<String> {
        self.file.tensors.keys().filter(|name| !is_setting(name)).cloned().collect()
    }

    fn stored_name(&self, name: &str) -> String {
        self.place(name).map_or_else(|| name.to_owned(), |place| place.name)
    }

    fn mark_of_module(&self, module: &str) -> String {
        match module.strip_prefix("model.layers.") {
            Some(layer) if !layer.contains('.') => format!(".blk.{layer}."),
            _ => format!(".{}", self.stored_name(module).trim_end_matches("weight")),
        }
    }

    fn find(&self, name: &str, _: &[usize]) -> Option<StoredTensor<'_>> {
        let Some(place) = self.place(name) else { return stored_tensor(&self.file, name) };
        let mut tensor = stored_tensor(&self.file, &place.name)?.of_expert(place.expert);
        if let Some(head) = self.layout.interleaved_head.filter(|_| place.is_query_or_key)
            && let Some(&rows) = tensor.shape.first()
        {
            tensor.bytes = tensor.bytes.with_interleaved_heads(rows, head);
        }
        Some(tensor)
    }
}

fn stored_tensor<'a>(file: &'a Gguf, name: &str) -> Option<StoredTensor<'a>> {
    let info = file.tensors.get(name)?;
    let part = &file.parts[info.part];
    let bytes = TensorBytes::in_file(&part.path, &part.file, info.start, info.len);
    Some(StoredTensor { shape: info.shape.clone(), element: element_type(info.ggml_type), bytes })
}

fn element_type(ggml_type: GgmlType) -> ElementType {
    match ggml_type.name {
        "F32" => ElementType::Float(Dtype::F32),
        "F16" => ElementType::Float(Dtype::F16),
        "BF16" => ElementType::Float(Dtype::Bf16),
        name => BlockType::of(ggml_type).map_or_else(|| ElementType::Unsupported(name.into()), ElementType::Blocks),
    }
}

/// Refuses a tensor whose type Hilt cannot compute with, or that no layer would ask for. `own_names` are those of
/// [`GgufLayout::names`].
pub(crate) fn check_tensor(name: &str, ggml_type: GgmlType, own_names: &[(&str, &str)]) -> Result<(), String> {
    if let ElementType::Unsupported(kind) = element_type(ggml_type) {
        return Err(format!("`{name}` has the type {kind}; supported: {SUPPORTED}"));
    }
    let within_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')).map_or(name, |(_, rest)| rest);
    let module = within_layer.strip_suffix(".weight").or(within_layer.strip_suffix(".bias"));
    let is_listed = own_names.iter().chain(NAMES).any(|&(_, stored)| stored == within_layer || Some(stored) == module);
    // The layers for multi-token prediction have modules of their own, which are not read.
    let is_known = is_listed || is_setting(name) || within_layer.starts_with("nextn.");
    if is_known { Ok(()) } else { Err(format!("the tensor `{name}` is not supported in this architecture")) }
}

/// The numbers in the tensor `name`, which the file divides the rope's frequencies by. `None` if there is no such tensor.
pub(crate) fn rope_factors(file: &Gguf, name: &str) -> Result<Option<Vec<f32>>, LoadError> {
    /// Far above the pairs of any head.
    const MAX_FACTORS: usize = 1 << 16;
    let Some(StoredTensor { shape, element, bytes }) = stored_tensor(file, name) else { return Ok(None) };
    let factors = match (&element, &shape[..]) {
        (ElementType::Float(dtype), [0..=MAX_FACTORS]) => dtype.decode(&bytes.read_all()?),
        _ => return Err(bytes.error(format!("`{name}` must be a short list of floats, but is {shape:?} of {element}"))),
    };
    if !factors.iter().all(|factor| factor.is_normal() && *factor > 0.0) {
        return Err(bytes.error(format!("`{name}` must have finite and positive numbers")));
    }
    Ok(Some(factors))
}
