// The matmul driver, for GGML_OP_MUL_MAT and GGML_OP_MUL_MAT_ID: weights of any supported type times float32 inputs.
//
// Matrices that multiply the same inputs, such as those of Q, K and V, are computed together. The inputs are quantized
// once, and the result's rows are grouped by expert. A dense matrix is one expert that every token uses. Then each task
// multiplies one panel of an expert's weights by one group of its tokens.
// It is batch-invariant: a result is the same sum in the same order, whatever the batch size and the thread count.
// The exception is the AMX build, which has one such sum below MIN_AMX_TOKENS and another from there on.

#pragma once

#include "panel_task.h"
#include "pass.h"

enum {
    MAX_GROUP_BYTES = 512 * 1024,  // A group's inputs are read again for each panel, so they should stay in L2.
    MIN_GROUP_LIMIT = 48,          // A lower limit on a group's tokens would cost more in unpacking than in misses.
    GROUP_MULTIPLE = 8,            // Groups of these sizes need no small tiles.
    MAX_MATRICES = 4,
};

// The types whose code is loaded.
static const struct weight_type *_Atomic weight_types[GGML_TYPE_COUNT];

// Rows of the result that use the same expert, as a range of `sorted_rows`.
struct expert_group {
    int32_t expert, first, count;
};

struct matrix {
    const struct ggml_tensor *node, *weights;
    const struct weight_type *type;
    void (*gemm_panel)(struct panel_task *task);
    int64_t first_panel;  // Among the panels of all the matrices.
    int64_t vector_rows;  // LANES, or 1 in a matrix with fewer rows, where each row then fills a vector.
    void *converted;  // The inputs: `struct quant_inputs` by super-block and then by row, or for AMX `bf16_inputs_of`.
    bool converts;    // If not, it reads what is converted for another matrix.
};

// Matrices with the same inputs, and the parts of their shared memory.
struct matmul {
    struct matrix matrices[MAX_MATRICES];
    int n_matrices;
    const struct ggml_tensor *inputs, *ids;
    bool is_quantized, uses_amx;
    int64_t experts, panels, input_rows, result_rows, max_group_size, group_multiple, group_count;
    size_t converted_bytes;  // For each matrix that converts.
    struct expert_group *groups;
    int32_t *sorted_rows, *expert_ends;
};

struct matmul_scratch {
    struct panel_task task;
    float *results[MAX_GROUP_TOKENS];
};

// Returns whether the node is on the allow-list of types, shapes and parameters.
static bool can_multiply(const struct ggml_tensor *node) {
    enum { ACCUMULATOR_PRECISION = 0, INPUT_PRECISION = 3 };
    const struct ggml_tensor *weights = node->src[0], *inputs = node->src[1], *ids = node->src[2];
    const struct weight_type *type = weight_types[weights->type];
    bool has_experts = node->op == GGML_OP_MUL_MAT_ID;
    int32_t precision = node->op_params[INPUT_PRECISION];
    bool may_quantize = precision == GGML_PREC_UNDEFINED || precision == GGML_PREC_Q8 || precision == GGML_PREC_Q4;
    if (!type || !uses_only(node, 1 << ACCUMULATOR_PRECISION | 1 << INPUT_PRECISION, 2 + has_experts))
        return false;
    if (!allows_float32(node->op_params[ACCUMULATOR_PRECISION])) return false;
    if (!may_quantize && (type->is_quantized || !allows_float32(precision))) return false;
    if (has_experts ? !has_rows_of(ids, GGML_TYPE_I32, sizeof(int32_t)) : weights->ne[2] != 1) return false;
    return has_rows_of(weights, weights->type, type->format.block_bytes) && weights->ne[3] == 1 && weights->ne[0] &&
           weights->ne[0] % type->format.block_size == 0 && has_float_rows(inputs) && has_float_rows(node);
}

// Returns whether `node` is a matmul that can be computed as soon as `first` can.
static bool shares_inputs(const struct ggml_tensor *first, const struct ggml_tensor *node) {
    return node->op == first->op && node->src[1] == first->src[1] && node->src[2] == first->src[2] &&
           node->src[0]->op == GGML_OP_NONE && !node->src[0]->view_src;
}

