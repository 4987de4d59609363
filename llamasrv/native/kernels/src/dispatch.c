// The library's entry points. `dispatch` turns the nodes that our kernels can compute into ggml's custom operations.

#include "delta_net.h"
#include "flash_attn.h"
#include "matmul.h"

enum { SAVED_PARAMS = 4 };  // How many of a node's `op_params` are saved for its kernel when they are overwritten.

// Our implementation of one ggml operation.
struct kernel {
    enum ggml_op op;
    int typed_source;  // The source whose type a node is enabled and counted by.
    bool (*can_compute)(const struct ggml_tensor *node);
    size_t (*shared_bytes)(const struct ggml_tensor *node);
    void (*compute)(const struct ggml_tensor *node, const int32_t *params, const struct thread *thread);
};

static const struct kernel KERNELS[] = {
    {GGML_OP_MUL_MAT, 0, can_multiply, matmul_shared_bytes, compute_matmul},
    {GGML_OP_MUL_MAT_ID, 0, can_multiply, matmul_shared_bytes, compute_matmul},
    {GGML_OP_FLASH_ATTN_EXT, 1, can_attend, attention_shared_bytes, compute_attention},
    {GGML_OP_GATED_DELTA_NET, 5, can_run_delta_net, delta_net_shared_bytes, compute_delta_net},
};
enum { KERNEL_COUNT = sizeof KERNELS / sizeof *KERNELS };

// One thread's working memory.
union scratch {
    struct matmul_scratch matmul;
    struct attention_scratch attention;
};

typedef bool supports_op(void *device, const struct ggml_tensor *node);

// The state of one context, which computes one graph at a time.
struct dispatcher {
    struct team team;
    int max_threads;
    union scratch *scratches;
    void *shared;  // Working memory that all threads share, sized for the largest node so far.
    size_t shared_bytes;
    void *accelerator;  // A device such as BLAS, which keeps the nodes that it supports. May be NULL.
    supports_op *accelerator_supports;
    struct ggml_tensor *last_delta_net;  // The last one taken, until any node of ours is computed.
    bool is_enabled[KERNEL_COUNT][GGML_TYPE_COUNT];
    int64_t counts[KERNEL_COUNT][GGML_TYPE_COUNT][2];  // Nodes declined, and nodes taken.
};

// The `op_params` of a node that was taken. The first three fields are what `ggml_custom_4d` writes.
struct custom_params {
    ggml_custom_op_t function;
    int tasks;
    struct dispatcher *dispatcher;
    const struct kernel *kernel;
    int32_t original[SAVED_PARAMS];
};
_Static_assert(sizeof(struct custom_params) <= GGML_MAX_OP_PARAMS, "custom_params must fit in op_params.");

static const struct kernel *kernel_for(enum ggml_op op) {
    for (int i = 0; i < KERNEL_COUNT; i++)
        if (KERNELS[i].op == op) return KERNELS + i;
    return NULL;
}

// The custom operation. ggml calls it on each of its threads, with `ith` from 0 to `nth` - 1.
static void compute_node(struct ggml_tensor *node, int ith, int nth, void *state) {
    struct dispatcher *dispatcher = state;
    struct custom_params params;
    memcpy(&params, node->op_params, sizeof params);
    nth = min(nth, dispatcher->max_threads);
    if (ith >= nth) return;
    if (!ith) dispatcher->last_delta_net = NULL;
    struct thread thread = {&dispatcher->team, ith, nth, dispatcher->shared, dispatcher->scratches + ith};
    params.kernel->compute(node, params.original, &thread);
    finish_node(&thread);
}

// Grows the shared memory, and returns whether there is enough. Its contents are dropped, as no node is running.
static bool reserve_shared(struct dispatcher *dispatcher, size_t bytes) {
    if (bytes <= dispatcher->shared_bytes) return true;
    bytes = round_up(bytes, 1 << 16);
    void *larger = aligned_alloc(CACHE_LINE, bytes);
    if (!larger) return false;
    free(dispatcher->shared);
    dispatcher->shared = larger;
    dispatcher->shared_bytes = bytes;
    return true;
}

