/* Seeded random tag traffic, checked byte by byte against a model of MPI's matching.
 * Options: seed=N, rounds=N. */
#include "common.h"

enum { MESSAGES = 24 };
#define MAX_SIZE (8 * MIB)

enum order { RECEIVES_FIRST, SENDS_FIRST, RACING, ORDERS };

struct send {
    ucp_tag_t tag;
    size_t length;
    uint64_t seed;
    enum layout layout;
    bool synchronous, matched;
    struct buffer *buffer;
    struct op op;
};

struct recv {
    ucp_tag_t tag, mask;
    size_t capacity;
    enum layout layout;
    const struct send *match;
    struct buffer *buffer;
    struct op op;
};

/* One direction of a round. Both sides draw the same plan. */
struct plan {
    struct send sends[MESSAGES];
    struct recv recvs[MESSAGES];
};

/* Three fields with few values each, so that many messages compete for a receive. */
static ucp_tag_t random_tag(uint64_t *rng)
{
    ucp_tag_t high = random_below(rng, 2), middle = random_below(rng, 3);
    return high << 63 | middle << 24 | random_below(rng, 3);
}

static struct send *first_unmatched(struct plan *plan, size_t start, ucp_tag_t tag, ucp_tag_t mask)
{
    for (size_t i = start;; i++) {
        struct send *send = &plan->sends[i % MESSAGES];
        if (!send->matched && !((send->tag ^ tag) & mask)) {
            return send;
        }
    }
}

/* With one sender, a receive takes the earliest fitting message that no earlier receive took,
 * whichever of the two comes first. So the plan knows every match beforehand. */
static void plan_draw(struct plan *plan, uint64_t *rng, bool with_largest)
{
    static const ucp_tag_t masks[] = {WHOLE_TAG, WHOLE_TAG, 0, 0xffffff, ~0xffffffull, 1ull << 63};
    for (size_t i = 0; i < MESSAGES; i++) {
        struct send *send = &plan->sends[i];
        *send = (struct send){.tag = random_tag(rng)};
        send->length = with_largest && i == 0 ? MAX_SIZE : random_size(rng, MAX_SIZE);
        send->seed = random_next(rng);
        send->layout = random_below(rng, LAYOUTS);
        send->synchronous = random_below(rng, 5) == 0;
    }
    for (size_t i = 0; i < MESSAGES; i++) {
        struct recv *recv = &plan->recvs[i];
        ucp_tag_t wanted = first_unmatched(plan, random_below(rng, MESSAGES), 0, 0)->tag;
        recv->mask = masks[random_below(rng, COUNT_OF(masks))];
        recv->tag = (wanted & recv->mask) | (random_next(rng) & ~recv->mask);
        struct send *match = first_unmatched(plan, 0, recv->tag, recv->mask);
        match->matched = true;
        recv->match = match;
        recv->capacity = match->length + random_size(rng, 4096);
        recv->layout = random_below(rng, LAYOUTS);
    }
}

