// The small operations between two matmuls: additions, products, scaling, the RMS norm and SwiGLU.
//
// A row of each result depends only on the same row of its sources. So a chain of such nodes is fused: one task takes a
// row through all of them while it is in the L1 cache. Every node's result is still written, for whatever reads it.

#pragma once

#include "simd.h"

enum { MAX_CHAIN = 16 };

struct row_chain {
    const struct ggml_tensor *nodes[MAX_CHAIN];
    int length;
};

// Returns whether the node is on the allow-list of operations, shapes and parameters.
static bool is_row_op(const struct ggml_tensor *node) {
    const struct ggml_tensor *a = node->src[0], *b = node->src[1];
    if (!has_float_rows(node) || !has_float_rows(a) || node->ne[0] % LANES) return false;
    switch (node->op) {
        case GGML_OP_ADD:
        case GGML_OP_MUL: return uses_only(node, 0, 2) && has_float_rows(b) && (b->ne[0] == a->ne[0] || b->ne[0] == 1);
        case GGML_OP_SCALE: return uses_only(node, 3, 1);
        case GGML_OP_RMS_NORM: return uses_only(node, 1, 1);
        case GGML_OP_GLU:
            return uses_only(node, 3, 2) && node->op_params[0] == GGML_GLU_OP_SWIGLU && (!b || has_float_rows(b));
        default: return false;
    }
}

static inline uintptr_t end_of(const struct ggml_tensor *tensor) {
    const int64_t *ne = tensor->ne;
    return (uintptr_t)row_at(tensor, ne[1] - 1, ne[2] - 1, ne[3] - 1) + ne[0] * sizeof(float);
}

// Returns whether no row of `a` shares memory with a row of `b` that has another index. ggml reuses the memory of dead
// tensors, so tensors that have nothing to do with each other may overlap.
static bool keep_to_their_rows(const struct ggml_tensor *a, const struct ggml_tensor *b) {
    if (!a || !b || end_of(a) <= (uintptr_t)b->data || end_of(b) <= (uintptr_t)a->data) return true;
    return a->data == b->data && a->ne[0] == b->ne[0] && row_count(a) == row_count(b) && is_contiguous(a) &&
           is_contiguous(b);
}

// Returns whether a task may read its row of `source` as soon as it has taken that row through the chain.
static bool chain_may_read(const struct row_chain *chain, const struct ggml_tensor *source) {
    for (int i = 0; i < chain->length; i++)
        if (!keep_to_their_rows(chain->nodes[i], source)) return false;
    return true;
}

// Appends a row operation to the chain if its rows can be computed independently there, and returns whether it did.
static bool extend_chain(struct row_chain *chain, const struct ggml_tensor *node) {
    const int64_t rows = row_count(node);
    if (chain->length == MAX_CHAIN || (chain->length && rows != row_count(chain->nodes[0]))) return false;
    if (rows > 1) {
        if (!chain_may_read(chain, node->src[0]) || !chain_may_read(chain, node->src[1])) return false;
        for (int i = 0; i < chain->length; i++) {
            const struct ggml_tensor *earlier = chain->nodes[i];
            if (!keep_to_their_rows(node, earlier) || !keep_to_their_rows(node, earlier->src[0]) ||
                !keep_to_their_rows(node, earlier->src[1]))
                return false;
        }
    }
    chain->nodes[chain->length++] = node;
    return true;
}

static inline vfloat silu(vfloat x) {
    const vfloat power = vexp(-vabs(x));
    const vint is_negative = x < 0;
    return x * (vfloat)((is_negative & (vint)power) | (~is_negative & (vint)splat(1))) / (1 + power);
}

static float mean_square(const float *values, int64_t width) {
    vfloat sum = splat(0);
    for (int64_t i = 0; i < width; i += LANES) sum = fmadd(load(values + i), load(values + i), sum);
    return reduce_sum(sum) / width;
}

static void compute_row(const struct ggml_tensor *node, int64_t row) {
    const struct ggml_tensor *second = node->src[1];
    const int64_t width = node->ne[0], *ne = node->ne;
    const int64_t i1 = row % ne[1], i2 = row / ne[1] % ne[2], i3 = row / (ne[1] * ne[2]);
    float *result = row_at(node, i1, i2, i3), params[2];
    const float *a = row_at(node->src[0], i1, i2, i3);
    const float *b = second ? row_at(second, i1 % second->ne[1], i2 % second->ne[2], i3 % second->ne[3]) : NULL;
    memcpy(params, node->op_params, sizeof params);
#define FOR_ROW(value) for (int64_t i = 0; i < width; i += LANES) store(result + i, value)
    if (node->op == GGML_OP_GLU) {
        // With one source, its row has the gates and then the values, or the reverse if the node says so.
        const bool is_swapped = !b && node->op_params[1];
        const float *gates = is_swapped ? a + width : a, *values = b ? b : is_swapped ? a : a + width;
        FOR_ROW(silu(load(gates + i)) * load(values + i));
    } else if (b && second->ne[0] == width) {
        if (node->op == GGML_OP_ADD) FOR_ROW(load(a + i) + load(b + i));
        else FOR_ROW(load(a + i) * load(b + i));
    } else {
        float factor = params[0], bias = params[1];
        if (node->op == GGML_OP_RMS_NORM) factor = 1 / sqrtf(mean_square(a, width) + params[0]);
        else if (node->op == GGML_OP_MUL) factor = *b;
        else if (node->op == GGML_OP_ADD) factor = 1, bias = *b;
        FOR_ROW(fmadd(load(a + i), splat(factor), splat(bias)));
    }
#undef FOR_ROW
}
