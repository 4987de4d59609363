// The matmul driver, for GGML_OP_MUL_MAT and GGML_OP_MUL_MAT_ID: weights of any supported type times float32 inputs.
//
// The first phase quantizes the inputs and groups the result's rows by expert. A dense matrix is one expert that every
// token uses. The second phase multiplies each panel of an expert's weights by each group of its tokens.
// It is batch-invariant: a result is the same sum in the same order, whatever the batch size and the thread count.
// The exception is the AMX build, which has one such sum below MIN_AMX_TOKENS and another from there on.

#pragma once

#include "parallel.h"
#include "weight_types.h"

enum {
    MAX_GROUP_BYTES = 512 * 1024,  // A group's inputs are read again for each panel, so they should stay in L2.
    MIN_GROUP_LIMIT = 48,          // A lower limit on a group's tokens would cost more in unpacking than in misses.
    GROUP_MULTIPLE = 8,            // Groups of these sizes need no small tiles.
};

// Rows of the result that use the same expert, as a range of `sorted_rows`.
struct expert_group {
    int32_t expert, first, count;
};

// The sizes of a node, and the parts of its shared memory.
struct matmul {
    const struct ggml_tensor *node, *weights, *inputs, *ids;
    const struct weight_type *type;
    bool uses_amx;
    void (*gemm_panel)(struct panel_task *task);
    int64_t experts, panels, input_rows, result_rows, max_group_size, group_multiple;
    size_t converted_bytes;
    void *converted;  // The inputs: `struct quant_inputs` by super-block and then by row, or for AMX `bf16_inputs_of`.
    struct expert_group *groups;
    int32_t *group_count, *sorted_rows, *expert_ends;
};

struct matmul_scratch {
    struct panel_task task;
    float *results[MAX_GROUP_TOKENS];
};

// Returns whether the node is on the allow-list of types, shapes and parameters.
static bool can_multiply(const struct ggml_tensor *node) {
    enum { ACCUMULATOR_PRECISION = 0, INPUT_PRECISION = 3 };
    const struct ggml_tensor *weights = node->src[0], *inputs = node->src[1], *ids = node->src[2];
    const struct weight_type *type = &WEIGHT_TYPES[weights->type];
    bool has_experts = node->op == GGML_OP_MUL_MAT_ID;
    int32_t precision = node->op_params[INPUT_PRECISION];
    bool may_quantize = precision == GGML_PREC_UNDEFINED || precision == GGML_PREC_Q8 || precision == GGML_PREC_Q4;
    if (!type->gemm_panel || !uses_only(node, 1 << ACCUMULATOR_PRECISION | 1 << INPUT_PRECISION, 2 + has_experts))
        return false;
    if (!allows_float32(node->op_params[ACCUMULATOR_PRECISION])) return false;
    if (!may_quantize && (type->is_quantized || !allows_float32(precision))) return false;
    if (has_experts ? !has_rows_of(ids, GGML_TYPE_I32, sizeof(int32_t)) : weights->ne[2] != 1) return false;
    return has_rows_of(weights, weights->type, type->format.block_bytes) && weights->ne[3] == 1 && weights->ne[0] &&
           weights->ne[0] % type->format.block_size == 0 && has_float_rows(inputs) && has_float_rows(node);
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
    if (!may_use_tiles || matmul->ids || !matmul->type->is_quantized || matmul->input_rows < MIN_AMX_TOKENS) return;
    size_t token_bytes = matmul->weights->ne[0] * sizeof(uint16_t);
    int64_t multiple = 2 * TILE_ROWS, cached_tokens = MAX_AMX_GROUP_BYTES / token_bytes / multiple * multiple;
    matmul->uses_amx = true;
    matmul->gemm_panel = AMX_GEMMS[matmul->weights->type];
    matmul->max_group_size = min(MAX_GROUP_TOKENS, max(2 * multiple, cached_tokens));
    matmul->group_multiple = multiple;
    matmul->converted_bytes = round_up(matmul->input_rows, TILE_ROWS) * token_bytes;
}
#endif

