//! The linear layers of quantized safetensors checkpoints, each lowered to an `Encoding` with the same values.
//!
//! A module's own tensors show whether and how it is quantized, so there is no need to match the config's patterns for
//! layers that are skipped or treated differently. The config's [`Scheme`] is consulted only for what the tensors
//! cannot show.

mod awq;
mod compressed_tensors;
mod config;
mod floats;
mod gptq;
mod integers;
mod module;
mod rows;
mod scheme;
mod settings;

pub use self::config::QUANTIZATION_FILES;
pub(crate) use self::config::{QUANT_METHODS, QuantizationKeys, check_scheme, quant_method, read_scheme};
pub(super) use self::floats::transposed_fp8;
pub(super) use self::module::Module;
use self::scheme::Method;
pub(super) use self::scheme::Scheme;
use super::matrix::StoredMatrix;
use super::tensor::ElementType;
use crate::files::LoadError;

/// The tensors that may hold a module's weights, other than `weight`.
pub(super) const PACKED_WEIGHTS: [&str; 2] = ["qweight", "weight_packed"];

/// The tensors that may hold the scales of a `weight`.
const SCALES: [&str; 2] = ["weight_scale", "weight_scale_inv"];

/// Whether only a quantized module has a tensor of this name.
pub(super) fn is_quantized_tensor(name: &str) -> bool {
    let last_part = name.rsplit('.').next().unwrap_or(name);
    // Stacked experts have the name of their projection in place of `weight`.
    let last_part = last_part.strip_prefix("down_proj").map_or(last_part.into(), |suffix| format!("weight{suffix}"));
    PACKED_WEIGHTS.iter().chain(&SCALES).any(|known| *known == last_part)
}

/// Refuses scales beside weights that are plain floats. Such weights may be FP8 codes that were widened and never
/// scaled. Only compressed-tensors saves true weights that way, before it compresses them.
pub(super) fn check_plain(module: &Module<'_, '_>) -> Result<(), LoadError> {
    match SCALES.into_iter().find(|name| module.has(name)) {
        Some(name) if module.has("weight") && !matches!(module.scheme.method, Method::CompressedTensors) => {
            Err(module.error(name, "is a scale for weights that are not quantized"))
        }
        _ => Ok(()),
    }
}

/// Reads a module whose weights are not plain floats.
pub(super) fn matrix<'a>(module: &Module<'a, '_>) -> Result<StoredMatrix<'a>, LoadError> {
    // ModelOpt's AWQ and SmoothQuant multiply the inputs by this first.
    if module.has("pre_quant_scale") {
        return Err(module.error("pre_quant_scale", "scales the layer's inputs, which is not supported"));
    }
    let name = PACKED_WEIGHTS.into_iter().find(|name| module.has(name)).unwrap_or("weight");
    match (module.scheme.method, name, module.peek(name)?.element) {
        (Method::Awq, "qweight", _) => awq::matrix(module),
        (Method::Gptq { zeros_are_one_less }, "qweight", _) => gptq::matrix(module, zeros_are_one_less),
        (Method::CompressedTensors, "weight_packed", ElementType::I32) => compressed_tensors::packed(module),
        (Method::CompressedTensors, "weight", ElementType::I8) => compressed_tensors::bytes(module),
        (Method::CompressedTensors, "weight_packed", ElementType::Byte) => floats::compressed_tensors_nvfp4(module),
        (Method::ModelOpt, "weight", ElementType::Byte) => floats::modelopt_nvfp4(module),
        (Method::Fp8 | Method::ModelOpt | Method::CompressedTensors, "weight", ElementType::E4m3) => {
            floats::fp8(module)
        }
        (method, _, element) => Err(module.error(name, format!("has the type {element}, which {method} does not use"))),
    }
}
