/*
 * A test double of libugni.so.0. It joins the processes that have one file in UGNI_DOUBLE_FABRIC,
 * and moves bytes between them by cross-memory attach, with no help from the target.
 *
 * It aborts on what gni_pub.h or the hardware forbids, and takes every liberty that they leave:
 * messages, posts, the halves of a post and their events all happen late and in any order, sources
 * are read only then, some gets and farewells fail in a way that can be repeated, queues are reported
 * overrun, and atomics are not atomic with the processor's. What is under way ends with its process.
 *
 * UGNI_DOUBLE_DISTURBS names a type of post, by number, that always takes effect and then fails.
 * While a process has set `ugni_double_holds`, none of its transfers gets any further.
 */
#ifndef DOUBLE_H
#define DOUBLE_H

#include "double_support.h"

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum code { SUCCESS, NOT_DONE, ERROR_RESOURCE = 3, PERMISSION_ERROR = 5, INVALID_STATE = 8,
            NO_MATCH, TRANSACTION_ERROR = 11 };

struct handle {
    uint64_t number, secret;
};

/* What all processes share. */

enum { NODE = 42, NICS = 1024, REGIONS = 16384, SWAPS = 64, EVENTS = 16384, DATAGRAM = 128 };

struct region {
    /* Zero while it is free. */
    uint64_t secret, start, length;
    int nic;
    bool is_read_only, has_queue;
};

struct swap {
    _Atomic enum { FREE, LISTENING, CALLING, SWAPPED, UNANSWERED } state;
    uint32_t peer;
    uint8_t going[DATAGRAM], coming[DATAGRAM];
};

struct port {
    /* Zero while it is free. */
    pid_t pid;
    uint32_t instance, cookie;
    /* Any address of the process. */
    uint64_t pulse;
    struct swap swaps[SWAPS];
    /* Its one queue of what peers did. */
    _Atomic uint32_t head, tail;
    _Atomic bool is_overrun;
    uint32_t capacity, events[EVENTS];
};

extern struct fabric {
    /* test_ugni.py reads these. */
    struct {
        uint64_t datagrams, messages, fma_puts, fma_gets, bte_puts, bte_gets, atomics;
        uint64_t overtakes, disturbances, overruns, blocks, refused_writes;
    } count;
    struct shared_lock lock;
    int ports_used, last_region;
    struct region regions[REGIONS];
    struct port ports[NICS];
} *fabric;

/* What each process has. */

struct nic {
    struct port *port;
    pid_t pid;
    uint32_t instance, cookie;
    atomic_flag is_in_use;
    int objects;
    /* What has been begun and has not ended, oldest first. */
    struct transfer *_Atomic transfers;
    struct call {
        struct ep *ep;
        uint64_t id;
        void *coming;
    } calls[SWAPS];
};

struct cq {
    struct nic *nic;
    enum { UNUSED, LOCAL, REMOTE } use;
    uint32_t capacity, promised, head, tail;
    int users;
    uint64_t polls;
    /* The post of the last event. */
    struct transfer *taken;
    struct transfer **ended;
};

struct mailbox {
    uint32_t type;
    char *buffer;
    uint32_t size;
    struct handle handle;
    uint32_t offset;
    uint16_t credits;
    uint32_t longest;
};

struct ep {
    struct nic *nic;
    struct cq *cq;
    bool is_bound, has_mailbox, holds_message;
    uint32_t peer, event;
    int under_way, swaps;
    struct mailbox own, remote;
    uint64_t sent, released;
    /* The poll of its queue that ends the return of its last credits. */
    uint64_t credits_arrive;
};

/* A message or a post. `step` takes it further, and gives a status once it is over, or else -1. */
struct transfer {
    struct transfer *next;
    struct ep *ep;
    int (*step)(struct transfer *);
    int steps;
    uint64_t entry;
    struct post *post;
    /* A message's number, its bytes, and a copy of those to compare with. */
    uint64_t number;
    const void *bytes;
    uint32_t length;
    char copy[];
};

/* The statuses of events. */
enum { GOOD, NO_SUCH_REGION, OUT_OF_BOUNDS, NOT_WRITABLE, REROUTED };
#define ENTRY_OF_MESSAGE (1ULL << 40)

/* Until the end of the block, nobody else may use `nic`, and the fabric is locked if `locks`. */
#define USING(nic, locks) \
    __attribute__((cleanup(leave))) struct use use_ = enter(nic, locks)
struct use {
    struct nic *nic;
    bool locks;
};
struct use enter(struct nic *nic, bool locks);
void leave(struct use *use);

/* True once in `times`. The fabric is locked. */
bool once_in(unsigned times);
struct port *port_of(const struct nic *nic, uint32_t instance);
struct region *region_of(struct handle handle, uint64_t address, uint64_t length, int *status);
bool is_own(const struct nic *nic, struct handle handle, uint64_t address, uint64_t length, bool writes);
/* Copies to or from the memory of the endpoint's peer, and gives a status. */
int reach(const struct ep *ep, struct handle handle, uint64_t address, void *bytes, size_t length,
          bool writes);
/* Makes an event at the peer that registered `handle`. */
void ring(const struct ep *ep, struct handle handle);
struct transfer *begin(struct ep *ep, int (*step)(struct transfer *), size_t room);
/* Lets some of the transfers take a step. */
void tick(struct nic *nic);

#endif
