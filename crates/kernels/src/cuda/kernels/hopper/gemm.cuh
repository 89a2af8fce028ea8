// x·Wᵀ on Hopper, from CuTe's `wgmma` and TMA atoms: a persistent kernel with one producer and two consumers.
//
// It computes the transpose. The weights are `wgmma`'s A operand, in bands of 64 outputs, and the rows are B, which can
// be from 8 to 256 wide. So one kernel serves decoding and prefill, an expert's tile costs only the rows that it has, and
// packed weights can be widened in registers, where only A may be.
#pragma once

#include <algorithm>

#include "epilogue.cuh"
#include "pipeline.cuh"

// Waits for the pipeline's current stage, and starts its products. `has_both_halves` is false if the inputs end within its first.
template <int Rows, class Pipe>
INLINE void start_products(const Pipe& pipe, u32 warp, bool has_both_halves, f32 (&sums)[Pipe::BANDS][Rows / 2]) {
    using Format = typename Pipe::Format;
    using Element = std::conditional_t<Format::IS_FP8, cutlass::float_e4m3_t, cutlass::bfloat16_t>;
    using Shape = cute::Shape<cute::_64, cute::Int<Rows>, cute::Int<32 / sizeof(Element)>>;
    Barrier& full = pipe.header.full[pipe.stage];
    pin(sums);
    if constexpr (Format::IS_PACKED) {
        full.wait(pipe.phase);
        // The second half is widened while the first is multiplied. Where it is missing, the rows are zeros.
        u32 weights[2][4][4];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            // A narrow kernel has no registers for both halves beside its most sums.
            if (half == 1 && Rows == 64 && !Pipe::IS_WIDE) cute::warpgroup_commit_batch(), cute::warpgroup_wait<0>();
            Format::widen(pipe.p.chunks, pipe.weights(warp / 4), Format::HAS_HALF_STEPS && !has_both_halves ? 0 : half, warp % 4, weights[half]);
            uint64_t rows = describe(pipe.rows(half));
            pin(weights[half]);
            cute::warpgroup_arrive();
#pragma unroll
            for (int k = 0; k < 4; k++) wgmma<decltype(GMMA::rs_op_selector<Element, Element, f32, Shape>())>(weights[half][k], rows + 2 * k, sums[0]);
        }
    } else {
        uint64_t rows = describe(pipe.rows(0)), weights = describe(pipe.weights(warp / 4 * Pipe::BANDS));
        pin(rows), pin(weights);
        full.wait(pipe.phase);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < 4 * Pipe::BANDS; i++) {
            int k = i / Pipe::BANDS, band = i % Pipe::BANDS;
            uint64_t a[1] = {weights + band * (BAND * ROW_BYTES / 16) + 2 * k};
            wgmma<decltype(GMMA::ss_op_selector<Element, Element, f32, Shape>())>(a, rows + 2 * k, sums[band]);
        }
    }
    cute::warpgroup_commit_batch();
}

// Multiplies the sums by the factors of their rows.
template <int Rows, int Bands>
INLINE void rescale_rows(f32 (&sums)[Bands][Rows / 2], const f32* factors) {
#pragma unroll
    for (int row = 0; row < Rows; row += 16) {
        float4 loaded = reinterpret_cast<const float4*>(factors + row)[threadIdx.x % 4];
        f32 four[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int i = 0; i < (Rows < 16 ? 4 : 8) * Bands; i++) sums[i % Bands][row / 2 + i / Bands] *= four[i / Bands / 4 * 2 + i / Bands % 2];
    }
}

