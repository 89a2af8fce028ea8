// What a warp does with its sums: merges those of a shared tile, then adds the bias, gates, and stores.
//
// It has 16 outputs of `Rows` rows. With g = lane / 4 and t = lane % 4, `sums[4j + i]` is output `g + 8 * (i / 2)` of
// row `8j + 2t + i % 2`. So a gate and what it scales are in one thread.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "schedule.cuh"

constexpr u32 CONSUMER_WARPS = TILE_OUTPUTS / 16;

// True in the last warp to finish its part of the tile, which then has the sum of all parts. No warp waits for another.
template <int Rows>
INLINE bool merge_parts(const Gemm& p, const Segment& segment, f32 (&sums)[Rows / 2]) {
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, own = blockIdx.x - segment.first_block;
    // From one segment to the next the block or the tile goes up, so their sum tells segments apart.
    u32 slot_size = TILE_OUTPUTS * p.tile_rows / 4;
    float4* parts = reinterpret_cast<float4*>(p.split.partials) + (segment.first_block + segment.shared_tile) * slot_size + threadIdx.x;
    auto is_wanted = [&](int j) { return 8 * j + 2 * (lane % 4) < segment.work.rows; };
#pragma unroll
    for (int j = 0; j < Rows / 8; j++) {
        if (is_wanted(j)) parts[own * slot_size + j * 32 * CONSUMER_WARPS] = {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
    }
    __threadfence();
    __syncwarp();
    u32 arrivals = lane == 0 ? atomicInc(p.split.counters + segment.shared_tile * CONSUMER_WARPS + warp, segment.parts - 1) : 0;
    if (__shfl_sync(ALL_LANES, arrivals, 0) != segment.parts - 1) return false;
    __threadfence();

    // Parts are summed in order. The first two commute, so either can stay in its registers.
    bool is_kept = own < 2;
#pragma unroll
    for (int i = 0; i < Rows / 2; i++) sums[i] = is_kept ? sums[i] : 0;
    // Each turn is a trip to the L2 cache, so narrow tiles fetch several parts at once.
    constexpr int AT_ONCE = Rows <= 32 ? 64 / Rows : 1;
#pragma unroll 1
    for (u32 first = 0; first < segment.parts; first += AT_ONCE) {
#pragma unroll
        for (int i = 0; i < AT_ONCE * Rows / 8; i++) {
            u32 part = first + i / (Rows / 8), j = i % (Rows / 8);
            float4 four = {};
            if (part < segment.parts && !(is_kept && part == own) && is_wanted(j)) four = __ldcg(parts + part * slot_size + j * 32 * CONSUMER_WARPS);
            sums[4 * j] += four.x, sums[4 * j + 1] += four.y, sums[4 * j + 2] += four.z, sums[4 * j + 3] += four.w;
        }
    }
    return true;
}

// `staging` is the warp's own. Sixteen rows at a time are transposed through it, so that each lane stores 16 bytes.
template <int Rows>
INLINE void store_sums(const Gemm& p, const Work& work, u32 first_output, const f32 (&sums)[Rows / 2], uint4* staging) {
    u32 lane = threadIdx.x % 32;
    if (p.epilogue & F32_OUTPUT) {
        f32* out = reinterpret_cast<f32*>(p.out) + (work.first_row + 2 * (lane % 4)) * p.out_stride + first_output + lane / 4;
#pragma unroll
        for (int i = 0; i < Rows / 2; i++) {
            u32 row = i / 4 * 8 + i % 2;
            if (row + 2 * (lane % 4) < work.rows) out[row * p.out_stride + i / 2 % 2 * 8] = sums[i];
        }
        return;
    }
    bool is_gated = has_gate(p);
    u32 own_row = lane / 2, rows = is_gated && lane % 2 ? 0 : work.rows;
    bf16* out = reinterpret_cast<bf16*>(p.out) + (work.first_row + own_row) * p.out_stride + (is_gated ? first_output / 2 : first_output + lane % 2 * 8);
    const uint4* own = staging + (own_row / 8 * 2 + lane % 2) * 8 + own_row % 8;
#pragma unroll
    for (int row = 0; row < Rows; row += 16) {
        u32 pairs[4] = {};
#pragma unroll
        for (int i = 0; i < (Rows < 16 ? 1 : 2); i++) {
            const f32* four = sums + row / 2 + 4 * i;
            pairs[2 * i] = is_gated ? pack(activate(p, four[0], four[2]), activate(p, four[1], four[3])) : pack(four[0], four[1]);
            pairs[2 * i + 1] = pack(four[2], four[3]);
        }
        __syncwarp();
        cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3], reinterpret_cast<cute::uint128_t&>(staging[lane]));
        __syncwarp();
        uint4 eight = *own;
        if (row + own_row >= rows) continue;
        bf16* to = out + row * p.out_stride;
        if (p.epilogue & ADD_RESIDUAL) {
            // The L2 cache adds, so nothing waits for the residual to arrive. No other thread adds to it.
            asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)), "r"(eight.x), "r"(eight.y), "r"(eight.z), "r"(eight.w) : "memory");
        } else {
            *reinterpret_cast<uint4*>(to) = eight;
        }
    }
}
