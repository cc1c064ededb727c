/* The doubles' streams and events. */
#include "model.h"

#include <stdlib.h>
#include <string.h>

enum { QUERIES_BEFORE_DONE = 3 };

/* One end of a copy. `allocation` is NULL for pageable memory. */
struct end {
    struct allocation *allocation;
    char *bytes;
};

struct work {
    struct end to, from;
    size_t length;
    enum direction direction;
    struct kernel *kernel;
    unsigned blocks, threads;
    uint64_t argument;
    struct work *next;
};

struct stream {
    struct context *context;
    struct work *first, **last;
    uint64_t started, finished;
    uint64_t failed; /* the number of the work that failed, until that is reported */
};

struct event {
    struct context *context;
    struct stream *stream;
    uint64_t after;
    unsigned queries;
};

static bool resolve(const void *address, size_t length, struct end *end)
{
    struct allocation *it = find(address);
    size_t offset = it ? (const char *)address - it->base : 0;
    *end = (struct end){it, it ? it->bytes + offset : (char *)address};
    return address && (!it || length <= it->length - offset);
}

static bool is_on_device(struct end end)
{
    return end.allocation && end.allocation->kind != PINNED;
}

static bool is_imported(struct end end)
{
    return end.allocation && end.allocation->kind == IMPORTED;
}

static void count_use(struct work *work, int change)
{
    struct double_counts *counts = &double_control.counts;
    struct allocation *ends[] = {work->to.allocation, work->from.allocation};
    for (int i = 0; i < 2; i++) {
        if (ends[i]) {
            ends[i]->in_use += change;
        }
    }
    unsigned pending = counts->pending[work->direction] += change;
    if (pending > counts->most_pending[work->direction]) {
        counts->most_pending[work->direction] = pending;
    }
}

static void enqueue(struct stream *stream, struct work work)
{
    *stream->last = memcpy(malloc(sizeof(work)), &work, sizeof(work));
    stream->last = &(*stream->last)->next;
    stream->started++;
}

static int run_until(struct stream *stream, uint64_t number)
{
    while (stream->finished < number) {
        struct work *work = stream->first;
        stream->finished++;
        if (fault("copy")) {
            stream->failed = stream->finished;
        } else if (work->kernel) {
            kernel_run(work->kernel, work->blocks, work->threads, work->argument);
        } else {
            memcpy(work->to.bytes, work->from.bytes, work->length);
        }
        if (!work->kernel) {
            count_use(work, -1);
        }
        if (!(stream->first = work->next)) {
            stream->last = &stream->first;
        }
        free(work);
    }
    if (stream->failed && stream->failed <= number) {
        stream->failed = 0;
        return INJECTED;
    }
    return OK;
}

struct stream *stream_new(struct context *context, bool non_blocking)
{
    if (!non_blocking) {
        MISUSE("a stream would wait for the program's default stream");
    }
    struct stream *stream = calloc(1, sizeof(*stream));
    stream->context = context;
    stream->last = &stream->first;
    return stream;
}

int stream_wait(struct stream *stream)
{
    return stream ? run_until(stream, stream->started) : OK;
}

int copy_now(void *to, const void *from, size_t length)
{
    struct end target, source;
    if (!resolve(to, length, &target) || !resolve(from, length, &source)) {
        return INVALID_VALUE;
    }
    memcpy(target.bytes, source.bytes, length);
    return OK;
}

int fill_now(void *to, int value, size_t length)
{
    struct end target;
    if (!resolve(to, length, &target) || !target.allocation) {
        return INVALID_VALUE;
    }
    memset(target.bytes, value, length);
    return OK;
}

int copy_later(struct stream *stream, void *to, const void *from, size_t length)
{
    struct double_counts *counts = &double_control.counts;
    struct work work = {.length = length};
    if (!stream) {
        MISUSE("a copy is put on the program's default stream");
    }
    if (!resolve(to, length, &work.to) || !resolve(from, length, &work.from)) {
        return INVALID_VALUE;
    }
    work.direction = !is_on_device(work.to)    ? TO_HOST
                     : is_on_device(work.from) ? BETWEEN_DEVICES
                                               : TO_DEVICE;
    counts->copies++;
    counts->bytes[work.direction] += length;
    counts->peer_bytes += is_imported(work.to) || is_imported(work.from) ? length : 0;
    count_use(&work, 1);
    enqueue(stream, work);
    return OK;
}

int launch_later(struct context *context, struct stream *stream, struct kernel *kernel,
                 unsigned blocks, unsigned threads, uint64_t argument)
{
    if (!stream || stream->context != context || !kernel_is(kernel, context, NULL)) {
        return INVALID_HANDLE;
    }
    if (blocks == 0 || threads == 0 || threads > 1024) {
        return INVALID_VALUE;
    }
    double_control.counts.launches++;
    enqueue(stream, (struct work){
                        .kernel = kernel, .blocks = blocks, .threads = threads, .argument = argument});
    return OK;
}

struct event *event_new(struct context *context)
{
    struct event *event = calloc(1, sizeof(*event));
    event->context = context;
    return event;
}

int event_record(struct event *event, struct stream *stream)
{
    if (!event || !stream || event->context != stream->context) {
        return INVALID_HANDLE;
    }
    *event = (struct event){event->context, stream, stream->started};
    return OK;
}

int event_wait(struct event *event, bool block)
{
    if (!event->stream) {
        return OK;
    }
    if (!block && event->stream->finished < event->after &&
        ++event->queries < QUERIES_BEFORE_DONE) {
        return NOT_READY;
    }
    return run_until(event->stream, event->after);
}
