// Paged flash attention on the tensor cores.
//
// The query heads that share a KV head are rows of one problem, so keys and values are read once for all of them.
// A warp takes 16 rows. Prefill gives a block several such tiles. Decoding gives it one, and splits the positions over
// blocks.
//
// A head that is wider than `HEAD_SLICE` would not fit a warp's registers, so each slice of it has a warp of its own.
// Those warps add their parts of the scores through shared memory, and each then mixes its own slice of the values.
#include <cutlass/arch/memory_sm80.h>

#include "softmax.cuh"

// How a block of `Tiles` tiles of rows works on heads of `HeadDim` elements. `attention.rs` sizes its launches alike.
template <int HeadDim, int Tiles>
struct Shape {
    static constexpr int HEAD_DIM = HeadDim;
    static constexpr bool IS_DECODING = Tiles == 1;
    // The elements of a head that a warp has.
    static constexpr int DIM = HeadDim < HEAD_SLICE ? HeadDim : HEAD_SLICE;
    static constexpr int SLICES = HeadDim / DIM;
    static constexpr int THREADS = 32 * SLICES * Tiles;
    // The positions in a stage of the pipeline.
    static constexpr int POSITIONS = HeadDim * PAGE <= STAGE_ELEMENTS ? PAGE : STAGE_ELEMENTS / HeadDim;

    // Keys, and then values. The extra 16 bytes put the eight rows that `ldmatrix` reads at once in different banks.
    using Stage = bf16[2][POSITIONS][HeadDim + 8];
    // `[warp][eight positions][lane]`. It follows the two stages, if a head has several slices.
    using PartialScores = float4[SLICES * Tiles][POSITIONS / 8][32];

    INLINE static u32 tile() { return threadIdx.x / 32 / SLICES; }
    INLINE static u32 first_element() { return threadIdx.x / 32 % SLICES * DIM; }
};

// Positions from `end` on have never been written and may hold NaN, so they are filled with zeros.
template <class S>
INLINE void fetch(const Attention& p, const u32* table, u32 first, u32 end, typename S::Stage& stage) {
    u32 block = table[first / p.kv.tokens_per_block], token = first % p.kv.tokens_per_block;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const bf16* from = kv_entry(p.kv, block, half, blockIdx.y, token);
#pragma unroll
        for (u32 step = 0; step < S::POSITIONS * S::HEAD_DIM; step += 8 * S::THREADS) {
            u32 at = step + 8 * threadIdx.x, position = at / S::HEAD_DIM;
            bf16* to = &stage[half][position][at % S::HEAD_DIM];
            cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(to, from + at, first + position < end);
        }
    }
}

// Adds up the scores of a tile's warps. All take them in one order, so they agree to the bit on the softmax.
template <class S>
INLINE void add_slices(f32 (&scores)[S::POSITIONS / 8][4], typename S::PartialScores& partials) {
    u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < S::POSITIONS / 8; n++) partials[threadIdx.x / 32][n][lane] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
    __syncthreads();
#pragma unroll
    for (int n = 0; n < S::POSITIONS / 8; n++) {
        float4 sum = {};
#pragma unroll
        for (int slice = 0; slice < S::SLICES; slice++) {
            float4 part = partials[S::tile() * S::SLICES + slice][n][lane];
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        scores[n][0] = sum.x, scores[n][1] = sum.y, scores[n][2] = sum.z, scores[n][3] = sum.w;
    }
}

