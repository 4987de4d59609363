// Q8_0 weights times float32 inputs.
//
// Each lane of a vector stands for one row of weights, and that many rows make a panel. A block of a panel is turned
// that way in registers, once for all tokens, so the weights stay as the file has them.
// A result is the same sum in the same order whatever the batch's size and the number of threads.

#include "kernels.h"

enum {
    MOST_TOKENS = 64,  // In one sweep over the weights.
    MOST_BLOCKS = 16384,
};

// Each thread rounds the inputs that it needs by itself, which is quicker than waiting for the others.
static _Thread_local struct input_block input_blocks[MOST_BLOCKS];

// A panel of weights times `count` tokens, whose blocks are in the order in which they are needed.
static void sweep(const char *rows, const char *next, int64_t blocks, const struct input_block *input, int64_t count,
                  floats *sums) {
    size_t stride = blocks * BLOCK_BYTES;
    for (int64_t token = 0; token < count; token++) sums[token] = splat(0);
    for (int64_t block = 0; block < blocks; block++, input += count) {
        // Processors do not follow many short streams. The next rows are one long one, fetched at the pace of these.
        prefetch(next + block * LANES * BLOCK_BYTES, LANES * BLOCK_BYTES);

        struct weight_block weights = transpose(rows + block * BLOCK_BYTES, stride);
        int64_t token = 0;
        for (; token + ABREAST <= count; token += ABREAST) accumulate(&weights, input + token, ABREAST, sums + token);
        for (; token < count; token++) accumulate(&weights, input + token, 1, sums + token);
    }
}

// Passes repeat, so a thread remembers where it went on to from each place. A wrong guess only wastes a prefetch.
static const char *likely_successor(const char *place) {
    static _Thread_local const char *successors[1 << 12], **latest;
    if (latest) *latest = place;
    latest = &successors[(uintptr_t)place * 0x9E3779B97F4A7C15 >> (64 - 12)];
    return *latest ? *latest : place;
}

static bool can_multiply(const struct ggml_tensor *node) {
    const struct ggml_tensor *weights = node->src[0], *inputs = node->src[1];
    const int64_t *shape = weights->ne;
    // `extra` is set where ggml has rearranged the weights for a kernel of its own, such as AMX's.
    return weights->type == GGML_TYPE_Q8_0 && !weights->extra && is_packed(weights, BLOCK, BLOCK_BYTES) &&
           shape[0] <= MOST_BLOCKS * BLOCK && shape[1] % LANES == 0 && shape[2] * shape[3] == 1 &&
           inputs->type == GGML_TYPE_F32 && is_packed(inputs, 1, sizeof(float)) && is_packed(node, 1, sizeof(float)) &&
           node->op_params[1] == GGML_HINT_NONE;
}

// The work is each panel for each group of tokens, and each thread takes one stretch of it.
static void multiply(struct ggml_tensor *node, int thread, int threads, void *unused) {
    const struct ggml_tensor *weights = node->src[0], *inputs = node->src[1];
    int64_t width = weights->ne[0], blocks = width / BLOCK, height = weights->ne[1], panels = height / LANES;
    int64_t tokens = node->ne[1] * node->ne[2] * node->ne[3];
    int64_t most = least(MOST_TOKENS, MOST_BLOCKS / blocks), groups = (tokens + most - 1) / most;
    int64_t start = groups * panels * thread / threads, end = groups * panels * (thread + 1) / threads;
    if (start == end) return;

    size_t panel_bytes = LANES * weights->nb[1];
    const char *opening = element(weights, start % panels * LANES, 0, 0), *successor = likely_successor(opening);
    prefetch(opening, panel_bytes);
    struct input_block *rounded = input_blocks;
    floats sums[MOST_TOKENS];
    while (start < end) {
        int64_t group = start / panels, first = tokens * group / groups, count = tokens * (group + 1) / groups - first;
        const float *values = (const float *)inputs->data + first * width;
        for (int64_t token = 0; token < count; token++)
            for (int64_t block = 0; block < blocks; block++, values += BLOCK)
                quantize(values, &rounded[block * count + token]);

        for (; start < least(end, (group + 1) * panels); start++) {
            int64_t row = (start - group * panels) * LANES;
            const char *rows = element(weights, row, 0, 0);
            sweep(rows, start + 1 < end ? rows + panel_bytes : successor, blocks, rounded, count, sums);
            float *results = (float *)node->data + first * height + row;
            for (int64_t token = 0; token < count; token++) store(results + token * height, sums[token]);
        }
    }
}
