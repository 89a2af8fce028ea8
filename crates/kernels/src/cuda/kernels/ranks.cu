// What a rank does on either side of a collective.
#include "common.cuh"

// A thread for each row. A token that another rank has is looked up as row 0, and cleared afterwards.
KERNEL(ROW_THREADS) find_own_tokens(TableShare p) {
    take_turn();
    u32 row = blockIdx.x * ROW_THREADS + threadIdx.x;
    if (row >= p.rows) return;
    u32 token = p.inputs[row];
    if (token & PICKED) token = p.picked[token & ~PICKED];
    bool is_own = token / p.len == p.rank;
    p.has_token[row] = is_own;
    p.table_rows[row] = is_own ? token - p.first_token : 0;
}

// A block for each row.
KERNEL(MAX_THREADS) clear_other_tokens(TableShare p) {
    take_turn();
    if (p.has_token[blockIdx.x]) return;
    uint4* out = reinterpret_cast<uint4*>(p.out + u64(blockIdx.x) * p.stride);
    for (u32 i = threadIdx.x; i < p.stride / 8; i += blockDim.x) out[i] = uint4{};
}

// A block along x for each row, and along y for a part of its tokens. The padding becomes 0.
KERNEL(ROW_THREADS) join_logits(LogitShares p) {
    take_turn();
    for (u32 token = blockIdx.y * ROW_THREADS + threadIdx.x; token < p.stride; token += gridDim.y * ROW_THREADS) {
        u32 rank = token / p.len;
        u32 first_token = min(rank * p.len, p.tokens - p.len);
        const f32* share = p.shares + (u64(rank) * gridDim.x + blockIdx.x) * p.share_stride;
        p.out[u64(blockIdx.x) * p.stride + token] = token < p.tokens ? share[token - first_token] : 0.0f;
    }
}

// A block for each row, here and below.
KERNEL(ROW_THREADS) sum_squares_of_part(NormPart p) {
    take_turn();
    const bf16* x = p.x + u64(blockIdx.x) * p.stride;
    f32 sum = 0;
    for (u32 i = threadIdx.x; i < p.width; i += ROW_THREADS) {
        f32 value = __bfloat162float(x[i]);
        sum += value * value;
    }
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) p.own_squares[blockIdx.x] = sum;
}

KERNEL(ROW_THREADS) norm_part(NormPart p) {
    take_turn();
    f32 sum = 0;
    for (u32 part = 0; part < p.parts; part++) sum += p.squares[part * gridDim.x + blockIdx.x];
    f32 factor = rsqrtf(sum / f32(p.parts * p.width) + p.eps);
    bf16* x = p.x + u64(blockIdx.x) * p.stride;
    for (u32 i = threadIdx.x; i < p.width; i += ROW_THREADS) x[i] = __float2bfloat16(__bfloat162float(x[i]) * factor * p.weight[i]);
}
