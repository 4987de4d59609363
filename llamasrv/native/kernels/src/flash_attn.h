// The flash attention driver, for GGML_OP_FLASH_ATTN_EXT over an f16, q8_0 or q4_0 KV cache.
//
// The mask's columns are cut into segments. In each, neighbouring tokens that see nearly the same cells are computed
// together over just those cells, so other sequences' cells cost nearly nothing. A query's segments are then merged by
// the online softmax. With few queries each segment is a task of its own (split-KV), and the merge is a second stage.
// The order of merging is the same either way, so a result does not depend on the batch size or the thread count.

#pragma once

#include "attention_segment.h"
#include "pass.h"

enum {
    MAX_SPLIT_QUERIES = 256,     // Split-KV is used up to this many queries,
    MAX_SPLIT_BYTES = 16 << 20,  // and while the partial results fit in this much memory.
    TASKS_PER_THREAD = 4,        // So that there is something to steal.
    // Slices in one tile. More would share each read of a prefix more widely, but shorten the reads of their own cells.
    MAX_TILE_SLICES = 8,
};

// Indices into the node's `op_params`.
enum { SCALE_PARAM = 0, MAX_BIAS_PARAM = 1, SOFTCAP_PARAM = 2, PRECISION_PARAM = 3, MAX_VISIBLE_PARAM = 4 };

// The operands and sizes of a node. `group_size` is the number of query heads for each KV head (GQA).
struct attention {
    const struct ggml_tensor *node, *q, *k, *v, *mask, *sinks, *kv_rows;
    float scale, softcap, max_bias;
    int64_t tokens, heads, group_size, columns, segments, head_size;
    int64_t tile_tokens, token_tiles, head_tiles;
    bool is_split;
    char *partials;  // When split: a `struct partial` for each query and segment.
    size_t partial_bytes;
};

// One query's result over one segment, not yet normalized.
struct partial {
    struct softmax_state softmax;
    float output[];
};

// The queries of one task: a range of tokens, and the heads of a range of KV heads.
struct query_tile {
    int64_t first_token, tokens, first_head, heads;
};

struct attention_scratch {
    struct segment segment;
    struct softmax_state merged[MAX_QUERIES];  // By token of the tile, then head.
    struct token_span spans[MAX_QUERIES * 3 / 2];
};

static bool is_supported_cache(const struct ggml_tensor *cache) {
    return cache->ne[0] <= MAX_HEAD_SIZE && cache->ne[0] % FLOAT_BLOCK == 0 && cache->ne[3] == 1 &&
           (has_rows_of(cache, GGML_TYPE_F16, sizeof(fp16_t)) || has_rows_of(cache, GGML_TYPE_Q8_0, Q8_0_BYTES) ||
            has_rows_of(cache, GGML_TYPE_Q4_0, Q4_0_BYTES));
}

// Returns whether the node is on the allow-list of types, shapes and parameters.
static bool can_attend(const struct ggml_tensor *node) {
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    const struct ggml_tensor *sinks = node->src[4], *kv_rows = node->src[5];
    // The bound on visible cells is only a hint.
    unsigned params = (2 << MAX_VISIBLE_PARAM) - 1;
    return uses_only(node, params, 6) && allows_float32(node->op_params[PRECISION_PARAM]) && has_float_rows(node) &&
           has_float_rows(q) && is_supported_cache(k) && is_supported_cache(v) && k->ne[2] == v->ne[2] &&
           is_contiguous(node) && q->ne[2] <= MAX_QUERIES * k->ne[2] &&
           (!mask || (has_rows_of(mask, GGML_TYPE_F16, sizeof(fp16_t)) && mask->ne[2] == 1)) &&
           (!sinks || has_float_rows(sinks)) && (!kv_rows || has_rows_of(kv_rows, GGML_TYPE_I32, sizeof(int32_t)));
}

