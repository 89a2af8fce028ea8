// The operations on a range of each row's columns.
//
// Most have a kernel that takes eight columns at a time, and one for a range that does not begin and end on such a boundary.
#include "activation.cuh"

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

// Either each column has a gate of its own, or all the columns of a run have the same.
template <class Run>
INLINE void sigmoid_gate(const SigmoidGating& p) {
    take_turn();
    bf16* x = p.x + u64(blockIdx.x) * p.stride;
    const bf16* gates = p.gates + u64(blockIdx.x) * p.gates_stride;
    for (u32 i = Run::COUNT * threadIdx.x; i < p.width; i += Run::COUNT * blockDim.x) {
        Run own = Run::load(x + i);
        if (p.columns_per_gate == 1) {
            Run gate = Run::load(gates + i);
#pragma unroll
            for (u32 j = 0; j < Run::COUNT; j++) own.values[j] *= sigmoid(gate.values[j]);
        } else {
            f32 factor = sigmoid(__bfloat162float(gates[i / p.columns_per_gate]));
#pragma unroll
            for (u32 j = 0; j < Run::COUNT; j++) own.values[j] *= factor;
        }
        own.store(x + i);
    }
}

// A head of DeltaNet is too narrow to keep even one warp busy, so a block takes several such segments.
template <class Run>
INLINE void gated_norm(const GatedSegments& p) {
    u32 segment = (blockIdx.y * blockDim.x + threadIdx.x) / p.threads;
    u32 first = segment * p.width + Run::COUNT * (threadIdx.x % p.threads);
    u32 step = Run::COUNT * p.threads;
    // Threads beyond the last segment have no columns, but must take part in the sum.
    u32 end = min(segment + 1, p.segments) * p.width;
    bf16* x = p.x + u64(blockIdx.x) * p.stride;
    const bf16* gates = p.gates + u64(blockIdx.x) * p.gates_stride;
    take_turn();

    f32 squares = 0;
    for (u32 i = first; i < end; i += step) {
        Run own = Run::load(x + i);
        Run gate = p.gates_first ? Run::load(gates + i) : Run{};
#pragma unroll
        for (u32 j = 0; j < Run::COUNT; j++) {
            f32 value = p.gates_first ? own.values[j] * silu(gate.values[j]) : own.values[j];
            squares += value * value;
        }
    }
    squares = p.threads == NARROW_SEGMENT_LANES ? warp_reduce<NARROW_SEGMENT_LANES>(squares, Sum()) : block_reduce(squares, Sum());

    // The order of the gate and the norm changes only this factor.
    f32 inverse = rsqrtf(squares / p.width + p.eps);
    for (u32 i = first; i < end; i += step) {
        Run own = Run::load(x + i);
        Run gate = Run::load(gates + i);
#pragma unroll
        for (u32 j = 0; j < Run::COUNT; j++) own.values[j] *= silu(gate.values[j]) * inverse * p.weight[i + j];
        own.store(x + i);
    }
}

// It takes the padding too, which stays 0.
KERNEL(MAX_THREADS) relu_squared(ReluSquared p) {
    take_turn();
    bf16* x = p.x + blockIdx.x * p.stride;
    for (u32 i = 8 * threadIdx.x; i < p.stride; i += 8 * blockDim.x) {
        Eight own = Eight::load(x + i);
#pragma unroll
        for (int j = 0; j < 8; j++) own.values[j] = square_if_positive(own.values[j]);
        own.store(x + i);
    }
}

KERNEL(MAX_THREADS) norm_segments_8(Segments p) { norm_segments<Eight>(p); }
KERNEL(MAX_THREADS) norm_segments_1(Segments p) { norm_segments<One>(p); }
KERNEL(MAX_THREADS) scale_8(Scale p) { scale<Eight>(p); }
KERNEL(MAX_THREADS) scale_1(Scale p) { scale<One>(p); }
KERNEL(MAX_THREADS) apply_gate_8(Gating p) { apply_gate<Eight>(p); }
KERNEL(MAX_THREADS) apply_gate_1(Gating p) { apply_gate<One>(p); }
KERNEL(MAX_THREADS) sigmoid_gate_8(SigmoidGating p) { sigmoid_gate<Eight>(p); }
KERNEL(MAX_THREADS) sigmoid_gate_1(SigmoidGating p) { sigmoid_gate<One>(p); }
KERNEL(MAX_THREADS) gated_norm_8(GatedSegments p) { gated_norm<Eight>(p); }
KERNEL(MAX_THREADS) gated_norm_1(GatedSegments p) { gated_norm<One>(p); }
