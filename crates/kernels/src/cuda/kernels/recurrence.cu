// The gated delta rule and Mamba-2, token by token, with the state in registers.
//
// The columns of a head's state do not depend on each other. So a block takes only `RECURRENCE_COLUMNS` of them, and
// even one sequence gives most multiprocessors a block. Within a block, a team of 16 lanes has four columns, and lane
// `l` of the team has their keys `l`, `l + 16` and so on. Memory has the same order, so that a team's accesses are 16
// neighbouring runs of 16 bytes. The state is read once, and is written only where the step saves it.
//
// Rows go through in stages. Each team prepares one row of a stage in shared memory, and then loads its row of the next
// stage, which arrives while all the teams work through this one.
#include "activation.cuh"

constexpr u32 TEAM = 16;
constexpr u32 STAGE_ROWS = ROW_THREADS / TEAM;
static_assert(RECURRENCE_COLUMNS == 4 * STAGE_ROWS);

enum class Rule { DELTA, MAMBA2 };

INLINE u32 team() { return threadIdx.x / TEAM; }
INLINE u32 team_lane() { return threadIdx.x % TEAM; }
INLINE u32 first_team_of_warp() { return threadIdx.x / 32 * (32 / TEAM); }
INLINE u32 value_head() { return blockIdx.y; }
INLINE u32 first_column_of(u32 team) { return blockIdx.x * RECURRENCE_COLUMNS + 4 * team; }

// The constants of the block's value head.
struct Head {
    u32 key_head;
    f32 decay_rate;
    f32 time_step_bias;
    f32 skip;
};

// A lane's part of one row. It stays in bf16, since widening it would wait for the loads.
template <int Keys>
struct Loaded {
    bf16 query[Keys];
    bf16 key[Keys];
    bf16 values[RECURRENCE_COLUMNS / TEAM];
    bf16 time_step;
    bf16 beta;
};

// One row, as the recurrence takes it. Keys and columns beyond the head's are zeros.
template <int Keys>
struct Prepared {
    // Each is four of a lane's keys.
    float4 query[Keys / 4][TEAM];
    float4 key[Keys / 4][TEAM];
    f32 values[RECURRENCE_COLUMNS];
    f32 decay;
    // What the update is multiplied by: `sigmoid(beta)`, or the time step.
    f32 strength;
    f32 query_dot_key;
};

// `ln(1 + eˣ)`. The fast logarithm has too few digits near 1, so a series stands in for it there.
INLINE f32 softplus(f32 x) {
    f32 small = fast_exp2(-LOG2_E * fabsf(x));
    f32 series = small * (1.0f - small * (0.5f - small * (1.0f / 3)));
    return fmaxf(x, 0.0f) + (small < 1.0f / 64 ? series : __logf(1.0f + small));
}

template <Rule R, int Keys>
INLINE Loaded<Keys> load_row(const Recur& p, const Head& head, u64 row) {
    Loaded<Keys> loaded = {};
    u64 first_key = row * p.qkv_stride + head.key_head * p.key_dim + team_lane();
#pragma unroll
    for (int i = 0; i < Keys; i++) {
        if (TEAM * i + team_lane() >= p.key_dim) continue;
        loaded.query[i] = p.queries[first_key + TEAM * i];
        loaded.key[i] = p.keys[first_key + TEAM * i];
    }
#pragma unroll
    for (int i = 0; i < RECURRENCE_COLUMNS / TEAM; i++) {
        u32 column = first_column_of(0) + TEAM * i + team_lane();
        if (column < p.value_dim) loaded.values[i] = p.values[row * p.qkv_stride + value_head() * p.value_dim + column];
    }
    loaded.time_step = p.time_steps[row * p.gates_stride + value_head()];
    if constexpr (R == Rule::DELTA) loaded.beta = p.betas[row * p.gates_stride + value_head()];
    return loaded;
}

// The product of two vectors that are spread over a team. All its lanes get the result.
template <int Keys>
INLINE f32 team_dot(const f32 (&a)[Keys], const f32 (&b)[Keys]) {
    f32 sum = 0;
#pragma unroll
    for (int i = 0; i < Keys; i++) sum += a[i] * b[i];
    return warp_reduce<TEAM>(sum, Sum());
}

