// What Hopper's kernels share: mbarriers, tensor maps, and `wgmma` on operands with the 128-byte swizzle.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/util.hpp>

#include "../common.cuh"

namespace GMMA = cute::SM90::GMMA;
using Barrier = cutlass::arch::ClusterTransactionBarrier;

struct alignas(64) TensorMap {
    u8 opaque[128];
};

// Two warpgroups multiply, and the warps after them load.
constexpr u32 CONSUMER_WARPS = 8;
// The span of the swizzle. An operand is stored as boxes whose rows are this long.
constexpr u32 ROW_BYTES = 128;

// The shuffle tells the compiler that all lanes agree, which `wgmma` needs of its descriptors.
INLINE u32 warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

INLINE void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(32 * CONSUMER_WARPS) : "memory"); }

// Where a 16-byte piece of a row is in a box, counted in pieces.
INLINE u32 swizzled(u32 row, u32 piece) { return 8 * row + (piece ^ row % 8); }

// Copies the box whose corner is at this column and row. What is outside the tensor becomes zeros.
INLINE void load_box(const TensorMap& map, u32 column, u32 row, void* to, Barrier& full) {
    cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&full), u64(cute::TMA::CacheHintSm90::EVICT_NORMAL), to, column, row);
}

// A box as an operand. Descriptors count in 16 bytes, so the next 32 bytes of each row are at 2 more.
//
// An operand that is transposed may span several boxes, which are `box_bytes` apart.
INLINE uint64_t describe(const void* box, u32 box_bytes = 16) {
    constexpr uint64_t LAYOUT = uint64_t(GMMA::LayoutType::B128) << 62 | uint64_t(8 * ROW_BYTES / 16) << 32;
    return LAYOUT | box_bytes / 16 << 16 | (cute::cast_smem_ptr_to_uint(box) & 0x3ffff) / 16;
}

// Calls `Atom::fma`, which takes its registers one by one. `a` is a descriptor or four registers of values.
template <class Atom, class A, int ACount, int Count>
INLINE void wgmma(A (&a)[ACount], uint64_t b, f32 (&sums)[Count], bool accumulates = true) {
    uint64_t* operand = &b;
    GMMA::ScaleOut scale = accumulates ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
    GMMA::ScaleOut* scales = &scale;
    cute::detail::explode(Atom::fma, a, cute::make_int_sequence<ACount>(), operand, cute::make_int_sequence<1>(), sums,
                          cute::make_int_sequence<Count>(), scales, cute::make_int_sequence<1>());
}

// Keeps the compiler from moving work on these registers across a `wgmma` instruction.
template <class T>
INLINE void pin(T& value) {
    cute::warpgroup_fence_operand(value);
}

INLINE void pin(uint64_t& descriptor) { asm volatile("" : "+l"(descriptor)); }

template <class T, int Count>
INLINE void pin(T (&registers)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; i++) pin(registers[i]);
}
