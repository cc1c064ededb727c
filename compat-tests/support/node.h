/* Setting up contexts, workers, endpoints and mapped memory. */
#pragma once

#include "peer.h"

#include <ucp/api/ucp.h>

/* Parameters with no field set, for calls that need none. */
#define NO_PARAM (&(const ucp_request_param_t){0})

/* A context with one worker, which the opening thread's waits progress. */
struct node {
    ucp_context_h context;
    ucp_worker_h worker;
};

/* Settings come from the environment (UCX_TLS and the like). */
struct node node_open(uint64_t features);
/* Either `worker_params` or its fields may be left out. */
struct node node_open_with(const ucp_params_t *params, const ucp_worker_params_t *worker_params);
void node_close(struct node *node);

ucp_worker_h worker_open(ucp_context_h context, const ucp_worker_params_t *params);
void worker_close(ucp_worker_h worker);
/* A copy of the worker's address, released with free(). `length` may be NULL. */
void *worker_address(ucp_worker_h worker, size_t *length);
void set_am_handler(ucp_worker_h worker, unsigned id, ucp_am_recv_callback_t handler, void *arg,
                    uint32_t flags);

/* What an endpoint's error handler was told. */
struct ep_failure {
    unsigned calls;
    ucs_status_t status;
    ucp_ep_h ep;
};

/* Adds peer error mode, with a handler that records into `failure`, unless that is NULL. */
void ep_watch(ucp_ep_params_t *params, struct ep_failure *failure);
ucp_ep_h ep_open(ucp_worker_h worker, const void *address, struct ep_failure *failure);
/* Swaps addresses with a peer that makes the same call, and opens an endpoint to it. */
ucp_ep_h ep_open_to_peer(ucp_worker_h worker, struct peer *peer, struct ep_failure *failure);
/* These wait. `flags` is 0 or UCP_EP_CLOSE_FLAG_FORCE. */
ucs_status_t ep_close(ucp_ep_h ep, uint32_t flags);
ucs_status_t ep_flush(ucp_ep_h ep);
/* Whether ucp_ep_query lists the transport. */
bool ep_uses(ucp_ep_h ep, const char *transport);

struct region {
    ucp_context_h context;
    ucp_mem_h memh;
    char *base;
    size_t length;
};

/* Registers `address`, or has the library allocate if that is NULL. */
struct region region_map(ucp_context_h context, void *address, size_t length);
void region_unmap(struct region *region);
void region_send(const struct region *region, struct peer *peer);

struct remote_region {
    ucp_rkey_h rkey;
    uint64_t base;
};

struct remote_region region_recv(ucp_ep_h ep, struct peer *peer);
/* For a region of this process. */
struct remote_region region_unpack(ucp_ep_h ep, const struct region *region);
