/* The life of a request: who allocates it, when it calls back, and how it is given back. */
#include "common.h"

/* What Open MPI's blocking calls put on their stack: a header of garbage, and no user area. */
static char *external_request(ucp_context_h context, void **allocation)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    CHECK_OK(ucp_context_query(context, &attr));
    *allocation = pattern_new(attr.request_size, 1);
    return (char *)*allocation + attr.request_size;
}

static void receive_externally(size_t size, bool truncate)
{
    void *allocation, *in = zeroed(size);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST,
                                 .request = external_request(target->context, &allocation)};
    ucp_tag_recv_info_t info;
    ucs_status_t status;
    /* Open MPI ignores the result, so even an immediate completion must show in the request. */
    ucp_tag_recv_nbx(target->worker, in, size - truncate, 0, 0, &param);
    WAIT_UNTIL((status = ucp_request_test(param.request, &info)) != UCS_INPROGRESS);
    CHECK_STATUS(status, truncate ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK);
    CHECK_EQ(info.sender_tag, 9);
    if (!truncate) {
        CHECK_EQ(info.length, size);
        CHECK_PATTERN(in, size, 9);
    }
    free(allocation);
    free(in);
}

CASE(external, shm, tcp, self)
{
    pair_open(UCP_FEATURE_TAG);
    FOR_EACH_SIZE (size) {
        for (int variant = 0; variant < 4; variant++) {
            void *allocation, *out = pattern_new(size, 9), *sent = NULL;
            ucp_request_param_t param = {
                .op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST,
                .request = external_request((origin ?: target)->context, &allocation)};
            if (origin) {
                sent = ucp_tag_send_nbx(origin->ep, out, size, 9, &param);
                CHECK(sent == NULL || sent == param.request);
            }
            if (target) {
                if (variant & 1) {
                    await_arrival(target->worker, 9);
                }
                receive_externally(size, size && variant & 2);
            }
            if (sent) {
                WAIT_UNTIL(ucp_request_check_status(sent) != UCS_INPROGRESS);
                CHECK_OK(ucp_request_check_status(sent));
            }
            free(allocation);
            free(out);
            meet();
        }
    }
    pair_close();
}

static void free_external(void *request, ucs_status_t status, void *allocation)
{
    CHECK_OK(status);
    free(*(void **)allocation);
    *(void **)allocation = NULL;
}

/* The library is done with a user's request once it calls back; valgrind checks the rest. */
CASE(external_freed_by_its_callback, shm, tcp)
{
    pair_open(UCP_FEATURE_TAG);
    if (origin) {
        void *allocation, *out = pattern_new(LARGE, 1);
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST |
                                                     UCP_OP_ATTR_FIELD_CALLBACK |
                                                     UCP_OP_ATTR_FIELD_USER_DATA,
                                     .request = external_request(origin->context, &allocation),
                                     .cb.send = free_external,
                                     .user_data = &allocation};
        CHECK(ucp_tag_send_nbx(origin->ep, out, LARGE, 1, &param) == param.request);
        WAIT_UNTIL(!allocation);
        free(out);
    } else {
        recv_pattern(target->worker, LARGE, 1);
    }
    pair_close();
}

static ucs_status_t count_message(void *count, const void *header, size_t header_length, void *data,
                                  size_t length, const ucp_am_recv_param_t *param)
{
    ++*(unsigned *)count;
    return UCS_OK;
}

