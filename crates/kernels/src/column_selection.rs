//! Takes some of a matrix's columns without changing their values, for a rank that has only some of a layer's inputs.

use std::ops::RangeInclusive;

use crate::weights::MXFP4_BLOCK_BYTES;
use crate::{CODE_GROUP, Encoding, Factor, Format, MIN_SPAN, MXFP4_BLOCK, Number, Offset, Plane, Storage};

/// Turns whole rows into rows of the chosen columns.
pub struct ColumnSelection {
    from: Storage,
    to: Storage,
    /// The columns of a whole row.
    inputs: usize,
    columns: Vec<usize>,
}

impl ColumnSelection {
    /// Returns `None` if the columns split the smallest group that can share a scale.
    pub fn new(from: Storage, inputs: usize, columns: Vec<usize>) -> Option<Self> {
        let least = *from.good_cuts(inputs).start();
        let is_whole_run =
            |run: &[usize]| run[0].is_multiple_of(least) && run.windows(2).all(|pair| pair[0] + 1 == pair[1]);
        if !columns.chunks(least).all(is_whole_run) {
            return None;
        }
        let to = match from {
            Storage::Plain(Format::Mxfp4) if !columns.len().is_multiple_of(MXFP4_BLOCK) => return None,
            Storage::Plain(_) => from,
            Storage::Encoded(encoding) => Storage::Encoded(with_planes(encoding, |plane| plane_over(plane, &columns))),
        };
        Some(Self { from, to, inputs, columns })
    }

    /// How the selected rows are stored. If the selection splits a group, the groups become smaller and repeat their
    /// scales.
    pub fn storage(&self) -> Storage {
        self.to
    }

    /// Writes the chosen columns of one whole row to `out`.
    pub fn copy(&self, row: &[u8], out: &mut [u8]) {
        match (self.from, self.to) {
            (Storage::Encoded(from), Storage::Encoded(to)) => self.copy_encoded((from, row), (to, out)),
            (Storage::Plain(Format::Float(dtype)), _) => self.copy_blocks(1, dtype.size(), row, out),
            _ => self.copy_blocks(MXFP4_BLOCK, MXFP4_BLOCK_BYTES, row, out),
        }
    }

    /// For a row in which each `block_len` columns take `block_bytes`.
    fn copy_blocks(&self, block_len: usize, block_bytes: usize, row: &[u8], out: &mut [u8]) {
        for (columns, out) in self.columns.chunks(block_len).zip(out.chunks_mut(block_bytes)) {
            let len = columns.len() * block_bytes / block_len;
            out[..len].copy_from_slice(&row[columns[0] / block_len * block_bytes..][..len]);
        }
    }

    fn copy_encoded(&self, (from, row): (Encoding, &[u8]), (to, out): (Encoding, &mut [u8])) {
        let len = self.columns.len();
        out.fill(0);
        let (codes, planes) = from.split_row(row, self.inputs);
        let (out_codes, out_planes) = to.split_row_mut(out, len);
        self.copy_blocks(MIN_SPAN, MIN_SPAN, codes, out_codes);
        for ((plane, numbers), (out_plane, out)) in from.planes().zip(planes).zip(to.planes().zip(out_planes)) {
            for entry in 0..len.next_multiple_of(CODE_GROUP).div_ceil(out_plane.span) {
                // The padding has the last column's numbers.
                let source = self.columns[(entry * out_plane.span).min(len - 1)] / plane.span;
                if plane.number == Number::U4 {
                    out[entry / 2] |= (numbers[source / 2] >> (4 * (source % 2)) & 15) << (4 * (entry % 2));
                } else {
                    let size = plane.number.size();
                    out[entry * size..][..size].copy_from_slice(&numbers[source * size..][..size]);
                }
            }
        }
    }
}

