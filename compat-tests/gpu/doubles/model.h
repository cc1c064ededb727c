/* The machine behind both doubles: two GPUs whose memory the host cannot touch.
 *
 * A copy is carried out as late as the vendors allow: only when someone waits for it, or has asked
 * about it more than once. What a vendor calls undefined ends the process. Statuses are those that
 * CUDA and HIP share.
 *
 * DOUBLE_DEVICES=0 is a machine without a GPU. With DOUBLE_PEER_MEMORY=1 the kernel can pin device
 * memory, as it can with a peer-memory module. */
#pragma once

#include "control.h"
#include "double_support.h"

#include <stdint.h>

enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    INJECTED = 999,
};

enum { MAX_DEVICES = 2, CAPTURE_RELAXED = 2, HANDLE_SIZE = 64 };

enum kind { DEVICE, POOL, MANAGED, PINNED, IMPORTED };

struct context {
    int device;
    unsigned long long id;
    unsigned retained, flags;
};

struct allocation {
    enum kind kind;
    char *base;
    char *bytes; /* where the model reaches them */
    size_t length;
    unsigned long long id;
    struct context *context;
    int file;
    unsigned opened, in_use;
    bool synchronous;
    struct allocation *next;
};

struct stream;
struct event;
struct kernel;

#define EXPORTED __attribute__((visibility("default")))
extern EXPORTED struct double_control double_control;
extern struct context primaries[MAX_DEVICES];
extern __thread int capture_mode;

/* Holds the model's lock to the end of the block. */
#define LOCKED int locked_ __attribute__((cleanup(model_unlock))) = model_lock()
int model_lock(void);
void model_unlock(int *unused);

int device_count(void);
const char *status_text(int status);
/* INJECTED if the test wants this call to fail. */
int fault(const char *function);
/* CAPTURE_UNSUPPORTED if a capture forbids this thread a call that allocates or waits. */
int unsafe_call(void);

struct allocation *find(const void *address);
int allocate(struct context *context, enum kind kind, size_t length, void **address);
int release(void *address, bool pinned);
int address_range(const void *address, void **base, size_t *length);
int ipc_export(void *address, void *handle);
int ipc_open(struct context *context, const void *handle, void **address);
int ipc_close(void *address);

/* Only streams that do not wait for the program's default stream exist. */
struct stream *stream_new(struct context *context, bool non_blocking);
int stream_wait(struct stream *stream);
int copy_now(void *to, const void *from, size_t length);
int fill_now(void *to, int value, size_t length);
int copy_later(struct stream *stream, void *to, const void *from, size_t length);
int launch_later(struct context *context, struct stream *stream, struct kernel *kernel,
                 unsigned blocks, unsigned threads, uint64_t argument);
struct event *event_new(struct context *context);
int event_record(struct event *event, struct stream *stream);
int event_wait(struct event *event, bool block);

/* An interpreter for the few PTX instructions that the library's kernel uses. */
struct kernel *kernel_parse(struct context *context, const char *text);
bool kernel_is(const struct kernel *kernel, const struct context *context, const char *name);
void kernel_run(const struct kernel *kernel, unsigned blocks, unsigned threads, uint64_t argument);
