/* An operation that must complete exactly once: by its return value or by one callback.
 *
 *     struct op op;
 *     op_start(&op, ucp_tag_send_nbx(ep, data, length, tag, op_send(&op)));
 *     CHECK_OK(OP_WAIT(&op));
 *
 * An op stays at one address until it has been waited for. */
#pragma once

#include <stdbool.h>
#include <ucp/api/ucp.h>

struct op {
    ucp_request_param_t param;
    void *request; /* NULL if the call itself gave the result, and after the wait */
    unsigned completions;
    ucs_status_t status;
    ucp_tag_recv_info_t info; /* other receives than tag ones set only the length */
};

/* Each resets the op and returns its parameters, to which the caller may add. */
ucp_request_param_t *op_send(struct op *op);
ucp_request_param_t *op_tag_recv(struct op *op);
ucp_request_param_t *op_data_recv(struct op *op); /* streams and active messages */

ucp_request_param_t *with_attr(ucp_request_param_t *param, uint32_t op_attr);
ucp_request_param_t *with_flags(ucp_request_param_t *param, uint32_t flags);
ucp_request_param_t *with_datatype(ucp_request_param_t *param, ucp_datatype_t datatype);

void op_start(struct op *op, ucs_status_ptr_t result);
bool op_done(const struct op *op);

/* Waits for the completion, frees the request and returns the status. */
#define OP_WAIT(op) op_wait(op, __FILE__, __LINE__)
ucs_status_t op_wait(struct op *op, const char *file, int line);

/* Contiguous bytes; a receive matches the whole tag. */
void op_start_send(struct op *op, ucp_ep_h ep, const void *data, size_t length, ucp_tag_t tag);
void op_start_recv(struct op *op, ucp_worker_h worker, void *data, size_t length, ucp_tag_t tag);

/* Blocking transfers of the pattern whose seed is the tag. */
void send_pattern(ucp_ep_h ep, size_t length, ucp_tag_t tag);
void recv_pattern(ucp_worker_h worker, size_t length, ucp_tag_t tag);
