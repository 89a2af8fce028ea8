//! Times attention, latent attention and recurrent layers.

use std::time::Duration;

use half::bf16;

use super::{NO_HEADS, NOISE_LEN, compare, fill, noise};
use crate::cuda::Cuda;
use crate::cuda::kv::{KvCache, padded_dim};
use crate::cuda::states::States;
use crate::reference::dot;
use crate::{
    AttentionOptions, Codes, Convolution, ConvolutionKind, Device, DeviceError, Dtype, Heads, KvGroups, KvLayout,
    Recurrence, RecurrentHeads, StateLayout, StateSave, StateUpdate, UpdateRule, check, convolution_state_len, fp8,
};

const BLOCK: usize = KvLayout::TOKEN_GRANULE;

impl Cuda {
    /// [`time_paged_attention`](Self::time_paged_attention) in bf16, for `sequences` that all have one `context`.
    pub fn time_attention(
        &mut self,
        heads: Heads,
        [sequences, new, context]: [usize; 3],
        spread: usize,
        span: Duration,
    ) -> Result<Duration, DeviceError> {
        self.time_paged_attention((heads, false), new, &vec![context; sequences], spread, span)
    }

    /// Times one layer's attention for `new` tokens at the end of each sequence. `contexts` holds the sequences' total
    /// lengths. It cycles through layers, `spread` bytes of KV in all.
    pub fn time_paged_attention(
        &mut self,
        (heads, is_fp8): (Heads, bool),
        new: usize,
        contexts: &[usize],
        spread: usize,
        span: Duration,
    ) -> Result<Duration, DeviceError> {
        let (kv, layers) =
            self.begin_over_random_pool(heads, |groups| groups.with_fp8(is_fp8), new, contexts, spread)?;
        let qkv = self.random_buffer(self.step.rows, heads.qkv_width())?;
        let out = self.random_buffer(self.step.rows, heads.query_width())?;
        let mut attend = |cuda: &mut Self, turn: usize| {
            cuda.attend(&qkv, &kv, turn % layers, &AttentionOptions::PLAIN, &out);
            Ok(())
        };

        // The last head of the last token is worked out on the host.
        attend(self, 0)?;
        let last_row = self.step.rows - 1;
        let last_head = heads.query_width() - heads.dim..heads.query_width();
        let head_len = BLOCK * padded_dim(heads);
        let [keys, values] =
            [1, 2].map(|halves| self.cached(&kv, (halves * heads.kv - 1) * head_len, padded_dim(heads)));
        let query = &self.read_row(&qkv, last_row)?[last_head.clone()];
        let expected = attend_on_host(query, &keys?, &values?, heads.dim);
        compare("attention", &self.read_row(&out, last_row)?[last_head], &expected)?;
        self.race([&mut attend], span).map(|[time]| time)
    }

    /// Times latent attention in the same way. The first `latent` elements of the single KV head are the latent.
    pub fn time_latent_attention(
        &mut self,
        (heads, latent): (Heads, usize),
        new: usize,
        contexts: &[usize],
        spread: usize,
        span: Duration,
    ) -> Result<Duration, DeviceError> {
        let (kv, layers) =
            self.begin_over_random_pool(heads, |groups| groups.with_latent(Some(latent)), new, contexts, spread)?;
        let rows = self.step.rows;
        let rope = heads.dim - latent;
        let latent_queries = self.random_buffer(rows, heads.query * latent)?;
        let rope_queries = self.random_buffer(rows, heads.query * rope)?;
        let out = self.random_buffer(rows, heads.query * latent)?;
        let scale = (heads.dim as f32).sqrt().recip();
        let mut attend = |cuda: &mut Self, turn: usize| {
            cuda.attend_to_latents([&latent_queries, &rope_queries], &kv, turn % layers, scale, &out);
            Ok(())
        };

        attend(self, 0)?;
        // The pool pads the latent and the rope key, and so must the query.
        let mut query = self.read_row(&latent_queries, rows - 1)?[..latent].to_vec();
        query.resize(latent.next_multiple_of(8), 0.0);
        query.extend(&self.read_row(&rope_queries, rows - 1)?[..rope]);
        let keys = self.cached(&kv, 0, query.len().next_multiple_of(8))?;
        let expected = attend_on_host(&query, &keys, &keys, heads.dim);
        compare("latent attention", &self.read_row(&out, rows - 1)?[..latent], &expected[..latent])?;
        self.race([&mut attend], span).map(|[time]| time)
    }

