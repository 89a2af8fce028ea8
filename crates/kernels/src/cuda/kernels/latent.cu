// Paged flash attention over latents, on the tensor cores.
//
// Every query head has the same keys, and a key's latent is also its value. So the heads of a sequence's tokens are rows
// of one problem, and one copy of a page in shared memory serves both products of `LATENT_ROWS` rows.
//
// The queries and the sums stay in registers. A tile of 16 rows is too much for one warp's, so two warps share it: each
// has half of the latent and half of the rope key. They add their scores through shared memory, and each then mixes its
// own half of the latents.
//
// The host cuts long contexts into pieces, which different blocks take. A piece's sums are as large as several pages, so one
// block would take longer to merge them all than attention took. A second kernel does that, with a block for each row.
#include <cutlass/arch/memory_sm80.h>

#include "softmax.cuh"

constexpr u32 HALF_LATENT = LATENT / 2;
constexpr u32 HALF_ROPE = ROPE_KEY / 2;
static_assert(LATENT_THREADS == 2 * 32 * LATENT_ROWS / 16);

// The extra 16 bytes put the eight rows that `ldmatrix` reads at once in different banks.
using Page = bf16[PAGE][LATENT + ROPE_KEY + 8];
using Scores = f32[PAGE / 8][4];

struct SharedMemory {
    Page pages[2];
    // `[warp][eight positions][lane]`.
    float4 partial_scores[LATENT_THREADS / 32][PAGE / 8][32];
};
static_assert(sizeof(SharedMemory) == LATENT_SHARED_BYTES);

INLINE bf16* latent_entry(const LatentView& kv, u32 block, u32 token) {
    return kv.layer + block * kv.block_stride + token * (kv.padded_latent + kv.padded_rope);
}

// Element `i` of a rope key, once it is rotated. Those past its end are zeros.
INLINE f32 rotated(const StoreLatent& p, const bf16* rope_key, u32 i) {
    if (i >= p.kv.rope) return 0;
    f32 own = __bfloat162float(rope_key[i]);
    if (i >= 2 * p.pairs) return own;
    bool is_first = i < p.pairs;
    u32 pair = is_first ? i : i - p.pairs;
    const bf16* angles = p.angles + u64(blockIdx.x) * p.angles_stride;
    f32 cos = __bfloat162float(angles[pair]);
    f32 sin = __bfloat162float(angles[p.pairs + pair]);
    f32 other = __bfloat162float(rope_key[is_first ? p.pairs + pair : pair]);
    return own * cos + other * (is_first ? -sin : sin);
}

KERNEL((LATENT + ROPE_KEY) / 2) store_latent(StoreLatent p) {
    const LatentView& kv = p.kv;
    u32 slot = p.slots[blockIdx.x];
    u32 element = 2 * threadIdx.x;
    take_turn();
    if (slot == NONE || element >= kv.padded_latent + kv.padded_rope) return;
    bf16* key = p.keys + u64(blockIdx.x) * p.keys_stride;
    u32 word = 0;
    if (element < kv.latent) {
        word = word_at(key + element);
    } else if (element >= kv.padded_latent) {
        u32 i = element - kv.padded_latent;
        word = pack(rotated(p, key + kv.latent, i), rotated(p, key + kv.latent, i + 1));
    }
    word_at(latent_entry(kv, slot / kv.tokens_per_block, slot % kv.tokens_per_block) + element) = word;
}

// One of a task's query rows. Rows past the end repeat the last.
struct QueryRow {
    // Among the new tokens of its sequence.
    u32 token;
    u32 head;

    INLINE QueryRow(const LatentAttention& p, const AttentionTask& task, u32 row) {
        u32 index = task.first_row + min(row, task.rows - 1);
        token = index / p.kv.query_heads;
        head = index % p.kv.query_heads;
    }

    // Its place in a buffer whose heads have `width` elements.
    INLINE u64 offset(const AttentionTask& task, u32 stride, u32 width) const { return u64(task.first_token + token) * stride + head * width; }
};

INLINE f32* part_of(const LatentAttention& p, u32 slot, u32 row) {
    return p.partials + (slot * LATENT_ROWS + row) * LATENT_PART_LEN;
}

INLINE u32 own_half() { return threadIdx.x / 32 % 2; }
INLINE u32 first_row_of_tile() { return threadIdx.x / 64 * 16; }
// A lane has two rows of its tile, and two neighbours in every eight columns.
INLINE u32 own_row(int row) { return first_row_of_tile() + threadIdx.x % 32 / 4 + 8 * row; }
INLINE u32 own_pair() { return 2 * (threadIdx.x % 4); }

