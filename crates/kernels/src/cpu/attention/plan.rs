//! Divides one layer's attention into tasks, and finds the sequences that share keys and values.

use std::ops::Range;

use super::{MAX_TASK_ROWS, SPAN, union};
use crate::{AttentionOptions, KvLayer, Sequence};

/// With fewer pieces than this for each thread, work is cut finer.
const PIECES_PER_THREAD: usize = 4;
/// The most memory that the partials of split tasks may take.
const MAX_SPLIT_BYTES: usize = 32 << 20;

/// One query head of one token. The same `Query` serves every KV head.
pub(super) struct Query {
    /// The index of its sequence in the batch.
    sequence: usize,
    /// Its token's row of the batch.
    pub(super) token: usize,
    /// Which of the query heads that share a KV head it is.
    pub(super) head_in_group: usize,
    /// The positions that it attends to.
    visible: Range<usize>,
}

impl Query {
    /// The positions that it attends to in a span, counted from the span's first.
    pub(super) fn visible_in(&self, span: usize) -> Range<usize> {
        let within = |position: usize| position.saturating_sub(span * SPAN).min(SPAN);
        within(self.visible.start)..within(self.visible.end)
    }
}

/// Some queries of one KV head.
pub(super) struct Task {
    pub(super) kv_head: usize,
    /// A range of the plan's queries.
    pub(super) rows: Range<usize>,
    /// The spans that any of them sees.
    pub(super) spans: Range<usize>,
    /// If tasks are split, the index of its first partial. They are `[span][row]`.
    first_partial: usize,
}

impl Task {
    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn partial(&self, span: usize, row: usize) -> usize {
        self.first_partial + (span - self.spans.start) * self.len() + row
    }
}

/// The unit of work that a thread takes: a whole task, or one span of it.
pub(super) struct Piece {
    pub(super) task: usize,
    pub(super) spans: Range<usize>,
}

/// The constraints on a plan.
pub(super) struct Limits {
    /// The height of the kernels' tiles.
    pub(super) tile_rows: usize,
    /// The floats in a partial.
    pub(super) partial_len: usize,
    pub(super) threads: usize,
}

pub(super) struct Plan<'a> {
    sequences: &'a [Sequence],
    layer: &'a KvLayer,
    /// The queries, sorted by block table so that sequences which share a prefix are adjacent.
    queries: Vec<Query>,
    pub(super) tasks: Vec<Task>,
    pub(super) pieces: Vec<Piece>,
    /// Whether pieces are single spans, whose partials have yet to be merged.
    pub(super) is_split: bool,
    /// How many such partials there are.
    pub(super) split_partials: usize,
}

impl<'a> Plan<'a> {
    pub(super) fn new<V>(
        sequences: &'a [Sequence],
        layer: &'a KvLayer,
        (options, later_tokens): (&AttentionOptions<V>, &[usize]),
        Limits { tile_rows, partial_len, threads }: Limits,
    ) -> Self {
        let queries = queries(sequences, layer, options, later_tokens);
        let mut plan = Self {
            sequences,
            layer,
            queries,
            tasks: Vec::new(),
            pieces: Vec::new(),
            is_split: false,
            split_partials: 0,
        };
        let bundles = plan.bundles();

        // Tasks with many rows read the keys least often. So if there are too few tasks, split by spans first, and only
        // then by rows.
        let mut task_rows = MAX_TASK_ROWS;
        loop {
            let partials = plan.cut(&bundles, task_rows);
            let spans: usize = plan.tasks.iter().map(|task| task.spans.len()).sum();
            let may_split = spans > plan.tasks.len() && partials * partial_len * size_of::<f32>() <= MAX_SPLIT_BYTES;
            // Below the height of a tile, rows are cut only so that no thread is idle.
            let wanted = if task_rows > tile_rows { PIECES_PER_THREAD * threads } else { threads };
            plan.is_split = may_split && plan.tasks.len() < PIECES_PER_THREAD * threads;
            plan.split_partials = if plan.is_split { partials } else { 0 };
            let pieces = if plan.is_split { spans } else { plan.tasks.len() };
            if pieces >= wanted || task_rows == 1 {
                break;
            }
            task_rows = task_rows.div_ceil(2);
        }

        for (index, task) in plan.tasks.iter().enumerate() {
            let step = if plan.is_split { 1 } else { task.spans.len() };
            let pieces =
                task.spans.clone().step_by(step).map(|first| Piece { task: index, spans: first..first + step });
            plan.pieces.extend(pieces);
        }
        plan
    }

    pub(super) fn rows(&self, task: &Task) -> &[Query] {
        &self.queries[task.rows.clone()]
    }