    /// Times one layer's convolution and its recurrence, for `new` tokens of each of `sequences`. The recurrence is the
    /// delta rule or Mamba-2's. It cycles through layers, `spread` bytes of states in all.
    pub fn time_recurrent_layer(
        &mut self,
        (heads, is_delta): (RecurrentHeads, bool),
        [sequences, new]: [usize; 2],
        spread: usize,
        span: Duration,
    ) -> Result<[Duration; 2], DeviceError> {
        const TAPS: usize = 4;
        // The reference would take seconds over a whole prompt, so it is compared on a short one with these heads.
        for finding in check::recurrent(self, Dtype::Bf16, heads, 8)? {
            finding.check().map_err(|mismatch| DeviceError::Fault(mismatch.to_string()))?;
        }
        let channels = heads.qkv_width();
        let mut constants = |len: usize| self.load_vector(&vec![0.25; len]);
        let mut convolution = Convolution {
            weight: constants(TAPS * channels)?,
            bias: constants(channels)?,
            channels,
            taps: TAPS,
            first_column: 0,
            kind: ConvolutionKind::Silu,
            state_offset: 0,
        };
        let rule = if is_delta {
            UpdateRule::Delta { beta_column: heads.value }
        } else {
            UpdateRule::Mamba2 { skip: constants(heads.value)?, time_step_limit: [0.0, f32::INFINITY] }
        };
        let mut recurrence = Recurrence {
            heads,
            rule,
            decay_rate: constants(heads.value)?,
            time_step_bias: constants(heads.value)?,
            time_step_column: 0,
            state_offset: 0,
        };

        let layer_len = heads.state_len() + convolution_state_len(channels, TAPS);
        let layers = spread.div_ceil(sequences * layer_len * size_of::<f32>());
        let states = States::new(&self.gpu, StateLayout { slots: sequences, len: layers * layer_len })?;
        self.begin_timed_step(NO_HEADS, new, &vec![new; sequences])?;
        let in_place = |slot| StateUpdate { from: Some(slot), saves: vec![StateSave { rows: new, slot }] };
        self.plan_states(&states, &(0..sequences as u32).map(in_place).collect::<Vec<_>>());
        let qkv = self.random_buffer(sequences * new, channels)?;
        let gates = self.random_buffer(sequences * new, 2 * heads.value)?;
        let convolved = self.random_buffer(sequences * new, channels)?;
        let out = self.random_buffer(sequences * new, heads.value_width())?;

        let mut convolve = |cuda: &mut Self, turn: usize| {
            convolution.state_offset = turn % layers * layer_len + heads.state_len();
            cuda.run_convolution(&qkv, &convolution, &states, &convolved);
            Ok(())
        };
        let mut recur = |cuda: &mut Self, turn: usize| {
            recurrence.state_offset = turn % layers * layer_len;
            cuda.run_recurrence(&qkv, &gates, &recurrence, &states, &out);
            Ok(())
        };
        self.race([&mut convolve, &mut recur], span)
    }

    /// Begins a step over a random pool, which `describe` configures. Returns the pool, and how many layers it needs to
    /// take `spread` bytes.
    fn begin_over_random_pool(
        &mut self,
        heads: Heads,
        describe: impl Fn(KvGroups) -> Result<KvGroups, DeviceError>,
        new: usize,
        contexts: &[usize],
        spread: usize,
    ) -> Result<(KvCache, usize), DeviceError> {
        let blocks = contexts.iter().map(|context| context.div_ceil(BLOCK)).sum();
        let groups = |layers| {
            describe(KvGroups::new(vec![KvLayout {
                layers,
                heads,
                blocks,
                tokens_per_block: BLOCK,
                dtype: Dtype::Bf16,
            }])?)
        };
        let layers = spread.div_ceil(blocks * self.group_block_bytes(&groups(1)?));
        let mut kv = self.alloc_kv_groups(&groups(layers)?)?;
        let values = noise(NOISE_LEN.min(kv.data.len()));
        let bytes = match kv.groups.is_fp8() {
            true => values.iter().map(|value| fp8::round(value.to_f32())).collect(),
            false => bytemuck::cast_slice(&values).to_vec(),
        };
        fill(&mut kv.data, &bytes)?;
        self.begin_timed_step(heads, new, contexts)?;
        Ok((kv, layers))
    }

    /// For each position of the step's last sequence, `width` elements of the pool. A block has them from its element `first`.
    fn cached(&self, kv: &KvCache, first: usize, width: usize) -> Result<Vec<Vec<f32>>, DeviceError> {
        let sequence = self.step.batch.sequences.last().expect("the step has a sequence");
        let element_bytes = if kv.groups.is_fp8() { 1 } else { size_of::<bf16>() };
        let block_bytes = self.group_block_bytes(&kv.groups);
        let mut rows = Vec::new();
        for &block in &sequence.blocks {
            let bytes =
                kv.data.read(block as usize * block_bytes + first * element_bytes, BLOCK * width * element_bytes)?;
            let elements = match kv.groups.is_fp8() {
                true => bytes.into_iter().map(|code| Codes::E4m3.value(code)).collect(),
                false => Dtype::Bf16.decode(&bytes),
            };
            rows.extend(elements.chunks(width).map(<[f32]>::to_vec));
        }
        rows.truncate(sequence.start + sequence.len);
        Ok(rows)
    }
}

/// One query's attention, for a head of `dim` elements. Keys and values may have padding after those.
fn attend_on_host(query: &[f32], keys: &[Vec<f32>], values: &[Vec<f32>], dim: usize) -> Vec<f32> {
    let weights: Vec<f64> =
        keys.iter().map(|key| (dot(query, &key[..query.len()]) / (dim as f64).sqrt()).exp()).collect();
    let total: f64 = weights.iter().sum();
    let mixed = |element: usize| {
        weights.iter().zip(values).map(|(weight, value)| weight * f64::from(value[element])).sum::<f64>()
    };
    (0..dim).map(|element| (mixed(element) / total) as f32).collect()
}
