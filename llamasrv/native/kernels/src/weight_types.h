// The table of weight types that the matmul supports. ../README.md has the steps for adding one.

#pragma once

#include "quants/block256.h"
#include "quants/codebooks.h"
#include "quants/floats.h"

// X(name after GGML_TYPE_, unpacker, block_size, block_bytes, max_level, zero_point, has_minimums, has_scale_per_16).
// The last six are the fields of `struct quant_format`.
#define QUANTIZED_TYPES(X)                                                              \
    X(Q8_0, unpack_q8_0, BLOCK, 34, SIGNED_BYTES, SIGNED_ZERO_POINT, false, false)             \
    X(Q5_0, unpack_q5_0, BLOCK, 22, 31, 16, false, false)                                      \
    X(Q5_1, unpack_q5_1, BLOCK, 24, 31, 0, true, false)                                        \
    X(Q4_0, unpack_q4_0, BLOCK, 18, 15, 8, false, false)                                       \
    X(Q4_1, unpack_q4_1, BLOCK, 20, 15, 0, true, false)                                        \
    X(IQ4_NL, unpack_iq4_nl, BLOCK, 18, SIGNED_BYTES, SIGNED_ZERO_POINT, false, false)         \
    X(MXFP4, unpack_mxfp4, BLOCK, 17, 24, MXFP4_ZERO_POINT, false, false)                      \
    X(Q6_K, unpack_q6_k, SUPER_BLOCK, 210, 63, 32, false, true)                                \
    X(Q5_K, unpack_q5_k, SUPER_BLOCK, 176, 31, 0, true, false)                                 \
    X(Q4_K, unpack_q4_k, SUPER_BLOCK, 144, 15, 0, true, false)                                 \
    X(Q3_K, unpack_q3_k, SUPER_BLOCK, 110, 7, 4, false, true)                                  \
    X(Q2_K, unpack_q2_k, SUPER_BLOCK, 84, 3, 0, true, true)                                    \
    X(IQ4_XS, unpack_iq4_xs, SUPER_BLOCK, 136, SIGNED_BYTES, SIGNED_ZERO_POINT, false, false)  \
    X(IQ3_S, unpack_iq3_s, SUPER_BLOCK, 110, 31, 16, false, false)                             \
    X(IQ3_XXS, unpack_iq3_xxs, SUPER_BLOCK, 98, 126, 64, false, false)                         \
    X(IQ2_S, unpack_iq2_s, SUPER_BLOCK, 82, 107, 64, false, true)                              \
    X(IQ2_XS, unpack_iq2_xs, SUPER_BLOCK, 74, 107, 64, false, true)                            \
    X(IQ2_XXS, unpack_iq2_xxs, SUPER_BLOCK, 66, 107, 64, false, false)

// For these, `block_size` is the values that are unpacked at once, and `block_bytes` the size of one.
#define FLOAT_TYPES(X)                                                  \
    X(F32, unpack_f32, .block_size = FLOAT_BLOCK, .block_bytes = 4)     \
    X(F16, unpack_f16, .block_size = FLOAT_BLOCK, .block_bytes = 2)     \
    X(BF16, unpack_bf16, .block_size = FLOAT_BLOCK, .block_bytes = 2)
