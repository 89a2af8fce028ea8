// Finds weights in a bf16 matrix, for the kernels that read one on every architecture.
#pragma once

#include "common.cuh"

// Where the eight inputs from `8 * eight` of a matrix's row are, in 16-byte pieces. `matrix.rs` describes the layouts.
INLINE u64 locate(u32 row, u32 eight, u32 eights) {
#if __CUDA_ARCH__ >= 900
    return (u64(row / BAND) * eights + eight / 8 * 8) * BAND + row % BAND * 8 + (eight ^ row) % 8;
#else
    return u64(row) * eights + eight;
#endif
}
