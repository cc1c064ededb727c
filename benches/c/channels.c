/* UCP's two-sided interfaces as channels. */
#include "link.h"
#include "payload.h"
#include "ucp_cases.h"

enum { DATA_TAG = 1 << 20, ACK_TAG = 2 << 20, AM_ID = 7, IOV_PARTS = 4 };

static void send_ack(void)
{
    track_send(ucp_tag_send_nbx(partner, NULL, 0, ACK_TAG, &send_param));
    link_wait();
}

static void recv_ack(void)
{
    track_recv(ucp_tag_recv_nbx(worker, NULL, 0, ACK_TAG, ALL_BITS, &plain_recv_param));
    link_wait();
}

/* Tag messages, of any datatype. */

static struct {
    void *out, *in;
    size_t count;
    ucp_request_param_t send, recv;
} tagged;

static void describe(void *out, void *in, size_t count, ucp_datatype_t datatype)
{
    tagged = (typeof(tagged)){out, in, count, send_param, payload_recv_param};
    tagged.send.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    tagged.recv.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    tagged.send.datatype = tagged.recv.datatype = datatype;
}

static void open_contiguous(void)
{
    tagged =
        (typeof(tagged)){payload.out, payload.in, payload.size, send_param, payload_recv_param};
}

static void open_iov(void)
{
    static ucp_dt_iov_t out[IOV_PARTS], in[IOV_PARTS];
    for (size_t part = 0; part < IOV_PARTS; part++) {
        size_t from = payload.size * part / IOV_PARTS, to = payload.size * (part + 1) / IOV_PARTS;
        out[part] = (ucp_dt_iov_t){payload.out + from, to - from};
        in[part] = (ucp_dt_iov_t){payload.in + from, to - from};
    }
    describe(out, in, IOV_PARTS, ucp_dt_make_iov());
}

static void *start_pack(void *unused, const void *buffer, size_t count) { return (void *)buffer; }
static void *start_unpack(void *unused, void *buffer, size_t count) { return buffer; }
static size_t packed_size(void *buffer) { return payload.size; }
static void finish(void *buffer) {}

static size_t pack(void *buffer, size_t offset, void *destination, size_t room)
{
    size_t length = payload.size - offset < room ? payload.size - offset : room;
    memcpy(destination, (char *)buffer + offset, length);
    return length;
}

static ucs_status_t unpack(void *buffer, size_t offset, const void *source, size_t length)
{
    memcpy((char *)buffer + offset, source, length);
    return UCS_OK;
}

static void open_generic(void)
{
    static const ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size,
                                             pack,       unpack,       finish};
    static ucp_datatype_t datatype;
    if (!datatype) check(ucp_dt_create_generic(&ops, NULL, &datatype), "ucp_dt_create_generic");
    describe(payload.out, payload.in, 1, datatype);
}

static void tag_send(void)
{
    track_send(ucp_tag_send_nbx(partner, tagged.out, tagged.count, DATA_TAG, &tagged.send));
}

static void tag_recv(void)
{
    track_recv(ucp_tag_recv_nbx(worker, tagged.in, tagged.count, DATA_TAG, ALL_BITS, &tagged.recv));
}

const struct channel tag_channel = {open_contiguous, tag_send, tag_recv,
                                    link_wait,       send_ack, recv_ack};
const struct channel iov_channel = {open_iov, tag_send, tag_recv, link_wait, send_ack, recv_ack};
const struct channel generic_channel = {open_generic, tag_send, tag_recv,
                                        link_wait,    send_ack, recv_ack};

/* Active messages and byte streams, whose receive callbacks have one signature. */

static void on_bytes(void *request, ucs_status_t status, size_t length, void *unused)
{
    if (status == UCS_OK) payload_arrived(length);
    finish_recv(request, status);
}

static ucs_status_t on_message(void *unused, const void *header, size_t header_length, void *data,
                               size_t length, const ucp_am_recv_param_t *param)
{
    static const ucp_request_param_t fetch = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                              UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                              .cb.recv_am = on_bytes};
    if (length != payload.size) die("received %zu bytes of %zu", length, payload.size);
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) {
        ucs_status_ptr_t request = ucp_am_recv_data_nbx(worker, data, payload.in, length, &fetch);
        if (!UCS_PTR_IS_PTR(request)) die("ucp_am_recv_data_nbx returned no request");
        return UCS_INPROGRESS;
    }
    memcpy(payload.in, data, length);
    payload_arrived(length);
    pending.recvs--;
    return UCS_OK;
}

static void open_am(void)
{
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID |
                                                    UCP_AM_HANDLER_PARAM_FIELD_CB,
                                      .id = AM_ID,
                                      .cb = on_message};
    check(ucp_worker_set_am_recv_handler(worker, &handler), "ucp_worker_set_am_recv_handler");
}

static void am_send(void)
{
    track_send(ucp_am_send_nbx(partner, AM_ID, NULL, 0, payload.out, payload.size, &send_param));
}

static void am_expect(void) { pending.recvs++; }

const struct channel am_channel = {open_am, am_send, am_expect, link_wait, send_ack, recv_ack};

static void stream_send(void)
{
    track_send(ucp_stream_send_nbx(partner, payload.out, payload.size, &send_param));
}

static void stream_recv(void)
{
    static const ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                              UCP_OP_ATTR_FIELD_FLAGS,
                                              .flags = UCP_STREAM_RECV_FLAG_WAITALL,
                                              .cb.recv_stream = on_bytes};
    size_t length;
    ucs_status_ptr_t request =
        ucp_stream_recv_nbx(partner, payload.in, payload.size, &length, &param);
    if (request == NULL)
        payload_arrived(length);
    else
        track_recv(request);
}

const struct channel stream_channel = {NULL,      stream_send, stream_recv,
                                       link_wait, send_ack,    recv_ack};
