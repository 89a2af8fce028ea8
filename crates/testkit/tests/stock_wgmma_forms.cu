// y = x·Wᵀ for 64 rows, 128 outputs and 128 inputs, as evidence that the simulator has two more of `wgmma`'s forms right:
// operands in FP8, and a transposed B. CuTe makes every layout and descriptor. A fifth warp takes no part in the barrier.
#include <cute/tensor.hpp>
#include <cutlass/arch/barrier.h>
#include <cutlass/numeric_conversion.h>

using namespace cute;

template <class Element, class Tile>
__device__ void fill(Tile tile, const bfloat16_t* from) {
    // A warp takes two neighbouring rows at a time, and so has whole words of the tile in either layout.
#pragma unroll 1
    for (int rows = threadIdx.x / 32 * 2; rows < size<0>(tile); rows += 8) {
#pragma unroll 1
        for (int i = threadIdx.x % 32; i < 256; i += 32) {
            int row = rows + i / 128, column = i % 128;
            cutlass::Array<float, 2> pair;
            pair.fill(float(from[128 * row + column]));
            tile(row, column) = cutlass::NumericArrayConverter<Element, float, 2>()(pair)[0];
        }
    }
}

template <class Element, class Atom, class LayoutOfB>
__device__ void multiply(const bfloat16_t* x, const bfloat16_t* w, float* y) {
    extern __shared__ __align__(1024) unsigned char shared[];
    if (threadIdx.x >= 128) return;
    Element* elements = reinterpret_cast<Element*>(shared);
    Tensor a = make_tensor(make_smem_ptr(elements), tile_to_shape(GMMA::Layout_K_SW128_Atom<Element>{}, Shape<_64, _128>{}));
    Tensor b = make_tensor(make_smem_ptr(elements + 64 * 128), tile_to_shape(LayoutOfB{}, Shape<_128, _128>{}));
    fill<Element>(a, x);
    fill<Element>(b, w);
    cutlass::arch::fence_view_async_shared();
    asm volatile("bar.sync 1, 128;" ::: "memory");

    TiledMMA mma = make_tiled_mma(Atom{});
    ThrMMA own = mma.get_slice(threadIdx.x);
    Tensor out = own.partition_C(make_tensor(make_gmem_ptr(y), Layout<Shape<_64, _128>, Stride<_128, _1>>{}));
    Tensor sums = own.make_fragment_C(out);
    clear(sums);
    warpgroup_fence_operand(sums);
    warpgroup_arrive();
    gemm(mma, own.make_fragment_A(own.partition_A(a)), own.make_fragment_B(own.partition_B(b)), sums);
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    warpgroup_fence_operand(sums);
    copy(DefaultCopy{}, sums, out);
}

extern "C" __global__ void in_fp8(const bfloat16_t* x, const bfloat16_t* w, float* y) {
    multiply<float_e4m3_t, SM90_64x128x32_F32E4M3E4M3_SS_TN<>, GMMA::Layout_K_SW128_Atom<float_e4m3_t>>(x, w, y);
}

extern "C" __global__ void transposed(const bfloat16_t* x, const bfloat16_t* w, float* y) {
    multiply<bfloat16_t, SM90_64x128x16_F32BF16BF16_SS<GMMA::Major::K, GMMA::Major::MN>, GMMA::Layout_MN_SW128_Atom<bfloat16_t>>(x, w, y);
}
