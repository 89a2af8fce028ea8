//! The scales and offsets of a panel of encoded weights.
//!
//! They are stored as compactly as in the checkpoint, one plane after another. A plane is `[entry][2 * lanes]`. Before
//! a panel is used, its planes are expanded to plain floats, so that kernels need not know their formats. Only a single
//! plane of floats and a [`BlockFactor`] can be read in place.

use super::simd::{Simd, vectorized};
use super::tile::{Element, Pair, with_element};
use crate::encoding::E4M3_OVER_F16;
use crate::{CODE_GROUP, Dtype, Encoding, Factor, Number, Offset, Plane};

/// The bytes of all the planes of a panel.
pub(crate) fn bytes(encoding: &Encoding, inputs: usize, lanes: usize) -> usize {
    encoding.planes().map(|plane| plane.bytes(inputs) * 2 * lanes).sum()
}

/// Where a row's number is among the `2 * lanes` of an entry.
fn position(number: Number, lanes: usize, [half, lane]: [usize; 2]) -> usize {
    match number {
        Number::Float(dtype) => with_element!(dtype, |E| E::position(half, lane, lanes)),
        _ => half * lanes + lane,
    }
}

/// Puts one row's planes in a panel. `place` is the row's vector and lane.
pub(crate) fn insert(
    encoding: &Encoding,
    lanes: usize,
    place: [usize; 2],
    row: [&[u8]; Encoding::MAX_PLANES],
    mut panel: &mut [u8],
) {
    for (Plane { number, .. }, own) in encoding.planes().zip(row) {
        let (plane, rest) = panel.split_at_mut(own.len() * 2 * lanes);
        let size = number.size();
        let start = position(number, lanes, place) * size;
        for (entry, own) in plane.chunks_exact_mut(2 * lanes * size).zip(own.chunks_exact(size)) {
            entry[start..][..size].copy_from_slice(own);
        }
        panel = rest;
    }
}

/// The reverse of [`insert`].
pub(crate) fn extract(
    encoding: &Encoding,
    lanes: usize,
    place: [usize; 2],
    mut panel: &[u8],
    row: [&mut [u8]; Encoding::MAX_PLANES],
) {
    for (Plane { number, .. }, own) in encoding.planes().zip(row) {
        let (plane, rest) = panel.split_at(own.len() * 2 * lanes);
        let size = number.size();
        let start = position(number, lanes, place) * size;
        for (entry, own) in plane.chunks_exact(2 * lanes * size).zip(own.chunks_exact_mut(size)) {
            own.copy_from_slice(&entry[start..][..size]);
        }
        panel = rest;
    }
}

/// A panel's planes as floats, such that `weight = scale * value + offset`. Both lists are `[span][2 * lanes]`.
#[derive(Clone, Copy)]
pub(crate) struct Expanded<'a> {
    pub(crate) scales: &'a [f32],
    /// Empty if the encoding has none.
    pub(crate) offsets: &'a [f32],
}

/// The plane of a K-quant's blocks.
const BLOCKS: Plane = Plane { number: Number::Float(Dtype::F16), span: 256 };

/// A panel's scales or offsets as GGUF's K-quants have them: an f16 for each block, times a signed byte for each of its spans.
#[derive(Clone, Copy, Default)]
pub(crate) struct BlockFactor<'a> {
    blocks: &'a [u8],
    spans: &'a [u8],
}

impl BlockFactor<'_> {
    /// The values for the span `index`. `span` is the inputs in one.
    #[inline(always)]
    pub(crate) fn load<S: Simd>(self, simd: S, span: usize, index: usize) -> Pair<S> {
        let block = load(simd, BLOCKS.number, self.blocks, index * span / BLOCKS.span);
        let own = load(simd, Number::I8, self.spans, index);
        [simd.mul(block[0], own[0]), simd.mul(block[1], own[1])]
    }
}

/// Expands the planes of panels of one shape.
pub(crate) struct Expander<'a, S> {
    simd: S,
    encoding: &'a Encoding,
    inputs: usize,
    /// The inputs that share an expanded scale.
    pub(crate) span: usize,
}