#define CHECK_GIVES_REQUEST(op, call)                                                              \
    do {                                                                                           \
        op_start(op, call);                                                                        \
        CHECKF((op)->request, "%s returned no request", #call);                                    \
        CHECK_OK(OP_WAIT(op));                                                                     \
    } while (0)

static ucp_request_param_t *deferred(ucp_request_param_t *param)
{
    return with_attr(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
}

CASE(no_immediate_completion, shm, tcp, self)
{
    pair_open(ALL_FEATURES);
    pair_warm_up();
    unsigned messages = 0;
    set_am_handler((target ?: origin)->worker, 1, count_message, &messages, 0);
    struct window window = window_open(ALLOCATED, 64);
    uint64_t word = 5, result;
    struct op op;
    if (origin) {
        ucp_ep_h ep = origin->ep;
        CHECK_GIVES_REQUEST(&op, ucp_tag_send_nbx(ep, &word, 8, 1, deferred(op_send(&op))));
        CHECK_GIVES_REQUEST(&op, ucp_stream_send_nbx(ep, &word, 8, deferred(op_send(&op))));
        CHECK_GIVES_REQUEST(&op, ucp_am_send_nbx(ep, 1, NULL, 0, &word, 8, deferred(op_send(&op))));
        CHECK_GIVES_REQUEST(
            &op, ucp_put_nbx(ep, &word, 8, window.address, window.rkey, deferred(op_send(&op))));
        CHECK_OK(ep_flush(ep));
        CHECK_GIVES_REQUEST(
            &op, ucp_get_nbx(ep, &result, 8, window.address, window.rkey, deferred(op_send(&op))));
        CHECK_EQ(result, 5);
        for (int fetch = 0; fetch < 2; fetch++) {
            with_atomic(deferred(op_send(&op)), 8, fetch ? &result : NULL);
            CHECK_GIVES_REQUEST(&op, ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &word, 1,
                                                       window.address, window.rkey, &op.param));
        }
        CHECK_EQ(result, 10);
    }
    if (target) {
        size_t length;
        WAIT_UNTIL(messages == 1);
        CHECK_GIVES_REQUEST(&op, ucp_tag_recv_nbx(target->worker, &result, 8, 1, WHOLE_TAG,
                                                  deferred(op_tag_recv(&op))));
        CHECK_EQ(op.info.length, 8);
        /* Stock UCX never completes this request if the bytes came first. */
        if (is_rucx()) {
            CHECK_GIVES_REQUEST(&op, ucp_stream_recv_nbx(target->ep, &result, 8, &length,
                                                         deferred(op_data_recv(&op))));
            CHECK_EQ(op.info.length, 8);
        }
    }
    window_close(&window);
    pair_close();
}

/* Stock UCX ignores the flag when there is nothing to flush. */
CASE(no_immediate_completion_of_flush_and_close, shm, tcp, self, rucx_only)
{
    pair_open(ALL_FEATURES);
    pair_warm_up();
    if (origin) {
        struct op op;
        CHECK_GIVES_REQUEST(&op, ucp_ep_flush_nbx(origin->ep, deferred(op_send(&op))));
        CHECK_GIVES_REQUEST(&op, ucp_worker_flush_nbx(origin->worker, deferred(op_send(&op))));
        CHECK_GIVES_REQUEST(&op, ucp_ep_close_nbx(origin->ep, deferred(op_send(&op))));
        origin->ep = NULL;
    }
    pair_close();
}

/* A call that cannot finish at once fails and leaves no trace. */
CASE(forced_immediate_completion, shm, self)
{
    const ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    pair_open(ALL_FEATURES);
    pair_warm_up();
    void *data = pattern_new(LARGE, 1), *result;
    size_t length;
    if (origin) {
        result = ucp_tag_send_nbx(origin->ep, data, LARGE, 2, &forced);
        CHECK_STATUS(UCS_PTR_STATUS(result), UCS_ERR_NO_RESOURCE);
        result = ucp_tag_recv_nbx(origin->worker, data, 8, 0, 0, &forced);
        CHECK_STATUS(UCS_PTR_STATUS(result), UCS_ERR_NO_RESOURCE);
        result = ucp_stream_recv_nbx(origin->ep, data, 8, &length, &forced);
        CHECK_STATUS(UCS_PTR_STATUS(result), UCS_ERR_NO_RESOURCE);
        WAIT_UNTIL((result = ucp_tag_send_nbx(origin->ep, data, 8, 1, &forced)) !=
                   UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE));
        CHECK(result == NULL);
    }
    if (target) {
        await_arrival(target->worker, 1);
        CHECK(ucp_tag_recv_nbx(target->worker, data, 8, 1, WHOLE_TAG, &forced) == NULL);
        CHECK(!has_unexpected(target->worker));
    }
    free(data);
    pair_close();
}

/* MPICH completes such a send itself, and would do so twice if it were also called back. */
CASE(immediate_completion_does_not_call_back, shm, self)
{
    pair_open(UCP_FEATURE_TAG);
    pair_warm_up();
    struct op send, recv;
    if (origin) {
        CHECK(ucp_tag_send_nbx(origin->ep, "12345678", 8, 1, op_send(&send)) == NULL);
        progress_for(A_WHILE);
        CHECK(!op_done(&send));
    }
    if (target) {
        char in[16];
        await_arrival(target->worker, 1);
        CHECK(ucp_tag_recv_nbx(target->worker, in, sizeof(in), 0, 0, op_tag_recv(&recv)) == NULL);
        progress_for(A_WHILE);
        CHECK(!op_done(&recv));
        CHECK_EQ(recv.info.sender_tag, 1);
        CHECK_EQ(recv.info.length, 8);
    }
    pair_close();
}

struct user_area {
    void *self;
    unsigned uses;
    char filler[200];
};

static unsigned inits, cleanups, uses_at_cleanup;

static void init_area(void *request)
{
    struct user_area *area = request;
    CHECK((uintptr_t)request % sizeof(void *) == 0);
    *area = (struct user_area){.self = request};
    pattern_fill(area->filler, sizeof(area->filler), 1);
    inits++;
}

