// The two products of LoRA adapters, on `mma`. A tile is up to 16 rows that have the same adapter, wherever they are in the step.
//
// `mma` sums over its inputs in any order, so a lane reads neighbouring inputs of both operands, in place of the scattered ones that
// `mma` would have it hold. A row's arithmetic does not depend on the rows beside it.
#include "activation.cuh"

// The lane's two rows of a tile. Rows past its end repeat the last, and are not written.
struct TileRows {
    u32 index[2];
    bool is_real[2];

    INLINE TileRows(const AdaptedProduct& p, const AdapterTile& tile) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            u32 own = threadIdx.x % 32 / 4 + 8 * row;
            is_real[row] = own < tile.count;
            index[row] = p.sorted_rows[tile.first + min(own, tile.count - 1)];
        }
    }
};

INLINE AdapterLayer update_of(const AdaptedProduct& p, const AdapterTile& tile) { return tile.layers ? tile.layers[p.layer] : AdapterLayer{}; }

// `shrunk = A·x`, with a block for each tile and each 16 ranks. Its warps take turns along the inputs.
KERNEL(32 * ADAPTER_WARPS) adapter_shrink(AdaptedProduct p) {
    AdapterTile tile = p.tiles[blockIdx.x];
    AdapterLayer update = update_of(p, tile);
    u32 first_rank = blockIdx.y * ADAPTER_TILE;
    take_turn();
    if (first_rank >= update.ranks) return;

    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    TileRows rows(p, tile);
    const bf16* a = update.weights + u64(first_rank + lane / 4) * p.x_stride;
    auto load = [](const bf16* from) { return *reinterpret_cast<const uint4*>(from); };
    f32 sums[2][4] = {};
    // A padded row is a multiple of 32 inputs, so all the lanes of a warp leave the loop together.
    for (u32 input = 32 * warp + 8 * (lane % 4); input < p.x_stride; input += 32 * ADAPTER_WARPS) {
        uint4 upper = load(p.x + u64(rows.index[0]) * p.x_stride + input), lower = load(p.x + u64(rows.index[1]) * p.x_stride + input);
#pragma unroll
        for (int n = 0; n < 2; n++) {
            uint4 weights = load(a + u64(8 * n) * p.x_stride + input);
            mma(sums[n], {upper.x, lower.x, upper.y, lower.y}, weights.x, weights.y);
            mma(sums[n], {upper.z, lower.z, upper.w, lower.w}, weights.z, weights.w);
        }
    }

    __shared__ float4 parts[ADAPTER_WARPS][2][32];
#pragma unroll
    for (int n = 0; n < 2; n++) parts[warp][n][lane] = {sums[n][0], sums[n][1], sums[n][2], sums[n][3]};
    __syncthreads();
    // Each of the first two warps adds up eight of the ranks.
    if (warp >= 2) return;
    float4 total = {};
#pragma unroll
    for (int other = 0; other < ADAPTER_WARPS; other++) {
        float4 part = parts[other][warp][lane];
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    bf16* to = p.shrunk + first_rank + 8 * warp + 2 * (lane % 4);
    if (rows.is_real[0]) word_at(to + u64(rows.index[0]) * p.shrunk_stride) = pack(total.x, total.y);
    if (rows.is_real[1]) word_at(to + u64(rows.index[1]) * p.shrunk_stride) = pack(total.z, total.w);
}

// The lane's eight columns of one half of the product, from `column` on. Those past the layer's width are zero.
INLINE Eight load_product(const AdaptedProduct& p, u32 row, u32 half, u32 column) {
    const bf16* from = p.product + u64(row) * p.product_stride + half * p.width + column;
    if (p.width % 8 == 0 && column < p.width) return Eight::load(from);
    Eight values;
#pragma unroll
    for (u32 i = 0; i < 8; i++) values.values[i] = column + i < p.width ? __bfloat162float(from[i]) : 0.0f;
    return values;
}

// Applies the update to the lane's part of one half of one panel, whose place among the update's panels is `index`.
INLINE void adapt(const AdaptedProduct& p, const AdapterLayer& update, const TileRows& rows, u32 index, Eight (&values)[2]) {
    u32 lane = threadIdx.x % 32;
    if (update.rescaling) {
        const f32* scales = update.rescaling + 2 * ADAPTER_PANEL * index + 8 * (lane % 4);
#pragma unroll
        for (int i = 0; i < 16; i++) values[i / 8].values[i % 8] = fmaf(values[i / 8].values[i % 8], scales[i % 8], scales[ADAPTER_PANEL + i % 8]);
    }
    AdapterPanel panel = update.panels[index];
    auto load = [](const bf16* from) { return *reinterpret_cast<const uint2*>(from); };
    f32 sums[4][4] = {};
    for (u32 rank = 4 * (lane % 4); rank < panel.ranks; rank += ADAPTER_TILE) {
        const bf16* shrunk = p.shrunk + panel.first_rank + rank;
        uint2 upper = load(shrunk + u64(rows.index[0]) * p.shrunk_stride), lower = load(shrunk + u64(rows.index[1]) * p.shrunk_stride);
#pragma unroll
        for (int n = 0; n < 4; n++) {
            // With the columns in this order, the four `mma`s leave a lane with eight neighbours.
            u32 column = lane / 8 * 8 + 2 * n + lane / 4 % 2;
            uint2 weights = load(update.weights + panel.start + column * panel.ranks + rank);
            mma(sums[n], {upper.x, lower.x, upper.y, lower.y}, weights.x, weights.y);
        }
    }
#pragma unroll
    for (int i = 0; i < 16; i++) values[i / 8].values[i % 8] += sums[i % 8 / 2][i / 8 * 2 + i % 2];
}

// `out = gate(product * scale + offset + B·shrunk)`, with a warp for each panel of each tile. The padding stays 0.
KERNEL(32 * ADAPTER_WARPS) adapter_expand(AdaptedProduct p) {
    AdapterTile tile = p.tiles[blockIdx.x];
    AdapterLayer update = update_of(p, tile);
    u32 panel = blockIdx.y * ADAPTER_WARPS + threadIdx.x / 32;
    take_turn();
    if (tile.count == 0 || panel * ADAPTER_PANEL >= p.width) return;

    TileRows rows(p, tile);
    u32 column = panel * ADAPTER_PANEL + 8 * (threadIdx.x % 4);
    bool has_gate = p.epilogue & (SWIGLU | CLAMPED_SWIGLU | GEGLU);
    Eight outputs[2] = {load_product(p, rows.index[0], 0, column), load_product(p, rows.index[1], 0, column)};
    if (update.weights) adapt(p, update, rows, has_gate ? 2 * panel : panel, outputs);
    if (has_gate) {
        Eight ups[2] = {load_product(p, rows.index[0], 1, column), load_product(p, rows.index[1], 1, column)};
        if (update.weights) adapt(p, update, rows, 2 * panel + 1, ups);
#pragma unroll
        for (int i = 0; i < 16; i++) outputs[i / 8].values[i % 8] = activate(p.epilogue, p.limit, outputs[i / 8].values[i % 8], ups[i / 8].values[i % 8]);
    }
#pragma unroll
    for (int row = 0; row < 2; row++) {
        if (!rows.is_real[row]) continue;
        bf16* to = p.out + u64(rows.index[row]) * p.out_stride + column;
        if (p.epilogue & ADD_RESIDUAL) {
            Eight residual = Eight::load(to);
#pragma unroll
            for (int i = 0; i < 8; i++) outputs[row].values[i] += residual.values[i];
        }
        outputs[row].store(to);
    }
}
