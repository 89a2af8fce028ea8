// The operations of a vision encoder that go row by row.
#include "activation.cuh"

// It takes the padding too, which stays 0.
KERNEL(MAX_THREADS) gelu_tanh(Gelu p) {
    take_turn();
    bf16* x = p.x + blockIdx.x * p.stride;
    for (u32 i = 8 * threadIdx.x; i < p.stride; i += 8 * blockDim.x) {
        Eight own = Eight::load(x + i);
#pragma unroll
        for (f32& value : own.values) value = activate(GEGLU, 0.0f, value, 1.0f);
        own.store(x + i);
    }
}

template <class Run>
INLINE void copy_and_merge(const MergingCopy& p) {
    take_turn();
    const bf16* from = p.from + u64(blockIdx.x) * p.from_stride;
    bf16* to = p.to + u64(blockIdx.x / p.merged) * p.to_stride + blockIdx.x % p.merged * p.width;
    for (u32 i = Run::COUNT * threadIdx.x; i < p.width; i += Run::COUNT * blockDim.x) {
        Run own = Run::load(from + i), earlier = p.adds ? Run::load(to + i) : Run{};
#pragma unroll
        for (u32 j = 0; j < Run::COUNT; j++) {
            // NaN stays NaN, as it would not through `fmaxf`.
            f32 value = own.values[j] < p.least ? p.least : own.values[j];
            own.values[j] = earlier.values[j] + (value > p.greatest ? p.greatest : value);
        }
        own.store(to + i);
    }
}

KERNEL(MAX_THREADS) merging_copy_8(MergingCopy p) { copy_and_merge<Eight>(p); }
KERNEL(MAX_THREADS) merging_copy_1(MergingCopy p) { copy_and_merge<One>(p); }
