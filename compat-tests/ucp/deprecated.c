/* The calls of ucp_compat.h, which today's MPI libraries still use. */
#include "common.h"

#define BYTES ucp_dt_make_contig(1)

/* These callbacks have no user data, so they record into the request's user area. */
struct record {
    unsigned calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
};

static void clear_record(void *request)
{
    *(struct record *)request = (struct record){0};
}

static void on_send(void *request, ucs_status_t status)
{
    ((struct record *)request)->calls++;
    ((struct record *)request)->status = status;
}

static void on_tag_recv(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    ((struct record *)request)->info = *info;
    on_send(request, status);
}

static void on_stream_recv(void *request, ucs_status_t status, size_t length)
{
    on_tag_recv(request, status, &(ucp_tag_recv_info_t){.length = length});
}

/* Waits for success, which a request must report by exactly one callback. */
static ucp_tag_recv_info_t finish(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request)) {
        CHECK_OK(UCS_PTR_STATUS(request));
        return (ucp_tag_recv_info_t){0};
    }
    WAIT_UNTIL(ucp_request_is_completed(request));
    struct record record = *(struct record *)request;
    CHECK_EQ(record.calls, 1);
    CHECK_OK(record.status);
    clear_record(request);
    ucp_request_release(request);
    return record.info;
}

static void open_recording(void)
{
    pair_open_with((struct pair_setup){
        .context = {.field_mask = UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT,
                    .features = ALL_FEATURES,
                    .request_size = sizeof(struct record),
                    .request_init = clear_record}});
}

/* Receives always give a request, and call back even if the message was waiting. */
static void receive_nb(size_t size, int way)
{
    struct buffer *in = buffer_new(way, size);
    ucp_tag_recv_info_t info;
    void *request;
    if (way) {
        await_arrival(target->worker, 3);
    }
    if (way < 2) {
        request = ucp_tag_recv_nb(target->worker, in->pointer, in->count, in->datatype, 1, 1,
                                  on_tag_recv);
    } else {
        request =
            ucp_tag_msg_recv_nb(target->worker, in->pointer, in->count, in->datatype,
                                ucp_tag_probe_nb(target->worker, 0, 0, 1, &info), on_tag_recv);
    }
    CHECK(UCS_PTR_IS_PTR(request));
    WAIT_UNTIL(ucp_tag_recv_request_test(request, &info) != UCS_INPROGRESS);
    CHECK(info.sender_tag == 3 && info.length == size);
    info = finish(request);
    CHECK(info.sender_tag == 3 && info.length == size);
    CHECK_BUFFER(in, size, size);
    buffer_free(in);
}

CASE(tags, shm, tcp, self)
{
    open_recording();
    CHECK(ucp_request_alloc((origin ?: target)->worker) == NULL);
    FOR_EACH_SIZE (size) {
        for (int i = 0; i < 6; i++) {
            struct buffer *out = buffer_of_pattern(i / 2, size, size);
            void *send = NULL;
            if (origin) {
                send = (i % 2 ? ucp_tag_send_sync_nb : ucp_tag_send_nb)(
                    origin->ep, out->pointer, out->count, out->datatype, 3, on_send);
                CHECK(i % 2 == 0 || UCS_PTR_IS_PTR(send));
            }
            if (target) {
                receive_nb(size, i % 3);
            }
            finish(send);
            buffer_free(out);
        }
    }
    pair_close();
}

