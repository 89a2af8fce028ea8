//! Root-mean-square normalization of the residual stream.

use hilt_kernels::{Device, SegmentNorm};

use super::loader::Loader;
use crate::error::StartError;

pub(crate) struct RmsNorm<D: Device>(SegmentNorm<D::Vector>);

impl<D: Device> RmsNorm<D> {
    pub(crate) fn load(loader: &mut Loader<'_, D>, module: &str) -> Result<Self, StartError> {
        Ok(Self(loader.norm(module, loader.model.hidden)?))
    }

    /// Like `load`, with the output multiplied by `factor`.
    pub(crate) fn load_scaled(loader: &mut Loader<'_, D>, module: &str, factor: f32) -> Result<Self, StartError> {
        Ok(Self(loader.scaled_norm(module, loader.model.hidden, factor)?))
    }

    /// Like `load`, for rows whose width differs from the residual stream's.
    pub(super) fn load_with_width(loader: &mut Loader<'_, D>, module: &str, width: usize) -> Result<Self, StartError> {
        Ok(Self(loader.norm(module, width)?))
    }

    pub(super) fn with_weights(loader: &mut Loader<'_, D>, weights: &[f32]) -> Result<Self, StartError> {
        Ok(Self(loader.norm_with_weights(weights)?))
    }

    /// `out = x / sqrt(mean(x²) + eps) * weight`.
    pub(crate) fn forward(&self, device: &mut D, x: &D::Buffer, out: &mut D::Buffer) {
        device.rms_norm(x, &self.0.weight, self.0.eps, out);
    }

    /// Adds the normalized `x` to `out`, and then multiplies the sum by `scale`.
    pub(super) fn add_to(&self, device: &mut D, x: &D::Buffer, scale: f32, out: &mut D::Buffer) {
        device.add_norm(x, &self.0, scale, out);
    }
}
