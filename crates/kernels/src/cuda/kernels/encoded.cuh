// Widens quantized weights to bf16. `encoded.rs` describes their layout, and `Encoding` in `encoding.rs` their values.
#pragma once

#include "common.cuh"

// The inputs that a thread widens at once, and the fewest that can share a scale.
constexpr u32 CODE_GROUP = 32;
constexpr u32 MIN_SPAN = 16;

INLINE f32 widen_e4m3(u32 code) { return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f; }

// Weight = (value of code - zero) * scale + min.
struct Affine {
    f32 zero, scale, min;

    INLINE f32 apply(f32 value) const { return (value - zero) * scale + min; }
};

// `padded_rows` is the length of the bias, which comes before it. The descriptions of the parts come after it.
INLINE const EncodedHeader* header_of(const u8* matrix, u32 padded_rows) {
    return reinterpret_cast<const EncodedHeader*>(matrix + u64(padded_rows) * sizeof(f32));
}

// The codes of a group, which are a word for each of a code's bits.
struct GroupCodes {
    static constexpr u32 MOST_BITS = 8;
    u32 words[MOST_BITS];
};

// What was last loaded from a plane. Most entries serve several spans of inputs.
struct LastEntry {
    u32 place = NONE, bits;
};

// One row of a matrix. Nothing that it reads is ever written by a kernel.
class EncodedRow {
  public:
    // `row` counts as the GEMMs do, so with a gate it is among eight gates or the eight that they scale. A row past
    // the last has zeros.
    INLINE EncodedRow(const u8* matrix, const EncodedHeader* header, u32 row) {
        u32 output = header->has_gate ? row / 16 * 8 + row % 8 : row;
        bool is_real = output < header->outputs;
        u32 source_row = is_real ? output + (header->has_gate && row % 16 >= 8 ? header->outputs : 0) : 0;
        part = reinterpret_cast<const EncodedPart*>(header + 1) + header->parts - 1;
        while (part->first_row > source_row) part--;

        u32 own_row = source_row - part->first_row;
        run = matrix + part->start + own_row / ENCODED_RUN * part->run_bytes;
        index = own_row % ENCODED_RUN;
        inputs = is_real ? header->inputs : 0;
        positions = part->positions ? reinterpret_cast<const u32*>(matrix + part->positions) : nullptr;
    }

    // Those of the group of inputs from `first`. Floats, and groups that are widened one by one, are loaded as they are used.
    INLINE GroupCodes load_codes(u32 first) const {
        u32 bits = is_irregular(first) || part->bits > GroupCodes::MOST_BITS ? 0 : part->bits;
        GroupCodes codes;
#pragma unroll
        for (u32 i = 0; i < GroupCodes::MOST_BITS; i++) codes.words[i] = i < bits ? code_word(first / CODE_GROUP * bits + i) : 0;
        return codes;
    }

    // Writes the weights of that group. Those past the row's end are 0.
    INLINE void widen_group(u32 first, const GroupCodes& codes, uint4* to) {
        if (is_irregular(first)) return widen_one_by_one(first, reinterpret_cast<u32*>(to));
        f32 values[CODE_GROUP];
        u32 bits = part->bits;
        if (bits == 4) load_values<4>(first, codes, values);
        else if (bits == 8) load_values<8>(first, codes, values);
        else if (bits == 16) load_values<16>(first, codes, values);
        else if (bits == 6) load_values<6>(first, codes, values);
        else if (bits == 5) load_values<5>(first, codes, values);
        else if (bits == 3) load_values<3>(first, codes, values);
        else load_values<2>(first, codes, values);
#pragma unroll
        for (u32 span = 0; span < CODE_GROUP; span += MIN_SPAN) {
            Affine affine = affine_at(first + span);
#pragma unroll
            for (u32 at = span; at < span + MIN_SPAN; at += 8) {
                Eight eight;
#pragma unroll
                for (u32 i = 0; i < 8; i++) eight.values[i] = affine.apply(values[at + i]);
                eight.store(reinterpret_cast<bf16*>(to + at / 8));
            }
        }
    }

  private:
    const EncodedPart* part;
    // The `ENCODED_RUN` rows that it is stored with: their codes word by word, and then their planes entry by entry.
    const u8* run;
    // For each input, the stored column that multiplies it. It is null if they are in order.
    const u32* positions;
    // Which row of the run it is.
    u32 index;
    u32 inputs;
    // For the two planes of the scale, and the two of the offset.
    LastEntry last_scales[2], last_offsets[2];

    INLINE bool is_irregular(u32 first) const { return positions || first + CODE_GROUP > inputs; }

    INLINE u32 code_word(u32 word) const { return reinterpret_cast<const u32*>(run)[word * ENCODED_RUN + index]; }

    // The value of a code, before any bias is taken away. Integers go through a float's mantissa, which is quicker
    // than a conversion.
    INLINE static f32 integer_value(u32 code) { return __uint_as_float(0x4b000000 | code) - 0x1p23f; }

