/* What only a pair of both libraries can get wrong. test_ucx_peers.py runs these. */
#include "common.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

/* The target, on rucx, maps the first half of its memory, and the origin puts a word at the option
 * `offset`. UCX's keys name no range, so the origin uses one of its own. */
CASE(put_is_refused, scripted)
{
    static uint8_t memory[8192], zeroes[8192];
    pair_open(UCP_FEATURE_RMA);
    struct region region = region_map((origin ? origin : target)->context, memory, 4096);
    uint64_t address = (uintptr_t)memory, word = -1;
    if (origin) {
        struct remote_region remote = region_unpack(origin->ep, &region);
        peer_recv(other, &address, sizeof(address));
        address += atoi(option("offset", "0"));
        ucs_status_ptr_t put = ucp_put_nbx(origin->ep, &word, sizeof(word), address, remote.rkey,
                                           &(ucp_request_param_t){0});
        if (UCS_PTR_IS_PTR(put)) ucp_request_free(put);
        WAIT_UNTIL(origin->failure.calls);
        ucp_rkey_destroy(remote.rkey);
    } else {
        peer_send(other, &address, sizeof(address));
        WAIT_UNTIL(target->failure.calls);
        CHECK(!memcmp(memory, zeroes, sizeof(memory)));
    }
    region_unmap(&region);
    pair_close();
}

CASE(flush_outlasts_a_posted_receive, scripted)
{
    pair_open(UCP_FEATURE_TAG);
    pair_warm_up();
    for (int round = 0; round < 10; round++) {
        void *data = origin ? pattern_new(LARGE, 1) : zeroed(LARGE);
        struct op op;
        if (target) op_start_recv(&op, target->worker, data, LARGE, 1);
        meet();
        if (origin) {
            op_start_send(&op, origin->ep, data, LARGE, 1);
            CHECK_OK(ep_flush(origin->ep));
            memset(data, 0, LARGE);
        }
        CHECK_OK(OP_WAIT(&op));
        if (target) CHECK_PATTERN(data, LARGE, 1);
        free(data);
    }
    pair_close();
}

/* Open MPI 4 takes the end of the atomic for that of an MPI_Rget. */
CASE(atomic_ends_after_a_fenced_get, scripted)
{
    pair_open(ALL_FEATURES);
    struct window window = window_open(REGISTERED, LARGE);
    if (target) pattern_fill(window.local.base, LARGE, 1);
    meet();
    if (origin) {
        uint64_t zero = 0, old;
        void *data = zeroed(LARGE);
        struct op get;
        op_start(&get,
                 ucp_get_nbx(origin->ep, data, LARGE, window.address, window.rkey, op_send(&get)));
        CHECK_OK(ucp_worker_fence(origin->worker));
        CHECK_OK(WAIT(ucp_atomic_op_nbx(origin->ep, UCP_ATOMIC_OP_ADD, &zero, 1, window.address,
                                        window.rkey, with_atomic(&(ucp_request_param_t){0}, 8, &old))));
        CHECK_PATTERN(data, LARGE, 1);
        CHECK_OK(OP_WAIT(&get));
        free(data);
    }
    window_close(&window);
    pair_close();
}

/* The second process makes its endpoint only when it has a message to answer, as MPIs do. rucx then
 * moves to that endpoint's socket between two bursts. */
CASE(order_is_kept_when_an_endpoint_comes_late, scripted)
{
    struct peer peer = peer_fork();
    struct node node = node_open(UCP_FEATURE_TAG);
    size_t length;
    void *own = worker_address(node.worker, &length);
    peer_send_blob(&peer, own, length);
    void *address = peer_recv_blob(&peer, NULL);
    ucp_ep_h ep = peer.is_parent ? NULL : ep_open(node.worker, address, NULL);
    for (ucp_tag_t tag = 0, round = 0; round < 200; round++) {
        for (ucp_tag_t end = tag + 1 + round % 5; tag < end; tag++) {
            ucp_tag_recv_info_t info;
            size_t size = tag % 7 ? 8 : 100000;
            if (peer.is_parent) {
                WAIT_UNTIL(ucp_tag_probe_nb(node.worker, 0, 0, 0, &info));
                CHECK_EQ(info.sender_tag, tag);
            }
            peer.is_parent ? recv_pattern(node.worker, size, tag) : send_pattern(ep, size, tag);
        }
        ep = ep ?: ep_open(node.worker, address, NULL);
        peer.is_parent ? send_pattern(ep, 8, round) : recv_pattern(node.worker, 8, round);
    }
    CHECK_OK(ep_flush(ep));
    peer_barrier(&peer);
    node_close(&node);
    free(own);
    free(address);
    if (peer.is_parent) peer_exit();
}

