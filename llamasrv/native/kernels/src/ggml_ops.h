// Runs ggml's own code for the nodes that have no kernel of ours, as tasks of our pool.
//
// Most of ggml's operations divide their work by a thread's index, and never wait for another thread. A task stands in
// for one such thread. The matmuls and attention do wait, so they are cut into slices, and ggml computes each slice as
// a graph of its own on one thread. The few other operations that wait run whole on the leader.

#pragma once

#include "ggml_private.h"
#include "pass.h"

// X(name after GGML_OP_, name after ggml_compute_forward_), for each operation that never calls `ggml_barrier`.
#define DIVISIBLE_OPS(X)                                                                                               \
    X(ADD, add) X(ADD_ID, add_id) X(ARGSORT, argsort) X(CLAMP, clamp) X(COL2IM_1D, col2im_1d) X(CONCAT, concat)        \
    X(CONT, cont) X(CONV_2D_DW, conv_2d_dw) X(COS, cos) X(CPY, cpy) X(CUMSUM, cumsum) X(CUSTOM, custom) X(DIV, div)    \
    X(DSV4_HC_COMB, dsv4_hc_comb) X(DSV4_HC_POST, dsv4_hc_post) X(DSV4_HC_PRE, dsv4_hc_pre) X(DUP, dup) X(FILL, fill)  \
    X(GET_ROWS, get_rows) X(GLU, glu) X(GROUP_NORM, group_norm) X(IM2COL, im2col) X(IM2COL_3D, im2col_3d)              \
    X(L2_NORM, l2_norm) X(LEAKY_RELU, leaky_relu) X(LIGHTNING_INDEXER, lightning_indexer) X(LOG, log) X(MUL, mul)      \
    X(NORM, norm) X(PAD, pad) X(PAD_REFLECT_1D, pad_reflect_1d) X(POOL_2D, pool_2d) X(REPEAT, repeat)                  \
    X(RMS_NORM, rms_norm) X(ROLL, roll) X(ROPE, rope) X(ROPE_BACK, rope_back) X(RWKV_WKV7, rwkv_wkv7) X(SCALE, scale)  \
    X(SET_ROWS, set_rows) X(SIN, sin) X(SOFT_MAX, soft_max) X(SOLVE_TRI, solve_tri) X(SQR, sqr) X(SQRT, sqrt)          \
    X(SSM_CONV, ssm_conv) X(SSM_SCAN, ssm_scan) X(SUB, sub) X(SUM_ROWS, sum_rows) X(TOP_K, top_k)                      \
    X(TOP_K_MASK, top_k_mask) X(TRI, tri) X(UNARY, unary) X(UPSCALE, upscale)

typedef void forward_function(const struct compute_params *params, struct ggml_tensor *node);

// The functions of ggml's CPU backend. An operation whose `forward` is NULL runs whole.
static struct {
    struct ggml_cplan (*plan)(const struct graph *graph, int n_threads, void *threadpool);
    enum ggml_status (*compute)(struct graph *graph, struct ggml_cplan *plan);
    forward_function *forward[GGML_OP_COUNT], *hadamard;
} ggml;

enum {
    SLICE_ROWS = 64,    // A multiple of the rows that ggml interleaves in repacked weights.
    SLICE_TOKENS = 64,  // ggml's tiled kernels need this many.
    SMALL_PRODUCT = 16 * SMALL_WORK,
};

// A node, and the size of its slices in each dimension of its result.
struct ggml_work {
    struct pass *pass;
    struct ggml_tensor *node;
    forward_function *forward;
    struct compute_params params;
    int64_t slice[GGML_MAX_DIMS];
};

// A copy of a node and its sources, to be narrowed.
struct slice {
    struct ggml_tensor node, sources[GGML_MAX_SRC];
};

static void run_as_thread(const void *work_, struct task_queue *queue) {
    const struct ggml_work *work = work_;
    struct compute_params params = work->params;
    do {
        params.ith = queue->task;
        work->forward(&params, work->node);
    } while (next_task(queue));
}

