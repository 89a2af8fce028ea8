//! What the parts of a vision encoder share as they load.

use hilt_kernels::{Device, LayerNorm, SegmentNorm};

use crate::error::StartError;
use crate::model::layers::loader::{Loader, Renames};
use crate::model::vision_spec::VisionSpec;

pub(super) type VisionLoader<'a, D> = Loader<'a, D, VisionSpec>;

impl Renames for VisionSpec {
    fn renames(&self) -> &[(&'static str, &'static str)] {
        &self.renames
    }
}

impl<D: Device> VisionLoader<'_, D> {
    pub(super) fn layer_norm(&mut self, module: &str, width: usize) -> Result<LayerNorm<D::Vector>, StartError> {
        let weight = self.vector(&format!("{module}.weight"), width)?;
        let bias = self.vector(&format!("{module}.bias"), width)?;
        Ok(LayerNorm { weight, bias, eps: self.model.norm_eps })
    }

    pub(super) fn rms_norm(&mut self, weights: &[f32]) -> Result<SegmentNorm<D::Vector>, StartError> {
        Ok(SegmentNorm { weight: self.device.load_vector(weights)?, width: weights.len(), eps: self.model.norm_eps })
    }
}
