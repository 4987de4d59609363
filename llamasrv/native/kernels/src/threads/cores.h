// What the operating system's scheduler knows about a thread, and a way to move one. Only Linux offers these.

#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <time.h>

enum { MICROSECOND = 1000, MILLISECOND = 1000 * MICROSECOND, NO_CORE = -1 };

// The nanoseconds that a thread has run, and that it has been ready to run while other threads had the cores.
struct run_times {
    int64_t running, waiting;
};

static inline int64_t read_clock(clockid_t clock) {
    struct timespec time = {0};
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

static inline int64_t now(void) { return read_clock(CLOCK_MONOTONIC); }

#ifdef __linux__
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

// How the kernel names a thread.
struct thread_id {
    _Atomic int number;
    _Atomic clockid_t clock;
};

static void identify_this_thread(struct thread_id *id) {
    clockid_t clock;
    pthread_getcpuclockid(pthread_self(), &clock);
    if (id->clock == clock) return;
    id->clock = clock;
    id->number = syscall(SYS_gettid);
}

static inline int this_core(void) { return sched_getcpu(); }

// A thread's clock counts nanoseconds while it is on a core, and otherwise stands still.
static bool is_running(const struct thread_id *id) { return read_clock(id->clock) != read_clock(id->clock); }

// Moves a thread to a core that it is allowed on, and leaves it free to move on. Two threads may do this at once: one
// that finds the other's narrowed affinity does nothing, so the original affinity is always what remains.
static void move_to_core(const struct thread_id *id, int core) {
    const int number = id->number;
    cpu_set_t allowed, only;
    if (sched_getaffinity(number, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < 2) return;
    if (core < 0 || !CPU_ISSET(core, &allowed)) return;
    CPU_ZERO(&only);
    CPU_SET(core, &only);
    if (!sched_setaffinity(number, sizeof only, &only)) sched_setaffinity(number, sizeof allowed, &allowed);
}

// Returns the next core after `core` that the calling thread is allowed on, going round, or NO_CORE if that is unknown.
static int next_core(int core) {
    cpu_set_t allowed;
    if (core < 0 || sched_getaffinity(0, sizeof allowed, &allowed)) return NO_CORE;
    do core = (core + 1) % CPU_SETSIZE;
    while (!CPU_ISSET(core, &allowed));
    return core;
}

static struct run_times run_times_of(const struct thread_id *id) {
    char text[80];
    long long running = 0, waiting = 0;
    snprintf(text, sizeof text, "/proc/self/task/%d/schedstat", id->number);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    if (file < 0) return (struct run_times){0};
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    text[length > 0 ? length : 0] = 0;
    sscanf(text, "%lld %lld", &running, &waiting);
    return (struct run_times){running, waiting};
}

#else
// Here a thread that has waited for long yields or sleeps, and the scheduler gives its core to whichever is ready.
struct thread_id {
    int number;
};

static void identify_this_thread(struct thread_id *id) {}
static inline int this_core(void) { return NO_CORE; }
static int next_core(int core) { return NO_CORE; }
static bool is_running(const struct thread_id *id) { return false; }
static void move_to_core(const struct thread_id *id, int core) {}
static struct run_times run_times_of(const struct thread_id *id) { return (struct run_times){0}; }
#endif
