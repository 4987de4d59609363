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
    bool has_minimums;      // With each scale comes a minimum to subtract.
    bool has_scale_per_16;  // Each 16 weights have a scale, instead of each BLOCK. Only for SUPER_BLOCK types.
};

// Returns the bytes of SUPER_BLOCK weights.
ALWAYS_INLINE int super_block_bytes(struct quant_format format) {
    return SUPER_BLOCK / format.block_size * format.block_bytes;
}

ALWAYS_INLINE int prefetches_per_block(struct quant_format format) {
    return prefetches_for(ceil_div(super_block_bytes(format), SUB_BLOCKS));
}

// Up to SUPER_BLOCK inputs of one token, as signed bytes.
struct quant_inputs {
    _Alignas(CACHE_LINE) int32_t quads[SUB_BLOCKS][QUADS];
    union {
        int32_t offsets[SUB_BLOCKS][2];  // -zero_point × the sum of the inputs, which each dot product starts from.
        float negated_half_sums[SUB_BLOCKS][2];  // For types with a minimum for each 16 weights.
    };
    float scales[SUB_BLOCKS];        // Only the first is set where a super-block shares one.
    float negated_sums[SUB_BLOCKS];  // Minus the sum of each block's inputs, which multiplies the weights' minimum.
};

// Returns a number for what a format needs in `offsets`, or 0 if it needs nothing there.
static inline int offsets_kind(const struct quant_format *format) {
    return 2 * format->zero_point + format->has_scale_per_16;
}

// Quantizes `blocks` × BLOCK values to int8, scaled by their absolute maximum as in ggml's Q8_0 and Q8_K.
static inline void quantize_inputs(const struct quant_format *format, const float *values, int blocks,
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
            if (format->has_minimums && format->has_scale_per_16)
                quantized->negated_half_sums[b][0] = -low, quantized->negated_half_sums[b][1] = -high;
            // A super-block's scale is applied later, to all its blocks at once.
            quantized->negated_sums[b] = -(low + high) * (format->block_size == BLOCK ? amax / 127 : 1);
        }
    }
}

// Some tokens' inputs for up to SUB_BLOCKS blocks, and their sums with `vectors` vectors of a panel. It is passed by
// value, so that the compiler sees its constants and keeps the two arrays in registers.
struct quant_tile {
    struct quant_format format;
    int tokens, vectors;
    const struct quant_inputs **inputs;
    vfloat (*sums)[PANEL_VECTORS];
};

// `offset` is the bytes from each token's pointer to its `struct quant_inputs` for these blocks.
ALWAYS_INLINE void start_tile(struct quant_tile tile, const void *const *inputs, size_t offset) {
    UNROLLED for (int t = 0; t < tile.tokens; t++) {
        tile.inputs[t] = (const void *)((const char *)inputs[t] + offset);
        UNROLLED for (int v = 0; v < tile.vectors; v++) tile.sums[t][v] = splat(0);
    }
}

// Multiplies one block of each vector by block `b` of each token's inputs, and adds the results to the sums.
ALWAYS_INLINE void multiply_block(struct quant_tile tile, const struct quant_block *blocks, int b) {
    const struct quant_format format = tile.format;
    const int parts = format.has_scale_per_16 ? 2 : 1, quads = QUADS / parts;
    const int tokens = tile.tokens, vectors = tile.vectors;
    UNROLLED for (int part = 0; part < parts; part++) {
        const int32_t *inputs[QUANT_TILE];
        const vuint *weights[PANEL_VECTORS];
        vint dots[QUANT_TILE][PANEL_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) weights[v] = blocks[v].quads + part * quads;
        UNROLLED for (int t = 0; t < tokens; t++) {
            inputs[t] = tile.inputs[t]->quads[b] + part * quads;
            UNROLLED for (int v = 0; v < vectors; v++)
                dots[t][v] = initial_dots(format.zero_point != 0, &tile.inputs[t]->offsets[b][part]);
        }
        dot_quads(weights, vectors, inputs, tokens, quads, format.max_level, dots);
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int v = 0; v < vectors; v++) {
                const struct quant_inputs *input = tile.inputs[t];
                vfloat scale = blocks[v].scales[part], *sum = &tile.sums[t][v];
                if (format.block_size == BLOCK) scale *= input->scales[b];
                *sum = fmadd(to_floats(dots[t][v]), scale, *sum);
                if (!format.has_minimums) continue;
                const float factor = parts == 2 ? input->negated_half_sums[b][part] : input->negated_sums[b];
                *sum = fmadd(blocks[v].minimums[part], splat(factor), *sum);
            }
    }
}

// Adds the sums to each token's totals, from vector `first` on.
ALWAYS_INLINE void finish_tile(struct quant_tile tile, vfloat (*totals)[PANEL_VECTORS], int first) {
    UNROLLED for (int t = 0; t < tile.tokens; t++)
        UNROLLED for (int v = 0; v < tile.vectors; v++) {
            vfloat *total = &totals[t][first + v];
            if (tile.format.block_size == BLOCK) *total += tile.sums[t][v];
            else *total = fmadd(tile.sums[t][v], splat(tile.inputs[t]->scales[0]), *total);
        }
}

// An unpacker reads one of ggml's blocks from each of LANES rows, and emits a block for each BLOCK weights, in order.
// They go here: the tile multiplies each straight from the registers, or if it has no tokens they are stored.
struct sink {
    struct quant_tile tile;
    struct quant_block (*stored)[PANEL_VECTORS];
    int v, first;  // The vector of the panel, and the number of the unpacker's first block.
    struct prefetcher *prefetcher;
};

// Hands over an unpacker's block number `b`.
ALWAYS_INLINE void emit(struct sink sink, int b, const struct quant_block *block) {
    prefetch(sink.prefetcher, prefetches_per_block(sink.tile.format));
    if (sink.tile.tokens) return multiply_block(sink.tile, block, sink.first + b);
    struct quant_block *stored = &sink.stored[sink.first + b][sink.v];
    UNROLLED for (int q = 0; q < QUADS; q++) stored->quads[q] = block->quads[q];
    UNROLLED for (int part = 0; part <= sink.tile.format.has_scale_per_16; part++) {
        stored->scales[part] = block->scales[part];
        if (sink.tile.format.has_minimums) stored->minimums[part] = block->minimums[part];
    }
}
