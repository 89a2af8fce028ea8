//! The end of a step: logits for the picked rows, the picks, and reading them back.

use std::collections::VecDeque;
use std::f32::consts::LOG2_E;

use half::bf16;

use super::driver::{Array, Gpu, Ptr, Staging};
use super::gemm::Weights;
use super::matrix::Matrix;
use super::{Buffer, Change, Cuda, F32_OUTPUT, NONE, PickTask, Picks, by_eights, padded};
use crate::{Adjustment, DeviceError, Pick, Picked, Select, StepLimits};

/// Logits are computed for at most this many rows at a time, which bounds their memory however many are wanted.
const LOGIT_ROWS: usize = 256;
/// The most alternatives that a pick lists.
const MAX_TOP: usize = 20;
/// A step can be submitted before the one before it is read.
const STEPS_IN_FLIGHT: usize = 2;
/// The kernel's integer sums and keys hold this many.
const MAX_VOCAB: usize = 1 << 23;

pub(super) struct Picker {
    hidden: Array<bf16>,
    logits: Array<f32>,
    staging: Staging,
    /// What each pick of the last step gave, for the next step's inputs.
    pub(super) picked: Array<u32>,
    /// A part for each step in flight.
    results: Array<u32>,
    /// For each of those steps, where its results start, and how many alternatives each pick lists.
    in_flight: VecDeque<(usize, Vec<Option<usize>>)>,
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
        // Every row can have a mask, and any one can change every logit.
        let staged = rows * staged_bytes(0, limits.vocab.div_ceil(32)) + staged_bytes(limits.vocab, 0);
        Ok(Self {
            hidden: gpu.alloc(rows * padded(limits.hidden))?,
            logits: gpu.alloc(rows * padded(limits.vocab))?,
            staging: Staging::new(gpu, staged)?,
            picked: gpu.zeros(limits.rows)?,
            // A pick that fails leaves its scores unwritten, and they are copied back all the same.
            results: gpu.zeros(STEPS_IN_FLIGHT * limits.rows * result_len(Some(MAX_TOP)))?,
            in_flight: VecDeque::new(),
        })
    }

    /// Stages picks from the start of `picks`, as many as fit, and gives their tasks.
    fn stage(&mut self, picks: &[Pick], vocab: usize, next_result: &mut usize) -> Vec<PickTask> {
        let mut tasks = Vec::new();
        for pick in picks.iter().take(LOGIT_ROWS) {
            let top = top(pick, vocab);
            let result = self.results.ptr.add(*next_result);
            let mut task = PickTask {
                result,
                given: NONE,
                top: top.map_or(NONE, |top| top as u32),
                ..bytemuck::Zeroable::zeroed()
            };
            let (adjustments, mask) = match &pick.select {
                Select::Given(_) => (&[][..], None),
                Select::Draw(draw) => (
                    &draw.adjustments[..],
                    draw.mask.as_ref().map(|mask| &mask.0[..mask.0.len().min(vocab.div_ceil(32))]),
                ),
            };
            if !self.staging.has_room(
                staged_bytes(adjustments.len(), mask.map_or(0, <[u32]>::len)) + tasks.len() * staged_bytes(0, 0),
            ) {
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
                    task.changes = self.staging.push(&adjustments.iter().map(change).collect::<Vec<_>>());
                    task.change_count = adjustments.len() as u32;
                    (task.mask, task.mask_words) =
                        mask.map_or((Ptr::NULL, 0), |mask| (self.staging.push(mask), mask.len() as u32));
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
        let (start, tops) = self.in_flight.pop_front().ok_or_else(DeviceError::nothing_submitted)?;
        let words = self.results.read(start, tops.iter().map(|&top| result_len(top)).sum())?;
        let mut rest = &words[..];
        let picked = tops.into_iter().map(|top| {
            let (&token, scores) =
                rest.split_off(..result_len(top))?.split_first().filter(|(token, _)| **token != NONE)?;
            let pairs = scores.get(1..).unwrap_or_default().as_chunks().0;
            let top = pairs.iter().map(|&[token, logprob]| (token, f32::from_bits(logprob))).collect();
            Some(Picked { token, logprob: scores.first().copied().map(f32::from_bits), top })
        });
        Ok(picked.collect())
    }
}

fn top(pick: &Pick, vocab: usize) -> Option<usize> {
    pick.logprobs.map(|top| top.min(MAX_TOP).min(vocab))
}

fn result_len(top: Option<usize>) -> usize {
    top.map_or(1, |top| 2 + 2 * top)
}

/// With its task, its row and room for alignment.
fn staged_bytes(changes: usize, mask_words: usize) -> usize {
    size_of::<PickTask>() + changes * size_of::<Change>() + mask_words * size_of::<u32>() + 32
}

impl Cuda {
    pub(super) fn pick(&mut self, hidden: &Buffer, head: &Matrix) -> Result<(), DeviceError> {
        let (picks, vocab) = (std::mem::take(&mut self.step.batch.picks), head.shape.outputs);
        let reserved = self.reserved.as_mut().expect("the step has begun");
        assert!(
            hidden.width == reserved.limits.hidden
                && vocab == reserved.limits.vocab
                && picks.len() <= reserved.limits.rows
        );
        let Picker { in_flight, results, .. } = &mut reserved.picker;
        if in_flight.len() == STEPS_IN_FLIGHT {
            return Err(DeviceError::Fault(format!(
                "more than {STEPS_IN_FLIGHT} steps were submitted and not waited for"
            )));
        }
        let mut next_result =
            in_flight.back().map_or(0, |(start, _)| (start + results.len() / STEPS_IN_FLIGHT) % results.len());
        in_flight.push_back((next_result, picks.iter().map(|pick| top(pick, vocab)).collect()));

        let mut done = 0;
        while done < picks.len() {
            let picker = &mut self.reserved.as_mut().expect("the step has begun").picker;
            let tasks = picker.stage(&picks[done..], vocab, &mut next_result);
            assert!(!tasks.is_empty(), "a draw changes each logit at most once");
            let rows: Vec<u32> = picks[done..][..tasks.len()].iter().map(|pick| pick.row as u32).collect();
            let (indices, gathered) = (picker.staging.push(&rows), picker.hidden.ptr);
            let parameters = Picks {
                tasks: picker.staging.push(&tasks),
                logits: picker.logits.ptr,
                picked: picker.picked.ptr.add(done),
                stride: padded(vocab) as u32,
                vocab: vocab as u32,
            };
            picker.staging.send()?;
            self.gather(hidden.data.ptr, (indices, rows.len()), hidden.stride(), gathered)?;
            self.gemm(gathered, Weights::Dense(head, rows.len()), F32_OUTPUT, parameters.logits.cast())?;
            // The kernel's search needs two warps.
            self.gpu.launch("pick", by_eights(rows.len(), vocab.max(512)), parameters)?;
            done += rows.len();
        }
        Ok(())
    }
}
