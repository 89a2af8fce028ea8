//! Weights that are small floats: FP8 and NVFP4.

use hilt_kernels::{Codes, Dtype, Encoding, Factor, Number, Offset, Plane};

use super::module::{Module, has_e4m3_nan};
use super::rows::{PlaneRows, encoded_matrix};
use crate::files::LoadError;
use crate::model::checkpoint::matrix::StoredMatrix;
use crate::model::checkpoint::tensor::ElementType;

/// The values of [`Codes::DOUBLED_E2M1`] are this many times the true ones. The tensor's scale compensates.
const DOUBLING: f32 = 2.0;

/// FP8 with a scale for the tensor, for each row, or for each block. `weight_scale_inv` multiplies too, despite its name.
pub(super) fn fp8<'a>(module: &Module<'a, '_>) -> Result<StoredMatrix<'a>, LoadError> {
    let Module { rows, inputs, .. } = *module;
    let weights = module.take("weight", ElementType::E4m3, &[rows, inputs])?;
    let scales = module.scales(if module.has("weight_scale_inv") { "weight_scale_inv" } else { "weight_scale" })?;
    let encoding = Encoding { codes: Codes::E4m3, scale: Factor::Single(scales.plane), offset: Offset::None };
    let name = module.name.to_owned();
    Ok(encoded_matrix(encoding, [rows, inputs], vec![scales], move |row, codes| {
        weights.read_into(row * inputs, codes)?;
        if has_e4m3_nan(codes) {
            return Err(weights.error(format!("`{name}.weight` has NaN in row {row}")));
        }
        Ok(())
    }))
}

/// Like `fp8` with block scales, where the codes are `[inputs, rows]` and the scales are transposed too. The whole
/// matrix is read into memory.
pub(in crate::model::checkpoint) fn transposed_fp8<'a>(module: &Module<'a, '_>) -> Result<StoredMatrix<'a>, LoadError> {
    let Module { rows, inputs, .. } = *module;
    let weights = module.take("weight", ElementType::E4m3, &[inputs, rows])?.read_all()?;
    if has_e4m3_nan(&weights) {
        return Err(module.error("weight", "has NaN"));
    }
    let scales = module.transposed_scales("weight_scale_inv")?;
    let encoding = Encoding { codes: Codes::E4m3, scale: Factor::Single(scales.plane), offset: Offset::None };
    Ok(encoded_matrix(encoding, [rows, inputs], vec![scales], move |row, codes| {
        for (code, &stored) in codes.iter_mut().zip(weights[row..].iter().step_by(rows)) {
            *code = stored;
        }
        Ok(())
    }))
}

/// ModelOpt multiplies each group's scale by the tensor's.
pub(super) fn modelopt_nvfp4<'a>(module: &Module<'a, '_>) -> Result<StoredMatrix<'a>, LoadError> {
    let tensor_scale = tensor_scale(module, "weight_scale_2", 1.0 / DOUBLING)?;
    nvfp4(module, "weight", tensor_scale, Factor::Product)
}

/// compressed-tensors divides each group's scale by the tensor's.
pub(super) fn compressed_tensors_nvfp4<'a>(module: &Module<'a, '_>) -> Result<StoredMatrix<'a>, LoadError> {
    let tensor_scale = tensor_scale(module, "weight_global_scale", DOUBLING)?;
    nvfp4(module, "weight_packed", tensor_scale, Factor::Quotient)
}

/// The codes are `[rows, inputs / 2]`, with the even input in the low nibble.
fn nvfp4<'a>(
    module: &Module<'a, '_>,
    codes_name: &str,
    tensor_scale: PlaneRows,
    combine: fn(Plane, Plane) -> Factor,
) -> Result<StoredMatrix<'a>, LoadError> {
    let Module { rows, inputs, .. } = *module;
    let weights = module.take(codes_name, ElementType::Byte, &[rows, inputs.div_ceil(2)])?;
    let scales = module.scales("weight_scale")?;
    let scale = combine(scales.plane, tensor_scale.plane);
    let encoding = Encoding { codes: Codes::DOUBLED_E2M1, scale, offset: Offset::None };
    Ok(encoded_matrix(encoding, [rows, inputs], vec![scales, tensor_scale], move |row, codes| {
        let pairs = weights.part(row, rows).read_all()?;
        for (input, code) in codes.iter_mut().enumerate() {
            *code = pairs[input / 2] >> (4 * (input % 2)) & 15;
        }
        Ok(())
    }))
}

/// A tensor's one scale, times `factor`.
fn tensor_scale(module: &Module<'_, '_>, name: &str, factor: f32) -> Result<PlaneRows, LoadError> {
    let stored = module.scales(name)?;
    let values = match stored.plane.number {
        Number::Float(dtype) => dtype.decode(&stored.bytes),
        _ => Vec::new(),
    };
    let [scale] = values[..] else { return Err(module.error(name, "must be one float")) };
    if scale <= 0.0 {
        return Err(module.error(name, format!("must be positive, but is {scale}")));
    }
    let plane = Plane { number: Number::Float(Dtype::F32), ..stored.plane };
    Ok(PlaneRows { plane, bytes: Dtype::F32.encode(&[scale * factor]), ..stored })
}
