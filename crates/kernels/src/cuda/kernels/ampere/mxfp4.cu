// x·Wᵀ with MXFP4 weights, which are widened to bf16 in registers on their way to the tensor cores.
#include "epilogue.cuh"

constexpr u32 CHUNK_PIECES = MXFP4_CHUNK_BYTES / 16;

// 64 inputs of a block's rows, and of two bands of weights. The extra 16 bytes put neighbouring rows in different banks.
template <int Rows>
struct Stage {
    uint4 x[Rows][8 + 1];
    uint4 weights[2][CHUNK_PIECES];
};

// The weights are the B operand here, for which 16 outputs are two eights.
template <int Down>
INLINE void multiply(const Stage<16 * Down>& stage, f32 (&sums)[Down][4][4]) {
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, b[2][4][4];
#pragma unroll
    for (int i = 0; i < 2; i++) widen_mxfp4(reinterpret_cast<const u8*>(stage.weights[warp / 2]), warp % 2 * 2 + i, b[i]);
#pragma unroll
    for (int k = 0; k < 4; k++) {
#pragma unroll
        for (int m = 0; m < Down; m++) {
            auto a = load_matrices(&stage.x[16 * m + lane % 16][2 * k + lane / 16]);
#pragma unroll
            for (int n = 0; n < 4; n++) mma(sums[m][n], {a[0], a[1], a[2], a[3]}, b[n / 2][k][n % 2], b[n / 2][k][n % 2 + 2]);
        }
    }
}

// A warp takes 32 outputs of `16 * Down` rows.
template <int Down, int Stages>
INLINE void gemm_mxfp4(const Gemm& p) {
    __shared__ Stage<16 * Down> stages[Stages];
    if (blockIdx.x >= count_tiles(p)) return;
    Work work = find_work(p, blockIdx.x);
    u32 half = threadIdx.x / 64, own = threadIdx.x % 64, column = blockIdx.y * 128 + threadIdx.x / 32 * 32;
    u32 first_input = blockIdx.z * p.slice, chunks = min(p.slice, p.inputs - first_input) / 64;
    // Outputs past the end repeat the last band, and rows past it are not loaded. Neither is written.
    u64 first_chunk = u64(min(column, p.outputs - 1) / BAND) * (p.inputs / 64) + first_input / 64;
    const u8* weights = work.matrix + first_chunk * MXFP4_CHUNK_BYTES + 16 * own;
    const bf16* x = p.x + u64(work.first_row + threadIdx.x / 8) * p.inputs + first_input + 8 * (threadIdx.x % 8);
    auto fetch = [&](u32 chunk) {
        auto& stage = stages[chunk % Stages];
#pragma unroll
        for (int m = 0; m < Down; m++) {
            u32 row = 16 * m + threadIdx.x / 8;
            copy_async(&stage.x[row][threadIdx.x % 8], x + u64(16 * m) * p.inputs + 64 * chunk, chunk < chunks && row < work.rows);
        }
#pragma unroll
        for (u32 at = 0; at < CHUNK_PIECES; at += 64) {
            bool is_wanted = chunk < chunks && at + own < CHUNK_PIECES;
            copy_async(stage.weights[half] + at + own, weights + chunk * MXFP4_CHUNK_BYTES + 16 * at, is_wanted);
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
    if (gridDim.z > 1 && !merge_slices<16 * Down>(p.split, work, sums[0][0])) return;
#pragma unroll
    for (int i = 0; i < 16 * Down; i++) sums[i / 16][i / 4 % 4][i % 4] *= MXFP4_SUM_SCALE;
#pragma unroll
    for (int i = 0; i < 2 * Down; i++) {
        int m = i / 2, n = 2 * (i % 2);
        finish(p, work, 16 * m, column + 8 * n, sums[m][n], sums[m][n + 1]);
    }
}

KERNEL(GEMM_THREADS) gemm_mxfp4_16x128(Gemm p) { gemm_mxfp4<1, 4>(p); }
KERNEL(GEMM_THREADS) gemm_mxfp4_64x128(Gemm p) { gemm_mxfp4<4, 3>(p); }