// `distance` is how far each of the lane's rows is ahead of the stage's first position.
template <class S>
INLINE void attend(const Attention& p, const typename S::Stage& stage, typename S::PartialScores& partials,
                   const u32 (&query)[S::DIM / 16][4], const u32 (&distance)[2], Softmax<S::DIM>& softmax) {
    constexpr int POSITIONS = S::POSITIONS;
    u32 lane = threadIdx.x % 32;
    f32 scores[POSITIONS / 8][4] = {};
#pragma unroll
    for (int k = 0; k < S::DIM / 16; k += 2) {
#pragma unroll
        for (int n = 0; n < POSITIONS / 8; n++) {
            auto keys = load_matrices(&stage[0][8 * n + lane % 8][S::first_element() + 16 * k + lane / 8 * 8]);
            mma(scores[n], query[k], keys[0], keys[1]);
            mma(scores[n], query[k + 1], keys[2], keys[3]);
        }
    }
    if constexpr (S::SLICES > 1) add_slices<S>(scores, partials);

    f32 scale = LOG2_E * rsqrtf(p.kv.dim);
    u32 weights[POSITIONS / 16][4];
#pragma unroll
    for (int row = 0; row < 2; row++) {
        f32 best = NEG_INF;
#pragma unroll
        for (int i = 0; i < POSITIONS / 4; i++) {
            // A position in the future wraps round to an age beyond any window.
            u32 age = distance[row] - (i / 2 * 8 + 2 * (lane % 4) + i % 2);
            f32& score = scores[i / 2][2 * row + i % 2];
            score = age < p.window ? score * scale : NEG_INF;
            best = fmaxf(best, score);
        }
        f32 base = softmax.raise(row, warp_reduce<4>(best, Max()));
#pragma unroll
        for (int n = 0; n < POSITIONS / 8; n++) {
            f32 first = fast_exp2(scores[n][2 * row] - base), second = fast_exp2(scores[n][2 * row + 1] - base);
            softmax.sum[row] += first + second;
            weights[n / 2][n % 2 * 2 + row] = pack(first, second);
        }
    }

#pragma unroll
    for (int k = 0; k < POSITIONS / 16; k++) {
#pragma unroll
        for (int n = 0; n < S::DIM / 8; n += 2) {
            auto values = load_matrices<cutlass::layout::ColumnMajor>(&stage[1][16 * k + lane % 16][S::first_element() + 8 * n + lane / 16 * 8]);
            mma(softmax.values[n], weights[k], values[0], values[1]);
            mma(softmax.values[n + 1], weights[k], values[2], values[3]);
        }
    }
}

// Merges the splits' results in the last block to finish, for which it returns true.
template <class S>
INLINE bool merge_splits(const Split& split, u32 splits, u32 rows, Softmax<S::DIM>& softmax) {
    // A lane's part of a row is its maximum and sum, then its values in fours. Parts are loaded several at a time, since
    // each load is a trip to the L2 cache with nothing else to do.
    constexpr int FOURS = S::DIM / 16, AT_ONCE = 32 / FOURS;
    u32 item = blockIdx.x * gridDim.y + blockIdx.y;
    auto part = [&](u32 z, int row) {
        return reinterpret_cast<float4*>(split.partials) + ((u64(item) * gridDim.z + z) * 2 + row) * (1 + FOURS) * S::THREADS + threadIdx.x;
    };
#pragma unroll
    for (int row = 0; row < 2; row++) {
        if (threadIdx.x % 32 / 4 + 8 * row >= rows) continue;
        float4* own = part(blockIdx.z, row);
        own[0] = {softmax.max[row], softmax.sum[row], 0, 0};
#pragma unroll
        for (int i = 0; i < FOURS; i++) {
            const f32 *left = softmax.values[2 * i] + 2 * row, *right = softmax.values[2 * i + 1] + 2 * row;
            own[S::THREADS * (1 + i)] = {left[0], left[1], right[0], right[1]};
        }
    }
    if (!arrives_last(split.counters + item, splits)) return false;

    softmax = {};
#pragma unroll
    for (int row = 0; row < 2; row++) {
        if (threadIdx.x % 32 / 4 + 8 * row >= rows) continue;
#pragma unroll 1
        for (u32 first = 0; first < splits; first += AT_ONCE) {
            float4 parts[AT_ONCE][1 + FOURS];
            f32 best = NEG_INF;
#pragma unroll
            for (int z = 0; z < AT_ONCE; z++) {
#pragma unroll
                for (int i = 0; i <= FOURS; i++) parts[z][i] = __ldcg(part(min(first + z, splits - 1), row) + S::THREADS * i);
                best = fmaxf(best, parts[z][0].x);
            }
            f32 base = softmax.raise(row, best);
#pragma unroll
            for (int z = 0; z < AT_ONCE; z++) {
                f32 factor = first + z < splits ? fast_exp2(parts[z][0].x - base) : 0.0f;
                softmax.sum[row] += factor * parts[z][0].y;
#pragma unroll
                for (int i = 0; i < FOURS; i++) {
                    f32 *left = softmax.values[2 * i] + 2 * row, *right = softmax.values[2 * i + 1] + 2 * row;
                    float4 four = parts[z][1 + i];
                    left[0] += factor * four.x, left[1] += factor * four.y, right[0] += factor * four.z, right[1] += factor * four.w;
                }
            }
        }
    }
    return true;
}

