/* Closing endpoints, and what each side hears when the other closes or dies.
 * Every operation here is an op, which fails the test if it completes twice. */
#include "common.h"

#include <signal.h>
#include <sys/wait.h>

enum { PENDING = 4 };

static void open_with_handlers(void)
{
    pair_open_with((struct pair_setup){.context.features = UCP_FEATURE_TAG | UCP_FEATURE_AM |
                                                           UCP_FEATURE_STREAM | UCP_FEATURE_RMA,
                                       .peer_errors = true});
    pair_warm_up();
}

static ucs_status_t close_side(struct side *side, uint32_t flags)
{
    struct op op;
    op_start(&op, ucp_ep_close_nbx(side->ep, with_flags(op_send(&op), flags)));
    side->ep = NULL;
    return OP_WAIT(&op);
}

/* Requests that cannot complete until the peer receives or sends something. */
static void start_pending(struct side *side, struct op ops[PENDING])
{
    static char data[LARGE], byte;
    op_start_send(&ops[0], side->ep, data, LARGE, 1);
    op_start_send(&ops[1], side->ep, data, LARGE, 2);
    op_start(&ops[2], ucp_tag_send_sync_nbx(side->ep, data, 8, 3, op_send(&ops[2])));
    op_start(&ops[3],
             ucp_stream_recv_nbx(side->ep, &byte, 1, &ops[3].info.length, op_data_recv(&ops[3])));
    progress_for(A_WHILE);
    for (int i = 0; i < PENDING; i++) {
        CHECK(!op_done(&ops[i]));
    }
}

static void check_pending(struct op ops[PENDING], ucs_status_t expected)
{
    for (int i = 0; i < PENDING; i++) {
        note("pending operation %d", i);
        CHECK_STATUS(OP_WAIT(&ops[i]), expected);
    }
}

/* Returns at the origin only. */
static void kill_target(void)
{
    meet();
    if (target) {
        WAIT_IDLE_UNTIL(false);
    }
    peer_kill(other);
    other = NULL;
}

CASE(unused_endpoint, shm, tcp, self, client)
{
    pair_open(UCP_FEATURE_TAG);
    if (origin) {
        CHECK_OK(close_side(origin, 0));
    }
    pair_close();
}

/* The origin destroys its worker as soon as the close has completed. */
CASE(flush_close_delivers_what_was_sent, shm, tcp, client, client_tcp)
{
    enum { COUNT = 3000, LENGTH = 200 };
    pair_open(UCP_FEATURE_TAG);
    if (origin) {
        struct op *sends = zeroed(COUNT * sizeof(*sends));
        void *data = pattern_new(LENGTH, 1);
        for (int i = 0; i < COUNT; i++) {
            op_start_send(&sends[i], origin->ep, data, LENGTH, 1);
        }
        CHECK_OK(close_side(origin, 0));
        for (int i = 0; i < COUNT; i++) {
            CHECK(op_done(&sends[i]));
            CHECK_OK(OP_WAIT(&sends[i]));
        }
        worker_close(origin->worker);
        origin->worker = worker_open(origin->context, NULL);
        free(sends);
        free(data);
    }
    for (int i = 0; target && i < COUNT; i++) {
        recv_pattern(target->worker, LENGTH, 1);
    }
    pair_close();
}

CASE(force_close_cancels_requests, shm, tcp, client, client_tcp)
{
    struct op ops[PENDING];
    open_with_handlers();
    if (origin) {
        start_pending(origin, ops);
    }
    meet();
    if (origin) {
        CHECK_OK(close_side(origin, UCP_EP_CLOSE_FLAG_FORCE));
        check_pending(ops, UCS_ERR_CANCELED);
        progress_for(A_WHILE);
        CHECK_EQ(origin->failure.calls, 0);
    }
    meet_idle();
    pair_close();
}

