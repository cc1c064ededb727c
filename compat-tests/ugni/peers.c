/* Finding peers by datagram, and losing them. */
#include "common.h"

#include <stdlib.h>
#include <unistd.h>

/* More than one block of mailboxes, and more than the datagrams that can be posted at once. */
enum { CROWD = 70 };

CASE(crowd_and_its_hub_dial_each_other_at_once)
{
    link_apply();
    struct node hub = node_open(UCP_FEATURE_TAG);
    void *hub_address = worker_address(hub.worker, NULL);
    ucp_worker_h workers[CROWD];
    struct op sends[CROWD][2];
    uint64_t numbers[CROWD], got;
    for (int i = 0; i < CROWD; i++) {
        workers[i] = worker_open(hub.context, NULL);
        void *address = worker_address(workers[i], NULL);
        numbers[i] = i;
        op_start_send(&sends[i][0], ep_open(hub.worker, address, NULL), &numbers[i], 8, i);
        op_start_send(&sends[i][1], ep_open(workers[i], hub_address, NULL), &numbers[i], 8, i);
        free(address);
    }
    for (int i = 0; i < 2 * CROWD; i++) {
        struct op recv;
        op_start_recv(&recv, i % 2 ? hub.worker : workers[i / 2], &got, 8, i / 2);
        CHECK_OK(OP_WAIT(&recv));
        CHECK_OK(OP_WAIT(&sends[i / 2][i % 2]));
        CHECK_EQ(got, i / 2);
    }
    for (int i = 0; i < CROWD; i++) {
        worker_close(workers[i]);
    }
    free(hub_address);
    node_close(&hub);
}

static void expect_unreachable(ucp_worker_h worker, const void *address)
{
    struct ep_failure failure = {0};
    ep_open(worker, address, &failure);
    WAIT_UNTIL(failure.calls == 1);
    CHECK_STATUS(failure.status, UCS_ERR_UNREACHABLE);
}

CASE(worker_that_has_ended_is_unreachable)
{
    link_apply();
    setenv("RUCX_CONNECT_TIMEOUT", "1000s", 1);
    struct node node = node_open(UCP_FEATURE_TAG);
    ucp_worker_h gone = worker_open(node.context, NULL);
    void *address = worker_address(gone, NULL);
    worker_close(gone);
    expect_unreachable(node.worker, address);
    free(address);
    node_close(&node);
}

CASE(quiet_peer_is_found_dead)
{
    setenv("UCX_KEEPALIVE_INTERVAL", "50ms", 1);
    pair_open_with((struct pair_setup){.context.features = UCP_FEATURE_TAG, .peer_errors = true});
    pair_warm_up();
    CHECK_OK(ep_flush((origin ?: target)->ep));
    meet();
    if (target) {
        pause();
    }
    peer_kill(other);
    WAIT_UNTIL(origin->failure.calls == 1);
    CHECK_STATUS(origin->failure.status, UCS_ERR_ENDPOINT_TIMEOUT);
    node_close(&(struct node){origin->context, origin->worker});
}
