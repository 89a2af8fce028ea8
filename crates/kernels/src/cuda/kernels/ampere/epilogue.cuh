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
INLINE bool merge_slices(const Split& split, f32* sums) {
    constexpr int FOURS = Count / 4;
    u32 tile = blockIdx.x * gridDim.y + blockIdx.y;
    float4* partials = reinterpret_cast<float4*>(split.partials) + u64(tile) * gridDim.z * FOURS * GEMM_THREADS + threadIdx.x;
#pragma unroll
    for (int i = 0; i < FOURS; i++) {
        partials[(blockIdx.z * FOURS + i) * GEMM_THREADS] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
    }
    if (!arrives_last(split.counters + tile, gridDim.z)) return false;
#pragma unroll
    for (int i = 0; i < Count; i++) sums[i] = 0;
#pragma unroll(FOURS <= 4 ? 4 : 1)
    for (u32 slice = 0; slice < gridDim.z; slice++) {
#pragma unroll
        for (int i = 0; i < FOURS; i++) {
            float4 four = __ldcg(partials + (slice * FOURS + i) * GEMM_THREADS);
            sums[4 * i] += four.x, sums[4 * i + 1] += four.y, sums[4 * i + 2] += four.z, sums[4 * i + 3] += four.w;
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
    if (column >= p.outputs) return;
    u32 lane = threadIdx.x % 32, pair = 2 * (lane % 4);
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
