//! The recurrence of Gated DeltaNet and of Mamba-2.
//!
//! It always goes token by token, in a prompt too. The chunked form that GPUs use rounds differently, so it would make results
//! depend on how a prompt was cut. It would also gain little here: it does more arithmetic, and a state that stays in the
//! first-level cache already keeps the multipliers busy.
//!
//! The columns of a state do not affect each other, so a task is a [`strip`] of one head of one sequence.

mod strip;

use self::strip::{STRIP, Token};
use super::memory::{Buffer, CACHE_LINE, Disjoint, Scratch, SharedRows};
use super::pool::Pool;
use super::rows::dot;
use super::simd::{Simd, vectorized};
use super::states::{SharedStates, States};
use crate::recurrent::L2_NORM_EPS;
use crate::state::StateRun;
use crate::{Recurrence, RecurrentHeads, UpdateRule};

/// The prefetch distance in rows. Rows are far apart, so the hardware prefetcher misses them.
const ROWS_AHEAD: usize = 2;
/// The most rows that a task prepares.
const ROW_GRAIN: usize = 8;

/// The buffers of a recurrence.
pub(super) struct Operands<'a> {
    pub(super) qkv: &'a Buffer,
    pub(super) gates: &'a Buffer,
    pub(super) out: &'a mut Buffer,
}

/// `runs` holds the state runs of each sequence.
pub(super) fn recur<S: Simd>(
    simd: S,
    (pool, scratch): (&Pool, &mut Scratch),
    Operands { qkv, gates, out }: Operands<'_>,
    recurrence: &Recurrence<Vec<f32>>,
    (states, runs): (&mut States, &[Vec<StateRun>]),
) {
    recurrence.assert_fits([qkv.width, gates.width, out.width], states.layout);
    let heads = recurrence.heads;
    let rows = runs.iter().flatten().last().map_or(0, |run| run.rows.end);
    let records = Records { heads, rows };
    let prepared = scratch.take(heads.key * rows * records.len());

    let parts = Disjoint::new(prepared);
    pool.run(rows, pool.grain(rows, ROW_GRAIN), &|_, own| {
        vectorized!(simd, {
            for row in own {
                for key_head in 0..heads.key {
                    // SAFETY: each row's records belong to one task.
                    let record = unsafe { parts.part(records.start(key_head, row), records.len()) };
                    records.prepare(simd, recurrence, key_head, [qkv.row(row), gates.row(row)], record);
                }
            }
        });
    });

    let job = Job { simd, recurrence, records, prepared, qkv, states: states.share(), out: out.share() };
    let strips = heads.value_dim.div_ceil(STRIP);
    // Each thread's share has some heads of every sequence, so that one long prompt is spread over all the threads.
    pool.run(heads.value * runs.len() * strips, 1, &|_, task| {
        let head = task.start / strips / runs.len();
        let sequence = task.start / strips % runs.len();
        job.run(head, task.start % strips, &runs[sequence]);
    });
}

/// The layout of what the strips of a key head share. It is `[key head][row]`, so that a strip reads it as one stream.
///
/// A record is the query, the key, their dot product, and then the decay and the step size of each of the key head's value heads.
#[derive(Clone, Copy)]
struct Records {
    heads: RecurrentHeads,
    rows: usize,
}

impl Records {
    /// The length of a query or a key, with the zero that makes it even.
    #[inline(always)]
    fn key_len(self) -> usize {
        self.heads.key_dim.next_multiple_of(2)
    }

    /// The value heads of each key head.
    #[inline(always)]
    fn group(self) -> usize {
        self.heads.value / self.heads.key
    }

    #[inline(always)]
    fn len(self) -> usize {
        (2 * self.key_len() + 1 + 2 * self.group()).next_multiple_of(CACHE_LINE / size_of::<f32>())
    }

    #[inline(always)]
    fn start(self, key_head: usize, row: usize) -> usize {
        (key_head * self.rows + row) * self.len()
    }

    /// Where in a record a value head has its decay. Its step size comes next.
    #[inline(always)]
    fn decay_index(self, value_head: usize) -> usize {
        let within_group = if self.heads.is_tiled { value_head / self.heads.key } else { value_head % self.group() };
        2 * self.key_len() + 1 + 2 * within_group
    }

