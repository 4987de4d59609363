// Unpackers for the types with one scale for each 32 weights. The comment on each gives the layout of ggml's block.

#pragma once

#include "../panel.h"

enum { Q8_0_BYTES = 34, MXFP4_ZERO_POINT = 12 };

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
ALWAYS_INLINE void unpack_nibbles(struct reader reader, size_t offset, const uint8_t *levels, struct quant_block *block,
                                  int v) {
    vuint packed[4];
    read_16(reader, offset, packed);
    UNROLLED for (int q = 0; q < 4; q++) {
        vuint low = low_nibbles(packed[q]), high = high_nibbles(packed[q]);
        block->quads[q][v] = levels ? lookup_bytes(levels, low) : low;
        block->quads[q + 4][v] = levels ? lookup_bytes(levels, high) : high;
    }
}

// A float16 scale, and 32 signed bytes.
static inline void unpack_q8_0(struct reader reader, struct quant_block *block, int v) {
    vuint quads[QUADS];
    block->scales[0][v] = low_f16(read_first_word(reader));
    read_32(reader, 2, quads);
    UNROLLED for (int q = 0; q < QUADS; q++) block->quads[q][v] = quads[q] ^ SIGNED_ZERO_POINT * 0x01010101u;
}

// A float16 scale, and 32 nibbles.
static inline void unpack_q4_0(struct reader reader, struct quant_block *block, int v) {
    block->scales[0][v] = low_f16(read_first_word(reader));
    unpack_nibbles(reader, 2, NULL, block, v);
}

// A float16 scale, the fifth bit of each weight, and 32 nibbles.
static inline void unpack_q5_0(struct reader reader, struct quant_block *block, int v) {
    vuint header[4];
    read_16(reader, 0, header);
    block->scales[0][v] = low_f16(header[0]);
    unpack_nibbles(reader, 6, NULL, block, v);
    vuint fifth_bits = header[0] >> 16 | header[1] << 16;
    // The multiplication moves bit i of a nibble to bit 4 of byte i.
    UNROLLED for (int q = 0; q < QUADS; q++) block->quads[q][v] |= (fifth_bits >> 4 * q & 15) * 0x02040810 & 0x10101010;
}

// A float16 scale, and 32 indices into a table.
static inline void unpack_iq4_nl(struct reader reader, struct quant_block *block, int v) {
    block->scales[0][v] = low_f16(read_first_word(reader));
    unpack_nibbles(reader, 2, IQ4_LEVELS, block, v);
}

// An exponent byte e, and 32 E2M1 numbers. As the levels are doubled, the scale is 2^(e - 128).
static inline void unpack_mxfp4(struct reader reader, struct quant_block *block, int v) {
    vuint exponent = read_first_word(reader) & 0xFF;
    vuint is_denormal = (vuint)(exponent < 2);
    block->scales[0][v] = (vfloat)((is_denormal & (exponent + 1) << 21) | (~is_denormal & (exponent - 1) << 23));
    unpack_nibbles(reader, 1, MXFP4_LEVELS, block, v);
}