/* The origin, on UCX, closes by force while a message waits for its receive. With the option
 * under_way=1 it does so when the message fills the socket, and may so cut a frame short. */
CASE(forced_close_ends_its_message, scripted)
{
    size_t length = 64 * MIB;
    bool is_under_way = option_long("under_way", 0);
    pair_open_with((struct pair_setup){.context.features = UCP_FEATURE_TAG, .peer_errors = true});
    pair_warm_up();
    void *data = zeroed(length);
    struct op op;
    if (origin) {
        op_start_send(&op, origin->ep, data, length, 1);
        meet();
        progress_for(is_under_way ? 0.1 : 0);
        peer_send(other, "", 1);
        ep_close(origin->ep, UCP_EP_CLOSE_FLAG_FORCE);
        origin->ep = NULL;
        CHECK(OP_WAIT(&op) != UCS_OK);
    } else {
        await_arrival(target->worker, 1);
        if (is_under_way) op_start_recv(&op, target->worker, data, length, 1);
        meet_idle();
        peer_recv_idle(other, (char[1]){0}, 1);
    }
    meet();
    if (target && !is_under_way) op_start_recv(&op, target->worker, data, length, 1);
    if (target) CHECK_STATUS(OP_WAIT(&op), UCS_ERR_CONNECTION_RESET);
    meet();

    /* The two workers can go on with new endpoints. */
    struct side *side = origin ?: target;
    if (target) ep_close(target->ep, UCP_EP_CLOSE_FLAG_FORCE);
    progress_for(A_WHILE);
    side->ep = ep_open_to_peer(side->worker, other, &side->failure);
    pair_warm_up();
    if (origin) send_pattern(origin->ep, LARGE, 2);
    if (target) recv_pattern(target->worker, LARGE, 2);
    free(data);
    pair_close();
}

/* The server makes no call for the option `seconds`, and then gives the option `answer`. */
CASE(server_decides, scripted)
{
    struct peer peer = peer_fork();
    struct node node = node_open_with(
        &(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG},
        &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID, .client_id = 77});
    bool accepts = !strcmp(option("answer", "accept"), "accept");
    struct ep_failure failure;
    struct server server;
    ucp_ep_h ep = NULL;
    if (peer.is_parent) {
        server_open(&server, node.worker, loopback(option_long("ipv6", 0) ? AF_INET6 : AF_INET, 0));
        peer_send(&peer, &server.address, sizeof(server.address));
        sleep(option_long("seconds", 0));
        ucp_conn_request_h request = server_next(&server);
        ucp_conn_request_attr_t attr = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
        CHECK_OK(ucp_conn_request_query(request, &attr));
        CHECK_EQ(attr.client_id, 77);
        if (accepts) {
            ep = accept_request(request, node.worker, &failure);
            recv_pattern(node.worker, LARGE, 1);
        } else {
            CHECK_OK(ucp_listener_reject(server.listener, request));
        }
        peer_barrier(&peer);
        CHECK_EQ(server.arrived, 1);
        ucp_listener_destroy(server.listener);
    } else {
        peer_recv(&peer, &server.address, sizeof(server.address));
        ucp_ep_params_t params = client_params(&server.address, &failure);
        params.flags |= UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
        CHECK_OK(ucp_ep_create(node.worker, &params, &ep));
        if (accepts) {
            send_pattern(ep, LARGE, 1);
        } else {
            WAIT_UNTIL(failure.calls);
            CHECK_STATUS(failure.status, UCS_ERR_REJECTED);
        }
        peer_barrier(&peer);
    }
    if (ep) ep_close(ep, UCP_EP_CLOSE_FLAG_FORCE);
    node_close(&node);
    if (peer.is_parent) peer_exit();
}

