/* Tag matching: sizes, datatypes, synchronous sends, probes and truncation. */
#include "common.h"

#include <sys/mman.h>

struct transfer {
    size_t length, capacity;
    enum layout from, to;
    bool unexpected;
    ucs_status_t unpack_status;
};

static void transfer(struct transfer t, ucs_status_t expected)
{
    static ucp_tag_t tag = 0xfedcba9876543210;
    struct buffer *out = NULL, *in = NULL;
    struct op send, recv;
    note("%zu bytes in layout %d to %zu in layout %d, %sexpected", t.length, t.from, t.capacity,
         t.to, t.unexpected ? "un" : "");
    tag++;
    if (target) {
        in = buffer_new(t.to, t.capacity);
        in->unpack_status = t.unpack_status;
    }
    if (target && !t.unexpected) {
        buffer_recv(&recv, target->worker, in, tag, WHOLE_TAG);
    }
    meet();
    if (origin) {
        out = buffer_of_pattern(t.from, t.length, tag);
        buffer_send(&send, origin->ep, out, tag);
    }
    if (target) {
        if (t.unexpected) {
            await_arrival(target->worker, tag);
            buffer_recv(&recv, target->worker, in, tag, WHOLE_TAG);
        }
        bool calls_back = recv.request;
        CHECK_STATUS(OP_WAIT(&recv), expected);
        if (expected == UCS_OK || (expected == UCS_ERR_MESSAGE_TRUNCATED && calls_back)) {
            CHECK_EQ(recv.info.sender_tag, tag);
        }
        if (expected == UCS_OK) {
            CHECK_EQ(recv.info.length, t.length);
            CHECK_BUFFER(in, t.length, tag);
        }
        buffer_free(in);
    }
    if (origin) {
        CHECK_OK(OP_WAIT(&send));
        buffer_free(out);
    }
}

static void transfer_every_kind(bool unexpected)
{
    pair_open(UCP_FEATURE_TAG);
    FOR_EACH_SIZE (size) {
        FOR_EACH_LAYOUT (from) {
            FOR_EACH_LAYOUT (to) {
                transfer((struct transfer){size, size, from, to, unexpected}, UCS_OK);
            }
        }
    }
    pair_close();
}

CASE(expected, shm, ring, tcp, self, workers)
{
    transfer_every_kind(false);
}

CASE(unexpected, shm, ring, tcp, self, workers)
{
    transfer_every_kind(true);
}

/* Catches an error of one at any threshold for short messages. */
CASE(every_small_size, shm, tcp, self)
{
    pair_open(UCP_FEATURE_TAG);
    for (size_t size = 0; size <= 17000; size++) {
        void *data = pattern_new(size, size);
        struct op send;
        if (origin) {
            op_start_send(&send, origin->ep, data, size, size);
        }
        if (target) {
            recv_pattern(target->worker, size, size);
        }
        if (origin) {
            CHECK_OK(OP_WAIT(&send));
        }
        free(data);
    }
    pair_close();
}

CASE(large_first_message, shm, ring, tcp, self)
{
    pair_open(UCP_FEATURE_TAG);
    transfer((struct transfer){LARGE, LARGE}, UCS_OK);
    pair_close();
}

/* The sender sees success, nothing past the buffer is written, and later messages are whole. */
CASE(truncation, shm, ring, tcp, self)
{
    pair_open(UCP_FEATURE_TAG);
    FOR_EACH_SIZE (size) {
        FOR_EACH_LAYOUT (to) {
            for (int unexpected = 0; size && unexpected < 2; unexpected++) {
                struct transfer t = {size, size - 1, CONTIG, to, unexpected};
                transfer(t, UCS_ERR_MESSAGE_TRUNCATED);
                t.capacity = size / 1000;
                t.from = to;
                transfer(t, UCS_ERR_MESSAGE_TRUNCATED);
            }
        }
        transfer((struct transfer){size, size}, UCS_OK);
    }
    pair_close();
}

CASE(unpack_error_fails_the_receive, shm, tcp, self, rucx_only)
{
    pair_open(UCP_FEATURE_TAG);
    FOR_EACH_SIZE (size) {
        for (int unexpected = 0; size && unexpected < 2; unexpected++) {
            transfer((struct transfer){size, size, CONTIG, GENERIC, unexpected, UCS_ERR_IO_ERROR},
                     UCS_ERR_IO_ERROR);
        }
        transfer((struct transfer){size, size}, UCS_OK);
    }
    pair_close();
}

