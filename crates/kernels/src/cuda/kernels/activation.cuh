// The activations, most of which are built on the sigmoid.
#pragma once

#include "common.cuh"

// The sigmoid of `slope * x`, where the slope is in units of log 2.
INLINE f32 sigmoid(f32 x, f32 slope = LOG2_E) {
    f32 result = 1.0f + fast_exp2(-slope * x);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
    return result;
}

INLINE f32 silu(f32 x) { return x * sigmoid(x); }

// NaN stays NaN, as it would not through `fmaxf`.
INLINE f32 square_if_positive(f32 x) { return x < 0 ? 0.0f : x * x; }

// `kind` has one of the bits `SWIGLU`, `CLAMPED_SWIGLU` and `GEGLU`.
INLINE f32 activate(u32 kind, f32 limit, f32 gate, f32 up) {
    f32 slope = LOG2_E;
    if (kind & CLAMPED_SWIGLU) {
        gate = fminf(gate, limit);
        up = fminf(fmaxf(up, -limit), limit) + 1.0f;
        slope *= 1.702f;
    }
    // GELU's tanh approximation is x times the sigmoid of a cubic in x.
    if (kind & GEGLU) slope = fmaf(gate * gate, 0.071354816f * LOG2_E, 1.5957692f * LOG2_E);
    return gate * sigmoid(gate, slope) * up;
}