impl<'a, S: Simd> Expander<'a, S> {
    pub(crate) fn new(simd: S, encoding: &'a Encoding, inputs: usize) -> Self {
        Self { simd, encoding, inputs, span: encoding.span() }
    }

    /// The spans in a row.
    pub(crate) fn spans(&self) -> usize {
        self.inputs.next_multiple_of(CODE_GROUP) / self.span
    }

    /// The floats that a panel's planes expand to.
    pub(crate) fn expanded_len(&self) -> usize {
        let lists = if self.encoding.offset == Offset::None { 1 } else { 2 };
        lists * self.spans() * 2 * S::LANES
    }

    /// The type of the only plane, if that has a float for each span, and so can be read where it is.
    pub(crate) fn plain_scales(&self) -> Option<Dtype> {
        match *self.encoding {
            Encoding {
                scale: Factor::Single(Plane { number: Number::Float(dtype), span }),
                offset: Offset::None,
                ..
            } => (span == self.span).then_some(dtype),
            _ => None,
        }
    }

    /// Whether the scales are a [`BlockFactor`], and the offsets too if there are any.
    pub(crate) fn is_in_blocks(&self) -> bool {
        let are_offsets_in_blocks = match self.encoding.offset {
            Offset::None => true,
            Offset::Min(factor) => self.is_block_factor(factor),
            Offset::ZeroPoint(_) => false,
        };
        self.is_block_factor(self.encoding.scale) && are_offsets_in_blocks
    }

    fn is_block_factor(&self, factor: Factor) -> bool {
        factor == Factor::Product(BLOCKS, Plane { number: Number::I8, span: self.span })
    }

    /// Takes the next two planes from `panel`, which are those of a [`BlockFactor`].
    pub(crate) fn take_block_factor<'p>(&self, panel: &mut &'p [u8]) -> BlockFactor<'p> {
        let blocks = self.take(BLOCKS, panel);
        let spans = self.take(Plane { number: Number::I8, span: self.span }, panel);
        BlockFactor { blocks, spans }
    }

    #[inline(never)]
    pub(crate) fn expand<'o>(&self, mut panel: &[u8], out: &'o mut [f32]) -> Expanded<'o> {
        let simd = self.simd;
        let (scales, offsets) = out[..self.expanded_len()].split_at_mut(self.spans() * 2 * S::LANES);
        self.expand_factor(self.encoding.scale, &mut panel, scales);
        match self.encoding.offset {
            Offset::None => {}
            Offset::Min(factor) => self.expand_factor(factor, &mut panel, offsets),
            Offset::ZeroPoint(plane) => {
                self.apply(plane, &mut panel, offsets, Operation::Copy);
                vectorized!(simd, {
                    for (offset, scale) in offsets.iter_mut().zip(&*scales) {
                        *offset *= -scale;
                    }
                });
            }
        }
        Expanded { scales, offsets }
    }

    /// With a small batch, expanding a panel is amortized over only a few rows, so the most common factors have
    /// specialized loops.
    fn expand_factor(&self, factor: Factor, panel: &mut &[u8], out: &mut [f32]) {
        match factor {
            Factor::Single(plane @ Plane { number: Number::Float(dtype), span }) if span == self.span => {
                let bytes = self.take(plane, panel);
                with_element!(dtype, |E| widen::<S, E>(self.simd, bytes, out));
            }
            _ if self.is_block_factor(factor) => self.expand_blocks(self.take_block_factor(panel), out),
            Factor::Single(plane) => self.apply(plane, panel, out, Operation::Copy),
            Factor::Product(first, second) => {
                self.apply(first, panel, out, Operation::Copy);
                self.apply(second, panel, out, Operation::Multiply);
            }
            Factor::Quotient(first, second) => {
                self.apply(first, panel, out, Operation::Copy);
                self.apply(second, panel, out, Operation::Divide);
            }
        }
    }

    /// Takes the bytes of the next plane from `panel`.
    fn take<'p>(&self, plane: Plane, panel: &mut &'p [u8]) -> &'p [u8] {
        let (bytes, rest) = panel.split_at(plane.bytes(self.inputs) * 2 * S::LANES);
        *panel = rest;
        bytes
    }

    fn expand_blocks(&self, factor: BlockFactor<'_>, out: &mut [f32]) {
        let simd = self.simd;
        vectorized!(simd, {
            for (index, out) in out.chunks_exact_mut(2 * S::LANES).enumerate() {
                let [first, second] = factor.load(simd, self.span, index);
                simd.write(out, first);
                simd.write(&mut out[S::LANES..], second);
            }
        });
    }

    /// Takes the next plane from `panel`, and applies each of its entries to the spans that it covers.
    fn apply(&self, plane: Plane, panel: &mut &[u8], out: &mut [f32], operation: Operation) {
        let simd = self.simd;
        let bytes = self.take(plane, panel);
        // A plane's span may be longer than the row.
        let entry_len = (plane.span / self.span).min(self.spans()) * 2 * S::LANES;
        vectorized!(simd, {
            for (entry, out) in out.chunks_mut(entry_len).enumerate() {
                let values = load(simd, plane.number, bytes, entry);
                for out in out.chunks_exact_mut(2 * S::LANES) {
                    let (first, second) = out.split_at_mut(S::LANES);
                    operation.apply(simd, first, values[0]);
                    operation.apply(simd, second, values[1]);
                }
            }
        });
    }
}