static void post_send(struct side *side, struct send *send)
{
    struct buffer *buffer = send->buffer =
        buffer_of_pattern(send->layout, send->length, send->seed);
    ucp_request_param_t *param = with_datatype(op_send(&send->op), buffer->datatype);
    op_start(&send->op, (send->synchronous ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(
                            side->ep, buffer->pointer, buffer->count, send->tag, param));
}

static void post_recv(struct side *side, struct recv *recv, bool by_probe)
{
    struct buffer *buffer = recv->buffer = buffer_new(recv->layout, recv->capacity);
    if (!by_probe) {
        buffer_recv(&recv->op, side->worker, buffer, recv->tag, recv->mask);
        return;
    }
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message;
    WAIT_UNTIL(message = ucp_tag_probe_nb(side->worker, recv->tag, recv->mask, 1, &info));
    CHECK_EQ(info.sender_tag, recv->match->tag);
    CHECK_EQ(info.length, recv->match->length);
    op_start(&recv->op,
             ucp_tag_msg_recv_nbx(side->worker, buffer->pointer, buffer->count, message,
                                  with_datatype(op_tag_recv(&recv->op), buffer->datatype)));
}

static void post_all(struct side *side, struct plan *out, struct plan *in, enum order order,
                     uint64_t *rng)
{
    for (size_t sent = 0, posted = 0; sent + posted < 2 * MESSAGES;) {
        bool prefer_send = order == RACING ? random_below(rng, 2) : order == SENDS_FIRST;
        if (posted == MESSAGES || (prefer_send && sent < MESSAGES)) {
            post_send(side, &out->sends[sent++]);
        } else {
            post_recv(side, &in->recvs[posted++], order == SENDS_FIRST && !random_below(rng, 4));
        }
        for (size_t polls = random_size(rng, 32); polls; polls--) {
            progress();
        }
        if (order != RACING && sent + posted == MESSAGES) {
            meet();
        }
    }
}

static void check_all(struct plan *out, struct plan *in)
{
    for (struct recv *recv = in->recvs; recv < in->recvs + MESSAGES; recv++) {
        CHECK_OK(OP_WAIT(&recv->op));
        CHECK_EQ(recv->op.info.sender_tag, recv->match->tag);
        CHECK_EQ(recv->op.info.length, recv->match->length);
        CHECK_BUFFER(recv->buffer, recv->match->length, recv->match->seed);
        buffer_free(recv->buffer);
    }
    for (struct send *send = out->sends; send < out->sends + MESSAGES; send++) {
        CHECK_OK(OP_WAIT(&send->op));
        buffer_free(send->buffer);
    }
}

CASE(both_directions, shm, ring, tcp, self, client, client_tcp)
{
    pair_open(UCP_FEATURE_TAG);
    long seed = option_long("seed", 1);
    uint64_t shared_rng = seed, own_rng = seed + (origin ? 1000 : 2000);
    for (long round = 0; round < option_long("rounds", 21); round++) {
        static struct plan plans[2];
        note("seed %ld, round %ld", seed, round);
        plan_draw(&plans[0], &shared_rng, round < ORDERS);
        plan_draw(&plans[1], &shared_rng, false);
        struct plan *out = &plans[origin ? 0 : 1], *in = &plans[target ? 0 : 1];
        post_all(origin ?: target, out, in, round % ORDERS, &own_rng);
        check_all(out, in);
        meet();
    }
    CHECK(!has_unexpected((origin ?: target)->worker));
    pair_close();
}

enum { SENDERS = 3, PER_SENDER = 400, WINDOW = 16, SOURCE_SHIFT = 32 };
#define MAX_FAN_IN_SIZE (512 * KIB)

static size_t length_of(ucp_tag_t tag)
{
    return random_size(&tag, MAX_FAN_IN_SIZE);
}

static void send_in_windows(struct peer *parent, void *source)
{
    struct node node = node_open(UCP_FEATURE_TAG);
    ucp_ep_h ep = ep_open_to_peer(node.worker, parent, NULL);
    for (size_t first = 0; first < PER_SENDER; first += WINDOW) {
        struct buffer *buffers[WINDOW];
        struct op ops[WINDOW];
        for (size_t i = 0; i < WINDOW; i++) {
            ucp_tag_t tag = (uintptr_t)source << SOURCE_SHIFT | (first + i);
            buffers[i] = buffer_of_pattern(i % LAYOUTS, length_of(tag), tag);
            buffer_send(&ops[i], ep, buffers[i], tag);
        }
        for (size_t i = 0; i < WINDOW; i++) {
            CHECK_OK(OP_WAIT(&ops[i]));
            buffer_free(buffers[i]);
        }
    }
    peer_barrier(parent);
    node_close(&node);
}

/* Receives that name a source mix with any-source ones; each sender's order must hold. */
CASE(any_source, shm, tcp)
{
    link_apply();
    struct peer senders[SENDERS];
    for (uintptr_t i = 0; i < SENDERS; i++) {
        senders[i] = peer_spawn(send_in_windows, (void *)i);
    }
    struct node node = node_open(UCP_FEATURE_TAG);
    for (size_t i = 0; i < SENDERS; i++) {
        ep_open_to_peer(node.worker, &senders[i], NULL);
    }

    enum { BATCH = 8 };
    uint64_t rng = option_long("seed", 1), next[SENDERS] = {0};
    for (size_t received = 0; received < SENDERS * PER_SENDER; received += BATCH) {
        struct buffer *buffers[BATCH];
        struct op ops[BATCH];
        for (size_t i = 0; i < BATCH; i++) {
            uint64_t source = random_below(&rng, SENDERS);
            bool named = random_below(&rng, 2) && next[source] + BATCH <= PER_SENDER;
            buffers[i] = buffer_new(random_below(&rng, LAYOUTS), MAX_FAN_IN_SIZE);
            buffer_recv(&ops[i], node.worker, buffers[i], source << SOURCE_SHIFT,
                        named ? WHOLE_TAG << SOURCE_SHIFT : 0);
        }
        for (size_t i = 0; i < BATCH; i++) {
            CHECK_OK(OP_WAIT(&ops[i]));
            ucp_tag_t tag = ops[i].info.sender_tag;
            CHECK(tag >> SOURCE_SHIFT < SENDERS);
            CHECK_EQ((uint32_t)tag, next[tag >> SOURCE_SHIFT]++);
            CHECK_EQ(ops[i].info.length, length_of(tag));
            CHECK_BUFFER(buffers[i], length_of(tag), tag);
            buffer_free(buffers[i]);
        }
    }
    for (size_t i = 0; i < SENDERS; i++) {
        peer_barrier(&senders[i]);
    }
    node_close(&node);
}
