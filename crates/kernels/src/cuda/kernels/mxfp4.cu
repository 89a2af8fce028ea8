// x·Wᵀ with MXFP4 weights, which are widened to bf16 in registers on their way to the tensor cores.
#include <cutlass/arch/memory_sm80.h>

#include "epilogue.cuh"

INLINE u32 multiply_pairs(u32 a, u32 b) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
    return a;
}

// Nibbles `pair` and `pair + 4` of `codes` as two bf16. Moved into place, E2M1's bits spell its value times 2⁻¹²⁶.
// One product makes two copies of a nibble: at bit 6 for its magnitude, and at bit 12 for its sign.
INLINE u32 widen(u32 codes, int pair, u32 scales) {
    constexpr u32 TWO_TO_126 = 0x7e807e80;
    int shift = 4 * (pair % 2);
    u32 copies = (codes >> 8 * (pair / 2) & 0x000f000f << shift) * (0x1040 >> shift);
    return multiply_pairs(multiply_pairs(copies & 0x81c081c0, TWO_TO_126), scales);
}

// 64 inputs of a block's rows, and a chunk of weights for each warp. The extra 16 bytes put neighbouring rows in
// different banks.
template <int Rows>
struct Stage {
    uint4 x[Rows][8 + 1];
    uint4 weights[GEMM_THREADS / 32][MXFP4_CHUNK_BYTES / 16];
};

INLINE void copy_async(uint4* to, const void* from, bool is_wanted) {
    cutlass::arch::cp_async<16, cutlass::arch::CacheOperation::Global>(to, from, is_wanted);
}

// A sum does not care in which order it takes its inputs. So of each 64, lane 4g + t takes the 16 from 16t, for rows
// g and g + 8 of x and for outputs g, g + 8, g + 16 and g + 24, and all of its loads are 16 bytes wide. The host packs
// the weights in that order.
template <int Down>
INLINE void multiply(const Stage<16 * Down>& stage, f32 (&sums)[Down][4][4]) {
    u32 lane = threadIdx.x % 32;
    const uint4* weights = stage.weights[threadIdx.x / 32];
    u32 exponents = reinterpret_cast<const u32*>(weights + 64)[lane / 2];
#pragma unroll
    for (int eight = 0; eight < 2; eight++) {
        uint4 loaded = weights[32 * eight + lane];
        u32 codes[4] = {loaded.x, loaded.y, loaded.z, loaded.w}, b[4][4];
#pragma unroll
        for (int i = 0; i < 16; i++) b[i / 4][i % 4] = widen(codes[i / 4], i % 4, (exponents >> 8 * (i / 4) & 0xff) * 0x00800080);
#pragma unroll
        for (int m = 0; m < Down; m++) {
            u32 row = 16 * m + lane / 4, at = 2 * (lane % 4) + eight;
            uint4 top = stage.x[row][at], bottom = stage.x[row + 8][at];
#pragma unroll
            for (int n = 0; n < 4; n++) mma(sums[m][n], {top.x, bottom.x, top.y, bottom.y}, b[n][0], b[n][1]);
#pragma unroll
            for (int n = 0; n < 4; n++) mma(sums[m][n], {top.z, bottom.z, top.w, bottom.w}, b[n][2], b[n][3]);
        }
    }
}

// A warp takes 32 outputs of `16 * Down` rows.
template <int Down, int Stages>
INLINE void gemm_mxfp4(const Gemm& p) {
    __shared__ Stage<16 * Down> stages[Stages];
    Work work = find_work(p, 16 * Down);
    if (work.rows == 0) return;
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, column = blockIdx.y * 128 + 32 * warp;
    u32 first_input = blockIdx.z * p.slice, chunks = min(p.slice, p.inputs - first_input) / 64;
    // Outputs and rows past the end repeat the last, and are not written.
    u64 first_chunk = u64(min(column, p.outputs - 32) / 32) * (p.inputs / 64) + first_input / 64;
    const u8* weights = work.matrix + first_chunk * MXFP4_CHUNK_BYTES + 16 * lane;
    const bf16* x[Down];
#pragma unroll
    for (int m = 0; m < Down; m++) {
        u64 row = work.first_row + min(16 * m + threadIdx.x / 8, work.rows - 1);
        x[m] = p.x + row * p.inputs + first_input + 8 * (threadIdx.x % 8);
    }
    auto fetch = [&](u32 chunk) {
        auto& stage = stages[chunk % Stages];
#pragma unroll
        for (int m = 0; m < Down; m++) copy_async(&stage.x[16 * m + threadIdx.x / 8][threadIdx.x % 8], x[m] + 64 * chunk, chunk < chunks);
#pragma unroll
        for (u32 at = 0; at < MXFP4_CHUNK_BYTES / 16; at += 32) {
            bool is_wanted = chunk < chunks && at + lane < MXFP4_CHUNK_BYTES / 16;
            copy_async(stage.weights[warp] + at + lane, weights + chunk * MXFP4_CHUNK_BYTES + 16 * at, is_wanted);
        }
        cutlass::arch::cp_async_fence();
    };

    f32 sums[Down][4][4] = {};
#pragma unroll
    for (u32 chunk = 0; chunk < Stages - 1; chunk++) fetch(chunk);
    for (u32 chunk = 0; chunk < chunks; chunk++) {
        // After this, the chunk has arrived, and every warp is done with the one before it.
        cutlass::arch::cp_async_wait<Stages - 2>();
        __syncthreads();
        fetch(chunk + Stages - 1);
        multiply(stages[chunk % Stages], sums);
    }
    if (gridDim.z > 1 && !merge_slices<16 * Down>(p.split, sums[0][0])) return;
#pragma unroll
    for (int i = 0; i < 2 * Down; i++) {
        int m = i / 2, n = 2 * (i % 2);
        finish(p, work, 16 * m, column + 8 * n, sums[m][n], sums[m][n + 1]);
    }
}

KERNEL(GEMM_THREADS) gemm_mxfp4_16x128(Gemm p) { gemm_mxfp4<1, 4>(p); }
KERNEL(GEMM_THREADS) gemm_mxfp4_64x128(Gemm p) { gemm_mxfp4<4, 3>(p); }
