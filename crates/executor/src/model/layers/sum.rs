//! Sums the ranks' partial results of a branch's output.

use hilt_kernels::{Device, Write};

use super::scratch::Context;
use crate::model::shard::Shard;

/// Writes the sum of every rank's `term` to `out`. A `term` is told how to write its output and where.
pub(super) fn sum_over_ranks<D: Device>(
    context: &mut Context<'_, D>,
    shard: Shard,
    (write, out): (Write, &mut D::Buffer),
    term: impl FnOnce(&mut Context<'_, D>, Write, &mut D::Buffer),
) {
    // The existing contents of `out` are the same on every rank, so only the first rank includes them in the sum.
    term(context, if shard.is_first() { write } else { Write::Replace }, out);
    if !shard.is_whole() {
        context.device.all_reduce(out);
    }
}