/* `arg` has the buffer for the data, and the op that ends when they are in it. */
static ucs_status_t on_message(void *arg, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    void *buffer = ((void **)arg)[0];
    struct op *op = ((void **)arg)[1];
    CHECK(!(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) || param->reply_ep == target->ep);
    CHECK_PATTERN(header, header_length, 2);
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        op_start(op, ucp_am_recv_data_nbx(target->worker, data, buffer, length, op_data_recv(op)));
        return UCS_INPROGRESS;
    }
    memcpy(buffer, data, length);
    op_start(op, NULL);
    return UCS_OK;
}

/* Tagged, active, stream, put and get, at sizes of one frame and of many. */
CASE(large_messages_of_each_kind, scripted)
{
    static const size_t sizes[] = {100, 60000, 200000, 9 * MIB};
    pair_open(ALL_FEATURES);
    for (const size_t *size = sizes; size < sizes + COUNT_OF(sizes); size++) {
        note("size %zu", *size);
        struct window window = window_open(REGISTERED, *size);
        void *out = pattern_new(*size, 2), *in = zeroed(*size);
        struct op op;
        op_data_recv(&op);
        void *arg[] = {in, &op};
        if (target) set_am_handler(target->worker, 0, on_message, arg, UCP_AM_FLAG_WHOLE_MSG);
        meet();
        if (origin) {
            send_pattern(origin->ep, *size, 1);
            ucp_request_param_t reply = {0};
            with_flags(&reply, UCP_AM_SEND_FLAG_REPLY);
            CHECK_OK(WAIT(ucp_am_send_nbx(origin->ep, 0, out, 50, out, *size, &reply)));
            CHECK_OK(WAIT(ucp_stream_send_nbx(origin->ep, out, *size, NO_PARAM)));
            uint64_t address = window.address;
            CHECK_OK(WAIT(ucp_put_nbx(origin->ep, out, *size, address, window.rkey, NO_PARAM)));
            CHECK_OK(ep_flush(origin->ep));
            CHECK_OK(WAIT(ucp_get_nbx(origin->ep, in, *size, address, window.rkey, NO_PARAM)));
        } else {
            recv_pattern(target->worker, *size, 1);
            CHECK_OK(OP_WAIT(&op));
            CHECK_PATTERN(in, *size, 2);
            memset(in, 0, *size);
            with_flags(op_data_recv(&op), UCP_STREAM_RECV_FLAG_WAITALL);
            op_start(&op, ucp_stream_recv_nbx(target->ep, in, *size, &op.info.length, &op.param));
            CHECK_OK(OP_WAIT(&op));
        }
        CHECK_PATTERN(in, *size, 2);
        window_close(&window);
        free(out);
        free(in);
    }
    pair_close();
}

/* A datatype of records, which like MPICH's can unpack no part of one. */
enum { RECORD = 9 };
static size_t records_length;

static void *start_packing(void *context, const void *buffer, size_t count)
{
    return (void *)buffer;
}

static void *start_unpacking(void *context, void *buffer, size_t count)
{
    return buffer;
}

static size_t packed_size(void *state)
{
    return records_length;
}

static size_t pack_records(void *state, size_t offset, void *to, size_t room)
{
    size_t length = records_length - offset < room ? records_length - offset : room / RECORD * RECORD;
    memcpy(to, (char *)state + offset, length);
    return length;
}

static ucs_status_t unpack_records(void *state, size_t offset, const void *from, size_t length)
{
    CHECK(offset % RECORD == 0 && length % RECORD == 0);
    memcpy((char *)state + offset, from, length);
    return UCS_OK;
}

static void finish_records(void *state) {}

