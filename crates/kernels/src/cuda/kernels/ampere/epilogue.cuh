// What the GEMMs on `mma` share: copying rows, merging their slices, and the fused bias, gate and residual.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "../gemm.cuh"

constexpr int GEMM_THREADS = 128;

INLINE void copy_async(uint4* to, const void* from, bool is_wanted) {
    cutlass::arch::cp_async<16, cutlass::arch::CacheOperation::Global>(to, from, is_wanted);
}

// Sums the slices' results in the last block to finish, for which it returns true. A thread has `Count` sums.
template <int Count>
INLINE bool merge_slices(const Split& split, const Work& work, f32* sums) {
    constexpr int PAIRS = Count / 2;
    // A lane's pairs of sums are in row `lane / 4` or later, and every other pair is eight rows further on. So in a step of
    // a few rows most of them need no merging.
    u32 own_row = threadIdx.x % 32 / 4, tile = blockIdx.x * gridDim.y + blockIdx.y;
    bool is_wanted[2] = {own_row < work.rows, own_row + 8 < work.rows};
    float2* partials = reinterpret_cast<float2*>(split.partials) + u64(tile) * gridDim.z * PAIRS * GEMM_THREADS + threadIdx.x;
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
        if (is_wanted[i % 2]) partials[(blockIdx.z * PAIRS + i) * GEMM_THREADS] = {sums[2 * i], sums[2 * i + 1]};
    }
    if (!arrives_last(split.counters + tile, gridDim.z)) return false;
#pragma unroll
    for (int i = 0; i < Count; i++) sums[i] = 0;
#pragma unroll(PAIRS <= 8 ? 4 : 1)
    for (u32 slice = 0; slice < gridDim.z; slice++) {
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            float2 pair = is_wanted[i % 2] ? __ldcg(partials + (slice * PAIRS + i) * GEMM_THREADS) : float2{};
            sums[2 * i] += pair.x, sums[2 * i + 1] += pair.y;
        }
    }
    return true;
}

INLINE void store_pair(const Gemm& p, u64 at, f32 first, f32 second) {
    if (p.epilogue & F32_OUTPUT) {
        reinterpret_cast<float2*>(p.out)[at / 2] = {first, second};
        return;
    }
    u32& word = reinterpret_cast<u32*>(p.out)[at / 2];
    float2 residual = p.epilogue & ADD_RESIDUAL ? unpack(word) : float2{0, 0};
    word = pack(residual.x + first, residual.y + second);
}

// Finishes two neighbouring `mma` results: 16 of the block's rows from `row`, by 16 outputs from `column`.
INLINE void finish(const Gemm& p, const Work& work, u32 row, u32 column, const f32* left, const f32* right) {
    u32 lane = threadIdx.x % 32, pair = 2 * (lane % 4);
    if (column >= p.outputs || row + lane / 4 >= work.rows) return;
    const float2* bias = reinterpret_cast<const float2*>(work.matrix + p.bias_offset) + (column + pair) / 2;
    float2 left_bias = bias[0], right_bias = bias[4];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        u32 own_row = row + lane / 4 + 8 * half;
        if (own_row >= work.rows) continue;
        float2 a = {left[2 * half] + left_bias.x, left[2 * half + 1] + left_bias.y};
        float2 b = {right[2 * half] + right_bias.x, right[2 * half + 1] + right_bias.y};
        if (p.epilogue & RELU_SQUARED) {
            a = {square_if_positive(a.x), square_if_positive(a.y)};
            b = {square_if_positive(b.x), square_if_positive(b.y)};
        }
        u64 at = (work.first_row + own_row) * p.out_stride + pair;
        if (has_gate(p)) {
            store_pair(p, at + column / 2, activate(p, a.x, b.x), activate(p, a.y, b.y));
        } else {
            store_pair(p, at + column, a.x, a.y);
            store_pair(p, at + column + 8, b.x, b.y);
        }
    }
}