static void compute_on_this_thread(struct pass *pass, struct ggml_tensor *node) {
    struct graph graph = {.size = 1, .n_nodes = 1, .nodes = &node};
    struct ggml_cplan plan = ggml.plan(&graph, 1, NULL);
    plan.work_data = aligned_alloc(CACHE_LINE, round_up(plan.work_size + 1, CACHE_LINE));
    if (!plan.work_data || ggml.compute(&graph, &plan) != GGML_STATUS_SUCCESS) pass->is_out_of_memory = true;
    free(plan.work_data);
}

static void narrow(struct ggml_tensor *tensor, int dimension, int64_t first, int64_t count) {
    if (!tensor) return;
    tensor->data = (char *)tensor->data + first * tensor->nb[dimension];
    tensor->ne[dimension] = count;
}

// Narrows the sources of a matmul to the `count` results from `first` on, in each dimension.
static void narrow_matmul(const struct ggml_tensor *node, struct ggml_tensor **sources, const int64_t *first,
                          const int64_t *count) {
    narrow(sources[0], 1, first[0], count[0]);
    if (node->op == GGML_OP_MUL_MAT_ID) return;
    for (int i = 1; i < GGML_MAX_DIMS; i++) narrow(sources[1], i, first[i], count[i]);
    for (int i = 2; i < GGML_MAX_DIMS; i++) narrow(sources[0], i, first[i] / (node->ne[i] / sources[0]->ne[i]), 1);
}

// The same for attention, whose result has the dimensions element, head, token and slice of the batch.
static void narrow_attention(const struct ggml_tensor *node, struct ggml_tensor **sources, const int64_t *first,
                             const int64_t *count) {
    struct ggml_tensor *queries = sources[0], *mask = sources[3], *sinks = sources[4], *kv_rows = sources[5];
    narrow(queries, 1, first[2], count[2]), narrow(queries, 2, first[1], count[1]), narrow(queries, 3, first[3], 1);
    narrow(sinks, 0, first[1], count[1]), narrow(kv_rows, 1, first[3], 1), narrow(mask, 1, first[2], count[2]);
    if (mask) narrow(mask, 3, first[3] % mask->ne[3], 1);
    if (mask && count[1] == 1) narrow(mask, 2, first[1] % mask->ne[2], 1);
    for (struct ggml_tensor **cache = sources + 1; cache <= sources + 2; cache++) {
        narrow(*cache, 3, first[3] / (node->ne[3] / (*cache)->ne[3]), 1);
        if (count[1] == 1) narrow(*cache, 2, first[1] / (node->ne[1] / (*cache)->ne[2]), 1);
    }
}

static void compute_slices(const void *work_, struct task_queue *queue) {
    const struct ggml_work *work = work_;
    const struct ggml_tensor *node = work->node;
    do {
        struct slice slice = {.node = *node};
        for (int i = 0; i < GGML_MAX_SRC; i++)
            if (node->src[i]) *(slice.node.src[i] = slice.sources + i) = *node->src[i];
        int64_t first[GGML_MAX_DIMS], count[GGML_MAX_DIMS], index = queue->task;
        for (int i = 0; i < GGML_MAX_DIMS; i++) {
            const int64_t slices = ceil_div(node->ne[i], work->slice[i]);
            first[i] = index % slices * work->slice[i];
            count[i] = min(work->slice[i], node->ne[i] - first[i]);
            index /= slices;
            narrow(&slice.node, i, first[i], count[i]);
        }
        (node->op == GGML_OP_FLASH_ATTN_EXT ? narrow_attention : narrow_matmul)(node, slice.node.src, first, count);
        compute_on_this_thread(work->pass, &slice.node);
    } while (next_task(queue));
}