// Fills in `matmul`, and returns the bytes of shared memory that it needs.
static size_t plan_matmul(const struct ggml_tensor *node, void *shared, struct matmul *matmul) {
    const struct ggml_tensor *weights = node->src[0];
    const struct weight_type *type = &WEIGHT_TYPES[weights->type];
    size_t quantized_bytes = type->is_quantized * ceil_div(weights->ne[0], SUPER_BLOCK) * sizeof(struct quant_inputs);
    size_t token_bytes = type->is_quantized ? quantized_bytes : weights->ne[0] * sizeof(float);
    int64_t cached_tokens = MAX_GROUP_BYTES / token_bytes / GROUP_MULTIPLE * GROUP_MULTIPLE;
    *matmul = (struct matmul){
        .node = node, .weights = weights, .inputs = node->src[1], .ids = node->src[2], .type = type,
        .experts = weights->ne[2],
        .panels = ceil_div(weights->ne[1], PANEL_ROWS),
        .input_rows = row_count(node->src[1]),
        .result_rows = row_count(node),
        .max_group_size = min(MAX_GROUP_TOKENS, max(MIN_GROUP_LIMIT, cached_tokens)),
        .group_multiple = GROUP_MULTIPLE,
        .gemm_panel = type->gemm_panel,
        .converted_bytes = row_count(node->src[1]) * quantized_bytes,
    };
#ifdef __AMX_BF16__
    plan_for_amx(matmul);
#endif
    uintptr_t groups = (uintptr_t)shared + matmul->converted_bytes;
    int64_t max_groups = matmul->experts + matmul->result_rows / matmul->max_group_size;
    matmul->converted = shared;
    matmul->groups = (struct expert_group *)groups;
    matmul->group_count = (int32_t *)(groups + max_groups * sizeof(struct expert_group));
    matmul->expert_ends = matmul->group_count + 1;
    matmul->sorted_rows = matmul->expert_ends + matmul->experts;
    return (uintptr_t)(matmul->sorted_rows + matmul->result_rows) - (uintptr_t)shared;
}

