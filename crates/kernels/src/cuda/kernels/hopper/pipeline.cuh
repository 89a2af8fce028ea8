// The ring of stages in a GEMM's shared memory, and the producer that fills it.
#pragma once

#include "formats.cuh"
#include "schedule.cuh"
#include "wgmma.cuh"

// The start of shared memory. Then come the staging, every stage's rows, their weights, and in FP8 their factors.
struct alignas(1024) Header {
    Barrier full[MAX_STAGES], empty[MAX_STAGES];
    u32 arrivals;
};
static_assert(sizeof(Header) == PIPELINE_HEADER_BYTES);

// One thread's place in the ring. Each consumer has `Bands` bands of a tile.
template <class Weights, int Bands, bool IsWide>
struct Pipeline {
    using Format = Weights;
    using Tiles = Schedule<2 * Bands * BAND>;
    static constexpr int BANDS = Bands;
    static constexpr bool IS_WIDE = IsWide;
    // A step of the rows is this many boxes, side by side.
    static constexpr u32 BOXES = Format::IS_PACKED ? 2 : 1;
    const HopperGemm& p;
    Header& header;
    u32 stage = 0, phase = 0;

    INLINE u32 step_bytes() const { return Format::IS_PACKED ? p.chunks.step_bytes : BAND * ROW_BYTES; }

    INLINE u8* staging() const { return reinterpret_cast<u8*>(&header + 1); }

    INLINE u8* box_at(u32 index) const { return staging() + p.staging_bytes + index * p.gemm.tile_rows * ROW_BYTES; }

    INLINE u8* band_at(u32 index) const { return box_at(p.stages * BOXES) + index * step_bytes(); }

    INLINE u8* rows(u32 box) const { return box_at(stage * BOXES + box); }

    INLINE u8* weights(u32 band) const { return band_at(2 * Bands * stage + band); }

    // One for each row. `factor_index` gives their order.
    INLINE f32* factors() const { return reinterpret_cast<f32*>(band_at(2 * Bands * p.stages)) + stage * max(p.gemm.tile_rows, 16); }

    INLINE void advance() {
        if (++stage == p.stages) stage = 0, phase ^= 1;
    }
};

// A lane's sums are in rows `8j + 2t` and the next. This order lets it load four of their factors at once.
INLINE u32 factor_index(u32 row) { return row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2; }

// Calls `visit(segment, step)` for the block's steps, until it gives false.
template <class Pipe, class Visit>
INLINE void each_step(const HopperGemm& p, Visit visit) {
    Segment segment;
    for (typename Pipe::Tiles schedule(p); schedule.next(segment);) {
#pragma unroll 1
        for (u32 step = segment.first_step; step < segment.end_step; step++) {
            if (!visit(segment, step)) return;
        }
    }
}

