// Unpackers for IQ2 and IQ3, in which an index chooses the magnitudes of eight or four weights from a codebook.
//
// A codebook's entry is kept in 16 bits, as the rank of each magnitude among the type's few. The even weights' ranks
// are in its low byte and the odd weights' in its high byte. ../../codebooks.py fills the codebook.

#pragma once

#include "../gemm_quant.h"

enum { MAX_CODEBOOK = 1024 };

// The spare entry is for `lookup_pairs`, which may read past the last.
static _Alignas(CACHE_LINE) uint16_t codebook[MAX_CODEBOOK + 1];

// The level for each rank, and eight entries on for each rank with a minus sign.
static const uint8_t IQ2_LEVELS[16] = {64 + 8, 64 + 25, 64 + 43, [8] = 64 - 8, 64 - 25, 64 - 43};
static const uint8_t IQ3_XXS_LEVELS[] = {68, 76, 84, 92, 100, 108, 116, 126, 60, 52, 44, 36, 28, 20, 12, 2};
static const uint8_t IQ3_S_LEVELS[] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};

// Completes the signs of four times eight weights. Each byte has seven, and the eighth makes their number even.
static inline vuint with_parity(vuint signs) {
    vuint parity = signs ^ signs >> 4;
    parity ^= parity >> 2;
    return signs | ((parity << 7 ^ parity << 6) & 0x80808080);
}

// Returns the signs of 32 weights, from four fields of seven bits.
static inline vuint expand_signs(vuint fields) {
    fields = (fields & 0x3FFF) | (fields << 2 & 0x3FFF0000);
    return with_parity((fields & 0x007F007F) | (fields << 1 & 0x7F007F00));
}

// Return bytes 0 and 2 of each lane, or bytes 1 and 3, as two 16-bit values.
static inline vuint byte_pair(vuint bytes, int first) { return bytes >> 8 * first & 0x00FF00FF; }

// Returns one of the two entries in each lane, with its bytes repeated `bits` further on in the upper half. Each byte
// then begins with the rank of one of the entry's first four weights.
ALWAYS_INLINE vuint spread_entry(vuint entries, int which, int bits) {
    const vuint low = which ? entries >> 16 : entries, high = which ? entries >> bits : entries << (16 - bits);
    return (low & 0xFFFF) | (high & 0xFFFF0000);
}

ALWAYS_INLINE void set_quad(struct quant_block *block, int q, const uint8_t *levels, vuint ranks, vuint signs) {
    block->quads[q] = lookup_bytes(levels, ranks | spread_nibble(signs, 4 * q, 3));
}

// Fills in eight weights from each of two indices. Those are the block's groups `group` and `group + step` of four.
ALWAYS_INLINE void decode_iq2(int size, vuint indices, int group, int step, vuint signs,
                              struct quant_block *block) {
    const vuint entries = lookup_pairs(codebook, size, indices);
    UNROLLED for (int i = 0; i < 4; i++) {
        const vuint ranks = spread_entry(entries, i / 2, 2) >> i % 2 * 4 & 0x03030303;
        set_quad(block, 2 * (group + i / 2 * step) + i % 2, IQ2_LEVELS, ranks, signs);
    }
}

// Fills in quads `q` and `q + 2` from two indices.
ALWAYS_INLINE void decode_iq3(const uint8_t *levels, int size, vuint indices, int q, vuint signs,
                              struct quant_block *block) {
    const vuint entries = lookup_pairs(codebook, size, indices);
    UNROLLED for (int i = 0; i < 2; i++)
        set_quad(block, q + 2 * i, levels, low_nibbles(spread_entry(entries, i, 4)), signs);
}

// Reads `count` words of each row, which is a multiple of eight.
ALWAYS_INLINE void read_words(struct reader reader, size_t offset, int count, vuint *words) {
    for (int i = 0; i < count; i += QUADS) read_32(reader, offset + 4 * i, words + i);
}

// Returns `unit` × (2n + 1), for the nibble n at `index`.
static inline vfloat odd_scale(vfloat unit, vuint nibbles, int index) {
    return fmadd(unit + unit, unsigned_nibble(nibbles, index), unit);
}

// A float16 `d`. Then each sub-block has four bytes of indices, and a word with 28 bits of signs and a scale.
ALWAYS_INLINE void unpack_iq2_xxs(struct reader reader, struct sink sink) {
    vuint words[16];
    const vfloat unit = low_f16(read_first_word(reader)) / 8;
    read_words(reader, 2, 16, words);
    for (int b = 0; b < SUB_BLOCKS; b++) {
        struct quant_block block;
        block.scales[0] = odd_scale(unit, words[2 * b + 1], 7);
        UNROLLED for (int i = 0; i < 2; i++)
            decode_iq2(256, byte_pair(words[2 * b], i), i, 2, expand_signs(words[2 * b + 1]), &block);
        emit(sink, b, &block);
    }
}

