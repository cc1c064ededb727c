/* Put and get, and the flushes and fences that order them. */
#include "common.h"

#define FEATURES (UCP_FEATURE_RMA | UCP_FEATURE_AMO64)
#define WINDOW_SIZE (2 * MIB)

static void put(struct window *window, size_t offset, const void *data, size_t length)
{
    CHECK_OK(WAIT(
        ucp_put_nbx(origin->ep, data, length, window->address + offset, window->rkey, NO_PARAM)));
}

/* Leaves the operation to a later flush, as OpenSHMEM and MPI do. */
static void forget(ucs_status_ptr_t request)
{
    CHECK(!UCS_PTR_IS_ERR(request));
    if (request) {
        ucp_request_free(request);
    }
}

static void put_and_get(struct window *window, enum layout layout, size_t size, size_t offset)
{
    struct op op;
    if (origin) {
        struct buffer *out = buffer_of_pattern(layout, size, size);
        op_start(&op, ucp_put_nbx(origin->ep, out->pointer, layout == CONTIG ? size : out->count,
                                  window->address + offset, window->rkey,
                                  layout == CONTIG ? op_send(&op)
                                                   : with_datatype(op_send(&op), out->datatype)));
        CHECK_OK(OP_WAIT(&op));
        buffer_free(out);
        CHECK_OK(ep_flush(origin->ep));
    }
    meet();
    if (target) {
        char *start = window->local.base + offset;
        CHECK_PATTERN(start, size, size);
        CHECK(start[-1] == 0 && start[size] == 0);
        pattern_fill(start, size, ~size);
    }
    meet();
    if (origin) {
        struct buffer *in = buffer_new(CONTIG, size);
        op_start(&op, ucp_get_nbx(origin->ep, in->pointer, size, window->address + offset,
                                  window->rkey, op_send(&op)));
        CHECK_OK(OP_WAIT(&op));
        CHECK_BUFFER(in, size, ~size);
        buffer_free(in);
    }
    meet();
}

static void every_size(enum layout layout)
{
    pair_open(FEATURES);
    FOR_EACH_MEMORY (memory) {
        struct window window = window_open(memory, WINDOW_SIZE);
        FOR_EACH_SIZE (size) {
            if (size || layout == CONTIG || is_rucx()) { /* stock UCX fails an empty iov */
                put_and_get(&window, layout, size, 4093);
            }
        }
        window_close(&window);
    }
    pair_close();
}

CASE(contiguous, shm, ring, tcp, self, client, client_tcp)
{
    every_size(CONTIG);
}

CASE(put_from_iov, shm, tcp, self)
{
    every_size(IOV);
}

/* Stock UCX has no protocol for these lists on host transports. */
CASE(put_lists, shm, tcp, self, rucx_only)
{
    enum { PARTS = 3 };
    static const size_t lengths[PARTS] = {10, 70000, 3000};
    pair_open(FEATURES);
    struct window windows[PARTS];
    void *buffers[PARTS];
    uint64_t addresses[PARTS];
    ucp_rkey_h rkeys[PARTS];
    for (int i = 0; i < PARTS; i++) {
        windows[i] = window_open(i % 2 ? ALLOCATED : REGISTERED, lengths[i]);
        buffers[i] = pattern_new(lengths[i], i);
        addresses[i] = windows[i].address;
        rkeys[i] = windows[i].rkey;
    }
    if (origin) {
        ucp_dt_local_sgl_t local = {UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS,
                                    buffers, lengths};
        ucp_dt_remote_sgl_t remote = {UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS |
                                          UCP_DT_REMOTE_SGL_FIELD_LENGTHS |
                                          UCP_DT_REMOTE_SGL_FIELD_RKEYS,
                                      addresses, lengths, rkeys};
        struct op op;
        with_attr(with_datatype(op_send(&op), ucp_dt_make_sgl()),
                  UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE |
                      UCP_OP_ATTR_FIELD_REMOTE_COUNT);
        op.param.remote_datatype = ucp_dt_make_sgl();
        op.param.remote = &remote;
        op.param.remote_count = PARTS;
        op_start(&op, ucp_put_nbx(origin->ep, &local, PARTS, UCP_REMOTE_ADDR_INVALID,
                                  UCP_RKEY_INVALID, &op.param));
        CHECK_OK(OP_WAIT(&op));
        CHECK_OK(ep_flush(origin->ep));
    }
    meet();
    for (int i = 0; i < PARTS; i++) {
        if (target) {
            CHECK_PATTERN(windows[i].local.base, lengths[i], i);
        }
        window_close(&windows[i]);
        free(buffers[i]);
    }
    pair_close();
}

