// Attention over a float16 KV cache.
//
// Each query lists the cells that its mask shows, and takes them a vector at a time. So other sequences' cells cost
// nearly nothing, and a batch of any shape is as quick for each token as a large one.

#include "kernels.h"

enum {
    SPAN = 128,  // Columns of the mask that all queries of a tile finish before any goes on, so the cells stay cached.
    TILE = 64,
    TOGETHER = 4,  // Queries that share a read of each key and value.
    PIECE = 64,  // Heads are a whole number of these wide.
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

static void find_visible(const struct query *query, int64_t start, int64_t end, struct visible *visible) {
    int count = 0;
    for (int64_t column = start; column < end; column += LANES) {
        floats biases = widen((const char *)query->mask, column);
        ints cells = COUNTING + (int32_t)column;
        if (query->cell_of_column) memcpy(&cells, query->cell_of_column + column, sizeof cells);
        count += keep_seen(biases, cells, visible->biases + count, visible->cells + count);
    }
    ints padding = (ints){0} + visible->cells[0];
    memcpy(visible->cells + count, &padding, sizeof padding);
    store(visible->biases + count, splat(-INFINITY));
    visible->count = count;
}

// The dot products of `count` queries with the visible keys. Each key is read and widened once for all of them.
SPECIALIZED void score(const struct query *queries, int count, const struct visible *visible,
                       const struct ggml_tensor *keys, float scores[][SPAN]) {
    const int each = LANES / (count == 3 ? 4 : count);
    for (int first = 0; first < visible->count; first += each) {
        floats parts[LANES] = {0};
        for (int64_t piece = 0; piece < keys->ne[0]; piece += PIECE)
            UNROLLED for (int i = 0; i < each; i++)
                UNROLLED for (int at = 0; at < PIECE; at += LANES) {
                    floats key = widen(queries->keys + visible->cells[first + i] * keys->nb[1], piece + at);
                    UNROLLED for (int q = 0; q < count; q++)
                        parts[q * each + i] += load(queries[q].vector + piece + at) * key;
                }
        floats sums = sum_each(parts);
        UNROLLED for (int q = 0; q < count; q++)
            memcpy(scores[q] + first, (float *)&sums + q * each, each * sizeof(float));
    }
}

// Turns dot products into weights. Returns the factor by which the query's earlier weights shrink.
static inline float weigh(struct query *query, const struct visible *visible, float scale, float *scores) {
    floats highest = splat(query->highest), total = splat(0);
    for (int i = 0; i < visible->count; i += LANES) {
        floats biased = load_first(scores + i, least(LANES, visible->count - i)) * scale + load(visible->biases + i);
        store(scores + i, biased);
        highest = larger(highest, biased);
    }
    float peak = largest_of(highest), fading = exponential(splat(query->highest - peak))[0];
    for (int i = 0; i < visible->count; i += LANES) {
        floats powers = exponential(load(scores + i) - peak);
        store(scores + i, powers);
        total += powers;
    }
    query->total = query->total * fading + sum_of(total);
    query->highest = peak;
    return fading;
}

SPECIALIZED void absorb(struct query *queries, int count, const struct visible *visible,
                        const struct ggml_tensor *node, float scale) {
    const struct ggml_tensor *values = node->src[2];
    float weights[TOGETHER][SPAN], fading[TOGETHER];
    score(queries, count, visible, node->src[1], weights);
    UNROLLED for (int q = 0; q < count; q++) fading[q] = weigh(&queries[q], visible, scale, weights[q]);

    const int wide = 4 * count < REGISTERS ? 4 : 2;  // Vectors of each result that stay in registers.
    for (int64_t piece = 0; piece < values->ne[0]; piece += wide * LANES) {
        floats sums[TOGETHER][4];
        UNROLLED for (int q = 0; q < count; q++)
            UNROLLED for (int j = 0; j < wide; j++)
                sums[q][j] = load(queries[q].result + piece + j * LANES) * fading[q];
        for (int i = 0; i < visible->count; i++)
            UNROLLED for (int j = 0; j < wide; j++) {
                floats value = widen(queries->values + visible->cells[i] * values->nb[1], piece + j * LANES);
                UNROLLED for (int q = 0; q < count; q++) sums[q][j] += value * weights[q][i];
            }
        UNROLLED for (int q = 0; q < count; q++)
            UNROLLED for (int j = 0; j < wide; j++) store(queries[q].result + piece + j * LANES, sums[q][j]);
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
                store(tile[i].result + at, load(tile[i].result + at) / tile[i].total);
    }
}
