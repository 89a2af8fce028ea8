//! Hands each of the [`Device`]'s operations to the module that launches it.

use std::ops::Range;
use std::time::Duration;

use super::adapters::Adapters;
use super::buffer::Buffer;
use super::driver::{Array, Ptr, Target};
use super::experts::Experts;
use super::gemm::Weights;
use super::kv::{KvCache, len_used};
use super::matrix::{self, Matrix};
use super::states::States;
use super::{ADD_RESIDUAL, Cuda, by_head, encoded, packed, padded};
use crate::packing::Packing;
use crate::{
    Abort, Activation, AdapterLimits, AttentionOptions, Batch, BidirectionalAttention, Convolution, Device,
    DeviceError, Dtype, EncodedSource, Expert, Format, GatedNorm, Heads, KvEntry, KvGroups, KvLayout, KvScales,
    LayerNorm, LowRankUpdate, MatrixSource, Operation, Picked, Quantization, QueryScaling, Recurrence, Rounding,
    Router, Routing, RowCopy, RowPool, SegmentNorm, Select, StateLayout, StateUpdate, StepLimits, Write,
};

impl Device for Cuda {
    const ACTIVATIONS: Dtype = Dtype::Bf16;
    const KV_ORDER: &'static str = "cuda-1";
    type Matrix = Matrix;
    type Vector = Array<f32>;
    type Experts = Experts;
    type Buffer = Buffer;
    type KvCache = KvCache;

    fn describe(&self) -> String {
        let graphs = if self.options.max_graph_batch > 0 { "" } else { ", without graphs" };
        let lacks_early_launch = self.gpu.target == Target::Hopper && !self.gpu.early_launch;
        let early_launch = if lacks_early_launch { ", without early launch" } else { "" };
        let deterministic = if self.options.deterministic { ", deterministic" } else { "" };
        format!("cuda ({}, {:?} kernels{graphs}{early_launch}{deterministic})", self.gpu.name, self.gpu.target)
    }

    fn supports(&self, operation: Operation) -> bool {
        operation != Operation::IntegerKv
    }

    fn rounding(&self) -> Rounding {
        let is_hopper = self.gpu.target == Target::Hopper;
        Rounding { multiplies_in_fp8: is_hopper, rounds_scales: is_hopper, ..Rounding::default() }
    }

    /// The two devices share the process's primary context. Each has its own stream and graphs.
    fn share(&self) -> Result<Self, DeviceError> {
        Ok(Self::open(self.gpu.ordinal, self.memory_fraction, self.options)?
            .with_tile_table(self.tilings.table.clone()))
    }

    fn connect(ranks: &mut [Self], timeout: Duration) -> Result<Abort, DeviceError> {
        Self::connect_gpus(ranks, timeout)
    }

    fn spare_memory(&self) -> Result<Option<usize>, DeviceError> {
        let free = self.gpu.memory()?.0.saturating_sub(self.adapters.as_ref().map_or(0, Adapters::reserved_bytes));
        Ok(Some((free as f64 * self.memory_fraction) as usize))
    }

    fn memory_used(&self) -> Result<usize, DeviceError> {
        self.gpu.memory().map(|(free, total)| total - free)
    }

    fn block_bytes(&self, layout: KvLayout) -> usize {
        len_used(layout, None) * Dtype::Bf16.size()
    }

    fn group_block_bytes(&self, groups: &KvGroups) -> usize {
        groups.largest(|layout| KvCache::bytes_used(layout, groups))
    }

    fn load_matrix(&mut self, source: &MatrixSource<'_>) -> Result<Matrix, DeviceError> {
        // MXFP4 is never rounded again, and has kernels of its own.
        if source.quantization == Quantization::None || source.format == Format::Mxfp4 {
            let matrix = matrix::upload(&mut self.uploader, &self.gpu, source)?;
            return self.keep_dense_specimen(&matrix).map(|()| matrix);
        }
        source.as_encoded(|source| self.load_encoded_matrix(source))
    }

