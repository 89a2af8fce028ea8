//! A linear layer, whose parts may be quantized in different ways.
//!
//! A kernel takes weights of one kind, so each part is multiplied by itself. Without a gate, the parts fill neighbouring
//! columns of the output. With one, the second part's product is scaled by the first as it is stored.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use super::matmul::{Combine, Destination, Matmul};
use super::matrix::Matrix;
use super::memory::{Arena, Buffer, Scratch};
use super::narrow::Narrow;
use super::pool::Pool;
use super::simd::Isa;
use crate::{Activation, DeviceError, EncodedSource, Write};

/// The CPU's linear layer.
pub struct Linear {
    kind: Kind,
    /// If this is a rank's shard of an embedding table or output head, the number of tokens in the whole table.
    pub(super) whole_table: Option<usize>,
}

enum Kind {
    Parts(Parts),
    Narrow(Narrow),
    /// A layer of one shape for each head. It is multiplied by `by_head`, and never as a whole.
    Heads(Vec<Linear>),
}

struct Parts {
    parts: Vec<Matrix>,
    /// The gate's activation, if the gate and the up projection are separate parts. A single part applies its own gate.
    gate: Option<Activation>,
}

/// The threads and scratch memory that linear layers run on.
pub(crate) struct Workspace {
    pub(crate) isa: Isa,
    pub(crate) pool: Pool,
    pub(crate) scratch: Scratch,
    /// Buffers for the slice products of narrow layers, keyed by their rows and width.
    slice_products: HashMap<[usize; 2], Buffer>,
}

impl Workspace {
    pub(crate) fn new(isa: Isa, pool: Pool) -> Self {
        Self { isa, pool, scratch: Scratch::default(), slice_products: HashMap::new() }
    }
}

/// The inputs and the outputs of a product that is grouped by matrix, with a row for each pairing of a token with a matrix.
/// Layers of one shape share them.
pub(crate) struct Activations {
    pub(crate) inputs: Buffer,
    pub(crate) outputs: Buffer,
}

impl Activations {
    pub(crate) fn new([rows, inputs, outputs]: [usize; 3]) -> Result<Self, DeviceError> {
        Ok(Self { inputs: Buffer::new(rows, inputs)?, outputs: Buffer::new(rows, outputs)? })
    }
}

impl Linear {
    fn new(kind: Kind) -> Self {
        Self { kind, whole_table: None }
    }

    pub(crate) fn of_heads(heads: Vec<Self>) -> Self {
        Self::new(Kind::Heads(heads))
    }

    /// The layer of each head. A plain layer has none.
    pub(crate) fn heads(&self) -> &[Self] {
        if let Kind::Heads(heads) = &self.kind { heads } else { &[] }
    }

    pub(crate) fn pack(
        source: &EncodedSource<'_>,
        arena: &mut Arena,
        workspace: &mut Workspace,
    ) -> Result<Self, DeviceError> {
        source.check()?;
        let Workspace { isa, ref pool, .. } = *workspace;
        let Some(narrow) = Narrow::pack(source, isa, arena, pool)? else {
            return Ok(Self::new(Kind::Parts(Parts::pack(source, isa, arena, pool)?)));
        };
        if let Entry::Vacant(entry) = workspace.slice_products.entry(narrow.needs()) {
            let [rows, width] = narrow.needs();
            entry.insert(Buffer::new(rows, width)?);
        }
        Ok(Self::new(Kind::Narrow(narrow)))
    }

    pub(crate) fn inputs(&self) -> usize {
        match &self.kind {
            Kind::Parts(layer) => layer.parts[0].shape.inputs,
            Kind::Narrow(layer) => layer.inputs,
            Kind::Heads(heads) => heads.len() * heads[0].inputs(),
        }
    }

    pub(crate) fn outputs(&self) -> usize {
        match &self.kind {
            Kind::Parts(Parts { parts, gate: Some(_) }) => parts[0].shape.outputs,
            Kind::Parts(Parts { parts, gate: None }) => parts.iter().map(|part| part.shape.outputs).sum(),
            Kind::Narrow(layer) => layer.outputs(),
            Kind::Heads(heads) => heads.len() * heads[0].outputs(),
        }
    }

    /// Replaces the activation of a gated layer. The weights are packed alike for every activation.
    pub(crate) fn set_activation(&mut self, activation: Activation) {
        let gate = match &mut self.kind {
            Kind::Parts(Parts { gate: Some(gate), .. }) => Some(gate),
            Kind::Parts(Parts { parts, gate: None }) => parts[0].shape.gate.as_mut(),
            Kind::Narrow(_) | Kind::Heads(_) => None,
        };
        *gate.expect("the layer has a gate") = activation;
    }

    /// Copies out one output's weights, to a padded row.
    pub(crate) fn copy_row(&self, isa: Isa, row: usize, out: &mut [f32]) {
        match &self.kind {
            Kind::Parts(layer) => layer.copy_row(isa, row, out),
            Kind::Narrow(layer) => layer.copy_row(isa, row, out),
            Kind::Heads(_) => panic!("a matrix for each head is no table"),
        }
    }

