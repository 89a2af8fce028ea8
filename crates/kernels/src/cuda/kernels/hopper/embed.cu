// Embeddings from the FP8 and packed weights of Hopper's GEMMs, with a block for each token.
#include "../fp8.cuh"
#include "formats.cuh"

INLINE u32 token_of_block(const Gather& p) {
    take_turn();
    u32 token = p.indices[blockIdx.x];
    return token & PICKED ? p.picked[token & ~PICKED] : token;
}

// A warp widens 64 inputs of the 16 rows that the token's is among, and the four lanes that have that row store it.
template <class Format>
INLINE void embed_packed(const PackedGather& p) {
    u32 token = token_of_block(p.gather), lane = threadIdx.x % 32;
    const u8* matrix = reinterpret_cast<const u8*>(p.gather.from);
    if (lane / 4 != token % 8) return;
    f32 scale = Format::HAS_OUTPUT_SCALES ? *scales_of_output(p.chunks, matrix, token) : 1.0f;
    for (u32 half = threadIdx.x / 32; half < p.gather.stride / ALIGN; half += ROW_THREADS / 32) {
        u32 operands[4][4];
        const u8* step = matrix + token / BAND * p.chunks.band_bytes + half / 2 * p.chunks.step_bytes;
        Format::widen(p.chunks, step, half % 2, token % BAND / 16, operands);
        auto* row = reinterpret_cast<unsigned short*>(p.gather.to + blockIdx.x * p.gather.stride);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float2 pair = unpack(token % 16 < 8 ? operands[i / 2][i % 2 * 2] : operands[i / 2][i % 2 * 2 + 1]);
            u32 values = pack(pair.x * Format::SUM_SCALE * scale, pair.y * Format::SUM_SCALE * scale);
            u32 column = half * ALIGN + 8 * i + 2 * (lane % 4);
            uint2 inputs = p.order ? *reinterpret_cast<const uint2*>(p.order + column) : uint2{column, column + 1};
            row[inputs.x] = values, row[inputs.y] = values >> 16;
        }
    }
}

KERNEL(ROW_THREADS) embed_nvfp4(PackedGather p) { embed_packed<Nvfp4>(p); }
KERNEL(ROW_THREADS) embed_affine4(PackedGather p) { embed_packed<Affine4>(p); }
KERNEL(ROW_THREADS) embed_two_level4(PackedGather p) { embed_packed<TwoLevel4>(p); }
KERNEL(ROW_THREADS) embed_table4(PackedGather p) { embed_packed<Table4>(p); }
KERNEL(ROW_THREADS) embed_int8(PackedGather p) { embed_packed<Int8>(p); }

KERNEL(ROW_THREADS) embed_fp8(PackedGather p) {
    u32 token = token_of_block(p.gather);
    const u8* matrix = reinterpret_cast<const u8*>(p.gather.from);
    const u8* row = matrix + token / BAND * p.chunks.band_bytes + token % BAND * PACKED_INPUTS;
    for (u32 input = 2 * threadIdx.x; input < p.gather.stride; input += 2 * ROW_THREADS) {
        u32 step = input / PACKED_INPUTS, place = input % PACKED_INPUTS ^ token % 8 * 16;
        float2 pair = unpack(widen_fp8<0, 1>(*reinterpret_cast<const unsigned short*>(row + step * p.chunks.step_bytes + place)));
        f32 scale = scales_of_output(p.chunks, matrix, token)[min(step, p.chunks.scales_per_output - 1)];
        word_at(p.gather.to + blockIdx.x * p.gather.stride + input) = pack(pair.x * scale, pair.y * scale);
    }
}
