//! An NVIDIA GPU, Ampere or later, as a [`Device`]. Activations, weights and KV are bf16, and sums are f32.
//!
//! Operations only note their launches, which go to one stream when the step is submitted. The first error is kept, and
//! reported by `wait`.
#![allow(unsafe_code)]

mod attention;
mod columns;
mod driver;
mod encoded;
mod experts;
mod full_load;
mod gemm;
mod matrix;
mod pick;
mod probe;
mod queue;
mod rows;
mod timings;
mod uploader;

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use half::bf16;

use self::attention::{KvCache, Plan};
pub use self::driver::Target;
use self::driver::{Array, Gpu, Grid, Ptr};
use self::experts::{Activations, Experts};
use self::gemm::Weights;
use self::matrix::Matrix;
use self::pick::Picker;
pub use self::probe::ProbeError;
use self::queue::{Queue, bucket};
pub use self::timings::GemmTime;
use self::uploader::Uploader;
use crate::{
    Activation, AttentionOptions, Batch, Device, DeviceError, Dtype, EncodedSource, Expert, Format, Heads, Input,
    KvGroups, KvLayout, MatrixSource, Operation, Picked, Quantization, QueryScaling, Router, Routing, SegmentNorm,
    StepLimits, Write,
};

/// Here the shared definitions become Rust. In `build.rs` they become C++.
macro_rules! shared {
    ($($(#[$doc:meta])* const $constant:ident: u32 = $value:expr;)*
     ---
     $($(#[$about:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $kind:ty,)* })*) => {
        $($(#[$doc])* const $constant: u32 = $value;)*
        $($(#[$about])*
        #[derive(Clone, Copy, Pod, bytemuck::Zeroable)]
        #[repr(C)]
        struct $name { $($(#[$field_doc])* $field: $kind,)* })*
    };
}
include!("shared.rs");

/// For each multiprocessor, the most outputs that a launch splits: Hopper's two narrow blocks have eight warps each.
const COUNTERS_PER_MULTIPROCESSOR: usize = 16;
/// The most that their parts take, which is two of the largest tile of a GEMM.
const PARTIALS_PER_MULTIPROCESSOR: usize = 2 * 128 * 256;

/// Which kernels a GPU runs, and how they are launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CudaOptions {
    /// Unset, the best for the GPU.
    pub target: Option<Target>,
    /// Only decoding steps of up to this many sequences replay CUDA graphs; 0 turns them off.
    pub max_graph_batch: usize,
    /// Whether Hopper's kernels may start before the last has ended: programmatic dependent launch.
    pub early_launch: bool,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self { target: None, max_graph_batch: usize::MAX, early_launch: true }
    }
}

/// The first GPU that the driver shows.
pub struct Cuda {
    gpu: Gpu,
    memory_fraction: f64,
    options: CudaOptions,
    uploader: Uploader,
    partials: Array<f32>,
    counters: Array<u32>,
    expert_activations: Option<Arc<Activations>>,
    reserved: Option<Reserved>,
    /// The heads of each group of the latest pool that has several. Each group has a plan of its own in every step.
    group_heads: Vec<Heads>,
    step: Step,
    fault: Option<DeviceError>,
    /// Called whenever the GPU has delivered results, which shows the start-up check that it has not hung.
    on_progress: fn(),
}

/// What steps need besides their buffers, so that none allocates.
struct Reserved {
    limits: StepLimits,
    queue: Queue,
    picker: Picker,
}

struct Step {
    batch: Batch,
    /// Whether each sequence has one row, and each row its own pick.
    is_decoding: bool,
    /// Whether it will run as a graph.
    has_graph: bool,
    /// With those that fill a decoding step's bucket. They do so with or without a graph, so that a graph changes no
    /// result. They write no KV, go to no expert, and are not picked from.
    rows: usize,
    live_rows: Ptr<u32>,
    tokens: Ptr<u32>,
    positions: Ptr<u32>,
    /// One for each group of layers that has run so far.
    plans: Vec<Plan>,
}

impl Step {
    fn new(batch: Batch) -> Self {
        let rows = batch.tokens.len();
        let null = Ptr::NULL;
        let is_decoding =
            rows > 0 && batch.sequences.len() == rows && batch.picks.iter().map(|pick| pick.row).eq(0..rows);
        Self {
            batch,
            is_decoding,
            has_graph: false,
            rows,
            live_rows: null,
            tokens: null,
            positions: null,
            plans: Vec::new(),
        }
    }
}

/// The GPU's activations: `[rows, padded width]`.
pub struct Buffer {
    data: Array<bf16>,
    rows: usize,
    width: usize,
}

impl Buffer {
    fn stride(&self) -> usize {
        padded(self.width)
    }

    fn row(&self, row: usize) -> Ptr<bf16> {
        self.data.ptr.add(row * self.stride())
    }
}

fn padded(width: usize) -> usize {
    width.next_multiple_of(ALIGN as usize)
}

impl Cuda {
    /// The KV pool may take `memory_fraction` of the memory that is free once all else is loaded.
    pub fn new(memory_fraction: f64) -> Result<Self, DeviceError> {
        Self::with_target(memory_fraction, None)
    }

    /// The same with these kernels, if any are given, in place of the best for the GPU.
    pub fn with_target(memory_fraction: f64, target: Option<Target>) -> Result<Self, DeviceError> {
        Self::with_options(memory_fraction, CudaOptions { target, ..CudaOptions::default() })
    }

    /// The same with every choice.
    pub fn with_options(memory_fraction: f64, options: CudaOptions) -> Result<Self, DeviceError> {
        let gpu = Gpu::open(options.target, options.early_launch)?;
        Ok(Self {
            partials: gpu.alloc(PARTIALS_PER_MULTIPROCESSOR * gpu.multiprocessors)?,
            counters: gpu.zeros(COUNTERS_PER_MULTIPROCESSOR * gpu.multiprocessors)?,
            gpu,
            memory_fraction,
            options,
            uploader: Uploader::default(),
            expert_activations: None,
            reserved: None,
            group_heads: Vec::new(),
            step: Step::new(Batch::default()),
            fault: None,
            on_progress: || {},
        })
    }

    /// Whether there is a driver, of any version, that shows a GPU, of any age.
    pub fn is_present() -> bool {
        driver::shows_gpu()
    }

    /// The kernels that it uses.
    pub fn target(&self) -> Target {
        self.gpu.target
    }

    /// Only decoding steps of up to this many sequences replay CUDA graphs; 0 turns them off. By default all do.
    #[must_use]
    pub fn with_max_graph_batch(self, max_graph_batch: usize) -> Self {
        Self { options: CudaOptions { max_graph_batch, ..self.options }, ..self }
    }

    fn reserved(&mut self) -> &mut Reserved {
        self.reserved.as_mut().expect("`reserve` comes before any step")
    }

    /// A queue with room for the tables of any step within `limits`, over a pool with groups or without.
    fn new_queue(&self, limits: &StepLimits) -> Result<Queue, DeviceError> {
        let (mut fixed, mut variable) = Picker::bytes(limits);
        // The step's tokens, its positions, which of its rows are long, and the count of its live rows.
        fixed += limits.rows * (2 * size_of::<u32>() + size_of::<u8>()) + 32;
        for &heads in std::iter::once(&limits.heads).chain(&self.group_heads) {
            let (plan_fixed, plan_variable) = Plan::bytes(limits, heads);
            fixed += plan_fixed;
            variable += plan_variable;
        }
        Queue::new(&self.gpu, fixed, variable)
    }

    fn queue(&mut self) -> &mut Queue {
        &mut self.reserved().queue
    }

    fn launch<P: Pod>(&mut self, kernel: &'static str, grid: Grid, parameters: P) {
        self.queue().launch(kernel, grid, parameters);
    }

    /// Kernels check no bounds, and a fault would spoil the context for the whole process.
    fn assert_rows(&self, buffers: &[&Buffer]) {
        let rows = self.step.rows;
        assert!(buffers.iter().all(|buffer| buffer.rows >= rows), "a buffer has fewer rows than the step's {rows}");
    }

    /// Sends what a step has so far, which leaves the rest of it no graph.
    fn flush(&mut self) -> Result<(), DeviceError> {
        self.fault.take().map_or(Ok(()), Err)?;
        self.step.has_graph = false;
        self.reserved.as_mut().map_or(Ok(()), |reserved| reserved.queue.flush(&self.gpu, None))
    }

    fn end_step(&mut self, hidden: &Buffer, head: &Matrix, softcap: Option<f32>) {
        self.assert_rows(&[hidden]);
        if self.fault.is_none() {
            self.fault = self.pick(hidden, head, softcap).err();
        }
    }

    fn split(&self) -> Split {
        Split { partials: self.partials.ptr, counters: self.counters.ptr }
    }
}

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
        format!("cuda ({}, {:?} kernels{graphs}{early_launch})", self.gpu.name, self.gpu.target)
    }

    fn supports(&self, operation: Operation) -> bool {
        use Operation::{IntegerKv, LatentAttention, Recurrence, RecurrentState, ReluSquared, SigmoidGate};
        !matches!(operation, IntegerKv | RecurrentState | Recurrence | SigmoidGate | ReluSquared | LatentAttention)
    }

    /// Both have the process's primary context, and each has a stream and graphs of its own.
    fn share(&self) -> Result<Self, DeviceError> {
        Self::with_options(self.memory_fraction, self.options)
    }

    fn spare_memory(&self) -> Result<Option<usize>, DeviceError> {
        Ok(Some((self.gpu.memory()?.0 as f64 * self.memory_fraction) as usize))
    }

    fn memory_used(&self) -> Result<usize, DeviceError> {
        self.gpu.memory().map(|(free, total)| total - free)
    }

    fn block_bytes(&self, layout: KvLayout) -> usize {
        KvCache::block_len(layout) * size_of::<bf16>()
    }

    fn load_matrix(&mut self, source: &MatrixSource<'_>) -> Result<Matrix, DeviceError> {
        // MXFP4 is never rounded again, and has kernels of its own.
        if source.quantization == Quantization::None || source.format == Format::Mxfp4 {
            return matrix::upload(&mut self.uploader, &self.gpu, source);
        }
        source.as_encoded(|source| self.load_encoded_matrix(source))
    }

    fn load_encoded_matrix(&mut self, source: &EncodedSource<'_>) -> Result<Matrix, DeviceError> {
        encoded::upload(&mut self.uploader, &self.gpu, source)
    }

    fn set_activation(&mut self, matrix: &mut Matrix, activation: Activation) -> Result<(), DeviceError> {
        *matrix.shape.gate.as_mut().expect("the matrix has a gate") = activation;
        Ok(())
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Array<f32>, DeviceError> {
        self.gpu.upload(&[values, &vec![0.0; padded(values.len()) - values.len()]].concat())
    }

    fn group_experts(&mut self, experts: Vec<Expert<Matrix>>, routing: Routing) -> Result<Experts, DeviceError> {
        Experts::new(&self.gpu, experts, routing, &mut self.expert_activations)
    }

    fn set_router(&mut self, experts: &mut Experts, router: &Router) -> Result<(), DeviceError> {
        experts.set_router(&self.gpu, router)
    }

    fn alloc_buffer(&mut self, rows: usize, width: usize) -> Result<Buffer, DeviceError> {
        DeviceError::check_extent(&[rows, width])?;
        Ok(Buffer { data: self.gpu.zeros(rows * padded(width))?, rows, width })
    }

    fn alloc_kv(&mut self, layout: KvLayout) -> Result<KvCache, DeviceError> {
        KvCache::new(&self.gpu, &KvGroups::new(vec![layout])?)
    }

    fn alloc_kv_groups(&mut self, groups: &KvGroups) -> Result<KvCache, DeviceError> {
        if let Some(integers) = groups.integers() {
            return Err(DeviceError::Unsupported(format!("CUDA keeps KV in bf16, not {integers}")));
        }
        if groups.layouts().len() > 1 {
            self.group_heads = groups.layouts().iter().map(|layout| layout.heads).collect();
            // The queue was sized before the number of groups was known.
            if let Some(limits) = self.reserved.as_ref().map(|reserved| reserved.limits) {
                self.flush()?;
                self.reserved().queue = self.new_queue(&limits)?;
            }
        }
        KvCache::new(&self.gpu, groups)
    }

    fn reserve(&mut self, limits: StepLimits) -> Result<(), DeviceError> {
        for width in [limits.hidden, limits.vocab, limits.heads.query] {
            DeviceError::check_extent(&[limits.rows, width])?;
        }
        DeviceError::check_extent(&[limits.sequences, limits.context])?;
        (self.reserved, self.uploader) = (None, Uploader::default());
        let picker = Picker::new(&self.gpu, &limits)?;
        let queue = self.new_queue(&limits)?;
        self.reserved = Some(Reserved { limits, queue, picker });
        Ok(())
    }

    fn begin(&mut self, batch: Batch) {
        batch.assert_consistent();
        self.fault = self.flush().err();
        let tokens = batch.tokens.iter().map(|input| match *input {
            Input::Token(token) => token,
            Input::Picked(index) => PICKED | index as u32,
        });
        let mut tables: [Vec<u32>; 2] = [tokens.collect(), batch.rows().map(|(_, position)| position as u32).collect()];
        let mut step = Step::new(batch);
        let limits = self.reserved().limits;
        let live = step.rows;
        assert!(live <= limits.rows && step.batch.sequences.len() <= limits.sequences);
        if step.is_decoding {
            (step.rows, step.has_graph) = (bucket(live).min(limits.rows), live <= self.options.max_graph_batch);
            for table in &mut tables {
                table.resize(step.rows, 0);
            }
        }
        let queue = self.queue();
        queue.clear_tables();
        let [tokens, positions] = tables.map(|table| queue.fixed_table(&table));
        let live_rows = queue.fixed_table(&[live as u32]);
        self.step = Step { tokens, positions, live_rows, ..step };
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

    fn rms_norm(&mut self, x: &Buffer, weight: &Array<f32>, eps: f32, out: &mut Buffer) {
        self.norm_rows(x, weight, eps, out);
    }

    fn norm_segments(&mut self, x: &mut Buffer, columns: Range<usize>, norm: &SegmentNorm<Array<f32>>) {
        self.norm_columns(x, columns, norm, None);
    }

    fn add_norm(&mut self, x: &Buffer, norm: &SegmentNorm<Array<f32>>, scale: f32, out: &mut Buffer) {
        self.norm_columns(x, 0..x.width, norm, Some((out, scale)));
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

    fn linear(&mut self, x: &Buffer, matrix: &Matrix, write: Write, out: &mut Buffer) {
        assert!(x.width == matrix.shape.inputs && out.width == matrix.shape.outputs);
        self.assert_rows(&[x, out]);
        let epilogue = if write == Write::Add { ADD_RESIDUAL } else { 0 };
        self.gemm((x.data.ptr, self.step.rows), Weights::Dense(matrix), epilogue, out.data.ptr.cast());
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

    fn submit(&mut self, hidden: &Buffer, head: &Matrix) {
        self.end_step(hidden, head, None);
    }

    fn submit_softcapped(&mut self, hidden: &Buffer, head: &Matrix, cap: f32) {
        self.end_step(hidden, head, Some(cap));
    }

    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        self.fault.take().map_or(Ok(()), Err)?;
        let picked = self.reserved.as_mut().ok_or_else(DeviceError::nothing_submitted)?.picker.wait()?;
        (self.on_progress)();
        Ok(picked)
    }

    fn read(&mut self, buffer: &Buffer) -> Result<Vec<f32>, DeviceError> {
        self.flush()?;
        let values = buffer.data.read(0, self.step.batch.tokens.len() * buffer.stride())?;
        (self.on_progress)();
        Ok(values.chunks(buffer.stride()).flat_map(|row| &row[..buffer.width]).map(|value| value.to_f32()).collect())
    }

    fn export_block(&mut self, kv: &KvCache, block: u32) -> Result<Vec<u8>, DeviceError> {
        self.flush()?;
        let block = kv.block(block);
        Ok(bytemuck::cast_slice(&kv.data.read(block.start, block.len())?).to_vec())
    }

    fn export_group_block(&mut self, kv: &KvCache, group: usize, block: u32) -> Result<Vec<u8>, DeviceError> {
        let mut bytes = self.export_block(kv, block)?;
        bytes[self.block_bytes(kv.groups.layouts()[group])..].fill(0);
        Ok(bytes)
    }

    fn import_block(&mut self, kv: &mut KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        self.flush()?;
        let block = kv.block(block);
        DeviceError::check_block_size(block.len() * size_of::<bf16>(), bytes)?;
        kv.data.write(
            block.start,
            &bytes.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes)).collect::<Vec<_>>(),
        )
    }
}
