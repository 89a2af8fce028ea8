//! The linear layers of quantized safetensors checkpoints, each lowered to an `Encoding` with the same values.
//!
//! A module's own tensors say whether and how it is quantized. So layers that a config ignores or treats differently
//! need no matching of patterns. The config's [`Scheme`] is only asked what tensors cannot show.

mod awq;
mod compressed_tensors;
mod floats;
mod gptq;
mod integers;
mod module;
mod rows;
mod scheme;

pub(super) use self::module::Module;
use self::scheme::Method;
pub(crate) use self::scheme::{QUANT_METHODS, Scheme};
use super::matrix::StoredMatrix;
use super::tensor::ElementType;
use crate::files::LoadError;

/// The tensors that may hold a module's weights, other than `weight`.
pub(super) const PACKED_WEIGHTS: [&str; 2] = ["qweight", "weight_packed"];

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
