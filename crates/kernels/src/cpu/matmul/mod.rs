//! `x·Wᵀ` for any number of rows, with bias, gate and residual fused in.
//!
//! Rows are cut into tiles that fit in registers, and tiles are grouped into blocks that stay in cache. Each
//! panel of weights is read from memory once per block, while the panel before it is being used. This file plans
//! that work, and a [`Kernel`] does it.

mod amx_bf16;
mod amx_integer;
mod float;
mod fp8;
mod integer;
mod integer_inputs;
mod pair;
mod row_block;
mod shares;

use std::ops::Range;

use self::amx_bf16::TiledBf16s;
use self::amx_integer::TiledIntegers;
use self::integer::Integers;
use self::pair::Pairs;
use self::row_block::RowBlock;
pub(crate) use self::row_block::{Combine, Destination};
use self::shares::Shares;
use super::matrix::{Matrix, Shape};
use super::memory::{Buffer, Disjoint, Scratch};
use super::pairs::{GROUPS_PER_SPAN, PairType, WORDS};
use super::pool::Pool;
use super::simd::{Int16Dot, Isa, Products, SimulatedTiles, TILE_ROWS, with_dot, with_simd};
use super::tile::EvenSplit;
use crate::input_rounding::InputRounding;
use crate::{CODE_GROUP, Encoding, Storage};

/// The size of one block's packed rows: half of the smallest expected L2 cache, which leaves room for two panels.
const BLOCK_BYTES: usize = 256 << 10;
/// A block may have this many rows however wide they are. Reading them from L3 costs less than reading the weights
/// from memory more often.
const MIN_BLOCK_ROWS: usize = 64;
/// Where there are fewer tiles than threads, a tile is packed in pieces of this many groups. They are whole spans.
const PIECE_GROUPS: usize = 4 * GROUPS_PER_SPAN;
/// A matrix unit reads whole registers, so it may read this many words past the last packed row.
const SLACK: usize = TILE_ROWS * WORDS;

/// One kind of arithmetic on one instruction set.
trait Kernel: Sync {
    /// Rows in the largest tile.
    fn height(&self) -> usize;
    /// How many panels a lone tile of this many rows reads side by side. With so few rows the kernel is memory-bound.
    fn streams(&self, rows: usize) -> usize;
    fn packing(&self) -> Packing;
    /// The words that a thread needs to unpack a panel into.
    fn unpacked_len(&self) -> usize;
    /// Lays out rows for `matrix`, so that the kernel reads a tile as one stream at fixed offsets.
    fn pack(&self, piece: Piece<'_>, matrix: &Matrix);
    /// Computes the outputs of `panels`, which are counted within the task. No two calls share both rows and panels.
    fn multiply(&self, row_block: &RowBlock<'_>, panels: Range<usize>, unpacked: &mut [f32]);
}

/// The 32-bit words that a group of one row's inputs is packed to. A tile is the values of all its groups, and then their
/// extras, such as scales.
#[derive(Clone, Copy)]
struct Packing {
    values: usize,
    extras: usize,
}

impl Packing {
    /// The words of a row of this many groups.
    fn row_len(self, groups: usize) -> usize {
        groups * (self.values + self.extras)
    }
}

/// Some groups of the rows of one tile, and where they are packed to.
struct Piece<'a> {
    /// Whole rows, with their padding.
    rows: &'a [&'a [f32]],
    groups: Range<usize>,
    values: &'a mut [f32],
    extras: &'a mut [f32],
}

impl Piece<'_> {
    fn columns(&self) -> Range<usize> {
        self.groups.start * CODE_GROUP..self.groups.end * CODE_GROUP
    }
}

pub(crate) struct Matmul<'a> {
    /// The rows to multiply, padded with zeros to whole groups. The `i`th of them gives row `i` of the product.
    pub(crate) rows: &'a [&'a [f32]],
    /// Matrices of the same shape, each with how many of `rows`, in order, it multiplies. A mixture of experts has
    /// several.
    pub(crate) groups: &'a [(&'a Matrix, usize)],
    pub(crate) destination: Destination,
    pub(crate) out: &'a mut Buffer,
}