CASE(records_are_unpacked_whole, scripted)
{
    ucp_generic_dt_ops_t ops = {start_packing, start_unpacking, packed_size,
                                pack_records,  unpack_records,  finish_records};
    ucp_datatype_t type;
    pair_open(UCP_FEATURE_TAG);
    CHECK_OK(ucp_dt_create_generic(&ops, NULL, &type));
    for (int round = 0; round < 4; round++) {
        records_length = RECORD * (size_t[]){20000, 1000, 10000, 100000}[round];
        void *data = origin ? pattern_new(records_length, 1) : zeroed(records_length);
        struct op op;
        op_start(&op, origin ? ucp_tag_send_nbx(origin->ep, data, 1, 1,
                                                with_datatype(op_send(&op), type))
                             : ucp_tag_recv_nbx(target->worker, data, 1, 1, WHOLE_TAG,
                                                with_datatype(op_tag_recv(&op), type)));
        CHECK_OK(OP_WAIT(&op));
        CHECK_PATTERN(data, records_length, 1);
        free(data);
    }
    ucp_dt_destroy(type);
    pair_close();
}

/* The target unmaps a smaller region over the same bytes while a put and then a get are under way. */
CASE(access_outlasts_an_overlapping_region, scripted)
{
    size_t length = 48 * MIB;
    pair_open(ALL_FEATURES);
    pair_warm_up();
    struct window window = window_open(REGISTERED, 2 * length);
    void *out = pattern_new(length, 1), *in = zeroed(length);
    for (int is_get = 0; is_get < 2; is_get++) {
        struct region smaller;
        struct op op;
        if (target) smaller = region_map(target->context, window.local.base, length);
        meet();
        if (origin) {
            ucp_ep_h ep = origin->ep;
            op_start(&op, is_get ? ucp_get_nbx(ep, in, length, window.address, window.rkey, op_send(&op))
                                 : ucp_put_nbx(ep, out, length, window.address, window.rkey, op_send(&op)));
            for (int i = 0; i < 5; i++) {
                progress();
                usleep(1000);
            }
        } else {
            progress_for(A_WHILE);
            region_unmap(&smaller);
        }
        meet_idle();
        if (origin) CHECK_OK(OP_WAIT(&op));
        if (origin) CHECK_OK(ep_flush(origin->ep));
        meet();
    }
    if (origin) CHECK_PATTERN(in, length, 1);
    window_close(&window);
    free(out);
    free(in);
    pair_close();
}

/* The first process makes two endpoints and uses them before the second makes their pairs. */
CASE(endpoints_have_modes_of_their_own, scripted)
{
    link_apply();
    struct peer peer = peer_fork();
    struct node node = node_open(UCP_FEATURE_TAG | UCP_FEATURE_STREAM);
    size_t length;
    void *own = worker_address(node.worker, &length);
    peer_send_blob(&peer, own, length);
    void *address = peer_recv_blob(&peer, NULL);
    struct ep_failure failure;
    if (peer.is_parent) recv_pattern(node.worker, LARGE, 1);
    ucp_ep_h plain = ep_open(node.worker, address, NULL);
    ep_open(node.worker, address, &failure);
    char byte = 7;
    if (peer.is_parent) {
        byte = 0;
        CHECK_OK(WAIT(ucp_stream_recv_nbx(plain, &byte, 1, &length, NO_PARAM)));
        CHECK_EQ(byte, 7);
    } else {
        CHECK_OK(WAIT(ucp_stream_send_nbx(plain, &byte, 1, NO_PARAM)));
        send_pattern(plain, LARGE, 1);
    }
    peer_barrier(&peer);
    node_close(&node);
    free(own);
    free(address);
    if (peer.is_parent) peer_exit();
}

/* The origin closes further endpoints by force: unused ones, and one with an unmatched message. */
CASE(forced_closes_spare_other_endpoints, scripted)
{
    pair_open_with((struct pair_setup){.context.features = UCP_FEATURE_TAG, .peer_errors = true});
    pair_warm_up();
    struct side *side = origin ?: target;
    size_t length;
    void *own = worker_address(side->worker, &length), *data = zeroed(LARGE);
    peer_send_blob(other, own, length);
    void *address = peer_recv_blob(other, NULL);
    struct ep_failure failure;
    struct op op;
    ucp_ep_h second = ep_open(side->worker, address, &failure);
    if (origin) op_start_send(&op, second, data, LARGE, 1);
    if (target) await_arrival(target->worker, 1);
    meet();
    if (origin) ep_close(second, UCP_EP_CLOSE_FLAG_FORCE);
    meet();
    if (target) op_start_recv(&op, target->worker, data, LARGE, 1);
    CHECK(OP_WAIT(&op) != UCS_OK);
    for (int i = 0; origin && i < 20; i++) {
        ep_close(ep_open(side->worker, address, &failure), UCP_EP_CLOSE_FLAG_FORCE);
        usleep(1000);
    }
    meet();
    pair_warm_up();
    if (origin) send_pattern(origin->ep, LARGE, 2);
    if (target) recv_pattern(target->worker, LARGE, 2);
    CHECK_EQ(side->failure.calls, 0);
    free(own);
    free(address);
    free(data);
    pair_close();
}

