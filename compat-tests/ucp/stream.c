/* Byte streams between endpoints. */
#include "common.h"

#include <sys/param.h>

static void stream_send(ucp_ep_h ep, size_t length, uint64_t seed, size_t offset)
{
    char *data = zeroed(length);
    pattern_fill_at(data, length, seed, offset);
    CHECK_OK(WAIT(ucp_stream_send_nbx(ep, data, length, NO_PARAM)));
    free(data);
}

static void start_recv(struct op *op, ucp_ep_h ep, void *data, size_t count,
                       ucp_datatype_t datatype, uint32_t flags)
{
    with_flags(with_datatype(op_data_recv(op), datatype), flags);
    op_start(op, ucp_stream_recv_nbx(ep, data, count, &op->info.length, &op->param));
}

static void stream_expect(ucp_ep_h ep, size_t length, uint64_t seed)
{
    struct op op;
    void *data = zeroed(length);
    start_recv(&op, ep, data, length, ucp_dt_make_contig(1), UCP_STREAM_RECV_FLAG_WAITALL);
    CHECK_OK(OP_WAIT(&op));
    CHECK_EQ(op.info.length, length);
    CHECK_PATTERN(data, length, seed);
    free(data);
}

/* Takes the next bytes in one of three ways, and returns how many there were. */
static size_t take_some(uint64_t *rng, size_t offset, size_t left)
{
    size_t length, wanted = 1 + random_size(rng, MIN(left - 1, MIB));
    unsigned way = random_below(rng, 3);
    if (way == 0) {
        void *data;
        WAIT_UNTIL(data = ucp_stream_recv_data_nb(target->ep, &length));
        CHECK(UCS_PTR_IS_PTR(data) && length <= left);
        CHECK_PATTERN_AT(data, length, 1, offset);
        ucp_stream_data_release(target->ep, data);
        return length;
    }
    struct op op;
    char *data = zeroed(wanted);
    start_recv(&op, target->ep, data, wanted, ucp_dt_make_contig(1),
               way == 1 ? UCP_STREAM_RECV_FLAG_WAITALL : 0);
    CHECK_OK(OP_WAIT(&op));
    length = op.info.length;
    CHECK(way == 1 ? length == wanted : length > 0 && length <= wanted);
    CHECK_PATTERN_AT(data, length, 1, offset);
    free(data);
    return length;
}

/* The two sides cut one stream at unrelated points. */
CASE(random_pieces, shm, tcp, self, client, client_tcp)
{
    const size_t total = 24 * MIB;
    pair_open(UCP_FEATURE_STREAM);
    uint64_t rng = option_long("seed", 1);
    char *data = pattern_new(total, 1);
    for (size_t sent = 0, length; origin && sent < total; sent += length) {
        length = 1 + random_size(&rng, MIN(total - sent - 1, MIB));
        CHECK_OK(WAIT(ucp_stream_send_nbx(origin->ep, data + sent, length, NO_PARAM)));
    }
    for (size_t taken = 0; target && taken < total;) {
        note("offset %zu", taken);
        taken += take_some(&rng, taken, total - taken);
    }
    free(data);
    pair_close();
}

CASE(datatypes, shm, tcp, self)
{
    pair_open(UCP_FEATURE_STREAM);
    FOR_EACH_SIZE (size) {
        for (int i = 0; size && i < LAYOUTS * LAYOUTS; i++) {
            struct buffer *out = buffer_of_pattern(i % LAYOUTS, size, i);
            struct buffer *in = buffer_new(i / LAYOUTS, size);
            struct op send, recv;
            if (origin) {
                op_start(&send, ucp_stream_send_nbx(origin->ep, out->pointer, out->count,
                                                    with_datatype(op_send(&send), out->datatype)));
            }
            if (target) {
                start_recv(&recv, target->ep, in->pointer, in->count, in->datatype,
                           UCP_STREAM_RECV_FLAG_WAITALL);
                CHECK_OK(OP_WAIT(&recv));
                CHECK_EQ(recv.info.length, size);
                CHECK_BUFFER(in, size, i);
            }
            if (origin) {
                CHECK_OK(OP_WAIT(&send));
            }
            buffer_free(in);
            buffer_free(out);
        }
    }
    pair_close();
}

/* Receives are served in order. One with wait-all needs all its bytes, another one element. */
CASE(when_a_receive_completes, shm, tcp, self)
{
    pair_open(UCP_FEATURE_STREAM);
    struct op all, some;
    char data[100 + 32];
    size_t length;
    if (target) {
        CHECK(ucp_stream_recv_data_nb(target->ep, &length) == NULL);
        start_recv(&all, target->ep, data, 100, ucp_dt_make_contig(1),
                   UCP_STREAM_RECV_FLAG_WAITALL);
        start_recv(&some, target->ep, data + 100, 4, ucp_dt_make_contig(8), 0);
    }
    static const size_t cuts[] = {0, 99, 105, 108};
    for (int step = 1; step <= 3; step++) {
        meet();
        if (origin) {
            stream_send(origin->ep, cuts[step] - cuts[step - 1], 1, cuts[step - 1]);
        }
        meet();
        progress_for(A_WHILE);
        WAIT_UNTIL(!target || (op_done(&all) == (step >= 2) && op_done(&some) == (step == 3)));
    }
    if (target) {
        CHECK_OK(ucp_stream_recv_request_test(some.request, &length));
        CHECK_EQ(length, 8);
        CHECK_OK(OP_WAIT(&all));
        CHECK_OK(OP_WAIT(&some));
        CHECK_PATTERN(data, 108, 1);
    }
    pair_close();
}

