// The operations that go row by row.
//
// When decoding they are bound by latency, and each turn of a loop is one more trip to memory. So a row gets about as
// many threads as it has accesses.
#include "fp8.cuh"
#include "matrix.cuh"

KERNEL(MAX_THREADS) embed(Gather p) {
    take_turn();
    u32 token = p.indices[blockIdx.x], eights = p.stride / 8;
    if (token & PICKED) token = p.picked[token & ~PICKED];
    uint4* to = reinterpret_cast<uint4*>(p.to + blockIdx.x * p.stride);
    for (u32 i = threadIdx.x; i < eights; i += blockDim.x) to[i] = reinterpret_cast<const uint4*>(p.from)[locate(token, i, eights)];
}

// Collects the rows that the output head multiplies, or those that a draft head begins from.
KERNEL(MAX_THREADS) gather(Gather p) {
    take_turn();
    const uint4* from = reinterpret_cast<const uint4*>(p.from + p.indices[blockIdx.x] * p.stride);
    uint4* to = reinterpret_cast<uint4*>(p.to + blockIdx.x * p.stride);
    for (u32 i = threadIdx.x; i < u32(p.stride) / 8; i += blockDim.x) to[i] = from[i];
}

KERNEL(ROW_THREADS) rope_angles(Angles p) {
    take_turn();
    bf16* out = p.out + blockIdx.x * p.stride;
    const f32* frequencies = p.is_long && p.is_long[blockIdx.x] ? p.long_frequencies : p.frequencies;
    for (u32 pair = threadIdx.x; pair < p.pairs; pair += ROW_THREADS) {
        u32 position = p.positions[p.axes ? 3 * blockIdx.x + u32(p.axes[pair]) : blockIdx.x];
        f32 angle = __fmul_rn(f32(position), frequencies[pair]);
        // The fast sine is good only within a turn. 2π is taken in two parts, so that whole turns come off exactly.
        f32 turns = rintf(angle * 0.15915494f);
        angle = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
        out[pair] = __float2bfloat16(__cosf(angle) * p.scale);
        out[p.pairs + pair] = __float2bfloat16(__sinf(angle) * p.scale);
    }
}