// Keeps one step's products in flight while the last step's end, so the sums are not touched before the segment's end.
template <int Rows, class Pipe>
INLINE void run_steps_overlapped(const Segment& segment, Pipe& pipe, u32 warp, f32 (&sums)[Pipe::BANDS][Rows / 2]) {
    bool releases = threadIdx.x % 32 == 0;
    start_products<Rows>(pipe, warp, true, sums);
#pragma unroll 1
    for (u32 step = segment.first_step + 1; step < segment.end_step; step++) {
        Barrier& empty = pipe.header.empty[pipe.stage];
        pipe.advance();
        start_products<Rows>(pipe, warp, true, sums);
        cute::warpgroup_wait<1>();
        if (releases) empty.arrive();
    }
    cute::warpgroup_wait<0>();
    pin(sums);
    if constexpr (Pipe::Format::IS_FP8) rescale_rows<Rows>(sums, pipe.factors()), __syncwarp();
    if (releases) pipe.header.empty[pipe.stage].arrive();
    pipe.advance();
}

// Where weights are widened or sums are rescaled, a consumer waits for its own products at each step. The other one keeps
// the tensor cores busy meanwhile. So FP8's sums need no second set of registers, as adding scaled products would.
//
// Rows and outputs past the end hold whatever was in shared memory, and are not stored.
template <int Rows, class Pipe>
INLINE void multiply(const HopperGemm& p, const Segment& segment, Pipe& pipe) {
    using Format = typename Pipe::Format;
    constexpr int BANDS = Pipe::BANDS;
    const Gemm& gemm = p.gemm;
    u32 warp = warp_index(), lane = threadIdx.x % 32, first_output = segment.first_output + warp / 4 * BANDS * BAND + warp % 4 * 16;
    // The lane has two outputs of each band. Bands past the end read the numbers of the last.
    u32 own_output = min(first_output, gemm.outputs - (BANDS - 1) * BAND - 16) + lane / 4;
    auto output_at = [&](int i) { return own_output + i / 2 * BAND + i % 2 * 8; };
    auto scale_at = [&](int i, u32 step) { return __ldg(scales_of_output(p.chunks, segment.work.matrix, output_at(i)) + step); };
    bool has_block_scales = Format::IS_FP8 && p.chunks.scales_per_output > 1;
    f32 bias[2 * BANDS], scales[2 * BANDS], sums[BANDS][Rows / 2] = {};
#pragma unroll
    for (int i = 0; i < 2 * BANDS; i++) {
        bias[i] = __ldg(reinterpret_cast<const f32*>(segment.work.matrix + gemm.bias_offset) + output_at(i));
        scales[i] = Format::IS_FP8 || Format::HAS_OUTPUT_SCALES ? scale_at(i, has_block_scales ? segment.first_step : 0) : 1.0f;
    }

    bool is_overlapped = Pipe::IS_WIDE && !Format::IS_PACKED && !(Format::IS_FP8 && has_group_scales(p));
    if constexpr (Pipe::IS_WIDE && !Format::IS_PACKED) {
        if (is_overlapped) run_steps_overlapped<Rows>(segment, pipe, warp, sums);
    }
#pragma unroll 1
    for (u32 step = segment.first_step; !is_overlapped && step < segment.end_step; step++) {
        bool changes_scales = has_block_scales && step + 1 < segment.end_step;
        f32 next_scales[2 * BANDS];
#pragma unroll
        for (int i = 0; i < 2 * BANDS; i++) next_scales[i] = changes_scales ? scale_at(i, step + 1) : 1.0f;
        start_products<Rows>(pipe, warp, step * Format::STEP_INPUTS + ALIGN < gemm.inputs, sums);
        cute::warpgroup_wait<0>();
        pin(sums);
        if constexpr (Format::IS_FP8) {
            if (is_rescaled(p, segment, step)) rescale_rows<Rows>(sums, pipe.factors());
            __syncwarp();
        }
        if (lane == 0) pipe.header.empty[pipe.stage].arrive();
        pipe.advance();
        if (!changes_scales) continue;
#pragma unroll
        for (int i = 0; i < 2 * BANDS; i++) {
            f32 factor = __fdividef(scales[i], next_scales[i]);
            scales[i] = next_scales[i];
#pragma unroll
            for (int j = 0; j < Rows / 4; j++) sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2] *= factor;
        }
    }

    if (BANDS == 1 && first_output >= gemm.outputs) return;
    auto scale_and_add = [&](const f32 (&terms)[2 * BANDS]) {
#pragma unroll
        for (int i = 0; i < BANDS * Rows / 2; i++) {
            int band = i / (Rows / 2), output = 2 * band + i / 2 % 2;
            f32& sum = sums[band][i % (Rows / 2)];
            sum = fmaf(sum, scales[output] * Format::SUM_SCALE, terms[output]);
        }
    };
    if (segment.parts > 1) {
        // Each part may have scales of its own.
        if constexpr (Format::IS_FP8) {
            scale_and_add({});
#pragma unroll
            for (f32& scale : scales) scale = 1.0f;
        }
        if (!merge_parts<BANDS, Rows>(gemm, segment, sums, pipe.header.arrivals)) return;
    }
    scale_and_add(bias);
    uint4* staging = reinterpret_cast<uint4*>(pipe.staging());
    if constexpr (BANDS == 2) {
        store_gated_tile<Rows>(p, segment, sums, staging);
    } else {
        if (gemm.epilogue & RELU_SQUARED) {
#pragma unroll
            for (f32& sum : sums[0]) sum = square_if_positive(sum);
        }
        store_sums<Rows>(gemm, segment.work, first_output, sums[0], staging + 32 * warp);
    }
}

