//! The end of a step: logits for the picked rows, the picks, and reading them back.

use std::collections::VecDeque;
use std::f32::consts::LOG2_E;

use bytemuck::Zeroable;
use half::bf16;

use super::driver::{Array, Gpu, Grid, Pinned, Ptr};
use super::gemm::Weights;
use super::matrix::Matrix;
use super::queue::Queue;
use super::rows::by_eights;
use super::{Buffer, Change, Cuda, F32_OUTPUT, Gather, NONE, PickTask, Picks, ROW_THREADS, Reserved, Softcap, padded};
use crate::{Adjustment, DeviceError, Draw, Pick, Picked, Select, StepLimits, TokenMask};

/// Logits are computed for at most this many rows at a time, which bounds their memory however many are wanted.
pub(super) const LOGIT_ROWS: usize = 256;
/// The most alternatives that a pick lists.
const MAX_TOP: usize = 20;
/// A step can be submitted before the one before it is read, and a draft head may have two steps beside those.
const STEPS_IN_FLIGHT: usize = 4;
/// The largest vocabulary that the kernel's integer sums and keys can hold.
const MAX_VOCAB: usize = 1 << 23;

pub(super) struct Picker {
    hidden: Array<bf16>,
    logits: Array<f32>,
    /// What each pick of the last step gave, for the next step's inputs.
    pub(super) picked: Array<u32>,
    results: Array<u32>,
    /// Where each step in flight has its results copied, and how many alternatives each of its picks lists.
    in_flight: VecDeque<(Pinned, Vec<Option<usize>>)>,
    spare: Vec<Pinned>,
}

impl Picker {
    pub(super) fn new(gpu: &Gpu, limits: &StepLimits) -> Result<Self, DeviceError> {
        if limits.vocab > MAX_VOCAB {
            return Err(DeviceError::Unsupported(format!(
                "a vocabulary of {} is above CUDA's limit of {MAX_VOCAB}",
                limits.vocab
            )));
        }
        let rows = LOGIT_ROWS.min(limits.rows);
        let results = limits.rows * result_len(Some(MAX_TOP));
        Ok(Self {
            hidden: gpu.alloc(rows * padded(limits.hidden))?,
            logits: gpu.alloc(rows * padded(limits.vocab))?,
            picked: gpu.zeros(limits.rows)?,
            // A pick that fails leaves its scores unwritten, and they are copied back all the same.
            results: gpu.zeros(results)?,
            in_flight: VecDeque::new(),
            spare: (0..STEPS_IN_FLIGHT).map(|_| gpu.pinned(results * size_of::<u32>())).collect::<Result<_, _>>()?,
        })
    }

    /// The bytes to reserve for a step's picks in the fixed and in the variable tables. The variable part has room for
    /// a mask on every row of logits, and for any one pick to adjust every logit.
    pub(super) fn bytes(limits: &StepLimits) -> (usize, usize) {
        let masks = LOGIT_ROWS.min(limits.rows) * staged_bytes(0, limits.vocab.div_ceil(32));
        (limits.rows * (size_of::<PickTask>() + size_of::<u64>()), masks + staged_bytes(limits.vocab, 0))
    }

    /// Stages picks from the start of `picks`, as many as fit, and gives their tasks.
    fn stage(&self, queue: &mut Queue, picks: &[Pick], vocab: usize, next_result: &mut usize) -> Vec<PickTask> {
        let mut tasks = Vec::new();
        for pick in picks.iter().take(LOGIT_ROWS) {
            let top = top(pick, vocab);
            let result = self.results.ptr.add(*next_result);
            let mut task =
                PickTask { result, given: NONE, top: top.map_or(NONE, |top| top as u32), ..Zeroable::zeroed() };
            let (adjustments, mask) = match &pick.select {
                Select::Given(_) => (&[][..], None),
                Select::Draw(draw) => (
                    &draw.adjustments[..],
                    draw.mask.as_ref().map(|mask| &mask.0[..mask.0.len().min(vocab.div_ceil(32))]),
                ),
            };
            if !queue.has_variable_room(staged_bytes(adjustments.len(), mask.map_or(0, <[u32]>::len))) {
                break;
            }
            match &pick.select {
                Select::Given(token) => task.given = *token,
                Select::Draw(draw) => {
                    let change = |&Adjustment { token, repetition_penalty, bias }| Change {
                        token,
                        repetition_penalty,
                        bias,
                        original: 0.0,
                    };
                    task.changes = queue.variable_table(&adjustments.iter().map(change).collect::<Vec<_>>());
                    task.change_count = adjustments.len() as u32;
                    (task.mask, task.mask_words) =
                        mask.map_or((Ptr::NULL, 0), |mask| (queue.variable_table(mask), mask.len() as u32));
                    (task.top_k, task.top_p, task.min_p) = (draw.top_k.min(vocab) as u32, draw.top_p, draw.min_p);
                    task.noise = (draw.noise * 2.0_f64.powi(64)) as u64;
                    if draw.temperature > 0.0 {
                        task.scale = (LOG2_E / draw.temperature).clamp(f32::MIN_POSITIVE, f32::MAX);
                    }
                }
            }
            *next_result += result_len(top);
            tasks.push(task);
        }
        tasks
    }

