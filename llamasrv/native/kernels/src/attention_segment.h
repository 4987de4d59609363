// Attention over one segment of the KV cache, in three steps: `qk_dot`, `softmax_scores` and `pv_dot`.

#pragma once

#include "attention_mask.h"
#include "gemm_float.h"
#include "quants/floats.h"

enum {
    CELL_BLOCK = 32,    // Cells of the cache that are unpacked at once.
    MAX_QUERIES = 128,  // Queries that share one read and unpacking of each key and value.
    MAX_HEAD_SIZE = 576,
    SCORES_STRIDE = SEGMENT + 16,  // A power of two would put all queries' scores in a few sets of the L1 cache.
};

// The keys or the values of consecutive heads.
struct cache_view {
    const char *first_head;
    size_t cell_stride, head_stride;
    int64_t head_size;
    enum ggml_type type;
};

// Returns the bytes of BLOCK values in a cache of a supported type.
static inline size_t cache_block_bytes(enum ggml_type type) {
    return type == GGML_TYPE_Q8_0 ? Q8_0_BYTES : type == GGML_TYPE_Q4_0 ? Q4_0_BYTES : BLOCK * sizeof(fp16_t);
}

// The state of an online softmax: the maximum score, and the sum of exp(score - max_score).
struct softmax_state {
    float max_score, sum;
};

// Cache lines to prefetch, in streams as `struct prefetcher` explains.
struct prefetch_list {
    const char *lines[CELL_BLOCK / STREAMS * MAX_HEAD_SIZE * sizeof(fp16_t) / CACHE_LINE][STREAMS];
    int next, count;
};

// The operands and working memory for one span of tokens over one segment. Its queries are numbered by KV head, then
// token, then query head within the GQA group.
struct segment {
    _Alignas(CACHE_LINE) float scores[MAX_QUERIES][SCORES_STRIDE];
    float outputs[MAX_QUERIES * MAX_HEAD_SIZE];  // Not yet divided by the softmax's sum.
    struct float_column unpacked[CELL_BLOCK * MAX_HEAD_SIZE / PANEL_ROWS];
    struct softmax_state softmaxes[MAX_QUERIES];
    const void *queries[MAX_QUERIES], *probabilities[MAX_QUERIES];
    int32_t cells[SEGMENT];
    int64_t cell_count, kv_heads, queries_per_head, output_stride;
    struct cache_view keys, values;
    struct prefetch_list upcoming;
};

// Returns the first head of one of the listed cells. Past the end of the list, the last cell repeats.
static inline const char *cell_at(const struct segment *segment, const struct cache_view *cache, int64_t index) {
    return cache->first_head + segment->cells[min(index, segment->cell_count - 1)] * cache->cell_stride;
}

// Lists this head's share of a block of cells, to be prefetched while the head works on the block before it.
// The shares go by cell and not by head, as a cell's heads are contiguous in memory.
static void plan_prefetch(struct segment *segment, const struct cache_view *cache, int64_t first, int64_t head) {
    struct prefetch_list *list = &segment->upcoming;
    size_t head_bytes = cache->head_size * cache_block_bytes(cache->type) / BLOCK;
    list->next = list->count = 0;
    if (first >= segment->cell_count || cache->head_stride != head_bytes) return;
    const int64_t cell_lines = ceil_div(segment->kv_heads * head_bytes, CACHE_LINE);
    const int64_t stream_lines = CELL_BLOCK / STREAMS * cell_lines, start = stream_lines * head / segment->kv_heads;
    const int64_t lines = stream_lines * (head + 1) / segment->kv_heads - start;
    for (int stream = 0; stream < STREAMS; stream++) {
        int64_t cell = first + stream * (CELL_BLOCK / STREAMS) + start / cell_lines, line = start % cell_lines;
        for (int64_t i = 0; i < lines; cell++, line = 0) {
            const char *bytes = cell_at(segment, cache, cell);
            for (; line < cell_lines && i < lines; line++) list->lines[i++][stream] = bytes + line * CACHE_LINE;
        }
    }
    list->count = lines;
}

