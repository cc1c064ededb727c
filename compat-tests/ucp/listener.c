/* Clients and servers that meet at a socket address. */
#include "common.h"

/* A server and a client in one process. */
static struct node server_node, client_node;
static struct server server;
static struct ep_failure server_failure, client_failure;

static void open_nodes(struct sockaddr_storage address)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = ALL_FEATURES};
    link_apply();
    server_node = node_open(ALL_FEATURES);
    client_node = node_open_with(
        &params, &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID,
                                        .client_id = 0x1122334455667788});
    server_open(&server, server_node.worker, address);
}

static void close_nodes(void)
{
    if (server.listener) {
        ucp_listener_destroy(server.listener);
    }
    node_close(&client_node);
    node_close(&server_node);
}

static void talk(ucp_ep_h client, ucp_ep_h accepted, ucp_worker_h accepting_worker)
{
    send_pattern(client, 100, 1);
    recv_pattern(accepting_worker, 100, 1);
    send_pattern(accepted, 200, 2);
    recv_pattern(client_node.worker, 200, 2);
}

static void talk_and_close(ucp_ep_h client, ucp_ep_h accepted, ucp_worker_h accepting_worker)
{
    talk(client, accepted, accepting_worker);
    CHECK_OK(ep_close(client, 0));
    ep_close(accepted, UCP_EP_CLOSE_FLAG_FORCE);
}

static bool same_address(const struct sockaddr_storage *a, const struct sockaddr_storage *b)
{
    return a->ss_family == b->ss_family && !memcmp(a, b, sock_addr(a).addrlen);
}

static ucp_ep_attr_t addresses_of(ucp_ep_h ep)
{
    ucp_ep_attr_t attr = {.field_mask =
                              UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    CHECK_OK(ucp_ep_query(ep, &attr));
    return attr;
}

/* The listener, the request and both endpoints tell the same story. */
static void check_addresses(int family)
{
    open_nodes(loopback(family, 0));
    struct sockaddr_storage bound = loopback(family, port_of(&server.address));
    CHECK(port_of(&bound) != 0 && same_address(&server.address, &bound));

    struct sockaddr_storage source = loopback(family, 23456);
    ucp_ep_params_t params = client_params(&server.address, &client_failure);
    params.field_mask |= UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR;
    params.local_sockaddr = sock_addr(&source);
    params.flags |= UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
    ucp_ep_h client;
    CHECK_OK(ucp_ep_create(client_node.worker, &params, &client));

    ucp_conn_request_h request = server_next(&server);
    ucp_conn_request_attr_t attr = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR |
                                                  UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    CHECK_OK(ucp_conn_request_query(request, &attr));
    CHECK(same_address(&attr.client_address, &source));
    CHECK_EQ(attr.client_id, 0x1122334455667788);

    ucp_ep_h accepted = accept_request(request, server_node.worker, &server_failure);
    talk(client, accepted, server_node.worker);
    ucp_ep_attr_t near = addresses_of(client), far = addresses_of(accepted);
    CHECK(same_address(&near.local_sockaddr, &source));
    CHECK(same_address(&near.remote_sockaddr, &bound));
    CHECK(same_address(&far.local_sockaddr, &bound));
    CHECK(same_address(&far.remote_sockaddr, &source));
    talk_and_close(client, accepted, server_node.worker);
    close_nodes();
}

CASE(addresses_ipv4, shm, tcp)
{
    check_addresses(AF_INET);
}

CASE(addresses_ipv6, shm, tcp)
{
    setenv("UCX_TCP_AF_PRIO", "inet6", 1); /* stock UCX uses one family for each interface */
    check_addresses(AF_INET6);
}

CASE(wildcard_address_and_no_client_id)
{
    open_nodes((struct sockaddr_storage){.ss_family = AF_INET});
    struct sockaddr_storage address = loopback(AF_INET, port_of(&server.address));
    ucp_ep_h client = client_open(client_node.worker, &address, &client_failure);
    ucp_conn_request_h request = server_next(&server);
    ucp_conn_request_attr_t attr = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID,
                                    .client_id = 1};
    CHECK_OK(ucp_conn_request_query(request, &attr));
    CHECK_EQ(attr.client_id, 0);
    talk_and_close(client, accept_request(request, server_node.worker, &server_failure),
                   server_node.worker);
    close_nodes();
}

