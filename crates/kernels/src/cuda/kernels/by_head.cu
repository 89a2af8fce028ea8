// x·Wᵀ with a matrix for each head, on the tensor cores of every architecture.
//
// A head has only a few hundred inputs, so memory is the limit for any number of rows, and one size of tile serves.
#include <cutlass/arch/memory_sm80.h>

#include "matrix.cuh"

constexpr u32 STAGES = 3;
// A thread copies the same 16 bytes of every so many lines.
constexpr u32 LINES_AT_ONCE = ROW_THREADS / 8;

// `ALIGN` inputs of one row or one output. The extra 16 bytes put neighbouring lines in different banks.
using Line = uint4[8 + 1];

struct Stage {
    Line x[BY_HEAD_TILE];
    Line weights[BY_HEAD_TILE];
};
static_assert(STAGES * sizeof(Stage) == BY_HEAD_SHARED_BYTES);

INLINE u32 first_row() { return blockIdx.x * BY_HEAD_TILE; }
INLINE u32 first_output() { return blockIdx.y * BY_HEAD_TILE; }
INLINE u32 head() { return blockIdx.z; }
INLINE u32 count_steps(const GemmByHead& p) { return (p.inputs + ALIGN - 1) / ALIGN; }

// What is not wanted becomes zeros.
INLINE void copy_or_clear(uint4* to, const void* from, bool is_wanted) {
    cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(to, from, is_wanted);
}

INLINE void fetch_weights(const GemmByHead& p, u32 step, Stage& stage) {
    u32 eight = threadIdx.x % 8;
#pragma unroll
    for (u32 first_line = 0; first_line < BY_HEAD_TILE; first_line += LINES_AT_ONCE) {
        u32 line = first_line + threadIdx.x / 8;
        u32 output = first_output() + line;
        u64 piece = locate(head() * p.outputs + output, 8 * step + eight, 8 * count_steps(p));
        copy_or_clear(&stage.weights[line][eight], p.matrix + 8 * piece, output < p.outputs);
    }
}

// The inputs past a head's end belong to the next head, and must become zeros. Rows past the end are never stored, so
// they may hold anything.
INLINE void fetch_rows(const GemmByHead& p, u32 step, Stage& stage) {
    u32 eight = threadIdx.x % 8;
    u32 input = ALIGN * step + 8 * eight;
    u32 lines = min(BY_HEAD_TILE, p.rows - first_row());
#pragma unroll 1
    for (u32 line = threadIdx.x / 8; line < lines; line += LINES_AT_ONCE) {
        const bf16* from = p.x + u64(first_row() + line) * p.x_stride + head() * p.inputs + input;
        uint4* to = &stage.x[line][eight];
        if (p.inputs % 8 == 0) {
            copy_or_clear(to, from, input < p.inputs);
        } else {
            // The heads are not aligned for an asynchronous copy.
#pragma unroll 1
            for (u32 i = 0; i < 8; i++) reinterpret_cast<bf16*>(to)[i] = input + i < p.inputs ? from[i] : bf16{};
        }
    }
}

INLINE void store_pair(const GemmByHead& p, u32 row, u32 output, f32 first, f32 second) {
    if (row >= p.rows || output >= p.outputs) return;
    bf16* to = p.out + u64(row) * p.out_stride + head() * p.outputs + output;
    if (p.outputs % 2 == 0) {
        word_at(to) = pack(first, second);
        return;
    }
    to[0] = __float2bfloat16(first);
    if (output + 1 < p.outputs) to[1] = __float2bfloat16(second);
}

// A warp takes 16 outputs of all the tile's rows.
KERNEL(ROW_THREADS) gemm_by_head(GemmByHead p) {
    extern __shared__ __align__(16) u8 shared[];
    auto* stages = reinterpret_cast<Stage*>(shared);
    u32 lane = threadIdx.x % 32;
    u32 first_line = threadIdx.x / 32 * 16;
    u32 steps = count_steps(p);

    // Weights do not depend on earlier kernels, so the first are fetched while those end.
    let_next_kernel_start();
    for (u32 step = 0; step < min(steps, STAGES - 1); step++) fetch_weights(p, step, stages[step]);
    wait_for_earlier_kernels();
    for (u32 step = 0; step < STAGES - 1; step++) {
        if (step < steps) fetch_rows(p, step, stages[step]);
        cutlass::arch::cp_async_fence();
    }

    f32 sums[BY_HEAD_TILE / 16][2][4] = {};
    for (u32 step = 0; step < steps; step++) {
        // After this, the stage has arrived, and every warp is done with the one before it.
        cutlass::arch::cp_async_wait<STAGES - 2>();
        __syncthreads();
        u32 ahead = step + STAGES - 1;
        if (ahead < steps) {
            fetch_weights(p, ahead, stages[ahead % STAGES]);
            fetch_rows(p, ahead, stages[ahead % STAGES]);
        }
        cutlass::arch::cp_async_fence();

        // The weights are the B operand, for which 16 outputs are two eights.
        const Stage& stage = stages[step % STAGES];
        cutlass::Array<u32, 4> b[ALIGN / 16];
#pragma unroll
        for (int k = 0; k < ALIGN / 16; k++) b[k] = load_matrices(&stage.weights[first_line + lane % 16][2 * k + lane / 16]);
#pragma unroll
        for (int m = 0; m < BY_HEAD_TILE / 16; m++) {
            if (first_row() + 16 * m >= p.rows) break;
#pragma unroll
            for (int k = 0; k < ALIGN / 16; k++) {
                auto a = load_matrices(&stage.x[16 * m + lane % 16][2 * k + lane / 16]);
#pragma unroll
                for (int n = 0; n < 2; n++) mma(sums[m][n], {a[0], a[1], a[2], a[3]}, b[k][n], b[k][n + 2]);
            }
        }
    }

#pragma unroll
    for (int m = 0; m < BY_HEAD_TILE / 16; m++) {
#pragma unroll
        for (int n = 0; n < 2; n++) {
            u32 row = first_row() + 16 * m + lane / 4;
            u32 output = first_output() + first_line + 8 * n + 2 * (lane % 4);
            store_pair(p, row, output, sums[m][n][0], sums[m][n][1]);
            store_pair(p, row + 8, output, sums[m][n][2], sums[m][n][3]);
        }
    }
}
