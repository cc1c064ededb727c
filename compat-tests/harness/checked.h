/* What the checked MPI and OpenSHMEM programs share: assertions, data and a list of cases. */
#ifndef HARNESS_CHECKED_H
#define HARNESS_CHECKED_H

#include <stdint.h>
#include <unistd.h>

#include "mapped.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MIB (1 << 20)

/* Skips exit handlers, which would wait for the other ranks. The launcher ends those. */
#define FAIL(format, ...)                                                                  \
    do {                                                                                   \
        fprintf(stderr, "rank %d: %s:%d: " format "\n", rank, __FILE__, __LINE__, ##__VA_ARGS__); \
        _exit(1);                                                                          \
    } while (0)

#define CHECK(condition, ...)  \
    do {                       \
        if (!(condition)) {    \
            FAIL(__VA_ARGS__); \
        }                      \
    } while (0)

#define CHECK_EQ(actual, expected)                                      \
    do {                                                                \
        long long got = (actual), want = (expected);                    \
        CHECK(got == want, "%s is %lld, not %lld", #actual, got, want); \
    } while (0)

#define CASE(function) {#function, function}

struct test_case {
    const char *name;
    void (*run)(void);
};

/* The ranks form a ring. */
static int rank, ranks, left, right;
static char **skipped;

/* The byte that no payload may overwrite. */
enum { GUARD = 0xa5 };

/* Differs between seeds and between offsets, so misplaced fragments show. */
static inline uint8_t pattern(unsigned seed, size_t offset)
{
    return ((offset + 1) * 0x9e3779b97f4a7c15u + (seed + 1) * 0xd1b54a32d192ed03u) >> 56;
}

static inline void fill(void *buffer, size_t length, unsigned seed)
{
    for (size_t i = 0; i < length; i++) {
        ((uint8_t *)buffer)[i] = pattern(seed, i);
    }
}

/* How many bytes at the start of `buffer` are as fill() would have left them. */
static inline size_t intact(const void *buffer, size_t length, unsigned seed)
{
    size_t i = 0;

    while (i < length && ((const uint8_t *)buffer)[i] == pattern(seed, i)) {
        i++;
    }
    return i;
}

#define VERIFY(buffer, length, seed) CHECK_EQ(intact(buffer, length, seed), length)

/* A buffer of guard bytes, with one more after its end. */
static inline uint8_t *blank(size_t length)
{
    uint8_t *buffer = malloc(length + 1);

    CHECK(buffer != NULL, "out of memory");
    return memset(buffer, GUARD, length + 1);
}

static inline uint8_t *filled(size_t length, unsigned seed)
{
    uint8_t *buffer = blank(length);

    fill(buffer, length, seed);
    return buffer;
}

/* Checks a buffer from blank() that has received `length` bytes, and frees it. */
#define CONSUME(buffer, length, seed)      \
    do {                                   \
        VERIFY(buffer, length, seed);      \
        CHECK_EQ((buffer)[length], GUARD); \
        free(buffer);                      \
    } while (0)

/* The program's arguments name cases to skip. */
static inline void join_ring(int my_rank, int count, char **argv)
{
    rank = my_rank;
    ranks = count;
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    skipped = argv + 1;
    check_mapped_library();
}

/* A case may run cases of its own, whose names are then OUTER/INNER. */
static inline void run_cases(const struct test_case *cases, size_t count, void (*barrier)(void))
{
    static char path[128];
    size_t outer = strlen(path);

    for (size_t i = 0; i < count; i++) {
        char **skip = skipped;

        snprintf(path + outer, sizeof(path) - outer, "%s%s", outer ? "/" : "", cases[i].name);
        while (*skip != NULL && strcmp(*skip, path) != 0) {
            skip++;
        }
        if (rank == 0) {
            printf("%s %s\n", *skip == NULL ? "running" : "skipping", path);
            fflush(stdout);
        }
        if (*skip == NULL) {
            cases[i].run();
            barrier();
        }
    }
    path[outer] = '\0';
}

/* Tells the test that the job was whole: a launcher may start lone ranks instead. */
static inline void report_success(void)
{
    if (rank == 0) {
        printf("passed on %d ranks\n", ranks);
        fflush(stdout);
    }
}

#endif