    /// The size of the weights in bytes. `None` for a narrow or per-head layer, which can run only on the device that
    /// loaded it.
    pub(crate) fn plain_bytes(&self) -> Option<usize> {
        Some(self.parts()?.parts.iter().map(|part| part.shape.panels() * part.shape.panel_bytes()).sum())
    }

    /// Whether it finishes a product before it adds that to an output. A narrow layer adds its slices one by one, which rounds differently.
    pub(crate) fn adds_whole_products(&self) -> bool {
        self.parts().is_some()
    }

    fn parts(&self) -> Option<&Parts> {
        if let Kind::Parts(parts) = &self.kind { Some(parts) } else { None }
    }

    /// Whether each part of this layer can use the same kernel as the matching part of `other`.
    fn is_like(&self, other: &Self) -> bool {
        let Some((a, b)) = self.parts().zip(other.parts()) else { return false };
        let shapes = a.parts.iter().map(|part| &part.shape);
        a.gate == b.gate && shapes.eq(b.parts.iter().map(|part| &part.shape))
    }
}

impl Parts {
    fn pack(source: &EncodedSource<'_>, isa: Isa, arena: &mut Arena, pool: &Pool) -> Result<Self, DeviceError> {
        if source.parts.len() == 1 {
            return Ok(Self { parts: vec![Matrix::pack(source, isa, arena, pool)?], gate: None });
        }
        let mut parts = Vec::new();
        let mut first_row = 0;
        for part in source.parts {
            let bias = source.bias.map(|bias| &bias[first_row..][..part.rows]);
            let alone = EncodedSource { parts: &[*part], bias, gate: None, ..*source };
            parts.push(Matrix::pack(&alone, isa, arena, pool)?);
            first_row += part.rows;
        }
        Ok(Self { parts, gate: source.gate.map(Activation::Gate) })
    }

    fn copy_row(&self, isa: Isa, mut row: usize, out: &mut [f32]) {
        assert!(self.gate.is_none());
        for part in &self.parts {
            if row < part.shape.outputs {
                return part.copy_row(isa, row, out);
            }
            row -= part.shape.outputs;
        }
        panic!("the matrix has no such row");
    }

    /// The first output column of a part's product, and how the product combines with the existing output.
    fn place(&self, part: usize, write: Write) -> (usize, Combine) {
        let first_column = self.parts[..part].iter().map(|earlier| earlier.shape.outputs).sum();
        match (self.gate, write) {
            (None, Write::Replace) => (first_column, Combine::Replace),
            (None, Write::Add) => (first_column, Combine::Add),
            (Some(_), Write::Replace) if part == 0 => (0, Combine::Replace),
            (Some(gate), Write::Replace) => (0, Combine::Gate(gate)),
            (Some(_), Write::Add) => panic!("a gated layer of two parts cannot add to its output"),
        }
    }
}

/// Rows of `x`, through linear layers.
pub(crate) struct Product<'a> {
    pub(crate) x: &'a Buffer,
    /// Which rows of `x` to multiply. The `i`th of them gives row `i` of `out`.
    pub(crate) rows: &'a [usize],
    /// Layers of the same size, each with how many of `rows`, in order, it multiplies. A mixture of experts has
    /// several.
    pub(crate) groups: &'a [(&'a Linear, usize)],
    pub(crate) write: Write,
    pub(crate) out: &'a mut Buffer,
}

impl<'a> Product<'a> {
    pub(crate) fn run(self, workspace: &mut Workspace) {
        let Self { x, rows, groups, write, out } = self;
        let Workspace { isa, ref pool, ref mut scratch, ref mut slice_products } = *workspace;
        let rows: Vec<&[f32]> = rows.iter().map(|&row| x.row(row)).collect();
        let mut first_row = 0;
        for alike in groups.chunk_by(|(a, _), (b, _)| a.is_like(b)) {
            let (layer, _) = alike[0];
            assert!(layer.inputs() == x.width && layer.outputs() == out.width);
            let row_count = alike.iter().map(|&(_, count)| count).sum();
            let rows = &rows[first_row..][..row_count];
            match &layer.kind {
                Kind::Narrow(layer) => {
                    let products = slice_products.get_mut(&layer.needs()).expect("loading the layer made this");
                    layer.multiply((isa, pool, scratch), rows, products, (out, first_row, write));
                }
                Kind::Heads(_) => panic!("a matrix for each head is only for `linear_by_head`"),
                Kind::Parts(layer) => {
                    // The order matters: a part's padding spills into the columns of the next, which then overwrites it.
                    for part in 0..layer.parts.len() {
                        let own_part = |&(layer, count): &(&'a Linear, _)| Some((&layer.parts()?.parts[part], count));
                        let groups: Vec<_> = alike.iter().filter_map(own_part).collect();
                        let (first_column, combine) = layer.place(part, write);
                        let destination = Destination { first_row, first_column, combine };
                        Matmul { rows, groups: &groups, destination, out }.run(isa, pool, scratch);
                    }
                }
            }
            first_row += row_count;
        }
    }
}
