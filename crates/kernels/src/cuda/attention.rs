//! The launches that write keys and values to the pool, and that attend to them.

use bytemuck::Zeroable;
use half::bf16;

use super::driver::{ATTENTION_SHARED_BYTES, Array, Grid, Ptr};
use super::kv::{KvCache, padded_dim};
use super::plan::{TaskRows, prefill_rows};
use super::rows::by_head;
use super::{Attention, Buffer, Cuda, HEAD_SLICE, KvView, MIN_SPLIT_PAGES, PAGE, RopeAndStore, STAGE_ELEMENTS};
use crate::{AttentionOptions, Heads};

/// The query rows that a warp takes. A block has this many when it decodes.
const TILE_ROWS: usize = 16;
/// Decoding splits positions until there are this many blocks for each multiprocessor, or this many splits to merge.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
const MAX_SPLITS: usize = 64;

/// The two kernels for heads of one padded width. `Shape` in `attention.cu` describes them.
struct Kernels {
    prefill: &'static str,
    decode: &'static str,
    padded_dim: usize,
}

impl Kernels {
    fn of(heads: Heads) -> Self {
        let padded_dim = padded_dim(heads);
        let (prefill, decode) = match padded_dim {
            64 => ("attention_prefill_64", "attention_decode_64"),
            128 => ("attention_prefill_128", "attention_decode_128"),
            256 => ("attention_prefill_256", "attention_decode_256"),
            _ => ("attention_prefill_512", "attention_decode_512"),
        };
        Self { prefill, decode, padded_dim }
    }

    /// A grid of these `blocks`, each of which has this many query `rows`.
    fn grid(&self, blocks: [usize; 3], rows: usize) -> Grid {
        let slices = self.padded_dim.div_ceil(HEAD_SLICE as usize);
        let positions = (STAGE_ELEMENTS as usize / self.padded_dim).min(PAGE as usize);
        let stage_bytes = 2 * positions * (self.padded_dim + 8) * size_of::<bf16>();
        let score_bytes = if slices > 1 { slices * rows * positions * size_of::<f32>() } else { 0 };
        let shared_bytes = 2 * stage_bytes + score_bytes;
        assert!(shared_bytes <= ATTENTION_SHARED_BYTES);
        Grid(blocks, (32 * slices * rows / TILE_ROWS) as u32, shared_bytes as u32)
    }
}

fn task_rows(heads: Heads) -> TaskRows {
    TaskRows { prefill: prefill_rows(heads), decode: TILE_ROWS }
}

impl Cuda {
    pub(super) fn store(&mut self, qkv: &Buffer, angles: &Buffer, kv: &KvCache, layer: usize) {
        let layer = kv.groups.layer(layer);
        let heads = layer.layout.heads;
        assert_eq!(qkv.width, heads.qkv_width());
        let slots = self.plan(layer, task_rows(heads)).slots;
        self.rotate(qkv, angles, kv.view(layer, qkv), slots);
    }

    /// Rotates a buffer of only queries. To the kernel that is a layer with no KV heads.
    pub(super) fn rotate_queries(&mut self, queries: &Buffer, angles: &Buffer, heads: Heads) {
        assert_eq!(queries.width, heads.query_width());
        let view = KvView {
            query_heads: heads.query as u32,
            dim: heads.dim as u32,
            qkv_stride: queries.stride() as u32,
            tokens_per_block: PAGE,
            ..Zeroable::zeroed()
        };
        self.rotate(queries, angles, view, Ptr::NULL);
    }

    fn rotate(&mut self, qkv: &Buffer, angles: &Buffer, view: KvView, slots: Ptr<u32>) {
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
        self.launch("rope_and_store", by_head(self.step.rows, heads as usize), parameters);
    }

    pub(super) fn attend(
        &mut self,
        qkv: &Buffer,
        kv: &KvCache,
        layer: usize,
        options: &AttentionOptions<Array<f32>>,
        out: &Buffer,
    ) {
        let layer = kv.groups.layer(layer);
        let heads = layer.layout.heads;
        let [prefill, decode] = self.plan(layer, task_rows(heads)).tasks;
        assert!([heads.qkv_width(), heads.query_width()].contains(&qkv.width) && out.width == heads.query_width());
        assert!(options.sinks.as_ref().is_none_or(|sinks| sinks.len() >= heads.query));
        assert_ne!(options.window, Some(0), "a window must hold at least one position");
        let window = options.window.unwrap_or(usize::MAX).min(i32::MAX as usize);
        let parameters = Attention {
            kv: kv.view(layer, qkv),
            split: self.split(),
            qkv: qkv.data.ptr,
            out: out.data.ptr,
            tasks: prefill.0,
            sinks: options.sinks.as_ref().map_or(Ptr::NULL, |sinks| sinks.ptr),
            out_stride: out.stride() as u32,
            window: window as u32,
        };
        let room = BLOCKS_PER_MULTIPROCESSOR * self.gpu.multiprocessors / (decode.1 * heads.kv).max(1);
        // A window can start anywhere in a page.
        let pages = window.min(self.reserved().limits.context).div_ceil(PAGE as usize) + 1;
        let splits = room.min(pages.div_ceil(MIN_SPLIT_PAGES as usize)).clamp(1, MAX_SPLITS);
        let kernels = Kernels::of(heads);
        self.launch(kernels.prefill, kernels.grid([prefill.1, heads.kv, 1], prefill_rows(heads)), parameters);
        let parameters = Attention { tasks: decode.0, ..parameters };
        self.launch(kernels.decode, kernels.grid([decode.1, heads.kv, splits], TILE_ROWS), parameters);
    }
}
