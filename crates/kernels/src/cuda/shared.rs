// What the host and the kernels agree on. `build.rs` turns this into C++, and `mod.rs` into Rust.
//
// Every kernel takes one struct. Pointers come first, and no struct may have padding. A stride or a size that a
// comment calls padded is a multiple of `ALIGN`, and the padding holds zeros.
shared! {
    /// Stands for an absent count, index or token.
    const NONE: u32 = 0xffffffff;
    const ALIGN: u32 = 64;
    /// If this bit is set in an input token, the other bits are an index into the previous step's picks.
    const PICKED: u32 = 0x80000000;
    /// Threads in a block of the kernels that go row by row, unless the block is sized to the row.
    const ROW_THREADS: u32 = 128;
    const MAX_THREADS: u32 = 1024;
    /// Positions that attention reads at once. A KV block is a whole number of them.
    const PAGE: u32 = 32;
    /// A block that shares a sequence's positions with others takes at least this many pages.
    const MIN_SPLIT_PAGES: u32 = 2;
    /// A warp of attention takes at most this many of a head's elements. A wider head is shared between warps.
    const HEAD_SLICE: u32 = 128;
    /// A stage of attention's pipeline holds at most this many elements of keys, and as many of values.
    const STAGE_ELEMENTS: u32 = 8192;
    /// The query rows in a block of decoding attention, which are those of one `mma`.
    const DECODE_ROWS: u32 = 16;
    /// Activations in FP8 have a scale for this many columns of a row.
    const FP8_GROUP: u32 = 128;
    /// Latent attention works on a latent and a rope key of these widths, and pads narrower ones with zeros.
    const LATENT: u32 = 512;
    const ROPE_KEY: u32 = 64;
    /// The query rows in a block of latent attention. Their sums take half of a multiprocessor's registers.
    const LATENT_ROWS: u32 = 64;
    const LATENT_THREADS: u32 = 256;
    const LATENT_SHARED_BYTES: u32 = 91136;
    /// The numbers that a split leaves for a query row: its sums, its largest score, its total weight, and padding.
    const LATENT_PART_LEN: u32 = LATENT + 4;
    /// A block of `gemm_by_head` takes this many rows by as many outputs.
    const BY_HEAD_TILE: u32 = 64;
    const BY_HEAD_SHARED_BYTES: u32 = 55296;
    /// The rows in a thread block of a convolution. This exceeds the number of taps.
    const CONVOLUTION_ROWS: u32 = 16;
    /// The most taps that the kernel for aligned channels supports, and then the most that the general kernel supports.
    const FEW_TAPS: u32 = 4;
    const MANY_TAPS: u32 = 8;
    /// The columns of one head's state that a block of a recurrence takes.
    const RECURRENCE_COLUMNS: u32 = 32;
    /// The lanes that take a narrow segment of a gated norm.
    const NARROW_SEGMENT_LANES: u32 = 16;
    const MAX_EXPERTS: u32 = 1024;
    /// The most groups of experts, since one lane of a warp scores each group.
    const MAX_EXPERT_GROUPS: u32 = 32;
    /// Rows that one block routes: a warp and a bit for each.
    const ROUTED_ROWS: u32 = 32;
    /// What a GEMM's epilogue does, as bits.
    const ADD_RESIDUAL: u32 = 1;
    const SWIGLU: u32 = 2;
    const CLAMPED_SWIGLU: u32 = 4;
    const F32_OUTPUT: u32 = 8;
    const GEGLU: u32 = 16;
    const RELU_SQUARED: u32 = 32;
    /// Outputs in a chunk of weights.
    const BAND: u32 = 64;
    /// The inputs in a chunk of FP8 or of packed weights. A chunk of bf16 or of MXFP4 has `ALIGN`.
    const PACKED_INPUTS: u32 = 128;
    /// 2,048 bytes of values, then 128 of scales.
    const MXFP4_CHUNK_BYTES: u32 = 2176;
    /// Added to the exponent of every MXFP4 scale.
    const MXFP4_SCALE_BIAS: u32 = 64;
    /// A byte of NVFP4's scales, moved up four bits and added to this, is a bf16 with the same bias as MXFP4's.
    const NVFP4_SCALE_BASE: u32 = 176 << 7;
    /// Added to the values of a table of packed weights, which brings them between 0 and 127.
    const TABLE_BIAS: u32 = 64;
    /// The stages of Hopper's pipeline, and the shared memory that its barriers take.
    const MAX_STAGES: u32 = 32;
    const PIPELINE_HEADER_BYTES: u32 = 1024;
    /// The rows of encoded weights that are stored together.
    const ENCODED_RUN: u32 = 8;
    /// What the codes of encoded weights stand for.
    const CODES_INTEGER: u32 = 0;
    const CODES_TABLE: u32 = 1;
    const CODES_E4M3: u32 = 2;
    const CODES_BF16: u32 = 3;
    /// How the numbers of a plane are stored.
    const NUMBER_F32: u32 = 0;
    const NUMBER_F16: u32 = 1;
    const NUMBER_BF16: u32 = 2;
    const NUMBER_I8: u32 = 3;
    const NUMBER_U4: u32 = 4;
    const NUMBER_E4M3: u32 = 5;
    const NUMBER_E8M0: u32 = 6;
    /// How planes combine, as bits. Without them, two planes are multiplied and an offset is added after scaling.
    const SCALE_IS_QUOTIENT: u32 = 1;
    const OFFSET_IS_QUOTIENT: u32 = 2;
    const OFFSET_IS_ZERO_POINT: u32 = 4;
    /// The queries that a block takes in an encoder's attention: 16 for each of four warps.
    const ENCODER_QUERIES: u32 = 64;
    /// The most rows in a tile of an adapter's products, and the multiple that its ranks are padded to.
    const ADAPTER_TILE: u32 = 16;
    /// The columns of the output that a warp takes in the second of those products.
    const ADAPTER_PANEL: u32 = 32;
    /// The warps of a block in either.
    const ADAPTER_WARPS: u32 = 8;
    ---
    /// Copies `from[indices[row]]` to `to[row]`, a block a row. To embed, `from` is a matrix.
    struct Gather {
        from: Ptr<bf16>,
        indices: Ptr<u32>,
        picked: Ptr<u32>,
        to: Ptr<bf16>,
        /// Padded.
        stride: u64,
    }
    /// What a kernel needs to know of a matrix in chunks. `packed.rs` describes the layouts.
    struct Chunks {
        /// The bytes of a whole band, and of one GEMM step along it.
        band_bytes: u64,
        step_bytes: u32,
        /// Affine codes and bytes have a scale for `32 << group_shift` inputs.
        group_shift: u32,
        /// The values of a table's codes, plus `TABLE_BIAS`.
        table_low: u64,
        table_high: u64,
        /// In bytes from the start of a band. FP8 and NVFP4 have this many scales in f32 for each of its outputs.
        scales_offset: u32,
        scales_per_output: u32,
        has_zero_points: u32,
        unused: u32,
    }
    /// The parameters for looking up embeddings in FP8 or packed weights.
    struct PackedGather {
        gather: Gather,
        chunks: Chunks,
        /// The input of each stored column, or null if they are in order.
        order: Ptr<u32>,
    }
    /// Activations in FP8, for a GEMM whose weights are. Each scale is a power of two.
    struct Fp8Rows {
        /// `[row][stride]`. It is null if no GEMM wants them.
        codes: Ptr<u8>,
        /// `[group of FP8_GROUP columns][scales_stride]`.
        scales: Ptr<f32>,
        /// Padded.
        stride: u32,
        /// 0 if a row has one scale for all its columns.
        scales_stride: u32,
    }
    struct Quantize {
        x: Ptr<bf16>,
        quantized: Fp8Rows,
    }
    /// The parameters for looking up embeddings in encoded weights.
    struct EncodedGather {
        gather: Gather,
        padded_rows: u64,
    }
    /// The header that follows the bias in a matrix of encoded weights. Its sizes are not padded.
    struct EncodedHeader {
        inputs: u32,
        outputs: u32,
        has_gate: u32,
        parts: u32,
    }
    struct EncodedPlane {
        /// In bytes from the start of a run.
        start: u64,
        /// `NONE` if there is no such plane.
        number: u32,
        /// 2³² divided by the number of inputs that share a number, or 0 if the whole row shares one.
        reciprocal: u32,
    }
    /// Rows that are encoded alike.
    struct EncodedPart {
        /// `start` and `positions` are in bytes from the start of the matrix. `positions` is 0 if the columns are in
        /// order.
        start: u64,
        positions: u64,
        run_bytes: u64,
        /// A table's values, plus `bias`.
        table_low: u64,
        table_high: u64,
        scale: EncodedPlane,
        second_scale: EncodedPlane,
        offset: EncodedPlane,
        second_offset: EncodedPlane,
        first_row: u32,
        codes: u32,
        bits: u32,
        bias: u32,
        flags: u32,
        unused: u32,
    }
    struct Angles {
        positions: Ptr<u32>,
        frequencies: Ptr<f32>,
        /// The frequencies for the rows whose entry in `is_long` is not 0. Both pointers may be null.
        long_frequencies: Ptr<f32>,
        is_long: Ptr<u8>,
        /// If this is not null, each row has three positions, and this says which of them goes with each frequency.
        axes: Ptr<f32>,
        out: Ptr<bf16>,
        stride: u64,
        pairs: u32,
        scale: f32,
    }
    struct Norm {
        x: Ptr<bf16>,
        out: Ptr<bf16>,
        weight: Ptr<f32>,
        /// The output in FP8, with one scale for each row.
        quantized: Fp8Rows,
        /// Padded, as the weights are.
        stride: u64,
        width: u32,
        eps: f32,
    }
    /// `out = (residual + norm(x)) * scale`, with a block for each segment of each row. The three may be one buffer, and
    /// begin at the first segment.
    struct Segments {
        x: Ptr<bf16>,
        /// May be null.
        residual: Ptr<bf16>,
        out: Ptr<bf16>,
        weight: Ptr<f32>,
        stride: u32,
        width: u32,
        eps: f32,
        scale: f32,
    }
    /// Multiplies the first `width` columns by `factor + beta * ln(1 + position / interval)`. 0 clears them.
    struct Scale {
        x: Ptr<bf16>,
        positions: Ptr<u32>,
        stride: u32,
        width: u32,
        factor: f32,
        beta: f32,
        interval: u32,
        unused: u32,
    }
    /// `gates = activation(gates, ups)`. `ups` begins at its first column that is wanted.
    struct Gating {
        gates: Ptr<bf16>,
        ups: Ptr<bf16>,
        gates_stride: u32,
        ups_stride: u32,
        width: u32,
        /// As in a GEMM's epilogue.
        activation: u32,
        limit: f32,
        unused: u32,
    }
    /// `x *= sigmoid(gates)`.
    struct SigmoidGating {
        x: Ptr<bf16>,
        gates: Ptr<bf16>,
        stride: u32,
        gates_stride: u32,
        width: u32,
        columns_per_gate: u32,
    }
    /// `to` begins at the first column that is written.
    struct ColumnCopy {
        from: Ptr<bf16>,
        to: Ptr<bf16>,
        from_stride: u32,
        to_stride: u32,
        width: u32,
        unused: u32,
    }
    struct ReluSquared {
        x: Ptr<bf16>,
        /// Padded.
        stride: u64,
    }
    /// Normalizes and gates each segment of `x` in place. `gates` begins at its first column that is wanted.
    struct GatedSegments {
        x: Ptr<bf16>,
        gates: Ptr<bf16>,
        weight: Ptr<f32>,
        stride: u32,
        gates_stride: u32,
        segments: u32,
        width: u32,
        /// The threads that take a segment: `NARROW_SEGMENT_LANES`, or else the whole block.
        threads: u32,
        gates_first: u32,
        eps: f32,
        unused: u32,
    }
    /// Normalises the query heads and then the key heads, `heads` in all.
    struct HeadNorm {
        qkv: Ptr<bf16>,
        query_weight: Ptr<f32>,
        key_weight: Ptr<f32>,
        stride: u64,
        query_heads: u32,
        heads: u32,
        dim: u32,
        eps: f32,
    }
    /// One layer of the pool, which is `[block][layer][keys, then values][kv head][token][padded_dim]`.
    struct KvView {
        layer: Ptr<u8>,
        /// In bytes.
        block_stride: u64,
        /// The factors that the pool's stored keys and values must be multiplied by. Both are 1 unless the pool holds
        /// FP8.
        key_scale: f32,
        value_scale: f32,
        tokens_per_block: u32,
        query_heads: u32,
        kv_heads: u32,
        dim: u32,
        /// A power of two from 64 to 512.
        padded_dim: u32,
        qkv_stride: u32,
    }
    struct RopeAndStore {
        kv: KvView,
        qkv: Ptr<bf16>,
        angles: Ptr<bf16>,
        /// Each row's slot in the pool, in tokens, or `NONE` for a padding row. It is null if there are only query
        /// heads.
        slots: Ptr<u32>,
        angles_stride: u32,
        /// The number of pairs in a head that the rope rotates.
        pairs: u32,
    }
    /// Some query rows of one sequence. Row `i` is head `i % group` of its new token `i / group`.
    struct AttentionTask {
        table: Ptr<u32>,
        /// The batch row and the position of the sequence's first new token.
        first_token: u32,
        start: u32,
        first_row: u32,
        /// 0 in a task that only pads a bucket.
        rows: u32,
    }
    /// Where the thread blocks that share one output write their partial sums. The counters are 0 between launches.
    struct Split {
        partials: Ptr<f32>,
        counters: Ptr<u32>,
    }
    /// Some positions of a task of decoding. Block `i` of each KV head begins with piece `i`.
    struct AttentionPiece {
        task: AttentionTask,
        /// The first is the start of a page.
        first: u32,
        end: u32,
        /// The slot for the partial result of the sequence's first new token, or `NONE` if the piece has all the task's
        /// positions.
        first_slot: u32,
        /// The piece that the same block takes next, or `NONE`.
        next: u32,
    }
    /// A row of the batch whose positions were cut into pieces. Part `i` is in slot `first_slot + i * slot_step`.
    struct AttentionMerge {
        row: u32,
        first_slot: u32,
        slot_step: u32,
        /// 0 in an entry that only pads a bucket. Such entries come last.
        parts: u32,
    }
    /// The prefill kernels read `tasks`, the decoding kernels read `pieces`, and the merge kernel that follows them
    /// reads `merges`.
    struct Attention {
        kv: KvView,
        qkv: Ptr<bf16>,
        /// It is null if only `quantized` is wanted.
        out: Ptr<bf16>,
        quantized: Fp8Rows,
        tasks: Ptr<AttentionTask>,
        pieces: Ptr<AttentionPiece>,
        merges: Ptr<AttentionMerge>,
        /// If this is not null, each of the `tasks` is part of an image, and this has the position at which that image ends.
        image_ends: Ptr<u32>,
        /// A slot is `out_stride` weighted sums, and then each head's largest score and total weight.
        partials: Ptr<f32>,
        /// May be null.
        sinks: Ptr<f32>,
        out_stride: u32,
        window: u32,
        /// The number of tasks or of merges.
        count: u32,
        /// The score scale in base 2, multiplied by the keys' scale.
        score_scale: f32,
    }
    /// One layer of a pool of latents, which is `[block][layer][token][padded_latent + padded_rope]`.
    struct LatentView {
        layer: Ptr<bf16>,
        block_stride: u64,
        tokens_per_block: u32,
        query_heads: u32,
        /// Both are even.
        latent: u32,
        rope: u32,
        /// Both are multiples of 8, which is what one copy takes. The padding holds zeros.
        padded_latent: u32,
        padded_rope: u32,
    }
    /// A block for each row, with a thread for each two elements of its entry in the pool.
    struct StoreLatent {
        kv: LatentView,
        keys: Ptr<bf16>,
        angles: Ptr<bf16>,
        /// As in `RopeAndStore`.
        slots: Ptr<u32>,
        keys_stride: u32,
        angles_stride: u32,
        pairs: u32,
        unused: u32,
    }
    /// A task of latent attention whose positions were cut into pieces. Their parts are in the slots from `first_slot` on.
    struct LatentMerge {
        task: AttentionTask,
        first_slot: u32,
        parts: u32,
    }
    /// A block takes one piece. The grid of the merge is merges by query rows.
    struct LatentAttention {
        kv: LatentView,
        latent_queries: Ptr<bf16>,
        rope_queries: Ptr<bf16>,
        /// It has the stride of `latent_queries`.
        out: Ptr<bf16>,
        pieces: Ptr<AttentionPiece>,
        merges: Ptr<LatentMerge>,
        /// `[slot][LATENT_ROWS][LATENT_PART_LEN]`.
        partials: Ptr<f32>,
        latent_stride: u32,
        rope_stride: u32,
        /// The score scale in base 2.
        scale: f32,
        unused: u32,
    }
    /// The grid is tiles of rows by tiles of a head's outputs by heads.
    struct GemmByHead {
        x: Ptr<bf16>,
        /// The heads' matrices are its rows, one after another.
        matrix: Ptr<bf16>,
        out: Ptr<bf16>,
        x_stride: u32,
        out_stride: u32,
        rows: u32,
        /// The inputs and the outputs of one head. Neither is padded.
        inputs: u32,
        outputs: u32,
        unused: u32,
    }
    /// A sequence's state goes to this slot after this many of its rows.
    struct SavePoint {
        rows: u32,
        slot: u32,
    }
    /// The rows that one sequence has in a step, and the slots that its state moves through.
    struct StateTask {
        /// In order. The last comes after all the rows.
        saves: Ptr<SavePoint>,
        first_row: u32,
        /// 0 in a task that only pads a bucket.
        rows: u32,
        /// `NONE` if the state begins as zeros.
        from: u32,
        /// A convolution has a task for each tile of the rows. This is how many rows come before the tile.
        tile_start: u32,
    }
    /// One layer's part of the pool of states.
    struct StateView {
        /// Where that part begins in slot 0.
        layer: Ptr<f32>,
        slot_stride: u64,
    }
    /// The grid is tasks by ranges of channels. `x` and the gates begin at their first columns.
    struct Convolve {
        /// A state is `[taps - 1][state_stride]`, with the oldest input first.
        states: StateView,
        tasks: Ptr<StateTask>,
        x: Ptr<bf16>,
        /// Both are null if the activation is SiLU.
        input_gate: Ptr<bf16>,
        output_gate: Ptr<bf16>,
        weight: Ptr<f32>,
        bias: Ptr<f32>,
        out: Ptr<bf16>,
        x_stride: u32,
        out_stride: u32,
        state_stride: u32,
        channels: u32,
        taps: u32,
        unused: u32,
    }
    /// The grid is ranges of a head's columns by value heads by tasks. Each input begins at its first column.
    struct Recur {
        /// A state is `[value head][four columns][key_dim][column of the four]`.
        states: StateView,
        tasks: Ptr<StateTask>,
        queries: Ptr<bf16>,
        keys: Ptr<bf16>,
        values: Ptr<bf16>,
        time_steps: Ptr<bf16>,
        /// Used only by the delta rule.
        betas: Ptr<bf16>,
        decay_rate: Ptr<f32>,
        time_step_bias: Ptr<f32>,
        /// Used only by Mamba-2.
        skip: Ptr<f32>,
        out: Ptr<bf16>,
        qkv_stride: u32,
        gates_stride: u32,
        out_stride: u32,
        key_heads: u32,
        key_dim: u32,
        value_dim: u32,
        is_tiled: u32,
        l2_norm_eps: f32,
        /// Only Mamba-2 limits its time steps.
        least_time_step: f32,
        most_time_step: f32,
    }
    /// Rows that a grouped GEMM multiplies together, and by which expert.
    struct Tile {
        expert: u32,
        first_row: u32,
        rows: u32,
    }
    /// On Ampere the grid is tiles of rows by tiles of outputs by slices of inputs.
    ///
    /// With a gate, outputs go in eights: eight gates, then the eight that they scale. The bias is f32.
    struct Gemm {
        split: Split,
        x: Ptr<bf16>,
        out: Ptr<u8>,
        /// One matrix, or if that is null, one for each expert with the tiles that use them. An expert's is null if
        /// another kernel reads it.
        matrix: Ptr<u8>,
        experts: Ptr<Ptr<u8>>,
        tiles: Ptr<Tile>,
        tile_count: Ptr<u32>,
        bias_offset: u64,
        out_stride: u64,
        rows: u32,
        tile_rows: u32,
        /// Both padded.
        outputs: u32,
        inputs: u32,
        /// On Ampere, the inputs in a slice; padded.
        slice: u32,
        epilogue: u32,
        limit: f32,
        unused: u32,
    }
    /// The parameters for copying a GEMM's input rows, with their columns permuted into the matrix's stored order.
    struct Reorder {
        gemm: Gemm,
        to: Ptr<bf16>,
        /// The byte offset, within a matrix, of the table that gives each column's input.
        order_offset: u64,
    }
    /// The kernel takes a tensor map of `x` too.
    struct HopperGemm {
        gemm: Gemm,
        chunks: Chunks,
        /// The rows, if the weights are in FP8. The tensor map is then of these.
        x: Fp8Rows,
        /// Only a kernel with two bands for each consumer writes this. `gemm.out` may then be null.
        quantized: Fp8Rows,
        /// How the L2 cache treats the weights.
        weights_policy: u64,
        /// The rows in one copy through the tensor map.
        box_rows: u32,
        stages: u32,
        /// Steps whose weights are fetched before earlier kernels end; at most one for each stage.
        early_steps: u32,
        /// The steps of a tile, and the fewest that a block takes of a shared one.
        steps: u32,
        least_steps: u32,
        /// The shared memory through which outputs are transposed.
        staging_bytes: u32,
    }
    /// Choice `row * top_k + rank` is one of a row's experts. Slots are the choices, sorted by expert.
    struct Mixture {
        x: Ptr<bf16>,
        scores: Ptr<bf16>,
        /// Both have an entry for each expert. The bias is null unless the weights are sigmoids.
        selection_bias: Ptr<f32>,
        expert_scales: Ptr<f32>,
        /// How many of the step's rows are real, and not bucket padding.
        live_rows: Ptr<u32>,
        expert_of_choice: Ptr<u32>,
        weight_of_choice: Ptr<f32>,
        slot_of_choice: Ptr<u32>,
        /// For each group of rows and each expert: the slots that earlier groups take, and a bit for each row that takes one.
        shares: Ptr<u64>,
        /// For each expert.
        first_slots: Ptr<u32>,
        counter: Ptr<u32>,
        tiles: Ptr<Tile>,
        tile_count: Ptr<u32>,
        /// `[slot][stride]`: the experts' inputs, and then their outputs.
        slots: Ptr<bf16>,
        /// The inputs go here instead, if the experts' weights are in FP8.
        quantized: Fp8Rows,
        out: Ptr<bf16>,
        stride: u32,
        scores_stride: u32,
        /// Which of the step's rows these are.
        first_row: u32,
        rows: u32,
        experts: u32,
        top_k: u32,
        normalize: u32,
        /// Experts are chosen from the best `top_groups` of this many groups.
        groups: u32,
        top_groups: u32,
        /// A power of two.
        tile_rows: u32,
        /// The experts that this rank has. A choice of any other gets no slot, and adds nothing.
        first_own: u32,
        own_experts: u32,
    }
    struct Change {
        token: u32,
        repetition_penalty: f32,
        bias: f32,
        /// The kernel keeps the model's own logit here.
        original: f32,
    }
    /// Its result is the token, or `NONE`. With `top`, there follow the token's logprob and that many pairs.
    struct PickTask {
        /// A fraction, in units of 2⁻⁶⁴.
        noise: u64,
        mask: Ptr<u32>,
        changes: Ptr<Change>,
        /// Null in a task that only pads a bucket.
        result: Ptr<u32>,
        mask_words: u32,
        change_count: u32,
        given: u32,
        top: u32,
        top_k: u32,
        /// `log2(e) / temperature`, or 0 for the likeliest token.
        scale: f32,
        top_p: f32,
        min_p: f32,
    }
    /// A thread for each four logits.
    struct Softcap {
        logits: Ptr<f32>,
        /// Padded.
        stride: u32,
        cap: f32,
    }
    struct Picks {
        tasks: Ptr<PickTask>,
        logits: Ptr<f32>,
        picked: Ptr<u32>,
        /// The token of each logit. If this is null, that is its index.
        tokens: Ptr<f32>,
        stride: u32,
        vocab: u32,
    }

    struct TableRows {
        table: Ptr<f32>,
        indices: Ptr<u32>,
        out: Ptr<bf16>,
        stride: u32,
        width: u32,
    }
    struct CenteredNorm {
        x: Ptr<bf16>,
        out: Ptr<bf16>,
        weight: Ptr<f32>,
        bias: Ptr<f32>,
        stride: u64,
        width: u32,
        eps: f32,
    }
    struct Gelu {
        x: Ptr<bf16>,
        /// It may be null.
        ups: Ptr<bf16>,
        stride: u64,
    }
    /// The queries of one block of threads, from `first_query` on.
    struct EncoderTask {
        /// The row of the sequence's first token.
        first_row: u32,
        len: u32,
        first_query: u32,
    }
    struct EncoderAttention {
        tasks: Ptr<EncoderTask>,
        qkv: Ptr<bf16>,
        out: Ptr<bf16>,
        qkv_stride: u32,
        out_stride: u32,
        heads: u32,
        dim: u32,
        /// How many positions a token sees on each side. It is below 2³¹.
        radius: u32,
        /// The score scale in base 2.
        score_scale: f32,
    }
    struct PoolTask {
        first_row: u32,
        rows: u32,
        /// Row `i` has the weight `first_weight + i * weight_step`. If this is 0, the largest value is taken instead.
        first_weight: u32,
        weight_step: u32,
    }
    /// A block copies one row. `merged` rows in turn go side by side into one.
    struct MergingCopy {
        from: Ptr<bf16>,
        to: Ptr<bf16>,
        from_stride: u32,
        to_stride: u32,
        width: u32,
        merged: u32,
        /// What each number is clamped to.
        least: f32,
        greatest: f32,
        /// Nonzero if the copy adds to the destination instead of replacing it.
        adds: u32,
        unused: u32,
    }
    /// One half of one panel of an adapter's `B`, which is `[ADAPTER_PANEL][ranks]` from element `start` on.
    struct AdapterPanel {
        start: u32,
        /// Both are multiples of `ADAPTER_TILE`.
        first_rank: u32,
        ranks: u32,
    }
    /// One adapter's update of one layer.
    struct AdapterLayer {
        /// `A` as `[ranks][padded inputs]`, and then the panels of `B`. It is null if the adapter leaves the layer as it is.
        weights: Ptr<bf16>,
        /// `[panel][half]`.
        panels: Ptr<AdapterPanel>,
        /// For DoRA, `[panel][half]` of scales and then offsets. Otherwise it is null.
        rescaling: Ptr<f32>,
        ranks: u64,
    }
    /// Rows that have the same adapter. They are `count` of the step's sorted rows, from `first` on.
    struct AdapterTile {
        /// One for each layer, or null for rows that have no adapter.
        layers: Ptr<AdapterLayer>,
        first: u32,
        count: u32,
    }
    /// Both of an adapter's products in one layer.
    struct AdaptedProduct {
        tiles: Ptr<AdapterTile>,
        sorted_rows: Ptr<u32>,
        x: Ptr<bf16>,
        /// `A·x` for each row.
        shrunk: Ptr<bf16>,
        /// The rows' product with the layer's own matrix.
        product: Ptr<bf16>,
        out: Ptr<bf16>,
        x_stride: u32,
        shrunk_stride: u32,
        product_stride: u32,
        out_stride: u32,
        layer: u32,
        /// The columns of `out`, without its padding.
        width: u32,
        /// `ADD_RESIDUAL`, and the bit of any gate.
        epilogue: u32,
        limit: f32,
    }
    /// Embeds the step's tokens with a rank's share of a table.
    struct TableShare {
        inputs: Ptr<u32>,
        picked: Ptr<u32>,
        /// Both have an entry for each row.
        table_rows: Ptr<u32>,
        has_token: Ptr<u32>,
        out: Ptr<bf16>,
        rows: u32,
        stride: u32,
        rank: u32,
        /// The rows of each share, and the token of this one's first.
        len: u32,
        first_token: u32,
        padding: u32,
    }
    /// Puts together rows of logits from each rank's share of them.
    struct LogitShares {
        /// `[rank][row][share_stride]`, of which `len` are logits.
        shares: Ptr<f32>,
        /// `[row][stride]`, of which the first `tokens` in each row are logits.
        out: Ptr<f32>,
        share_stride: u32,
        len: u32,
        stride: u32,
        tokens: u32,
    }
    /// Normalizes a rank's part of a segment.
    struct NormPart {
        /// The part's first column.
        x: Ptr<bf16>,
        weight: Ptr<f32>,
        /// For each row, the sum of the part's squares.
        own_squares: Ptr<f32>,
        /// `[part][row]`: the sums of squares of all the segment's parts.
        squares: Ptr<f32>,
        stride: u32,
        width: u32,
        parts: u32,
        eps: f32,
    }
    struct PooledRows {
        tasks: Ptr<PoolTask>,
        x: Ptr<bf16>,
        /// `[task][width]`.
        out: Ptr<f32>,
        stride: u32,
        width: u32,
    }
}
