// The float32 GEMM micro-kernel, for 16-bit weights and for both matmuls of flash attention.

#pragma once

#include "panel.h"

// The operands of sums += inputs × panel. Each row of the inputs has PANEL_ROWS sums.
struct float_gemm {
    const struct float_column *panel;
    int64_t columns;
    const void *const *inputs;
    int64_t first_column;  // Where in each input the panel's columns begin.
    float *sums;
    int64_t sums_stride;  // Floats from one input's sums to the next one's.
    bool starts_at_zero;  // Overwrite the sums instead of adding to them.
};

// Computes `count` rows of the inputs, from row `first`, with their sums in registers.
ALWAYS_INLINE void gemm_float_tile(const struct float_gemm *gemm, int64_t first, int count) {
    const float *inputs[FLOAT_TILE];
    vfloat sums[FLOAT_TILE][PANEL_VECTORS];
    float *results = gemm->sums + first * gemm->sums_stride;
    const int64_t stride = gemm->sums_stride;
    UNROLLED for (int t = 0; t < count; t++) {
        inputs[t] = (const float *)gemm->inputs[first + t] + gemm->first_column;
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
            sums[t][v] = gemm->starts_at_zero ? splat(0) : load(results + t * stride + v * LANES);
    }
    for (int64_t column = 0; column < gemm->columns; column++)
        UNROLLED for (int t = 0; t < count; t++)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                sums[t][v] = fmadd(gemm->panel[column].rows[v], splat(inputs[t][column]), sums[t][v]);
    UNROLLED for (int t = 0; t < count; t++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) store(results + t * stride + v * LANES, sums[t][v]);
}

// Computes that many rows of the inputs, in the widest tiles that fit.
static __attribute__((noinline)) void gemm_float(const struct float_gemm *gemm, int64_t inputs) {
    int64_t first = 0;
    for (; first + FLOAT_TILE <= inputs; first += FLOAT_TILE) gemm_float_tile(gemm, first, FLOAT_TILE);
    for (; first + 4 <= inputs; first += 4) gemm_float_tile(gemm, first, 4);
    switch (inputs - first) {
        case 3: gemm_float_tile(gemm, first, 3); break;
        case 2: gemm_float_tile(gemm, first, 2); break;
        case 1: gemm_float_tile(gemm, first, 1); break;
    }
}