// Prefetches the next `count` lines of each stream.
static inline void prefetch_listed(struct prefetch_list *list, int count) {
    for (int end = min(list->count, list->next + count); list->next < end; list->next++)
        UNROLLED for (int i = 0; i < STREAMS; i++) __builtin_prefetch(list->lines[list->next][i], 0, 2);
}

// With few queries most of the time goes to unpacking, so the prefetches are spread over that.
static inline bool prefetches_while_unpacking(const struct segment *segment) {
    return segment->queries_per_head < 4 * FLOAT_TILE;
}

// Runs the micro-kernel for one head's queries, with `lines` prefetches of each stream spread over its tiles.
static void gemm_and_prefetch(struct segment *segment, struct float_gemm gemm, int lines) {
    const int64_t queries = segment->queries_per_head;
    const int per_tile = ceil_div(lines * FLOAT_TILE, queries);
    for (int64_t first = 0; first < queries; first += FLOAT_TILE) {
        prefetch_listed(&segment->upcoming, per_tile);
        gemm_float(&gemm, min(FLOAT_TILE, queries - first));
        gemm.inputs += FLOAT_TILE;
        gemm.sums += FLOAT_TILE * gemm.sums_stride;
    }
}

// Transposes one head's keys for up to PANEL_ROWS cells.
static __attribute__((flatten)) void unpack_keys(struct segment *segment, int64_t head, int64_t first) {
    const struct cache_view *keys = &segment->keys;
    const char *rows[PANEL_ROWS];
    for (int i = 0; i < PANEL_ROWS; i++) rows[i] = cell_at(segment, keys, first + i);
    const int lines = prefetches_while_unpacking(segment) ? prefetches_for(32) : 0;
    const size_t step = keys->type == GGML_TYPE_F16 ? FLOAT_BLOCK : BLOCK;
    const size_t step_bytes = cache_block_bytes(keys->type) * step / BLOCK;
    for (int v = 0; v < PANEL_VECTORS; v++) {
        struct reader reader = {.rows = rows + v * LANES, .offset = head * keys->head_stride};
        for (int64_t at = 0; at < keys->head_size; at += step, reader.offset += step_bytes) {
            prefetch_listed(&segment->upcoming, lines);
            if (keys->type == GGML_TYPE_F16) unpack_f16(reader, segment->unpacked + at, v);
            else if (keys->type == GGML_TYPE_Q8_0) dequantize_q8_0(reader, segment->unpacked + at, v);
            else dequantize_q4_0(reader, segment->unpacked + at, v);
        }
    }
}

// Computes the scores Q × Kᵀ: the dot product of each query with each key.
static void qk_dot(struct segment *segment) {
    for (int64_t block = 0; block < segment->cell_count; block += CELL_BLOCK)
        for (int64_t head = 0; head < segment->kv_heads; head++) {
            int64_t next = block + CELL_BLOCK;
            if (next < segment->cell_count) plan_prefetch(segment, &segment->keys, next, head);
            else plan_prefetch(segment, &segment->values, 0, head);
            int64_t query = head * segment->queries_per_head;
            for (int64_t first = block; first < min(next, segment->cell_count); first += PANEL_ROWS) {
                unpack_keys(segment, head, first);
                struct float_gemm gemm = {segment->unpacked, segment->keys.head_size, segment->queries + query, 0,
                                          segment->scores[query] + first, SCORES_STRIDE, true};
                gemm_and_prefetch(segment, gemm, ceil_div(segment->upcoming.count * PANEL_ROWS, CELL_BLOCK));
            }
        }
}

