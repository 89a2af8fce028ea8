// The operations on a range of each row's columns.
//
// Each has a kernel that takes eight columns at a time, and one for a range that does not begin and end on such a boundary.
#include "activation.cuh"

// Stands in for `Eight`.
struct One {
    static constexpr u32 COUNT = 1;
    f32 values[COUNT];

    INLINE static One load(const bf16* from) { return {{__bfloat162float(*from)}}; }

    INLINE void store(bf16* to) const { *to = __float2bfloat16(values[0]); }
};

template <class Run>
INLINE void norm_segments(const Segments& p) {
    take_turn();
    u64 start = u64(blockIdx.x) * p.stride + blockIdx.y * p.width;
    u32 first = Run::COUNT * threadIdx.x, step = Run::COUNT * blockDim.x;
    f32 squares = 0;
    for (u32 i = first; i < p.width; i += step) {
        for (f32 value : Run::load(p.x + start + i).values) squares += value * value;
    }
    f32 inverse = rsqrtf(block_reduce(squares, Sum()) / p.width + p.eps);
    for (u32 i = first; i < p.width; i += step) {
        Run own = Run::load(p.x + start + i);
        Run sum = p.residual ? Run::load(p.residual + start + i) : Run{};
#pragma unroll
        for (u32 j = 0; j < Run::COUNT; j++) sum.values[j] = (sum.values[j] + own.values[j] * inverse * p.weight[i + j]) * p.scale;
        sum.store(p.out + start + i);
    }
}

template <class Run>
INLINE void scale(const Scale& p) {
    f32 factor = p.factor + p.beta * __logf(1.0f + p.positions[blockIdx.x] / p.interval);
    take_turn();
    bf16* x = p.x + u64(blockIdx.x) * p.stride;
    for (u32 i = Run::COUNT * threadIdx.x; i < p.width; i += Run::COUNT * blockDim.x) {
        Run own = factor == 0 ? Run{} : Run::load(x + i);
#pragma unroll
        for (u32 j = 0; j < Run::COUNT; j++) own.values[j] *= factor;
        own.store(x + i);
    }
}

template <class Run>
INLINE void apply_gate(const Gating& p) {
    take_turn();
    bf16* gates = p.gates + u64(blockIdx.x) * p.gates_stride;
    const bf16* ups = p.ups + u64(blockIdx.x) * p.ups_stride;
    for (u32 i = Run::COUNT * threadIdx.x; i < p.width; i += Run::COUNT * blockDim.x) {
        Run gate = Run::load(gates + i), up = Run::load(ups + i);
#pragma unroll
        for (u32 j = 0; j < Run::COUNT; j++) gate.values[j] = activate(p.activation, p.limit, gate.values[j], up.values[j]);
        gate.store(gates + i);
    }
}

KERNEL(MAX_THREADS) norm_segments_8(Segments p) { norm_segments<Eight>(p); }
KERNEL(MAX_THREADS) norm_segments_1(Segments p) { norm_segments<One>(p); }
KERNEL(MAX_THREADS) scale_8(Scale p) { scale<Eight>(p); }
KERNEL(MAX_THREADS) scale_1(Scale p) { scale<One>(p); }
KERNEL(MAX_THREADS) apply_gate_8(Gating p) { apply_gate<Eight>(p); }
KERNEL(MAX_THREADS) apply_gate_1(Gating p) { apply_gate<One>(p); }
