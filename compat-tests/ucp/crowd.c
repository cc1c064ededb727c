/* More busy local peers than processors. */
#include "common.h"

#include <sys/syscall.h>
#include <unistd.h>

static unsigned long yields;

/* Takes the place of libc's, for the library too. */
int sched_yield(void)
{
    yields++;
    return syscall(SYS_sched_yield);
}

/* The yields of a worker that is idle after each of `count` others has sent it a message. */
static unsigned long yields_with_peers(long count, ucs_thread_mode_t mode)
{
    struct node hub = node_open_with(
        &(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG},
        &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                               .thread_mode = mode});
    void *address = worker_address(hub.worker, NULL);
    ucp_worker_h workers[count];
    ucp_ep_h eps[count];
    for (long i = 0; i < count; i++) {
        workers[i] = worker_open(hub.context, NULL);
        eps[i] = ep_open(workers[i], address, NULL);
        send_pattern(eps[i], 8, i);
        recv_pattern(hub.worker, 8, i);
    }
    /* Connecting takes long enough for the first peers to count as idle again. */
    for (long i = 0; i < count; i++) {
        send_pattern(eps[i], 8, i);
    }
    for (long i = 0; i < count; i++) {
        recv_pattern(hub.worker, 8, i);
    }
    unsigned long before = yields;
    for (int i = 0; i < 1000; i++) {
        ucp_worker_progress(hub.worker);
    }
    unsigned long made = yields - before;
    for (long i = 0; i < count; i++) {
        CHECK_OK(ep_close(eps[i], 0));
        worker_close(workers[i]);
    }
    free(address);
    node_close(&hub);
    return made;
}

CASE(idle_progress_yields_only_in_a_crowd, rucx_only)
{
    long processors = sysconf(_SC_NPROCESSORS_ONLN);
    CHECK_EQ(yields_with_peers(processors, UCS_THREAD_MODE_SINGLE), 0);
    CHECK(yields_with_peers(processors + 1, UCS_THREAD_MODE_SINGLE) > 0);
    CHECK(yields_with_peers(processors + 1, UCS_THREAD_MODE_MULTI) > 0);
    setenv("RUCX_YIELD", "n", 1);
    CHECK_EQ(yields_with_peers(processors + 1, UCS_THREAD_MODE_SINGLE), 0);
}
