// The table of weight types that the matmul supports. Each pairs an unpacker with a GEMM micro-kernel.
//
// ../README.md has the steps for adding one.

#pragma once

#include "gemm_float.h"
#include "gemm_quant.h"
#include "quants/block256.h"
#include "quants/floats.h"
#ifdef __AMX_BF16__
#include "gemm_amx.h"
#endif

enum {
#ifdef __AMX_BF16__
    MAX_GROUP_TOKENS = 256,  // Tokens that share one unpacking of a panel.
#else
    MAX_GROUP_TOKENS = 128,
#endif
    FLOAT_COLUMNS = 64,      // Columns of 16-bit weights that are unpacked at once.
};

// The operands and the result of one GEMM: a panel of weights times a group of tokens.
struct panel_task {
    vfloat sums[MAX_GROUP_TOKENS][PANEL_VECTORS];
    union {
        struct quant_block blocks[SUB_BLOCKS];
        struct float_column columns[FLOAT_COLUMNS];
    } unpacked;
#ifdef __AMX_BF16__
    struct bf16_block dequantized[SUB_BLOCKS];
#endif
    const char *rows[PANEL_ROWS];
    const char *next_panel;  // To prefetch.
    size_t panel_bytes;
    int64_t width, tokens;                 // `width` is the length of a row: the GEMM's k.
    const void *inputs[MAX_GROUP_TOKENS];  // Each token's floats, or its first `struct quant_inputs`.
    size_t input_stride;                   // Bytes from one `struct quant_inputs` of a token to its next.
};

// Returns how many of the remaining tokens the next tile takes. A tile loads each weight once for all its tokens,
// which is what makes a small batch cheap. Two tiles of four are faster than one of six and one of two.
static inline int64_t tile_size(int64_t remaining) {
    if (QUANT_TILE > 4 && (remaining == 4 || remaining == 5 || remaining == 8)) return 4;
    return remaining >= QUANT_TILE ? QUANT_TILE : min(remaining, 2);
}

// Unpacks the panel's super-block `index`, and returns how many blocks that is. The prefetches for one super-block of
// the next panel are spread over this and over the `tiles` that follow, which call `prefetcher` once for each block.
ALWAYS_INLINE int unpack_panel(struct quant_format format, quant_unpacker *unpack, struct panel_task *task,
                               int64_t index, int64_t tiles, struct prefetcher *prefetcher) {
    const size_t row_bytes = SUPER_BLOCK / format.block_size * format.block_bytes, bytes = PANEL_ROWS * row_bytes;
    const size_t prefetches = PANEL_VECTORS * ceil_div(row_bytes * PREFETCHES_PER_32, 32) + tiles * SUB_BLOCKS;
    uintptr_t upcoming = (uintptr_t)task->next_panel + index * bytes / STREAMS;
    *prefetcher = (struct prefetcher){upcoming, task->panel_bytes / STREAMS, ceil_div(bytes / STREAMS, prefetches)};
    int blocks = SUB_BLOCKS;
    if (format.block_size == BLOCK) blocks = min(blocks, task->width / BLOCK - index * SUB_BLOCKS);
    for (int v = 0; v < PANEL_VECTORS; v++) {
        struct reader reader = {task->rows + v * LANES, index * row_bytes, prefetcher};
        for (int b = 0; b < blocks; b += format.block_size / BLOCK, reader.offset += format.block_bytes)
            unpack(reader, task->unpacked.blocks + b, v);
    }
    return blocks;
}

// Multiplies a quantized panel by the task's tokens: unpacks SUPER_BLOCK columns, runs every tile on them, and repeats.
ALWAYS_INLINE void gemm_quant_panel(struct quant_format format, quant_unpacker *unpack, struct panel_task *task) {
    const int64_t tokens = task->tokens, width = task->width, tiles = ceil_div(tokens, QUANT_TILE);
    const struct quant_block *panel = task->unpacked.blocks;
    for (int64_t index = 0; index * SUPER_BLOCK < width; index++) {
        struct prefetcher prefetcher;
        int blocks = unpack_panel(format, unpack, task, index, tiles, &prefetcher);
        for (int64_t t = 0, count; t < tokens; t += count) {
            count = tile_size(tokens - t);
            struct quant_gemm gemm = {panel, blocks, task->inputs + t, index * task->input_stride, task->sums + t};
            if (count == QUANT_TILE) gemm_quant_tile(format, gemm, QUANT_TILE, &prefetcher);
            else if (QUANT_TILE > 4 && count == 4) gemm_quant_tile(format, gemm, 4, &prefetcher);
            else if (count == 2) gemm_quant_tile(format, gemm, 2, &prefetcher);
            else gemm_quant_tile(format, gemm, 1, &prefetcher);
        }
    }
}

