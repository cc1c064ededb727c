/* Eight members send each other random traffic. In every epoch the launcher kills up to two of them
 * at random moments; the survivors then prove that all they sent each other arrived, once and
 * intact, and replacements take the empty seats. Every third member has only TCP. */
#include "common.h"

#include <sys/mman.h>

enum { SEATS = 8, TRANSFERS = 12, RECEIVES = 4, MAX_MESSAGE = 4 << 20, REGIONS = 2 };
/* Each seat has a slice of every region to itself: a counter, then room for puts. */
enum { MAX_RMA = 1 << 20, SLICE = 64 + MAX_RMA };

/* What a member has sent to another, or received from it. */
struct tally {
    uint64_t tagged, active, active_sum;
};

/* Shared by all processes, so that the checks do not rest on the library under test. */
static struct board {
    _Atomic uint32_t occupant[SEATS]; /* a member's id, cleared before it is killed */
    struct tally sent[SEATS][SEATS];
    _Atomic uint64_t operations, bytes;
    struct card {
        char address[4096], keys[REGIONS][1024];
        uint64_t bases[REGIONS];
    } cards[SEATS];
} *board;

/* The launcher's commands. A member answers each when it has done it. */
enum command { MEET, RUN, STOP, AUDIT, LEAVE };

struct neighbour {
    uint32_t id;
    ucp_ep_h ep;
    struct ep_failure failure;
    ucp_rkey_h rkeys[REGIONS];
    uint64_t slices[REGIONS], counters[REGIONS]; /* a counter is 0 until first fetched */
    bool rma_busy;
    struct tally received;
};

/* RMA is a chain of steps: PUT, FLUSH, GET, ADD. */
struct transfer {
    enum { FREE, SEND, PUT, FLUSH, GET, ADD } step;
    struct op op;
    struct neighbour *to;
    char *data;
    size_t length;
    uint64_t label, old;
    int region;
};

static struct {
    uint32_t id;
    uint64_t random;
    struct node node;
    struct neighbour neighbours[SEATS];
    struct transfer transfers[TRANSFERS];
    struct op receives[RECEIVES];
    char buffers[RECEIVES][MAX_MESSAGE];
    unsigned oldest_receive, fetches;
} me;

static int seat_of(uint32_t id)
{
    return id % SEATS;
}

static bool is_alive(uint32_t id)
{
    return id && board->occupant[seat_of(id)] == id;
}

/* A message's label is its sender and number. With the receiver, it decides length and bytes. */
static uint64_t seed_of(uint64_t label, uint32_t receiver)
{
    return random_next(&label) + receiver;
}

static size_t length_of(uint64_t seed)
{
    return random_size(&seed, MAX_MESSAGE);
}

/* Returns the sender's tally, or NULL if the sender has been killed since. */
static struct tally *check_message(uint64_t label, const void *data, size_t length)
{
    uint32_t sender = label >> 32;
    note("message %u from member %u to %u", (uint32_t)label, sender, me.id);
    CHECK_EQ(length, length_of(seed_of(label, me.id)));
    CHECK_PATTERN(data, length, seed_of(label, me.id));
    board->operations++;
    board->bytes += length;
    return is_alive(sender) ? &me.neighbours[seat_of(sender)].received : NULL;
}

static void post_receive(unsigned i)
{
    struct op *op = &me.receives[i];
    ucp_worker_h worker = me.node.worker;
    op_start(op, ucp_tag_recv_nbx(worker, me.buffers[i], MAX_MESSAGE, 0, 0, op_tag_recv(op)));
}

/* Receives match in the order of posting. One that fails wrongly shows as a gap in the numbers. */
static void reap_receive(void)
{
    struct op *op = &me.receives[me.oldest_receive];
    if (!op_done(op)) {
        return;
    }
    if (OP_WAIT(op) == UCS_OK) {
        uint64_t label = op->info.sender_tag;
        struct tally *tally = check_message(label, me.buffers[me.oldest_receive], op->info.length);
        if (tally) {
            CHECK_EQ((uint32_t)label, tally->tagged++);
        }
    }
    post_receive(me.oldest_receive);
    me.oldest_receive = (me.oldest_receive + 1) % RECEIVES;
}

