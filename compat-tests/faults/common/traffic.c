#include "common.h"

#include <arpa/inet.h>
#include <poll.h>

static const ucp_tag_t EXCHANGE_TAG = 0xecULL << 56;

void link_open(struct link *link, struct peer *peer, uint64_t features, enum error_mode mode)
{
    *link = (struct link){.node = node_open(features)};
    link->ep =
        ep_open_to_peer(link->node.worker, peer, mode == PEER_ERROR_MODE ? &link->failure : NULL);
    exchange(link->node.worker, link->ep, 8);
}

void link_close(struct link *link, struct peer *peer)
{
    CHECK_EQ(link->failure.calls, 0);
    peer_barrier(peer);
    /* Either end may see the other's close first. */
    ep_close(link->ep, 0);
    peer_barrier(peer);
    node_close(&link->node);
}

void exchange(ucp_worker_h worker, ucp_ep_h ep, size_t length)
{
    struct op send;
    ucp_tag_t tag = EXCHANGE_TAG | length;
    void *data = pattern_new(length, tag);
    op_start_send(&send, ep, data, length, tag);
    recv_pattern(worker, length, tag);
    CHECK_OK(OP_WAIT(&send));
    free(data);
}

void exchange_all_sizes(ucp_worker_h worker, ucp_ep_h ep)
{
    static const size_t lengths[] = {0, 8, 3000, 64 * KIB + 1, 3 * MIB + 5};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        exchange(worker, ep, lengths[i]);
    }
}

void report_lane(ucp_ep_h ep)
{
    printf("lane=%s\n", ep_uses(ep, "tcp") ? "tcp" : ep_uses(ep, "posix") ? "posix" : "other");
}

void send_address(ucp_worker_h worker, struct peer *peer)
{
    size_t length;
    void *address = worker_address(worker, &length);
    peer_send_blob(peer, address, length);
    free(address);
}

ucp_ep_h ep_open_to_sent_address(ucp_worker_h worker, struct peer *peer, struct ep_failure *failure)
{
    void *address = peer_recv_blob(peer, NULL);
    ucp_ep_h ep = ep_open(worker, address, failure);
    free(address);
    return ep;
}

static ucs_status_t try_delivery(ucp_ep_h ep, ucp_tag_t tag)
{
    uint64_t word;
    pattern_fill(&word, sizeof(word), tag);
    return WAIT(ucp_tag_send_sync_nbx(ep, &word, sizeof(word), tag, NO_PARAM));
}

ucs_status_t deliver_once(ucp_worker_h worker, const void *address, ucp_tag_t tag)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    struct ep_failure failure;
    ucp_ep_h ep;
    ep_watch(&params, &failure);
    ucs_status_t status = ucp_ep_create(worker, &params, &ep);
    if (status != UCS_OK) {
        return status;
    }
    status = try_delivery(ep, tag);
    if (status == UCS_OK) {
        return ep_close(ep, 0);
    }
    WAIT_UNTIL(failure.calls);
    CHECK_STATUS(failure.status, status);
    CHECK(UCS_STATUS_IS_ERR(try_delivery(ep, tag)));
    ep_close(ep, UCP_EP_CLOSE_FLAG_FORCE);
    return status;
}

void send_delivery(ucp_ep_h ep, ucp_tag_t tag)
{
    CHECK_OK(try_delivery(ep, tag));
}

void recv_delivery(ucp_worker_h worker, ucp_tag_t tag)
{
    recv_pattern(worker, sizeof(uint64_t), tag);
}

ucs_status_ptr_t fetch_add(ucp_ep_h ep, uint64_t address, ucp_rkey_h rkey, uint64_t *old,
                           ucp_request_param_t *param)
{
    static const uint64_t one = 1;
    param->reply_buffer = old;
    with_attr(with_datatype(param, ucp_dt_make_contig(8)), UCP_OP_ATTR_FIELD_REPLY_BUFFER);
    return ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, address, rkey, param);
}

bool sleep_on_worker(ucp_worker_h worker, int milliseconds)
{
    struct pollfd event = {.events = POLLIN};
    CHECK_OK(ucp_worker_get_efd(worker, &event.fd));
    if (ucp_worker_progress(worker)) {
        return true;
    }
    ucs_status_t status = ucp_worker_arm(worker);
    if (status == UCS_ERR_BUSY) {
        return true;
    }
    CHECK_OK(status);
    return poll(&event, 1, milliseconds) != 0;
}

static void on_request(ucp_conn_request_h request, void *arg)
{
    struct door *door = arg;
    CHECKF(!door->request, "a second connection request arrived");
    door->request = request;
}

void door_open(struct door *door, ucp_worker_h worker)
{
    struct sockaddr_in any = {.sin_family = AF_INET};
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&any, sizeof(any)},
        .conn_handler = {on_request, door},
    };
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    *door = (struct door){.worker = worker};
    CHECK_OK(ucp_listener_create(worker, &params, &door->listener));
    CHECK_OK(ucp_listener_query(door->listener, &attr));
    door->port = ntohs(((struct sockaddr_in *)&attr.sockaddr)->sin_port);
}

ucp_ep_h door_accept(struct door *door, struct ep_failure *failure)
{
    WAIT_UNTIL(door->request);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                              .conn_request = door->request};
    ucp_ep_h ep;
    door->request = NULL;
    ep_watch(&params, failure);
    CHECK_OK(ucp_ep_create(door->worker, &params, &ep));
    return ep;
}

ucp_ep_h door_connect(ucp_worker_h worker, const char *ip, uint16_t port,
                      struct ep_failure *failure)
{
    struct sockaddr_in server = {.sin_family = AF_INET, .sin_port = htons(port)};
    CHECK(inet_pton(AF_INET, ip, &server.sin_addr) == 1);
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = {(struct sockaddr *)&server, sizeof(server)},
    };
    ucp_ep_h ep;
    ep_watch(&params, failure);
    CHECK_OK(ucp_ep_create(worker, &params, &ep));
    return ep;
}
