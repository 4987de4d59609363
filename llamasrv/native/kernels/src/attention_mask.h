// Reads an attention mask one segment at a time, and groups the tokens that attend to the same cells of the KV cache.
//
// A cell holds the keys and values of one cached token. The mask has a row for each token of the batch, and a column
// for each cell that it might attend to. A slice is one index of the queries' last dimension, such as one sequence.

#pragma once

#include "simd.h"

enum {
    SEGMENT = 256,  // Columns of the mask in one step of the online softmax.
    // Columns in which neighbouring tokens of a span may differ. From one token of a sequence to the next, one cell
    // is unmasked and one may leave a sliding window.
    MAX_MASK_DIFFERENCE = 2,
    MIN_SHARED_CELLS = 32,  // The shortest shared prefix that gets a span of its own.
};

// One segment of a node's mask. Tokens are numbered through all slices of the batch.
struct mask_segment {
    const struct ggml_tensor *mask;     // If NULL, every token attends to every column.
    const struct ggml_tensor *kv_rows;  // For each slice, the cell of each column. If NULL, column i is cell i.
    int64_t tokens_per_slice, first_column, columns;
};

// A bit for each column of a segment.
struct column_set {
    uint64_t bits[SEGMENT / 64];
};

// Consecutive tokens, and the columns over which they are computed together. The mask still applies to each.
struct token_span {
    int64_t first_token, tokens;
    struct column_set columns;
};

// Returns a token's row of the mask, from the segment's first column.
static inline const fp16_t *mask_of(const struct mask_segment *segment, int64_t token) {
    static const fp16_t zeros[SEGMENT];
    if (!segment->mask) return zeros;
    int64_t slice = token / segment->tokens_per_slice % segment->mask->ne[3];
    return (const fp16_t *)row_at(segment->mask, token % segment->tokens_per_slice, 0, slice) + segment->first_column;
}

// Returns the cell of each column for a token, or NULL if the node has no lists of cells.
static inline const int32_t *cells_of(const struct mask_segment *segment, int64_t token) {
    if (!segment->kv_rows) return NULL;
    return (const int32_t *)row_at(segment->kv_rows, token / segment->tokens_per_slice, 0, 0) + segment->first_column;
}

static inline int count_columns(struct column_set set) {
    int count = 0;
    for (int i = 0; i < SEGMENT / 64; i++) count += __builtin_popcountll(set.bits[i]);
    return count;
}

static inline struct column_set xor_columns(struct column_set a, struct column_set b) {
    for (int i = 0; i < SEGMENT / 64; i++) a.bits[i] ^= b.bits[i];
    return a;
}

// Returns the columns that a token attends to: those whose mask is not -inf.
static struct column_set visible_columns(const struct mask_segment *segment, int64_t token) {
    const fp16_t *mask = mask_of(segment, token);
    struct column_set visible = {{0}};
    int64_t i = 0;
    for (; i + 16 <= segment->columns; i += 16) visible.bits[i / 64] |= (uint64_t)unmasked_bits(mask + i) << i % 64;
    for (; i < segment->columns; i++) visible.bits[i / 64] |= (uint64_t)(mask[i] != F16_MINUS_INFINITY) << i % 64;
    return visible;
}

// Cuts some tokens into spans that see nearly the same columns, and returns the number of spans.
static int64_t find_spans(const struct mask_segment *segment, int64_t first_token, int64_t tokens,
                          struct token_span *spans) {
    struct column_set previous = {{0}};
    int64_t count = 0;
    for (int64_t token = first_token; token < first_token + tokens; token++) {
        struct column_set visible = visible_columns(segment, token);
        if (count_columns(visible)) {
            bool continues = count_columns(previous) && cells_of(segment, token) == cells_of(segment, token - 1) &&
                             count_columns(xor_columns(visible, previous)) <= MAX_MASK_DIFFERENCE;
            if (!continues) spans[count++] = (struct token_span){.first_token = token};
            spans[count - 1].tokens++;
            for (int i = 0; i < SEGMENT / 64; i++) spans[count - 1].columns.bits[i] |= visible.bits[i];
        }
        previous = visible;
    }
    return count;
}

// Returns the columns that both spans have, and that stand for the same cell in both.
static struct column_set common_columns(const struct mask_segment *segment, const struct token_span *a,
                                        const struct token_span *b) {
    const int32_t *a_cells = cells_of(segment, a->first_token), *b_cells = cells_of(segment, b->first_token);
    struct column_set common = a->columns;
    for (int i = 0; i < SEGMENT / 64; i++) common.bits[i] &= b->columns.bits[i];
    if (a_cells != b_cells)
        for (int64_t i = 0; i < segment->columns; i++)
            if (a_cells[i] != b_cells[i]) common.bits[i / 64] &= ~(1ull << i % 64);
    return common;
}

// Moves the cells that neighbouring spans share, such as a system prompt's, into a new span of all their tokens, so
// that they are read once (cascade attention). `spans` needs room for 1.5 × `count`. Returns the new count.
static int64_t extract_shared_spans(const struct mask_segment *segment, struct token_span *spans, int64_t count) {
    int64_t total = count;
    for (int64_t first = 0, end; first < count; first = end) {
        struct token_span shared = spans[first];
        for (end = first + 1; end < count && spans[end].first_token == shared.first_token + shared.tokens; end++) {
            struct column_set common = common_columns(segment, &shared, spans + end);
            if (count_columns(common) < max(MIN_SHARED_CELLS, count_columns(shared.columns) / 4)) break;
            shared.columns = common;
            shared.tokens += spans[end].tokens;
        }
        if (end == first + 1) continue;
        for (int64_t i = first; i < end; i++) spans[i].columns = xor_columns(spans[i].columns, shared.columns);
        spans[total++] = shared;
    }
    return total;
}

// Lists a span's columns and their cells, and returns how many there are.
static int64_t list_cells(const struct mask_segment *segment, const struct token_span *span, uint8_t *columns,
                          int32_t *cells) {
    const int32_t *listed = cells_of(segment, span->first_token);
    int64_t count = 0;
    for (int word = 0; word < SEGMENT / 64; word++)
        for (uint64_t bits = span->columns.bits[word]; bits; bits &= bits - 1, count++) {
            columns[count] = 64 * word + __builtin_ctzll(bits);
            cells[count] = listed ? listed[columns[count]] : segment->first_column + columns[count];
        }
    return count;
}

// Converts the mask's entries for the listed columns, and pads them to whole vectors with -inf.
static void gather_biases(const fp16_t *mask, const uint8_t *columns, int64_t count, float *biases) {
    fp16_t gathered[SEGMENT];
    bool is_contiguous = columns[count - 1] - columns[0] == count - 1;
    if (is_contiguous) memcpy(gathered, mask + columns[0], count * sizeof(fp16_t));
    else for (int64_t i = 0; i < count; i++) gathered[i] = mask[columns[i]];
    for (int64_t i = count; i % LANES; i++) gathered[i] = F16_MINUS_INFINITY;
    for (int64_t i = 0; i < count; i += LANES) store(biases + i, load_f16(gathered + i));
}
