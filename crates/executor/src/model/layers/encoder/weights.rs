//! Loads an encoder's norms and matrices.

use hilt_kernels::{Device, Dtype, Format, LayerNorm, Quantization, Storage};

use crate::error::StartError;
use crate::model::encoder_spec::EncoderSpec;
use crate::model::layers::loader::{Loader, Renames};
use crate::model::layers::projection::Projection;

pub(super) type EncoderLoader<'a, D> = Loader<'a, D, EncoderSpec>;

impl Renames for EncoderSpec {
    fn renames(&self) -> &[(&'static str, &'static str)] {
        &[]
    }
}

pub(super) fn load_norm<D: Device>(
    loader: &mut EncoderLoader<'_, D>,
    module: &str,
) -> Result<LayerNorm<D::Vector>, StartError> {
    let EncoderSpec { hidden, norm_eps, has_norm_bias, .. } = *loader.model;
    // The first BERT checkpoints have TensorFlow's names.
    let has_old_names = loader.has_tensor(&format!("{module}.gamma"));
    let [weight, bias] = if has_old_names { ["gamma", "beta"] } else { ["weight", "bias"] };
    let weight = loader.vector(&format!("{module}.{weight}"), hidden)?;
    let bias = if has_norm_bias {
        loader.vector(&format!("{module}.{bias}"), hidden)?
    } else {
        loader.device.load_vector(&vec![0.0; hidden])?
    };
    Ok(LayerNorm { weight, bias, eps: norm_eps })
}

/// Loads projections that have the same input as one matrix.
///
/// Most encoders are saved in f32, which a CPU multiplies at half the speed of 16 bits. So unless the model or the device needs
/// exact arithmetic, such weights become f16.
pub(super) fn load_linear<D: Device>(
    loader: &mut EncoderLoader<'_, D>,
    mut projections: Vec<Projection<'_>>,
) -> Result<D::Matrix, StartError> {
    let is_faster_in_f16 = D::ACTIVATIONS == Dtype::F32 && loader.device.precision() != Dtype::F32;
    let is_f32 = |projection: &Projection<'_>| projection.weights.storage == Storage::Plain(Format::Float(Dtype::F32));
    let may_narrow = !loader.model.keeps_f32 && loader.quantization == Quantization::None;
    if is_faster_in_f16 && may_narrow && projections.iter().all(is_f32) {
        projections = projections.into_iter().map(|projection| projection.converted(Dtype::F16)).collect();
    }
    loader.fuse(projections, None)
}
