#include "common.h"

#include <poll.h>
#include <sys/mman.h>

/* A rank's request to the launcher: this byte, and for GATHER a blob. Every rank then gets all the
 * blobs, each in a slot of the same size. */
enum step { GATHER, FINISH };

/* A hundred ranks that poll briskly would starve the few with work to do. */
static bool readable_soon(struct peer *peer)
{
    return poll(&(struct pollfd){.fd = peer->socket, .events = POLLIN}, 1, 2) > 0;
}

static char *gather(struct rank *rank, const void *blob, size_t length, size_t *slot)
{
    size_t total;
    peer_send(rank->launcher, &(char){GATHER}, 1);
    peer_send_blob(rank->launcher, blob, length);
    WAIT_UNTIL(readable_soon(rank->launcher));
    char *all = peer_recv_blob(rank->launcher, &total);
    *slot = total / rank->count;
    return all;
}

static bool serve_step(struct peer *ranks, int count)
{
    void *blobs[count];
    size_t lengths[count], slot = 0;
    char step = FINISH;
    for (int i = 0; i < count; i++) {
        WAIT_UNTIL(readable_soon(&ranks[i]));
        peer_recv(&ranks[i], &step, 1);
        if (step == GATHER) {
            blobs[i] = peer_recv_blob(&ranks[i], &lengths[i]);
            slot = lengths[i] > slot ? lengths[i] : slot;
        }
    }
    if (step == FINISH) {
        return false;
    }
    char *all = zeroed(slot * count);
    for (int i = 0; i < count; i++) {
        memcpy(all + i * slot, blobs[i], lengths[i]);
        free(blobs[i]);
    }
    for (int i = 0; i < count; i++) {
        peer_send_blob(&ranks[i], all, slot * count);
    }
    free(all);
    return true;
}

static void connect_all(struct rank *rank)
{
    size_t length, slot;
    void *address = worker_address(rank->node.worker, &length);
    char *all = gather(rank, address, length, &slot);
    for (int i = 0; i < rank->count; i++) {
        rank->eps[i] = i == rank->index ? NULL : ep_open(rank->node.worker, all + i * slot, NULL);
    }
    free(all);
    free(address);
}

void job_run(int count, void (*prepare)(int index), void (*body)(struct rank *rank))
{
    struct peer ranks[count];
    for (int index = 0; index < count; index++) {
        ranks[index] = peer_fork();
        if (!ranks[index].is_parent) {
            continue;
        }
        if (prepare) {
            prepare(index);
        }
        ucp_ep_h eps[count];
        struct rank rank = {index, count, &ranks[index], node_open(FEATURES), eps};
        connect_all(&rank);
        body(&rank);
        job_barrier(&rank);
        node_close(&rank.node);
        peer_send(rank.launcher, &(char){FINISH}, 1);
        peer_exit();
    }
    while (serve_step(ranks, count)) {
    }
    peer_join_all();
}

void *job_share(struct rank *rank, const void *blob, size_t length, int from)
{
    size_t slot;
    char *all = gather(rank, blob, length, &slot);
    return memmove(all, all + from * slot, slot);
}

void job_barrier(struct rank *rank)
{
    free(job_share(rank, "", 0, 0));
}

static ucp_tag_t tag_between(int from, int to)
{
    return (ucp_tag_t)from << 32 | to;
}

/* The buffers are mapped, so that they are gone afterwards whatever malloc keeps. */
static void send_ahead(struct rank *rank, int distances, size_t length)
{
    struct transfer {
        struct op send, recv;
    } *transfers;
    size_t bytes = distances * (sizeof(*transfers) + 2 * length);
    transfers = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(transfers != MAP_FAILED);
    char *out = (char *)(transfers + distances), *in = out + distances * length;

    for (int i = 0; i < distances; i++) {
        int to = (rank->index + 1 + i) % rank->count;
        int from = (rank->index + rank->count - 1 - i) % rank->count;
        pattern_fill(out + i * length, length, tag_between(rank->index, to));
        op_start_recv(&transfers[i].recv, rank->node.worker, in + i * length, length,
                      tag_between(from, rank->index));
        op_start_send(&transfers[i].send, rank->eps[to], out + i * length, length,
                      tag_between(rank->index, to));
    }
    for (int i = 0; i < distances; i++) {
        CHECK_OK(OP_WAIT(&transfers[i].send));
        CHECK_OK(OP_WAIT(&transfers[i].recv));
        CHECK_EQ(transfers[i].recv.info.length, length);
        CHECK_PATTERN(in + i * length, length, transfers[i].recv.info.sender_tag);
    }
    munmap(transfers, bytes);
    job_barrier(rank);
}

void job_all_to_all(struct rank *rank, size_t length)
{
    send_ahead(rank, rank->count - 1, length);
}

void job_shift(struct rank *rank, size_t length)
{
    send_ahead(rank, 1, length);
}
