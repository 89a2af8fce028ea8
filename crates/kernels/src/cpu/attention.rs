//! Paged causal attention, for prefill and decoding alike.
//!
//! The query heads that share a KV head are rows of one problem, so keys and values are read once for
//! all of them. Positions are cut into spans at fixed multiples of [`SPAN`]. Each span is reduced on its
//! own and spans are merged in order, so the result is the same whichever thread takes which span, and
//! however the sequence was chunked.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::kv::{KvCache, KvElement, MAX_HEAD_DIM, PAGE, Pages};
use super::memory::{Buffer, Disjoint, Scratch, SharedRows};
use super::pool::Pool;
use super::simd::{MAX_LANES, Simd, vectorized};
use super::tile::{EvenSplit, accumulate, with_height};
use crate::{AttentionOptions, KvLayer, Sequence};

/// Positions reduced at once: 64 KB of f16 keys and values at head size 64.
const SPAN: usize = 256;
/// The row stride of queries and of scores. The extra line keeps rows out of each other's cache sets.
const STRIDE: usize = SPAN + MAX_LANES;
const _: () = assert!(MAX_HEAD_DIM <= SPAN && SPAN.is_multiple_of(PAGE));
/// The most query rows in a task, all of which use a span while it is near.
const MAX_TASK_ROWS: usize = 96;
/// With fewer tasks than this for each thread, work is cut finer.
const TASKS_PER_THREAD: usize = 4;

pub(crate) struct Attention<'a> {
    pub(crate) sequences: &'a [Sequence],
    pub(crate) qkv: &'a Buffer,
    pub(crate) kv: &'a KvCache,
    pub(crate) layer: KvLayer,
    pub(crate) offsets: Pages,
    pub(crate) options: &'a AttentionOptions<Vec<f32>>,
}

/// Some query rows of one KV head of one sequence. Row `i` is head `i % group` of new token `i / group`.
struct Task<'a> {
    sequence: &'a Sequence,
    options: &'a AttentionOptions<Vec<f32>>,
    /// The batch row of the sequence's first new token.
    first_token: usize,
    kv_head: usize,
    group: usize,
    rows: Range<usize>,
}

impl Task<'_> {
    /// The positions that the task's `row`th row attends to.
    #[inline(always)]
    fn context(&self, row: usize) -> Range<usize> {
        self.options.visible(self.sequence.start + (self.rows.start + row) / self.group)
    }

    /// The batch row and query head of the task's `row`th row.
    #[inline(always)]
    fn locate(&self, row: usize) -> (usize, usize) {
        let row = self.rows.start + row;
        (self.first_token + row / self.group, self.kv_head * self.group + row % self.group)
    }

    fn spans(&self) -> Range<usize> {
        self.context(0).start / SPAN..self.context(self.rows.len() - 1).end.div_ceil(SPAN)
    }
}

// A row's softmax so far is a "partial": its largest score, its sum of weights, and from `VALUES` on
// its weighted sum of values. Scores are in units of log 2.
const MAX: usize = 0;
const SUM: usize = 1;
const VALUES: usize = MAX_LANES;

#[inline(always)]
fn clear(partial: &mut [f32]) {
    partial.fill(0.0);
    partial[MAX] = f32::NEG_INFINITY;
}

#[inline(always)]
fn merge(total: &mut [f32], next: &[f32]) {
    if next[MAX] == f32::NEG_INFINITY {
        return;
    }
    let (max, old, new) = match next[MAX] - total[MAX] {
        gap if gap > 0.0 => (next[MAX], (-gap).exp2(), 1.0),
        gap => (total[MAX], 1.0, gap.exp2()),
    };
    total[MAX] = max;
    total[SUM] = total[SUM] * old + next[SUM] * new;
    for (total, next) in total[VALUES..].iter_mut().zip(&next[VALUES..]) {
        *total = *total * old + next * new;
    }
}

