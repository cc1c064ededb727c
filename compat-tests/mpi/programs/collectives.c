/* Collectives, at lengths for which the MPIs choose different algorithms. */
#include "job.h"

static const int counts[] = {1, 300, 70001};

#define FOR_EACH_COUNT(count) \
    for (int i_ = 0, count; i_ < (int)COUNT(counts) && (count = counts[i_], 1); i_++)

/* Element i of rank r is i + r. */
static long *contribution(int count)
{
    long *values = malloc(count * sizeof(long));

    for (int i = 0; i < count; i++) {
        values[i] = i + rank;
    }
    return values;
}

/* Checks the sums over ranks 0 to `members` - 1 of the elements from `first` on. */
static void check_sums(const long *sums, int count, long first, int members)
{
    for (int i = 0; i < count; i++) {
        CHECK_EQ(sums[i], (first + i) * members + members * (members - 1) / 2);
    }
}

static void broadcast(void)
{
    FOR_EACH_LENGTH(length) {
        int root = length % ranks;
        uint8_t *data = rank == root ? filled(length, root) : blank(length);

        MPI_Bcast(data, length, MPI_BYTE, root, WORLD);
        CONSUME(data, length, root);
    }
}

static void reductions(void)
{
    FOR_EACH_COUNT(count) {
        long *mine = contribution(count), *sums = calloc(count, sizeof(long));

        MPI_Reduce(mine, sums, count, MPI_LONG, MPI_SUM, ranks - 1, WORLD);
        if (rank == ranks - 1) {
            check_sums(sums, count, 0, ranks);
        }
        MPI_Scan(mine, sums, count, MPI_LONG, MPI_SUM, WORLD);
        check_sums(sums, count, 0, rank + 1);
        MPI_Allreduce(MPI_IN_PLACE, mine, count, MPI_LONG, MPI_SUM, WORLD);
        check_sums(mine, count, 0, ranks);
        free(mine);

        mine = contribution(count * ranks);
        MPI_Reduce_scatter_block(mine, sums, count, MPI_LONG, MPI_SUM, WORLD);
        check_sums(sums, count, (long)count * rank, ranks);
        free(mine);
        free(sums);
    }
}

static void gather_and_scatter(void)
{
    FOR_EACH_LENGTH(length) {
        uint8_t *mine = filled(length, rank), *all = blank(length * ranks), *back = blank(length);

        MPI_Gather(mine, length, MPI_BYTE, all, length, MPI_BYTE, 1, WORLD);
        MPI_Scatter(all, length, MPI_BYTE, back, length, MPI_BYTE, 1, WORLD);
        CONSUME(back, length, rank);
        MPI_Allgather(mine, length, MPI_BYTE, all, length, MPI_BYTE, WORLD);
        for (int peer = 0; peer < ranks; peer++) {
            VERIFY(all + peer * length, length, peer);
        }
        free(mine);
        free(all);
    }
}

static void all_to_all(void)
{
    FOR_EACH_LENGTH(length) {
        uint8_t *out = blank(length * ranks), *in = blank(length * ranks);

        for (int peer = 0; peer < ranks; peer++) {
            fill(out + peer * length, length, rank * ranks + peer);
        }
        MPI_Alltoall(out, length, MPI_BYTE, in, length, MPI_BYTE, WORLD);
        for (int peer = 0; peer < ranks; peer++) {
            VERIFY(in + peer * length, length, peer * ranks + rank);
        }
        free(out);
        free(in);
    }
}

static void uneven_all_to_all(void)
{
    enum { SLOT = 2 * MIB };
    int out_lengths[ranks], in_lengths[ranks], offsets[ranks];
    uint8_t *out = blank(SLOT * ranks), *in = blank(SLOT * ranks);

    for (int peer = 0; peer < ranks; peer++) {
        out_lengths[peer] = lengths[(8 * rank + 5 * peer) % COUNT(lengths)];
        in_lengths[peer] = lengths[(8 * peer + 5 * rank) % COUNT(lengths)];
        offsets[peer] = peer * SLOT;
        fill(out + offsets[peer], out_lengths[peer], rank * ranks + peer);
    }
    MPI_Alltoallv(out, out_lengths, offsets, MPI_BYTE, in, in_lengths, offsets, MPI_BYTE, WORLD);
    for (int peer = 0; peer < ranks; peer++) {
        VERIFY(in + offsets[peer], in_lengths[peer], peer * ranks + rank);
        CHECK_EQ(in[offsets[peer] + in_lengths[peer]], GUARD);
    }
    free(out);
    free(in);
}

static void overlapping_collectives(void)
{
    FOR_EACH_COUNT(count) {
        long *mine = contribution(count), *sums = calloc(count, sizeof(long));
        uint8_t *data = rank == 0 ? filled(count, 0) : blank(count);
        MPI_Request requests[3];
        MPI_Status statuses[3];

        MPI_Iallreduce(mine, sums, count, MPI_LONG, MPI_SUM, WORLD, &requests[0]);
        MPI_Ibarrier(WORLD, &requests[1]);
        MPI_Ibcast(data, count, MPI_BYTE, 0, WORLD, &requests[2]);
        MPI_Waitall(3, requests, statuses);
        check_sums(sums, count, 0, ranks);
        CONSUME(data, count, 0);
        free(mine);
        free(sums);
    }
}

/* Even and odd ranks reduce among themselves, then each over the others. */
static void split_communicators(void)
{
    int sums[2] = {0, 0}, parity = rank % 2, sum;
    MPI_Comm half, bridge;

    for (int peer = 0; peer < ranks; peer++) {
        sums[peer % 2] += peer;
    }
    MPI_Comm_split(WORLD, parity, rank, &half);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, half);
    CHECK_EQ(sum, sums[parity]);
    MPI_Intercomm_create(half, 0, WORLD, !parity, 0, &bridge);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, bridge);
    CHECK_EQ(sum, sums[!parity]);
    MPI_Comm_free(&bridge);
    MPI_Comm_free(&half);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(broadcast),           CASE(reductions),        CASE(gather_and_scatter),
        CASE(all_to_all),          CASE(uneven_all_to_all), CASE(overlapping_collectives),
        CASE(split_communicators),
    };

    return run_job(argv, MPI_THREAD_SINGLE, cases, COUNT(cases));
}
