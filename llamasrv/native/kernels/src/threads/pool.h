// A pool of threads that never waits for a thread that is not running.
//
// The leader is the thread that called us. It runs one stage after another, and takes part in each. There is no
// barrier: a stage ends when its tasks are done, whoever did them. If a thread loses its core while the others depend
// on it, one of them hands over its own core.

#pragma once

#include <signal.h>

#include "governor.h"
#include "tasks.h"

enum {
    SCRATCH_BYTES = 1 << 20,
    STACK_BYTES = 8 << 20,  // As on Linux. ggml's operations are not written for the 512 KiB of macOS.
    // A thread is suspected of having lost its core after this long. Moving it costs about as much.
    PATIENCE = 40 * MICROSECOND,
    // An idle worker spins for this long before it sleeps, which covers the host's work between two forward passes.
    MAX_SPIN = MILLISECOND,
    PAUSES_PER_LOOK = 16,
};

struct thread {
    struct share share;
    struct pool *pool;
    int index;
    void *scratch;
    struct thread_id id;
    struct run_times times;  // At the start of the governor's window.
    _Atomic bool is_working;
    _Atomic int core;    // Where it last looked for tasks.
    _Atomic int refuge;  // The core that it was taken from, and goes back to after its tasks. Or NO_CORE.
    pthread_mutex_t mutex;
    pthread_cond_t wakeup;
};

struct pool {
    _Alignas(CACHE_LINE_PAIR) _Atomic uint32_t stages_started;
    _Atomic int n_threads;  // Those that take part. The others sleep.
    _Atomic bool has_leader;
    stage_function *function;
    const void *work;
    _Alignas(CACHE_LINE_PAIR) _Atomic int64_t unfinished_tasks;
    _Alignas(CACHE_LINE_PAIR) _Atomic bool is_asleep[MAX_THREADS];
    _Atomic int leader_movers;  // The workers that are moving the leader.
    struct thread *threads[MAX_THREADS];
    _Alignas(CACHE_LINE_PAIR) struct governor governor;
    int n_started, wanted;
    int64_t window_end, waits;
    struct pool *next_idle;
};

// Does tasks until no share has any left.
static void work(struct thread *thread) {
    struct pool *pool = thread->pool;
    const int n_threads = atomic_load_explicit(&pool->n_threads, memory_order_acquire);
    if (thread->index >= n_threads) return;
    atomic_store_explicit(&thread->core, this_core(), memory_order_relaxed);
    atomic_store_explicit(&thread->is_working, true, memory_order_relaxed);
    for (int i = 0; i < n_threads; i++) {
        struct share *share = &pool->threads[(thread->index + i) % n_threads]->share;
        struct task_queue queue = {.share = share, .is_own = !i, .scratch = thread->scratch};
        if (!next_task(&queue)) continue;
        pool->function(pool->work, &queue);
        if (atomic_fetch_sub(&pool->unfinished_tasks, queue.tasks_taken) == queue.tasks_taken) break;
    }
    atomic_store_explicit(&thread->is_working, false, memory_order_relaxed);
}

static void sleep_until_woken(struct thread *thread) {
    _Atomic bool *is_asleep = &thread->pool->is_asleep[thread->index];
    pthread_mutex_lock(&thread->mutex);
    for (*is_asleep = true; *is_asleep;) pthread_cond_wait(&thread->wakeup, &thread->mutex);
    pthread_mutex_unlock(&thread->mutex);
}

// A worker that is just falling asleep is left for the next stage to wake, as waiting for its mutex could take long.
static void wake(struct thread *thread) {
    if (pthread_mutex_trylock(&thread->mutex)) return;
    thread->pool->is_asleep[thread->index] = false;
    pthread_mutex_unlock(&thread->mutex);
    pthread_cond_signal(&thread->wakeup);
}

static bool has_thread_on(const struct pool *pool, int n_threads, int core) {
    for (int i = 0; i < n_threads; i++)
        if (pool->threads[i]->core == core) return true;
    return false;
}

// Leaves a core that an earlier thread of the pool is on, and returns whether there was one. The scheduler sees no gain
// in that while another program is on each of the other cores, however little it is owed.
static bool make_way(struct thread *thread) {
    const struct pool *pool = thread->pool;
    const int ours = this_core(), n_threads = pool->n_threads;
    if (!has_thread_on(pool, thread->index, ours)) return false;
    thread->core = ours;
    int core = next_core(ours);
    for (int tries = 0; tries < n_threads && has_thread_on(pool, n_threads, core); tries++) core = next_core(core);
    // Yielding comes last, as a process under `nice` would take a whole time slice.
    if (has_thread_on(pool, n_threads, core)) {
        sched_yield();
    } else {
        thread->core = core;
        move_to_core(&thread->id, core);
    }
    return true;
}

