/* Every kind of synchronisation and operation, on each kind of window. */
#include "job.h"

enum { ROUNDS = 20, SUMS = 3000 };

/* What each rank exposes. */
struct exposed {
    int64_t counter, swapped, guarded;
    int32_t counter32;
    double sums[SUMS];
    uint8_t data[2 * MIB];
};

static MPI_Win window;
static struct exposed *local;
/* Per rank: zero, or for a dynamic window the address of its memory. */
static MPI_Aint *bases;

/* The displacement of a field of `peer`. */
#define AT(peer, field) bases[peer] + offsetof(struct exposed, field)

static void put(const void *data, int length)
{
    MPI_Put(data, length, MPI_BYTE, right, AT(right, data), length, MPI_BYTE, window);
}

static void get(void *data, int length)
{
    MPI_Get(data, length, MPI_BYTE, right, AT(right, data), length, MPI_BYTE, window);
}

/* Waits for every rank's passive-target operations, and makes their results visible. */
static void settle(void)
{
    barrier();
    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, window);
    MPI_Win_sync(window);
    MPI_Win_unlock(rank, window);
}

static void fences(void)
{
    FOR_EACH_LENGTH(length) {
        uint8_t *out = filled(length, rank + length), *in = blank(length);

        local->data[length] = GUARD;
        MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
        put(out, length);
        MPI_Win_fence(0, window);
        VERIFY(local->data, length, left + length);
        CHECK_EQ(local->data[length], GUARD);
        get(in, length);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        CONSUME(in, length, rank + length);
        free(out);
    }
}

static void post_start_complete_wait(void)
{
    MPI_Group world, origin, target;

    MPI_Comm_group(WORLD, &world);
    MPI_Group_incl(world, 1, &left, &origin);
    MPI_Group_incl(world, 1, &right, &target);
    FOR_EACH_LENGTH(length) {
        uint8_t *out = filled(length, rank + 1);

        MPI_Win_post(origin, 0, window);
        MPI_Win_start(target, 0, window);
        put(out, length);
        MPI_Win_complete(window);
        MPI_Win_wait(window);
        VERIFY(local->data, length, left + 1);
        free(out);
    }
    MPI_Group_free(&origin);
    MPI_Group_free(&target);
    MPI_Group_free(&world);
}

static void flushes(void)
{
    MPI_Win_lock_all(0, window);
    FOR_EACH_LENGTH(length) {
        uint8_t *out = filled(length, rank + 2);

        put(out, length);
        MPI_Win_flush_local(right, window);
        memset(out, 0, length);
        MPI_Win_flush_all(window);
        barrier();
        MPI_Win_sync(window);
        VERIFY(local->data, length, left + 2);
        barrier();
        free(out);
    }
    MPI_Win_unlock_all(window);
}