// Adds a node that `can_multiply` allows, if it can be computed with the others. Returns whether it can.
static bool add_matrix(struct matmul *matmul, const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0];
    const struct weight_type *type = weight_types[weights->type];
    if (matmul->n_matrices == MAX_MATRICES) return false;
    if (matmul->n_matrices && !(shares_inputs(matmul->matrices[0].node, node) && weights->ne[2] == matmul->experts &&
                                type->is_quantized == matmul->is_quantized))
        return false;
    const int64_t vector_rows = weights->ne[1] < LANES ? 1 : LANES;
    matmul->matrices[matmul->n_matrices++] =
        (struct matrix){.node = node, .weights = weights, .type = type, .gemm_panel = type->gemm_panel,
                        .first_panel = matmul->panels, .vector_rows = vector_rows};
    matmul->panels += ceil_div(weights->ne[1], PANEL_VECTORS * vector_rows);
    matmul->inputs = node->src[1], matmul->ids = node->src[2];
    matmul->experts = weights->ne[2], matmul->is_quantized = type->is_quantized;
    return true;
}

#ifdef __AMX_BF16__
enum {
    // Dequantizing pays from about 28 tokens. From 33, a lone sequence's drafts stay on the kernel of single tokens.
    MIN_AMX_TOKENS = 33,
    MAX_AMX_GROUP_BYTES = 1024 * 1024,  // Processors with AMX have 2 MiB of L2.
};

static bool may_use_tiles;
__attribute__((constructor)) static void ask_for_tiles(void) { may_use_tiles = request_tiles(); }

// Moves a dense, quantized matmul of enough tokens to AMX. An expert's tokens do not lie together, as a tile's must.
static void plan_for_amx(struct matmul *matmul) {
    if (!may_use_tiles || matmul->ids || !matmul->is_quantized || matmul->input_rows < MIN_AMX_TOKENS) return;
    size_t token_bytes = matmul->inputs->ne[0] * sizeof(uint16_t);
    int64_t multiple = 2 * TILE_ROWS, cached_tokens = MAX_AMX_GROUP_BYTES / token_bytes / multiple * multiple;
    matmul->uses_amx = true;
    for (int i = 0; i < matmul->n_matrices; i++)
        matmul->matrices[i].gemm_panel = matmul->matrices[i].type->gemm_amx_panel;
    matmul->max_group_size = min(MAX_GROUP_TOKENS, max(2 * multiple, cached_tokens));
    matmul->group_multiple = multiple;
    matmul->converted_bytes = round_up(matmul->input_rows, TILE_ROWS) * token_bytes;
}
#endif

// Returns the index of the matrix whose converted inputs matrix `index` reads. A type that needs no offsets can read
// any other's of its block size, so those that need some are preferred.
static int converter_for(const struct matmul *matmul, int index) {
    if (matmul->uses_amx) return 0;
    const struct quant_format *ours = &matmul->matrices[index].type->format;
    int found = -1;
    for (int i = 0; i < matmul->n_matrices; i++) {
        const struct quant_format *theirs = &matmul->matrices[i].type->format;
        if (theirs->block_size != ours->block_size) continue;
        if (offsets_kind(ours) && offsets_kind(ours) != offsets_kind(theirs)) continue;
        if (offsets_kind(theirs)) return i;
        if (found < 0) found = i;
    }
    return found;
}

// Completes a `matmul` that has all its matrices, and returns whether there is memory for it.
static bool plan_matmul(struct pass *pass, struct matmul *matmul) {
    const int64_t width = matmul->inputs->ne[0];
    size_t quantized_bytes = matmul->is_quantized * ceil_div(width, SUPER_BLOCK) * sizeof(struct quant_inputs);
    size_t token_bytes = matmul->is_quantized ? quantized_bytes : width * sizeof(float);
    int64_t cached_tokens = MAX_GROUP_BYTES / token_bytes / GROUP_MULTIPLE * GROUP_MULTIPLE;
    matmul->input_rows = row_count(matmul->inputs);
    matmul->result_rows = row_count(matmul->matrices[0].node);
    matmul->max_group_size = min(MAX_GROUP_TOKENS, max(MIN_GROUP_LIMIT, cached_tokens));
    matmul->group_multiple = GROUP_MULTIPLE;
    matmul->converted_bytes = matmul->input_rows * quantized_bytes;
#ifdef __AMX_BF16__
    plan_for_amx(matmul);
#endif
    size_t offsets[MAX_MATRICES], inputs_end = 0;
    for (int i = 0; i < matmul->n_matrices; i++) {
        offsets[i] = inputs_end;
        if ((matmul->matrices[i].converts = converter_for(matmul, i) == i)) inputs_end += matmul->converted_bytes;
    }
    const int64_t max_groups = matmul->experts + matmul->result_rows / matmul->max_group_size;
    const size_t index_bytes = (matmul->experts + matmul->result_rows) * sizeof(int32_t);
    if (!reserve(pass, inputs_end + max_groups * sizeof(struct expert_group) + index_bytes)) return false;
    char *memory = pass->workspace->memory;
    for (int i = 0; i < matmul->n_matrices; i++)
        matmul->matrices[i].converted = memory + offsets[converter_for(matmul, i)];
    matmul->groups = (struct expert_group *)(memory + inputs_end);
    matmul->expert_ends = (int32_t *)(matmul->groups + max_groups);
    matmul->sorted_rows = matmul->expert_ends + matmul->experts;
    return true;
}

