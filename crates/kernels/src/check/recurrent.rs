//! Checks a convolution and a recurrence, over sequences that resume from saved states.

use fastrand::Rng;

use super::{Finding, deviation, exact_matrix, random};
use crate::{
    Batch, Convolution, ConvolutionKind, Device, DeviceError, Dtype, Heads, Input, KvLayout, Operation, Recurrence,
    RecurrentHeads, Reference, Sequence, StateLayout, StateSave, StateUpdate, StepLimits, UpdateRule,
    convolution_state_len,
};

/// The distinct rows of inputs.
const TOKENS: usize = 53;
const SLOTS: usize = 5;

/// Checks the operations of recurrent layers with these heads, after a prompt of `prompt` tokens, which is at least 3. There are no
/// findings for a device that lacks them.
pub fn recurrent<D: Device>(
    device: &mut D,
    kv: Dtype,
    heads: RecurrentHeads,
    prompt: usize,
) -> Result<Vec<Finding>, DeviceError> {
    if !device.supports(Operation::RecurrentState) || !device.supports(Operation::Recurrence) {
        return Ok(Vec::new());
    }
    let tolerance = if D::ACTIVATIONS == Dtype::F32 { 1e-4 } else { 1e-2 };
    let mut findings = Vec::new();
    for (is_delta, names) in [(true, ["convolution", "the delta rule"]), (false, ["gated convolution", "Mamba-2"])] {
        let scene = Scene { kv, heads, prompt, is_delta };
        let expected = scene.run(&mut Reference::rounding_like(device))?;
        for ((name, got), expected) in names.into_iter().zip(scene.run(device)?).zip(expected) {
            findings.push(Finding { name: name.into(), error: deviation(&got, &expected), tolerance });
        }
    }
    Ok(findings)
}

type Layers<V> = (Convolution<V>, Recurrence<V>);

struct Scene {
    kv: Dtype,
    heads: RecurrentHeads,
    prompt: usize,
    /// Whether it is like DeltaNet. Otherwise it has LFM2's convolution and Mamba-2's recurrence.
    is_delta: bool,
}

impl Scene {
    /// The unit of the gaps between the convolution's inputs. It keeps them aligned for vector loads if the channels are.
    fn gap(&self) -> usize {
        if self.heads.qkv_width().is_multiple_of(8) { 8 } else { 1 }
    }

    /// The state updates of each step. Together they cover every way of reading and writing the pool.
    fn steps(&self) -> [Vec<StateUpdate>; 3] {
        let update = |from: Option<u32>, saves: &[(usize, u32)]| StateUpdate {
            from,
            saves: saves.iter().map(|&(rows, slot)| StateSave { rows, slot }).collect(),
        };
        [
            // Slots 0 and 1 are snapshots within a prompt.
            vec![update(None, &[(1, 0), (self.prompt - 1, 1), (self.prompt, 2)]), update(None, &[(2, 3)])],
            // Two sequences share a snapshot, and a third leaves its slot and comes back to it.
            vec![update(Some(1), &[(1, 3)]), update(Some(2), &[(2, 0), (3, 2)]), update(Some(1), &[(2, 4)])],
            // A decoding step, with some states updated in place and some written to another slot.
            vec![update(Some(3), &[(1, 3)]), update(Some(0), &[(1, 1)]), update(Some(2), &[(1, 2)])],
        ]
    }