#ifdef __AMX_BF16__
// As `gemm_quant_panel`, in bfloat16 on AMX's tiles. A last tile with too few tokens computes sums that nobody reads.
ALWAYS_INLINE void gemm_amx_panel(struct quant_format format, quant_unpacker *unpack, struct panel_task *task) {
    const int64_t tokens = task->tokens, width = task->width, rounds = ceil_div(tokens, 2 * TILE_ROWS);
    const size_t tile_stride = width / BLOCK * TILE_BYTES;
    for (int64_t index = 0; index * SUPER_BLOCK < width; index++) {
        struct prefetcher prefetcher;
        // Dequantizing takes about as long as one more round. Interleaving it with the rounds gains nothing.
        int blocks = unpack_panel(format, unpack, task, index, rounds + 1, &prefetcher);
        for (int b = 0; b < blocks; b++) {
            prefetch(&prefetcher);
            dequantize_block(format, task->unpacked.blocks + b, task->dequantized + b);
        }
        for (int64_t t = 0; t < tokens; t += 2 * TILE_ROWS) {
            const char *inputs = (const char *)task->inputs[t] + index * SUB_BLOCKS * TILE_BYTES;
            bool is_double = tokens - t > TILE_ROWS;
            load_sums(task->sums + t, is_double);
            for (int b = 0; b < blocks; b++) {
                prefetch(&prefetcher);
                gemm_amx_block(task->dequantized + b, inputs + b * TILE_BYTES, tile_stride, is_double);
            }
            store_sums(task->sums + t, is_double);
        }
    }
}
#endif

// As `gemm_quant_panel`, for 16-bit weights.
ALWAYS_INLINE void gemm_float_panel(float_unpacker *unpack, struct panel_task *task) {
    struct prefetcher prefetcher = {(uintptr_t)task->next_panel, task->panel_bytes / STREAMS,
                                    32 * LANES / (STREAMS * PREFETCHES_PER_32)};
    struct float_column *panel = task->unpacked.columns;
    for (int64_t first = 0; first < task->width; first += FLOAT_COLUMNS) {
        int64_t columns = min(FLOAT_COLUMNS, task->width - first);
        for (int v = 0; v < PANEL_VECTORS; v++)
            for (int64_t column = 0; column < columns; column += FLOAT_BLOCK) {
                struct reader reader = {task->rows + v * LANES, (first + column) * sizeof(fp16_t), &prefetcher};
                unpack(reader, panel + column, v);
            }
        struct float_gemm gemm = {panel, columns, task->inputs, first, (float *)task->sums, PANEL_ROWS, false};
        gemm_float(&gemm, task->tokens);
    }
}

struct weight_type {
    void (*gemm_panel)(struct panel_task *task);
    bool is_quantized;
    struct quant_format format;  // Only `block_size` and `block_bytes` apply to 16-bit weights.
};

// X(name after GGML_TYPE_, unpacker, block_size, block_bytes, max_level, zero_point, has_minimums, has_scale_per_16).
// The last six are the fields of `struct quant_format`.
#define QUANTIZED_TYPES(X)                                                              \
    X(Q8_0, unpack_q8_0, BLOCK, 34, SIGNED_BYTES, SIGNED_ZERO_POINT, false, false)      \
    X(Q5_0, unpack_q5_0, BLOCK, 22, 31, 16, false, false)                               \
    X(Q4_0, unpack_q4_0, BLOCK, 18, 15, 8, false, false)                                \
    X(IQ4_NL, unpack_iq4_nl, BLOCK, 18, SIGNED_BYTES, SIGNED_ZERO_POINT, false, false)  \
    X(MXFP4, unpack_mxfp4, BLOCK, 17, 24, MXFP4_ZERO_POINT, false, false)               \
    X(Q6_K, unpack_q6_k, SUPER_BLOCK, 210, 63, 32, false, true)                         \
    X(Q5_K, unpack_q5_k, SUPER_BLOCK, 176, 31, 0, true, false)                          \
    X(Q4_K, unpack_q4_k, SUPER_BLOCK, 144, 15, 0, true, false)                          \
    X(IQ4_XS, unpack_iq4_xs, SUPER_BLOCK, 136, SIGNED_BYTES, SIGNED_ZERO_POINT, false, false)

#define DEFINE_GEMM(name, unpack, ...)                                            \
    static __attribute__((flatten)) void gemm_##name(struct panel_task *task) {   \
        gemm_quant_panel((struct quant_format){__VA_ARGS__}, unpack, task);       \
    }
QUANTIZED_TYPES(DEFINE_GEMM)

#ifdef __AMX_BF16__
#define DEFINE_AMX_GEMM(name, unpack, ...)                                            \
    static __attribute__((flatten)) void gemm_amx_##name(struct panel_task *task) {   \
        gemm_amx_panel((struct quant_format){__VA_ARGS__}, unpack, task);             \
    }
QUANTIZED_TYPES(DEFINE_AMX_GEMM)

#define AMX_ENTRY(name, ...) [GGML_TYPE_##name] = gemm_amx_##name,
static void (*const AMX_GEMMS[GGML_TYPE_COUNT])(struct panel_task *task) = {QUANTIZED_TYPES(AMX_ENTRY)};
#endif

static __attribute__((flatten)) void gemm_F16(struct panel_task *task) { gemm_float_panel(unpack_f16, task); }
static __attribute__((flatten)) void gemm_BF16(struct panel_task *task) { gemm_float_panel(unpack_bf16, task); }

#define TABLE_ENTRY(name, unpack, ...) [GGML_TYPE_##name] = {gemm_##name, true, {__VA_ARGS__}},
static const struct weight_type WEIGHT_TYPES[GGML_TYPE_COUNT] = {
    [GGML_TYPE_F16] = {gemm_F16, false, {.block_size = FLOAT_BLOCK, .block_bytes = sizeof(fp16_t)}},
    [GGML_TYPE_BF16] = {gemm_BF16, false, {.block_size = FLOAT_BLOCK, .block_bytes = sizeof(fp16_t)}},
    QUANTIZED_TYPES(TABLE_ENTRY)
};