static void count_active(uint64_t label, const void *data, size_t length)
{
    struct tally *tally = check_message(label, data, length);
    if (tally) {
        tally->active++;
        tally->active_sum += seed_of(label, me.id);
    }
}

struct fetch {
    uint64_t label;
    char data[];
};

static void on_fetched(void *request, ucs_status_t status, size_t length, void *arg)
{
    struct fetch *fetch = arg;
    if (status == UCS_OK) {
        count_active(fetch->label, fetch->data, length);
    } else {
        CHECKF(!is_alive(fetch->label >> 32), "a fetch failed: %s", ucs_status_string(status));
    }
    if (request) {
        ucp_request_free(request);
    }
    free(fetch);
    me.fetches--;
}

static ucs_status_t on_active(void *arg, const void *header, size_t header_length, void *data,
                              size_t length, const ucp_am_recv_param_t *param)
{
    uint64_t label;
    CHECK_EQ(header_length, sizeof(label));
    memcpy(&label, header, sizeof(label));
    if (!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) {
        count_active(label, data, length);
        return UCS_OK;
    }
    struct fetch *fetch = zeroed(sizeof(*fetch) + length);
    ucp_request_param_t request_param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
        .cb.recv_am = on_fetched,
        .user_data = fetch,
    };
    fetch->label = label;
    me.fetches++;
    void *request = ucp_am_recv_data_nbx(me.node.worker, data, fetch->data, length, &request_param);
    if (!UCS_PTR_IS_PTR(request)) {
        on_fetched(NULL, UCS_PTR_STATUS(request), length, fetch);
    }
    return UCS_OK;
}

static void start_message(struct transfer *t, bool active)
{
    struct tally *sent = &board->sent[seat_of(me.id)][seat_of(t->to->id)];
    t->label = (uint64_t)me.id << 32 | (active ? sent->active++ : sent->tagged++);
    uint64_t seed = seed_of(t->label, t->to->id);
    size_t length = length_of(seed);
    ucp_request_param_t *param = op_send(&t->op);
    t->data = pattern_new(length, seed);
    t->step = SEND;
    if (active) {
        sent->active_sum += seed;
        op_start(&t->op, ucp_am_send_nbx(t->to->ep, 0, &t->label, 8, t->data, length, param));
    } else if (random_below(&me.random, 8) == 0) {
        op_start(&t->op, ucp_tag_send_sync_nbx(t->to->ep, t->data, length, t->label, param));
    } else {
        op_start(&t->op, ucp_tag_send_nbx(t->to->ep, t->data, length, t->label, param));
    }
}

static void start_rma(struct transfer *t)
{
    t->to->rma_busy = true;
    t->region = random_below(&me.random, REGIONS);
    t->length = 1 + random_size(&me.random, MAX_RMA - 1);
    t->label = random_next(&me.random);
    t->data = pattern_new(t->length, t->label);
    t->step = PUT;
    op_start(&t->op, ucp_put_nbx(t->to->ep, t->data, t->length,
                                 t->to->slices[t->region] + SLICE - t->length,
                                 t->to->rkeys[t->region], op_send(&t->op)));
}

static void start_transfer(struct transfer *t)
{
    t->to = &me.neighbours[random_below(&me.random, SEATS)];
    if (!t->to->ep || t->to->failure.calls) {
        return;
    }
    unsigned choice = random_below(&me.random, 4);
    if (choice == 0 && !t->to->rma_busy) {
        start_rma(t);
    } else {
        start_message(t, choice == 1);
    }
}

