// From a row of logits to a token, a block for each row, without sorting the vocabulary.
//
// Weights are summed as integers, so no result depends on the order in which threads run.
#include "activation.cuh"

// The weight of the likeliest token. With under 2²³ tokens, no sum overflows.
constexpr f32 UNIT = 1ull << 40;
constexpr u32 TOKEN_BITS = 0xffffff;

struct Row {
    f32* logits;
    u32 vocab;
    const u32* mask;
    u32 mask_words;

    // The mask's bits from this token to the end of its word.
    INLINE u32 allowed_from(u32 token) const { return !mask ? ~0u : token / 32 < mask_words ? mask[token / 32] >> token % 32 : 0; }

    INLINE f32 operator[](u32 token) const { return allowed_from(token) & 1 ? logits[token] : NEG_INF; }

    // Calls `visit(token, logit)` for this thread's share of the row. One multiprocessor reads it all, so the loads are wide.
    template <class Visit>
    INLINE void each(Visit visit) const {
#pragma unroll 4
        for (u32 first = 4 * threadIdx.x; first < vocab; first += 4 * blockDim.x) {
            float4 loaded = *reinterpret_cast<const float4*>(logits + first);
            f32 four[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
            u32 allowed = allowed_from(first);
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                if (first + i < vocab) visit(first + i, allowed >> i & 1 ? four[i] : NEG_INF);
            }
        }
    }

    // Folds `term(token, logit)` over the row.
    template <class Term, class Op>
    INLINE u64 fold(Term term, Op op) const {
        u64 total = 0;
        each([&](u32 token, f32 logit) { total = op(total, u64(term(token, logit))); });
        return block_reduce(total, op);
    }
};

// Likelier tokens have larger keys, and of equally likely ones, lower ids. It has 56 bits.
INLINE u64 rank_key(u32 token, f32 logit) { return u64(ordered_bits(logit)) << 24 | (TOKEN_BITS - token); }

INLINE u32 token_of(u64 key) { return TOKEN_BITS - (u32(key) & TOKEN_BITS); }

INLINE u64 weigh(f32 logit, f32 max, f32 scale) { return u64(fast_exp2((logit - max) * scale) * UNIT); }

// The same order in 64 bits, under a top byte that spreads a typical row evenly over a histogram.
INLINE u64 spread_key(u32 token, f32 logit, f32 max) {
    return u64(255 - u32(fminf((max - logit) * 8.0f, 255.0f))) << 56 | rank_key(token, logit);
}

// Shared memory adds 32 bits natively, and 64 only by retrying, which is many times slower under contention.
INLINE void add_in_halves(u64& total, u64 value) {
    u32* halves = reinterpret_cast<u32*>(&total);
    u32 high = (u64(atomicAdd(halves, u32(value))) + value) >> 32;
    if (high > 0) atomicAdd(halves + 1, high);
}

// Radix selection: taking tokens from the likeliest, the key at which their total `weight` passes `goal`, or else 0.
template <class Weight>
INLINE u64 cutoff(const Row& row, f32 max, u64 goal, Weight weight) {
    __shared__ u64 weights[256];
    __shared__ u32 counts[256];
    u64 prefix = 0;
    for (int shift = 56;; shift -= 8) {
        __syncthreads();
        for (u32 bin = threadIdx.x; bin < 256; bin += blockDim.x) weights[bin] = counts[bin] = 0;
        __syncthreads();
        row.each([&](u32 token, f32 logit) {
            u64 key = spread_key(token, logit, max), own = (key ^ prefix) >> shift < 256 ? weight(key, logit) : 0;
            if (own == 0) return;
            add_in_halves(weights[key >> shift & 255], own);
            atomicAdd(&counts[key >> shift & 255], 1);
        });
        __syncthreads();
        u32 digit = 255;
        for (; digit > 0 && weights[digit] <= goal; digit--) goal -= weights[digit];
        prefix |= u64(digit) << shift;
        if (shift == 0 || counts[digit] <= 1) return prefix;
    }
}

// The token at which the running total of `weight`, in token order, passes the share `noise` of the whole.
//
// Each warp sums a run of tokens, and the search goes on within the run that holds the goal.
template <class Weight>
INLINE u32 invert(const Row& row, u64 noise, Weight weight) {
    __shared__ u64 of_warp[32];
    u32 warps = blockDim.x / 32, warp = threadIdx.x / 32, lane = threadIdx.x % 32, first = 0, end = row.vocab;
    for (u64 goal = 0; end - first > 1;) {
        u32 run = (end - first + warps - 1) / warps, run_end = min(first + (warp + 1) * run, end);
        u64 own = 0;
#pragma unroll 8
        for (u32 token = first + warp * run + lane; token < run_end; token += 32) own += weight(token);
        own = warp_reduce(own, Sum());
        __syncthreads();
        if (lane == 0) of_warp[warp] = own;
        __syncthreads();
        if (end - first == row.vocab) goal = __umul64hi(warp_reduce(lane < warps ? of_warp[lane] : 0, Sum()), noise);
        for (u32 passed = 0; of_warp[passed] <= goal; passed++, first += run) goal -= of_warp[passed];
        end = min(first + run, end);
    }
    return first;
}

