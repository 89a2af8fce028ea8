//! The device that the others are tested against: scalar loops, sums in `f64`, no tricks.

mod adapters;
mod arithmetic;
mod attention;
mod encoder;
mod experts;
mod kv;
mod matrix;
mod pick;
mod quantize;
mod ranks;
mod recurrent;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use self::adapters::Adapters;
pub(crate) use self::arithmetic::{activate, dot};
use self::arithmetic::{norm_segments, relu_squared, rms_norm, rope_angles, rotate, sigmoid};
use self::experts::Experts;
use self::kv::{KvCache, block_len};
use self::matrix::Matrix;
pub(crate) use self::pick::pick;
use crate::exchange::Exchange;
use crate::state::{StateRun, state_runs};
use crate::{
    Abort, Activation, AdapterLimits, AttentionOptions, Batch, BidirectionalAttention, Convolution, Device,
    DeviceError, Dtype, EncodedSource, Expert, GatedNorm, Heads, KvGroups, KvLayout, KvScales, LayerNorm,
    LowRankUpdate, MatrixSource, Operation, Picked, QueryScaling, Recurrence, Rounding, Router, Routing, RowCopy,
    RowPool, SegmentNorm, Select, StateLayout, StateUpdate, Write, convolution_state_len, gelu,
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
    /// The state runs of the step's sequences, one sequence after another.
    state_runs: Vec<StateRun>,
    /// For each row of a step that has images, how many later tokens of its image there are.
    later_image_tokens: Vec<usize>,
    adapters: Adapters,
    exchange: Exchange<f32>,
    last_picked: Vec<Option<u32>>,
    submitted: VecDeque<Vec<Option<Picked>>>,
}

impl Reference {
    /// A reference that rounds wherever `device` must, so that the two stay close.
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

    /// A reference that never rounds a layer's inputs. It computes what any framework would with the same weights in
    /// `f32`.
    pub fn with_float_inputs() -> Self {
        Self { has_float_inputs: true, ..Self::default() }
    }

    /// Like `with_float_inputs`, except that FP8 layers round their inputs to FP8, as the fastest devices do.
    pub fn with_fp8_inputs() -> Self {
        Self { rounding: Rounding { multiplies_in_fp8: true, ..Rounding::default() }, ..Self::with_float_inputs() }
    }

    fn round(&self, rows: &mut [Vec<f32>]) {
        let Some(dtype) = self.activations else { return };
        for row in rows {
            *row = dtype.decode(&dtype.encode(row));
        }
    }

    /// Calls `operation(row, out[row])` for each row of the batch, and rounds the results.
    fn for_each_row(&self, out: &mut [Vec<f32>], operation: impl Fn(usize, &mut [f32])) {
        let out = &mut out[..self.batch.tokens.len()];
        for (row, out) in out.iter_mut().enumerate() {
            operation(row, out);
        }
        self.round(out);
    }

    /// The result of each of the step's picks. `logits` gives those of a row.
    fn pick_all(&self, logits: impl Fn(usize) -> Vec<f32>) -> Vec<Option<Picked>> {
        self.batch.picks.iter().map(|wanted| pick(logits(wanted.row), wanted)).collect()
    }

    fn end_step(&mut self, picked: Vec<Option<Picked>>) {
        if !picked.is_empty() {
            self.last_picked = picked.iter().map(|picked| picked.as_ref().map(|picked| picked.token)).collect();
        }
        self.submitted.push_back(picked);
    }
}

fn store(values: Vec<f32>, write: Write, out: &mut [f32]) {
    for (value, out) in values.into_iter().zip(out) {
        *out = if write == Write::Add { *out + value } else { value };
    }
}

