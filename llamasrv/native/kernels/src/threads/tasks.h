// Work stealing: how the threads of a pool take the tasks of one stage.
//
// Every thread starts on an equal, contiguous share of the tasks, so that it reads memory in one stream. Then it steals
// from the far ends of the others' shares. So a slow core does less, and a thread that never arrives is not missed.

#pragma once

#include <stdatomic.h>

#include "../simd.h"

enum { CACHE_LINE_PAIR = 2 * CACHE_LINE };  // Processors fetch lines in pairs, so shared counters are this far apart.

// The tasks of a share that nobody has taken: the first in the low 32 bits, and the end in the high 32 bits.
struct share {
    _Alignas(CACHE_LINE_PAIR) _Atomic uint64_t range;
};

// One thread's progress through one share.
struct task_queue {
    struct share *share;
    bool is_own;
    void *scratch;        // Memory for this thread alone.
    int64_t task;         // Set by `next_task`.
    int64_t likely_next;  // The task that will follow unless another thread takes it, or -1.
    int64_t tasks_taken;
};

// Does `queue->task`, and every further task that `next_task` gives.
typedef void stage_function(const void *work, struct task_queue *queue);

static inline void fill_share(struct share *share, int64_t first, int64_t end) {
    atomic_store_explicit(&share->range, (uint64_t)end << 32 | first, memory_order_release);
}

// Takes a task, or returns false if the share has none left. A task is always of the stage that is running, however
// late its thread is, as no stage ends before its tasks are done.
static bool next_task(struct task_queue *queue) {
    _Atomic uint64_t *counter = &queue->share->range;
    if (!queue->is_own) {  // A load comes first, so that threads do not contend to write an empty share.
        uint64_t seen = atomic_load_explicit(counter, memory_order_relaxed);
        if ((int32_t)seen >= (int32_t)(seen >> 32)) return false;
    }
    uint64_t range = atomic_fetch_add_explicit(counter, queue->is_own ? 1 : -(1ull << 32), memory_order_acquire);
    int64_t first = (int32_t)range, end = (int32_t)(range >> 32);
    if (first >= end) return false;
    queue->task = queue->is_own ? first : end - 1;
    queue->likely_next = end - first == 1 ? -1 : queue->is_own ? first + 1 : end - 2;
    queue->tasks_taken++;
    return true;
}
