/* The frame of a checked MPI program. Its arguments name cases to skip. */
#ifndef MPI_JOB_H
#define MPI_JOB_H

#include <mpi.h>
#include <stddef.h>

#include "checked.h"

#define WORLD MPI_COMM_WORLD

/* Lengths on both sides of the usual protocol thresholds. */
static const int lengths[] = {0, 1, 8, 100, 257, 2048, 8193, 65536 + 3, MIB + 5};

#define FOR_EACH_LENGTH(length) \
    for (int i_ = 0, length; i_ < (int)COUNT(lengths) && (length = lengths[i_], 1); i_++)

static inline void barrier(void)
{
    MPI_Barrier(WORLD);
}

static inline void check_status(const MPI_Status *status, int source, int tag, int length)
{
    int count;

    MPI_Get_count(status, MPI_BYTE, &count);
    CHECK_EQ(status->MPI_SOURCE, source);
    CHECK_EQ(status->MPI_TAG, tag);
    CHECK_EQ(count, length);
}

static inline int run_job(char **argv, int threading, const struct test_case *cases, size_t count)
{
    int provided, my_rank, size;

    MPI_Init_thread(NULL, NULL, threading, &provided);
    MPI_Comm_rank(WORLD, &my_rank);
    MPI_Comm_size(WORLD, &size);
    join_ring(my_rank, size, argv);
    CHECK(provided >= threading, "thread level %d", provided);
    run_cases(cases, count, barrier);
    report_success();
    return MPI_Finalize();
}

#endif
