// The structures of the pinned ggml that its installed headers lack, as far as we use them.
//
// tests/kernels/test_ggml_private.py holds their offsets to ggml's source.

#pragma once

#include "ggml-cpu.h"

typedef void *unused_field;

// `ggml_cgraph`.
struct graph {
    int size, n_nodes, n_leafs;
    struct ggml_tensor **nodes;
    unused_field gradients_leafs_and_order[8];
    uint64_t uid;
};

// `ggml_backend`, with its interface.
struct backend {
    unused_field guid, get_name;
    void (*free)(struct backend *backend);
    unused_field transfers_and_plans[10];
    enum ggml_status (*graph_compute)(struct backend *backend, struct graph *graph);
    unused_field events[2];
    void (*graph_optimize)(struct backend *backend, struct graph *graph, void *params);
    struct device *device;
    struct cpu_context *context;
};

// `ggml_backend_device`, with its interface.
struct device {
    unused_field descriptions[5];
    struct backend *(*init_backend)(struct device *device, const char *params);
    unused_field buffers_and_events[9];
    void *reg;
};

// `ggml_backend_cpu_context`, which holds what llama.cpp has set for a backend.
struct cpu_context {
    int n_threads;
    unused_field threadpool, work_data, work_size;
    ggml_abort_callback abort_callback;
    void *abort_callback_data;
};

// `ggml_compute_params`.
struct compute_params {
    int ith, nth;
    size_t wsize;
    void *wdata, *threadpool;
    bool use_ref;
};