/* The target makes no progress, so sends wait in the origin's queue. */
CASE(force_close_with_a_backlog, shm, tcp, client)
{
    enum { COUNT = 20000, LENGTH = 2000 };
    open_with_handlers();
    meet_idle();
    if (origin) {
        struct op *sends = zeroed(COUNT * sizeof(*sends)), flush;
        void *data = zeroed(LENGTH);
        for (int i = 0; i < COUNT; i++) {
            op_start_send(&sends[i], origin->ep, data, LENGTH, 1);
        }
        op_start(&flush, ucp_ep_flush_nbx(origin->ep, op_send(&flush)));
        CHECK_OK(close_side(origin, UCP_EP_CLOSE_FLAG_FORCE));
        for (int i = 0; i < COUNT; i++) {
            ucs_status_t status = OP_WAIT(&sends[i]);
            CHECK(status == UCS_ERR_CANCELED || (status == UCS_OK && i < COUNT - 1));
        }
        CHECK_STATUS(OP_WAIT(&flush), UCS_ERR_CANCELED);
        free(sends);
        free(data);
    }
    meet_idle();
    if (target) {
        CHECK_OK(close_side(target, UCP_EP_CLOSE_FLAG_FORCE));
    }
    pair_close();
}

/* After the handler, every new operation fails with the status that it was given. */
static void check_failed(struct side *side)
{
    WAIT_UNTIL(side->failure.calls);
    ucs_status_t status = side->failure.status;
    CHECK(side->failure.ep == side->ep);
    CHECK_STATUS(status, UCS_ERR_CONNECTION_RESET);
    CHECK_STATUS(WAIT(ucp_tag_send_nbx(side->ep, "", 1, 1, NO_PARAM)), status);
    CHECK_STATUS(WAIT(ucp_am_send_nbx(side->ep, 1, NULL, 0, "", 1, NO_PARAM)), status);
    CHECK_STATUS(WAIT(ucp_stream_send_nbx(side->ep, "", 1, NO_PARAM)), status);
    CHECK_STATUS(ep_flush(side->ep), status);
    CHECK_OK(WAIT(ucp_worker_flush_nbx(side->worker, NO_PARAM)));
}

static void peer_closes(uint32_t flags)
{
    struct op ops[PENDING];
    open_with_handlers();
    if (origin) {
        start_pending(origin, ops);
    }
    meet();
    if (target) {
        CHECK_OK(close_side(target, flags));
    } else {
        check_pending(ops, UCS_ERR_CONNECTION_RESET);
        check_failed(origin);
        CHECK_STATUS(close_side(origin, flags), flags ? UCS_OK : UCS_ERR_CONNECTION_RESET);
    }
    pair_close();
}

CASE(connected_peer_flush_closes, client, client_tcp)
{
    peer_closes(0);
}

CASE(connected_peer_force_closes, client, client_tcp)
{
    peer_closes(UCP_EP_CLOSE_FLAG_FORCE);
}

/* Endpoints made from addresses are one-way: MPI closes each when it pleases. */
CASE(other_direction_survives_a_flush_close, shm, tcp)
{
    pair_open(UCP_FEATURE_TAG);
    pair_warm_up();
    if (origin) {
        CHECK_OK(close_side(origin, 0));
    }
    meet();
    FOR_EACH_SIZE (size) {
        origin ? recv_pattern(origin->worker, size, 1) : send_pattern(target->ep, size, 1);
    }
    if (target) {
        CHECK_OK(close_side(target, 0));
    }
    pair_close();
}

CASE(peer_dies, shm, tcp, client, client_tcp)
{
    struct op ops[PENDING], recv;
    open_with_handlers();
    if (origin) {
        start_pending(origin, ops);
        op_start_recv(&recv, origin->worker, NULL, 0, 9);
    }
    kill_target();
    check_pending(ops, UCS_ERR_CONNECTION_RESET);
    check_failed(origin);
    /* A tag receive belongs to the worker, not to an endpoint. */
    CHECK(!op_done(&recv));
    ucp_request_cancel(origin->worker, recv.request);
    CHECK_STATUS(OP_WAIT(&recv), UCS_ERR_CANCELED);
    CHECK_STATUS(close_side(origin, 0), UCS_ERR_CONNECTION_RESET);
    pair_close();
}