/* Nothing reaches the server's worker before its owner has accepted. */
CASE(sends_wait_for_the_accept, shm, tcp)
{
    open_nodes(loopback(AF_INET, 0));
    ucp_ep_h client = client_open(client_node.worker, &server.address, &client_failure);
    struct op sends[COUNT_OF(SIZES)];
    void *data = pattern_new(2 * MIB, 1);
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        op_start_send(&sends[i], client, data, SIZES[i], 1);
    }
    ucp_conn_request_h request = server_next(&server);
    progress_for(A_WHILE);
    CHECK(!has_unexpected(server_node.worker));
    ucp_ep_h accepted = accept_request(request, server_node.worker, &server_failure);
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        recv_pattern(server_node.worker, SIZES[i], 1);
        CHECK_OK(OP_WAIT(&sends[i]));
    }
    talk_and_close(client, accepted, server_node.worker);
    close_nodes();
    free(data);
}

/* The client's handler and its pending send both get `expected`. */
static void check_refused(ucp_ep_h client, struct op *send, ucs_status_t expected)
{
    WAIT_UNTIL(client_failure.calls);
    CHECK(client_failure.ep == client);
    CHECK_STATUS(client_failure.status, expected);
    CHECK_STATUS(OP_WAIT(send), expected);
    ep_close(client, UCP_EP_CLOSE_FLAG_FORCE);
}

CASE(reject, shm, tcp)
{
    struct op send;
    open_nodes(loopback(AF_INET, 0));
    ucp_ep_h client = client_open(client_node.worker, &server.address, &client_failure);
    op_start_send(&send, client, "", 1, 1);
    CHECK_OK(ucp_listener_reject(server.listener, server_next(&server)));
    check_refused(client, &send, UCS_ERR_REJECTED);

    client = client_open(client_node.worker, &server.address, &client_failure);
    talk_and_close(client, server_accept(&server, server_node.worker, &server_failure),
                   server_node.worker);
    close_nodes();
}

/* Destroying a listener frees its port and leaves its endpoints alone. */
CASE(destroyed_listener, shm, tcp)
{
    struct ep_failure first_failure;
    struct op send;
    open_nodes(loopback(AF_INET, 0));
    ucp_ep_h first = client_open(client_node.worker, &server.address, &first_failure);
    ucp_ep_h accepted = server_accept(&server, server_node.worker, &server_failure);
    ucp_listener_destroy(server.listener);
    server.listener = NULL;

    ucp_ep_h late = client_open(client_node.worker, &server.address, &client_failure);
    op_start_send(&send, late, "", 1, 1);
    check_refused(late, &send, UCS_ERR_NOT_CONNECTED);
    talk_and_close(first, accepted, server_node.worker);
    close_nodes();
}

/* Although the header says otherwise, a connection's handler runs outside peer error mode too. */
CASE(handler_without_peer_error_mode, shm, tcp)
{
    open_nodes(loopback(AF_INET, 0));
    ucp_ep_params_t params = client_params(&server.address, &client_failure);
    params.err_mode = UCP_ERR_HANDLING_MODE_NONE;
    ucp_ep_h client;
    CHECK_OK(ucp_ep_create(client_node.worker, &params, &client));
    ucp_ep_h accepted = server_accept(&server, server_node.worker, NULL);
    talk(client, accepted, server_node.worker);
    CHECK_OK(ep_close(accepted, 0));
    WAIT_UNTIL(client_failure.calls);
    CHECK_STATUS(client_failure.status, UCS_ERR_CONNECTION_RESET);
    ep_close(client, 0);
    close_nodes();
}

CASE(port_in_use)
{
    struct server second;
    open_nodes(loopback(AF_INET, 0));
    CHECK_STATUS(server_try_open(&second, client_node.worker, server.address), UCS_ERR_BUSY);
    ucp_listener_destroy(server.listener);
    server_open(&server, server_node.worker, server.address);
    close_nodes();
}