    /// The oldest step's picks, in one copy.
    pub(super) fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        let (mut pinned, tops) = self.in_flight.pop_front().ok_or_else(DeviceError::nothing_submitted)?;
        let mut rest: &[u32] = bytemuck::cast_slice(pinned.bytes()?);
        let picked = tops.into_iter().map(|top| {
            let (&token, scores) =
                rest.split_off(..result_len(top))?.split_first().filter(|(token, _)| **token != NONE)?;
            let pairs = scores.get(1..).unwrap_or_default().as_chunks().0;
            let top = pairs.iter().map(|&[token, logprob]| (token, f32::from_bits(logprob))).collect();
            Some(Picked { token, logprob: scores.first().copied().map(f32::from_bits), top })
        });
        let picked = picked.collect();
        self.spare.push(pinned);
        Ok(picked)
    }
}

fn top(pick: &Pick, vocab: usize) -> Option<usize> {
    pick.logprobs.map(|top| top.min(MAX_TOP).min(vocab))
}

fn result_len(top: Option<usize>) -> usize {
    top.map_or(1, |top| 2 + 2 * top)
}

/// The bytes that a pick's logit changes and mask take when staged, including room for alignment.
fn staged_bytes(changes: usize, mask_words: usize) -> usize {
    changes * size_of::<Change>() + mask_words * size_of::<u32>() + 16
}

impl Cuda {
    pub(super) fn pick(&mut self, hidden: &Buffer, head: &Matrix, softcap: Option<f32>) -> Result<(), DeviceError> {
        let mut picks = std::mem::take(&mut self.step.batch.picks);
        let vocab = head.tokens();
        // The kernel does not validate its settings. Replace an invalid pick with an empty mask, which yields no token.
        for pick in picks.iter_mut().filter(|pick| !pick.is_valid(vocab)) {
            pick.select = Select::Draw(Draw { mask: Some(TokenMask([0].into())), ..Draw::GREEDY });
        }
        let Reserved { limits, picker, .. } = self.reserved();
        assert!(hidden.width == limits.hidden && vocab <= limits.vocab && picks.len() <= limits.rows);
        assert!(head.shape.inputs == hidden.width && head.shape.gate.is_none());
        let Some(mut pinned) = picker.spare.pop() else {
            return Err(DeviceError::Fault(format!(
                "more than {STEPS_IN_FLIGHT} steps were submitted and not waited for"
            )));
        };

        let mut done = 0;
        let mut results = 0;
        while done < picks.len() {
            let Reserved { picker, queue, .. } = self.reserved();
            let mut tasks = picker.stage(queue, &picks[done..], vocab, &mut results);
            let rows = picks[done..][..tasks.len()].iter().map(|pick| pick.row as u32).collect();
            let first = done;
            done += tasks.len();
            let is_out_of_room = done < picks.len() && tasks.len() < LOGIT_ROWS;
            if done == picks.len() && self.step.is_bucketed {
                tasks.resize(LOGIT_ROWS.min(self.step.rows - first), Zeroable::zeroed());
            }
            self.pick_rows(hidden, head, softcap, (first, rows), &tasks);
            if is_out_of_room {
                assert!(self.queue().has_variable_tables(), "a draw changes each logit at most once");
                self.flush()?;
                self.queue().clear_variable_tables();
            }
        }

        let bucket = self.graph_bucket();
        let Reserved { picker, queue, .. } = self.reserved.as_mut().expect("the step has begun");
        queue.flush(&self.gpu, &self.votes, bucket)?;
        pinned.fetch(picker.results.ptr.cast(), results * size_of::<u32>())?;
        picker.in_flight.push_back((pinned, picks.iter().map(|pick| top(pick, vocab)).collect()));
        Ok(())
    }

    /// Runs the tasks from pick `first` on, which read these rows. Any further tasks are only bucket padding.
    fn pick_rows(
        &mut self,
        hidden: &Buffer,
        head: &Matrix,
        softcap: Option<f32>,
        (first, mut rows): (usize, Vec<u32>),
        tasks: &[PickTask],
    ) {
        if tasks.is_empty() {
            return;
        }
        let needs_gather = !(self.step.is_bucketed && self.step.picks_every_row);
        let vocab = head.tokens();
        let tokens = self.step.tokens_of_logits;
        let Reserved { picker, queue, .. } = self.reserved();
        let x = if needs_gather { picker.hidden.ptr } else { hidden.row(first) };
        if needs_gather {
            rows.resize(tasks.len(), 0);
            let indices = queue.fixed_table(&rows);
            let stride = hidden.stride() as u64;
            let gather = Gather { from: hidden.data.ptr, indices, picked: Ptr::NULL, to: x, stride };
            queue.launch("gather", by_eights(rows.len(), hidden.width), gather);
        }
        let parameters = Picks {
            tasks: queue.fixed_table(tasks),
            logits: picker.logits.ptr,
            picked: picker.picked.ptr.add(first),
            tokens,
            stride: padded(vocab) as u32,
            vocab: vocab as u32,
        };
        match head.whole_table {
            Some(tokens) => self.gather_logits((x, tasks.len()), head, tokens, parameters.logits),
            None => self.gemm((x, tasks.len()), Weights::Dense(head), F32_OUTPUT, parameters.logits.cast()),
        }
        if let Some(cap) = softcap {
            let blocks = padded(vocab).div_ceil(4 * ROW_THREADS as usize);
            let capping = Softcap { logits: parameters.logits, stride: parameters.stride, cap };
            self.launch("softcap", Grid([tasks.len(), blocks, 1], ROW_THREADS, 0), capping);
        }
        // The kernel's search needs two warps.
        self.launch("pick", by_eights(tasks.len(), vocab.max(512)), parameters);
    }
}