impl Attention<'_> {
    pub(crate) fn run<S: Simd, E: KvElement>(&self, simd: S, pool: &Pool, scratch: &mut Scratch, out: &mut Buffer) {
        let heads = self.layer.layout.heads;
        assert!(self.qkv.width == heads.qkv_width() && out.width == heads.query * heads.dim);
        assert_ne!(self.options.window, Some(0), "a window must hold at least one position");
        let out = out.share();
        let wanted = TASKS_PER_THREAD * pool.threads();
        let tasks = self.tasks::<S>(wanted);
        let partial_len = self.partial_len();

        // Few tasks over a long context, as when one sequence decodes: threads take spans instead.
        let split = tasks.len() < wanted && tasks.iter().any(|task| task.spans().len() > 1);
        let mut pieces = Vec::new();
        let mut shared_len = 0;
        for task in &tasks {
            let spans = task.spans();
            let step = if split { 1 } else { spans.len() };
            for first in spans.step_by(step) {
                pieces.push((task, first..first + step, shared_len));
                shared_len += if split { task.rows.len() * partial_len } else { 0 };
            }
        }

        let own_len = (MAX_TASK_ROWS + S::ROWS) * (STRIDE + partial_len);
        let (own, shared) = scratch.take(pool.threads() * own_len + shared_len).split_at_mut(pool.threads() * own_len);
        let own_parts = Disjoint::new(own);
        let shared_parts = Disjoint::new(shared);
        pool.run(pieces.len(), 1, &|thread, piece| {
            let (task, spans, offset) = &pieces[piece.start];
            let after = pieces.get(piece.end).map_or((*task, spans.start), |(task, spans, _)| (*task, spans.start));
            // SAFETY: each thread has a part of its own.
            let own = unsafe { own_parts.part(thread * own_len, own_len) };
            let (totals, work) = own.split_at_mut(task.rows.len() * partial_len);
            if split {
                // SAFETY: each piece has a part of its own.
                self.reduce::<S, E>(simd, task, (spans.clone(), after), work, unsafe {
                    shared_parts.part(*offset, totals.len())
                });
            } else {
                self.reduce::<S, E>(simd, task, (spans.clone(), after), work, totals);
                vectorized!(simd, self.write(task, totals, out));
            }
        });

        if split {
            let mut rest = shared;
            for task in &tasks {
                let len = task.rows.len() * partial_len;
                let (totals, later);
                (totals, rest) = rest.split_at_mut(len);
                (later, rest) = rest.split_at_mut(len * (task.spans().len() - 1));
                vectorized!(simd, {
                    for (index, next) in later.chunks_exact(partial_len).enumerate() {
                        merge(&mut totals[index * partial_len % len..][..partial_len], next);
                    }
                    self.write(task, totals, out);
                });
            }
        }
    }

    fn partial_len(&self) -> usize {
        VALUES + self.offsets.value_stride
    }

    /// Tasks go head by head, so that sequences which share a prefix find it in the processor's cache.
    fn tasks<S: Simd>(&self, wanted: usize) -> Vec<Task<'_>> {
        let heads = self.layer.layout.heads;
        let group = heads.group();
        let total_rows = self.sequences.iter().map(|sequence| sequence.len).sum::<usize>() * heads.query;
        let tiles_per_task = (total_rows / wanted).clamp(S::ROWS, MAX_TASK_ROWS) / S::ROWS;
        let mut tasks = Vec::new();
        for kv_head in 0..heads.kv {
            let mut first_token = 0;
            for sequence in self.sequences {
                let rows = sequence.len * group;
                let step = tiles_per_task * S::ROWS;
                for first in (0..rows).step_by(step) {
                    let rows = first..rows.min(first + step);
                    tasks.push(Task { sequence, options: self.options, first_token, kv_head, group, rows });
                }
                first_token += sequence.len;
            }
        }
        tasks
    }

    /// The pages of one of a task's spans. Those past the end repeat the last one. They are never read, and nor are those
    /// before the window, whose blocks may belong to another sequence by now.
    fn pages<E: KvElement>(&self, task: &Task<'_>, span: usize) -> SpanPages<'_, E> {
        let last = task.context(task.rows.len() - 1).end - 1;
        let block_table = self.layer.block_table(&task.sequence.blocks);
        std::array::from_fn(|page| {
            let slot = self.layer.layout.slot(block_table, (span * SPAN + page * PAGE).min(last));
            let offset = self.offsets.offset(slot, task.kv_head);
            &self.kv.data.as_slice::<E>()[offset..][..self.offsets.page_len]
        })
    }

    /// Sets `totals` to the partials of the task's rows over `spans`. The span `after` is likely to be this thread's next.
    fn reduce<S: Simd, E: KvElement>(
        &self,
        simd: S,
        task: &Task<'_>,
        (spans, after): (Range<usize>, (&Task<'_>, usize)),
        work: &mut [f32],
        totals: &mut [f32],
    ) {
        let dim = self.layer.layout.heads.dim;
        let partial_len = self.partial_len();
        let (queries, work) = work.split_at_mut(task.rows.len() * STRIDE);
        let (scores, partials) = work.split_at_mut(S::ROWS * STRIDE);
        vectorized!(simd, {
            let scale = LOG2_E / (dim as f32).sqrt();
            for (row, query) in queries.chunks_exact_mut(STRIDE).enumerate() {
                let (token, head) = task.locate(row);
                for (to, from) in query.iter_mut().zip(&self.qkv.row(token)[head * dim..][..dim]) {
                    *to = from * scale;
                }
                clear(&mut totals[row * partial_len..][..partial_len]);
            }
        });

        let tiles = EvenSplit::new(task.rows.len(), S::ROWS);
        let mut next = self.pages::<E>(task, spans.start);
        for span in spans.clone() {
            let first = span * SPAN;
            let pages = next;
            next = if span + 1 < spans.end { self.pages(task, span + 1) } else { self.pages(after.0, after.1) };
            for rows in tiles.ranges(0) {
                let within = |position: usize| position.saturating_sub(first).min(SPAN);
                let visible = |row: usize| {
                    let context = task.context(rows.start + row);
                    within(context.start)..within(context.end)
                };
                // Positions that a row cannot see get a weight of exactly 0, so it is no matter how many are read.
                let span = Span {
                    dim,
                    offsets: self.offsets,
                    pages: &pages,
                    next: &next,
                    start: visible(0).start / PAGE * PAGE,
                    len: visible(rows.len() - 1).end,
                };
                if span.start >= span.len {
                    continue;
                }
                with_height!(S, rows.len(), |R| span.score::<S, R>(simd, &queries[rows.start * STRIDE..], scores));
                vectorized!(simd, {
                    for row in 0..rows.len() {
                        let scores = &mut scores[row * STRIDE..][..span.len.next_multiple_of(S::LANES)];
                        exponentiate(simd, scores, visible(row), &mut partials[row * partial_len..]);
                    }
                });
                with_height!(S, rows.len(), |R| span.mix::<S, R>(simd, scores, partials));
                vectorized!(simd, {
                    for (row, next) in rows.clone().zip(partials.chunks_exact(partial_len)) {
                        merge(&mut totals[row * partial_len..][..partial_len], next);
                    }
                });
            }
        }
    }

    #[inline(always)]
    fn write(&self, task: &Task<'_>, totals: &[f32], out: SharedRows<'_>) {
        let dim = self.layer.layout.heads.dim;
        for (row, total) in totals.chunks_exact(self.partial_len()).enumerate() {
            let (token, head) = task.locate(row);
            // SAFETY: each head of each token belongs to one task.
            let out = unsafe { out.columns(token, head * dim, dim) };
            let sink = self.options.sinks.as_ref().map_or(0.0, |sinks| (sinks[head] * LOG2_E - total[MAX]).exp2());
            let scale = 1.0 / (total[SUM] + sink);
            for (out, value) in out.iter_mut().zip(&total[VALUES..]) {
                *out = value * scale;
            }
        }
    }
}

/// Turns a row of scores into weights, zero outside `visible`, and notes their maximum and sum.
#[inline(always)]
fn exponentiate<S: Simd>(simd: S, scores: &mut [f32], visible: Range<usize>, partial: &mut [f32]) {
    if visible.is_empty() {
        scores.fill(0.0);
        partial[MAX] = f32::NEG_INFINITY;
        return;
    }
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    let max = simd.max_of(scores);
    let mut sum = simd.splat(0.0);
    for scores in scores.chunks_exact_mut(S::LANES) {
        let weights = simd.exp2(simd.sub(simd.read(scores), simd.splat(max)));
        sum = simd.add(sum, weights);
        simd.write(scores, weights);
    }
    (partial[MAX], partial[SUM]) = (max, simd.reduce_sum(sum));
}

type SpanPages<'a, E> = [&'a [E]; SPAN / PAGE];

/// Positions `start..len` of a span, for one head. `start` is the first of a page.
struct Span<'a, E> {
    /// Elements in a head.
    dim: usize,
    offsets: Pages,
    pages: &'a SpanPages<'a, E>,
    /// Scoring fetches this span's values, and mixing fetches the next one's keys, so memory is never idle.
    next: &'a SpanPages<'a, E>,
    start: usize,
    len: usize,
}