template <class S>
INLINE void attention(const Attention& p) {
    extern __shared__ __align__(16) u8 shared[];
    auto* stages = reinterpret_cast<typename S::Stage*>(shared);
    auto& partial_scores = *reinterpret_cast<typename S::PartialScores*>(stages + 2);
    AttentionTask task = p.tasks[blockIdx.x];
    // The grid does not depend on the contexts, so that a graph can be replayed. Blocks with no work make room at once.
    if (task.rows == 0) return;
    u32 group = p.kv.query_heads / p.kv.kv_heads;
    u32 first_end = task.start + task.first_row / group + 1, end = task.start + (task.first_row + task.rows - 1) / group + 1;
    u32 first = (first_end - min(first_end, p.window)) / PAGE * PAGE, page_count = (end - first + PAGE - 1) / PAGE;
    u32 share = max(MIN_SPLIT_PAGES, (page_count + gridDim.z - 1) / gridDim.z), splits = (page_count + share - 1) / share;
    if (blockIdx.z >= splits) return;
    first += blockIdx.z * share * PAGE;
    end = min(end, first + share * PAGE);
    take_turn();

    auto start_fetch = [&](u32 position, u32 stage) {
        if (position < end) fetch<S>(p, task.table, position, end, stages[stage]);
        cutlass::arch::cp_async_fence();
    };
    start_fetch(first, 0);
    if (S::IS_DECODING) start_fetch(first + S::POSITIONS, 1);

    u32 own_row = 16 * S::tile() + threadIdx.x % 32 / 4, pair = S::first_element() + 2 * (threadIdx.x % 4);
    u32 token[2], head[2], query[S::DIM / 16][4];
#pragma unroll
    for (int row = 0; row < 2; row++) {
        // Rows past the end repeat the last, and are not written.
        u32 index = task.first_row + min(own_row + 8 * row, task.rows - 1);
        token[row] = index / group;
        head[row] = blockIdx.y * group + index % group;
        bf16* from = p.qkv + u64(task.first_token + token[row]) * p.kv.qkv_stride + head[row] * p.kv.dim;
#pragma unroll
        for (int i = 0; i < S::DIM / 8; i++) query[i / 2][i % 2 * 2 + row] = 8 * i + pair < p.kv.dim ? word_at(from + 8 * i + pair) : 0;
    }

    Softmax<S::DIM> softmax;
    for (u32 stage = 0; first < end; first += S::POSITIONS, stage ^= 1) {
        // After this, the stage has arrived, and every warp is done with the one before it. Decoding is bound by memory,
        // so it keeps both stages in flight, at the cost of a second barrier.
        cutlass::arch::cp_async_wait<S::IS_DECODING>();
        __syncthreads();
        if (!S::IS_DECODING) start_fetch(first + S::POSITIONS, stage ^ 1);
        attend<S>(p, stages[stage], partial_scores, query, {task.start + token[0] - first, task.start + token[1] - first}, softmax);
        if (S::IS_DECODING) __syncthreads(), start_fetch(first + 2 * S::POSITIONS, stage);
    }
    if (S::IS_DECODING && splits > 1 && !merge_splits<S>(p.split, splits, task.rows, softmax)) return;

#pragma unroll
    for (int row = 0; row < 2; row++) {
        f32 sum = warp_reduce<4>(softmax.sum[row], Sum());
        if (own_row + 8 * row >= task.rows) continue;
        f32 scale = 1.0f / (sum + (p.sinks ? fast_exp2(LOG2_E * p.sinks[head[row]] - softmax.max[row]) : 0.0f));
        bf16* to = p.out + u64(task.first_token + token[row]) * p.out_stride + head[row] * p.kv.dim;
#pragma unroll
        for (int i = 0; i < S::DIM / 8; i++) {
            const f32* values = softmax.values[i] + 2 * row;
            if (8 * i + pair < p.kv.dim) word_at(to + 8 * i + pair) = pack(values[0] * scale, values[1] * scale);
        }
    }
}

KERNEL(128) attention_prefill_64(Attention p) { attention<Shape<64, 4>>(p); }
KERNEL(128) attention_prefill_128(Attention p) { attention<Shape<128, 4>>(p); }
KERNEL(256) attention_prefill_256(Attention p) { attention<Shape<256, 4>>(p); }
KERNEL(256) attention_prefill_512(Attention p) { attention<Shape<512, 2>>(p); }
KERNEL(32) attention_decode_64(Attention p) { attention<Shape<64, 1>>(p); }
KERNEL(32) attention_decode_128(Attention p) { attention<Shape<128, 1>>(p); }
KERNEL(64) attention_decode_256(Attention p) { attention<Shape<256, 1>>(p); }
KERNEL(128) attention_decode_512(Attention p) { attention<Shape<512, 1>>(p); }
