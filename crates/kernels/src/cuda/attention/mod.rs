//! The launches that write keys and values to the pool, and that attend to them.

mod kernels;

use std::f32::consts::LOG2_E;
use std::mem::offset_of;

use bytemuck::Zeroable;
use half::bf16;

use self::kernels::Kernels;
use super::driver::{Array, Grid, Launch, Output, Ptr, Target};
use super::kv::{KvCache, padded_dim};
use super::plan::Decoding;
use super::rows::by_head;
use super::{Attention, Buffer, Cuda, FP8_GROUP, KvView, PAGE, ROW_THREADS, RopeAndStore};
use crate::{AttentionOptions, Heads, KvLayer};

/// The blocks that merge pieces, for each multiprocessor. That many run at once.
const MERGING_BLOCKS: usize = 8;

/// Whether the kernel can round its outputs to FP8. Each FP8 group must be in the registers of one warp: a head, a
/// slice of one, or two heads of 64.
fn can_round_outputs(heads: Heads) -> bool {
    heads.dim == padded_dim(heads) && (heads.dim >= FP8_GROUP as usize || heads.group().is_multiple_of(2))
}

impl Cuda {
    pub(super) fn store(&mut self, qkv: &Buffer, angles: &Buffer, kv: &KvCache, number: usize) {
        let layer = kv.groups.layer(number);
        assert_eq!(qkv.width, layer.layout.heads.qkv_width());
        let slots = self.kv_slots(layer);
        let kernel = if kv.groups.is_fp8() { "rope_and_store_fp8" } else { "rope_and_store" };
        self.rotate(kernel, [qkv, angles], kv.view(number, qkv), slots);
    }

    /// Rotates a buffer of only queries. To the kernel that is a layer with no KV heads.
    pub(super) fn rotate_queries(&mut self, queries: &Buffer, angles: &Buffer, heads: Heads) {
        assert!(heads.query_width() <= queries.width);
        let view = KvView {
            query_heads: heads.query as u32,
            dim: heads.dim as u32,
            qkv_stride: queries.stride() as u32,
            tokens_per_block: PAGE,
            ..Zeroable::zeroed()
        };
        self.rotate("rope_and_store", [queries, angles], view, Ptr::NULL);
    }

    fn rotate(&mut self, kernel: &'static str, [qkv, angles]: [&Buffer; 2], view: KvView, slots: Ptr<u32>) {
        assert!(angles.width <= view.dim as usize);
        let parameters = RopeAndStore {
            kv: view,
            qkv: qkv.data.ptr,
            angles: angles.data.ptr,
            slots,
            angles_stride: angles.stride() as u32,
            pairs: angles.width as u32 / 2,
        };
        let heads = view.query_heads + 2 * view.kv_heads;
        self.launch(kernel, by_head(self.step.rows, heads as usize), parameters);
    }

    /// Launches attention, and returns the parameters that its kernels share.
    pub(super) fn attend(
        &mut self,
        qkv: &Buffer,
        kv: &KvCache,
        number: usize,
        options: &AttentionOptions<Array<f32>>,
        out: &Buffer,
    ) -> Attention {
        let layer = kv.groups.layer(number);
        let heads = layer.layout.heads;
        assert!([heads.qkv_width(), heads.query_width()].contains(&qkv.width) && out.width == heads.query_width());
        assert!(options.sinks.as_ref().is_none_or(|sinks| sinks.len() >= heads.query));
        assert_ne!(options.window, Some(0), "a window must hold at least one position");
        let view = kv.view(number, qkv);
        let parameters = Attention {
            kv: view,
            qkv: qkv.data.ptr,
            out: out.data.ptr,
            partials: self.partials.ptr,
            sinks: options.sinks.as_ref().map_or(Ptr::NULL, |sinks| sinks.ptr),
            out_stride: out.stride() as u32,
            window: options.window.unwrap_or(usize::MAX).min(i32::MAX as usize) as u32,
            score_scale: LOG2_E * view.key_scale / (heads.dim as f32).sqrt(),
            ..Zeroable::zeroed()
        };
        let output = can_round_outputs(heads).then_some(Output {
            buffer: out.data.ptr,
            quantized_at: offset_of!(Attention, quantized),
            buffer_at: Some(offset_of!(Attention, out)),
            has_row_scales: false,
        });
        let kernels = Kernels::new(heads, kv.groups.is_fp8());
        let prefill = self.prefill_launch(kernels, kv, layer, parameters);
        let [decode, merge] = self.decoding_launches(kernels, layer, parameters);
        for launch in [prefill, decode, merge] {
            self.queue().push(launch.with_output(output));
        }
        parameters
    }