/* As in UCX's client and server example: one worker listens, another carries the data. */
CASE(accept_on_another_worker, shm, tcp)
{
    open_nodes(loopback(AF_INET, 0));
    ucp_worker_h data_worker = worker_open(server_node.context, NULL);
    ucp_ep_h client = client_open(client_node.worker, &server.address, &client_failure);
    ucp_conn_request_h request = server_next(&server);
    progress_remove(server_node.worker);
    talk_and_close(client, accept_request(request, data_worker, &server_failure), data_worker);
    worker_close(data_worker);
    close_nodes();
}

static ucp_ep_h greeted;
static struct op greeting;

static void accept_and_greet(ucp_conn_request_h request, void *text)
{
    greeted = accept_request(request, server_node.worker, &server_failure);
    op_start_send(&greeting, greeted, text, 100, 5);
}

/* The server speaks first, from inside the listener's callback. */
CASE(accept_inside_the_handler, shm, tcp)
{
    open_nodes(loopback(AF_INET, 0));
    ucp_listener_destroy(server.listener);
    void *text = pattern_new(100, 5);
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                  UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    .sockaddr = sock_addr(&server.address),
                                    .conn_handler = {accept_and_greet, text}};
    CHECK_OK(ucp_listener_create(server_node.worker, &params, &server.listener));
    ucp_ep_h client = client_open(client_node.worker, &server.address, &client_failure);
    recv_pattern(client_node.worker, 100, 5);
    CHECK_OK(OP_WAIT(&greeting));
    talk_and_close(client, greeted, server_node.worker);
    close_nodes();
    free(text);
}

CASE(client_leaves_before_the_accept, shm, tcp)
{
    open_nodes(loopback(AF_INET, 0));
    ucp_ep_h client = client_open(client_node.worker, &server.address, &client_failure), accepted;
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                              .conn_request = server_next(&server)};
    CHECK_OK(ep_close(client, UCP_EP_CLOSE_FLAG_FORCE));
    progress_for(A_WHILE);
    ep_watch(&params, &server_failure);
    if (ucp_ep_create(server_node.worker, &params, &accepted) == UCS_OK) {
        WAIT_UNTIL(server_failure.calls);
        ep_close(accepted, UCP_EP_CLOSE_FLAG_FORCE);
    }
    CHECK_EQ(client_failure.calls, 0);
    close_nodes();
}

/* Connections between the same two workers stay apart, in whatever order they are accepted. */
CASE(many_connections, shm, tcp)
{
    enum { COUNT = 24 };
    ucp_ep_h clients[COUNT], accepted[COUNT];
    struct ep_failure client_failures[COUNT], server_failures[COUNT];
    open_nodes(loopback(AF_INET, 0));
    for (int i = 0; i < COUNT; i++) {
        clients[i] = client_open(client_node.worker, &server.address, &client_failures[i]);
        WAIT_UNTIL(server.arrived == i + 1u);
    }
    for (int i = COUNT; i--;) {
        accepted[i] = accept_request(server.requests[i], server_node.worker, &server_failures[i]);
    }
    for (int i = 0; i < COUNT; i++) {
        char sent = i, received = -1;
        size_t length;
        CHECK_OK(WAIT(ucp_stream_send_nbx(clients[i], &sent, 1, NO_PARAM)));
        CHECK_OK(WAIT(ucp_stream_recv_nbx(accepted[i], &received, 1, &length, NO_PARAM)));
        CHECK_EQ(received, i);
        CHECK_EQ(server_failures[i].calls, 0);
        CHECK_OK(ep_close(clients[i], 0));
        WAIT_UNTIL(server_failures[i].calls);
        ep_close(accepted[i], UCP_EP_CLOSE_FLAG_FORCE);
    }
    close_nodes();
}

/* Messages sent before, during and after the move keep their order. */
CASE(local_peers_move_to_shared_memory, client, rucx_only)
{
    pair_open(UCP_FEATURE_TAG);
    struct side *side = origin ?: target;
    for (ucp_tag_t i = 0; i < 2000; i++) {
        ucp_tag_t received;
        struct op recv;
        CHECK_OK(WAIT(ucp_tag_send_nbx(side->ep, &i, sizeof(i), 1, NO_PARAM)));
        op_start_recv(&recv, side->worker, &received, sizeof(received), 1);
        CHECK_OK(OP_WAIT(&recv));
        CHECK_EQ(received, i);
    }
    WAIT_UNTIL(ep_uses(side->ep, "posix"));
    pair_close();
}
