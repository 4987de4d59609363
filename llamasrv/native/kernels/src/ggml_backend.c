// The library's entry points. It wraps the CPU backends that ggml makes for our contexts, and computes their graphs.

#define _GNU_SOURCE
#include <dlfcn.h>

#include "backend_wrapper.h"
#include "executor.h"

static enum ggml_status compute_wrapped(struct backend *backend, struct graph *graph) {
    return compute_graph(((struct wrapper *)backend)->owner, graph, backend->context);
}

static void optimize_wrapped(struct backend *backend, struct graph *graph, void *params) { gather_matmuls(graph); }

static void replace_functions(struct backend *backend) {
    backend->graph_compute = compute_wrapped;
    backend->graph_optimize = optimize_wrapped;
}

// Finds ggml's own operations, given the CPU device and one of its backends. Returns false if any is missing, or if
// ggml's structures are not as expected.
bool find_operations(struct device *device, struct backend *sample) {
    Dl_info info;
    if (sample->device != device || !dladdr((void *)device->descriptions[0], &info)) return false;
    // A portable build loads its CPU backend at run time, so that library's symbols are not global.
    void *library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return false;
    ggml.plan = dlsym(library, "ggml_graph_plan");
    ggml.compute = dlsym(library, "ggml_graph_compute");
    ggml.hadamard = dlsym(library, "ggml_compute_forward_fwht");
#define FIND(op, name) && (ggml.forward[GGML_OP_##op] = dlsym(library, "ggml_compute_forward_" #name))
    return ggml.plan && ggml.compute && ggml.hadamard DIVISIBLE_OPS(FIND);
}

// Returns an executor with no kernel enabled, or NULL if memory is short.
struct executor *executor_new(void) { return calloc(1, sizeof(struct executor)); }

void executor_free(struct executor *executor) {
    free(executor->workspace.memory);
    free(executor);
}

// Lets the kernel for `op` take nodes of this type.
void executor_enable(struct executor *executor, enum ggml_op op, enum ggml_type type) {
    executor->is_enabled[kernel_for(op)][type] = true;
}

bool executor_takes(const struct executor *executor, const struct ggml_tensor *node) {
    return choose_kernel(executor, node) != NO_KERNEL;
}

// Returns how many such nodes were taken, or declined, in all graphs so far.
int64_t executor_count(const struct executor *executor, enum ggml_op op, enum ggml_type type, bool taken) {
    return executor->counts[kernel_for(op)][type][taken];
}

int64_t executor_waits(const struct executor *executor) { return executor->waits; }
int executor_threads(const struct executor *executor) { return executor->n_threads; }

// Lets the matmul take weights of a type, given what the library for that type describes.
void add_weight_type(enum ggml_type type, const struct weight_type *code, const void *codebook, int codebook_bytes) {
    memcpy(code->codebook, codebook, codebook_bytes);
    weight_types[type] = code;
}
