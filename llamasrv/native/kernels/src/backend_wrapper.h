// Wraps the backends that ggml makes for our contexts, so that some of their functions can be replaced.

#pragma once

#include <stdlib.h>

#include "ggml_private.h"

enum { MAX_DEVICES = 64 };

// A copy of one of ggml's backends.
struct wrapper {
    struct backend backend;
    struct backend *original;
    void *owner;
};

static struct {
    struct device *device;
    struct backend *(*init_backend)(struct device *device, const char *params);
} originals[MAX_DEVICES];
// Another library in the process may use the same ggml, and its backends must stay as they are.
static _Thread_local void *adopter;

// The file that includes this one defines it.
static void replace_functions(struct backend *backend);

// Returns a device's place in `originals`, or the first free place, or MAX_DEVICES.
static int place_of(const struct device *device) {
    int i = 0;
    while (i < MAX_DEVICES && originals[i].device && originals[i].device != device) i++;
    return i;
}

static void free_wrapped(struct backend *backend) {
    struct backend *original = ((struct wrapper *)backend)->original;
    original->free(original);
    free(backend);
}

static struct backend *init_wrapped(struct device *device, const char *params) {
    struct backend *original = originals[place_of(device)].init_backend(device, params);
    struct wrapper *wrapper = adopter && original ? malloc(sizeof *wrapper) : NULL;
    if (!wrapper) return original;
    *wrapper = (struct wrapper){*original, original, adopter};
    wrapper->backend.free = free_wrapped;
    replace_functions(&wrapper->backend);
    return &wrapper->backend;
}

// Hooks into a device, given its registry. Returns false and changes nothing if ggml's structure is not as expected.
// The caller holds the GIL, so no two calls overlap.
bool wrap_device(struct device *device, void *reg) {
    const int place = place_of(device);
    if (device->reg != reg || place == MAX_DEVICES) return false;
    if (!originals[place].device) {
        originals[place].device = device, originals[place].init_backend = device->init_backend;
        device->init_backend = init_wrapped;
    }
    return true;
}

// Gives `owner` the backends of wrapped devices that the calling thread makes from now on. NULL ends that.
void adopt_backends(void *owner) { adopter = owner; }
