// Routing, sorting and mixing for a layer of experts.
//
// An expert's slots are in order of row, since a row's tile decides how its sums are split, and so how they round.
#include "activation.cuh"
#include "fp8.cuh"

// Larger values have larger keys, and of equal ones, lower indices. Keys differ and are never 0, so even values that
// are NaN choose things that exist.
INLINE u64 rank_key(f32 value, u32 index) { return u64(ordered_bits(value)) << 32 | (MAX_EXPERTS - index); }

// With expert parallelism, other ranks have the rest.
INLINE bool is_own(const Mixture& p, u32 expert) { return expert - p.first_own < p.own_experts; }

// A bit for each of the `top_groups` groups whose best two experts have the largest sum. A lane scores a group.
template <class Merit>
INLINE u32 best_groups(const Mixture& p, Merit merit) {
    u32 lane = threadIdx.x % 32, group_len = p.experts / p.groups;
    f32 first = NEG_INF, second = NEG_INF;
    for (u32 i = 0; lane < p.groups && i < group_len; i++) {
        f32 own = merit(lane * group_len + i);
        second = fmaxf(second, fminf(first, own));
        first = fmaxf(first, own);
    }
    u64 key = lane < p.groups ? rank_key(first + second, lane) : 0;
    u32 chosen = 0;
    for (u32 rank = 0; rank < p.top_groups; rank++) {
        u64 best = warp_reduce(chosen >> lane & 1 ? 0 : key, Max());
        chosen |= 1u << (MAX_EXPERTS - u32(best));
    }
    return chosen;
}

// A warp picks a row's experts, best first, and sets its bit in `takers` for each.
INLINE void choose(const Mixture& p, u32 row, u32* takers) {
    const bf16* scores = p.scores + u64(row) * p.scores_stride;
    u32 lane = threadIdx.x % 32;
    bool is_sigmoid = p.selection_bias;
    // Most layers have no more experts than a warp has lanes, and then one load is all.
    f32 own = __bfloat162float(scores[min(lane, p.experts - 1)]);
    auto score = [&](u32 expert) { return expert == lane ? own : __bfloat162float(scores[expert]); };
    // What experts are ranked by.
    auto merit = [&](u32 expert) { return is_sigmoid ? sigmoid(score(expert)) + p.selection_bias[expert] : score(expert); };
    // Their weights before they are normalized. A softmax takes the best score off, so that none overflows.
    f32 best = 0;
    auto weight = [&](u32 expert) { return is_sigmoid ? sigmoid(score(expert)) : fast_exp2(LOG2_E * (score(expert) - best)); };

    bool limits_groups = p.top_groups < p.groups;
    u32 groups = limits_groups ? best_groups(p, merit) : 0, group_len = p.experts / p.groups;
    u32* chosen = p.expert_of_choice + row * p.top_k;
    f32 total = 0;
    u64 last = ~0ull;
    for (u32 rank = 0; rank < p.top_k; rank++) {
        u64 next = 0;
        for (u32 expert = lane; expert < p.experts; expert += 32) {
            if (limits_groups && !(groups >> expert / group_len & 1)) continue;
            u64 key = rank_key(merit(expert), expert);
            if (key < last) next = max(next, key);
        }
        last = warp_reduce(next, Max());
        u32 expert = MAX_EXPERTS - u32(last);
        if (rank == 0) best = score(expert);
        total += weight(expert);
        if (lane == rank % 32) {
            chosen[rank] = expert;
            if (is_own(p, expert)) atomicOr(takers + expert, 1u << row % ROUTED_ROWS);
        }
    }
    if (is_sigmoid) {
        // All the chosen sigmoids may have underflowed.
        total = p.normalize ? total + 1e-20f : 1.0f;
    } else if (!p.normalize) {
        total = 0;
        for (u32 expert = lane; expert < p.experts; expert += 32) total += weight(expert);
        total = warp_reduce(total, Sum());
    }
    for (u32 rank = lane; rank < p.top_k; rank += 32) {
        p.weight_of_choice[row * p.top_k + rank] = weight(chosen[rank]) / total * p.expert_scales[chosen[rank]];
    }
}

// A block copies a row to the slot of each of its choices. For an expert, `share` gives the first slot of the row's
// group, and which of the group's rows chose it.
template <class Share>
INLINE void scatter_row(const Mixture& p, u32 row, Share share) {
    const uint4* from = reinterpret_cast<const uint4*>(p.x + u64(row) * p.stride);
    for (u32 first = 0; first < p.stride / 8; first += blockDim.x) {
        u32 i = first + threadIdx.x;
        uint4 eight = i < p.stride / 8 ? from[i] : uint4{};
        Fp8Scale scale = p.quantized.codes ? scale_of_group(eight) : Fp8Scale();
        if (i >= p.stride / 8) break;
#pragma unroll 4
        for (u32 choice = row * p.top_k; choice < (row + 1) * p.top_k; choice++) {
            u32 expert = p.expert_of_choice[choice];
            if (!is_own(p, expert)) {
                if (i == 0) p.slot_of_choice[choice] = NONE;
                continue;
            }
            uint2 own = share(expert);
            u32 slot = own.x + __popc(own.y & ((1u << row % ROUTED_ROWS) - 1));
            if (i == 0) p.slot_of_choice[choice] = slot;
            if (p.quantized.codes) store_fp8(p.quantized, slot, 8 * i, scale.round(eight), scale);
            else reinterpret_cast<uint4*>(p.slots + u64(slot) * p.stride)[i] = eight;
        }
    }
}

