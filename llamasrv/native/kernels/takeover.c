// Hands the nodes that our kernels can compute over to them, as ggml's custom operations.

#include "attention.c"
#include "product.c"

static void replace(struct ggml_tensor *node, ggml_custom_op_t kernel, void *argument) {
    // What `ggml_custom_4d` writes.
    struct { ggml_custom_op_t kernel; int threads; void *argument; } custom = {kernel, GGML_N_TASKS_MAX, argument};
    memcpy(node->op_params, &custom, sizeof custom);
    node->op = GGML_OP_CUSTOM;
}

// llama.cpp's `cb_eval`. As it never wants a node's result, it sees them all before the graph runs in one piece.
bool take_over(struct ggml_tensor *node, bool is_asking, void *unused) {
    if (node->op == GGML_OP_MUL_MAT && can_multiply(node)) replace(node, multiply, NULL);
    if (node->op == GGML_OP_FLASH_ATTN_EXT && can_attend(node))
        replace(node, attend, (void *)(uintptr_t)(uint32_t)node->op_params[0]);
    return false;
}