static size_t matmul_shared_bytes(const struct ggml_tensor *node) {
    struct matmul matmul;
    return plan_matmul(node, NULL, &matmul);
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
static void group_by_expert(const struct matmul *matmul) {
    int32_t *ends = matmul->expert_ends, start = 0, groups = 0;
    memset(ends, 0, matmul->experts * sizeof *ends);
    for (int64_t row = 0; row < matmul->result_rows; row++) {
        int32_t expert = expert_of(matmul, row);
        if (expert >= 0) ends[expert]++;
        else memset(flat_row(matmul->node, row), 0, matmul->node->ne[0] * sizeof(float));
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
    *matmul->group_count = groups;
    for (int64_t row = 0; row < matmul->result_rows; row++) {
        int32_t expert = expert_of(matmul, row);
        if (expert >= 0) matmul->sorted_rows[ends[expert]++] = row;
    }
}

static inline void *converted_row(const struct matmul *matmul, int64_t row) {
#ifdef __AMX_BF16__
    if (matmul->uses_amx) return bf16_inputs_of(matmul->converted, matmul->inputs->ne[0], row);
#endif
    return (struct quant_inputs *)matmul->converted + row;
}

static void quantize_row(const struct matmul *matmul, int64_t row) {
    const float *values = flat_row(matmul->inputs, row);
    const int64_t width = matmul->inputs->ne[0];
#ifdef __AMX_BF16__
    if (matmul->uses_amx) {
        convert_inputs(values, width, converted_row(matmul, row));
        return;
    }
#endif
    struct quant_inputs *quantized = converted_row(matmul, row);
    for (int64_t at = 0; at < width; at += SUPER_BLOCK, quantized += matmul->input_rows)
        quantize_inputs(&matmul->type->format, values + at, min(SUPER_BLOCK, width - at) / BLOCK, quantized);
}

// Points the thread's scratch at the inputs and the results of a group's tokens.
static void select_group(const struct matmul *matmul, const struct expert_group *group,
                         struct matmul_scratch *scratch) {
    scratch->task.tokens = group->count;
    for (int32_t t = 0; t < group->count; t++) {
        int64_t row = matmul->sorted_rows[group->first + t], input = input_row_of(matmul, row);
        if (matmul->type->is_quantized) scratch->task.inputs[t] = converted_row(matmul, input);
        else scratch->task.inputs[t] = flat_row(matmul->inputs, input);
        scratch->results[t] = flat_row(matmul->node, row);
    }
}

// Returns the first row of weights for a task of the second phase. Tasks are numbered by group, then by panel.
static inline const char *panel_of_task(const struct matmul *matmul, int64_t task) {
    return row_at(matmul->weights, task % matmul->panels * PANEL_ROWS, matmul->groups[task / matmul->panels].expert, 0);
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

// Runs one task of the second phase: multiplies its panel by the selected group, and stores the results.
static void matmul_panel(const struct matmul *matmul, int64_t index, struct matmul_scratch *scratch) {
    struct panel_task *task = &scratch->task;
    const char *panel = panel_of_task(matmul, index);
    int64_t first_row = index % matmul->panels * PANEL_ROWS, rows = min(PANEL_ROWS, matmul->weights->ne[1] - first_row);
    // A short last panel repeats its last row.
    for (int row = 0; row < PANEL_ROWS; row++) task->rows[row] = panel + min(row, rows - 1) * matmul->weights->nb[1];
    memset(task->sums, 0, task->tokens * sizeof task->sums[0]);
    for (int64_t t = 0; t < task->tokens; t++)
        for (size_t at = 0; at < PANEL_ROWS; at += CACHE_LINE / sizeof(float))
            __builtin_prefetch(scratch->results[t] + first_row + at, 1, 2);
    matmul->gemm_panel(task);
    for (int64_t t = 0; t < task->tokens; t++)
        if (rows == PANEL_ROWS) memcpy(scratch->results[t] + first_row, task->sums[t], sizeof task->sums[t]);
        else memcpy(scratch->results[t] + first_row, task->sums[t], rows * sizeof(float));
}

static void compute_matmul(const struct ggml_tensor *node, const int32_t *params, const struct thread *thread) {
    struct matmul matmul;
    plan_matmul(node, thread->shared, &matmul);
    int64_t rows_to_quantize = matmul.type->is_quantized ? matmul.input_rows : 0;
    struct task_queue preparation = {.thread = thread, .phase = 0, .size = rows_to_quantize + 1};
    while (next_task(&preparation))
        if (preparation.task == 0) group_by_expert(&matmul);
        else quantize_row(&matmul, preparation.task - 1);
    wait_for_tasks(&preparation);

    struct matmul_scratch *scratch = thread->scratch;
    scratch->task.width = matmul.weights->ne[0];
    scratch->task.panel_bytes = PANEL_ROWS * matmul.weights->nb[1];
    scratch->task.input_stride = matmul.input_rows * sizeof(struct quant_inputs);
    struct task_queue panels = {.thread = thread, .phase = 1, .size = *matmul.group_count * matmul.panels};
    const struct expert_group *selected = NULL;
    const char *next_node_panel = NULL;
#ifdef __AMX_BF16__
    struct tile_config saved_tiles;
    if (matmul.uses_amx) configure_tiles(&saved_tiles);
#endif
    while (next_task(&panels)) {
        if (!next_node_panel) next_node_panel = predict_next_panel(panel_of_task(&matmul, panels.task));
        const struct expert_group *group = matmul.groups + panels.task / matmul.panels;
        if (group != selected) select_group(&matmul, selected = group, scratch);
        scratch->task.next_panel =
            panels.likely_next < 0 ? next_node_panel : panel_of_task(&matmul, panels.likely_next);
        matmul_panel(&matmul, panels.task, scratch);
    }
#ifdef __AMX_BF16__
    if (matmul.uses_amx) restore_tiles(&saved_tiles);
#endif
}
