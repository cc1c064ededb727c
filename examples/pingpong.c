/*
 * Latency and bandwidth of tagged messages between a process and its child.
 *
 *     cc -O2 pingpong.c -o pingpong $(pkg-config --cflags --libs ucx)
 *     ./pingpong
 *     UCX_TLS=tcp ./pingpong
 */

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include "common.h"

#include <err.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MAX_SIZE = 1 << 20, WINDOW = 16 };
enum { TAG_DATA, TAG_AGAIN };

static const double SECONDS_PER_FIGURE = 0.1;
static const ucp_request_param_t DEFAULTS;

static int is_parent;
static ucp_worker_h worker;
static ucp_ep_h ep;
static unsigned char outgoing[MAX_SIZE], incoming[WINDOW][MAX_SIZE];

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static ucs_status_ptr_t start_send(const void *buffer, size_t size, ucp_tag_t tag)
{
    return ucp_tag_send_nbx(ep, buffer, size, tag, &DEFAULTS);
}

static ucs_status_ptr_t start_receive(void *buffer, size_t size, ucp_tag_t tag)
{
    return ucp_tag_recv_nbx(worker, buffer, size, tag, UINT64_MAX, &DEFAULTS);
}

/* Worker addresses are plain bytes, and any channel will do to swap them. */
static void connect_through(int channel)
{
    static char theirs[1 << 16];
    ucp_worker_attr_t mine = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
        .address = (ucp_address_t *)theirs,
    };

    CHECK(ucp_worker_query(worker, &mine));
    if (send(channel, mine.address, mine.address_length, MSG_NOSIGNAL) < 0 ||
        recv(channel, theirs, sizeof(theirs), 0) <= 0) {
        errx(EXIT_FAILURE, "the other process did not start");
    }
    ucp_worker_release_address(worker, mine.address);
    CHECK(ucp_ep_create(worker, &params, &ep));
}

/* A message there and back, 16 times. Returns the number of messages. */
static int bounce(size_t size)
{
    for (int i = 0; i < WINDOW; i++) {
        if (is_parent) {
            CHECK(finish(worker, start_send(outgoing, size, TAG_DATA)));
        }
        CHECK(finish(worker, start_receive(incoming[0], size, TAG_DATA)));
        if (!is_parent) {
            CHECK(finish(worker, start_send(outgoing, size, TAG_DATA)));
        }
    }
    return 2 * WINDOW;
}

/* A window of messages from the child to the parent, all in flight at once. */
static int stream(size_t size)
{
    ucs_status_ptr_t requests[WINDOW];

    for (int i = 0; i < WINDOW; i++) {
        requests[i] = is_parent ? start_receive(incoming[i], size, TAG_DATA)
                                : start_send(outgoing, size, TAG_DATA);
    }
    for (int i = 0; i < WINDOW; i++) {
        CHECK(finish(worker, requests[i]));
    }
    return WINDOW;
}

/* The parent decides whether there is another round. */
static int agree(int again)
{
    CHECK(finish(worker, is_parent ? start_send(&again, sizeof(again), TAG_AGAIN)
                                   : start_receive(&again, sizeof(again), TAG_AGAIN)));
    return again;
}

/* Returns seconds per message, and checks each buffer that the rounds filled. */
static double measure(int (*round)(size_t), size_t size, int filled)
{
    long messages = 0;
    double start, elapsed;

    round(size); /* Connects, and faults the buffers in. */
    for (int i = 0; i < filled; i++) {
        memset(incoming[i], 0, size);
    }
    agree(1);
    start = now();
    do {
        messages += round(size);
        elapsed = now() - start;
    } while (agree(elapsed < SECONDS_PER_FIGURE));

    for (int i = 0; i < filled; i++) {
        if (memcmp(incoming[i], outgoing, size) != 0) {
            errx(EXIT_FAILURE, "a message of %zu bytes arrived damaged", size);
        }
    }
    return elapsed / messages;
}

/* Without this, the parent would spin for ever on a child that has failed. */
static void on_child_exit(int signal, siginfo_t *child, void *context)
{
    (void)signal, (void)context;
    if (child->si_status != 0) {
        _exit(EXIT_FAILURE);
    }
}

int main(void)
{
    static const size_t sizes[] = {8, 256, 4096, 65536, MAX_SIZE};
    struct sigaction action = {
        .sa_sigaction = on_child_exit,
        .sa_flags = SA_SIGINFO | SA_NOCLDSTOP | SA_RESTART,
    };
    ucp_transport_entry_t lane;
    ucp_ep_attr_t attr = {
        .field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
        .transports = {.entries = &lane, .num_entries = 1, .entry_size = sizeof(lane)},
    };
    ucp_context_h context;
    int channel[2], status;
    pid_t child;

    sigaction(SIGCHLD, &action, NULL);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channel) != 0 || (child = fork()) < 0) {
        err(EXIT_FAILURE, "cannot start a second process");
    }
    is_parent = child != 0;
    close(channel[!is_parent]);
    if (!is_parent) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    }
    for (size_t i = 0; i < MAX_SIZE; i++) {
        outgoing[i] = 1 + i % 251;
    }

    worker = open_worker(UCP_FEATURE_TAG, &context);
    connect_through(channel[is_parent]);
    bounce(8);
    CHECK(ucp_ep_query(ep, &attr));
    if (is_parent) {
        printf("Two processes over %s\n", attr.transports.num_entries ? lane.transport_name : "?");
        printf("%10s %14s %18s\n", "bytes", "latency (us)", "bandwidth (MB/s)");
    }

    for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
        double latency = measure(bounce, sizes[i], 1);
        double interval = measure(stream, sizes[i], is_parent ? WINDOW : 0);
        if (is_parent) {
            printf("%10zu %14.2f %18.0f\n", sizes[i], latency * 1e6, sizes[i] / interval / 1e6);
        }
    }

    /* A close may need the peer's progress, so each worker runs until both sides have closed. */
    CHECK(finish(worker, ucp_ep_close_nbx(ep, &DEFAULTS)));
    shutdown(channel[is_parent], SHUT_WR);
    while (recv(channel[is_parent], &status, 1, MSG_DONTWAIT) != 0) {
        ucp_worker_progress(worker);
    }
    ucp_worker_destroy(worker);
    ucp_cleanup(context);

    if (is_parent) {
        if (waitpid(child, &status, 0) != child || status != 0) {
            return EXIT_FAILURE;
        }
        puts("The data arrived intact.");
    }
    return EXIT_SUCCESS;
}
