// Paged flash attention for prompts, with `wgmma` and TMA: a persistent kernel with one producer and two consumers.
//
// A consumer has 64 query rows, where a row is one head of one token. It works out the softmax of one tile of scores while
// the tensor cores mix the values of the tile before.
#include "attention_tiles.cuh"

// The softmax so far of a lane's two rows. As with `mma`, entry `4j + i` is column `8j + 2t + i % 2` of row `i / 2`.
template <class S>
struct Softmax {
    // The largest score before its scale, and the total weight of this lane's columns alone.
    f32 max[2] = {NEG_INF, NEG_INF};
    f32 total[2] = {};
    // What the sums of the earlier tiles have yet to be multiplied by.
    f32 factor[2];

    // Turns scores into weights.
    INLINE void weigh(f32 (&scores)[S::POSITIONS / 2], f32 scale) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            f32 best[2] = {max[row], max[row]};
#pragma unroll
            for (int i = 0; i < S::POSITIONS / 4; i++) best[i % 2] = fmaxf(best[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
            f32 raised = warp_reduce<4>(fmaxf(best[0], best[1]), Max()), base = raised == NEG_INF ? 0.0f : raised * scale;
            factor[row] = fast_exp2(max[row] * scale - base);
            max[row] = raised;
            f32 totals[2] = {total[row] * factor[row], 0};
#pragma unroll
            for (int i = 0; i < S::POSITIONS / 4; i++) {
                f32& score = scores[i / 2 * 4 + 2 * row + i % 2];
                score = fast_exp2(fmaf(score, scale, -base));
                totals[i % 2] += score;
            }
            total[row] = totals[0] + totals[1];
        }
    }
};

template <class S>
INLINE void start_scores(const typename S::Ring& ring, u32 first_row, f32 (&scores)[S::POSITIONS / 2]) {
    using Element = cutlass::bfloat16_t;
    using Atom = decltype(GMMA::ss_op_selector<Element, Element, f32, cute::Shape<cute::_64, cute::Int<S::POSITIONS>, cute::_16>>());
    uint64_t queries = describe(ring.memory.queries[0] + 8 * first_row), keys = describe(ring.memory.tiles[ring.tile]);
    // Otherwise every descriptor of the queries would be made once, and would take two registers for the whole task.
    pin(queries);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < 4 * S::BOXES; k++) {
        uint64_t a[1] = {queries + k / 4 * S::ROWS * 8 + k % 4 * 2};
        wgmma<Atom>(a, keys + k / 4 * S::POSITIONS * 8 + k % 4 * 2, scores, k > 0);
    }
    cute::warpgroup_commit_batch();
}

// The values lie position by position, so they are a transposed operand.
template <class S>
INLINE void start_mixing(const typename S::Ring& ring, u32 first_element, u32 (&weights)[S::POSITIONS / 16][4], f32 (&sums)[S::DIM / 2]) {
    using Element = cutlass::bfloat16_t;
    using Tile = cute::Shape<cute::_64, cute::Int<S::DIM>, cute::_16>;
    using Atom = decltype(GMMA::rs_op_selector<Element, Element, f32, Tile, GMMA::Major::K, GMMA::Major::MN>());
    uint64_t values = describe(ring.memory.tiles[ring.tile][first_element / ALIGN], S::POSITIONS * ROW_BYTES);
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < S::POSITIONS / 16; k++) wgmma<Atom>(weights[k], values + 16 * 8 * k, sums);
    cute::warpgroup_commit_batch();
}

