// What the matmul driver and the code for one weight type know of each other.

#pragma once

#include "gemm_quant.h"
#ifdef __AMX_BF16__
#include "gemm_amx.h"
#endif

enum {
#ifdef __AMX_BF16__
    MAX_GROUP_TOKENS = 256,  // Tokens that share one unpacking of a panel.
#else
    MAX_GROUP_TOKENS = 128,
#endif
    FLOAT_COLUMNS = 64,      // Columns of floating-point weights that are unpacked at once.
};

// The operands and the result of one GEMM: a panel of weights times a group of tokens.
struct panel_task {
    vfloat sums[MAX_GROUP_TOKENS][PANEL_VECTORS];
    union {
        struct quant_block blocks[SUB_BLOCKS][PANEL_VECTORS];
        struct float_column columns[FLOAT_COLUMNS];
    } unpacked;
#ifdef __AMX_BF16__
    struct bf16_block dequantized[SUB_BLOCKS];
#endif
    const char *first_rows[PANEL_VECTORS];
    size_t row_stride;
    const char *next_panel;  // To prefetch.
    size_t panel_bytes;
    int64_t width, tokens;                 // `width` is the length of a row: the GEMM's k.
    const void *inputs[MAX_GROUP_TOKENS];  // Each token's floats, or its first `struct quant_inputs`.
    size_t input_stride;                   // Bytes from one `struct quant_inputs` of a token to its next.
};

// What the library that `gemm_panel.c` becomes for one type gives.
struct weight_type {
    void (*gemm_panel)(struct panel_task *task);
    void (*gemm_amx_panel)(struct panel_task *task);  // Only for quantized types, in the AMX build.
    bool is_quantized;
    struct quant_format format;  // Only `block_size` and `block_bytes` apply to floating-point weights.
    uint16_t *codebook;          // To be filled before use, in the types that have one.
};
