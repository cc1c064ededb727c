/* What XPMEM and KNEM do beyond the cases of ucp/. The option way=NAME says which one is on, and
 * errors=1 asks for peer error mode. They run on the real drivers too. */
#include "common.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

static void open_pair(void)
{
    pair_open_with((struct pair_setup){.context.features = ALL_FEATURES,
                                       .peer_errors = option_long("errors", 0)});
    pair_warm_up();
}

/* Sends from the origin, which makes no progress until the target has everything. */
static void send_to_be_fetched(char *data, size_t length)
{
    struct op op;
    if (origin) {
        pattern_fill(data, length, 1);
        op_start_send(&op, origin->ep, data, length, 1);
    } else {
        recv_pattern(target->worker, length, 1);
    }
    meet_idle();
    if (origin) {
        CHECK_OK(OP_WAIT(&op));
    }
}

/* The buffer is longer than one attachment of XPMEM's. */
CASE(the_receiver_finishes_alone)
{
    enum { LENGTH = (65 << 20) + 3 };
    open_pair();
    CHECK(ep_uses((origin ?: target)->ep, option("way", "")));
    char *data = zeroed(LENGTH + 1);
    send_to_be_fetched(data + 1, LENGTH);
    free(data);
    pair_close();
}

static void send_from(char *data, size_t length, ucp_tag_t tag)
{
    if (origin) {
        pattern_fill(data, length, tag);
        CHECK_OK(WAIT(ucp_tag_send_nbx(origin->ep, data, length, tag, NO_PARAM)));
    } else {
        recv_pattern(target->worker, length, tag);
    }
}

/* Twice round more places than attachments are kept, with new pages at each the second time. */
CASE(scattered_buffers)
{
    const size_t places = 40, stride = 64 * MIB, length = 100 * KIB;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    open_pair();
    char *space = mmap(NULL, places * stride, PROT_NONE, flags, -1, 0);
    CHECK(space != MAP_FAILED);
    for (size_t i = 0; i < 2 * places; i++) {
        char *data = space + i % places * stride;
        for (int again = 0; again < 2; again++) {
            CHECK(mmap(data, length, PROT_READ | PROT_WRITE, flags | MAP_FIXED, -1, 0) == data);
            send_from(data, length, 2 * i + again);
        }
    }
    pair_close();
}

static void send_for_ever(struct peer *parent, void *arg)
{
    struct ep_failure failure;
    struct node node = node_open(UCP_FEATURE_TAG);
    ucp_ep_h ep = ep_open_to_peer(node.worker, parent, option_long("errors", 0) ? &failure : NULL);
    for (char *data = pattern_new(LARGE, 1);;) {
        CHECK_OK(WAIT(ucp_tag_send_nbx(ep, data, LARGE, 1, NO_PARAM)));
    }
}

static void *kill_soon(void *victim)
{
    usleep(20000);
    CHECK_SYS(kill(((struct peer *)victim)->pid, SIGKILL));
    return NULL;
}

/* Between two messages, or with midway=1 at any moment. */
CASE(the_sender_is_killed)
{
    struct peer victim = peer_spawn(send_for_ever, NULL);
    struct ep_failure failure = {0};
    struct node node = node_open(UCP_FEATURE_TAG);
    ucp_ep_h ep = ep_open_to_peer(node.worker, &victim, option_long("errors", 0) ? &failure : NULL);
    char *data = zeroed(LARGE);
    struct op op;
    pthread_t killer;
    recv_pattern(node.worker, LARGE, 1);
    if (option_long("midway", 0)) {
        CHECK_EQ(pthread_create(&killer, NULL, kill_soon, &victim), 0);
        do {
            op_start_recv(&op, node.worker, data, LARGE, 1);
            WAIT_UNTIL(op_done(&op) || failure.calls);
        } while (op_done(&op) && OP_WAIT(&op) == UCS_OK);
        WAIT_UNTIL(failure.calls);
        pthread_join(killer, NULL);
        peer_kill(&victim);
    } else {
        await_arrival(node.worker, 1);
        peer_kill(&victim);
        op_start_recv(&op, node.worker, data, LARGE, 1);
        CHECK_STATUS(OP_WAIT(&op), UCS_ERR_CONNECTION_RESET);
    }
    ep_close(ep, failure.calls ? UCP_EP_CLOSE_FLAG_FORCE : 0);
    node_close(&node);
    free(data);
}

static void exchange_with(struct peer *peer)
{
    struct node node = node_open(UCP_FEATURE_TAG);
    ucp_ep_h ep = ep_open_to_peer(node.worker, peer, NULL);
    for (int turn = 0; turn < 2; turn++) {
        peer->is_parent == turn ? send_pattern(ep, LARGE, 1) : recv_pattern(node.worker, LARGE, 1);
    }
    peer_barrier(peer);
    ep_close(ep, 0);
    node_close(&node);
}

