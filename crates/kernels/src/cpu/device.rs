//! The operations of [`Device`], each of which checks its shapes and hands the work to a kernel.

use std::ops::Range;
use std::time::Duration;

use super::adapters::Adapters;
use super::attention::Attention;
use super::bidirectional::Part;
use super::experts::{Experts, Mixture};
use super::host::memory_left;
use super::kv::{self, KvCache, Slots};
use super::linear::{Linear, Product, Workspace};
use super::memory::{Buffer, Disjoint};
use super::simd::with_simd;
use super::states::States;
use super::topology::affinity;
use super::{Cpu, bidirectional, by_head, convolution, recurrence, rope, rows};
use crate::exchange::Exchange;
use crate::state::state_runs;
use crate::{
    Abort, Activation, AdapterLimits, AttentionOptions, Batch, BidirectionalAttention, Convolution, Device,
    DeviceError, Dtype, EncodedSource, Expert, GatedNorm, Heads, KvGroups, KvLayout, LayerNorm, LowRankUpdate,
    MatrixSource, Operation, Picked, QueryScaling, Recurrence, Rounding, Router, Routing, RowCopy, RowOperation,
    RowPool, SegmentNorm, Select, StateLayout, StateUpdate, Write,
};

impl Device for Cpu {
    const KV_ORDER: &'static str = "cpu-1";
    type Matrix = Linear;
    type Vector = Vec<f32>;
    type Experts = Experts;
    type Buffer = Buffer;
    type KvCache = KvCache;

    fn describe(&self) -> String {
        format!("cpu ({}, {} threads)", self.isa().name(), self.workspace.pool.threads())
    }

    fn describe_arithmetic(&self) -> String {
        format!("cpu ({})", self.isa().name())
    }

    fn supports(&self, operation: Operation) -> bool {
        operation != Operation::Fp8Kv
    }

    fn precision(&self) -> Dtype {
        self.isa().precision()
    }

    fn rounding(&self) -> Rounding {
        let isa = self.isa();
        Rounding {
            multiplies_in_fp8: false,
            rounds_scales: false,
            multiplies_in_int16: isa.precision() != Dtype::F32,
            has_full_range_bytes: isa.has_whole_sums(),
            rotates_int8: true,
        }
    }

    /// The two devices share one thread pool, since two spinning pools would halve each other's speed.
    fn share(&self) -> Result<Self, DeviceError> {
        Ok(self.share_with(self.isa()))
    }

    fn connect(ranks: &mut [Self], _: Duration) -> Result<Abort, DeviceError> {
        let (ends, abort) = Exchange::between(ranks.len());
        for (rank, end) in ranks.iter_mut().zip(ends) {
            rank.exchange = end;
        }
        Ok(abort)
    }

    fn bind_to_thread(&self) {
        if !self.own_core.is_empty() {
            affinity::pin(&self.own_core);
        }
    }

    /// Ranks share the host's memory.
    fn spare_memory(&self) -> Result<Option<usize>, DeviceError> {
        Ok(memory_left().map(|bytes| bytes / 2 / self.exchange.rank.count))
    }

    fn block_bytes(&self, layout: KvLayout) -> usize {
        kv::block_bytes(layout, None, None)
    }

    fn group_block_bytes(&self, groups: &KvGroups) -> usize {
        groups.largest(|layout| kv::block_bytes(layout, groups.integers(), groups.latent()))
    }

    fn load_matrix(&mut self, source: &MatrixSource<'_>) -> Result<Linear, DeviceError> {
        source.as_encoded(|source| self.load_encoded_matrix(source))
    }

    fn load_encoded_matrix(&mut self, source: &EncodedSource<'_>) -> Result<Linear, DeviceError> {
        Linear::pack(source, &mut self.weights, &mut self.workspace)
    }

