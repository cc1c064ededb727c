/* Ranks that all connect to each other. The calling process is their launcher. */
#pragma once

#include "support.h"

struct rank {
    int index;
    int count;
    struct peer *launcher;
    struct node node;
    ucp_ep_h *eps; /* by rank; NULL for this one */
};

/* Each rank runs `prepare` (unless NULL) before it touches the library, and `body` once it has
 * its endpoints. */
void job_run(int count, void (*prepare)(int index), void (*body)(struct rank *rank));

/* Returns the blob that rank `from` gave, which the caller frees. */
void *job_share(struct rank *rank, const void *blob, size_t length, int from);
void job_barrier(struct rank *rank);

/* Checked messages to every other rank, or to the next one. */
void job_all_to_all(struct rank *rank, size_t length);
void job_shift(struct rank *rank, size_t length);
