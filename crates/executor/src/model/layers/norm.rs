//! Root-mean-square normalization of the residual stream.

use hilt_kernels::Device;

use super::loader::Loader;
use crate::error::StartError;

pub(crate) struct RmsNorm<D: Device> {
    weight: D::Vector,
    eps: f32,
}

impl<D: Device> RmsNorm<D> {
    pub(crate) fn load(loader: &mut Loader<'_, D>) -> Result<Self, StartError> {
        Ok(Self { weight: loader.vector("weight", loader.model.hidden)?, eps: loader.model.norm_eps })
    }

    /// `out = x / sqrt(mean(x²) + eps) * weight`.
    pub(crate) fn forward(&self, device: &mut D, x: &D::Buffer, out: &mut D::Buffer) {
        device.rms_norm(x, &self.weight, self.eps, out);
    }
}
