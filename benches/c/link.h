/* This rank's UCP context, worker and endpoints, and the operations that it has in flight. */
#ifndef LINK_H
#define LINK_H

#include <ucp/api/ucp.h>

#include "check.h"

/* As in MPI, part of a tag names its sender. */
#define SOURCE_BITS ((ucp_tag_t)0xfffff)
#define ALL_BITS (~(ucp_tag_t)0)

extern struct link_options {
    ucs_thread_mode_t thread_mode;
    uint64_t features; /* Beyond those that every case gets. */
    unsigned map_flags;
    bool threads;     /* Other threads have workers of the same context. */
    bool sleep;       /* Wait on the worker's descriptor. */
    bool peer_errors; /* UCP_ERR_HANDLING_MODE_PEER endpoints. */
    bool handles;     /* Register the payload, and pass its handles to each operation. */
} link_options;

extern ucp_context_h context;
extern PER_THREAD ucp_worker_h worker;
/* The other of ranks 0 and 1. */
extern PER_THREAD ucp_ep_h partner;

/* Operations in flight. `recvs` is negative while an active message is early. */
extern PER_THREAD struct pending {
    long sends, recvs;
} pending;

/* Parameters of any operation whose request goes to `track_send`. */
extern const ucp_request_param_t send_param;
/* Parameters of a tag receive, into the payload or not, whose request goes to `track_recv`. */
extern const ucp_request_param_t payload_recv_param, plain_recv_param;

static inline void track_send(ucs_status_ptr_t request)
{
    if (request == NULL) return;
    if (UCS_PTR_IS_ERR(request)) check(UCS_PTR_STATUS(request), "starting a send");
    pending.sends++;
}

/* Receives ask for UCP_OP_ATTR_FLAG_NO_IMM_CMPL, as ucx_perftest's do, so each calls back. */
static inline void track_recv(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        die("starting a receive: %s", ucs_status_string(UCS_PTR_STATUS(request)));
    pending.recvs++;
}

/* The end of every receive callback. */
void finish_recv(void *request, ucs_status_t status);

void link_create_context(void);
/* Makes the context too, if there is none. */
void link_create_worker(void);
void link_publish_address(void);
/* A new endpoint to `rank`, which the caller owns. */
ucp_ep_h link_new_ep(int rank);
/* The endpoint to `rank`, made on first use. */
ucp_ep_h link_ep(int rank);
/* Starts to exchange an empty message with `rank`. */
void link_greet(int rank);
/* `param` for operations on `buffer`, which is `payload.out` or `payload.in`. */
ucp_request_param_t link_param(ucp_request_param_t param, void *buffer, size_t length);
/* One step of waiting for something other than a request. */
void link_step(void);
/* Progresses until `pending` has drained. */
void link_wait(void);
/* Ends the context too, unless other threads share it. */
void link_close(void);

#endif
