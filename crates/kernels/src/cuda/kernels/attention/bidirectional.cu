// An encoder's attention, in which a token sees both ways.
#include "mma.cuh"

// Flash attention as for a prompt, with a block for each task and head. Keys and values come from the step's own rows.
template <int HeadDim>
INLINE void attend_both_ways(const EncoderAttention& p) {
    using S = Shape<bf16, HeadDim, ENCODER_QUERIES / 16>;
    extern __shared__ __align__(16) u8 shared[];
    auto* stages = reinterpret_cast<typename S::Stage*>(shared);
    // A head here has one slice, so these are never used.
    auto& partial_scores = *reinterpret_cast<typename S::PartialScores*>(stages + 2);

    EncoderTask task = p.tasks[blockIdx.x / p.heads];
    u32 head_column = blockIdx.x % p.heads * p.dim;
    bf16* qkv = p.qkv + u64(task.first_row) * p.qkv_stride + head_column;
    auto first_seen = [&](u32 query) { return query - min(query, p.radius); };
    auto last_seen = [&](u32 query) { return min(query + p.radius, task.len - 1); };
    u32 first = first_seen(task.first_query), end = last_seen(task.first_query + ENCODER_QUERIES - 1) + 1;
    take_turn();

    // Positions from `end` on, and elements past the head's own, are filled with zeros.
    auto start_fetch = [&](u32 start, u32 stage) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (u32 step = 0; step < S::POSITIONS * HeadDim; step += S::PIECE * S::THREADS) {
                u32 at = step + S::PIECE * threadIdx.x, position = at / HeadDim, element = at % HeadDim;
                bool is_real = start + position < end && element < p.dim;
                const bf16* from = is_real ? qkv + u64(start + position) * p.qkv_stride + (1 + half) * p.heads * p.dim + element : qkv;
                cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(&stages[stage][half][position][element], from, is_real);
            }
        }
        cutlass::arch::cp_async_fence();
    };
    start_fetch(first, 0);

    u32 query[HeadDim / 16][4], positions[2], last[2], window[2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
        positions[row] = task.first_query + 16 * S::tile() + 8 * row + threadIdx.x % 32 / 4;
        // Rows past the end repeat the last query, and are not stored.
        u32 position = min(positions[row], task.len - 1);
        last[row] = last_seen(position);
        window[row] = last[row] + 1 - first_seen(position);
#pragma unroll
        for (int i = 0; i < HeadDim / 8; i++) {
            u32 element = column_of_pair<false>(i);
            query[i / 2][i % 2 * 2 + row] = element < p.dim ? word_at(qkv + u64(position) * p.qkv_stride + element) : 0;
        }
    }

    Softmax<HeadDim> softmax;
    for (u32 stage = 0; first < end; first += S::POSITIONS, stage ^= 1) {
        // After this, the stage has arrived, and every warp is done with the one before it.
        cutlass::arch::cp_async_wait<0>();
        __syncthreads();
        if (first + S::POSITIONS < end) start_fetch(first + S::POSITIONS, stage ^ 1);
        attend_to_stage<S>(stages[stage], partial_scores, query, p.score_scale, {last[0] - first, last[1] - first}, window, softmax);
    }

#pragma unroll
    for (int row = 0; row < 2; row++) {
        f32 scale = __fdividef(1.0f, warp_reduce<4>(softmax.sum[row], Sum()));
        bf16* out = p.out + u64(task.first_row + positions[row]) * p.out_stride + head_column;
#pragma unroll
        for (int i = 0; i < HeadDim / 8; i++) {
            u32 element = column_of_pair<false>(i);
            float2 pair = pair_of_sums<S>(softmax, row, i);
            if (positions[row] < task.len && element < p.dim) word_at(out + element) = pack(pair.x * scale, pair.y * scale);
        }
    }
}

KERNEL(2 * ENCODER_QUERIES) attention_encoder_32(EncoderAttention p) { attend_both_ways<32>(p); }
KERNEL(2 * ENCODER_QUERIES) attention_encoder_64(EncoderAttention p) { attend_both_ways<64>(p); }
KERNEL(2 * ENCODER_QUERIES) attention_encoder_128(EncoderAttention p) { attend_both_ways<128>(p); }
