/* OpenSHMEM's puts, gets, atomics, locks and collectives. Its arguments name cases to skip. */
#include <shmem.h>

#include "checked.h"

enum { ROUNDS = 20, ROOM = 2 * MIB };

static const size_t lengths[] = {1, 8, 100, 257, 8193, 65536 + 3, MIB + 5};

/* Open MPI has UCX allocate the symmetric heap, but registers static data where it lies. */
struct symmetric {
    long counter, swapped, guarded, flag, bits, exchanged;
    int counter32;
    long strided[300];
    uint8_t data[ROOM];
};

static struct symmetric *shared;

static void put_and_get(void)
{
    for (size_t i = 0; i < COUNT(lengths); i++) {
        size_t length = lengths[i];
        uint8_t *out = filled(length, rank + i), *in = blank(length);

        shared->data[length] = GUARD;
        shmem_barrier_all();
        shmem_putmem(shared->data, out, length, right);
        memset(out, 0, length);
        shmem_barrier_all();
        VERIFY(shared->data, length, left + i);
        CHECK_EQ(shared->data[length], GUARD);
        shmem_getmem(in, shared->data, length, right);
        CONSUME(in, length, rank + i);
        free(out);
    }
}

static void nonblocking_put_and_get(void)
{
    enum { PIECE = ROOM / 64 };
    uint8_t *out = filled(ROOM, rank), *in = blank(ROOM);

    for (size_t at = 0; at < ROOM; at += PIECE) {
        shmem_putmem_nbi(shared->data + at, out + at, PIECE, right);
    }
    shmem_quiet();
    for (size_t at = 0; at < ROOM; at += PIECE) {
        shmem_getmem_nbi(in + at, shared->data + at, PIECE, right);
    }
    shmem_quiet();
    CONSUME(in, ROOM, rank);
    free(out);
}

static void strided_put(void)
{
    long out[COUNT(shared->strided) / 3];

    for (size_t i = 0; i < COUNT(out); i++) {
        out[i] = i + rank + 1;
    }
    shmem_long_iput(shared->strided, out, 3, 1, COUNT(out), right);
    shmem_barrier_all();
    for (size_t i = 0; i < COUNT(shared->strided); i++) {
        CHECK_EQ(shared->strided[i], i % 3 == 0 ? i / 3 + left + 1 : 0);
    }
}

/* After a fence, a small put cannot overtake a large one. */
static void fence_orders_puts(void)
{
    for (size_t i = 0; i < COUNT(lengths); i++) {
        uint8_t *out = filled(lengths[i], rank + 2 * i + 1);

        shmem_putmem_nbi(shared->data, out, lengths[i], right);
        shmem_fence();
        shmem_long_p(&shared->flag, i + 1, right);
        shmem_long_wait_until(&shared->flag, SHMEM_CMP_EQ, i + 1);
        VERIFY(shared->data, lengths[i], left + 2 * i + 1);
        shmem_barrier_all();
        free(out);
    }
}

static void additions(void)
{
    long last = -1;

    for (int round = 0; round < ROUNDS; round++) {
        long ticket = shmem_long_atomic_fetch_add(&shared->counter, 3, 0);

        CHECK(ticket > last && ticket % 3 == 0, "ticket %ld after %ld", ticket, last);
        last = ticket;
        shmem_int_atomic_inc(&shared->counter32, 0);
    }
    shmem_barrier_all();
    CHECK_EQ(shmem_long_atomic_fetch(&shared->counter, 0), 3 * ranks * ROUNDS);
    CHECK_EQ(shmem_int_g(&shared->counter32, 0), ranks * ROUNDS);
}

static void swaps(void)
{
    long expected = 0;

    for (int won = 0; won < ROUNDS;) {
        long found = shmem_long_atomic_compare_swap(&shared->swapped, expected, expected + 1, 1);

        won += found == expected;
        expected = found + (found == expected);
    }
    CHECK_EQ(shmem_long_atomic_swap(&shared->exchanged, -rank - 1, right), 0);
    shmem_barrier_all();
    CHECK_EQ(shmem_long_g(&shared->swapped, 1), ranks * ROUNDS);
    CHECK_EQ(shared->exchanged, -left - 1);
}

