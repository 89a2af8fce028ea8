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
/// The most that those blocks leave. The largest GEMM has only two, but their tiles outweigh any other kernel's four.
const PARTIALS_PER_MULTIPROCESSOR: usize = 2 * 128 * 128;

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

/// A block for each row, with a thread for each eight of its elements.
fn by_eights(rows: usize, width: usize) -> Grid {
    Grid([rows, 1, 1], (width.div_ceil(8).next_multiple_of(32) as u32).min(MAX_THREADS), 0)
}

/// A warp for each head of each row.
fn by_head(rows: usize, heads: usize) -> Grid {
    Grid([rows, heads.div_ceil(ROW_THREADS as usize / 32), 1], ROW_THREADS, 0)
}

impl Cuda {
    /// The KV pool may take `memory_fraction` of the memory that is free once all else is loaded.
    pub fn new(memory_fraction: f64) -> Result<Self, DeviceError> {
        let gpu = Gpu::open()?;
        Ok(Self {
            partials: gpu.alloc(PARTIALS_PER_MULTIPROCESSOR * gpu.multiprocessors)?,
            counters: gpu.zeros(SPLIT_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors)?,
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
        self.gpu.launch("gather", by_eights(count, stride), Gather { from, indices, picked, to, stride: stride as u64 })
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
        Ok(Some((self.gpu.memory()?.0 as f64 * self.memory_fraction) as usize))
    }

    fn memory_used(&self) -> Result<usize, DeviceError> {
        self.gpu.memory().map(|(free, total)| total - free)
    }

    fn block_bytes(&self, layout: KvLayout) -> usize {
        KvCache::block_len(layout) * size_of::<bf16>()
    }

    fn load_matrix(&mut self, source: &MatrixSource<'_>) -> Result<Matrix, DeviceError> {
        Matrix::upload(&self.gpu, source)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Array<f32>, DeviceError> {
        self.gpu.upload(&[values, &vec![0.0; padded(values.len()) - values.len()]].concat())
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
        assert!(x.width == out.width && x.stride() == weight.len());
        let (stride, width) = (x.stride() as u64, x.width as u32);
        let parameters = Norm { x: x.data.ptr, out: out.data.ptr, weight: weight.ptr, stride, width, eps };
        self.queue(|cuda| cuda.gpu.launch("rms_norm", by_eights(cuda.step.rows, x.width), parameters));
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
        let parameters = HeadNorm {
            qkv: qkv.data.ptr,
            query_weight: weights[0].ptr,
            key_weight: weights[1].ptr,
            stride: qkv.stride() as u64,
            query_heads: heads.query as u32,
            heads: (heads.query + heads.kv) as u32,
            dim: heads.dim as u32,
            eps,
        };
        self.queue(|cuda| cuda.gpu.launch("qk_norm", by_head(cuda.step.rows, heads.query + heads.kv), parameters));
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
