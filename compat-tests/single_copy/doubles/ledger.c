#include "ledger.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LEDGER = 700 };

struct counts counts;
static uint64_t last_number;
static _Atomic uint64_t forks;
static pthread_mutex_t numbering = PTHREAD_MUTEX_INITIALIZER;

int refuse(int error)
{
    errno = error;
    return -1;
}

int access(const char *path, int mode)
{
    return strcmp(path, DEVICE) ? faccessat(AT_FDCWD, path, mode, 0) : 0;
}

int reopen(int pid, int descriptor)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", pid, descriptor);
    return openat(AT_FDCWD, path, O_RDWR | O_CLOEXEC);
}

static void start_afresh(void)
{
    int file = memfd_create("ledger", MFD_CLOEXEC);
    DEMAND(dup3(file, LEDGER, O_CLOEXEC) == LEDGER, "no descriptor for the ledger");
    close(file);
    counts = (struct counts){0};
}

__attribute__((destructor)) static void report(void)
{
    if (counts.made || counts.attached || counts.bytes) {
        fprintf(stderr, "double: made=%lu removed=%lu attached=%lu most_attached=%lu bytes=%lu\n",
                counts.made, counts.removed, counts.attached, counts.most_attached, counts.bytes);
    }
}

static off_t place_of(uint64_t id)
{
    return (id >> 32) * sizeof(struct entry);
}

static void store(uint64_t id, struct entry entry)
{
    DEMAND(pwrite(LEDGER, &entry, sizeof(entry), place_of(id)) == sizeof(entry), "no ledger");
}

/* The entry with number zero holds the count. */
static void count_fork(void)
{
    store(0, (struct entry){.size = 1, .forks = ++forks});
}

__attribute__((constructor)) static void start(void)
{
    start_afresh();
    pthread_atfork(NULL, count_fork, start_afresh);
}

bool ledger_has_forked(uint64_t id, const struct entry *entry)
{
    struct entry count;
    return ledger_find(owner_of(id), &count) && count.forks != entry->forks;
}

uint64_t ledger_add(struct entry entry, bool reuses)
{
    pthread_mutex_lock(&numbering);
    uint64_t id = (reuses ? 1 : ++last_number) << 32 | getpid();
    for (struct entry old; pread(LEDGER, &old, sizeof(old), place_of(id)) > 0 && old.size;) {
        id += 1ul << 32;
    }
    entry.forks = forks;
    store(id, entry);
    pthread_mutex_unlock(&numbering);
    counts.made++;
    return id;
}

bool ledger_find(uint64_t id, struct entry *entry)
{
    int file = reopen(owner_of(id), LEDGER);
    if (file < 0) {
        return false;
    }
    bool found = pread(file, entry, sizeof(*entry), place_of(id)) == sizeof(*entry) && entry->size;
    close(file);
    return found;
}

void ledger_remove(uint64_t id)
{
    DEMAND(owner_of(id) == getpid(), "the id is another process's");
    DEMAND(ledger_find(id, &(struct entry){0}), "the id is unknown, or was removed before");
    store(id, (struct entry){0});
    counts.removed++;
}
