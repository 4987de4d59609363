// Macros, constants and tensor accessors that all kernels use.

#pragma once

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ggml.h"

// Unrolls the loop that follows. Given a count, Clang would unroll before inlining has made the bound a constant.
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
// Such a function is specialized for its constant arguments at each call, so that its arrays can live in registers.
#define ALWAYS_INLINE static inline __attribute__((always_inline))

enum {
    CACHE_LINE = 64,
    BLOCK = 32,         // Weights in a block of Q8_0 and its relatives, or in a sub-block of a K-quant.
    SUPER_BLOCK = 256,  // Weights in a block of a K-quant.
    QUADS = BLOCK / 4,  // A quad is four bytes, which is what a dot-product instruction takes for each lane.
    PANEL_VECTORS = 2,  // The height of a panel (panel.h), in vectors. They share each broadcast of an input.
    SIGNED_BYTES = 255,  // The `max_level` of types whose quantized values need all eight bits.
};

typedef uint16_t __attribute__((may_alias)) fp16_t;

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

static inline int64_t row_count(const struct ggml_tensor *tensor) {
    return tensor->ne[1] * tensor->ne[2] * tensor->ne[3];
}

static inline int64_t element_count(const struct ggml_tensor *tensor) { return tensor->ne[0] * row_count(tensor); }

static inline void *row_at(const struct ggml_tensor *tensor, int64_t i1, int64_t i2, int64_t i3) {
    return (char *)tensor->data + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3];
}

// Returns a row by its index among all of the tensor's rows.
static inline void *flat_row(const struct ggml_tensor *tensor, int64_t index) {
    const int64_t *ne = tensor->ne;
    return row_at(tensor, index % ne[1], index / ne[1] % ne[2], index / (ne[1] * ne[2]));
}

// Returns whether the tensor has this type, with the elements of each row next to each other.
static inline bool has_rows_of(const struct ggml_tensor *tensor, enum ggml_type type, size_t element_bytes) {
    return tensor && tensor->type == type && tensor->nb[0] == element_bytes && !tensor->extra;
}

static inline bool has_float_rows(const struct ggml_tensor *tensor) {
    return has_rows_of(tensor, GGML_TYPE_F32, sizeof(float));
}

static inline bool is_contiguous(const struct ggml_tensor *tensor) {
    for (int i = 1; i < GGML_MAX_DIMS; i++)
        if (tensor->nb[i] != tensor->nb[i - 1] * tensor->ne[i - 1]) return false;
    return true;
}

// Returns whether the node sets only the `op_params` whose bits are in `params`, and has no sources past `sources`.
// So a parameter or source that a later ggml adds makes a kernel decline the node.
static inline bool uses_only(const struct ggml_tensor *node, unsigned params, int sources) {
    for (size_t i = 0; i < GGML_MAX_OP_PARAMS / sizeof(int32_t); i++)
        if (node->op_params[i] && !(params >> i & 1)) return false;
    for (int i = sources; i < GGML_MAX_SRC; i++)
        if (node->src[i]) return false;
    return !(node->flags & ~(GGML_TENSOR_FLAG_INPUT | GGML_TENSOR_FLAG_OUTPUT | GGML_TENSOR_FLAG_COMPUTE));
}

// Returns whether a node that asks for this precision may be computed in float32.
static inline bool allows_float32(int32_t precision) {
    return precision == GGML_PREC_UNDEFINED || precision == GGML_PREC_F32 || precision == GGML_PREC_BF16 ||
           precision == GGML_PREC_F16;
}