/* A child lets go of what it inherited and has peers of its own. Its parent loses nothing. */
CASE(a_child_starts_afresh)
{
    char *data = zeroed(LARGE);
    open_pair();
    struct window theirs = window_open(REGISTERED, MIB);
    struct region own = region_map((origin ?: target)->context, data, LARGE);
    send_to_be_fetched(data, LARGE);
    struct peer relative = peer_fork();
    if (relative.is_parent) {
        origin ? ucp_rkey_destroy(theirs.rkey) : (void)0;
        region_unmap(&own);
    }
    exchange_with(&relative);
    relative.is_parent ? peer_exit() : peer_join(&relative);
    send_to_be_fetched(data, LARGE);
    region_unmap(&own);
    window_close(&theirs);
    pair_close();
}

/* Puts the worker, and not the pair's endpoint, in peer error mode. */
static void be_careful_elsewhere(struct side *side)
{
    ep_close(ep_open(side->worker, worker_address(side->worker, NULL), &side->failure), 0);
}

/* The sender writes what it can before the receiver reads. With fork=1 the receiver forks first,
 * and with careful=1 the sender is in peer error mode on another endpoint. */
CASE(the_sender_helps)
{
    struct op op;
    open_pair();
    char *data = origin ? pattern_new(LARGE, 1) : zeroed(LARGE);
    send_to_be_fetched(data, LARGE / 4);
    if (origin) {
        option_long("careful", 0) ? be_careful_elsewhere(origin) : (void)0;
        op_start_send(&op, origin->ep, data, LARGE, 1);
    } else {
        await_arrival(target->worker, 1);
        op_start_recv(&op, target->worker, data, LARGE, 1);
        if (option_long("fork", 0)) {
            struct peer relative = peer_fork();
            relative.is_parent ? peer_exit() : peer_join(&relative);
        }
    }
    meet_idle();
    for (int i = 0; origin && i < 1000; i++) {
        ucp_worker_progress(origin->worker);
    }
    meet_idle();
    CHECK_OK(OP_WAIT(&op));
    CHECK_PATTERN(data, LARGE, 1);
    free(data);
    pair_close();
}

/* The rest are XPMEM's. The region starts and ends within a page, and its owner is idle. */
CASE(ordinary_memory_is_attached)
{
    open_pair();
    char *heap = zeroed(MIB + 64), *data = pattern_new(MIB, 1), *pointer;
    struct window window =
        window_share(target ? region_map(target->context, heap + 24, MIB + 8) : (struct region){0});
    if (origin) {
        uint64_t add = 5, old = 1;
        ucp_ep_h ep = origin->ep;
        CHECK_OK(WAIT(ucp_put_nbx(ep, data, MIB, window.address + 8, window.rkey, NO_PARAM)));
        CHECK_OK(WAIT(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &add, 1, window.address, window.rkey,
                                        with_atomic(&(ucp_request_param_t){0}, 8, &old))));
        CHECK_EQ(old, 0);
        CHECK_OK(ep_flush(ep));
        CHECK_OK(WAIT(ucp_get_nbx(ep, data, 999, window.address + 9, window.rkey, NO_PARAM)));
        CHECK_PATTERN_AT(data, 999, 1, 1);
        CHECK_OK(ucp_rkey_ptr(window.rkey, window.address + 8, (void **)&pointer));
        CHECK_PATTERN(pointer, MIB, 1);
    }
    meet_idle();
    if (target) {
        CHECK_EQ(*(uint64_t *)window.local.base, 5);
        CHECK_PATTERN(window.local.base + 8, MIB, 1);
    }
    meet();
    note("sending memory that is itself attached, which the module will not pin");
    send_from(origin ? pointer : NULL, MIB, 2);
    meet();
    note("after unmapping");
    if (target) {
        region_unmap(&window.local);
    }
    meet();
    if (origin) {
        CHECK_STATUS(WAIT(ucp_put_nbx(origin->ep, data, 8, window.address, window.rkey, NO_PARAM)),
                     UCS_ERR_INVALID_ADDR);
        ucp_rkey_destroy(window.rkey);
    }
    meet();
    CHECK(!target || *(uint64_t *)(heap + 24) == 5);
    pair_close();
}

/* With errors=1, with elsewhere=1 for that mode on another endpoint, or if the driver refuses. */
CASE(nothing_is_attached)
{
    open_pair();
    if (option_long("elsewhere", 0)) {
        be_careful_elsewhere(origin ?: target);
    }
    struct window window = window_open(REGISTERED, LARGE);
    char *data = pattern_new(LARGE, 1);
    if (origin) {
        CHECK_STATUS(ucp_rkey_ptr(window.rkey, window.address, &(void *){0}), UCS_ERR_UNREACHABLE);
        CHECK_OK(WAIT(ucp_put_nbx(origin->ep, data, LARGE, window.address, window.rkey, NO_PARAM)));
        CHECK_OK(ep_flush(origin->ep));
    }
    meet();
    if (target) {
        CHECK_PATTERN(window.local.base, LARGE, 1);
    }
    send_from(data, LARGE, 2);
    window_close(&window);
    pair_close();
}
