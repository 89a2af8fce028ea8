//! Paged causal attention, for prefill and decoding alike.
//!
//! The query heads that share a KV head are rows of one problem, and so are those of sequences that share a prefix. Keys
//! and values are read once for all of them. Positions are cut into spans at fixed multiples of [`SPAN`]. Each span is
//! reduced on its own and spans are merged in order, so the result is the same whichever thread takes which span, whatever
//! rows are beside it, and however the sequence was chunked.

mod floats;
mod integers;
mod latent;
mod plan;
mod softmax;

use std::f32::consts::LOG2_E;
use std::ops::Range;

use half::f16;

use self::floats::FloatKv;
use self::integers::IntegerKv;
use self::plan::{Limits, Piece, Plan, Query, Task};
use self::softmax::{MAX, SUM, VALUES};
use super::kv::{KvCache, MAX_HEAD_DIM, PAGE, PageType, Pages};
use super::linear::Workspace;
use super::memory::{Buffer, Disjoint, Scratch, SharedRows};
use super::pool::Pool;
use super::simd::{Dot, MAX_LANES, Simd, vectorized, with_dot};
use super::tile::EvenSplit;
use crate::{AttentionOptions, KvIntegers, KvLayer, Sequence};

/// Positions reduced at once: 64 KB of 16-bit keys and values at head size 64.
const SPAN: usize = KvIntegers::MAX_POSITIONS;
/// The row strides of scores and of queries. The extra lines keep rows out of each other's cache sets.
const STRIDE: usize = SPAN + MAX_LANES;
const QUERY_STRIDE: usize = MAX_HEAD_DIM + 5 * MAX_LANES;
const _: () = assert!(SPAN.is_multiple_of(PAGE));
/// The most query rows in a task. They all use a span while it is in cache.
const MAX_TASK_ROWS: usize = 96;

/// The products of attention, on one type of keys and values. Rows of queries are [`QUERY_STRIDE`] apart, and rows
/// of scores [`STRIDE`].
trait Kernel: Sync {
    /// Lays out a query, multiplied by `scale`.
    fn pack_query(&self, query: &[f32], scale: f32, out: &mut [f32]);
    /// Computes the partial softmax of each row of a tile, over the positions of the span that the row sees.
    fn reduce(
        &self,
        span: &Span<'_>,
        visible: &[Range<usize>],
        queries: &[f32],
        scores: &mut [f32],
        partials: &mut [f32],
    );
}

type SpanPages<'a> = [&'a [u8]; SPAN / PAGE];

/// Positions `start..end` of a span, for one head. `start` is the first of a page.
struct Span<'a> {
    pages: &'a SpanPages<'a>,
    start: usize,
    end: usize,
    /// Whether scoring should prefetch this span's values. Together with `next`, this keeps the memory bus busy
    /// throughout.
    fetches_values: bool,
    /// The span whose keys to prefetch while this span's values are summed.
    next: Option<&'a SpanPages<'a>>,
}

impl Span<'_> {
    /// Its positions, up to the end of its last page.
    #[inline(always)]
    fn whole_pages(&self) -> Range<usize> {
        self.start..self.end.next_multiple_of(PAGE)
    }
}

pub(crate) struct Attention<'a> {
    pub(crate) sequences: &'a [Sequence],
    /// For each row, how many tokens after its own it sees. It is empty if no row sees any.
    pub(crate) later_tokens: &'a [usize],
    /// For a pool of latents, this has the queries for the latent.
    pub(crate) qkv: &'a Buffer,
    /// For a pool of latents, the queries for the rope key, and what scores are multiplied by.
    pub(crate) latent: Option<(&'a Buffer, f32)>,
    pub(crate) kv: &'a KvCache,
    pub(crate) layer: KvLayer,
    pub(crate) options: &'a AttentionOptions<Vec<f32>>,
}

impl Attention<'_> {
    pub(crate) fn run(&self, Workspace { isa, pool, scratch, .. }: &mut Workspace, out: &mut Buffer) {
        with_dot!(*isa, |dot| self.run_with(dot, pool, scratch, out));
    }

    fn run_with<D: Dot>(&self, dot: D, pool: &Pool, scratch: &mut Scratch, out: &mut Buffer) {
        let heads = self.layer.layout.heads;
        let pages = self.kv.pages(&self.layer);
        assert!(out.width == heads.query * pages.dim && self.latent.is_some() == pages.holds_latents());
        match self.latent {
            Some((rope, _)) => assert!(self.qkv.width == out.width && out.width + rope.width == heads.query_width()),
            None => assert!([heads.qkv_width(), heads.query_width()].contains(&self.qkv.width)),
        }
        assert_ne!(self.options.window, Some(0), "a window must hold at least one position");
        let simd = dot.floats();
        let kernel: &dyn Kernel = match pages.kind {
            PageType::F32 => &FloatKv::<_, f32>::new(simd, pages),
            PageType::F16 => &FloatKv::<_, f16>::new(simd, pages),
            PageType::Integers(KvIntegers::Int16) => &IntegerKv::<_, i16>::new(dot, pages),
            PageType::Integers(KvIntegers::Int8) => &IntegerKv::<_, i8>::new(dot, pages),
        };
        let partial_len = softmax::partial_len(&pages);
        let limits = Limits { tile_rows: D::Floats::ROWS, partial_len, threads: pool.threads() };
        let plan = Plan::new(self.sequences, &self.layer, (self.options, self.later_tokens), limits);
        Job { simd, kernel, attention: self, pages, plan: &plan, partial_len, out: out.share() }.run(pool, scratch);
    }
}