/* Both sides close their endpoints in order and make new ones, as NIXL does when it loads an agent again. */
CASE(messages_outlast_the_peers_close, scripted)
{
    pair_open(ALL_FEATURES);
    struct side *side = origin ?: target;
    size_t length = 200000;
    void *out = pattern_new(length, 2), *in = zeroed(length);
    for (int round = 0; round < 3; round++) {
        struct op op, sync;
        op_data_recv(&op);
        void *arg[] = {in, &op};
        if (target) set_am_handler(target->worker, 0, on_message, arg, UCP_AM_FLAG_WHOLE_MSG);
        meet();
        if (origin) {
            CHECK_OK(WAIT(ucp_am_send_nbx(origin->ep, 0, NULL, 0, out, length, NO_PARAM)));
            op_start(&sync, ucp_tag_send_sync_nbx(origin->ep, out, 8, 2, op_send(&sync)));
            CHECK_OK(OP_WAIT(&sync));
            send_pattern(origin->ep, LARGE, 1);
            recv_pattern(origin->worker, LARGE, 3);
        } else {
            CHECK_OK(OP_WAIT(&op));
            CHECK_PATTERN(in, length, 2);
            recv_pattern(target->worker, 8, 2);
            recv_pattern(target->worker, LARGE, 1);
            send_pattern(target->ep, LARGE, 3);
        }
        meet();
        CHECK_OK(ep_close(side->ep, 0));
        meet();
        side->ep = ep_open_to_peer(side->worker, other, NULL);
    }
    free(out);
    free(in);
    pair_close();
}

/* Each client sends the server one message. The child, which is the server, exits here. */
static void hear_clients_and_leave(struct peer *peer, struct node *node, struct server *server,
                                   ucp_ep_h *eps, int count)
{
    for (int i = 0; i < count; i++) {
        peer->is_parent ? recv_pattern(node->worker, 100, i) : send_pattern(eps[i], 100, i);
    }
    peer_barrier(peer);
    if (peer->is_parent) ucp_listener_destroy(server->listener);
    node_close(node);
    if (peer->is_parent) peer_exit();
}

/* The server has a single port in its range, and packs its address too. */
CASE(clients_come_at_once, scripted)
{
    enum { CLIENTS = 20 };
    struct peer peer = peer_fork();
    if (peer.is_parent) setenv("UCX_TCP_PORT_RANGE", "65000", 1);
    struct node node = node_open(UCP_FEATURE_TAG);
    struct ep_failure failures[CLIENTS];
    struct server server;
    ucp_ep_h eps[CLIENTS];
    if (peer.is_parent) {
        free(worker_address(node.worker, NULL));
        server_open(&server, node.worker, loopback(AF_INET, 0));
        peer_send(&peer, &server.address, sizeof(server.address));
        WAIT_UNTIL(server.arrived == CLIENTS);
    } else {
        peer_recv(&peer, &server.address, sizeof(server.address));
    }
    for (int i = 0; i < CLIENTS; i++) {
        eps[i] = peer.is_parent ? server_accept(&server, node.worker, &failures[i])
                                : client_open(node.worker, &server.address, &failures[i]);
    }
    hear_clients_and_leave(&peer, &node, &server, eps, CLIENTS);
}