    /// Writes one token's record.
    #[inline(always)]
    fn prepare<S: Simd>(
        self,
        simd: S,
        recurrence: &Recurrence<Vec<f32>>,
        key_head: usize,
        [qkv, gates]: [&[f32]; 2],
        record: &mut [f32],
    ) {
        let key_dim = self.heads.key_dim;
        let key_len = self.key_len();
        let [queries, keys, _] = recurrence.columns();
        let query_length = 1.0 / (key_dim as f32).sqrt();
        for (start, columns, length) in [(0, queries, query_length), (key_len, keys, 1.0)] {
            let head = &qkv[columns][key_head * key_dim..][..key_dim];
            let factor = match recurrence.rule {
                UpdateRule::Delta { .. } => length / (dot(simd, head, head) + L2_NORM_EPS).sqrt(),
                UpdateRule::Mamba2 { .. } => 1.0,
            };
            record[start + key_len - 1] = 0.0;
            for (to, from) in record[start..].iter_mut().zip(head) {
                *to = from * factor;
            }
        }
        record[2 * key_len] = dot(simd, &record[..key_len], &record[key_len..2 * key_len]);

        for index in 0..self.group() {
            let head =
                if self.heads.is_tiled { index * self.heads.key + key_head } else { key_head * self.group() + index };
            let time_step = softplus(gates[recurrence.time_step_column + head] + recurrence.time_step_bias[head]);
            let (time_step, step_size) = match recurrence.rule {
                UpdateRule::Delta { beta_column } => (time_step, 1.0 / (1.0 + (-gates[beta_column + head]).exp())),
                UpdateRule::Mamba2 { time_step_limit: [least, most], .. } => {
                    let limited = time_step.max(least).min(most);
                    (limited, limited)
                }
            };
            record[self.decay_index(head)] = decay(recurrence.decay_rate[head] * time_step);
            record[self.decay_index(head) + 1] = step_size;
        }
    }
}

/// `ln(1 + eˣ)`, in a form that cannot overflow.
#[inline(always)]
fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// `exp(-exponent)`, or 0 where that is too small to matter. A state times such a number could be subnormal, which is slow.
#[inline(always)]
fn decay(exponent: f32) -> f32 {
    if exponent > 40.0 { 0.0 } else { (-exponent).exp() }
}

struct Job<'a, S> {
    simd: S,
    recurrence: &'a Recurrence<Vec<f32>>,
    records: Records,
    prepared: &'a [f32],
    qkv: &'a Buffer,
    states: SharedStates<'a>,
    out: SharedRows<'a>,
}

impl<S: Simd> Job<'_, S> {
    /// Takes one strip of a value head through a sequence's runs.
    fn run(&self, head: usize, strip: usize, runs: &[StateRun]) {
        let heads = self.recurrence.heads;
        let len = self.records.key_len() * STRIP;
        let offset = self.recurrence.state_offset + (head * heads.value_dim.div_ceil(STRIP) + strip) * len;
        for run in runs {
            // SAFETY: this strip of a slot that the sequence writes belongs to this task.
            let state = unsafe { self.states.write(run.to, offset, len) };
            match run.from {
                None => state.fill(0.0),
                // SAFETY: this is another slot, and no other task writes this strip of it.
                Some(from) if from != run.to => state.copy_from_slice(unsafe { self.states.read(from, offset, len) }),
                Some(_) => {}
            }
            self.advance(head, strip, run, state);
        }
    }

    fn advance(&self, head: usize, strip: usize, run: &StateRun, state: &mut [f32]) {
        let simd = self.simd;
        vectorized!(simd, {
            let heads = self.recurrence.heads;
            let records = self.records;
            let key_head = heads.key_head_of(head);
            let key_len = records.key_len();
            let decay_index = records.decay_index(head);
            let column = head * heads.value_dim + strip * STRIP;
            let value_column = self.recurrence.columns()[2].start + column;
            let width = STRIP.min(heads.value_dim - strip * STRIP);
            let mut value = [0.0; STRIP];
            for row in run.rows.clone() {
                for line in [0, STRIP / 2] {
                    simd.prefetch_near(self.qkv.address(row + ROWS_AHEAD, value_column + line));
                    simd.prefetch_to_write(self.out.address(row + ROWS_AHEAD, column + line));
                }
                copy_strip(&self.qkv.row(row)[value_column..][..width], &mut value[..width]);
                let record = &self.prepared[records.start(key_head, row)..][..records.len()];
                let token = Token {
                    query: &record[..key_len],
                    key: &record[key_len..2 * key_len],
                    query_dot_key: record[2 * key_len],
                    decay: record[decay_index],
                    step_size: record[decay_index + 1],
                    value: &value,
                };
                let output = match &self.recurrence.rule {
                    UpdateRule::Delta { .. } => strip::delta_rule(simd, &token, state),
                    UpdateRule::Mamba2 { skip, .. } => strip::mamba2(simd, &token, skip[head], state),
                };
                // SAFETY: these columns of this row belong to one task.
                copy_strip(&output[..width], unsafe { self.out.columns(row, column, width) });
            }
        });
    }
}

/// A whole strip, which is the usual case, is copied in registers.
#[inline(always)]
fn copy_strip(from: &[f32], to: &mut [f32]) {
    match (from.first_chunk::<STRIP>(), to.first_chunk_mut::<STRIP>()) {
        (Some(from), Some(to)) => *to = *from,
        _ => to.copy_from_slice(from),
    }
}