// Each segment takes the first of `Widths` that holds its rows. `gemm/hopper.rs` has the same lists.
template <class Format, int Bands, int... Widths>
INLINE void gemm(const HopperGemm& p, const TensorMap& x) {
    constexpr u32 MOST_ROWS = std::max({Widths...});
    constexpr bool IS_WIDE = MOST_ROWS > 64;
    extern __shared__ __align__(1024) u8 shared[];
    using Pipe = Pipeline<Format, Bands, IS_WIDE>;
    Pipe pipe = {p, *reinterpret_cast<Header*>(shared)};
    if (threadIdx.x < p.stages) {
        pipe.header.full[threadIdx.x].init(Format::IS_FP8 ? 2 : 1);
        pipe.header.empty[threadIdx.x].init(CONSUMER_WARPS);
        cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();

    // Wide sums need registers from the producer, which can give them only as a whole warpgroup.
    u32 warp = warp_index();
    if (warp >= CONSUMER_WARPS) {
        if constexpr (IS_WIDE) cutlass::arch::warpgroup_reg_dealloc<72>();
        if (threadIdx.x == 32 * CONSUMER_WARPS) produce(p, x, pipe);
        if constexpr (Format::IS_FP8) {
            // More of these warps than stages could get a whole lap ahead of a barrier.
            u32 turn = warp - CONSUMER_WARPS - 1, warps = min(blockDim.x / 32 - CONSUMER_WARPS - 1, p.stages);
            if (turn < warps) produce_factors<MOST_ROWS>(p, pipe, turn, warps);
        }
    } else {
        if constexpr (IS_WIDE) cutlass::arch::warpgroup_reg_alloc<216>();
        wait_for_earlier_kernels();
        Segment segment;
        for (typename Pipe::Tiles schedule(p); schedule.next(segment);) {
            ((segment.work.rows <= Widths && (multiply<Widths>(p, segment, pipe), true)) || ...);
        }
    }
}

#define GEMM(name, threads, blocks, ...) \
    KERNEL(threads, blocks) name(__grid_constant__ const HopperGemm p, __grid_constant__ const TensorMap x) { gemm<__VA_ARGS__>(p, x); }

// Two narrow blocks fit on a multiprocessor, so that one GEMM's can load while the last one's end.
#define NARROW_AND_WIDE(suffix, Format) \
    GEMM(wgmma_narrow##suffix, Format::IS_FP8 ? 320 : 288, 2, Format, 1, 8, 16, 32, 64) \
    GEMM(wgmma_wide##suffix, 384, 1, Format, 1, 32, 64, 96, 128, 192, 256)
