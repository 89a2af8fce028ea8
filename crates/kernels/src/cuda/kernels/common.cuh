// Types and small helpers for every kernel.
#pragma once

#include <cuda_bf16.h>
#include <cutlass/arch/memory_sm75.h>
#include <cutlass/arch/mma.h>
#include <cutlass/array.h>
#include <cutlass/bfloat16.h>

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using bf16 = __nv_bfloat16;
template <class T>
using Ptr = T*;

#include "shared.cuh"

// The most threads in a block, and optionally how many blocks must fit on a multiprocessor.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define INLINE __device__ __forceinline__

constexpr u32 ALL_LANES = 0xffffffff;
constexpr f32 LOG2_E = 1.4426950408889634f;
#define NEG_INF __uint_as_float(0xff800000)

// On Hopper a kernel may start before the one before it has ended, once each block of that one has called this.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// So until it has called this, a thread must write no global memory, and read none that those kernels write. Some
// block must call it, or the next kernel would not be waiting for them either.
INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// How short kernels begin. The GEMM after them then fetches weights while they run.
INLINE void take_turn() {
    let_next_kernel_start();
    wait_for_earlier_kernels();
}

// Two bf16 in a word, the first in its low half.
INLINE u32 pack(f32 first, f32 second) {
    u32 word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
    return word;
}

INLINE float2 unpack(u32 word) { return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)}; }

INLINE f32 widen_f16(unsigned short bits) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// `a * b + c` on pairs of bf16. By default `c` is -0, which changes no product.
INLINE u32 fma_pairs(u32 a, u32 b, u32 c = 0x80008000) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

// As `__byte_perm`, but the top bit of a selector fills its byte with the sign of the one that it names.
INLINE u32 permute(u32 low, u32 high, u32 selectors) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

INLINE u32& word_at(bf16* pair) { return *reinterpret_cast<u32*>(pair); }

// What one 16-byte access to bf16 holds.
struct Eight {
    static constexpr u32 COUNT = 8;
    f32 values[COUNT];

    INLINE static Eight load(const bf16* from) {
        uint4 words = *reinterpret_cast<const uint4*>(from);
        float2 a = unpack(words.x), b = unpack(words.y), c = unpack(words.z), d = unpack(words.w);
        return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
    }

    INLINE uint4 packed() const {
        const f32* v = values;
        return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
    }

    INLINE void store(bf16* to) const { *reinterpret_cast<uint4*>(to) = packed(); }
};

// Stands in for `Eight` where columns are not aligned.
struct One {
    static constexpr u32 COUNT = 1;
    f32 values[COUNT];

    INLINE static One load(const bf16* from) { return {{__bfloat162float(*from)}}; }

    INLINE void store(bf16* to) const { *to = __float2bfloat16(values[0]); }
};

INLINE f32 fast_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Orders as the floats do, with the two zeros equal.
INLINE u32 ordered_bits(f32 value) {
    u32 bits = __float_as_uint(value + 0.0f);
    return bits & 0x80000000 ? ~bits : bits | 0x80000000;
}

struct Sum {
    template <class T>
    INLINE T operator()(T a, T b) const {
        return a + b;
    }
};

struct Max {
    template <class T>
    INLINE T operator()(T a, T b) const {
        return max(a, b);
    }
};

// Over each run of `Lanes` lanes. All of them get the result.
template <int Lanes = 32, class T, class Op>
INLINE T warp_reduce(T value, Op op) {
#pragma unroll
    for (int distance = Lanes / 2; distance > 0; distance /= 2) {
        value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Every thread of the block gets the result, and has passed a barrier. 0 must be the identity of `op`.
template <class T, class Op>
INLINE T block_reduce(T value, Op op) {
    __shared__ T of_warp[32];
    u32 lane = threadIdx.x % 32;
    value = warp_reduce(value, op);
    __syncthreads();
    if (lane == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_reduce(lane < blockDim.x / 32 ? of_warp[lane] : 0, op);
}

// `parts` blocks each write a part of one output, then call this. It is true in the last to do so, which may then
// read all the parts, past its L1 cache. Summing them in order keeps results the same from run to run.
INLINE bool arrives_last(u32* counter, u32 parts) {
    __shared__ u32 arrivals;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) arrivals = atomicInc(counter, parts - 1);
    __syncthreads();
    __threadfence();
    return arrivals == parts - 1;
}

// Four 8 x 8 matrices, as `mma` takes them. Lanes `8m..8m + 8` give the rows of matrix `m`.
template <class Layout = cutlass::layout::RowMajor>
INLINE cutlass::Array<u32, 4> load_matrices(const void* row) {
    cutlass::Array<u32, 4> fragments;
    cutlass::arch::ldsm<Layout, 4>(fragments, row);
    return fragments;
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8), on the tensor cores. With g = lane / 4 and t = lane % 4, a lane holds
// columns 2t and 2t + 1 of rows g and g + 8 of the sums. `a` is those, then the same from column 8. `b` is rows 2t and
// 2t + 1 of column g, then the same from row 8.
INLINE void mma(f32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    using Element = cutlass::bfloat16_t;
    using Row = cutlass::layout::RowMajor;
    using Mma = cutlass::arch::Mma<cutlass::gemm::GemmShape<16, 8, 16>, 32, Element, Row, Element,
                                   cutlass::layout::ColumnMajor, f32, Row, cutlass::arch::OpMultiplyAdd>;
    const u32 b[2] = {b0, b1};
    auto& c = reinterpret_cast<Mma::FragmentC&>(sums);
    Mma()(c, reinterpret_cast<const Mma::FragmentA&>(a), reinterpret_cast<const Mma::FragmentB&>(b), c);
}

// Where one head's keys (half 0) or values (half 1) are, for a token of a block. `Element` is bf16, or `u8` for FP8.
template <class Element>
INLINE Element* kv_entry(const KvView& kv, u32 block, u32 half, u32 head, u32 token) {
    Element* layer = reinterpret_cast<Element*>(kv.layer + block * kv.block_stride);
    return layer + (u64(half * kv.kv_heads + head) * kv.tokens_per_block + token) * kv.padded_dim;
}
