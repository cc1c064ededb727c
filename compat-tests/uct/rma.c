/* Put, get and atomics. */

#include "rig.h"

enum style { SHORT, BCOPY, ZCOPY, STYLES };

static const size_t LONGEST = 3 * MIB;

static size_t put_limit(enum style style)
{
    uint64_t flags[] = {UCT_IFACE_FLAG_PUT_SHORT, UCT_IFACE_FLAG_PUT_BCOPY,
                        UCT_IFACE_FLAG_PUT_ZCOPY};
    typeof(origin->attr.cap.put) cap = origin->attr.cap.put;
    return has(flags[style]) ? (size_t[]){cap.max_short, cap.max_bcopy, cap.max_zcopy}[style] : 0;
}

static size_t get_limit(enum style style)
{
    uint64_t flags[] = {UCT_IFACE_FLAG_GET_SHORT, UCT_IFACE_FLAG_GET_BCOPY,
                        UCT_IFACE_FLAG_GET_ZCOPY};
    typeof(origin->attr.cap.get) cap = origin->attr.cap.get;
    return has(flags[style]) ? (size_t[]){cap.max_short, cap.max_bcopy, cap.max_zcopy}[style] : 0;
}

static void put(enum style style, void *data, size_t size, uint64_t address, uct_rkey_t key)
{
    uct_iov_t iov[5];
    size_t count = MIN(1 + size % COUNT_OF(iov), origin->attr.cap.put.max_iov);
    if (style == SHORT) {
        CHECK_OK(RETRY(uct_ep_put_short(origin->ep, data, size, address, key)));
    } else if (style == BCOPY) {
        struct bytes bytes = {data, size};
        CHECK_EQ(RETRY(uct_ep_put_bcopy(origin->ep, pack_bytes, &bytes, address, key)), size);
    } else {
        iov_split(iov, count, data, size);
        CHECK_OK(COMPLETE(uct_ep_put_zcopy(origin->ep, iov, count, address, key, COMP)));
    }
}

static void get(enum style style, void *data, size_t size, uint64_t address, uct_rkey_t key)
{
    uct_iov_t iov[5];
    size_t count = MIN(1 + size % COUNT_OF(iov), origin->attr.cap.get.max_iov);
    uct_ep_h ep = origin->ep;
    if (style == SHORT) {
        CHECK_OK(RETRY(uct_ep_get_short(ep, data, size, address, key)));
    } else if (style == BCOPY) {
        CHECK_OK(COMPLETE(uct_ep_get_bcopy(ep, unpack_bytes, data, size, address, key, COMP)));
    } else {
        iov_split(iov, count, data, size);
        CHECK_OK(COMPLETE(uct_ep_get_zcopy(ep, iov, count, address, key, COMP)));
    }
}

/* Each access is at offset 1, and must leave its neighbours alone. */
static void check_puts_and_gets(struct area *area)
{
    char *remote = area->memory.address, *local = zeroed(LONGEST + 1);
    size_t tried = 0;
    for (enum style style = 0; style < STYLES; style++) {
        FOR_EACH_SIZE (size, 1, MIN(LONGEST, put_limit(style))) {
            remote[size + 1] = 0;
            pattern_fill(local, size, ++tried);
            put(style, local, size, AREA_AT(*area, 1));
            memset(local, 0, size);
            flush(origin);
            CHECK_PATTERN(remote + 1, size, tried);
            CHECK(remote[0] == 0 && remote[size + 1] == 0);
        }
        FOR_EACH_SIZE (size, 1, MIN(LONGEST, get_limit(style))) {
            local[size] = 0;
            pattern_fill(remote + 1, size + 1, ++tried);
            get(style, local, size, AREA_AT(*area, 1));
            CHECK_PATTERN(local, size, tried);
            CHECK_EQ(local[size], 0);
        }
    }
    CHECK(tried > 0);
    free(local);
}

CASE(allocated_memory, self, posix, sysv, cma, tcp)
{
    struct area area;
    rig_open(NULL);
    area_open(&area, LONGEST + 2);
    check_puts_and_gets(&area);
    area_close(&area);
    rig_close();
}

CASE(a_network_carries_accesses_within_a_process_too, tcp, rucx_only)
{
    struct area area;
    struct completion completion = completion_for(1);
    char copy[8] = {0};
    rig_open(NULL);
    area_open(&area, 8);
    pattern_fill(area.memory.address, 8, 1);
    CHECK_STATUS(RETRY(uct_ep_get_bcopy(origin->ep, unpack_bytes, copy, 8, AREA_AT(area, 0),
                                        &completion.base)),
                 UCS_INPROGRESS);
    CHECK_OK(completion_wait(&completion, UCS_INPROGRESS));
    CHECK_PATTERN(copy, 8, 1);
    area_close(&area);
    rig_close();
}

