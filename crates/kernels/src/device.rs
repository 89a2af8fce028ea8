//! The seam between a model's graph and the hardware that computes it.

use crate::{Batch, Dtype, Expert, MatrixSource, Picked, Routing};

/// The fused operations of a decoder, on buffers that the device owns.
///
/// A step is [`begin`](Self::begin), any number of operations, then [`submit`](Self::submit). Each
/// operation works on one row per token of the step's batch. A device may only queue them: faults and
/// results appear at [`wait`](Self::wait), and the next step may begin before that.
///
/// Operations panic on what only a bug in the caller can cause: a buffer of the wrong shape, a token or a block that does
/// not exist, or two rows of one step that write to the same place in the KV pool.
pub trait Device: Send + 'static {
    /// What activations are rounded to between operations, and weights with them.
    const ACTIVATIONS: Dtype = Dtype::F32;
    /// Names the order of the bytes in an exported block. It must change when that does, and be no other device's.
    const KV_ORDER: &'static str;
    /// A linear layer's weights, in whatever layout the device likes.
    type Matrix: Send;
    /// A short list of constants, such as a norm's weights.
    type Vector: Send;
    /// The experts of one layer.
    type Experts: Send;
    /// Activations: `[rows, width]`.
    type Buffer: Send;
    /// The paged keys and values of every layer.
    type KvCache: Send;

    /// Names the device and its kernels, for the log.
    fn describe(&self) -> String;

    /// The least precise type that it rounds to anywhere, but for quantization and the cache. Checks allow for it.
    fn precision(&self) -> Dtype {
        Self::ACTIVATIONS
    }

    /// How many bytes the KV pool may take by default, once the weights are loaded. `None` if unknown.
    fn spare_memory(&self) -> Result<Option<usize>, DeviceError>;

    /// How many bytes of its own memory are in use. 0 for a device that uses the host's.
    fn memory_used(&self) -> Result<usize, DeviceError> {
        Ok(0)
    }

    /// How many bytes one block of such a pool takes, and so how many it is exported as.
    fn block_bytes(&self, layout: KvLayout) -> usize;

    /// Reads a matrix and packs it.
    fn load_matrix(&mut self, source: &MatrixSource<'_>) -> Result<Self::Matrix, DeviceError>;
    /// Copies constants to the device.
    fn load_vector(&mut self, values: &[f32]) -> Result<Self::Vector, DeviceError>;
    /// Groups experts, which have one shape and format and number at least `routing.top_k`.
    fn group_experts(
        &mut self,
        experts: Vec<Expert<Self::Matrix>>,
        routing: Routing,
    ) -> Result<Self::Experts, DeviceError>;
    /// Allocates activations for steps of up to `rows` tokens.
    fn alloc_buffer(&mut self, rows: usize, width: usize) -> Result<Self::Buffer, DeviceError>;
    /// Allocates the KV pool.
    fn alloc_kv(&mut self, layout: KvLayout) -> Result<Self::KvCache, DeviceError>;
    /// Allocates whatever else steps need, so that none has to. It comes before the first step.
    fn reserve(&mut self, _limits: StepLimits) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Starts a step.
    fn begin(&mut self, batch: Batch);
    /// Looks up each token's row of `table`.
    fn embed(&mut self, table: &Self::Matrix, out: &mut Self::Buffer);
    /// Writes the cosines, then the sines, of `position * frequency`, times `scale`. `out` is one head wide.
    fn rope_angles(&mut self, frequencies: &Self::Vector, scale: f32, out: &mut Self::Buffer);
    /// `out = x / sqrt(mean(x²) + eps) * weight`.
    fn rms_norm(&mut self, x: &Self::Buffer, weight: &Self::Vector, eps: f32, out: &mut Self::Buffer);
    /// `x·Wᵀ + bias`, through the matrix's gate if it has one.
    fn linear(&mut self, x: &Self::Buffer, matrix: &Self::Matrix, write: Write, out: &mut Self::Buffer);
    /// Adds to `out` the weighted outputs of the experts that each row's `scores` choose.
    fn mix_experts(&mut self, x: &Self::Buffer, scores: &Self::Buffer, experts: &Self::Experts, out: &mut Self::Buffer);
    /// [`rms_norm`](Self::rms_norm) on each query head with the first weights, and on each key head with the second.
    fn qk_norm(&mut self, qkv: &mut Self::Buffer, heads: Heads, weights: &[Self::Vector; 2], eps: f32);
    /// Rotates the queries of `qkv` in place, and writes its rotated keys and its values to the cache.
    ///
    /// A row of `qkv` is the query heads, then the key heads, then the value heads. Element `i` of a head
    /// turns with element `i + dim / 2`.
    fn rope_and_store(&mut self, qkv: &mut Self::Buffer, angles: &Self::Buffer, kv: &mut Self::KvCache, layer: usize);
    /// Says that from here on only the rows that are picked from matter. A device may drop others from the step, and
    /// from `live`, which must be every buffer that is still to be read before it is overwritten.
    fn keep_picked_rows(&mut self, _live: &mut [&mut Self::Buffer]) {}
    /// Causal attention of the queries in `qkv` over the cache, which already holds this step's tokens.
    fn attention(
        &mut self,
        qkv: &Self::Buffer,
        kv: &Self::KvCache,
        layer: usize,
        options: &AttentionOptions<Self::Vector>,
        out: &mut Self::Buffer,
    );
    /// Ends the step: computes `hidden·headᵀ` for the rows that the batch picks from, and picks.
    fn submit(&mut self, hidden: &Self::Buffer, head: &Self::Matrix);
    /// Waits for the oldest submitted step. Gives one entry per pick, or `None` where the logits were not
    /// finite, every token was banned, or the pick's own settings were out of range.
    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError>;

    /// Copies the current step's rows to the host. For checks; serving never needs it.
    fn read(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, DeviceError>;
    /// Copies out one block of every layer, as bytes that the same kind of device and layout can import.
    fn export_block(&mut self, kv: &Self::KvCache, block: u32) -> Result<Vec<u8>, DeviceError>;
    /// Overwrites one block with exported bytes.
    fn import_block(&mut self, kv: &mut Self::KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError>;
}

/// What a linear layer does with what its output buffer held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// Overwrites it.
    Replace,
    /// Adds to it: the residual connection.
    Add,
}

/// The shape of grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Query heads; a multiple of `kv`.
    pub query: usize,
    /// Key heads, and as many value heads.
    pub kv: usize,
    /// Elements in a head; even.
    pub dim: usize,
}