static void *start_ones(void *context, const void *buffer, size_t count) { return context; }
static void *start_nothing(void *context, void *buffer, size_t count) { return context; }
static size_t size_of_ones(void *state) { return 256; }
static void finish_ones(void *state) {}

static ucs_status_t unpack_nothing(void *state, size_t offset, const void *source, size_t length)
{
    return UCS_ERR_UNSUPPORTED;
}

/* Gives up halfway, having written what reads as records of a ring's first lap. */
static size_t pack_ones(void *state, size_t offset, void *destination, size_t room)
{
    for (size_t at = 0; !offset && at < 128; at += 4) memcpy((char *)destination + at, &(int){1}, 4);
    return offset ? 0 : 128;
}

CASE(failed_pack_sends_nothing, shm, self, rucx_only)
{
    pair_open(UCP_FEATURE_TAG);
    pair_warm_up();
    ucp_generic_dt_ops_t ops = {start_ones, start_nothing,  size_of_ones,
                                pack_ones,  unpack_nothing, finish_ones};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE};
    CHECK_OK(ucp_dt_create_generic(&ops, NULL, &param.datatype));
    if (origin) CHECK_EQ(WAIT(ucp_tag_send_nbx(origin->ep, "", 1, 9, &param)), UCS_ERR_INVALID_PARAM);
    for (ucp_tag_t tag = 1; tag < 5; tag++) {
        if (origin) send_pattern(origin->ep, 8, tag);
        if (target) recv_pattern(target->worker, 8, tag);
        meet();
    }
    ucp_dt_destroy(param.datatype);
    pair_close();
}

CASE(synchronous_send_waits_for_the_match, shm, tcp, self, client)
{
    pair_open(UCP_FEATURE_TAG);
    FOR_EACH_SIZE (size) {
        void *data = pattern_new(size, 7);
        struct op send;
        if (origin) {
            op_start(&send, ucp_tag_send_sync_nbx(origin->ep, data, size, 7, op_send(&send)));
        }
        if (target) {
            await_arrival(target->worker, 7);
        }
        meet();
        progress_for(A_WHILE / 4);
        CHECK(!origin || !op_done(&send));
        meet();
        if (target) {
            recv_pattern(target->worker, size, 7);
        }
        if (origin) {
            CHECK_OK(OP_WAIT(&send));
        }
        free(data);
    }
    pair_close();
}

CASE(truncated_synchronous_send_completes, shm, tcp, self)
{
    pair_open(UCP_FEATURE_TAG);
    FOR_EACH_SIZE (size) {
        void *data = pattern_new(size + 1, 7);
        struct op send, recv;
        if (origin) {
            op_start(&send, ucp_tag_send_sync_nbx(origin->ep, data, size + 1, 7, op_send(&send)));
        }
        if (target) {
            op_start_recv(&recv, target->worker, NULL, 0, 7);
            CHECK_STATUS(OP_WAIT(&recv), UCS_ERR_MESSAGE_TRUNCATED);
        }
        if (origin) {
            CHECK_OK(OP_WAIT(&send));
        }
        free(data);
    }
    pair_close();
}

/* A peek leaves the message in place; a removing probe hides it from everyone else. */
static void probe_and_receive(size_t size)
{
    ucp_worker_h worker = target->worker;
    ucp_tag_recv_info_t info;
    await_arrival(worker, 0x1b);
    CHECK(!ucp_tag_probe_nb(worker, 0x2a, WHOLE_TAG, 1, &info));
    for (int peek = 0; peek < 2; peek++) {
        CHECK(ucp_tag_probe_nb(worker, 0x1f, 0xf0, 0, &info));
        CHECK_EQ(info.sender_tag, 0x1a);
        CHECK_EQ(info.length, size);
    }
    ucp_tag_message_h message = ucp_tag_probe_nb(worker, 0x1f, 0xf0, 1, &info);
    CHECK(message);
    CHECK(!ucp_tag_probe_nb(worker, 0x1a, WHOLE_TAG, 0, &info));

    struct op recv;
    struct buffer *in = buffer_new(CONTIG, size + 8);
    buffer_recv(&recv, worker, in, 0, 0);
    CHECK_OK(OP_WAIT(&recv));
    CHECK_EQ(recv.info.sender_tag, 0x1b);
    op_start(&recv, ucp_tag_msg_recv_nbx(worker, in->pointer, in->count, message,
                                         with_datatype(op_tag_recv(&recv), in->datatype)));
    CHECK_OK(OP_WAIT(&recv));
    CHECK_EQ(recv.info.sender_tag, 0x1a);
    CHECK_EQ(recv.info.length, size);
    CHECK_BUFFER(in, size, 0x1a);
    buffer_free(in);
}

