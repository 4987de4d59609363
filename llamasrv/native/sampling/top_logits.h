// Finds the highest logits of a row in one scan. Half of the time is reading the row: prefetching, wider vectors and
// a first scan for a threshold each gain nothing.

#include <math.h>

#include "llama.h"

enum { BLOCK = 32 };  // Logits that are compared with the threshold at a time.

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
