/* Senders that exit, peers that do not call progress, and a network that disturbs. */
#include "common.h"

#include <stdlib.h>
#include <unistd.h>

/* More segments than a mailbox holds. */
enum { MESSAGES = 40 };

static void open_watched_pair(void)
{
    pair_open_with((struct pair_setup){.context.features = ALL_FEATURES, .peer_errors = true});
    pair_warm_up();
}

static void start_sends(ucp_ep_h ep, struct op *sends, int count)
{
    for (int tag = 0; tag < count; tag++) {
        op_start_send(&sends[tag], ep, pattern_new(8, tag), 8, tag);
    }
}

CASE(flushed_sends_outlive_the_sender)
{
    link_apply();
    /* With room in the mailbox for all of them, and without, by both kinds of flush. */
    for (int round = 0; round < 16; round++) {
        int count = round % 2 ? MESSAGES : 6;
        struct peer peer = peer_fork();
        struct node node = node_open(UCP_FEATURE_TAG);
        ucp_ep_h ep = ep_open_to_peer(node.worker, &peer, NULL);
        if (peer.is_parent) {
            struct op sends[MESSAGES];
            send_pattern(ep, 8, MESSAGES);
            start_sends(ep, sends, count);
            CHECK_OK(round & 2 ? ep_flush(ep) : WAIT(ucp_worker_flush_nbx(node.worker, NO_PARAM)));
            _exit(0);
        }
        recv_pattern(node.worker, 8, MESSAGES);
        for (int tag = 0; tag < count; tag++) {
            recv_pattern(node.worker, 8, tag);
        }
        ep_close(ep, UCP_EP_CLOSE_FLAG_FORCE);
        node_close(&node);
    }
}

CASE(full_mailbox_holds_up_no_get_and_no_receive)
{
    open_watched_pair();
    struct window window = window_open(REGISTERED, 4 * KIB);
    struct op large, sends[MESSAGES];
    if (target) {
        pattern_fill(window.local.base, 4 * KIB, 1);
        op_start_send(&large, target->ep, pattern_new(MIB, MESSAGES), MIB, MESSAGES);
    } else {
        WAIT_UNTIL(ucp_tag_probe_nb(origin->worker, MESSAGES, -1, 0, &(ucp_tag_recv_info_t){0}));
    }
    meet();
    meet_idle();
    if (origin) {
        char got[4 * KIB];
        start_sends(origin->ep, sends, MESSAGES);
        CHECK_OK(WAIT(ucp_get_nbx(origin->ep, got, sizeof(got), window.address, window.rkey, NO_PARAM)));
        CHECK_PATTERN(got, sizeof(got), 1);
        recv_pattern(origin->worker, MIB, MESSAGES);
        CHECK(!op_done(&sends[MESSAGES - 1]));
    }
    meet_idle();
    for (int tag = 0; tag < MESSAGES; tag++) {
        if (origin) {
            CHECK_OK(OP_WAIT(&sends[tag]));
        } else {
            recv_pattern(target->worker, 8, tag);
        }
    }
    CHECK(origin || OP_WAIT(&large) == UCS_OK);
    window_close(&window);
    pair_close();
}

CASE(disturbed_access_times_out)
{
    static uint64_t data[8 * KIB] = {1};
    open_watched_pair();
    struct window window = window_open(REGISTERED, sizeof(data));
    struct side *side = origin ?: target;
    if (origin) {
        struct op op;
        char access = *option("access", "");
        ucp_request_param_t *param = op_send(&op);
        op_start(&op, access == 'p' ? ucp_put_nbx(side->ep, data, 8, window.address, window.rkey, param)
                      : access == 'g'
                          ? ucp_get_nbx(side->ep, data, sizeof(data), window.address, window.rkey, param)
                          : ucp_atomic_op_nbx(side->ep, UCP_ATOMIC_OP_ADD, data, 1, window.address,
                                              window.rkey, with_atomic(param, 8, NULL)));
        WAIT_UNTIL(side->failure.calls == 1);
        CHECK_STATUS(side->failure.status, UCS_ERR_ENDPOINT_TIMEOUT);
        OP_WAIT(&op);
    }
    WAIT_UNTIL(side->failure.calls == 1);
    meet();
    ep_close(side->ep, UCP_EP_CLOSE_FLAG_FORCE);
    side->ep = ep_open_to_peer(side->worker, other, NULL);
    window_close(&window);
    pair_close();
}
