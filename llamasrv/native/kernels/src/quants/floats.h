// Unpackers to float32, for 16-bit weights and for the keys of a KV cache.

#pragma once

#include "block32.h"

enum { FLOAT_BLOCK = 16 };  // The 16-bit values that are unpacked at once.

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
