// The shared memory of Hopper's prefill attention, and the warpgroup that fills it with queries, keys and values.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include "../attention/task.cuh"
#include "wgmma.cuh"

constexpr u32 PRODUCER_WARPS = 4;

// How a block works on heads of `HeadDim` elements. `attention/kernels.rs` sizes launches alike.
template <class CacheElement, int HeadDim>
struct Shape {
    using Element = CacheElement;
    // A consumer has room for the sums of 64 rows by this many elements. Both take the same rows of a wider head.
    static constexpr int DIM = HeadDim < 256 ? HeadDim : 256;
    static constexpr int SLICES = HeadDim / DIM;
    static constexpr int ROWS = 128 / SLICES;
    // A tile is the keys or the values of this many positions, as boxes of `ALIGN` elements.
    static constexpr int POSITIONS = HeadDim <= 128 ? 128 : 128 * 128 / HeadDim;
    static constexpr int BOXES = HeadDim / ALIGN;
    static constexpr int TILES = HeadDim <= 128 ? 6 : 5;

    struct Memory {
        uint4 queries[BOXES][ROWS * 8];
        uint4 tiles[TILES][BOXES][POSITIONS * 8];
        Barrier full[TILES], empty[TILES], queries_full, queries_empty;
    };

    // One thread's place in the ring of tiles. They come in the order of their use: each of values after the next of keys.
    struct Ring {
        Memory& memory;
        u32 tile = 0, phase = 0, queries_phase = 0;

        INLINE void advance() {
            if (++tile == TILES) tile = 0, phase ^= 1;
        }
    };
};

