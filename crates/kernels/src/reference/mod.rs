//! The device that the others are tested against: scalar loops, sums in `f64`, no tricks.

mod matrix;
mod pick;
mod quantize;

use std::collections::VecDeque;

use self::matrix::Matrix;
pub(crate) use self::pick::pick;
use crate::{
    AttentionOptions, Batch, Device, DeviceError, Dtype, EncodedSource, Expert, Gate, Heads, KvGroups, KvLayer,
    KvLayout, MatrixSource, Operation, Picked, Rounding, Routing, Sequence, Write,
};

/// A slow [`Device`] that is meant to be read.
#[derive(Default)]
pub struct Reference {
    /// If set, weights and the results of operations are rounded to this.
    activations: Option<Dtype>,
    /// If set, layers with weights of this type round their inputs to it.
    input_type: Option<Dtype>,
    /// How else the operands of linear layers are rounded.
    rounding: Rounding,
    /// Whether layers with integer weights leave their inputs as they are. Otherwise they round them to bytes.
    has_float_inputs: bool,
    batch: Batch,
    last_picked: Vec<Option<u32>>,
    submitted: VecDeque<Vec<Option<Picked>>>,
}

impl Reference {
    /// One that rounds where `device` must, so that the two stay close.
    pub(crate) fn rounding_like<D: Device>(device: &D) -> Self {
        Self {
            activations: Some(D::ACTIVATIONS).filter(|&dtype| dtype != Dtype::F32),
            input_type: Some(device.precision()).filter(|&dtype| dtype != D::ACTIVATIONS),
            rounding: device.rounding(),
            // A device with 16-bit activations widens weights to match them.
            has_float_inputs: D::ACTIVATIONS != Dtype::F32,
            ..Self::default()
        }
    }

    /// One that never rounds a layer's inputs. It computes what any framework would with the same weights in `f32`.
    pub fn with_float_inputs() -> Self {
        Self { has_float_inputs: true, ..Self::default() }
    }

    fn round(&self, rows: &mut [Vec<f32>]) {
        let Some(dtype) = self.activations else { return };
        for row in rows {
            *row = dtype.decode(&dtype.encode(row));
        }
    }
}

/// The reference's KV pool.
pub struct KvCache {
    groups: KvGroups,
    /// The elements of a block.
    block_len: usize,
    /// `[block][token][layer of the block's group][keys, then values][kv head][dim]`.
    data: Vec<f32>,
}

impl KvCache {
    /// Where a layer keeps the keys and values of one position of a sequence.
    fn entry(&self, layer: KvLayer, sequence: &Sequence, position: usize) -> std::ops::Range<usize> {
        let KvLayout { layers, heads, tokens_per_block, .. } = layer.layout;
        let block = layer.block_table(&sequence.blocks)[position / tokens_per_block];
        let len = 2 * heads.kv * heads.dim;
        let start = self.block(block).start + (position % tokens_per_block * layers + layer.index) * len;
        start..start + len
    }

    fn block(&self, block: u32) -> std::ops::Range<usize> {
        self.groups.block_range(block, self.block_len)
    }
}

/// The elements that a block of this layout needs.
fn block_len(layout: KvLayout) -> usize {
    layout.tokens_per_block * layout.layers * 2 * layout.heads.kv * layout.heads.dim
}

impl Device for Reference {
    const KV_ORDER: &'static str = "plain";
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Experts = (Vec<Expert<Matrix>>, Routing);
    type Buffer = Vec<Vec<f32>>;
    type KvCache = KvCache;

    fn describe(&self) -> String {
        "reference".into()
    }

    fn supports(&self, _: Operation) -> bool {
        true
    }

    fn rounding(&self) -> Rounding {
        self.rounding
    }

    fn share(&self) -> Result<Self, DeviceError> {
        Ok(Self { batch: Batch::default(), last_picked: Vec::new(), submitted: VecDeque::new(), ..*self })
    }

    fn spare_memory(&self) -> Result<Option<usize>, DeviceError> {
        Ok(None)
    }

    fn block_bytes(&self, layout: KvLayout) -> usize {
        block_len(layout) * size_of::<f32>()
    }

