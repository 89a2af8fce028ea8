// Merges the results of the pieces that decoding attention has cut a context into.
#include "../softmax.cuh"
#include "task.cuh"

// Two columns of a row, over some of its positions.
struct Part {
    float2 sums = {};
    f32 max = NEG_INF, total = 0;

    INLINE void add(const Part& other) {
        f32 raised = fmaxf(max, other.max), base = raised == NEG_INF ? 0.0f : raised;
        f32 own = fast_exp2(max - base), theirs = fast_exp2(other.max - base);
        sums = {own * sums.x + theirs * other.sums.x, own * sums.y + theirs * other.sums.y};
        total = own * total + theirs * other.total;
        max = raised;
    }
};

// A block takes a group of columns of one row at a time, with two pairs to a lane. Its warps share out the parts, and
// each loads several at once, since a load is a trip to the L2 cache with nothing else to do.
KERNEL(ROW_THREADS) merge_attention(Attention p) {
    constexpr u32 WARPS = ROW_THREADS / 32, AT_ONCE = 4;
    __shared__ float4 of_warp[WARPS][2][32];
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, width = p.kv.query_heads * p.kv.dim, groups = (width + FP8_GROUP - 1) / FP8_GROUP;
    AttentionMerge merge = p.merges[blockIdx.x / groups];
    take_turn();
    for (u32 item = blockIdx.x; merge.parts > 0;) {
        u32 column = item % groups * FP8_GROUP + 4 * lane;
        // Columns past the end repeat the last.
        u32 columns[2] = {min(column, width - 2), min(column + 2, width - 2)}, heads[2] = {columns[0] / p.kv.dim, columns[1] / p.kv.dim};
        Part merged[2];
        for (u32 first = warp; first < merge.parts; first += WARPS * AT_ONCE) {
            Part parts[2 * AT_ONCE];
#pragma unroll
            for (u32 i = 0; i < 2 * AT_ONCE; i++) {
                u32 part = first + i / 2 * WARPS;
                if (part >= merge.parts) continue;
                const float2* slot = reinterpret_cast<float2*>(p.partials) + (merge.first_slot + part * merge.slot_step) * (p.out_stride / 2 + p.kv.query_heads);
                float2 softmax = __ldcg(slot + p.out_stride / 2 + heads[i % 2]);
                parts[i] = {__ldcg(slot + columns[i % 2] / 2), softmax.x, softmax.y};
            }
#pragma unroll
            for (u32 i = 0; i < 2 * AT_ONCE; i++) merged[i % 2].add(parts[i]);
        }
#pragma unroll
        for (int i = 0; i < 2; i++) of_warp[warp][i][lane] = {merged[i].sums.x, merged[i].sums.y, merged[i].max, merged[i].total};
        __syncthreads();

        if (warp == 0) {
            u32 pairs[2];
#pragma unroll
            for (int i = 0; i < 2; i++) {
#pragma unroll
                for (u32 other = 1; other < WARPS; other++) {
                    float4 part = of_warp[other][i][lane];
                    merged[i].add({{part.x, part.y}, part.z, part.w});
                }
                f32 scale = output_scale(p, heads[i], merged[i].max, merged[i].total);
                pairs[i] = pack(merged[i].sums.x * scale, merged[i].sums.y * scale);
                if (p.out && column + 2 * i < width) word_at(p.out + u64(merge.row) * p.out_stride + columns[i]) = pairs[i];
            }
            if (p.quantized.codes) {
                Fp8Scale scale(warp_reduce(fmaxf(largest_size(pairs[0]), largest_size(pairs[1])), Max()));
                *reinterpret_cast<u32*>(p.quantized.codes + u64(merge.row) * p.quantized.stride + column) = scale.round(pairs[0], pairs[1]);
                if (lane == 0) p.quantized.scales[item % groups * p.quantized.scales_stride + merge.row] = scale.scale;
            }
        }
        item += gridDim.x;
        if (item >= p.count * groups) return;
        merge = p.merges[item / groups];
        __syncthreads();
    }
}
