#include "payload.h"

#include <stdlib.h>

enum { PAGE = 4096 };

PER_THREAD struct payload payload;

static uint64_t word_at(size_t index) { return (index + 1) * 0x9e3779b97f4a7c15; }

void payload_open(size_t size)
{
    static PER_THREAD size_t capacity;
    if (size >= capacity) {
        free(payload.out);
        free(payload.in);
        capacity = (size / PAGE + 1) * PAGE;
        payload.out = aligned_alloc(PAGE, capacity);
        payload.in = aligned_alloc(PAGE, capacity);
        if (!payload.out || !payload.in) die("cannot allocate two buffers of %zu bytes", size);
    }
    uint64_t *words = (uint64_t *)payload.out;
    for (size_t index = 0; index <= size / 8; index++) words[index] = word_at(index);
    payload.size = size;
    payload.sent = 0;
    payload.expected = 1;
}

void payload_poison(void) { memset(payload.in, 0xee, payload.size); }

void payload_verify(const char *buffer, uint64_t stamp)
{
    size_t size = payload.size;
    size_t from = size >= 8 ? 8 : 1, to = size >= 16 ? size - 8 : size;
    payload_check_stamp(buffer, stamp);
    if (from < to && memcmp(buffer + from, payload.out + from, to - from))
        die("a message of %zu bytes arrived damaged", size);
}
