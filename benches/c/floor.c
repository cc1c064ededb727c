/* What the machine allows between two pinned processes with no library: no matching, no requests
 * and no choice of protocol. The receiver knows the size of every message. */
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>

#include "payload.h"
#include "traffic.h"

enum { LINE = 64, CHUNK = 16384, MAX_SLOTS = 256, RING_BYTES = 16 * (CHUNK + LINE) };

struct counter {
    _Alignas(2 * LINE) atomic_long value;
};

/* A slot carries its own sequence number, so a short message moves one cache line. */
struct slot {
    atomic_long sequence;
    char data[];
};

/* What one rank writes. */
static struct side {
    struct counter consumed, acks, started, finished;
    _Alignas(2 * LINE) char *out, *in;
    _Alignas(2 * LINE) char ring[RING_BYTES];
} *mine, *theirs;

static struct state {
    size_t slot_size;
    long slots; /* A power of two. */
    long written, read, known_consumed, acks_sent, acks_seen, transfers;
} state;

static void publish(atomic_long *word, long value)
{
    atomic_store_explicit(word, value, memory_order_release);
}

static long await(atomic_long *word, long value)
{
    long seen;
    while ((seen = atomic_load_explicit(word, memory_order_acquire)) < value) continue;
    return seen;
}

static size_t chunk_at(size_t offset)
{
    return payload.size - offset < CHUNK ? payload.size - offset : CHUNK;
}

static void open_side(void)
{
    memset(mine, 0, sizeof *mine);
    mine->out = payload.out;
    mine->in = payload.in;
    size_t slot_size = (sizeof(struct slot) + chunk_at(0) + LINE - 1) / LINE * LINE;
    state = (struct state){slot_size, MAX_SLOTS};
    while (state.slots * slot_size > RING_BYTES) state.slots /= 2;
}

static struct slot *slot_at(struct side *side, long sequence)
{
    return (struct slot *)(side->ring + (sequence & (state.slots - 1)) * state.slot_size);
}

static void ring_send(void)
{
    size_t offset = 0;
    do {
        long sequence = ++state.written;
        if (sequence - state.known_consumed > state.slots)
            state.known_consumed = await(&theirs->consumed.value, sequence - state.slots);
        struct slot *slot = slot_at(mine, sequence);
        memcpy(slot->data, payload.out + offset, chunk_at(offset));
        publish(&slot->sequence, sequence);
    } while ((offset += CHUNK) < payload.size);
}

static void ring_recv(void)
{
    size_t offset = 0;
    do {
        struct slot *slot = slot_at(theirs, ++state.read);
        await(&slot->sequence, state.read);
        memcpy(payload.in + offset, slot->data, chunk_at(offset));
        publish(&mine->consumed.value, state.read);
    } while ((offset += CHUNK) < payload.size);
    payload_arrived(payload.size);
}

/* Both cores copy at once by cross-memory attach: the sender the first half, the receiver the rest.
 */
static void copy_half(bool sending)
{
    size_t offset = sending ? 0 : payload.size / 2;
    size_t length = sending ? payload.size / 2 : payload.size - offset;
    publish(&mine->started.value, ++state.transfers);
    await(&theirs->started.value, state.transfers);
    struct iovec local = {(sending ? mine->out : mine->in) + offset, length};
    struct iovec remote = {(sending ? theirs->in : theirs->out) + offset, length};
    ssize_t copied = (sending ? process_vm_writev : process_vm_readv)(team_pid(!team.rank), &local,
                                                                      1, &remote, 1, 0);
    if (copied != (ssize_t)length) die("cross-memory attach: %m");
    publish(&mine->finished.value, state.transfers);
    await(&theirs->finished.value, state.transfers);
}

static void cma_send(void) { copy_half(true); }

static void cma_recv(void)
{
    copy_half(false);
    payload_arrived(payload.size);
}

static void already_done(void) {}
static void send_ack(void) { publish(&mine->acks.value, ++state.acks_sent); }
static void recv_ack(void) { await(&theirs->acks.value, ++state.acks_seen); }

static const struct channel ring = {open_side,    ring_send, ring_recv,
                                    already_done, send_ack,  recv_ack};
static const struct channel cma = {open_side, cma_send, cma_recv, already_done, send_ack, recv_ack};

static const struct bench_case cases[] = {
    {"ring_lat", &latency, &ring},
    {"ring_bw", &bandwidth, &ring},
    {"cma_lat", &latency, &cma},
    {"cma_bw", &bandwidth, &cma},
    {0},
};

int main(int argc, char **argv)
{
    static const struct option options[] = {ROUNDS_OPTIONS};
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;)
        rounds_option(option, "", cases);
    rounds_operands(argc - optind, argv + optind, cases);

    struct side *sides =
        mmap(NULL, 2 * sizeof *sides, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (sides == MAP_FAILED) die("mmap: %m");
    int page = team_create(2);
    team_join(page, team_fork(2), 2, 2);
    mine = &sides[team.rank];
    theirs = &sides[!team.rank];
    /* Yama would stop the child from attaching to its parent. Without Yama this fails harmlessly.
     */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    rounds_serve(cases);
    team_leave();
    return 0;
}
