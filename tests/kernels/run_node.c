// Computes one node with the kernels, in a program of its own, so that an emulator or a sanitizer can run them.
//
// Standard input has the number of threads, the weight type that is linked in, and the size and bytes of its codebook.
// Then come the node and each of its sources: a `ggml_tensor`, the size of its data, and the data. Standard output gets
// the result. The status is 3 if the kernels decline the node.

#define _GNU_SOURCE
#include "executor.h"

enum { DECLINED = 3 };

const struct weight_type *describe_type(void);

static struct ggml_tensor node, sources[GGML_MAX_SRC];
static struct executor executor;

static void read_exactly(void *to, size_t bytes) {
    if (fread(to, 1, bytes, stdin) != bytes) exit(1);
}

static int64_t read_tensor(struct ggml_tensor *tensor) {
    int64_t bytes;
    read_exactly(tensor, sizeof *tensor);
    read_exactly(&bytes, sizeof bytes);
    read_exactly(tensor->data = malloc(bytes), bytes);
    return bytes;
}

int main(void) {
    struct { int64_t threads, type, codebook_bytes; } header;
    read_exactly(&header, sizeof header);
    read_exactly(describe_type()->codebook, header.codebook_bytes);
    int64_t result_bytes = read_tensor(&node);
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node.src[i]) read_tensor(node.src[i] = sources + i);

    weight_types[header.type] = describe_type();
    memset(executor.is_enabled, true, sizeof executor.is_enabled);
    if (choose_kernel(&executor, &node) == NO_KERNEL) return DECLINED;
    node.flags |= GGML_TENSOR_FLAG_COMPUTE;
    struct graph graph = {.n_nodes = 1, .nodes = &(struct ggml_tensor *){&node}};
    if (compute_graph(&executor, &graph, &(struct cpu_context){.n_threads = header.threads})) return 1;
    return fwrite(node.data, 1, result_bytes, stdout) != (size_t)result_bytes;
}
