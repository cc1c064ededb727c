#include "node.h"
#include "check.h"
#include "data.h"
#include "wait.h"

#include <stdlib.h>

struct node node_open(uint64_t features)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    return node_open_with(&params, NULL);
}

struct node node_open_with(const ucp_params_t *params, const ucp_worker_params_t *worker_params)
{
    struct node node;
    CHECK_OK(ucp_init(params, NULL, &node.context));
    node.worker = worker_open(node.context, worker_params);
    return node;
}

void node_close(struct node *node)
{
    worker_close(node->worker);
    ucp_cleanup(node->context);
    *node = (struct node){0};
}

ucp_worker_h worker_open(ucp_context_h context, const ucp_worker_params_t *params)
{
    ucp_worker_h worker;
    CHECK_OK(ucp_worker_create(context, params ? params : &(ucp_worker_params_t){0}, &worker));
    progress_add(worker);
    return worker;
}

void worker_close(ucp_worker_h worker)
{
    progress_remove(worker);
    ucp_worker_destroy(worker);
}

void *worker_address(ucp_worker_h worker, size_t *length)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    CHECK_OK(ucp_worker_query(worker, &attr));
    void *copy = memcpy(zeroed(attr.address_length), attr.address, attr.address_length);
    ucp_worker_release_address(worker, attr.address);
    if (length) {
        *length = attr.address_length;
    }
    return copy;
}

void set_am_handler(ucp_worker_h worker, unsigned id, ucp_am_recv_callback_t handler, void *arg,
                    uint32_t flags)
{
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG | UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
        .id = id,
        .cb = handler,
        .arg = arg,
        .flags = flags,
    };
    CHECK_OK(ucp_worker_set_am_recv_handler(worker, &param));
}

static void record_failure(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    struct ep_failure *failure = arg;
    CHECKF(failure->calls == 0, "the error handler ran again, with \"%s\"",
           ucs_status_string(status));
    CHECK(UCS_STATUS_IS_ERR(status));
    *failure = (struct ep_failure){.calls = 1, .status = status, .ep = ep};
}

void ep_watch(ucp_ep_params_t *params, struct ep_failure *failure)
{
    if (failure) {
        *failure = (struct ep_failure){0};
        params->field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params->err_mode = UCP_ERR_HANDLING_MODE_PEER;
        params->err_handler = (ucp_err_handler_t){.cb = record_failure, .arg = failure};
    }
}

ucp_ep_h ep_open(ucp_worker_h worker, const void *address, struct ep_failure *failure)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    ucp_ep_h ep;
    ep_watch(&params, failure);
    CHECK_OK(ucp_ep_create(worker, &params, &ep));
    return ep;
}

ucp_ep_h ep_open_to_peer(ucp_worker_h worker, struct peer *peer, struct ep_failure *failure)
{
    size_t length;
    void *address = worker_address(worker, &length);
    peer_send_blob(peer, address, length);
    free(address);
    address = peer_recv_blob(peer, NULL);
    ucp_ep_h ep = ep_open(worker, address, failure);
    free(address);
    return ep;
}

ucs_status_t ep_close(ucp_ep_h ep, uint32_t flags)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
    return WAIT(ucp_ep_close_nbx(ep, &param));
}

ucs_status_t ep_flush(ucp_ep_h ep)
{
    return WAIT(ucp_ep_flush_nbx(ep, NO_PARAM));
}

bool ep_uses(ucp_ep_h ep, const char *transport)
{
    ucp_transport_entry_t entries[16];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                          .transports = {entries, COUNT_OF(entries), sizeof(entries[0])}};
    CHECK_OK(ucp_ep_query(ep, &attr));
    for (unsigned i = 0; i < attr.transports.num_entries; i++) {
        if (!strcmp(entries[i].transport_name, transport)) {
            return true;
        }
    }
    return false;
}

struct region region_map(ucp_context_h context, void *address, size_t length)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = address,
        .length = length,
        .flags = address ? 0 : UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h memh;
    CHECK_OK(ucp_mem_map(context, &params, &memh));
    CHECK_OK(ucp_mem_query(memh, &attr));
    return (struct region){context, memh, address ? address : attr.address, length};
}

void region_unmap(struct region *region)
{
    CHECK_OK(ucp_mem_unmap(region->context, region->memh));
    region->memh = NULL;
}

void region_send(const struct region *region, struct peer *peer)
{
    void *key;
    size_t length;
    uint64_t base = (uintptr_t)region->base;
    CHECK_OK(ucp_rkey_pack(region->context, region->memh, &key, &length));
    peer_send(peer, &base, sizeof(base));
    peer_send_blob(peer, key, length);
    ucp_rkey_buffer_release(key);
}

struct remote_region region_recv(ucp_ep_h ep, struct peer *peer)
{
    struct remote_region remote;
    peer_recv(peer, &remote.base, sizeof(remote.base));
    void *key = peer_recv_blob(peer, NULL);
    CHECK_OK(ucp_ep_rkey_unpack(ep, key, &remote.rkey));
    free(key);
    return remote;
}

struct remote_region region_unpack(ucp_ep_h ep, const struct region *region)
{
    struct remote_region remote = {.base = (uintptr_t)region->base};
    void *key;
    size_t length;
    CHECK_OK(ucp_rkey_pack(region->context, region->memh, &key, &length));
    CHECK_OK(ucp_ep_rkey_unpack(ep, key, &remote.rkey));
    ucp_rkey_buffer_release(key);
    return remote;
}