// The padding stays 0. A thread's first eight and their weights stay in registers, which is all of most rows.
KERNEL(MAX_THREADS) rms_norm(Norm p) {
    const bf16* x = p.x + u64(blockIdx.x) * p.stride;
    u32 first = 8 * threadIdx.x, step = 8 * blockDim.x;
    auto weights_at = [&](u32 i) {
        float4 low = *reinterpret_cast<const float4*>(p.weight + i), high = *reinterpret_cast<const float4*>(p.weight + i + 4);
        return Eight{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    };
    let_next_kernel_start();
    Eight weights = first < p.stride ? weights_at(first) : Eight{};
    wait_for_earlier_kernels();
    Eight own = first < p.stride ? Eight::load(x + first) : Eight{};
    f32 squares = 0, largest = 0;
    auto measure = [&](const Eight& values, const Eight& weights) {
#pragma unroll
        for (int j = 0; j < 8; j++) {
            squares += values.values[j] * values.values[j];
            largest = fmaxf(largest, fabsf(values.values[j] * weights.values[j]));
        }
    };
    measure(own, weights);
    for (u32 i = first + step; i < p.stride; i += step) measure(Eight::load(x + i), weights_at(i));
    f32 scale = rsqrtf(block_reduce(squares, Sum()) / p.width + p.eps);
    Fp8Scale fp8(p.quantized.codes ? block_reduce(largest, Max()) * scale : 0.0f);
    if (p.quantized.codes && threadIdx.x == 0) p.quantized.scales[blockIdx.x] = fp8.scale;
    for (u32 i = first; i < p.stride; i += step) {
        if (i > first) own = Eight::load(x + i), weights = weights_at(i);
#pragma unroll
        for (int j = 0; j < 8; j++) own.values[j] = own.values[j] * scale * weights.values[j];
        own.store(p.out + u64(blockIdx.x) * p.stride + i);
        if (p.quantized.codes) *reinterpret_cast<uint2*>(p.quantized.codes + u64(blockIdx.x) * p.stride + i) = fp8.round(own.packed());
    }
}

// For the inputs of a GEMM in FP8, when the kernel that wrote them could not round them itself.
KERNEL(MAX_THREADS) quantize(Quantize p) {
    take_turn();
    u32 stride = p.quantized.stride;
    for (u32 first = 0; first < stride; first += 8 * blockDim.x) {
        u32 column = first + 8 * threadIdx.x;
        uint4 eight = column < stride ? *reinterpret_cast<const uint4*>(p.x + u64(blockIdx.x) * stride + column) : uint4{};
        Fp8Scale scale = scale_of_group(eight);
        if (column < stride) store_fp8(p.quantized, blockIdx.x, column, scale.round(eight), scale);
    }
}

// A warp for each head.
KERNEL(ROW_THREADS) qk_norm(HeadNorm p) {
    take_turn();
    u32 head = (blockIdx.y * ROW_THREADS + threadIdx.x) / 32;
    if (head >= p.heads) return;
    bf16* x = p.qkv + u64(blockIdx.x) * p.stride + head * p.dim;
    const f32* weight = head < p.query_heads ? p.query_weight : p.key_weight;
    f32 squares = 0;
    for (u32 i = threadIdx.x % 32 * 2; i < p.dim; i += 64) {
        float2 pair = unpack(word_at(x + i));
        squares += pair.x * pair.x + pair.y * pair.y;
    }
    f32 scale = rsqrtf(warp_reduce(squares, Sum()) / p.dim + p.eps);
    for (u32 i = threadIdx.x % 32 * 2; i < p.dim; i += 64) {
        float2 pair = unpack(word_at(x + i));
        word_at(x + i) = pack(pair.x * scale * weight[i], pair.y * scale * weight[i + 1]);
    }
}

// A warp for each head, whose lanes take two elements at a time: first the pairs that turn, and then neighbours, which
// are only copied. A lane loads two such pairs before it stores either.
template <class Element>
INLINE void rotate_and_store(const RopeAndStore& p) {
    const KvView& kv = p.kv;
    u32 head = (blockIdx.y * ROW_THREADS + threadIdx.x) / 32, first_value = kv.query_heads + kv.kv_heads;
    u32 slot = p.slots ? p.slots[blockIdx.x] : 0;
    take_turn();
    if (head >= first_value + kv.kv_heads || slot == NONE) return;
    bool is_query = head < kv.query_heads, is_value = head >= first_value;
    bf16* from = p.qkv + u64(blockIdx.x) * kv.qkv_stride + head * kv.dim;
    u32 kv_head = head - (is_value ? first_value : kv.query_heads);
    Element* entry = kv_entry<Element>(kv, slot / kv.tokens_per_block, is_value, kv_head, slot % kv.tokens_per_block);
    bool is_fp8 = sizeof(Element) == 1 && !is_query;
    bf16* to = is_query ? from : reinterpret_cast<bf16*>(entry);
    f32 scale = is_value ? kv.value_scale : kv.key_scale;
    const bf16* angles = p.angles + u64(blockIdx.x) * p.angles_stride;
    u32 turning = is_value ? 0 : p.pairs, written = is_query ? turning : kv.padded_dim / 2;

    for (u32 first = threadIdx.x % 32; first < written; first += 64) {
        float2 pairs[2] = {};
#pragma unroll
        for (int turn = 0; turn < 2; turn++) {
            u32 i = first + 32 * turn;
            if (i < turning) {
                f32 a = __bfloat162float(from[i]), b = __bfloat162float(from[turning + i]);
                f32 cos = __bfloat162float(angles[i]), sin = __bfloat162float(angles[turning + i]);
                pairs[turn] = {a * cos - b * sin, b * cos + a * sin};
            } else if (!is_query && 2 * i < kv.dim) {
                pairs[turn] = unpack(word_at(from + 2 * i));
            }
        }
#pragma unroll
        for (int turn = 0; turn < 2; turn++) {
            u32 i = first + 32 * turn;
            if (is_fp8) {
                u32 codes = round_to_fp8(__fdividef(pairs[turn].x, scale), __fdividef(pairs[turn].y, scale));
                u8* bytes = reinterpret_cast<u8*>(entry);
                if (i < turning) bytes[i] = codes, bytes[turning + i] = codes >> 8;
                else if (i < written) reinterpret_cast<unsigned short*>(bytes)[i] = codes;
            } else if (i < turning) {
                to[i] = __float2bfloat16(pairs[turn].x);
                to[turning + i] = __float2bfloat16(pairs[turn].y);
            } else if (i < written) {
                word_at(to + 2 * i) = pack(pairs[turn].x, pairs[turn].y);
            }
        }
    }
}

KERNEL(ROW_THREADS) rope_and_store(RopeAndStore p) { rotate_and_store<bf16>(p); }
KERNEL(ROW_THREADS) rope_and_store_fp8(RopeAndStore p) { rotate_and_store<u8>(p); }
