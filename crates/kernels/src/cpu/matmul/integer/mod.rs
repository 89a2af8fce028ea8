//! Integer dot products, on quantized weights and inputs.
//!
//! The sum over a span of inputs that share a scale is exact. It is then scaled and added in `f32`, span after span, so
//! an output does not depend on its tile. The weights' offsets are added first: each is multiplied by the sum of its
//! span's inputs.
//!
//! With a few rows, codes are unpacked in registers. With more, the rows share a panel that has been unpacked to bytes,
//! which gives the same sums. So only the tiles for a few rows are compiled separately for each code width.

mod lone_tile;

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use self::lone_tile::{LONE_ROWS, STREAMS};
use super::integer_inputs::{InputGroup, InputLayout};
use super::row_block::{Prefetch, RowBlock};
use super::{Kernel, Packing, Piece};
use crate::cpu::codes::{self, STEPS, WORD, group_bytes, load_step};
use crate::cpu::matrix::{Matrix, Shape};
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::planes::{BlockFactor, Expanded, Expander};
use crate::cpu::simd::{Dot, Simd, vectorized};
use crate::cpu::tile::{Element, Pair, accumulate, unrolled, with_element, with_height};
use crate::input_rounding::InputRounding;
use crate::{CODE_GROUP, Dtype, Encoding, MIN_SPAN, Offset};

pub(super) struct Integers<'a, D: Dot> {
    pub(super) dot: D,
    shape: &'a Shape,
    bits: usize,
    /// The bytes that codes of four bits stand for.
    table: [u8; 16],
    expander: Expander<'a, D::Floats>,
    /// Set if a lone tile reads scales directly from the panel. Such a tile is memory-bound, and expanding the scales
    /// first would stall its stream of reads.
    plain_scales: Option<Dtype>,
    pub(super) inputs: InputLayout,
}

/// The compile-time properties of the weights that a tile is specialized for.
trait Weights {
    /// The width of the codes that it reads.
    const BITS: usize;
    /// The inputs that share a scale.
    const SPAN: usize;
    /// Whether the weights are small enough for a whole span to be summed by [`Dot::dot`].
    const SMALL: bool;
    /// Whether the tile reads scales and offsets directly from their [`BlockFactor`]s. Expanded, they would crowd the
    /// L1 cache.
    const IN_BLOCKS: bool = false;
}

struct Small<const BITS: usize, const SPAN: usize>;
struct Large<const BITS: usize, const SPAN: usize>;

impl<const BITS: usize, const SPAN: usize> Weights for Small<BITS, SPAN> {
    const BITS: usize = BITS;
    const SPAN: usize = SPAN;
    const SMALL: bool = true;
}

impl<const BITS: usize, const SPAN: usize> Weights for Large<BITS, SPAN> {
    const BITS: usize = BITS;
    const SPAN: usize = SPAN;
    const SMALL: bool = false;
}

/// A panel that is ready for a tile.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a> {
    pub(super) codes: &'a [u8],
    /// `[span][2 * lanes]`. They are `f32`, unless a lone tile reads them where they are stored.
    pub(super) scales: &'a [u8],
    pub(super) offsets: &'a [f32],
}

impl<'a> Panel<'a> {
    fn new(codes: &'a [u8], Expanded { scales, offsets }: Expanded<'a>) -> Self {
        Self { codes, scales: cast_slice(scales), offsets }
    }
}

impl<D: Dot> Kernel for Integers<'_, D> {
    fn height(&self) -> usize {
        D::ROWS
    }

    fn streams(&self, rows: usize) -> usize {
        if D::UNPACKS_IN_REGISTERS && rows <= LONE_ROWS { STREAMS } else { 1 }
    }

    fn packing(&self) -> Packing {
        self.inputs.packing()
    }

    /// There is room for the planes of each stream's panel, and for the bytes of one panel.
    fn unpacked_len(&self) -> usize {
        let len = STREAMS * self.expander.expanded_len() + self.shape.panel_len() / size_of::<f32>();
        len.next_multiple_of(CACHE_LINE / size_of::<f32>())
    }

    fn pack(&self, piece: Piece<'_>, matrix: &Matrix) {
        self.inputs.pack(self.dot, piece, matrix.column_order.as_deref());
    }

    fn multiply(&self, row_block: &RowBlock<'_>, panels: Range<usize>, unpacked: &mut [f32]) {
        if const { D::UNPACKS_IN_REGISTERS }
            && let [rows] = row_block.tiles
            && let Some(tile) = self.lone_tile_for(rows.len())
        {
            for first in panels.clone().step_by(STREAMS) {
                tile(self, row_block, first..panels.end.min(first + STREAMS), unpacked);
            }
            return;
        }
        for panel in panels {
            self.multiply_unpacked(row_block, panel, unpacked);
        }
    }
}

