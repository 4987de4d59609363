// Exposes the thread pool and its governor to test_threads.py.

#define _GNU_SOURCE
#include "threads/pool.h"

static void count_tasks(const void *counts, struct task_queue *queue) {
    do ((int *)counts)[queue->task]++;
    while (next_task(queue));
}

// Runs stages of 1 to `size` tasks, and returns how many tasks were not done exactly once by the end of their stage.
int faults_in_stages(int n_threads, int stages, int size) {
    struct pool *pool = take_pool(n_threads);
    int counts[size], faults = 0;
    for (int stage = 0; stage < stages; stage++) {
        const int tasks = 1 + stage * 7 % size;
        memset(counts, 0, sizeof counts);
        run_stage(pool, count_tasks, counts, tasks, false);
        for (int task = 0; task < size; task++) faults += counts[task] != (task < tasks);
    }
    release_pool(pool);
    return faults;
}

static _Atomic int is_frozen;

static void freeze(int signal) {
    is_frozen++;
    while (is_frozen) nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
}

// Returns how many workers of the most recently used pool are awake.
int awake_workers(void) {
    int awake = 0;
    for (int i = 1; i < idle_pools->n_started; i++) awake += !idle_pools->is_asleep[i];
    return awake;
}

// Holds that pool's sleeping workers in a signal handler, as if they never got a core, while it runs stages.
int faults_with_frozen_workers(int stages, int size) {
    const int n_threads = idle_pools->n_started;
    // Workers block every signal but a fault's.
    void (*previous)(int) = signal(SIGILL, freeze);
    for (int i = 1; i < n_threads; i++) syscall(SYS_tgkill, getpid(), idle_pools->threads[i]->id.number, SIGILL);
    while (is_frozen < n_threads - 1) sched_yield();
    const int faults = faults_in_stages(n_threads, stages, size);
    is_frozen = 0;
    signal(SIGILL, previous);
    return faults;
}

// Writes the threads that a governor uses in each window, on a machine that has `free_cores` in each.
void simulate(int wanted, int windows, const int *free_cores, int *used) {
    struct governor governor = NEW_GOVERNOR;
    for (int i = 0; i < windows; i++) {
        used[i] = min(wanted, governor.limit);
        govern(&governor, (i + 1ll) * WINDOW, wanted, max(0, used[i] - free_cores[i]));
    }
}

bool starves(int running_ms, int waiting_ms) {
    return was_starved((struct run_times){0}, (struct run_times){running_ms * MILLISECOND, waiting_ms * MILLISECOND});
}