static void clean_area(void *request)
{
    struct user_area *area = request;
    CHECK(area->self == request);
    CHECK_PATTERN(area->filler, sizeof(area->filler), 1);
    area->self = NULL;
    uses_at_cleanup += area->uses;
    cleanups++;
}

/* Each slot is initialised once, keeps its user area between uses, and is cleaned up once. */
CASE(init_and_cleanup, self)
{
    enum { ROUNDS = 20, OUTSTANDING = 500 };
    pair_open_with((struct pair_setup){.context = {.field_mask = UCP_PARAM_FIELD_REQUEST_SIZE |
                                                                 UCP_PARAM_FIELD_REQUEST_INIT |
                                                                 UCP_PARAM_FIELD_REQUEST_CLEANUP,
                                                   .features = UCP_FEATURE_TAG,
                                                   .request_size = sizeof(struct user_area),
                                                   .request_init = init_area,
                                                   .request_cleanup = clean_area}});
    for (int round = 0; round < ROUNDS; round++) {
        struct user_area *areas[OUTSTANDING];
        for (int i = 0; i < OUTSTANDING; i++) {
            areas[i] = ucp_tag_recv_nbx(target->worker, NULL, 0, i, WHOLE_TAG, NO_PARAM);
            CHECK(UCS_PTR_IS_PTR(areas[i]) && areas[i]->self == areas[i]);
            areas[i]->uses++;
        }
        for (int i = 0; i < OUTSTANDING; i++) {
            send_pattern(origin->ep, 0, i);
            CHECK_OK(WAIT(areas[i]));
        }
    }
    pair_close();
    CHECK(inits >= OUTSTANDING && inits < ROUNDS * OUTSTANDING / 2);
    CHECK_EQ(cleanups, inits);
    CHECK_EQ(uses_at_cleanup, ROUNDS * OUTSTANDING);
}

/* Gives two requests back while they are pending. Both transfers must go on. */
static void give_back_early(void (*give_back)(void *request), bool calls_back)
{
    pair_open(UCP_FEATURE_TAG);
    void *out = pattern_new(LARGE, 1), *in = zeroed(100), *expected = pattern_new(100, 2);
    struct op send, recv;
    if (origin) {
        op_start_send(&send, origin->ep, out, LARGE, 1);
        give_back(send.request);
    }
    if (target) {
        op_start_recv(&recv, target->worker, in, 100, 2);
        give_back(recv.request);
    }
    meet();
    if (origin) {
        send_pattern(origin->ep, 100, 2);
    }
    if (target) {
        recv_pattern(target->worker, LARGE, 1);
        WAIT_UNTIL(!memcmp(in, expected, 100));
    }
    meet();
    progress_for(A_WHILE);
    WAIT_UNTIL(!origin || op_done(&send) == calls_back);
    WAIT_UNTIL(!target || op_done(&recv) == calls_back);
    free(expected);
    free(in);
    pair_close();
    free(out);
}

CASE(free_suppresses_the_callback, shm, tcp, self)
{
    give_back_early(ucp_request_free, false);
}

/* MPICH depends on this. */
CASE(release_keeps_the_callback, shm, tcp, self)
{
    give_back_early(ucp_request_release, true);
}

CASE(query, shm, tcp)
{
    pair_open(UCP_FEATURE_TAG);
    pair_warm_up();
    if (origin) {
        char text[128], *out = pattern_new(LARGE, 1);
        ucp_request_attr_t attr = {
            .field_mask = UCP_REQUEST_ATTR_FIELD_STATUS | UCP_REQUEST_ATTR_FIELD_MEM_TYPE |
                          UCP_REQUEST_ATTR_FIELD_INFO_STRING |
                          UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
            .debug_string = memset(text, '#', sizeof(text)),
            .debug_string_size = 16,
            .mem_type = UCS_MEMORY_TYPE_UNKNOWN,
        };
        struct op send;
        op_start_send(&send, origin->ep, out, LARGE, 1);
        CHECK_OK(ucp_request_query(send.request, &attr));
        CHECK_STATUS(attr.status, UCS_INPROGRESS);
        CHECK_EQ(attr.mem_type, UCS_MEMORY_TYPE_HOST);
        CHECK(text[0] && memchr(text, 0, 16) && text[16] == '#');
        meet();
        WAIT_UNTIL(op_done(&send));
        attr.field_mask = UCP_REQUEST_ATTR_FIELD_STATUS;
        CHECK_OK(ucp_request_query(send.request, &attr));
        CHECK_OK(attr.status);
        CHECK_OK(OP_WAIT(&send));
        free(out);
    } else {
        meet();
        recv_pattern(target->worker, LARGE, 1);
    }
    pair_close();
}
