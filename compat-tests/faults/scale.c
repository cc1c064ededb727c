/* What a worker, a rank and an endpoint cost. */
#include "common.h"

enum { UNPRIVILEGED_USER = 54322, DATA_TAG = 1 };

CASE(lone_worker)
{
    /* The code that measures and waits is paged in first, so that it does not count. */
    resident_bytes();
    progress_for(0.01);
    long before = resident_bytes();
    struct node node = node_open(FEATURES);
    free(worker_address(node.worker, NULL));
    progress_for(0.01);
    figure("worker_bytes", resident_bytes() - before);
    node_close(&node);
}

/* Root may have any number of descriptors in flight. Inside a user namespace nobody is root. */
static void become_unprivileged(int index)
{
    limit_descriptors(1024);
    become_user(UNPRIVILEGED_USER);
    drop_capabilities();
}

static void measure_all_to_all(struct rank *rank)
{
    job_all_to_all(rank, 8);
    job_all_to_all(rank, KIB);
    job_all_to_all(rank, 16 * KIB);
    figure("rank_bytes", proportional_bytes());
    figure("rank_descriptors", open_descriptors());
    report_lane(rank->eps[(rank->index + rank->count / 2) % rank->count]);
}

/* Option: ranks. */
CASE(all_to_all)
{
    job_run(option_long("ranks", 128), become_unprivileged, measure_all_to_all);
}

/* The workers need not outlive this, as nothing is ever sent to them. */
static void make_addresses(struct peer *parent, void *count)
{
    struct node node = node_open(FEATURES);
    for (long i = 0; i < *(long *)count; i++) {
        ucp_worker_h worker = worker_open(node.context, NULL);
        send_address(worker, parent);
        worker_close(worker);
    }
    peer_barrier(parent);
    node_close(&node);
}

/* Options: endpoints, and workers, the number of different ones that they lead to. */
CASE(unused_endpoints)
{
    long count = option_long("endpoints", 100000), workers = option_long("workers", 1000);
    struct peer peer = peer_spawn(make_addresses, &workers);
    struct node node = node_open(FEATURES);
    void **addresses = zeroed(workers * sizeof(*addresses));
    ucp_ep_h *eps = pattern_new(count * sizeof(*eps), 0);
    for (long i = 0; i < workers; i++) {
        addresses[i] = peer_recv_blob(&peer, NULL);
    }
    free(worker_address(node.worker, NULL));

    struct usage before = usage_now();
    for (long i = 0; i < count; i++) {
        eps[i] = ep_open(node.worker, addresses[i % workers], NULL);
    }
    usage_report_growth(before);

    for (long i = 0; i < count; i++) {
        CHECK_OK(ep_close(eps[i], 0));
    }
    peer_barrier(&peer);
    node_close(&node);
    while (workers) {
        free(addresses[--workers]);
    }
    free(addresses);
    free(eps);
}

/* Between its send and the receiver's last byte, the sender never enters the library.
 * Options: length, error_mode=1. */
CASE(busy_sender)
{
    size_t length = option_long("length", 16 * MIB);
    struct peer peer = peer_fork();
    struct link link;
    link_open(&link, &peer, FEATURES, option_long("error_mode", 0));
    /* A small send may complete before the connection is made; a large one cannot. */
    exchange(link.node.worker, link.ep, MIB);
    peer_barrier(&peer);
    if (peer.is_parent) {
        recv_pattern(link.node.worker, length, DATA_TAG);
        peer_barrier(&peer);
    } else {
        struct op send;
        void *data = pattern_new(length, DATA_TAG);
        op_start_send(&send, link.ep, data, length, DATA_TAG);
        peer_barrier_idle(&peer);
        CHECK_OK(OP_WAIT(&send));
        free(data);
    }
    link_close(&link, &peer);
}