    fn load_matrix(&mut self, source: &MatrixSource<'_>) -> Result<Matrix, DeviceError> {
        source.as_encoded(|source| self.load_encoded_matrix(source))
    }

    fn load_encoded_matrix(&mut self, source: &EncodedSource<'_>) -> Result<Matrix, DeviceError> {
        Matrix::load(self, source)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>, DeviceError> {
        Ok(values.to_vec())
    }

    fn group_experts(&mut self, experts: Vec<Expert<Matrix>>, routing: Routing) -> Result<Self::Experts, DeviceError> {
        Ok((experts, routing))
    }

    fn alloc_buffer(&mut self, rows: usize, width: usize) -> Result<Self::Buffer, DeviceError> {
        Ok(vec![vec![0.0; width]; rows])
    }

    fn alloc_kv(&mut self, layout: KvLayout) -> Result<KvCache, DeviceError> {
        self.alloc_kv_groups(&KvGroups::new(vec![layout])?)
    }

    fn alloc_kv_groups(&mut self, groups: &KvGroups) -> Result<KvCache, DeviceError> {
        let block_len = groups.largest(block_len);
        Ok(KvCache { groups: groups.clone(), block_len, data: vec![0.0; groups.blocks() * block_len] })
    }

    fn begin(&mut self, batch: Batch) {
        self.batch = batch;
    }

    fn embed(&mut self, table: &Matrix, out: &mut Self::Buffer) {
        for (token, out) in self.batch.tokens.iter().zip(out) {
            out.copy_from_slice(&table.row(token.resolve(&self.last_picked)));
        }
    }

    fn rope_angles(&mut self, frequencies: &Vec<f32>, scale: f32, out: &mut Self::Buffer) {
        for ((_, position), out) in self.batch.rows().zip(&mut *out) {
            let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
            *out = angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|value| value * scale).collect();
        }
        self.round(out);
    }

    fn rms_norm(&mut self, x: &Self::Buffer, weight: &Vec<f32>, eps: f32, out: &mut Self::Buffer) {
        for (x, out) in x.iter().zip(&mut *out).take(self.batch.tokens.len()) {
            *out = rms_norm(x, weight, eps);
        }
        self.round(out);
    }

    fn linear(&mut self, x: &Self::Buffer, matrix: &Matrix, write: Write, out: &mut Self::Buffer) {
        for (x, out) in x.iter().zip(&mut *out).take(self.batch.tokens.len()) {
            for (y, out) in matrix.apply(x).into_iter().zip(&mut *out) {
                *out = if write == Write::Add { *out + y } else { y };
            }
        }
        self.round(out);
    }

    fn mix_experts(
        &mut self,
        x: &Self::Buffer,
        scores: &Self::Buffer,
        (experts, routing): &Self::Experts,
        out: &mut Self::Buffer,
    ) {
        for ((x, scores), out) in x.iter().zip(scores).zip(&mut *out).take(self.batch.tokens.len()) {
            for (index, weight) in routing.choose(scores) {
                let Expert { gate_up, down } = &experts[index];
                for (out, y) in out.iter_mut().zip(down.apply(&gate_up.apply(x))) {
                    *out += weight * y;
                }
            }
        }
        self.round(out);
    }

    fn qk_norm(&mut self, qkv: &mut Self::Buffer, heads: Heads, weights: &[Vec<f32>; 2], eps: f32) {
        for row in qkv.iter_mut().take(self.batch.tokens.len()) {
            for (index, head) in row.chunks_mut(heads.dim).take(heads.query + heads.kv).enumerate() {
                head.copy_from_slice(&rms_norm(head, &weights[usize::from(index >= heads.query)], eps));
            }
        }
        self.round(qkv);
    }

