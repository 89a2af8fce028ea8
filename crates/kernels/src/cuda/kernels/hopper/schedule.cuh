// Which tiles each block of a persistent GEMM computes.
#pragma once

#include "../gemm.cuh"

// Tiles that run together cover this many tiles of rows, so that the L2 cache holds what they share.
constexpr u32 ROW_TILES_AT_ONCE = 8;

// Some steps of one tile.
struct Segment {
    Work work;
    u32 first_output;
    u32 first_step, end_step;
    // Its number among the shared tiles, and the blocks that share it. `parts` is 1 for a whole tile.
    u32 shared_tile, first_block, parts;
};

// Tiles go to the blocks in turn for as long as every block gets one. The steps of those left over are shared out
// evenly (stream-K), and come first, so that merging them overlaps the loads for the rest.
//
// A tile is `Outputs` outputs by up to `tile_rows` rows. A step is as many of its inputs as one stage holds.
template <u32 Outputs>
struct Schedule {
    const Gemm& p;
    u32 row_tiles, column_tiles, steps, whole_tiles, share;
    // The next and the end of this block's shared steps, and its next whole tile.
    u32 at, end, tile = blockIdx.x;

    INLINE explicit Schedule(const HopperGemm& hopper) : p(hopper.gemm) {
        row_tiles = count_tiles(p), column_tiles = (p.outputs + Outputs - 1) / Outputs, steps = hopper.steps;
        u32 tiles = row_tiles * column_tiles, left_over = tiles % gridDim.x;
        whole_tiles = tiles - left_over;
        share = max(hopper.least_steps, (left_over * steps + gridDim.x - 1) / gridDim.x);
        at = blockIdx.x * share, end = min(at + share, left_over * steps);
    }

    // Passes over the experts that another kernel reads.
    INLINE bool next(Segment& segment) {
        do {
            if (!next_of_any_expert(segment)) return false;
        } while (!segment.work.matrix);
        return true;
    }

    INLINE bool next_of_any_expert(Segment& segment) {
        u32 index = tile;
        if (at < end) {
            u32 shared_tile = at / steps, start = shared_tile * steps, stop = min(end, start + steps);
            segment.first_step = at - start, segment.end_step = stop - start, segment.shared_tile = shared_tile;
            segment.first_block = start / share, segment.parts = (start + steps - 1) / share + 1 - segment.first_block;
            index = whole_tiles + shared_tile, at = stop;
        } else {
            if (tile >= whole_tiles) return false;
            segment.first_step = 0, segment.end_step = steps, segment.parts = 1;
            tile += gridDim.x;
        }
        u32 first_row_tile = index / (ROW_TILES_AT_ONCE * column_tiles) * ROW_TILES_AT_ONCE;
        u32 height = min(ROW_TILES_AT_ONCE, row_tiles - first_row_tile), within = index - first_row_tile * column_tiles;
        segment.work = find_work(p, first_row_tile + within % height);
        segment.first_output = within / height * Outputs;
        return true;
    }
};
