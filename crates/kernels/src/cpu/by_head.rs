//! A linear layer with a matrix for each head. It runs as experts do: rows are grouped by matrix, so each is read once.

use super::linear::{Activations, Linear, Product, Workspace};
use super::memory::{Arena, Buffer};
use crate::{DeviceError, MatrixSource, Write};

/// Tokens multiplied at once, which bounds the working memory.
const TOKENS_AT_ONCE: usize = 64;

pub(super) fn pack(
    source: &MatrixSource<'_>,
    heads: usize,
    arena: &mut Arena,
    workspace: &mut Workspace,
) -> Result<Linear, DeviceError> {
    assert!(heads > 0 && source.rows.is_multiple_of(heads) && source.bias.is_none() && source.gate.is_none());
    let rows = source.rows / heads;
    let mut layers = Vec::with_capacity(heads);
    for head in 0..heads {
        let read = |first_row: usize, out: &mut [u8]| (source.read)(head * rows + first_row, out);
        let own = MatrixSource { rows, read: &read, ..*source };
        layers.push(own.as_encoded(|own| Linear::pack(own, arena, workspace))?);
    }
    Ok(Linear::of_heads(layers))
}

/// The size of the activation buffers that the layer needs: the number of rows, and the two widths.
pub(super) fn needs(layer: &Linear) -> [usize; 3] {
    let heads = layer.heads();
    [heads.len() * TOKENS_AT_ONCE, heads[0].inputs(), heads[0].outputs()]
}

/// Multiplies the first `tokens` rows of `x`.
pub(super) fn multiply(
    (x, tokens): (&Buffer, usize),
    layer: &Linear,
    (workspace, Activations { inputs, outputs }): (&mut Workspace, &mut Activations),
    out: &mut Buffer,
) {
    assert!(x.width == layer.inputs() && out.width == layer.outputs());
    let heads = layer.heads();
    let out = out.share();
    for first in (0..tokens).step_by(TOKENS_AT_ONCE) {
        // A row of the activations is one head of one token, in order of heads.
        let count = TOKENS_AT_ONCE.min(tokens - first);
        let rows: Vec<usize> = (0..heads.len() * count).collect();
        let grain = workspace.pool.grain(rows.len(), TOKENS_AT_ONCE);

        let width = inputs.width;
        let gathered = inputs.share();
        workspace.pool.run(rows.len(), grain, &|_, own| {
            for row in own {
                let head = &x.row(first + row % count)[row / count * width..][..width];
                // SAFETY: each row belongs to one task.
                unsafe { gathered.columns(row, 0, width) }.copy_from_slice(head);
            }
        });

        let groups: Vec<_> = heads.iter().map(|head| (head, count)).collect();
        Product { x: inputs, rows: &rows, groups: &groups, write: Write::Replace, out: outputs }.run(workspace);

        let width = outputs.width;
        workspace.pool.run(rows.len(), grain, &|_, own| {
            for row in own {
                // SAFETY: each head of each token belongs to one task.
                let head = unsafe { out.columns(first + row % count, row / count * width, width) };
                head.copy_from_slice(&outputs.row(row)[..width]);
            }
        });
    }
}