// A float16 `d`, then nine bits of index and seven of signs for each eight weights, and a nibble of scale for each 16.
ALWAYS_INLINE void unpack_iq2_xs(struct reader reader, struct sink sink) {
    vuint words[16], ending[4];
    const vfloat unit = low_f16(read_first_word(reader)) / 8;
    read_words(reader, 2, 16, words);
    read_16(reader, 58, ending);
    for (int b = 0; b < SUB_BLOCKS; b++) {
        struct quant_block block;
        const vuint first = words[2 * b], second = words[2 * b + 1];
        const vuint signs = with_parity((first >> 9 & 0x7F) | (first >> 17 & 0x7F00) | (second << 7 & 0x7F0000) |
                                        (second >> 1 & 0x7F000000));
        UNROLLED for (int i = 0; i < 2; i++) {
            block.scales[i] = odd_scale(unit, ending[2 + b / 4], b % 4 * 2 + i);
            decode_iq2(512, words[2 * b + i] & 0x01FF01FF, 2 * i, 1, signs, &block);
        }
        emit(sink, b, &block);
    }
}

// A float16 `d`, the low bytes of 32 indices, a bit for each sign, the indices' top two bits, and scales as in IQ2_XS.
ALWAYS_INLINE void unpack_iq2_s(struct reader reader, struct sink sink) {
    vuint words[16], ending[4];
    const vfloat unit = low_f16(read_first_word(reader)) / 8;
    read_words(reader, 2, 16, words);
    read_16(reader, 66, ending);
    for (int b = 0; b < SUB_BLOCKS; b++) {
        struct quant_block block;
        // The byte of top bits is repeated, so that the bits of indices two apart come to lie 16 bits apart.
        const vuint top_bits = (ending[b / 4] >> b % 4 * 8 & 0xFF) * 0x1001;
        UNROLLED for (int i = 0; i < 2; i++) {
            const vuint indices = byte_pair(words[b], i) | (top_bits << (8 - 2 * i) & 0x03000300);
            block.scales[i] = odd_scale(unit, ending[2 + b / 4], b % 4 * 2 + i);
            decode_iq2(1024, indices, i, 2, words[8 + b], &block);
        }
        emit(sink, b, &block);
    }
}

// A float16 `d`, 64 bytes of indices, and for each sub-block a word with 28 bits of signs and a scale.
ALWAYS_INLINE void unpack_iq3_xxs(struct reader reader, struct sink sink) {
    vuint words[24];
    const vfloat unit = low_f16(read_first_word(reader)) / 4;
    read_words(reader, 2, 24, words);
    for (int b = 0; b < SUB_BLOCKS; b++) {
        struct quant_block block;
        const vuint signs = expand_signs(words[16 + b]);
        block.scales[0] = odd_scale(unit, words[16 + b], 7);
        UNROLLED for (int i = 0; i < 4; i++)
            decode_iq3(IQ3_XXS_LEVELS, 256, byte_pair(words[2 * b + i / 2], i % 2), i / 2 * 4 + i % 2, signs, &block);
        emit(sink, b, &block);
    }
}

// A float16 `d`, the low bytes of 64 indices, their ninth bits, a bit for each sign, and a nibble of scale for each 32.
ALWAYS_INLINE void unpack_iq3_s(struct reader reader, struct sink sink) {
    vuint words[24], ninth_bits[4];
    const vfloat unit = low_f16(read_first_word(reader));
    const vuint scales = read_last_word(reader, 110);
    read_words(reader, 2, 16, words);
    read_16(reader, 66, ninth_bits);
    read_32(reader, 74, words + 16);
    for (int b = 0; b < SUB_BLOCKS; b++) {
        struct quant_block block;
        const vuint top_bits = (ninth_bits[b / 4] >> b % 4 * 8 & 0xFF) * 0x4001;  // As in IQ2_S.
        block.scales[0] = odd_scale(unit, scales, b);
        UNROLLED for (int i = 0; i < 4; i++) {
            const int q = i / 2 * 4 + i % 2;
            const vuint indices = byte_pair(words[2 * b + i / 2], i % 2) | (top_bits << (8 - q) & 0x01000100);
            decode_iq3(IQ3_S_LEVELS, 512, indices, q, words[16 + b], &block);
        }
        emit(sink, b, &block);
    }
}
