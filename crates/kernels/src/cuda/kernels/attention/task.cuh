// The query rows of a task of attention: which positions they see, and how their outputs are stored.
#pragma once

#include "../fp8.cuh"

// One head of one token.
struct QueryRow {
    // Which of the sequence's new tokens it is.
    u32 token;
    u32 head;
    // Rows past the task's end repeat the last, and are not written.
    bool is_real;

    INLINE QueryRow(const Attention& p, const AttentionTask& task, u32 kv_head, u32 row) {
        u32 group = p.kv.query_heads / p.kv.kv_heads, index = task.first_row + min(row, task.rows - 1);
        token = index / group;
        head = kv_head * group + index % group;
        is_real = row < task.rows;
    }

    INLINE bf16* query(const Attention& p, const AttentionTask& task) const {
        return p.qkv + u64(task.first_token + token) * p.kv.qkv_stride + head * p.kv.dim;
    }
};

// The positions that any of a task's rows sees, from the start of a page.
struct Span {
    u32 first, end;
    // The position of the task's first token.
    u32 earliest;

    INLINE Span(const Attention& p, const AttentionTask& task) {
        u32 group = p.kv.query_heads / p.kv.kv_heads;
        earliest = task.start + task.first_row / group;
        end = task.start + (task.first_row + task.rows - 1) / group + 1;
        first = (earliest + 1 - min(earliest + 1, p.window)) / PAGE * PAGE;
    }
};

// What a head's weighted sums are multiplied by, given its largest score and its total weight.
INLINE f32 output_scale(const Attention& p, u32 head, f32 max, f32 total) {
    return p.kv.value_scale / (total + (p.sinks ? fast_exp2(LOG2_E * p.sinks[head] - max) : 0.0f));
}

// `mma` leaves a lane with columns 2t and 2t + 1 of each eight. Over values in FP8 it has 4t to 4t + 3 of each 16
// instead, because `ldmatrix` moves those in twos. This is the first column of the lane's pair `i`.
template <bool InFours>
INLINE u32 column_of_pair(int i) {
    return InFours ? i / 2 * 16 + threadIdx.x % 4 * 4 + i % 2 * 2 : 8 * i + threadIdx.x % 4 * 2;
}

// Stores up to a group of a row's outputs, from `first_element` of its head. The whole warp must call this.
//
// The host asks for FP8 only where a group is these columns, or these and those of the neighbouring row.
template <bool InFours, int Pairs>
INLINE void store_outputs(const Attention& p, const AttentionTask& task, const QueryRow& row, u32 first_element, u32 (&pairs)[Pairs]) {
    u32 lane = threadIdx.x % 32, batch_row = task.first_token + row.token, own = lane % 4 * 4;
    if constexpr (!InFours) {
        // Neighbouring lanes trade pairs, so that each has four columns together.
        own = lane % 2 * 8 + lane % 4 / 2 * 4;
#pragma unroll
        for (int i = 0; i < Pairs; i += 2) {
            u32 traded = __shfl_xor_sync(ALL_LANES, lane % 2 ? pairs[i] : pairs[i + 1], 1);
            pairs[i] = lane % 2 ? traded : pairs[i];
            pairs[i + 1] = lane % 2 ? pairs[i + 1] : traded;
        }
    }
    u32 column = row.head * p.kv.dim + first_element + own;
    if (p.quantized.codes) {
        f32 largest = 0;
#pragma unroll
        for (u32 pair : pairs) largest = fmaxf(largest, largest_size(pair));
        Fp8Scale scale(warp_reduce<FP8_GROUP / (2 * Pairs)>(largest, Max()));
        u32* codes = reinterpret_cast<u32*>(p.quantized.codes + u64(batch_row) * p.quantized.stride + column);
#pragma unroll
        for (int i = 0; i < Pairs; i += 2) {
            if (row.is_real) codes[2 * i] = scale.round(pairs[i], pairs[i + 1]);
        }
        if (row.is_real && column % FP8_GROUP == 0) p.quantized.scales[column / FP8_GROUP * p.quantized.scales_stride + batch_row] = scale.scale;
    }
    if (!p.out || !row.is_real) return;
    bf16* to = p.out + u64(batch_row) * p.out_stride + column;
    if (p.kv.dim == p.kv.padded_dim) {
#pragma unroll
        for (int i = 0; i < Pairs; i += 2) *reinterpret_cast<uint2*>(to + 8 * i) = {pairs[i], pairs[i + 1]};
        return;
    }
#pragma unroll
    for (int i = 0; i < Pairs; i++) {
        u32 offset = i / 2 * 16 + i % 2 * 2;
        if (first_element + own + offset < p.kv.dim) word_at(to + offset) = pairs[i];
    }
}
