// Work stealing among ggml's threads, within one node.
//
// A node has up to two phases, each a number of tasks. Every thread starts on an equal, contiguous share of them, so
// that it reads memory in one stream. Then it steals from the far ends of the others' shares, so that a slow core does
// not hold up the node. There is no barrier: threads wait for tasks to complete, never for other threads to arrive.

#pragma once

#include <sched.h>
#include <stdatomic.h>

#include "simd.h"

enum {
    PHASES = 2,
    SPINS_BEFORE_YIELD = 4096,
    CACHE_LINE_PAIR = 2 * CACHE_LINE,  // Processors fetch lines in pairs, so shared counters are this far apart.
};

// Tasks taken from one thread's share. The low 32 bits count those that it took itself, from the front, and the high
// 32 bits those that were stolen from the back.
struct share {
    _Alignas(CACHE_LINE_PAIR) _Atomic uint64_t taken[PHASES];
};

// The counters that all threads share while they compute a node. They are all 0 between nodes.
struct team {
    struct share *shares;
    _Alignas(CACHE_LINE_PAIR) _Atomic int64_t completed_tasks;  // Of the first phase.
    _Alignas(CACHE_LINE_PAIR) _Atomic int finished_threads;
};

// One thread's view of a node's computation.
struct thread {
    struct team *team;
    int ith, nth;   // This thread's index, and the number of threads, as in ggml.
    void *shared;   // Memory for this node, as much as the kernel asked for.
    void *scratch;  // Memory for this thread alone.
};

// One thread's progress through a phase.
struct task_queue {
    const struct thread *thread;
    int phase;
    int64_t size;         // Tasks in this phase, for all threads together.
    int shares_emptied;   // Shares that this thread found empty, starting with its own.
    int64_t tasks_taken;  // By this thread.
    int64_t task;         // Set by `next_task`.
    int64_t likely_next;  // The task that will follow unless another thread takes it, or -1.
};

static inline int64_t share_start(const struct task_queue *queue, int thread) {
    return queue->size * thread / queue->thread->nth;
}

// Takes a task, or returns false if none is left.
static bool next_task(struct task_queue *queue) {
    const struct thread *thread = queue->thread;
    for (; queue->shares_emptied < thread->nth; queue->shares_emptied++) {
        int owner = (thread->ith + queue->shares_emptied) % thread->nth;
        bool is_own = owner == thread->ith;
        int64_t start = share_start(queue, owner), end = share_start(queue, owner + 1);
        _Atomic uint64_t *counter = &thread->team->shares[owner].taken[queue->phase];
        if (!is_own) {  // Check with a load first, so that threads do not contend to write an empty share's counter.
            uint64_t seen = atomic_load_explicit(counter, memory_order_relaxed);
            if (start + (uint32_t)seen >= end - (int64_t)(seen >> 32)) continue;
        }
        uint64_t taken = atomic_fetch_add_explicit(counter, is_own ? 1 : 1ull << 32, memory_order_relaxed);
        start += (uint32_t)taken;
        end -= taken >> 32;
        if (start >= end) continue;
        queue->task = is_own ? start : end - 1;
        queue->likely_next = end - start == 1 ? -1 : is_own ? start + 1 : end - 2;
        queue->tasks_taken++;
        return true;
    }
    return false;
}

// Waits until every task of the first phase is complete, and its results are visible.
static void wait_for_tasks(const struct task_queue *queue) {
    _Atomic int64_t *completed = &queue->thread->team->completed_tasks;
    if (queue->tasks_taken) atomic_fetch_add_explicit(completed, queue->tasks_taken, memory_order_release);
    for (int64_t spins = 0; atomic_load_explicit(completed, memory_order_acquire) < queue->size; spins++)
        if (spins < SPINS_BEFORE_YIELD) spin_pause();
        else sched_yield();
}

// The last thread to finish clears the counters. No thread starts the next node before that, due to ggml's barrier.
static void finish_node(const struct thread *thread) {
    struct team *team = thread->team;
    if (atomic_fetch_add_explicit(&team->finished_threads, 1, memory_order_acq_rel) + 1 < thread->nth) return;
    for (int i = 0; i < thread->nth; i++)
        for (int phase = 0; phase < PHASES; phase++)
            atomic_store_explicit(&team->shares[i].taken[phase], 0, memory_order_relaxed);
    atomic_store_explicit(&team->completed_tasks, 0, memory_order_relaxed);
    atomic_store_explicit(&team->finished_threads, 0, memory_order_relaxed);
}
