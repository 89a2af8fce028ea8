// Paged flash attention on `mma`, for every architecture.
//
// The query heads that share a KV head are rows of one problem, so keys and values are read once for all of them.
// A warp takes 16 rows. Prefill gives a block several such tiles, and decoding gives it one. A row's arithmetic is the
// same in both. Keys and values in FP8 are widened to bf16 in registers.
//
// A head that is wider than `HEAD_SLICE` would not fit a warp's registers, so each slice of it has a warp of its own.
// Those warps add their parts of the scores through shared memory, and each then mixes its own slice of the values.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "../softmax.cuh"
#include "task.cuh"

// How a block of `Tiles` tiles of rows works on heads of `HeadDim` elements. `attention/kernels.rs` sizes launches alike.
template <class CacheElement, int HeadDim, int Tiles>
struct Shape {
    using Element = CacheElement;
    static constexpr int HEAD_DIM = HeadDim;
    static constexpr bool IS_DECODING = Tiles == 1, IS_FP8 = sizeof(Element) == 1;
    // The elements of a head that a warp has.
    static constexpr int DIM = HeadDim < HEAD_SLICE ? HeadDim : HEAD_SLICE;
    static constexpr int SLICES = HeadDim / DIM;
    static constexpr int THREADS = 32 * SLICES * Tiles;
    // The positions in a stage of the pipeline.
    static constexpr int POSITIONS = HeadDim * PAGE <= STAGE_ELEMENTS ? PAGE : STAGE_ELEMENTS / HeadDim;
    // The elements in one copy, and in a row of one of `ldmatrix`'s matrices.
    static constexpr int PIECE = 16 / sizeof(Element);

    // Keys, and then values. The extra 16 bytes put the eight rows that `ldmatrix` reads at once in different banks.
    using Stage = Element[2][POSITIONS][HeadDim + PIECE];
    // `[warp][eight positions][lane]`. It follows the two stages, if a head has several slices.
    using PartialScores = float4[SLICES * Tiles][POSITIONS / 8][32];

    INLINE static u32 tile() { return threadIdx.x / 32 / SLICES; }
    INLINE static u32 first_element() { return threadIdx.x / 32 % SLICES * DIM; }
};

// Positions from `end` on have never been written and may hold NaN, so they are filled with zeros.
template <class S>
INLINE void fetch(const Attention& p, const u32* table, u32 kv_head, u32 first, u32 end, typename S::Stage& stage) {
    u32 block = table[first / p.kv.tokens_per_block], token = first % p.kv.tokens_per_block;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const auto* from = kv_entry<typename S::Element>(p.kv, block, half, kv_head, token);
#pragma unroll
        for (u32 step = 0; step < S::POSITIONS * S::HEAD_DIM; step += S::PIECE * S::THREADS) {
            u32 at = step + S::PIECE * threadIdx.x, position = at / S::HEAD_DIM;
            auto* to = &stage[half][position][at % S::HEAD_DIM];
            cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(to, from + at, first + position < end);
        }
    }
}

// With keys in FP8 a lane has four neighbouring elements of each 16, and it loads the same four of the query.
template <class S>
INLINE void score(const typename S::Stage& stage, const u32 (&query)[S::DIM / 16][4], f32 (&scores)[S::POSITIONS / 8][4]) {
    u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < S::DIM / 16; k += S::PIECE / 4) {
#pragma unroll
        for (int n = 0; n < S::POSITIONS / 8; n++) {
            auto keys = load_matrices(&stage[0][8 * n + lane % 8][S::first_element() + 16 * k + lane / 8 * S::PIECE]);
#pragma unroll
            for (int i = 0; i < S::PIECE / 4; i++) {
                if constexpr (S::IS_FP8) mma(scores[n], query[k + i], widen_fp8<0, 1>(keys[i]), widen_fp8<2, 3>(keys[i]));
                else mma(scores[n], query[k + i], keys[2 * i], keys[2 * i + 1]);
            }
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

// With values in FP8 a word has two columns of two positions. One `mma` takes the even columns, and the next the odd.
template <class S>
INLINE void mix_values(const typename S::Stage& stage, const u32 (&weights)[S::POSITIONS / 16][4], f32 (&sums)[S::DIM / 8][4]) {
    u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < S::POSITIONS / 16; k++) {
#pragma unroll
        for (int n = 0; n < S::DIM / 8; n += S::PIECE / 4) {
            auto values = load_matrices<cutlass::layout::ColumnMajor>(&stage[1][16 * k + lane % 16][S::first_element() + 8 * n + lane / 16 * S::PIECE]);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                u32 early = values[2 * i], late = values[2 * i + 1];
                if constexpr (S::IS_FP8) {
                    mma(sums[n + 2 * i], weights[k], widen_fp8<0, 2>(early), widen_fp8<0, 2>(late));
                    mma(sums[n + 2 * i + 1], weights[k], widen_fp8<1, 3>(early), widen_fp8<1, 3>(late));
                } else {
                    mma(sums[n + i], weights[k], early, late);
                }
            }
        }
    }
}

