/* An active message may arrive during any progress call, so a rank advances `payload.expected`
 * before it sends whatever lets its peer go on. */
#include "traffic.h"

#include "payload.h"

static PER_THREAD const struct channel *channel;

static void open_any(void)
{
    channel = this_round.variant;
    payload_open(this_round.size);
    if (channel->open) channel->open();
}

static void open_channel(void)
{
    if (team.active != 2) die("this case needs two ranks");
    open_any();
}

static inline void ping(void)
{
    channel->send();
    channel->wait();
}

static inline void await_ping(void)
{
    channel->recv();
    channel->wait();
    payload.expected++;
}

static void run_latency(long count)
{
    while (count--) {
        if (team.rank == 1) await_ping();
        payload_stamp(payload.out, ++payload.sent);
        ping();
        if (team.rank == 0) await_ping();
    }
}

static void verify_last(void) { payload_verify(payload.in, payload.expected - 1); }

const struct pattern latency = {open_channel, payload_poison, run_latency, verify_last,
                                .round_trip = true};

static void open_touched(void)
{
    if (this_round.size % 8) die("this case needs a size that is a multiple of 8");
    open_channel();
}

static void write_words(void)
{
    uint64_t *words = (uint64_t *)payload.out, stamp = ++payload.sent;
    for (size_t index = 0, count = payload.size / 8; index < count; index++) words[index] = stamp;
}

static void read_words(void)
{
    uint64_t *words = (uint64_t *)payload.in, stamp = payload.expected - 1, wrong = 0;
    for (size_t index = 0, count = payload.size / 8; index < count; index++)
        wrong |= words[index] ^ stamp;
    if (wrong) die("a message of %zu bytes arrived damaged", payload.size);
}

static void run_touched(long count)
{
    while (count--) {
        if (team.rank == 1) await_ping(), read_words();
        write_words();
        ping();
        if (team.rank == 0) await_ping(), read_words();
    }
}

const struct pattern touched_latency = {open_touched, .run = run_touched, .round_trip = true};

/* The sends of a window share one buffer, and so one stamp. */
static void run_bandwidth(long count)
{
    for (long window; count > 0; count -= window) {
        window = count < this_round.window ? count : this_round.window;
        if (team.rank == 0) {
            payload_stamp(payload.out, ++payload.sent);
            for (long i = 0; i < window; i++) channel->send();
            channel->wait();
            channel->recv_ack();
        } else {
            for (long i = 0; i < window; i++) channel->recv();
            channel->wait();
            payload.expected++;
            channel->send_ack();
        }
    }
}

static void verify_receiver(void)
{
    if (team.rank == 1) verify_last();
}

const struct pattern bandwidth = {open_channel, payload_poison, run_bandwidth, verify_receiver,
                                  .windowed = true};

static void run_loopback(long count)
{
    for (long window; count > 0; count -= window) {
        window = count < this_round.window ? count : this_round.window;
        payload_stamp(payload.out, ++payload.sent);
        for (long i = 0; i < window; i++) channel->send();
        for (long i = 0; i < window; i++) channel->recv();
        channel->wait();
        payload.expected++;
    }
}

const struct pattern loopback = {open_any, payload_poison, run_loopback, verify_last,
                                 .windowed = true};
