// CUTLASS's own sm_80 GEMM, epilogue and all, as evidence that the simulator has the layouts right. y = x·Wᵀ.
#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm.h>

using namespace cutlass;
using Kernel = gemm::kernel::DefaultGemm<
    bfloat16_t, layout::RowMajor, 8, bfloat16_t, layout::ColumnMajor, 8, float, layout::RowMajor, float,
    arch::OpClassTensorOp, arch::Sm80, gemm::GemmShape<128, 128, 32>, gemm::GemmShape<64, 64, 32>, gemm::GemmShape<16, 8, 16>,
    epilogue::thread::LinearCombination<float, 4, float, float>, gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3, false,
    arch::OpMultiplyAdd>::GemmKernel;

extern "C" __global__ void stock(bfloat16_t* x, bfloat16_t* w, float* y, int m, int n, int k) {
    extern __shared__ __align__(128) char shared[];
    Kernel::Params params({m, n, k}, {int(gridDim.x), int(gridDim.y), 1}, {x, k}, {w, k}, {y, n}, {y, n}, {1.0f, 0.0f});
    Kernel()(params, *reinterpret_cast<Kernel::SharedStorage*>(shared));
}
