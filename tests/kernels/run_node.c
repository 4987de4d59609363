// Computes one node with the kernels, in a program of its own, so that an emulator or a sanitizer can run them.
//
// Standard input has the number of threads, then the node and each of its sources: a `ggml_tensor`, the size of its
// data, and the data. Standard output gets the result. The status is 3 if the kernels decline the node.

#include <pthread.h>
#include <stdio.h>

#include "dispatch.c"

enum { MAX_TEST_THREADS = 16, DECLINED = 3 };

static struct ggml_tensor node, sources[GGML_MAX_SRC];
static struct dispatcher *dispatcher;
static int64_t thread_count;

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

static void *run_thread(void *index) {
    compute_node(&node, (intptr_t)index, thread_count, dispatcher);
    return NULL;
}

int main(void) {
    read_exactly(&thread_count, sizeof thread_count);
    int64_t result_bytes = read_tensor(&node);
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node.src[i]) read_tensor(node.src[i] = sources + i);

    dispatcher = dispatcher_new(thread_count, NULL, NULL);
    dispatcher_enable(dispatcher, node.op, node.src[kernel_for(node.op)->typed_source]->type);
    dispatch(&node, true, dispatcher);
    if (node.op != GGML_OP_CUSTOM) return DECLINED;

    pthread_t threads[MAX_TEST_THREADS];
    for (intptr_t i = 0; i < thread_count; i++) pthread_create(threads + i, NULL, run_thread, (void *)i);
    for (int i = 0; i < thread_count; i++) pthread_join(threads[i], NULL);
    dispatcher_free(dispatcher);
    return fwrite(node.data, 1, result_bytes, stdout) != (size_t)result_bytes;
}
