/* One buffer to send from and one to receive into, and the checks on what arrives.
 *
 * Every rank holds the same bytes to send. A stamp replaces the first and the last eight bytes of
 * a message, and is what the timed part checks. */
#ifndef PAYLOAD_H
#define PAYLOAD_H

#include <stdint.h>
#include <string.h>

#include "team.h"

extern PER_THREAD struct payload {
    char *out, *in;
    size_t size;
    uint64_t sent;     /* The stamp in `out`. */
    uint64_t expected; /* The stamp that the next arrival must carry. */
    bool unchecked;    /* Messages have gaps, so the stamps lie elsewhere. */
} payload;

void payload_open(size_t size);
/* Overwrites `in`, so that only bytes that arrive later can pass a check. */
void payload_poison(void);
/* Dies unless `buffer` holds what `out` does, but with `stamp`. */
void payload_verify(const char *buffer, uint64_t stamp);

static inline void payload_stamp(char *buffer, uint64_t stamp)
{
    size_t size = payload.size;
    if (size >= 16) memcpy(buffer + size - 8, &stamp, 8);
    if (size >= 8)
        memcpy(buffer, &stamp, 8);
    else if (size > 0)
        buffer[0] = stamp;
}

/* A compiler may leave memcmp as a call, which costs a tenth of a small message. */
static inline uint64_t payload_word(const char *bytes)
{
    uint64_t word;
    memcpy(&word, bytes, 8);
    return word;
}

static inline bool payload_has_stamp(const char *buffer, uint64_t stamp)
{
    size_t size = payload.size;
    bool good = size >= 8 ? payload_word(buffer) == stamp : size == 0 || buffer[0] == (char)stamp;
    if (size >= 16) good &= payload_word(buffer + size - 8) == stamp;
    return good;
}

static inline void payload_check_stamp(const char *buffer, uint64_t stamp)
{
    if (!payload_has_stamp(buffer, stamp) && !payload.unchecked)
        die("a message of %zu bytes lacks stamp %lu", payload.size, (unsigned long)stamp);
}

/* To be called once for each message that has arrived. */
static inline void payload_arrived_at(const char *buffer, size_t length)
{
    if (length != payload.size) die("received %zu bytes of %zu", length, payload.size);
    payload_check_stamp(buffer, payload.expected);
}

static inline void payload_arrived(size_t length) { payload_arrived_at(payload.in, length); }

#endif
