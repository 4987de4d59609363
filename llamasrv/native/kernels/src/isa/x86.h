// The operations that AVX2 and AVX-512 have in common.

static inline int32_t sum_16_bytes(const void *bytes) {
    __m128i sums = _mm_sad_epu8(_mm_xor_si128(_mm_loadu_si128(bytes), _mm_set1_epi8(-128)), _mm_setzero_si128());
    return _mm_cvtsi128_si32(_mm_add_epi32(sums, _mm_unpackhi_epi64(sums, sums))) - 16 * 128;
}

static inline uint16_t unmasked_bits(const void *halves) {
    __m256i masked = _mm256_cmpeq_epi16(_mm256_loadu_si256(halves), _mm256_set1_epi16((short)F16_MINUS_INFINITY));
    return ~_mm_movemask_epi8(_mm_packs_epi16(_mm256_castsi256_si128(masked), _mm256_extracti128_si256(masked, 1)));
}

static inline void spin_pause(void) { _mm_pause(); }
