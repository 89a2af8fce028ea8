// Hopper's GEMMs for the weights that its tensor cores take as they are. Those named `gated` have tiles of four bands.
#include "gemm.cuh"

NARROW_AND_WIDE(, Bf16)
NARROW_AND_WIDE(_fp8, Fp8)
GEMM(wgmma_wide_gated, 384, 1, Bf16, 2, 32, 64, 96, 128)
GEMM(wgmma_narrow_gated_fp8, 320, 2, Fp8, 2, 8, 16, 32)
GEMM(wgmma_wide_gated_fp8, 384, 1, Fp8, 2, 32, 64, 96, 128)
