/* Each kind of traffic between each pair of memory types, from 1 byte up to the option max. */
#include "gpu.h"

#include <stdlib.h>

#define KINDS (POOL + 1)
/* Pool memory takes the paths of managed memory, so it is spared the longest transfers. */
#define POOL_MAX (4 * MIB)
enum { MARGIN = 64, UNTOUCHED = 0x5a, AM_ID = 7 };

/* On both sides of the limits of a word, a ring's record, eager messages and a chunk. */
static const size_t sizes[] = {1,         8,         61,        2048,          8 * KIB + 1,
                               32 * KIB,  33 * KIB,  300 * KIB, 512 * KIB + 1, 3 * MIB + 5,
                               256 * MIB};

struct matrix {
    struct duo duo;
    struct block blocks[KINDS];
    struct region regions[KINDS];
    struct remote_region remote[KINDS];
    /* The bytes that every source holds. */
    char *pattern;
};

/* One transfer, as one process sees it. */
struct transfer {
    struct matrix *matrix;
    bool is_source;
    char *buffer;
    size_t length;
    const struct remote_region *remote;
    size_t remote_offset;
    struct op op;
};

static void move_tag(struct transfer *it)
{
    CHECK_OK(duo_tag(&it->matrix->duo, it->buffer, it->length, BYTES));
}

static ucs_status_t on_message(void *arg, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    struct transfer *it = arg;
    CHECK_EQ(header_length, sizeof(it->length));
    CHECK(length == it->length && !memcmp(header, &length, sizeof(length)));
    op_start(&it->op, ucp_am_recv_data_nbx(it->matrix->duo.node.worker, data, it->buffer, length,
                                           op_data_recv(&it->op)));
    return UCS_OK;
}

static void move_am(struct transfer *it)
{
    struct duo *duo = &it->matrix->duo;
    set_am_handler(duo->node.worker, AM_ID, on_message, it, UCP_AM_FLAG_PERSISTENT_DATA);
    peer_barrier(&duo->peer);
    if (it->is_source) {
        op_start(&it->op, ucp_am_send_nbx(duo->ep, AM_ID, &it->length, sizeof(it->length),
                                          it->buffer, it->length, op_send(&it->op)));
    }
    CHECK_OK(OP_WAIT(&it->op));
}

static void move_stream(struct transfer *it)
{
    struct duo *duo = &it->matrix->duo;
    struct op *op = &it->op;
    if (!it->is_source) {
        op_start(op, ucp_stream_recv_nbx(duo->ep, it->buffer, it->length, &op->info.length,
                                         with_flags(op_data_recv(op), UCP_STREAM_RECV_FLAG_WAITALL)));
    }
    peer_barrier(&duo->peer);
    if (it->is_source) {
        op_start(op, ucp_stream_send_nbx(duo->ep, it->buffer, it->length, op_send(op)));
    }
    CHECK_OK(OP_WAIT(op));
    CHECK(it->is_source || op->info.length == it->length);
}

static void move_put(struct transfer *it)
{
    struct duo *duo = &it->matrix->duo;
    peer_barrier(&duo->peer);
    if (it->is_source) {
        op_start(&it->op, ucp_put_nbx(duo->ep, it->buffer, it->length,
                                      it->remote->base + it->remote_offset, it->remote->rkey,
                                      op_send(&it->op)));
        CHECK_OK(ep_flush(duo->ep));
        CHECK(op_done(&it->op));
        CHECK_OK(OP_WAIT(&it->op));
    }
    peer_barrier(&duo->peer);
}

static void move_get(struct transfer *it)
{
    if (!it->is_source) {
        op_start(&it->op, ucp_get_nbx(it->matrix->duo.ep, it->buffer, it->length,
                                      it->remote->base + it->remote_offset, it->remote->rkey,
                                      op_send(&it->op)));
        CHECK_OK(OP_WAIT(&it->op));
    }
    peer_barrier(&it->matrix->duo.peer);
}

/* The offsets differ from one transfer to the next, so stale bytes are wrong bytes. */
static void transfer(struct matrix *matrix, void (*move)(struct transfer *), enum memory from,
                     enum memory to, size_t length, unsigned number)
{
    bool is_source = matrix->duo.is_first;
    size_t source_at = number % 61, target_at = 1 + number % 31;
    const struct block *own = &matrix->blocks[is_source ? from : to];
    struct transfer it = {matrix,
                          is_source,
                          own->bytes + (is_source ? source_at : target_at),
                          length,
                          &matrix->remote[is_source ? to : from],
                          is_source ? target_at : source_at};
    const char untouched = UNTOUCHED;
    note("%zu bytes from %s to %s memory", length, memory_names[from], memory_names[to]);
    if (!is_source) {
        block_fill(own, target_at - 1, UNTOUCHED, length + 2);
    }
    uintptr_t state = gpu->thread_state();
    move(&it);
    CHECK_EQ(gpu->thread_state(), state);
    if (!is_source) {
        block_check(own, target_at - 1, &untouched, 1);
        block_check(own, target_at, matrix->pattern + source_at, length);
        block_check(own, target_at + length, &untouched, 1);
    }
}

static void run_matrix(void (*move)(struct transfer *))
{
    size_t max = option_long("max", 256 * MIB), most = max + MARGIN;
    struct matrix matrix = {.duo = duo_open(NULL), .pattern = pattern_new(most, 1)};
    struct duo *duo = &matrix.duo;
    for (enum memory kind = 0; kind < KINDS; kind++) {
        size_t room = kind == POOL && max > POOL_MAX ? POOL_MAX + MARGIN : most;
        matrix.blocks[kind] = block_new(kind, room);
        if (duo->is_first) {
            block_write(&matrix.blocks[kind], 0, matrix.pattern, room);
        }
        matrix.regions[kind] = region_map(duo->node.context, matrix.blocks[kind].bytes, room);
        region_send(&matrix.regions[kind], &duo->peer);
        matrix.remote[kind] = region_recv(duo->ep, &duo->peer);
    }
    unsigned number = 0;
    for (size_t size = 0; size < COUNT_OF(sizes) && sizes[size] <= max; size++) {
        for (int pair = 0; pair < KINDS * KINDS; pair++) {
            enum memory from = pair / KINDS, to = pair % KINDS;
            if (sizes[size] <= POOL_MAX || (from != POOL && to != POOL)) {
                transfer(&matrix, move, from, to, sizes[size], number++);
            }
        }
    }
    for (enum memory kind = 0; kind < KINDS; kind++) {
        ucp_rkey_destroy(matrix.remote[kind].rkey);
        peer_barrier(&duo->peer);
        region_unmap(&matrix.regions[kind]);
    }
    duo_close(duo);
}

CASE(matrix_tag)
{
    run_matrix(move_tag);
}

CASE(matrix_am)
{
    run_matrix(move_am);
}

CASE(matrix_stream)
{
    run_matrix(move_stream);
}

CASE(matrix_put)
{
    run_matrix(move_put);
}

CASE(matrix_get)
{
    run_matrix(move_get);
}
