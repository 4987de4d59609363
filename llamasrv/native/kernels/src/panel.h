// Panels: PANEL_ROWS rows of a matrix, transposed so that each lane of a vector stands for one row.
//
// This is the packing step of a GEMM, done on the fly. A panel is unpacked from ggml's blocks a few columns at a time,
// into a buffer that stays in the L1 cache, once for a whole group of tokens. So the weights keep the file's layout in
// memory, and a dot product needs no horizontal sum.

#pragma once

#include "simd.h"

// Prefetches the next panel at the rate at which this one is read. Hardware prefetchers do not follow a panel's many
// short rows, and a burst of prefetches would stall the arithmetic that is meant to hide them. The panel is fetched as
// STREAMS sequential streams at once, as one core reads RAM faster in a few streams than in one, or in many.
struct prefetcher {
    uintptr_t address;
    size_t stream_bytes;
    size_t step;  // Bytes for each call, at most a cache line.
};

enum {
    STREAMS = 4,                            // Of prefetches. Unrelated to the streams of llama.cpp's KV cache.
    PREFETCHES_PER_32 = LANES > 8 ? 2 : 1,  // Calls that keep up with reading 32 bytes of LANES rows.
};

ALWAYS_INLINE void prefetch(struct prefetcher *prefetcher) {
    if (!prefetcher) return;
    UNROLLED for (int i = 0; i < STREAMS; i++)
        __builtin_prefetch((const void *)(prefetcher->address + i * prefetcher->stream_bytes), 0, 2);
    prefetcher->address += prefetcher->step;
}

// A cursor at the same byte offset in each of LANES rows.
struct reader {
    const char *const *rows;
    size_t offset;
    struct prefetcher *prefetcher;  // May be NULL.
};

// Read 16 or 32 bytes of each row, from `offset` past the cursor, as 4 or 8 vectors: lane r of `quads[q]` is bytes
// 4q to 4q + 3 of row r. They must lie within the block, or the last block of a tensor would be read past its end.
ALWAYS_INLINE void read_16(struct reader reader, size_t offset, vuint *quads) {
    prefetch(reader.prefetcher);
    transpose_16(reader.rows, reader.offset + offset, quads);
}

ALWAYS_INLINE void read_32(struct reader reader, size_t offset, vuint *quads) {
    UNROLLED for (int i = 0; i < PREFETCHES_PER_32; i++) prefetch(reader.prefetcher);
    transpose_32(reader.rows, reader.offset + offset, quads);
}

// Returns the first four bytes of each row's block. It loads 16, so the block must be at least that long.
ALWAYS_INLINE vuint read_first_word(struct reader reader) {
    vuint quads[4];
    transpose_16(reader.rows, reader.offset, quads);
    return quads[0];
}

// Returns the last four bytes of each row's block, which has `block_bytes`.
ALWAYS_INLINE vuint read_last_word(struct reader reader, size_t block_bytes) {
    vuint quads[4];
    transpose_16(reader.rows, reader.offset + block_bytes - 16, quads);
    return quads[3];
}

// Returns the float16 in the low 16 bits of each lane, as a float.
static inline vfloat low_f16(vuint pairs) {
    vfloat low, high;
    split_f16(pairs, &low, &high);
    return low;
}

static inline vuint low_nibbles(vuint bytes) { return bytes & 0x0F0F0F0F; }
static inline vuint high_nibbles(vuint bytes) { return bytes >> 4 & 0x0F0F0F0F; }

// Moves bit i of the nibble at `shift` to bit `bit` of byte i. `bit` is at most 4.
ALWAYS_INLINE vuint spread_nibble(vuint words, int shift, int bit) {
    return (words >> shift & 15) * (0x00204081u << bit) & 0x01010101u << bit;
}

// BLOCK columns of LANES rows of quantized weights. A weight is scale × (level - zero point) - minimum. Its level is its
// quantized value (ggml's "quant"), as one byte of `quads`. The zero point is a constant of the type.
struct quant_block {
    vuint quads[QUADS];
    vfloat scales[2], minimums[2];  // The second of each is for the last 16 columns, in types with `has_scale_per_16`.
};

// One column of a floating-point panel.
struct float_column {
    vfloat rows[PANEL_VECTORS];
};
