// What the kernels share.

#pragma once

#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "ggml.h"

#define UNROLLED _Pragma("GCC unroll 16")
// Compiled anew for each constant count that it is called with, so that its arrays become registers.
#define SPECIALIZED static inline __attribute__((always_inline))

enum { LANES = 16, CACHE_LINE = 64 };

typedef uint16_t __attribute__((may_alias)) half_t;

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline void *element(const struct ggml_tensor *tensor, int64_t i1, int64_t i2, int64_t i3) {
    return (char *)tensor->data + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3];
}

static inline void prefetch(const char *bytes, size_t count) {
    UNROLLED for (size_t line = 0; line < count; line += CACHE_LINE) _mm_prefetch(bytes + line, _MM_HINT_T1);
}

static inline bool is_packed(const struct ggml_tensor *tensor, int64_t block, size_t bytes) {
    const int64_t *ne = tensor->ne;
    const size_t *nb = tensor->nb;
    return nb[0] == bytes && nb[1] == ne[0] / block * bytes && nb[2] == ne[1] * nb[1] && nb[3] == ne[2] * nb[2];
}
