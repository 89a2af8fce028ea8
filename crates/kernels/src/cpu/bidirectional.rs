//! Attention in an encoder, which reads its keys and values from the step's own rows.
//!
//! SIMD lanes run along queries, so keys and values are read one number at a time and need no transposing, and the
//! softmax needs no sums across lanes. Keys are processed in spans, with a running softmax as in flash attention. The
//! terms that a query sums, and their order, depend only on its own sequence, so its result does not depend on the
//! batch.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::linear::Workspace;
use super::memory::{Buffer, CACHE_LINE, Disjoint, Scratch, SharedRows};
use super::pool::Pool;
use super::simd::{MAX_LANES, Simd, vectorized, with_simd};
use super::tile::{Pair, accumulate, unrolled};
use crate::BidirectionalAttention;

const MAX_DIM: usize = BidirectionalAttention::MAX_DIM;
/// The number of queries in a task. Each span of keys and values is copied once for all of them.
const TASK_QUERIES: usize = 256;
/// The keys of a span. Its scores for one block of queries stay in the first-level cache.
const SPAN: usize = 128;
/// The distance between two copied keys or values. It is no power of two, so that they spread over the cache's sets.
const STRIDE: usize = MAX_DIM + MAX_LANES;
/// The most queries in a block, which is two vectors.
const MAX_BLOCK: usize = 2 * MAX_LANES;
/// The unroll factor of the inner loops, in elements or keys. A head's size is a multiple of it.
const UNROLL: usize = 8;
/// The running maximum before any key. It is finite, so that a query which has yet to see a key gets no NaN.
const NO_MAX: f32 = -1e30;
/// The length of each part of a [`Work`].
const WORK_LENS: [usize; 6] =
    [SPAN * STRIDE, SPAN * STRIDE, SPAN * MAX_BLOCK, TASK_QUERIES * MAX_DIM, TASK_QUERIES * MAX_DIM, 2 * TASK_QUERIES];

/// Some queries of a sequence.
pub(super) struct Part {
    /// The rows of the whole sequence.
    pub(super) rows: Range<usize>,
    /// The queries' positions in the sequence.
    pub(super) queries: Range<usize>,
    /// The row that the output of the first of them goes to.
    pub(super) first_output: usize,
}

/// One head of a [`Part`] that has few queries.
struct Task {
    rows: Range<usize>,
    queries: Range<usize>,
    first_output: usize,
    head: usize,
}

/// A thread's working memory. A block is as many queries as two vectors have lanes.
struct Work<'a> {
    /// `[key][STRIDE]`, for one span.
    keys: &'a mut [f32],
    values: &'a mut [f32],
    /// `[key][query]`, for one span and one block.
    scores: &'a mut [f32],
    /// `[block][element][query]`, scaled so that scores are in units of log 2.
    queries: &'a mut [f32],
    /// The weighted sums of values, in the same order.
    outputs: &'a mut [f32],
    /// For each block, the maximum of each query's scores, and then the sum of its weights.
    softmax: &'a mut [f32],
}

pub(super) fn attend(
    Workspace { isa, pool, scratch, .. }: &mut Workspace,
    parts: &[Part],
    shape: BidirectionalAttention,
    (qkv, out): (&Buffer, &mut Buffer),
) {
    shape.assert_fits(qkv.width, out.width);
    with_simd!(*isa, |simd| attend_with(simd, (pool, scratch), parts, shape, (qkv, out)));
}

