/* What the doubles of XPMEM and KNEM share. Each is preloaded, and only one at a time.
 *
 * A process enters what it shares in a file, which the others read through /proc. An id is the
 * owner's pid below the entry's number, and ends with its process. */
#pragma once

#include "double_support.h"

#include <stdint.h>

struct entry {
    uint64_t base, size;
    int rights;
    /* XPMEM: the owner's heap, and its descriptor of the heap's file. */
    uint64_t heap;
    int heap_file;
    /* KNEM: a segment before that at `base`, and the owner's forks before it was declared. */
    uint64_t head, head_size, forks;
};

/* With `reuses` the number is the lowest free one, and else a new one. */
uint64_t ledger_add(struct entry entry, bool reuses);
/* False if the entry was removed, or its owner has died. */
bool ledger_find(uint64_t id, struct entry *entry);
/* Whether the owner has forked since it made the entry. */
bool ledger_has_forked(uint64_t id, const struct entry *entry);
/* The id must be a live one of this process. */
void ledger_remove(uint64_t id);
static inline int owner_of(uint64_t id)
{
    return (int)(uint32_t)id;
}

/* Opens another process's descriptor anew. */
int reopen(int pid, int descriptor);

/* Printed at exit as "double: made=1 ...", if the process used the double. */
extern struct counts {
    _Atomic unsigned long made, removed, attached, most_attached, bytes;
} counts;

/* Each double names the device that access() is to find. */
extern const char DEVICE[];

/* Sets errno, and gives -1. */
int refuse(int error);
