// Samples the rows of one forward pass together: each sequence with its own chain, the sequences on several threads.
//
// One scan of a row finds its highest logits, and llama.cpp's chain then runs on those alone.

#include <stdatomic.h>
#include <stdlib.h>

#include "top_logits.h"

enum {
    MAX_CANDIDATES = 1056,  // sampler.py's MAX_PARALLEL_SHORTLIST, and twice its MAX_NATIVE_BIASES.
    NO_CHOICE = -2,
};

// A sequence's sampler. The layout of this and the next two is repeated in Python.
struct sampler {
    struct llama_sampler *chain;
    const intptr_t *biased;  // Token ids.
    const float *bias;       // To add to their logits; NULL if the chain does that.
    int32_t n_biased;
    int32_t shortlist_size;
    uint64_t noise;  // The key of the next token's Gumbel noise, or 0 to let the chain draw the token.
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

// Returns the exponential variate of a token, by SplitMix64. `gumbel_noise` in sampler.py must agree.
static double exponential(uint64_t key, llama_token token) {
    uint64_t bits = key * 0x9E3779B97F4A7C15u + (uint64_t)token * 0xD1B54A32D192ED03u;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
    return -log((((bits ^ bits >> 31) >> 12) + 0.5) * 0x1p-52);
}

// Draws from the probabilities that the chain has left, by the Gumbel-max trick.
static size_t draw(const llama_token_data_array *array, uint64_t key) {
    size_t best = 0;
    double best_score = 0;
    for (size_t i = 0; i < array->size; i++) {
        double score = array->data[i].p / exponential(key, array->data[i].id);
        if (score > best_score) best = i, best_score = score;
    }
    return best;
}

static llama_token sample(const struct batch *batch, struct sampler *sampler, float *logits) {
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
    llama_token token = array.data[sampler->noise ? draw(&array, sampler->noise++) : (size_t)array.selected].id;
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
            row->token = sample(batch, (struct sampler *)(intptr_t)row->sampler, (float *)(intptr_t)row->logits);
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
