// Unpackers for the types with super-blocks of 256 weights, whose sub-blocks have quantized scales.

#pragma once

#include "block32.h"

// Q4_K and Q5_K begin with float16 `d` and `dmin`, and eight scales and eight minimums of six bits each. They end with
// 128 bytes, each 32 of which hold one sub-block in their low nibbles and the next in their high ones. Q5_K has 32
// bytes in between, and bit b of each is the fifth bit of a weight in sub-block b.
ALWAYS_INLINE void unpack_q4_or_q5_k(struct reader reader, struct sink sink, bool has_fifth_bits) {
    vuint header[4], fifth_bits[QUADS], packed[QUADS];
    vfloat scale, minimum;
    read_16(reader, 0, header);
    split_f16(header[0], &scale, &minimum);
    vuint scales = header[1] & 0x3F3F3F3F, minimums = header[2] & 0x3F3F3F3F;
    if (has_fifth_bits) read_32(reader, 16, fifth_bits);
    for (int pair = 0; pair < 4; pair++) {
        if (pair == 2) {
            scales = low_nibbles(header[3]) | (header[1] >> 2 & 0x30303030);
            minimums = high_nibbles(header[3]) | (header[2] >> 2 & 0x30303030);
        }
        read_32(reader, 16 + 32 * (has_fifth_bits + pair), packed);
        UNROLLED for (int half = 0; half < 2; half++) {
            struct quant_block block;
            // Bits are masked but not shifted down where a power of two in a factor can make up for it.
            const bool keeps_place = half && !has_fifth_bits && SIGNED_ZERO_POINT != 0;
            const float place = half ? 1.0f / 256 : 1;
            block.scales[0] = scale * (keeps_place ? place / 16 : place) * to_floats((vint)(scales & 0xFF << 8 * half));
            block.minimums[0] = minimum * place * to_floats((vint)(minimums & 0xFF << 8 * half));
            UNROLLED for (int q = 0; q < QUADS; q++) {
                block.quads[q] = keeps_place ? packed[q] & 0xF0F0F0F0 : low_nibbles(packed[q] >> 4 * half);
                if (has_fifth_bits) block.quads[q] |= fifth_bits[q] << (4 - half) & 0x10101010;
                if (has_fifth_bits && half) fifth_bits[q] >>= 2;
            }
            emit(sink, 2 * pair + half, &block);
        }
        scales >>= 16, minimums >>= 16;
    }
}

ALWAYS_INLINE void unpack_q4_k(struct reader reader, struct sink sink) { unpack_q4_or_q5_k(reader, sink, false); }
ALWAYS_INLINE void unpack_q5_k(struct reader reader, struct sink sink) { unpack_q4_or_q5_k(reader, sink, true); }

// 128 bytes of nibbles, 64 bytes of the top two bits, a signed scale for each 16 weights, and a float16 `d`.
ALWAYS_INLINE void unpack_q6_k(struct reader reader, struct sink sink) {
    vuint scales[4], top_bits[QUADS], packed[2][QUADS];
    read_16(reader, 192, scales);
    const vfloat super_scale = low_f16(read_last_word(reader, 210) >> 16);
    for (int half = 0; half < 2; half++) {
        read_32(reader, 128 + 32 * half, top_bits);
        UNROLLED for (int b = 0; b < 4; b++) {
            struct quant_block block;
            if (b < 2) read_32(reader, 64 * half + 32 * b, packed[b]);
            UNROLLED for (int i = 0; i < 2; i++)
                block.scales[i] = super_scale * signed_byte(scales[b / 2], b % 2 * 2 + i);
            UNROLLED for (int q = 0; q < QUADS; q++)
                block.quads[q] = b < 2 ? low_nibbles(packed[b][q]) | (top_bits[q] << (4 - 2 * b) & 0x30303030)
                                       : high_nibbles(packed[b - 2][q]) | (top_bits[q] >> (2 * b - 4) & 0x30303030);
            emit(sink, 4 * half + b, &block);
        }
        scales[0] = scales[2], scales[1] = scales[3];
    }
}

// 32 bytes whose bit b is the third bit of a weight in sub-block b, then two bits for each weight as in Q2_K, then a
// scale of six bits for each 16 weights, and a float16 `d`.
ALWAYS_INLINE void unpack_q3_k(struct reader reader, struct sink sink) {
    vuint ending[4], words[3], third_bits[QUADS], packed[QUADS];
    read_16(reader, 94, ending);
    const vfloat super_scale = low_f16(ending[3] >> 16);
    UNROLLED for (int i = 0; i < 3; i++) words[i] = ending[i] >> 16 | ending[i + 1] << 16;
    read_32(reader, 0, third_bits);
    for (int half = 0; half < 2; half++) {
        read_32(reader, 32 + 32 * half, packed);
        UNROLLED for (int b = 0; b < 4; b++) {
            struct quant_block block;
            const vuint scales = low_nibbles(words[b / 2]) | (words[2] << (4 - b / 2 * 2) & 0x30303030);
            UNROLLED for (int i = 0; i < 2; i++)
                block.scales[i] = fmadd(super_scale, unsigned_byte(scales, b % 2 * 2 + i), super_scale * -32);
            UNROLLED for (int q = 0; q < QUADS; q++) {
                const vuint third = b < 3 ? third_bits[q] << (2 - b) : third_bits[q] >> 1;
                block.quads[q] = (packed[q] >> 2 * b & 0x03030303) | (third & 0x04040404);
            }
            emit(sink, 4 * half + b, &block);
        }
        UNROLLED for (int i = 0; i < 3; i++) words[i] >>= 4;
        UNROLLED for (int q = 0; q < QUADS; q++) third_bits[q] >>= 4;
    }
}

// A nibble of scale and a nibble of minimum for each 16 weights, twice 32 bytes that each hold two bits of four
// sub-blocks, and float16 `d` and `dmin`.
ALWAYS_INLINE void unpack_q2_k(struct reader reader, struct sink sink) {
    vuint scales[4], packed[QUADS];
    vfloat scale, minimum;
    read_16(reader, 0, scales);
    split_f16(read_last_word(reader, 84), &scale, &minimum);
    for (int half = 0; half < 2; half++) {
        read_32(reader, 16 + 32 * half, packed);
        UNROLLED for (int b = 0; b < 4; b++) {
            struct quant_block block;
            UNROLLED for (int i = 0; i < 2; i++) {
                block.scales[i] = scale * unsigned_nibble(scales[b / 2], b % 2 * 4 + 2 * i);
                block.minimums[i] = minimum * unsigned_nibble(scales[b / 2], b % 2 * 4 + 2 * i + 1);
            }
            UNROLLED for (int q = 0; q < QUADS; q++) block.quads[q] = packed[q] >> 2 * b & 0x03030303;
            emit(sink, 4 * half + b, &block);
        }
        scales[0] = scales[2], scales[1] = scales[3];
    }
}

// A float16 `d`, the top two bits of eight scales, their low nibbles, and then each sub-block as in IQ4_NL.
ALWAYS_INLINE void unpack_iq4_xs(struct reader reader, struct sink sink) {
    vuint header[4];
    read_16(reader, 0, header);
    const vfloat super_scale = low_f16(header[0]);
    for (int b = 0; b < SUB_BLOCKS; b++) {
        struct quant_block block;
        const vuint scale = (header[1] >> 4 * b & 15) | (header[0] >> (12 + 2 * b) & 0x30);
        block.scales[0] = super_scale * to_floats((vint)scale - 32);
        unpack_nibbles(reader, 8 + 16 * b, IQ4_LEVELS, &block);
        emit(sink, b, &block);
    }
}
