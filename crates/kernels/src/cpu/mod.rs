//! The tuned CPU device.
//!
//! Within one instruction set, a token's logits do not depend on its company: not on the batch, the
//! chunking, or the number of threads. `tile` and `attention` say how.
#![allow(unsafe_code)]

mod attention;
mod host;
mod kv;
mod matmul;
mod matrix;
mod memory;
mod pick;
mod pool;
mod simd;
mod tile;

use std::collections::VecDeque;
use std::num::NonZeroUsize;

use half::f16;

use self::attention::Attention;
use self::kv::KvCache;
use self::matmul::Matmul;
use self::matrix::Matrix;
use self::memory::{Arena, Buffer, Disjoint, Scratch};
use self::pool::Pool;
pub use self::simd::Isa;
use self::simd::{Simd, vectorized, with_simd};
use crate::{Batch, Device, DeviceError, Dtype, KvLayout, MatrixSource, Picked, Write};

/// Logits are computed this many rows at a time, which bounds their memory however many are wanted.
const LOGIT_ROWS: usize = 48;
/// Rows that a task takes in the operations that go row by row.
const ROW_GRAIN: usize = 16;

/// The processor, as a [`Device`]. Operations run as they are called.
pub struct Cpu {
    isa: Isa,
    pool: Pool,
    weights: Arena,
    scratch: Scratch,
    logits: Option<Buffer>,
    batch: Batch,
    /// `0..rows` of the current batch.
    all_rows: Vec<usize>,
    last_picked: Vec<Option<u32>>,
    submitted: VecDeque<Vec<Option<Picked>>>,
    fault: Option<DeviceError>,
}

impl Cpu {
    /// Starts `threads - 1` workers. The thread that calls an operation is the last.
    pub fn new(isa: Isa, threads: NonZeroUsize) -> Result<Self, DeviceError> {
        let pool = Pool::new(threads.get())
            .map_err(|error| DeviceError::Fault(format!("could not start {threads} threads: {error}")))?;
        Ok(Self {
            isa,
            pool,
            weights: Arena::default(),
            scratch: Scratch::default(),
            logits: None,
            batch: Batch::default(),
            all_rows: Vec::new(),
            last_picked: Vec::new(),
            submitted: VecDeque::new(),
            fault: None,
        })
    }

    fn pick_all(&mut self, hidden: &Buffer, head: &Matrix) -> Result<Vec<Option<Picked>>, DeviceError> {
        let (isa, vocab) = (self.isa, head.shape.outputs);
        let logits = match &mut self.logits {
            Some(logits) if logits.width == vocab => logits,
            logits => logits.insert(Buffer::new(LOGIT_ROWS, vocab)?),
        };
        let mut picked = vec![None; self.batch.picks.len()];
        for (picks, picked) in self.batch.picks.chunks(LOGIT_ROWS).zip(picked.chunks_mut(LOGIT_ROWS)) {
            let rows: Vec<usize> = picks.iter().map(|pick| pick.row).collect();
            let matmul = Matmul { x: hidden, rows: &rows, matrix: head, write: Write::Replace, out: logits };
            with_simd!(isa, |simd| matmul.run(simd, &self.pool, &mut self.scratch));

            let (logits, picked) = (logits.share(), Disjoint::new(picked));
            self.pool.run(picks.len(), 1, &|_, own| {
                // SAFETY: each pick belongs to one task.
                let (logits, picked) = unsafe { (logits.row(own.start), picked.part(own.start, 1)) };
                picked[0] = with_simd!(isa, |simd| pick::pick(simd, logits, vocab, &picks[own.start]));
            });
        }
        Ok(picked)
    }

    /// Calls `operation(row, out[row])` for each row of the batch.
    fn for_each_row(&self, out: &mut Buffer, operation: impl Fn(usize, &mut [f32]) + Sync) {
        let out = out.share();
        self.pool.run(self.all_rows.len(), ROW_GRAIN, &|_, rows| {
            // SAFETY: each row belongs to one task.
            rows.for_each(|row| operation(row, unsafe { out.row(row) }));
        });
    }
}

impl Device for Cpu {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Buffer = Buffer;
    type KvCache = KvCache;

    fn describe(&self) -> String {
        format!("cpu ({}, {} threads)", self.isa.name(), self.pool.threads())
    }

    fn spare_memory(&self) -> Option<usize> {
        host::memory_left().map(|bytes| bytes / 2)
    }

