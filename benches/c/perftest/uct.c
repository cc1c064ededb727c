/* UCT's operations as channels. In a stream of one-sided operations the receiver has no part. */
#include <stdio.h>
#include <stdlib.h>

#include "../check.h"
#include "../payload.h"
#include "uct_link.h"

enum { DATA_ID, ACK_ID, SOURCE_STAMP = 0x5a };

static void on_complete(uct_completion_t *completion) {}

/* Its count is one more than the operations in flight, so that it never fires. */
static uct_completion_t in_flight = {on_complete, 1, UCS_OK};
static long awaited, acks;
static uct_iov_t *list;
static size_t header;
/* The atomics that were sent and that were seen to arrive, and what the last one fetched. */
static uint64_t atomics_sent, atomics_seen;
static union {
    uint32_t narrow;
    uint64_t wide;
} fetched;

/* Repeats a call, which gives a status or a length, until the transport has room for it. */
#define POST(call)                                                                                 \
    do {                                                                                           \
        ssize_t result;                                                                            \
        in_flight.count++;                                                                         \
        while ((result = (call)) == UCS_ERR_NO_RESOURCE) uct_link_step();                          \
        if (result < 0) check(result, text("operation"));                                          \
        if (sizeof(call) == sizeof result || result != UCS_INPROGRESS) in_flight.count--;          \
    } while (0)

static size_t pack(void *destination, void *unused)
{
    memcpy(destination, payload.out, payload.size);
    return payload.size;
}

static void unpack(void *unused, const void *data, size_t length)
{
    memcpy(payload.in, data, length);
}

static void am_short(void)
{
    uint64_t first = *(uint64_t *)payload.out;
    POST(uct_ep_am_short(uct.ep, DATA_ID, first, payload.out + 8, payload.size - 8));
}

static void am_short_iov(void) { POST(uct_ep_am_short_iov(uct.ep, DATA_ID, list, parts.count)); }
static void am_bcopy(void) { POST(uct_ep_am_bcopy(uct.ep, DATA_ID, pack, NULL, 0)); }

static void am_zcopy(void)
{
    POST(uct_ep_am_zcopy(uct.ep, DATA_ID, payload.out, header, list, parts.count, 0, &in_flight));
}

#define TARGET uct.remote, uct.key.rkey

static void put_short(void) { POST(uct_ep_put_short(uct.ep, payload.out, payload.size, TARGET)); }
static void put_bcopy(void) { POST(uct_ep_put_bcopy(uct.ep, pack, NULL, TARGET)); }
static void put_zcopy(void) { POST(uct_ep_put_zcopy(uct.ep, list, parts.count, TARGET, &in_flight)); }
static void get_short(void) { POST(uct_ep_get_short(uct.ep, payload.in, payload.size, TARGET)); }
static void get_zcopy(void) { POST(uct_ep_get_zcopy(uct.ep, list, parts.count, TARGET, &in_flight)); }

static void get_bcopy(void)
{
    POST(uct_ep_get_bcopy(uct.ep, unpack, NULL, payload.size, TARGET, &in_flight));
}

/* Whatever the operation, the n-th takes the counter from n - 1 to n. */
static void add(void)
{
    atomics_sent++;
    POST(payload.size == 4 ? uct_ep_atomic32_post(uct.ep, UCT_ATOMIC_OP_ADD, 1, TARGET)
                           : uct_ep_atomic64_post(uct.ep, UCT_ATOMIC_OP_ADD, 1, TARGET));
}

static void fetch(uct_atomic_op_t opcode, uint64_t value)
{
    if (payload.size == 4)
        POST(uct_ep_atomic32_fetch(uct.ep, opcode, value, &fetched.narrow, TARGET, &in_flight));
    else
        POST(uct_ep_atomic64_fetch(uct.ep, opcode, value, &fetched.wide, TARGET, &in_flight));
}

static void fetch_add(void) { atomics_sent++, fetch(UCT_ATOMIC_OP_ADD, 1); }
static void swap(void) { fetch(UCT_ATOMIC_OP_SWAP, ++atomics_sent); }

