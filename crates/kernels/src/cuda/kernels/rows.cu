// The operations that take a block for each row.
#include "common.cuh"

// Embeds tokens, and collects the rows that an expert or the output head multiplies.
KERNEL(ROW_THREADS) gather(Gather p) {
    u32 index = p.indices[blockIdx.x];
    if (index & PICKED) index = p.picked[index & ~PICKED];
    const uint4* from = reinterpret_cast<const uint4*>(p.from + index * p.stride);
    uint4* to = reinterpret_cast<uint4*>(p.to + blockIdx.x * p.stride);
    for (u32 i = threadIdx.x; i < u32(p.stride) / 8; i += ROW_THREADS) to[i] = from[i];
}

KERNEL(ROW_THREADS) rope_angles(Angles p) {
    bf16* out = p.out + blockIdx.x * p.stride;
    for (u32 pair = threadIdx.x; pair < p.pairs; pair += ROW_THREADS) {
        f32 angle = __fmul_rn(f32(p.positions[blockIdx.x]), p.frequencies[pair]);
        // The fast sine is good only within a turn. 2π is taken in two parts, so that whole turns come off exactly.
        f32 turns = rintf(angle * 0.15915494f);
        angle = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
        out[pair] = __float2bfloat16(__cosf(angle) * p.scale);
        out[p.pairs + pair] = __float2bfloat16(__sinf(angle) * p.scale);
    }
}

// A run starts at an even element. An odd width ends in padding, which stays 0.
KERNEL(ROW_THREADS) rms_norm(Norm p) {
    u64 start = u64(blockIdx.x) * p.stride + blockIdx.y * p.width;
    const f32* weight = blockIdx.y < p.first_other ? p.weight : p.other_weight;
    f32 squares = 0;
    for (u32 i = 2 * threadIdx.x; i < p.width; i += 2 * ROW_THREADS) {
        float2 x = unpack(word_at(p.x + start + i));
        squares += x.x * x.x + x.y * x.y;
    }
    f32 scale = rsqrtf(block_reduce<ROW_THREADS>(squares, Sum()) / p.width + p.eps);
    for (u32 i = 2 * threadIdx.x; i < p.width; i += 2 * ROW_THREADS) {
        float2 x = unpack(word_at(p.x + start + i));
        word_at(p.out + start + i) = pack(x.x * scale * weight[i], x.y * scale * weight[i + 1]);
    }
}

KERNEL(ROW_THREADS) rope_and_store(RopeAndStore p) {
    const KvView& kv = p.kv;
    u32 slot = p.slots[blockIdx.x], block = slot / kv.tokens_per_block, token = slot % kv.tokens_per_block;
    u32 half = kv.dim / 2, padded_half = kv.padded_dim / 2, first_value = kv.query_heads + kv.kv_heads;
    const bf16* angles = p.angles + blockIdx.x * p.angles_stride;

    for (u32 item = threadIdx.x; item < (first_value + kv.kv_heads) * padded_half; item += ROW_THREADS) {
        u32 head = item / padded_half, i = item % padded_half;
        bf16* from = p.qkv + u64(blockIdx.x) * kv.qkv_stride + head * kv.dim;
        bool is_query = head < kv.query_heads, is_value = head >= first_value;
        bf16* to = is_query ? from : kv_entry(kv, block, is_value, head - (is_value ? first_value : kv.query_heads), token);
        if (i >= half) {
            if (!is_query) word_at(to + 2 * i) = 0;
            continue;
        }
        f32 a = __bfloat162float(from[i]), b = __bfloat162float(from[half + i]);
        f32 cos = is_value ? 1.0f : __bfloat162float(angles[i]);
        f32 sin = is_value ? 0.0f : __bfloat162float(angles[half + i]);
        to[i] = __float2bfloat16(a * cos - b * sin);
        to[half + i] = __float2bfloat16(b * cos + a * sin);
    }
}
