// AVX2. simd.h says what each name does.

#include <immintrin.h>

enum { LANES = 8, QUANT_TILE = 4, DIRECT_TILE = 1, FLOAT_TILE = 6, SIGNED_ZERO_POINT = 0 };

typedef float vfloat __attribute__((vector_size(32)));
typedef int32_t vint __attribute__((vector_size(32)));
typedef uint32_t vuint __attribute__((vector_size(32)));

static inline vfloat fmadd(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
static inline vfloat vmax(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
static inline vint round_to_ints(vfloat values) { return (vint)_mm256_cvtps_epi32(values); }
static inline vfloat load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

static inline float reduce_max(vfloat values) {
    values = vmax(values, _mm256_permute2f128_ps(values, values, 1));
    values = vmax(values, _mm256_permute_ps(values, _MM_SHUFFLE(1, 0, 3, 2)));
    return vmax(values, _mm256_movehdup_ps(values))[0];
}

static inline float reduce_sum(vfloat values) {
    values += _mm256_permute2f128_ps(values, values, 1);
    values += _mm256_permute_ps(values, _MM_SHUFFLE(1, 0, 3, 2));
    return values[0] + values[1];
}

static inline vfloat load_i8(const void *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
}

static inline void split_f16(vuint pairs, vfloat *low, vfloat *high) {
    __m256i order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    __m256i sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)pairs, order), _MM_SHUFFLE(3, 1, 2, 0));
    *low = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
    *high = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
}

static inline void pack_block(const vint *values, void *bytes) {
    __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]),
                                        _mm256_packs_epi32((__m256i)values[2], (__m256i)values[3]));
    _mm256_storeu_si256(bytes, _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

static inline vuint lookup_bytes(const uint8_t *table, vuint indices) {
    __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (vuint)_mm256_shuffle_epi8(entries, (__m256i)indices);
}

ALWAYS_INLINE void transpose_16(const char *const *rows, size_t offset, vuint *quads) {
    __m256i loaded[4];
    UNROLLED for (int i = 0; i < 4; i++)
        loaded[i] = _mm256_loadu2_m128i((const void *)(rows[i + 4] + offset), (const void *)(rows[i] + offset));
    __m256i a = _mm256_unpacklo_epi32(loaded[0], loaded[1]), b = _mm256_unpacklo_epi32(loaded[2], loaded[3]);
    __m256i c = _mm256_unpackhi_epi32(loaded[0], loaded[1]), d = _mm256_unpackhi_epi32(loaded[2], loaded[3]);
    quads[0] = (vuint)_mm256_unpacklo_epi64(a, b);
    quads[1] = (vuint)_mm256_unpackhi_epi64(a, b);
    quads[2] = (vuint)_mm256_unpacklo_epi64(c, d);
    quads[3] = (vuint)_mm256_unpackhi_epi64(c, d);
}

ALWAYS_INLINE void transpose_32(const char *const *rows, size_t offset, vuint *quads) {
    transpose_16(rows, offset, quads);
    transpose_16(rows, offset + 16, quads + 4);
}

ALWAYS_INLINE vint initial_dots(bool has_offset, const int32_t *offset) {
    return (vint){0} + (has_offset ? *offset : 0);
}

// `maddubs` multiplies unsigned by signed bytes, and adds pairs of them in 16 bits.
ALWAYS_INLINE __m256i multiply_pairs(vuint weights, __m256i inputs, int max_level) {
    if (max_level != SIGNED_BYTES) return _mm256_maddubs_epi16((__m256i)weights, inputs);
    return _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights), _mm256_sign_epi8(inputs, (__m256i)weights));
}

ALWAYS_INLINE void dot_quads(const vuint *const *weights, int vectors, const int32_t *const *inputs, int tokens,
                             int quads, int max_level, vint (*dots)[PANEL_VECTORS]) {
    // The smaller the weights, the more quads can be summed in 16 bits before the sum has to be widened.
    const int per_sum = max_level < 16 ? quads : max_level < 32 ? 4 : max_level < 64 ? 2 : 1;
    UNROLLED for (int first = 0; first < quads; first += per_sum) {
        __m256i sums[QUANT_TILE][PANEL_VECTORS];
        UNROLLED for (int q = 0; q < per_sum; q++)
            UNROLLED for (int t = 0; t < tokens; t++) {
                __m256i input = _mm256_set1_epi32(inputs[t][first + q]);
                UNROLLED for (int v = 0; v < vectors; v++) {
                    __m256i pairs = multiply_pairs(weights[v][first + q], input, max_level);
                    sums[t][v] = q ? _mm256_add_epi16(sums[t][v], pairs) : pairs;
                    // Without the empty asm statements the compiler defers the additions, and spills their operands.
                    __asm__("" : "+x"(sums[t][v]));
                    if (q + 1 < per_sum) continue;
                    dots[t][v] += (vint)_mm256_madd_epi16(sums[t][v], _mm256_set1_epi16(1));
                    __asm__("" : "+x"(dots[t][v]));
                }
            }
    }
}

// Each gather reads two bytes past its entries.
ALWAYS_INLINE vuint lookup_pairs(const uint16_t *table, int entries, vuint indices) {
    __m256i low = _mm256_i32gather_epi32((const int *)table, (__m256i)(indices & 0xFFFF), 2);
    __m256i high = _mm256_i32gather_epi32((const int *)table, (__m256i)(indices >> 16), 2);
    return (vuint)_mm256_blend_epi16(low, _mm256_slli_epi32(high, 16), 0xAA);
}

#include "x86.h"
