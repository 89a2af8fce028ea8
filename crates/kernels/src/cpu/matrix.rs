//! Weights, packed into panels that a kernel reads front to back.
//!
//! A panel is `[input][2 * lanes]`: two vectors of outputs for each input. With a gate, the first vector
//! is the gate and the second is what it scales, so the activation happens in registers. `mxfp4` and `pairs`
//! have layouts of their own. A panel of encoded weights is its `planes`, and then its `codes`.

use std::sync::Mutex;

use super::memory::{Arena, CACHE_LINE, Disjoint, Slab};
use super::pairs::{self, GROUPS_PER_SPAN, PairLayout, PairType};
use super::pool::Pool;
use super::simd::{Isa, Simd, vectorized, with_dot, with_simd};
use super::tile::{Element, with_element};
use super::{codes, mxfp4, planes};
use crate::quantize::Quantizer;
use crate::{
    Activation, CODE_GROUP, DeviceError, Dtype, EncodedSource, Encoding, Format, MatrixPart, Storage, hadamard,
};

/// A cache line of activations.
pub(crate) const CHUNK: usize = 16;

/// Rows of a linear layer that are all stored in one way.
pub(crate) struct Matrix {
    pub(crate) data: Slab,
    pub(crate) shape: Shape,
    /// `[panel][2 * lanes]`. It is `None` for a layer without a bias, since reading zeros would cost a cache miss for
    /// each panel.
    pub(crate) bias: Option<Vec<f32>>,
    /// The input that each stored column multiplies, if they are not in order.
    pub(crate) column_order: Option<Vec<u32>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Shape {
    /// What the panels hold, after any quantization.
    pub(crate) storage: Storage,
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    pub(crate) lanes: usize,
    pub(crate) gate: Option<Activation>,
    /// Set if 16-bit weights are laid out in pairs.
    pub(crate) pairs: Option<PairType>,
    /// Whether each group of weights has been through the Hadamard transform.
    pub(crate) is_rotated: bool,
    /// Where the weights begin in a panel that starts with their scales.
    pub(crate) codes_start: usize,
    panel_bytes: usize,
}

impl Shape {
    fn new(source: &EncodedSource<'_>, quantizer: Option<Quantizer>, isa: Isa) -> Self {
        let inputs = source.inputs;
        let gate = source.gate.map(Activation::Gate);
        let lanes = isa.lanes();
        let storage = quantizer.map_or(source.parts[0].storage, |quantizer| Storage::Encoded(quantizer.encoding()));
        let pairs = match (storage, isa.precision()) {
            (_, Dtype::F32) => None,
            (Storage::Plain(Format::Float(Dtype::Bf16)), Dtype::Bf16) => Some(PairType::Bf16),
            (Storage::Plain(Format::Float(Dtype::Bf16 | Dtype::F16)), _) => Some(PairType::Int16),
            _ => None,
        };
        let scale_bytes = match (&storage, pairs) {
            (Storage::Encoded(encoding), _) => planes::bytes(encoding, inputs, lanes),
            (_, Some(PairType::Int16)) => inputs.div_ceil(GROUPS_PER_SPAN * CODE_GROUP) * 2 * lanes * size_of::<f32>(),
            _ => 0,
        };
        let codes_start = scale_bytes.next_multiple_of(CACHE_LINE);
        let padded_inputs = inputs.next_multiple_of(CODE_GROUP);
        let row_bytes = match &storage {
            Storage::Plain(format) => format.row_bytes(padded_inputs),
            Storage::Encoded(encoding) => padded_inputs * encoding.codes.bits() / 8,
        };
        let panel_bytes = codes_start + row_bytes * 2 * lanes;
        let is_rotated = quantizer.is_some_and(Quantizer::is_rotated);
        Self { storage, inputs, outputs: source.outputs(), lanes, gate, pairs, is_rotated, codes_start, panel_bytes }
    }

    fn pair_layout(&self) -> Option<PairLayout> {
        Some(PairLayout { kind: self.pairs?, inputs: self.inputs, lanes: self.lanes, words_start: self.codes_start })
    }

    pub(crate) fn outputs_per_panel(&self) -> usize {
        if self.gate.is_some() { self.lanes } else { 2 * self.lanes }
    }

