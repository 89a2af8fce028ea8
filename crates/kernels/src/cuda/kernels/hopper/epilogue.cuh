// What a warp does with its sums: merges those of a shared tile, then adds the bias, gates, and stores.
//
// For each of its bands it has 16 outputs of `Rows` rows. With g = lane / 4 and t = lane % 4, `sums[4j + i]` is output `g + 8 * (i / 2)` of
// row `8j + 2t + i % 2`. So a gate and what it scales are in one thread.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "../fp8.cuh"
#include "schedule.cuh"
#include "wgmma.cuh"

// True in the last warp to finish its part of the tile. No warp waits for another.
INLINE bool warp_arrives_last(u32* counters, u32 parts) {
    __threadfence();
    __syncwarp();
    u32 arrivals = threadIdx.x % 32 == 0 ? atomicInc(counters + threadIdx.x / 32, parts - 1) : 0;
    return __shfl_sync(ALL_LANES, arrivals, 0) == parts - 1;
}

// The same for all the consumers together. `arrivals` is in shared memory.
INLINE bool consumers_arrive_last(u32* counters, u32 parts, u32& arrivals) {
    __threadfence();
    sync_consumers();
    if (threadIdx.x == 0) arrivals = atomicInc(counters, parts - 1);
    sync_consumers();
    return arrivals == parts - 1;
}

// True for the last to finish its part of the tile, which then has the sum of all parts. Warps with two bands store
// their outputs together, so they must all be last together.
template <int Bands, int Rows>
INLINE bool merge_parts(const Gemm& p, const Segment& segment, f32 (&sums)[Bands][Rows / 2], u32& arrivals) {
    constexpr int FOURS = Bands * Rows / 8;
    u32 lane = threadIdx.x % 32, own = blockIdx.x - segment.first_block;
    // From one segment to the next the block or the tile goes up, so their sum tells segments apart.
    u32 slot_size = 2 * Bands * BAND * p.tile_rows / 4;
    float4* parts = reinterpret_cast<float4*>(p.split.partials) + (segment.first_block + segment.shared_tile) * slot_size + threadIdx.x;
    // The bands take turns, so that a slot needs no more room than the tile has rows.
    auto four_at = [&](int j) { return sums[j % Bands] + j / Bands * 4; };
    auto is_wanted = [&](int j) { return j / Bands * 8 + 2 * (lane % 4) < segment.work.rows; };
#pragma unroll
    for (int j = 0; j < FOURS; j++) {
        const f32* four = four_at(j);
        if (is_wanted(j)) parts[own * slot_size + j * 32 * CONSUMER_WARPS] = {four[0], four[1], four[2], four[3]};
    }
    u32* counters = p.split.counters + segment.shared_tile * CONSUMER_WARPS;
    if (!(Bands == 1 ? warp_arrives_last(counters, segment.parts) : consumers_arrive_last(counters, segment.parts, arrivals))) return false;
    __threadfence();

    // Parts are summed in order. The first two commute, so either can stay in its registers.
    bool is_kept = own < 2;
#pragma unroll
    for (int i = 0; i < 4 * FOURS; i++) four_at(i / 4)[i % 4] = is_kept ? four_at(i / 4)[i % 4] : 0;
    // Each turn is a trip to the L2 cache, so narrow tiles fetch several parts at once.
    constexpr int AT_ONCE = FOURS <= 4 ? 8 / FOURS : 1;
#pragma unroll 1
    for (u32 first = 0; first < segment.parts; first += AT_ONCE) {
#pragma unroll
        for (int i = 0; i < AT_ONCE * FOURS; i++) {
            u32 part = first + i / FOURS, j = i % FOURS;
            float4 four = {};
            if (part < segment.parts && !(is_kept && part == own) && is_wanted(j)) four = __ldcg(parts + part * slot_size + j * 32 * CONSUMER_WARPS);
            f32* total = four_at(j);
            total[0] += four.x, total[1] += four.y, total[2] += four.z, total[3] += four.w;
        }
    }
    return true;
}

// The gated outputs of each two rows, in bf16. The kind of gate is decided once, so that all the lane's run side by side.
template <int Rows>
INLINE void gate_pairs(const Gemm& p, const f32 (&sums)[Rows / 2], u32 (&pairs)[Rows / 8]) {
    auto gate_all = [&](u32 kind) {
#pragma unroll
        for (int j = 0; j < Rows / 8; j++) {
            const f32* four = sums + 4 * j;
            pairs[j] = pack(activate(kind, p.limit, four[0], four[2]), activate(kind, p.limit, four[1], four[3]));
        }
    };
    if (p.epilogue & SWIGLU) gate_all(SWIGLU);
    else if (p.epilogue & CLAMPED_SWIGLU) gate_all(CLAMPED_SWIGLU);
    else gate_all(GEGLU);
}

// Stores four 8 x 8 matrices, transposed. Lane `8m + r` gives the place of what was column `r` of matrix `m`.
INLINE void store_transposed(u32 a, u32 b, u32 c, u32 d, uint4* to) {
    cute::SM90_U16x8_STSM_T::copy(a, b, c, d, *reinterpret_cast<cute::uint128_t*>(to));
}

