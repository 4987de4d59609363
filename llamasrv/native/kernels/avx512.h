// The kernels' steps in AVX-512 with VNNI, where a token adds only 11 instructions for 512 products.

enum { LANES = 16, REGISTERS = 32, ABREAST = 4 };

typedef __m512 floats;
typedef int32_t ints __attribute__((vector_size(64)));

static const ints COUNTING = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

static inline floats load(const float *from) { return _mm512_loadu_ps(from); }
static inline void store(float *to, floats values) { _mm512_storeu_ps(to, values); }
static inline floats splat(float value) { return _mm512_set1_ps(value); }
static inline floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
static inline float largest_of(floats values) { return _mm512_reduce_max_ps(values); }
static inline float sum_of(floats values) { return _mm512_reduce_add_ps(values); }

// Lanes from `count` on are 0.
static inline floats load_first(const float *from, int count) { return _mm512_maskz_loadu_ps((1 << count) - 1, from); }

static inline floats widen(const char *halves, int64_t index) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)((const half_t *)halves + index)));
}

// For x ≤ 0, to about 2e-7: a power of two, times a Taylor series for what is left.
static inline floats exponential(floats x) {
    __mmask16 counts = _mm512_cmp_ps_mask(x, _mm512_set1_ps(-80), _CMP_NLT_UQ);  // Denormals would be slow.
    __m512 power = _mm512_roundscale_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT), rest = x - power * 0.693147181f;
    __m512 series = _mm512_set1_ps(1.0f / 720);
    static const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    UNROLLED for (int i = 0; i < 6; i++) series = _mm512_fmadd_ps(series, rest, _mm512_set1_ps(terms[i]));
    return _mm512_maskz_scalef_ps(counts, series, power);
}

// Lane i of the result is the sum of the lanes of parts[i].
static inline floats sum_each(floats parts[LANES]) {
    UNROLLED for (int i = 0; i < 8; i++)
        parts[i] = _mm512_unpacklo_ps(parts[2 * i], parts[2 * i + 1]) +
                   _mm512_unpackhi_ps(parts[2 * i], parts[2 * i + 1]);
    UNROLLED for (int i = 0; i < 4; i++)
        parts[i] = _mm512_shuffle_ps(parts[2 * i], parts[2 * i + 1], _MM_SHUFFLE(1, 0, 1, 0)) +
                   _mm512_shuffle_ps(parts[2 * i], parts[2 * i + 1], _MM_SHUFFLE(3, 2, 3, 2));
    UNROLLED for (int left = 2; left; left /= 2)
        UNROLLED for (int i = 0; i < left; i++)
            parts[i] = _mm512_shuffle_f32x4(parts[2 * i], parts[2 * i + 1], _MM_SHUFFLE(2, 0, 2, 0)) +
                       _mm512_shuffle_f32x4(parts[2 * i], parts[2 * i + 1], _MM_SHUFFLE(3, 1, 3, 1));
    return parts[0];
}

// Packs the lanes whose bias is not -inf to the front, and returns their number. It writes whole vectors.
static inline int keep_seen(floats biases, ints cells, float *kept_biases, int32_t *kept_cells) {
    __mmask16 seen = _mm512_cmpneq_ps_mask(biases, splat(-INFINITY));
    _mm512_storeu_si512(kept_cells, _mm512_maskz_compress_epi32(seen, (__m512i)cells));
    store(kept_biases, _mm512_maskz_compress_ps(seen, biases));
    return __builtin_popcount(seen);
}

struct input_block {
    int32_t quads[BLOCK / 4];
    int32_t offset;  // VNNI needs unsigned weights. This takes back the 128 that is added to each.
    float scale;
};

