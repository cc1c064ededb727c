#include "check.h"
#include "data.h"
#include "operations.h"

/* The low byte of a tag on the wire is its sender. */
enum { SENDER_MASK = 0xff, TAG_SHIFT = 8 };

/* For each operation of this rank, one for each call. */
static struct request *requests[MAX_OPS];

#define FOR_EACH_REQUEST(request, op)                                                              \
    for (struct request *first_ = requests[(op)->step.op], *request = first_;                      \
         request && request < first_ + (op)->step.count; request++)

static size_t first_difference(const struct op *op, const unsigned char *bytes, size_t length,
                               size_t offset)
{
    unsigned char expected[4096];
    for (size_t done = 0; done < length; done += sizeof(expected)) {
        size_t piece = length - done < sizeof(expected) ? length - done : sizeof(expected);
        pattern_fill_at(expected, piece, op->step.op, offset + done);
        if (memcmp(bytes + done, expected, piece)) {
            for (size_t i = 0; i < piece; i++) {
                if (bytes[done + i] != expected[i]) {
                    return done + i;
                }
            }
        }
    }
    return length;
}

void check_payload(const struct op *op, const void *bytes, size_t length, size_t offset)
{
    size_t wrong = first_difference(op, bytes, length, offset);
    if (wrong < length) {
        fail_in(&op->step, "wrong bytes (%#x at %zu)", ((const unsigned char *)bytes)[wrong],
                offset + wrong);
    }
}

static unsigned char *target_bytes(const struct op *op)
{
    return regions[!!(op->step.flags & ALLOCATED)] + (op->step.verb == ATOMIC ? 0 : op->offset);
}

void prepare_regions(void)
{
    FOR_EACH_OP (op, model) {
        if ((op->step.verb == GET || op->step.verb == PUT) && op->step.peer == me) {
            unsigned char *bytes = target_bytes(op);
            size_t length = (size_t)op->step.size * op->step.count;
            pattern_fill(bytes, length, op->step.op);
            /* No byte of a put may seem to have landed before it has. */
            for (size_t i = 0; op->step.verb == PUT && i < length; i++) {
                bytes[i] ^= 0xff;
            }
        }
    }
}

static ucp_tag_t wire_tag(int tag, int sender)
{
    return (ucp_tag_t)tag << TAG_SHIFT | sender;
}

static void spoil(struct request *request)
{
    buffer_spoil(&request->buffer);
    buffer_spoil(&request->header);
}

static void check_tagged(struct request *request, const struct op *message)
{
    const struct step *step = request->step, *sent = &message->step;
    /* UCX gives no tag with an error that the call itself returns. */
    bool has_tag = request->status == UCS_OK || request->info.sender_tag || request->handle;
    if (has_tag && request->info.sender_tag != wire_tag(sent->tag, sent->rank)) {
        fail_in(step, "wrong tag (%#lx)", request->info.sender_tag);
    }
    if ((request->status == UCS_ERR_MESSAGE_TRUNCATED) != (sent->size > step->size)) {
        fail_in(step, "wrong status (%s)", ucs_status_string(request->status));
    }
    board->received[sent->op] = true;
    if (board->cancelled[sent->op]) {
        fail_in(sent, "both cancelled and delivered");
    }
}

static void check_received(struct request *request)
{
    const struct step *step = request->step;
    const struct op *op = &model->ops[step->op];
    const struct op *source = step->verb == GET ? op : &model->ops[op->match];
    bool arrived = request->status == UCS_OK || request->status == UCS_ERR_MESSAGE_TRUNCATED;
    if (arrived && step->verb != GET && !op->match) {
        fail_in(step, "a message that nobody sent");
    }
    if (arrived && step->verb == RECV) {
        check_tagged(request, source);
    }
    if (request->status == UCS_OK) {
        size_t length = step->verb == RECV ? source->step.size : step->size;
        if (step->verb != GET && request->info.length != length) {
            fail_in(step, "wrong length (%zu)", request->info.length);
        }
        check_payload(source, request->buffer.bytes, length, request->index * length);
    }
    if (!buffer_guard_is_intact(&request->buffer)) {
        fail_in(step, "a write beyond the buffer");
    }
    buffer_spoil(&request->buffer);
}