static void area_register(struct area *area, size_t length)
{
    *area = (struct area){.memory.address = zeroed(length)};
    if (target->md_attr.cap.flags & UCT_MD_FLAG_NEED_RKEY) {
        CHECK_OK(uct_md_mem_reg(target->md, area->memory.address, length, UCT_MD_MEM_ACCESS_ALL,
                                &area->memory.memh));
        CHECK_OK(uct_md_mkey_pack(target->md, area->memory.memh, area->packed));
    }
}

CASE(registered_memory, self, cma, tcp)
{
    struct area area;
    rig_open(NULL);
    area_register(&area, LONGEST + 2);
    area_unpack(&area, origin);
    check_puts_and_gets(&area);
    if (target->md_attr.cap.flags & UCT_MD_FLAG_NEED_RKEY) {
        CHECK_OK(uct_rkey_release(origin->component, &area.key));
        CHECK_OK(uct_md_mem_dereg(target->md, area.memory.memh));
    }
    free(area.memory.address);
    rig_close();
}

static uint64_t outcome(uct_atomic_op_t op, uint64_t word, uint64_t value)
{
    return (uint64_t[]){word + value, word & value, word | value, word ^ value, value}[op];
}

#define CHECK_ATOMICS(bits)                                                                        \
    do {                                                                                           \
        volatile uint##bits##_t *word = area.memory.address;                                     \
        typeof(origin->attr.cap.atomic##bits) cap = origin->attr.cap.atomic##bits;                 \
        CHECK(cap.op_flags && cap.fop_flags);                                                      \
        for (uct_atomic_op_t op = 0; op < UCT_ATOMIC_OP_LAST; op++) {                              \
            uint##bits##_t old = random_next(&seed), value = random_next(&seed), fetched = 0;      \
            note("operation %d on %d bits", op, bits);                                             \
            word[0] = word[1] = old;                                                               \
            if (cap.op_flags & UCS_BIT(op)) {                                                      \
                CHECK_OK(RETRY(uct_ep_atomic##bits##_post(ep, op, value, AREA_AT(area, 0))));  \
                flush(origin);                                                                     \
                CHECK_EQ(word[0], (uint##bits##_t)outcome(op, old, value));                        \
                word[0] = old;                                                                     \
            }                                                                                      \
            if (cap.fop_flags & UCS_BIT(op) && op != UCT_ATOMIC_OP_CSWAP) {                        \
                CHECK_OK(COMPLETE(uct_ep_atomic##bits##_fetch(ep, op, value, &fetched,             \
                                                              AREA_AT(area, 0), COMP)));       \
                CHECK(fetched == old && word[0] == (uint##bits##_t)outcome(op, old, value));       \
            } else if (cap.fop_flags & UCS_BIT(op)) {                                              \
                for (int miss = 1; miss >= 0; miss--) {                                            \
                    CHECK_OK(COMPLETE(uct_ep_atomic_cswap##bits(                                   \
                        ep, old + miss, value, AREA_AT(area, 0), &fetched, COMP)));            \
                    CHECK(fetched == old && word[0] == (miss ? old : value));                      \
                }                                                                                  \
            }                                                                                      \
            CHECK_EQ(word[1], old);                                                                \
        }                                                                                          \
    } while (0)

CASE(atomics, self, posix, sysv, tcp)
{
    struct area area;
    uint64_t seed = 1;
    rig_open(NULL);
    need_any(UCT_IFACE_FLAG_ATOMIC_CPU | UCT_IFACE_FLAG_ATOMIC_DEVICE);
    uct_ep_h ep = origin->ep;
    area_open(&area, 16);
    CHECK_ATOMICS(32);
    CHECK_ATOMICS(64);
    area_close(&area);
    rig_close();
}

CASE(one_completion_counts_many_and_a_fence_orders_them, self, cma, tcp)
{
    enum { PUTS = 50, SIZE = 100000 };
    struct area area;
    struct completion completion = completion_for(1);
    uct_iov_t iov[PUTS];
    rig_open(NULL);
    need_any(UCT_IFACE_FLAG_PUT_ZCOPY);
    area_open(&area, SIZE);
    for (int i = 0; i < PUTS; i++) {
        iov_split(&iov[i], 1, pattern_new(SIZE, i), SIZE);
        ucs_status_t status =
            RETRY(uct_ep_put_zcopy(origin->ep, &iov[i], 1, AREA_AT(area, 0), &completion.base));
        CHECK(!UCS_STATUS_IS_ERR(status));
        completion.base.count += status == UCS_INPROGRESS;
        CHECK_OK(i % 2 ? uct_ep_fence(origin->ep, 0) : uct_iface_fence(origin->iface, 0));
    }
    flush(origin);
    CHECK(completion.base.count == 1 && completion.calls == 0);
    CHECK_OK(completion.base.status);
    CHECK_PATTERN(area.memory.address, SIZE, PUTS - 1);
    for (int i = 0; i < PUTS; i++) {
        free(iov[i].buffer);
    }
    area_close(&area);
    rig_close();
}

static void serve_without_progress(struct peer *parent, void *argument)
{
    struct side side;
    struct area area;
    side_open(target = &side, NULL);
    if (side.md_attr.cap.flags & UCT_MD_FLAG_REG) {
        area_register(&area, MIB);
    } else {
        area_allocate(&area, &side, MIB, UCT_MD_MEM_ACCESS_ALL);
    }
    struct address address = side_address(&side);
    peer_send(parent, &address, sizeof(address));
    peer_send(parent, &area, sizeof(area));
    peer_barrier_idle(parent);
    CHECK_PATTERN((char *)area.memory.address + 8, MIB - 8, 3);
    peer_barrier_idle(parent);
}

CASE(the_target_need_not_progress, posix, sysv, cma)
{
    struct peer child = peer_spawn(serve_without_progress, NULL);
    struct side side;
    struct address address;
    struct area area;
    side_open(origin = &side, NULL);
    peer_recv_idle(&child, &address, sizeof(address));
    peer_recv_idle(&child, &area, sizeof(area));
    side.ep = side_connect(&side, &address);
    area_unpack(&area, &side);

    enum style style = has(UCT_IFACE_FLAG_PUT_ZCOPY) ? ZCOPY : BCOPY;
    char *data = pattern_new(MIB - 8, 3), *copy = zeroed(MIB);
    put(style, data, MIB - 8, AREA_AT(area, 8));
    flush(&side);
    get(style, copy, MIB - 8, AREA_AT(area, 8));
    CHECK_PATTERN(copy, MIB - 8, 3);
    for (uint64_t i = 0, fetched; i < 10 && has(UCT_IFACE_FLAG_ATOMIC_CPU); i++) {
        CHECK_OK(COMPLETE(uct_ep_atomic64_fetch(side.ep, UCT_ATOMIC_OP_ADD, 1, &fetched,
                                                AREA_AT(area, 0), COMP)));
        CHECK_EQ(fetched, i);
    }
    peer_barrier_idle(&child);
    peer_barrier_idle(&child);
    side_close(&side);
    free(data);
    free(copy);
}

static ucs_status_t note_failure(void *failure, uct_ep_h ep, ucs_status_t status)
{
    CHECK(ep == origin->ep && *(ucs_status_t *)failure == UCS_OK);
    *(ucs_status_t *)failure = status;
    return UCS_OK;
}

static void serve(struct peer *parent, void *argument)
{
    struct side side;
    side_open(&side, NULL);
    struct address address = side_address(&side);
    peer_send(parent, &address, sizeof(address));
    DRIVE_UNTIL(false);
}

CASE(a_dead_peer_is_reported, posix, sysv, cma, tcp)
{
    struct peer child = peer_spawn(serve, NULL);
    struct side side;
    struct address address;
    ucs_status_t failure = UCS_OK;
    side_open(origin = &side,
              &(uct_iface_params_t){.field_mask = UCT_IFACE_PARAM_FIELD_ERR_HANDLER |
                                                  UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG,
                                    .err_handler = note_failure,
                                    .err_handler_arg = &failure});
    CHECK(has(UCT_IFACE_FLAG_EP_CHECK));
    peer_recv_idle(&child, &address, sizeof(address));
    side.ep = side_connect(&side, &address);
    CHECK(RETRY(uct_ep_check(side.ep, 0, NULL)) >= UCS_OK);
    flush(&side);
    CHECK_OK(failure);
    peer_kill(&child);
    DRIVE_UNTIL(failure != UCS_OK || (uct_ep_check(side.ep, 0, NULL), false));
    CHECK(failure == UCS_ERR_CONNECTION_RESET || failure == UCS_ERR_ENDPOINT_TIMEOUT);
    side_close(&side);
}

CASE(a_check_waits_for_the_connection, tcp, rucx_only)
{
    struct side gone;
    rig_open(NULL);
    CHECK_OK(COMPLETE(uct_ep_check(origin->ep, 0, COMP)));
    side_open(&gone, NULL);
    struct address address = side_address(&gone);
    side_close(&gone);
    uct_ep_h ep = side_connect(origin, &address);
    CHECK(UCS_STATUS_IS_ERR(COMPLETE(uct_ep_check(ep, 0, COMP))));
    uct_ep_destroy(ep);
    rig_close();
}