static void requests(void)
{
    MPI_Win_lock(MPI_LOCK_SHARED, right, 0, window);
    FOR_EACH_LENGTH(length) {
        uint8_t *out = filled(length, rank + 3), *in = blank(length);
        MPI_Request request;

        MPI_Rput(out, length, MPI_BYTE, right, AT(right, data), length, MPI_BYTE, window, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        memset(out, 0, length);
        MPI_Win_flush(right, window);
        MPI_Rget(in, length, MPI_BYTE, right, AT(right, data), length, MPI_BYTE, window, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CONSUME(in, length, rank + 3);
        free(out);
    }
    MPI_Win_unlock(right, window);
}

static void strided_put_and_get(void)
{
    enum { BLOCKS = 200, BLOCK = 24, STRIDE = 40 };
    uint8_t *out = filled(BLOCKS * BLOCK, rank), *in = blank(BLOCKS * BLOCK);
    MPI_Datatype type;

    MPI_Type_vector(BLOCKS, BLOCK, STRIDE, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    memset(local->data, GUARD, BLOCKS * STRIDE);
    MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    MPI_Put(out, BLOCKS * BLOCK, MPI_BYTE, right, AT(right, data), 1, type, window);
    MPI_Win_fence(0, window);
    MPI_Get(in, BLOCKS * BLOCK, MPI_BYTE, right, AT(right, data), 1, type, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    for (int i = 0; i < BLOCKS * STRIDE; i++) {
        int within = i % STRIDE, packed = i / STRIDE * BLOCK + within;

        CHECK_EQ(local->data[i], within < BLOCK ? pattern(left, packed) : GUARD);
    }
    CONSUME(in, BLOCKS * BLOCK, rank);
    MPI_Type_free(&type);
    free(out);
}

/* A get and a put add up only if the lock excludes the other ranks. */
static void exclusive_locks(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        int64_t value;

        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Get(&value, 1, MPI_INT64_T, 0, AT(0, guarded), 1, MPI_INT64_T, window);
        MPI_Win_flush(0, window);
        value++;
        MPI_Put(&value, 1, MPI_INT64_T, 0, AT(0, guarded), 1, MPI_INT64_T, window);
        MPI_Win_unlock(0, window);
    }
    settle();
    CHECK_EQ(local->guarded, rank == 0 ? ranks * ROUNDS : 0);
}

static void accumulates(void)
{
    static double mine[SUMS], fetched[SUMS];

    for (int i = 0; i < SUMS; i++) {
        mine[i] = i + rank;
    }
    MPI_Win_fence(MPI_MODE_NOPRECEDE, window);
    for (int peer = 0; peer < ranks; peer++) {
        MPI_Accumulate(mine, SUMS, MPI_DOUBLE, peer, AT(peer, sums), SUMS, MPI_DOUBLE, MPI_SUM,
                       window);
    }
    MPI_Win_fence(0, window);
    MPI_Get_accumulate(mine, SUMS, MPI_DOUBLE, fetched, SUMS, MPI_DOUBLE, right, AT(right, sums),
                       SUMS, MPI_DOUBLE, MPI_REPLACE, window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
    for (int i = 0; i < SUMS; i++) {
        CHECK_EQ(fetched[i], i * ranks + ranks * (ranks - 1) / 2);
        CHECK_EQ(local->sums[i], i + left);
    }
}

/* The tickets that all ranks draw are 0 to total - 1. */
static void fetch_and_add(void)
{
    const int64_t one = 1, total = ranks * ROUNDS;
    const int32_t one32 = 1;
    int64_t drawn[2] = {0, 0};

    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    for (int round = 0; round < ROUNDS; round++) {
        int64_t ticket;
        int32_t ticket32;

        MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, AT(0, counter), MPI_SUM, window);
        MPI_Fetch_and_op(&one32, &ticket32, MPI_INT32_T, 0, AT(0, counter32), MPI_SUM, window);
        MPI_Win_flush(0, window);
        drawn[0] += ticket;
        drawn[1] += ticket32;
    }
    MPI_Win_unlock(0, window);
    MPI_Allreduce(MPI_IN_PLACE, drawn, 2, MPI_INT64_T, MPI_SUM, WORLD);
    CHECK_EQ(drawn[0], total * (total - 1) / 2);
    CHECK_EQ(drawn[1], total * (total - 1) / 2);
    settle();
    CHECK_EQ(local->counter, rank == 0 ? total : 0);
    CHECK_EQ(local->counter32, rank == 0 ? total : 0);
}

static void compare_and_swap(void)
{
    int64_t expected = 0;

    MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
    for (int won = 0; won < ROUNDS;) {
        int64_t next = expected + 1, found;

        MPI_Compare_and_swap(&next, &expected, &found, MPI_INT64_T, 1, AT(1, swapped), window);
        MPI_Win_flush(1, window);
        won += found == expected;
        expected = found == expected ? next : found;
    }
    MPI_Win_unlock(1, window);
    settle();
    CHECK_EQ(local->swapped, rank == 1 ? ranks * ROUNDS : 0);
}

static void use_window(MPI_Aint base)
{
    static const struct test_case cases[] = {
        CASE(fences),
        CASE(post_start_complete_wait),
        CASE(flushes),
        CASE(requests),
        CASE(strided_put_and_get),
        CASE(exclusive_locks),
        CASE(accumulates),
        CASE(fetch_and_add),
        CASE(compare_and_swap),
    };

    memset(local, 0, sizeof(*local));
    bases = malloc(ranks * sizeof(*bases));
    MPI_Allgather(&base, 1, MPI_AINT, bases, 1, MPI_AINT, WORLD);
    run_cases(cases, COUNT(cases), barrier);
    free(bases);
}

static void created_window(void)
{
    local = malloc(sizeof(*local));
    MPI_Win_create(local, sizeof(*local), 1, MPI_INFO_NULL, WORLD, &window);
    use_window(0);
    MPI_Win_free(&window);
    free(local);
}

static void allocated_window(void)
{
    MPI_Win_allocate(sizeof(*local), 1, MPI_INFO_NULL, WORLD, &local, &window);
    use_window(0);
    MPI_Win_free(&window);
}

static void dynamic_window(void)
{
    MPI_Aint base;

    local = malloc(sizeof(*local));
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, local, sizeof(*local));
    MPI_Get_address(local, &base);
    use_window(base);
    MPI_Win_detach(window, local);
    MPI_Win_free(&window);
    free(local);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(created_window),
        CASE(allocated_window),
        CASE(dynamic_window),
    };

    return run_job(argv, MPI_THREAD_SINGLE, cases, COUNT(cases));
}
