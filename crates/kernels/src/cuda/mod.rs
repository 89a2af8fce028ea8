//! An NVIDIA GPU, Ampere or later, as a [`Device`]. Activations, weights and KV are bf16, and sums are f32.
//!
//! Operations only queue kernels, on one stream. The first error is kept, and reported by `wait`.
#![allow(unsafe_code)]

mod attention;
mod driver;
mod experts;
mod gemm;
mod matrix;
mod pick;

use std::sync::Arc;

use half::bf16;

use self::attention::{KvCache, Plan};
pub use self::driver::PTX;
use self::driver::{Array, Gpu, Grid, Ptr, Staging};
use self::experts::{Activations, Experts};
use self::gemm::Weights;
use self::matrix::Matrix;
use self::pick::Picker;
use crate::{
    AttentionOptions, Batch, Device, DeviceError, Dtype, Expert, Heads, Input, KvLayout, MatrixSource, Picked, Routing,
    StepLimits, Write,
};

/// Here the shared definitions become Rust. In `build.rs` they become C++.
macro_rules! shared {
    ($($(#[$doc:meta])* const $constant:ident: u32 = $value:expr;)*
     ---
     $($(#[$about:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $kind:ty,)* })*) => {
        $($(#[$doc])* const $constant: u32 = $value;)*
        $($(#[$about])*
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        struct $name { $($(#[$field_doc])* $field: $kind,)* })*
    };
}
include!("shared.rs");

/// A launch that splits its outputs has at most this many blocks for each multiprocessor.
const SPLIT_BLOCKS_PER_MULTIPROCESSOR: usize = 4;
/// The most that such a block leaves: 16 rows of attention at head size 128, with a maximum and a sum for each lane.
const PARTIAL_LEN: usize = 16 * 128 + 4 * 32;

/// The first GPU that the driver shows.
pub struct Cuda {
    gpu: Gpu,
    memory_fraction: f64,
    partials: Array<f32>,
    counters: Array<u32>,
    expert_activations: Option<Arc<Activations>>,
    reserved: Option<Reserved>,
    step: Step,
    fault: Option<DeviceError>,
}

/// What steps need besides their buffers, so that none allocates.
struct Reserved {
    limits: StepLimits,
    inputs: Staging,
    plan: Staging,
    picker: Picker,
}

struct Step {
    batch: Batch,
    rows: usize,
    tokens: Ptr<u32>,
    positions: Ptr<u32>,
    plan: Option<Plan>,
}

/// The GPU's activations: `[rows, padded width]`.
pub struct Buffer {
    data: Array<bf16>,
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

fn by_row(rows: usize) -> Grid {
    Grid([rows, 1, 1], ROW_THREADS, 0)
}

impl Cuda {
    /// The KV pool may take `memory_fraction` of the memory that is free once all else is loaded.
    pub fn new(memory_fraction: f64) -> Result<Self, DeviceError> {
        let gpu = Gpu::open()?;
        let split_blocks = SPLIT_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors;
        Ok(Self {
            partials: gpu.alloc(split_blocks * PARTIAL_LEN)?,
            counters: gpu.zeros(split_blocks)?,
            gpu,
            memory_fraction,
            expert_activations: None,
            reserved: None,
            step: Step { batch: Batch::default(), rows: 0, tokens: Ptr::NULL, positions: Ptr::NULL, plan: None },
            fault: None,
        })
    }

    fn queue(&mut self, operation: impl FnOnce(&mut Self) -> Result<(), DeviceError>) {
        if self.fault.is_none() {
            self.fault = operation(self).err();
        }
    }

    fn split(&self) -> Split {
        Split { partials: self.partials.ptr, counters: self.counters.ptr }
    }

    fn gather(
        &self,
        from: Ptr<bf16>,
        (indices, count): (Ptr<u32>, usize),
        stride: usize,
        to: Ptr<bf16>,
    ) -> Result<(), DeviceError> {
        let picked = self.reserved.as_ref().expect("the step has begun").picker.picked.ptr;
        self.gpu.launch("gather", by_row(count), Gather { from, indices, picked, to, stride: stride as u64 })
    }

    fn norm(&mut self, runs: usize, parameters: Norm) {
        self.queue(|cuda| cuda.gpu.launch("rms_norm", Grid([cuda.step.rows, runs, 1], ROW_THREADS, 0), parameters));
    }
}

impl Device for Cuda {
    const ACTIVATIONS: Dtype = Dtype::Bf16;
    type Matrix = Matrix;
    type Vector = Array<f32>;
    type Experts = Experts;
    type Buffer = Buffer;
    type KvCache = KvCache;

    fn describe(&self) -> String {
        format!("cuda ({})", self.gpu.name)
    }

    fn spare_memory(&self) -> Result<Option<usize>, DeviceError> {
        Ok(Some((self.gpu.free_memory()? as f64 * self.memory_fraction) as usize))
    }

    fn block_bytes(&self, layout: KvLayout) -> usize {
        KvCache::block_len(layout) * size_of::<bf16>()
    }

    fn load_matrix(&mut self, source: &MatrixSource<'_>) -> Result<Matrix, DeviceError> {
        Matrix::upload(&self.gpu, source)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Array<f32>, DeviceError> {
        // Kernels read pairs.
        self.gpu.upload(&[values, &[0.0]].concat())
    }

    fn group_experts(&mut self, experts: Vec<Expert<Matrix>>, routing: Routing) -> Result<Experts, DeviceError> {
        Experts::new(&self.gpu, experts, routing, &mut self.expert_activations)
    }

    fn alloc_buffer(&mut self, rows: usize, width: usize) -> Result<Buffer, DeviceError> {
        Ok(Buffer { data: self.gpu.zeros(rows * padded(width))?, width })
    }

    fn alloc_kv(&mut self, layout: KvLayout) -> Result<KvCache, DeviceError> {
        KvCache::new(&self.gpu, layout)
    }

    fn reserve(&mut self, limits: StepLimits) -> Result<(), DeviceError> {
        self.reserved = None;
        let inputs = Staging::new(&self.gpu, 2 * limits.rows * size_of::<u32>() + 8)?;
        let (plan, picker) = (Staging::new(&self.gpu, Plan::bytes(&limits))?, Picker::new(&self.gpu, &limits)?);
        self.reserved = Some(Reserved { limits, inputs, plan, picker });
        Ok(())
    }

    fn begin(&mut self, batch: Batch) {
        let Reserved { limits, inputs, .. } = self.reserved.as_mut().expect("`reserve` comes before any step");
        let tokens = batch.tokens.iter().map(|input| match *input {
            Input::Token(token) => token,
            Input::Picked(index) => PICKED | index as u32,
        });
        let positions: Vec<u32> = batch.rows().map(|(_, position)| position as u32).collect();
        let rows = batch.tokens.len();
        assert!(rows == positions.len() && rows <= limits.rows && batch.sequences.len() <= limits.sequences);
        let (tokens, positions) = (inputs.push(&tokens.collect::<Vec<_>>()), inputs.push(&positions));
        let sent = inputs.send();
        self.step = Step { batch, rows, tokens, positions, plan: None };
        self.queue(|_| sent);
    }

    fn embed(&mut self, table: &Matrix, out: &mut Buffer) {
        assert!(table.shape.inputs == out.width && table.shape.gate.is_none() && !table.shape.is_mxfp4);
        self.queue(|cuda| {
            cuda.gather(table.data.ptr.cast(), (cuda.step.tokens, cuda.step.rows), out.stride(), out.data.ptr)
        });
    }

    fn rope_angles(&mut self, frequencies: &Array<f32>, scale: f32, out: &mut Buffer) {
        let (positions, stride, pairs) = (self.step.positions, out.stride() as u64, out.width as u32 / 2);
        let parameters = Angles { positions, frequencies: frequencies.ptr, out: out.data.ptr, stride, pairs, scale };
        self.queue(|cuda| cuda.gpu.launch("rope_angles", by_row(cuda.step.rows), parameters));
    }

    fn rms_norm(&mut self, x: &Buffer, weight: &Array<f32>, eps: f32, out: &mut Buffer) {
        assert!(x.width == out.width && x.width + 1 == weight.len());
        let (stride, width, weight) = (x.stride() as u32, x.width as u32, weight.ptr);
        self.norm(
            1,
            Norm { x: x.data.ptr, out: out.data.ptr, weight, other_weight: weight, stride, width, first_other: 0, eps },
        );
    }

    fn linear(&mut self, x: &Buffer, matrix: &Matrix, write: Write, out: &mut Buffer) {
        assert!(x.width == matrix.shape.inputs && out.width == matrix.shape.outputs);
        let epilogue = if write == Write::Add { ADD_RESIDUAL } else { 0 };
        self.queue(|cuda| cuda.gemm(x.data.ptr, Weights::Dense(matrix, cuda.step.rows), epilogue, out.data.ptr.cast()));
    }

    fn mix_experts(&mut self, x: &Buffer, scores: &Buffer, experts: &Experts, out: &mut Buffer) {
        self.queue(|cuda| cuda.mix(x, scores, experts, out));
    }

    fn qk_norm(&mut self, qkv: &mut Buffer, heads: Heads, weights: &[Array<f32>; 2], eps: f32) {
        assert_eq!(qkv.width, heads.qkv_width());
        let (x, [weight, other_weight]) = (qkv.data.ptr, weights.each_ref().map(|weight| weight.ptr));
        let (stride, width, first_other) = (qkv.stride() as u32, heads.dim as u32, heads.query as u32);
        self.norm(heads.query + heads.kv, Norm { x, out: x, weight, other_weight, stride, width, first_other, eps });
    }

    fn rope_and_store(&mut self, qkv: &mut Buffer, angles: &Buffer, kv: &mut KvCache, layer: usize) {
        self.queue(|cuda| cuda.store(qkv, angles, kv, layer));
    }

    fn attention(
        &mut self,
        qkv: &Buffer,
        kv: &KvCache,
        layer: usize,
        options: &AttentionOptions<Array<f32>>,
        out: &mut Buffer,
    ) {
        self.queue(|cuda| cuda.attend(qkv, kv, layer, options, out));
    }

    fn submit(&mut self, hidden: &Buffer, head: &Matrix) {
        self.queue(|cuda| cuda.pick(hidden, head));
    }

    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        self.fault.take().map_or(Ok(()), Err)?;
        self.reserved.as_mut().ok_or_else(DeviceError::nothing_submitted)?.picker.wait()
    }

    fn read(&mut self, buffer: &Buffer) -> Result<Vec<f32>, DeviceError> {
        self.fault.take().map_or(Ok(()), Err)?;
        let values = buffer.data.read(0, self.step.rows * buffer.stride())?;
        Ok(values.chunks(buffer.stride()).flat_map(|row| &row[..buffer.width]).map(|value| value.to_f32()).collect())
    }

    fn export_block(&mut self, kv: &KvCache, block: u32) -> Result<Vec<u8>, DeviceError> {
        let (first, len) = kv.block(block);
        Ok(bytemuck::cast_slice(&kv.data.read(first, len)?).to_vec())
    }

    fn import_block(&mut self, kv: &mut KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        let (first, len) = kv.block(block);
        DeviceError::check_block_size(len * size_of::<bf16>(), bytes)?;
        kv.data.write(first, &bytes.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes)).collect::<Vec<_>>())
    }
}