    pub(crate) fn panels(&self) -> usize {
        self.outputs.div_ceil(self.outputs_per_panel())
    }

    /// The groups of inputs in a row. The last is padded with zeros.
    pub(crate) fn groups(&self) -> usize {
        self.inputs.div_ceil(CODE_GROUP)
    }

    pub(crate) fn padded_inputs(&self) -> usize {
        self.groups() * CODE_GROUP
    }

    /// Elements in a panel.
    pub(crate) fn panel_len(&self) -> usize {
        self.padded_inputs() * 2 * self.lanes
    }

    #[inline]
    pub(crate) fn panel_bytes(&self) -> usize {
        self.panel_bytes
    }

    /// The first source row of one of a panel's two vectors, and how many of its lanes are not padding.
    fn source_rows(&self, panel: usize, half: usize) -> (usize, usize) {
        let (offset, output) = match self.gate {
            Some(_) => (half * self.outputs, panel * self.lanes),
            None => (0, (2 * panel + half) * self.lanes),
        };
        (offset + output, self.outputs.saturating_sub(output).min(self.lanes))
    }
}

impl Matrix {
    /// `source` has one part, and has been checked.
    pub(crate) fn pack(
        source: &EncodedSource<'_>,
        isa: Isa,
        arena: &mut Arena,
        pool: &Pool,
    ) -> Result<Self, DeviceError> {
        let part = &source.parts[0];
        let quantizer = Quantizer::of(part.storage, source.quantization).map(Quantizer::rotated);
        let shape = Shape::new(source, quantizer, isa);
        let lanes = shape.lanes;
        let mut data = arena.alloc(shape.panels() * shape.panel_bytes())?;
        match (shape.storage, shape.pair_layout()) {
            (Storage::Encoded(encoding), _) => {
                pack_panels(part, &shape, data.as_mut_slice(), pool, |rows, half, panel| {
                    let quantize =
                        |quantizer: Quantizer| with_simd!(isa, |simd| quantize(simd, quantizer, rows, shape.inputs));
                    let quantized = quantizer.map(quantize);
                    transpose_encoded(isa, quantized.as_deref().unwrap_or(rows), &shape, &encoding, half, panel);
                })
            }
            (Storage::Plain(Format::Float(dtype)), Some(layout)) => {
                pack_panels(part, &shape, data.as_mut_slice(), pool, |rows, half, panel| {
                    with_dot!(isa, |dot| pairs::transpose(dot, rows, dtype, layout, half, panel))
                })
            }
            (Storage::Plain(Format::Float(dtype)), None) => with_element!(dtype, |E| {
                pack_panels(part, &shape, data.as_mut_slice::<E>(), pool, |rows, half, panel| {
                    transpose(rows, &shape, half, panel)
                })
            }),
            (Storage::Plain(Format::Mxfp4), _) => {
                pack_panels(part, &shape, data.as_mut_slice(), pool, |rows, half, panel| {
                    mxfp4::transpose(rows, lanes, half, panel)
                })
            }
        }?;

        let bias = source.bias.map(|source| {
            let mut bias = vec![0.0; shape.panels() * 2 * lanes];
            for (vector, bias) in bias.chunks_mut(lanes).enumerate() {
                let (first, count) = shape.source_rows(vector / 2, vector % 2);
                bias.iter_mut().zip(source.iter().skip(first).take(count)).for_each(|(to, from)| *to = *from);
            }
            bias
        });
        Ok(Self { data, shape, bias, column_order: part.column_order.map(<[u32]>::to_vec) })
    }

    /// Copies out one output's weights. An embedding is looked up this way, so a tied one is stored once.
    pub(crate) fn copy_row(&self, isa: Isa, row: usize, out: &mut [f32]) {
        let Shape { storage, inputs, outputs, lanes, gate, .. } = self.shape;
        assert!(row < outputs && gate.is_none());
        if let Some(layout) = self.shape.pair_layout() {
            return pairs::extract(layout, self.panel_of(row), row % (2 * lanes), &mut out[..inputs]);
        }
        let dtype = match storage {
            Storage::Plain(Format::Float(dtype)) => dtype,
            Storage::Plain(Format::Mxfp4) => panic!("an MXFP4 matrix cannot be looked up"),
            Storage::Encoded(encoding) => return self.decode_row(isa, &encoding, row, out),
        };
        let panel = row / (2 * lanes) * self.shape.panel_len();
        with_element!(dtype, |E| {
            let first = panel + E::position(row / lanes % 2, row % lanes, lanes);
            let weights = self.data.as_slice::<E>()[first..].iter().step_by(2 * lanes);
            out[..inputs].iter_mut().zip(weights).for_each(|(out, weight)| *out = weight.widen());
        });
    }

