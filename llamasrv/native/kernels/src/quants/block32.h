// Unpackers for the types with one scale for each 32 weights. The comment on each gives the layout of ggml's block.

#pragma once

#include "../gemm_quant.h"

enum { Q8_0_BYTES = 34, Q4_0_BYTES = 18, MXFP4_ZERO_POINT = 12 };

// The non-linear codebook of IQ4_NL and IQ4_XS.
#define LEVEL(value) (uint8_t)((value) + SIGNED_ZERO_POINT)
static const uint8_t IQ4_LEVELS[] = {
    LEVEL(-127), LEVEL(-104), LEVEL(-83), LEVEL(-65), LEVEL(-49), LEVEL(-35), LEVEL(-22), LEVEL(-10),
    LEVEL(1),    LEVEL(13),   LEVEL(25),  LEVEL(38),  LEVEL(53),  LEVEL(69),  LEVEL(89),  LEVEL(113),
};
#undef LEVEL
// Twice each E2M1 number, plus the zero point.
static const uint8_t MXFP4_LEVELS[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Unpacks 16 bytes whose low nibbles are a block's first 16 weights, and whose high nibbles are the others.
// With `levels`, a nibble is an index into that table.
ALWAYS_INLINE void unpack_nibbles(struct reader reader, size_t offset, const uint8_t *levels,
                                  struct quant_block *block) {
    vuint packed[4];
    read_16(reader, offset, packed);
    UNROLLED for (int q = 0; q < 4; q++) {
        vuint low = low_nibbles(packed[q]), high = high_nibbles(packed[q]);
        block->quads[q] = levels ? lookup_bytes(levels, low) : low;
        block->quads[q + 4] = levels ? lookup_bytes(levels, high) : high;
    }
}

// Unpacks a float16 scale, and a float16 that is added to every weight.
ALWAYS_INLINE void unpack_scale_and_offset(vuint header, struct quant_block *block) {
    split_f16(header ^ 0x80000000, &block->scales[0], &block->minimums[0]);
}

// A float16 scale, and 32 signed bytes.
ALWAYS_INLINE void unpack_q8_0(struct reader reader, struct sink sink) {
    struct quant_block block;
    block.scales[0] = low_f16(read_first_word(reader));
    read_32(reader, 2, block.quads);
    UNROLLED for (int q = 0; q < QUADS; q++) block.quads[q] ^= SIGNED_ZERO_POINT * 0x01010101u;
    emit(sink, 0, &block);
}

// A float16 scale, and 32 nibbles.
ALWAYS_INLINE void unpack_q4_0(struct reader reader, struct sink sink) {
    struct quant_block block;
    block.scales[0] = low_f16(read_first_word(reader));
    unpack_nibbles(reader, 2, NULL, &block);
    emit(sink, 0, &block);
}

// A scale and an offset, and 32 nibbles.
ALWAYS_INLINE void unpack_q4_1(struct reader reader, struct sink sink) {
    struct quant_block block;
    unpack_scale_and_offset(read_first_word(reader), &block);
    unpack_nibbles(reader, 4, NULL, &block);
    emit(sink, 0, &block);
}

// A float16 scale, the fifth bit of each weight, and 32 nibbles.
ALWAYS_INLINE void unpack_q5_0(struct reader reader, struct sink sink) {
    struct quant_block block;
    vuint header[4];
    read_16(reader, 0, header);
    block.scales[0] = low_f16(header[0]);
    unpack_nibbles(reader, 6, NULL, &block);
    UNROLLED for (int q = 0; q < QUADS; q++) block.quads[q] |= spread_nibble(header[q / 4], (16 + 4 * q) % 32, 4);
    emit(sink, 0, &block);
}

// A scale and an offset, the fifth bit of each weight, and 32 nibbles.
ALWAYS_INLINE void unpack_q5_1(struct reader reader, struct sink sink) {
    struct quant_block block;
    vuint header[4];
    read_16(reader, 0, header);
    unpack_scale_and_offset(header[0], &block);
    unpack_nibbles(reader, 8, NULL, &block);
    UNROLLED for (int q = 0; q < QUADS; q++) block.quads[q] |= spread_nibble(header[1], 4 * q, 4);
    emit(sink, 0, &block);
}

// A float16 scale, and 32 indices into a table.
ALWAYS_INLINE void unpack_iq4_nl(struct reader reader, struct sink sink) {
    struct quant_block block;
    block.scales[0] = low_f16(read_first_word(reader));
    unpack_nibbles(reader, 2, IQ4_LEVELS, &block);
    emit(sink, 0, &block);
}

// An exponent byte e, and 32 E2M1 numbers. As the levels are doubled, the scale is 2^(e - 128).
ALWAYS_INLINE void unpack_mxfp4(struct reader reader, struct sink sink) {
    struct quant_block block;
    vuint exponent = read_first_word(reader) & 0xFF;
    vuint is_denormal = (vuint)(exponent < 2);
    block.scales[0] = (vfloat)((is_denormal & (exponent + 1) << 21) | (~is_denormal & (exponent - 1) << 23));
    unpack_nibbles(reader, 1, MXFP4_LEVELS, &block);
    emit(sink, 0, &block);
}