    /// Gives the outputs of the convolution, and those of the recurrence. Each has exact inputs, and inherits no rounding.
    fn run<D: Device>(&self, device: &mut D) -> Result<[Vec<f32>; 2], DeviceError> {
        let rng = &mut Rng::with_seed(9);
        let heads = self.heads;
        let channels = heads.qkv_width();
        let gates_width = 3 * channels + 3 * self.gap();
        let (convolution, recurrence) = self.layers(device, rng)?;
        let qkv_table = exact_matrix(device, &random(rng, TOKENS * channels, 1.0), channels)?;
        let gates_table = exact_matrix(device, &random(rng, TOKENS * gates_width, 2.0), gates_width)?;

        let rows = self.prompt + 6;
        let attention = Heads { query: 1, kv: 1, dim: 2 };
        let tokens_per_block = KvLayout::TOKEN_GRANULE;
        device.reserve(StepLimits { rows, sequences: 3, context: rows, heads: attention, hidden: 1, vocab: 1 })?;
        let mut kv =
            device.alloc_kv(KvLayout { layers: 1, heads: attention, blocks: 1, tokens_per_block, dtype: self.kv })?;
        device.alloc_states(&mut kv, StateLayout { slots: SLOTS, len: recurrence.state_offset + heads.state_len() })?;
        let mut qkv = device.alloc_buffer(rows, channels)?;
        let mut gates = device.alloc_buffer(rows, gates_width)?;
        let mut convolved = device.alloc_buffer(rows, channels)?;
        let mut out = device.alloc_buffer(rows, heads.value_width())?;

        let mut outputs = [Vec::new(), Vec::new()];
        for updates in self.steps() {
            let mut batch = Batch::default();
            for len in updates.iter().filter_map(|update| Some(update.saves.last()?.rows)) {
                batch.tokens.extend((0..len).map(|_| Input::Token(rng.u32(..TOKENS as u32))));
                batch.sequences.push(Sequence { start: 0, len, blocks: Vec::new() });
            }
            device.begin(batch);
            device.begin_states(&kv, &updates);
            device.embed(&qkv_table, &mut qkv);
            device.embed(&gates_table, &mut gates);
            device.convolve(&gates, &convolution, &mut kv, &mut convolved);
            device.recur(&qkv, &gates, &recurrence, &mut kv, &mut out);
            outputs[0].extend(device.read(&convolved)?);
            outputs[1].extend(device.read(&out)?);

            // Slot 2 is exported and imported, and the spare slot is left with numbers that no step may read.
            let bytes = device.export_state(&kv, 2)?;
            let poison = Dtype::F32.encode(&vec![f32::NAN; bytes.len() / size_of::<f32>()]);
            device.import_state(&mut kv, 2, &poison)?;
            device.import_state(&mut kv, 2, &bytes)?;
            device.import_state(&mut kv, SLOTS as u32 - 1, &poison)?;
        }
        Ok(outputs)
    }

    fn layers<D: Device>(&self, device: &mut D, rng: &mut Rng) -> Result<Layers<D::Vector>, DeviceError> {
        let heads = self.heads;
        let channels = heads.qkv_width();
        let taps = if self.is_delta { 4 } else { 3 };
        let gated = ConvolutionKind::Gated { input_gate: 0, output_gate: 2 * channels + 3 * self.gap() };
        let convolution = Convolution {
            weight: device.load_vector(&random(rng, taps * channels, 0.7))?,
            bias: device.load_vector(&random(rng, channels, 0.5))?,
            channels,
            taps,
            first_column: channels + self.gap(),
            kind: if self.is_delta { ConvolutionKind::Silu } else { gated },
            state_offset: StateLayout::GRANULE,
        };
        let rule = if self.is_delta {
            UpdateRule::Delta { beta_column: 1 }
        } else {
            UpdateRule::Mamba2 {
                skip: device.load_vector(&random(rng, heads.value, 1.5))?,
                time_step_limit: [0.2, 1.5],
            }
        };
        let decay_rates: Vec<f32> = random(rng, heads.value, 2.0).into_iter().map(|log| (log - 2.0).exp()).collect();
        let recurrence = Recurrence {
            heads,
            rule,
            decay_rate: device.load_vector(&decay_rates)?,
            time_step_bias: device.load_vector(&random(rng, heads.value, 1.0))?,
            time_step_column: 1 + heads.value,
            state_offset: convolution.state_offset + convolution_state_len(channels, taps),
        };
        Ok((convolution, recurrence))
    }
}