/* A small message has arrived whole, but a large one was only announced. */
CASE(messages_of_a_dead_peer, shm, tcp, client)
{
    open_with_handlers();
    struct op op;
    void *data = zeroed(LARGE);
    if (target) {
        send_pattern(target->ep, 100, 1);
        op_start_send(&op, target->ep, data, LARGE, 2);
    } else {
        await_arrival(origin->worker, 2);
    }
    kill_target();
    WAIT_UNTIL(origin->failure.calls);
    recv_pattern(origin->worker, 100, 1);
    op_start_recv(&op, origin->worker, data, LARGE, 2);
    CHECK(UCS_STATUS_IS_ERR(OP_WAIT(&op)));
    free(data);
    pair_close();
}

/* MPICH disconnects from ranks that have already exited, and has no error handler. */
CASE(peer_has_exited, shm, tcp)
{
    pair_open(UCP_FEATURE_TAG);
    pair_warm_up();
    if (target) {
        CHECK_OK(close_side(target, 0));
        node_close(&(struct node){target->context, target->worker});
        peer_exit();
    }
    peer_join(other);
    other = NULL;
    CHECK_OK(WAIT(ucp_worker_flush_nbx(origin->worker, NO_PARAM)));
    ucs_status_t status = WAIT(ucp_disconnect_nb(origin->ep));
    CHECK(status == UCS_OK || (link_is("tcp") && !is_rucx()));
    origin->ep = NULL;
    pair_close();
}

static void both_close(uint32_t origin_flags, uint32_t target_flags)
{
    struct op sends[50];
    open_with_handlers();
    struct side *side = origin ?: target;
    for (size_t i = 0; i < COUNT_OF(sends); i++) {
        op_start_send(&sends[i], side->ep, "message", 8, i);
    }
    meet_idle();
    ucs_status_t status = close_side(side, origin ? origin_flags : target_flags);
    /* Stock UCX calls it a timeout if its flush is what finds the connection reset. */
    CHECK(status == UCS_OK || status == UCS_ERR_CONNECTION_RESET ||
          (status == UCS_ERR_ENDPOINT_TIMEOUT && !is_rucx()));
    for (size_t i = 0; i < COUNT_OF(sends); i++) {
        OP_WAIT(&sends[i]);
    }
    unsigned calls = side->failure.calls;
    meet();
    progress_for(A_WHILE);
    CHECK_EQ(side->failure.calls, calls);
    pair_close();
}

CASE(both_flush_close, shm, tcp, client, client_tcp)
{
    both_close(0, 0);
}

CASE(both_force_close, shm, tcp, client)
{
    both_close(UCP_EP_CLOSE_FLAG_FORCE, UCP_EP_CLOSE_FLAG_FORCE);
}

CASE(flush_close_meets_force_close, shm, tcp, client)
{
    both_close(0, UCP_EP_CLOSE_FLAG_FORCE);
}

static void close_on_error(void *closing, ucp_ep_h ep, ucs_status_t status)
{
    op_start(closing, ucp_ep_close_nbx(ep, with_flags(op_send(closing), UCP_EP_CLOSE_FLAG_FORCE)));
}

/* The endpoint's user data replaces the handler's own argument. */
CASE(handler_closes_its_endpoint, shm, tcp)
{
    link_apply();
    struct node node = node_open(UCP_FEATURE_TAG);
    struct server server;
    struct ep_failure failure;
    struct op closing = {0};
    server_open(&server, node.worker, loopback(AF_INET, 0));
    ucp_ep_params_t params = client_params(&server.address, &failure);
    params.field_mask |= UCP_EP_PARAM_FIELD_USER_DATA;
    params.err_handler = (ucp_err_handler_t){close_on_error, NULL};
    params.user_data = &closing;
    ucp_ep_h client;
    CHECK_OK(ucp_ep_create(node.worker, &params, &client));
    ucp_ep_h accepted = server_accept(&server, node.worker, &failure);
    send_pattern(client, 8, 1);
    recv_pattern(node.worker, 8, 1);
    CHECK_OK(ep_close(accepted, UCP_EP_CLOSE_FLAG_FORCE));
    CHECK_OK(OP_WAIT(&closing));
    ucp_listener_destroy(server.listener);
    node_close(&node);
}

