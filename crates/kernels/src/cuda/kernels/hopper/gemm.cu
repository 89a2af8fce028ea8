// x·Wᵀ on Hopper, from CuTe's `wgmma` and TMA atoms: a persistent kernel with one producer and two consumers.
//
// It computes the transpose. The weights are `wgmma`'s A operand, a band of 64 outputs for each consumer, and the rows
// are B, which can be from 8 to 256 wide. So one kernel serves decoding and prefill, an expert's tile costs only the rows
// that it has, and MXFP4 can be widened in registers, where only A may be.
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/util.hpp>

#include "epilogue.cuh"

namespace GMMA = cute::SM90::GMMA;
using Barrier = cutlass::arch::ClusterTransactionBarrier;

struct alignas(64) TensorMap {
    u8 opaque[128];
};

// A step of one row, which is also the span of the swizzle.
constexpr u32 ROW_BYTES = ALIGN * sizeof(bf16);

// The start of shared memory. Then come every stage's rows, and then every stage's weights.
struct alignas(1024) Header {
    uint4 staging[CONSUMER_WARPS][32];
    Barrier full[MAX_STAGES], empty[MAX_STAGES];
};
static_assert(sizeof(Header) == PIPELINE_HEADER_BYTES);

// One thread's place in the ring of stages.
template <bool IsMxfp4>
struct Pipeline {
    static constexpr bool IS_MXFP4 = IsMxfp4;
    static constexpr u32 CHUNK_BYTES = IsMxfp4 ? MXFP4_CHUNK_BYTES : BAND * ROW_BYTES;
    const HopperGemm& p;
    Header& header;
    u32 stage = 0, phase = 0;

    INLINE u8* rows(u32 at) const { return reinterpret_cast<u8*>(&header + 1) + at * p.gemm.tile_rows * ROW_BYTES; }

    INLINE u8* weights(u32 band) const { return rows(p.stages) + (2 * stage + band) * CHUNK_BYTES; }

    INLINE void advance() {
        if (++stage == p.stages) stage = 0, phase ^= 1;
    }
};

// Calls `visit(segment, step)` for the block's steps, until it gives false.
template <class Visit>
INLINE void each_step(const Gemm& p, Visit visit) {
    Segment segment;
    for (Schedule schedule(p); schedule.next(segment);) {
#pragma unroll 1
        for (u32 step = segment.first_step; step < segment.end_step; step++) {
            if (!visit(segment, step)) return;
        }
    }
}

// One thread issues every load. The host has laid each chunk of weights out as it must lie in shared memory.
template <class Pipe>
INLINE void produce(const HopperGemm& p, const TensorMap& x, Pipe pipe) {
    const Gemm& gemm = p.gemm;
    auto load_weights = [&](const Pipe& to, const Segment& segment, u32 step) {
        u32 bands = segment.first_output + BAND < gemm.outputs ? 2 : 1;
        u32 rows = (segment.work.rows + p.box_rows - 1) / p.box_rows * p.box_rows;
        Barrier& full = to.header.full[to.stage];
        full.arrive_and_expect_tx(bands * Pipe::CHUNK_BYTES + rows * ROW_BYTES);
        for (u32 band = 0; band < bands; band++) {
            u64 chunk = u64(segment.first_output / BAND + band) * (gemm.inputs / ALIGN) + step;
            // CuTe's bulk copy takes no cache hint.
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
                         "r"(cute::cast_smem_ptr_to_uint(to.weights(band))), "l"(segment.work.matrix + chunk * Pipe::CHUNK_BYTES), "n"(Pipe::CHUNK_BYTES),
                         "r"(cute::cast_smem_ptr_to_uint(&full)), "l"(p.weights_policy) : "memory");
        }
    };

    // Weights do not depend on the kernels before this one, so memory need not idle while those end.
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&x));
    u32 early = 0;
    if (p.early_steps > 0) {
        Pipe ahead = pipe;
        each_step(gemm, [&](const Segment& segment, u32 step) {
            load_weights(ahead, segment, step);
            ahead.advance();
            return ++early < p.early_steps;
        });
    }
    wait_for_earlier_kernels();

    each_step(gemm, [&](const Segment& segment, u32 step) {
        if (early > 0) {
            early--;
        } else {
            pipe.header.empty[pipe.stage].wait(pipe.phase ^ 1);
            load_weights(pipe, segment, step);
        }
#pragma unroll 1
        for (u32 row = 0; row < segment.work.rows; row += p.box_rows) {
            cute::SM90_TMA_LOAD_2D::copy(&x, reinterpret_cast<uint64_t*>(pipe.header.full + pipe.stage), u64(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                         pipe.rows(pipe.stage) + row * ROW_BYTES, step * ALIGN, segment.work.first_row + row);
        }
        pipe.advance();
        return true;
    });
    // Any sooner, and the next GEMM's early loads would compete with these instead of following them.
    let_next_kernel_start();
}

// Rows of 128 bytes, swizzled in groups of eight. The next 16 inputs are at 2 more.
INLINE uint64_t describe(const u8* rows) {
    constexpr uint64_t LAYOUT = uint64_t(GMMA::LayoutType::B128) << 62 | uint64_t(8 * ROW_BYTES / 16) << 32 | 1 << 16;
    return LAYOUT | (cute::cast_smem_ptr_to_uint(rows) & 0x3ffff) / 16;
}