fn attend_with<S: Simd>(
    simd: S,
    (pool, scratch): (&Pool, &mut Scratch),
    parts: &[Part],
    shape: BidirectionalAttention,
    (qkv, out): (&Buffer, &mut Buffer),
) {
    let mut tasks = Vec::new();
    for part in parts {
        for first in part.queries.clone().step_by(TASK_QUERIES) {
            let queries = first..part.queries.end.min(first + TASK_QUERIES);
            let first_output = part.first_output + first - part.queries.start;
            let task = |head| Task { rows: part.rows.clone(), queries: queries.clone(), first_output, head };
            tasks.extend((0..shape.heads).map(task));
        }
    }
    let work_len = WORK_LENS.iter().sum();
    let memory = Disjoint::new(scratch.take(pool.threads() * work_len));
    let out = out.share();
    pool.run(tasks.len(), 1, &|thread, task| {
        // SAFETY: each thread has a part of its own.
        let mut memory = unsafe { memory.part(thread * work_len, work_len) };
        let [keys, values, scores, queries, outputs, softmax] =
            WORK_LENS.map(|len| memory.split_off_mut(..len).expect("the parts add up to the whole"));
        let work = Work { keys, values, scores, queries, outputs, softmax };
        let task = &tasks[task.start];
        let next_head = NextHead::new(task, shape, qkv, out);
        // A head's elements are a multiple of either height.
        if S::ROWS >= 8 {
            Kernel::<S, 8> { simd, shape, task, work, next_head }.run(qkv, out);
        } else {
            Kernel::<S, 4> { simd, shape, task, work, next_head }.run(qkv, out);
        }
    });
}

/// Prefetches, a row at a time, what the next task will read and write while this one computes. That task has the next
/// head of the same rows. A head is only a few cache lines of a long row, a pattern that the hardware prefetcher
/// misses.
struct NextHead {
    /// The addresses of the head in the queries, keys, values and outputs of the next row to prefetch.
    starts: [*const u8; 4],
    /// The row stride of each of those four, in bytes.
    strides: [usize; 4],
    head_bytes: usize,
    rows_left: usize,
}

impl NextHead {
    fn new(task: &Task, shape: BidirectionalAttention, qkv: &Buffer, out: SharedRows<'_>) -> Self {
        let row = task.rows.start + task.queries.start;
        let column = (task.head + 1) * shape.dim;
        let [query, key, value] = [0, 1, 2].map(|part| qkv.address(row, part * shape.width() + column));
        Self {
            starts: [query, key, value, out.address(task.first_output, column)],
            strides: [qkv.stride, qkv.stride, qkv.stride, out.stride()].map(|stride| stride * size_of::<f32>()),
            head_bytes: shape.dim * size_of::<f32>(),
            rows_left: if column < shape.width() { task.queries.len() } else { 0 },
        }
    }

    #[inline(always)]
    fn advance<S: Simd>(&mut self, simd: S) {
        if self.rows_left == 0 {
            return;
        }
        self.rows_left -= 1;
        for (start, stride) in self.starts.iter_mut().zip(self.strides) {
            for offset in (0..self.head_bytes).step_by(CACHE_LINE) {
                simd.prefetch(start.wrapping_add(offset));
            }
            *start = start.wrapping_add(stride);
        }
    }
}

/// Its tiles are `R` keys, or `R` elements of the values, by one block of queries.
struct Kernel<'a, S, const R: usize> {
    simd: S,
    shape: BidirectionalAttention,
    task: &'a Task,
    work: Work<'a>,
    next_head: NextHead,
}

