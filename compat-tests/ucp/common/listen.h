/* Listeners and their clients, on the loopback interface or at the option host=IPV4. */
#pragma once

#include "support.h"

#include <netinet/in.h>

struct sockaddr_storage loopback(int family, uint16_t port);
uint16_t port_of(const struct sockaddr_storage *address);
ucs_sock_addr_t sock_addr(const struct sockaddr_storage *address);

/* A listener that queues its connection requests. */
struct server {
    ucp_listener_h listener;
    struct sockaddr_storage address;
    ucp_conn_request_h requests[128];
    unsigned arrived, taken;
};

ucs_status_t server_try_open(struct server *server, ucp_worker_h worker,
                             struct sockaddr_storage address);
void server_open(struct server *server, ucp_worker_h worker, struct sockaddr_storage address);
/* Waits for the next request. */
ucp_conn_request_h server_next(struct server *server);
ucp_ep_h server_accept(struct server *server, ucp_worker_h worker, struct ep_failure *failure);
ucp_ep_h accept_request(ucp_conn_request_h request, ucp_worker_h worker,
                        struct ep_failure *failure);

ucp_ep_params_t client_params(const struct sockaddr_storage *address, struct ep_failure *failure);
ucp_ep_h client_open(ucp_worker_h worker, const struct sockaddr_storage *address,
                     struct ep_failure *failure);
