//! Measures the most that the processor can do on all of a pool's threads, with the instructions that the kernels use.

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use super::memory::{CACHE_LINE, Disjoint, Slab};
use super::pool::Pool;
use super::simd::{
    Dot, Int16Dot, Isa, PairDot, Products, Simd, SimulatedTiles, TILE_ROWS, TileRegisters, TileShape, Tiles,
    vectorized, with_dot, with_simd,
};
use crate::DeviceError;

/// Far more than any cache holds.
const MEMORY_BYTES: usize = 1 << 30;
/// Each thread reads this many streams at once, since one stream does not saturate the memory bus.
const STREAMS: usize = 4;
/// The floats of one stream, which is about a panel of weights. It is no power of two, or the streams would collide in
/// the memory's banks.
const STREAM_LEN: usize = 129 * 128;
/// The number of independent accumulators: enough to keep the multipliers busy, and few enough to stay in registers.
const CHAINS: usize = 12;
const TURNS: usize = 4_000_000;
/// The number of attempts. Other processes can only slow an attempt down, so the best one counts.
const TRIES: usize = 5;

/// The processor's rates. An operation is a multiplication or an addition.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ceilings {
    /// Bytes read from memory in a second.
    pub memory: f64,
    /// Operations a second in `f32`.
    pub f32: f64,
    /// Operations a second on 16-bit integers.
    pub int16: f64,
    /// Operations a second in bf16, if the kernels multiply in bf16.
    pub bf16: Option<f64>,
    /// Operations a second on 8-bit integers.
    pub int8: f64,
}

pub(super) fn measure(isa: Isa, pool: &Pool) -> Result<Ceilings, DeviceError> {
    let rate = |work: &(dyn Fn() -> usize + Sync)| best_rate(pool, &|_| work());
    let mut ceilings = Ceilings {
        memory: memory_rate(isa, pool)?,
        f32: rate(&|| with_simd!(isa, |simd| floats(simd))),
        int16: rate(&|| with_dot!(isa, |dot| pairs(Int16Dot(dot)))),
        bf16: None,
        int8: rate(&|| with_dot!(isa, |dot| bytes(dot))),
    };
    match isa.products {
        #[cfg(target_arch = "x86_64")]
        Products::Bf16(dot) => ceilings.bf16 = Some(rate(&|| pairs(dot))),
        #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
        Products::Amx(amx) => measure_tiles(amx, TURNS / 8, pool, &mut ceilings),
        Products::SimulatedAmx => measure_tiles(SimulatedTiles, 100, pool, &mut ceilings),
        Products::F32 | Products::Int16 => {}
    }
    Ok(ceilings)
}

/// `work` is called once for each thread's share, and gives how much it did.
fn best_rate(pool: &Pool, work: &(dyn Fn(usize) -> usize + Sync)) -> f64 {
    let one_try = |_| {
        let done = AtomicUsize::new(0);
        let started = Instant::now();
        pool.run(pool.threads(), 1, &|_, share| _ = done.fetch_add(work(share.start), Ordering::Relaxed));
        done.into_inner() as f64 / started.elapsed().as_secs_f64()
    };
    (0..TRIES).map(one_try).fold(0.0, f64::max)
}

fn memory_rate(isa: Isa, pool: &Pool) -> Result<f64, DeviceError> {
    let bytes = super::memory_left().map_or(MEMORY_BYTES, |left| MEMORY_BYTES.min(left / 2));
    let mut slab = Slab::with_huge_pages(bytes)?;
    let share_len = bytes / size_of::<f32>() / pool.threads() / (STREAMS * STREAM_LEN) * (STREAMS * STREAM_LEN);
    let memory = Disjoint::new(slab.as_mut_slice::<f32>());
    // SAFETY: each share belongs to one task.
    let share = |index: usize| unsafe { memory.part(index * share_len, share_len) };
    // Write the memory first, since untouched pages all map to one shared page of zeros.
    pool.run(pool.threads(), 1, &|_, index| share(index.start).fill(1.0));
    Ok(best_rate(pool, &|index| with_simd!(isa, |simd| read(simd, share(index)))))
}

