// Computes a whole graph: gives each node to our kernel or to ggml's, and fuses neighbours into stages.
//
// Threads wait for each other only at the end of a stage. Small nodes are no stage, as the leader computes them alone.

#pragma once

#include "delta_net.h"
#include "flash_attn.h"
#include "ggml_ops.h"
#include "matmul.h"
#include "row_ops.h"

_Static_assert(sizeof(struct matmul_scratch) <= SCRATCH_BYTES && sizeof(struct attention_scratch) <= SCRATCH_BYTES,
               "A thread's scratch must hold any kernel's.");

enum kernel { MATMUL, EXPERT_MATMUL, ATTENTION, DELTA_NET, ROW_OP, KERNEL_COUNT, NO_KERNEL = KERNEL_COUNT };

// The state of one context, which computes one graph at a time.
struct executor {
    struct workspace workspace;
    bool is_enabled[KERNEL_COUNT][GGML_TYPE_COUNT];
    int64_t counts[KERNEL_COUNT][GGML_TYPE_COUNT][2];  // Nodes declined, and nodes taken.
    int64_t waits;                                     // In all graphs so far.
    int n_threads;                                     // At the end of the last graph.
};

static enum kernel kernel_for(enum ggml_op op) {
    switch (op) {
        case GGML_OP_MUL_MAT: return MATMUL;
        case GGML_OP_MUL_MAT_ID: return EXPERT_MATMUL;
        case GGML_OP_FLASH_ATTN_EXT: return ATTENTION;
        case GGML_OP_GATED_DELTA_NET: return DELTA_NET;
        case GGML_OP_ADD: case GGML_OP_MUL: case GGML_OP_SCALE: case GGML_OP_RMS_NORM: case GGML_OP_GLU: return ROW_OP;
        default: return NO_KERNEL;
    }
}

// Returns the type that a node is enabled and counted by: that of its weights, its cached keys or its inputs.
static inline enum ggml_type type_of(const struct ggml_tensor *node) {
    return node->src[node->op == GGML_OP_FLASH_ATTN_EXT]->type;
}

// Returns the kernel that computes a node, or NO_KERNEL if ggml does or `node` is NULL.
static enum kernel choose_kernel(const struct executor *executor, const struct ggml_tensor *node) {
    static bool (*const allows[])(const struct ggml_tensor *) = {can_multiply, can_multiply, can_attend,
                                                                 can_run_delta_net, is_row_op};
    const enum kernel kernel = node ? kernel_for(node->op) : NO_KERNEL;
    if (kernel == NO_KERNEL || !executor->is_enabled[kernel][type_of(node)]) return NO_KERNEL;
    return allows[kernel](node) ? kernel : NO_KERNEL;
}

// Moves past the node that `peek_node` gave, and counts it.
static void take_node(struct executor *executor, struct pass *pass, bool is_ours) {
    enum { LOOKAHEAD = 12 };
    // The weights have pushed the graph out of the caches since the last pass.
    for (int i = pass->next + LOOKAHEAD; i < min(pass->n_nodes, pass->next + LOOKAHEAD + 3); i++)
        for (size_t at = 0; at < offsetof(struct ggml_tensor, name); at += CACHE_LINE)
            __builtin_prefetch((const char *)pass->nodes[i] + at);
    const struct ggml_tensor *node = pass->nodes[pass->next++];
    const enum kernel kernel = kernel_for(node->op);
    if (kernel != NO_KERNEL) executor->counts[kernel][type_of(node)][is_ours]++;
}

// One stage: a chain of row operations, and the quantization of its result for the matmuls that follow.
struct row_work {
    struct row_chain chain;
    const struct matmul *matmul;  // May be NULL.
    int64_t rows, rows_per_task;
};

static void compute_rows(const void *work_, struct task_queue *queue) {
    const struct row_work *work = work_;
    do {
        const int64_t first = queue->task * work->rows_per_task, end = min(work->rows, first + work->rows_per_task);
        for (int64_t row = first; row < end; row++) {
            for (int i = 0; i < work->chain.length; i++) compute_row(work->chain.nodes[i], row);
            if (work->matmul) quantize_row(work->matmul, row);
        }
    } while (next_task(queue));
}