CASE(tags_with_own_requests, shm, tcp, self)
{
    open_recording();
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    CHECK_OK(ucp_context_query((origin ?: target)->context, &attr));
    FOR_EACH_SIZE (size) {
        char *headers = pattern_new(2 * attr.request_size, size);
        char *send = headers + attr.request_size, *recv = send + attr.request_size;
        void *out = pattern_new(size, 1), *in = zeroed(size);
        ucs_status_t status =
            origin ? ucp_tag_send_nbr(origin->ep, out, size, BYTES, 4, send) : UCS_OK;
        if (target) {
            ucp_tag_recv_info_t info;
            if (size % 2) {
                await_arrival(target->worker, 4);
            }
            CHECK_OK(ucp_tag_recv_nbr(target->worker, in, size, BYTES, 0, 0, recv));
            WAIT_UNTIL(ucp_request_test(recv, &info) != UCS_INPROGRESS);
            CHECK_OK(ucp_request_check_status(recv));
            CHECK(info.sender_tag == 4 && info.length == size);
            CHECK_PATTERN(in, size, 1);
        }
        WAIT_UNTIL(status != UCS_INPROGRESS ||
                   (status = ucp_request_check_status(send)) != UCS_INPROGRESS);
        CHECK_OK(status);
        free(headers);
        free(out);
        free(in);
    }
    pair_close();
}

CASE(streams, shm, tcp, self)
{
    open_recording();
    FOR_EACH_SIZE (size) {
        size_t total = size + 1, length;
        void *out = pattern_new(total, 1), *in = zeroed(total);
        void *send = origin ? ucp_stream_send_nb(origin->ep, out, total, BYTES, on_send, 0) : NULL;
        if (target) {
            void *recv = ucp_stream_recv_nb(target->ep, in, total, BYTES, on_stream_recv, &length,
                                            UCP_STREAM_RECV_FLAG_WAITALL);
            CHECK_EQ(recv ? finish(recv).length : length, total);
            CHECK_PATTERN(in, total, 1);
        }
        finish(send);
        free(out);
        free(in);
    }
    pair_close();
}

struct am_seen {
    unsigned messages;
    size_t length;
    ucp_ep_h reply_ep;
    void *kept;
};

static ucs_status_t on_message(void *arg, void *data, size_t length, ucp_ep_h reply_ep,
                               unsigned flags)
{
    struct am_seen *seen = arg;
    CHECK_PATTERN(data, length, length);
    *seen = (struct am_seen){seen->messages + 1, length, reply_ep,
                             flags & UCP_CB_PARAM_FLAG_DATA ? data : NULL};
    return seen->kept ? UCS_INPROGRESS : UCS_OK;
}

/* This generation has no rendezvous: the handler gets the whole message, however large. */
CASE(active_messages, shm, tcp, self)
{
    struct am_seen seen = {0};
    open_recording();
    if (target) {
        CHECK_OK(
            ucp_worker_set_am_handler(target->worker, 3, on_message, &seen, UCP_AM_FLAG_WHOLE_MSG));
    }
    FOR_EACH_SIZE (size) {
        FOR_EACH_LAYOUT (layout) {
            struct buffer *out = buffer_of_pattern(layout, size, size);
            unsigned flags = layout == IOV ? UCP_AM_SEND_REPLY : 0;
            seen.messages = 0;
            meet();
            if (origin) {
                finish(ucp_am_send_nb(origin->ep, 3, out->pointer, out->count, out->datatype,
                                      on_send, flags));
            }
            if (target) {
                WAIT_UNTIL(seen.messages);
                CHECK_EQ(seen.length, size);
                CHECK(seen.reply_ep == (flags ? target->ep : NULL));
            }
            if (seen.kept) {
                CHECK_PATTERN(seen.kept, size, size);
                ucp_am_data_release(target->worker, seen.kept);
            }
            buffer_free(out);
        }
    }
    pair_close();
}

static void check_started(ucs_status_t status)
{
    CHECK(status == UCS_OK || status == UCS_INPROGRESS);
}

