/* Connection managers. UCX calls back on a thread of its own, so callbacks only leave notes. */

#include "rig.h"

#include <arpa/inet.h>

struct end {
    uct_ep_h ep;
    uct_conn_request_h request;
    _Atomic int resolved, introduced, connected, disconnected;
    ucs_status_t status;
    size_t length;
    char data[4096], device[UCT_DEVICE_NAME_MAX];
};

static struct side side;
static uct_cm_h cm;
static uct_listener_h listener;
static struct sockaddr_in address = {.sin_family = AF_INET};
static struct end client, server;
static size_t longest;

static void keep_data(struct end *end, const uct_cm_remote_data_t *remote)
{
    CHECK(remote->field_mask & UCT_CM_REMOTE_DATA_FIELD_CONN_PRIV_DATA_LENGTH);
    memcpy(end->data, remote->conn_priv_data, end->length = remote->conn_priv_data_length);
}

static void on_request(uct_listener_h from, void *end,
                       const uct_cm_listener_conn_request_args_t *args)
{
    const struct sockaddr_in *peer = (const void *)args->client_address.addr;
    CHECK(from == listener && end == &server);
    CHECK(peer->sin_addr.s_addr == address.sin_addr.s_addr && peer->sin_port != address.sin_port);
    keep_data(&server, args->remote_data);
    strcpy(server.device, args->dev_name);
    server.request = args->conn_request;
    server.introduced++;
}

static ucs_status_t on_resolved(void *end, const uct_cm_ep_resolve_args_t *args)
{
    if ((client.status = args->status) == UCS_OK) {
        strcpy(client.device, args->dev_name);
    }
    client.resolved++;
    return UCS_OK;
}

static void on_connected(uct_ep_h ep, void *end, const uct_cm_ep_client_connect_args_t *args)
{
    if ((client.status = args->status) == UCS_OK) {
        keep_data(&client, args->remote_data);
    }
    client.connected++;
}

static void on_confirmed(uct_ep_h ep, void *end, const uct_cm_ep_server_conn_notify_args_t *args)
{
    server.status = args->status;
    server.connected++;
}

static void on_disconnected(uct_ep_h ep, void *end)
{
    ((struct end *)end)->disconnected++;
}

static ssize_t pack(void *end, const uct_cm_ep_priv_data_pack_args_t *args, void *data)
{
    pattern_fill(data, longest, end == &client);
    return longest;
}

static ucs_status_t try_listen(uct_listener_h *result)
{
    uct_listener_params_t params = {
        .field_mask = UCT_LISTENER_PARAM_FIELD_CONN_REQUEST_CB | UCT_LISTENER_PARAM_FIELD_USER_DATA,
        .conn_request_cb = on_request,
        .user_data = &server};
    return uct_listener_create(cm, (void *)&address, sizeof(address), &params, result);
}

static void open_and_listen(void)
{
    uct_cm_config_t *config;
    uct_cm_attr_t attr = {UCT_CM_ATTR_FIELD_MAX_CONN_PRIV};
    uct_listener_attr_t bound = {UCT_LISTENER_ATTR_FIELD_SOCKADDR};
    side.worker = engine_open();
    domain_open(&side);
    CHECK_OK(uct_cm_config_read(side.component, NULL, NULL, &config));
    CHECK_OK(uct_cm_open(side.component, side.worker, config, &cm));
    uct_config_release(config);
    CHECK_OK(uct_cm_query(cm, &attr));
    CHECK((longest = attr.max_conn_priv) >= 2048 && longest < sizeof(client.data));
    /* UCX's own figure counts a header that its pack callback may not use. */
    longest -= is_rucx() ? 0 : 32;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    CHECK_OK(try_listen(&listener));
    CHECK_OK(uct_listener_query(listener, &bound));
    memcpy(&address, &bound.sockaddr, sizeof(address));
    CHECK(address.sin_port != 0);
}

static void close_all(void)
{
    uct_ep_h eps[] = {client.ep, server.ep};
    for (size_t i = 0; i < COUNT_OF(eps); i++) {
        if (eps[i]) {
            uct_ep_destroy(eps[i]);
        }
    }
    if (listener) {
        uct_listener_destroy(listener);
    }
    uct_cm_close(cm);
    uct_md_close(side.md);
    engine_close(side.worker);
}

static ucs_status_t create(struct end *end, uint64_t fields)
{
    ucs_sock_addr_t where = {(void *)&address, sizeof(address)};
    fields |= end == &client
                  ? UCT_EP_PARAM_FIELD_SOCKADDR | UCT_EP_PARAM_FIELD_SOCKADDR_CONNECT_CB_CLIENT
                  : UCT_EP_PARAM_FIELD_CONN_REQUEST | UCT_EP_PARAM_FIELD_SOCKADDR_NOTIFY_CB_SERVER;
    uct_ep_params_t params = {.field_mask = fields | UCT_EP_PARAM_FIELD_CM |
                                            UCT_EP_PARAM_FIELD_USER_DATA |
                                            UCT_EP_PARAM_FIELD_SOCKADDR_CB_FLAGS |
                                            UCT_EP_PARAM_FIELD_SOCKADDR_DISCONNECT_CB,
                              .cm = cm,
                              .user_data = end,
                              .sockaddr = &where,
                              .conn_request = end->request,
                              .sockaddr_cb_flags = UCT_CB_FLAG_ASYNC,
                              .sockaddr_pack_cb = pack,
                              .cm_resolve_cb = on_resolved,
                              .sockaddr_cb_client = on_connected,
                              .sockaddr_cb_server = on_confirmed,
                              .disconnect_cb = on_disconnected,
                              .private_data = "welcome",
                              .private_data_length = 8};
    return uct_ep_create(&params, &end->ep);
}

