#include "listen.h"

#include <arpa/inet.h>

struct sockaddr_storage loopback(int family, uint16_t port)
{
    struct sockaddr_in v4 = {AF_INET, htons(port), {inet_addr(option("host", "127.0.0.1"))}};
    struct sockaddr_in6 v6 = {AF_INET6, htons(port), .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    struct sockaddr_storage address = {0};
    if (family == AF_INET) {
        memcpy(&address, &v4, sizeof(v4));
    } else {
        memcpy(&address, &v6, sizeof(v6));
    }
    return address;
}

uint16_t port_of(const struct sockaddr_storage *address)
{
    struct sockaddr_in v4; /* both families keep the port at one offset */
    memcpy(&v4, address, sizeof(v4));
    return ntohs(v4.sin_port);
}

ucs_sock_addr_t sock_addr(const struct sockaddr_storage *address)
{
    bool v4 = address->ss_family == AF_INET;
    return (ucs_sock_addr_t){(const struct sockaddr *)address,
                             v4 ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6)};
}

static void queue_request(ucp_conn_request_h request, void *arg)
{
    struct server *server = arg;
    CHECK(server->arrived - server->taken < COUNT_OF(server->requests));
    server->requests[server->arrived++ % COUNT_OF(server->requests)] = request;
}

ucs_status_t server_try_open(struct server *server, ucp_worker_h worker,
                             struct sockaddr_storage address)
{
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = sock_addr(&address),
        .conn_handler = {queue_request, server},
    };
    *server = (struct server){0};
    ucs_status_t status = ucp_listener_create(worker, &params, &server->listener);
    if (status == UCS_OK) {
        ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
        CHECK_OK(ucp_listener_query(server->listener, &attr));
        server->address = attr.sockaddr;
    }
    return status;
}

void server_open(struct server *server, ucp_worker_h worker, struct sockaddr_storage address)
{
    CHECK_OK(server_try_open(server, worker, address));
}

ucp_conn_request_h server_next(struct server *server)
{
    WAIT_UNTIL(server->arrived > server->taken);
    return server->requests[server->taken++ % COUNT_OF(server->requests)];
}

ucp_ep_h server_accept(struct server *server, ucp_worker_h worker, struct ep_failure *failure)
{
    return accept_request(server_next(server), worker, failure);
}

ucp_ep_h accept_request(ucp_conn_request_h request, ucp_worker_h worker, struct ep_failure *failure)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                              .conn_request = request};
    ucp_ep_h ep;
    ep_watch(&params, failure);
    CHECK_OK(ucp_ep_create(worker, &params, &ep));
    return ep;
}

ucp_ep_params_t client_params(const struct sockaddr_storage *address, struct ep_failure *failure)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = sock_addr(address),
    };
    ep_watch(&params, failure);
    return params;
}

ucp_ep_h client_open(ucp_worker_h worker, const struct sockaddr_storage *address,
                     struct ep_failure *failure)
{
    ucp_ep_params_t params = client_params(address, failure);
    ucp_ep_h ep;
    CHECK_OK(ucp_ep_create(worker, &params, &ep));
    return ep;
}
