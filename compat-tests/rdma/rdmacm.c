/* Clients and servers on an RDMA port. Options: host=IP of the server, client_host=IP. */
#include "common.h"

#include <arpa/inet.h>
#include <unistd.h>

static struct node server_node, client_node;
static struct server server;
static struct ep_failure server_failure, client_failure;

static struct node open_with(const char *managers)
{
    setenv("UCX_SOCKADDR_TLS_PRIORITY", managers, 1);
    link_apply();
    return node_open(UCP_FEATURE_TAG);
}

static struct sockaddr_storage address_of(const char *ip, uint16_t port)
{
    struct sockaddr_storage address = loopback(AF_INET, port);
    CHECK(inet_pton(AF_INET, ip, &((struct sockaddr_in *)&address)->sin_addr) == 1);
    return address;
}

static ucp_ep_h call(struct sockaddr_storage address)
{
    struct sockaddr_storage source = address_of(option("client_host", ""), 0);
    ucp_ep_params_t params = client_params(&address, &client_failure);
    params.field_mask |= UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR;
    params.local_sockaddr = sock_addr(&source);
    ucp_ep_h ep;
    CHECK_OK(ucp_ep_create(client_node.worker, &params, &ep));
    return ep;
}

static bool tcp_listens(struct sockaddr_storage address)
{
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    bool connected = connect(fd, sock_addr(&address).addr, sock_addr(&address).addrlen) == 0;
    close(fd);
    return connected;
}

static void talk_and_close(ucp_ep_h client, bool over_rdma)
{
    ucp_ep_h accepted = server_accept(&server, server_node.worker, &server_failure);
    send_pattern(client, 100, 1);
    recv_pattern(server_node.worker, 100, 1);
    send_pattern(accepted, 200, 2);
    recv_pattern(client_node.worker, 200, 2);
    CHECK_EQ(ep_uses(client, "rc_verbs") || ep_uses(client, "ud_verbs"), over_rdma);
    CHECK_OK(ep_close(client, 0));
    ep_close(accepted, UCP_EP_CLOSE_FLAG_FORCE);
}

static void open_nodes(const char *of_server, const char *of_client, const char *ip)
{
    server_node = open_with(of_server);
    client_node = open_with(of_client);
    server_open(&server, server_node.worker, address_of(ip, 0));
}

static void close_nodes(void)
{
    ucp_listener_destroy(server.listener);
    node_close(&client_node);
    node_close(&server_node);
}

CASE(needs_no_tcp_listener, rc, ud)
{
    open_nodes("rdmacm", "rdmacm", option("host", ""));
    CHECK(!tcp_listens(server.address));
    talk_and_close(call(server.address), true);
    close_nodes();
}

CASE(server_dies_before_it_answers, ud)
{
    struct peer peer = peer_fork();
    if (peer.is_parent) {
        server_node = open_with("rdmacm");
        server_open(&server, server_node.worker, address_of(option("host", ""), 0));
        peer_send(&peer, &server.address, sizeof(server.address));
        server_next(&server);
        peer_barrier(&peer);
        pause();
    }
    client_node = open_with("rdmacm");
    peer_recv(&peer, &server.address, sizeof(server.address));
    ucp_ep_h client = call(server.address);
    peer_barrier(&peer);
    peer_kill(&peer);
    WAIT_UNTIL(client_failure.calls);
    CHECK_STATUS(client_failure.status, UCS_ERR_CONNECTION_RESET);
    ep_close(client, UCP_EP_CLOSE_FLAG_FORCE);
    node_close(&client_node);
}

CASE(either_manager_stands_in_for_the_other, ud)
{
    const char *const lists[][2] = {{"tcp", "rdmacm,tcp"}, {"rdmacm", "tcp,rdmacm"}, {"*", "rdmacm"}};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        note("server %s, client %s", lists[i][0], lists[i][1]);
        open_nodes(lists[i][0], lists[i][1], option("host", ""));
        talk_and_close(call(server.address), true);
        close_nodes();
    }
}

CASE(client_without_rdma_stays_on_tcp, ud)
{
    server_node = open_with("rdmacm,tcp");
    server_open(&server, server_node.worker, address_of("0.0.0.0", 0));
    setenv("UCX_TLS", "tcp", 1);
    unsetenv("UCX_NET_DEVICES");
    client_node = node_open(UCP_FEATURE_TAG);
    talk_and_close(call(address_of(option("host", ""), port_of(&server.address))), false);
    close_nodes();
}

CASE(address_without_a_device_uses_tcp, ud)
{
    open_nodes("rdmacm", "rdmacm", "127.0.0.1");
    CHECK(tcp_listens(server.address));
    talk_and_close(client_open(client_node.worker, &server.address, &client_failure), true);
    close_nodes();
}

CASE(no_rdma_transport_in_common_leaves_tcp, ud)
{
    unsetenv("UCX_NET_DEVICES");
    setenv("UCX_TLS", "rc,tcp", 1);
    server_node = node_open(UCP_FEATURE_TAG);
    setenv("UCX_TLS", "ud,tcp", 1);
    client_node = node_open(UCP_FEATURE_TAG);
    server_open(&server, server_node.worker, address_of(option("host", ""), 0));
    CHECK(!tcp_listens(server.address));
    talk_and_close(call(server.address), false);
    close_nodes();
}

/* More than a listener greets at once. None is dropped before the server has answered it. */
CASE(crowd_of_clients, ud, soak)
{
    enum { COUNT = 100 };
    static struct ep_failure failures[COUNT];
    ucp_ep_h clients[COUNT];
    open_nodes("rdmacm", "rdmacm", option("host", ""));
    for (int i = 0; i < COUNT; i++) {
        clients[i] = client_open(client_node.worker, &server.address, &failures[i]);
    }
    for (int i = 0; i < COUNT; i++) {
        CHECK_OK(ucp_listener_reject(server.listener, server_next(&server)));
    }
    for (int i = 0; i < COUNT; i++) {
        WAIT_UNTIL(failures[i].calls);
        CHECK_STATUS(failures[i].status, UCS_ERR_REJECTED);
        ep_close(clients[i], UCP_EP_CLOSE_FLAG_FORCE);
    }
    close_nodes();
}

static void mend_link(void)
{
    CHECK(system("tc qdisc del dev veth0 root") == 0);
}

CASE(server_falls_silent_before_it_answers, ud, soak)
{
    if (!getenv("TEST_IN_GUEST")) {
        skip("only the guest's link may be cut");
    }
    open_nodes("rdmacm", "rdmacm", option("host", ""));
    ucp_ep_h client = call(server.address);
    ucp_conn_request_h request = server_next(&server);
    progress_for(8);
    CHECK_EQ(client_failure.calls, 0);
    CHECK(system("tc qdisc add dev veth0 root netem loss 100%") == 0);
    atexit(mend_link);
    WAIT_UNTIL(client_failure.calls);
    ep_close(client, UCP_EP_CLOSE_FLAG_FORCE);
    CHECK_OK(ucp_listener_reject(server.listener, request));
    close_nodes();
}
