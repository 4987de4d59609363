// Attention over a float16 KV cache, with AVX-512.
//
// Each query lists the cells that its mask shows, and takes them 16 at a time. So other sequences' cells cost nearly
// nothing, and a batch of any shape is as quick for each token as a large one.

#include "kernels.h"

enum {
    SPAN = 128,  // Columns of the mask that all queries of a tile finish before any goes on, so the cells stay cached.
    TILE = 64,
    TOGETHER = 4,  // Queries that share a read of each key and value.
    PIECE = 4 * LANES,  // Heads are a whole number of these wide.
};

// One head of one token.
struct query {
    const float *vector;
    const half_t *mask;
    const int32_t *cell_of_column;  // NULL where each column stands for the cell of its own number.
    const char *keys, *values;
    float *result;  // Not yet divided by `total`. Both are relative to the score `highest`.
    float highest, total;
};

// The cells that a query sees within one span, padded to whole vectors.
struct visible {
    int count;
    int32_t cells[SPAN + LANES];
    float biases[SPAN + LANES];
};

static inline __m512 widen(const char *halves, int64_t index) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)((const half_t *)halves + index)));
}

// For x ≤ 0, to about 2e-7: a power of two, times a Taylor series for what is left.
static inline __m512 exponential(__m512 x) {
    __mmask16 counts = _mm512_cmp_ps_mask(x, _mm512_set1_ps(-80), _CMP_NLT_UQ);  // Denormals would be slow.
    __m512 power = _mm512_roundscale_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT), rest = x - power * 0.693147181f;
    __m512 series = _mm512_set1_ps(1.0f / 720);
    static const float terms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    UNROLLED for (int i = 0; i < 6; i++) series = _mm512_fmadd_ps(series, rest, _mm512_set1_ps(terms[i]));
    return _mm512_maskz_scalef_ps(counts, series, power);
}