static ucp_ep_h open_with_data(ucp_worker_h from, ucp_worker_h to, void *user_data, unsigned flags)
{
    void *address = worker_address(to, NULL);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_USER_DATA | UCP_EP_PARAM_FIELD_FLAGS,
                              .address = address,
                              .user_data = user_data,
                              .flags = flags};
    ucp_ep_h ep;
    CHECK_OK(ucp_ep_create(from, &params, &ep));
    free(address);
    return ep;
}

/* The n-th endpoint of one worker to another pairs with the n-th in the opposite direction, even
 * if its data came before it existed. A poll reports each ready endpoint once. */
CASE(pairing_and_poll, shm, tcp)
{
    enum { EPS = 4, SILENT = 2 };
    link_apply();
    struct node a = node_open(UCP_FEATURE_STREAM), b = node_open(UCP_FEATURE_STREAM);
    ucp_ep_h from_a[EPS], from_b[EPS];
    ucp_stream_poll_ep_t ready[EPS];
    for (int i = 0; i < EPS; i++) {
        from_a[i] = open_with_data(a.worker, b.worker, NULL, 0);
        if (i != SILENT) {
            stream_send(from_a[i], 50, i, 0);
            stream_send(from_a[i], 50, i, 50);
        }
        CHECK_OK(ep_flush(from_a[i]));
    }
    progress_for(A_WHILE);
    CHECK_EQ(ucp_stream_worker_poll(b.worker, ready, EPS, 0), 0);
    for (int i = 0; i < EPS; i++) {
        from_b[i] = open_with_data(b.worker, a.worker, &from_b[i], 0);
    }
    for (int reported = 0; reported < EPS - 1; reported++) {
        ssize_t count;
        WAIT_UNTIL(count = ucp_stream_worker_poll(b.worker, ready, 1, 0));
        CHECK_EQ(count, 1);
        ucp_ep_h *slot = ready[0].user_data;
        CHECK(*slot == ready[0].ep && slot - from_b != SILENT);
        stream_expect(*slot, 100, slot - from_b);
    }
    CHECK_EQ(ucp_stream_worker_poll(b.worker, ready, EPS, 0), 0);
    stream_send(from_b[SILENT], 10, 9, 0);
    stream_expect(from_a[SILENT], 10, 9);
    node_close(&a);
    node_close(&b);
}

CASE(no_loopback_pairs_two_endpoints_of_one_worker, shm, tcp)
{
    link_apply();
    struct node node = node_open(UCP_FEATURE_STREAM);
    ucp_ep_h eps[2];
    for (int i = 0; i < 2; i++) {
        eps[i] = open_with_data(node.worker, node.worker, NULL, UCP_EP_PARAMS_FLAGS_NO_LOOPBACK);
    }
    for (int i = 0; i < 2; i++) {
        stream_send(eps[i], 100, i, 0);
    }
    for (int i = 0; i < 2; i++) {
        stream_expect(eps[!i], 100, i);
    }
    node_close(&node);
}

CASE(close_cancels_a_receive, shm, tcp)
{
    pair_open(UCP_FEATURE_STREAM);
    if (origin) {
        struct op recv;
        char data[8];
        start_recv(&recv, origin->ep, data, sizeof(data), ucp_dt_make_contig(1), 0);
        CHECK_OK(ep_close(origin->ep, 0));
        origin->ep = NULL;
        CHECK_STATUS(OP_WAIT(&recv), UCS_ERR_CANCELED);
    }
    pair_close();
}

/* A posted receive gets the bytes sent before the close, and the next one gets the failure. */
CASE(peer_closes, client, client_tcp)
{
    pair_open(UCP_FEATURE_STREAM);
    struct op first, second;
    char data[200];
    if (target) {
        start_recv(&first, target->ep, data, 100, ucp_dt_make_contig(1),
                   UCP_STREAM_RECV_FLAG_WAITALL);
        start_recv(&second, target->ep, data + 100, 100, ucp_dt_make_contig(1), 0);
    }
    meet();
    if (origin) {
        stream_send(origin->ep, 100, 1, 0);
        CHECK_OK(ep_close(origin->ep, 0));
        origin->ep = NULL;
    } else {
        CHECK_OK(OP_WAIT(&first));
        CHECK_PATTERN(data, 100, 1);
        CHECK_STATUS(OP_WAIT(&second), UCS_ERR_CONNECTION_RESET);
    }
    pair_close();
}