template <Rule R, int Keys>
INLINE void prepare_row(const Recur& p, const Head& head, const Loaded<Keys>& loaded, Prepared<Keys>& row) {
    f32 query[Keys];
    f32 key[Keys];
#pragma unroll
    for (int i = 0; i < Keys; i++) {
        query[i] = __bfloat162float(loaded.query[i]);
        key[i] = __bfloat162float(loaded.key[i]);
    }
    f32 query_dot_key = team_dot(query, key);
    f32 time_step = softplus(__bfloat162float(loaded.time_step) + head.time_step_bias);
    f32 strength;
    if constexpr (R == Rule::DELTA) {
        f32 query_scale = rsqrtf(team_dot(query, query) + p.l2_norm_eps) * rsqrtf(p.key_dim);
        f32 key_scale = rsqrtf(team_dot(key, key) + p.l2_norm_eps);
#pragma unroll
        for (int i = 0; i < Keys; i++) {
            query[i] *= query_scale;
            key[i] *= key_scale;
        }
        query_dot_key *= query_scale * key_scale;
        strength = sigmoid(__bfloat162float(loaded.beta));
    } else {
        time_step = fminf(fmaxf(time_step, p.least_time_step), p.most_time_step);
        strength = time_step;
    }

#pragma unroll
    for (int i = 0; i < Keys; i += 4) {
        row.query[i / 4][team_lane()] = {query[i], query[i + 1], query[i + 2], query[i + 3]};
        row.key[i / 4][team_lane()] = {key[i], key[i + 1], key[i + 2], key[i + 3]};
    }
#pragma unroll
    for (int i = 0; i < RECURRENCE_COLUMNS / TEAM; i++) row.values[TEAM * i + team_lane()] = __bfloat162float(loaded.values[i]);
    if (team_lane() == 0) {
        row.decay = fast_exp2(-LOG2_E * head.decay_rate * time_step);
        row.strength = strength;
        row.query_dot_key = query_dot_key;
    }
}

template <int Keys>
INLINE void read_own_keys(const float4 (&from)[Keys / 4][TEAM], f32 (&to)[Keys]) {
#pragma unroll
    for (int i = 0; i < Keys; i += 4) {
        float4 four = from[i / 4][team_lane()];
        to[i] = four.x;
        to[i + 1] = four.y;
        to[i + 2] = four.z;
        to[i + 3] = four.w;
    }
}

// A lane's keys of its team's four columns.
template <int Keys>
struct State {
    float4 keys[Keys] = {};

    // Which of the four columns this lane computes the update and the output of. Four lanes have each.
    INLINE static u32 own_column() { return team_lane() / 4; }

    INLINE static float4* in_slot(const Recur& p, u32 slot) {
        u32 four = value_head() * ((p.value_dim + 3) / 4) + first_column_of(team()) / 4;
        return reinterpret_cast<float4*>(p.states.layer + slot * p.states.slot_stride) + u64(four) * p.key_dim + team_lane();
    }

    INLINE static bool is_stored(const Recur& p, int i) { return TEAM * i + team_lane() < p.key_dim && first_column_of(team()) < p.value_dim; }

    INLINE void load(const Recur& p, u32 slot) {
        const float4* from = in_slot(p, slot);
#pragma unroll
        for (int i = 0; i < Keys; i++) {
            if (is_stored(p, i)) keys[i] = __ldcg(from + TEAM * i);
        }
    }

    INLINE void store(const Recur& p, u32 slot) const {
        float4* to = in_slot(p, slot);
#pragma unroll
        for (int i = 0; i < Keys; i++) {
            if (is_stored(p, i)) to[TEAM * i] = keys[i];
        }
    }

    // The product of `own_column` and a vector. Lanes trade the columns that they do not need for those that they do,
    // which takes 5 shuffles in place of 16.
    INLINE f32 dot(const f32 (&vector)[Keys]) const {
        float4 sums = {};
#pragma unroll
        for (int i = 0; i < Keys; i++) {
            sums.x += vector[i] * keys[i].x;
            sums.y += vector[i] * keys[i].y;
            sums.z += vector[i] * keys[i].z;
            sums.w += vector[i] * keys[i].w;
        }
        auto trade = [](f32 low, f32 high, u32 distance) {
            bool keeps_high = threadIdx.x & distance;
            return (keeps_high ? high : low) + __shfl_xor_sync(ALL_LANES, keeps_high ? low : high, distance);
        };
        f32 even = trade(sums.x, sums.z, 8);
        f32 odd = trade(sums.y, sums.w, 8);
        return warp_reduce<4>(trade(even, odd, 4), Sum());
    }