// Cuts the queries into tiles. A tile takes as many tokens as fit, and then as many heads, while that leaves enough
// tasks for the threads.
static void plan_tiles(struct attention *attention, int n_threads) {
    const int64_t kv_heads = attention->k->ne[2], group_size = attention->group_size;
    const int64_t min_tiles = ceil_div(TASKS_PER_THREAD * n_threads, attention->is_split ? attention->segments : 1);
    int64_t tokens = min(min(attention->tokens, MAX_QUERIES / group_size), MAX_TILE_SLICES * attention->q->ne[1]);
    while (tokens > 1 && tokens * group_size > 4 * FLOAT_TILE &&
           kv_heads * ceil_div(attention->tokens, tokens) < min_tiles)
        tokens = ceil_div(tokens, 2);
    const int64_t max_heads = min(MAX_QUERIES / (tokens * group_size), kv_heads);
    attention->tile_tokens = tokens;
    attention->token_tiles = ceil_div(attention->tokens, tokens);
    const int64_t wanted = min(kv_heads, ceil_div(min_tiles, attention->token_tiles));
    attention->head_tiles = max(ceil_div(kv_heads, max_heads), wanted);
}

// Fills in `attention`, and returns whether there is memory for it.
static bool plan_attention(struct pass *pass, const struct ggml_tensor *node, struct attention *attention) {
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *kv_rows = node->src[5];
    int64_t columns = kv_rows ? kv_rows->ne[0] : k->ne[1];
    *attention = (struct attention){
        .node = node, .q = q, .k = k, .v = node->src[2], .mask = node->src[3], .sinks = node->src[4],
        .kv_rows = kv_rows,
        .tokens = q->ne[1] * q->ne[3], .heads = q->ne[2], .group_size = q->ne[2] / k->ne[2], .head_size = node->ne[0],
        .columns = columns,
        .segments = ceil_div(columns, SEGMENT),
        .partial_bytes = sizeof(struct partial) + node->ne[0] * sizeof(float),
    };
    memcpy(&attention->scale, node->op_params + SCALE_PARAM, sizeof(float));
    memcpy(&attention->softcap, node->op_params + SOFTCAP_PARAM, sizeof(float));
    memcpy(&attention->max_bias, node->op_params + MAX_BIAS_PARAM, sizeof(float));
    size_t bytes = row_count(q) * attention->segments * attention->partial_bytes;
    attention->is_split = attention->segments > 1 && row_count(q) <= MAX_SPLIT_QUERIES && bytes <= MAX_SPLIT_BYTES;
    plan_tiles(attention, pass->max_threads);
    if (attention->is_split && !reserve(pass, bytes)) return false;
    attention->partials = pass->workspace->memory;
    return true;
}

// Queries are numbered as the rows of the result are: by token, then head.
static inline float *result_of(const struct attention *attention, int64_t query) {
    return (float *)attention->node->data + query * attention->head_size;
}

static inline struct partial *partial_of(const struct attention *attention, int64_t query, int64_t segment) {
    return (struct partial *)(attention->partials + (query * attention->segments + segment) * attention->partial_bytes);
}

// Clears a query's result, and returns its initial softmax state. An attention sink is a score that has no value.
static struct softmax_state start_query(const struct attention *attention, int64_t query) {
    memset(result_of(attention, query), 0, attention->head_size * sizeof(float));
    if (!attention->sinks) return (struct softmax_state){-INFINITY, 0};
    return (struct softmax_state){((const float *)attention->sinks->data)[query % attention->heads], 1};
}

// Merges one segment's softmax state and output into a query's, by rescaling both to the larger maximum.
static void online_softmax(struct softmax_state *merged, float *result, struct softmax_state added, const float *output,
                           int64_t size) {
    float max_score = added.max_score > merged->max_score ? added.max_score : merged->max_score;
    vfloat old_scale = vexp(splat(merged->max_score - max_score));
    vfloat new_scale = vexp(splat(added.max_score - max_score));
    for (int64_t i = 0; i < size; i += LANES)
        store(result + i, fmadd(load(output + i), new_scale, load(result + i) * old_scale));
    *merged = (struct softmax_state){max_score, merged->sum * old_scale[0] + added.sum * new_scale[0]};
}

