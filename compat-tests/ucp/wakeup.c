/* Sleeping until a worker has something to do. */
#include "common.h"

#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <time.h>

#define FEATURES                                                                                   \
    (UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP)

static int descriptor_of(ucp_worker_h worker)
{
    int fd;
    CHECK_OK(ucp_worker_get_efd(worker, &fd));
    return fd;
}

static bool readable_within(int fd, int milliseconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) > 0;
}

static bool wakes(int fd)
{
    return readable_within(fd, option_long("deadline", 30) * 1000);
}

static bool try_arm(ucp_worker_h worker)
{
    ucs_status_t status = ucp_worker_arm(worker);
    CHECK(status == UCS_OK || status == UCS_ERR_BUSY);
    return status == UCS_OK;
}

/* Arms the worker once the remains of earlier traffic have passed. */
static void settle(ucp_worker_h worker, int fd)
{
    WAIT_UNTIL(!ucp_worker_progress(worker) && try_arm(worker) && !readable_within(fd, 20));
}

/* The loop of ucp.h. With no descriptor it sleeps in ucp_worker_wait. */
#define SLEEP_UNTIL(worker, fd, condition)                                                         \
    while (!(condition)) {                                                                         \
        if (ucp_worker_progress(worker)) {                                                         \
            continue;                                                                              \
        } else if ((fd) < 0) {                                                                     \
            CHECK_OK(ucp_worker_wait(worker));                                                     \
        } else if (try_arm(worker)) {                                                              \
            CHECKF(wakes(fd), "no wake-up for %s", #condition);                                    \
        }                                                                                          \
    }

static void sleep_for(ucp_worker_h worker, int fd, struct op *op)
{
    SLEEP_UNTIL(worker, fd, op_done(op));
    CHECK_OK(OP_WAIT(op));
}

static void round_trips(long count, int fd)
{
    struct side *side = origin ?: target;
    uint64_t rng = option_long("seed", 1);
    char *out = zeroed(MIB), *in = zeroed(MIB);
    for (long trip = 0; trip < count; trip++) {
        size_t size = random_size(&rng, trip % 64 ? 16 * KIB : MIB);
        struct op send, recv;
        note("trip %ld of %zu bytes", trip, size);
        op_start_recv(&recv, side->worker, in, MIB, trip);
        if (target) {
            sleep_for(side->worker, fd, &recv);
        }
        pattern_fill(out, size, trip);
        op_start_send(&send, side->ep, out, size, trip);
        sleep_for(side->worker, fd, &send);
        sleep_for(side->worker, fd, &recv);
        CHECK_EQ(recv.info.length, size);
        CHECK_PATTERN(in, size, trip);
    }
    free(in);
    free(out);
    pair_close();
}

CASE(hundred_thousand_round_trips, shm, tcp, soak_on_ucx)
{
    pair_open(FEATURES);
    round_trips(option_long("trips", 100000), descriptor_of((origin ?: target)->worker));
}

CASE(round_trips_on_other_links, ring, client, client_tcp)
{
    pair_open(FEATURES);
    round_trips(3000, descriptor_of((origin ?: target)->worker));
}

CASE(worker_wait, shm, tcp)
{
    pair_open(FEATURES);
    round_trips(3000, -1);
}

/* The sender must wake when the receiver makes room. */
CASE(sender_sleeps_on_a_full_path, shm, tcp)
{
    enum { COUNT = 20000, LENGTH = 1000 };
    pair_open(FEATURES);
    if (origin) {
        struct op *sends = zeroed(COUNT * sizeof(*sends));
        void *data = pattern_new(LENGTH, 1);
        for (int i = 0; i < COUNT; i++) {
            op_start_send(&sends[i], origin->ep, data, LENGTH, 1);
        }
        meet_idle();
        for (int i = 0; i < COUNT; i++) {
            sleep_for(origin->worker, descriptor_of(origin->worker), &sends[i]);
        }
        free(sends);
        free(data);
    } else {
        meet_idle();
        for (int i = 0; i < COUNT; i++) {
            recv_pattern(target->worker, LENGTH, 1);
        }
    }
    pair_close();
}

CASE(sleeping_target_serves_puts, shm, tcp)
{
    pair_open(FEATURES);
    struct window window = window_open(REGISTERED, MIB);
    struct side *side = origin ?: target;
    int fd = descriptor_of(side->worker);
    struct op op;
    if (origin) {
        void *data = pattern_new(MIB, 1);
        op_start(&op, ucp_put_nbx(side->ep, data, MIB, window.address, window.rkey, op_send(&op)));
        sleep_for(side->worker, fd, &op);
        op_start(&op, ucp_ep_flush_nbx(side->ep, op_send(&op)));
        sleep_for(side->worker, fd, &op);
        send_pattern(side->ep, 0, 1);
        free(data);
    } else {
        op_start_recv(&op, side->worker, NULL, 0, 1);
        sleep_for(side->worker, fd, &op);
        CHECK_PATTERN(window.local.base, MIB, 1);
    }
    window_close(&window);
    pair_close();
}

/* A message that came before the arm makes the arm fail or the descriptor ready. */
CASE(message_before_the_arm, shm, tcp)
{
    pair_open(FEATURES);
    pair_warm_up();
    for (int i = 0; i < 5; i++) {
        meet_idle();
        if (origin) {
            send_pattern(origin->ep, 8, i);
        }
        meet_idle();
        if (target) {
            CHECK(!try_arm(target->worker) || wakes(descriptor_of(target->worker)));
            recv_pattern(target->worker, 8, i);
        }
    }
    pair_close();
}

CASE(connection_request_and_disconnect, shm, tcp)
{
    link_apply();
    struct peer peer = peer_fork();
    struct node node = node_open(FEATURES);
    int fd = descriptor_of(node.worker);
    struct ep_failure failure;
    struct server server;
    struct op op;
    if (peer.is_parent) {
        peer_recv(&peer, &server.address, sizeof(server.address));
        ucp_ep_h ep = client_open(node.worker, &server.address, &failure);
        op_start_recv(&op, node.worker, NULL, 0, 1);
        sleep_for(node.worker, fd, &op);
        op_start(&op, ucp_ep_close_nbx(ep, op_send(&op)));
        sleep_for(node.worker, fd, &op);
        node_close(&node);
        peer_exit();
    }
    server_open(&server, node.worker, loopback(AF_INET, 0));
    settle(node.worker, fd);
    peer_send(&peer, &server.address, sizeof(server.address));
    SLEEP_UNTIL(node.worker, fd, server.arrived);
    ucp_ep_h ep = server_accept(&server, node.worker, &failure);
    op_start_send(&op, ep, NULL, 0, 1);
    SLEEP_UNTIL(node.worker, fd, failure.calls);
    OP_WAIT(&op);
    ep_close(ep, UCP_EP_CLOSE_FLAG_FORCE);
    ucp_listener_destroy(server.listener);
    node_close(&node);
}

static void *signal_later(void *worker)
{
    usleep(10000);
    CHECK_OK(ucp_worker_signal(worker));
    return NULL;
}

/* Any thread may signal a worker of any mode, and a signal is kept until it is noticed. */
CASE(signal)
{
    struct node node = node_open(FEATURES);
    int fd = descriptor_of(node.worker);
    pthread_t thread;
    settle(node.worker, fd);
    CHECK(!pthread_create(&thread, NULL, signal_later, node.worker));
    CHECK(wakes(fd));
    pthread_join(thread, NULL);

    settle(node.worker, fd);
    CHECK_OK(ucp_worker_signal(node.worker));
    ucp_worker_progress(node.worker);
    CHECK_STATUS(ucp_worker_arm(node.worker), UCS_ERR_BUSY);

    settle(node.worker, fd);
    CHECK_OK(ucp_worker_signal(node.worker));
    CHECK_OK(ucp_worker_wait(node.worker));

    settle(node.worker, fd);
    CHECK(!pthread_create(&thread, NULL, signal_later, node.worker));
    CHECK_OK(ucp_worker_wait(node.worker));
    pthread_join(thread, NULL);
    node_close(&node);
}

static void use_own_epoll_set(unsigned events)
{
    static int cookie;
    link_apply();
    int set = epoll_create1(0), fd;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = FEATURES};
    ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD |
                                                       UCP_WORKER_PARAM_FIELD_USER_DATA |
                                                       UCP_WORKER_PARAM_FIELD_EVENTS,
                                         .event_fd = set,
                                         .user_data = &cookie,
                                         .events = events};
    struct node sender = node_open(FEATURES), sleeper = node_open_with(&params, &worker_params);
    CHECK_STATUS(ucp_worker_get_efd(sleeper.worker, &fd), UCS_ERR_UNSUPPORTED);
    void *address = worker_address(sleeper.worker, NULL);
    ucp_ep_h ep = ep_open(sender.worker, address, NULL);
    struct epoll_event event;
    for (int i = 0; i < 4; i++) {
        send_pattern(ep, 8, i);
        recv_pattern(sleeper.worker, 8, i);
        WAIT_UNTIL(!progress() && try_arm(sleeper.worker) && !epoll_wait(set, &event, 1, 20));

        progress_remove(sleeper.worker);
        send_pattern(ep, 8, 9);
        CHECK(wakes(set));
        CHECK_EQ(epoll_wait(set, &event, 1, 0), 1);
        CHECK(event.data.ptr == &cookie);
        /* Nothing was progressed: a level is still there, an edge has passed. */
        CHECK_EQ(epoll_wait(set, &event, 1, 0), !(events & UCP_WAKEUP_EDGE));
        progress_add(sleeper.worker);
        recv_pattern(sleeper.worker, 8, 9);
    }
    CHECK_OK(ep_close(ep, 0));
    node_close(&sleeper);
    CHECK_EQ(epoll_wait(set, &event, 1, 0), 0);
    node_close(&sender);
    free(address);
}

