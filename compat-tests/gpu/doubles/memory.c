/* The doubles' allocations, IPC and faults. Device memory is a file, mapped without access at the
 * address that the program sees. */
#include "model.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct handle {
    uint64_t inode, id;
    int32_t pid, file;
};

struct double_control double_control;
struct context primaries[MAX_DEVICES] = {{.device = 0, .id = 1}, {.device = 1, .id = 2}};
__thread int capture_mode;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct allocation *allocations;
static unsigned long long last_id;

int model_lock(void)
{
    return pthread_mutex_lock(&mutex);
}

void model_unlock(int *unused)
{
    pthread_mutex_unlock(&mutex);
}

int device_count(void)
{
    static int count = -1;
    if (count < 0) {
        const char *text = getenv("DOUBLE_DEVICES");
        count = text && !strcmp(text, "0") ? 0 : MAX_DEVICES;
    }
    return count;
}

const char *status_text(int status)
{
    return status == INJECTED ? "a fault that the test injected" : "refused by the test double";
}

int fault(const char *function)
{
    struct double_control *control = &double_control;
    if (!control->faulty || strncmp(function, control->faulty, strlen(control->faulty)) ||
        control->calls_before_fault--) {
        return OK;
    }
    control->faulty = control->fault_lasts ? control->faulty : NULL;
    control->calls_before_fault = 0;
    control->counts.faults++;
    return INJECTED;
}

int unsafe_call(void)
{
    return double_control.capturing && capture_mode != CAPTURE_RELAXED ? CAPTURE_UNSUPPORTED : OK;
}

struct allocation *find(const void *address)
{
    struct allocation *it = allocations;
    while (it && (uintptr_t)address - (uintptr_t)it->base >= it->length) {
        it = it->next;
    }
    return it;
}

static int add(struct context *context, enum kind kind, int file, size_t length, void **address)
{
    int access = PROT_READ | PROT_WRITE, flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    char *base = mmap(NULL, length, file < 0 || getenv("DOUBLE_PEER_MEMORY") ? access : PROT_NONE,
                      flags, file, 0);
    char *bytes = file < 0 ? base : mmap(NULL, length, access, flags, file, 0);
    if (base == MAP_FAILED || bytes == MAP_FAILED) {
        return OUT_OF_MEMORY;
    }
    struct allocation *it = malloc(sizeof(*it));
    *it = (struct allocation){kind, base, bytes, length, ++last_id, context, file};
    it->next = allocations;
    allocations = it;
    *address = base;
    return OK;
}

static void drop(struct allocation *it)
{
    if (it->in_use) {
        MISUSE("%p is given up while a copy uses it", it->base);
    }
    struct allocation **link = &allocations;
    while (*link != it) {
        link = &(*link)->next;
    }
    *link = it->next;
    munmap(it->base, it->length);
    if (it->file >= 0) {
        munmap(it->bytes, it->length);
        close(it->file);
    }
    free(it);
}

int allocate(struct context *context, enum kind kind, size_t length, void **address)
{
    if (length == 0 || length > (size_t)16 << 30) {
        return length ? OUT_OF_MEMORY : INVALID_VALUE;
    }
    int file = -1;
    if (kind == DEVICE || kind == POOL) {
        file = memfd_create("gpu", MFD_CLOEXEC);
        if (file < 0 || ftruncate(file, length) < 0) {
            return OUT_OF_MEMORY;
        }
    }
    double_control.counts.allocations_now += kind != PINNED;
    return add(context, kind, file, length, address);
}

int release(void *address, bool pinned)
{
    struct allocation *it = find(address);
    if (!it || it->base != address || it->kind == IMPORTED || (it->kind == PINNED) != pinned) {
        return INVALID_VALUE;
    }
    double_control.counts.allocations_now -= !pinned;
    drop(it);
    return OK;
}

int address_range(const void *address, void **base, size_t *length)
{
    struct allocation *it = find(address);
    if (!it) {
        return INVALID_VALUE;
    }
    *base = it->base;
    *length = it->length;
    return OK;
}

int ipc_export(void *address, void *handle)
{
    struct allocation *it = find(double_control.exports_instead ?: address);
    struct stat file;
    if (!it || it->kind != DEVICE || find(address)->base != address || fstat(it->file, &file) < 0) {
        return INVALID_VALUE;
    }
    memset(handle, 0xa5, HANDLE_SIZE);
    if (!double_control.exports_noise) {
        memcpy(handle, &(struct handle){file.st_ino, it->id, getpid(), it->file},
               sizeof(struct handle));
    }
    return OK;
}

int ipc_open(struct context *context, const void *bytes, void **address)
{
    struct handle handle;
    struct stat file, known;
    char path[64];
    memcpy(&handle, bytes, sizeof(handle));
    if (handle.pid == getpid()) {
        return INVALID_CONTEXT;
    }
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", handle.pid, handle.file);
    if (stat(path, &file) < 0 || file.st_ino != handle.inode) {
        return INVALID_HANDLE;
    }
    for (struct allocation *it = allocations; it; it = it->next) {
        if (it->kind == IMPORTED && it->context->device == context->device &&
            fstat(it->file, &known) == 0 && known.st_ino == handle.inode) {
            if (it->context != context) {
                return INVALID_CONTEXT;
            }
            it->opened++;
            *address = it->base;
            return OK;
        }
    }
    int descriptor = open(path, O_RDWR | O_CLOEXEC);
    if (descriptor < 0 || add(context, IMPORTED, descriptor, file.st_size, address)) {
        return INVALID_HANDLE;
    }
    allocations->opened = 1;
    double_control.counts.opens++;
    double_control.counts.open_now++;
    return OK;
}

int ipc_close(void *address)
{
    struct allocation *it = find(address);
    if (!it || it->base != address || it->kind != IMPORTED) {
        MISUSE("%p is closed, but was not opened", address);
    }
    if (--it->opened == 0) {
        double_control.counts.open_now--;
        drop(it);
    }
    return OK;
}
