// y = x·Wᵀ for 64 rows and 32 outputs, with every layout, descriptor and fragment left to CuTe, as evidence that the
// simulator has Hopper's right. W comes by TMA through one stage. x is stored by ordinary means or held in registers.
#include <cute/tensor.hpp>
#include <cutlass/arch/barrier.h>

using namespace cute;

template <bool IsInRegisters, class Atom>
__device__ void multiply(const TmaDescriptor& w, const bfloat16_t* x, float* y, int k) {
    using Barrier = cutlass::arch::ClusterTransactionBarrier;
    extern __shared__ __align__(1024) bfloat16_t shared[];
    Tensor sa = make_tensor(make_smem_ptr(shared), tile_to_shape(GMMA::Layout_K_SW128_Atom<bfloat16_t>{}, Shape<_64, _64>{}));
    Tensor sb = make_tensor(make_smem_ptr(shared + 4096), tile_to_shape(GMMA::Layout_K_SW128_Atom<bfloat16_t>{}, Shape<_32, _64>{}));
    Barrier &full = *reinterpret_cast<Barrier*>(shared + 6144), &empty = (&full)[1];
    if (threadIdx.x == 128) {
        full.init(1);
        empty.init(128);
        cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();

    TiledMMA mma = make_tiled_mma(Atom{});
    ThrMMA own = mma.get_slice(threadIdx.x % 128);
    Tensor out = own.partition_C(make_tensor(make_gmem_ptr(y), Layout<Shape<_64, _32>, Stride<_32, _1>>{}));
    Tensor sums = own.make_fragment_C(out);
    Tensor b = own.make_fragment_B(own.partition_B(sb));
    Tensor a = own.make_fragment_A(own.partition_A(sa));
    clear(sums);
#pragma unroll 1
    for (int step = 0; step < k / 64; step++) {
        if (threadIdx.x == 128) {
            empty.wait(step % 2 ^ 1);
            full.arrive_and_expect_tx(4096);
            SM90_TMA_LOAD_2D::copy(&w, reinterpret_cast<uint64_t*>(&full), 0, shared + 4096, 64 * step, 0);
        }
        Tensor rows = make_tensor(make_gmem_ptr(x + 64 * step), Shape<_64, _64>{}, make_stride(k, _1{}));
        if constexpr (IsInRegisters) {
            copy(DefaultCopy{}, own.partition_A(rows), a);
        } else {
            __syncthreads();
#pragma unroll 1
            for (int i = 2 * threadIdx.x; i < 4096; i += 2 * blockDim.x) sa(i / 64, i % 64) = rows(i / 64, i % 64), sa(i / 64, i % 64 + 1) = rows(i / 64, i % 64 + 1);
            asm volatile("fence.proxy.async;" ::: "memory");
            __syncthreads();
        }
        if (threadIdx.x >= 128) continue;
        full.wait(step % 2);
        if constexpr (IsInRegisters) {
            Tensor words = recast<uint32_t>(a);
            for_each(make_int_sequence<16>{}, [&](auto i) { warpgroup_fence_operand(words(i)); });
        }
        warpgroup_fence_operand(sums);
        warpgroup_arrive();
        gemm(mma, a, b, sums);
        warpgroup_commit_batch();
        warpgroup_wait<0>();
        warpgroup_fence_operand(sums);
        empty.arrive();
    }
    if (threadIdx.x < 128) copy(DefaultCopy{}, sums, out);
}

extern "C" __global__ void from_shared(__grid_constant__ const TmaDescriptor w, const bfloat16_t* x, float* y, int k) {
    multiply<false, SM90_64x32x16_F32BF16BF16_SS<GMMA::Major::K, GMMA::Major::K>>(w, x, y, k);
}

extern "C" __global__ void from_registers(__grid_constant__ const TmaDescriptor w, const bfloat16_t* x, float* y, int k) {
    multiply<true, SM90_64x32x16_F32BF16BF16_RS<GMMA::Major::K, GMMA::Major::K>>(w, x, y, k);
}