static void put_and_get_three_ways(uint64_t address, ucp_rkey_h rkey, size_t size)
{
    ucp_ep_h ep = origin->ep;
    void *out = pattern_new(size, 1), *in = zeroed(size);
    CHECK_OK(ucp_put(ep, out, size, address, rkey));
    pattern_fill(out, size, 2);
    CHECK_OK(ucp_ep_flush(ep));
    CHECK_OK(ucp_get(ep, in, size, address, rkey));
    CHECK_PATTERN(in, size, 1);

    check_started(ucp_put_nbi(ep, out, size, address, rkey));
    CHECK_OK(ucp_worker_flush(origin->worker));
    check_started(ucp_get_nbi(ep, in, size, address, rkey));
    finish(ucp_worker_flush_nb(origin->worker, 0, on_send));
    CHECK_PATTERN(in, size, 2);

    pattern_fill(out, size, 3);
    finish(ucp_put_nb(ep, out, size, address, rkey, on_send));
    finish(ucp_ep_flush_nb(ep, 0, on_send));
    finish(ucp_get_nb(ep, in, size, address, rkey, on_send));
    CHECK_PATTERN(in, size, 3);
    free(out);
    free(in);
}

CASE(put_and_get, shm, tcp, self)
{
    open_recording();
    FOR_EACH_MEMORY (memory) {
        struct window window = window_open(memory, 2 * MIB);
        FOR_EACH_SIZE (size) {
            if (origin) {
                put_and_get_three_ways(window.address, window.rkey, size);
            }
        }
        window_close(&window);
    }
    pair_close();
}