static void bitwise_atomics(void)
{
    unsigned long *bits = (unsigned long *)&shared->bits, mine = 1ul << rank;

    CHECK_EQ(shmem_ulong_atomic_fetch_or(bits, mine, 0) & mine, 0);
    shmem_ulong_atomic_xor(bits, mine << 32, 0);
    shmem_quiet();
    CHECK_EQ(shmem_ulong_atomic_fetch_and(bits, ~mine, 0) & mine, mine);
    shmem_barrier_all();
    CHECK_EQ(shmem_ulong_atomic_fetch(bits, 0), ((1ul << ranks) - 1) << 32);
}

/* A get and a put add up only if the lock excludes the other ranks. */
static void locks(void)
{
    static long lock;

    for (int round = 0; round < ROUNDS; round++) {
        shmem_set_lock(&lock);
        shmem_long_p(&shared->guarded, shmem_long_g(&shared->guarded, 0) + 1, 0);
        shmem_quiet();
        shmem_clear_lock(&lock);
    }
    shmem_barrier_all();
    CHECK_EQ(shmem_long_g(&shared->guarded, 0), ranks * ROUNDS);
}

/* A context has a UCP worker of its own. */
static void private_context(void)
{
    uint8_t *out = filled(MIB, rank + 9);
    shmem_ctx_t context;

    CHECK_EQ(shmem_ctx_create(0, &context), 0);
    shmem_ctx_putmem(context, shared->data, out, MIB, right);
    shmem_ctx_quiet(context);
    shmem_barrier_all();
    VERIFY(shared->data, MIB, left + 9);
    shmem_ctx_destroy(context);
    free(out);
}

/* A pointer to a peer's memory is optional, but one that is given must be good. */
static void direct_pointers(void)
{
    const uint8_t *theirs = shmem_ptr(shared->data, right);

    fill(shared->data, ROOM, rank + 5);
    shmem_barrier_all();
    if (theirs != NULL) {
        VERIFY(theirs, ROOM, right + 5);
    }
}

static void collectives(void)
{
    static long sync[SHMEM_REDUCE_SYNC_SIZE], work[SHMEM_REDUCE_MIN_WRKDATA_SIZE], mine, sum;

    for (size_t i = 0; i < COUNT(sync); i++) {
        sync[i] = SHMEM_SYNC_VALUE;
    }
    mine = rank + 1;
    shmem_barrier_all();
    shmem_long_sum_to_all(&sum, &mine, 1, 0, 0, ranks, work, sync);
    CHECK_EQ(sum, ranks * (ranks + 1) / 2);
    fill(shared->data, MIB, rank);
    shmem_barrier_all();
    shmem_broadcast64(shared->data + MIB, shared->data, MIB / 8, 0, 0, 0, ranks, sync);
    VERIFY(shared->data + (rank == 0 ? 0 : MIB), MIB, 0);
}

static void use_memory(struct symmetric *memory)
{
    static const struct test_case cases[] = {
        CASE(put_and_get),     CASE(nonblocking_put_and_get),
        CASE(strided_put),     CASE(fence_orders_puts),
        CASE(additions),       CASE(swaps),
        CASE(bitwise_atomics), CASE(locks),
        CASE(private_context), CASE(direct_pointers),
        CASE(collectives),
    };

    shared = memset(memory, 0, sizeof(*memory));
    shmem_barrier_all();
    run_cases(cases, COUNT(cases), shmem_barrier_all);
}

static void heap_memory(void)
{
    struct symmetric *memory = shmem_malloc(sizeof(*memory));

    CHECK(memory != NULL, "the symmetric heap is full");
    use_memory(memory);
    shmem_free(memory);
}

static void static_memory(void)
{
    static struct symmetric memory;

    use_memory(&memory);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(heap_memory), CASE(static_memory)};

    shmem_init();
    join_ring(shmem_my_pe(), shmem_n_pes(), argv);
    run_cases(cases, COUNT(cases), shmem_barrier_all);
    report_success();
    shmem_finalize();
    return 0;
}