// Returns the expert for a row of the result, or -1 for a row that ggml defines as 0.
static inline int32_t expert_of(const struct matmul *matmul, int64_t row) {
    if (!matmul->ids) return 0;
    int64_t used = matmul->ids->ne[0];
    int32_t expert = ((const int32_t *)row_at(matmul->ids, row / used, 0, 0))[row % used];
    return expert >= 0 && expert < matmul->experts ? expert : -1;
}

// Returns the input row for a result row. A token's experts either share one row of the inputs, or each has its own.
static inline int64_t input_row_of(const struct matmul *matmul, int64_t row) {
    if (!matmul->ids) return row;
    int64_t used = matmul->ids->ne[0], rows_per_token = matmul->inputs->ne[1];
    return row / used * rows_per_token + row % used % rows_per_token;
}

// Sorts the result's rows by expert with a counting sort, and cuts each expert's rows into groups of even size.
static void group_by_expert(struct matmul *matmul) {
    int32_t *ends = matmul->expert_ends, start = 0, groups = 0;
    memset(ends, 0, matmul->experts * sizeof *ends);
    for (int64_t row = 0; row < matmul->result_rows; row++) {
        int32_t expert = expert_of(matmul, row);
        if (expert >= 0) ends[expert]++;
        else
            for (int i = 0; i < matmul->n_matrices; i++)
                memset(flat_row(matmul->matrices[i].node, row), 0, matmul->matrices[i].node->ne[0] * sizeof(float));
    }
    for (int32_t expert = 0; expert < matmul->experts; expert++) {
        int32_t count = ends[expert];
        ends[expert] = start;
        if (!count) continue;
        int32_t size = round_up(ceil_div(count, ceil_div(count, matmul->max_group_size)), matmul->group_multiple);
        for (int32_t first = 0; first < count; first += size)
            matmul->groups[groups++] = (struct expert_group){expert, start + first, min(size, count - first)};
        start += count;
    }
    matmul->group_count = groups;
    for (int64_t row = 0; row < matmul->result_rows; row++) {
        int32_t expert = expert_of(matmul, row);
        if (expert >= 0) matmul->sorted_rows[ends[expert]++] = row;
    }
}

static inline void *converted_row(const struct matmul *matmul, const struct matrix *matrix, int64_t row) {
#ifdef __AMX_BF16__
    if (matmul->uses_amx) return bf16_inputs_of(matrix->converted, matmul->inputs->ne[0], row);
#endif
    return (struct quant_inputs *)matrix->converted + row;
}

static void quantize_row(const struct matmul *matmul, int64_t row) {
    const float *values = flat_row(matmul->inputs, row);
    const int64_t width = matmul->inputs->ne[0];
#ifdef __AMX_BF16__
    if (matmul->uses_amx) return convert_inputs(values, width, converted_row(matmul, matmul->matrices, row));
#endif
    for (const struct matrix *matrix = matmul->matrices; matrix < matmul->matrices + matmul->n_matrices; matrix++) {
        struct quant_inputs *quantized = converted_row(matmul, matrix, row);
        for (int64_t at = 0; matrix->converts && at < width; at += SUPER_BLOCK, quantized += matmul->input_rows)
            quantize_inputs(&matrix->type->format, values + at, min(SUPER_BLOCK, width - at) / BLOCK, quantized);
    }
}

// What one task multiplies.
struct panel {
    const struct matrix *matrix;
    const struct expert_group *group;
    int64_t first_row;
    const char *weights;
};

// Tasks are numbered by group, then by matrix, then by panel.
static inline struct panel panel_of_task(const struct matmul *matmul, int64_t task) {
    const struct expert_group *group = matmul->groups + task / matmul->panels;
    const struct matrix *matrix = matmul->matrices + matmul->n_matrices - 1;
    while (matrix->first_panel > task % matmul->panels) matrix--;
    const int64_t first_row = (task % matmul->panels - matrix->first_panel) * PANEL_VECTORS * matrix->vector_rows;
    return (struct panel){matrix, group, first_row, row_at(matrix->weights, first_row, group->expert, 0)};
}