CASE(own_epoll_set, shm, tcp)
{
    use_own_epoll_set(UCP_WAKEUP_RX | UCP_WAKEUP_TX);
}

CASE(edge_mode, shm, tcp)
{
    use_own_epoll_set(UCP_WAKEUP_RX | UCP_WAKEUP_TX | UCP_WAKEUP_EDGE);
}

static double cpu_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Counts the library's own threads too. */
CASE(idle_worker_uses_no_cpu, shm, tcp, client)
{
    pair_open_with((struct pair_setup){.context.features = FEATURES, .peer_errors = true});
    pair_warm_up();
    ucp_worker_h worker = (origin ?: target)->worker;
    int fd = descriptor_of(worker), wakeups = 0;
    settle(worker, fd);
    meet();
    settle(worker, fd);
    double before = cpu_seconds();
    for (double end = now() + 0.3; now() < end;) {
        wakeups += ucp_worker_progress(worker) || !try_arm(worker) || readable_within(fd, 100);
    }
    CHECKF(wakeups < 10, "%d wake-ups with nothing to do", wakeups);
    CHECK(cpu_seconds() - before < 0.05);
    meet_idle();
    pair_close();
}

CASE(wait_mem, shm)
{
    pair_open(FEATURES);
    struct window window = window_open(ALLOCATED, 1);
    if (origin) {
        CHECK_OK(WAIT(ucp_put_nbx(origin->ep, "x", 1, window.address, window.rkey, NO_PARAM)));
    } else {
        while (*(volatile char *)window.local.base != 'x') {
            if (!progress()) {
                ucp_worker_wait_mem(target->worker, window.local.base);
            }
        }
    }
    window_close(&window);
    pair_close();
}
