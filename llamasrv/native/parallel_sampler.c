// Samples the rows of one forward pass together: each sequence with its own chain, the sequences on ggml's threads.
//
// One scan of a row finds its highest logits, and llama.cpp's chain then runs on those alone. Half of the time is
// reading the row: prefetching, wider vectors and a first scan for a threshold each gain nothing.

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "llama.h"

enum {
    MAX_CANDIDATES = 1056,  // sampler.py's MAX_PARALLEL_SHORTLIST, and twice its MAX_NATIVE_BIASES.
    BLOCK = 32,             // Logits that are compared with the threshold at a time.
    NO_CHOICE = -2,
};

// A sequence's sampler. The layout of this and the next two is repeated in Python.
struct sampler {
    struct llama_sampler *chain;
    const intptr_t *biased;  // Token ids.
    const float *bias;       // To add to their logits; NULL if the chain does that.
    int32_t n_biased;
    int32_t shortlist_size;
};

// A sequence's rows are adjacent. Each but the last is followed by a draft token, and the next is valid only if that
// token is the one sampled.
struct row {
    int64_t sampler;
    int64_t index;  // In the batch.
    int64_t token;  // In: the draft token that follows, or -1. Out: the sampled token or NO_CHOICE, if the row is valid.
    int64_t logits;
};

// The caller passes the functions that it has bound. Linking could pick up another copy of the library.
struct batch {
    __typeof__(llama_get_logits_ith) *get_logits_ith;
    __typeof__(llama_sampler_apply) *sampler_apply;
    __typeof__(llama_sampler_accept) *sampler_accept;
    __typeof__(ggml_backend_graph_compute) *graph_compute;
    struct llama_context *context;
    ggml_backend_t backend;
    struct ggml_cgraph *graph;  // Of one node, which runs `sample_rows`.
    int32_t n_vocab;
    int32_t n_rows;
    struct row *rows;
    _Atomic int32_t next_row;
};

// Vectors of 16 bytes need no compiler flag on x86-64 or ARM, and already outrun the memory.
typedef float floats __attribute__((vector_size(16), aligned(4)));
typedef int32_t lanes __attribute__((vector_size(16)));

// Returns whether no logit of a block is above `threshold` or is NaN.
static bool is_block_at_most(const float *logits, float threshold) {
    floats limit = {threshold, threshold, threshold, threshold};
    lanes all = {-1, -1, -1, -1};
#pragma GCC unroll 16
    for (int i = 0; i < BLOCK / 4; i++) all &= ((const floats *)logits)[i] <= limit;
    return all[0] & all[1] & all[2] & all[3];
}

// Replaces the lowest candidate of a min-heap.
static void replace_lowest(llama_token_data *heap, int size, llama_token_data candidate) {
    int parent = 0;
    for (int child = 1; child < size; parent = child, child = 2 * child + 1) {
        child += child + 1 < size && heap[child + 1].logit < heap[child].logit;
        if (heap[child].logit >= candidate.logit) break;
        heap[parent] = heap[child];
    }
    heap[parent] = candidate;
}

// Fills `heap` with the `size` highest logits, padded with -inf. Returns false if a logit is NaN or +inf.
static bool find_highest(const float *logits, int n_vocab, llama_token_data *heap, int size) {
    for (int i = 0; i < size; i++) heap[i] = (llama_token_data){.logit = -INFINITY};
    for (int start = 0; start < n_vocab; start += BLOCK) {
        int end = start + BLOCK;
        if (end > n_vocab) end = n_vocab;
        else if (is_block_at_most(logits + start, heap[0].logit)) continue;
        for (int token = start; token < end; token++) {
            if (logits[token] <= heap[0].logit) continue;
            if (!isfinite(logits[token])) return false;
            replace_lowest(heap, size, (llama_token_data){.id = token, .logit = logits[token]});
        }
    }
    return true;
}

static int by_id(const void *a, const void *b) {
    return ((const llama_token_data *)a)->id - ((const llama_token_data *)b)->id;
}

// Sorts candidates by id, which decides ties in the chain. Drops repeated and forbidden ones, and returns the count.
static size_t sort_unique(llama_token_data *candidates, int count) {
    qsort(candidates, count, sizeof *candidates, by_id);
    size_t kept = 0;
    for (int i = 0; i < count; i++)
        if (candidates[i].logit > -INFINITY && !(kept && candidates[kept - 1].id == candidates[i].id))
            candidates[kept++] = candidates[i];
    return kept;
}

static llama_token sample(const struct batch *batch, const struct sampler *sampler, float *logits) {
    if (!logits) return NO_CHOICE;
    if (sampler->bias)
        for (int i = 0; i < sampler->n_biased; i++) logits[sampler->biased[i]] += sampler->bias[i];
    // A token that the chain biases may drop out of the shortlist, or enter it from anywhere.
    int n_extra = sampler->bias ? 0 : sampler->n_biased, count = sampler->shortlist_size + n_extra;
    llama_token_data candidates[MAX_CANDIDATES];
    if (!find_highest(logits, batch->n_vocab, candidates, count)) return NO_CHOICE;
    for (int i = 0; i < n_extra; i++)
        candidates[count++] = (llama_token_data){.id = sampler->biased[i], .logit = logits[sampler->biased[i]]};
    llama_token_data_array array = {.data = candidates, .size = sort_unique(candidates, count), .selected = -1};
    if (array.size) batch->sampler_apply(sampler->chain, &array);
    if (array.selected < 0 || (size_t)array.selected >= array.size) return NO_CHOICE;
    llama_token token = array.data[array.selected].id;
    batch->sampler_accept(sampler->chain, token);
    return token;
}

// A `ggml_custom_op_t`. Each thread takes the next sequence that is left, so that a slow core holds up no others.
void sample_rows(struct ggml_tensor *node, int ith, int nth, void *userdata) {
    struct batch *batch = userdata;
    for (int first; (first = atomic_fetch_add(&batch->next_row, 1)) < batch->n_rows;) {
        struct row *row = &batch->rows[first];
        if (first && row[-1].sampler == row->sampler) continue;
        for (;; row++) {
            int64_t draft_token = row->token;
            row->token = sample(batch, (const struct sampler *)(intptr_t)row->sampler, (float *)(intptr_t)row->logits);
            if (row->token != draft_token) break;
        }
    }
}

void sample_batch(struct batch *batch, struct row *rows, int32_t n_rows, bool use_threads) {
    for (int i = 0; i < n_rows; i++) rows[i].logits = (intptr_t)batch->get_logits_ith(batch->context, rows[i].index);
    batch->rows = rows;
    batch->n_rows = n_rows;
    batch->next_row = 0;
    if (!use_threads || batch->graph_compute(batch->backend, batch->graph) != GGML_STATUS_SUCCESS)
        sample_rows(NULL, 0, 1, batch);
}