/* Each client makes no call after its ucp_ep_create, for longer than a handshake may take. */
CASE(clients_pause_before_they_speak, scripted)
{
    enum { CLIENTS = 80 };
    struct peer peer = peer_fork();
    struct node node = node_open(UCP_FEATURE_TAG);
    struct ep_failure failures[CLIENTS];
    struct server server;
    ucp_ep_h eps[CLIENTS];
    if (peer.is_parent) {
        server_open(&server, node.worker, loopback(AF_INET, 0));
        peer_send(&peer, &server.address, sizeof(server.address));
        peer_recv_idle(&peer, (char[1]){0}, 1);
    } else {
        peer_recv(&peer, &server.address, sizeof(server.address));
        for (int i = 0; i < CLIENTS; i++) {
            eps[i] = client_open(node.worker, &server.address, &failures[i]);
        }
        sleep(11);
        peer_send(&peer, "", 1);
    }
    for (int i = 0; peer.is_parent && i < CLIENTS; i++) {
        eps[i] = server_accept(&server, node.worker, &failures[i]);
    }
    hear_clients_and_leave(&peer, &node, &server, eps, CLIENTS);
}

/* The origin waits in a barrier of another library's, after the target has answered its get and its
 * atomic, has sent it a short message, and has announced a large one. */
CASE(worker_flush_needs_no_call_of_the_peer, scripted)
{
    pair_open(ALL_FEATURES);
    target ? send_pattern(target->ep, LARGE, 3) : recv_pattern(origin->worker, LARGE, 3);
    struct window window = window_open(REGISTERED, 8);
    uint64_t word = 1;
    void *data = pattern_new(LARGE, 2);
    struct op large;
    for (int round = 0; round < 4; round++) {
        note("round %d", round);
        if (origin && round == 0) {
            CHECK_OK(WAIT(ucp_get_nbx(origin->ep, &word, 8, window.address, window.rkey, NO_PARAM)));
        } else if (origin && round == 1 && link_is("tcp")) {
            /* UCX 1.22 has no atomics over TCP in peer error mode. */
            CHECK_OK(WAIT(ucp_atomic_op_nbx(origin->ep, UCP_ATOMIC_OP_ADD, &word, 1, window.address,
                                            window.rkey,
                                            with_atomic(&(ucp_request_param_t){0}, 8, NULL))));
        }
        if (origin) CHECK_OK(ep_flush(origin->ep));
        meet();
        meet_idle();
        if (target && round == 2) send_pattern(target->ep, 8, 1);
        if (target && round == 3) op_start_send(&large, target->ep, data, LARGE, 2);
        if (target) CHECK_OK(WAIT(ucp_worker_flush_nbx(target->worker, NO_PARAM)));
        meet_idle();
    }
    if (origin) recv_pattern(origin->worker, 8, 1);
    if (origin) recv_pattern(origin->worker, LARGE, 2);
    if (target) CHECK_OK(OP_WAIT(&large));
    window_close(&window);
    free(data);
    pair_close();
}

/* The target, on rucx, asks for the origin's endpoint and is then stopped. With several devices, UCX
 * answers on one socket and sends its atomic on another, which the target may read first. */
CASE(atomic_overtakes_the_wire_up, scripted)
{
    pair_open(ALL_FEATURES);
    struct window window = window_open(REGISTERED, 8);
    origin ? send_pattern(origin->ep, 8, 1) : recv_pattern(target->worker, 8, 1);
    progress_for(A_WHILE);
    meet_idle();
    uint64_t one = 1, word;
    struct op op;
    if (target) {
        op_start(&op, ucp_tag_send_sync_nbx(target->ep, &one, 8, 2, op_send(&op)));
        progress_for(A_WHILE);
        meet_idle();
        raise(SIGSTOP);
    } else {
        meet_idle();
        CHECK_SYS(waitpid(other->pid, NULL, WUNTRACED));
        send_pattern(origin->ep, 8, 3);
        op_start_recv(&op, origin->worker, &word, 8, 2);
        progress_for(A_WHILE);
        CHECK_OK(WAIT(ucp_atomic_op_nbx(origin->ep, UCP_ATOMIC_OP_ADD, &one, 1, window.address,
                                        window.rkey, with_atomic(&(ucp_request_param_t){0}, 8, NULL))));
        progress_for(A_WHILE);
        CHECK_SYS(kill(other->pid, SIGCONT));
        CHECK_OK(ep_flush(origin->ep));
    }
    CHECK_OK(OP_WAIT(&op));
    if (target) recv_pattern(target->worker, 8, 3);
    meet();
    if (target) CHECK_EQ(*(uint64_t *)window.local.base, 1);
    window_close(&window);
    pair_close();
}