// Lane i of the result is the sum of the lanes of parts[i].
static inline __m512 sum_each(__m512 parts[LANES]) {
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

static void find_visible(const struct query *query, int64_t start, int64_t end, struct visible *visible) {
    const __m512i counting = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    int count = 0;
    for (int64_t column = start; column < end; column += LANES) {
        __m512 biases = widen((const char *)query->mask, column);
        __m512i cells = query->cell_of_column ? _mm512_loadu_si512(query->cell_of_column + column)
                                              : _mm512_add_epi32(counting, _mm512_set1_epi32(column));
        __mmask16 seen = _mm512_cmpneq_ps_mask(biases, _mm512_set1_ps(-INFINITY));
        _mm512_storeu_si512(visible->cells + count, _mm512_maskz_compress_epi32(seen, cells));
        _mm512_storeu_ps(visible->biases + count, _mm512_maskz_compress_ps(seen, biases));
        count += __builtin_popcount(seen);
    }
    _mm512_storeu_si512(visible->cells + count, _mm512_set1_epi32(visible->cells[0]));
    _mm512_storeu_ps(visible->biases + count, _mm512_set1_ps(-INFINITY));
    visible->count = count;
}

// The dot products of `count` queries with the visible keys. Each key is read and widened once for all of them.
SPECIALIZED void score(const struct query *queries, int count, const struct visible *visible,
                       const struct ggml_tensor *keys, float scores[][SPAN]) {
    const int each = count == 3 ? 4 : LANES / count;
    for (int first = 0; first < visible->count; first += each) {
        __m512 parts[LANES] = {0};
        for (int64_t piece = 0; piece < keys->ne[0]; piece += PIECE)
            UNROLLED for (int i = 0; i < each; i++)
                UNROLLED for (int at = 0; at < PIECE; at += LANES) {
                    __m512 key = widen(queries->keys + visible->cells[first + i] * keys->nb[1], piece + at);
                    UNROLLED for (int q = 0; q < count; q++)
                        parts[q * each + i] += _mm512_loadu_ps(queries[q].vector + piece + at) * key;
                }
        __m512 sums = sum_each(parts);
        UNROLLED for (int q = 0; q < count; q++)
            memcpy(scores[q] + first, (float *)&sums + q * each, each * sizeof(float));
    }
}

// Turns dot products into weights. Returns the factor by which the query's earlier weights shrink.
static inline float weigh(struct query *query, const struct visible *visible, float scale, float *scores) {
    __m512 highest = _mm512_set1_ps(query->highest), total = _mm512_setzero_ps();
    for (int i = 0; i < visible->count; i += LANES) {
        __mmask16 is_real = (1 << least(LANES, visible->count - i)) - 1;
        __m512 biased = _mm512_maskz_loadu_ps(is_real, scores + i) * scale + _mm512_loadu_ps(visible->biases + i);
        _mm512_storeu_ps(scores + i, biased);
        highest = _mm512_max_ps(highest, biased);
    }
    float peak = _mm512_reduce_max_ps(highest), fading = exponential(_mm512_set1_ps(query->highest - peak))[0];
    for (int i = 0; i < visible->count; i += LANES) {
        __m512 powers = exponential(_mm512_loadu_ps(scores + i) - peak);
        _mm512_storeu_ps(scores + i, powers);
        total += powers;
    }
    query->total = query->total * fading + _mm512_reduce_add_ps(total);
    query->highest = peak;
    return fading;
}

SPECIALIZED void absorb(struct query *queries, int count, const struct visible *visible,
                        const struct ggml_tensor *node, float scale) {
    const struct ggml_tensor *values = node->src[2];
    float weights[TOGETHER][SPAN], fading[TOGETHER];
    score(queries, count, visible, node->src[1], weights);
    UNROLLED for (int q = 0; q < count; q++) fading[q] = weigh(&queries[q], visible, scale, weights[q]);

    for (int64_t piece = 0; piece < values->ne[0]; piece += PIECE) {
        __m512 sums[TOGETHER][4];
        UNROLLED for (int q = 0; q < count; q++)
            UNROLLED for (int j = 0; j < 4; j++)
                sums[q][j] = _mm512_loadu_ps(queries[q].result + piece + j * LANES) * fading[q];
        for (int i = 0; i < visible->count; i++)
            UNROLLED for (int j = 0; j < 4; j++) {
                __m512 value = widen(queries->values + visible->cells[i] * values->nb[1], piece + j * LANES);
                UNROLLED for (int q = 0; q < count; q++) sums[q][j] += value * weights[q][i];
            }
        UNROLLED for (int q = 0; q < count; q++)
            UNROLLED for (int j = 0; j < 4; j++) _mm512_storeu_ps(queries[q].result + piece + j * LANES, sums[q][j]);
    }
}

static inline bool see_alike(const struct query *one, const struct query *other, int64_t start, int64_t end) {
    if (one->keys != other->keys || one->cell_of_column != other->cell_of_column) return false;
    return one->mask == other->mask || !memcmp(one->mask + start, other->mask + start, (end - start) * sizeof(half_t));
}

static void attend_to_span(struct query *tile, int64_t size, int64_t start, int64_t end,
                           const struct ggml_tensor *node, float scale) {
    struct visible visible;
    for (int64_t first = 0, last; first < size; first = last) {
        for (last = first + 1; last < size && see_alike(&tile[last - 1], &tile[last], start, end);) last++;
        find_visible(&tile[first], start, end, &visible);
        for (int64_t i = first; i < last && visible.count; i += TOGETHER)
            switch (last - i) {
                case 1: absorb(tile + i, 1, &visible, node, scale); break;
                case 2: absorb(tile + i, 2, &visible, node, scale); break;
                case 3: absorb(tile + i, 3, &visible, node, scale); break;
                default: absorb(tile + i, TOGETHER, &visible, node, scale);
            }
    }
}

// Numbered so that neighbours share their keys: by slice, then head of the cache, then token, then head.
static struct query query_at(const struct ggml_tensor *node, int64_t index) {
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    const struct ggml_tensor *cells = node->src[5];
    int64_t sharing = q->ne[2] / k->ne[2], token = index / sharing % q->ne[1];
    int64_t cache_head = index / (sharing * q->ne[1]) % k->ne[2], head = cache_head * sharing + index % sharing;
    int64_t slice = index / (q->ne[1] * q->ne[2]);
    struct query query = {
        .vector = element(q, token, head, slice),
        .mask = element(mask, token, 0, slice % mask->ne[3]),
        .cell_of_column = cells ? element(cells, slice, 0, 0) : NULL,
        .keys = element(k, 0, cache_head, 0),
        .values = element(v, 0, cache_head, 0),
        .result = element(node, head, token, slice),
        .highest = -INFINITY,
    };
    memset(query.result, 0, node->ne[0] * sizeof(float));
    return query;
}

static bool is_cache(const struct ggml_tensor *cache) {
    return cache->type == GGML_TYPE_F16 && cache->ne[0] % PIECE == 0 && cache->ne[3] == 1;
}

static inline int64_t columns_of(const struct ggml_tensor *node) {
    return node->src[5] ? node->src[5]->ne[0] : node->src[1]->ne[1];
}

static bool can_attend(const struct ggml_tensor *node) {
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    bool has_alibi = node->op_params[1], has_softcap = node->op_params[2], has_sinks = node->src[4];
    return !(has_alibi || has_softcap || has_sinks) && q->type == GGML_TYPE_F32 && is_cache(k) &&
           is_cache(v) && k->ne[2] == v->ne[2] && mask && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1 &&
           columns_of(node) % LANES == 0;
}

static void attend(struct ggml_tensor *node, int thread, int threads, void *scale_bits) {
    float scale;
    memcpy(&scale, &scale_bits, sizeof scale);
    int64_t all = node->ne[1] * node->ne[2] * node->ne[3], end = all * (thread + 1) / threads;
    int64_t columns = columns_of(node);
    struct query tile[TILE];
    for (int64_t start = all * thread / threads; start < end; start += TILE) {
        int64_t count = least(TILE, end - start);
        for (int64_t i = 0; i < count; i++) tile[i] = query_at(node, start + i);
        for (int64_t column = 0; column < columns; column += SPAN)
            attend_to_span(tile, count, column, least(columns, column + SPAN), node, scale);
        for (int64_t i = 0; i < count; i++)
            for (int64_t at = 0; tile[i].total && at < node->ne[0]; at += LANES)
                _mm512_storeu_ps(tile[i].result + at, _mm512_loadu_ps(tile[i].result + at) / tile[i].total);
    }
}
