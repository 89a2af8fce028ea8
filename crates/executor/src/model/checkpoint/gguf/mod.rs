//! Presents the tensors of a GGUF file with the names and the row order of `transformers`.

mod layout;

use std::collections::BTreeSet;
use std::path::Path;

use hilt_kernels::Dtype;

pub(crate) use self::layout::GgufLayout;
use super::ggml::{BlockType, SUPPORTED};
use super::tensor::{ElementType, StoredTensor, TensorBytes, TensorSource};
use crate::files::LoadError;
use crate::gguf::{GgmlType, Gguf};

/// The divisors of the rope's frequencies. They are part of the model's settings, so no layer asks for them.
pub(crate) const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// LongRoPE's factors, which are also settings that no layer asks for. Each tensor name is paired with its key in a
/// config's rope parameters.
pub(crate) const LONG_ROPE_FACTORS: [(&str, &str); 2] =
    [("rope_factors_short.weight", "short_factor"), ("rope_factors_long.weight", "long_factor")];

fn is_setting(tensor: &str) -> bool {
    tensor == ROPE_DIVISORS || LONG_ROPE_FACTORS.iter().any(|&(name, _)| name == tensor)
}

pub(super) struct GgufTensors {
    pub(super) file: Gguf,
    pub(super) layout: GgufLayout,
}

impl TensorSource for GgufTensors {
    fn path(&self) -> &Path {
        &self.file.parts[0].path
    }

    fn names(&self) -> BTreeSet<String> {
        self.file.tensors.keys().filter(|name| !is_setting(name)).cloned().collect()
    }

    fn stored_name(&self, name: &str) -> String {
        self.layout.place(name).map_or_else(|| name.to_owned(), |place| place.name)
    }

    fn mark_of_module(&self, module: &str) -> String {
        match module.strip_prefix("model.layers.") {
            Some(layer) if !layer.contains('.') => format!(".blk.{layer}."),
            _ => format!(".{}.", self.stored_name(module)),
        }
    }

    fn find(&self, name: &str, _: &[usize]) -> Option<StoredTensor<'_>> {
        let Some(place) = self.layout.place(name) else { return stored_tensor(&self.file, name) };
        let mut tensor = stored_tensor(&self.file, &place.name)?.of_expert(place.expert);
        tensor.shape = place.usual_shape(tensor.shape);
        if let Some(head) = self.layout.interleaved_head.filter(|_| place.is_query_or_key())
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

/// Refuses a tensor whose type Hilt cannot compute with, or that no layer would ask for.
pub(crate) fn check_tensor(name: &str, ggml_type: GgmlType, layout: &GgufLayout) -> Result<(), String> {
    // The model runs without its multi-token prediction tensors, so they are checked only when they are read.
    if layout.is_draft_tensor(name) {
        return Ok(());
    }
    if let ElementType::Unsupported(kind) = element_type(ggml_type) {
        return Err(format!("`{name}` has the type {kind}; supported: {SUPPORTED}"));
    }
    let is_known = layout.is_listed(name) || is_setting(name);
    if is_known { Ok(()) } else { Err(format!("the tensor `{name}` is not supported in this architecture")) }
}

/// The numbers in the tensor `name`, which the file divides the rope's frequencies by. `None` if there is no such tensor.
pub(crate) fn rope_factors(file: &Gguf, name: &str) -> Result<Option<Vec<f32>>, LoadError> {
    /// Far more than the number of rotary pairs in any head.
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
