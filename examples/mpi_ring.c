/*
 * An ordinary MPI program, which knows nothing of UCX: each rank passes a block to the next
 * until every block is home again.
 *
 *     mpicc -O2 mpi_ring.c -o mpi_ring
 *     rucx run -- mpirun -n 2 ./mpi_ring
 */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { WORDS = 1 << 18 };

static unsigned block[WORDS], incoming[WORDS];

static unsigned word(int owner, int index)
{
    return (unsigned)owner * WORDS + index;
}

int main(int argc, char **argv)
{
    int rank, ranks, damaged = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    for (int i = 0; i < WORDS; i++) {
        block[i] = word(rank, i);
    }
    for (int hops = 1; hops <= ranks; hops++) {
        MPI_Sendrecv(block, WORDS, MPI_UNSIGNED, (rank + 1) % ranks, 0,
                     incoming, WORDS, MPI_UNSIGNED, (rank + ranks - 1) % ranks, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < WORDS; i++) {
            damaged += incoming[i] != word((rank + ranks - hops) % ranks, i);
            block[i] = incoming[i];
        }
    }

    MPI_Allreduce(MPI_IN_PLACE, &damaged, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) {
        printf("%d ranks passed %zu KiB each around a ring: %d words damaged\n", ranks,
               sizeof(block) / 1024, damaged);
    }
    MPI_Finalize();
    return damaged ? EXIT_FAILURE : EXIT_SUCCESS;
}