CASE(probe, shm, tcp, self)
{
    pair_open(UCP_FEATURE_TAG);
    FOR_EACH_SIZE (size) {
        void *data = pattern_new(size, 0x1a);
        struct op first, second;
        if (origin) {
            op_start_send(&first, origin->ep, data, size, 0x1a);
            op_start_send(&second, origin->ep, NULL, 0, 0x1b);
        }
        if (target) {
            probe_and_receive(size);
        }
        if (origin) {
            CHECK_OK(OP_WAIT(&first));
            CHECK_OK(OP_WAIT(&second));
        }
        meet();
        free(data);
    }
    pair_close();
}

/* More than any ring, socket buffer or eager budget holds, received last first. */
CASE(backlog_received_in_reverse, shm, tcp, self)
{
    enum { COUNT = 6000, LENGTH = 5000 };
    pair_open(UCP_FEATURE_TAG);
    char *data = pattern_new(COUNT + LENGTH, 3), *in = zeroed(LENGTH);
    struct op *sends = zeroed(COUNT * sizeof(*sends)), recv;
    for (size_t i = 0; origin && i < COUNT; i++) {
        op_start_send(&sends[i], origin->ep, data + i, LENGTH, i);
    }
    meet_idle();
    for (size_t i = COUNT; target && i--;) {
        op_start_recv(&recv, target->worker, in, LENGTH, i);
        CHECK_OK(OP_WAIT(&recv));
        CHECK_PATTERN_AT(in, LENGTH, 3, i);
    }
    for (size_t i = 0; origin && i < COUNT; i++) {
        CHECK_OK(OP_WAIT(&sends[i]));
    }
    free(sends);
    free(data);
    free(in);
    pair_close();
}

/* A program may block outside the library as soon as its send has completed. */
CASE(completed_send_needs_no_more_progress, shm, tcp)
{
    pair_open(UCP_FEATURE_TAG);
    pair_warm_up();
    FOR_EACH_SIZE (size) {
        for (int i = 0; i < 20; i++) {
            origin ? send_pattern(origin->ep, size, i) : recv_pattern(target->worker, size, i);
        }
        origin ? meet_idle() : meet();
    }
    pair_close();
}

CASE(receiver_finishes_while_the_sender_computes, shm, rucx_only)
{
    pair_open(UCP_FEATURE_TAG);
    pair_warm_up();
    if (origin) {
        void *data = pattern_new(LARGE, 1);
        struct op send;
        op_start_send(&send, origin->ep, data, LARGE, 1);
        meet_idle();
        CHECK_OK(OP_WAIT(&send));
        free(data);
    } else {
        recv_pattern(target->worker, LARGE, 1);
        meet();
    }
    pair_close();
}

/* Hints change the protocol at most. Open MPI also passes bits that mean nothing. */
CASE(hints, shm, tcp, self)
{
    static const uint32_t hints[] = {UCP_OP_ATTR_FLAG_FAST_CMPL, UCP_OP_ATTR_FLAG_MULTI_SEND,
                                     UCP_OP_ATTR_FIELD_MEMORY_TYPE, UCP_OP_ATTR_FIELD_MEMH,
                                     1u << 30};
    pair_open(UCP_FEATURE_TAG);
    struct region region = region_map((origin ?: target)->context, NULL, 4 * MIB);
    char *out = region.base + 1, *in = region.base + 2 * MIB;
    FOR_EACH_SIZE (size) {
        for (size_t i = 0; i < COUNT_OF(hints); i++) {
            struct op send, recv;
            ucp_request_param_t *params[] = {op_send(&send), op_tag_recv(&recv)};
            for (int j = 0; j < 2; j++) {
                with_attr(params[j], hints[i])->memh = region.memh;
                params[j]->memory_type = size % 2 ? UCS_MEMORY_TYPE_HOST : UCS_MEMORY_TYPE_UNKNOWN;
            }
            if (origin) {
                pattern_fill(out, size, size + i);
                op_start(&send, ucp_tag_send_nbx(origin->ep, out, size, i, params[0]));
            }
            if (target) {
                op_start(&recv,
                         ucp_tag_recv_nbx(target->worker, in, size, i, WHOLE_TAG, params[1]));
                CHECK_OK(OP_WAIT(&recv));
                CHECK_PATTERN(in, size, size + i);
            }
            if (origin) {
                CHECK_OK(OP_WAIT(&send));
            }
        }
    }
    region_unmap(&region);
    pair_close();
}