// Scales, soft-caps and masks a query's scores, and turns them into probabilities that are not yet normalized.
// `biases` is the query's mask, padded to whole vectors with -inf, and `slope` is ALiBi's factor for it.
static void softmax_scores(struct segment *segment, int64_t query, const float *biases, float slope, float scale,
                           float softcap) {
    float *scores = segment->scores[query];
    // Not -inf, as the query may see none of these cells, and the difference of two infinities is NaN.
    vfloat max_score = splat(-FLT_MAX), sum = splat(0);
    for (int64_t i = 0; i < segment->cell_count; i += LANES) {
        vfloat score = softcap ? vtanh(load(scores + i) * (scale / softcap)) : load(scores + i);
        score = fmadd(score, splat(softcap ? softcap : scale), load(biases + i) * slope);
        store(scores + i, score);
        max_score = vmax(max_score, score);
    }
    float row_max = reduce_max(max_score);
    for (int64_t i = 0; i < segment->cell_count; i += LANES) {
        vfloat probability = vexp(load(scores + i) - row_max);
        store(scores + i, probability);
        sum += probability;
    }
    segment->softmaxes[query] = (struct softmax_state){row_max, reduce_sum(sum)};
    segment->probabilities[query] = scores;
}

// Writes the 32 nibbles of a Q4_0 block to `levels` as signed bytes, and returns that.
static inline const void *expand_q4_0(const void *nibbles, int8_t *levels) {
    uint8_t __attribute__((vector_size(16))) packed, halves[2];
    memcpy(&packed, nibbles, sizeof packed);
    halves[0] = (packed & 15) - 8, halves[1] = (packed >> 4) - 8;
    return memcpy(levels, halves, BLOCK);
}

// Converts one head's values for a block of cells. Each PANEL_ROWS of the head make a panel whose columns are cells.
static void unpack_values(struct segment *segment, int64_t head, int64_t first, int64_t count) {
    const struct cache_view values = segment->values;
    const int lines = prefetches_while_unpacking(segment) ? segment->upcoming.count : 0;
    for (int64_t i = 0; i < count; i++) {
        if (lines) prefetch_listed(&segment->upcoming, lines * (i + 1) / CELL_BLOCK - segment->upcoming.next);
        const char *row = cell_at(segment, &values, first + i) + head * values.head_stride;
        struct float_column *column = segment->unpacked + i;
        if (values.type != GGML_TYPE_F16) {
            for (int64_t at = 0; at < values.head_size; at += BLOCK, row += cache_block_bytes(values.type)) {
                // `load_f16` reads a whole vector, which is more than a block of Q4_0.
                const vfloat scale = low_f16((vuint){0} + *(const fp16_t *)row);
                int8_t expanded[BLOCK];
                const void *levels = values.type == GGML_TYPE_Q8_0 ? row + 2 : expand_q4_0(row + 2, expanded);
                UNROLLED for (int part = 0; part < BLOCK; part += PANEL_ROWS, column += CELL_BLOCK)
                    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                        column->rows[v] = scale * load_i8((const int8_t *)levels + part + v * LANES);
            }
        } else {
            // A short last panel repeats the head's last vector.
            for (int64_t at = 0; at < values.head_size; at += PANEL_ROWS, column += CELL_BLOCK)
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                    column->rows[v] = load_f16(row + min(at + v * LANES, values.head_size - LANES) * sizeof(fp16_t));
        }
    }
}

// Computes the outputs P × V: each query's sum of the values, weighted by its probabilities.
static void pv_dot(struct segment *segment) {
    for (int64_t block = 0; block < segment->cell_count; block += CELL_BLOCK)
        for (int64_t head = 0; head < segment->kv_heads; head++) {
            plan_prefetch(segment, &segment->values, block + CELL_BLOCK, head);
            int64_t query = head * segment->queries_per_head, count = min(CELL_BLOCK, segment->cell_count - block);
            unpack_values(segment, head, block, count);
            int lines = ceil_div(segment->upcoming.count * PANEL_ROWS, segment->values.head_size);
            for (int64_t at = 0; at < segment->values.head_size; at += PANEL_ROWS) {
                struct float_gemm gemm = {segment->unpacked + at / PANEL_ROWS * CELL_BLOCK, count,
                                          segment->probabilities + query, block,
                                          segment->outputs + query * segment->output_stride + at,
                                          segment->output_stride, block == 0};
                gemm_and_prefetch(segment, gemm, lines);
            }
        }
}
