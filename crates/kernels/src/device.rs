//! The seam between a model's graph and the hardware that computes it.

use std::ops::Range;
use std::time::Duration;

use crate::{
    Abort, Activation, AdapterLimits, AttentionOptions, Batch, BidirectionalAttention, Convolution, DeviceError, Dtype,
    EncodedSource, Expert, GatedNorm, Heads, KvEntry, KvGroups, KvLayout, KvScales, LayerNorm, LowRankUpdate,
    MatrixSource, Operation, Picked, QueryScaling, Recurrence, Rounding, Router, Routing, RowCopy, RowOperation,
    RowPool, SegmentNorm, Select, StateLayout, StateUpdate, StepLimits, Write,
};

/// The fused operations of a decoder, on buffers that the device owns.
///
/// A step is [`begin`](Self::begin), any number of operations, then [`submit`](Self::submit). Each
/// operation works on one row per token of the step's batch. A device may only queue them: faults and
/// results appear at [`wait`](Self::wait), and the next step may begin before that.
///
/// Operations panic on what only a bug in the caller can cause: a buffer of the wrong shape, a token or a block that does
/// not exist, or two rows of one step that write to the same place in the KV pool.
///
/// The required methods are enough to run most models, and no required method will be added. Each later operation has
/// a default, and is used only if [`supports`](Self::supports) says that the device has it.
pub trait Device: Send + 'static {
    /// What activations are rounded to between operations, and weights with them.
    const ACTIVATIONS: Dtype = Dtype::F32;
    /// Identifies the byte layout of an exported block or state. It must change whenever the layout does, and must
    /// differ from every other device's.
    const KV_ORDER: &'static str;
    /// A linear layer's weights, in whatever layout the device likes.
    type Matrix: Send;
    /// A short list of constants, such as a norm's weights.
    type Vector: Send;
    /// The experts of one layer.
    type Experts: Send;
    /// Activations: `[rows, width]`.
    type Buffer: Send;
    /// The paged keys and values of every layer, and any recurrent states.
    type KvCache: Send;

    /// Names the device and its kernels, for the log.
    fn describe(&self) -> String;

    /// Describes everything that affects the bits of the device's results, and ideally nothing else. KV that is cached
    /// on disk is reused only under the same description.
    fn describe_arithmetic(&self) -> String {
        self.describe()
    }

    /// Whether it implements an optional operation. A model that cannot do without one is refused before it loads.
    fn supports(&self, _operation: Operation) -> bool {
        false
    }

    /// The least precise type that the device rounds to anywhere, apart from quantization and the KV cache. Checks set
    /// their tolerances by it.
    fn precision(&self) -> Dtype {
        Self::ACTIVATIONS
    }

    /// Any further rounding that the device's linear layers apply to their operands. Checks make the reference do the
    /// same.
    fn rounding(&self) -> Rounding {
        Rounding::default()
    }

    /// Another device on the same hardware, with steps of its own, for a second model. This is [`Operation::Share`].
    fn share(&self) -> Result<Self, DeviceError>
    where
        Self: Sized,
    {
        Err(Operation::Share.missing_from(&self.describe()))
    }

    /// Makes these devices the [ranks](crate::Rank) of one model, in this order, or fails within about `timeout`. From then on each needs a thread
    /// of its own, and all must be given the same steps. This is [`Operation::Collectives`].
    fn connect(ranks: &mut [Self], _timeout: Duration) -> Result<Abort, DeviceError>
    where
        Self: Sized,
    {
        Err(Operation::Collectives.missing_from(&ranks[0].describe()))
    }

    /// Tells the device that the current thread will drive it from now on, as one of several ranks.
    fn bind_to_thread(&self) {}

    /// How many bytes the KV pool may take by default, once the weights are loaded. `None` if unknown.
    fn spare_memory(&self) -> Result<Option<usize>, DeviceError>;

    /// How many bytes of its own memory are in use. 0 for a device that uses the host's.
    fn memory_used(&self) -> Result<usize, DeviceError> {
        Ok(0)
    }

    /// How many bytes one block of such a pool takes, and so how many it is exported as.
    fn block_bytes(&self, layout: KvLayout) -> usize;

    /// The memory of one block of a pool of groups. A device that takes pools of integers or of latents must allow for those.
    fn group_block_bytes(&self, groups: &KvGroups) -> usize {
        groups.largest(|layout| self.block_bytes(layout))
    }

    /// Reads a matrix and packs it.
    fn load_matrix(&mut self, source: &MatrixSource<'_>) -> Result<Self::Matrix, DeviceError>;
    /// Like `load_matrix`, for a matrix of a quantized checkpoint. The device must keep it as small as it is stored,
    /// and must not change its values. This is [`Operation::EncodedWeights`].
    fn load_encoded_matrix(&mut self, _source: &EncodedSource<'_>) -> Result<Self::Matrix, DeviceError> {
        Err(Operation::EncodedWeights.missing_from(&self.describe()))
    }
    /// Reads `heads` matrices of one shape, one after another, for [`linear_by_head`](Self::linear_by_head). They are plain
    /// floats, with no bias and no gate. This is [`Operation::LatentAttention`].
    fn load_head_matrix(&mut self, _source: &MatrixSource<'_>, _heads: usize) -> Result<Self::Matrix, DeviceError> {
        Err(Operation::LatentAttention.missing_from(&self.describe()))
    }
    /// Replaces the activation of a matrix that was loaded with a gate. This is [`Operation::GeGlu`].
    fn set_activation(&mut self, _matrix: &mut Self::Matrix, _activation: Activation) -> Result<(), DeviceError> {
        Err(Operation::GeGlu.missing_from(&self.describe()))
    }
    /// Copies constants to the device.
    fn load_vector(&mut self, values: &[f32]) -> Result<Self::Vector, DeviceError>;
    /// Groups experts, which have one shape and format and number at least `routing.top_k`. The format may differ
    /// between matrices that all came from [`load_encoded_matrix`](Self::load_encoded_matrix).
    fn group_experts(
        &mut self,
        experts: Vec<Expert<Self::Matrix>>,
        routing: Routing,
    ) -> Result<Self::Experts, DeviceError>;
    /// Like `group_experts`, for a rank that has only the experts from `first` on, out of `count`. A row is routed
    /// among all the experts, and those on other ranks add nothing. This is [`Operation::Collectives`].
    fn group_expert_share(
        &mut self,
        _experts: Vec<Expert<Self::Matrix>>,
        _first: usize,
        _count: usize,
        _routing: Routing,
    ) -> Result<Self::Experts, DeviceError> {
        Err(Operation::Collectives.missing_from(&self.describe()))
    }
    /// Says that a matrix has only [this rank's rows](crate::Rank::table_rows) of a table of this many tokens. Embedding and picking with it
    /// then give every rank what the whole table would. This is [`Operation::Collectives`].
    fn set_table_share(&mut self, _table: &mut Self::Matrix, _tokens: usize) -> Result<(), DeviceError> {
        Err(Operation::Collectives.missing_from(&self.describe()))
    }
    /// Changes how grouped experts are chosen and weighed. This is [`Operation::Router`].
    fn set_router(&mut self, _experts: &mut Self::Experts, _router: &Router) -> Result<(), DeviceError> {
        Err(Operation::Router.missing_from(&self.describe()))
    }
    /// Puts [`relu_squared`](Self::relu_squared) between the two layers of each expert, whose first layer has no gate. This is
    /// [`Operation::ReluSquared`].
    fn set_relu_squared(&mut self, _experts: &mut Self::Experts) -> Result<(), DeviceError> {
        Err(Operation::ReluSquared.missing_from(&self.describe()))
    }
    /// Allocates activations for steps of up to `rows` tokens.
    fn alloc_buffer(&mut self, rows: usize, width: usize) -> Result<Self::Buffer, DeviceError>;
    /// Allocates the KV pool.
    fn alloc_kv(&mut self, layout: KvLayout) -> Result<Self::KvCache, DeviceError>;
    /// Allocates a KV pool whose layers are in groups. This is [`Operation::KvGroups`].
    fn alloc_kv_groups(&mut self, _groups: &KvGroups) -> Result<Self::KvCache, DeviceError> {
        Err(Operation::KvGroups.missing_from(&self.describe()))
    }
    /// Sets the scales of one layer of a pool in [FP8](KvGroups::with_fp8), which begin as 1. They must not change once the
    /// layer holds anything. This is [`Operation::Fp8Kv`].
    fn set_kv_scales(&mut self, _kv: &mut Self::KvCache, _layer: usize, _scales: KvScales) {
        Operation::Fp8Kv.was_not_checked(&self.describe())
    }
    /// Adds a pool of recurrent states to a KV pool. This is [`Operation::RecurrentState`].
    fn alloc_states(&mut self, _kv: &mut Self::KvCache, _layout: StateLayout) -> Result<(), DeviceError> {
        Err(Operation::RecurrentState.missing_from(&self.describe()))
    }
    /// Allocates everything else that steps need, so that no step has to allocate. Call it before the first step.
    fn reserve(&mut self, _limits: StepLimits) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Prepares for LoRA adapters. It comes once, after [`reserve`](Self::reserve). From then on,
    /// [`spare_memory`](Self::spare_memory) leaves room for them. This is [`Operation::Adapters`].
    fn reserve_adapters(&mut self, _limits: &AdapterLimits) -> Result<(), DeviceError> {
        Err(Operation::Adapters.missing_from(&self.describe()))
    }
    /// Replaces the adapter in a slot. `update_of` gives what the new one does to each of the [`AdapterLimits::layers`]. Steps that have been
    /// submitted keep the old one, and a failure leaves the slot empty. This is [`Operation::Adapters`].
    fn load_adapter(
        &mut self,
        _slot: usize,
        _update_of: &dyn Fn(usize) -> Option<LowRankUpdate>,
    ) -> Result<(), DeviceError> {
        Err(Operation::Adapters.missing_from(&self.describe()))
    }

    /// Starts a step.
    fn begin(&mut self, batch: Batch);
    /// Says where each sequence of the step finds its recurrent state, and where it saves it. This comes once, before the step's
    /// first recurrent operation. None of those comes after [`keep_picked_rows`](Self::keep_picked_rows). This is
    /// [`Operation::RecurrentState`].
    fn begin_states(&mut self, _kv: &Self::KvCache, _updates: &[StateUpdate]) {
        Operation::RecurrentState.was_not_checked(&self.describe())
    }
    /// Gives the slot of each sequence's adapter, if it has one. A step has at most one such call, and without it has no adapters. This is
    /// [`Operation::Adapters`].
    fn begin_adapters(&mut self, _slots: &[Option<usize>]) {
        Operation::Adapters.was_not_checked(&self.describe())
    }
    /// Says which runs of the step's rows are the tokens of one image, for [`image_attention`](Self::image_attention). Each run is within
    /// one sequence. This is [`Operation::Vision`].
    fn begin_images(&mut self, _images: &[Range<usize>]) {
        Operation::Vision.was_not_checked(&self.describe())
    }
    /// Looks up each token's row of `table`.
    fn embed(&mut self, table: &Self::Matrix, out: &mut Self::Buffer);
    /// Writes the cosines, then the sines, of `position * frequency`, times `scale`. `out` is one head wide.
    fn rope_angles(&mut self, frequencies: &Self::Vector, scale: f32, out: &mut Self::Buffer);
    /// Like `rope_angles`, but uses the second of the `frequencies` for each sequence that `is_long`, and the first for
    /// the others. A step has at most one such call. This is [`Operation::LongRope`].
    fn long_rope_angles(
        &mut self,
        _frequencies: [&Self::Vector; 2],
        _is_long: &[bool],
        _scale: f32,
        _out: &mut Self::Buffer,
    ) {
        Operation::LongRope.was_not_checked(&self.describe())
    }
    /// The same as [`rope_angles`](Self::rope_angles) where each row has a position on each of three axes, as in M-RoPE. Frequency `i` goes
    /// with the axis whose number is `axes[i]`. A step has at most one such call. This is [`Operation::Vision`].
    fn axial_rope_angles(
        &mut self,
        _frequencies: &Self::Vector,
        _axes: &Self::Vector,
        _positions: &[[u32; 3]],
        _scale: f32,
        _out: &mut Self::Buffer,
    ) {
        Operation::Vision.was_not_checked(&self.describe())
    }
    /// Copies whole rows from the host to those of `out` from `first_row` on. This is [`Operation::Vision`].
    fn write_rows(&mut self, _values: &[f32], _first_row: usize, _out: &mut Self::Buffer) {
        Operation::Vision.was_not_checked(&self.describe())
    }
    /// Copies rows between buffers, whatever rows the step has. This is [`Operation::Vision`].
    fn copy_rows(&mut self, _x: &Self::Buffer, _copy: RowCopy, _out: &mut Self::Buffer) {
        Operation::Vision.was_not_checked(&self.describe())
    }
    /// The same as [`copy_columns`](Self::copy_columns), with each number clamped to `[least, greatest]`. This is [`Operation::Vision`].
    fn clamp(&mut self, _x: &Self::Buffer, _bounds: [f32; 2], _first_column: usize, _out: &mut Self::Buffer) {
        Operation::Vision.was_not_checked(&self.describe())
    }
    /// `x = gelu(x)`, in the approximation with `tanh`. This is [`Operation::Vision`].
    fn gelu_tanh(&mut self, _x: &mut Self::Buffer) {
        Operation::Vision.was_not_checked(&self.describe())
    }
    /// `out = x / sqrt(mean(x²) + eps) * weight`.
    fn rms_norm(&mut self, x: &Self::Buffer, weight: &Self::Vector, eps: f32, out: &mut Self::Buffer);
    /// Normalizes these `columns` in place. They are a whole number of segments. This is [`Operation::SegmentNorms`].
    fn norm_segments(&mut self, _x: &mut Self::Buffer, _columns: Range<usize>, _norm: &SegmentNorm<Self::Vector>) {
        Operation::SegmentNorms.was_not_checked(&self.describe())
    }
    /// `out = (out + norm(x)) * scale`. A row is a whole number of segments. This is [`Operation::SegmentNorms`].
    fn add_norm(&mut self, _x: &Self::Buffer, _norm: &SegmentNorm<Self::Vector>, _scale: f32, _out: &mut Self::Buffer) {
        Operation::SegmentNorms.was_not_checked(&self.describe())
    }
    /// Replaces `x` with its sum over all the ranks. Each gets the same bits. This is [`Operation::Collectives`].
    fn all_reduce(&mut self, _x: &mut Self::Buffer) {
        Operation::Collectives.was_not_checked(&self.describe())
    }
    /// Normalizes these `columns` in place, which are this rank's part of a segment that is spread over a run of this many `ranks`. The mean of
    /// the squares is taken over that run. This is [`Operation::Collectives`].
    fn norm_across_ranks(
        &mut self,
        _x: &mut Self::Buffer,
        _columns: Range<usize>,
        _norm: &SegmentNorm<Self::Vector>,
        _ranks: usize,
    ) {
        Operation::Collectives.was_not_checked(&self.describe())
    }
    /// `x *= factor`. This is [`Operation::Elementwise`].
    fn scale(&mut self, _x: &mut Self::Buffer, _factor: f32) {
        Operation::Elementwise.was_not_checked(&self.describe())
    }
    /// `x = 0`, even where it was not finite. This is [`Operation::Elementwise`].
    fn clear(&mut self, _x: &mut Self::Buffer) {
        Operation::Elementwise.was_not_checked(&self.describe())
    }
    /// `gates[i] = activation(gates[i], ups[first_up + i])`, for a gate whose two inputs do not come from one matrix.
    /// This is [`Operation::Elementwise`].
    fn apply_gate(
        &mut self,
        _gates: &mut Self::Buffer,
        _activation: Activation,
        _ups: &Self::Buffer,
        _first_up: usize,
    ) {
        Operation::Elementwise.was_not_checked(&self.describe())
    }
    /// `out[i] = x[rows[i]]`, for each row `i` of the step. `x` may hold the rows of an earlier step. A step has at most one such
    /// call. This is [`Operation::DraftHead`].
    fn gather_rows(&mut self, _x: &Self::Buffer, _rows: &[usize], _out: &mut Self::Buffer) {
        Operation::DraftHead.was_not_checked(&self.describe())
    }
    /// Copies `x` to the columns of `out` from `first_column` on, and leaves its other columns as they are. This is
    /// [`Operation::DraftHead`].
    fn copy_columns(&mut self, _x: &Self::Buffer, _first_column: usize, _out: &mut Self::Buffer) {
        Operation::DraftHead.was_not_checked(&self.describe())
    }
    /// `x *= sigmoid(gates)`. Each gate scales `x.width / gates.width` neighbouring columns. This is [`Operation::SigmoidGate`].
    fn sigmoid_gate(&mut self, _x: &mut Self::Buffer, _gates: &Self::Buffer) {
        Operation::SigmoidGate.was_not_checked(&self.describe())
    }
    /// `x = max(x, 0)²`. This is [`Operation::ReluSquared`].
    fn relu_squared(&mut self, _x: &mut Self::Buffer) {
        Operation::ReluSquared.was_not_checked(&self.describe())
    }
    /// Normalizes and gates `x` in place. A row is a whole number of segments. This is [`Operation::Recurrence`].
    fn gated_norm(&mut self, _x: &mut Self::Buffer, _gates: &Self::Buffer, _norm: &GatedNorm<Self::Vector>) {
        Operation::Recurrence.was_not_checked(&self.describe())
    }
    /// `x·Wᵀ + bias`, through the matrix's gate if it has one.
    fn linear(&mut self, x: &Self::Buffer, matrix: &Self::Matrix, write: Write, out: &mut Self::Buffer);
    /// Like `linear`, for the layer at this index of the [`AdapterLimits::layers`], with each row's adapter applied.
    /// `matrix` has no gate, since the adapter's update comes before the gate: the layer's entry says which gate to
    /// apply. This is [`Operation::Adapters`].
    fn adapted_linear(
        &mut self,
        _x: &Self::Buffer,
        _matrix: &Self::Matrix,
        _layer: usize,
        _write: Write,
        _out: &mut Self::Buffer,
    ) {
        Operation::Adapters.was_not_checked(&self.describe())
    }
    /// Says that `x`, which the last operation read, will not be read again until it has been overwritten. A device that made
    /// a rounded copy of it for that operation need then never write `x` itself.
    fn discard(&mut self, _x: &mut Self::Buffer) {}
    /// Multiplies each head of `x` by a matrix of its own, which gives that head of `out`. This is
    /// [`Operation::LatentAttention`].
    fn linear_by_head(&mut self, _x: &Self::Buffer, _matrix: &Self::Matrix, _out: &mut Self::Buffer) {
        Operation::LatentAttention.was_not_checked(&self.describe())
    }
    /// Adds to `out` the weighted outputs of the experts that each row's `scores` choose.
    fn mix_experts(&mut self, x: &Self::Buffer, scores: &Self::Buffer, experts: &Self::Experts, out: &mut Self::Buffer);
    /// [`rms_norm`](Self::rms_norm) on each query head with the first weights, and on each key head with the second.
    fn qk_norm(&mut self, qkv: &mut Self::Buffer, heads: Heads, weights: &[Self::Vector; 2], eps: f32);
    /// Rotates the queries of `qkv` in place, and writes its rotated keys and its values to the cache.
    ///
    /// A row of `qkv` is the query heads, then the key heads, then the value heads. Element `i` of a head
    /// turns with element `i + dim / 2`. With [`Operation::PartialRotary`], `angles` may be narrower than a head. Only that
    /// many leading elements are then rotated, as if they were the whole head.
    fn rope_and_store(&mut self, qkv: &mut Self::Buffer, angles: &Self::Buffer, kv: &mut Self::KvCache, layer: usize);
    /// Rotates the query heads at the start of each row, as `rope_and_store` does. Any other columns are unchanged.
    /// This is [`Operation::SharedKv`].
    fn rope_queries(&mut self, _queries: &mut Self::Buffer, _angles: &Self::Buffer, _heads: Heads) {
        Operation::SharedKv.was_not_checked(&self.describe())
    }
    /// Multiplies the query heads of `qkv` by a factor that grows with their position. This is [`Operation::QueryScaling`].
    fn scale_queries(&mut self, _qkv: &mut Self::Buffer, _heads: Heads, _scaling: QueryScaling) {
        Operation::QueryScaling.was_not_checked(&self.describe())
    }
    /// Writes each row of `keys` to a pool of [latents](KvGroups::with_latent), with its rope key rotated as a head is in
    /// [`rope_and_store`](Self::rope_and_store). This is [`Operation::LatentAttention`].
    fn store_latent(&mut self, _keys: &Self::Buffer, _angles: &Self::Buffer, _kv: &mut Self::KvCache, _layer: usize) {
        Operation::LatentAttention.was_not_checked(&self.describe())
    }
    /// Convolves some columns of `x`, and updates the convolution's state. This is [`Operation::RecurrentState`].
    fn convolve(
        &mut self,
        _x: &Self::Buffer,
        _convolution: &Convolution<Self::Vector>,
        _kv: &mut Self::KvCache,
        _out: &mut Self::Buffer,
    ) {
        Operation::RecurrentState.was_not_checked(&self.describe())
    }
    /// Takes each sequence's rows through a recurrence, in order, and updates its state. This is [`Operation::Recurrence`].
    fn recur(
        &mut self,
        _qkv: &Self::Buffer,
        _gates: &Self::Buffer,
        _recurrence: &Recurrence<Self::Vector>,
        _kv: &mut Self::KvCache,
        _out: &mut Self::Buffer,
    ) {
        Operation::Recurrence.was_not_checked(&self.describe())
    }
    /// Declares that from here on only the rows that have picks matter. A device may drop the other rows from the step
    /// and from `live`, which must list every buffer that will still be read before it is overwritten.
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
    /// Like `attention`, but a token of one of the step's [images](Self::begin_images) also sees the later tokens of
    /// that image. A window still limits how far back it sees. This is [`Operation::Vision`].
    fn image_attention(
        &mut self,
        _qkv: &Self::Buffer,
        _kv: &Self::KvCache,
        _layer: usize,
        _options: &AttentionOptions<Self::Vector>,
        _out: &mut Self::Buffer,
    ) {
        Operation::Vision.was_not_checked(&self.describe())
    }
    /// Causal attention over a pool of [latents](KvGroups::with_latent), which already holds this step's tokens.
    ///
    /// `queries` are two buffers: each head's query for the latent, and each head's query for the rope key. A score is the sum of
    /// both products, times `scale`. A head of `out` is a weighted sum of latents. This is [`Operation::LatentAttention`].
    fn latent_attention(
        &mut self,
        _queries: [&Self::Buffer; 2],
        _kv: &Self::KvCache,
        _layer: usize,
        _scale: f32,
        _out: &mut Self::Buffer,
    ) {
        Operation::LatentAttention.was_not_checked(&self.describe())
    }
    /// Adds row `indices[i]` of `table`, whose rows are as wide as `out`, to each row `i`. A step has at most three such calls. This is
    /// [`Operation::Encoder`].
    fn add_table_rows(&mut self, _table: &Self::Vector, _indices: &[u32], _out: &mut Self::Buffer) {
        Operation::Encoder.was_not_checked(&self.describe())
    }
    /// Writes the norm of each row of `x` to `out`. This is [`Operation::Encoder`].
    fn layer_norm(&mut self, _x: &Self::Buffer, _norm: &LayerNorm<Self::Vector>, _out: &mut Self::Buffer) {
        Operation::Encoder.was_not_checked(&self.describe())
    }
    /// `x = gelu(x)`, times `ups` if those are given. It is [the exact GELU](crate::gelu). This is [`Operation::Encoder`].
    fn gelu(&mut self, _x: &mut Self::Buffer, _ups: Option<&Self::Buffer>) {
        Operation::Encoder.was_not_checked(&self.describe())
    }
    /// Runs the operations in order. The first `kept` of the buffers then hold what they would after each had been called by itself.
    /// The others are working space, which the chain writes before it reads. This is [`Operation::Encoder`].
    ///
    /// A device may take a few rows at a time through the whole chain, so that they stay in its cache.
    fn run_chain(
        &mut self,
        chain: &[RowOperation<'_, Self::Matrix, Self::Vector>],
        buffers: &mut [&mut Self::Buffer],
        _kept: usize,
    ) {
        run_in_order(self, chain, buffers);
    }
    /// Attention of each sequence's rows over one another, with no cache. A row of `qkv` is the query heads, then the key heads, then
    /// the value heads. This is [`Operation::Encoder`].
    fn bidirectional_attention(
        &mut self,
        _qkv: &Self::Buffer,
        _shape: BidirectionalAttention,
        _out: &mut Self::Buffer,
    ) {
        Operation::Encoder.was_not_checked(&self.describe())
    }
    /// Like `bidirectional_attention`, for a part of one sequence, so that a long sequence can be spread over steps.
    /// `qkv` has all its `len` rows, and the step's rows are those from `first_query` on. The part begins and ends at
    /// multiples of [`BidirectionalAttention::PART_GRANULE`], unless it ends the sequence. This is
    /// [`Operation::Vision`].
    fn bidirectional_attention_of_part(
        &mut self,
        _qkv: &Self::Buffer,
        _shape: BidirectionalAttention,
        _first_query: usize,
        _len: usize,
        _out: &mut Self::Buffer,
    ) {
        Operation::Vision.was_not_checked(&self.describe())
    }
    /// Ends a step that has no picks, in place of [`submit`](Self::submit) and [`wait`](Self::wait). Gives one row as wide as `x` for
    /// each of `pools`. This is [`Operation::Pooling`].
    fn pool_rows(&mut self, _x: &Self::Buffer, _pools: &[RowPool]) -> Result<Vec<f32>, DeviceError> {
        Err(Operation::Pooling.missing_from(&self.describe()))
    }
    /// Hints that the device is idle, and could start on the step's operations so far while the caller queues the rest.
    /// It is called between two layers, at most once in a step, and changes no result.
    fn launch_first_layers(&mut self) {}
    /// Starts the step's operations so far, which are all but its `submit`. Before that comes, the caller may
    /// [`wait`](Self::wait) for earlier steps and call [`replace_select`](Self::replace_select). A device that queues nothing has
    /// nothing to do. This is part of [`Operation::DeferredPicks`].
    fn launch_forward(&mut self) {}
    /// Changes how the step's pick at this index chooses its token. This is [`Operation::DeferredPicks`].
    fn replace_select(&mut self, _pick: usize, _select: Select) {
        Operation::DeferredPicks.was_not_checked(&self.describe())
    }
    /// Ends the step: computes `hidden·headᵀ` for the rows that the batch picks from, and picks.
    fn submit(&mut self, hidden: &Self::Buffer, head: &Self::Matrix);
    /// Like `submit`, with `cap * tanh(logit / cap)` in place of each logit. This is [`Operation::Softcap`].
    fn submit_softcapped(&mut self, _hidden: &Self::Buffer, _head: &Self::Matrix, _cap: f32) {
        Operation::Softcap.was_not_checked(&self.describe())
    }
    /// Like [`submit`](Self::submit), for a head whose logit `i` belongs to token `tokens[i]`. A pick returns that
    /// token id, and passes it on to the next step. The pick's settings and its listed alternatives still use logit
    /// indices. This is [`Operation::DraftHead`].
    fn submit_with_tokens(&mut self, _hidden: &Self::Buffer, _head: &Self::Matrix, _tokens: &Self::Vector) {
        Operation::DraftHead.was_not_checked(&self.describe())
    }
    /// Waits for the oldest submitted step. Gives one entry per pick, or `None` where the logits were not
    /// finite, every token was banned, or the pick's own settings were out of range.
    fn wait(&mut self) -> Result<Vec<Option<Picked>>, DeviceError>;

    /// Copies the current step's rows to the host. For checks; serving never needs it.
    fn read(&mut self, buffer: &Self::Buffer) -> Result<Vec<f32>, DeviceError>;
    /// Copies out one block, with all the layers that it holds, as bytes that the same kind of device and layout can import.
    fn export_block(&mut self, kv: &Self::KvCache, block: u32) -> Result<Vec<u8>, DeviceError>;
    /// Like `export_block`, for a block that holds the layers of `group`. This is part of [`Operation::KvGroups`].
    ///
    /// A small group does not fill its block, and the rest may still hold another request's KV. Those bytes are zero here.
    fn export_group_block(&mut self, _kv: &Self::KvCache, _group: usize, _block: u32) -> Result<Vec<u8>, DeviceError> {
        Err(Operation::KvGroups.missing_from(&self.describe()))
    }
    /// Overwrites one block with exported bytes.
    fn import_block(&mut self, kv: &mut Self::KvCache, block: u32, bytes: &[u8]) -> Result<(), DeviceError>;
    /// Like `import_block`, for a block that is to hold the layers of `group`.
    fn import_group_block(
        &mut self,
        kv: &mut Self::KvCache,
        _group: usize,
        block: u32,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        self.import_block(kv, block, bytes)
    }
    /// Copies out one slot of the pool of states, as [`StateLayout::slot_bytes`] bytes that the same kind of device can import.
    /// This is [`Operation::RecurrentState`].
    fn export_state(&mut self, _kv: &Self::KvCache, _slot: u32) -> Result<Vec<u8>, DeviceError> {
        Err(Operation::RecurrentState.missing_from(&self.describe()))
    }
    /// Overwrites one slot with exported bytes.
    fn import_state(&mut self, _kv: &mut Self::KvCache, _slot: u32, _bytes: &[u8]) -> Result<(), DeviceError> {
        Err(Operation::RecurrentState.missing_from(&self.describe()))
    }
    /// Copies out many blocks and states, each as its own method would. A device that must wait for a copy can wait once for all.
    fn export_entries(&mut self, kv: &Self::KvCache, entries: &[KvEntry]) -> Result<Vec<Vec<u8>>, DeviceError> {
        let export = |entry: &KvEntry| match *entry {
            KvEntry::Block(block) => self.export_block(kv, block),
            KvEntry::GroupBlock { group, block } => self.export_group_block(kv, group, block),
            KvEntry::State(slot) => self.export_state(kv, slot),
        };
        entries.iter().map(export).collect()
    }
    /// Overwrites many blocks and states with exported bytes, in order.
    fn import_entries(&mut self, kv: &mut Self::KvCache, entries: &[(KvEntry, &[u8])]) -> Result<(), DeviceError> {
        entries.iter().try_for_each(|&(entry, bytes)| match entry {
            KvEntry::Block(block) => self.import_block(kv, block, bytes),
            KvEntry::GroupBlock { group, block } => self.import_group_block(kv, group, block, bytes),
            KvEntry::State(slot) => self.import_state(kv, slot, bytes),
        })
    }
}

/// Runs each operation of a chain on all of the step's rows, before the next.
pub(crate) fn run_in_order<D: Device + ?Sized>(
    device: &mut D,
    chain: &[RowOperation<'_, D::Matrix, D::Vector>],
    buffers: &mut [&mut D::Buffer],
) {
    for operation in chain {
        match *operation {
            RowOperation::Linear { x, matrix, write, out } => {
                let [x, out] = two_of(buffers, [x, out]);
                device.linear(x, matrix, write, out);
            }
            RowOperation::LayerNorm { x, norm, out } => {
                let [x, out] = two_of(buffers, [x, out]);
                device.layer_norm(x, norm, out);
            }
            RowOperation::Gelu { x, ups: None } => device.gelu(buffers[x], None),
            RowOperation::Gelu { x, ups: Some(ups) } => {
                let [x, ups] = two_of(buffers, [x, ups]);
                device.gelu(x, Some(ups));
            }
        }
    }
}

fn two_of<T>(buffers: &mut [T], places: [usize; 2]) -> [&mut T; 2] {
    buffers.get_disjoint_mut(places).expect("an operation names two different buffers of its chain")
}
