//! A linear layer, whose parts may be quantized in different ways.
//!
//! A kernel takes weights of one kind, so each part is multiplied by itself. Without a gate, the parts fill neighbouring
//! columns of the output. With one, the second part's product is scaled by the first as it is stored.

use super::matmul::{Combine, Destination, Matmul};
use super::matrix::Matrix;
use super::memory::{Arena, Buffer, Scratch};
use super::pool::Pool;
use super::simd::Isa;
use crate::{DeviceError, EncodedSource, Gate, Write};

/// The CPU's linear layer.
pub struct Linear {
    parts: Vec<Matrix>,
    /// The gate, if it is between two parts. A single part applies its own.
    gate: Option<Gate>,
}

impl Linear {
    pub(crate) fn pack(
        source: &EncodedSource<'_>,
        isa: Isa,
        arena: &mut Arena,
        pool: &Pool,
    ) -> Result<Self, DeviceError> {
        source.check()?;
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
        Ok(Self { parts, gate: source.gate })
    }

    pub(crate) fn inputs(&self) -> usize {
        self.parts[0].shape.inputs
    }

    pub(crate) fn outputs(&self) -> usize {
        match self.gate {
            Some(_) => self.parts[0].shape.outputs,
            None => self.parts.iter().map(|part| part.shape.outputs).sum(),
        }
    }

    /// Copies out one output's weights.
    pub(crate) fn copy_row(&self, isa: Isa, mut row: usize, out: &mut [f32]) {
        assert!(self.gate.is_none());
        for part in &self.parts {
            if row < part.shape.outputs {
                return part.copy_row(isa, row, out);
            }
            row -= part.shape.outputs;
        }
        panic!("the matrix has no such row");
    }

    /// Whether one kernel can take each part of both.
    fn is_like(&self, other: &Self) -> bool {
        let shapes = self.parts.iter().map(|part| &part.shape);
        self.gate == other.gate && shapes.eq(other.parts.iter().map(|part| &part.shape))
    }

    /// The first column of a part's product, and what it does with what is there.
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
    /// Layers of one size, each with how many of `rows`, in order, it multiplies. Experts are several.
    pub(crate) groups: &'a [(&'a Linear, usize)],
    pub(crate) write: Write,
    pub(crate) out: &'a mut Buffer,
}

impl Product<'_> {
    pub(crate) fn run(self, isa: Isa, pool: &Pool, scratch: &mut Scratch) {
        let Self { x, rows, groups, write, out } = self;
        let mut first_row = 0;
        for alike in groups.chunk_by(|(a, _), (b, _)| a.is_like(b)) {
            let (layer, _) = alike[0];
            assert!(layer.outputs() == out.width);
            let row_count = alike.iter().map(|&(_, count)| count).sum();
            let rows = &rows[first_row..][..row_count];
            // The order matters: a part's padding spills into the columns of the next, which then overwrites it.
            for part in 0..layer.parts.len() {
                let groups: Vec<_> = alike.iter().map(|&(layer, count)| (&layer.parts[part], count)).collect();
                let (first_column, combine) = layer.place(part, write);
                let destination = Destination { first_row, first_column, combine };
                Matmul { x, rows, groups: &groups, destination, out }.run(isa, pool, scratch);
            }
            first_row += row_count;
        }
    }
}
