// Unpackers to float32, for floating-point weights and for the keys of a KV cache.
// Each reads a block from each of LANES rows, and writes vector `v` of the panel's columns.

#pragma once

#include "block32.h"

enum { FLOAT_BLOCK = 16 };  // The values that are unpacked at once.

static inline void unpack_f32(struct reader reader, struct float_column *columns, int v) {
    UNROLLED for (int first = 0; first < FLOAT_BLOCK; first += 8) {
        vuint values[8];
        read_32(reader, first * sizeof(float), values);
        UNROLLED for (int i = 0; i < 8; i++) columns[first + i].rows[v] = (vfloat)values[i];
    }
}

static inline void unpack_f16(struct reader reader, struct float_column *columns, int v) {
    vuint pairs[8];
    read_32(reader, 0, pairs);
    UNROLLED for (int i = 0; i < 8; i++) split_f16(pairs[i], &columns[2 * i].rows[v], &columns[2 * i + 1].rows[v]);
}

static inline void unpack_bf16(struct reader reader, struct float_column *columns, int v) {
    vuint pairs[8];
    read_32(reader, 0, pairs);
    UNROLLED for (int i = 0; i < 8; i++) {
        columns[2 * i].rows[v] = (vfloat)(pairs[i] << 16);
        columns[2 * i + 1].rows[v] = (vfloat)(pairs[i] & 0xFFFF0000);
    }
}

static inline void dequantize_q8_0(struct reader reader, struct float_column *columns, int v) {
    vuint quads[QUADS];
    vfloat scale = low_f16(read_first_word(reader));
    read_32(reader, 2, quads);
    UNROLLED for (int q = 0; q < QUADS; q++)
        UNROLLED for (int i = 0; i < 4; i++) columns[4 * q + i].rows[v] = scale * signed_byte(quads[q], i);
}

static inline void dequantize_q4_0(struct reader reader, struct float_column *columns, int v) {
    vuint quads[4];
    vfloat scale = low_f16(read_first_word(reader)), offset = scale * -8;
    read_16(reader, 2, quads);
    UNROLLED for (int q = 0; q < 4; q++)
        UNROLLED for (int i = 0; i < 8; i++)
            columns[i % 2 * 16 + 4 * q + i / 2].rows[v] = fmadd(scale, unsigned_nibble(quads[q], i), offset);
}