// Calls `Atom::fma`, which takes its registers one by one.
template <class Atom, class A, int ACount, int Count>
INLINE void wgmma(A (&a)[ACount], uint64_t b, f32 (&sums)[Count]) {
    uint64_t* operand = &b;
    cute::detail::explode(Atom::fma, a, cute::make_int_sequence<ACount>(), operand, cute::make_int_sequence<1>(), sums,
                          cute::make_int_sequence<Count>(), &static_cast<const GMMA::ScaleOut&>(GMMA::ScaleOut::One), cute::make_int_sequence<1>());
}

// Keeps the compiler from moving work on these registers across a `wgmma` instruction.
template <class T, int Count>
INLINE void pin(T (&registers)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; i++) cute::warpgroup_fence_operand(registers[i]);
}

// A consumer waits for its own products at each step. The other one keeps the tensor cores busy meanwhile.
//
// Rows and outputs past the end hold whatever was in shared memory, and are not stored.
template <int Rows, class Pipe>
INLINE void multiply(const Gemm& p, const Segment& segment, Pipe& pipe) {
    using Element = cutlass::bfloat16_t;
    using Shape = cute::Shape<cute::_64, cute::Int<Rows>, cute::_16>;
    u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32, first_output = segment.first_output + 16 * warp;
    const f32* biases = reinterpret_cast<const f32*>(segment.work.matrix + p.bias_offset) + min(first_output, p.outputs - 16) + lane / 4;
    f32 bias[2] = {biases[0], biases[8]}, sums[Rows / 2] = {};

#pragma unroll 1
    for (u32 step = segment.first_step; step < segment.end_step; step++) {
        pipe.header.full[pipe.stage].wait(pipe.phase);
        uint64_t rows = describe(pipe.rows(pipe.stage));
        if constexpr (Pipe::IS_MXFP4) {
            u32 weights[4][4];
            widen_mxfp4(pipe.weights(warp / 4), warp % 4, weights);
            pin(weights[0]), pin(weights[1]), pin(weights[2]), pin(weights[3]), pin(sums);
            cute::warpgroup_arrive();
#pragma unroll
            for (int k = 0; k < 4; k++) wgmma<decltype(GMMA::rs_op_selector<Element, Element, f32, Shape>())>(weights[k], rows + 2 * k, sums);
        } else {
            uint64_t weights = describe(pipe.weights(warp / 4));
            pin(sums);
            cute::warpgroup_arrive();
#pragma unroll
            for (int k = 0; k < 4; k++) {
                uint64_t a[1] = {weights + 2 * k};
                wgmma<decltype(GMMA::ss_op_selector<Element, Element, f32, Shape>())>(a, rows + 2 * k, sums);
            }
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
        pin(sums);
        if (lane == 0) pipe.header.empty[pipe.stage].arrive();
        pipe.advance();
    }

    if (first_output >= p.outputs || (segment.parts > 1 && !merge_parts<Rows>(p, segment, sums))) return;
#pragma unroll
    for (int i = 0; i < Rows / 2; i++) sums[i] = sums[i] * (Pipe::IS_MXFP4 ? MXFP4_SUM_SCALE : 1.0f) + bias[i / 2 % 2];
    if (p.epilogue & RELU_SQUARED) {
#pragma unroll
        for (int i = 0; i < Rows / 2; i++) sums[i] = square_if_positive(sums[i]);
    }
    store_sums<Rows>(p, segment.work, first_output, sums, pipe.header.staging[warp]);
}

// Each segment takes the first of `Widths` that holds its rows. `gemm.rs` has the same lists.
template <bool IsMxfp4, int... Widths>
INLINE void gemm(const HopperGemm& p, const TensorMap& x) {
    constexpr bool IS_WIDE = ((Widths > 128) || ...);
    extern __shared__ __align__(1024) u8 shared[];
    Pipeline<IsMxfp4> pipe = {p, *reinterpret_cast<Header*>(shared)};
    if (threadIdx.x < p.stages) {
        pipe.header.full[threadIdx.x].init(1);
        pipe.header.empty[threadIdx.x].init(CONSUMER_WARPS);
        cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();

    // Wide sums need registers from the producer, which can give them only as a whole warpgroup.
    if (__shfl_sync(ALL_LANES, threadIdx.x / 32, 0) >= CONSUMER_WARPS) {
        if constexpr (IS_WIDE) cutlass::arch::warpgroup_reg_dealloc<56>();
        if (threadIdx.x == 32 * CONSUMER_WARPS) produce(p, x, pipe);
    } else {
        if constexpr (IS_WIDE) cutlass::arch::warpgroup_reg_alloc<224>();
        wait_for_earlier_kernels();
        Segment segment;
        for (Schedule schedule(p.gemm); schedule.next(segment);) {
            ((segment.work.rows <= Widths && (multiply<Widths>(p.gemm, segment, pipe), true)) || ...);
        }
    }
}

#define GEMM(name, threads, blocks, ...) \
    KERNEL(threads, blocks) name(__grid_constant__ const HopperGemm p, __grid_constant__ const TensorMap x) { gemm<__VA_ARGS__>(p, x); }

// Two narrow blocks fit on a multiprocessor, so that one GEMM's can load while the last one's end.
GEMM(wgmma_narrow, 288, 2, false, 8, 16, 32, 64)
GEMM(wgmma_narrow_mxfp4, 288, 2, true, 8, 16, 32, 64)
GEMM(wgmma_wide, 384, 1, false, 32, 64, 96, 128, 192, 256)
GEMM(wgmma_wide_mxfp4, 384, 1, true, 32, 64, 96, 128, 192, 256)
