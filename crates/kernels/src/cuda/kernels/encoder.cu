// The operations of an encoder that go row by row, and pooling.
#include "common.cuh"

KERNEL(ROW_THREADS) add_table_rows(TableRows p) {
    const f32* added = p.table + u64(p.indices[blockIdx.x]) * p.width;
    take_turn();
    bf16* out = p.out + u64(blockIdx.x) * p.stride;
    for (u32 i = threadIdx.x; i < p.width; i += ROW_THREADS) out[i] = __float2bfloat16(__bfloat162float(out[i]) + added[i]);
}

// The padding stays 0, since that of the weights and the biases is. The second and third passes find the row in the L1 cache.
KERNEL(MAX_THREADS) layer_norm(CenteredNorm p) {
    take_turn();
    const bf16* x = p.x + blockIdx.x * p.stride;
    u32 first = 8 * threadIdx.x, step = 8 * blockDim.x;
    f32 sum = 0;
    for (u32 i = first; i < p.width; i += step) {
        for (f32 value : Eight::load(x + i).values) sum += value;
    }
    f32 mean = block_reduce(sum, Sum()) / p.width;

    f32 squares = 0;
    for (u32 i = first; i < p.width; i += step) {
        Eight own = Eight::load(x + i);
#pragma unroll
        for (u32 j = 0; j < 8; j++) {
            f32 centered = i + j < p.width ? own.values[j] - mean : 0.0f;
            squares += centered * centered;
        }
    }
    f32 inverse = rsqrtf(block_reduce(squares, Sum()) / p.width + p.eps);

    for (u32 i = first; i < p.width; i += step) {
        Eight own = Eight::load(x + i);
#pragma unroll
        for (u32 j = 0; j < 8; j++) own.values[j] = (own.values[j] - mean) * inverse * p.weight[i + j] + p.bias[i + j];
        own.store(p.out + blockIdx.x * p.stride + i);
    }
}

// `max(x, 0) - |x| · Φ(-|x|)`, with a minimax polynomial for `log₂ Φ(-|x|)` up to 6. Beyond that the second term is below 10⁻⁸.
INLINE f32 exact_gelu(f32 x) {
    f32 size = fminf(fabsf(x), 6.0f);
    f32 exponent = -4.7330969e-4f;
    exponent = fmaf(exponent, size, 7.0845592e-3f);
    exponent = fmaf(exponent, size, -5.1827386e-2f);
    exponent = fmaf(exponent, size, -0.45999244f);
    exponent = fmaf(exponent, size, -1.1507878f);
    exponent = fmaf(exponent, size, -1.0000377f);
    // NaN stays NaN, as it would not through `fmaxf`.
    return (x < 0 ? 0.0f : x) - size * fast_exp2(exponent);
}

// It takes the padding too, which stays 0.
KERNEL(MAX_THREADS) gelu(Gelu p) {
    take_turn();
    u64 row = blockIdx.x * p.stride;
    for (u32 i = 8 * threadIdx.x; i < p.stride; i += 8 * blockDim.x) {
        Eight own = Eight::load(p.x + row + i);
        Eight ups = p.ups ? Eight::load(p.ups + row + i) : Eight{{1, 1, 1, 1, 1, 1, 1, 1}};
#pragma unroll
        for (int j = 0; j < 8; j++) own.values[j] = exact_gelu(own.values[j]) * ups.values[j];
        own.store(p.x + row + i);
    }
}

// A thread takes one column of one pool, and its rows in order.
KERNEL(ROW_THREADS) pool_rows(PooledRows p) {
    PoolTask task = p.tasks[blockIdx.x];
    take_turn();
    u32 column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column >= p.width) return;
    f32 sum = 0, total_weight = 0, largest = NEG_INF;
    for (u32 row = 0; row < task.rows; row++) {
        f32 value = __bfloat162float(p.x[u64(task.first_row + row) * p.stride + column]);
        f32 weight = task.first_weight + row * task.weight_step;
        sum = fmaf(weight, value, sum);
        total_weight += weight;
        largest = fmaxf(largest, value);
    }
    p.out[u64(blockIdx.x) * p.width + column] = task.first_weight ? __fdividef(sum, total_weight) : largest;
}