    INLINE static f32 table_value(u32 code, u64 low, u64 high) {
        u64 half = code & 8 ? high : low;
        return integer_value(__byte_perm(u32(half), u32(half >> 32), code & 7) & 255);
    }

    template <u32 Bits>
    INLINE void load_values(u32 first, const GroupCodes& loaded, f32 (&values)[CODE_GROUP]) const {
        u32 words[Bits + 1] = {}, codes[CODE_GROUP];
#pragma unroll
        for (u32 i = 0; i < Bits; i++) words[i] = Bits > GroupCodes::MOST_BITS ? code_word(first / CODE_GROUP * Bits + i) : loaded.words[i];
#pragma unroll
        for (u32 i = 0; i < CODE_GROUP; i++) {
            u32 word = i * Bits / 32, shift = i * Bits % 32, code = words[word] >> shift;
            if (shift + Bits > 32) code |= words[word + 1] << (32 - shift) % 32;
            codes[i] = code & ((1u << Bits) - 1);
        }
        if (Bits == 4 && part->codes == CODES_TABLE) {
            u64 low = part->table_low, high = part->table_high;
#pragma unroll
            for (u32 i = 0; i < CODE_GROUP; i++) values[i] = table_value(codes[i], low, high);
        } else if (Bits == 8 && part->codes == CODES_E4M3) {
#pragma unroll
            for (u32 i = 0; i < CODE_GROUP; i++) values[i] = widen_e4m3(codes[i]);
        } else {
#pragma unroll
            for (u32 i = 0; i < CODE_GROUP; i++) values[i] = Bits == 16 ? __uint_as_float(codes[i] << 16) : integer_value(codes[i]);
        }
    }

    // The slow way, for the end of a row and for columns that are out of order.
    INLINE void widen_one_by_one(u32 first, u32* to) {
        f32 previous = 0;
#pragma unroll 1
        for (u32 i = 0; i < CODE_GROUP; i++) {
            u32 input = first + i;
            f32 weight = input < inputs ? weight_at(positions ? positions[input] : input) : 0.0f;
            if (i % 2) to[i / 2] = pack(previous, weight);
            previous = weight;
        }
    }

    INLINE f32 weight_at(u32 column) {
        u32 bits = part->bits, word = column * bits / 32, shift = column * bits % 32;
        u32 code = code_word(word) >> shift;
        if (shift + bits > 32) code |= code_word(word + 1) << (32 - shift);
        code &= (1u << bits) - 1;

        f32 value = integer_value(code);
        if (part->codes == CODES_TABLE) value = table_value(code, part->table_low, part->table_high);
        if (part->codes == CODES_E4M3) value = widen_e4m3(code);
        if (part->codes == CODES_BF16) value = __uint_as_float(code << 16);
        return affine_at(column).apply(value);
    }

    INLINE Affine affine_at(u32 column) {
        Affine affine = {f32(part->bias), 1.0f, 0.0f};
        if (part->scale.number == NONE) return affine;
        affine.scale = factor_at(part->scale, part->second_scale, last_scales, part->flags & SCALE_IS_QUOTIENT, column);
        if (part->offset.number == NONE) return affine;
        f32 offset = factor_at(part->offset, part->second_offset, last_offsets, part->flags & OFFSET_IS_QUOTIENT, column);
        if (part->flags & OFFSET_IS_ZERO_POINT) affine.zero += offset;
        else affine.min = offset;
        return affine;
    }

    INLINE f32 factor_at(const EncodedPlane& first, const EncodedPlane& second, LastEntry (&last)[2], bool is_quotient, u32 column) const {
        f32 value = number_at(first, last[0], column);
        if (second.number == NONE) return value;
        f32 other = number_at(second, last[1], column);
        return is_quotient ? __fdividef(value, other) : value * other;
    }

    INLINE f32 number_at(const EncodedPlane& plane, LastEntry& last, u32 column) const {
        u32 number = plane.number, entry = __umulhi(column, plane.reciprocal);
        u32 place = (number == NUMBER_U4 ? entry / 2 : entry) * ENCODED_RUN + index;
        if (place != last.place) {
            const u8* bytes = run + plane.start;
            last.place = place;
            if (number == NUMBER_F32) last.bits = reinterpret_cast<const u32*>(bytes)[place];
            else if (number == NUMBER_F16 || number == NUMBER_BF16) last.bits = reinterpret_cast<const unsigned short*>(bytes)[place];
            else last.bits = bytes[place];
        }
        if (number == NUMBER_F32) return __uint_as_float(last.bits);
        if (number == NUMBER_F16) return widen_f16(last.bits);
        if (number == NUMBER_BF16) return __uint_as_float(last.bits << 16);
        u32 byte = last.bits;
        f32 value = integer_value(byte ^ 128) - 128.0f;
        if (number == NUMBER_U4) value = integer_value(byte >> 4 * (entry % 2) & 15);
        if (number == NUMBER_E4M3) value = widen_e4m3(byte);
        if (number == NUMBER_E8M0) value = __uint_as_float(byte << 23);
        return value;
    }
};
