/* The ordinary traffic that a fault must not disturb. */
#pragma once

#include "support.h"

#define FEATURES (UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64)

/* One end of a connection to a forked peer. It stays at one address. */
struct link {
    struct node node;
    ucp_ep_h ep;
    struct ep_failure failure;
};

enum error_mode { NO_ERROR_MODE, PEER_ERROR_MODE };

/* Both ends call these. An open link has carried a small message each way. */
void link_open(struct link *link, struct peer *peer, uint64_t features, enum error_mode mode);
void link_close(struct link *link, struct peer *peer);

/* Both ends send and receive one checked message, or one for each protocol. */
void exchange(ucp_worker_h worker, ucp_ep_h ep, size_t length);
void exchange_all_sizes(ucp_worker_h worker, ucp_ep_h ep);

/* Prints lane=tcp or lane=posix. */
void report_lane(ucp_ep_h ep);

void send_address(ucp_worker_h worker, struct peer *peer);
ucp_ep_h ep_open_to_sent_address(ucp_worker_h worker, struct peer *peer,
                                 struct ep_failure *failure);
/* Sends synchronously in peer error mode and closes. Gives the first error of any step. */
ucs_status_t deliver_once(ucp_worker_h worker, const void *address, ucp_tag_t tag);
void recv_delivery(ucp_worker_h worker, ucp_tag_t tag);
void send_delivery(ucp_ep_h ep, ucp_tag_t tag);

ucs_status_ptr_t fetch_add(ucp_ep_h ep, uint64_t address, ucp_rkey_h rkey, uint64_t *old,
                           ucp_request_param_t *param);

/* Progresses until idle, then sleeps on the event descriptor. False if the time ran out. */
bool sleep_on_worker(ucp_worker_h worker, int milliseconds);

/* A listener on every IPv4 address. It holds one request at a time, and stays at one address. */
struct door {
    ucp_worker_h worker;
    ucp_listener_h listener;
    ucp_conn_request_h request;
    uint16_t port;
};

void door_open(struct door *door, ucp_worker_h worker);
ucp_ep_h door_accept(struct door *door, struct ep_failure *failure);
ucp_ep_h door_connect(ucp_worker_h worker, const char *ip, uint16_t port,
                      struct ep_failure *failure);