    fn load_encoded_matrix(&mut self, source: &EncodedSource<'_>) -> Result<Matrix, DeviceError> {
        let Some(packing) = Packing::of(source).filter(|_| self.gpu.target == Target::Hopper) else {
            return encoded::upload(&mut self.uploader, &self.gpu, source);
        };
        let matrix = packed::upload(&mut self.uploader, &self.gpu, source, packing)?;
        if matrix.shape.is_fp8() {
            self.fit_fp8_scratch(padded(source.inputs))?;
        }
        if matrix.shape.is_reordered {
            self.fit_reorder_scratch(padded(source.inputs), 0)?;
        }
        self.keep_dense_specimen(&matrix).map(|()| matrix)
    }

    fn load_head_matrix(&mut self, source: &MatrixSource<'_>, heads: usize) -> Result<Matrix, DeviceError> {
        by_head::upload(&mut self.uploader, &self.gpu, source, heads)
    }

    fn set_activation(&mut self, matrix: &mut Matrix, activation: Activation) -> Result<(), DeviceError> {
        *matrix.shape.gate.as_mut().expect("the matrix has a gate") = activation;
        Ok(())
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Array<f32>, DeviceError> {
        self.gpu.upload(&[values, &vec![0.0; padded(values.len()) - values.len()]].concat())
    }

    fn group_experts(&mut self, experts: Vec<Expert<Matrix>>, routing: Routing) -> Result<Experts, DeviceError> {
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
        let experts = Experts::new(&self.gpu, experts, [first, count], routing, &mut self.expert_activations)?;
        self.fit_reorder_scratch(0, experts.reordered_len())?;
        self.keep_experts_specimen(&experts).map(|()| experts)
    }

    fn set_table_share(&mut self, table: &mut Matrix, tokens: usize) -> Result<(), DeviceError> {
        assert_eq!(table.shape.outputs, self.votes.rank.table_rows(tokens).len());
        table.whole_table = Some(tokens);
        Ok(())
    }

    fn set_router(&mut self, experts: &mut Experts, router: &Router) -> Result<(), DeviceError> {
        experts.set_router(&self.gpu, router)
    }

    fn set_relu_squared(&mut self, experts: &mut Experts) -> Result<(), DeviceError> {
        experts.set_relu_squared();
        Ok(())
    }

    fn alloc_buffer(&mut self, rows: usize, width: usize) -> Result<Buffer, DeviceError> {
        Buffer::new(&self.gpu, rows, width)
    }

    fn alloc_kv(&mut self, layout: KvLayout) -> Result<KvCache, DeviceError> {
        KvCache::new(&self.gpu, &KvGroups::new(vec![layout])?)
    }

    fn alloc_kv_groups(&mut self, groups: &KvGroups) -> Result<KvCache, DeviceError> {
        if let Some(integers) = groups.integers() {
            return Err(DeviceError::Unsupported(format!("CUDA keeps KV in bf16 or FP8, not {integers}")));
        }
        self.reserve_for_groups(groups)?;
        KvCache::new(&self.gpu, groups)
    }

    fn set_kv_scales(&mut self, kv: &mut KvCache, layer: usize, scales: KvScales) {
        assert!(kv.groups.is_fp8() && scales.key > 0.0 && scales.value > 0.0);
        kv.scales[layer] = scales;
    }

    fn alloc_states(&mut self, kv: &mut KvCache, layout: StateLayout) -> Result<(), DeviceError> {
        kv.states = States::new(&self.gpu, layout)?;
        Ok(())
    }

    fn reserve(&mut self, limits: StepLimits) -> Result<(), DeviceError> {
        self.reserve_for_steps(limits)
    }

    fn reserve_adapters(&mut self, limits: &AdapterLimits) -> Result<(), DeviceError> {
        self.reserve_for_adapters(limits)
    }

    fn load_adapter(
        &mut self,
        slot: usize,
        update_of: &dyn Fn(usize) -> Option<LowRankUpdate>,
    ) -> Result<(), DeviceError> {
        self.upload_adapter(slot, update_of)
    }

    fn begin(&mut self, batch: Batch) {
        self.begin_step(batch);
    }

    fn begin_adapters(&mut self, slots: &[Option<usize>]) {
        self.plan_adapters(self.step.batch.spread_over_rows(slots));
    }

    fn begin_images(&mut self, images: &[Range<usize>]) {
        self.step.batch.assert_images(images);
        self.step.images = images.to_vec();
    }

    fn begin_states(&mut self, kv: &KvCache, updates: &[StateUpdate]) {
        self.plan_states(&kv.states, updates);
    }

    fn embed(&mut self, table: &Matrix, out: &mut Buffer) {
        self.look_up(table, out);
    }

    fn rope_angles(&mut self, frequencies: &Array<f32>, scale: f32, out: &mut Buffer) {
        self.write_angles([frequencies; 2], Ptr::NULL, scale, out);
    }

    fn long_rope_angles(&mut self, frequencies: [&Array<f32>; 2], is_long: &[bool], scale: f32, out: &mut Buffer) {
        let is_long = self.row_flags(is_long);
        self.write_angles(frequencies, is_long, scale, out);
    }

    fn axial_rope_angles(
        &mut self,
        frequencies: &Array<f32>,
        axes: &Array<f32>,
        positions: &[[u32; 3]],
        scale: f32,
        out: &mut Buffer,
    ) {
        self.write_axial_angles([frequencies, axes], positions, scale, out);
    }

    fn write_rows(&mut self, values: &[f32], first_row: usize, out: &mut Buffer) {
        self.upload_rows(values, first_row, out);
    }

    fn copy_rows(&mut self, x: &Buffer, copy: RowCopy, out: &mut Buffer) {
        self.copy_and_merge(x, copy, out);
    }

    fn clamp(&mut self, x: &Buffer, bounds: [f32; 2], first_column: usize, out: &mut Buffer) {
        self.copy_and_clamp(x, bounds, first_column, out);
    }

    fn gelu_tanh(&mut self, x: &mut Buffer) {
        self.apply_gelu_tanh(x);
    }

    fn rms_norm(&mut self, x: &Buffer, weight: &Array<f32>, eps: f32, out: &mut Buffer) {
        self.norm_rows(x, weight, eps, out);
    }

    fn norm_segments(&mut self, x: &mut Buffer, columns: Range<usize>, norm: &SegmentNorm<Array<f32>>) {
        self.norm_columns(x, columns, norm, None);
    }

    fn add_norm(&mut self, x: &Buffer, norm: &SegmentNorm<Array<f32>>, scale: f32, out: &mut Buffer) {
        self.norm_columns(x, 0..x.width, norm, Some((out, scale)));
    }

    fn all_reduce(&mut self, x: &mut Buffer) {
        self.sum_over_ranks(x);
    }

    fn norm_across_ranks(
        &mut self,
        x: &mut Buffer,
        columns: Range<usize>,
        norm: &SegmentNorm<Array<f32>>,
        ranks: usize,
    ) {
        self.norm_part_of_segment(x, columns, norm, ranks);
    }

    fn scale(&mut self, x: &mut Buffer, factor: f32) {
        self.scale_columns(x, x.width, factor, None);
    }

    fn clear(&mut self, x: &mut Buffer) {
        self.scale_columns(x, x.width, 0.0, None);
    }

    fn apply_gate(&mut self, gates: &mut Buffer, activation: Activation, ups: &Buffer, first_up: usize) {
        self.gate_columns(gates, activation, ups, first_up);
    }

    fn gather_rows(&mut self, x: &Buffer, rows: &[usize], out: &mut Buffer) {
        self.copy_chosen_rows(x, rows, out);
    }

    fn copy_columns(&mut self, x: &Buffer, first_column: usize, out: &mut Buffer) {
        self.copy_to_columns(x, first_column, out);
    }

    fn sigmoid_gate(&mut self, x: &mut Buffer, gates: &Buffer) {
        self.gate_by_sigmoid(x, gates);
    }

    fn relu_squared(&mut self, x: &mut Buffer) {
        self.square_positives(x);
    }

    fn gated_norm(&mut self, x: &mut Buffer, gates: &Buffer, norm: &GatedNorm<Array<f32>>) {
        self.norm_and_gate(x, gates, norm);
    }

    fn linear(&mut self, x: &Buffer, matrix: &Matrix, write: Write, out: &mut Buffer) {
        assert!(x.width == matrix.shape.inputs && out.width == matrix.shape.outputs);
        self.assert_rows(&[x, out]);
        let epilogue = if write == Write::Add { ADD_RESIDUAL } else { 0 };
        self.gemm((x.data.ptr, self.step.rows), Weights::Dense(matrix), epilogue, out.data.ptr.cast());
    }

    fn adapted_linear(&mut self, x: &Buffer, matrix: &Matrix, layer: usize, write: Write, out: &mut Buffer) {
        self.multiply_with_adapters(x, matrix, layer, write, out);
    }

    fn discard(&mut self, x: &mut Buffer) {
        self.leave_unwritten(x.data.ptr);
    }

    fn linear_by_head(&mut self, x: &Buffer, matrix: &Matrix, out: &mut Buffer) {
        self.multiply_heads(x, matrix, out);
    }

    fn mix_experts(&mut self, x: &Buffer, scores: &Buffer, experts: &Experts, out: &mut Buffer) {
        self.assert_rows(&[x, scores, out]);
        self.mix(x, scores, experts, out);
    }

    fn qk_norm(&mut self, qkv: &mut Buffer, heads: Heads, weights: &[Array<f32>; 2], eps: f32) {
        self.norm_heads(qkv, heads, weights, eps);
    }

    fn rope_and_store(&mut self, qkv: &mut Buffer, angles: &Buffer, kv: &mut KvCache, layer: usize) {
        self.assert_rows(&[qkv, angles]);
        self.store(qkv, angles, kv, layer);
    }

    fn rope_queries(&mut self, queries: &mut Buffer, angles: &Buffer, heads: Heads) {
        self.assert_rows(&[queries, angles]);
        self.rotate_queries(queries, angles, heads);
    }

    fn scale_queries(&mut self, qkv: &mut Buffer, heads: Heads, scaling: QueryScaling) {
        self.scale_columns(qkv, heads.query_width(), 1.0, Some(scaling));
    }

    fn store_latent(&mut self, keys: &Buffer, angles: &Buffer, kv: &mut KvCache, layer: usize) {
        self.store_latents(keys, angles, kv, layer);
    }

    fn convolve(&mut self, x: &Buffer, convolution: &Convolution<Array<f32>>, kv: &mut KvCache, out: &mut Buffer) {
        self.run_convolution(x, convolution, &kv.states, out);
    }

    fn recur(
        &mut self,
        qkv: &Buffer,
        gates: &Buffer,
        recurrence: &Recurrence<Array<f32>>,
        kv: &mut KvCache,
        out: &mut Buffer,
    ) {
        self.run_recurrence(qkv, gates, recurrence, &kv.states, out);
    }

    fn attention(
        &mut self,
        qkv: &Buffer,
        kv: &KvCache,
        layer: usize,
        options: &AttentionOptions<Array<f32>>,
        out: &mut Buffer,
    ) {
        self.assert_rows(&[qkv, out]);
        self.attend(qkv, kv, layer, options, out);
    }

    fn image_attention(
        &mut self,
        qkv: &Buffer,
        kv: &KvCache,
        layer: usize,
        options: &AttentionOptions<Array<f32>>,
        out: &mut Buffer,
    ) {
        self.assert_rows(&[qkv, out]);
        let parameters = self.attend(qkv, kv, layer, options, out);
        self.attend_within_images(kv, layer, parameters);
    }

    fn latent_attention(&mut self, queries: [&Buffer; 2], kv: &KvCache, layer: usize, scale: f32, out: &mut Buffer) {
        self.attend_to_latents(queries, kv, layer, scale, out);
    }

    fn add_table_rows(&mut self, table: &Array<f32>, indices: &[u32], out: &mut Buffer) {
        self.add_rows_of_table(table, indices, out);
    }

    fn layer_norm(&mut self, x: &Buffer, norm: &LayerNorm<Array<f32>>, out: &mut Buffer) {
        self.center_and_norm(x, norm, out);
    }

    fn gelu(&mut self, x: &mut Buffer, ups: Option<&Buffer>) {
        self.apply_gelu(x, ups);
    }

    fn bidirectional_attention(&mut self, qkv: &Buffer, shape: BidirectionalAttention, out: &mut Buffer) {
        self.attend_both_ways(qkv, shape, out);
    }

    fn bidirectional_attention_of_part(
        &mut self,
        qkv: &Buffer,
        shape: BidirectionalAttention,
        first_query: usize,
        len: usize,
        out: &mut Buffer,
    ) {
        self.attend_to_whole_sequence(qkv, shape, first_query, len, out);
    }

    fn pool_rows(&mut self, x: &Buffer, pools: &[RowPool]) -> Result<Vec<f32>, DeviceError> {
        self.pool_and_read(x, pools)
    }

    fn launch_first_layers(&mut self) {
        self.send_launches();
    }

    fn launch_forward(&mut self) {
        self.send_forward_pass();
    }

    fn replace_select(&mut self, pick: usize, select: Select) {
        self.step.batch.picks[pick].select = select;
    }

    fn submit(&mut self, hidden: &Buffer, head: &Matrix) {
        self.end_step(hidden, head, None);
    }

    fn submit_softcapped(&mut self, hidden: &Buffer, head: &Matrix, cap: f32) {
        self.end_step(hidden, head, Some(cap));
    }

    fn submit_with_tokens(&mut self, hidden: &Buffer, head: &Matrix, tokens: &Array<f32>) {
        assert!(tokens.len() >= head.tokens(), "a logit has no token");
        self.step.tokens_of_logits = tokens.ptr;
        self.end_step(hidden, head, None);
    }

    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        self.fault.take().map_or(Ok(()), Err)?;
        let picked = self.reserved.as_mut().ok_or_else(DeviceError::nothing_submitted)?.picker.wait()?;
        // An abort ends the collectives without their results.
        self.votes.check()?;
        (self.on_progress)();
        Ok(picked)
    }

