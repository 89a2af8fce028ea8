// The running softmax of flash attention.
#pragma once

#include "common.cuh"

// The softmax so far of a lane's two rows, with scores in units of log 2. Values are laid out as `mma` leaves them.
template <int Dim>
struct Softmax {
    f32 values[Dim / 8][4] = {};
    f32 max[2] = {NEG_INF, NEG_INF};
    // Of this lane's columns alone, until the end.
    f32 sum[2] = {};

    // Makes room for a score, and gives what to subtract from it. That is finite even if nothing is visible yet.
    INLINE f32 raise(int row, f32 score) {
        f32 raised = fmaxf(max[row], score), base = raised == NEG_INF ? 0.0f : raised;
        f32 factor = fast_exp2(max[row] - base);
        max[row] = raised;
        sum[row] *= factor;
#pragma unroll
        for (int i = 0; i < Dim / 4; i++) values[i / 2][2 * row + i % 2] *= factor;
        return base;
    }
};