static void knock(void)
{
    open_and_listen();
    CHECK_OK(create(&client, UCT_EP_PARAM_FIELD_SOCKADDR_PACK_CB));
    DRIVE_UNTIL(server.introduced);
    CHECK_EQ(server.length, longest);
    CHECK_PATTERN(server.data, longest, true);
    CHECK(!strcmp(server.device, "lo"));
}

static void confirm(void)
{
    DRIVE_UNTIL(client.connected);
    CHECK_OK(client.status);
    CHECK_EQ(server.connected, 0);
    CHECK_OK(uct_cm_client_ep_conn_notify(client.ep));
    DRIVE_UNTIL(server.connected);
    CHECK_OK(server.status);
}

CASE(connect_and_disconnect, tcp)
{
    knock();
    CHECK_STATUS(uct_ep_disconnect(client.ep, 0), UCS_ERR_BUSY);
    CHECK_OK(create(&server, UCT_EP_PARAM_FIELD_SOCKADDR_PACK_CB));
    CHECK_STATUS(uct_ep_disconnect(server.ep, 0), UCS_ERR_BUSY);
    confirm();
    CHECK_EQ(client.length, longest);
    CHECK_PATTERN(client.data, longest, false);

    CHECK_OK(uct_ep_disconnect(client.ep, 0));
    CHECK_OK(COMPLETE(uct_ep_flush(client.ep, 0, COMP)));
    DRIVE_UNTIL(server.disconnected);
    CHECK_STATUS(uct_ep_disconnect(client.ep, 0), UCS_INPROGRESS);
    CHECK_OK(uct_ep_disconnect(server.ep, 0));
    DRIVE_UNTIL(client.disconnected);
    CHECK_STATUS(uct_ep_disconnect(client.ep, 0), UCS_ERR_NOT_CONNECTED);
    CHECK(client.disconnected == 1 && server.disconnected == 1);
    close_all();
}

/* UCX reports a failure only to a client that begins this way. */
static void resolve_and_knock(void)
{
    uct_ep_connect_params_t params = {UCT_EP_CONNECT_PARAM_FIELD_PRIVATE_DATA |
                                          UCT_EP_CONNECT_PARAM_FIELD_PRIVATE_DATA_LENGTH,
                                      "hello", 6};
    open_and_listen();
    CHECK_OK(create(&client, UCT_EP_PARAM_FIELD_CM_RESOLVE_CB));
    DRIVE_UNTIL(client.resolved);
    CHECK_OK(client.status);
    CHECK(!strcmp(client.device, "lo"));
    CHECK_OK(uct_ep_connect(client.ep, &params));
    DRIVE_UNTIL(server.introduced);
    CHECK(!strcmp(server.data, "hello"));
}

CASE(resolve_then_connect_then_vanish, tcp)
{
    resolve_and_knock();
    CHECK_OK(create(&server, UCT_EP_PARAM_FIELD_PRIV_DATA | UCT_EP_PARAM_FIELD_PRIV_DATA_LENGTH));
    confirm();
    CHECK(!strcmp(client.data, "welcome"));

    uct_ep_destroy(client.ep);
    client.ep = NULL;
    DRIVE_UNTIL(server.disconnected);
    close_all();
}

CASE(reject, tcp)
{
    resolve_and_knock();
    CHECK_OK(uct_listener_reject(listener, server.request));
    DRIVE_UNTIL(client.connected);
    CHECK_STATUS(client.status, UCS_ERR_REJECTED);
    close_all();
}

CASE(a_listener_that_ends_rejects_those_who_wait, tcp, rucx_only)
{
    knock();
    uct_listener_destroy(listener);
    listener = NULL;
    DRIVE_UNTIL(client.connected);
    CHECK_STATUS(client.status, UCS_ERR_REJECTED);
    close_all();
}

CASE(a_port_in_use_and_one_that_is_not, tcp)
{
    uct_listener_h second;
    open_and_listen();
    CHECK_STATUS(try_listen(&second), UCS_ERR_BUSY);
    uct_listener_destroy(listener);
    listener = NULL;
    CHECK_OK(create(&client, UCT_EP_PARAM_FIELD_CM_RESOLVE_CB));
    DRIVE_UNTIL(client.resolved && (client.status != UCS_OK || client.connected));
    CHECK(UCS_STATUS_IS_ERR(client.status));
    close_all();
}

CASE(misuse, tcp, rucx_only)
{
    uct_ep_connect_params_t params = {UCT_EP_CONNECT_PARAM_FIELD_PRIVATE_DATA |
                                          UCT_EP_CONNECT_PARAM_FIELD_PRIVATE_DATA_LENGTH,
                                      client.data};
    knock();
    CHECK_STATUS(uct_ep_connect(client.ep, &params), UCS_ERR_INVALID_PARAM);
    params.private_data_length = longest + 1;
    CHECK_STATUS(uct_ep_connect(client.ep, &params), UCS_ERR_BUFFER_TOO_SMALL);
    CHECK_STATUS(uct_cm_client_ep_conn_notify(client.ep), UCS_ERR_NOT_CONNECTED);
    CHECK_STATUS(uct_ep_am_short(client.ep, AM_ID, 0, NULL, 0), UCS_ERR_UNSUPPORTED);
    CHECK_STATUS(uct_ep_check(client.ep, 0, NULL), UCS_ERR_UNSUPPORTED);
    CHECK_STATUS(uct_listener_reject(listener, &server), UCS_ERR_INVALID_PARAM);
    close_all();
}
