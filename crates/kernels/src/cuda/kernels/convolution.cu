// The causal convolution of a recurrent layer, with its activation or its gates.
//
// A thread takes a few channels through one tile of a sequence's rows. The inputs before a tile are earlier rows of the
// step, so tiles run in parallel. Only a sequence's first tile reads its state, and that tile makes all the saves too:
// a save may overwrite the slot that the sequence began from, and no other block could know when that is safe.
#include "activation.cuh"

// The rows whose inputs are loaded before any of them is used, so that their trips to memory overlap.
constexpr u32 ROWS_AT_ONCE = 8;

// What one 16-byte access to a state holds.
struct alignas(16) Four {
    static constexpr u32 COUNT = 4;
    f32 values[COUNT];

    INLINE static Four load(const bf16* from) {
        uint2 words = *reinterpret_cast<const uint2*>(from);
        float2 low = unpack(words.x);
        float2 high = unpack(words.y);
        return {{low.x, low.y, high.x, high.y}};
    }

    INLINE void store(bf16* to) const { *reinterpret_cast<uint2*>(to) = {pack(values[0], values[1]), pack(values[2], values[3])}; }
};

template <class Run>
INLINE Run load_floats(const f32* from) {
    return *reinterpret_cast<const Run*>(from);
}

// The latest inputs of a thread's channels, with the oldest first.
template <class Run, int Len>
struct History {
    Run inputs[Len] = {};

    INLINE void push(const Run& input) {
#pragma unroll
        for (int i = 1; i < Len; i++) inputs[i - 1] = inputs[i];
        inputs[Len - 1] = input;
    }
};

// One thread's channels of one sequence. A convolution with fewer than `Taps` taps gets leading weights of zero.
template <class Run, int Taps>
struct Channels {
    using Past = History<Run, Taps - 1>;
    const Convolve& p;
    const StateTask& task;
    u32 first;

    INLINE u32 absent_taps() const { return Taps - p.taps; }

    // `columns` is `x` or a gate.
    INLINE Run load_row(const bf16* columns, u32 row) const { return Run::load(columns + u64(task.first_row + row) * p.x_stride + first); }

    template <bool IsGated>
    INLINE Run input(u32 row) const {
        Run x = load_row(p.x, row);
        if constexpr (IsGated) {
            Run gate = load_row(p.input_gate, row);
#pragma unroll
            for (u32 j = 0; j < Run::COUNT; j++) x.values[j] *= gate.values[j];
        }
        return x;
    }

    // Where a slot keeps the input that this tap multiplies.
    INLINE Run& state(u32 slot, u32 tap) const {
        return *reinterpret_cast<Run*>(p.states.layer + slot * p.states.slot_stride + (tap - absent_taps()) * p.state_stride + first);
    }

    template <bool IsGated>
    INLINE Past before_tile() const {
        Past past;
        if (task.tile_start > 0) {
#pragma unroll
            for (u32 tap = 0; tap < Taps - 1; tap++) past.inputs[tap] = input<IsGated>(task.tile_start - (Taps - 1) + tap);
        } else if (task.from != NONE) {
#pragma unroll
            for (u32 tap = 0; tap < Taps - 1; tap++) {
                if (tap >= absent_taps()) past.inputs[tap] = state(task.from, tap);
            }
        }
        return past;
    }

    template <bool IsGated>
    INLINE void convolve_tile(const Run (&weights)[Taps], const Run& bias, Past past) const {
        u32 end = min(task.tile_start + CONVOLUTION_ROWS, task.rows);
#pragma unroll 1
        for (u32 start = task.tile_start; start < end; start += ROWS_AT_ONCE) {
            // Rows past the end repeat the last, since a branch between two loads would keep them from overlapping.
            Run inputs[ROWS_AT_ONCE];
            Run gates[ROWS_AT_ONCE];
#pragma unroll
            for (u32 i = 0; i < ROWS_AT_ONCE; i++) {
                u32 row = min(start + i, end - 1);
                inputs[i] = input<IsGated>(row);
                if constexpr (IsGated) gates[i] = load_row(p.output_gate, row);
            }
#pragma unroll
            for (u32 i = 0; i < ROWS_AT_ONCE; i++) {
                if (start + i >= end) break;
                Run out;
#pragma unroll
                for (u32 j = 0; j < Run::COUNT; j++) {
                    f32 sum = bias.values[j] + weights[Taps - 1].values[j] * inputs[i].values[j];
#pragma unroll
                    for (u32 tap = 0; tap < Taps - 1; tap++) sum += weights[tap].values[j] * past.inputs[tap].values[j];
                    out.values[j] = IsGated ? sum * gates[i].values[j] : silu(sum);
                }
                out.store(p.out + u64(task.first_row + start + i) * p.out_stride + first);
                past.push(inputs[i]);
            }
        }
    }

    // `past` is the state before the sequence's first row.
    template <bool IsGated>
    INLINE void make_saves(Past past) const {
        const SavePoint* save = task.saves;
        for (u32 row = 0; row < task.rows; save++) {
            SavePoint point = *save;
            // Any earlier row would only be pushed out again.
            row = max(row + Taps - 1, point.rows) - (Taps - 1);
#pragma unroll 1
            for (; row < point.rows; row++) past.push(input<IsGated>(row));
#pragma unroll
            for (u32 tap = 0; tap < Taps - 1; tap++) {
                if (tap >= absent_taps()) state(point.slot, tap) = past.inputs[tap];
            }
        }
    }

    template <bool IsGated>
    INLINE void convolve() const {
        let_next_kernel_start();
        Run weights[Taps] = {};
#pragma unroll
        for (u32 tap = 0; tap < Taps; tap++) {
            if (tap >= absent_taps()) weights[tap] = load_floats<Run>(p.weight + (tap - absent_taps()) * p.channels + first);
        }
        Run bias = load_floats<Run>(p.bias + first);
        wait_for_earlier_kernels();

        Past past = before_tile<IsGated>();
        convolve_tile<IsGated>(weights, bias, past);
        if (task.tile_start == 0) make_saves<IsGated>(past);
    }
};

template <class Run, int Taps>
INLINE void convolve(const Convolve& p) {
    static_assert(Taps <= CONVOLUTION_ROWS, "only the first tile may reach back to the state");
    StateTask task = p.tasks[blockIdx.x];
    Channels<Run, Taps> channels = {p, task, Run::COUNT * (blockIdx.y * ROW_THREADS + threadIdx.x)};
    if (task.rows == 0 || channels.first >= p.channels) return;
    if (p.input_gate) {
        channels.template convolve<true>();
    } else {
        channels.template convolve<false>();
    }
}

// The first serves every known model. The second takes any columns, and the most taps that a convolution may have.
KERNEL(ROW_THREADS) convolve_4(Convolve p) { convolve<Four, FEW_TAPS>(p); }
KERNEL(ROW_THREADS) convolve_1(Convolve p) { convolve<One, MANY_TAPS>(p); }