impl<S: Simd, const R: usize> Kernel<'_, S, R> {
    const BLOCK: usize = 2 * S::LANES;

    fn run(mut self, qkv: &Buffer, out: SharedRows<'_>) {
        let Task { rows, queries, .. } = self.task;
        let positions_of = |block: usize| {
            let first = queries.start + block * Self::BLOCK;
            first..queries.end.min(first + Self::BLOCK)
        };
        let blocks = 0..queries.len().div_ceil(Self::BLOCK);
        for block in blocks.clone() {
            self.start_block(qkv, block, positions_of(block));
        }
        let visible = self.shape.visible(queries.clone(), rows.len());
        for first in visible.clone().step_by(SPAN) {
            let span = first..visible.end.min(first + SPAN);
            self.copy_span(qkv, span.clone());
            for block in blocks.clone() {
                let seen = self.shape.visible(positions_of(block), rows.len());
                // These are counted from the start of the span.
                let keys = seen.start.saturating_sub(first)..seen.end.min(span.end).saturating_sub(first);
                if !keys.is_empty() {
                    self.score(block, keys.clone());
                    self.mask(positions_of(block), first, keys.clone());
                    let factors = self.exponentiate(block, keys.clone());
                    self.mix(block, keys, factors);
                }
            }
        }
        for block in blocks {
            self.finish_block(block, positions_of(block), out);
        }
    }

    /// Where a block is in `queries` and in `outputs`.
    #[inline(always)]
    fn block_range(&self, block: usize) -> Range<usize> {
        let len = self.shape.dim.next_multiple_of(S::LANES) * Self::BLOCK;
        block * len..(block + 1) * len
    }

    /// The task's head in one row. `part` is 0 for the query, 1 for the key and 2 for the value.
    #[inline(always)]
    fn head<'b>(&self, qkv: &'b Buffer, position: usize, part: usize) -> &'b [f32] {
        let first = part * self.shape.width() + self.task.head * self.shape.dim;
        &qkv.row(self.task.rows.start + position)[first..][..self.shape.dim]
    }

    /// Transposes a block's queries, and clears its sums. It uses the key buffer as scratch, which is free until the
    /// first span.
    fn start_block(&mut self, qkv: &Buffer, block: usize, positions: Range<usize>) {
        let simd = self.simd;
        vectorized!(simd, {
            for lane in 0..Self::BLOCK {
                // Lanes past the end repeat the last query, so that they hold ordinary numbers.
                let query = self.head(qkv, (positions.start + lane).min(positions.end - 1), 0);
                copy_head(simd, query, &mut self.work.keys[lane * STRIDE..]);
            }
            let scale = simd.splat(LOG2_E / (self.shape.dim as f32).sqrt());
            let range = self.block_range(block);
            for (square, to) in self.work.queries[range.clone()].chunks_exact_mut(S::LANES * Self::BLOCK).enumerate() {
                for half in 0..2 {
                    let columns = simd.read_columns(&self.work.keys[(half * STRIDE + square) * S::LANES..], STRIDE);
                    for (to, column) in to.chunks_exact_mut(Self::BLOCK).zip(columns) {
                        simd.write(&mut to[half * S::LANES..], simd.mul(column, scale));
                    }
                }
            }
            self.work.outputs[range].fill(0.0);
            let (maxima, sums) = self.work.softmax[2 * block * Self::BLOCK..].split_at_mut(Self::BLOCK);
            maxima.fill(NO_MAX);
            sums[..Self::BLOCK].fill(0.0);
        });
    }

    fn copy_span(&mut self, qkv: &Buffer, span: Range<usize>) {
        let simd = self.simd;
        vectorized!(simd, {
            // A tile scores whole runs of keys, so the last key is repeated to fill its run.
            for index in 0..span.len().next_multiple_of(R) {
                let position = (span.start + index).min(span.end - 1);
                copy_head(simd, self.head(qkv, position, 1), &mut self.work.keys[index * STRIDE..]);
                copy_head(simd, self.head(qkv, position, 2), &mut self.work.values[index * STRIDE..]);
            }
        });
    }

    /// `scores[key][query] = key · query`, for whole runs of `R` keys.
    #[inline(never)]
    fn score(&mut self, block: usize, keys: Range<usize>) {
        let simd = self.simd;
        vectorized!(simd, {
            let queries = &self.work.queries[self.block_range(block)][..self.shape.dim * Self::BLOCK];
            for first in (keys.start / R * R..keys.end).step_by(R) {
                let run = &self.work.keys[first * STRIDE..][..R * STRIDE];
                let mut sums = [[simd.splat(0.0); 2]; R];
                self.next_head.advance(simd);
                for (turn, queries) in queries.chunks_exact(UNROLL * Self::BLOCK).enumerate() {
                    unrolled!(for offset in [0, 1, 2, 3, 4, 5, 6, 7] {
                        let queries = read_pair(simd, &queries[offset * Self::BLOCK..]);
                        // SAFETY: `run` has `R` keys that are `STRIDE` apart, and a head has fewer elements than that.
                        unsafe {
                            accumulate(simd, &mut sums, run.as_ptr().add(turn * UNROLL + offset), STRIDE, queries)
                        };
                    });
                }
                for (to, sums) in self.work.scores[first * Self::BLOCK..].chunks_exact_mut(Self::BLOCK).zip(sums) {
                    write_pair(simd, to, sums);
                }
            }
        });
    }

    /// Hides each key from the queries that are too far from it. The span begins at position `first`.
    fn mask(&mut self, queries: Range<usize>, first: usize, keys: Range<usize>) {
        if self.shape.radius.is_none() {
            return;
        }
        for key in keys {
            let seen_by = self.shape.visible(first + key..first + key + 1, self.task.rows.len());
            let scores = &mut self.work.scores[key * Self::BLOCK..][..Self::BLOCK];
            scores[..seen_by.start.saturating_sub(queries.start)].fill(f32::NEG_INFINITY);
            scores[(seen_by.end - queries.start).min(Self::BLOCK)..].fill(f32::NEG_INFINITY);
        }
    }

    /// Turns scores into weights. Gives what the block's earlier sums must be multiplied by, now that its maxima have risen.
    #[inline(never)]
    fn exponentiate(&mut self, block: usize, keys: Range<usize>) -> Pair<S> {
        let simd = self.simd;
        vectorized!(simd, {
            let scores = &mut self.work.scores[keys.start * Self::BLOCK..keys.end * Self::BLOCK];
            let (maxima, sums) = self.work.softmax[2 * block * Self::BLOCK..].split_at_mut(Self::BLOCK);
            let old = read_pair(simd, maxima);
            let mut new = old;
            let larger = |a: Pair<S>, b: Pair<S>| [simd.max(a[0], b[0]), simd.max(a[1], b[1])];
            // Take the maximum of four keys first, to shorten the dependency chain.
            let four_keys = scores.chunks_exact(4 * Self::BLOCK);
            for scores in four_keys.remainder().chunks_exact(Self::BLOCK) {
                new = larger(new, read_pair(simd, scores));
            }
            for scores in four_keys {
                let key = |index: usize| read_pair(simd, &scores[index * Self::BLOCK..]);
                new = larger(new, larger(larger(key(0), key(1)), larger(key(2), key(3))));
            }
            let factors = simd.exp2_each([simd.sub(old[0], new[0]), simd.sub(old[1], new[1])]);
            let earlier = read_pair(simd, sums);
            let mut totals = [simd.mul(earlier[0], factors[0]), simd.mul(earlier[1], factors[1])];

            // Two keys at a time give the processor four exponentials to interleave.
            let mut two_keys = scores.chunks_exact_mut(2 * Self::BLOCK);
            for scores in &mut two_keys {
                exponentiate_in_place::<S, 4>(simd, scores, new, &mut totals);
            }
            for scores in two_keys.into_remainder().chunks_exact_mut(Self::BLOCK) {
                exponentiate_in_place::<S, 2>(simd, scores, new, &mut totals);
            }
            write_pair(simd, maxima, new);
            write_pair(simd, sums, totals);
            factors
        })
    }

    /// `outputs[element][query] = factor[query] * that + Σ values[key][element] * weights[key][query]`.
    #[inline(never)]
    fn mix(&mut self, block: usize, keys: Range<usize>, factors: Pair<S>) {
        let simd = self.simd;
        vectorized!(simd, {
            let range = self.block_range(block);
            let weights = &self.work.scores[keys.start * Self::BLOCK..keys.end * Self::BLOCK];
            let values = &self.work.values[keys.start * STRIDE..keys.end * STRIDE];
            let outputs = &mut self.work.outputs[range][..self.shape.dim * Self::BLOCK];
            for (tile, outputs) in outputs.chunks_exact_mut(R * Self::BLOCK).enumerate() {
                let mut sums = [[simd.splat(0.0); 2]; R];
                for (sums, outputs) in sums.iter_mut().zip(outputs.chunks_exact(Self::BLOCK)) {
                    let earlier = read_pair(simd, outputs);
                    *sums = [simd.mul(earlier[0], factors[0]), simd.mul(earlier[1], factors[1])];
                }
                let weights = weights.chunks_exact(UNROLL * Self::BLOCK);
                let values = values.chunks_exact(UNROLL * STRIDE);
                let rest = weights.remainder().chunks_exact(Self::BLOCK).zip(values.remainder().chunks_exact(STRIDE));
                for (weights, values) in weights.zip(values) {
                    self.next_head.advance(simd);
                    unrolled!(for key in [0, 1, 2, 3, 4, 5, 6, 7] {
                        let weights = read_pair(simd, &weights[key * Self::BLOCK..]);
                        // SAFETY: the tile's elements are within the head, which has fewer than `STRIDE`.
                        unsafe {
                            accumulate(simd, &mut sums, values.as_ptr().add(key * STRIDE + tile * R), 1, weights)
                        };
                    });
                }
                for (weights, value) in rest {
                    // SAFETY: as above.
                    unsafe { accumulate(simd, &mut sums, value.as_ptr().add(tile * R), 1, read_pair(simd, weights)) };
                }
                for (to, sums) in outputs.chunks_exact_mut(Self::BLOCK).zip(sums) {
                    write_pair(simd, to, sums);
                }
            }
        });
    }

    /// Transposes a block's sums back, using the key buffer as scratch, and divides them by the sums of their weights.
    fn finish_block(&mut self, block: usize, positions: Range<usize>, out: SharedRows<'_>) {
        let simd = self.simd;
        vectorized!(simd, {
            let range = self.block_range(block);
            let totals = &self.work.softmax[(2 * block + 1) * Self::BLOCK..][..Self::BLOCK];
            for (square, from) in self.work.outputs[range].chunks_exact(S::LANES * Self::BLOCK).enumerate() {
                for half in 0..2 {
                    let rows = simd.read_columns(&from[half * S::LANES..], Self::BLOCK);
                    for (lane, row) in (half * S::LANES..(half + 1) * S::LANES).zip(rows) {
                        let output = simd.mul(row, simd.splat(1.0 / totals[lane]));
                        simd.write(&mut self.work.keys[lane * STRIDE + square * S::LANES..], output);
                    }
                }
            }
            let dim = self.shape.dim;
            for (position, output) in positions.zip(self.work.keys.chunks_exact(STRIDE)) {
                let row = self.task.first_output + position - self.task.queries.start;
                // SAFETY: this head of this row belongs to one task.
                let to = unsafe { out.columns(row, self.task.head * dim, dim) };
                copy_head(simd, &output[..dim], to);
            }
        });
    }
}

