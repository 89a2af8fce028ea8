//! The causal convolution of recurrent layers.
//!
//! A task is some neighbouring channels of one sequence. Its state in a slot is `[tap][channel]`, oldest first, with each tap's
//! channels padded as a buffer's row is.

use super::activation::silu;
use super::memory::{Buffer, CACHE_LINE, SharedRows};
use super::pool::Pool;
use super::simd::{Simd, vectorized};
use super::states::{SharedStates, States};
use crate::state::StateRun;
use crate::{Convolution, ConvolutionKind, MAX_CONVOLUTION_TAPS, StateLayout};

/// The channels in a task.
const CHANNELS: usize = 256;
/// The prefetch distance in rows. Rows are far apart, so the hardware prefetcher misses them.
const ROWS_AHEAD: usize = 2;
const _: () = assert!(Buffer::ALIGN == StateLayout::GRANULE && CHANNELS.is_multiple_of(Buffer::ALIGN));

/// A row of a task's channels for each tap. Channels that the convolution lacks are zero.
type Taps = [[f32; CHANNELS]; MAX_CONVOLUTION_TAPS];

/// `runs` holds the state runs of each sequence.
pub(super) fn convolve<S: Simd>(
    simd: S,
    pool: &Pool,
    (x, out): (&Buffer, &mut Buffer),
    convolution: &Convolution<Vec<f32>>,
    (states, runs): (&mut States, &[Vec<StateRun>]),
) {
    convolution.assert_fits(x.width, out.width, states.layout);
    let job = Job { simd, convolution, x, states: states.share(), out: out.share() };
    let pieces = convolution.channels.div_ceil(CHANNELS);
    pool.run(pieces * runs.len(), 1, &|_, task| {
        job.run(task.start / runs.len() * CHANNELS, &runs[task.start % runs.len()]);
    });
}

struct Job<'a, S> {
    simd: S,
    convolution: &'a Convolution<Vec<f32>>,
    x: &'a Buffer,
    states: SharedStates<'a>,
    out: SharedRows<'a>,
}

impl<S: Simd> Job<'_, S> {
    /// Computes the task whose channels begin at `first`.
    fn run(&self, first: usize, runs: &[StateRun]) {
        vectorized!(self.simd, {
            let Convolution { channels, taps, state_offset, .. } = *self.convolution;
            let len = CHANNELS.min(channels - first);
            let padded_len = len.next_multiple_of(Buffer::ALIGN);
            let mut weights: Taps = [[0.0; CHANNELS]; MAX_CONVOLUTION_TAPS];
            for (tap, weights) in weights[..taps].iter_mut().enumerate() {
                weights[..len].copy_from_slice(&self.convolution.weight[tap * channels + first..][..len]);
            }
            let mut bias = [0.0; CHANNELS];
            bias[..len].copy_from_slice(&self.convolution.bias[first..][..len]);
            let offset_of = |tap: usize| state_offset + tap * channels.next_multiple_of(Buffer::ALIGN) + first;

            // The latest inputs are a ring, in which the oldest is at `oldest` and the newest just before it.
            let mut window: Taps = [[0.0; CHANNELS]; MAX_CONVOLUTION_TAPS];
            let mut oldest = 0;
            if let Some(slot) = runs.first().and_then(|run| run.from) {
                for (tap, inputs) in window[..taps - 1].iter_mut().enumerate() {
                    // SAFETY: only this task may write these channels of a slot that its sequence reads.
                    inputs[..len].copy_from_slice(unsafe { self.states.read(slot, offset_of(tap), len) });
                }
            }
            for run in runs {
                for row in run.rows.clone() {
                    self.read_inputs(row, first, &mut window[(oldest + taps - 1) % taps][..len]);
                    // SAFETY: these columns of this row belong to one task.
                    let out = unsafe { self.out.columns(row, first, padded_len) };
                    let in_order = std::array::from_fn(|tap| &window[(oldest + tap) % taps]);
                    self.write_sums(&weights[..taps], &bias, in_order, out);
                    if let ConvolutionKind::Gated { output_gate, .. } = self.convolution.kind {
                        for (sum, gate) in out[..len].iter_mut().zip(&self.x.row(row)[output_gate + first..]) {
                            *sum *= gate;
                        }
                    }
                    oldest = (oldest + 1) % taps;
                }
                for tap in 0..taps - 1 {
                    // SAFETY: these channels of a slot that the sequence writes belong to this task.
                    let saved = unsafe { self.states.write(run.to, offset_of(tap), padded_len) };
                    saved.copy_from_slice(&window[(oldest + tap) % taps][..padded_len]);
                }
            }
        });
    }

    #[inline(always)]
    fn read_inputs(&self, row: usize, first: usize, inputs: &mut [f32]) {
        let column = self.convolution.first_column + first;
        for ahead in (0..inputs.len()).step_by(CACHE_LINE / size_of::<f32>()) {
            self.simd.prefetch(self.x.address(row + ROWS_AHEAD, column + ahead));
            self.simd.prefetch_to_write(self.out.address(row + ROWS_AHEAD, first + ahead));
        }
        let x = self.x.row(row);
        inputs.copy_from_slice(&x[column..][..inputs.len()]);
        if let ConvolutionKind::Gated { input_gate, .. } = self.convolution.kind {
            for (input, gate) in inputs.iter_mut().zip(&x[input_gate + first..]) {
                *input *= gate;
            }
        }
    }

    /// Writes the convolution of one row, through SiLU if it has that. `inputs` are oldest first.
    #[inline(always)]
    fn write_sums(
        &self,
        weights: &[[f32; CHANNELS]],
        bias: &[f32; CHANNELS],
        inputs: [&[f32; CHANNELS]; MAX_CONVOLUTION_TAPS],
        out: &mut [f32],
    ) {
        let simd = self.simd;
        let has_silu = self.convolution.kind == ConvolutionKind::Silu;
        for (first, out) in (0..CHANNELS).step_by(S::LANES).zip(out.chunks_exact_mut(S::LANES)) {
            let mut sum = simd.read(&bias[first..]);
            for (weights, inputs) in weights.iter().zip(inputs) {
                sum = simd.mul_add(simd.read(&weights[first..]), simd.read(&inputs[first..]), sum);
            }
            simd.write(out, if has_silu { silu(simd, sum) } else { sum });
        }
    }
}
