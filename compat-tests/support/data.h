/* Seeded random numbers, and payloads whose every byte can be checked. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

/* A generator is its 64-bit state; any seed will do. */
uint64_t random_next(uint64_t *state);
uint64_t random_below(uint64_t *state, uint64_t bound);
/* A size from 0 to max, each power of two being about as likely, often next to the power itself. */
size_t random_size(uint64_t *state, size_t max);

/* A pattern depends on its seed and on the position, so shifted and stale bytes are both caught.
 * The _at forms start `offset` bytes into the pattern. */
void pattern_fill_at(void *buffer, size_t length, uint64_t seed, size_t offset);
void pattern_check_at(const char *file, int line, const void *buffer, size_t length, uint64_t seed,
                      size_t offset);
#define pattern_fill(buffer, length, seed) pattern_fill_at(buffer, length, seed, 0)
#define CHECK_PATTERN_AT(...) pattern_check_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK_PATTERN(buffer, length, seed) CHECK_PATTERN_AT(buffer, length, seed, 0)

/* Both are released with free(), and neither returns NULL. */
void *pattern_new(size_t length, uint64_t seed);
void *zeroed(size_t length);