    fn read(&mut self, buffer: &Buffer) -> Result<Vec<f32>, DeviceError> {
        self.flush()?;
        let values = buffer.read(self.step.batch.tokens.len())?;
        (self.on_progress)();
        Ok(values)
    }

    fn export_block(&mut self, kv: &KvCache, block: u32) -> Result<Vec<u8>, DeviceError> {
        self.copy_one_out(kv, KvEntry::Block(block))
    }

    fn export_group_block(&mut self, kv: &KvCache, group: usize, block: u32) -> Result<Vec<u8>, DeviceError> {
        self.copy_one_out(kv, KvEntry::GroupBlock { group, block })
    }

    fn import_block(&mut self, kv: &mut KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        self.copy_in(kv, &[(KvEntry::Block(block), bytes)])
    }

    fn export_state(&mut self, kv: &KvCache, slot: u32) -> Result<Vec<u8>, DeviceError> {
        self.copy_one_out(kv, KvEntry::State(slot))
    }

    fn import_state(&mut self, kv: &mut KvCache, slot: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        self.copy_in(kv, &[(KvEntry::State(slot), bytes)])
    }

    fn export_entries(&mut self, kv: &KvCache, entries: &[KvEntry]) -> Result<Vec<Vec<u8>>, DeviceError> {
        self.copy_out(kv, entries)
    }

    fn import_entries(&mut self, kv: &mut KvCache, entries: &[(KvEntry, &[u8])]) -> Result<(), DeviceError> {
        self.copy_in(kv, entries)
    }
}
