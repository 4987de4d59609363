// Wraps a GPU's backend, and gives its wide matmuls a dequantized copy of their weights where Python has made one.

#include <stdatomic.h>

#include "backend_wrapper.h"

enum { MAX_MATRICES = 4096 };

// The layout of this and the next is repeated in Python.
struct matrix {
    struct ggml_tensor *weights;
    struct device *device;
    struct ggml_tensor *copy;  // Read only once `min_tokens` is set.
    _Atomic int64_t min_tokens;
};

struct copies {
    bool is_listing, is_enabled;
    _Atomic int32_t n_copies;
    int32_t n_matrices;
    uint64_t last_graph, last_setting;
    struct matrix matrices[MAX_MATRICES];
};

static struct matrix *find(struct copies *copies, const struct ggml_tensor *tensor) {
    for (struct matrix *matrix = copies->matrices; matrix < copies->matrices + copies->n_matrices; matrix++)
        if (matrix->weights == tensor || (matrix->min_tokens && matrix->copy == tensor)) return matrix;
    return NULL;
}

// Only a model's own tensors are quantized without being views, so these outlive every graph.
static bool is_quantized_matrix(const struct ggml_tensor *tensor) {
    const bool is_float = tensor->type == GGML_TYPE_F32 || tensor->type == GGML_TYPE_F16 || tensor->type == GGML_TYPE_BF16;
    return !is_float && tensor->op == GGML_OP_NONE && !tensor->view_src && tensor->ne[2] * tensor->ne[3] == 1;
}

// Points each matmul at its copy or at its weights. llama.cpp reuses a graph, so a node may have either already.
static void choose_weights(struct copies *copies, struct graph *graph, struct device *device) {
    for (int i = 0; i < graph->n_nodes; i++) {
        struct ggml_tensor *node = graph->nodes[i];
        if (node->op != GGML_OP_MUL_MAT) continue;
        const struct matrix *matrix = find(copies, node->src[0]);
        if (matrix) {
            const int64_t min_tokens = matrix->min_tokens, tokens = node->ne[1] * node->ne[2] * node->ne[3];
            const bool is_wide = copies->is_enabled && min_tokens && tokens >= min_tokens;
            struct ggml_tensor *chosen = is_wide ? matrix->copy : matrix->weights;
            // A backend may replay what it recorded for a graph's id, so a changed graph must lose its id.
            if (node->src[0] != chosen) node->src[0] = chosen, graph->uid = 0;
        } else if (copies->is_listing && is_quantized_matrix(node->src[0]) && copies->n_matrices < MAX_MATRICES) {
            copies->matrices[copies->n_matrices++] = (struct matrix){.weights = node->src[0], .device = device};
        }
    }
}

static enum ggml_status compute_wrapped(struct backend *backend, struct graph *graph) {
    const struct wrapper *wrapper = (struct wrapper *)backend;
    struct copies *copies = wrapper->owner;
    const uint64_t n_copies = copies->n_copies, setting = copies->is_enabled ? n_copies : 0;
    const bool is_unchanged = graph->uid && graph->uid == copies->last_graph && setting == copies->last_setting;
    if (copies->is_listing || (n_copies && !is_unchanged)) choose_weights(copies, graph, backend->device);
    copies->last_graph = graph->uid, copies->last_setting = setting;
    return wrapper->original->graph_compute(wrapper->original, graph);
}

static void replace_functions(struct backend *backend) { backend->graph_compute = compute_wrapped; }

// Lets passes of at least `min_tokens` use a finished copy. Any thread may call it.
void add_copy(struct copies *copies, int index, struct ggml_tensor *copy, int64_t min_tokens) {
    copies->matrices[index].copy = copy;
    copies->matrices[index].min_tokens = min_tokens;
    copies->n_copies++;
}
