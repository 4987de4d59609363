// AVX-512 with VNNI. simd.h says what each name does.

#include <immintrin.h>

enum { LANES = 16, QUANT_TILE = 6, DIRECT_TILE = 6, FLOAT_TILE = 8, SIGNED_ZERO_POINT = 128 };

typedef float vfloat __attribute__((vector_size(64)));
typedef int32_t vint __attribute__((vector_size(64)));
typedef uint32_t vuint __attribute__((vector_size(64)));

static inline vfloat fmadd(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
static inline vfloat vmax(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
static inline float reduce_max(vfloat values) { return _mm512_reduce_max_ps(values); }
static inline float reduce_sum(vfloat values) { return _mm512_reduce_add_ps(values); }
static inline vint round_to_ints(vfloat values) { return (vint)_mm512_cvtps_epi32(values); }
static inline vfloat load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

static inline vfloat load_i8(const void *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
}

static inline void split_f16(vuint pairs, vfloat *low, vfloat *high) {
    static const uint16_t order[] = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                     1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    __m512i sorted = _mm512_permutexvar_epi16(_mm512_loadu_si512(order), (__m512i)pairs);
    *low = _mm512_cvtph_ps(_mm512_castsi512_si256(sorted));
    *high = _mm512_cvtph_ps(_mm512_extracti64x4_epi64(sorted, 1));
}

static inline void pack_block(const vint *values, void *bytes) {
    UNROLLED for (int i = 0; i < 2; i++)
        _mm_storeu_si128((__m128i *)bytes + i, _mm512_cvtsepi32_epi8((__m512i)values[i]));
}

static inline vuint lookup_bytes(const uint8_t *table, vuint indices) {
    return (vuint)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)indices);
}

// Transposes the 4 × 4 32-bit values in each 128 bits.
static inline void transpose_4x4(const __m512i *rows, vuint *columns) {
    __m512i a = _mm512_unpacklo_epi32(rows[0], rows[1]), b = _mm512_unpacklo_epi32(rows[2], rows[3]);
    __m512i c = _mm512_unpackhi_epi32(rows[0], rows[1]), d = _mm512_unpackhi_epi32(rows[2], rows[3]);
    columns[0] = (vuint)_mm512_unpacklo_epi64(a, b);
    columns[1] = (vuint)_mm512_unpackhi_epi64(a, b);
    columns[2] = (vuint)_mm512_unpacklo_epi64(c, d);
    columns[3] = (vuint)_mm512_unpackhi_epi64(c, d);
}

ALWAYS_INLINE void transpose_16(const char *const *rows, size_t offset, vuint *quads) {
    __m512i loaded[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        loaded[i] = _mm512_castsi128_si512(_mm_loadu_si128((const void *)(rows[i] + offset)));
        loaded[i] = _mm512_inserti32x4(loaded[i], _mm_loadu_si128((const void *)(rows[i + 4] + offset)), 1);
        loaded[i] = _mm512_inserti32x4(loaded[i], _mm_loadu_si128((const void *)(rows[i + 8] + offset)), 2);
        loaded[i] = _mm512_inserti32x4(loaded[i], _mm_loadu_si128((const void *)(rows[i + 12] + offset)), 3);
    }
    transpose_4x4(loaded, quads);
}

ALWAYS_INLINE void transpose_32(const char *const *rows, size_t offset, vuint *quads) {
    vuint halves[2][4];
    UNROLLED for (int half = 0; half < 2; half++, rows += 8) {
        __m512i loaded[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            loaded[i] = _mm512_castsi256_si512(_mm256_loadu_si256((const void *)(rows[i] + offset)));
            loaded[i] = _mm512_inserti64x4(loaded[i], _mm256_loadu_si256((const void *)(rows[i + 4] + offset)), 1);
        }
        transpose_4x4(loaded, halves[half]);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        __m512i first = (__m512i)halves[0][i], second = (__m512i)halves[1][i];
        quads[i] = (vuint)_mm512_shuffle_i32x4(first, second, _MM_SHUFFLE(2, 0, 2, 0));
        quads[i + 4] = (vuint)_mm512_shuffle_i32x4(first, second, _MM_SHUFFLE(3, 1, 3, 1));
    }
}

// In assembly, as a compiler would make one vector and copy it, and on Ice Lake a copy competes with the dot products.
ALWAYS_INLINE vint initial_dots(bool has_offset, const int32_t *offset) {
    vint dots;
    if (has_offset) __asm__ volatile("vpbroadcastd %1, %0" : "=v"(dots) : "m"(*offset));
    else __asm__ volatile("vpxord %0, %0, %0" : "=v"(dots));
    return dots;
}

ALWAYS_INLINE void dot_quads(const vuint *const *weights, int vectors, const int32_t *const *inputs, int tokens,
                             int quads, int max_level, vint (*dots)[PANEL_VECTORS]) {
    UNROLLED for (int q = 0; q < quads; q++)
        UNROLLED for (int t = 0; t < tokens; t++) {
            // With the intrinsic, GCC 12 copies the sum to another register and back.
            if (vectors == 1)
                __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(dots[t][0]) : "v"(weights[0][q]), "m"(inputs[t][q]));
            else
                UNROLLED for (int v = 0; v < vectors; v++)
                    __asm__("vpdpbusd %2, %1, %0"
                            : "+v"(dots[t][v])
                            : "v"(weights[v][q]), "v"(_mm512_set1_epi32(inputs[t][q])));
        }
}

// Each permutation looks in 64 entries, and the index's higher bits choose among their results.
ALWAYS_INLINE vuint lookup_pairs(const uint16_t *table, int entries, vuint indices) {
    __m512i found[16];
    const int n_vectors = entries / 64;
    UNROLLED for (int i = 0; i < n_vectors; i++)
        found[i] = _mm512_permutex2var_epi16(_mm512_loadu_si512(table + 64 * i), (__m512i)indices,
                                             _mm512_loadu_si512(table + 64 * i + 32));
    UNROLLED for (int bit = 0; bit < 4; bit++) {
        const __mmask32 is_set = _mm512_test_epi16_mask((__m512i)indices, _mm512_set1_epi16(64 << bit));
        const int n_left = n_vectors >> (bit + 1);
        UNROLLED for (int i = 0; i < n_left; i++)
            found[i] = _mm512_mask_blend_epi16(is_set, found[2 * i], found[2 * i + 1]);
    }
    return (vuint)found[0];
}

#include "x86.h"
