// Unpackers for the types with super-blocks of 256 weights, whose sub-blocks have quantized scales.

#pragma once

#include "block32.h"

// Unpacks the header of Q4_K and Q5_K: float16 `d` and `dmin`, then eight scales and eight minimums of six bits each.
ALWAYS_INLINE void unpack_scales_and_minimums(struct reader reader, struct quant_block *blocks, int v) {
    vuint header[4];
    vfloat scale, minimum;
    read_16(reader, 0, header);
    split_f16(header[0], &scale, &minimum);
    vuint scales[] = {header[1] & 0x3F3F3F3F, low_nibbles(header[3]) | (header[1] >> 2 & 0x30303030)};
    vuint minimums[] = {header[2] & 0x3F3F3F3F, high_nibbles(header[3]) | (header[2] >> 2 & 0x30303030)};
    UNROLLED for (int b = 0; b < 8; b++) {
        blocks[b].scales[0][v] = scale * unsigned_byte(scales[b / 4], b % 4);
        blocks[b].minimums[v] = minimum * unsigned_byte(minimums[b / 4], b % 4);
    }
}

// The header, and 128 bytes. Each 32 of those hold one sub-block in their low nibbles, and the next in their high ones.
static inline void unpack_q4_k(struct reader reader, struct quant_block *blocks, int v) {
    unpack_scales_and_minimums(reader, blocks, v);
    for (int b = 0; b < 8; b += 2) {
        vuint packed[QUADS];
        read_32(reader, 16 + 16 * b, packed);
        UNROLLED for (int q = 0; q < QUADS; q++) {
            blocks[b].quads[q][v] = low_nibbles(packed[q]);
            blocks[b + 1].quads[q][v] = high_nibbles(packed[q]);
        }
    }
}

// As Q4_K, with 32 bytes after the header. Bit b of each is the fifth bit of a weight in sub-block b.
static inline void unpack_q5_k(struct reader reader, struct quant_block *blocks, int v) {
    vuint fifth_bits[QUADS];
    unpack_scales_and_minimums(reader, blocks, v);
    read_32(reader, 16, fifth_bits);
    for (int b = 0; b < 8; b += 2) {
        vuint packed[QUADS];
        read_32(reader, 48 + 16 * b, packed);
        UNROLLED for (int q = 0; q < QUADS; q++) {
            blocks[b].quads[q][v] = low_nibbles(packed[q]) | (fifth_bits[q] << 4 & 0x10101010);
            blocks[b + 1].quads[q][v] = high_nibbles(packed[q]) | (fifth_bits[q] << 3 & 0x10101010);
            fifth_bits[q] >>= 2;
        }
    }
}

// 128 bytes of nibbles, 64 bytes of the top two bits, a signed scale for each 16 weights, and a float16 `d`.
static inline void unpack_q6_k(struct reader reader, struct quant_block *blocks, int v) {
    vuint scales[4], ending[4];  // `ending` is the block's last 16 bytes, so that no read goes past them.
    read_16(reader, 192, scales);
    read_16(reader, 194, ending);
    vfloat super_scale = low_f16(ending[3] >> 16);
    UNROLLED for (int i = 0; i < 16; i++)
        blocks[i / 2].scales[i % 2][v] = super_scale * signed_byte(scales[i / 4], i % 4);
    for (int half = 0; half < 2; half++, blocks += 4) {
        vuint top_bits[QUADS];
        read_32(reader, 128 + 32 * half, top_bits);
        UNROLLED for (int b = 0; b < 2; b++) {
            vuint packed[QUADS];
            read_32(reader, 64 * half + 32 * b, packed);
            UNROLLED for (int q = 0; q < QUADS; q++) {
                blocks[b].quads[q][v] = low_nibbles(packed[q]) | (top_bits[q] << (4 - 2 * b) & 0x30303030);
                blocks[b + 2].quads[q][v] = high_nibbles(packed[q]) | (top_bits[q] >> 2 * b & 0x30303030);
            }
        }
    }
}

// A float16 `d`, the top two bits of eight scales, their low nibbles, and then each sub-block as in IQ4_NL.
static inline void unpack_iq4_xs(struct reader reader, struct quant_block *blocks, int v) {
    vuint header[4];
    read_16(reader, 0, header);
    vfloat super_scale = low_f16(header[0]);
    for (int b = 0; b < 8; b++) {
        vuint scale = (header[1] >> 4 * b & 15) | (header[0] >> (12 + 2 * b) & 0x30);
        blocks[b].scales[0][v] = super_scale * to_floats((vint)scale - 32);
        unpack_nibbles(reader, 8 + 16 * b, IQ4_LEVELS, blocks + b, v);
    }
}
