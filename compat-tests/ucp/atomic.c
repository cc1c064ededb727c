/* Atomic operations of both widths. */
#include "common.h"

#define FEATURES (UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64)

static uint64_t apply(ucp_atomic_op_t opcode, uint64_t word, uint64_t operand, uint64_t swap)
{
    switch (opcode) {
    case UCP_ATOMIC_OP_ADD:
        return word + operand;
    case UCP_ATOMIC_OP_SWAP:
        return operand;
    case UCP_ATOMIC_OP_CSWAP:
        return word == operand ? swap : word;
    case UCP_ATOMIC_OP_AND:
        return word & operand;
    case UCP_ATOMIC_OP_OR:
        return word | operand;
    default:
        return word ^ operand;
    }
}

/* Random operations on the word at offset 8, compared with a model. Assumes little endian. */
static uint64_t run_against_model(struct window *window, size_t width)
{
    const uint64_t mask = UINT64_MAX >> (64 - 8 * width);
    uint64_t rng = width, word = 0;
    for (int i = 0; i < 400; i++) {
        ucp_atomic_op_t opcode = random_below(&rng, UCP_ATOMIC_OP_LAST);
        bool fetch =
            random_below(&rng, 2) || opcode == UCP_ATOMIC_OP_SWAP || opcode == UCP_ATOMIC_OP_CSWAP;
        uint64_t operand = random_below(&rng, 2) ? word : random_next(&rng) & mask;
        uint64_t swap = random_next(&rng), result = swap, before = word;
        word = apply(opcode, word, operand, swap & mask) & mask;
        if (!origin) {
            continue;
        }
        struct op op;
        note("step %d: opcode %d, width %zu, fetch %d", i, opcode, width, fetch);
        op_start(&op, ucp_atomic_op_nbx(origin->ep, opcode, &operand, 1, window->address + 8,
                                        window->rkey,
                                        with_atomic(op_send(&op), width, fetch ? &result : NULL)));
        if (!fetch) {
            *(volatile uint64_t *)&operand = 0; /* the caller may reuse it at once */
        }
        CHECK_OK(OP_WAIT(&op));
        CHECK_EQ(result, fetch ? (swap & ~mask) | before : swap);
        CHECK_OK(ucp_worker_fence(origin->worker));
    }
    return word;
}

CASE(every_operation, shm, tcp, self)
{
    pair_open(FEATURES);
    FOR_EACH_MEMORY (memory) {
        for (size_t width = 4; width <= 8; width += 4) {
            struct window window = window_open(memory, 24);
            uint64_t expected[3] = {0, run_against_model(&window, width), 0};
            if (origin) {
                CHECK_OK(ep_flush(origin->ep));
            }
            meet();
            CHECK(!target || !memcmp(window.local.base, expected, sizeof(expected)));
            window_close(&window);
        }
    }
    pair_close();
}

/* More operations than the transport holds are posted before the target makes any progress. */
CASE(many_outstanding, shm, tcp)
{
    enum { COUNT = 10000 };
    pair_open(FEATURES);
    FOR_EACH_MEMORY (memory) {
        struct window window = window_open(memory, 8);
        struct op *ops = zeroed(COUNT * sizeof(*ops));
        uint64_t *results = zeroed(COUNT * 8), one = 1;
        bool *seen = zeroed(COUNT);
        for (size_t i = 0; origin && i < COUNT; i++) {
            with_atomic(op_send(&ops[i]), 8, i % 2 ? &results[i] : NULL);
            op_start(&ops[i], ucp_atomic_op_nbx(origin->ep, UCP_ATOMIC_OP_ADD, &one, 1,
                                                window.address, window.rkey, &ops[i].param));
        }
        meet_idle();
        if (origin) {
            CHECK_OK(ep_flush(origin->ep));
        }
        for (size_t i = 0; origin && i < COUNT; i++) {
            if (i % 2) {
                CHECK(results[i] < COUNT && !seen[results[i]]);
                seen[results[i]] = true;
            }
            CHECK_OK(OP_WAIT(&ops[i]));
        }
        meet();
        CHECK(!target || *(uint64_t *)window.local.base == COUNT);
        window_close(&window);
        free(seen);
        free(results);
        free(ops);
    }
    pair_close();
}

enum { REMOTE_ADDS = 20000, BATCH = 50 };

/* Adds until told to stop, or REMOTE_ADDS times over TCP, and reports how often it did. */
static void add_repeatedly(struct peer *parent, void *transports)
{
    bool over_tcp = !strcmp(transports, "tcp");
    setenv("UCX_TLS", transports, 1);
    struct node node = node_open(FEATURES);
    void *address = peer_recv_blob(parent, NULL);
    ucp_ep_h ep = ep_open(node.worker, address, NULL);
    struct remote_region word = region_recv(ep, parent);
    uint64_t adds = 0, one = 1, results[BATCH];
    for (; over_tcp ? adds < REMOTE_ADDS : !peer_readable(parent); adds += BATCH) {
        struct op ops[BATCH];
        for (int i = 0; i < BATCH; i++) {
            op_start(&ops[i],
                     ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, word.base, word.rkey,
                                       with_atomic(op_send(&ops[i]), 8, &results[i])));
        }
        for (int i = 0; i < BATCH; i++) {
            CHECK_OK(OP_WAIT(&ops[i]));
        }
    }
    CHECK_EQ(ep_uses(ep, "tcp"), over_tcp);
    ucp_rkey_destroy(word.rkey);
    CHECK_OK(ep_close(ep, 0));
    peer_send(parent, &adds, sizeof(adds));
    node_close(&node);
    free(address);
}

/* A local peer adds with its CPU while the owner adds on behalf of a TCP peer. Options: local=TLS,
 * and own=1 for a word on the heap. */
CASE(local_and_tcp_peers_share_a_word)
{
    struct peer peers[] = {peer_spawn(add_repeatedly, (void *)option("local", "sm")),
                           peer_spawn(add_repeatedly, "tcp")};
    struct node node = node_open(FEATURES);
    void *own = option_long("own", 0) ? zeroed(8) : NULL;
    struct region region = region_map(node.context, own, 8);
    size_t length;
    void *address = worker_address(node.worker, &length);
    uint64_t *word = memset(region.base, 0, 8), local_adds, remote_adds;
    for (int i = 0; i < 2; i++) {
        peer_send_blob(&peers[i], address, length);
        region_send(&region, &peers[i]);
        WAIT_UNTIL(__atomic_load_n(word, __ATOMIC_RELAXED) > 0);
    }
    peer_recv(&peers[1], &remote_adds, sizeof(remote_adds));
    peer_send(&peers[0], "", 1);
    peer_recv(&peers[0], &local_adds, sizeof(local_adds));
    CHECK_EQ(*word, local_adds + remote_adds);
    peer_join_all();
    region_unmap(&region);
    node_close(&node);
    free(own);
    free(address);
}
