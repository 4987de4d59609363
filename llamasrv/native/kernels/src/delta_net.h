// The gated delta rule: the recurrence of Qwen3.5's and Kimi's linear attention layers.
//
// Each row of a head's state evolves on its own, so a task keeps a few rows in the L1 cache through all the tokens.
// The result holds the outputs, and then the state after each of the last tokens, the latest first. Those snapshots
// are what a rejected draft is rolled back to.

#pragma once

#include "pass.h"

enum { DELTA_ROWS = 16, MAX_DELTA_SIZE = 256 };

struct delta_net {
    const struct ggml_tensor *node;
    int32_t n_snapshots;
    const struct ggml_tensor *snapshots;  // Where to write them in place of the result, or NULL.
};

static bool can_run_delta_net(const struct ggml_tensor *node) {
    for (int i = 0; i < 6; i++)
        if (!has_float_rows(node->src[i])) return false;
    const struct ggml_tensor *values = node->src[2], *gates = node->src[3];
    int64_t size = values->ne[0];
    return uses_only(node, 1, 6) && node->op_params[0] >= 1 && size % 16 == 0 && size <= MAX_DELTA_SIZE &&
           node->src[0]->ne[0] == size && node->src[1]->ne[0] == size && (gates->ne[0] == 1 || gates->ne[0] == size) &&
           is_contiguous(node->src[5]) && is_contiguous(node);
}

// Returns the floats in the result that come before the snapshots.
static int64_t delta_output_count(const struct ggml_tensor *node) { return element_count(node->src[2]); }

// Returns whether `copy` moves exactly the snapshots of `node` elsewhere, so that the kernel can write them there.
static bool copies_snapshots(const struct ggml_tensor *copy, const struct ggml_tensor *node, int32_t n_snapshots) {
    if (!copy || copy->op != GGML_OP_CPY) return false;
    const struct ggml_tensor *from = copy->src[0], *to = copy->src[1];
    const int64_t *ne = node->src[2]->ne, shape[] = {ne[0] * ne[0] * ne[1], ne[3], min(ne[2], n_snapshots), 1};
    return from->view_src == node && from->view_offs == delta_output_count(node) * sizeof(float) &&
           is_contiguous(from) && has_float_rows(to) && !memcmp(from->ne, shape, sizeof shape) &&
           !memcmp(to->ne, shape, sizeof shape);
}

// Decays one row of the state, corrects it towards `value` along the key, and returns its dot product with the query.
ALWAYS_INLINE float update_row(float *row, const float *decay, const float *key, const float *query, float value,
                               float beta, int64_t size) {
    vfloat sum = {0};
    for (int64_t i = 0; i < size; i += LANES) {
        vfloat decayed = load(row + i) * load(decay + i);
        store(row + i, decayed);
        sum = fmadd(decayed, load(key + i), sum);
    }
    vfloat delta = splat((value - reduce_sum(sum)) * beta);
    sum = (vfloat){0};
    for (int64_t i = 0; i < size; i += LANES) {
        vfloat updated = fmadd(load(key + i), delta, load(row + i));
        store(row + i, updated);
        sum = fmadd(updated, load(query + i), sum);
    }
    return reduce_sum(sum);
}

// Runs `DELTA_ROWS` rows of one head's state, from `first_row` on, through one sequence's tokens.
ALWAYS_INLINE void run_rows(const struct delta_net *net, int64_t sequence, int64_t head, int64_t first_row,
                            int64_t size) {
    const struct ggml_tensor *node = net->node, *queries = node->src[0], *keys = node->src[1], *values = node->src[2];
    const struct ggml_tensor *gates = node->src[3], *betas = node->src[4];
    int64_t n_heads = values->ne[1], n_tokens = values->ne[2], n_sequences = values->ne[3];
    int64_t state_size = n_heads * size * size, offset = (head * size + first_row) * size;
    _Alignas(CACHE_LINE) float rows[DELTA_ROWS * MAX_DELTA_SIZE], decay[MAX_DELTA_SIZE];
    size_t row_bytes = DELTA_ROWS * size * sizeof(float);
    float scale = 1 / sqrtf(size);
    memcpy(rows, (float *)node->src[5]->data + sequence * state_size + offset, row_bytes);
    for (int64_t token = 0; token < n_tokens; token++) {
        const float *query = row_at(queries, head % queries->ne[1], token, sequence / (n_sequences / queries->ne[3]));
        const float *key = row_at(keys, head % keys->ne[1], token, sequence / (n_sequences / keys->ne[3]));
        const float *value = row_at(values, head, token, sequence), *gate = row_at(gates, head, token, sequence);
        float beta = *(float *)row_at(betas, head, token, sequence), shared_decay = expf(gate[0]);
        if (gates->ne[0] == 1) for (int64_t i = 0; i < size; i += LANES) store(decay + i, splat(shared_decay));
        else for (int64_t i = 0; i < size; i++) decay[i] = expf(gate[i]);
        float *output = (float *)node->data + ((sequence * n_tokens + token) * n_heads + head) * size + first_row;
        for (int row = 0; row < DELTA_ROWS; row++)
            output[row] = scale * update_row(rows + row * size, decay, key, query, value[first_row + row], beta, size);
        int64_t age = n_tokens - 1 - token;
        if (age >= net->n_snapshots) continue;
        float *in_result = (float *)node->data + delta_output_count(node) + (age * n_sequences + sequence) * state_size;
        float *snapshot = net->snapshots ? row_at(net->snapshots, sequence, age, 0) : in_result;
        memcpy(snapshot + offset, rows, row_bytes);
    }
}

static void run_delta_tasks(const void *work, struct task_queue *queue) {
    const struct delta_net *net = work;
    const int64_t *shape = net->node->src[2]->ne, size = shape[0], blocks = size / DELTA_ROWS;
    do {
        int64_t sequence = queue->task / blocks / shape[1], head = queue->task / blocks % shape[1];
        // The usual size is compiled apart, so that its loops are unrolled.
        if (size == 128) run_rows(net, sequence, head, queue->task % blocks * DELTA_ROWS, 128);
        else run_rows(net, sequence, head, queue->task % blocks * DELTA_ROWS, size);
    } while (next_task(queue));
}

static void compute_delta_net(struct pass *pass, const struct ggml_tensor *node) {
    struct delta_net net = {node, node->op_params[0], NULL};
    // The kernel takes over the node that copies its snapshots into the cache. A single state is left to that node, as
    // others may read it from the result.
    if (net.n_snapshots > 1 && copies_snapshots(peek_node(pass), node, net.n_snapshots))
        net.snapshots = pass->nodes[pass->next++]->src[1];
    const int64_t *shape = node->src[2]->ne;
    run_stage(pass->pool, run_delta_tasks, &net, shape[3] * shape[1] * (shape[0] / DELTA_ROWS), false);
}
