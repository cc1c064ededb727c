#include "link.h"

#include <poll.h>
#include <sched.h>

#include "payload.h"

#define GREETING_TAG ((ucp_tag_t)1 << 62)

struct link_options link_options;
ucp_context_h context;
PER_THREAD ucp_worker_h worker;
PER_THREAD ucp_ep_h partner;
PER_THREAD struct pending pending;

static PER_THREAD ucp_ep_h endpoints[TEAM_MAX_RANKS];
static PER_THREAD ucp_mem_h handles[2];
static PER_THREAD struct pollfd wakeup = {.events = POLLIN};

static void on_sent(void *request, ucs_status_t status, void *unused)
{
    check(status, "send");
    pending.sends--;
    ucp_request_free(request);
}

void finish_recv(void *request, ucs_status_t status)
{
    check(status, "receive");
    pending.recvs--;
    ucp_request_free(request);
}

static void on_plain(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                     void *unused)
{
    finish_recv(request, status);
}

static void on_payload(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info,
                       void *unused)
{
    if (status == UCS_OK) payload_arrived(info->length);
    finish_recv(request, status);
}

const ucp_request_param_t send_param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK,
                                        .cb.send = on_sent};
const ucp_request_param_t payload_recv_param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                                UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                                .cb.recv = on_payload};
const ucp_request_param_t plain_recv_param = {
    .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, .cb.recv = on_plain};

static void progress(void) { ucp_worker_progress(worker); }

void link_create_context(void)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES |
                                         UCP_PARAM_FIELD_TAG_SENDER_MASK |
                                         UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM |
                                       UCP_FEATURE_RMA | UCP_FEATURE_AMO64 |
                                       link_options.features,
                           .mt_workers_shared = link_options.threads,
                           .tag_sender_mask = SOURCE_BITS};
    if (link_options.sleep) params.features |= UCP_FEATURE_WAKEUP;
    check(ucp_init(&params, NULL, &context), "ucp_init");
}

void link_create_worker(void)
{
    if (worker) die("this case needs a fresh process with --ranks 1");
    if (!context) link_create_context();
    ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                         .thread_mode = link_options.thread_mode};
    check(ucp_worker_create(context, &worker_params, &worker), "ucp_worker_create");
    if (link_options.thread_mode == UCS_THREAD_MODE_MULTI) {
        ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
        check(ucp_worker_query(worker, &attr), "ucp_worker_query");
        if (attr.thread_mode != UCS_THREAD_MODE_MULTI) die("the library has no MULTI worker");
    }
    if (link_options.sleep) check(ucp_worker_get_efd(worker, &wakeup.fd), "ucp_worker_get_efd");
    team.progress = progress;
}

void link_publish_address(void)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    check(ucp_worker_query(worker, &attr), "ucp_worker_query");
    if (attr.address_length > TEAM_NOTE_SIZE) die("an address of %zu bytes", attr.address_length);
    memcpy(team_note(NOTE_ADDRESS, team.rank), attr.address, attr.address_length);
    ucp_worker_release_address(worker, attr.address);
}

/* A failure that matters reaches a request too; the peer's exit after the last round does not. */
static void on_peer_error(void *unused, ucp_ep_h ep, ucs_status_t status) {}

ucp_ep_h link_new_ep(int rank)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = team_note(NOTE_ADDRESS, rank),
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler.cb = on_peer_error};
    if (link_options.peer_errors)
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    ucp_ep_h ep;
    check(ucp_ep_create(worker, &params, &ep), "ucp_ep_create");
    return ep;
}

ucp_ep_h link_ep(int rank)
{
    if (!endpoints[rank]) endpoints[rank] = link_new_ep(rank);
    return endpoints[rank];
}

void link_greet(int rank)
{
    track_recv(ucp_tag_recv_nbx(worker, NULL, 0, GREETING_TAG | rank, ALL_BITS, &plain_recv_param));
    track_send(ucp_tag_send_nbx(link_ep(rank), NULL, 0, GREETING_TAG | team.rank, &send_param));
}

ucp_request_param_t link_param(ucp_request_param_t param, void *buffer, size_t length)
{
    if (!link_options.handles || length == 0) return param;
    ucp_mem_h *handle = &handles[buffer == payload.in];
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                              UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                              UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                .address = buffer,
                                .length = length,
                                .flags = link_options.map_flags};
    if (!*handle) check(ucp_mem_map(context, &map, handle), "ucp_mem_map");
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    param.memh = *handle;
    return param;
}

static bool busy(void) { return pending.sends > 0 || pending.recvs > 0; }

static void sleep_until_event(void)
{
    ucs_status_t status = ucp_worker_arm(worker);
    if (status == UCS_ERR_BUSY) return;
    check(status, "ucp_worker_arm");
    poll(&wakeup, 1, -1);
}

void link_step(void)
{
    if (ucp_worker_progress(worker)) return;
    if (link_options.sleep)
        sleep_until_event();
    else if (team.crowded)
        sched_yield();
}

void link_wait(void)
{
    while (busy()) {
        if (ucp_worker_progress(worker)) continue;
        if (link_options.sleep && busy())
            sleep_until_event();
        else if (team.crowded)
            sched_yield();
    }
}

void link_close(void)
{
    if (!worker) return;
    for (int rank = 0; rank < team.size; rank++) {
        if (!endpoints[rank]) continue;
        /* The peer may close first, so the outcome says nothing. */
        ucs_status_ptr_t request = ucp_ep_close_nbx(endpoints[rank], &(ucp_request_param_t){0});
        if (!UCS_PTR_IS_PTR(request)) continue;
        while (ucp_request_check_status(request) == UCS_INPROGRESS) {
            progress();
            sched_yield();
        }
        ucp_request_free(request);
    }
    team_meet_all();
    ucp_worker_destroy(worker);
    for (int index = 0; index < 2; index++) {
        if (handles[index]) check(ucp_mem_unmap(context, handles[index]), "ucp_mem_unmap");
    }
    if (!link_options.threads) ucp_cleanup(context);
}
