#include "request.h"

#include "check.h"

#include <stdarg.h>

__thread unsigned callbacks_run;

void fail_in(const struct step *step, const char *format, ...)
{
    char message[384] = "";
    FILE *file = fmemopen(message, sizeof(message) - 1, "w");
    va_list args;
    va_start(args, format);
    vfprintf(file, format, args);
    va_end(args);
    fputs(" in: ", file);
    step_write(step, file);
    fclose(file);
    FAIL("%s", message);
}

void request_complete(struct request *request, ucs_status_t status)
{
    if (atomic_exchange(&request->claimed, true)) {
        fail_in(request->step, "a second completion");
    }
    request->status = status;
    if (request->on_completion) {
        request->on_completion(request);
    }
    callbacks_run++;
    request->done = true;
}

static void on_sent(void *handle, ucs_status_t status, void *request)
{
    request_complete(request, status);
}

static void on_tag(void *handle, ucs_status_t status, const ucp_tag_recv_info_t *info, void *arg)
{
    struct request *request = arg;
    if (status == UCS_OK || status == UCS_ERR_MESSAGE_TRUNCATED) {
        request->info = *info;
    }
    request_complete(request, status);
}

static void on_data(void *handle, ucs_status_t status, size_t length, void *arg)
{
    struct request *request = arg;
    request->info.length = length;
    request_complete(request, status);
}

ucp_request_param_t request_param(struct request *request, unsigned flags)
{
    ucp_request_param_t param = {.user_data = request, .cb.send = on_sent};
    request->has_callback = !(flags & (POLLED | FREED));
    if (request->has_callback) {
        param.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
    }
    param.op_attr_mask |= (flags & FAST ? UCP_OP_ATTR_FLAG_FAST_CMPL : 0) |
                          (flags & MULTI_SEND ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0) |
                          (flags & NO_IMM ? UCP_OP_ATTR_FLAG_NO_IMM_CMPL : 0);
    if (request->step->verb == RECV) {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO | flag_for_receive_info();
        param.cb.recv = on_tag;
        param.recv_info.tag_info = &request->info;
    } else if (request->step->verb == READ) {
        param.cb.recv_stream = on_data;
    }
    return param;
}

ucp_request_param_t request_param_for_data(struct request *request, unsigned flags)
{
    ucp_request_param_t param = request_param(request, flags);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
    param.cb.recv_am = on_data;
    param.recv_info.length = &request->info.length;
    return param;
}

void request_start(struct request *request, ucs_status_ptr_t result, unsigned flags)
{
    if (!UCS_PTR_IS_PTR(result)) {
        request_complete(request, UCS_PTR_STATUS(result));
    } else if (flags & FREED) {
        ucp_request_free(result);
    } else {
        request->handle = result;
    }
}

static bool is_done(struct request *request)
{
    if (!request->done && !request->has_callback) {
        ucs_status_t status = ucp_request_check_status(request->handle);
        if (status == UCS_INPROGRESS) {
            return false;
        }
        if (request->step->verb == RECV) {
            status = ucp_tag_recv_request_test(request->handle, &request->info);
        } else if (request->step->verb == READ) {
            status = ucp_stream_recv_request_test(request->handle, &request->info.length);
        }
        request_complete(request, status);
    }
    return request->done;
}

ucs_status_t request_wait(struct request *request)
{
    WAIT_UNTIL(FOR_EVENT, is_done(request));
    if (request->handle) {
        ucp_request_free(request->handle);
        request->handle = NULL;
    }
    return request->status;
}