/* Starts what follows a step that succeeded; false at the end of the chain. */
static bool continue_rma(struct transfer *t)
{
    ucp_ep_h ep = t->to->ep;
    ucp_rkey_h rkey = t->to->rkeys[t->region];
    uint64_t slice = t->to->slices[t->region], *counter = &t->to->counters[t->region];
    note("RMA of %zu bytes from member %u to %u", t->length, me.id, t->to->id);
    switch (t->step++) {
    case PUT:
        op_start(&t->op, ucp_ep_flush_nbx(ep, op_send(&t->op)));
        return true;
    case FLUSH:
        memset(t->data, 0, t->length);
        op_start(&t->op, ucp_get_nbx(ep, t->data, t->length, slice + SLICE - t->length, rkey,
                                     op_send(&t->op)));
        return true;
    case GET:
        /* A flush towards a dying target may pass for a put that it never applied. */
        if (is_alive(t->to->id)) {
            CHECK_PATTERN(t->data, t->length, t->label);
        }
        op_start(&t->op, fetch_add(ep, slice, rkey, &t->old, op_send(&t->op)));
        return true;
    default:
        CHECK(*counter == 0 || t->old == *counter);
        *counter = t->old + 1;
        board->operations++;
        board->bytes += 2 * t->length;
        return false;
    }
}

static void advance_transfer(struct transfer *t)
{
    ucs_status_t status = OP_WAIT(&t->op);
    bool is_rma = t->step != SEND;
    CHECKF(status == UCS_OK || !is_alive(t->to->id), "step %d from member %u to %u failed: %s",
           t->step, me.id, t->to->id, ucs_status_string(status));
    if (status == UCS_OK && is_rma && continue_rma(t)) {
        return;
    }
    t->to->rma_busy &= !is_rma;
    t->step = FREE;
    free(t->data);
}

/* Returns whether no transfer is under way. */
static bool work(bool start_more)
{
    bool idle = true;
    reap_receive();
    for (struct transfer *t = me.transfers; t < me.transfers + TRANSFERS; t++) {
        if (t->step != FREE && op_done(&t->op)) {
            advance_transfer(t);
        } else if (t->step == FREE && start_more) {
            start_transfer(t);
        }
        idle &= t->step == FREE;
    }
    return idle;
}

static void meet(int seat)
{
    struct neighbour *neighbour = &me.neighbours[seat];
    const struct card *card = &board->cards[seat];
    *neighbour = (struct neighbour){.id = board->occupant[seat]};
    board->sent[seat_of(me.id)][seat] = (struct tally){0};
    neighbour->ep = ep_open(me.node.worker, card->address, &neighbour->failure);
    for (int i = 0; i < REGIONS; i++) {
        CHECK_OK(ucp_ep_rkey_unpack(neighbour->ep, card->keys[i], &neighbour->rkeys[i]));
        neighbour->slices[i] = card->bases[i] + seat_of(me.id) * SLICE;
    }
}

static void part_from(struct neighbour *neighbour)
{
    for (int i = 0; i < REGIONS; i++) {
        ucp_rkey_destroy(neighbour->rkeys[i]);
    }
    ep_close(neighbour->ep, UCP_EP_CLOSE_FLAG_FORCE);
    neighbour->ep = NULL;
}

static void audit(int seat)
{
    struct neighbour *neighbour = &me.neighbours[seat];
    const struct tally *sent = &board->sent[seat][seat_of(me.id)], *got = &neighbour->received;
    if (!is_alive(neighbour->id)) {
        WAIT_UNTIL((work(false), neighbour->failure.calls));
        part_from(neighbour);
        return;
    }
    WAIT_UNTIL((work(false), got->tagged >= sent->tagged && got->active >= sent->active));
    note("the audit of member %u by %u", neighbour->id, me.id);
    CHECK_EQ(neighbour->failure.calls, 0);
    CHECK_EQ(got->tagged, sent->tagged);
    CHECK_EQ(got->active, sent->active);
    CHECK_EQ(got->active_sum, sent->active_sum);
}

static void obey(enum command command)
{
    for (int seat = 0; seat < SEATS; seat++) {
        struct neighbour *neighbour = &me.neighbours[seat];
        if (command == MEET && !neighbour->ep && seat != seat_of(me.id)) {
            meet(seat);
        } else if (command == AUDIT && neighbour->ep) {
            audit(seat);
        } else if (command == LEAVE && neighbour->ep) {
            part_from(neighbour);
        }
    }
    if (command == STOP) {
        WAIT_UNTIL(work(false));
    } else if (command == AUDIT) {
        WAIT_UNTIL((work(false), me.fetches == 0));
    }
}

