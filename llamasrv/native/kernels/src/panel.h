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
    size_t step;  // Bytes from one prefetch of a stream to its next, at most a cache line.
};

enum {
    STREAMS = 4,        // Of prefetches. Unrelated to the streams of llama.cpp's KV cache.
    L1_DISTANCE = 160,  // About one super-block.
};

// Returns how many prefetches of each stream keep up with reading `bytes` of each of LANES rows.
static inline int prefetches_for(size_t bytes) { return ceil_div(bytes * LANES, STREAMS * CACHE_LINE); }

ALWAYS_INLINE void prefetch(struct prefetcher *prefetcher, int count) {
    UNROLLED for (int n = 0; n < count; n++, prefetcher->address += prefetcher->step)
        UNROLLED for (int i = 0; i < STREAMS; i++)
            __builtin_prefetch((const void *)(prefetcher->address + i * prefetcher->stream_bytes), 0, 2);
}

// A cursor at the same byte offset in each of LANES rows, which are either listed or evenly spaced.
struct reader {
    const char *const *rows;  // If NULL, they are `stride` apart from `first` on.
    size_t offset;
    const char *first;
    size_t stride;
};

// Finds the cursor in each row. Evenly spaced rows are addressed from one register for each four. The empty asm
// statements keep the compiler from holding a pointer for each row instead, which it would have to spill.
ALWAYS_INLINE void locate(struct reader reader, const char **rows) {
    size_t stride = reader.stride, triple = 3 * stride;
    const char *group = reader.rows ? NULL : reader.first + reader.offset;
    if (!reader.rows) __asm__("" : "+r"(triple));
    UNROLLED for (int i = 0; i < LANES; i++) {
        if (!reader.rows && i % 4 == 0) {
            if (i) group += 4 * stride;
            __asm__("" : "+r"(group));
        }
        rows[i] = reader.rows ? reader.rows[i] + reader.offset : group + (i % 4 == 3 ? triple : i % 4 * stride);
    }
}

// Read 16 or 32 bytes of each row, from `offset` past the cursor, as 4 or 8 vectors: lane r of `quads[q]` is bytes
// 4q to 4q + 3 of row r. They must lie within the block, or the last block of a tensor would be read past its end.
ALWAYS_INLINE void read_16(struct reader reader, size_t offset, vuint *quads) {
    const char *rows[LANES];
    locate(reader, rows);
    transpose_16(rows, offset, quads);
}

ALWAYS_INLINE void read_32(struct reader reader, size_t offset, vuint *quads) {
    const char *rows[LANES];
    reader.offset += offset;
    locate(reader, rows);
    transpose_32(rows, 0, quads);
    // Once in each cache line, fetch what follows from L2 into L1. The processor does not follow so many streams.
    if (!reader.rows && offset & 32) {
        UNROLLED for (int i = 0; i < LANES; i++) __builtin_prefetch(rows[i] + L1_DISTANCE, 0, 3);
    }
}

// Returns the first four bytes of each row's block. It loads 16, so the block must be at least that long.
ALWAYS_INLINE vuint read_first_word(struct reader reader) {
    vuint quads[4];
    read_16(reader, 0, quads);
    return quads[0];
}

// Returns the last four bytes of each row's block, which has `block_bytes`.
ALWAYS_INLINE vuint read_last_word(struct reader reader, size_t block_bytes) {
    vuint quads[4];
    read_16(reader, block_bytes - 16, quads);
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

// BLOCK columns of LANES rows of quantized weights. A weight is scale × (level - zero point) - minimum. Its level is
// its quantized value (ggml's "quant"), as one byte of `quads`. The zero point is a constant of the type.
struct quant_block {
    vuint quads[QUADS];
    vfloat scales[2], minimums[2];  // The second of each is for the last 16 columns, in types with `has_scale_per_16`.
};

// One column of a floating-point panel.
struct float_column {
    vfloat rows[PANEL_VECTORS];
};
