// What the GEMMs of every architecture share: a tile's rows and matrix, MXFP4's values, and the gate.
#pragma once

#include "activation.cuh"

// Some rows, and the matrix that multiplies them.
struct Work {
    const u8* matrix;
    u32 first_row;
    u32 rows;
};

// The experts' tiles are read past the L1 cache, which may hold an earlier layer's while kernels overlap.
INLINE u32 count_tiles(const Gemm& p) { return p.matrix ? (p.rows + p.tile_rows - 1) / p.tile_rows : __ldcg(p.tile_count); }

INLINE Work find_work(const Gemm& p, u32 tile) {
    if (p.matrix) return {p.matrix, tile * p.tile_rows, min(p.tile_rows, p.rows - tile * p.tile_rows)};
    const Tile& own = p.tiles[tile];
    return {p.experts[__ldcg(&own.expert)], __ldcg(&own.first_row), __ldcg(&own.rows)};
}

// Moved into place, E2M1's bits spell its value times 2⁻¹²⁶, and the host's scales make up only part of that. Sums make
// up the rest, which saves a product for each weight.
constexpr f32 MXFP4_SUM_SCALE = 1ull << (126 - MXFP4_SCALE_BIAS);

// One of the four pairs in a word of E2M1 codes, moved into place.
INLINE u32 place_e2m1(u32 codes, int pair) {
    // A product moves a sign and a magnitude by different amounts.
    u32 pairs[4] = {codes, codes << 3, (codes & 0x40074007) * 66, (codes >> 3 & 0x05c005c0) * 33};
    return pairs[pair] & 0x81c081c0;
}

// Of 16 rows by 64 inputs, a lane has four sets of four pairs. Set `word` is in row `g + 8 * (word % 2)`, and its pair is
// inputs `32 * (word / 2) + 8 * pair + 2t` and the next. This is that pair's place among four A operands of `mma`.
INLINE u32& operand_of(u32 (&operands)[4][4], int word, int pair) { return operands[word / 2 * 2 + pair / 2][pair % 2 * 2 + word % 2]; }

// 16 rows by 64 inputs of a chunk of MXFP4, as four A operands of `mma`. `matrix.rs` describes the layout.
INLINE void widen_mxfp4(const u8* chunk, u32 sixteen, u32 (&operands)[4][4]) {
    u32 lane = 32 * sixteen + threadIdx.x % 32;
    uint4 loaded = reinterpret_cast<const uint4*>(chunk)[lane];
    u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
    u32 exponents = reinterpret_cast<const u32*>(chunk + BAND * ALIGN / 2)[lane / 4];
#pragma unroll
    for (int word = 0; word < 4; word++) {
        u32 scales = __byte_perm(exponents, 0, 0x4040 + 0x0101 * word) << 7;
#pragma unroll
        for (int pair = 0; pair < 4; pair++) operand_of(operands, word, pair) = fma_pairs(place_e2m1(words[word], pair), scales);
    }
}

INLINE bool has_gate(const Gemm& p) { return p.epilogue & (SWIGLU | CLAMPED_SWIGLU | GEGLU); }

INLINE f32 activate(const Gemm& p, f32 gate, f32 up) { return activate(p.epilogue, p.limit, gate, up); }