impl<E: KvElement> Span<'_, E> {
    /// `scores[row][position] = query[row] · key[position]`, up to a whole pair of vectors past `len`.
    #[inline(never)]
    fn score<S: Simd, const R: usize>(&self, simd: S, queries: &[f32], scores: &mut [f32]) {
        let queries = &queries[..R * STRIDE];
        let dim = self.dim;
        vectorized!(simd, {
            for first in (self.start..self.len).step_by(2 * S::LANES) {
                let keys = self.pages[first / PAGE][first % PAGE..].as_ptr();
                let values = self.pages[first / PAGE].as_ptr().wrapping_add(self.offsets.keys_len + first % PAGE * dim);
                let mut sums = [[simd.splat(0.0); 2]; R];
                for i in 0..dim {
                    simd.prefetch(values.wrapping_add(i * 2 * S::LANES).cast());
                    // SAFETY: a page begins with `[dim][PAGE]` keys, and `PAGE` is a multiple of a pair.
                    // `queries` has `R` rows of at least `dim`.
                    unsafe {
                        let pair = E::load_pair(simd, keys.add(i * PAGE));
                        accumulate(simd, &mut sums, queries.as_ptr().add(i), STRIDE, pair);
                    }
                }
                store_tile(simd, sums, &mut scores[first..], STRIDE);
            }
        });
    }

    /// Sets the values of each row's partial to `Σ weight[row][position] * value[position]`.
    #[inline(never)]
    fn mix<S: Simd, const R: usize>(&self, simd: S, weights: &[f32], partials: &mut [f32]) {
        let weights = &weights[..R * STRIDE];
        let layout = self.offsets;
        vectorized!(simd, {
            for column in (0..self.dim).step_by(2 * S::LANES) {
                let mut sums = [[simd.splat(0.0); 2]; R];
                for first in (self.start..self.len).step_by(PAGE) {
                    let values = self.pages[first / PAGE][layout.keys_len + column..].as_ptr();
                    let keys = self.next[first / PAGE].as_ptr().wrapping_add(column * PAGE);
                    for token in 0..PAGE.min(self.len - first) {
                        simd.prefetch(keys.wrapping_add(token * 2 * S::LANES).cast());
                        // SAFETY: a page ends with `[PAGE][value_stride]` values, and the stride is a multiple
                        // of a pair. `weights` has `R` rows of at least `len`.
                        unsafe {
                            let pair = E::load_pair(simd, values.add(token * layout.value_stride));
                            accumulate(simd, &mut sums, weights.as_ptr().add(first + token), STRIDE, pair);
                        }
                    }
                }
                store_tile(simd, sums, &mut partials[VALUES + column..], VALUES + layout.value_stride);
            }
        });
    }
}

#[inline(always)]
fn store_tile<S: Simd, const R: usize>(simd: S, sums: [[S::V; 2]; R], out: &mut [f32], stride: usize) {
    let out = out[..(R - 1) * stride + 2 * S::LANES].as_mut_ptr();
    for (row, pair) in sums.iter().enumerate() {
        // SAFETY: the slicing above checked the last of these rows.
        unsafe {
            simd.store(out.add(row * stride), pair[0]);
            simd.store(out.add(row * stride + S::LANES), pair[1]);
        }
    }
}
