#include "op.h"
#include "check.h"
#include "data.h"
#include "wait.h"

#include <stdlib.h>

static void complete(struct op *op, ucs_status_t status)
{
    CHECKF(!op_done(op), "an operation completed with \"%s\", then again with \"%s\"",
           ucs_status_string(op->status), ucs_status_string(status));
    CHECK(status != UCS_INPROGRESS);
    op->status = status;
    __atomic_store_n(&op->completions, 1, __ATOMIC_RELEASE);
}

static void on_send(void *request, ucs_status_t status, void *op)
{
    complete(op, status);
}

static void on_tag_recv(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                        void *op)
{
    if (status == UCS_OK || status == UCS_ERR_MESSAGE_TRUNCATED) {
        ((struct op *)op)->info = *info;
    }
    complete(op, status);
}

static void on_data_recv(void *request, ucs_status_t status, size_t length, void *op)
{
    ((struct op *)op)->info.length = length;
    complete(op, status);
}

/* Fields outside the mask hold garbage, as they do in real clients. */
static ucp_request_param_t *reset(struct op *op, uint32_t op_attr)
{
    *op = (struct op){.status = UCS_INPROGRESS};
    memset(&op->param, 0xa5, sizeof(op->param));
    op->param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | op_attr;
    op->param.user_data = op;
    return &op->param;
}

ucp_request_param_t *op_send(struct op *op)
{
    reset(op, 0)->cb.send = on_send;
    return &op->param;
}

ucp_request_param_t *op_tag_recv(struct op *op)
{
    reset(op, UCP_OP_ATTR_FIELD_RECV_INFO | flag_for_receive_info())->cb.recv = on_tag_recv;
    op->param.recv_info.tag_info = &op->info;
    return &op->param;
}

ucp_request_param_t *op_data_recv(struct op *op)
{
    reset(op, UCP_OP_ATTR_FIELD_RECV_INFO)->cb.recv_stream = on_data_recv;
    op->param.recv_info.length = &op->info.length;
    return &op->param;
}

ucp_request_param_t *with_attr(ucp_request_param_t *param, uint32_t op_attr)
{
    param->op_attr_mask |= op_attr;
    return param;
}

ucp_request_param_t *with_flags(ucp_request_param_t *param, uint32_t flags)
{
    param->flags = flags;
    return with_attr(param, UCP_OP_ATTR_FIELD_FLAGS);
}

ucp_request_param_t *with_datatype(ucp_request_param_t *param, ucp_datatype_t datatype)
{
    param->datatype = datatype;
    return with_attr(param, UCP_OP_ATTR_FIELD_DATATYPE);
}

void op_start(struct op *op, ucs_status_ptr_t result)
{
    if (UCS_PTR_IS_PTR(result)) {
        op->request = result;
    } else {
        complete(op, UCS_PTR_STATUS(result));
    }
}

bool op_done(const struct op *op)
{
    return __atomic_load_n(&op->completions, __ATOMIC_ACQUIRE) != 0;
}

ucs_status_t op_wait(struct op *op, const char *file, int line)
{
    for (struct waiter waiter = waiter_start(); !op_done(op);) {
        waiter_step(&waiter, true, file, line, "an operation to complete");
    }
    if (op->request) {
        /* On a shared worker, another thread may still be returning from the callback. */
        CHECK_STATUS(wait_request(op->request, file, line, "a request's status"), op->status);
        op->request = NULL;
    }
    return op->status;
}

void op_start_send(struct op *op, ucp_ep_h ep, const void *data, size_t length, ucp_tag_t tag)
{
    op_start(op, ucp_tag_send_nbx(ep, data, length, tag, op_send(op)));
}

void op_start_recv(struct op *op, ucp_worker_h worker, void *data, size_t length, ucp_tag_t tag)
{
    op_start(op, ucp_tag_recv_nbx(worker, data, length, tag, UINT64_MAX, op_tag_recv(op)));
}

void send_pattern(ucp_ep_h ep, size_t length, ucp_tag_t tag)
{
    struct op op;
    void *data = pattern_new(length, tag);
    op_start_send(&op, ep, data, length, tag);
    CHECK_OK(OP_WAIT(&op));
    free(data);
}

void recv_pattern(ucp_worker_h worker, size_t length, ucp_tag_t tag)
{
    struct op op;
    void *data = zeroed(length);
    op_start_recv(&op, worker, data, length, tag);
    CHECK_OK(OP_WAIT(&op));
    CHECK_EQ(op.info.sender_tag, tag);
    CHECK_EQ(op.info.length, length);
    CHECK_PATTERN(data, length, tag);
    free(data);
}
