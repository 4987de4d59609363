// The GEMM micro-kernel for large batches on AMX. The panel is dequantized to bfloat16, and so are the inputs.
//
// With int8 tiles, each block's sums would have to leave the tiles to be scaled.
// In bfloat16 the scales are part of the weights, and one kernel serves every quantized type.

#pragma once

#include "gemm_quant.h"
#include "isa/amx.h"

// BLOCK columns of a panel, as one tile for each of its vectors.
struct bf16_block {
    vuint pairs[PANEL_VECTORS][TILE_ROWS];
};

// Returns where a token's inputs begin. Each TILE_ROWS tokens are stored together, as one tile for each BLOCK columns.
static inline char *bf16_inputs_of(void *inputs, int64_t width, int64_t token) {
    return (char *)inputs + token / TILE_ROWS * (width / BLOCK) * TILE_BYTES + token % TILE_ROWS * TILE_ROW_BYTES;
}

static inline void convert_inputs(const float *values, int64_t width, char *converted) {
    for (int64_t at = 0; at < width; at += BLOCK, converted += TILE_BYTES)
        store_bf16(converted, load(values + at), load(values + at + LANES));
}

ALWAYS_INLINE void dequantize_block(struct quant_format format, const struct quant_block *blocks,
                                    struct bf16_block *to) {
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
        UNROLLED for (int q = 0; q < QUADS; q++) {
            const struct quant_block *block = blocks + v;
            const int part = format.has_scale_per_16 && q >= QUADS / 2;
            vfloat scale = block->scales[part];
            // Rounding this moves a weight by at most 1/500 of the step between two levels.
            vfloat offset = fmadd(scale, splat(-(BYTE_BIAS + format.zero_point)),
                                  format.has_minimums ? -block->minimums[part] : splat(0));
            vfloat weights[4];
            UNROLLED for (int i = 0; i < 4; i++) weights[i] = fmadd(biased_byte(block->quads[q], i), scale, offset);
            to->pairs[v][2 * q] = pair_bf16(weights[0], weights[1]);
            to->pairs[v][2 * q + 1] = pair_bf16(weights[2], weights[3]);
        }
}

// The next three functions compute the sums of TILE_ROWS tokens, and with `is_double` those of the next TILE_ROWS too.
// Tiles 0 to 3 hold the sums, 4 and 5 the inputs, and 6 and 7 the weights.
ALWAYS_INLINE void load_sums(vfloat (*sums)[PANEL_VECTORS], bool is_double) {
    TILE_LOAD(0, &sums[0][0], sizeof *sums);
    TILE_LOAD(1, &sums[0][1], sizeof *sums);
    if (!is_double) return;
    TILE_LOAD(2, &sums[TILE_ROWS][0], sizeof *sums);
    TILE_LOAD(3, &sums[TILE_ROWS][1], sizeof *sums);
}

ALWAYS_INLINE void gemm_amx_block(const struct bf16_block *block, const char *inputs, size_t tile_stride,
                                  bool is_double) {
    TILE_STREAM(4, inputs, TILE_ROW_BYTES);
    TILE_LOAD(6, block->pairs[0], TILE_ROW_BYTES);
    TILE_DOT(0, 4, 6);
    TILE_LOAD(7, block->pairs[1], TILE_ROW_BYTES);
    TILE_DOT(1, 4, 7);
    if (!is_double) return;
    TILE_STREAM(5, inputs + tile_stride, TILE_ROW_BYTES);
    TILE_DOT(2, 5, 6);
    TILE_DOT(3, 5, 7);
}

ALWAYS_INLINE void store_sums(vfloat (*sums)[PANEL_VECTORS], bool is_double) {
    TILE_STORE(0, &sums[0][0], sizeof *sums);
    TILE_STORE(1, &sums[0][1], sizeof *sums);
    if (!is_double) return;
    TILE_STORE(2, &sums[TILE_ROWS][0], sizeof *sums);
    TILE_STORE(3, &sums[TILE_ROWS][1], sizeof *sums);
}
