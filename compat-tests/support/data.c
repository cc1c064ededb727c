#include "data.h"
#include "check.h"

#include <stdlib.h>

static const uint64_t GOLDEN_RATIO = 0x9e3779b97f4a7c15;

/* SplitMix64. */
uint64_t random_next(uint64_t *state)
{
    uint64_t x = *state += GOLDEN_RATIO;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

uint64_t random_below(uint64_t *state, uint64_t bound)
{
    return random_next(state) % bound;
}

size_t random_size(uint64_t *state, size_t max)
{
    unsigned bits = 64 - __builtin_clzll(max | 1);
    size_t power = (size_t)1 << random_below(state, bits);
    size_t size = random_below(state, 3) ? random_below(state, power + 1)
                                         : power - 1 + random_below(state, 3);
    return size < max ? size : max;
}

/* Writes or compares the bytes of the pattern; returns the index of the first that differs. */
static inline size_t pattern_walk(unsigned char *bytes, size_t length, uint64_t seed, size_t offset,
                                  bool write)
{
    uint64_t key = random_next(&seed);
    for (size_t i = 0; i < length;) {
        uint64_t word = (key + (offset + i) / 8) * GOLDEN_RATIO;
        word ^= word >> 32;
        size_t lane = (offset + i) % 8;
        if (lane == 0 && length - i >= 8 && (write || !memcmp(bytes + i, &word, 8))) {
            if (write) {
                memcpy(bytes + i, &word, 8);
            }
            i += 8;
            continue;
        }
        unsigned char expected = ((unsigned char *)&word)[lane];
        if (write) {
            bytes[i] = expected;
        } else if (bytes[i] != expected) {
            return i;
        }
        i++;
    }
    return length;
}

void pattern_fill_at(void *buffer, size_t length, uint64_t seed, size_t offset)
{
    pattern_walk(buffer, length, seed, offset, true);
}

void pattern_check_at(const char *file, int line, const void *buffer, size_t length, uint64_t seed,
                      size_t offset)
{
    size_t wrong = pattern_walk((unsigned char *)buffer, length, seed, offset, false);
    if (wrong < length) {
        fail_at(file, line, "byte %zu of %zu is %#x, which is not in pattern %#lx", wrong, length,
                ((const unsigned char *)buffer)[wrong], seed);
    }
}

void *pattern_new(size_t length, uint64_t seed)
{
    void *buffer = malloc(length ? length : 1);
    CHECK(buffer);
    pattern_fill(buffer, length, seed);
    return buffer;
}

void *zeroed(size_t length)
{
    void *buffer = calloc(length ? length : 1, 1);
    CHECK(buffer);
    return buffer;
}