fn read<S: Simd>(simd: S, memory: &[f32]) -> usize {
    vectorized!(simd, {
        let mut sums = [simd.splat(0.0); STREAMS];
        for streams in memory.as_chunks::<STREAM_LEN>().0.as_chunks::<STREAMS>().0 {
            // A whole line is fetched for any part of it.
            for at in (0..STREAM_LEN).step_by(CACHE_LINE / size_of::<f32>()) {
                for (sum, stream) in sums.iter_mut().zip(streams) {
                    *sum = simd.add(*sum, simd.read(&stream[at..]));
                }
            }
        }
        black_box(sums);
    });
    size_of_val(memory)
}

/// Applies `step` [`TURNS`] times to each of [`CHAINS`] copies of `start`. A step must use its sum as a factor too, or
/// the compiler would compute the product only once.
#[inline(always)]
fn run_chains<T: Copy>(start: T, step: impl Fn(T) -> T) {
    let mut sums = black_box([start; CHAINS]);
    for _ in 0..TURNS {
        for sum in &mut sums {
            *sum = step(*sum);
        }
    }
    let result = sums;
    black_box(&result);
}

fn floats<S: Simd>(simd: S) -> usize {
    vectorized!(simd, {
        let zero = black_box(simd.splat(0.0));
        run_chains(
            zero,
            #[inline(always)]
            |sum| simd.mul_add(sum, zero, sum),
        );
    });
    TURNS * CHAINS * 2 * S::LANES
}

fn pairs<D: PairDot>(dot: D) -> usize {
    vectorized!(dot, {
        let zero = black_box(dot.base().splat_word(0));
        run_chains(
            zero,
            #[inline(always)]
            |sum| dot.dot_pairs(sum, sum, zero),
        );
    });
    TURNS * CHAINS * 4 * <D::Base as Dot>::Floats::LANES
}

fn bytes<D: Dot>(dot: D) -> usize {
    vectorized!(dot, {
        let zeros = black_box([dot.splat_word(0); 2]);
        run_chains(
            zeros[0],
            #[inline(always)]
            |sum| {
                if D::WHOLE_SUMS { dot.dot(sum, sum, zeros[0]) } else { dot.dot_wide(sum, [sum; 2], zeros) }
            },
        );
    });
    TURNS * CHAINS * if D::WHOLE_SUMS { 8 } else { 16 } * D::Floats::LANES
}

fn measure_tiles<T: Tiles>(tiles: T, turns: usize, pool: &Pool, ceilings: &mut Ceilings) {
    let shapes = [TileShape { rows: TILE_ROWS, words: TILE_ROWS }; 8];
    // An iteration is four instructions. Each multiplies `TILE_ROWS`³ pairs of words, with a multiplication and an
    // addition for each number in a word.
    let operations = |numbers_in_word: usize| turns * 4 * TILE_ROWS.pow(3) * numbers_in_word * 2;
    let in_bf16 = |_| {
        let mut registers = tiles.configure(shapes);
        for _ in 0..turns {
            registers.dot_bf16::<0, 4, 6>();
            registers.dot_bf16::<1, 4, 7>();
            registers.dot_bf16::<2, 5, 6>();
            registers.dot_bf16::<3, 5, 7>();
        }
        operations(2)
    };
    let in_bytes = |_| {
        let mut registers = tiles.configure(shapes);
        for _ in 0..turns {
            registers.dot_bytes::<0, 4, 6>(true);
            registers.dot_bytes::<1, 4, 7>(true);
            registers.dot_bytes::<2, 5, 6>(true);
            registers.dot_bytes::<3, 5, 7>(true);
        }
        operations(4)
    };
    ceilings.bf16 = Some(best_rate(pool, &in_bf16));
    ceilings.int8 = best_rate(pool, &in_bytes);
}
