// Routing, sorting and mixing for a layer of experts, and the GEMM that reads MXFP4.
#include "epilogue.cuh"

// A warp for each row picks its experts, best first.
KERNEL(32) route(Mixture p) {
    const bf16* scores = p.scores + u64(blockIdx.x) * p.scores_stride;
    auto score = [&](u32 expert) { return __bfloat162float(scores[expert]); };
    u32* chosen = p.expert_of_choice + blockIdx.x * p.top_k;
    f32 best = 0, total = 0;
    u64 last = ~0ull;
    for (u32 rank = 0; rank < p.top_k; rank++) {
        // Keys differ and are never 0, so even scores that are NaN choose experts that exist.
        u64 next = 0;
        for (u32 expert = threadIdx.x; expert < p.experts; expert += 32) {
            u64 key = u64(ordered_bits(score(expert))) << 32 | (MAX_EXPERTS - expert);
            if (key < last) next = max(next, key);
        }
        last = warp_reduce(next, Max());
        u32 expert = MAX_EXPERTS - u32(last);
        if (rank == 0) best = score(expert);
        total += fast_exp2(LOG2_E * (score(expert) - best));
        if (threadIdx.x == rank % 32) chosen[rank] = expert;
    }
    if (!p.normalize) {
        total = 0;
        for (u32 expert = threadIdx.x; expert < p.experts; expert += 32) total += fast_exp2(LOG2_E * (score(expert) - best));
        total = warp_reduce(total, Sum());
    }
    for (u32 rank = threadIdx.x; rank < p.top_k; rank += 32) {
        p.weight_of_choice[blockIdx.x * p.top_k + rank] = fast_exp2(LOG2_E * (score(chosen[rank]) - best)) / total;
    }
}

// One block counts the choices into slots, and cuts each expert's slots into tiles. The order within an expert
// varies from run to run, which no row's result depends on.
KERNEL(ROW_THREADS) sort_choices(Mixture p) {
    __shared__ u32 counts[MAX_EXPERTS], next_slot[MAX_EXPERTS];
    u32 choices = p.rows * p.top_k;
    for (u32 expert = threadIdx.x; expert < p.experts; expert += ROW_THREADS) counts[expert] = 0;
    for (u32 tile = threadIdx.x; tile < p.tile_count; tile += ROW_THREADS) p.tiles[tile] = {0, 0, 0};
    __syncthreads();
    for (u32 choice = threadIdx.x; choice < choices; choice += ROW_THREADS) atomicAdd(&counts[p.expert_of_choice[choice]], 1);
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < p.experts; expert += ROW_THREADS) {
        u32 slot = 0, tile = 0, shift = __ffs(p.tile_rows) - 1;
        for (u32 earlier = 0; earlier < expert; earlier++) {
            slot += counts[earlier];
            tile += (counts[earlier] + p.tile_rows - 1) >> shift;
        }
        next_slot[expert] = slot;
        for (u32 done = 0; done < counts[expert]; done += p.tile_rows) {
            p.tiles[tile++] = {expert, slot + done, min(p.tile_rows, counts[expert] - done)};
        }
    }
    __syncthreads();
    for (u32 choice = threadIdx.x; choice < choices; choice += ROW_THREADS) {
        u32 slot = atomicAdd(&next_slot[p.expert_of_choice[choice]], 1);
        p.slot_of_choice[choice] = slot;
        p.row_of_slot[slot] = choice / p.top_k;
    }
}

// A block for each row adds its experts' outputs to the residual, in order of rank.
KERNEL(ROW_THREADS) mix(Mixture p) {
    for (u32 i = 2 * threadIdx.x; i < p.stride; i += 2 * ROW_THREADS) {
        u32& word = word_at(p.out + u64(blockIdx.x) * p.stride + i);
        float2 sum = unpack(word);
        for (u32 choice = blockIdx.x * p.top_k; choice < (blockIdx.x + 1) * p.top_k; choice++) {
            float2 y = unpack(word_at(p.outputs + u64(p.slot_of_choice[choice]) * p.stride + i));
            sum = {sum.x + p.weight_of_choice[choice] * y.x, sum.y + p.weight_of_choice[choice] * y.y};
        }
        word = pack(sum.x, sum.y);
    }
}

