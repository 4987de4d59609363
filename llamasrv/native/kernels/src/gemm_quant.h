// The int8 GEMM micro-kernel for quantized weights, and the quantization of its inputs (the activations).

#pragma once

#include "panel.h"

enum { SUB_BLOCKS = SUPER_BLOCK / BLOCK };

// Describes a quantized weight type. `struct quant_block` has the formula that dequantizes a weight.
struct quant_format {
    int block_size;         // Weights in ggml's block: BLOCK or SUPER_BLOCK. As in ggml, as many inputs share a scale.
    int block_bytes;        // The size of that block.
    int max_level;          // A bound on the levels, up to 127, or SIGNED_BYTES. See `dot_quads` in isa/avx2.h.
    int zero_point;         // The level that stands for 0. With SIGNED_BYTES it is SIGNED_ZERO_POINT.
    bool has_minimums;      // Each BLOCK weights have a minimum to subtract. Only for SUPER_BLOCK types.
    bool has_scale_per_16;  // Each 16 weights have a scale, instead of each BLOCK. Not together with minimums.
};

// Up to SUPER_BLOCK inputs of one token, as signed bytes.
struct quant_inputs {
    _Alignas(CACHE_LINE) int32_t quads[SUB_BLOCKS][QUADS];
    int32_t offsets[SUB_BLOCKS][2];  // -zero_point × the sum of the inputs, which each dot product starts from.
    float scales[SUB_BLOCKS];        // Only the first is set where a super-block shares one.
    float negated_sums[SUB_BLOCKS];  // Minus the sum of each block's bytes, which multiplies the weights' minimum.
};

// Quantizes `blocks` × BLOCK values to int8, scaled by their absolute maximum as in ggml's Q8_0 and Q8_K.
static void quantize_inputs(const struct quant_format *format, const float *values, int blocks,
                            struct quant_inputs *quantized) {
    const int blocks_per_scale = format->block_size / BLOCK;
    for (int first = 0; first < blocks; first += blocks_per_scale) {
        vfloat magnitudes = splat(0);
        for (int i = 0; i < format->block_size; i += LANES)
            magnitudes = vmax(magnitudes, vabs(load(values + first * BLOCK + i)));
        float amax = reduce_max(magnitudes);
        float inverse_scale = amax > 1e-30f ? 127 / amax : 0;  // The quotient must stay finite.
        quantized->scales[first] = amax / 127;
        for (int b = first; b < first + blocks_per_scale; b++) {
            vint levels[BLOCK / LANES];
            UNROLLED for (int i = 0; i < BLOCK / LANES; i++)
                levels[i] = round_to_ints(load(values + b * BLOCK + i * LANES) * inverse_scale);
            pack_block(levels, quantized->quads[b]);
            int32_t low = sum_16_bytes(quantized->quads[b]), high = sum_16_bytes(quantized->quads[b] + 4);
            quantized->offsets[b][0] = -format->zero_point * (format->has_scale_per_16 ? low : low + high);
            quantized->offsets[b][1] = -format->zero_point * high;
            quantized->negated_sums[b] = -(low + high);
        }
    }
}

// Multiplies one block of a panel by block `b` of each token's inputs, and adds the results to `sums`.
ALWAYS_INLINE void gemm_quant_block(struct quant_format format, const struct quant_block *block, int b,
                                    const struct quant_inputs *const *inputs, int count,
                                    vfloat (*sums)[PANEL_VECTORS]) {
    const int parts = format.has_scale_per_16 ? 2 : 1, quads = QUADS / parts;
    UNROLLED for (int part = 0; part < parts; part++) {
        const int32_t *input_quads[QUANT_TILE];
        vint dots[QUANT_TILE][PANEL_VECTORS];
        UNROLLED for (int t = 0; t < count; t++) {
            input_quads[t] = inputs[t]->quads[b] + part * quads;
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                dots[t][v] = initial_dots(format.zero_point != 0, &inputs[t]->offsets[b][part]);
        }
        dot_quads(block->quads + part * quads, input_quads, quads, count, format.max_level, dots);
        UNROLLED for (int t = 0; t < count; t++)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                vfloat scale = block->scales[part][v];
                if (format.block_size == BLOCK) scale *= inputs[t]->scales[b];
                sums[t][v] = fmadd(to_floats(dots[t][v]), scale, sums[t][v]);
                if (format.has_minimums)
                    sums[t][v] = fmadd(block->minimums[v], splat(inputs[t]->negated_sums[b]), sums[t][v]);
            }
    }
}

// The operands of totals += inputs × panel, for up to SUB_BLOCKS blocks of the panel.
struct quant_gemm {
    const struct quant_block *panel;
    int blocks;
    const void *const *inputs;
    size_t input_offset;  // Bytes from each token's pointer to its `struct quant_inputs` for these blocks.
    vfloat (*totals)[PANEL_VECTORS];
};

// Computes a tile of `count` tokens, with their sums in registers.
ALWAYS_INLINE void gemm_quant_tile(struct quant_format format, struct quant_gemm gemm, int count,
                                   struct prefetcher *prefetcher) {
    const struct quant_inputs *inputs[QUANT_TILE];
    vfloat sums[QUANT_TILE][PANEL_VECTORS];
    UNROLLED for (int t = 0; t < count; t++) {
        inputs[t] = (const void *)((const char *)gemm.inputs[t] + gemm.input_offset);
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[t][v] = splat(0);
    }
    for (int b = 0; b < gemm.blocks; b++) {
        prefetch(prefetcher);
        gemm_quant_block(format, gemm.panel + b, b, inputs, count, sums);
    }
    UNROLLED for (int t = 0; t < count; t++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
            if (format.block_size == BLOCK) gemm.totals[t][v] += sums[t][v];
            else gemm.totals[t][v] = fmadd(sums[t][v], splat(inputs[t]->scales[0]), gemm.totals[t][v]);
}