static void check_sent(struct request *request)
{
    const struct step *step = request->step;
    if (step->verb == SEND && step->count == 1 && model->ops[step->op].cancelled &&
        !model->ops[step->op].ended && request->status == UCS_ERR_CANCELED) {
        board->cancelled[step->op] = true;
        if (board->received[step->op]) {
            fail_in(step, "both cancelled and delivered");
        }
    }
    if (step->verb == ATOMIC && step->flags & FETCH && step->count == 1 &&
        request->status == UCS_OK && request->fetched >> model->ops[step->op].offset & 1) {
        fail_in(step, "wrong value fetched (%#lx)", request->fetched);
    }
    spoil(request);
}

static ucs_status_ptr_t receive_tagged(const struct step *step, struct view view,
                                       const ucp_request_param_t *param)
{
    ucp_tag_t tag = wire_tag(step->tag == ANY ? 0 : step->tag, step->peer == ANY ? 0 : step->peer);
    ucp_tag_t mask = ~wire_tag(step->tag == ANY ? FIRST_UNIQUE_TAG - 1 : 0,
                               step->peer == ANY ? SENDER_MASK : 0);
    if (!(step->flags & PROBE)) {
        return ucp_tag_recv_nbx(worker, view.pointer, view.count, tag, mask, param);
    }
    ucp_tag_recv_info_t info;
    ucp_tag_message_h found;
    WAIT_UNTIL(FOR_EVENT, (found = ucp_tag_probe_nb(worker, tag, mask, 1, &info)));
    if (info.length != (size_t)model->ops[model->ops[step->op].match].step.size) {
        fail_in(step, "wrong length probed (%zu)", info.length);
    }
    return ucp_tag_msg_recv_nbx(worker, view.pointer, view.count, found, param);
}

static ucs_status_ptr_t read_stream(struct request *request, ucp_ep_h ep, struct view view,
                                    const ucp_request_param_t *param)
{
    size_t length;
    ucs_status_ptr_t result = ucp_stream_recv_nbx(ep, view.pointer, view.count, &length, param);
    if (!result) {
        request->info.length = length;
    }
    return result;
}

static ucs_status_ptr_t access_memory(struct request *request, ucp_request_param_t *param)
{
    const struct step *step = request->step;
    bool allocated = step->flags & ALLOCATED;
    size_t offset = model->ops[step->op].offset;
    uint64_t base = board->places[step->peer].regions[allocated].base;
    uint64_t address = base + offset + (size_t)request->index * step->size;
    ucp_ep_h ep = endpoint_to(step->peer);
    ucp_rkey_h key = key_to(step->peer, allocated);
    void *bytes = request->buffer.bytes;
    if (step->verb == PUT) {
        return ucp_put_nbx(ep, bytes, step->size, address, key, param);
    }
    if (step->verb == GET) {
        return ucp_get_nbx(ep, bytes, step->size, address, key, param);
    }
    *(uint64_t *)bytes = (uint64_t)1 << offset;
    request->fetched = UINT64_MAX;
    param->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    param->op_attr_mask |= step->flags & FETCH ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0;
    param->datatype = ucp_dt_make_contig(sizeof(uint64_t));
    param->reply_buffer = &request->fetched;
    /* One addition sets the bit, and so does an odd number of flips. */
    ucp_atomic_op_t opcode = step->count == 1 ? UCP_ATOMIC_OP_ADD : UCP_ATOMIC_OP_XOR;
    return ucp_atomic_op_nbx(ep, opcode, bytes, 1, base, key, param);
}

static ucs_status_ptr_t call(struct request *request)
{
    const struct step *step = request->step;
    ucp_request_param_t param = request_param(request, step->flags);
    if (is_access(step->verb)) {
        return access_memory(request, &param);
    }
    struct view view = buffer_view(&request->buffer, step->flags, &param);
    if (step->verb == RECV) {
        return receive_tagged(step, view, &param);
    }
    ucp_ep_h ep = step->via ? reply_endpoint(step->via) : endpoint_to(step->peer);
    switch (step->verb) {
    case SEND:
        return (step->flags & SYNC ? ucp_tag_send_sync_nbx : ucp_tag_send_nbx)(
            ep, view.pointer, view.count, wire_tag(step->tag, me), &param);
    case AM:
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        param.flags = (step->flags & REPLY ? UCP_AM_SEND_FLAG_REPLY : 0) |
                      (step->flags & EAGER ? UCP_AM_SEND_FLAG_EAGER : 0) |
                      (step->flags & RNDV ? UCP_AM_SEND_FLAG_RNDV : 0) |
                      (step->flags & COPY_HEADER ? UCP_AM_SEND_FLAG_COPY_HEADER : 0);
        return ucp_am_send_nbx(ep, step->op, request->header.bytes, step->header, view.pointer,
                               view.count, &param);
    case WRITE:
        return ucp_stream_send_nbx(ep, view.pointer, view.count, &param);
    default:
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
        param.flags = UCP_STREAM_RECV_FLAG_WAITALL;
        return read_stream(request, ep, view, &param);
    }
}