// Eight threads copy each position. Those from `end` on have never been written and may hold NaN, so they become zeros,
// as do the columns that a narrow latent or rope key lacks.
INLINE void fetch(const LatentView& kv, const u32* table, u32 first, u32 end, Page& page) {
    static_assert(LATENT_THREADS == 8 * PAGE && ROPE_KEY == 8 * 8);
    u32 position = threadIdx.x / 8;
    u32 column = 8 * (threadIdx.x % 8);
    const bf16* from = latent_entry(kv, table[first / kv.tokens_per_block], first % kv.tokens_per_block + position) + column;
    bf16* to = &page[position][column];
    auto copy = [&](bf16* to, const bf16* from, bool exists) {
        cutlass::arch::cp_async_zfill<16, cutlass::arch::CacheOperation::Global>(to, from, exists && first + position < end);
    };
#pragma unroll
    for (u32 at = 0; at < LATENT; at += 8 * 8) copy(to + at, from + at, at + column < kv.padded_latent);
    copy(to + LATENT, from + kv.padded_latent, column < kv.padded_rope);
    cutlass::arch::cp_async_fence();
}

// A warp's half of one kind of query, as A operands of `mma`.
template <u32 Columns>
struct Queries {
    u32 operands[Columns / 16][4];

    INLINE void load(int row, bf16* head, u32 width) {
        u32 first = own_half() * Columns + own_pair();
#pragma unroll
        for (int i = 0; i < Columns / 8; i++) operands[i / 2][i % 2 * 2 + row] = first + 8 * i < width ? word_at(head + first + 8 * i) : 0;
    }

    // Adds their products with the keys that begin at this column of a page.
    INLINE void score(const Page& page, u32 first_column, Scores& scores) const {
        u32 lane = threadIdx.x % 32;
        u32 column = first_column + own_half() * Columns + lane / 8 * 8;
#pragma unroll
        for (int k = 0; k < Columns / 16; k += 2) {
#pragma unroll
            for (int n = 0; n < PAGE / 8; n++) {
                auto keys = load_matrices(&page[8 * n + lane % 8][column + 16 * k]);
                mma(scores[n], operands[k], keys[0], keys[1]);
                mma(scores[n], operands[k + 1], keys[2], keys[3]);
            }
        }
    }
};

// Adds a page's latents to the sums. `distance` is how far each of the lane's rows is ahead of the page's first position.
INLINE void mix_page(const Page& page, Scores& scores, f32 scale, const int (&distance)[2], Softmax<HALF_LATENT>& softmax) {
    u32 weights[PAGE / 16][4];
#pragma unroll
    for (int row = 0; row < 2; row++) {
        f32 best = NEG_INF;
#pragma unroll
        for (int i = 0; i < PAGE / 4; i++) {
            int position = i / 2 * 8 + own_pair() + i % 2;
            f32& score = scores[i / 2][2 * row + i % 2];
            score = position <= distance[row] ? score * scale : NEG_INF;
            best = fmaxf(best, score);
        }
        f32 base = softmax.raise(row, warp_reduce<4>(best, Max()));
#pragma unroll
        for (int n = 0; n < PAGE / 8; n++) {
            f32 first = fast_exp2(scores[n][2 * row] - base);
            f32 second = fast_exp2(scores[n][2 * row + 1] - base);
            softmax.sum[row] += first + second;
            weights[n / 2][n % 2 * 2 + row] = pack(first, second);
        }
    }

    u32 lane = threadIdx.x % 32;
    u32 column = own_half() * HALF_LATENT + lane / 16 * 8;
#pragma unroll
    for (int k = 0; k < PAGE / 16; k++) {
#pragma unroll
        for (int n = 0; n < HALF_LATENT / 8; n += 2) {
            auto latents = load_matrices<cutlass::layout::ColumnMajor>(&page[16 * k + lane % 16][column + 8 * n]);
            mma(softmax.values[n], weights[k], latents[0], latents[1]);
            mma(softmax.values[n + 1], weights[k], latents[2], latents[3]);
        }
    }
}

// Writes the outputs, or if the task is split, this block's parts of them.
INLINE void store_rows(const LatentAttention& p, const AttentionTask& task, const Softmax<HALF_LATENT>& softmax) {
    u32 slot = p.pieces[blockIdx.x].first_slot;
    u32 first = own_half() * HALF_LATENT + own_pair();
#pragma unroll
    for (int row = 0; row < 2; row++) {
        f32 total = warp_reduce<4>(softmax.sum[row], Sum());
        if (own_row(row) >= task.rows) continue;
        if (slot != NONE) {
            auto* part = reinterpret_cast<float2*>(part_of(p, slot, own_row(row)));
            if (first == 0) part[LATENT / 2] = {softmax.max[row], total};
#pragma unroll
            for (int i = 0; i < HALF_LATENT / 8; i++) part[first / 2 + 4 * i] = {softmax.values[i][2 * row], softmax.values[i][2 * row + 1]};
        } else {
            bf16* to = p.out + QueryRow(p, task, own_row(row)).offset(task, p.latent_stride, p.kv.latent) + first;
            f32 scale = 1.0f / total;
#pragma unroll
            for (int i = 0; i < HALF_LATENT / 8; i++) {
                const f32* values = softmax.values[i] + 2 * row;
                if (first + 8 * i < p.kv.latent) word_at(to + 8 * i) = pack(values[0] * scale, values[1] * scale);
            }
        }
    }
}