impl<'a, D: Dot> Integers<'a, D> {
    pub(super) fn new(dot: D, shape: &'a Shape, encoding: &'a Encoding, rounding: InputRounding) -> Self {
        let shift = codes::shift::<D>(encoding.codes, rounding);
        let expander = Expander::new(dot.floats(), encoding, shape.inputs);
        let plain_scales = expander.plain_scales();
        let has_sums = encoding.offset != Offset::None;
        let inputs = InputLayout {
            rounding,
            shift,
            groups: shape.groups(),
            span: expander.span,
            has_sums,
            is_rotated: shape.is_rotated,
        };
        Self {
            dot,
            shape,
            bits: encoding.codes.bits(),
            table: codes::table(encoding.codes, shift),
            expander,
            plain_scales,
            inputs,
        }
    }

    /// A panel whose codes are bytes, and whose scales are `f32`.
    pub(super) fn unpack_panel<'p>(
        &self,
        row_block: &'p RowBlock<'_>,
        panel: usize,
        unpacked: &'p mut [f32],
    ) -> Panel<'p> {
        let (planes, packed) = row_block.bytes(panel, 1).split_at(self.shape.codes_start);
        let (bytes, expanded) = unpacked.split_at_mut(self.shape.panel_len() / size_of::<f32>());
        let planes = self.expander.expand(planes, expanded);
        let codes = match self.bits {
            2 => self.unpack::<2>(packed, bytes),
            3 => self.unpack::<3>(packed, bytes),
            4 => self.unpack::<4>(packed, bytes),
            5 => self.unpack::<5>(packed, bytes),
            6 => self.unpack::<6>(packed, bytes),
            _ => packed,
        };
        Panel::new(codes, planes)
    }

    /// Runs every tile over one panel of bytes.
    fn multiply_unpacked(&self, row_block: &RowBlock<'_>, panel: usize, unpacked: &mut [f32]) {
        let sweep = match (self.inputs.span, self.inputs.rounding.has_small_weights()) {
            (MIN_SPAN, true) => Self::sweep::<Small<8, MIN_SPAN>>,
            (MIN_SPAN, false) => Self::sweep::<Large<8, MIN_SPAN>>,
            (_, true) => Self::sweep::<Small<8, CODE_GROUP>>,
            (_, false) => Self::sweep::<Large<8, CODE_GROUP>>,
        };
        sweep(self, row_block, panel, self.unpack_panel(row_block, panel, unpacked));
    }

    /// How many prefetches of the next panel a tile issues per group. It takes two tiles to prefetch a whole panel of
    /// bytes.
    const PREFETCHES: usize = D::Floats::LANES / 2;
    /// With this many tiles, each one's share is so small that most of its prefetches would be for the same cache line.
    const MANY_TILES: usize = 8;

    fn prefetches(row_block: &RowBlock<'_>) -> usize {
        if row_block.tiles.len() < Self::MANY_TILES { Self::PREFETCHES } else { Self::PREFETCHES.min(2) }
    }

    fn sweep<W: Weights>(&self, row_block: &RowBlock<'_>, index: usize, panel: Panel<'_>) {
        for (rows, prefetch) in row_block.sweep(index, self.inputs.groups * Self::prefetches(row_block)) {
            row_block.prefetch_outputs(self.dot.floats(), rows.clone(), index);
            with_height!(D, rows.len(), |R| self.tile::<W, R>(row_block, (rows.start, index), &panel, prefetch));
        }
    }

    /// Writes a panel's codes out as the bytes that they stand for.
    fn unpack<'o, const BITS: usize>(&self, packed: &[u8], out: &'o mut [f32]) -> &'o [u8] {
        let dot = self.dot;
        vectorized!(dot, {
            let lanes = D::Floats::LANES;
            let vector = lanes * WORD;
            let groups = packed.chunks_exact(group_bytes(lanes, BITS));
            let outs = cast_slice_mut::<_, u8>(out).chunks_exact_mut(group_bytes(lanes, 8));
            let table = dot.table(&self.table);
            for (group, out) in groups.zip(outs) {
                unrolled!(for step in [0, 1, 2, 3, 4, 5, 6, 7] {
                    // SAFETY: `group` is a whole group, and `out` has two vectors for each step.
                    unsafe {
                        let [first, second] = load_step(dot, BITS, group.as_ptr(), table, step);
                        dot.store_words(out.as_mut_ptr().add(2 * step * vector), first);
                        dot.store_words(out.as_mut_ptr().add((2 * step + 1) * vector), second);
                    }
                });
            }
        });
        cast_slice(out)
    }

    /// `R` rows from `row` by one panel of bytes, which is the task's panel `index`.
    #[inline(never)]
    fn tile<W: Weights, const R: usize>(
        &self,
        row_block: &RowBlock<'_>,
        (row, index): (usize, usize),
        panel: &Panel<'_>,
        prefetch: Prefetch,
    ) {
        let dot = self.dot;
        vectorized!(dot, {
            let simd = dot.floats();
            let (x, x_sums) = row_block.tile(self.packing(), row..row + R);
            let (x, x_sums) = (cast_slice::<_, InputGroup>(x).as_chunks::<R>().0, x_sums.as_chunks().0);
            let [codes, scales] = self.starts::<W>(panel, Dtype::F32);
            let table = dot.table(&self.table);
            let block_scales = BlockFactor::default();
            let first = Span { codes, scales, scale_type: Dtype::F32, block_scales, table, group: 0, index: 0 };
            let mut prefetch = prefetch;
            let has_few_tiles = Self::prefetches(row_block) == Self::PREFETCHES;
            let mut sums = offset_terms(simd, panel.offsets, x_sums);
            // These sums change only once per span. If registers are scarce, `black_box` keeps them in memory.
            let sums = if D::ROOMY || R == 1 { &mut sums } else { std::hint::black_box(&mut sums) };
            for (group, x) in x.iter().enumerate() {
                for _ in 0..Self::PREFETCHES.min(2) {
                    prefetch.advance(simd);
                }
                if has_few_tiles {
                    for _ in 2..Self::PREFETCHES {
                        prefetch.advance(simd);
                    }
                }
                // SAFETY: the panel has as many groups as `x`.
                unsafe { self.add_group::<W, R>(sums, x, first, group) };
            }
            row_block.finish(simd, [*sums], row, index);
        });
    }

    /// Where a panel's codes and its scales begin. It checks that both have a row's groups.
    #[inline(always)]
    fn starts<W: Weights>(&self, panel: &Panel<'_>, scale_type: Dtype) -> [*const u8; 2] {
        let groups = self.inputs.groups;
        let codes = &panel.codes[..groups * group_bytes(D::Floats::LANES, W::BITS)];
        let scales = &panel.scales[..groups * Self::group_scale_bytes::<W>(scale_type)];
        [codes.as_ptr(), scales.as_ptr()]
    }

    #[inline(always)]
    fn group_scale_bytes<W: Weights>(scale_type: Dtype) -> usize {
        if W::IN_BLOCKS { 0 } else { CODE_GROUP / W::SPAN * 2 * D::Floats::LANES * scale_type.size() }
    }

    /// Adds the products of one group of the panel that begins with the span `first`.
    ///
    /// # Safety
    /// The panel must have that group.
    #[inline(always)]
    unsafe fn add_group<W: Weights, const R: usize>(
        &self,
        sums: &mut [Pair<D::Floats>; R],
        x: &[InputGroup; R],
        first: Span<'_, D>,
        group: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let codes = first.codes.add(group * group_bytes(D::Floats::LANES, W::BITS));
            let scales = first.scales.add(group * Self::group_scale_bytes::<W>(first.scale_type));
            self.add_span::<W, R>(sums, x, Span { codes, scales, group, ..first });
            if W::SPAN < CODE_GROUP {
                self.add_span::<W, R>(sums, x, Span { codes, scales, group, index: 1, ..first });
            }
        }
    }

    /// # Safety
    /// The codes and the scales of the span's group must be readable.
    #[inline(always)]
    unsafe fn add_span<W: Weights, const R: usize>(
        &self,
        sums: &mut [Pair<D::Floats>; R],
        x: &[InputGroup; R],
        span: Span<'_, D>,
    ) {
        let dot = self.dot;
        let simd = dot.floats();
        let lanes = D::Floats::LANES;
        let steps = STEPS * W::SPAN / CODE_GROUP;
        let mut dots = [[dot.splat_word(0); 2]; R];
        unrolled!(for step in [0, 2, 4, 6] {
            if step < steps {
                // SAFETY: the caller's promise.
                unsafe { self.two_steps::<W, R>(&mut dots, x, span, span.index * steps + step) }
            }
        });
        let scales = if W::IN_BLOCKS {
            span.block_scales.load(simd, W::SPAN, span.group * (CODE_GROUP / W::SPAN) + span.index)
        } else {
            // SAFETY: the caller's promise.
            unsafe {
                with_element!(span.scale_type, |E| E::load_pair(
                    simd,
                    span.scales.cast::<E>().add(span.index * 2 * lanes)
                ))
            }
        };
        for ((sums, dots), x) in sums.iter_mut().zip(dots).zip(x) {
            let dots = if W::SMALL { [dot.widen(dots[0]), dot.widen(dots[1])] } else { dots };
            add_scaled(dot, sums, dots, scales, x, span.index);
        }
    }

    /// # Safety
    /// As for [`add_span`](Self::add_span).
    #[inline(always)]
    unsafe fn two_steps<W: Weights, const R: usize>(
        &self,
        dots: &mut [[D::Words; 2]; R],
        x: &[InputGroup; R],
        Span { codes, table, .. }: Span<'_, D>,
        first: usize,
    ) {
        let dot = self.dot;
        if W::SMALL || D::ROOMY {
            unrolled!(for step in [first, first + 1] {
                // SAFETY: the caller's promise.
                let pair = unsafe { load_step(dot, W::BITS, codes, table, step) };
                for (dots, x) in dots.iter_mut().zip(x) {
                    let x = dot.splat_word(x.steps[step]);
                    *dots = [dot.dot(dots[0], pair[0], x), dot.dot(dots[1], pair[1], x)];
                }
            });
        } else {
            // SAFETY: the caller's promise.
            let [a, b] = unsafe {
                [load_step(dot, W::BITS, codes, table, first), load_step(dot, W::BITS, codes, table, first + 1)]
            };
            for (dots, x) in dots.iter_mut().zip(x) {
                let x = [dot.splat_word(x.steps[first]), dot.splat_word(x.steps[first + 1])];
                *dots = [dot.dot_wide(dots[0], [a[0], b[0]], x), dot.dot_wide(dots[1], [a[1], b[1]], x)];
            }
        }
    }
}