INLINE u32 live_rows(const Mixture& p) { return *p.live_rows - min(*p.live_rows, p.first_row); }

// A block along x routes each group of rows, and the last of them lays out the slots and cuts them into tiles.
//
// With only one group, `scatter` is not needed: there is a block along y for each row, which does all of that again,
// with the same results, and copies the row.
KERNEL(MAX_THREADS) route(Mixture p) {
    __shared__ u32 takers[MAX_EXPERTS], counts[MAX_EXPERTS], first_slots[MAX_EXPERTS];
    u32 live = min(live_rows(p), p.rows), row = blockIdx.x * ROUTED_ROWS + threadIdx.x / 32;
    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) takers[expert] = 0;
    __syncthreads();
    take_turn();
    if (row < live) choose(p, row, takers);
    __syncthreads();

    uint2* shares = reinterpret_cast<uint2*>(p.shares);
    if (gridDim.x > 1) {
        for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) shares[blockIdx.x * p.experts + expert].y = takers[expert];
        if (!arrives_last(p.counter, gridDim.x)) return;
    }
    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) {
        u32 count = gridDim.x > 1 ? 0 : __popc(takers[expert]);
        // The loads come in batches, since a store between them would make each wait for the last.
        for (u32 first = 0; gridDim.x > 1 && first < gridDim.x; first += 16) {
            u32 rows[16];
#pragma unroll
            for (u32 i = 0; i < 16; i++) rows[i] = first + i < gridDim.x ? __ldcg(&shares[(first + i) * p.experts + expert].y) : 0;
#pragma unroll
            for (u32 i = 0; i < 16; i++) {
                if (first + i < gridDim.x) shares[(first + i) * p.experts + expert].x = count;
                count += __popc(rows[i]);
            }
        }
        counts[expert] = count;
    }
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) {
        u32 slot = 0, tile = 0, shift = __ffs(p.tile_rows) - 1;
#pragma unroll 8
        for (u32 earlier = 0; earlier < expert; earlier++) {
            slot += counts[earlier];
            tile += (counts[earlier] + p.tile_rows - 1) >> shift;
        }
        p.first_slots[expert] = first_slots[expert] = slot;
        for (u32 done = 0; done < counts[expert]; done += p.tile_rows) {
            p.tiles[tile++] = {expert, slot + done, min(p.tile_rows, counts[expert] - done)};
        }
        if (expert == p.experts - 1) *p.tile_count = tile;
    }
    if (gridDim.x > 1 || blockIdx.y >= live) return;
    __syncthreads();
    scatter_row(p, blockIdx.y, [&](u32 expert) { return uint2{first_slots[expert], takers[expert]}; });
}

// A block for each row.
// Held to the registers of two blocks on a multiprocessor, it would spill.
KERNEL(MAX_THREADS, 1) scatter(Mixture p) {
    bool is_live = blockIdx.x < live_rows(p);
    take_turn();
    if (!is_live) return;
    const uint2* shares = reinterpret_cast<const uint2*>(p.shares) + blockIdx.x / ROUTED_ROWS * p.experts;
    scatter_row(p, blockIdx.x, [&](u32 expert) { return uint2{p.first_slots[expert] + shares[expert].x, shares[expert].y}; });
}

// A block for each row adds its experts' outputs to the residual, in order of rank.
KERNEL(MAX_THREADS) mix(Mixture p) {
    bool is_live = blockIdx.x < live_rows(p);
    take_turn();
    if (!is_live) return;
    for (u32 i = 8 * threadIdx.x; i < p.stride; i += 8 * blockDim.x) {
        bf16* residual = p.out + u64(blockIdx.x) * p.stride + i;
        Eight sum = Eight::load(residual);
#pragma unroll 4
        for (u32 rank = 0; rank < p.top_k; rank++) {
            u32 choice = blockIdx.x * p.top_k + rank;
            u32 slot = p.slot_of_choice[choice];
            Eight y = slot == NONE ? Eight{} : Eight::load(p.slots + u64(slot) * p.stride + i);
#pragma unroll
            for (int j = 0; j < 8; j++) sum.values[j] += p.weight_of_choice[choice] * y.values[j];
        }
        sum.store(residual);
    }
}