/* A flush alone completes everything before it: puts at the target and gets at the origin. */
static void flush_completes(bool whole_worker)
{
    enum { PARTS = 512, PART = WINDOW_SIZE / 2 / PARTS, HALF = WINDOW_SIZE / 2 };
    pair_open(FEATURES);
    char *out = pattern_new(HALF, 1);
    FOR_EACH_MEMORY (memory) {
        struct window window = window_open(memory, WINDOW_SIZE);
        char *in = zeroed(HALF);
        if (target) {
            pattern_fill(window.local.base + HALF, HALF, 2);
        }
        meet();
        if (origin) {
            for (size_t at = 0; at < HALF; at += PART) {
                uint64_t address = window.address + at;
                forget(ucp_put_nbx(origin->ep, out + at, PART, address, window.rkey, NO_PARAM));
                forget(
                    ucp_get_nbx(origin->ep, in + at, PART, address + HALF, window.rkey, NO_PARAM));
            }
            struct op op;
            op_start(&op, whole_worker ? ucp_worker_flush_nbx(origin->worker, op_send(&op))
                                       : ucp_ep_flush_nbx(origin->ep, op_send(&op)));
            CHECK_OK(OP_WAIT(&op));
            CHECK_PATTERN(in, HALF, 2);
        }
        meet();
        if (target) {
            CHECK_PATTERN(window.local.base, HALF, 1);
        }
        window_close(&window);
        free(in);
    }
    free(out);
    pair_close();
}

CASE(endpoint_flush, shm, tcp, self)
{
    flush_completes(false);
}

CASE(worker_flush, shm, tcp, self)
{
    flush_completes(true);
}

/* However a put travels, a flush that has completed means that the target's memory holds it. */
CASE(flush_does_not_outrun_a_put, shm, tcp)
{
    pair_open(FEATURES | UCP_FEATURE_TAG);
    pair_warm_up();
    struct window window = window_open(REGISTERED, 8);
    bool flushed;
    meet_idle();
    if (origin) {
        struct op flushes[2];
        forget(ucp_put_nbx(origin->ep, "flushed", 8, window.address, window.rkey, NO_PARAM));
        op_start(&flushes[0], ucp_ep_flush_nbx(origin->ep, op_send(&flushes[0])));
        op_start(&flushes[1], ucp_worker_flush_nbx(origin->worker, op_send(&flushes[1])));
        progress_for(A_WHILE);
        flushed = op_done(&flushes[0]) || op_done(&flushes[1]);
        peer_send(other, &flushed, sizeof(flushed));
        CHECK_OK(OP_WAIT(&flushes[0]));
        CHECK_OK(OP_WAIT(&flushes[1]));
    } else {
        peer_recv_idle(other, &flushed, sizeof(flushed));
        CHECK(!flushed || !strcmp(window.local.base, "flushed"));
    }
    window_close(&window);
    pair_close();
}

/* MPI flushes windows while sends that nobody has matched are outstanding. */
CASE(flush_does_not_wait_for_a_match, shm, tcp, self)
{
    pair_open(FEATURES | UCP_FEATURE_TAG);
    void *data = pattern_new(LARGE, 1);
    struct op send;
    if (origin) {
        op_start_send(&send, origin->ep, data, LARGE, 1);
        CHECK_OK(ep_flush(origin->ep));
        CHECK_OK(WAIT(ucp_worker_flush_nbx(origin->worker, NO_PARAM)));
    }
    meet();
    if (target) {
        recv_pattern(target->worker, LARGE, 1);
    }
    if (origin) {
        CHECK_OK(OP_WAIT(&send));
    }
    free(data);
    pair_close();
}

/* Data, fence, flag: whoever sees the flag sees the data, whatever memory each lies in. */
static void signal_after_fence(enum memory data_memory, enum memory flag_memory)
{
    struct window data = window_open(data_memory, WINDOW_SIZE), flag = window_open(flag_memory, 8);
    uint64_t round = 0, one = 1;
    FOR_EACH_SIZE (size) {
        for (int by_atomic = 0; by_atomic < 2; by_atomic++) {
            note("size %zu in memory %d, flag in %d", size, data_memory, flag_memory);
            void *out = pattern_new(size, ++round);
            if (origin) {
                ucp_request_param_t param = {0};
                forget(ucp_put_nbx(origin->ep, out, size, data.address, data.rkey, NO_PARAM));
                CHECK_OK(ucp_worker_fence(origin->worker));
                forget(by_atomic
                           ? ucp_atomic_op_nbx(origin->ep, UCP_ATOMIC_OP_ADD, &one, 1, flag.address,
                                               flag.rkey, with_atomic(&param, 8, NULL))
                           : ucp_put_nbx(origin->ep, &round, 8, flag.address, flag.rkey, &param));
                CHECK_OK(ep_flush(origin->ep));
            } else {
                /* The pause lets a flag that needs no progress overtake data that does. */
                usleep(500);
                WAIT_UNTIL(__atomic_load_n((uint64_t *)flag.local.base, __ATOMIC_ACQUIRE) == round);
                CHECK_PATTERN(data.local.base, size, round);
            }
            meet();
            free(out);
        }
    }
    window_close(&flag);
    window_close(&data);
}