CASE(reconnect, shm, tcp)
{
    link_apply();
    struct node a = node_open(UCP_FEATURE_TAG), b = node_open(UCP_FEATURE_TAG);
    void *address = worker_address(b.worker, NULL);
    for (int i = 0; i < 30; i++) {
        struct ep_failure failure;
        ucp_ep_h ep = ep_open(a.worker, address, &failure);
        send_pattern(ep, 100, i);
        recv_pattern(b.worker, 100, i);
        CHECK_OK(ep_close(ep, i % 2 ? UCP_EP_CLOSE_FLAG_FORCE : 0));
    }
    node_close(&a);
    node_close(&b);
    free(address);
}

/* The receiver computes at first, so that no close has been answered when the next endpoint is made. */
CASE(messages_keep_their_order_from_endpoint_to_endpoint, shm, tcp, rucx_only)
{
    size_t length;
    link_apply();
    struct peer peer = peer_fork();
    struct node node = node_open(UCP_FEATURE_TAG);
    void *address = peer.is_parent ? worker_address(node.worker, &length) : peer_recv_blob(&peer, NULL);
    if (peer.is_parent) {
        peer_send_blob(&peer, address, length);
        usleep(100000);
    }
    for (long i = 0, got; i < option_long("trips", 2000); i++) {
        if (peer.is_parent) {
            CHECK_OK(WAIT(ucp_tag_recv_nbx(node.worker, &got, sizeof(got), 0, 0, NO_PARAM)));
            CHECK_EQ(got, i);
            continue;
        }
        ucp_ep_h ep = ep_open(node.worker, address, NULL);
        CHECK_OK(WAIT(ucp_tag_send_nbx(ep, &i, sizeof(i), 0, NO_PARAM)));
        CHECK_OK(ep_close(ep, 0));
        progress_for(i % 50 ? 0 : i * 1e-6);
    }
    peer_barrier(&peer);
    node_close(&node);
    free(address);
    if (peer.is_parent) {
        peer_exit();
    }
}

static ucs_status_t note_reply_ep(void *ep, const void *header, size_t header_length, void *data,
                                  size_t length, const ucp_am_recv_param_t *param)
{
    *(ucp_ep_h *)ep = param->reply_ep;
    return UCS_OK;
}

/* The server has no endpoint of its own to the client. */
CASE(a_reply_endpoint_outlives_the_clients_close, shm, tcp)
{
    ucp_request_param_t param = {0};
    ucp_ep_h reply = NULL;
    link_apply();
    struct node client = node_open(UCP_FEATURE_AM | UCP_FEATURE_TAG);
    struct node server = node_open(UCP_FEATURE_AM | UCP_FEATURE_TAG);
    void *address = worker_address(server.worker, NULL);
    set_am_handler(server.worker, 1, note_reply_ep, &reply, 0);
    ucp_ep_h ep = ep_open(client.worker, address, NULL);
    with_flags(&param, UCP_AM_SEND_FLAG_REPLY);
    CHECK_OK(WAIT(ucp_am_send_nbx(ep, 1, NULL, 0, "", 1, &param)));
    CHECK_OK(ep_close(ep, 0));
    WAIT_UNTIL(reply);
    progress_for(A_WHILE);
    send_pattern(reply, 100, 1);
    recv_pattern(client.worker, 100, 1);
    node_close(&client);
    node_close(&server);
    free(address);
}

