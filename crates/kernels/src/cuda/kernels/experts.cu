// Routing, sorting and mixing for a layer of experts.
#include "common.cuh"

// A warp for each row picks its experts, best first.
KERNEL(32) route(Mixture p) {
    const bf16* scores = p.scores + u64(blockIdx.x) * p.scores_stride;
    auto score = [&](u32 expert) { return __bfloat162float(scores[expert]); };
    u32* chosen = p.expert_of_choice + blockIdx.x * p.top_k;
    f32 best = 0, total = 0;
    u64 last = ~0ull;
    for (u32 rank = 0; rank < p.top_k; rank++) {
        // Keys differ and are never 0, so even scores that are NaN choose experts that exist.
        u64 next = 0;
        for (u32 expert = threadIdx.x; expert < p.experts; expert += 32) {
            u64 key = u64(ordered_bits(score(expert))) << 32 | (MAX_EXPERTS - expert);
            if (key < last) next = max(next, key);
        }
        last = warp_reduce(next, Max());
        u32 expert = MAX_EXPERTS - u32(last);
        if (rank == 0) best = score(expert);
        total += fast_exp2(LOG2_E * (score(expert) - best));
        if (threadIdx.x == rank % 32) chosen[rank] = expert;
    }
    if (!p.normalize) {
        total = 0;
        for (u32 expert = threadIdx.x; expert < p.experts; expert += 32) total += fast_exp2(LOG2_E * (score(expert) - best));
        total = warp_reduce(total, Sum());
    }
    for (u32 rank = threadIdx.x; rank < p.top_k; rank += 32) {
        p.weight_of_choice[blockIdx.x * p.top_k + rank] = fast_exp2(LOG2_E * (score(chosen[rank]) - best)) / total;
    }
}

// One block counts the choices into slots, and cuts each expert's slots into tiles. The order within an expert
// varies from run to run, which no row's result depends on.
KERNEL(MAX_THREADS) sort_choices(Mixture p) {
    __shared__ u32 counts[MAX_EXPERTS], next_slot[MAX_EXPERTS];
    u32 choices = p.rows * p.top_k;
    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) counts[expert] = 0;
    for (u32 tile = threadIdx.x; tile < p.tile_count; tile += blockDim.x) p.tiles[tile] = {0, 0, 0};
    __syncthreads();
    for (u32 choice = threadIdx.x; choice < choices; choice += blockDim.x) atomicAdd(&counts[p.expert_of_choice[choice]], 1);
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < p.experts; expert += blockDim.x) {
        u32 slot = 0, tile = 0, shift = __ffs(p.tile_rows) - 1;
        for (u32 earlier = 0; earlier < expert; earlier++) {
            slot += counts[earlier];
            tile += (counts[earlier] + p.tile_rows - 1) >> shift;
        }
        next_slot[expert] = slot;
        for (u32 done = 0; done < counts[expert]; done += p.tile_rows) {
            p.tiles[tile++] = {expert, slot + done, min(p.tile_rows, counts[expert] - done)};
        }
    }
    __syncthreads();
    for (u32 choice = threadIdx.x; choice < choices; choice += blockDim.x) {
        u32 slot = atomicAdd(&next_slot[p.expert_of_choice[choice]], 1);
        p.slot_of_choice[choice] = slot;
        p.row_of_slot[slot] = choice / p.top_k;
    }
}

// A block for each row adds its experts' outputs to the residual, in order of rank.
KERNEL(MAX_THREADS) mix(Mixture p) {
    for (u32 i = 8 * threadIdx.x; i < p.stride; i += 8 * blockDim.x) {
        bf16* residual = p.out + u64(blockIdx.x) * p.stride + i;
        Eight sum = Eight::load(residual);
#pragma unroll 4
        for (u32 rank = 0; rank < p.top_k; rank++) {
            u32 choice = blockIdx.x * p.top_k + rank;
            Eight y = Eight::load(p.outputs + u64(p.slot_of_choice[choice]) * p.stride + i);
#pragma unroll
            for (int j = 0; j < 8; j++) sum.values[j] += p.weight_of_choice[choice] * y.values[j];
        }
        sum.store(residual);
    }
}
