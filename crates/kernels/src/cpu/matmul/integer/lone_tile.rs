//! The kernels for a "lone tile": a block with so few rows that it is a single tile. They unpack codes in registers and
//! read several panels side by side.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::cast_slice;

use super::{Integers, Large, Panel, Small, Span, Weights, offset_terms};
use crate::cpu::codes::group_bytes;
use crate::cpu::matmul::Kernel;
use crate::cpu::matmul::integer_inputs::InputGroup;
use crate::cpu::matmul::row_block::RowBlock;
use crate::cpu::planes::BlockFactor;
use crate::cpu::simd::{Dot, Simd, vectorized};
use crate::cpu::tile::{Pair, accumulate};
use crate::{CODE_GROUP, Dtype, MIN_SPAN};

/// The most panels that a lone tile reads side by side. The tile is memory-bound, and several streams get more
/// bandwidth than one. But each stream has a start-up cost, which a fourth does not repay in a small matrix.
pub(super) const STREAMS: usize = 3;
/// The most rows that a lone tile has.
pub(super) const LONE_ROWS: usize = 4;

struct InBlocks<W>(PhantomData<W>);

impl<W: Weights> Weights for InBlocks<W> {
    const BITS: usize = W::BITS;
    const SPAN: usize = W::SPAN;
    const SMALL: bool = W::SMALL;
    const IN_BLOCKS: bool = true;
}