INLINE u32 multiply_pairs(u32 a, u32 b) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
    return a;
}

// Nibbles 0 and 4 of `codes` as two bf16. Moved into place, E2M1's bits spell its value times 2⁻¹²⁶.
INLINE u32 widen(u32 codes, u32 scales) {
    constexpr u32 TWO_TO_126 = 0x7e807e80;
    return multiply_pairs(multiply_pairs((codes & 0x00070007) << 6 | (codes & 0x00080008) << 12, TWO_TO_126), scales);
}

// A warp takes 32 outputs, whose weights go from memory straight into registers: the host packs them in that order.
//
// A sum does not care in which order it takes its inputs. So of each 64, lane 4g + t takes the 16 from 16t, for rows
// g and g + 8 of x and for outputs g, g + 8, g + 16 and g + 24, and all of its loads are 16 bytes wide.
template <int Down>
INLINE void gemm_mxfp4(const Gemm& p) {
    Work work = find_work(p, 16 * Down);
    u32 lane = threadIdx.x % 32, column = blockIdx.y * 128 + threadIdx.x / 32 * 32, chunks = p.inputs / 64;
    if (work.rows == 0 || column >= p.outputs) return;
    const u8* weights = work.matrix + u64(column / 32) * chunks * MXFP4_CHUNK_BYTES;
    const uint4* x[Down][2];
#pragma unroll
    for (int i = 0; i < 2 * Down; i++) {
        u64 row = work.first_row + min(8 * i + lane / 4, work.rows - 1);
        x[i / 2][i % 2] = reinterpret_cast<const uint4*>(p.x + row * p.inputs) + 2 * (lane % 4);
    }

    f32 sums[Down][4][4] = {};
#pragma unroll(Down == 1 ? 4 : 1)
    for (u32 chunk = 0; chunk < chunks; chunk++, weights += MXFP4_CHUNK_BYTES) {
        u32 exponents = __ldg(reinterpret_cast<const u32*>(weights + 1024) + lane / 2);
#pragma unroll
        for (int eight = 0; eight < 2; eight++) {
            uint4 loaded = __ldg(reinterpret_cast<const uint4*>(weights) + 32 * eight + lane);
            u32 codes[4] = {loaded.x, loaded.y, loaded.z, loaded.w}, b[4][4];
#pragma unroll
            for (int i = 0; i < 16; i++) {
                b[i / 4][i % 4] = widen(codes[i / 4] >> 4 * (i % 4), (exponents >> 8 * (i / 4) & 0xff) * 0x00800080);
            }
#pragma unroll
            for (int m = 0; m < Down; m++) {
                uint4 top = __ldg(x[m][0] + 8 * chunk + eight), bottom = __ldg(x[m][1] + 8 * chunk + eight);
#pragma unroll
                for (int n = 0; n < 4; n++) {
                    mma(sums[m][n], {top.x, bottom.x, top.y, bottom.y}, b[n][0], b[n][1]);
                    mma(sums[m][n], {top.z, bottom.z, top.w, bottom.w}, b[n][2], b[n][3]);
                }
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 2 * Down; i++) {
        int m = i / 2, n = 2 * (i % 2);
        finish(p, work, 16 * m, column + 8 * n, sums[m][n], sums[m][n + 1]);
    }
}

KERNEL(128) gemm_mxfp4_16x128(Gemm p) { gemm_mxfp4<1>(p); }
KERNEL(128) gemm_mxfp4_64x128(Gemm p) { gemm_mxfp4<4>(p); }