impl Storage {
    /// Where a row of this many inputs can be cut. A cut must be at a multiple of the range's start. A cut at a
    /// multiple of its end also leaves the groups whole.
    pub fn good_cuts(&self, inputs: usize) -> RangeInclusive<usize> {
        match self {
            Self::Plain(Format::Float(_)) => 1..=CODE_GROUP,
            Self::Plain(Format::Mxfp4) => MXFP4_BLOCK..=MXFP4_BLOCK,
            Self::Encoded(encoding) => {
                let groups = encoding.planes().map(|plane| plane.span).filter(|&span| span < inputs);
                MIN_SPAN..=groups.fold(CODE_GROUP, usize::max)
            }
        }
    }
}

/// The version of `plane` with the longest span over which the selected columns still share a number.
fn plane_over(plane: Plane, columns: &[usize]) -> Plane {
    let shares_a_number = |group: &[usize]| group.iter().all(|column| column / plane.span == group[0] / plane.span);
    let mut spans = (MIN_SPAN..=plane.span).rev().step_by(MIN_SPAN).filter(|&span| plane.span.is_multiple_of(span));
    let span = spans.find(|&span| columns.chunks(span).all(shares_a_number)).unwrap_or(MIN_SPAN);
    Plane { span, ..plane }
}

fn with_planes(encoding: Encoding, change: impl Fn(Plane) -> Plane) -> Encoding {
    let of_factor = |factor| match factor {
        Factor::Single(plane) => Factor::Single(change(plane)),
        Factor::Product(first, second) => Factor::Product(change(first), change(second)),
        Factor::Quotient(first, second) => Factor::Quotient(change(first), change(second)),
    };
    let offset = match encoding.offset {
        Offset::None => Offset::None,
        Offset::ZeroPoint(plane) => Offset::ZeroPoint(change(plane)),
        Offset::Min(factor) => Offset::Min(of_factor(factor)),
    };
    Encoding { scale: of_factor(encoding.scale), offset, ..encoding }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Codes, Dtype};

    const INPUTS: usize = 512;

    /// Scales in two levels, as in Q4_K, and zero points in nibbles.
    fn encoded() -> Storage {
        let plane = |number, span| Plane { number, span };
        Storage::Encoded(Encoding {
            codes: Codes::Integer { bits: 4, bias: 0 },
            scale: Factor::Product(plane(Number::Float(Dtype::F16), 256), plane(Number::I8, 32)),
            offset: Offset::ZeroPoint(plane(Number::U4, 128)),
        })
    }

    #[test]
    fn the_chosen_columns_keep_their_values() {
        let mut rng = fastrand::Rng::with_seed(26);
        for storage in [encoded(), Storage::Plain(Format::Mxfp4), Storage::Plain(Format::Float(Dtype::Bf16))] {
            let least = *storage.good_cuts(INPUTS).start();
            for _ in 0..50 {
                let row = Vec::from_iter((0..storage.row_bytes(INPUTS)).map(|_| rng.u8(1..64)));
                let mut columns = Vec::new();
                for _ in 0..rng.usize(1..3) {
                    let first = rng.usize(0..INPUTS / least);
                    columns.extend(first * least..rng.usize(first + 1..=INPUTS / least) * least);
                }
                let selection = ColumnSelection::new(storage, INPUTS, columns.clone()).unwrap();
                let mut out = vec![0xff; selection.storage().row_bytes(columns.len())];
                selection.copy(&row, &mut out);
                let whole = storage.decode(&row, INPUTS);
                let expected = Vec::from_iter(columns.iter().map(|&column| whole[column]));
                assert_eq!(selection.storage().decode(&out, columns.len()), expected);
            }
        }
    }

    #[test]
    fn a_cut_between_groups_keeps_the_encoding_and_one_inside_the_least_group_is_refused() {
        let storage = |columns: std::ops::Range<usize>| {
            Some(ColumnSelection::new(encoded(), INPUTS, columns.collect())?.storage())
        };
        assert_eq!(encoded().good_cuts(INPUTS), 16..=256);
        assert_eq!(storage(256..512), Some(encoded()));
        assert!(storage(64..320).is_some_and(|storage| storage != encoded()));
        assert_eq!(storage(8..40), None);
    }
}
