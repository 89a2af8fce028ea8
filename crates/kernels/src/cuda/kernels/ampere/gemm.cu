// x·Wᵀ in bf16 with f32 sums: CUTLASS's multistage tensor-core main loop, then our epilogue, from registers.
#include <cutlass/gemm/threadblock/default_mma.h>

#include "epilogue.cuh"

using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Element = cutlass::bfloat16_t;

constexpr int STAGES = 4;

template <class Block, class Warp, int SharedBytes>
INLINE void gemm(const Gemm& p) {
    using Mma = typename cutlass::gemm::threadblock::DefaultMma<
        Element, RowMajor, 8, Element, ColumnMajor, 8, f32, RowMajor, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
        Block, Warp, GemmShape<16, 8, 16>, STAGES, cutlass::arch::OpMultiplyAdd>::ThreadblockMma;
    static_assert(Mma::WarpCount::kCount * 32 == GEMM_THREADS && sizeof(typename Mma::SharedStorage) == SharedBytes);
    extern __shared__ __align__(128) u8 shared[];

    if (blockIdx.x >= count_tiles(p)) return;
    Work work = find_work(p, blockIdx.x);
    u32 first_column = blockIdx.y * Block::kN, first_input = blockIdx.z * p.slice;
    int inputs = min(p.slice, p.inputs - first_input);
    // The iterators count in 32 bits, so they start from the block's own corner.
    Element* x = reinterpret_cast<Element*>(p.x) + u64(work.first_row) * p.inputs + first_input;
    Element* w = reinterpret_cast<Element*>(const_cast<u8*>(work.matrix)) + u64(first_column) * p.inputs + first_input;
    typename Mma::IteratorA::Params x_layout{RowMajor(p.inputs)};
    typename Mma::IteratorB::Params w_layout{ColumnMajor(p.inputs)};
    typename Mma::IteratorA x_tiles(x_layout, x, {int(work.rows), inputs}, threadIdx.x, {0, 0});
    typename Mma::IteratorB w_tiles(w_layout, w, {inputs, int(p.outputs - first_column)}, threadIdx.x, {0, 0});

    int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    typename Mma::FragmentC sums;
    sums.clear();
    Mma mma(*reinterpret_cast<typename Mma::SharedStorage*>(shared), threadIdx.x, warp, threadIdx.x % 32);
    mma(inputs / Block::kK, sums, x_tiles, w_tiles, sums);
    if (gridDim.z > 1 && !merge_slices<Mma::FragmentC::kElements>(p.split, work, sums.data())) return;

    // Warps, and the 16 x 8 results within a warp, are both numbered down the rows first.
    constexpr int DOWN = Warp::kM / 16;
    u32 row = warp % Mma::WarpCount::kM * Warp::kM, column = first_column + warp / Mma::WarpCount::kM * Warp::kN;
#pragma unroll
    for (int m = 0; m < DOWN; m++) {
#pragma unroll
        for (int n = 0; n < Warp::kN / 8; n += 2) {
            const f32* left = sums.data() + 4 * (n * DOWN + m);
            finish(p, work, row + 16 * m, column + 8 * n, left, left + 4 * DOWN);
        }
    }
}

// For prefill.
KERNEL(GEMM_THREADS) gemm_128x128(Gemm p) { gemm<GemmShape<128, 128, 32>, GemmShape<64, 64, 32>, 65536>(p); }

// For decoding, where memory is the limit.
KERNEL(GEMM_THREADS) gemm_32x64(Gemm p) { gemm<GemmShape<32, 64, 64>, GemmShape<16, 32, 64>, 49152>(p); }