// Each of the lane's rows sees `window` positions, of which the last is `distance` ahead of the stage's first.
template <class S>
INLINE void attend_to_stage(const typename S::Stage& stage, typename S::PartialScores& partials, const u32 (&query)[S::DIM / 16][4],
                            f32 score_scale, const u32 (&distance)[2], const u32 (&window)[2], Softmax<S::DIM>& softmax) {
    constexpr int POSITIONS = S::POSITIONS;
    f32 scores[POSITIONS / 8][4] = {};
    score<S>(stage, query, scores);
    if constexpr (S::SLICES > 1) add_slices<S>(scores, partials);

    u32 weights[POSITIONS / 16][4];
#pragma unroll
    for (int row = 0; row < 2; row++) {
        f32 best = NEG_INF;
#pragma unroll
        for (int i = 0; i < POSITIONS / 4; i++) {
            // A position in the future wraps round to an age beyond any window.
            u32 age = distance[row] - (i / 2 * 8 + 2 * (threadIdx.x % 4) + i % 2);
            f32& score = scores[i / 2][2 * row + i % 2];
            score = age < window[row] ? score * score_scale : NEG_INF;
            best = fmaxf(best, score);
        }
        f32 base = softmax.raise(row, warp_reduce<4>(best, Max()));
#pragma unroll
        for (int n = 0; n < POSITIONS / 8; n++) {
            f32 first = fast_exp2(scores[n][2 * row] - base), second = fast_exp2(scores[n][2 * row + 1] - base);
            softmax.sum[row] = __fadd_rn(softmax.sum[row], first + second);
            weights[n / 2][n % 2 * 2 + row] = pack(first, second);
        }
    }
    mix_values<S>(stage, weights, softmax.values);
}

// The pair of a row's sums that `column_of_pair` locates.
template <class S>
INLINE float2 pair_of_sums(const Softmax<S::DIM>& softmax, int row, int i) {
    if constexpr (S::IS_FP8) return {softmax.values[i / 2 * 2][2 * row + i % 2], softmax.values[i / 2 * 2 + 1][2 * row + i % 2]};
    else return {softmax.values[i][2 * row], softmax.values[i][2 * row + 1]};
}

// Attends to the task's positions from `first` to `end`. If those are only a part of them, the sums go to the slots from
// `first_slot` on, and otherwise that is `NONE`.
template <class S>
INLINE void attend(const Attention& p, const AttentionTask& task, u32 kv_head, u32 first, u32 end, u32 first_slot) {
    extern __shared__ __align__(16) u8 shared[];
    auto* stages = reinterpret_cast<typename S::Stage*>(shared);
    auto& partial_scores = *reinterpret_cast<typename S::PartialScores*>(stages + 2);
    auto start_fetch = [&](u32 position, u32 stage) {
        if (position < end) fetch<S>(p, task.table, kv_head, position, end, stages[stage]);
        cutlass::arch::cp_async_fence();
    };
    start_fetch(first, 0);
    if (S::IS_DECODING) start_fetch(first + S::POSITIONS, 1);

    u32 own_row = 16 * S::tile() + threadIdx.x % 32 / 4;
    QueryRow rows[2] = {{p, task, kv_head, own_row}, {p, task, kv_head, own_row + 8}};
    u32 query[S::DIM / 16][4];
#pragma unroll
    for (int row = 0; row < 2; row++) {
        bf16* from = rows[row].query(p, task);
#pragma unroll
        for (int i = 0; i < S::DIM / 8; i++) {
            u32 element = S::first_element() + column_of_pair<S::IS_FP8>(i);
            query[i / 2][i % 2 * 2 + row] = element < p.kv.dim ? word_at(from + element) : 0;
        }
    }

    Softmax<S::DIM> softmax;
    for (u32 stage = 0; first < end; first += S::POSITIONS, stage ^= 1) {
        // After this, the stage has arrived, and every warp is done with the one before it. Decoding is bound by memory,
        // so it keeps both stages in flight, at the cost of a second barrier.
        cutlass::arch::cp_async_wait<S::IS_DECODING>();
        __syncthreads();
        if (!S::IS_DECODING) start_fetch(first + S::POSITIONS, stage ^ 1);
        u32 distance[2], window[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            // A token of an image sees to that image's end, and as far back as any other token would.
            u32 position = task.start + rows[row].token, last = !S::IS_DECODING && p.image_ends ? end - 1 : position;
            distance[row] = last - first;
            window[row] = p.window + (last - position);
        }
        attend_to_stage<S>(stages[stage], partial_scores, query, p.score_scale, distance, window, softmax);
        if (S::IS_DECODING) __syncthreads(), start_fetch(first + 2 * S::POSITIONS, stage);
    }

#pragma unroll
    for (int row = 0; row < 2; row++) {
        if (16 * S::tile() + 8 * row >= task.rows) break;
        f32 total = warp_reduce<4>(softmax.sum[row], Sum());
        if (first_slot == NONE) {
            f32 scale = output_scale(p, rows[row].head, softmax.max[row], total);
            u32 pairs[S::DIM / 8];
#pragma unroll
            for (int i = 0; i < S::DIM / 8; i++) pairs[i] = pack(pair_of_sums<S>(softmax, row, i).x * scale, pair_of_sums<S>(softmax, row, i).y * scale);
            store_outputs<S::IS_FP8>(p, task, rows[row], S::first_element(), pairs);
        } else if (rows[row].is_real) {
            float2* slot = reinterpret_cast<float2*>(p.partials) + (first_slot + rows[row].token) * (p.out_stride / 2 + p.kv.query_heads);
            if (S::first_element() == 0 && threadIdx.x % 4 == 0) slot[p.out_stride / 2 + rows[row].head] = {softmax.max[row], total};
#pragma unroll
            for (int i = 0; i < S::DIM / 8; i++) {
                u32 element = S::first_element() + column_of_pair<S::IS_FP8>(i);
                if (element < p.kv.dim) slot[(rows[row].head * p.kv.dim + element) / 2] = pair_of_sums<S>(softmax, row, i);
            }
        }
    }
}