impl Heads {
    /// How many query heads share a KV head.
    pub fn group(self) -> usize {
        self.query / self.kv
    }

    /// The width of a fused query, key and value row.
    pub fn qkv_width(self) -> usize {
        (self.query + 2 * self.kv) * self.dim
    }
}

/// How one layer's attention departs from the plain causal kind.
pub struct AttentionOptions<V> {
    /// A token sees only this many positions, its own included. Not 0.
    pub window: Option<usize>,
    /// For each query head, a score that takes part in the softmax but has no value.
    pub sinks: Option<V>,
}

impl<V> AttentionOptions<V> {
    /// Neither a window nor sinks.
    pub const PLAIN: Self = Self { window: None, sinks: None };

    /// The positions that the token at `position` sees.
    #[inline(always)]
    pub(crate) fn visible(&self, position: usize) -> std::ops::Range<usize> {
        (position + 1).saturating_sub(self.window.unwrap_or(usize::MAX))..position + 1
    }
}

/// The bounds on every step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepLimits {
    /// Tokens, and picks.
    pub rows: usize,
    /// Sequences.
    pub sequences: usize,
    /// Positions in a sequence.
    pub context: usize,
    /// The attention heads.
    pub heads: Heads,
    /// The inputs of the output head.
    pub hidden: usize,
    /// Its outputs.
    pub vocab: usize,
}

/// The shape of a KV pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvLayout {
    /// Decoder layers.
    pub layers: usize,
    /// Attention heads in each layer.
    pub heads: Heads,
    /// Blocks in the pool.
    pub blocks: usize,
    /// Tokens in a block; a multiple of [`Self::TOKEN_GRANULE`].
    pub tokens_per_block: usize,
    /// How keys and values are stored.
    pub dtype: Dtype,
}

impl KvLayout {
    /// Kernels read keys in runs of this many, so a block holds a whole number of runs.
    pub const TOKEN_GRANULE: usize = 32;

    /// Refuses a layout that kernels cannot index: one that is empty, ragged, or so large that offsets would overflow.
    pub(crate) fn check(&self) -> Result<(), DeviceError> {
        let Self { layers, heads, blocks, tokens_per_block, .. } = *self;
        let is_well_formed = [layers, heads.query, heads.kv, heads.dim, tokens_per_block].iter().all(|&size| size > 0)
            && heads.query.is_multiple_of(heads.kv)
            && heads.dim.is_multiple_of(2)
            && tokens_per_block.is_multiple_of(Self::TOKEN_GRANULE);
        if !is_well_formed {
            return Err(DeviceError::Unsupported(format!("no KV pool can have the layout {self:?}")));
        }
        DeviceError::check_extent(&[layers, heads.kv, heads.dim, blocks, tokens_per_block])?;
        DeviceError::check_extent(&[heads.query, heads.dim])
    }

    /// Where in the pool, counted in tokens, a sequence with these `blocks` keeps `position`.
    pub(crate) fn slot(&self, blocks: &[u32], position: usize) -> usize {
        blocks[position / self.tokens_per_block] as usize * self.tokens_per_block + position % self.tokens_per_block
    }
}

/// Why a device could not do as asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DeviceError {
    /// An allocation failed.
    #[error("out of memory: could not allocate {} MiB", .0 >> 20)]
    OutOfMemory(usize),
    /// An allocation on an accelerator failed.
    #[error("out of GPU memory: {} MiB more are needed, and {} are free", wanted.div_ceil(1 << 20), free >> 20)]
    OutOfDeviceMemory {
        /// The bytes asked for.
        wanted: usize,
        /// The bytes that were free.
        free: usize,
    },
    /// The weights' source failed.
    #[error(transparent)]
    Read(#[from] std::io::Error),
    /// The device has no kernel for this shape, type or input.
    #[error("{0}")]
    Unsupported(String),
    /// The device broke, or was driven out of order.
    #[error("device fault: {0}")]
    Fault(String),
}

impl DeviceError {
    pub(crate) fn nothing_submitted() -> Self {
        Self::Fault("waited for a step that was never submitted".into())
    }

    /// Refuses an array with these dimensions if no memory could hold it. Below that bound, its size cannot overflow
    /// however a device pads it, which unchecked offsets into it rely on.
    pub(crate) fn check_extent(dimensions: &[usize]) -> Result<(), Self> {
        const MAX_ELEMENTS: u64 = 1 << 48;
        let elements = dimensions.iter().fold(1_u64, |product, &size| product.saturating_mul(size.max(1) as u64));
        if elements <= MAX_ELEMENTS {
            return Ok(());
        }
        Err(Self::OutOfMemory(usize::try_from(elements).unwrap_or(usize::MAX)))
    }

    pub(crate) fn check_block_size(expected: usize, bytes: &[u8]) -> Result<(), Self> {
        if bytes.len() == expected {
            return Ok(());
        }
        Err(Self::Unsupported(format!("a KV block here has {expected} bytes, not {}", bytes.len())))
    }
}
