// What the kernels share.

#pragma once

#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "ggml.h"

#ifdef __clang__  // Given a number, it unrolls before inlining has made the count a constant.
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
// Compiled anew for each constant count that it is called with, so that its arrays become registers.
#define SPECIALIZED static inline __attribute__((always_inline))

enum {
    CACHE_LINE = 64,
    BLOCK = 32,  // Q8_0 weights that share a scale. A float16 scale and that many bytes make a block.
    BLOCK_BYTES = 2 + BLOCK,
};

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

// Each defines the same names, and is all that knows its instructions.
#ifdef __AVX512VNNI__
#include "avx512.h"
#else
#include "avx2.h"
#endif
