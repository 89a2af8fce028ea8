// The formats of weights that Hopper's GEMMs read. `packed.rs` describes their layouts.
//
// A packed format has `widen`, which turns 16 rows by 64 inputs of a step into four A operands in bf16. Memory can
// deliver a word of eight 4-bit codes to each lane every 38 instructions, so each takes well under that for a word.
#pragma once

#include "../gemm.cuh"

// The tensor cores read these two from shared memory as they are.
struct Bf16 {
    static constexpr bool IS_PACKED = false, IS_FP8 = false, HAS_OUTPUT_SCALES = false;
    static constexpr u32 STEP_INPUTS = ALIGN;
    static constexpr f32 SUM_SCALE = 1;
};

struct Fp8 {
    static constexpr bool IS_PACKED = false, IS_FP8 = true, HAS_OUTPUT_SCALES = false;
    static constexpr u32 STEP_INPUTS = PACKED_INPUTS;
    static constexpr f32 SUM_SCALE = 1;
};

struct Packed {
    static constexpr bool IS_PACKED = true, IS_FP8 = false, HAS_OUTPUT_SCALES = false;
    static constexpr u32 STEP_INPUTS = PACKED_INPUTS;
    static constexpr f32 SUM_SCALE = 1;
    // Whether the last step of a band may lack its second half.
    static constexpr bool HAS_HALF_STEPS = false;

  protected:
    static constexpr u32 FOUR_BIT_BYTES = BAND * PACKED_INPUTS / 2;
    // Pairs of bf16. The low seven bits of 128 count ones, so a small integer can be written straight into them.
    static constexpr u32 ONES = 0x3f803f80, PAIR_OF_128 = 0x43004300, NEGATIVE = 0x80008000;

    // The lane's four words, from the step's 2,048 bytes with this index.
    INLINE static void load_words(const u8* step, u32 index, u32 sixteen, u32 (&words)[4]) {
        uint4 loaded = reinterpret_cast<const uint4*>(step)[128 * index + 32 * sixteen + threadIdx.x % 32];
        words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
    }

    // The eight bytes of scales that the lanes of two rows share, from the 256 bytes with this index.
    INLINE static uint2 load_scales(const u8* scales, u32 index, u32 sixteen) {
        return reinterpret_cast<const uint2*>(scales)[32 * index + 8 * sixteen + threadIdx.x % 32 / 4];
    }

    // One of four bf16, twice.
    INLINE static u32 repeat(uint2 four, int index) { return __byte_perm(four.x, four.y, 0x1010 + 0x2222 * index); }

    // `(bits & mask) | PAIR_OF_128`, which the compiler would make two instructions of.
    INLINE static u32 plus_128(u32 bits, u32 mask) {
        asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(PAIR_OF_128));
        return bits;
    }

    // `(128 + code + zero) * scale + min`, for a word of 4-bit codes.
    INLINE static void widen_affine(u32 codes, u32 zeros, u32 scales, u32 mins, int word, u32 (&operands)[4][4]) {
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            u32 values = fma_pairs(plus_128(codes >> 4 * pair, 0x000f000f), ONES, zeros);
            operand_of(operands, word, pair) = fma_pairs(values, scales, mins);
        }
    }
};

// A step is two chunks.
struct Mxfp4 : Packed {
    static constexpr f32 SUM_SCALE = MXFP4_SUM_SCALE;
    static constexpr bool HAS_HALF_STEPS = true;

    INLINE static void widen(const Chunks&, const u8* step, u32 half, u32 sixteen, u32 (&operands)[4][4]) {
        widen_mxfp4(step + half * MXFP4_CHUNK_BYTES, sixteen, operands);
    }
};

// E2M1 with a byte of scale for 16 inputs.
struct Nvfp4 : Packed {
    static constexpr bool HAS_OUTPUT_SCALES = true;
    static constexpr f32 SUM_SCALE = MXFP4_SUM_SCALE;

    INLINE static void widen(const Chunks&, const u8* step, u32 half, u32 sixteen, u32 (&operands)[4][4]) {
        u32 words[4];
        load_words(step, half, sixteen, words);
        uint2 bytes = load_scales(step + FOUR_BIT_BYTES, half, sixteen);
#pragma unroll
        for (int i = 0; i < 16; i++) {
            u32 byte_twice = __byte_perm(i < 8 ? bytes.x : bytes.y, 0, 0x4040 + 0x0101 * (i / 2 % 4));
            u32 scales = byte_twice * 16 + NVFP4_SCALE_BASE * 0x10001;
            operand_of(operands, i / 4, i % 4) = fma_pairs(place_e2m1(words[i / 4], i % 4), scales);
        }
    }
};

