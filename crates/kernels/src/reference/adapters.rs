//! LoRA adapters.

use super::arithmetic::{activate, dot};
use crate::{AdaptedLayer, LowRankUpdate};

#[derive(Default)]
pub(super) struct Adapters {
    pub(super) layers: Vec<AdaptedLayer>,
    /// `[slot][layer]`.
    pub(super) slots: Vec<Vec<Option<LowRankUpdate>>>,
    /// For each row of the step. It is empty in a step that has no adapters.
    pub(super) slot_of_row: Vec<Option<usize>>,
}

impl Adapters {
    /// The output of a layer for one row, whose input is `x` and whose product with the layer's own matrix is `product`.
    pub(super) fn output(&self, layer: usize, row: usize, x: &[f32], product: Vec<f32>) -> Vec<f32> {
        let mut y: Vec<f64> = product.into_iter().map(f64::from).collect();
        let slot = self.slot_of_row.get(row).copied().flatten();
        if let Some(update) = slot.and_then(|slot| self.slots[slot][layer].as_ref()) {
            for (y, &[scale, offset]) in y.iter_mut().zip(&update.rescaling) {
                *y = *y * f64::from(scale) + f64::from(offset);
            }
            for term in &update.terms {
                let shrunk: Vec<f32> = term.a.chunks(x.len()).map(|a| dot(a, x) as f32).collect();
                for (y, b) in y[term.columns.clone()].iter_mut().zip(term.b.chunks(term.rank)) {
                    *y += dot(b, &shrunk);
                }
            }
        }
        let Some(gate) = self.layers[layer].gate else { return y.into_iter().map(|y| y as f32).collect() };
        let (gates, ups) = y.split_at(y.len() / 2);
        gates.iter().zip(ups).map(|(&gate_input, &up)| activate(gate, gate_input, up) as f32).collect()
    }
}
