// Attention for decoding. The host cuts long contexts into pieces, so that all blocks have about as many positions, and
// `merge.cu` merges the pieces' results.
#include "mma.cuh"

template <class S>
INLINE void decode(const Attention& p) {
    AttentionPiece piece = p.pieces[blockIdx.x / p.kv.kv_heads];
    // The grid does not depend on the contexts, so that a graph can be replayed. Blocks with no work make room at once.
    if (piece.task.rows == 0) return;
    take_turn();
    while (true) {
        // The pieces may have been cut for a wider window than this layer's.
        Span span(p, piece.task);
        attend<S>(p, piece.task, blockIdx.x % p.kv.kv_heads, max(piece.first, span.first), min(piece.end, span.end), piece.first_slot);
        if (piece.next == NONE) return;
        piece = p.pieces[piece.next];
    }
}

#define DECODE(dim, threads) \
    KERNEL(threads, 1) attention_decode_##dim(Attention p) { decode<Shape<bf16, dim, 1>>(p); } \
    KERNEL(threads, 1) attention_decode_fp8_##dim(Attention p) { decode<Shape<u8, dim, 1>>(p); }

DECODE(64, 32)
DECODE(128, 32)
DECODE(256, 64)
DECODE(512, 128)