CASE(fence_orders_puts, shm, tcp)
{
    pair_open(FEATURES);
    FOR_EACH_MEMORY (memory) {
        signal_after_fence(memory, memory);
    }
    pair_close();
}

CASE(fence_orders_across_kinds_of_memory, shm, tcp)
{
    pair_open(FEATURES);
    signal_after_fence(REGISTERED, ALLOCATED);
    signal_after_fence(ALLOCATED, REGISTERED);
    pair_close();
}

/* The get reads the first put and not the second. */
CASE(fence_orders_gets_and_puts, shm, tcp, self)
{
    pair_open(FEATURES);
    FOR_EACH_MEMORY (memory) {
        struct window window = window_open(memory, WINDOW_SIZE);
        FOR_EACH_SIZE (size) {
            void *first = pattern_new(size, 1), *second = pattern_new(size, 2), *in = zeroed(size);
            if (origin) {
                forget(ucp_put_nbx(origin->ep, first, size, window.address, window.rkey, NO_PARAM));
                CHECK_OK(ucp_worker_fence(origin->worker));
                forget(ucp_get_nbx(origin->ep, in, size, window.address, window.rkey, NO_PARAM));
                CHECK_OK(ucp_worker_fence(origin->worker));
                put(&window, 0, second, size);
                CHECK_OK(ep_flush(origin->ep));
                CHECK_PATTERN(in, size, 1);
            }
            free(first);
            free(second);
            free(in);
        }
        window_close(&window);
    }
    pair_close();
}

static void reach_idle_target(bool connected)
{
    pair_open(FEATURES | UCP_FEATURE_TAG);
    if (connected) {
        pair_warm_up();
    }
    struct window window = window_open(ALLOCATED, WINDOW_SIZE);
    if (origin) {
        char *data = pattern_new(MIB, 1);
        uint64_t add = 5, old = 1;
        put(&window, 8, data, MIB);
        CHECK_OK(ucp_worker_fence(origin->worker));
        CHECK_OK(
            WAIT(ucp_atomic_op_nbx(origin->ep, UCP_ATOMIC_OP_ADD, &add, 1, window.address,
                                   window.rkey, with_atomic(&(ucp_request_param_t){0}, 8, &old))));
        CHECK_EQ(old, 0);
        CHECK_OK(ep_flush(origin->ep));
        CHECK_OK(WAIT(ucp_worker_flush_nbx(origin->worker, NO_PARAM)));
        CHECK_OK(
            WAIT(ucp_get_nbx(origin->ep, data, 999, window.address + 9, window.rkey, NO_PARAM)));
        CHECK_PATTERN_AT(data, 999, 1, 1);
        free(data);
    }
    meet_idle();
    if (target) {
        CHECK_EQ(*(uint64_t *)window.local.base, 5);
        CHECK_PATTERN(window.local.base + 8, MIB, 1);
    }
    window_close(&window);
    pair_close();
}

CASE(target_stops_progressing, shm)
{
    reach_idle_target(true);
}

/* The target's only calls are to create its endpoint, map memory and pack the key. */
CASE(target_never_progresses, shm)
{
    reach_idle_target(false);
}

/* A target need not have an endpoint of its own, even to answer gets and flushes. */
CASE(target_without_endpoint, shm, tcp)
{
    link_apply();
    struct peer peer = peer_fork();
    struct node node = node_open(FEATURES);
    if (peer.is_parent) {
        size_t length;
        void *address = worker_address(node.worker, &length);
        struct region region = region_map(node.context, pattern_new(MIB, 1), MIB);
        peer_send_blob(&peer, address, length);
        region_send(&region, &peer);
        peer_barrier(&peer);
        region_unmap(&region);
        node_close(&node);
        peer_exit();
    }
    void *address = peer_recv_blob(&peer, NULL), *in = zeroed(MIB);
    ucp_ep_h ep = ep_open(node.worker, address, NULL);
    struct remote_region remote = region_recv(ep, &peer);
    CHECK_OK(WAIT(ucp_get_nbx(ep, in, MIB, remote.base, remote.rkey, NO_PARAM)));
    CHECK_PATTERN(in, MIB, 1);
    ucp_rkey_destroy(remote.rkey);
    CHECK_OK(ep_close(ep, 0));
    peer_barrier(&peer);
    node_close(&node);
    free(address);
    free(in);
}
