/* Several threads of each rank communicate at once. */
#include <pthread.h>

#include "job.h"

enum { THREADS = 4, ROUNDS = 3 };

static MPI_Comm communicators[THREADS];

static void in_threads(void *(*body)(void *))
{
    pthread_t threads[THREADS];

    for (intptr_t i = 0; i < THREADS; i++) {
        CHECK_EQ(pthread_create(&threads[i], NULL, body, (void *)i), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
}

static void *exchange(void *argument)
{
    int tag = (intptr_t)argument;

    for (int round = 0; round < ROUNDS; round++) {
        FOR_EACH_LENGTH(length) {
            uint8_t *out = filled(length, rank * THREADS + tag), *in = blank(length);
            MPI_Status status;

            MPI_Sendrecv(out, length, MPI_BYTE, right, tag, in, length, MPI_BYTE, left, tag, WORLD,
                         &status);
            check_status(&status, left, tag, length);
            CONSUME(in, length, left * THREADS + tag);
            free(out);
        }
    }
    return NULL;
}

static void a_tag_per_thread(void)
{
    in_threads(exchange);
}

static _Atomic int deliveries[THREADS];

static void *compete(void *argument)
{
    int tag = (intptr_t)argument;

    FOR_EACH_LENGTH(length) {
        uint8_t *out = filled(length, tag), *in;
        MPI_Request request;
        MPI_Message message;
        MPI_Status status;
        int count;

        MPI_Isend(out, length, MPI_BYTE, right, tag, WORLD, &request);
        MPI_Mprobe(left, MPI_ANY_TAG, WORLD, &message, &status);
        MPI_Get_count(&status, MPI_BYTE, &count);
        in = blank(count);
        MPI_Mrecv(in, count, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        CONSUME(in, count, status.MPI_TAG);
        deliveries[status.MPI_TAG]++;
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        free(out);
    }
    return NULL;
}

/* Each message goes to exactly one of the threads that probe for it. */
static void competing_probes(void)
{
    in_threads(compete);
    for (int tag = 0; tag < THREADS; tag++) {
        CHECK_EQ(deliveries[tag], COUNT(lengths));
    }
}

static void *reduce(void *argument)
{
    int thread = (intptr_t)argument;

    for (int round = 0; round < 5 * ROUNDS; round++) {
        int mine = rank + thread * round, sum;

        MPI_Allreduce(&mine, &sum, 1, MPI_INT, MPI_SUM, communicators[thread]);
        CHECK_EQ(sum, ranks * (ranks - 1) / 2 + ranks * thread * round);
    }
    return NULL;
}

static void concurrent_collectives(void)
{
    for (int i = 0; i < THREADS; i++) {
        MPI_Comm_dup(WORLD, &communicators[i]);
    }
    in_threads(reduce);
    for (int i = 0; i < THREADS; i++) {
        MPI_Comm_free(&communicators[i]);
    }
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(a_tag_per_thread),
        CASE(competing_probes),
        CASE(concurrent_collectives),
    };

    return run_job(argv, MPI_THREAD_MULTIPLE, cases, COUNT(cases));
}