// `(code - zero point) * scale` or `(code - 8) * scale + min`, for four bits. A zero point is stored as what is added to 128
// plus a code, so the difference is exact.
struct Affine4 : Packed {
    INLINE static void widen(const Chunks& chunks, const u8* step, u32 half, u32 sixteen, u32 (&operands)[4][4]) {
        // -136 and -0, which stand in for whichever offset the codes lack.
        constexpr u32 NO_OFFSETS = 0x8000c308;
        u32 zero_selector = chunks.has_zero_points ? 0x3232 : 0x5454, min_selector = chunks.has_zero_points ? 0x7676 : 0x3232;
        u32 words[4];
        load_words(step, half, sixteen, words);
#pragma unroll
        for (int word = 0; word < 4; word++) {
            uint2 numbers = load_scales(step + FOUR_BIT_BYTES, (2 * half + word / 2) >> chunks.group_shift, sixteen);
            u32 own = word % 2 ? numbers.y : numbers.x;
            u32 scales = repeat(numbers, word % 2 * 2), zeros = permute(own, NO_OFFSETS, zero_selector), mins = permute(own, NO_OFFSETS, min_selector);
            widen_affine(words[word], zeros, scales, mins, word, operands);
        }
    }
};

// Q4_K, whose scales and mins are each a byte times a factor in f16. Kept so, they take three quarters of the room.
struct TwoLevel4 : Packed {
    INLINE static void widen(const Chunks&, const u8* step, u32 half, u32 sixteen, u32 (&operands)[4][4]) {
        constexpr u32 MINUS_136 = 0xc308c308;
        u32 words[4];
        load_words(step, half, sixteen, words);
        uint2 bytes = load_scales(step + FOUR_BIT_BYTES, half, sixteen), factors = load_scales(step + FOUR_BIT_BYTES, 2, sixteen);
#pragma unroll
        for (int word = 0; word < 4; word++) {
            u32 own_bytes = (word < 2 ? bytes.x : bytes.y) >> word % 2 * 16, own_factors = word % 2 ? factors.y : factors.x;
            f32 scale = widen_f16(own_factors) * static_cast<signed char>(own_bytes);
            f32 min = widen_f16(own_factors >> 16) * static_cast<signed char>(own_bytes >> 8);
            // Counting from the middle code halves what the rounding of the scale is multiplied by.
            f32 middle = fmaf(scale, 8.0f, min);
            widen_affine(words[word], MINUS_136, pack(scale, scale), pack(middle, middle), word, operands);
        }
    }
};

// `table[code] * scale`, for four bits.
struct Table4 : Packed {
    INLINE static void widen(const Chunks& chunks, const u8* step, u32 half, u32 sixteen, u32 (&operands)[4][4]) {
        constexpr u32 MINUS_BIAS = NEGATIVE | PAIR_OF_128 | TABLE_BIAS * 0x10001;
        u64 low = chunks.table_low, high = chunks.table_high;
        u32 words[4];
        load_words(step, half, sixteen, words);
        uint2 numbers = load_scales(step + FOUR_BIT_BYTES, half, sixteen);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            // A code's top bit asks for an entry's sign, which is 0. So each half of the table answers only its own codes.
            u32 shift = i % 2 * 16, codes = words[i / 2] >> shift, flipped = (words[i / 2] ^ 0x88888888) >> shift;
            u32 entries = permute(low, low >> 32, codes) + permute(high, high >> 32, flipped);
#pragma unroll
            for (int pair = 0; pair < 2; pair++) {
                u32 values = fma_pairs(__byte_perm(entries, PAIR_OF_128, 0x5150 + 0x0202 * pair), ONES, MINUS_BIAS);
                operand_of(operands, i / 2, i % 2 * 2 + pair) = fma_pairs(values, repeat(numbers, i / 2));
            }
        }
    }
};

// `code * scale`, for signed bytes.
struct Int8 : Packed {
    INLINE static void widen(const Chunks& chunks, const u8* step, u32 half, u32 sixteen, u32 (&operands)[4][4]) {
        u32 words[2][4];
        load_words(step, 2 * half, sixteen, words[0]);
        load_words(step, 2 * half + 1, sixteen, words[1]);
        uint2 numbers = load_scales(step + 2 * FOUR_BIT_BYTES, half >> chunks.group_shift, sixteen);
#pragma unroll
        for (int i = 0; i < 16; i++) {
            // A byte is 128 plus its low bits, less 128, or less 256 if its top bit is set. That bit doubles a bf16.
            u32 bytes = words[i / 8][i / 2 % 4] >> i % 2 * 8;
            u32 values = fma_pairs(plus_128(bytes, 0x00800080), NEGATIVE | ONES, plus_128(bytes, 0x007f007f));
            operand_of(operands, i / 4, i % 4) = fma_pairs(values, repeat(numbers, i / 4));
        }
    }
};

// The f32 scales of one output, in FP8 or NVFP4.
INLINE const f32* scales_of_output(const Chunks& chunks, const u8* matrix, u32 output) {
    const u8* band = matrix + output / BAND * chunks.band_bytes;
    return reinterpret_cast<const f32*>(band + chunks.scales_offset) + output % BAND * chunks.scales_per_output;
}