    fn load_head_matrix(&mut self, source: &MatrixSource<'_>, heads: usize) -> Result<Linear, DeviceError> {
        let layer = by_head::pack(source, heads, &mut self.weights, &mut self.workspace)?;
        self.reserve_activations(by_head::needs(&layer))?;
        Ok(layer)
    }

    fn set_activation(&mut self, matrix: &mut Linear, activation: Activation) -> Result<(), DeviceError> {
        matrix.set_activation(activation);
        Ok(())
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>, DeviceError> {
        Ok(values.to_vec())
    }

    fn group_experts(&mut self, experts: Vec<Expert<Linear>>, routing: Routing) -> Result<Experts, DeviceError> {
        let count = experts.len();
        self.group_expert_share(experts, 0, count, routing)
    }

    fn group_expert_share(
        &mut self,
        experts: Vec<Expert<Linear>>,
        first: usize,
        count: usize,
        routing: Routing,
    ) -> Result<Experts, DeviceError> {
        let experts = Experts::new(experts, first, count, routing);
        self.reserve_activations(experts.needs())?;
        Ok(experts)
    }

    fn set_table_share(&mut self, table: &mut Linear, tokens: usize) -> Result<(), DeviceError> {
        assert_eq!(table.outputs(), self.exchange.rank.table_rows(tokens).len());
        table.whole_table = Some(tokens);
        Ok(())
    }

    fn set_router(&mut self, experts: &mut Experts, router: &Router) -> Result<(), DeviceError> {
        experts.set_router(router)
    }

    fn set_relu_squared(&mut self, experts: &mut Experts) -> Result<(), DeviceError> {
        experts.has_relu_squared = true;
        Ok(())
    }

    fn alloc_buffer(&mut self, rows: usize, width: usize) -> Result<Buffer, DeviceError> {
        Buffer::new(rows, width)
    }

    fn alloc_kv(&mut self, layout: KvLayout) -> Result<KvCache, DeviceError> {
        KvCache::new(&KvGroups::new(vec![layout])?)
    }

    fn alloc_kv_groups(&mut self, groups: &KvGroups) -> Result<KvCache, DeviceError> {
        if groups.is_fp8() {
            return Err(Operation::Fp8Kv.missing_from(&self.describe()));
        }
        KvCache::new(groups)
    }

    fn alloc_states(&mut self, kv: &mut KvCache, layout: StateLayout) -> Result<(), DeviceError> {
        kv.states = States::new(layout)?;
        Ok(())
    }

    fn reserve_adapters(&mut self, limits: &AdapterLimits) -> Result<(), DeviceError> {
        self.adapters = Some(Adapters::new(limits)?);
        Ok(())
    }

    fn load_adapter(
        &mut self,
        slot: usize,
        update_of: &dyn Fn(usize) -> Option<LowRankUpdate>,
    ) -> Result<(), DeviceError> {
        let isa = self.isa();
        self.adapters().load(isa, slot, update_of)
    }

    fn begin(&mut self, batch: Batch) {
        batch.assert_consistent();
        self.slots.clear();
        self.state_runs.clear();
        self.all_rows.clear();
        self.all_rows.extend(0..batch.tokens.len());
        self.later_image_tokens.clear();
        if let Some(adapters) = &mut self.adapters {
            adapters.plan(self.workspace.isa, vec![None; batch.tokens.len()]);
        }
        self.batch = batch;
    }

    fn begin_adapters(&mut self, slots: &[Option<usize>]) {
        let isa = self.isa();
        let slot_of_row = self.batch.spread_over_rows(slots);
        self.adapters().plan(isa, slot_of_row);
    }

    fn begin_images(&mut self, images: &[Range<usize>]) {
        self.later_image_tokens = self.batch.later_image_tokens(images);
    }

    fn begin_states(&mut self, kv: &KvCache, updates: &[StateUpdate]) {
        self.state_runs = state_runs(&self.batch, updates, kv.states.layout);
    }

    fn embed(&mut self, table: &Linear, out: &mut Buffer) {
        if let Some(tokens) = table.whole_table {
            return self.embed_share(table, tokens, out);
        }
        let isa = self.isa();
        let tokens = &self.batch.tokens;
        let last_picked = &self.last_picked;
        self.for_each_row(out, |row, out| table.copy_row(isa, tokens[row].resolve(last_picked), out));
    }

    fn rope_angles(&mut self, frequencies: &Vec<f32>, scale: f32, out: &mut Buffer) {
        let positions = self.positions();
        self.for_each_row(out, |row, out| rope::write_angles(|_| positions[row], frequencies, scale, out));
    }

    fn long_rope_angles(&mut self, frequencies: [&Vec<f32>; 2], is_long: &[bool], scale: f32, out: &mut Buffer) {
        let positions = self.positions();
        let is_long = self.batch.spread_over_rows(is_long);
        self.for_each_row(out, |row, out| {
            rope::write_angles(|_| positions[row], frequencies[usize::from(is_long[row])], scale, out);
        });
    }

    fn axial_rope_angles(
        &mut self,
        frequencies: &Vec<f32>,
        axes: &Vec<f32>,
        positions: &[[u32; 3]],
        scale: f32,
        out: &mut Buffer,
    ) {
        self.for_each_row(out, |row, out| {
            rope::write_angles(|index| positions[row][axes[index] as usize] as usize, frequencies, scale, out);
        });
    }

    fn write_rows(&mut self, values: &[f32], first_row: usize, out: &mut Buffer) {
        let width = out.width;
        assert!(values.len().is_multiple_of(width));
        self.for_rows(first_row..first_row + values.len() / width, out, |row, out| {
            out[..width].copy_from_slice(&values[row * width..][..width]);
        });
    }

    fn copy_rows(&mut self, x: &Buffer, RowCopy { from, to, rows, write }: RowCopy, out: &mut Buffer) {
        assert!(out.width.is_multiple_of(x.width));
        let isa = self.isa();
        let merged = out.width / x.width;
        self.for_rows(to..to + rows, out, |row, out| {
            for (index, out) in out.chunks_exact_mut(x.width).take(merged).enumerate() {
                let values = &x.row(from + row * merged + index)[..x.width];
                match write {
                    Write::Replace => out.copy_from_slice(values),
                    Write::Add => with_simd!(isa, |simd| rows::add(simd, values, out)),
                }
            }
        });
    }

    fn clamp(&mut self, x: &Buffer, bounds: [f32; 2], first_column: usize, out: &mut Buffer) {
        let columns = first_column..first_column + x.width;
        assert!(columns.end <= out.width);
        let isa = self.isa();
        self.for_each_row(out, |row, out| {
            with_simd!(isa, |simd| rows::clamp(simd, x.row(row), bounds, &mut out[columns.clone()]));
        });
    }

    fn gelu_tanh(&mut self, x: &mut Buffer) {
        let isa = self.isa();
        self.for_each_row(x, |_, row| with_simd!(isa, |simd| rows::gelu_tanh(simd, row)));
    }

    fn rms_norm(&mut self, x: &Buffer, weight: &Vec<f32>, eps: f32, out: &mut Buffer) {
        assert!(x.width == weight.len() && out.width == weight.len());
        let isa = self.isa();
        self.for_each_row(out, |row, out| {
            out.copy_from_slice(x.row(row));
            with_simd!(isa, |simd| rows::rms_norm(simd, &mut out[..weight.len()], weight, eps));
        });
    }

    fn norm_segments(&mut self, x: &mut Buffer, columns: Range<usize>, norm: &SegmentNorm<Vec<f32>>) {
        assert!(columns.end <= x.width && columns.len().is_multiple_of(norm.width) && norm.weight.len() == norm.width);
        let isa = self.isa();
        self.for_each_row(x, |_, row| {
            for segment in row[columns.clone()].chunks_exact_mut(norm.width) {
                with_simd!(isa, |simd| rows::rms_norm(simd, segment, &norm.weight, norm.eps));
            }
        });
    }

    fn all_reduce(&mut self, x: &mut Buffer) {
        self.sum_over_ranks(x);
    }

    fn norm_across_ranks(&mut self, x: &mut Buffer, columns: Range<usize>, norm: &SegmentNorm<Vec<f32>>, ranks: usize) {
        self.norm_part_of_segment(x, columns, norm, ranks);
    }

    fn add_norm(&mut self, x: &Buffer, norm: &SegmentNorm<Vec<f32>>, scale: f32, out: &mut Buffer) {
        assert!(x.width == out.width && x.width.is_multiple_of(norm.width) && norm.weight.len() == norm.width);
        let isa = self.isa();
        self.for_each_row(out, |row, out| {
            with_simd!(isa, |simd| rows::add_norm(simd, &x.row(row)[..x.width], norm, scale, out));
        });
    }

    fn scale(&mut self, x: &mut Buffer, factor: f32) {
        let isa = self.isa();
        let width = x.width;
        self.for_each_row(x, |_, row| with_simd!(isa, |simd| rows::scale(simd, &mut row[..width], factor)));
    }

    fn clear(&mut self, x: &mut Buffer) {
        self.for_each_row(x, |_, row| row.fill(0.0));
    }

    fn apply_gate(&mut self, gates: &mut Buffer, activation: Activation, ups: &Buffer, first_up: usize) {
        let columns = first_up..first_up + gates.width;
        assert!(columns.end <= ups.width);
        let isa = self.isa();
        self.for_each_row(gates, |row, gates| {
            with_simd!(isa, |simd| rows::apply_gate(simd, gates, activation, &ups.row(row)[columns.clone()]));
        });
    }

    fn gather_rows(&mut self, x: &Buffer, rows: &[usize], out: &mut Buffer) {
        assert!(x.width == out.width && rows.len() == self.all_rows.len());
        self.for_each_row(out, |row, out| out.copy_from_slice(x.row(rows[row])));
    }

    fn copy_columns(&mut self, x: &Buffer, first_column: usize, out: &mut Buffer) {
        let columns = first_column..first_column + x.width;
        assert!(columns.end <= out.width);
        self.for_each_row(out, |row, out| out[columns.clone()].copy_from_slice(&x.row(row)[..x.width]));
    }

    fn sigmoid_gate(&mut self, x: &mut Buffer, gates: &Buffer) {
        assert!(x.width.is_multiple_of(gates.width));
        let isa = self.isa();
        let width = x.width;
        self.for_each_row(x, |row, x| {
            with_simd!(isa, |simd| rows::sigmoid_gate(simd, x, width, &gates.row(row)[..gates.width]));
        });
    }

    fn relu_squared(&mut self, x: &mut Buffer) {
        let isa = self.isa();
        self.for_each_row(x, |_, row| with_simd!(isa, |simd| rows::relu_squared(simd, row)));
    }

    fn gated_norm(&mut self, x: &mut Buffer, gates: &Buffer, norm: &GatedNorm<Vec<f32>>) {
        let columns = norm.first_gate..norm.first_gate + x.width;
        assert!(columns.end <= gates.width && x.width.is_multiple_of(norm.width) && norm.weight.len() == x.width);
        let isa = self.isa();
        self.for_each_row(x, |row, x| {
            with_simd!(isa, |simd| rows::gated_norm(simd, x, &gates.row(row)[columns.clone()], norm));
        });
    }

    fn linear(&mut self, x: &Buffer, matrix: &Linear, write: Write, out: &mut Buffer) {
        let product = Product { x, rows: &self.all_rows, groups: &[(matrix, self.all_rows.len())], write, out };
        product.run(&mut self.workspace);
    }

    fn adapted_linear(&mut self, x: &Buffer, matrix: &Linear, layer: usize, write: Write, out: &mut Buffer) {
        let adapters = self.adapters.as_mut().expect("`reserve_adapters` comes first");
        adapters.linear(&mut self.workspace, (x, &self.all_rows), (matrix, layer), (write, out));
    }

    fn linear_by_head(&mut self, x: &Buffer, matrix: &Linear, out: &mut Buffer) {
        let activations = self.activations.get_mut(&by_head::needs(matrix)).expect("loading the matrix made these");
        by_head::multiply((x, self.all_rows.len()), matrix, (&mut self.workspace, activations), out);
    }

    fn mix_experts(&mut self, x: &Buffer, scores: &Buffer, experts: &Experts, out: &mut Buffer) {
        let activations = self.activations.get_mut(&experts.needs()).expect("grouping the experts made these");
        let mixture = Mixture { x, scores, rows: &self.all_rows, experts, activations };
        mixture.run(&mut self.workspace, out);
    }

    fn qk_norm(&mut self, qkv: &mut Buffer, heads: Heads, weights: &[Vec<f32>; 2], eps: f32) {
        assert!(qkv.width == heads.qkv_width() && weights.iter().all(|weight| weight.len() == heads.dim));
        let isa = self.isa();
        self.for_each_row(qkv, |_, row| {
            for (index, head) in row.chunks_exact_mut(heads.dim).take(heads.query + heads.kv).enumerate() {
                with_simd!(isa, |simd| rows::rms_norm(simd, head, &weights[usize::from(index >= heads.query)], eps));
            }
        });
    }

    fn rope_and_store(&mut self, qkv: &mut Buffer, angles: &Buffer, kv: &mut KvCache, layer: usize) {
        let layer = kv.groups.layer(layer);
        let slots = Slots::of(&self.batch, layer, &mut self.slots);
        let Workspace { isa, ref pool, .. } = self.workspace;
        with_simd!(isa, |simd| rope::rope_and_store(simd, pool, (qkv, angles), slots, (kv, layer)));
    }

    fn rope_queries(&mut self, queries: &mut Buffer, angles: &Buffer, heads: Heads) {
        assert!(heads.query_width() <= queries.width && angles.width <= heads.dim);
        let isa = self.isa();
        self.for_each_row(queries, |row, queries| {
            let queries = &mut queries[..heads.query_width()];
            with_simd!(isa, |simd| rope::rope_queries(simd, queries, heads.dim, angles, row));
        });
    }

    fn scale_queries(&mut self, qkv: &mut Buffer, heads: Heads, scaling: QueryScaling) {
        assert!(heads.query_width() <= qkv.width);
        let isa = self.isa();
        let positions = self.positions();
        self.for_each_row(qkv, |row, qkv| {
            let factor = scaling.factor(positions[row]);
            with_simd!(isa, |simd| rows::scale(simd, &mut qkv[..heads.query_width()], factor));
        });
    }

    fn store_latent(&mut self, keys: &Buffer, angles: &Buffer, kv: &mut KvCache, layer: usize) {
        let layer = kv.groups.layer(layer);
        let slots = Slots::of(&self.batch, layer, &mut self.slots);
        let Workspace { isa, ref pool, .. } = self.workspace;
        with_simd!(isa, |simd| rope::store_latents(simd, pool, (keys, angles), slots, (kv, layer)));
    }

    fn convolve(&mut self, x: &Buffer, convolution: &Convolution<Vec<f32>>, kv: &mut KvCache, out: &mut Buffer) {
        assert_eq!(self.state_runs.len(), self.batch.sequences.len(), "`begin_states` comes first");
        let Workspace { isa, ref pool, .. } = self.workspace;
        let states = (&mut kv.states, &self.state_runs[..]);
        with_simd!(isa, |simd| convolution::convolve(simd, pool, (x, out), convolution, states));
    }

    fn recur(
        &mut self,
        qkv: &Buffer,
        gates: &Buffer,
        recurrence: &Recurrence<Vec<f32>>,
        kv: &mut KvCache,
        out: &mut Buffer,
    ) {
        assert_eq!(self.state_runs.len(), self.batch.sequences.len(), "`begin_states` comes first");
        let Workspace { isa, ref pool, ref mut scratch, .. } = self.workspace;
        let operands = recurrence::Operands { qkv, gates, out };
        let states = (&mut kv.states, &self.state_runs[..]);
        with_simd!(isa, |simd| recurrence::recur(simd, (pool, scratch), operands, recurrence, states));
    }

    fn keep_picked_rows(&mut self, live: &mut [&mut Buffer]) {
        let kept = self.batch.keep_picked_rows();
        self.all_rows.truncate(kept.len());
        self.slots.clear();
        self.state_runs.clear();
        if !self.later_image_tokens.is_empty() {
            self.later_image_tokens = kept.iter().map(|&row| self.later_image_tokens[row]).collect();
        }
        if let Some(adapters) = &mut self.adapters {
            adapters.keep_rows(self.workspace.isa, &kept);
        }
        for (to, &from) in kept.iter().enumerate().filter(|&(to, &from)| to != from) {
            for buffer in live.iter_mut() {
                buffer.copy_row(from, to);
            }
        }
    }

    fn attention(
        &mut self,
        qkv: &Buffer,
        kv: &KvCache,
        layer: usize,
        options: &AttentionOptions<Vec<f32>>,
        out: &mut Buffer,
    ) {
        let layer = kv.groups.layer(layer);
        let attention =
            Attention { sequences: &self.batch.sequences, later_tokens: &[], qkv, latent: None, kv, layer, options };
        attention.run(&mut self.workspace, out);
    }

    fn image_attention(
        &mut self,
        qkv: &Buffer,
        kv: &KvCache,
        layer: usize,
        options: &AttentionOptions<Vec<f32>>,
        out: &mut Buffer,
    ) {
        let layer = kv.groups.layer(layer);
        let later_tokens = &self.later_image_tokens;
        let attention =
            Attention { sequences: &self.batch.sequences, later_tokens, qkv, latent: None, kv, layer, options };
        attention.run(&mut self.workspace, out);
    }

    fn latent_attention(
        &mut self,
        [qkv, rope]: [&Buffer; 2],
        kv: &KvCache,
        layer: usize,
        scale: f32,
        out: &mut Buffer,
    ) {
        let layer = kv.groups.layer(layer);
        let options = &AttentionOptions::PLAIN;
        let latent = Some((rope, scale));
        let attention =
            Attention { sequences: &self.batch.sequences, later_tokens: &[], qkv, latent, kv, layer, options };
        attention.run(&mut self.workspace, out);
    }

    fn add_table_rows(&mut self, table: &Vec<f32>, indices: &[u32], out: &mut Buffer) {
        let isa = self.isa();
        let width = out.width;
        self.for_each_row(out, |row, out| {
            with_simd!(isa, |simd| rows::add(simd, &table[indices[row] as usize * width..][..width], out));
        });
    }

    fn layer_norm(&mut self, x: &Buffer, norm: &LayerNorm<Vec<f32>>, out: &mut Buffer) {
        assert!([out.width, norm.weight.len(), norm.bias.len()] == [x.width; 3]);
        let isa = self.isa();
        self.for_each_row(out, |row, out| with_simd!(isa, |simd| rows::layer_norm(simd, x.row(row), norm, out)));
    }

    fn gelu(&mut self, x: &mut Buffer, ups: Option<&Buffer>) {
        assert!(ups.is_none_or(|ups| ups.width == x.width));
        let isa = self.isa();
        self.for_each_row(x, |row, x| with_simd!(isa, |simd| rows::gelu(simd, x, ups.map(|ups| ups.row(row)))));
    }

    fn run_chain(&mut self, chain: &[RowOperation<'_, Linear, Vec<f32>>], buffers: &mut [&mut Buffer], kept: usize) {
        self.run_by_blocks(chain, buffers, kept);
    }

    fn bidirectional_attention(&mut self, qkv: &Buffer, shape: BidirectionalAttention, out: &mut Buffer) {
        let whole = |rows: Range<usize>| Part { queries: 0..rows.len(), first_output: rows.start, rows };
        let parts = Vec::from_iter(self.batch.row_ranges().map(whole));
        bidirectional::attend(&mut self.workspace, &parts, shape, (qkv, out));
    }

    fn bidirectional_attention_of_part(
        &mut self,
        qkv: &Buffer,
        shape: BidirectionalAttention,
        first_query: usize,
        len: usize,
        out: &mut Buffer,
    ) {
        let part = Part { rows: 0..len, queries: first_query..first_query + self.all_rows.len(), first_output: 0 };
        BidirectionalAttention::assert_is_part(&part.queries, len);
        bidirectional::attend(&mut self.workspace, &[part], shape, (qkv, out));
    }

    fn pool_rows(&mut self, x: &Buffer, pools: &[RowPool]) -> Result<Vec<f32>, DeviceError> {
        assert!(pools.iter().all(|pool| !pool.rows.is_empty() && pool.rows.end <= self.all_rows.len()));
        let isa = self.isa();
        let mut pooled = vec![0.0; pools.len() * x.width];
        let parts = Disjoint::new(&mut pooled);
        self.workspace.pool.run(pools.len(), 1, &|_, task| {
            // SAFETY: each pool belongs to one task.
            let out = unsafe { parts.part(task.start * x.width, x.width) };
            with_simd!(isa, |simd| rows::pool(simd, x, &pools[task.start], out));
        });
        Ok(pooled)
    }

    fn replace_select(&mut self, pick: usize, select: Select) {
        self.batch.picks[pick].select = select;
    }

    fn submit(&mut self, hidden: &Buffer, head: &Linear) {
        let picked = self.pick_all(hidden, head, None);
        self.end_step(picked);
    }

    fn submit_softcapped(&mut self, hidden: &Buffer, head: &Linear, cap: f32) {
        let picked = self.pick_all(hidden, head, Some(cap));
        self.end_step(picked);
    }

    fn submit_with_tokens(&mut self, hidden: &Buffer, head: &Linear, tokens: &Vec<f32>) {
        let picked = self.pick_all(hidden, head, None);
        self.end_step(picked.map(|picked| Picked::with_tokens(picked, tokens)));
    }

    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        self.exchange.check()?;
        match self.fault.take() {
            Some(error) => Err(error),
            None => self.submitted.pop_front().ok_or_else(DeviceError::nothing_submitted),
        }
    }

    fn read(&mut self, buffer: &Buffer) -> Result<Vec<f32>, DeviceError> {
        Ok(self.all_rows.iter().flat_map(|&row| &buffer.row(row)[..buffer.width]).copied().collect())
    }

    fn export_block(&mut self, kv: &KvCache, block: u32) -> Result<Vec<u8>, DeviceError> {
        self.export_group_block(kv, 0, block)
    }

    fn export_group_block(&mut self, kv: &KvCache, group: usize, block: u32) -> Result<Vec<u8>, DeviceError> {
        Ok(kv.export(&self.workspace.pool, group, block))
    }

    fn import_block(&mut self, kv: &mut KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        self.import_group_block(kv, 0, block, bytes)
    }

    fn import_group_block(
        &mut self,
        kv: &mut KvCache,
        group: usize,
        block: u32,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        kv.import(&self.workspace.pool, group, block, bytes)
    }

    fn export_state(&mut self, kv: &KvCache, slot: u32) -> Result<Vec<u8>, DeviceError> {
        Ok(kv.states.export(slot))
    }

    fn import_state(&mut self, kv: &mut KvCache, slot: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        kv.states.import(slot, bytes)
    }
}