static void compare_swap(void)
{
    uint64_t n = ++atomics_sent;
    if (payload.size == 4)
        POST(uct_ep_atomic_cswap32(uct.ep, n - 1, n, TARGET, &fetched.narrow, &in_flight));
    else
        POST(uct_ep_atomic_cswap64(uct.ep, n - 1, n, TARGET, &fetched.wide, &in_flight));
}

static ucs_status_t on_data(void *unused, void *data, size_t length, unsigned flags)
{
    payload_arrived_at(data, length);
    awaited--;
    return UCS_OK;
}

static ucs_status_t on_ack(void *unused, void *data, size_t length, unsigned flags)
{
    acks++;
    return UCS_OK;
}

static void expect_message(void) { awaited++; }
static void send_ack(void) { POST(uct_ep_am_short(uct.ep, ACK_ID, 0, NULL, 0)); }
static void nothing(void) {}

static void recv_ack(void)
{
    while (acks == 0) uct_link_step();
    acks--;
}

static void await_stamp(void)
{
    while (!payload_has_stamp(payload.in, payload.expected)) uct_link_step();
}

static bool counter_is(uint64_t value)
{
    return payload.size == 4 ? *(volatile uint32_t *)payload.in == (uint32_t)value
                             : *(volatile uint64_t *)payload.in == value;
}

static void await_add(void)
{
    for (atomics_seen++; !counter_is(atomics_seen);) uct_link_step();
}

static void drain(void)
{
    while (awaited > 0 || in_flight.count > 1) uct_link_step();
    check(in_flight.status, "an operation");
}

static void drain_and_flush(void)
{
    if (team.rank == 0) drain(), uct_link_flush();
}

static void open_payload(void)
{
    uct_link_adopt_payload();
    bool gets = is("operation", "get");
    char *at = gets ? payload.in : payload.out;
    if (!(list = calloc(parts.count, sizeof *list))) die("no memory for a list");
    for (size_t part = 0; part < parts.count; part++) {
        list[part] = (uct_iov_t){at, parts.lengths[part], (gets ? uct.in : uct.out).memh, 0, 1};
        at += number("stride") ?: parts.lengths[part];
    }
    list->buffer = (char *)list->buffer + header;
    list->length -= header;
}

static bool is_target(void) { return team_partner() == 0; }
static void zero_counter(void) { memset(payload.in, 0, payload.size); }

static void verify_counter(void)
{
    uint64_t total = team_sum(team.rank == 0 ? atomics_sent : 0);
    if (is_target() && !counter_is(total)) die("the counter is wrong");
}

static void fill_source(void)
{
    payload_poison();
    payload_stamp(payload.out, SOURCE_STAMP);
}

/* A lone rank stamps its source anew for each window. */
static void verify_get(void)
{
    if (team.rank == 0) payload_verify(payload.in, is_target() ? payload.sent : SOURCE_STAMP);
}

static void require(bool capable, size_t limit, size_t most_parts)
{
    const char *transport = text("transport"), *operation = text("operation");
    const char *layout = text("layout");
    if (!capable) die("%s does not support %s with the layout %s", transport, operation, layout);
    if (parts.total > limit)
        die("%s takes at most %zu bytes in %s %s", transport, limit, operation, layout);
    if (parts.count > most_parts)
        die("%s takes at most %zu parts in %s %s", transport, most_parts, operation, layout);
}

