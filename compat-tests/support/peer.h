/* Forked peers, each joined to its parent by a socket pair for out-of-band exchange.
 *
 *     struct peer peer = peer_fork();
 *     if (peer.is_parent) { ...the child's part...; peer_exit(); }
 *
 * A child dies with its parent. A child that fails or crashes fails its parent's next wait, and a
 * case ends by joining the children that are left. Stock UCX does not survive fork(), so fork
 * before the first context. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

/* The other process, as seen from this one. */
struct peer {
    pid_t pid;
    int socket;
    bool is_parent;
};

struct peer peer_fork(void);
/* Forks a child that runs `body` and exits. */
struct peer peer_spawn(void (*body)(struct peer *parent, void *arg), void *arg);
__attribute__((noreturn)) void peer_exit(void);

/* Waits, with progress, for a child to exit with success. */
void peer_join(struct peer *child);
/* Sends SIGKILL to a child and reaps it. */
void peer_kill(struct peer *child);
void peer_join_all(void);
void peer_check_all(void);

/* Receiving progresses this thread's workers while it waits; the _idle forms do not. */
void peer_send(struct peer *peer, const void *data, size_t length);
void peer_recv(struct peer *peer, void *data, size_t length);
void peer_recv_idle(struct peer *peer, void *data, size_t length);
bool peer_readable(struct peer *peer);

/* A blob carries its length. The receiver frees it; `length` may be NULL. */
void peer_send_blob(struct peer *peer, const void *data, size_t length);
void *peer_recv_blob(struct peer *peer, size_t *length);

void peer_barrier(struct peer *peer);
void peer_barrier_idle(struct peer *peer);