// Divides a query's result by its softmax's sum. A query that is fully masked gets zeros.
static void finish_query(const struct attention *attention, int64_t query, struct softmax_state merged) {
    float *result = result_of(attention, query), factor = merged.sum ? 1 / merged.sum : 0;
    for (int64_t i = 0; i < attention->head_size; i += LANES) store(result + i, load(result + i) * factor);
}

// Returns the index of the tile's query number `i`, which counts by token and then head.
static inline int64_t tile_query(const struct attention *attention, const struct query_tile *tile, int64_t i) {
    return (tile->first_token + i / tile->heads) * attention->heads + tile->first_head + i % tile->heads;
}

// Adds one query's result for some cells to its result so far: in this segment if the node is split, or else in all.
static void accumulate(const struct attention *attention, const struct query_tile *tile, int64_t segment, int64_t token,
                       int64_t head, struct softmax_state softmax, const float *output,
                       struct attention_scratch *scratch) {
    int64_t query = token * attention->heads + tile->first_head + head, size = attention->head_size;
    if (!attention->is_split) {
        struct softmax_state *merged = &scratch->merged[(token - tile->first_token) * tile->heads + head];
        online_softmax(merged, result_of(attention, query), softmax, output, size);
        return;
    }
    struct partial *partial = partial_of(attention, query, segment);
    if (partial->softmax.sum) {
        online_softmax(&partial->softmax, partial->output, softmax, output, size);
    } else {
        partial->softmax = softmax;
        memcpy(partial->output, output, size * sizeof(float));
    }
}

// Returns the factor for a head's mask. With ALiBi the mask holds distances, and the factors are a geometric series
// over the largest power of two of the heads. The remaining heads' lie in between.
static inline float slope_of(const struct attention *attention, int64_t head) {
    if (attention->max_bias <= 0) return 1;
    const int64_t power = 1ll << (63 - __builtin_clzll(attention->heads));
    return exp2f(-attention->max_bias / power * (head < power ? head + 1 : head - power + 0.5f));
}

// Computes the tile's heads for one span of tokens.
static void attend_span(const struct attention *attention, const struct query_tile *tile,
                        const struct mask_segment *mask, const struct token_span *span,
                        struct attention_scratch *scratch) {
    struct segment *segment = &scratch->segment;
    const int64_t group_size = attention->group_size, end = span->first_token + span->tokens;
    uint8_t columns[SEGMENT];
    segment->cell_count = list_cells(mask, span, columns, segment->cells);
    if (!segment->cell_count) return;
    segment->queries_per_head = span->tokens * group_size;
    for (int64_t query = 0, group = tile->first_head; group < tile->first_head + tile->heads; group += group_size)
        for (int64_t token = span->first_token; token < end; token++) {
            int64_t slice = token / mask->tokens_per_slice, row = token % mask->tokens_per_slice;
            for (int64_t head = group; head < group + group_size; head++)
                segment->queries[query++] = row_at(attention->q, row, head, slice);
        }
    qk_dot(segment);

    for (int64_t t = 0; t < span->tokens; t++) {
        float biases[SEGMENT];
        gather_biases(mask_of(mask, span->first_token + t), columns, segment->cell_count, biases);
        for (int64_t kv_head = 0; kv_head < segment->kv_heads; kv_head++)
            for (int64_t group_head = 0; group_head < group_size; group_head++)
                softmax_scores(segment, (kv_head * span->tokens + t) * group_size + group_head, biases,
                               slope_of(attention, tile->first_head + kv_head * group_size + group_head),
                               attention->scale, attention->softcap);
    }
    pv_dot(segment);

    for (int64_t query = 0, group = 0; group < tile->heads; group += group_size)
        for (int64_t token = span->first_token; token < end; token++)
            for (int64_t head = group; head < group + group_size; head++, query++)
                accumulate(attention, tile, mask->first_column / SEGMENT, token, head, segment->softmaxes[query],
                           segment->outputs + query * segment->output_stride, scratch);
}