/// Widens a plane of floats that has an entry for each span.
fn widen<S: Simd, E: Element>(simd: S, plane: &[u8], out: &mut [f32]) {
    vectorized!(simd, {
        let entries = plane.chunks_exact(2 * S::LANES * size_of::<E>());
        for (entry, out) in entries.zip(out.chunks_exact_mut(2 * S::LANES)) {
            // SAFETY: an entry is a pair of vectors of these elements.
            let [first, second] = unsafe { E::load_pair(simd, entry.as_ptr().cast()) };
            simd.write(out, first);
            simd.write(&mut out[S::LANES..], second);
        }
    });
}

#[derive(Clone, Copy)]
enum Operation {
    Copy,
    Multiply,
    Divide,
}

impl Operation {
    #[inline(always)]
    fn apply<S: Simd>(self, simd: S, out: &mut [f32], value: S::V) {
        let zero = simd.splat(0.0);
        let result = match self {
            Self::Copy => value,
            Self::Multiply => simd.mul(simd.read(out), value),
            // Lanes that are only padding have a divisor of 0, and must still give 0.
            Self::Divide => simd.if_greater(value, zero, simd.div(simd.read(out), value), zero),
        };
        simd.write(out, result);
    }
}

/// One entry of a plane.
#[inline(always)]
fn load<S: Simd>(simd: S, number: Number, plane: &[u8], entry: usize) -> Pair<S> {
    let entry_bytes = 2 * S::LANES * number.size();
    let index = if number == Number::U4 { entry / 2 } else { entry };
    let first = plane[index * entry_bytes..][..entry_bytes].as_ptr();
    let second = first.wrapping_add(S::LANES);
    // SAFETY: the slicing has checked that two vectors of this kind of number are there.
    unsafe {
        match number {
            Number::Float(dtype) => with_element!(dtype, |E| E::load_pair(simd, first.cast())),
            Number::I8 => [simd.load_i8(first), simd.load_i8(second)],
            Number::U4 => [nibble(simd, simd.load_i8(first), entry % 2), nibble(simd, simd.load_i8(second), entry % 2)],
            Number::E4m3 => {
                let factor = simd.splat(E4M3_OVER_F16);
                [simd.mul(simd.load_e4m3(first), factor), simd.mul(simd.load_e4m3(second), factor)]
            }
            Number::E8m0 => [simd.load_e8m0(first), simd.load_e8m0(second)],
        }
    }
}

/// The low (0) or the high (1) nibble of bytes that have been widened as signed numbers.
#[inline(always)]
fn nibble<S: Simd>(simd: S, signed: S::V, which: usize) -> S::V {
    let byte = simd.if_greater(simd.splat(0.0), signed, simd.add(signed, simd.splat(256.0)), signed);
    // Subtracting 7.5 turns rounding to nearest into rounding down.
    let high = simd.round(simd.mul(simd.sub(byte, simd.splat(7.5)), simd.splat(1.0 / 16.0)));
    if which == 1 { high } else { simd.mul_add(high, simd.splat(-16.0), byte) }
}
