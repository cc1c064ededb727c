/* Which way the bytes take, by the double's counts. */
#include "gpu.h"

#include <poll.h>
#include <stdlib.h>

/* The bytes that both processes have copied to or from each other's memory since the last call. */
static size_t peer_bytes(struct duo *duo)
{
    size_t own, other;
    peer_barrier(&duo->peer);
    own = control->counts.peer_bytes;
    control->counts.peer_bytes = 0;
    peer_send(&duo->peer, &own, sizeof(own));
    peer_recv(&duo->peer, &other, sizeof(other));
    return own + other;
}

/* One exportable side is enough for a message. An access needs the target to be. */
CASE(ipc_copies_once)
{
    require_double();
    struct duo duo = duo_open(NULL);
    for (int pair = 0; pair < 16; pair++) {
        enum memory from = pair / 4, to = pair % 4;
        note("%s to %s", memory_names[from], memory_names[to]);
        struct block block = block_of_pattern(duo.is_first ? from : to, MIB, duo.is_first);
        CHECK_OK(duo_tag(&duo, block.bytes, MIB, BYTES));
        block_check_pattern(&block, MIB, 1);
        CHECK_EQ(peer_bytes(&duo), has_ipc() && (from == DEVICE || to == DEVICE) ? MIB : 0);

        struct region region = region_map(duo.node.context, block.bytes, MIB);
        region_send(&region, &duo.peer);
        struct remote_region remote = region_recv(duo.ep, &duo.peer);
        bool is_direct = has_ipc() && to == DEVICE;
        if (duo.is_first) {
            CHECK_OK(WAIT(ucp_put_nbx(duo.ep, block.bytes, MIB, remote.base, remote.rkey, NO_PARAM)));
            CHECK_OK(WAIT(ucp_get_nbx(duo.ep, block.bytes, MIB, remote.base, remote.rkey, NO_PARAM)));
        }
        (is_direct ? peer_barrier_idle : peer_barrier)(&duo.peer);
        CHECK_EQ(peer_bytes(&duo), is_direct ? 2 * MIB : 0);
        ucp_rkey_destroy(remote.rkey);
        CHECK_EQ(control->counts.open_now, 0);
        peer_barrier(&duo.peer);
        region_unmap(&region);
        block_free(&block);
    }
    duo_close(&duo);
}

CASE(ipc_cache_is_bounded_and_never_stale)
{
    enum { LIMIT = 3, LENGTH = 300 << 10 };
    require_double();
    setenv("UCX_CUDA_IPC_CACHE_MAX_REGIONS", "3", 1);
    struct duo duo = duo_open(NULL);
    struct block target = block_new(DEVICE, LENGTH), sources[LIMIT + 2];
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        sources[i] = block_of_pattern(DEVICE, LENGTH, i);
        for (int again = 0; again < 2; again++) {
            CHECK_OK(duo_tag(&duo, duo.is_first ? sources[i].bytes : target.bytes, LENGTH, BYTES));
        }
        if (!duo.is_first) {
            block_check_pattern(&target, LENGTH, i);
            CHECK_EQ(control->counts.opens, has_ipc() ? i + 1 : 0);
            CHECK(control->counts.open_now <= LIMIT);
        }
    }
    /* A new allocation in the place of the last. */
    struct block *last = &sources[COUNT_OF(sources) - 1];
    char *address = last->bytes;
    block_free(last);
    *last = block_new(DEVICE, LENGTH);
    CHECK(!duo.is_first || last->bytes == address);
    block_fill(last, 0, 'n', LENGTH);
    CHECK_OK(duo_tag(&duo, duo.is_first ? last->bytes : target.bytes, LENGTH, BYTES));
    block_check(duo.is_first ? last : &target, LENGTH - 2, "nn", 2);
    duo_close(&duo);
}

/* Two of these exceed the default limit, and the last does so alone. Their pages are not touched. */
CASE(messages_leave_few_bytes_open)
{
    require_double();
    struct duo duo = duo_open(NULL);
    for (size_t i = 0; i < 3; i++) {
        struct block block = block_new(DEVICE, duo.is_first ? (3 + i) << 30 : MIB);
        for (int again = 0; again < 2; again++) {
            CHECK_OK(duo_tag(&duo, block.bytes, MIB, BYTES));
        }
        bool opens = has_ipc() && !duo.is_first;
        CHECK_EQ(control->counts.opens, opens ? i + 1 : 0);
        CHECK_EQ(control->counts.open_now, opens);
    }
    duo_close(&duo);
}

CASE(failed_open_is_tried_again)
{
    require_double();
    struct duo duo = duo_open(NULL);
    struct block block = block_new(DEVICE, MIB);
    control->faulty = gpu == &cuda_vendor ? "cuIpcOpen" : "hipIpcOpen";
    CHECK_OK(duo_tag(&duo, block.bytes, MIB, BYTES));
    if (!duo.is_first && has_ipc()) {
        CHECK_EQ(control->counts.faults, 1);
        CHECK_EQ(control->counts.peer_bytes, MIB);
    }
    duo_close(&duo);
}