    /// The bytes of the panel that has this row.
    fn panel_of(&self, row: usize) -> &[u8] {
        let panel_bytes = self.shape.panel_bytes();
        &self.data.as_slice()[row / (2 * self.shape.lanes) * panel_bytes..][..panel_bytes]
    }

    fn decode_row(&self, isa: Isa, encoding: &Encoding, row: usize, out: &mut [f32]) {
        let Shape { inputs, lanes, codes_start, .. } = self.shape;
        let panel = self.panel_of(row);
        let half = row / lanes % 2;
        let lane = row % lanes;
        let mut encoded = vec![0; encoding.row_bytes(inputs)];
        let (row_codes, row_planes) = encoding.split_row_mut(&mut encoded, inputs);
        planes::extract(encoding, lanes, [half, lane], panel, row_planes);
        with_dot!(isa, |dot| codes::extract(dot, encoding.codes, [half, lane], &panel[codes_start..], row_codes));
        // A rotation spreads weights into the padding, which has the same planes.
        let mut weights =
            encoding.decode(&encoded, if self.shape.is_rotated { self.shape.padded_inputs() } else { inputs });
        if self.shape.is_rotated {
            hadamard::rotate(&mut weights);
        }
        match &self.column_order {
            None => out[..inputs].copy_from_slice(&weights[..inputs]),
            Some(order) => {
                for (&input, weight) in order.iter().zip(weights) {
                    out[input as usize] = weight;
                }
            }
        }
    }
}

/// Compiles the quantizer's loops for the instruction set.
fn quantize<S: Simd>(simd: S, quantizer: Quantizer, rows: &[u8], inputs: usize) -> Vec<u8> {
    vectorized!(simd, quantizer.encode(rows, inputs))
}

/// Spreads encoded rows over the lanes of one of a panel's vectors.
fn transpose_encoded(isa: Isa, rows: &[u8], shape: &Shape, encoding: &Encoding, half: usize, panel: &mut [u8]) {
    let (panel_planes, panel_codes) = panel.split_at_mut(shape.codes_start);
    let rows = rows.chunks_exact(encoding.row_bytes(shape.inputs));
    let mut codes_of_lanes = Vec::new();
    for (lane, row) in rows.enumerate() {
        let (row_codes, row_planes) = encoding.split_row(row, shape.inputs);
        planes::insert(encoding, shape.lanes, [half, lane], row_planes, panel_planes);
        codes_of_lanes.push(row_codes);
    }
    with_dot!(isa, |dot| codes::insert(dot, encoding.codes, half, &codes_of_lanes, panel_codes));
}

/// Reads the rows of each half of each panel, and has `transpose` put them in place.
fn pack_panels<E: bytemuck::Pod + Send>(
    part: &MatrixPart<'_>,
    shape: &Shape,
    packed: &mut [E],
    pool: &Pool,
    transpose: impl Fn(&[u8], usize, &mut [E]) + Sync,
) -> std::io::Result<()> {
    let packed = Disjoint::new(packed);
    let row_bytes = part.storage.row_bytes(shape.inputs);
    let panel_len = shape.panel_bytes() / size_of::<E>();
    let outcome = Mutex::new(Ok(()));
    // As in a product, threads share the panels out in order, so each is the first to touch the memory that it will read.
    pool.run(shape.panels(), pool.grain(shape.panels(), 4), &|_, panels| {
        let mut rows = vec![0; shape.lanes * row_bytes];
        for (panel, half) in panels.flat_map(|panel| [(panel, 0), (panel, 1)]) {
            let (first, count) = shape.source_rows(panel, half);
            if count == 0 {
                continue;
            }
            let rows = &mut rows[..count * row_bytes];
            if let Err(error) = (part.read)(first, rows) {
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
fn transpose<E: Element>(rows: &[u8], shape: &Shape, half: usize, panel: &mut [E]) {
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
