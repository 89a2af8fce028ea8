//! An adapter's weights on the host, and the update that they make to each layer.

use std::collections::BTreeMap;
use std::sync::Arc;

use hilt_kernels::{LowRankTerm, LowRankUpdate};
use sha2::{Digest, Sha256};

use super::targets::{AdapterTargets, TargetModule};
use crate::model::checkpoint::Floats;

pub(crate) struct AdapterWeights {
    /// The adaptable layers of the model that the adapter was read for.
    pub(super) targets: Arc<AdapterTargets>,
    /// By the module's stored name.
    pub(super) modules: BTreeMap<String, ModuleUpdate>,
}

/// The module's weights `W` become `W + scale * B·A`, and then each of their rows is multiplied by its factor.
pub(super) struct ModuleUpdate {
    pub(super) rank: usize,
    /// `[rank, inputs]`.
    pub(super) a: Floats,
    /// `[outputs, rank]`.
    pub(super) b: Floats,
    pub(super) scale: f32,
    /// For DoRA, the factor of each output. Otherwise it is empty.
    pub(super) row_factors: Vec<f32>,
}

impl AdapterWeights {
    /// A hash of everything that affects the adapter's results.
    pub(super) fn digest(&self) -> [u8; 32] {
        let mut digest = Sha256::new();
        for (name, ModuleUpdate { rank, a, b, scale, row_factors }) in &self.modules {
            // Hash the rank, the types and the count first, since they determine the lengths of the data that follows.
            digest.update(format!("{name} {rank} {scale:?} {:?} {:?} {}\n", a.dtype, b.dtype, row_factors.len()));
            digest.update(&a.bytes);
            digest.update(&b.bytes);
            digest.update(bytemuck::cast_slice(row_factors));
        }
        digest.finalize().into()
    }

    /// The adapter's update, if any, to the layer at index `layer` of a rank's `targets`.
    pub(crate) fn update_of(&self, targets: &AdapterTargets, layer: usize) -> Option<LowRankUpdate> {
        let layer = &targets.0[layer];
        let mut update = LowRankUpdate::default();
        let mut first_column = 0;
        for target in &layer.modules {
            if let Some(module) = self.modules.get(&target.stored_name) {
                update.terms.push(module.term(target, first_column));
                if !module.row_factors.is_empty() {
                    update.rescaling.resize(layer.shape.outputs, [1.0, 0.0]);
                    update.rescaling[first_column..][..target.width()].copy_from_slice(&module.rescaling(target));
                }
            }
            first_column += target.width();
        }
        (!update.terms.is_empty()).then_some(update)
    }
}

impl ModuleUpdate {
    /// The module's low-rank term in a fused layer, where the `target`'s outputs start at `first_column`. All scale
    /// factors are folded into `B`.
    fn term(&self, target: &TargetModule, first_column: usize) -> LowRankTerm {
        let stored_b = self.b.to_f32();
        let mut b = Vec::with_capacity(target.width() * self.rank);
        for output in target.outputs() {
            let factor = self.scale * self.row_factors.get(output).unwrap_or(&1.0);
            b.extend(stored_b[output * self.rank..][..self.rank].iter().map(|weight| weight * factor));
        }
        let mut a = self.a.to_f32();
        if let Some(inputs) = &target.inputs {
            a = a.chunks(inputs.whole_len()).flat_map(|row| inputs.of(row)).collect();
        }
        LowRankTerm { columns: first_column..first_column + target.width(), rank: self.rank, a, b }
    }

    /// The scale and the offset of each of the `target`'s outputs. DoRA does not scale the bias, so the offset undoes that.
    fn rescaling(&self, target: &TargetModule) -> Vec<[f32; 2]> {
        let of_output = |output: usize| {
            let factor = self.row_factors[output];
            [factor, (1.0 - factor) * target.bias.get(output).unwrap_or(&0.0)]
        };
        target.outputs().into_iter().map(of_output).collect()
    }
}