/// One layer's attention, as its threads see it.
struct Job<'a, S> {
    simd: S,
    kernel: &'a dyn Kernel,
    attention: &'a Attention<'a>,
    pages: Pages,
    plan: &'a Plan<'a>,
    partial_len: usize,
    out: SharedRows<'a>,
}

impl<S: Simd> Job<'_, S> {
    fn run(&self, pool: &Pool, scratch: &mut Scratch) {
        let Plan { tasks, pieces, is_split, .. } = self.plan;
        let own_len = MAX_TASK_ROWS * (QUERY_STRIDE + self.partial_len) + S::ROWS * (STRIDE + self.partial_len);
        let scratch = scratch.take(pool.threads() * own_len + self.plan.split_partials * self.partial_len);
        let (own, shared) = scratch.split_at_mut(pool.threads() * own_len);
        let own_parts = Disjoint::new(own);
        let shared_parts = Disjoint::new(shared);
        pool.run(pieces.len(), 1, &|thread, index| {
            let piece = &pieces[index.start];
            let task = &tasks[piece.task];
            let likely_next = pieces.get(index.end).unwrap_or(piece);
            // SAFETY: each thread has a part of its own.
            let own = unsafe { own_parts.part(thread * own_len, own_len) };
            let (totals, work) = own.split_at_mut(task.rows.len() * self.partial_len);
            if *is_split {
                let first = task.partial(piece.spans.start, 0);
                // SAFETY: each piece has a part of its own.
                let totals = unsafe { shared_parts.part(first * self.partial_len, totals.len()) };
                return self.reduce(piece, likely_next, work, totals);
            }
            self.reduce(piece, likely_next, work, totals);
            vectorized!(self.simd, {
                for (row, total) in totals.chunks_exact(self.partial_len).enumerate() {
                    self.write(task, row, total);
                }
            });
        });
        if *is_split {
            self.merge_spans(pool, shared);
        }
    }

    /// Merges the partials that threads have left for each span of each row.
    fn merge_spans(&self, pool: &Pool, partials: &[f32]) {
        let rows_of = |task| (0..Task::len(task)).map(move |row| (task, row));
        let rows: Vec<_> = self.plan.tasks.iter().flat_map(rows_of).collect();
        pool.run(rows.len(), pool.grain(rows.len(), 8), &|_, own| {
            vectorized!(self.simd, {
                let total = &mut [0.0; VALUES + MAX_HEAD_DIM][..self.partial_len];
                for &(task, row) in &rows[own] {
                    softmax::clear(total);
                    for span in task.spans.clone() {
                        softmax::merge(total, &partials[task.partial(span, row) * self.partial_len..]);
                    }
                    self.write(task, row, total);
                }
            });
        });
    }

    /// Sets `totals` to the partials of a task's rows over the spans of `piece`.
    fn reduce(&self, piece: &Piece, likely_next: &Piece, work: &mut [f32], totals: &mut [f32]) {
        let task = &self.plan.tasks[piece.task];
        let rows = self.plan.rows(task);
        let (queries, work) = work.split_at_mut(rows.len() * QUERY_STRIDE);
        for (row, packed) in rows.iter().zip(queries.chunks_exact_mut(QUERY_STRIDE)) {
            self.pack_query(row.token, self.head(task, row), packed);
        }
        totals.chunks_exact_mut(self.partial_len).for_each(softmax::clear);

        let mut runs = self.runs(piece).peekable();
        let after_the_last = self.runs(likely_next).next();
        while let Some(run) = runs.next() {
            let next = runs.peek().or(after_the_last.as_ref()).map(|next| &next.pages);
            let queries = &queries[run.first_row * QUERY_STRIDE..];
            self.reduce_run(&run, next, queries, work, &mut totals[run.first_row * self.partial_len..]);
        }
    }

    /// Lays out one query head of a token, scaled so that scores are in units of log 2.
    fn pack_query(&self, token: usize, head: usize, packed: &mut [f32]) {
        let Pages { dim, padded_dim, value_stride, .. } = self.pages;
        let query = &self.attention.qkv.row(token)[head * dim..][..dim];
        let Some((rope_queries, scale)) = self.attention.latent else {
            return self.kernel.pack_query(query, LOG2_E / (dim as f32).sqrt(), packed);
        };
        let rope_dim = self.attention.layer.layout.heads.dim - dim;
        let rope_query = &rope_queries.row(token)[head * rope_dim..][..rope_dim];
        packed[dim..value_stride].fill(0.0);
        self.kernel.pack_query(query, LOG2_E * scale, packed);
        self.kernel.pack_query(rope_query, LOG2_E * scale, &mut packed[padded_dim..]);
    }

    /// For each span of a piece, the runs of rows that read the same pages there.
    fn runs(&self, piece: &Piece) -> impl Iterator<Item = Run<'_>> {
        let task = &self.plan.tasks[piece.task];
        piece.spans.clone().flat_map(move |span| {
            let mut next_row = 0;
            self.plan.runs(task, span).filter_map(move |rows| {
                let first_row = next_row;
                next_row += rows.len();
                Some(Run { span, first_row, rows, pages: self.span_pages(task, span, rows)? })
            })
        })
    }

    /// The pages of a span, or `None` if no row sees the span. A page that no row sees is replaced by the nearest
    /// visible one, since its block may belong to another sequence.
    fn span_pages(&self, task: &Task, span: usize, rows: &[Query]) -> Option<SpanPages<'_>> {
        let seen = union(rows.iter().map(|row| row.visible_in(span)))?;
        let Attention { kv, layer, .. } = self.attention;
        let block_table = self.plan.block_table(&rows[0]);
        Some(std::array::from_fn(|page| {
            let position = span * SPAN + (page * PAGE).clamp(seen.start, seen.end - 1);
            let offset = self.pages.offset(layer.layout.slot(block_table, position), task.kv_head);
            &kv.data.as_slice()[offset..][..self.pages.page_bytes]
        }))
    }

    /// Merges a span into the totals of a run's rows, a tile at a time.
    fn reduce_run(
        &self,
        run: &Run<'_>,
        next: Option<&SpanPages<'_>>,
        queries: &[f32],
        work: &mut [f32],
        totals: &mut [f32],
    ) {
        let (scores, partials) = work.split_at_mut(S::ROWS * STRIDE);
        let mut visible = [const { 0..0 }; MAX_LANES];
        for tile in EvenSplit::new(run.rows.len(), S::ROWS).ranges(0) {
            let visible = &mut visible[..tile.len()];
            for (visible, row) in visible.iter_mut().zip(&run.rows[tile.clone()]) {
                *visible = row.visible_in(run.span);
            }
            // Positions that a row cannot see get a weight of exactly 0, so reading extra ones is harmless.
            let Some(seen) = union(visible.iter().cloned()) else { continue };
            let span = Span {
                pages: &run.pages,
                start: seen.start / PAGE * PAGE,
                end: seen.end,
                fetches_values: tile.start == 0,
                next: next.filter(|_| tile.end == run.rows.len()),
            };
            self.kernel.reduce(&span, visible, &queries[tile.start * QUERY_STRIDE..], scores, partials);
            vectorized!(self.simd, {
                for (row, partial) in tile.zip(partials.chunks_exact(self.partial_len)) {
                    softmax::merge(&mut totals[row * self.partial_len..][..self.partial_len], partial);
                }
            });
        }
    }

    /// The query head of one of a task's rows.
    #[inline(always)]
    fn head(&self, task: &Task, row: &Query) -> usize {
        task.kv_head * self.attention.layer.layout.heads.group() + row.head_in_group
    }

    #[inline(always)]
    fn write(&self, task: &Task, row: usize, total: &[f32]) {
        let row = &self.plan.rows(task)[row];
        let head = self.head(task, row);
        // SAFETY: each head of each token is written once.
        let out = unsafe { self.out.columns(row.token, head * self.pages.dim, self.pages.dim) };
        let sinks = self.attention.options.sinks.as_ref();
        let sink = sinks.map_or(0.0, |sinks| (sinks[head] * LOG2_E - total[MAX]).exp2());
        let scale = 1.0 / (total[SUM] + sink);
        for (out, value) in out.iter_mut().zip(&total[VALUES..]) {
            *out = value * scale;
        }
    }
}

/// Neighbouring rows of a task that read the same pages in a span.
struct Run<'a> {
    span: usize,
    /// The index of the run's first row within the task.
    first_row: usize,
    rows: &'a [Query],
    pages: SpanPages<'a>,
}

/// The least range that holds all of these. `None` if they are all empty.
fn union(ranges: impl Iterator<Item = Range<usize>>) -> Option<Range<usize>> {
    ranges.filter(|range| !range.is_empty()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

/// Writes a tile's two vectors of each row, with rows `stride` apart.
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