impl Matmul<'_> {
    pub(crate) fn run(self, isa: Isa, pool: &Pool, scratch: &mut Scratch) {
        let shape = &self.groups[0].0.shape;
        assert!(self.destination.first_column + shape.outputs <= self.out.width && shape.lanes == isa.lanes());
        let most_rows = self.most_rows();
        let run = |kernel: &dyn Kernel| self.run_with(kernel, pool, scratch);
        match (&shape.storage, shape.pairs) {
            (Storage::Encoded(encoding), _) => with_encoded_kernel(isa, shape, encoding, most_rows, run),
            (_, Some(PairType::Bf16)) => with_bf16_kernel(isa, shape, run),
            (_, Some(PairType::Int16)) => with_dot!(isa, |dot| run(&Pairs { dot: Int16Dot(dot), shape })),
            (_, None) => with_simd!(isa, |simd| run(&float::Floats { simd, shape })),
        }
    }

    /// The most rows that one of its matrices multiplies.
    fn most_rows(&self) -> usize {
        self.groups.iter().map(|&(_, count)| count).fold(0, usize::max)
    }

    fn run_with(self, kernel: &dyn Kernel, pool: &Pool, scratch: &mut Scratch) {
        let streams = kernel.streams(self.most_rows());
        let Self { rows, groups, destination, out } = self;
        let shape = &groups[0].0.shape;
        let row_len = kernel.packing().row_len(shape.groups());
        let unpacked_len = kernel.unpacked_len();
        let block_rows = (BLOCK_BYTES / (row_len * size_of::<f32>())).max(MIN_BLOCK_ROWS);
        let mut tiles = Vec::new();
        let mut matrix_of_tile = Vec::new();
        let mut blocks = Vec::new();
        let mut first_row = 0;
        for &(matrix, count) in groups {
            let split = EvenSplit::new(count, kernel.height());
            let block_split = EvenSplit::new(split.parts, block_rows.div_ceil(kernel.height()));
            blocks.extend(block_split.ranges(tiles.len()).map(|tiles| (matrix, tiles)));
            tiles.extend(split.ranges(first_row));
            matrix_of_tile.resize(tiles.len(), matrix);
            first_row += count;
        }

        let scratch = scratch.take(pool.threads() * unpacked_len + rows.len() * row_len + SLACK);
        let (unpacked, packed) = scratch.split_at_mut(pool.threads() * unpacked_len);
        pack(kernel, pool, rows, (&tiles, &matrix_of_tile), packed);

        let packed = &*packed;
        let unpacked = Disjoint::new(unpacked);
        let out = out.share();
        let shares = Shares::new(shape.panels(), blocks.len(), streams, pool.threads());
        pool.run(shares.tasks(), 1, &|thread, task| {
            let (block, panels) = shares.task(task.start);
            let (matrix, own_tiles) = blocks[block].clone();
            let row_block = RowBlock { packed, tiles: &tiles[own_tiles], matrix, panels, destination, out };
            // SAFETY: each thread has a part of its own.
            kernel.multiply(&row_block, 0..panels.count, unsafe { unpacked.part(thread * unpacked_len, unpacked_len) });
        });
    }
}

fn with_bf16_kernel(isa: Isa, shape: &Shape, run: impl FnOnce(&dyn Kernel)) {
    match isa.products {
        #[cfg(target_arch = "x86_64")]
        Products::Bf16(dot) => run(&Pairs { dot, shape }),
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        Products::Amx(amx) => run(&TiledBf16s { dot: amx.vectors, tiles: amx, shape }),
        Products::SimulatedAmx => with_dot!(isa, |dot| run(&TiledBf16s { dot, tiles: SimulatedTiles, shape })),
        Products::F32 | Products::Int16 => panic!("the matrix was packed for other kernels"),
    }
}

fn with_encoded_kernel(isa: Isa, shape: &Shape, encoding: &Encoding, rows: usize, run: impl FnOnce(&dyn Kernel)) {
    let Some(rounding) = InputRounding::of(encoding, isa.has_whole_sums()) else {
        return with_simd!(isa, |simd| run(&fp8::Fp8s::new(simd, shape, encoding)));
    };
    match isa.products {
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        Products::Amx(amx) if rows >= amx_integer::MIN_ROWS => {
            run(&TiledIntegers { vectors: Integers::new(amx.vectors, shape, encoding, rounding), tiles: amx })
        }
        Products::SimulatedAmx if rows >= amx_integer::MIN_ROWS => with_dot!(isa, |dot| {
            run(&TiledIntegers { vectors: Integers::new(dot, shape, encoding, rounding), tiles: SimulatedTiles })
        }),
        _ => with_dot!(isa, |dot| run(&Integers::new(dot, shape, encoding, rounding))),
    }
}

/// Packs each tile of `rows` for its matrix.
fn pack(
    kernel: &dyn Kernel,
    pool: &Pool,
    rows: &[&[f32]],
    (tiles, matrix_of_tile): (&[Range<usize>], &[&Matrix]),
    packed: &mut [f32],
) {
    let packing = kernel.packing();
    let row_groups = matrix_of_tile.first().map_or(1, |matrix| matrix.shape.groups());
    let piece_groups = if tiles.len() < pool.threads() { PIECE_GROUPS } else { row_groups };
    let pieces_per_tile = row_groups.div_ceil(piece_groups);
    let packed = Disjoint::new(packed);
    pool.run(tiles.len() * pieces_per_tile, 1, &|_, task| {
        let index = task.start / pieces_per_tile;
        let tile = tiles[index].clone();
        let first_group = task.start % pieces_per_tile * piece_groups;
        let groups = first_group..row_groups.min(first_group + piece_groups);

        let values_start = tile.start * packing.row_len(row_groups);
        let extras_start = values_start + tile.len() * row_groups * packing.values;
        let part = |start: usize, words: usize| {
            // SAFETY: each piece belongs to one task, and takes its values and its extras once.
            unsafe { packed.part(start + groups.start * tile.len() * words, groups.len() * tile.len() * words) }
        };
        let values = part(values_start, packing.values);
        let extras = part(extras_start, packing.extras);
        kernel.pack(Piece { rows: &rows[tile], groups, values, extras }, matrix_of_tile[index]);
    });
}
