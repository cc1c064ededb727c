/* The cost of one match behind a queue of entries that do not match. A worker sends to itself, so
 * that the transport hides as little of it as possible. Each message holds its own tag. */
#include <stdlib.h>

#include "link.h"
#include "ucp_cases.h"

enum { SOURCE = 3, TAG_SHIFT = 20, FRESH_TAGS = 1024 };

const unsigned long exact_mask = ALL_BITS, any_source_mask = ~SOURCE_BITS;

/* The buffer of each receive; the queue comes first, then the fresh tags that are timed. */
static ucp_tag_t *inbox;

static ucp_tag_t tag_of(size_t index) { return (ucp_tag_t)(index + 1) << TAG_SHIFT | SOURCE; }

static void post(size_t index)
{
    ucp_tag_t mask = *(const unsigned long *)this_round.variant;
    inbox[index] = 0;
    track_recv(ucp_tag_recv_nbx(worker, &inbox[index], sizeof *inbox, tag_of(index) & mask, mask,
                                &plain_recv_param));
}

static void deliver(size_t index)
{
    ucp_tag_t tag = tag_of(index);
    track_send(ucp_tag_send_nbx(partner, &tag, sizeof tag, tag, &send_param));
    do ucp_worker_progress(worker);
    while (pending.sends > 0);
}

/* Completes a match whose other half, `first`, has been done. */
static void match(size_t index, void (*second)(size_t index), long recvs_after)
{
    second(index);
    while (pending.recvs > recvs_after) ucp_worker_progress(worker);
    if (inbox[index] != tag_of(index)) die("a receive matched the wrong message");
}

static void fill_queue(void (*first)(size_t index))
{
    if (team.size != 1) die("this case needs --ranks 1");
    if (!worker) {
        link_create_worker();
        link_publish_address();
        partner = link_ep(0);
    }
    inbox = calloc(this_round.size + FRESH_TAGS, sizeof *inbox);
    if (!inbox) die("cannot allocate a queue of %zu", this_round.size);
    for (size_t index = 0; index < this_round.size; index++) first(index);
}

static inline void run(long count, void (*first)(size_t index), void (*second)(size_t index))
{
    for (long queued = pending.recvs; count--;) {
        size_t index = this_round.size + count % FRESH_TAGS;
        first(index);
        match(index, second, queued);
    }
}

static void open_posted(void) { fill_queue(post); }
static void run_posted(long count) { run(count, post, deliver); }

static void drain_posted(void)
{
    for (size_t index = 0; index < this_round.size; index++)
        match(index, deliver, pending.recvs - 1);
    free(inbox);
}

static void open_unexpected(void) { fill_queue(deliver); }
static void run_unexpected(long count) { run(count, deliver, post); }

static void drain_unexpected(void)
{
    for (size_t index = 0; index < this_round.size; index++) match(index, post, 0);
    free(inbox);
}

const struct pattern match_posted = {open_posted, .run = run_posted, .close = drain_posted};
const struct pattern match_unexpected = {open_unexpected, .run = run_unexpected,
                                         .close = drain_unexpected};