// Stores eight bf16, or adds them, or neither. Branches would keep the compiler from overlapping one with the next.
//
// The L2 cache does the adding, so nothing waits for the residual to arrive. No other thread adds to it.
INLINE void store_or_add(bf16* to, uint4 eight, bool stores, bool adds) {
    asm volatile("{ .reg .pred stores, adds; setp.ne.u32 stores, %5, 0; setp.ne.u32 adds, %6, 0;\n"
                 "@stores st.global.v4.b32 [%0], {%1, %2, %3, %4};\n"
                 "@adds red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4}; }" ::
                 "l"(__cvta_generic_to_global(to)), "r"(eight.x), "r"(eight.y), "r"(eight.z), "r"(eight.w), "r"(u32(stores)), "r"(u32(adds)));
}

// Each of the `pairs` is a lane's part of 8 rows by 8 outputs, and `Across` of them are side by side. Four at a time are
// transposed through `staging`, which is the warp's own, so that each lane stores 16 bytes.
template <int Across, int Count>
INLINE void store_pairs(const Gemm& p, const Work& work, u32 first_column, const u32 (&pairs)[Count], uint4* staging) {
    constexpr u32 ROWS_AT_ONCE = 32 / Across;
    u32 lane = threadIdx.x % 32, own_row = lane / Across;
    bf16* out = reinterpret_cast<bf16*>(p.out) + (work.first_row + own_row) * p.out_stride + first_column + lane % Across * 8;
    const uint4* own = staging + (own_row / 8 * Across + lane % Across) * 8 + own_row % 8;
    bool adds = p.epilogue & ADD_RESIDUAL;
#pragma unroll
    for (int first = 0; first < Count; first += 4) {
        auto pair = [&](int i) { return first + i < Count ? pairs[first + i] : 0; };
        __syncwarp();
        store_transposed(pair(0), pair(1), pair(2), pair(3), staging + lane);
        __syncwarp();
        bool is_row = first / 4 * ROWS_AT_ONCE + own_row < work.rows;
        store_or_add(out, *own, is_row && !adds, is_row && adds);
        out += ROWS_AT_ONCE * p.out_stride;
    }
}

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
    } else if (has_gate(p)) {
        u32 pairs[Rows / 8];
        gate_pairs<Rows>(p, sums, pairs);
        store_pairs<1>(p, work, first_output / 2, pairs, staging);
    } else {
        u32 pairs[Rows / 4];
#pragma unroll
        for (int i = 0; i < Rows / 4; i++) pairs[i] = pack(sums[2 * i], sums[2 * i + 1]);
        store_pairs<2>(p, work, first_output, pairs, staging);
    }
}

// A gated tile of four bands has one group of outputs for each row. The consumers transpose it through `staging`
// together, after which 16 lanes have a row, and can find its scale in FP8.
template <int Rows>
INLINE void store_gated_tile(const HopperGemm& p, const Segment& segment, const f32 (&sums)[2][Rows / 2], uint4* staging) {
    constexpr u32 PIECES = FP8_GROUP / 8;
    const Gemm& gemm = p.gemm;
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    auto piece_at = [&](u32 row, u32 piece) { return staging + row * PIECES + (piece ^ row % 8); };
    u32 pairs[2][Rows / 8];
    gate_pairs<Rows>(gemm, sums[0], pairs[0]);
    gate_pairs<Rows>(gemm, sums[1], pairs[1]);
    // Every warp has read the last tile.
    sync_consumers();
#pragma unroll
    for (int j = 0; j < Rows / 8; j += 2) {
        int next = Rows < 16 ? j : j + 1;
        uint4* to = piece_at(8 * j + lane / 16 * 8 + lane % 8, warp / 4 * 8 + lane / 8 % 2 * 4 + warp % 4);
        store_transposed(pairs[0][j], pairs[1][j], pairs[0][next], pairs[1][next], to);
    }
    sync_consumers();

    constexpr int TURNS = (Rows + 15) / 16;
    u32 own_row = threadIdx.x / PIECES, column = segment.first_output / 2 + 8 * (threadIdx.x % PIECES);
    u32 rows = column < gemm.out_stride ? segment.work.rows : 0, first_row = segment.work.first_row + own_row;
    uint4 eights[TURNS];
#pragma unroll
    for (int i = 0; i < TURNS; i++) eights[i] = 16 * i + own_row < rows ? *piece_at(16 * i + own_row, threadIdx.x % PIECES) : uint4{};
    if (gemm.out) {
        bf16* out = reinterpret_cast<bf16*>(gemm.out) + first_row * gemm.out_stride + column;
#pragma unroll
        for (int i = 0; i < TURNS; i++) store_or_add(out + 16 * i * gemm.out_stride, eights[i], 16 * i + own_row < rows, false);
    }
    if (!p.quantized.codes) return;
    Fp8Scale scales[TURNS];
#pragma unroll
    for (int i = 0; i < TURNS; i++) scales[i] = scale_of_group(eights[i]);
#pragma unroll
    for (int i = 0; i < TURNS; i++) {
        uint2 codes = scales[i].round(eights[i]);
        if (16 * i + own_row < rows) store_fp8(p.quantized, first_row + 16 * i, column, codes, scales[i]);
    }
}
