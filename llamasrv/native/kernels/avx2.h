// The kernels' steps in AVX2.

enum { LANES = 8, REGISTERS = 16, ABREAST = 4 };

typedef __m256 floats;
typedef int32_t ints __attribute__((vector_size(32)));

static const ints COUNTING = {0, 1, 2, 3, 4, 5, 6, 7};

static inline floats load(const float *from) { return _mm256_loadu_ps(from); }
static inline void store(float *to, floats values) { _mm256_storeu_ps(to, values); }
static inline floats splat(float value) { return _mm256_set1_ps(value); }
static inline floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }

static inline float largest_of(floats values) {
    values = larger(values, _mm256_permute2f128_ps(values, values, 1));
    values = larger(values, _mm256_permute_ps(values, _MM_SHUFFLE(1, 0, 3, 2)));
    return larger(values, _mm256_movehdup_ps(values))[0];
}

static inline float sum_of(floats values) {
    values += _mm256_permute2f128_ps(values, values, 1);
    values += _mm256_permute_ps(values, _MM_SHUFFLE(1, 0, 3, 2));
    return values[0] + values[1];
}

// Lanes from `count` on are 0.
static inline floats load_first(const float *from, int count) {
    return _mm256_and_ps(load(from), (floats)(COUNTING < count));
}

static inline floats widen(const char *halves, int64_t index) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)((const half_t *)halves + index)));
}

// For x ≤ 0, to about 2e-7: a power of two, times a Taylor series for what is left.
static inline floats exponential(floats x) {
    floats counts = _mm256_cmp_ps(x, splat(-80), _CMP_NLT_UQ);  // Denormals would be slow.
    floats power = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT), rest = x - power * 0.693147181f;
    floats series = splat(1.0f / 720);
    static const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    UNROLLED for (int i = 0; i < 6; i++) series = _mm256_fmadd_ps(series, rest, splat(terms[i]));
    __m256i exponent = _mm256_slli_epi32(_mm256_cvtps_epi32(power + 127), 23);
    return _mm256_and_ps(counts, series * (floats)exponent);
}

// Lane i of the result is the sum of the lanes of parts[i].
static inline floats sum_each(floats parts[LANES]) {
    UNROLLED for (int i = 0; i < 4; i++)
        parts[i] = _mm256_unpacklo_ps(parts[2 * i], parts[2 * i + 1]) +
                   _mm256_unpackhi_ps(parts[2 * i], parts[2 * i + 1]);
    UNROLLED for (int i = 0; i < 2; i++)
        parts[i] = _mm256_shuffle_ps(parts[2 * i], parts[2 * i + 1], _MM_SHUFFLE(1, 0, 1, 0)) +
                   _mm256_shuffle_ps(parts[2 * i], parts[2 * i + 1], _MM_SHUFFLE(3, 2, 3, 2));
    return _mm256_permute2f128_ps(parts[0], parts[1], 0x20) + _mm256_permute2f128_ps(parts[0], parts[1], 0x31);
}

// Packs the lanes whose bias is not -inf to the front, and returns their number. It may write whole vectors.
static inline int keep_seen(floats biases, ints cells, float *kept_biases, int32_t *kept_cells) {
    unsigned seen = _mm256_movemask_ps(_mm256_cmp_ps(biases, splat(-INFINITY), _CMP_NEQ_UQ));
    if (seen == 0xFF) {
        store(kept_biases, biases);
        memcpy(kept_cells, &cells, sizeof cells);
        return LANES;
    }
    int count = 0;
    for (; seen; seen &= seen - 1, count++) {
        kept_biases[count] = biases[__builtin_ctz(seen)];
        kept_cells[count] = cells[__builtin_ctz(seen)];
    }
    return count;
}

struct input_block {
    int32_t quads[BLOCK / 4];
    float scale;
};

// As ggml rounds them, so that the products are the same integers.
static inline void quantize(const float *values, struct input_block *block) {
    floats sizes = splat(0);
    UNROLLED for (int i = 0; i < 4; i++)
        sizes = larger(sizes, _mm256_andnot_ps(splat(-0.0f), load(values + i * LANES)));
    float largest = largest_of(sizes), factor = largest ? 127 / largest : 0;
    __m256i whole[4];
    UNROLLED for (int i = 0; i < 4; i++) whole[i] = _mm256_cvtps_epi32(load(values + i * LANES) * factor);
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)block->quads, bytes);
    block->scale = _cvtsh_ss(_cvtss_sh(largest / 127, _MM_FROUND_TO_NEAREST_INT));
}

// One block of each of 8 rows. Lane r of quads[q] holds bytes 4q to 4q + 3 of row r.
struct weight_block {
    __m256i quads[8], sizes[8];
    floats scales;
};

static inline __m256i two_rows(const char *bytes, size_t apart) {
    __m256i low = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)bytes));
    return _mm256_inserti128_si256(low, _mm_loadu_si128((const __m128i *)(bytes + apart)), 1);
}

static inline struct weight_block transpose(const char *block, size_t stride) {
    struct weight_block turned;
    UNROLLED for (int half = 0; half < 2; half++) {
        __m256i rows[4], *quads = turned.quads + 4 * half;
        UNROLLED for (int i = 0; i < 4; i++) rows[i] = two_rows(block + i * stride + 2 + 16 * half, 4 * stride);
        __m256i a = _mm256_unpacklo_epi32(rows[0], rows[1]), b = _mm256_unpacklo_epi32(rows[2], rows[3]);
        __m256i c = _mm256_unpackhi_epi32(rows[0], rows[1]), d = _mm256_unpackhi_epi32(rows[2], rows[3]);
        quads[0] = _mm256_unpacklo_epi64(a, b);
        quads[1] = _mm256_unpackhi_epi64(a, b);
        quads[2] = _mm256_unpacklo_epi64(c, d);
        quads[3] = _mm256_unpackhi_epi64(c, d);
    }
    UNROLLED for (int q = 0; q < 8; q++) turned.sizes[q] = _mm256_abs_epi8(turned.quads[q]);
    uint16_t __attribute__((vector_size(16))) scales = {0};
    UNROLLED for (int i = 0; i < LANES; i++) scales[i] = *(const half_t *)(block + i * stride);
    turned.scales = _mm256_cvtph_ps((__m128i)scales);
    return turned;
}

// `maddubs` needs one side unsigned, so the weights' signs go over to the inputs. Its pairs then cannot overflow.
SPECIALIZED void accumulate(const struct weight_block *weights, const struct input_block *input, int count,
                            floats *sums) {
    ints dots[ABREAST] = {0};
    UNROLLED for (int q = 0; q < 8; q++)
        UNROLLED for (int i = 0; i < count; i++) {
            __m256i signed_inputs = _mm256_sign_epi8(_mm256_set1_epi32(input[i].quads[q]), weights->quads[q]);
            __m256i pairs = _mm256_maddubs_epi16(weights->sizes[q], signed_inputs);
            dots[i] += (ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
            __asm__("" : "+x"(dots[i]));  // Or the compiler puts off the sums, and spills what waits for them.
        }
    UNROLLED for (int i = 0; i < count; i++)
        sums[i] = _mm256_fmadd_ps(_mm256_cvtepi32_ps((__m256i)dots[i]), weights->scales * input[i].scale, sums[i]);
}
