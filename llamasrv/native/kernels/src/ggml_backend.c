// The library's entry points. It wraps the CPU backends that ggml makes for our contexts, and computes their graphs.

#define _GNU_SOURCE
#include <dlfcn.h>

#include "executor.h"

// A copy of one of ggml's CPU backends, with three of its functions replaced.
struct wrapper {
    struct backend backend;
    struct backend *original;
    struct executor *executor;
};

static struct backend *(*init_original)(struct device *device, const char *params);
// Another library in the process may use the same ggml, and its backends must stay as they are.
static _Thread_local struct executor *adopter;

static enum ggml_status compute_wrapped(struct backend *backend, struct graph *graph) {
    return compute_graph(((struct wrapper *)backend)->executor, graph, backend->context);
}

static void optimize_wrapped(struct backend *backend, struct graph *graph, void *params) { gather_matmuls(graph); }

static void free_wrapped(struct backend *backend) {
    struct backend *original = ((struct wrapper *)backend)->original;
    original->free(original);
    free(backend);
}

static struct backend *init_wrapped(struct device *device, const char *params) {
    struct backend *original = init_original(device, params);
    struct wrapper *wrapper = adopter && original ? malloc(sizeof *wrapper) : NULL;
    if (!wrapper) return original;
    *wrapper = (struct wrapper){*original, original, adopter};
    wrapper->backend.free = free_wrapped;
    wrapper->backend.graph_compute = compute_wrapped;
    wrapper->backend.graph_optimize = optimize_wrapped;
    return &wrapper->backend;
}

// Hooks into the CPU device, given its registry and one of its backends. Returns false and changes nothing if ggml's
// structures or functions are not as expected. The caller holds the GIL, so no two calls overlap.
bool wrap_device(struct device *device, void *reg, struct backend *sample) {
    Dl_info info;
    if (init_original) return true;
    if (device->reg != reg || sample->device != device || !dladdr((void *)device->descriptions[0], &info)) return false;
    // A portable build loads its CPU backend at run time, so that library's symbols are not global.
    void *library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return false;
    ggml.plan = dlsym(library, "ggml_graph_plan");
    ggml.compute = dlsym(library, "ggml_graph_compute");
    ggml.hadamard = dlsym(library, "ggml_compute_forward_fwht");
#define FIND(op, name) && (ggml.forward[GGML_OP_##op] = dlsym(library, "ggml_compute_forward_" #name))
    if (!(ggml.plan && ggml.compute && ggml.hadamard DIVISIBLE_OPS(FIND))) return false;
    init_original = device->init_backend;
    device->init_backend = init_wrapped;
    return true;
}

// Gives `executor` the CPU backends that the calling thread makes from now on. NULL ends that.
void adopt_backends(struct executor *executor) { adopter = executor; }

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