/// The weights of a panel for one span of inputs.
#[derive(Clone, Copy)]
struct Span<'a, D: Dot> {
    /// The start of the group that it is in.
    codes: *const u8,
    /// The start of that group's scales.
    scales: *const u8,
    scale_type: Dtype,
    /// The whole panel's scales, used instead of `scales` with [`Weights::IN_BLOCKS`].
    block_scales: BlockFactor<'a>,
    table: D::Words,
    /// Which of the panel's groups it is in.
    group: usize,
    /// Which of the group's spans it is.
    index: usize,
}

/// Adds to a row's sums its exact `dots` over one span of the group `x`, whose weights have these `scales`.
#[inline(always)]
pub(super) fn add_scaled<D: Dot>(
    dot: D,
    sums: &mut Pair<D::Floats>,
    dots: [D::Words; 2],
    scales: Pair<D::Floats>,
    x: &InputGroup,
    span: usize,
) {
    let simd = dot.floats();
    for ((sum, words), scale) in sums.iter_mut().zip(dots).zip(scales) {
        let corrected = simd.mul_add(dot.to_floats(words), simd.splat(x.scale), simd.splat(x.corrections[span]));
        *sum = simd.mul_add(corrected, scale, *sum);
    }
}

/// What the weights' offsets add to each output. It is 0 if there are none.
#[inline(always)]
fn offset_terms<S: Simd, const R: usize>(simd: S, offsets: &[f32], x_sums: &[[f32; R]]) -> [Pair<S>; R] {
    let mut terms = [[simd.splat(0.0); 2]; R];
    for (offsets, x_sums) in offsets.chunks_exact(2 * S::LANES).zip(x_sums) {
        let pair = [simd.read(offsets), simd.read(&offsets[S::LANES..])];
        // SAFETY: `x_sums` has one sum for each row.
        unsafe { accumulate(simd, &mut terms, x_sums.as_ptr(), 1, pair) };
    }
    terms
}