impl Device for Reference {
    const KV_ORDER: &'static str = "plain";
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Experts = Experts;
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
        Ok(Self {
            batch: Batch::default(),
            state_runs: Vec::new(),
            later_image_tokens: Vec::new(),
            adapters: Adapters::default(),
            exchange: Exchange::default(),
            last_picked: Vec::new(),
            submitted: VecDeque::new(),
            ..*self
        })
    }

    fn connect(ranks: &mut [Self], _: Duration) -> Result<Abort, DeviceError> {
        let (ends, abort) = Exchange::between(ranks.len());
        for (rank, end) in ranks.iter_mut().zip(ends) {
            rank.exchange = end;
        }
        Ok(abort)
    }

    fn spare_memory(&self) -> Result<Option<usize>, DeviceError> {
        Ok(None)
    }

    fn block_bytes(&self, layout: KvLayout) -> usize {
        block_len(layout, None) * size_of::<f32>()
    }

    fn group_block_bytes(&self, groups: &KvGroups) -> usize {
        groups.largest(|layout| block_len(layout, groups.latent())) * size_of::<f32>()
    }

    fn load_matrix(&mut self, source: &MatrixSource<'_>) -> Result<Matrix, DeviceError> {
        source.as_encoded(|source| self.load_encoded_matrix(source))
    }

    fn load_encoded_matrix(&mut self, source: &EncodedSource<'_>) -> Result<Matrix, DeviceError> {
        Matrix::load(self, source)
    }

    fn load_head_matrix(&mut self, source: &MatrixSource<'_>, _: usize) -> Result<Matrix, DeviceError> {
        self.load_matrix(source)
    }

    fn set_activation(&mut self, matrix: &mut Matrix, activation: Activation) -> Result<(), DeviceError> {
        *matrix.gate.as_mut().expect("the matrix has a gate") = activation;
        Ok(())
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>, DeviceError> {
        Ok(values.to_vec())
    }

    fn group_experts(&mut self, experts: Vec<Expert<Matrix>>, routing: Routing) -> Result<Self::Experts, DeviceError> {
        let count = experts.len();
        self.group_expert_share(experts, 0, count, routing)
    }

    fn group_expert_share(
        &mut self,
        experts: Vec<Expert<Matrix>>,
        first: usize,
        count: usize,
        routing: Routing,
    ) -> Result<Experts, DeviceError> {
        Ok(Experts { router: Router::softmax(count), experts, first, routing, has_relu_squared: false })
    }

    fn set_table_share(&mut self, table: &mut Matrix, tokens: usize) -> Result<(), DeviceError> {
        table.whole_table = Some(tokens);
        Ok(())
    }

    fn set_router(&mut self, experts: &mut Experts, router: &Router) -> Result<(), DeviceError> {
        router.check(experts.router.expert_scales.len(), experts.routing)?;
        experts.router = router.clone();
        Ok(())
    }

    fn set_relu_squared(&mut self, experts: &mut Experts) -> Result<(), DeviceError> {
        experts.has_relu_squared = true;
        Ok(())
    }

    fn alloc_buffer(&mut self, rows: usize, width: usize) -> Result<Self::Buffer, DeviceError> {
        Ok(vec![vec![0.0; width]; rows])
    }

    fn alloc_kv(&mut self, layout: KvLayout) -> Result<KvCache, DeviceError> {
        self.alloc_kv_groups(&KvGroups::new(vec![layout])?)
    }

    fn alloc_kv_groups(&mut self, groups: &KvGroups) -> Result<KvCache, DeviceError> {
        Ok(KvCache::new(groups))
    }

    fn set_kv_scales(&mut self, kv: &mut KvCache, layer: usize, scales: KvScales) {
        kv.scales[layer] = scales;
    }

    fn alloc_states(&mut self, kv: &mut KvCache, layout: StateLayout) -> Result<(), DeviceError> {
        layout.check()?;
        kv.state_layout = layout;
        kv.states = vec![0.0; layout.slots * layout.len];
        Ok(())
    }

    fn reserve_adapters(&mut self, limits: &AdapterLimits) -> Result<(), DeviceError> {
        self.adapters.layers = limits.layers.clone();
        self.adapters.slots = vec![Vec::new(); limits.slots];
        Ok(())
    }

    fn load_adapter(
        &mut self,
        slot: usize,
        update_of: &dyn Fn(usize) -> Option<LowRankUpdate>,
    ) -> Result<(), DeviceError> {
        self.adapters.slots[slot] = (0..self.adapters.layers.len()).map(update_of).collect();
        Ok(())
    }

    fn begin(&mut self, batch: Batch) {
        self.batch = batch;
        self.later_image_tokens.clear();
        self.adapters.slot_of_row.clear();
    }

    fn begin_adapters(&mut self, slots: &[Option<usize>]) {
        self.adapters.slot_of_row = self.batch.spread_over_rows(slots);
    }

    fn begin_images(&mut self, images: &[Range<usize>]) {
        self.later_image_tokens = self.batch.later_image_tokens(images);
    }

    fn begin_states(&mut self, kv: &KvCache, updates: &[StateUpdate]) {
        self.state_runs = state_runs(&self.batch, updates, kv.state_layout).concat();
    }

    fn embed(&mut self, table: &Matrix, out: &mut Self::Buffer) {
        if let Some(tokens) = table.whole_table {
            return self.embed_share(table, tokens, out);
        }
        for (token, out) in self.batch.tokens.iter().zip(&mut *out) {
            out.copy_from_slice(&table.row(token.resolve(&self.last_picked)));
        }
        self.round(&mut out[..self.batch.tokens.len()]);
    }

    fn rope_angles(&mut self, frequencies: &Vec<f32>, scale: f32, out: &mut Self::Buffer) {
        for ((_, position), out) in self.batch.rows().zip(&mut *out) {
            *out = rope_angles(position, frequencies, scale);
        }
        self.round(out);
    }

    fn long_rope_angles(&mut self, frequencies: [&Vec<f32>; 2], is_long: &[bool], scale: f32, out: &mut Self::Buffer) {
        let is_long = self.batch.spread_over_rows(is_long);
        for (((_, position), is_long), out) in self.batch.rows().zip(is_long).zip(&mut *out) {
            *out = rope_angles(position, frequencies[usize::from(is_long)], scale);
        }
        self.round(out);
    }

    fn axial_rope_angles(
        &mut self,
        frequencies: &Vec<f32>,
        axes: &Vec<f32>,
        positions: &[[u32; 3]],
        scale: f32,
        out: &mut Self::Buffer,
    ) {
        self.for_each_row(out, |row, out| {
            let on_each_axis = positions[row].map(|position| rope_angles(position as usize, frequencies, scale));
            for (column, out) in out.iter_mut().enumerate() {
                *out = on_each_axis[axes[column % axes.len()] as usize][column];
            }
        });
    }

    fn write_rows(&mut self, values: &[f32], first_row: usize, out: &mut Self::Buffer) {
        let width = out[0].len();
        for (row, values) in (first_row..).zip(values.chunks(width)) {
            out[row].copy_from_slice(values);
        }
        self.round(out);
    }

    fn copy_rows(&mut self, x: &Self::Buffer, RowCopy { from, to, rows, write }: RowCopy, out: &mut Self::Buffer) {
        let merged = out[0].len() / x[0].len();
        for row in 0..rows {
            store(x[from + row * merged..][..merged].concat(), write, &mut out[to + row]);
        }
        self.round(out);
    }

    fn clamp(&mut self, x: &Self::Buffer, [least, greatest]: [f32; 2], first_column: usize, out: &mut Self::Buffer) {
        self.for_each_row(out, |row, out| {
            for (out, x) in out[first_column..].iter_mut().zip(&x[row]) {
                *out = x.clamp(least, greatest);
            }
        });
    }

    fn gelu_tanh(&mut self, x: &mut Self::Buffer) {
        self.for_each_row(x, |_, row| {
            for x in row {
                *x = activate(Activation::GeGlu, (*x).into(), 1.0) as f32;
            }
        });
    }

    fn rms_norm(&mut self, x: &Self::Buffer, weight: &Vec<f32>, eps: f32, out: &mut Self::Buffer) {
        for (x, out) in x.iter().zip(&mut *out).take(self.batch.tokens.len()) {
            *out = rms_norm(x, weight, eps);
        }
        self.round(out);
    }

    fn norm_segments(&mut self, x: &mut Self::Buffer, columns: Range<usize>, norm: &SegmentNorm<Vec<f32>>) {
        self.for_each_row(x, |_, row| {
            let segments = &mut row[columns.clone()];
            segments.copy_from_slice(&norm_segments(segments, norm));
        });
    }

    fn all_reduce(&mut self, x: &mut Self::Buffer) {
        self.sum_over_ranks(x);
    }

    fn norm_across_ranks(
        &mut self,
        x: &mut Self::Buffer,
        columns: Range<usize>,
        norm: &SegmentNorm<Vec<f32>>,
        ranks: usize,
    ) {
        self.norm_part_of_segment(x, columns, norm, ranks);
    }

    fn add_norm(&mut self, x: &Self::Buffer, norm: &SegmentNorm<Vec<f32>>, scale: f32, out: &mut Self::Buffer) {
        self.for_each_row(out, |row, out| {
            for (out, normed) in out.iter_mut().zip(norm_segments(&x[row], norm)) {
                *out = (*out + normed) * scale;
            }
        });
    }

    fn scale(&mut self, x: &mut Self::Buffer, factor: f32) {
        self.for_each_row(x, |_, row| row.iter_mut().for_each(|value| *value *= factor));
    }

    fn clear(&mut self, x: &mut Self::Buffer) {
        self.for_each_row(x, |_, row| row.fill(0.0));
    }

    fn apply_gate(&mut self, gates: &mut Self::Buffer, activation: Activation, ups: &Self::Buffer, first_up: usize) {
        self.for_each_row(gates, |row, gates| {
            for (gate, &up) in gates.iter_mut().zip(&ups[row][first_up..]) {
                *gate = activate(activation, (*gate).into(), up.into()) as f32;
            }
        });
    }

    fn gather_rows(&mut self, x: &Self::Buffer, rows: &[usize], out: &mut Self::Buffer) {
        self.for_each_row(out, |row, out| out.copy_from_slice(&x[rows[row]]));
    }

    fn copy_columns(&mut self, x: &Self::Buffer, first_column: usize, out: &mut Self::Buffer) {
        self.for_each_row(out, |row, out| out[first_column..][..x[row].len()].copy_from_slice(&x[row]));
    }

    fn sigmoid_gate(&mut self, x: &mut Self::Buffer, gates: &Self::Buffer) {
        self.for_each_row(x, |row, x| {
            let columns_of_gate = x.len() / gates[row].len();
            for (column, x) in x.iter_mut().enumerate() {
                *x *= sigmoid(gates[row][column / columns_of_gate].into()) as f32;
            }
        });
    }

    fn relu_squared(&mut self, x: &mut Self::Buffer) {
        self.for_each_row(x, |_, row| relu_squared(row));
    }

    fn gated_norm(&mut self, x: &mut Self::Buffer, gates: &Self::Buffer, norm: &GatedNorm<Vec<f32>>) {
        self.for_each_row(x, |row, x| recurrent::gated_norm(norm, &gates[row], x));
    }

    fn linear(&mut self, x: &Self::Buffer, matrix: &Matrix, write: Write, out: &mut Self::Buffer) {
        for (x, out) in x.iter().zip(&mut *out).take(self.batch.tokens.len()) {
            store(matrix.apply(x), write, out);
        }
        self.round(out);
    }

    fn adapted_linear(
        &mut self,
        x: &Self::Buffer,
        matrix: &Matrix,
        layer: usize,
        write: Write,
        out: &mut Self::Buffer,
    ) {
        self.for_each_row(out, |row, out| {
            store(self.adapters.output(layer, row, &x[row], matrix.apply(&x[row])), write, out);
        });
    }

    fn linear_by_head(&mut self, x: &Self::Buffer, matrix: &Matrix, out: &mut Self::Buffer) {
        self.for_each_row(out, |row, out| {
            let heads = x[row].chunks(matrix.inputs());
            let outputs = out.len() / heads.len();
            for (index, (head, out)) in heads.zip(out.chunks_mut(outputs)).enumerate() {
                out.copy_from_slice(&matrix.apply(head)[index * outputs..][..outputs]);
            }
        });
    }

    fn mix_experts(&mut self, x: &Self::Buffer, scores: &Self::Buffer, experts: &Experts, out: &mut Self::Buffer) {
        self.for_each_row(out, |row, out| experts.mix(&x[row], &scores[row], out));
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
        let number = layer;
        let layer = kv.groups.layer(number);
        let KvLayout { heads, dtype, .. } = layer.layout;
        for (((sequence, position), row), angles) in self.batch.rows().zip(&mut *qkv).zip(angles) {
            for head in row.chunks_mut(heads.dim).take(heads.query + heads.kv) {
                rotate(head, angles);
            }
            let entry = kv.entry(layer, sequence, position);
            let keys_and_values = &row[heads.query * heads.dim..];
            let stored = match kv.groups.integers() {
                Some(integers) => quantize::keys_and_values(integers, heads, keys_and_values),
                None if kv.groups.is_fp8() => quantize::fp8_keys_and_values(kv.scales[number], keys_and_values),
                None => dtype.decode(&dtype.encode(keys_and_values)),
            };
            kv.data[entry].copy_from_slice(&stored);
        }
        self.round(qkv);
    }

    fn rope_queries(&mut self, queries: &mut Self::Buffer, angles: &Self::Buffer, heads: Heads) {
        self.for_each_row(queries, |row, queries| {
            queries.chunks_mut(heads.dim).take(heads.query).for_each(|head| rotate(head, &angles[row]));
        });
    }

    fn scale_queries(&mut self, qkv: &mut Self::Buffer, heads: Heads, scaling: QueryScaling) {
        for ((_, position), row) in self.batch.rows().zip(&mut *qkv) {
            row[..heads.query_width()].iter_mut().for_each(|value| *value *= scaling.factor(position));
        }
        self.round(qkv);
    }

    fn store_latent(&mut self, keys: &Self::Buffer, angles: &Self::Buffer, kv: &mut KvCache, layer: usize) {
        let layer = kv.groups.layer(layer);
        let latent = kv.groups.latent().expect("the pool holds latents");
        let dtype = layer.layout.dtype;
        for (((sequence, position), key), angles) in self.batch.rows().zip(keys).zip(angles) {
            let mut key = key.clone();
            rotate(&mut key[latent..], angles);
            let entry = kv.entry(layer, sequence, position);
            kv.data[entry].copy_from_slice(&dtype.decode(&dtype.encode(&key)));
        }
    }

    fn convolve(
        &mut self,
        x: &Self::Buffer,
        convolution: &Convolution<Vec<f32>>,
        kv: &mut KvCache,
        out: &mut Self::Buffer,
    ) {
        let Convolution { channels, taps, state_offset, .. } = *convolution;
        convolution.assert_fits(x[0].len(), out[0].len(), kv.state_layout);
        let numbers = state_offset..state_offset + convolution_state_len(channels, taps);
        kv.update_states(&self.state_runs, numbers, |row, history| {
            recurrent::convolve(convolution, &x[row], history, &mut out[row]);
        });
        self.round(out);
    }

    fn recur(
        &mut self,
        qkv: &Self::Buffer,
        gates: &Self::Buffer,
        recurrence: &Recurrence<Vec<f32>>,
        kv: &mut KvCache,
        out: &mut Self::Buffer,
    ) {
        recurrence.assert_fits([qkv[0].len(), gates[0].len(), out[0].len()], kv.state_layout);
        let numbers = recurrence.state_offset..recurrence.state_offset + recurrence.heads.state_len();
        kv.update_states(&self.state_runs, numbers, |row, state| {
            recurrent::recur(recurrence, &qkv[row], &gates[row], state, &mut out[row]);
        });
        self.round(out);
    }

    fn attention(
        &mut self,
        qkv: &Self::Buffer,
        kv: &KvCache,
        layer: usize,
        options: &AttentionOptions<Vec<f32>>,
        out: &mut Self::Buffer,
    ) {
        attention::attend(&self.batch, &[], qkv, (kv, layer), options, out);
        self.round(out);
    }

    fn image_attention(
        &mut self,
        qkv: &Self::Buffer,
        kv: &KvCache,
        layer: usize,
        options: &AttentionOptions<Vec<f32>>,
        out: &mut Self::Buffer,
    ) {
        attention::attend(&self.batch, &self.later_image_tokens, qkv, (kv, layer), options, out);
        self.round(out);
    }

    fn latent_attention(
        &mut self,
        queries: [&Self::Buffer; 2],
        kv: &KvCache,
        layer: usize,
        scale: f32,
        out: &mut Self::Buffer,
    ) {
        attention::attend_to_latents(&self.batch, queries, (kv, layer), scale, out);
        self.round(out);
    }

    fn replace_select(&mut self, pick: usize, select: Select) {
        self.batch.picks[pick].select = select;
    }

    fn submit(&mut self, hidden: &Self::Buffer, head: &Matrix) {
        self.end_step(self.pick_all(|row| self.logits(head, &hidden[row])));
    }

    fn add_table_rows(&mut self, table: &Vec<f32>, indices: &[u32], out: &mut Self::Buffer) {
        self.for_each_row(out, |row, out| {
            let added = &table[indices[row] as usize * out.len()..][..out.len()];
            out.iter_mut().zip(added).for_each(|(out, added)| *out += added);
        });
    }

    fn layer_norm(&mut self, x: &Self::Buffer, norm: &LayerNorm<Vec<f32>>, out: &mut Self::Buffer) {
        self.for_each_row(out, |row, out| out.copy_from_slice(&encoder::layer_norm(&x[row], norm)));
    }

    fn gelu(&mut self, x: &mut Self::Buffer, ups: Option<&Self::Buffer>) {
        self.for_each_row(x, |row, x| {
            for (column, x) in x.iter_mut().enumerate() {
                let up = ups.map_or(1.0, |ups| ups[row][column]);
                *x = (gelu(f64::from(*x)) * f64::from(up)) as f32;
            }
        });
    }

    fn bidirectional_attention(&mut self, qkv: &Self::Buffer, shape: BidirectionalAttention, out: &mut Self::Buffer) {
        shape.assert_fits(qkv[0].len(), out[0].len());
        let sequence_of_row: Vec<_> = self.batch.row_ranges().flat_map(|rows| vec![rows.clone(); rows.len()]).collect();
        self.for_each_row(out, |row, out| {
            let rows = sequence_of_row[row].clone();
            out.copy_from_slice(&encoder::attend(&qkv[rows.clone()], row - rows.start, shape));
        });
    }

    fn bidirectional_attention_of_part(
        &mut self,
        qkv: &Self::Buffer,
        shape: BidirectionalAttention,
        first_query: usize,
        len: usize,
        out: &mut Self::Buffer,
    ) {
        BidirectionalAttention::assert_is_part(&(first_query..first_query + self.batch.tokens.len()), len);
        self.for_each_row(out, |row, out| out.copy_from_slice(&encoder::attend(&qkv[..len], first_query + row, shape)));
    }

    fn pool_rows(&mut self, x: &Self::Buffer, pools: &[RowPool]) -> Result<Vec<f32>, DeviceError> {
        Ok(pools.iter().flat_map(|pool| encoder::pool(&x[..self.batch.tokens.len()], pool)).collect())
    }

    fn submit_softcapped(&mut self, hidden: &Self::Buffer, head: &Matrix, cap: f32) {
        let capped = |logit: f32| cap * (logit / cap).tanh();
        self.end_step(self.pick_all(|row| self.logits(head, &hidden[row]).into_iter().map(capped).collect()));
    }

    fn submit_with_tokens(&mut self, hidden: &Self::Buffer, head: &Matrix, tokens: &Vec<f32>) {
        let picked = self.pick_all(|row| self.logits(head, &hidden[row]));
        self.end_step(Picked::with_tokens(picked, tokens));
    }

    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        self.exchange.check()?;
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
        let used = block_len(kv.groups.layouts()[group], kv.groups.latent());
        bytes[used * size_of::<f32>()..].fill(0);
        Ok(bytes)
    }

    fn import_block(&mut self, kv: &mut KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        let block = kv.block(block);
        DeviceError::check_block_size(block.len() * Dtype::F32.size(), bytes)?;
        kv.data[block].copy_from_slice(&Dtype::F32.decode(bytes));
        Ok(())
    }

    fn export_state(&mut self, kv: &KvCache, slot: u32) -> Result<Vec<u8>, DeviceError> {
        Ok(Dtype::F32.encode(&kv.states[kv.state_layout.slot_range(slot)]))
    }

    fn import_state(&mut self, kv: &mut KvCache, slot: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        DeviceError::check_block_size(kv.state_layout.slot_bytes(), bytes)?;
        kv.states[kv.state_layout.slot_range(slot)].copy_from_slice(&Dtype::F32.decode(bytes));
        Ok(())
    }
}
