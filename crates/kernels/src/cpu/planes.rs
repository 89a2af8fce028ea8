//! The scales and offsets of a panel of encoded weights.
//!
//! They stay as small as the checkpoint has them, one plane after another. A plane is `[entry][2 * lanes]`. Before a
//! panel is used, its planes are expanded to plain floats, so that no kernel has to know of them. Only a
//! single plane of floats can be read where it is.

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

    #[inline(never)]
    pub(crate) fn expand<'o>(&self, mut panel: &[u8], out: &'o mut [f32]) -> Expanded<'o> {
        let simd = self.simd;
        let (scales, offsets) = out[..self.expanded_len()].split_at_mut(self.spans() * 2 * S::LANES);
        if let Some(dtype) = self.plain_scales() {
            with_element!(dtype, |E| widen::<S, E>(simd, panel, scales));
            return Expanded { scales, offsets };
        }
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

    fn expand_factor(&self, factor: Factor, panel: &mut &[u8], out: &mut [f32]) {
        let (Factor::Single(first) | Factor::Product(first, _) | Factor::Quotient(first, _)) = factor;
        self.apply(first, panel, out, Operation::Copy);
        match factor {
            Factor::Single(_) => {}
            Factor::Product(_, second) => self.apply(second, panel, out, Operation::Multiply),
            Factor::Quotient(_, second) => self.apply(second, panel, out, Operation::Divide),
        }
    }

    /// Takes the next plane from `panel`, and applies each of its entries to the spans that it covers.
    fn apply(&self, plane: Plane, panel: &mut &[u8], out: &mut [f32], operation: Operation) {
        let simd = self.simd;
        let (bytes, rest) = panel.split_at(plane.bytes(self.inputs) * 2 * S::LANES);
        *panel = rest;
        let spans_per_entry = plane.span / self.span;
        vectorized!(simd, {
            let mut entry = 0;
            let mut spans_left = 0;
            let mut values = [simd.splat(0.0); 2];
            for out in out.chunks_exact_mut(2 * S::LANES) {
                if spans_left == 0 {
                    values = load(simd, plane.number, bytes, entry);
                    entry += 1;
                    spans_left = spans_per_entry;
                }
                spans_left -= 1;
                let (first, second) = out.split_at_mut(S::LANES);
                operation.apply(simd, first, values[0]);
                operation.apply(simd, second, values[1]);
            }
        });
    }
}

/// Widens the entries that a plane of floats begins with. It is the commonest case, and has no branch in its loop.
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
    // Taking 7.5 away makes rounding to nearest round down.
    let high = simd.round(simd.mul(simd.sub(byte, simd.splat(7.5)), simd.splat(1.0 / 16.0)));
    if which == 1 { high } else { simd.mul_add(high, simd.splat(-16.0), byte) }
}
