//! The KV pool, and the launches that write and read it.

use std::ops::Range;

use bytemuck::Zeroable;
use half::bf16;

use super::driver::{ATTENTION_SHARED_BYTES, Array, Gpu, Grid, Ptr};
use super::rows::by_head;
use super::{
    ALIGN, Attention, AttentionTask, Buffer, Cuda, HEAD_SLICE, KvView, MIN_SPLIT_PAGES, NONE, PAGE, RopeAndStore,
    STAGE_ELEMENTS,
};
use crate::{AttentionOptions, DeviceError, Dtype, Heads, KvGroups, KvLayer, KvLayout, StepLimits};

const MAX_HEAD_DIM: usize = 512;
/// The query rows that a warp takes. A block has this many when it decodes.
const TILE_ROWS: usize = 16;
/// Decoding splits positions until there are this many blocks for each multiprocessor, or this many splits to merge.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
const MAX_SPLITS: usize = 64;
const _: () = assert!(PAGE as usize == KvLayout::TOKEN_GRANULE);

/// The GPU's KV pool. It is never cleared: attention reads only what was written.
pub struct KvCache {
    pub(super) data: Array<bf16>,
    pub(super) groups: KvGroups,
    /// The elements of a block, which has room for any of the groups.
    block_len: usize,
}

/// Where one step's tokens go in a pool, and the attention tasks that follow. The layers of a group share it.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// The first layer that needed it.
    layer: KvLayer,
    slots: Ptr<u32>,
    /// Tasks, and how many: for prefill, then for decoding.
    tasks: [(Ptr<AttentionTask>, usize); 2],
}

/// The two kernels for heads of one padded width. `Shape` in `attention.cu` describes them.
struct Kernels {
    prefill: &'static str,
    decode: &'static str,
    /// The query rows in a block of prefill. A block has room for the registers of eight warps.
    prefill_rows: usize,
    padded_dim: usize,
}

/// The elements that a head takes in the pool.
fn padded_dim(heads: Heads) -> usize {
    heads.dim.next_power_of_two().max(ALIGN as usize)
}