/* UCX's io_demo makes one progress call after a forced close, and sleeps if that did nothing. */
CASE(the_call_after_a_forced_close_reports_work, client, client_tcp)
{
    open_with_handlers();
    if (origin) {
        progress_for(A_WHILE);
        void *request = ucp_ep_close_nb(origin->ep, UCP_EP_CLOSE_MODE_FORCE);
        origin->ep = NULL;
        CHECK(ucp_worker_progress(origin->worker) > 0);
        CHECK_OK(WAIT(request));
    }
    meet_idle();
    pair_close();
}

/* Programs exit with endpoints open, receives posted and messages unread. */
CASE(worker_destroyed_in_use, workers)
{
    struct op recv, send;
    pair_open_with((struct pair_setup){.context.features = UCP_FEATURE_TAG,
                                       .worker = {.field_mask = UCP_WORKER_PARAM_FIELD_FLAGS,
                                                  .flags = UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK}});
    void *data = zeroed(LARGE);
    op_start_recv(&recv, target->worker, NULL, 0, 9);
    send_pattern(origin->ep, 100, 1);
    op_start_send(&send, origin->ep, data, LARGE, 2);
    await_arrival(target->worker, 2);
    origin->ep = target->ep = NULL;
    pair_close();
    CHECK(!op_done(&recv) || recv.status == UCS_ERR_CANCELED);
    CHECK(!op_done(&send) || UCS_STATUS_IS_ERR(send.status));
    free(data);
}

CASE(a_buffered_message_is_received_after_a_close, client, client_tcp)
{
    struct op send;
    open_with_handlers();
    if (target) {
        op_start_send(&send, target->ep, pattern_new(100 * KIB, 1), 100 * KIB, 1);
        send_pattern(target->ep, 8, 2);
        CHECK_OK(OP_WAIT(&send));
    } else {
        recv_pattern(origin->worker, 8, 2);
        close_side(origin, UCP_EP_CLOSE_FLAG_FORCE);
        recv_pattern(origin->worker, 100 * KIB, 1);
    }
    pair_close();
}

CASE(a_flush_succeeds_after_the_other_end_has_closed, client, client_tcp, rucx_only)
{
    struct op send, flush;
    open_with_handlers();
    meet_idle();
    if (origin) {
        op_start_send(&send, origin->ep, pattern_new(LARGE, 1), LARGE, 1);
        op_start(&flush, ucp_ep_flush_nbx(origin->ep, op_send(&flush)));
        CHECK_OK(OP_WAIT(&send));
        CHECK_OK(OP_WAIT(&flush));
        WAIT_UNTIL(origin->failure.calls);
        CHECK_OK(ep_flush(origin->ep));
        CHECK_OK(close_side(origin, 0));
    } else {
        recv_pattern(target->worker, LARGE, 1);
        close_side(target, 0);
    }
    pair_close();
}

/* The sender stops in the middle of an unexpected message. On UCX its receive never ends. */
CASE(force_close_beside_half_a_message, shm, tcp, rucx_only)
{
    enum { LENGTH = 64 * MIB };
    setenv("UCX_RNDV_THRESH", "inf", 1);
    pair_open_with((struct pair_setup){.context.features = ALL_FEATURES, .peer_errors = true});
    pair_warm_up();
    meet_idle();
    void *data = calloc(1, LENGTH);
    struct op op;
    if (target) {
        op_start_send(&op, target->ep, data, LENGTH, 5);
        raise(SIGSTOP);
        _exit(0);
    }
    CHECK_SYS(waitid(P_PID, other->pid, &(siginfo_t){0}, WSTOPPED));
    await_arrival(origin->worker, 5);
    CHECK_OK(close_side(origin, UCP_EP_CLOSE_FLAG_FORCE));
    op_start_recv(&op, origin->worker, data, LENGTH, 5);
    ucp_request_cancel(origin->worker, op.request);
    CHECK_STATUS(OP_WAIT(&op), UCS_ERR_CANCELED);
    peer_kill(other);
    free(data);
}
