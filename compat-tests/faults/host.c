/* The library as a guest in somebody else's process. */
#include "common.h"

#include <dlfcn.h>
#include <signal.h>

CASE(complain)
{
    static const char nonsense[4096] = "this is no worker's address";
    struct node node = node_open(FEATURES);
    CHECK_STATUS(deliver_once(node.worker, nonsense, 0), UCS_ERR_INVALID_ADDR);
    node_close(&node);
}

/* A program that takes its signals with sigwait() dies if the library's thread leaves one open. */
CASE(signals_stay_with_the_program)
{
    struct peer peer = peer_fork();
    struct link link;
    sigset_t hangup;
    link_open(&link, &peer, FEATURES, PEER_ERROR_MODE);
    sigemptyset(&hangup);
    sigaddset(&hangup, SIGHUP);
    CHECK_SYS(sigprocmask(SIG_BLOCK, &hangup, NULL));
    CHECK_SYS(kill(getpid(), SIGHUP));
    exchange_all_sizes(link.node.worker, link.ep);
    CHECK_EQ(sigtimedwait(&hangup, NULL, &(struct timespec){0}), SIGHUP);
    link_close(&link, &peer);
}

static void talk(struct peer *peer)
{
    struct link link;
    link_open(&link, peer, FEATURES, PEER_ERROR_MODE);
    exchange_all_sizes(link.node.worker, link.ep);
    report_lane(link.ep);
    link_close(&link, peer);
}

/* Children forked from a connected process make contexts of their own, use them and exit. */
CASE(forked_children_start_afresh)
{
    enum { CHILDREN = 5, LATE_TAG = 1 };
    struct peer peer = peer_fork();
    struct link link;
    link_open(&link, &peer, FEATURES, PEER_ERROR_MODE);
    for (int i = 0; i < CHILDREN; i++) {
        if (!peer.is_parent) {
            struct peer child = peer_fork();
            talk(&child);
            if (child.is_parent) {
                peer_exit();
            }
            peer_join(&child);
        }
        exchange_all_sizes(link.node.worker, link.ep);
    }

    /* The children's exits have not taken the parent's sockets with them. */
    if (peer.is_parent) {
        struct node late = node_open(FEATURES);
        ucp_ep_h ep = ep_open_to_sent_address(late.worker, &peer, NULL);
        send_delivery(ep, LATE_TAG);
        report_lane(ep);
        CHECK_OK(ep_close(ep, 0));
        node_close(&late);
    } else {
        send_address(link.node.worker, &peer);
        recv_delivery(link.node.worker, LATE_TAG);
    }
    link_close(&link, &peer);
}

static void *guest_library;
#define GUEST(name) ((__typeof__(name) *)dlsym(guest_library, #name))

static void guest_wait(ucp_worker_h worker, ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request)) {
        CHECK_OK(UCS_PTR_STATUS(request));
        return;
    }
    WAIT_UNTIL((GUEST(ucp_worker_progress)(worker),
                GUEST(ucp_request_check_status)(request) != UCS_INPROGRESS));
    CHECK_OK(GUEST(ucp_request_check_status)(request));
    GUEST(ucp_request_free)(request);
}

static ucs_status_t guest_connect(ucp_worker_h worker, void *address, ucp_ep_h *ep)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    ucs_status_t status = GUEST(ucp_ep_create)(worker, &params, ep);
    free(address);
    return status;
}

static void guest_exchange(ucp_worker_h worker, ucp_ep_h ep, size_t length)
{
    void *out = pattern_new(length, length), *in = zeroed(length);
    ucs_status_ptr_t send = GUEST(ucp_tag_send_nbx)(ep, out, length, 0, NO_PARAM);
    guest_wait(worker, GUEST(ucp_tag_recv_nbx)(worker, in, length, 0, UINT64_MAX, NO_PARAM));
    guest_wait(worker, send);
    CHECK_PATTERN(in, length, length);
    free(out);
    free(in);
}

/* Runs on stock UCX, whose symbols, hooks and handlers therefore come first, and loads the core
 * library that the option `guest` names beside it. */
CASE(beside_stock_ucx)
{
    struct peer peer = peer_fork();
    struct link stock;
    link_open(&stock, &peer, FEATURES, NO_ERROR_MODE);
    guest_library = dlopen(option("guest", ""), RTLD_NOW | RTLD_LOCAL);
    CHECKF(guest_library, "%s", dlerror());

    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = FEATURES};
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep, refused;
    CHECK_OK(GUEST(ucp_init_version)(UCP_API_MAJOR, UCP_API_MINOR, &params, NULL, &context));
    CHECK_OK(GUEST(ucp_worker_create)(context, &(ucp_worker_params_t){0}, &worker));
    CHECK_OK(GUEST(ucp_worker_query)(worker, &attr));
    peer_send_blob(&peer, attr.address, attr.address_length);
    GUEST(ucp_worker_release_address)(worker, attr.address);
    CHECK_OK(guest_connect(worker, peer_recv_blob(&peer, NULL), &ep));

    for (size_t length = 1; length <= 4 * MIB; length *= 4) {
        guest_exchange(worker, ep, length);
        exchange(stock.node.worker, stock.ep, length);
    }
    if (!peer.is_parent) {
        CHECK_STATUS(guest_connect(worker, worker_address(stock.node.worker, NULL), &refused),
                     UCS_ERR_INVALID_ADDR);
    }
    link_close(&stock, &peer);
    GUEST(ucp_worker_destroy)(worker);
    GUEST(ucp_cleanup)(context);
}