template <class S>
INLINE void attend(const Attention& p, const AttentionTask& task, u32 kv_head, typename S::Ring& ring) {
    auto& memory = ring.memory;
    u32 warp = warp_index(), lane = threadIdx.x % 32;
    u32 first_row = S::SLICES == 1 ? warp / 4 * 64 : 0, first_element = S::SLICES == 1 ? 0 : warp / 4 * S::DIM;
    u32 own_row = first_row + warp % 4 * 16 + lane / 4;
    QueryRow rows[2] = {{p, task, kv_head, own_row}, {p, task, kv_head, own_row + 8}};
    Span span(p, task);
    auto release = [&](Barrier& empty) {
        if (lane == 0) empty.arrive();
    };

    Softmax<S> softmax;
    f32 scores[S::POSITIONS / 2], sums[S::DIM / 2] = {};
    u32 weights[S::POSITIONS / 16][4];
    // Once the scores of the tile from `first` have arrived, frees what they were made from and weighs them.
    auto weigh = [&](u32 first, u32 keys_tile) {
        pin(scores);
        release(memory.empty[keys_tile]);
        if (first + S::POSITIONS >= span.end) release(memory.queries_empty);
        // Only the tiles at either end have positions that some row does not see.
        if (first + S::POSITIONS > span.earliest + 1 || span.end - first > p.window) {
#pragma unroll
            for (int i = 0; i < S::POSITIONS / 2; i++) {
                // A position in the future wraps round to an age beyond any window.
                u32 age = task.start + rows[i / 2 % 2].token - first - 2 * (lane % 4) - (i / 4 * 8 + i % 2);
                scores[i] = age < p.window ? scores[i] : NEG_INF;
            }
        }
        softmax.weigh(scores, p.score_scale);
    };
    auto pack_weights = [&] {
#pragma unroll
        for (int i = 0; i < S::POSITIONS / 4; i++) weights[i / 4][i % 4] = pack(scores[2 * i], scores[2 * i + 1]);
        pin(weights);
    };

    memory.queries_full.wait(ring.queries_phase);
    ring.queries_phase ^= 1;
    memory.full[ring.tile].wait(ring.phase);
    start_scores<S>(ring, first_row, scores);
    cute::warpgroup_wait<0>();
    weigh(span.first, ring.tile);
    ring.advance();
    pack_weights();
#pragma unroll 1
    for (u32 first = span.first + S::POSITIONS; first < span.end; first += S::POSITIONS) {
        u32 keys_tile = ring.tile;
        memory.full[ring.tile].wait(ring.phase);
        pin(sums);
        start_scores<S>(ring, first_row, scores);
        ring.advance();
        memory.full[ring.tile].wait(ring.phase);
        start_mixing<S>(ring, first_element, weights, sums);
        cute::warpgroup_wait<1>();
        weigh(first, keys_tile);
        pin(scores);
        cute::warpgroup_wait<0>();
        pin(sums), pin(scores);
        release(memory.empty[ring.tile]);
        ring.advance();
#pragma unroll
        for (int i = 0; i < S::DIM / 2; i++) sums[i] *= softmax.factor[i / 2 % 2];
        pack_weights();
    }
    memory.full[ring.tile].wait(ring.phase);
    pin(sums);
    start_mixing<S>(ring, first_element, weights, sums);
    f32 scales[2];
#pragma unroll
    for (int row = 0; row < 2; row++) scales[row] = output_scale(p, rows[row].head, softmax.max[row] * p.score_scale, warp_reduce<4>(softmax.total[row], Sum()));
    cute::warpgroup_wait<0>();
    pin(sums);
    release(memory.empty[ring.tile]);
    ring.advance();

    constexpr int COLUMNS = S::DIM < FP8_GROUP ? S::DIM : FP8_GROUP;
#pragma unroll
    for (int i = 0; i < 2 * S::DIM / COLUMNS; i++) {
        int row = i % 2, column = i / 2 * COLUMNS;
        u32 pairs[COLUMNS / 8];
#pragma unroll
        for (int j = 0; j < COLUMNS / 8; j++) {
            const f32* pair = sums + column / 2 + 4 * j + 2 * row;
            pairs[j] = pack(pair[0] * scales[row], pair[1] * scales[row]);
        }
        store_outputs<false>(p, task, rows[row], first_element + column, pairs);
    }
}

// `pool` maps this layer's part of the pool, with a row for each head of each token.
template <class S>
INLINE void prefill(const Attention& p, const TensorMap& pool) {
    extern __shared__ __align__(1024) u8 shared[];
    typename S::Ring ring = {*reinterpret_cast<typename S::Memory*>(shared)};
    if (threadIdx.x < S::TILES) {
        ring.memory.full[threadIdx.x].init(PRODUCER_WARPS);
        ring.memory.empty[threadIdx.x].init(CONSUMER_WARPS);
        if (threadIdx.x == 0) ring.memory.queries_full.init(PRODUCER_WARPS), ring.memory.queries_empty.init(CONSUMER_WARPS);
        cutlass::arch::fence_view_async_shared();
    }
    __syncthreads();
    take_turn();

    if (warp_index() >= CONSUMER_WARPS) {
        cutlass::arch::warpgroup_reg_dealloc<72>();
        produce<S>(p, pool, ring);
    } else {
        cutlass::arch::warpgroup_reg_alloc<216>();
        for (u32 round = 0; item_of_round(round) < p.count * p.kv.kv_heads; round++) {
            u32 item = item_of_round(round);
            AttentionTask task = p.tasks[item / p.kv.kv_heads];
            attend<S>(p, task, item % p.kv.kv_heads, ring);
        }
    }
}

#define PREFILL(name, ...) \
    KERNEL(384, 1) name(__grid_constant__ const Attention p, __grid_constant__ const TensorMap pool) { prefill<Shape<__VA_ARGS__>>(p, pool); }
#define BOTH_TYPES(dim) PREFILL(wgmma_attention_##dim, bf16, dim) PREFILL(wgmma_attention_fp8_##dim, u8, dim)

BOTH_TYPES(64)
BOTH_TYPES(128)
BOTH_TYPES(256)
BOTH_TYPES(512)