// Drops the node that copies a delta net's snapshots into the cache, and has the kernel write them there itself.
// ggml makes that copy on one thread. A single state is left alone, as other nodes may read it from the result.
static void fuse_copy(struct ggml_tensor *copy, struct ggml_tensor *delta_net) {
    struct custom_params params;
    memcpy(&params, delta_net->op_params, sizeof params);
    struct delta_params *saved = (struct delta_params *)params.original;
    if (delta_net->op != GGML_OP_CUSTOM || saved->n_snapshots < 2) return;
    if (!copies_snapshots(copy, delta_net, saved->n_snapshots)) return;
    saved->snapshots = copy->src[1];
    memcpy(delta_net->op_params, &params, sizeof params);
    copy->op = GGML_OP_NONE;
}

// Rewrites a node into a custom operation if a kernel can compute it, and counts it. This is llama.cpp's `cb_eval`.
// It always returns false (the result is not wanted), so it sees every node first and the graph then runs unsplit.
bool dispatch(struct ggml_tensor *node, bool ask, void *state) {
    struct dispatcher *dispatcher = state;
    if (node->op == GGML_OP_CPY && node->src[0]->view_src && node->src[0]->view_src == dispatcher->last_delta_net)
        fuse_copy(node, dispatcher->last_delta_net);
    struct custom_params params;
    memcpy(&params, node->op_params, sizeof params);
    // The node may be rewritten already, as llama.cpp reuses a graph while the batch keeps its shape.
    bool is_taken = node->op == GGML_OP_CUSTOM && params.function == compute_node;
    const struct kernel *kernel = is_taken ? params.kernel : kernel_for(node->op);
    if (!kernel || !node->ne[0] || !row_count(node)) return false;
    enum ggml_type type = node->src[kernel->typed_source]->type;
    if (type >= GGML_TYPE_COUNT) return false;

    if (!is_taken && dispatcher->is_enabled[kernel - KERNELS][type] && kernel->can_compute(node)) {
        // The scheduler has given an accelerator the nodes that it supports, and it cannot run a custom one.
        bool is_on_cpu = !(dispatcher->accelerator && dispatcher->accelerator_supports(dispatcher->accelerator, node));
        is_taken = is_on_cpu && reserve_shared(dispatcher, kernel->shared_bytes(node));
        if (is_taken) {
            params = (struct custom_params){compute_node, GGML_N_TASKS_MAX, dispatcher, kernel, {0}};
            memcpy(params.original, node->op_params, sizeof params.original);
            memcpy(node->op_params, &params, sizeof params);
            if (node->op == GGML_OP_GATED_DELTA_NET) dispatcher->last_delta_net = node;
            node->op = GGML_OP_CUSTOM;
        }
    }
    dispatcher->counts[kernel - KERNELS][type][is_taken]++;
    return false;
}

void dispatcher_free(struct dispatcher *dispatcher) {
    free(dispatcher->team.shares);
    free(dispatcher->scratches);
    free(dispatcher->shared);
    free(dispatcher);
}

// Returns a dispatcher with nothing enabled, or NULL if memory is short. `accelerator` may be NULL.
struct dispatcher *dispatcher_new(int max_threads, void *accelerator, supports_op *accelerator_supports) {
    struct dispatcher *dispatcher = aligned_alloc(_Alignof(struct dispatcher), sizeof *dispatcher);
    if (!dispatcher) return NULL;
    *dispatcher = (struct dispatcher){
        .team.shares = aligned_alloc(_Alignof(struct share), max_threads * sizeof(struct share)),
        .max_threads = max_threads,
        .scratches = aligned_alloc(_Alignof(union scratch), max_threads * sizeof(union scratch)),
        .accelerator = accelerator,
        .accelerator_supports = accelerator_supports,
    };
    if (!dispatcher->team.shares || !dispatcher->scratches) {
        dispatcher_free(dispatcher);
        return NULL;
    }
    memset(dispatcher->team.shares, 0, max_threads * sizeof(struct share));
    return dispatcher;
}

// Lets the kernel for `op` take nodes of this type.
void dispatcher_enable(struct dispatcher *dispatcher, enum ggml_op op, enum ggml_type type) {
    dispatcher->is_enabled[kernel_for(op) - KERNELS][type] = true;
}

// Returns how many such nodes were taken, or declined, in all forward passes so far.
int64_t dispatcher_count(const struct dispatcher *dispatcher, enum ggml_op op, enum ggml_type type, bool taken) {
    return dispatcher->counts[kernel_for(op) - KERNELS][type][taken];
}

bool has_matmul_for(enum ggml_type type) { return type < GGML_TYPE_COUNT && WEIGHT_TYPES[type].gemm_panel; }