// One thread issues every load. The host has laid each chunk of weights out as it must lie in shared memory.
template <class Pipe>
INLINE void produce(const HopperGemm& p, const TensorMap& x, Pipe pipe) {
    constexpr u32 STEP_INPUTS = Pipe::Format::STEP_INPUTS;
    auto load_weights = [&](const Pipe& to, const Segment& segment, u32 step) {
        u32 bands = min(2 * Pipe::BANDS, (p.gemm.outputs - segment.first_output) / BAND);
        // The rows in a box are a multiple of 8, and for experts a power of two.
        u32 rows = p.gemm.matrix ? p.box_rows : (segment.work.rows + p.box_rows - 1) & -p.box_rows;
        u32 start = step * to.step_bytes(), bytes = min(to.step_bytes(), u32(p.chunks.band_bytes) - start);
        Barrier& full = to.header.full[to.stage];
        full.arrive_and_expect_tx(bands * bytes + Pipe::BOXES * rows * ROW_BYTES);
        const u8* from = segment.work.matrix + segment.first_output / BAND * p.chunks.band_bytes + start;
#pragma unroll 1
        for (u32 band = 0; band < bands; band++, from += p.chunks.band_bytes) {
            // CuTe's bulk copy takes no cache hint.
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
                         "r"(cute::cast_smem_ptr_to_uint(to.weights(band))), "l"(from), "r"(bytes),
                         "r"(cute::cast_smem_ptr_to_uint(&full)), "l"(p.weights_policy) : "memory");
        }
    };

    // Weights do not depend on the kernels before this one, so memory need not idle while those end.
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&x));
    u32 early = 0;
    if (p.early_steps > 0) {
        Pipe ahead = pipe;
        each_step<Pipe>(p, [&](const Segment& segment, u32 step) {
            load_weights(ahead, segment, step);
            ahead.advance();
            return ++early < p.early_steps;
        });
    }
    wait_for_earlier_kernels();

    each_step<Pipe>(p, [&](const Segment& segment, u32 step) {
        if (early > 0) {
            early--;
        } else {
            pipe.header.empty[pipe.stage].wait(pipe.phase ^ 1);
            load_weights(pipe, segment, step);
        }
#pragma unroll 1
        for (u32 row = 0; row < segment.work.rows; row += p.box_rows) {
#pragma unroll
            for (u32 box = 0; box < Pipe::BOXES; box++) {
                load_box(x, step * STEP_INPUTS + box * ALIGN, segment.work.first_row + row, pipe.rows(box) + row * ROW_BYTES, pipe.header.full[pipe.stage]);
            }
        }
        pipe.advance();
        return true;
    });
    // Any sooner, and the next GEMM's early loads would compete with these instead of following them.
    let_next_kernel_start();
}

INLINE bool has_group_scales(const HopperGemm& p) { return p.x.scales_stride > 0 || p.chunks.scales_per_output > 1; }

// In FP8 the sums are counted in units of the current step's scales. Whether those of the rows change after this step.
INLINE bool is_rescaled(const HopperGemm& p, const Segment& segment, u32 step) { return p.x.scales_stride > 0 || step + 1 == segment.end_step; }

// Writes what each row's sums are multiplied by after a step: its scale over the next step's, or over 1 at the end.
// A step's scales are a trip to the L2 cache, so the `warps` that do this take turns.
template <u32 MostRows, class Pipe>
INLINE void produce_factors(const HopperGemm& p, Pipe pipe, u32 turn, u32 warps) {
    constexpr int PER_LANE = (MostRows + 31) / 32;
    u32 lane = threadIdx.x % 32;
    wait_for_earlier_kernels();
    each_step<Pipe>(p, [&](const Segment& segment, u32 step) {
        if (turn == 0) {
            bool is_wanted = is_rescaled(p, segment, step), has_next = step + 1 < segment.end_step;
            const f32* scales = p.x.scales + step * p.x.scales_stride + segment.work.first_row + lane;
            f32 own[PER_LANE], next[PER_LANE];
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) {
                bool is_row = is_wanted && 32 * i + lane < segment.work.rows;
                own[i] = is_row ? __ldcg(scales + 32 * i) : 1.0f;
                next[i] = is_row && has_next ? __ldcg(scales + p.x.scales_stride + 32 * i) : 1.0f;
            }
            pipe.header.empty[pipe.stage].wait(pipe.phase ^ 1);
#pragma unroll
            for (int i = 0; i < PER_LANE; i++) {
                // Powers of two are divided by their exponents.
                f32 factor = __uint_as_float(__float_as_uint(own[i]) - __float_as_uint(next[i]) + __float_as_uint(1.0f));
                if (is_wanted && 32 * i + lane < segment.work.rows) pipe.factors()[factor_index(32 * i + lane)] = factor;
            }
            __syncwarp();
            if (lane == 0) pipe.header.full[pipe.stage].arrive();
            turn = warps;
        }
        turn--;
        pipe.advance();
        return true;
    });
}