impl Kernels {
    fn of(heads: Heads) -> Self {
        let padded_dim = padded_dim(heads);
        let (prefill, decode, prefill_rows) = match padded_dim {
            64 => ("attention_prefill_64", "attention_decode_64", 64),
            128 => ("attention_prefill_128", "attention_decode_128", 64),
            256 => ("attention_prefill_256", "attention_decode_256", 64),
            _ => ("attention_prefill_512", "attention_decode_512", 32),
        };
        Self { prefill, decode, prefill_rows, padded_dim }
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

impl KvCache {
    pub(super) fn new(gpu: &Gpu, groups: &KvGroups) -> Result<Self, DeviceError> {
        for &layout in groups.layouts() {
            Self::check(layout)?;
        }
        let block_len = groups.largest(Self::block_len);
        Ok(Self { data: gpu.alloc(groups.blocks() * block_len)?, groups: groups.clone(), block_len })
    }

    fn check(layout: KvLayout) -> Result<(), DeviceError> {
        if layout.dtype != Dtype::Bf16 {
            return Err(DeviceError::Unsupported(format!("CUDA keeps KV in bf16, not {:?}", layout.dtype)));
        }
        if layout.heads.dim > MAX_HEAD_DIM {
            return Err(DeviceError::Unsupported(format!(
                "attention heads of {} elements are above CUDA's limit of {MAX_HEAD_DIM}",
                layout.heads.dim
            )));
        }
        let tokens = layout.blocks * layout.tokens_per_block;
        if u32::try_from(tokens).is_err() {
            return Err(DeviceError::Unsupported(format!("a KV pool of {tokens} tokens is above CUDA's limit of 2³²")));
        }
        Ok(())
    }

    pub(super) fn block_len(layout: KvLayout) -> usize {
        layout.layers * 2 * layout.heads.kv * layout.tokens_per_block * padded_dim(layout.heads)
    }

    /// The elements of a block.
    pub(super) fn block(&self, block: u32) -> Range<usize> {
        self.groups.block_range(block, self.block_len)
    }

    fn view(&self, layer: KvLayer, qkv: &Buffer) -> KvView {
        let KvLayout { heads, tokens_per_block, .. } = layer.layout;
        let earlier_layers = KvLayout { layers: layer.index, ..layer.layout };
        KvView {
            layer: self.data.ptr.add(Self::block_len(earlier_layers)),
            block_stride: self.block_len as u64,
            tokens_per_block: tokens_per_block as u32,
            query_heads: heads.query as u32,
            kv_heads: heads.kv as u32,
            dim: heads.dim as u32,
            padded_dim: padded_dim(heads) as u32,
            qkv_stride: qkv.stride() as u32,
        }
    }
}

impl Plan {
    /// The most that a plan for layers with these heads takes, in fixed and in variable tables.
    pub(super) fn bytes(limits: &StepLimits, heads: Heads) -> (usize, usize) {
        let tasks = limits.rows + limits.rows * heads.group() / Kernels::of(heads).prefill_rows;
        let tables = limits.sequences * (limits.context.div_ceil(PAGE as usize) + 2);
        (tasks * size_of::<AttentionTask>() + limits.rows * size_of::<u32>() + 24, tables * size_of::<u32>())
    }
}

impl Cuda {
    /// Made by the first layer of a group that needs it, since only the pool knows its layout.
    fn plan(&mut self, layer: KvLayer) -> Plan {
        if let Some(plan) = self.step.plans.iter().find(|plan| plan.layer.group == layer.group) {
            assert!(plan.layer.shares_slots_with(&layer), "the KV pools of one step must have one layout");
            return *plan;
        }
        let layout = layer.layout;
        let prefill_rows = Kernels::of(layout.heads).prefill_rows;
        let batch = &self.step.batch;
        let queue = &mut self.reserved.as_mut().expect("the step has begun").queue;
        let mut slots: Vec<u32> = batch.kv_slots(&layer).into_iter().map(|slot| slot as u32).collect();
        let mut tasks = [Vec::new(), Vec::new()];
        let mut first_token = 0;
        for sequence in &batch.sequences {
            let rows = sequence.len * layout.heads.group();
            let blocks = (sequence.start + sequence.len).div_ceil(layout.tokens_per_block);
            let table = queue.variable_table(&layer.block_table(&sequence.blocks)[..blocks]);
            // Later rows have more to read, so they start first.
            tasks[usize::from(rows <= TILE_ROWS)].extend((0..rows).step_by(prefill_rows).rev().map(|first_row| {
                AttentionTask {
                    table,
                    first_token,
                    start: sequence.start as u32,
                    first_row: first_row as u32,
                    rows: prefill_rows.min(rows - first_row) as u32,
                }
            }));
            first_token += sequence.len as u32;
        }
        if self.step.rows > slots.len() {
            // Every row of a decoding step has as many tasks, all of one kind.
            for tasks in &mut tasks {
                tasks.resize(tasks.len() / slots.len() * self.step.rows, Zeroable::zeroed());
            }
            slots.resize(self.step.rows, NONE);
        }
        let tasks = tasks.map(|tasks| (queue.fixed_table(&tasks), tasks.len()));
        *self.step.plans.push_mut(Plan { layer, slots: queue.fixed_table(&slots), tasks })
    }

    pub(super) fn store(&mut self, qkv: &Buffer, angles: &Buffer, kv: &KvCache, layer: usize) {
        let layer = kv.groups.layer(layer);
        let heads = layer.layout.heads;
        assert_eq!(qkv.width, heads.qkv_width());
        let slots = self.plan(layer).slots;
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
        let [prefill, decode] = self.plan(layer).tasks;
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
        self.launch(kernels.prefill, kernels.grid([prefill.1, heads.kv, 1], kernels.prefill_rows), parameters);
        let parameters = Attention { tasks: decode.0, ..parameters };
        self.launch(kernels.decode, kernels.grid([decode.1, heads.kv, splits], TILE_ROWS), parameters);
    }
}
