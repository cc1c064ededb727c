/* What every test of the UCP interface includes. A case lists, after its name, the links that it
 * runs over (see pair.h) and its pytest markers (rucx_only, soak, soak_on_ucx). One labelled
 * `scripted` needs a test of its own in test_ucp.py. */
#pragma once

#include "support.h"

#include "buffer.h"
#include "listen.h"
#include "pair.h"

#define ALL_FEATURES                                                                               \
    (UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_AM |  \
     UCP_FEATURE_STREAM)

#define WHOLE_TAG UINT64_MAX

/* A size that both libraries send only once the receiver has matched it. */
#define LARGE (4 * MIB)

/* How long a test keeps progressing to see that something does not happen. */
#define A_WHILE 0.02

/* Sizes on either side of the points where a library changes protocol. */
static const size_t SIZES[] = {0,    1,    8,     41,       256,    257,    2000,
                               8192, 9001, 40000, 64 * KIB, 300007, MIB + 3};

#define FOR_EACH_SIZE(size)                                                                        \
    for (size_t index_ = 0, size;                                                                  \
         index_ < COUNT_OF(SIZES) && (size = SIZES[index_], note("size %zu", size), true);         \
         index_++)

static inline void await_arrival(ucp_worker_h worker, ucp_tag_t tag)
{
    ucp_tag_recv_info_t info;
    WAIT_UNTIL(ucp_tag_probe_nb(worker, tag, WHOLE_TAG, 0, &info));
}

static inline bool has_unexpected(ucp_worker_h worker)
{
    ucp_tag_recv_info_t info;
    return ucp_tag_probe_nb(worker, 0, 0, 0, &info) != NULL;
}

/* Adds an atomic operation's width, and its result buffer unless that is NULL. */
static inline ucp_request_param_t *with_atomic(ucp_request_param_t *param, size_t width,
                                               void *result)
{
    if (result) {
        with_attr(param, UCP_OP_ATTR_FIELD_REPLY_BUFFER)->reply_buffer = result;
    }
    return with_datatype(param, ucp_dt_make_contig(width));
}
