// Attention for prompts on `mma`, with a block for each task and KV head. Hopper has a faster kernel for most heads.
#include "mma.cuh"

template <class S>
INLINE void prefill(const Attention& p) {
    AttentionTask task = p.tasks[blockIdx.x / p.kv.kv_heads];
    Span span(p, task);
    u32 end = p.image_ends ? p.image_ends[blockIdx.x / p.kv.kv_heads] : span.end;
    take_turn();
    attend<S>(p, task, blockIdx.x % p.kv.kv_heads, span.first, end, NONE);
}

#define PREFILL(dim, threads, tiles) \
    KERNEL(threads) attention_prefill_##dim(Attention p) { prefill<Shape<bf16, dim, tiles>>(p); } \
    KERNEL(threads) attention_prefill_fp8_##dim(Attention p) { prefill<Shape<u8, dim, tiles>>(p); }

PREFILL(64, 128, 4)
PREFILL(128, 128, 4)
PREFILL(256, 256, 4)
PREFILL(512, 256, 2)
