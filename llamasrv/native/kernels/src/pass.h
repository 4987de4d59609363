// The state of one graph's computation, which every kernel gets.

#pragma once

#include "threads/pool.h"

// Work on up to this many floats takes about as long as handing it to other threads.
enum { SMALL_WORK = 16384 };

// Working memory that all threads share. It is kept from pass to pass, and sized for the largest node so far.
struct workspace {
    void *memory;
    size_t bytes;
};

struct pass {
    struct ggml_tensor *const *nodes;
    int n_nodes;
    int next;  // The first node that no kernel has taken.
    // The most threads that may take part. Tasks are cut by this and not by how many are free, so that no result
    // depends on what else the machine is doing.
    int max_threads;
    struct pool *pool;
    struct workspace *workspace;
    _Atomic bool is_out_of_memory;
};

// Returns whether a node has anything to compute. A graph may hold branches of which only one is wanted.
static inline bool has_work(const struct ggml_tensor *node) {
    const enum ggml_op op = node->op;
    const bool is_view = op == GGML_OP_NONE || op == GGML_OP_VIEW || op == GGML_OP_RESHAPE || op == GGML_OP_PERMUTE ||
                         op == GGML_OP_TRANSPOSE;
    return !is_view && node->flags & GGML_TENSOR_FLAG_COMPUTE && node->ne[0] && row_count(node);
}

// Returns the next node to compute without taking it, or NULL at the end of the graph.
static struct ggml_tensor *peek_node(struct pass *pass) {
    while (pass->next < pass->n_nodes && !has_work(pass->nodes[pass->next])) pass->next++;
    return pass->next < pass->n_nodes ? pass->nodes[pass->next] : NULL;
}

// Grows the workspace to at least `bytes`, dropping its contents. Fails the pass and returns false if it cannot.
static bool reserve(struct pass *pass, size_t bytes) {
    struct workspace *workspace = pass->workspace;
    if (bytes <= workspace->bytes) return true;
    bytes = round_up(bytes, 1 << 16);
    free(workspace->memory);
    workspace->memory = aligned_alloc(CACHE_LINE, bytes);
    workspace->bytes = workspace->memory ? bytes : 0;
    if (!workspace->memory) pass->is_out_of_memory = true;
    return workspace->memory;
}
