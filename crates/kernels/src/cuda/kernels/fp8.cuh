// Rounding to E4M3, the 8-bit float, and widening it again.
#pragma once

#include "common.cuh"

// Two numbers as the low two bytes, the first lowest. They are rounded to the nearest, and saturate at 448.
INLINE u32 round_to_fp8(f32 first, f32 second) {
#if __CUDA_ARCH__ >= 900
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
#else
    // The factor lines an f32's exponent up with E4M3's, so that only 20 bits of mantissa are left to round away.
    auto round = [](f32 x) {
        u32 bits = __float_as_uint(fminf(fabsf(x), 448.0f) * 0x1p-120f);
        return (bits + 0x7ffff + (bits >> 20 & 1)) >> 20 | (__float_as_uint(x) >> 24 & 0x80);
    };
    return round(first) | round(second) << 8;
#endif
}

// Two bytes of a word as a pair of bf16, which is exact.
template <u32 First, u32 Second>
INLINE u32 widen_fp8(u32 word) {
    constexpr u32 TWO_TO_THE_120 = 0x7b807b80;
    // Each byte is extended by its sign. Moved up by four bits, it spells its value times 2⁻¹²⁰.
    u32 extended = permute(word, 0, 0x8080 + 0x0011 * First + 0x1100 * Second);
    return fma_pairs(extended << 4 & 0x87f087f0, TWO_TO_THE_120);
}

// The scale of activations: the power of two that puts the largest between 128 and 256. E4M3 is a float, so a tighter
// scale would round them no better, and dividing by this one is exact.
struct Fp8Scale {
    f32 scale, inverse;

    // The floor keeps a GEMM's sums finite while they are counted in units of the scale.
    INLINE explicit Fp8Scale(f32 largest = 0) {
        u32 exponent = __float_as_uint(fmaxf(largest, 0x1p-32f)) >> 23;
        scale = __uint_as_float((exponent - 7) << 23);
        inverse = __uint_as_float((254 + 7 - exponent) << 23);
    }

    // Two pairs of bf16 as four bytes.
    INLINE u32 round(u32 low, u32 high) const {
        float2 a = unpack(low), b = unpack(high);
        return round_to_fp8(a.x * inverse, a.y * inverse) | round_to_fp8(b.x * inverse, b.y * inverse) << 16;
    }

    INLINE uint2 round(uint4 eight) const { return {round(eight.x, eight.y), round(eight.z, eight.w)}; }
};

INLINE f32 largest_size(u32 pair) { return fmaxf(fabsf(unpack(pair).x), fabsf(unpack(pair).y)); }

// The scale of a group of columns, of which each of 16 lanes has eight in bf16. The whole warp must call this.
INLINE Fp8Scale scale_of_group(uint4 eight) {
    f32 largest = fmaxf(fmaxf(largest_size(eight.x), largest_size(eight.y)), fmaxf(largest_size(eight.z), largest_size(eight.w)));
    return Fp8Scale(warp_reduce<FP8_GROUP / 8>(largest, Max()));
}

// The lane that has a group's first columns stores its scale too.
INLINE void store_fp8(const Fp8Rows& to, u32 row, u32 column, uint2 codes, Fp8Scale scale) {
    *reinterpret_cast<uint2*>(to.codes + u64(row) * to.stride + column) = codes;
    if (column % FP8_GROUP == 0) to.scales[column / FP8_GROUP * to.scales_stride + row] = scale.scale;
}
