//! The tuned CPU device.
//!
//! Results are batch-invariant: within one instruction set, a token's logits do not depend on the rest of the batch,
//! on how its prompt was chunked, or on the number of threads. `tile` and `attention` say how.
#![allow(unsafe_code)]

mod attention;
mod codes;
mod experts;
mod host;
mod kv;
mod linear;
mod matmul;
mod matrix;
mod memory;
mod mxfp4;
mod pick;
mod planes;
mod pool;
mod round;
mod simd;
mod tile;

use std::collections::VecDeque;
use std::collections::hash_map::{Entry, HashMap};
use std::num::NonZeroUsize;

use half::f16;

use self::attention::Attention;
use self::experts::{Activations, Experts, Mixture};
pub use self::host::memory_left;
use self::kv::{KvCache, Slots};
use self::linear::{Linear, Product};
use self::memory::{Arena, Buffer, Disjoint, Scratch};
use self::pool::Pool;
pub use self::simd::Isa;
use self::simd::{Simd, vectorized, with_simd};
use crate::{
    AttentionOptions, Batch, Device, DeviceError, Dtype, EncodedSource, Expert, Heads, KvGroups, KvLayout,
    MatrixSource, Operation, Picked, Routing, Write,
};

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
    /// By what a layer of experts needs.
    activations: HashMap<[usize; 3], Activations>,
    batch: Batch,
    /// `0..rows` of the current batch.
    all_rows: Vec<usize>,
    /// Where the current batch's rows go in the KV pool, for each group of layers that has asked.
    slots: Vec<Slots>,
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
            activations: HashMap::new(),
            batch: Batch::default(),
            all_rows: Vec::new(),
            slots: Vec::new(),
            last_picked: Vec::new(),
            submitted: VecDeque::new(),
            fault: None,
        })
    }

    fn pick_all(&mut self, hidden: &Buffer, head: &Linear) -> Result<Vec<Option<Picked>>, DeviceError> {
        let isa = self.isa;
        let vocab = head.outputs();
        let logits = match &mut self.logits {
            Some(logits) if logits.width == vocab => logits,
            logits => logits.insert(Buffer::new(LOGIT_ROWS, vocab)?),
        };
        let mut picked = vec![None; self.batch.picks.len()];
        for (picks, picked) in self.batch.picks.chunks(LOGIT_ROWS).zip(picked.chunks_mut(LOGIT_ROWS)) {
            let rows: Vec<usize> = picks.iter().map(|pick| pick.row).collect();
            let product =
                Product { x: hidden, rows: &rows, groups: &[(head, rows.len())], write: Write::Replace, out: logits };
            product.run(isa, &self.pool, &mut self.scratch);

            let logits = logits.share();
            let picked = Disjoint::new(picked);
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
            for row in rows {
                // SAFETY: each row belongs to one task.
                operation(row, unsafe { out.row(row) });
            }
        });
    }
}

impl Device for Cpu {
    const KV_ORDER: &'static str = "cpu-1";
    type Matrix = Linear;
    type Vector = Vec<f32>;
    type Experts = Experts;
    type Buffer = Buffer;
    type KvCache = KvCache;

    fn describe(&self) -> String {
        format!("cpu ({}, {} threads)", self.isa.name(), self.pool.threads())
    }

    fn supports(&self, operation: Operation) -> bool {
        match operation {
            Operation::KvGroups | Operation::EncodedWeights => true,
        }
    }

    fn precision(&self) -> Dtype {
        self.isa.precision()
    }

    fn spare_memory(&self) -> Result<Option<usize>, DeviceError> {
        Ok(memory_left().map(|bytes| bytes / 2))
    }

    fn block_bytes(&self, layout: KvLayout) -> usize {
        kv::block_bytes(layout)
    }

    fn load_matrix(&mut self, source: &MatrixSource<'_>) -> Result<Linear, DeviceError> {
        source.as_encoded(|source| self.load_encoded_matrix(source))
    }

