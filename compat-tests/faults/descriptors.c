/* The process runs out of descriptors while it has a peer, and a newcomer arrives. */
#include "common.h"

#include <arpa/inet.h>

enum { LIMIT = 128 };
enum { TO_NEWCOMER = 1, WHILE_EXHAUSTED, AFTER_RECOVERY };

static void be_old_peer(struct peer *parent, void *arg)
{
    struct link link;
    link_open(&link, parent, FEATURES | UCP_FEATURE_WAKEUP, PEER_ERROR_MODE);
    exchange_all_sizes(link.node.worker, link.ep);
    link_close(&link, parent);
}

static int knock_at(uint16_t port)
{
    struct sockaddr_in door = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    int knock = socket(AF_INET, SOCK_STREAM, 0);
    CHECK_SYS(connect(knock, (struct sockaddr *)&door, sizeof(door)));
    return knock;
}

/* The library has then taken the descriptor that it holds back for a shortage. */
static void wait_until_it_answers(const struct door *door)
{
    int knock = knock_at(door->port);
    CHECK_SYS(shutdown(knock, SHUT_WR));
    WAIT_UNTIL(recv(knock, &(char){0}, 1, MSG_DONTWAIT) == 0);
    close(knock);
}

static void be_newcomer(struct peer *parent, void *arg)
{
    struct node node = node_open(FEATURES | UCP_FEATURE_WAKEUP);
    uint16_t port;
    send_address(node.worker, parent);
    void *address = peer_recv_blob(parent, NULL);
    peer_recv(parent, &port, sizeof(port));

    /* A connection that cannot be accepted keeps a listening socket readable. */
    int knock = knock_at(port);
    peer_barrier(parent);
    /* It may be refused or kept waiting, but must end. */
    deliver_once(node.worker, address, WHILE_EXHAUSTED);
    close(knock);
    peer_barrier(parent);

    CHECK_OK(deliver_once(node.worker, address, AFTER_RECOVERY));
    recv_delivery(node.worker, TO_NEWCOMER);
    peer_barrier(parent);
    node_close(&node);
    free(address);
}

static int take_numbers_below_the_limit(int *taken)
{
    int count = 0;
    do {
        CHECK_SYS(taken[count] = dup(STDIN_FILENO));
    } while (taken[count++] < LIMIT);
    return count;
}

static void report_idle_cpu(ucp_worker_h worker)
{
    double start = now(), cpu = cpu_seconds();
    while (now() < start + 0.5) {
        sleep_on_worker(worker, 50);
    }
    figure("cpu_share", (cpu_seconds() - cpu) / (now() - start));
}

CASE(exhausted)
{
    struct peer old_peer = peer_spawn(be_old_peer, NULL);
    struct peer newcomer = peer_spawn(be_newcomer, NULL);
    struct link link = {.node = node_open(FEATURES | UCP_FEATURE_WAKEUP)};
    struct door door;
    struct op early;
    uint64_t word;
    int taken[LIMIT];
    ucp_worker_h worker = link.node.worker;
    door_open(&door, worker);
    wait_until_it_answers(&door);
    op_start_recv(&early, worker, &word, sizeof(word), WHILE_EXHAUSTED);
    void *address = peer_recv_blob(&newcomer, NULL);

    /* Connecting frees some descriptors late. Above the limit, they cannot end the shortage. */
    int count = take_numbers_below_the_limit(taken);
    link.ep = ep_open_to_peer(worker, &old_peer, &link.failure);
    exchange(worker, link.ep, 8);
    limit_descriptors(LIMIT);

    CHECK_STATUS(deliver_once(worker, address, TO_NEWCOMER), UCS_ERR_EXCEEDS_LIMIT);
    send_address(worker, &newcomer);
    peer_send(&newcomer, &door.port, sizeof(door.port));
    peer_barrier(&newcomer);
    report_idle_cpu(worker);
    exchange_all_sizes(worker, link.ep);

    while (count) {
        close(taken[--count]);
    }
    peer_barrier(&newcomer);
    recv_delivery(worker, AFTER_RECOVERY);
    CHECK_OK(deliver_once(worker, address, TO_NEWCOMER));
    peer_barrier(&newcomer);

    if (!op_done(&early)) {
        ucp_request_cancel(worker, early.request);
    }
    OP_WAIT(&early);
    ucp_listener_destroy(door.listener);
    link_close(&link, &old_peer);
    free(address);
}