// If the leader has lost its core, a worker trades cores with it.
static void help_leader(struct thread *thread) {
    struct pool *pool = thread->pool;
    struct thread *leader = pool->threads[0];
    const int ours = this_core(), theirs = leader->core;
    if (!pool->has_leader || is_running(&leader->id)) return;
    const bool trades = !pool->leader_movers++ && pool->has_leader;
    if (trades) {
        leader->core = ours;
        move_to_core(&leader->id, ours);
    }
    pool->leader_movers--;
    if (trades) {
        thread->core = theirs;
        move_to_core(&thread->id, theirs);
    }
}

// Returns when a stage after `seen` has started, or the worker has been woken.
static void wait_for_stage(struct thread *thread, uint32_t seen) {
    struct pool *pool = thread->pool;
    int64_t start = 0, next_look = 0;
    while (thread->index < atomic_load_explicit(&pool->n_threads, memory_order_relaxed)) {
        for (int i = 0; i < PAUSES_PER_LOOK; i++, spin_pause())
            if (atomic_load_explicit(&pool->stages_started, memory_order_relaxed) != seen) return;
        const int64_t time = now();
        if (!start) start = time, next_look = time + PATIENCE;
        if (time - start > MAX_SPIN) break;
        if (time < next_look) continue;
        if (!make_way(thread)) help_leader(thread);
        next_look = time + (time - start) / 2;
    }
    sleep_until_woken(thread);
}

static void *run_worker(void *argument) {
    struct thread *thread = argument;
    identify_this_thread(&thread->id);
    for (;;) {
        uint32_t seen = atomic_load_explicit(&thread->pool->stages_started, memory_order_acquire);
        work(thread);
        if (thread->refuge != NO_CORE) {
            thread->core = atomic_exchange(&thread->refuge, NO_CORE);
            move_to_core(&thread->id, thread->core);
        }
        wait_for_stage(thread, seen);
    }
    return NULL;
}

// The leader lends its core to a worker that has a task and no core. Returns whether there was one.
static bool help_worker(struct pool *pool) {
    for (int i = 1; i < pool->n_started; i++) {
        struct thread *worker = pool->threads[i];
        if (!worker->is_working || is_running(&worker->id)) continue;
        const int ours = this_core(), theirs = atomic_exchange(&worker->core, ours);
        if (theirs != ours) {
            worker->refuge = theirs;
            move_to_core(&worker->id, ours);
        }
        return true;
    }
    return false;
}

static void wait_for_tasks(struct pool *pool) {
    for (int64_t start = 0, next_look = 0;;) {
        for (int i = 0; i < PAUSES_PER_LOOK; i++, spin_pause())
            if (!atomic_load_explicit(&pool->unfinished_tasks, memory_order_acquire)) return;
        const int64_t time = now();
        if (!start) start = time, next_look = time + PATIENCE;
        if (time < next_look) continue;
        next_look = time + PATIENCE / 2;
        // It sleeps as briefly as the system allows. Yielding instead would earn the worker more than its fair share of
        // the core that it goes back to.
        if (help_worker(pool)) nanosleep(&(struct timespec){.tv_nsec = MICROSECOND}, NULL);
    }
}

// Adds a thread to the pool, and returns whether the system had room for it. The first stands for the leader.
static bool add_thread(struct pool *pool) {
    struct thread *thread = aligned_alloc(CACHE_LINE_PAIR, sizeof *thread + SCRATCH_BYTES);
    if (!thread) return false;
    *thread = (struct thread){
        .pool = pool, .index = pool->n_started, .scratch = thread + 1, .core = NO_CORE, .refuge = NO_CORE,
        .mutex = PTHREAD_MUTEX_INITIALIZER, .wakeup = PTHREAD_COND_INITIALIZER,
    };
    if (thread->index) {
        pthread_t handle;
        pthread_attr_t attributes;
        sigset_t all, previous;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, STACK_BYTES);
        // Signals such as Ctrl-C are for the program's own threads. A fault still has to reach its handler.
        sigfillset(&all);
        sigdelset(&all, SIGSEGV), sigdelset(&all, SIGBUS), sigdelset(&all, SIGILL);
        pthread_sigmask(SIG_SETMASK, &all, &previous);
        const int error = pthread_create(&handle, &attributes, run_worker, thread);
        pthread_sigmask(SIG_SETMASK, &previous, NULL);
        pthread_attr_destroy(&attributes);
        if (error) return free(thread), false;
    }
    pool->threads[pool->n_started++] = thread;
    return true;
}

