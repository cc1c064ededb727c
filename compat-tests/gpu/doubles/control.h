/* What a test can ask of a double, through dlsym(library, "double_control"). */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum direction { TO_HOST, TO_DEVICE, BETWEEN_DEVICES, DIRECTIONS };

struct double_counts {
    size_t bytes[DIRECTIONS];     /* of asynchronous copies that have been started */
    unsigned pending[DIRECTIONS]; /* such copies that have not finished */
    unsigned most_pending[DIRECTIONS];
    size_t peer_bytes; /* of those to or from another process's memory */
    unsigned copies, launches, opens, open_now, allocations_now, faults;
};

struct double_control {
    struct double_counts counts;
    /* The function that fails once, after `calls_before_fault` good calls. "copy" is an
     * asynchronous copy that was accepted, and whose failure the next event reports. */
    const char *faulty;
    unsigned calls_before_fault;
    /* It fails from then on, as after a kernel's crash. */
    bool fault_lasts;
    /* HIP takes each address that it does not know for part of one endless allocation. */
    bool has_arena;
    /* Another thread is capturing a stream, which forbids many calls in the default mode. */
    bool capturing;
    /* Exported handles are noise, or name this allocation in place of the right one. */
    bool exports_noise;
    void *exports_instead;
};