#define CHECK_BLOCKING_ATOMICS(bits, address, rkey)                                                \
    do {                                                                                           \
        uint##bits##_t old, top = (uint##bits##_t)1 << (bits - 1);                                 \
        CHECK_OK(ucp_atomic_add##bits(origin->ep, top + 1, address, rkey));                        \
        CHECK_OK(ucp_ep_flush(origin->ep));                                                        \
        CHECK_OK(ucp_atomic_fadd##bits(origin->ep, 2, address, rkey, &old));                       \
        CHECK_EQ(old, top + 1);                                                                    \
        CHECK_OK(ucp_atomic_cswap##bits(origin->ep, 3, 8, address, rkey, &old));                   \
        CHECK_EQ(old, top + 3);                                                                    \
        CHECK_OK(ucp_atomic_cswap##bits(origin->ep, top + 3, 9, address, rkey, &old));             \
        CHECK_EQ(old, top + 3);                                                                    \
        CHECK_OK(ucp_atomic_swap##bits(origin->ep, 0, address, rkey, &old));                       \
        CHECK_EQ(old, 9);                                                                          \
    } while (0)

/* The opcodes of these two calls are numbered differently from ucp_atomic_op_t. */
static void check_opcodes(size_t width, uint64_t address, ucp_rkey_h rkey)
{
    static const struct {
        bool fetch;
        unsigned opcode;
        uint64_t operand, before;
    } steps[] = {
        {false, UCP_ATOMIC_POST_OP_ADD, 0x0f, 0},      {true, UCP_ATOMIC_FETCH_OP_FADD, 0x01, 0x0f},
        {false, UCP_ATOMIC_POST_OP_OR, 0x13, 0x10},    {true, UCP_ATOMIC_FETCH_OP_FOR, 0x21, 0x13},
        {false, UCP_ATOMIC_POST_OP_XOR, 0x41, 0x33},   {true, UCP_ATOMIC_FETCH_OP_FXOR, 0x06, 0x72},
        {false, UCP_ATOMIC_POST_OP_AND, 0x3d, 0x74},   {true, UCP_ATOMIC_FETCH_OP_FAND, 0x1f, 0x34},
        {true, UCP_ATOMIC_FETCH_OP_CSWAP, 0x14, 0x14}, {true, UCP_ATOMIC_FETCH_OP_SWAP, 0, 0x99},
    };
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        uint64_t result = 0x99;
        note("width %zu, step %zu", width, i);
        if (steps[i].fetch) {
            finish(ucp_atomic_fetch_nb(origin->ep, steps[i].opcode, steps[i].operand, &result,
                                       width, address, rkey, on_send));
            CHECK_EQ(result, steps[i].before);
        } else {
            CHECK_OK(ucp_atomic_post(origin->ep, steps[i].opcode, steps[i].operand, width, address,
                                     rkey));
            CHECK_OK(ucp_worker_fence(origin->worker));
        }
    }
}

CASE(atomics, shm, tcp, self)
{
    open_recording();
    FOR_EACH_MEMORY (memory) {
        struct window window = window_open(memory, 8);
        if (origin) {
            CHECK_BLOCKING_ATOMICS(32, window.address, window.rkey);
            CHECK_BLOCKING_ATOMICS(64, window.address, window.rkey);
            check_opcodes(4, window.address, window.rkey);
            check_opcodes(8, window.address, window.rkey);
        }
        window_close(&window);
    }
    pair_close();
}

CASE(ways_to_close, shm, tcp)
{
    enum { WAYS = 4 };
    open_recording();
    if (target) {
        ucp_address_t *address;
        size_t length;
        CHECK_OK(ucp_worker_get_address(target->worker, &address, &length));
        peer_send_blob(other, address, length);
        ucp_worker_release_address(target->worker, address);
        for (int way = 0; way < WAYS - 1; way++) {
            recv_pattern(target->worker, 100, way);
        }
        pair_close();
    }
    void *address = peer_recv_blob(other, NULL), *data = zeroed(LARGE);
    struct ep_failure failure;
    ucp_ep_h eps[WAYS];
    struct op unmatched;
    for (int way = 0; way < WAYS; way++) {
        eps[way] = ep_open(origin->worker, address, &failure);
        send_pattern(eps[way], 100, way);
    }
    ucp_ep_destroy(eps[0]);
    CHECK_OK(WAIT(ucp_disconnect_nb(eps[1])));
    CHECK_OK(WAIT(ucp_ep_close_nb(eps[2], UCP_EP_CLOSE_MODE_FLUSH)));
    op_start_send(&unmatched, eps[3], data, LARGE, 9);
    CHECK_OK(WAIT(ucp_ep_close_nb(eps[3], UCP_EP_CLOSE_MODE_FORCE)));
    CHECK_STATUS(OP_WAIT(&unmatched), UCS_ERR_CANCELED);
    free(address);
    free(data);
    pair_close();
}

static void keep_endpoint(ucp_ep_h ep, void *slot)
{
    *(ucp_ep_h *)slot = ep;
}

CASE(accept_handler_and_modify, shm, tcp)
{
    link_apply();
    struct node server = node_open(UCP_FEATURE_TAG), client = node_open(UCP_FEATURE_TAG);
    struct sockaddr_storage address = loopback(AF_INET, 0);
    ucp_ep_h accepted = NULL;
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                  UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER,
                                    .sockaddr = sock_addr(&address),
                                    .accept_handler = {keep_endpoint, &accepted}};
    ucp_listener_h listener;
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    struct ep_failure client_failure, server_failure;
    CHECK_OK(ucp_listener_create(server.worker, &params, &listener));
    CHECK_OK(ucp_listener_query(listener, &attr));
    ucp_ep_h ep = client_open(client.worker, &attr.sockaddr, &client_failure);
    WAIT_UNTIL(accepted);

    ucp_ep_params_t changes = {0};
    ep_watch(&changes, &server_failure);
    changes.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER;
    CHECK_OK(WAIT(ucp_ep_modify_nb(accepted, &changes)));
    changes.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR;
    CHECK_STATUS(WAIT(ucp_ep_modify_nb(accepted, &changes)), UCS_ERR_INVALID_PARAM);

    send_pattern(ep, 100, 1);
    recv_pattern(server.worker, 100, 1);
    CHECK_OK(ep_close(ep, 0));
    WAIT_UNTIL(server_failure.calls);
    ucp_ep_destroy(accepted);
    ucp_listener_destroy(listener);
    node_close(&client);
    node_close(&server);
}
