//! Times the card's ceilings and single kernels, for `hilt check --timings`. A kernel whose outputs are wrong is an error.

mod layers;
mod mixers;
mod tuning;

use std::time::{Duration, Instant};

use bytemuck::Pod;
use half::bf16;

pub use self::layers::{GemmTime, TimedWeights};
pub(super) use self::tuning::Specimen;
use super::driver::{Array, Graph};
use super::{Buffer, Cuda};
use crate::check::deviation;
use crate::{Batch, Device, DeviceError, Heads, Input, KvLayout, Sequence, StepLimits};

/// Each time is the median of this many rounds.
const ROUNDS: usize = 5;
/// The most iterations in a round, which bounds the size of its graph.
const MOST_TURNS: usize = 1000;
/// For a step with no attention.
const NO_HEADS: Heads = Heads { query: 1, kv: 1, dim: 2 };

/// Queues the iteration with this number. Timed iterations count from 1, and iteration 0 is for checking the outputs.
type Work<'a> = &'a mut dyn FnMut(&mut Cuda, usize) -> Result<(), DeviceError>;

/// A batch of iterations of one piece of work.
struct Round {
    turns: usize,
    /// Launching a short kernel takes the host longer than the GPU takes to run it, so Hilt's are replayed as a graph.
    graph: Option<Graph>,
}

impl Cuda {
    /// A copy of this many bytes within the card. A round lasts about `span`, here and in the other timings.
    pub fn time_copy(&mut self, bytes: usize, span: Duration) -> Result<Duration, DeviceError> {
        let mut from = self.gpu.alloc::<bf16>(bytes / 2)?;
        let mut to = self.gpu.alloc(bytes / 2)?;
        fill(&mut from, &noise(NOISE_LEN.min(bytes / 2)))?;
        self.race([&mut |_, _| to.copy_from(&from)], span).map(|[time]| time)
    }

    /// The step has `new` tokens at the end of each sequence. These have `contexts` tokens in all, and their blocks interleave.
    fn begin_timed_step(&mut self, heads: Heads, new: usize, contexts: &[usize]) -> Result<(), DeviceError> {
        let rows = contexts.len() * new;
        let context = contexts.iter().copied().max().unwrap_or(1);
        self.reserve(StepLimits { rows, sequences: contexts.len(), context, heads, hidden: 1, vocab: 1 })?;
        let sequence = |&context: &usize| Sequence { start: context - new, len: new, blocks: Vec::new() };
        let mut sequences: Vec<_> = contexts.iter().map(sequence).collect();
        let mut free_blocks = 0..;
        for position in (0..context).step_by(KvLayout::TOKEN_GRANULE) {
            for sequence in sequences.iter_mut().filter(|sequence| position < sequence.start + new) {
                sequence.blocks.extend(free_blocks.next());
            }
        }
        self.begin(Batch { tokens: vec![Input::Token(0); rows], sequences, picks: Vec::new() });
        Ok(())
    }

    /// Its padding holds zeros, as that of any buffer must.
    fn random_buffer(&self, rows: usize, width: usize) -> Result<Buffer, DeviceError> {
        /// A prime, so that tiles differ.
        const DIFFERENT_ROWS: usize = 509;
        let mut buffer = Buffer::new(&self.gpu, rows, width)?;
        let mut values = noise(rows.min(DIFFERENT_ROWS) * buffer.stride());
        for row in values.chunks_mut(buffer.stride()) {
            row[width..].fill(bf16::ZERO);
        }
        fill(&mut buffer.data, &values)?;
        Ok(buffer)
    }

    /// The time of one iteration of each piece of work. Their rounds alternate, since a GPU slows down as it draws more
    /// power.
    fn race<const N: usize>(
        &mut self,
        mut rivals: [Work<'_>; N],
        span: Duration,
    ) -> Result<[Duration; N], DeviceError> {
        let rounds = rivals.iter_mut().map(|work| self.prepare_round(*work, span)).collect::<Result<Vec<_>, _>>()?;
        let mut times = [[Duration::ZERO; ROUNDS]; N];
        for index in 0..ROUNDS * N {
            times[index % N][index / N] = self.time_turn(rivals[index % N], &rounds[index % N])?;
        }
        Ok(times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1))
    }

    fn prepare_round(&mut self, work: Work<'_>, span: Duration) -> Result<Round, DeviceError> {
        // The first turn loads kernels and sends tables, and the next ones say how many fit in a round.
        let mut round = Round { turns: 1, graph: None };
        for most_turns in [4, MOST_TURNS] {
            let time = self.time_turn(work, &round)?;
            round.turns = (span.div_duration_f64(time) as usize).clamp(1, most_turns);
        }
        (1..=round.turns).try_for_each(|turn| work(self, turn))?;
        let launches =
            self.reserved.as_mut().map(|reserved| std::mem::take(reserved.queue.launches())).unwrap_or_default();
        if !launches.is_empty() && self.options.max_graph_batch > 0 {
            round.graph = Some(self.gpu.capture(&launches)?);
        }
        self.gpu.synchronize()?;
        Ok(round)
    }

    /// The mean time of a turn, over one round.
    fn time_turn(&mut self, work: Work<'_>, round: &Round) -> Result<Duration, DeviceError> {
        let started = Instant::now();
        match &round.graph {
            Some(graph) => graph.replay()?,
            None => (1..=round.turns).try_for_each(|turn| work(self, turn))?,
        }
        self.flush()?;
        self.gpu.synchronize()?;
        Ok(started.elapsed() / round.turns as u32)
    }

    /// Waits for all the work so far, and gives one row of a buffer.
    fn read_row(&mut self, buffer: &Buffer, row: usize) -> Result<Vec<f32>, DeviceError> {
        self.flush()?;
        Ok(buffer.data.read(row * buffer.stride(), buffer.width)?.into_iter().map(bf16::to_f32).collect())
    }
}

/// Fails unless the outputs of `what` differ from `expected` by no more than a few roundings to bf16 would explain.
fn compare(what: &str, got: &[f32], expected: &[f32]) -> Result<(), DeviceError> {
    const TOLERANCE: f32 = 3e-2;
    // Errors count against the outputs' own size, or wrong outputs could pass by being small.
    let size = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
    let [got, expected] = [got, expected].map(|values| Vec::from_iter(values.iter().map(|value| value / (2.0 * size))));
    match deviation(&got, &expected) {
        error if error <= TOLERANCE => Ok(()),
        error => Err(DeviceError::Fault(format!("the outputs of {what} are off by {error}, above {TOLERANCE}"))),
    }
}

/// Larger arrays repeat this many numbers. It is a prime, so that their rows differ.
const NOISE_LEN: usize = 2_097_143;

/// Random values. Zeros would draw less power, and so run unrealistically fast.
fn noise(len: usize) -> Vec<bf16> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| bf16::from_f32(4.0 * rng.f32() - 2.0)).collect()
}

fn fill<T: Pod>(array: &mut Array<T>, pattern: &[T]) -> Result<(), DeviceError> {
    let len = array.len();
    (0..len).step_by(pattern.len()).try_for_each(|first| array.write(first, &pattern[..pattern.len().min(len - first)]))
}
