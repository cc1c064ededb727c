/* What the UCP examples share: set-up, waiting, and giving up. */

#ifndef COMMON_H
#define COMMON_H

#include <ucp/api/ucp.h>

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call) check(#call, call)

static inline void check(const char *what, ucs_status_t status)
{
    if (status != UCS_OK) {
        fprintf(stderr, "%s: %s\n", what, ucs_status_string(status));
        exit(EXIT_FAILURE);
    }
}

/* Creates a context with these features, and one worker on it. */
static inline ucp_worker_h open_worker(uint64_t features, ucp_context_h *context)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    ucp_worker_params_t defaults = {0};
    ucp_worker_h worker;

    CHECK(ucp_init(&params, NULL, context));
    CHECK(ucp_worker_create(*context, &defaults, &worker));
    return worker;
}

/* Waits for what an _nbx call returned: NULL if it is done already, an error, or a request. */
static inline ucs_status_t finish(ucp_worker_h worker, ucs_status_ptr_t request)
{
    ucs_status_t status;
    unsigned idle = 0;

    if (!UCS_PTR_IS_PTR(request)) {
        return UCS_PTR_STATUS(request);
    }
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
        /* The peer may be waiting for this very core. */
        if (ucp_worker_progress(worker) == 0 && ++idle % 4096 == 0) {
            sched_yield();
        }
    }
    ucp_request_free(request);
    return status;
}

#endif