INLINE u32 draw(Row row, const PickTask& task) {
    for (u32 index = threadIdx.x; index < task.change_count; index += blockDim.x) {
        Change& change = task.changes[index];
        f32 logit = change.original = row.logits[change.token];
        logit = logit > 0 ? logit / change.repetition_penalty : logit * change.repetition_penalty;
        row.logits[change.token] = fminf(fmaxf(logit, -1e30f), 1e30f) + change.bias;
    }
    __syncthreads();
    row.mask = task.mask;
    row.mask_words = task.mask_words;
    u32 best = token_of(row.fold(rank_key, Max()));
    f32 max = row[best];
    if (max == NEG_INF) return NONE;
    if (task.scale == 0) return best;

    u64 floor = 0;
    // Counted, masked tokens would all contend for one bin.
    auto one_if_allowed = [](u64, f32 logit) { return logit > NEG_INF; };
    if (task.top_k > 0 && task.top_k < row.vocab) floor = cutoff(row, max, task.top_k - 1, one_if_allowed);
    auto kept = [&](u64 key, f32 logit) { return key >= floor ? weigh(logit, max, task.scale) : 0; };
    auto weight = [&](u32 token, f32 logit) { return kept(spread_key(token, logit, max), logit); };
    if (task.top_p < 1) {
        u64 goal = __umul64hi(row.fold(weight, Sum()), u64(task.top_p * 0x1p64f));
        floor = ::max(floor, cutoff(row, max, goal, kept));
    }
    u64 least = u64(task.min_p * UNIT);
    return invert(row, task.noise, [&](u32 token) {
        u64 own = weight(token, row[token]);
        return own >= least ? own : 0;
    });
}

// `cap * tanh(x / cap)`, by way of `tanh(y) = 2 * sigmoid(2y) - 1`. A logit that is not finite stays so.
KERNEL(ROW_THREADS) softcap(Softcap p) {
    take_turn();
    u32 first = 4 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    if (first >= p.stride) return;
    float4& own = *reinterpret_cast<float4*>(p.logits + u64(blockIdx.x) * p.stride + first);
    f32 slope = 2.0f * LOG2_E / p.cap;
    auto capped = [&](f32 logit) { return isfinite(logit) ? fmaf(sigmoid(logit, slope), 2.0f * p.cap, -p.cap) : logit; };
    float4 four = own;
    own = {capped(four.x), capped(four.y), capped(four.z), capped(four.w)};
}

KERNEL(MAX_THREADS, 1) pick(Picks p) {
    take_turn();
    PickTask task = p.tasks[blockIdx.x];
    if (!task.result) return;
    Row row = {p.logits + u64(blockIdx.x) * p.stride, p.vocab, nullptr, 0};
    u32 token = NONE;
    if (!row.fold([](u32, f32 logit) { return !isfinite(logit); }, Max())) token = task.given != NONE ? task.given : draw(row, task);
    if (threadIdx.x == 0) {
        u32 reported = token != NONE && p.tokens ? u32(p.tokens[token]) : token;
        task.result[0] = reported;
        p.picked[blockIdx.x] = reported == NONE ? 0 : reported;
    }
    if (token == NONE || task.top == NONE) return;

    // Scores come from the logits as the model gave them.
    __syncthreads();
    for (u32 index = threadIdx.x; index < task.change_count; index += blockDim.x) {
        row.logits[task.changes[index].token] = task.changes[index].original;
    }
    __syncthreads();
    u64 key = row.fold(rank_key, Max());
    f32 max = row[token_of(key)];
    f32 log_total = __logf(f32(row.fold([&](u32, f32 logit) { return weigh(logit, max, LOG2_E); }, Sum())) / UNIT);
    auto logprob = [&](u32 id) { return __float_as_uint(row[id] - max - log_total); };
    if (threadIdx.x == 0) task.result[1] = logprob(token);
    for (u32 rank = 0; rank < task.top; rank++) {
        auto if_next = [&](u32 id, f32 logit) { return rank_key(id, logit) < key ? rank_key(id, logit) : 0; };
        if (rank > 0) key = row.fold(if_next, Max());
        if (threadIdx.x == 0) {
            task.result[2 + 2 * rank] = token_of(key);
            task.result[3 + 2 * rank] = logprob(token_of(key));
        }
    }
}