// Groups the tile's tokens into spans by their masks in this segment, and computes each span.
static void attend_segment(const struct attention *attention, const struct query_tile *tile, int64_t segment,
                           struct attention_scratch *scratch) {
    struct mask_segment mask = {attention->mask, attention->kv_rows, attention->q->ne[1], segment * SEGMENT,
                                min(SEGMENT, attention->columns - segment * SEGMENT)};
    int64_t count = find_spans(&mask, tile->first_token, tile->tokens, scratch->spans);
    count = extract_shared_spans(&mask, scratch->spans, count);
    for (int64_t i = 0; i < count; i++) attend_span(attention, tile, &mask, scratch->spans + i, scratch);
}

static struct cache_view view_cache(const struct ggml_tensor *cache, int64_t first_head) {
    return (struct cache_view){row_at(cache, 0, first_head, 0), cache->nb[1], cache->nb[2], cache->ne[0], cache->type};
}

// Computes a tile over one segment if the node is split, and otherwise over all of them.
static void attend_tile(const struct attention *attention, const struct query_tile *tile, int64_t segment,
                        struct attention_scratch *scratch) {
    int64_t queries = tile->tokens * tile->heads;
    scratch->segment.keys = view_cache(attention->k, tile->first_head / attention->group_size);
    scratch->segment.values = view_cache(attention->v, tile->first_head / attention->group_size);
    scratch->segment.kv_heads = tile->heads / attention->group_size;
    scratch->segment.output_stride = round_up(attention->head_size, PANEL_ROWS);
    if (attention->is_split) {
        for (int64_t i = 0; i < queries; i++)
            partial_of(attention, tile_query(attention, tile, i), segment)->softmax.sum = 0;
        attend_segment(attention, tile, segment, scratch);
        return;
    }
    for (int64_t i = 0; i < queries; i++) scratch->merged[i] = start_query(attention, tile_query(attention, tile, i));
    for (segment = 0; segment < attention->segments; segment++) attend_segment(attention, tile, segment, scratch);
    for (int64_t i = 0; i < queries; i++) finish_query(attention, tile_query(attention, tile, i), scratch->merged[i]);
}

static void attend_tiles(const void *work, struct task_queue *queue) {
    const struct attention *attention = work;
    const int64_t kv_heads = attention->k->ne[2];
    const int64_t token_tiles = attention->token_tiles, head_tiles = attention->head_tiles;
    do {
        int64_t token_tile = queue->task % token_tiles, head_tile = queue->task / token_tiles % head_tiles;
        struct query_tile tile = {.first_token = token_tile * attention->tile_tokens};
        tile.tokens = min(attention->tile_tokens, attention->tokens - tile.first_token);
        tile.first_head = kv_heads * head_tile / head_tiles * attention->group_size;
        tile.heads = kv_heads * (head_tile + 1) / head_tiles * attention->group_size - tile.first_head;
        attend_tile(attention, &tile, queue->task / (token_tiles * head_tiles), queue->scratch);
    } while (next_task(queue));
}

// The second stage of split-KV. A task merges one query's partial results, in the order of their segments.
static void merge_partials(const void *work, struct task_queue *queue) {
    const struct attention *attention = work;
    do {
        struct softmax_state merged = start_query(attention, queue->task);
        float *result = result_of(attention, queue->task);
        for (int64_t segment = 0; segment < attention->segments; segment++) {
            const struct partial *partial = partial_of(attention, queue->task, segment);
            if (partial->softmax.sum)
                online_softmax(&merged, result, partial->softmax, partial->output, attention->head_size);
        }
        finish_query(attention, queue->task, merged);
    } while (next_task(queue));
}

static void compute_attention(struct pass *pass, const struct ggml_tensor *node) {
    struct attention attention;
    if (!plan_attention(pass, node, &attention)) return;
    const int64_t splits = attention.is_split ? attention.segments : 1;
    run_stage(pass->pool, attend_tiles, &attention, splits * attention.head_tiles * attention.token_tiles, false);
    if (attention.is_split)
        run_stage(pass->pool, merge_partials, &attention, row_count(node), element_count(node) * splits <= SMALL_WORK);
}
