//! DoRA, which gives each row of the adapted weights a length that was learned.

use std::io;

use super::weights::ModuleUpdate;
use crate::model::checkpoint::StoredMatrix;

/// For each output, its magnitude divided by the length of its row of `W + scale * B·A`.
///
/// `base` is `W` as the checkpoint has it, so an adapter has the same factors whatever a device rounds the model to.
pub(super) fn row_factors(base: &StoredMatrix<'_>, update: &ModuleUpdate, magnitudes: &[f32]) -> io::Result<Vec<f32>> {
    let mut weights = base.to_f32()?;
    let a = update.a.to_f32();
    let b = update.b.to_f32();
    let rows = weights.chunks_exact_mut(base.inputs).zip(b.chunks_exact(update.rank));
    let mut factors = Vec::with_capacity(magnitudes.len());
    for ((row, row_of_b), magnitude) in rows.zip(magnitudes) {
        for (row_of_a, coefficient) in a.chunks_exact(base.inputs).zip(row_of_b) {
            let coefficient = update.scale * coefficient;
            for (weight, term) in row.iter_mut().zip(row_of_a) {
                *weight += coefficient * term;
            }
        }
        let length = row.iter().map(|weight| weight * weight).sum::<f32>().sqrt();
        // A row of zeros has no direction to scale.
        factors.push(if length == 0.0 { 0.0 } else { magnitude / length });
    }
    Ok(factors)
}
