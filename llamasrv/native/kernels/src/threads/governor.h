// Chooses how many threads to use, so that each has a core that no other program needs all the time.
//
// It looks at the threads once in each window. Those that had to share a core are dropped. From time to time it probes
// for free cores by adding threads, twice as many after each success.

#pragma once

#include "../common.h"
#include "cores.h"

enum {
    MAX_THREADS = 512,
    WINDOW = 100 * MILLISECOND,  // A cgroup's quota has the same period, so a window sees its average effect.
    MAX_PROBE_INTERVAL = 8 * WINDOW,
    // Beside a busy process of equal priority, a thread waits half of the time. A neighbour that takes less, such as a
    // process under `nice` or the server's own event loop, leaves more of the core than a shared core costs.
    STARVED_PERCENT = 38,
};

struct governor {
    int limit;         // The most threads to use now.
    int probe_size;    // The threads that the last window added.
    int64_t interval;  // From the last failed probe to the next.
    int64_t next_probe;
};

static const struct governor NEW_GOVERNOR = {.limit = MAX_THREADS};

// Returns whether a thread shared its core, given its times at the start and at the end of a window.
static bool was_starved(struct run_times start, struct run_times end) {
    int64_t waiting = end.waiting - start.waiting, ready = waiting + end.running - start.running;
    return ready > WINDOW / 4 && 100 * waiting > STARVED_PERCENT * ready;
}

// Ends a window in which `starved` of the threads shared a core. `wanted` is how many the caller would like to use.
static void govern(struct governor *governor, int64_t time, int wanted, int starved) {
    const int used = min(wanted, governor->limit), added = governor->probe_size;
    governor->probe_size = 0;
    if (starved && used > 1) {
        // Two of our own threads on one core are both starved, and one of them can stay.
        governor->limit = max(1, used - min(starved, added ? added : used / 2));
        governor->interval = added ? min(2 * governor->interval, MAX_PROBE_INTERVAL) : WINDOW;
        governor->next_probe = time + governor->interval;
    } else if (used < wanted && time >= governor->next_probe) {
        governor->probe_size = min(wanted - used, max(1, 2 * added));
        governor->limit = used + governor->probe_size;
    }
}