KERNEL(LATENT_THREADS, 1) attention_latent(LatentAttention p) {
    extern __shared__ __align__(16) u8 bytes[];
    auto& shared = *reinterpret_cast<SharedMemory*>(bytes);
    AttentionPiece piece = p.pieces[blockIdx.x];
    const AttentionTask& task = piece.task;
    // The grid does not depend on the contexts, so that a graph can be replayed. So some blocks have no work.
    if (task.rows == 0) return;
    u32 first = piece.first, end = piece.end;
    take_turn();
    fetch(p.kv, task.table, first, end, shared.pages[0]);

    // A warp with no rows only helps to copy.
    bool has_rows = first_row_of_tile() < task.rows;
    Queries<HALF_LATENT> latent_queries;
    Queries<HALF_ROPE> rope_queries;
    int distance[2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
        QueryRow query(p, task, own_row(row));
        distance[row] = task.start + query.token - first;
        if (!has_rows) continue;
        latent_queries.load(row, p.latent_queries + query.offset(task, p.latent_stride, p.kv.latent), p.kv.latent);
        rope_queries.load(row, p.rope_queries + query.offset(task, p.rope_stride, p.kv.rope), p.kv.rope);
    }

    Softmax<HALF_LATENT> softmax;
    u32 warp = threadIdx.x / 32;
    u32 lane = threadIdx.x % 32;
    for (u32 stage = 0; first < end; first += PAGE, stage ^= 1) {
        // After this, the page has arrived, and every warp is done with the one before it.
        cutlass::arch::cp_async_wait<0>();
        __syncthreads();
        if (first + PAGE < end) fetch(p.kv, task.table, first + PAGE, end, shared.pages[stage ^ 1]);

        const Page& page = shared.pages[stage];
        Scores scores = {};
        if (has_rows) {
            latent_queries.score(page, 0, scores);
            rope_queries.score(page, LATENT, scores);
#pragma unroll
            for (int n = 0; n < PAGE / 8; n++) shared.partial_scores[warp][n][lane] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
        }
        __syncthreads();
        if (!has_rows) continue;

        // A sum of two terms is the same in either order, so the tile's warps agree to the bit on the softmax.
#pragma unroll
        for (int n = 0; n < PAGE / 8; n++) {
            float4 other = shared.partial_scores[warp ^ 1][n][lane];
            scores[n][0] += other.x;
            scores[n][1] += other.y;
            scores[n][2] += other.z;
            scores[n][3] += other.w;
        }
        mix_page(page, scores, p.scale, distance, softmax);
        distance[0] -= PAGE;
        distance[1] -= PAGE;
    }
    if (has_rows) store_rows(p, p.pieces[blockIdx.x].task, softmax);
}

// A thread takes four columns of one row through its splits, in order. The parts are read past the L1 cache, which may
// hold an earlier layer's while kernels overlap.
KERNEL(LATENT / 4, 4) merge_latent_splits(LatentAttention p) {
    LatentMerge merge = p.merges[blockIdx.x];
    AttentionTask task = merge.task;
    u32 row = blockIdx.y, splits = merge.parts;
    take_turn();
    if (row >= task.rows) return;

    // Every row sees the first position, so this is finite even if a row saw nothing in some split.
    f32 best = NEG_INF;
    for (u32 split = threadIdx.x % 32; split < splits; split += 32) best = fmaxf(best, __ldcg(part_of(p, merge.first_slot + split, row) + LATENT));
    best = warp_reduce(best, Max());

    u32 column = 4 * threadIdx.x;
    if (column >= p.kv.latent) return;
    float4 sums = {};
    f32 total = 0;
    // Each turn is a trip to the L2 cache, so it fetches several parts. Those past the end repeat the last.
    constexpr u32 AT_ONCE = 12;
#pragma unroll 1
    for (u32 first = 0; first < splits; first += AT_ONCE) {
        float2 max_and_total[AT_ONCE];
        float4 fours[AT_ONCE];
#pragma unroll
        for (u32 i = 0; i < AT_ONCE; i++) {
            const f32* part = part_of(p, merge.first_slot + min(first + i, splits - 1), row);
            max_and_total[i] = __ldcg(reinterpret_cast<const float2*>(part + LATENT));
            fours[i] = __ldcg(reinterpret_cast<const float4*>(part + column));
        }
#pragma unroll
        for (u32 i = 0; i < AT_ONCE; i++) {
            f32 factor = first + i < splits ? fast_exp2(max_and_total[i].x - best) : 0.0f;
            total += factor * max_and_total[i].y;
            sums = {sums.x + factor * fours[i].x, sums.y + factor * fours[i].y, sums.z + factor * fours[i].z, sums.w + factor * fours[i].w};
        }
    }
    bf16* to = p.out + QueryRow(p, task, row).offset(task, p.latent_stride, p.kv.latent) + column;
    f32 scale = 1.0f / total;
    word_at(to) = pack(sums.x * scale, sums.y * scale);
    if (column + 2 < p.kv.latent) word_at(to + 2) = pack(sums.z * scale, sums.w * scale);
}