    /// Recomputes the step's image rows with bidirectional attention, after [`attend`](Self::attend) has given them
    /// causal attention. That repeats a small part of a prompt's work, but keeps image handling out of the kernels that
    /// every step runs.
    pub(super) fn attend_within_images(&mut self, kv: &KvCache, number: usize, parameters: Attention) {
        if self.step.images.is_empty() {
            return;
        }
        let layer = kv.groups.layer(number);
        let heads = layer.layout.heads;
        let kernel = Kernels::new(heads, kv.groups.is_fp8()).prefill();
        let (tasks, image_ends) = self.image_tasks(layer, kernel.rows);
        let parameters = Attention { tasks: tasks.ptr, image_ends, ..parameters };
        self.launch(kernel.name, kernel.grid(tasks.len * heads.kv), parameters);
    }

    fn prefill_launch(&mut self, kernels: Kernels, kv: &KvCache, layer: KvLayer, parameters: Attention) -> Launch {
        let heads = layer.layout.heads;
        let pool_rows = (kv.data.len() - kv.offset_of(layer)) / (padded_dim(heads) * size_of::<bf16>());
        // Hopper's kernel copies queries 16 bytes at a time, and TMA counts rows in 31 bits. The kernel also rounds
        // differently from decoding, and which of the two a token gets depends on how its prompt was chunked.
        let suits_hopper = heads.dim.is_multiple_of(8) && (kv.groups.is_fp8() || i32::try_from(pool_rows).is_ok());
        let is_hopper = self.gpu.target == Target::Hopper && suits_hopper && !self.options.deterministic;
        let kernel = if is_hopper { kernels.hopper_prefill() } else { kernels.prefill() };
        let tasks = self.prefill_tasks(layer, kernel.rows);
        let parameters = Attention { tasks: tasks.ptr, count: tasks.len as u32, ..parameters };
        let items = tasks.len * heads.kv;
        if !is_hopper {
            return Launch::new(kernel.name, kernel.grid(items), parameters);
        }
        let launch = Launch::new(kernel.name, kernel.grid(items.min(self.gpu.multiprocessors)), parameters);
        launch.with_tensor_map(parameters.kv.layer.cast::<bf16>(), [pool_rows, padded_dim(heads)], PAGE as usize)
    }

    fn decoding_launches(&mut self, kernels: Kernels, layer: KvLayer, parameters: Attention) -> [Launch; 2] {
        let heads = layer.layout.heads;
        let Decoding { pieces, merges } = self.decoding(layer, parameters.window);
        let parameters = Attention { pieces: pieces.ptr, merges: merges.ptr, count: merges.len as u32, ..parameters };
        let kernel = kernels.decode();
        let groups = merges.len * heads.query_width().div_ceil(FP8_GROUP as usize);
        let merging = Grid([groups.min(MERGING_BLOCKS * self.gpu.multiprocessors), 1, 1], ROW_THREADS, 0);
        [
            Launch::new(kernel.name, kernel.grid(pieces.len * heads.kv), parameters),
            Launch::new("merge_attention", merging, parameters),
        ]
    }
}