/// [`Integers::lone_tile`] for one kind of weights and one height.
type LoneTile<K> = fn(&K, &RowBlock<'_>, Range<usize>, &mut [f32]);

impl<D: Dot> Integers<'_, D> {
    /// The tile that unpacks these codes in registers, if there is one for this many rows.
    pub(super) fn lone_tile_for(&self, rows: usize) -> Option<LoneTile<Self>> {
        let in_blocks = self.expander.is_in_blocks();
        let by_height = match (self.bits, self.inputs.span, self.inputs.rounding.has_small_weights()) {
            (3, MIN_SPAN, _) if in_blocks => Self::lone_tiles::<InBlocks<Small<3, MIN_SPAN>>>(),
            (4, CODE_GROUP, true) if in_blocks => Self::lone_tiles::<InBlocks<Small<4, CODE_GROUP>>>(),
            (4, CODE_GROUP, false) if in_blocks => Self::lone_tiles::<InBlocks<Large<4, CODE_GROUP>>>(),
            (5, CODE_GROUP, _) if in_blocks => Self::lone_tiles::<InBlocks<Small<5, CODE_GROUP>>>(),
            (6, MIN_SPAN, _) if in_blocks => Self::lone_tiles::<InBlocks<Small<6, MIN_SPAN>>>(),
            (2, MIN_SPAN, _) => Self::lone_tiles::<Small<2, MIN_SPAN>>(),
            (3, MIN_SPAN, _) => Self::lone_tiles::<Small<3, MIN_SPAN>>(),
            (4, MIN_SPAN, true) => Self::lone_tiles::<Small<4, MIN_SPAN>>(),
            (4, CODE_GROUP, true) => Self::lone_tiles::<Small<4, CODE_GROUP>>(),
            (4, CODE_GROUP, false) => Self::lone_tiles::<Large<4, CODE_GROUP>>(),
            (5, CODE_GROUP, _) => Self::lone_tiles::<Small<5, CODE_GROUP>>(),
            (8, CODE_GROUP, _) => Self::lone_tiles::<Large<8, CODE_GROUP>>(),
            _ => return None,
        };
        by_height.get(rows - 1).copied()
    }

    fn lone_tiles<W: Weights>() -> [LoneTile<Self>; LONE_ROWS] {
        [Self::lone_tile::<W, 1>, Self::lone_tile::<W, 2>, Self::lone_tile::<W, 3>, Self::lone_tile::<W, 4>]
    }

    /// The block's only tile, which has `R` rows, by up to [`STREAMS`] panels whose codes are still packed.
    #[inline(never)]
    fn lone_tile<W: Weights, const R: usize>(
        &self,
        row_block: &RowBlock<'_>,
        panels: Range<usize>,
        expanded: &mut [f32],
    ) {
        let dot = self.dot;
        vectorized!(dot, {
            let simd = dot.floats();
            let rows = row_block.tiles[0].clone();
            let (x, x_sums) = row_block.tile(self.packing(), rows.clone());
            let (x, x_sums) = (cast_slice::<_, InputGroup>(x).as_chunks::<R>().0, x_sums.as_chunks().0);
            let scale_type = self.plain_scales.unwrap_or(Dtype::F32);
            let table = dot.table(&self.table);

            let mut starts = [[std::ptr::null(); 2]; STREAMS];
            let mut sums = [[[simd.splat(0.0); 2]; R]; STREAMS];
            let (starts, sums) = (&mut starts[..panels.len()], &mut sums[..panels.len()]);
            let mut block_scales = [BlockFactor::default(); STREAMS];
            let mut buffers = expanded.chunks_mut(self.expander.expanded_len());
            for (stream, index) in panels.clone().enumerate() {
                let (mut planes, codes) = row_block.bytes(index, 1).split_at(self.shape.codes_start);
                row_block.prefetch_outputs(simd, rows.clone(), index);
                if W::IN_BLOCKS {
                    starts[stream] = self.starts::<W>(&Panel { codes, scales: &[], offsets: &[] }, scale_type);
                    block_scales[stream] = self.expander.take_block_factor(&mut planes);
                    if self.inputs.has_sums {
                        let offsets = self.expander.take_block_factor(&mut planes);
                        sums[stream] = block_offset_terms(simd, offsets, W::SPAN, &x_sums[..self.expander.spans()]);
                    }
                    continue;
                }
                let expanded = buffers.next().expect("there is room for the planes of every stream");
                let panel = match self.plain_scales {
                    Some(_) => Panel { codes, scales: planes, offsets: &[] },
                    None => Panel::new(codes, self.expander.expand(planes, expanded)),
                };
                starts[stream] = self.starts::<W>(&panel, scale_type);
                sums[stream] = offset_terms(simd, panel.offsets, x_sums);
            }

            let lookahead = row_block.lookahead(self.inputs.groups);
            // Planes take at most about a bit for each weight.
            let group_with_planes = group_bytes(D::Floats::LANES, W::BITS + 1);
            for (group, x) in x.iter().enumerate() {
                for ((sums, &[codes, scales]), &block_scales) in sums.iter_mut().zip(&*starts).zip(&block_scales) {
                    lookahead.prefetch(simd, codes, group, group_with_planes);
                    // The inputs of several rows do not fit in registers, so stop the compiler from hoisting their
                    // loads.
                    let x = if R > 1 { std::hint::black_box(x) } else { x };
                    let first = Span { codes, scales, scale_type, block_scales, table, group: 0, index: 0 };
                    // SAFETY: each panel has as many groups as `x`.
                    unsafe { self.add_group::<W, R>(sums, x, first, group) };
                }
            }
            row_block.finish_panels(simd, sums.as_flattened(), R, rows.start, panels.start);
        });
    }
}

/// [`offset_terms`] for offsets that have not been expanded. `span` is the inputs that share one.
#[inline(always)]
fn block_offset_terms<S: Simd, const R: usize>(
    simd: S,
    offsets: BlockFactor<'_>,
    span: usize,
    x_sums: &[[f32; R]],
) -> [Pair<S>; R] {
    let mut terms = [[simd.splat(0.0); 2]; R];
    for (index, x_sums) in x_sums.iter().enumerate() {
        // SAFETY: `x_sums` has one sum for each row.
        unsafe { accumulate(simd, &mut terms, x_sums.as_ptr(), 1, offsets.load(simd, span, index)) };
    }
    terms
}