// Points the thread's scratch at the inputs and the results of a panel's tokens.
static void select_tokens(const struct matmul *matmul, struct panel panel, struct matmul_scratch *scratch) {
    scratch->task.tokens = panel.group->count;
    scratch->task.panel_bytes = PANEL_ROWS * panel.matrix->weights->nb[1];
    for (int32_t t = 0; t < panel.group->count; t++) {
        int64_t row = matmul->sorted_rows[panel.group->first + t], input = input_row_of(matmul, row);
        if (matmul->is_quantized) scratch->task.inputs[t] = converted_row(matmul, panel.matrix, input);
        else scratch->task.inputs[t] = flat_row(matmul->inputs, input);
        scratch->results[t] = flat_row(panel.matrix->node, row);
    }
}

// Predicts this thread's first panel in the next matmul, from its first panel in this one. Prefetching that during the
// last task hides the cache misses at the start of each matrix, which count when decoding a single token.
// Forward passes repeat, so a hash table remembers what followed last time. A misprediction only wastes a prefetch.
static const char *predict_next_panel(const char *first_panel) {
    static _Thread_local const char *successors[1 << 12], **latest;
    if (latest) *latest = first_panel;
    // Fibonacci hashing, to 12 bits.
    latest = &successors[(uintptr_t)first_panel * 0x9E3779B97F4A7C15 >> (64 - 12)];
    return *latest ? *latest : first_panel;
}

// Multiplies a panel by the selected tokens, and stores the results.
static void multiply_panel(struct panel panel, struct matmul_scratch *scratch) {
    struct panel_task *task = &scratch->task;
    const struct ggml_tensor *weights = panel.matrix->weights;
    const int64_t first_row = panel.first_row, height = panel.matrix->vector_rows;
    // A vector that would reach past the matrix is moved back. The rows that it repeats are not stored.
    int64_t repeated[PANEL_VECTORS];
    for (int v = 0; v < PANEL_VECTORS; v++) {
        repeated[v] = max(0, first_row + (v + 1) * height - weights->ne[1]);
        task->first_rows[v] = panel.weights + (v * height - repeated[v]) * (int64_t)weights->nb[1];
    }
    task->row_stride = height > 1 ? weights->nb[1] : 0;
    memset(task->sums, 0, task->tokens * sizeof task->sums[0]);
    for (int64_t t = 0; t < task->tokens; t++)
        for (size_t at = 0; at < PANEL_ROWS; at += CACHE_LINE / sizeof(float))
            __builtin_prefetch(scratch->results[t] + first_row + at, 1, 2);
    panel.matrix->gemm_panel(task);
    for (int64_t t = 0; t < task->tokens; t++)
        for (int v = 0; v < PANEL_VECTORS; v++) {
            float *results = scratch->results[t] + first_row + v * height;
            if (height == LANES && !repeated[v]) store(results, task->sums[t][v]);
            else for (int64_t lane = repeated[v]; lane < height; lane++) *results++ = task->sums[t][v][lane];
        }
}

static void multiply_panels(const void *work, struct task_queue *queue) {
    const struct matmul *matmul = work;
    struct matmul_scratch *scratch = queue->scratch;
    scratch->task.width = matmul->inputs->ne[0];
    scratch->task.input_stride = matmul->input_rows * sizeof(struct quant_inputs);
    const char *first_panel = panel_of_task(matmul, queue->task).weights;
    const char *next_stage_panel = queue->is_own ? predict_next_panel(first_panel) : first_panel;
    struct panel selected = {0};
#ifdef __AMX_BF16__
    struct tile_config saved_tiles;
    if (matmul->uses_amx) configure_tiles(&saved_tiles);
#endif
    do {
        const struct panel panel = panel_of_task(matmul, queue->task);
        if (panel.group != selected.group || panel.matrix != selected.matrix)
            select_tokens(matmul, selected = panel, scratch);
        scratch->task.next_panel =
            queue->likely_next < 0 ? next_stage_panel : panel_of_task(matmul, queue->likely_next).weights;
        multiply_panel(panel, scratch);
    } while (next_task(queue));
#ifdef __AMX_BF16__
    if (matmul->uses_amx) restore_tiles(&saved_tiles);
#endif
}

// Computes a planned matmul, whose inputs have been through `quantize_row` if it is quantized.
static void compute_matmul(struct pass *pass, struct matmul *matmul) {
    group_by_expert(matmul);
    run_stage(pass->pool, multiply_panels, matmul, matmul->group_count * matmul->panels, false);
}