/* While the transport carries one chunk, the sender's GPU is filling others and the receiver's is
 * emptying others: three copies are under way at once, which begin only as bytes pass. */
CASE(chunk_copies_overlap)
{
    size_t length = 64 * MIB;
    require_double();
    struct duo duo = duo_open(NULL);
    struct block block = block_new(POOL, length);
    enum direction direction = duo.is_first ? TO_HOST : TO_DEVICE;
    struct op op;
    unsigned overlaps = 0;
    size_t started = 0;
    if (duo.is_first) {
        block_fill(&block, 0, 'o', length);
        op_start_send(&op, duo.ep, block.bytes, length, 1);
    } else {
        op_start_recv(&op, duo.node.worker, block.bytes, length, 1);
    }
    for (struct waiter waiter = waiter_start(); !op_done(&op);) {
        if (!ucp_worker_progress(duo.node.worker)) {
            waiter_step(&waiter, false, __FILE__, __LINE__, "the transfer");
        }
        struct double_counts *counts = &control->counts;
        overlaps += counts->pending[direction] >= 2 && counts->bytes[direction] > started;
        started = counts->bytes[direction];
    }
    CHECK_OK(OP_WAIT(&op));
    block_check(&block, length - 2, "oo", 2);
    printf("%s: %u chunks, up to %u at once; progress returned in mid-copy %u times\n",
           duo.is_first ? "to the host" : "to the GPU", control->counts.copies,
           control->counts.most_pending[direction], overlaps);
    CHECK_EQ(started, length);
    CHECK(control->counts.most_pending[direction] >= 3);
    /* A receiver whose sender keeps ahead may take the whole message in one call. */
    CHECK(overlaps > 0 || !duo.is_first);
    duo_close(&duo);
}

/* The double's memory can be registered only with DOUBLE_PEER_MEMORY, and is else staged. */
CASE(adapter_reaches_gpu_memory)
{
    size_t length = 300 * KIB;
    require_double();
    struct duo duo = duo_open(NULL);
    if (!ep_uses(duo.ep, "rc_verbs")) {
        duo_close(&duo);
        skip("it needs LINKS=rc");
    }
    /* The second round's memory is new, at the addresses of the first's. */
    for (int round = 1; round <= 2; round++) {
        struct block block = block_of_pattern(DEVICE, length, duo.is_first ? round : 0);
        struct block other = block_of_pattern(DEVICE, length, 7);
        CHECK_OK(duo_tag(&duo, block.bytes, length, BYTES));
        block_check_pattern(&block, length, round);
        struct region region = region_map(duo.node.context, block.bytes, length);
        region_send(&region, &duo.peer);
        struct remote_region remote = region_recv(duo.ep, &duo.peer);
        if (duo.is_first) {
            CHECK_OK(WAIT(ucp_put_nbx(duo.ep, other.bytes, length, remote.base, remote.rkey, NO_PARAM)));
            CHECK_OK(ep_flush(duo.ep));
            CHECK_OK(WAIT(ucp_get_nbx(duo.ep, block.bytes, length, remote.base, remote.rkey, NO_PARAM)));
        }
        peer_barrier(&duo.peer);
        block_check_pattern(&block, length, 7);
        ucp_rkey_destroy(remote.rkey);
        region_unmap(&region);
        block_free(&other);
        block_free(&block);
    }
    CHECK_EQ(control->counts.copies == 0, getenv("DOUBLE_PEER_MEMORY") != NULL);

    /* A registration of memory whose pages can be replaced would go stale. */
    struct block pool = block_of_pattern(POOL, length, duo.is_first);
    control->counts.copies = 0;
    CHECK_OK(duo_tag(&duo, pool.bytes, length, BYTES));
    block_check_pattern(&pool, length, 1);
    CHECK(control->counts.copies > 0);
    duo_close(&duo);
}

/* A worker that sleeps is not left asleep with a copy that only it can finish. */
CASE(sleeping_workers)
{
    struct duo duo = duo_open(NULL);
    for (enum memory from = HOST; from <= POOL; from++) {
        struct block block = block_of_pattern(duo.is_first ? from : DEVICE, 2 * MIB, duo.is_first);
        struct op op;
        if (duo.is_first) {
            op_start_send(&op, duo.ep, block.bytes, block.length, 1);
        } else {
            op_start_recv(&op, duo.node.worker, block.bytes, block.length, 1);
        }
        while (!op_done(&op)) {
            if (!ucp_worker_progress(duo.node.worker)) {
                ucs_status_t armed = ucp_worker_arm(duo.node.worker);
                struct pollfd event = {.events = POLLIN};
                CHECK_OK(ucp_worker_get_efd(duo.node.worker, &event.fd));
                CHECK(armed != UCS_OK || poll(&event, 1, 1000 * option_long("deadline", 30)) == 1);
            }
        }
        CHECK_OK(OP_WAIT(&op));
        block_check_pattern(&block, block.length, 1);
        block_free(&block);
    }
    duo_close(&duo);
}