// Returns the size of the parts if `size` is cut into at most `parts`, in multiples of `multiple`.
static inline int64_t part_size(int64_t size, int64_t parts, int64_t multiple) {
    return round_up(ceil_div(size, parts), multiple);
}

// Sets the size of a node's slices, and returns how many there are.
static int64_t plan_slices(const struct ggml_tensor *node, int n_threads, int64_t *slice) {
    const int64_t *ne = node->ne;
    memcpy(slice, ne, sizeof node->ne);
    if (node->op == GGML_OP_FLASH_ATTN_EXT) {
        // ggml writes a contiguous result, so a slice is whole tokens or one query. ALiBi needs all heads.
        const bool has_alibi = node->op_params[1], has_few_tokens = ne[2] * ne[3] < 2 * n_threads;
        slice[2] = ne[2] < SLICE_TOKENS * n_threads ? ceil_div(ne[2], 2 * n_threads) : SLICE_TOKENS;
        if (has_few_tokens && !has_alibi) slice[1] = slice[2] = 1;
        slice[3] = 1;
    } else if (node->op == GGML_OP_MUL_MAT_ID) {
        slice[0] = part_size(ne[0], n_threads, SLICE_ROWS);
    } else {
        // Every slice converts its tokens again and reads its weights again, so there are few of them.
        const int64_t parts = ceil_div((ne[1] < SLICE_TOKENS ? 1 : 4) * n_threads, ne[2] * ne[3]);
        slice[1] = part_size(ne[1], parts, SLICE_TOKENS);
        slice[0] = part_size(ne[0], ceil_div(parts, ceil_div(ne[1], slice[1])), SLICE_ROWS);
        slice[2] = slice[3] = 1;
    }
    int64_t slices = 1;
    for (int i = 0; i < GGML_MAX_DIMS; i++) slices *= ceil_div(ne[i], slice[i]);
    return slices;
}

// Returns about how many elements a divisible operation handles.
static int64_t work_of(const struct ggml_tensor *node) {
    if (node->op == GGML_OP_CUSTOM) return INT64_MAX / 2;
    // These two touch only some rows of a table.
    if (node->op == GGML_OP_GET_ROWS) return element_count(node);
    if (node->op == GGML_OP_SET_ROWS) return element_count(node->src[0]);
    int64_t elements = element_count(node);
    for (int i = 0; i < GGML_MAX_SRC && node->src[i]; i++) elements = max(elements, element_count(node->src[i]));
    // A rotation computes sines and cosines, one element at a time.
    return node->op == GGML_OP_ROPE ? 3 * elements : elements;
}

static void compute_with_ggml(struct pass *pass, struct ggml_tensor *node) {
    const bool is_matmul = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
    const bool is_hadamard = node->op == GGML_OP_MUL_MAT && node->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD;
    struct ggml_work work = {.pass = pass, .node = node};
    work.forward = is_hadamard ? ggml.hadamard : ggml.forward[node->op];
    if (work.forward) {
        const int tasks = pass->max_threads == 1 ? 1 : min(2 * pass->max_threads, ceil_div(work_of(node), SMALL_WORK));
        const struct graph graph = {.size = 1, .n_nodes = 1, .nodes = &node};
        // ggml plans no memory for further threads where it would use only one, though it then runs them all.
        const size_t bytes = tasks * ggml.plan(&graph, 1, NULL).work_size;
        if (!reserve(pass, bytes)) return;
        work.params = (struct compute_params){.nth = tasks, .wsize = bytes, .wdata = pass->workspace->memory};
        run_stage(pass->pool, run_as_thread, &work, tasks, false);
    } else if (pass->max_threads > 1 && !is_hadamard &&
               (is_matmul ? element_count(node) * node->src[0]->ne[0] > SMALL_PRODUCT
                          : node->op == GGML_OP_FLASH_ATTN_EXT)) {
        run_stage(pass->pool, compute_slices, &work, plan_slices(node, pass->max_threads, work.slice), false);
    } else {
        compute_on_this_thread(pass, node);
    }
}