    fn rope_and_store(&mut self, qkv: &mut Self::Buffer, angles: &Self::Buffer, kv: &mut KvCache, layer: usize) {
        let layer = kv.groups.layer(layer);
        let KvLayout { heads, dtype, .. } = layer.layout;
        let half = heads.dim / 2;
        for (((sequence, position), row), angles) in self.batch.rows().zip(&mut *qkv).zip(angles) {
            for head in row.chunks_mut(heads.dim).take(heads.query + heads.kv) {
                for i in 0..half {
                    let a = head[i];
                    let b = head[i + half];
                    let cos = angles[i];
                    let sin = angles[i + half];
                    (head[i], head[i + half]) = (a * cos - b * sin, b * cos + a * sin);
                }
            }
            let entry = kv.entry(layer, sequence, position);
            let keys_and_values = &row[heads.query * heads.dim..];
            let stored = match kv.groups.integers() {
                Some(integers) => quantize::keys_and_values(integers, heads, keys_and_values),
                None => dtype.decode(&dtype.encode(keys_and_values)),
            };
            kv.data[entry].copy_from_slice(&stored);
        }
        self.round(qkv);
    }

    fn attention(
        &mut self,
        qkv: &Self::Buffer,
        kv: &KvCache,
        layer: usize,
        options: &AttentionOptions<Vec<f32>>,
        out: &mut Self::Buffer,
    ) {
        let layer = kv.groups.layer(layer);
        let heads = layer.layout.heads;
        for (((sequence, position), row), out) in self.batch.rows().zip(qkv).zip(&mut *out) {
            let past: Vec<&[f32]> =
                options.visible(position).map(|at| &kv.data[kv.entry(layer, sequence, at)]).collect();
            for (head, (query, out)) in row.chunks(heads.dim).zip(out.chunks_mut(heads.dim)).enumerate() {
                let key = head / heads.group() * heads.dim;
                let value = key + heads.kv * heads.dim;
                let scale = (heads.dim as f64).sqrt();
                let mut scores: Vec<f64> = past.iter().map(|entry| dot(query, &entry[key..]) / scale).collect();
                scores.extend(options.sinks.as_ref().map(|sinks| f64::from(sinks[head])));
                let weights = softmax(&scores);
                for (i, out) in out.iter_mut().enumerate() {
                    *out =
                        past.iter().zip(&weights).map(|(entry, w)| w * f64::from(entry[value + i])).sum::<f64>() as f32;
                }
            }
        }
        self.round(out);
    }

    fn submit(&mut self, hidden: &Self::Buffer, head: &Matrix) {
        let picked: Vec<_> = self.batch.picks.iter().map(|p| pick(head.apply(&hidden[p.row]), p)).collect();
        self.last_picked = picked.iter().map(|picked| picked.as_ref().map(|picked| picked.token)).collect();
        self.submitted.push_back(picked);
    }

    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        self.submitted.pop_front().ok_or_else(DeviceError::nothing_submitted)
    }

    fn read(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, DeviceError> {
        Ok(buffer[..self.batch.tokens.len()].concat())
    }

    fn export_block(&mut self, kv: &KvCache, block: u32) -> Result<Vec<u8>, DeviceError> {
        Ok(Dtype::F32.encode(&kv.data[kv.block(block)]))
    }

    fn export_group_block(&mut self, kv: &KvCache, group: usize, block: u32) -> Result<Vec<u8>, DeviceError> {
        let mut bytes = self.export_block(kv, block)?;
        bytes[self.block_bytes(kv.groups.layouts()[group])..].fill(0);
        Ok(bytes)
    }

    fn import_block(&mut self, kv: &mut KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        let block = kv.block(block);
        DeviceError::check_block_size(block.len() * Dtype::F32.size(), bytes)?;
        kv.data[block].copy_from_slice(&Dtype::F32.decode(bytes));
        Ok(())
    }
}

pub(crate) fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub(crate) fn activate(kind: Gate, gate: f64, up: f64) -> f64 {
    match kind {
        Gate::SwiGlu => gate * sigmoid(gate) * up,
        Gate::ClampedSwiGlu { limit } => {
            let gate = gate.min(limit.into());
            let up = up.clamp((-limit).into(), limit.into());
            gate * sigmoid(f64::from(Gate::GELU_SLOPE) * gate) * (up + 1.0)
        }
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn rms_norm(x: &[f32], weight: &[f32], eps: f32) -> Vec<f32> {
    let rms = (dot(x, x) / x.len() as f64 + f64::from(eps)).sqrt();
    x.iter().zip(weight).map(|(&x, &weight)| (f64::from(x) / rms * f64::from(weight)) as f32).collect()
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - max).exp()).sum();
    scores.iter().map(|score| (score - max).exp() / total).collect()
}