// The block's item in this round, where an item is a task and a KV head. Tasks come longest first, and rounds run through the
// blocks forwards and backwards in turn, which gives all about as much.
INLINE u32 item_of_round(u32 round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

INLINE uint4 load_eight(const bf16* from) { return __ldcg(reinterpret_cast<const uint4*>(from)); }

INLINE uint2 load_eight(const u8* from) { return __ldcg(reinterpret_cast<const uint2*>(from)); }

INLINE uint4 widen_eight(uint4 eight) { return eight; }

INLINE uint4 widen_eight(uint2 codes) {
    return {widen_fp8<0, 1>(codes.x), widen_fp8<2, 3>(codes.x), widen_fp8<0, 1>(codes.y), widen_fp8<2, 3>(codes.y)};
}

// Fills the next tile with keys (half 0) or values (half 1). Each warp takes some boxes of one page.
//
// Positions from `end` on may hold NaN, which a weight of 0 would not remove, so they become zeros. TMA cannot do that for
// a part of a page, and it cannot widen FP8. Those pages go through registers.
template <class S>
INLINE void load_tile(const Attention& p, const TensorMap& pool, const u32* table, u32 kv_head, u32 half, u32 first, u32 end, typename S::Ring& ring) {
    using Element = typename S::Element;
    constexpr u32 PAGES = S::POSITIONS / PAGE, BOXES = S::BOXES * PAGES / PRODUCER_WARPS, LANES_PER_ROW = 8 * BOXES;
    u32 warp = warp_index() % PRODUCER_WARPS, lane = threadIdx.x % 32, page = warp % PAGES, first_box = warp / PAGES * BOXES;
    first += page * PAGE;
    u32 rows = min(end - min(end, first), PAGE), block = rows > 0 ? table[first / p.kv.tokens_per_block] : 0;
    const Element* from = kv_entry<Element>(p.kv, block, half, kv_head, first % p.kv.tokens_per_block);
    auto& tile = ring.memory.tiles[ring.tile];
    Barrier &full = ring.memory.full[ring.tile], &empty = ring.memory.empty[ring.tile];

    if (sizeof(Element) == 2 && rows % PAGE == 0) {
        empty.wait(ring.phase ^ 1);
        if (lane == 0) {
            // The map begins at this layer. A page before that reads as zeros.
            u32 row = rows > 0 ? (from - reinterpret_cast<const Element*>(p.kv.layer)) / (S::BOXES * ALIGN) : -PAGE;
            full.arrive_and_expect_tx(BOXES * PAGE * ROW_BYTES);
#pragma unroll
            for (u32 box = first_box; box < first_box + BOXES; box++) load_box(pool, box * ALIGN, row, tile[box] + page * PAGE * 8, full);
        }
    } else {
        constexpr u32 ROWS_AT_ONCE = 32 / LANES_PER_ROW, LOADS = PAGE / ROWS_AT_ONCE, BATCH = S::SLICES == 1 ? LOADS / sizeof(Element) : 8;
        u32 box = first_box + lane % LANES_PER_ROW / 8, own_row = lane / LANES_PER_ROW;
        from += own_row * S::BOXES * ALIGN + box * ALIGN + lane % 8 * 8;
#pragma unroll 1
        for (u32 done = 0; done < LOADS; done += BATCH) {
            decltype(load_eight(from)) eights[BATCH] = {};
#pragma unroll
            for (u32 i = 0; i < BATCH; i++) {
                u32 row = (done + i) * ROWS_AT_ONCE;
                if (row + own_row < rows) eights[i] = load_eight(from + row * S::BOXES * ALIGN);
            }
            empty.wait(ring.phase ^ 1);
#pragma unroll
            for (u32 i = 0; i < BATCH; i++) tile[box][swizzled(page * PAGE + (done + i) * ROWS_AT_ONCE + own_row, lane % 8)] = widen_eight(eights[i]);
        }
        cutlass::arch::fence_view_async_shared();
        __syncwarp();
        if (lane == 0) full.arrive();
    }
    ring.advance();
}

// A task's rows are no box of any tensor, so eight threads gather each. The elements past a head's end become zeros.
template <class S>
INLINE void load_queries(const Attention& p, const AttentionTask& task, u32 kv_head, typename S::Ring& ring) {
    constexpr u32 ROWS_AT_ONCE = 32 * PRODUCER_WARPS / 8;
    u32 thread = threadIdx.x % (32 * PRODUCER_WARPS), piece = thread % 8;
    ring.memory.queries_empty.wait(ring.queries_phase ^ 1);
#pragma unroll 2
    for (u32 row = thread / 8; row < S::ROWS; row += ROWS_AT_ONCE) {
        const bf16* from = QueryRow(p, task, kv_head, row).query(p, task);
#pragma unroll
        for (u32 box = 0; box < S::BOXES; box++) {
            u32 element = box * ALIGN + 8 * piece;
            uint4* to = &ring.memory.queries[box][swizzled(row, piece)];
            cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(to, from + element, element < p.kv.dim);
        }
    }
    cutlass::arch::cp_async_fence();
    cutlass::arch::cp_async_wait<0>();
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    if (thread % 32 == 0) ring.memory.queries_full.arrive();
    ring.queries_phase ^= 1;
}

template <class S>
INLINE void produce(const Attention& p, const TensorMap& pool, typename S::Ring ring) {
    for (u32 round = 0; item_of_round(round) < p.count * p.kv.kv_heads; round++) {
        u32 item = item_of_round(round), kv_head = item % p.kv.kv_heads;
        AttentionTask task = p.tasks[item / p.kv.kv_heads];
        Span span(p, task);
        u32 tiles = (span.end - span.first + S::POSITIONS - 1) / S::POSITIONS;
        // Turn 0 is the first keys. Then odd turns are the next keys and even turns the values before them.
#pragma unroll 1
        for (u32 turn = 0; turn <= 2 * tiles; turn++) {
            bool is_values = turn > 0 && turn % 2 == 0;
            u32 tile = is_values ? turn / 2 - 1 : (turn + 1) / 2;
            if (tile < tiles) load_tile<S>(p, pool, task.table, kv_head, is_values, span.first + tile * S::POSITIONS, span.end, ring);
            // The queries must wait for the last task to be done with its own, so what needs no such wait goes first.
            if (turn == 1) load_queries<S>(p, task, kv_head, ring);
        }
    }
}
