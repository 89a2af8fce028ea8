//! An NVIDIA GPU, Ampere or later, as a [`Device`](crate::Device). Activations are bf16, and so are weights and KV that are not quantized. Sums and recurrent
//! states are f32.
//!
//! Operations only record their launches, which go to one stream when the step is submitted. The first error is kept,
//! and reported by `wait`.
#![allow(unsafe_code)]

mod adapters;
mod attention;
mod buffer;
mod by_head;
mod columns;
mod copies;
mod device;
mod driver;
mod encoded;
mod encoder;
mod experts;
mod fp8_rows;
mod full_load;
mod gemm;
mod kv;
mod latent;
mod latent_pieces;
mod matrix;
mod packed;
mod part_reader;
mod pick;
mod pieces;
mod plan;
mod probe;
mod queue;
mod ranks;
mod recurrent;
mod rows;
mod states;
mod step;
mod timings;
mod transfer;
mod uploader;
mod vision;

use std::sync::Arc;

use bytemuck::Pod;
use half::bf16;

use self::adapters::Adapters;
use self::buffer::Buffer;
pub use self::driver::Target;
use self::driver::{Array, Gpu, Grid, Ptr};
use self::experts::Activations;
use self::fp8_rows::Fp8Scratch;
pub use self::gemm::TileTable;
use self::gemm::Tilings;
use self::pick::Picker;
pub use self::probe::ProbeError;
use self::queue::Queue;
use self::ranks::RankBuffers;
use self::step::Step;
use self::timings::Specimen;
pub use self::timings::{GemmTime, TimedWeights};
use self::transfer::Staging;
use self::uploader::Uploader;
use crate::exchange::Exchange;
use crate::{Batch, DeviceError, Heads, StepLimits};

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

/// The split counters per multiprocessor, which bound how many outputs a launch can split. Hopper's two narrow blocks
/// have eight warps each.
const COUNTERS_PER_MULTIPROCESSOR: usize = 16;
/// The room per multiprocessor for the partial sums of split outputs: two of the largest GEMM tile.
const PARTIALS_PER_MULTIPROCESSOR: usize = 2 * 128 * 256;

/// Which kernels a GPU runs, and how they are launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CudaOptions {
    /// Unset, the best for the GPU.
    pub target: Option<Target>,
    /// Only steps of up to this many sequences replay CUDA graphs; 0 turns them off.
    pub max_graph_batch: usize,
    /// Whether Hopper's kernels may start before the last has ended: programmatic dependent launch.
    pub early_launch: bool,
    /// Whether a token's logits must be the same whatever else is in its batch. No sum is then split, which is slower.
    pub deterministic: bool,
}

impl Default for CudaOptions {
    fn default() -> Self {
        Self { target: None, max_graph_batch: usize::MAX, early_launch: true, deterministic: false }
    }
}

/// A GPU. It is the first that the driver shows, unless it is one of [several ranks](Self::for_ranks).
pub struct Cuda {
    gpu: Gpu,
    /// The exchange through which the ranks' threads agree on which CUDA graphs to use.
    votes: Exchange<u32>,
    memory_fraction: f64,
    options: CudaOptions,
    uploader: Uploader,
    staging: Staging,
    partials: Array<f32>,
    counters: Array<u32>,
    expert_activations: Option<Arc<Activations>>,
    fp8_scratch: Fp8Scratch,
    reorder_scratch: gemm::ReorderScratch,
    tilings: Tilings,
    adapters: Option<Adapters>,
    /// If set, a copy of each distinct layer that loads is kept here, to be tuned.
    specimens: Option<Vec<Specimen>>,
    reserved: Option<Reserved>,
    /// The heads of each layer group, from the most recently allocated pool that has several groups. Each group has its
    /// own plan in every step.
    group_heads: Vec<Heads>,
    step: Step,
    fault: Option<DeviceError>,
    /// Called whenever the GPU has delivered results, which shows the start-up check that it has not hung.
    on_progress: fn(),
}

/// Everything that steps need besides their buffers, allocated up front so that no step allocates.
struct Reserved {
    limits: StepLimits,
    queue: Queue,
    picker: Picker,
    rank_buffers: RankBuffers,
}

fn padded(width: usize) -> usize {
    width.next_multiple_of(ALIGN as usize)
}

impl Cuda {
    /// The KV pool may take `memory_fraction` of the memory that is free once all else is loaded.
    pub fn new(memory_fraction: f64) -> Result<Self, DeviceError> {
        Self::with_target(memory_fraction, None)
    }

    /// Like `new`, but uses the `target` kernels, if given, instead of the best for the GPU.
    pub fn with_target(memory_fraction: f64, target: Option<Target>) -> Result<Self, DeviceError> {
        Self::with_options(memory_fraction, CudaOptions { target, ..CudaOptions::default() })
    }

    /// Like `new`, with every option given.
    pub fn with_options(memory_fraction: f64, options: CudaOptions) -> Result<Self, DeviceError> {
        Self::open(0, memory_fraction, options)
    }

    fn open(ordinal: usize, memory_fraction: f64, options: CudaOptions) -> Result<Self, DeviceError> {
        let gpu = Gpu::open(ordinal, options.target, options.early_launch)?;
        Ok(Self {
            partials: gpu.alloc(PARTIALS_PER_MULTIPROCESSOR * gpu.multiprocessors)?,
            counters: gpu.zeros(COUNTERS_PER_MULTIPROCESSOR * gpu.multiprocessors)?,
            gpu,
            votes: Exchange::default(),
            memory_fraction,
            options,
            uploader: Uploader::default(),
            staging: Staging::default(),
            expert_activations: None,
            fp8_scratch: Fp8Scratch::default(),
            reorder_scratch: gemm::ReorderScratch::default(),
            tilings: Tilings::default(),
            adapters: None,
            specimens: None,
            reserved: None,
            group_heads: Vec::new(),
            step: Step::new(Batch::default()),
            fault: None,
            on_progress: || {},
        })
    }

    /// Whether a driver of any version reports a GPU, even one too old to use.
    pub fn is_present() -> bool {
        driver::shows_gpu()
    }

    /// The bytes that the GPU has free.
    pub fn free_memory(&self) -> Result<usize, DeviceError> {
        Ok(self.gpu.memory()?.0)
    }

    /// The kernels that it uses.
    pub fn target(&self) -> Target {
        self.gpu.target
    }

    /// Only steps of up to this many sequences replay CUDA graphs; 0 turns them off. By default all do.
    #[must_use]
    pub fn with_max_graph_batch(self, max_graph_batch: usize) -> Self {
        Self { options: CudaOptions { max_graph_batch, ..self.options }, ..self }
    }

    /// Takes the tile shapes of Hopper's GEMMs from this table, as far as it has them.
    #[must_use]
    pub fn with_tile_table(self, table: TileTable) -> Self {
        Self { tilings: Tilings::new(table), ..self }
    }

    /// The card's name, and how many multiprocessors it has. A [`TileTable`] suits only cards that agree in both.
    pub fn card(&self) -> (&str, usize) {
        (&self.gpu.name, self.gpu.multiprocessors)
    }

    fn reserved(&mut self) -> &mut Reserved {
        self.reserved.as_mut().expect("`reserve` comes before any step")
    }

    fn queue(&mut self) -> &mut Queue {
        &mut self.reserved().queue
    }

    fn launch<P: Pod>(&mut self, kernel: &'static str, grid: Grid, parameters: P) {
        self.queue().launch(kernel, grid, parameters);
    }

    fn split(&self) -> Split {
        Split { partials: self.partials.ptr, counters: self.counters.ptr }
    }
}
