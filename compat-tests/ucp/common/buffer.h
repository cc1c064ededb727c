/* Message buffers of each datatype, with guard bytes around every piece. */
#pragma once

#include "support.h"

enum layout { CONTIG, IOV, GENERIC, LAYOUTS };
#define FOR_EACH_LAYOUT(name) for (enum layout name = CONTIG; name < LAYOUTS; name++)

enum { MAX_PIECES = 40 };

struct buffer {
    /* The arguments that describe it to UCP. */
    void *pointer;
    size_t count;
    ucp_datatype_t datatype;

    size_t length;
    ucp_dt_iov_t pieces[MAX_PIECES];
    size_t piece_count;
    unsigned char *storage;
    size_t storage_length;
    unsigned open_states;
    /* What the generic type's unpack routine returns. */
    ucs_status_t unpack_status;
};

/* The alignment and the pieces, some of them empty, vary from one call to the next. */
struct buffer *buffer_new(enum layout layout, size_t length);
struct buffer *buffer_of_pattern(enum layout layout, size_t length, uint64_t seed);
/* Checks that the first `length` bytes hold the pattern and that the others are untouched. */
#define CHECK_BUFFER(...) buffer_check(__FILE__, __LINE__, __VA_ARGS__)
void buffer_check(const char *file, int line, const struct buffer *buffer, size_t length,
                  uint64_t seed);
/* Checks the guards, and that the library finished every generic state that it started. */
void buffer_free(struct buffer *buffer);

void buffer_send(struct op *op, ucp_ep_h ep, const struct buffer *buffer, ucp_tag_t tag);
void buffer_recv(struct op *op, ucp_worker_h worker, struct buffer *buffer, ucp_tag_t tag,
                 ucp_tag_t mask);
