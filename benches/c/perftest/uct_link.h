/* One UCT endpoint to the partner, and the payload in memory that the transport can reach. */
#ifndef UCT_LINK_H
#define UCT_LINK_H

#include <uct/api/uct.h>

#include "perftest.h"

extern struct uct_link {
    uct_worker_h worker;
    uct_iface_h iface;
    uct_iface_attr_t attr;
    uct_ep_h ep;
    uct_allocated_memory_t out, in;
    /* The partner's `in`, or for gets its `out`. */
    uint64_t remote;
    uct_rkey_bundle_t key;
} uct;

/* Opens the transport and device of the arguments. */
void uct_link_open(void);
void uct_link_connect(void);
/* Moves the open payload into `out` and `in`. */
void uct_link_adopt_payload(void);
void uct_link_step(void);
/* Waits until all operations are complete at the partner. */
void uct_link_flush(void);
void uct_link_disconnect(void);
void uct_link_close(void);

#endif