    // Takes in one row, and gives the output of `own_column`.
    //
    // The query meets the state before its update, and the update's share is added afterwards. Both of the delta rule's
    // products then wait for their shuffles at the same time.
    template <Rule R>
    INLINE f32 advance(const Prepared<Keys>& row, f32 skip) {
        f32 query[Keys];
        f32 key[Keys];
        read_own_keys(row.query, query);
        read_own_keys(row.key, key);
        f32 value = row.values[4 * team() + own_column()];
        f32 decay = row.decay;

        f32 remembered = R == Rule::DELTA ? decay * dot(key) : 0.0f;
        f32 update = row.strength * (value - remembered);
        f32 output = decay * dot(query) + row.query_dot_key * update;

        auto update_of = [&](int column) { return __shfl_sync(ALL_LANES, update, 4 * column, TEAM); };
        float4 updates = {update_of(0), update_of(1), update_of(2), update_of(3)};
#pragma unroll
        for (int i = 0; i < Keys; i++) {
            keys[i].x = fmaf(key[i], updates.x, decay * keys[i].x);
            keys[i].y = fmaf(key[i], updates.y, decay * keys[i].y);
            keys[i].z = fmaf(key[i], updates.z, decay * keys[i].z);
            keys[i].w = fmaf(key[i], updates.w, decay * keys[i].w);
        }
        return R == Rule::MAMBA2 ? output + skip * value : output;
    }
};

template <Rule R, int MaxKeyDim>
INLINE void recur(const Recur& p) {
    constexpr int KEYS = MaxKeyDim / TEAM;
    __shared__ Prepared<KEYS> stages[2][STAGE_ROWS];
    StateTask task = p.tasks[blockIdx.z];
    if (task.rows == 0) return;
    let_next_kernel_start();
    Head head = {
        p.is_tiled ? value_head() % p.key_heads : value_head() / (gridDim.y / p.key_heads),
        p.decay_rate[value_head()],
        p.time_step_bias[value_head()],
        R == Rule::MAMBA2 ? p.skip[value_head()] : 0.0f,
    };
    const SavePoint* save = task.saves;
    SavePoint next_save = *save;
    wait_for_earlier_kernels();

    // Shuffles need whole warps, so a team with no row repeats the last one if the other team of its warp has a row.
    auto warp_has_row = [&](u32 start) { return start + first_team_of_warp() < task.rows; };
    Loaded<KEYS> loaded = {};
    auto load_stage = [&](u32 start) {
        if (warp_has_row(start)) loaded = load_row<R, KEYS>(p, head, task.first_row + min(start + team(), task.rows - 1));
    };
    State<KEYS> state;
    if (task.from != NONE) state.load(p, task.from);
    load_stage(0);

    u32 column = first_column_of(team()) + state.own_column();
    bool writes_output = team_lane() % 4 == 0 && column < p.value_dim;
    bf16* out = p.out + u64(task.first_row) * p.out_stride + value_head() * p.value_dim + column;
    for (u32 start = 0; start < task.rows; start += STAGE_ROWS) {
        auto& stage = stages[start / STAGE_ROWS % 2];
        if (warp_has_row(start)) prepare_row<R>(p, head, loaded, stage[team()]);
        // After this, the stage is ready, and every warp is done with the one before it.
        __syncthreads();
        load_stage(start + STAGE_ROWS);
        if (first_column_of(first_team_of_warp()) >= p.value_dim) continue;

        u32 end = min(start + STAGE_ROWS, task.rows);
#pragma unroll 1
        for (u32 row = start; row < end; row++, out += p.out_stride) {
            f32 output = state.template advance<R>(stage[row - start], head.skip);
            if (writes_output) *out = __float2bfloat16(output);
            if (row + 1 < next_save.rows) continue;
            state.store(p, next_save.slot);
            if (row + 1 < task.rows) next_save = *++save;
        }
    }
}

KERNEL(ROW_THREADS, 4) delta_rule_128(Recur p) { recur<Rule::DELTA, 128>(p); }
KERNEL(ROW_THREADS, 2) delta_rule_256(Recur p) { recur<Rule::DELTA, 256>(p); }
KERNEL(ROW_THREADS, 4) mamba2_128(Recur p) { recur<Rule::MAMBA2, 128>(p); }
KERNEL(ROW_THREADS, 2) mamba2_256(Recur p) { recur<Rule::MAMBA2, 256>(p); }