/* Address space whose every `period` bytes are the same memory, apart from the last ones. */
static char *map_repeating(size_t length, size_t period)
{
    int memory = memfd_create("repeating", 0);
    char *base = mmap(NULL, length, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(base != MAP_FAILED);
    CHECK_SYS(ftruncate(memory, period));
    for (size_t offset = 0; offset + period < length; offset += period) {
        CHECK(mmap(base + offset, period, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory,
                   0) != MAP_FAILED);
    }
    close(memory);
    return base;
}

/* The period does not divide 4 GiB, so an offset that wraps at 32 bits damages the pattern. */
CASE(over_4_gib, shm, ring, tcp, soak_on_ucx)
{
    const size_t period = 3 * MIB, tail = MIB + 5, body = 1366 * period, length = body + tail;
    pair_open(UCP_FEATURE_TAG);
    char *data = map_repeating(length, period);
    struct op op;
    if (origin) {
        pattern_fill(data, period, 1);
        pattern_fill(data + body, tail, 2);
        op_start_send(&op, origin->ep, data, length, 1);
        CHECK_OK(OP_WAIT(&op));
    } else {
        op_start_recv(&op, target->worker, data, length, 1);
        CHECK_OK(OP_WAIT(&op));
        CHECK_EQ(op.info.length, length);
        CHECK_PATTERN(data, period, 1);
        CHECK_PATTERN(data + body, tail, 2);
    }
    munmap(data, length);
    pair_close();
}

/* A run of plain receives, long or short, that another datatype or a cancel may interrupt. */
static void receive_in_order(int count, int iov_every, int cancel_every)
{
    enum { TAG = 77, LENGTH = 24 };
    struct op *receives = calloc(count, sizeof(*receives));
    struct buffer **buffers = calloc(count, sizeof(*buffers));
    note("%d receives, iov every %d, cancel every %d", count, iov_every, cancel_every);
    for (int i = 1; target && i < count; i++) {
        buffers[i] = buffer_new(i % iov_every ? CONTIG : IOV, LENGTH);
        buffer_recv(&receives[i], target->worker, buffers[i], TAG, i % 2 ? WHOLE_TAG : 0xff);
        if (i % cancel_every == 0) {
            ucp_request_cancel(target->worker, receives[i].request);
        }
    }
    meet();
    for (int i = 1; origin && i < count; i++) {
        if (i % cancel_every) {
            struct op send;
            struct buffer *out = buffer_of_pattern(CONTIG, LENGTH, i);
            buffer_send(&send, origin->ep, out, TAG);
            CHECK_OK(OP_WAIT(&send));
            buffer_free(out);
        }
    }
    for (int i = 1; target && i < count; i++) {
        CHECK_STATUS(OP_WAIT(&receives[i]), i % cancel_every ? UCS_OK : UCS_ERR_CANCELED);
        CHECK_BUFFER(buffers[i], i % cancel_every ? LENGTH : 0, i);
        buffer_free(buffers[i]);
    }
    free(buffers);
    free(receives);
}

CASE(receives_match_in_order_of_posting, shm, self)
{
    enum { NEVER = 1 << 20 };
    pair_open(UCP_FEATURE_TAG);
    for (int count = 700; count > 0; count -= 222) {
        receive_in_order(count, NEVER, NEVER);
        receive_in_order(count, 300, NEVER);
        receive_in_order(count, NEVER, 30);
        receive_in_order(count, 7, 5);
    }
    pair_close();
}