static void (*choose_transfer(void))(void)
{
    const typeof(uct.attr.cap) cap = uct.attr.cap;
    const struct {
        const char *operation, *layout;
        void (*send)(void);
        uint64_t flag;
        size_t limit, most_parts;
    } ways[] = {
        {"am", "short", am_short, UCT_IFACE_FLAG_AM_SHORT, cap.am.max_short, -1},
        {"am", "shortiov", am_short_iov, UCT_IFACE_FLAG_AM_SHORT, cap.am.max_short, -1},
        {"am", "bcopy", am_bcopy, UCT_IFACE_FLAG_AM_BCOPY, cap.am.max_bcopy, -1},
        {"am", "zcopy", am_zcopy, UCT_IFACE_FLAG_AM_ZCOPY, cap.am.max_zcopy, cap.am.max_iov},
        {"put", "short", put_short, UCT_IFACE_FLAG_PUT_SHORT, cap.put.max_short, -1},
        {"put", "bcopy", put_bcopy, UCT_IFACE_FLAG_PUT_BCOPY, cap.put.max_bcopy, -1},
        {"put", "zcopy", put_zcopy, UCT_IFACE_FLAG_PUT_ZCOPY, cap.put.max_zcopy, cap.put.max_iov},
        {"get", "short", get_short, UCT_IFACE_FLAG_GET_SHORT, cap.get.max_short, -1},
        {"get", "bcopy", get_bcopy, UCT_IFACE_FLAG_GET_BCOPY, cap.get.max_bcopy, -1},
        {"get", "zcopy", get_zcopy, UCT_IFACE_FLAG_GET_ZCOPY, cap.get.max_zcopy, cap.get.max_iov},
    };
    for (size_t way = 0; way < sizeof ways / sizeof *ways; way++) {
        if (!is("operation", ways[way].operation) || !is("layout", ways[way].layout)) continue;
        require(cap.flags & ways[way].flag, ways[way].limit, ways[way].most_parts);
        return ways[way].send;
    }
    die("%s has no layout %s", text("operation"), text("layout"));
}

static void (*choose_atomic(void))(void)
{
    bool narrow = parts.total == 4;
    uint64_t posts = narrow ? uct.attr.cap.atomic32.op_flags : uct.attr.cap.atomic64.op_flags;
    uint64_t fetches = narrow ? uct.attr.cap.atomic32.fop_flags : uct.attr.cap.atomic64.fop_flags;
    uct_atomic_op_t opcode = is("operation", "swap")    ? UCT_ATOMIC_OP_SWAP
                             : is("operation", "cswap") ? UCT_ATOMIC_OP_CSWAP
                                                        : UCT_ATOMIC_OP_ADD;
    require((is("operation", "add") ? posts : fetches) >> opcode & 1, -1, -1);
    if (opcode == UCT_ATOMIC_OP_ADD) return is("operation", "add") ? add : fetch_add;
    return opcode == UCT_ATOMIC_OP_SWAP ? swap : compare_swap;
}

static struct test choose(void)
{
    static struct channel channel = {open_payload, NULL, nothing, drain, nothing, nothing};
    struct test test = test_of(&channel);
    bool round_trips = is("pattern", "ping-pong");
    if (is("operation", "am")) {
        channel = (struct channel){open_payload, choose_transfer(), expect_message,
                                   drain,        send_ack,          recv_ack};
        header = channel.send == am_zcopy ? number("header") : 0;
        if (header > uct.attr.cap.am.max_hdr)
            die("%s takes a header of at most %zu bytes", text("transport"), uct.attr.cap.am.max_hdr);
        check(uct_iface_set_am_handler(uct.iface, DATA_ID, on_data, NULL, 0), "a handler");
        check(uct_iface_set_am_handler(uct.iface, ACK_ID, on_ack, NULL, 0), "a handler");
        test.pattern.verify = NULL;
    } else if (is("operation", "put")) {
        channel.send = choose_transfer();
        if (round_trips) channel.recv = await_stamp;
        if (!round_trips) channel.wait = drain_and_flush;
    } else if (is("operation", "get")) {
        channel.send = choose_transfer();
        test.pattern.reset = fill_source;
        test.pattern.verify = verify_get;
    } else {
        channel.send = choose_atomic();
        if (round_trips) channel.recv = await_add;
        if (!round_trips && channel.send == add) channel.wait = drain_and_flush;
        test.pattern.reset = zero_counter;
        test.pattern.verify = verify_counter;
    }
    return test;
}

static struct test connect_partner(void)
{
    struct test test = choose();
    if (number("trial")) exit(0);
    uct_link_connect();
    printf("lane %s/%s\n", text("transport"), text("device"));
    return test;
}

const struct api uct_api = {uct_link_open, connect_partner, uct_link_disconnect, uct_link_close};