// Lets the governor end its window if that is due, and starts the threads that it allows.
static void choose_threads(struct pool *pool) {
    const int64_t time = now();
    if (time >= pool->window_end) {
        int starved = 0;
        for (int i = 0; i < pool->n_started; i++) {
            struct thread *thread = pool->threads[i];
            struct run_times times = run_times_of(&thread->id);
            starved += was_starved(thread->times, times);
            thread->times = times;
        }
        if (pool->window_end) govern(&pool->governor, time, pool->wanted, starved);
        pool->window_end = time + WINDOW;
    }
    const int allowed = min(pool->wanted, pool->governor.limit);
    // A new thread inherits the leader's affinity, which is narrowed while the leader is being moved.
    while (pool->n_started < allowed && !pool->leader_movers && add_thread(pool)) {}
    const int n_threads = min(allowed, pool->n_started);
    if (n_threads != pool->n_threads) pool->n_threads = n_threads;
}

// Runs a stage of tasks, and returns when all are done. With `is_small`, the leader does them alone.
static void run_stage(struct pool *pool, stage_function *function, const void *work_, int64_t tasks, bool is_small) {
    if (tasks < 1) return;
    if (is_small || tasks == 1 || pool->wanted == 1) {
        struct share all = {(uint64_t)tasks << 32};
        struct task_queue queue = {.share = &all, .is_own = true, .scratch = pool->threads[0]->scratch};
        next_task(&queue);
        function(work_, &queue);
        return;
    }
    choose_threads(pool);
    const int n_shares = min(pool->n_threads, tasks);
    pool->function = function, pool->work = work_, pool->waits++;
    atomic_store_explicit(&pool->unfinished_tasks, tasks, memory_order_relaxed);
    for (int i = 0; i < n_shares; i++)
        fill_share(&pool->threads[i]->share, tasks * i / n_shares, tasks * (i + 1) / n_shares);
    atomic_store_explicit(&pool->stages_started, pool->stages_started + 1, memory_order_release);
    for (int i = 1; i < n_shares; i++)
        if (atomic_load_explicit(&pool->is_asleep[i], memory_order_relaxed)) wake(pool->threads[i]);
    work(pool->threads[0]);
    wait_for_tasks(pool);
}

// Pools belong to the process, and there are as many as graphs have ever run at the same time. So a model and its
// drafter use the same threads, and two models that run together divide the cores as two programs would.
static struct pool *idle_pools;
static pthread_mutex_t pools_mutex = PTHREAD_MUTEX_INITIALIZER;

// A forked child has none of the pools' threads.
static void forget_pools(void) {
    idle_pools = NULL;
    pools_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_pools); }

// Makes the calling thread the leader of a pool of up to `n_threads`. Returns NULL if memory is short.
static struct pool *take_pool(int n_threads) {
    pthread_mutex_lock(&pools_mutex);
    struct pool *pool = idle_pools;
    if (pool) idle_pools = pool->next_idle;
    pthread_mutex_unlock(&pools_mutex);
    if (!pool) {
        if (!(pool = aligned_alloc(CACHE_LINE_PAIR, sizeof *pool))) return NULL;
        *pool = (struct pool){.governor = NEW_GOVERNOR, .n_threads = 1};
        if (!add_thread(pool)) return free(pool), NULL;
    }
    struct thread *leader = pool->threads[0];
    const int previous = leader->id.number;
    identify_this_thread(&leader->id);
    if (leader->id.number != previous) leader->times = run_times_of(&leader->id);
    leader->core = this_core();
    pool->wanted = max(1, min(n_threads, MAX_THREADS));
    pool->waits = 0;
    pool->has_leader = true;
    return pool;
}

static void release_pool(struct pool *pool) {
    pool->has_leader = false;
    // The caller must get its thread back with the affinity that it had.
    while (pool->leader_movers) sched_yield();
    pthread_mutex_lock(&pools_mutex);
    pool->next_idle = idle_pools;
    idle_pools = pool;
    pthread_mutex_unlock(&pools_mutex);
}