// As ggml rounds them, so that the products are the same integers.
static inline void quantize(const float *values, struct input_block *block) {
    __m512 low = _mm512_loadu_ps(values), high = _mm512_loadu_ps(values + LANES);
    float largest = _mm512_reduce_max_ps(_mm512_max_ps(_mm512_abs_ps(low), _mm512_abs_ps(high)));
    __m512 factor = _mm512_set1_ps(largest ? 127 / largest : 0);
    __m512i first = _mm512_cvtps_epi32(low * factor), second = _mm512_cvtps_epi32(high * factor);
    _mm_storeu_si128((__m128i *)block->quads, _mm512_cvtsepi32_epi8(first));
    _mm_storeu_si128((__m128i *)block->quads + 1, _mm512_cvtsepi32_epi8(second));
    block->offset = -128 * _mm512_reduce_add_epi32(_mm512_add_epi32(first, second));
    block->scale = _cvtsh_ss(_cvtss_sh(largest / 127, _MM_FROUND_TO_NEAREST_INT));
}

// One block of each of 16 rows. Lane r of quads[q] holds bytes 4q to 4q + 3 of row r.
struct weight_block {
    __m512i quads[8];
    __m512 scales;
};

static inline __m512i two_rows(const char *block, size_t apart) {
    __m512i low = _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)(block + 2)));
    __m512i both = _mm512_inserti64x4(low, _mm256_loadu_si256((const __m256i *)(block + 2 + apart)), 1);
    return _mm512_xor_si512(both, _mm512_set1_epi8(-128));
}

static inline __m128i two_scales(const char *block, size_t apart) {
    __m128i low = _mm_loadu_si128((const __m128i *)block), high = _mm_loadu_si128((const __m128i *)(block + apart));
    return _mm_unpacklo_epi16(low, high);
}

static inline struct weight_block transpose(const char *block, size_t stride) {
    __m512i fours[2][4];
    __m128i scales[2];
    UNROLLED for (int half = 0; half < 2; half++) {
        __m512i rows[4];
        __m128i pairs[4];
        UNROLLED for (int i = 0; i < 4; i++, block += stride) {
            __asm__("" : "+r"(block));  // Or the compiler keeps 16 pointers, and spills most of them.
            rows[i] = two_rows(block, 4 * stride);
            pairs[i] = two_scales(block, 4 * stride);
        }
        block += 4 * stride;
        __m512i a = _mm512_unpacklo_epi32(rows[0], rows[1]), b = _mm512_unpacklo_epi32(rows[2], rows[3]);
        __m512i c = _mm512_unpackhi_epi32(rows[0], rows[1]), d = _mm512_unpackhi_epi32(rows[2], rows[3]);
        fours[half][0] = _mm512_unpacklo_epi64(a, b);
        fours[half][1] = _mm512_unpackhi_epi64(a, b);
        fours[half][2] = _mm512_unpacklo_epi64(c, d);
        fours[half][3] = _mm512_unpackhi_epi64(c, d);
        __m128i even = _mm_unpacklo_epi16(pairs[0], pairs[2]), odd = _mm_unpacklo_epi16(pairs[1], pairs[3]);
        scales[half] = _mm_unpacklo_epi16(even, odd);
    }
    struct weight_block turned = {.scales = _mm512_cvtph_ps(_mm256_set_m128i(scales[1], scales[0]))};
    UNROLLED for (int i = 0; i < 4; i++) {
        turned.quads[i] = _mm512_shuffle_i32x4(fours[0][i], fours[1][i], _MM_SHUFFLE(2, 0, 2, 0));
        turned.quads[i + 4] = _mm512_shuffle_i32x4(fours[0][i], fours[1][i], _MM_SHUFFLE(3, 1, 3, 1));
    }
    return turned;
}

// A token's steps each wait for the last, so several tokens go side by side.
SPECIALIZED void accumulate(const struct weight_block *weights, const struct input_block *input, int count,
                            __m512 *sums) {
    __m512i dots[ABREAST];
    UNROLLED for (int i = 0; i < count; i++) dots[i] = _mm512_set1_epi32(input[i].offset);
    UNROLLED for (int q = 0; q < 8; q++)
        UNROLLED for (int i = 0; i < count; i++)
            // GCC 12 gives the intrinsic's broadcast an instruction of its own, which costs up to a fifth.
            __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(dots[i]) : "v"(weights->quads[q]), "m"(input[i].quads[q]));
    UNROLLED for (int i = 0; i < count; i++)
        sums[i] = _mm512_fmadd_ps(_mm512_cvtepi32_ps(dots[i]), weights->scales * input[i].scale, sums[i]);
}