// Computes the row operations that come next, and then the matmuls that come after them and share their inputs.
static void compute_rows_and_matmuls(struct executor *executor, struct pass *pass) {
    struct row_work work = {0};
    struct ggml_tensor *node;
    for (; choose_kernel(executor, node = peek_node(pass)) == ROW_OP && extend_chain(&work.chain, node);)
        take_node(executor, pass, true);
    const struct ggml_tensor *first = work.chain.length ? work.chain.nodes[0] : node->src[1];
    work.rows = row_count(first);

    struct matmul matmul = {0};
    for (; choose_kernel(executor, node) <= EXPERT_MATMUL; node = peek_node(pass)) {
        const struct ggml_tensor *inputs = node->src[1];
        if (row_count(inputs) != work.rows || (work.rows > 1 && !chain_may_read(&work.chain, inputs))) break;
        if (!add_matrix(&matmul, node)) break;
        take_node(executor, pass, true);
    }
    if (matmul.n_matrices && !plan_matmul(pass, &matmul)) return;
    if (matmul.is_quantized) work.matmul = &matmul;

    const int64_t width = first->ne[0], steps = work.chain.length + 2 * matmul.is_quantized;
    work.rows_per_task = ceil_div(SMALL_WORK / 8, width);
    const bool is_small = work.rows * width * steps <= 3 * SMALL_WORK;
    if (steps) run_stage(pass->pool, compute_rows, &work, ceil_div(work.rows, work.rows_per_task), is_small);
    if (matmul.n_matrices) compute_matmul(pass, &matmul);
}

// Computes the next node, and those that are fused with it.
static void compute_next(struct executor *executor, struct pass *pass, struct ggml_tensor *node) {
    const enum kernel kernel = choose_kernel(executor, node);
    if (kernel == ROW_OP || kernel <= EXPERT_MATMUL) return compute_rows_and_matmuls(executor, pass);
    take_node(executor, pass, kernel != NO_KERNEL);
    if (kernel == ATTENTION) compute_attention(pass, node);
    else if (kernel == DELTA_NET) compute_delta_net(pass, node);
    else compute_with_ggml(pass, node);
}

static enum ggml_status compute_graph(struct executor *executor, const struct graph *graph,
                                      const struct cpu_context *settings) {
    struct pass pass = {.nodes = graph->nodes, .n_nodes = graph->n_nodes, .max_threads = max(1, settings->n_threads),
                        .workspace = &executor->workspace, .pool = take_pool(settings->n_threads)};
    if (!pass.pool) return GGML_STATUS_ALLOC_FAILED;
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (struct ggml_tensor *node; status == GGML_STATUS_SUCCESS && (node = peek_node(&pass));) {
        compute_next(executor, &pass, node);
        if (pass.is_out_of_memory) status = GGML_STATUS_ALLOC_FAILED;
        if (settings->abort_callback && settings->abort_callback(settings->abort_callback_data))
            status = GGML_STATUS_ABORTED;
    }
    executor->waits += pass.pool->waits;
    executor->n_threads = min(pass.pool->wanted, pass.pool->governor.limit);
    release_pool(pass.pool);
    return status;
}

static inline const struct ggml_tensor *owner_of(const struct ggml_tensor *tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

// Moves each matmul up to an earlier one of the same inputs, such as K's and V's to Q's, so that they can be one stage.
// This must happen before ggml assigns memory, as it would otherwise give them the same.
static inline void gather_matmuls(struct graph *graph) {
    enum { REACH = 64 };  // About the nodes of one layer.
    struct ggml_tensor **nodes = graph->nodes;
    for (int first = 0; first < graph->n_nodes; first++) {
        if (kernel_for(nodes[first]->op) > EXPERT_MATMUL) continue;
        const struct ggml_tensor *inputs = owner_of(nodes[first]->src[1]);
        for (int i = first + 1, end = min(graph->n_nodes, first + REACH); i < end; i++) {
            struct ggml_tensor *node = nodes[i];
            if (node->view_src == inputs && has_work(node)) break;  // It changes the inputs in place.
            if (!shares_inputs(nodes[first], node)) continue;
            first++;
            memmove(nodes + first + 1, nodes + first, (i - first) * sizeof *nodes);
            nodes[first] = node;
        }
    }
}
