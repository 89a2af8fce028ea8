// x·Wᵀ and embeddings with quantized weights, on every architecture. Weights are widened to bf16 in shared memory, on
// their way to the tensor cores.
#include "ampere/epilogue.cuh"
#include "encoded.cuh"

// `ALIGN` inputs of one row. The extra 16 bytes put neighbouring rows in different banks.
using Line = uint4[8 + 1];

// Every thread reads the description of its part again and again, so it is kept in shared memory. Few matrices have more
// parts than this, and theirs are read where they are.
constexpr u32 MOST_SHARED_PARTS = 6;

INLINE const EncodedHeader* share_description(const EncodedHeader* header) {
    __shared__ u64 copy[(sizeof(EncodedHeader) + MOST_SHARED_PARTS * sizeof(EncodedPart)) / sizeof(u64)];
    __shared__ u32 parts;
    if (threadIdx.x == 0) parts = header->parts;
    __syncthreads();
    if (parts > MOST_SHARED_PARTS) return header;
    static_assert(sizeof(copy) <= GEMM_THREADS * sizeof(u64));
    u32 words = (sizeof(EncodedHeader) + parts * sizeof(EncodedPart)) / sizeof(u64);
    if (threadIdx.x < words) copy[threadIdx.x] = reinterpret_cast<const u64*>(header)[threadIdx.x];
    __syncthreads();
    return reinterpret_cast<const EncodedHeader*>(copy);
}

// A thread widens the weights of one output. Its warp then multiplies its 32 outputs by `16 * Down` rows.
template <int Down>
INLINE void gemm_encoded(const Gemm& p) {
    __shared__ Line x_lines[2][16 * Down];
    __shared__ Line weight_lines[GEMM_THREADS];
    // In this order, since the experts' next GEMM may read their tiles as soon as it starts.
    wait_for_earlier_kernels();
    let_next_kernel_start();
    if (blockIdx.x >= count_tiles(p)) return;
    Work work = find_work(p, blockIdx.x);
    if (!work.matrix) return;
    u32 lane = threadIdx.x % 32, first_line = threadIdx.x - lane, first_column = blockIdx.y * GEMM_THREADS;
    u32 first_input = blockIdx.z * p.slice, chunks = min(p.slice, p.inputs - first_input) / ALIGN;
    EncodedRow weights(work.matrix, share_description(header_of(work.matrix, p.outputs)), first_column + threadIdx.x);

    // Rows past the end are not loaded, and their results are not written.
    const bf16* x = p.x + u64(work.first_row + threadIdx.x / 8) * p.inputs + first_input + 8 * (threadIdx.x % 8);
    auto fetch = [&](u32 chunk) {
#pragma unroll
        for (int m = 0; m < Down; m++) {
            u32 row = 16 * m + threadIdx.x / 8;
            const bf16* from = x + u64(16 * m) * p.inputs + ALIGN * chunk;
            copy_async(&x_lines[chunk % 2][row][threadIdx.x % 8], from, chunk < chunks && row < work.rows);
        }
        cutlass::arch::cp_async_fence();
    };

    f32 sums[Down][4][4] = {};
    fetch(0);
    GroupCodes next = weights.load_codes(first_input);
    for (u32 chunk = 0; chunk < chunks; chunk++) {
#pragma unroll 1
        for (u32 input = 0; input < ALIGN; input += CODE_GROUP) {
            // The next group's codes are on their way while this one is widened.
            u32 done = ALIGN * chunk + input;
            GroupCodes codes = next;
            if (done + CODE_GROUP < ALIGN * chunks) next = weights.load_codes(first_input + done + CODE_GROUP);
            weights.widen_group(first_input + done, codes, weight_lines[threadIdx.x] + input / 8);
        }
        // After this, the chunk's rows and weights are there, and every warp is done with the rows before them.
        cutlass::arch::cp_async_wait<0>();
        __syncthreads();
        fetch(chunk + 1);
#pragma unroll
        for (int k = 0; k < 4; k++) {
            // The weights are the B operand, for which 16 outputs are two eights.
            cutlass::Array<u32, 4> b[2];
#pragma unroll
            for (int i = 0; i < 2; i++) b[i] = load_matrices(&weight_lines[first_line + 16 * i + lane % 16][2 * k + lane / 16]);
#pragma unroll
            for (int m = 0; m < Down; m++) {
                auto a = load_matrices(&x_lines[chunk % 2][16 * m + lane % 16][2 * k + lane / 16]);
#pragma unroll
                for (int n = 0; n < 4; n++) mma(sums[m][n], {a[0], a[1], a[2], a[3]}, b[n / 2][n % 2], b[n / 2][n % 2 + 2]);
            }
        }
        // Only this warp reads its weights, so only it has to be done before they are replaced.
        __syncwarp();
    }
    if (gridDim.z > 1 && !merge_slices<16 * Down>(p.split, work, sums[0][0])) return;
#pragma unroll
    for (int i = 0; i < 2 * Down; i++) {
        int m = i / 2, n = 2 * (i % 2);
        finish(p, work, 16 * m, first_column + first_line + 8 * n, sums[m][n], sums[m][n + 1]);
    }
}

KERNEL(GEMM_THREADS) gemm_encoded_16x128(Gemm p) { gemm_encoded<1>(p); }
KERNEL(GEMM_THREADS) gemm_encoded_64x128(Gemm p) { gemm_encoded<4>(p); }

KERNEL(ROW_THREADS) embed_encoded(EncodedGather p) {
    take_turn();
    u32 token = p.gather.indices[blockIdx.x];
    if (token & PICKED) token = p.gather.picked[token & ~PICKED];
    const u8* matrix = reinterpret_cast<const u8*>(p.gather.from);
    EncodedRow row(matrix, header_of(matrix, p.padded_rows), token);
    uint4* to = reinterpret_cast<uint4*>(p.gather.to + blockIdx.x * p.gather.stride);
    for (u32 input = CODE_GROUP * threadIdx.x; input < p.gather.stride; input += CODE_GROUP * ROW_THREADS) {
        row.widen_group(input, row.load_codes(input), to + input / 8);
    }
}