static void publish_card(const struct region *regions)
{
    struct card *card = &board->cards[seat_of(me.id)];
    size_t length;
    void *packed = worker_address(me.node.worker, &length);
    CHECK(length <= sizeof(card->address));
    memcpy(card->address, packed, length);
    free(packed);
    for (int i = 0; i < REGIONS; i++) {
        CHECK_OK(ucp_rkey_pack(me.node.context, regions[i].memh, &packed, &length));
        CHECK(length <= sizeof(card->keys[i]));
        memcpy(card->keys[i], packed, length);
        ucp_rkey_buffer_release(packed);
        card->bases[i] = (uintptr_t)regions[i].base;
    }
}

static void be_member(struct peer *launcher, void *id)
{
    static uint64_t registered[SEATS * SLICE / sizeof(uint64_t)];
    me.id = *(uint32_t *)id;
    me.random = seed_of(option_long("seed", 1), me.id);
    if (me.id % 3 == 0) {
        setenv("UCX_TLS", "tcp", 1);
    }
    me.node = node_open(FEATURES);
    struct region regions[REGIONS] = {region_map(me.node.context, registered, sizeof(registered)),
                                      region_map(me.node.context, NULL, sizeof(registered))};
    publish_card(regions);
    set_am_handler(me.node.worker, 0, on_active, NULL, 0);
    for (unsigned i = 0; i < RECEIVES; i++) {
        post_receive(i);
    }
    for (char command = MEET; command != LEAVE; obey(command)) {
        peer_send(launcher, "", 1);
        WAIT_UNTIL((work(command == RUN), peer_readable(launcher)));
        peer_recv(launcher, &command, 1);
    }
    for (unsigned i = 0; i < RECEIVES; i++) {
        if (!op_done(&me.receives[i])) {
            ucp_request_cancel(me.node.worker, me.receives[i].request);
        }
        OP_WAIT(&me.receives[i]);
    }
    for (int i = 0; i < REGIONS; i++) {
        CHECK_OK(ucp_mem_unmap(me.node.context, regions[i].memh));
    }
    node_close(&me.node);
}

static void tell_all(struct peer *members, enum command command)
{
    for (int seat = 0; seat < SEATS; seat++) {
        if (board->occupant[seat]) {
            peer_send(&members[seat], &(char){command}, 1);
        }
    }
    for (int seat = 0; seat < SEATS && command != LEAVE; seat++) {
        if (board->occupant[seat]) {
            peer_recv(&members[seat], &(char){0}, 1);
        }
    }
}

/* Options: seconds, seed. */
CASE(soak)
{
    struct peer members[SEATS];
    uint64_t random = option_long("seed", 1);
    long epochs = 0, kills = 0;
    board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED);

    for (double end = now() + option_long("seconds", 5); now() < end;) {
        note("epoch %ld", ++epochs);
        for (int seat = 0; seat < SEATS; seat++) {
            if (!board->occupant[seat]) {
                uint32_t id = board->occupant[seat] = epochs * SEATS + seat;
                members[seat] = peer_spawn(be_member, &id);
                peer_recv(&members[seat], &(char){0}, 1);
            }
        }
        tell_all(members, MEET);
        tell_all(members, RUN);
        for (int i = 0; i < 2; i++) {
            usleep(random_below(&random, 300000));
            int seat = random_below(&random, SEATS);
            if (board->occupant[seat]) {
                board->occupant[seat] = 0;
                peer_kill(&members[seat]);
                kills++;
            }
        }
        usleep(random_below(&random, 100000));
        tell_all(members, STOP);
        tell_all(members, AUDIT);
    }
    tell_all(members, LEAVE);
    figure("epochs", epochs);
    figure("kills", kills);
    figure("operations", board->operations);
    figure("bytes", board->bytes);
}