    fn load_encoded_matrix(&mut self, source: &EncodedSource<'_>) -> Result<Linear, DeviceError> {
        Linear::pack(source, self.isa, &mut self.weights, &self.pool)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Vec<f32>, DeviceError> {
        Ok(values.to_vec())
    }

    fn group_experts(&mut self, experts: Vec<Expert<Linear>>, routing: Routing) -> Result<Experts, DeviceError> {
        let experts = Experts::new(experts, routing);
        if let Entry::Vacant(entry) = self.activations.entry(experts.needs()) {
            entry.insert(Activations::new(experts.needs())?);
        }
        Ok(experts)
    }

    fn alloc_buffer(&mut self, rows: usize, width: usize) -> Result<Buffer, DeviceError> {
        Buffer::new(rows, width)
    }

    fn alloc_kv(&mut self, layout: KvLayout) -> Result<KvCache, DeviceError> {
        KvCache::new(&KvGroups::new(vec![layout])?)
    }

    fn alloc_kv_groups(&mut self, groups: &KvGroups) -> Result<KvCache, DeviceError> {
        KvCache::new(groups)
    }

    fn begin(&mut self, batch: Batch) {
        batch.assert_consistent();
        self.slots.clear();
        self.all_rows.clear();
        self.all_rows.extend(0..batch.tokens.len());
        self.batch = batch;
    }

    fn embed(&mut self, table: &Linear, out: &mut Buffer) {
        let isa = self.isa;
        let tokens = &self.batch.tokens;
        let last_picked = &self.last_picked;
        self.for_each_row(out, |row, out| table.copy_row(isa, tokens[row].resolve(last_picked), out));
    }

    fn rope_angles(&mut self, frequencies: &Vec<f32>, scale: f32, out: &mut Buffer) {
        for (row, (_, position)) in self.batch.rows().enumerate() {
            let (cos, sin) = out.row_mut(row).split_at_mut(frequencies.len());
            for ((frequency, cos), sin) in frequencies.iter().zip(cos).zip(sin) {
                let angle = position as f32 * frequency;
                (*cos, *sin) = (angle.cos() * scale, angle.sin() * scale);
            }
        }
    }

    fn rms_norm(&mut self, x: &Buffer, weight: &Vec<f32>, eps: f32, out: &mut Buffer) {
        assert!(x.width == weight.len() && out.width == weight.len());
        let isa = self.isa;
        self.for_each_row(out, |row, out| {
            out.copy_from_slice(x.row(row));
            with_simd!(isa, |simd| rms_norm(simd, &mut out[..weight.len()], weight, eps));
        });
    }

    fn linear(&mut self, x: &Buffer, matrix: &Linear, write: Write, out: &mut Buffer) {
        let product = Product { x, rows: &self.all_rows, groups: &[(matrix, self.all_rows.len())], write, out };
        product.run(self.isa, &self.pool, &mut self.scratch);
    }

    fn mix_experts(&mut self, x: &Buffer, scores: &Buffer, experts: &Experts, out: &mut Buffer) {
        let activations = self.activations.get_mut(&experts.needs()).expect("grouping the experts made these");
        let mixture = Mixture { x, scores, rows: &self.all_rows, experts, activations };
        mixture.run(self.isa, &self.pool, &mut self.scratch, out);
    }

    fn qk_norm(&mut self, qkv: &mut Buffer, heads: Heads, weights: &[Vec<f32>; 2], eps: f32) {
        assert!(qkv.width == heads.qkv_width() && weights.iter().all(|weight| weight.len() == heads.dim));
        let isa = self.isa;
        self.for_each_row(qkv, |_, row| {
            for (index, head) in row.chunks_exact_mut(heads.dim).take(heads.query + heads.kv).enumerate() {
                with_simd!(isa, |simd| rms_norm(simd, head, &weights[usize::from(index >= heads.query)], eps));
            }
        });
    }

    fn rope_and_store(&mut self, qkv: &mut Buffer, angles: &Buffer, kv: &mut KvCache, layer: usize) {
        let layer = kv.groups.layer(layer);
        let slots = Slots::of(&self.batch, layer, &mut self.slots);
        with_simd!(self.isa, |simd| match layer.layout.dtype {
            Dtype::F32 => kv::rope_and_store::<_, f32>(simd, &self.pool, (qkv, angles), slots, (kv, layer)),
            _ => kv::rope_and_store::<_, f16>(simd, &self.pool, (qkv, angles), slots, (kv, layer)),
        });
    }

    fn keep_picked_rows(&mut self, live: &mut [&mut Buffer]) {
        let kept = self.batch.keep_picked_rows();
        self.all_rows.truncate(kept.len());
        self.slots.clear();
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
        let offsets = kv.pages(&layer);
        let attention = Attention { sequences: &self.batch.sequences, qkv, kv, layer, offsets, options };
        with_simd!(self.isa, |simd| match layer.layout.dtype {
            Dtype::F32 => attention.run::<_, f32>(simd, &self.pool, &mut self.scratch, out),
            _ => attention.run::<_, f16>(simd, &self.pool, &mut self.scratch, out),
        });
    }

    fn submit(&mut self, hidden: &Buffer, head: &Linear) {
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
        Ok(kv.data.as_slice()[kv.bytes_of(block)].to_vec())
    }

    fn export_group_block(&mut self, kv: &KvCache, group: usize, block: u32) -> Result<Vec<u8>, DeviceError> {
        let mut bytes = self.export_block(kv, block)?;
        kv.clear_padding(group, &mut bytes);
        Ok(bytes)
    }

    fn import_block(&mut self, kv: &mut KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError> {
        let block = kv.bytes_of(block);
        DeviceError::check_block_size(block.len(), bytes)?;
        kv.data.as_mut_slice()[block].copy_from_slice(bytes);
        Ok(())
    }
}

fn rms_norm<S: Simd>(simd: S, x: &mut [f32], weight: &[f32], eps: f32) {
    vectorized!(simd, {
        let mut squares = simd.splat(0.0);
        let vectors = x.chunks_exact(S::LANES);
        let rest: f32 = vectors.remainder().iter().map(|x| x * x).sum();
        for x in vectors {
            squares = simd.mul_add(simd.read(x), simd.read(x), squares);
        }
        let scale = 1.0 / ((simd.reduce_sum(squares) + rest) / x.len() as f32 + eps).sqrt();
        for (x, weight) in x.iter_mut().zip(weight) {
            *x = *x * scale * weight;
        }
    });
}