/// The `N` vectors are the scores of one block for `N / 2` keys.
#[inline(always)]
fn exponentiate_in_place<S: Simd, const N: usize>(simd: S, scores: &mut [f32], maxima: Pair<S>, totals: &mut Pair<S>) {
    let mut exponents = [simd.splat(0.0); N];
    for (i, exponent) in exponents.iter_mut().enumerate() {
        *exponent = simd.sub(simd.read(&scores[i * S::LANES..]), maxima[i % 2]);
    }
    for (i, weights) in simd.exp2_each(exponents).into_iter().enumerate() {
        totals[i % 2] = simd.add(totals[i % 2], weights);
        simd.write(&mut scores[i * S::LANES..], weights);
    }
}

/// A head is so short that a call of `memcpy` would take longer than the copy.
#[inline(always)]
fn copy_head<S: Simd>(simd: S, head: &[f32], to: &mut [f32]) {
    let (vectors, rest) = head.split_at(head.len() / S::LANES * S::LANES);
    for (to, from) in to.chunks_exact_mut(S::LANES).zip(vectors.chunks_exact(S::LANES)) {
        simd.write(to, simd.in_order(simd.read(from)));
    }
    // A head has a multiple of 8 elements, and no vector has more than 16.
    if let Some(rest) = rest.first_chunk::<8>() {
        to[vectors.len()..][..8].copy_from_slice(rest);
    }
}

#[inline(always)]
fn read_pair<S: Simd>(simd: S, from: &[f32]) -> Pair<S> {
    [simd.read(from), simd.read(&from[S::LANES..])]
}

#[inline(always)]
fn write_pair<S: Simd>(simd: S, to: &mut [f32], pair: Pair<S>) {
    simd.write(to, pair[0]);
    simd.write(&mut to[S::LANES..], pair[1]);
}