    fn load_matrix(&mut self, source: &MatrixSource<'_>) -> Result<Matrix, DeviceError> {
        Matrix::pack(source, self.isa.lanes(), &mut self.weights, &self.pool)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>, DeviceError> {
        Ok(values.to_vec())
    }

    fn alloc_buffer(&mut self, rows: usize, width: usize) -> Result<Buffer, DeviceError> {
        Buffer::new(rows, width)
    }

    fn alloc_kv(&mut self, layout: KvLayout) -> Result<KvCache, DeviceError> {
        KvCache::new(layout)
    }

    fn begin(&mut self, batch: Batch) {
        assert_eq!(batch.tokens.len(), batch.sequences.iter().map(|sequence| sequence.len).sum());
        self.all_rows.clear();
        self.all_rows.extend(0..batch.tokens.len());
        self.batch = batch;
    }

    fn embed(&mut self, table: &Matrix, out: &mut Buffer) {
        let (tokens, last_picked) = (&self.batch.tokens, &self.last_picked);
        self.for_each_row(out, |row, out| table.copy_row(tokens[row].resolve(last_picked), out));
    }

    fn rope_angles(&mut self, frequencies: &Vec<f32>, out: &mut Buffer) {
        for (row, (_, position)) in self.batch.rows().enumerate() {
            let (cos, sin) = out.row_mut(row).split_at_mut(frequencies.len());
            for ((frequency, cos), sin) in frequencies.iter().zip(cos).zip(sin) {
                (*sin, *cos) = (position as f32 * frequency).sin_cos();
            }
        }
    }

    fn rms_norm(&mut self, x: &Buffer, weight: &Vec<f32>, eps: f32, out: &mut Buffer) {
        assert!(x.width == weight.len() && out.width == weight.len());
        let isa = self.isa;
        self.for_each_row(out, |row, out| with_simd!(isa, |simd| rms_norm(simd, x.row(row), weight, eps, out)));
    }

    fn linear(&mut self, x: &Buffer, matrix: &Matrix, write: Write, out: &mut Buffer) {
        let matmul = Matmul { x, rows: &self.all_rows, matrix, write, out };
        with_simd!(self.isa, |simd| matmul.run(simd, &self.pool, &mut self.scratch));
    }

    fn rope_and_store(&mut self, qkv: &mut Buffer, angles: &Buffer, kv: &mut KvCache, layer: usize) {
        let slots: Vec<usize> =
            self.batch.rows().map(|(seq, position)| kv.layout.slot(&seq.blocks, position)).collect();
        with_simd!(self.isa, |simd| match kv.layout.dtype {
            Dtype::F32 => kv::rope_and_store::<_, f32>(simd, &self.pool, (qkv, angles), &slots, (kv, layer)),
            _ => kv::rope_and_store::<_, f16>(simd, &self.pool, (qkv, angles), &slots, (kv, layer)),
        });
    }

    fn attention(&mut self, qkv: &Buffer, kv: &KvCache, layer: usize, out: &mut Buffer) {
        let attention = Attention { sequences: &self.batch.sequences, qkv, kv, layer };
        with_simd!(self.isa, |simd| match kv.layout.dtype {
            Dtype::F32 => attention.run::<_, f32>(simd, &self.pool, &mut self.scratch, out),
            _ => attention.run::<_, f16>(simd, &self.pool, &mut self.scratch, out),
        });
    }

    fn submit(&mut self, hidden: &Buffer, head: &Matrix) {
        match self.pick_all(hidden, head) {
            Ok(picked) => {
                self.last_picked = picked.iter().map(|picked| picked.as_ref().map(|picked| picked.token)).collect();
                self.submitted.push_back(picked);
            }
            Err(error) => self.fault = Some(error),
        }
    }

    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError> {
        match self.fault.take() {
            Some(error) => Err(error),
            None => self.submitted.pop_front().ok_or_else(DeviceError::nothing_submitted),
        }
    }

    fn read(&mut self, buffer: &Buffer) -> Result<Vec<f32>, DeviceError> {
        Ok(self.all_rows.iter().flat_map(|&row| &buffer.row(row)[..buffer.width]).copied().collect())
    }

    fn export_block(&mut self, kv: &KvCache, block: u32) -> Result<Vec<u8>, DeviceError> {
        Ok(kv.data.as_slice()[kv.block_bytes(block)].to_vec())
    }

    fn import_block(&mut self, kv: &mut KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        let block = kv.block_bytes(block);
        DeviceError::check_block_size(block.len(), bytes)?;
        kv.data.as_mut_slice()[block].copy_from_slice(bytes);
        Ok(())
    }
}

/// `x` is a row with its zero padding.
fn rms_norm<S: Simd>(simd: S, x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    vectorized!(simd, {
        let mut squares = simd.splat(0.0);
        for x in x.chunks_exact(S::LANES) {
            squares = simd.mul_add(simd.read(x), simd.read(x), squares);
        }
        let scale = 1.0 / (simd.reduce_sum(squares) / weight.len() as f32 + eps).sqrt();
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
            *out = x * scale * weight;
        }
    });
}
