//! Weights, packed into panels that a kernel reads front to back.
//!
//! A panel is `[input][2 * lanes]`: two vectors of outputs for each input. With a gate, the first vector
//! is the gate and the second is what it scales, so the activation happens in registers. Weights keep the
//! checkpoint's format unless they are quantized. `mxfp4` and `codes` have those layouts.

use std::sync::Mutex;

use super::memory::{Arena, Disjoint, Slab};
use super::pool::Pool;
use super::simd::{Isa, with_dot};
use super::tile::{Element, with_element};
use super::{codes, mxfp4};
use crate::quantize::{Codebook, GROUP};
use crate::{DeviceError, Format, Gate, MatrixSource};

/// Inputs are padded with zeros to a multiple of this, which is a cache line of activations, or to whole groups.
pub(crate) const CHUNK: usize = 16;

/// The CPU's linear layer.
pub struct Matrix {
    pub(crate) data: Slab,
    pub(crate) shape: Shape,
    /// `[panel][2 * lanes]`, zero where the layer has none.
    pub(crate) bias: Vec<f32>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Shape {
    /// The source's.
    pub(crate) format: Format,
    /// Set if the weights are quantized.
    pub(crate) codebook: Option<Codebook>,
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    pub(crate) lanes: usize,
    pub(crate) gate: Option<Gate>,
}

impl Shape {
    pub(crate) fn outputs_per_panel(self) -> usize {
        if self.gate.is_some() { self.lanes } else { 2 * self.lanes }
    }

    pub(crate) fn panels(self) -> usize {
        self.outputs.div_ceil(self.outputs_per_panel())
    }

    pub(crate) fn padded_inputs(self) -> usize {
        self.inputs.next_multiple_of(if self.codebook.is_some() { GROUP } else { CHUNK })
    }

    /// Elements in a panel.
    pub(crate) fn panel_len(self) -> usize {
        self.padded_inputs() * 2 * self.lanes
    }

    pub(crate) fn panel_bytes(self) -> usize {
        match self.codebook {
            Some(codebook) => {
                self.padded_inputs() / GROUP * codes::group_bytes(self.lanes, codes::vectors_per_step(codebook))
            }
            None => self.format.row_bytes(self.padded_inputs()) * 2 * self.lanes,
        }
    }

    /// The first source row of one of a panel's two vectors, and how many of its lanes are not padding.
    fn source_rows(self, panel: usize, half: usize) -> (usize, usize) {
        let (offset, output) = match self.gate {
            Some(_) => (half * self.outputs, panel * self.lanes),
            None => (0, (2 * panel + half) * self.lanes),
        };
        (offset + output, self.outputs.saturating_sub(output).min(self.lanes))
    }
}

impl Matrix {
    pub(crate) fn pack(
        source: &MatrixSource<'_>,
        isa: Isa,
        arena: &mut Arena,
        pool: &Pool,
    ) -> Result<Self, DeviceError> {
        source.check()?;
        let MatrixSource { format, inputs, gate, quantization, .. } = *source;
        let codebook = Codebook::of(format, quantization);
        let lanes = isa.lanes();
        let shape = Shape { format, codebook, inputs, outputs: source.outputs(), lanes, gate };
        let mut data = arena.alloc(shape.panels() * shape.panel_bytes())?;
        match (codebook, format) {
            (Some(codebook), _) => pack_panels(source, shape, data.as_mut_slice(), pool, |rows, half, panel| {
                with_dot!(isa, |dot| codes::transpose(dot, rows, format, inputs, codebook, half, panel))
            }),
            (None, Format::Float(dtype)) => with_element!(dtype, |E| {
                pack_panels(source, shape, data.as_mut_slice::<E>(), pool, |rows, half, panel| {
                    transpose(rows, shape, half, panel)
                })
            }),
            (None, Format::Mxfp4) => pack_panels(source, shape, data.as_mut_slice(), pool, |rows, half, panel| {
                mxfp4::transpose(rows, lanes, half, panel)
            }),
        }?;

        let mut bias = vec![0.0; shape.panels() * 2 * lanes];
        if let Some(source) = source.bias {
            for (vector, bias) in bias.chunks_mut(lanes).enumerate() {
                let (first, count) = shape.source_rows(vector / 2, vector % 2);
                bias.iter_mut().zip(source.iter().skip(first).take(count)).for_each(|(to, from)| *to = *from);
            }
        }
        Ok(Self { data, shape, bias })
    }

    /// Copies out one output's weights. An embedding is looked up this way, so a tied one is stored once.
    pub(crate) fn copy_row(&self, isa: Isa, row: usize, out: &mut [f32]) {
        let Shape { format: Format::Float(dtype), codebook, inputs, outputs, lanes, gate: None } = self.shape else {
            panic!("only a plain matrix can be looked up");
        };
        assert!(row < outputs);
        if let Some(codebook) = codebook {
            let panel = &self.data.as_slice()[row / (2 * lanes) * self.shape.panel_bytes()..];
            let place = (row / lanes % 2, row % lanes);
            return with_dot!(isa, |dot| codes::restore(dot, panel, codebook, place, &mut out[..inputs]));
        }
        let panel = row / (2 * lanes) * self.shape.panel_len();
        with_element!(dtype, |E| {
            let first = panel + E::position(row / lanes % 2, row % lanes, lanes);
            let weights = self.data.as_slice::<E>()[first..].iter().step_by(2 * lanes);
            out[..inputs].iter_mut().zip(weights).for_each(|(out, weight)| *out = weight.widen());
        });
    }
}

/// Reads the rows of each half of each panel, and has `transpose` put them in place.
fn pack_panels<E: bytemuck::Pod + Send>(
    source: &MatrixSource<'_>,
    shape: Shape,
    packed: &mut [E],
    pool: &Pool,
    transpose: impl Fn(&[u8], usize, &mut [E]) + Sync,
) -> std::io::Result<()> {
    let packed = Disjoint::new(packed);
    let row_bytes = shape.format.row_bytes(shape.inputs);
    let panel_len = shape.panel_bytes() / size_of::<E>();
    let outcome = Mutex::new(Ok(()));
    pool.run(shape.panels(), 4, &|_, panels| {
        let mut rows = vec![0; shape.lanes * row_bytes];
        for (panel, half) in panels.flat_map(|panel| [(panel, 0), (panel, 1)]) {
            let (first, count) = shape.source_rows(panel, half);
            if count == 0 {
                continue;
            }
            let rows = &mut rows[..count * row_bytes];
            if let Err(error) = (source.read)(first, rows) {
                *outcome.lock().expect("nothing panics under this lock") = Err(error);
                return;
            }
            // SAFETY: each panel belongs to one task.
            let panel = unsafe { packed.part(panel * panel_len, panel_len) };
            transpose(rows, half, panel);
        }
    });
    outcome.into_inner().expect("nothing panics under this lock")
}

/// Spreads source rows over the lanes of one of a panel's vectors, a block that fits L1 at a time.
fn transpose<E: Element>(rows: &[u8], shape: Shape, half: usize, panel: &mut [E]) {
    const BLOCK: usize = 128;
    let size = size_of::<E>();
    let width = 2 * shape.lanes;
    for (block, panel) in panel.chunks_mut(BLOCK * width).enumerate() {
        for (lane, row) in rows.chunks_exact(shape.inputs * size).enumerate() {
            let position = E::position(half, lane, shape.lanes);
            for (pair, element) in panel.chunks_exact_mut(width).zip(row[block * BLOCK * size..].chunks_exact(size)) {
                pair[position] = E::from_bytes(element);
            }
        }
    }
}