    pub(super) fn block_table(&self, query: &Query) -> &'a [u32] {
        self.layer.block_table(&self.sequences[query.sequence].blocks)
    }

    /// A task's rows, in runs that have the same keys and values in this span.
    pub(super) fn runs(&self, task: &Task, span: usize) -> impl Iterator<Item = &[Query]> {
        self.rows(task).chunk_by(move |a, b| self.share(a, b, span))
    }

    /// Whether two queries read the same KV in this span: they belong to one sequence, or to two that have the whole
    /// span in the same blocks.
    fn share(&self, a: &Query, b: &Query, span: usize) -> bool {
        let blocks = |query: &Query| {
            let Sequence { start, len, .. } = self.sequences[query.sequence];
            let block_size = self.layer.layout.tokens_per_block;
            let end = (span + 1) * SPAN;
            (end <= start + len).then(|| &self.block_table(query)[span * SPAN / block_size..end.div_ceil(block_size)])
        };
        a.sequence == b.sequence || blocks(a).is_some_and(|own| blocks(b) == Some(own))
    }

    /// The ranges of queries that share KV, and so should go in one task as far as they fit.
    fn bundles(&self) -> Vec<Range<usize>> {
        let mut end = 0;
        let bundles = self.queries.chunk_by(|a, b| self.share(a, b, b.visible.start / SPAN));
        let to_range = |bundle: &[Query]| {
            end += bundle.len();
            end - bundle.len()..end
        };
        bundles.map(to_range).collect()
    }

    /// Makes tasks of at most `task_rows` rows, and gives how many partials they would have if they were split.
    fn cut(&mut self, bundles: &[Range<usize>], task_rows: usize) -> usize {
        self.tasks.clear();
        let mut partials = 0;
        for kv_head in 0..self.layer.layout.heads.kv {
            for bundle in bundles {
                for first in bundle.clone().step_by(task_rows) {
                    let rows = first..bundle.end.min(first + task_rows);
                    let seen = union(self.queries[rows.clone()].iter().map(|query| query.visible.clone()));
                    let seen = seen.expect("every token sees itself");
                    let spans = seen.start / SPAN..seen.end.div_ceil(SPAN);
                    let first_partial = partials;
                    partials += rows.len() * spans.len();
                    self.tasks.push(Task { kv_head, rows, spans, first_partial });
                }
            }
        }
        partials
    }
}

fn queries<V>(
    sequences: &[Sequence],
    layer: &KvLayer,
    options: &AttentionOptions<V>,
    later_tokens: &[usize],
) -> Vec<Query> {
    let mut tokens = 0;
    let mut order = Vec::new();
    for (index, sequence) in sequences.iter().enumerate() {
        order.push((layer.block_table(&sequence.blocks), index, tokens));
        tokens += sequence.len;
    }
    order.sort_unstable();

    let group = layer.layout.heads.group();
    let mut queries = Vec::with_capacity(tokens * group);
    for (_, sequence, first_token) in order {
        let Sequence { start, len, .. } = sequences[sequence];
        for offset in 0..len {
            let token = first_token + offset;
            let causal = options.visible(start + offset);
            let visible = causal.start..causal.end + later_tokens.get(token).unwrap_or(&0);
            let query = |head_in_group| Query { sequence, token, head_in_group, visible: visible.clone() };
            queries.extend((0..group).map(query));
        }
    }
    queries
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Dtype, Heads, KvGroups, KvLayout};

    fn layer() -> KvLayer {
        let heads = Heads { query: 15, kv: 5, dim: 64 };
        let layout = KvLayout { layers: 1, heads, blocks: 10_000, tokens_per_block: 32, dtype: Dtype::F16 };
        KvGroups::new(vec![layout]).unwrap().layer(0)
    }

    #[test]
    fn a_shared_prefix_is_read_once() {
        // Two prefixes of 1,024 tokens, whose sequences come in turn, and one block more for each.
        let sequence = |index: u32| {
            let prefix = index % 2 * 32..(index % 2 + 1) * 32;
            Sequence { start: 1030, len: 1, blocks: prefix.chain([100 + index]).collect() }
        };
        let sequences: Vec<_> = (0..16).map(sequence).collect();
        let layer = layer();
        for threads in [1, 2, 8] {
            let plan = Plan::new(
                &sequences,
                &layer,
                (&AttentionOptions::<()>::PLAIN, &[]),
                Limits { tile_rows: 6, partial_len: 80, threads },
            );
            let mut reads = [0; 5];
            for piece in &plan.pieces {
                for span in piece.spans.clone() {
                    reads[span] += plan.runs(&plan.tasks[piece.task], span).count();
                }
            }
            assert_eq!(reads, [2, 2, 2, 2, 16].map(|runs| 5 * runs));
        }
    }

    #[test]
    fn a_long_prompt_on_many_threads_is_cut_by_rows_and_takes_no_more_memory() {
        let sequences = [Sequence { start: 131_072, len: 512, blocks: (0..5000).collect() }];
        let layer = layer();
        let plan = Plan::new(
            &sequences,
            &layer,
            (&AttentionOptions::<()>::PLAIN, &[]),
            Limits { tile_rows: 12, partial_len: 80, threads: 64 },
        );
        assert!(plan.pieces.len() >= 4 * 64 && plan.split_partials == 0);
    }
}