static bool receives(const struct step *step)
{
    return step->verb == GET || step->verb >= RECV;
}

void start_operation(const struct op *op)
{
    const struct step *step = &op->step;
    requests[step->op] = zeroed(step->count * sizeof(struct request));
    FOR_EACH_REQUEST (request, op) {
        request->step = step;
        request->index = request - requests[step->op];
        request->on_completion = receives(step) ? check_received : check_sent;
        buffer_init(&request->buffer, step->size);
        if (!receives(step)) {
            pattern_fill_at(request->buffer.bytes, step->size, step->op,
                            (size_t)request->index * step->size);
        }
        if (step->header) {
            buffer_init(&request->header, step->header);
            pattern_fill_at(request->header.bytes, step->header, step->op, header_offset(step));
        }
    }
    FOR_EACH_REQUEST (request, op) {
        request_start(request, call(request), step->flags);
        /* UCX 1.13 does not know the flag. */
        if (step->flags & COPY_HEADER && !is_old_ucx()) {
            buffer_spoil(&request->header);
        }
        /* Nothing else would look at the status of a call that is never waited for. */
        if (!op->waited && !op->doubtful && !receives(step) && request->done && request->status) {
            fail_in(step, "\"%s\"", ucs_status_string(request->status));
        }
    }
}

void wait_operation(const struct op *op, bool may_fail)
{
    FOR_EACH_REQUEST (request, op) {
        ucs_status_t status = request_wait(request);
        bool is_truncation = op->step.verb == RECV && status == UCS_ERR_MESSAGE_TRUNCATED;
        if (status != UCS_OK && !is_truncation && !may_fail) {
            fail_in(&op->step, "\"%s\"", ucs_status_string(status));
        }
    }
}

void cancel_operation(const struct op *op)
{
    FOR_EACH_REQUEST (request, op) {
        if (request->handle && !request->done) {
            ucp_request_cancel(worker, request->handle);
        }
    }
}

static bool has_landed(const struct op *op)
{
    size_t length = (size_t)op->step.size * op->step.count;
    if (op->step.verb == ATOMIC) {
        return atomic_load((_Atomic uint64_t *)target_bytes(op)) >> op->offset & 1;
    }
    /* The last byte spares most rounds the whole comparison. */
    return !length || (first_difference(op, target_bytes(op) + length - 1, 1, length - 1) &&
                       first_difference(op, target_bytes(op), length, 0) == length);
}

void expect_access(const struct op *op)
{
    for (unsigned idle = 0;; wait_round(WITH_PROGRESS, &idle)) {
        bool is_flushed = op->reusable_at && has_passed(op->step.rank, op->reusable_at);
        if (has_landed(op)) {
            return;
        }
        if (is_flushed) {
            fail_in(&op->step, "not at its target after a flush");
        }
    }
}

void reuse_buffers(int line)
{
    FOR_EACH_OP (op, model) {
        if (op->reusable_at == line && !receives(&op->step)) {
            FOR_EACH_REQUEST (request, op) {
                /* The rules have the eager sizes of UCX 1.22, and 1.13's are smaller. */
                if (request->done || !is_old_ucx()) {
                    spoil(request);
                }
            }
        }
    }
}

void reuse_all_buffers(void)
{
    FOR_EACH_OP (op, model) {
        FOR_EACH_REQUEST (request, op) {
            if (!receives(&op->step)) {
                spoil(request);
            }
        }
    }
}

void check_old_buffers(void)
{
    FOR_EACH_OP (op, model) {
        FOR_EACH_REQUEST (request, op) {
            if (receives(&op->step) && request->done && !buffer_is_spoilt(&request->buffer)) {
                fail_in(&op->step, "a write after the completion");
            }
        }
    }
}
