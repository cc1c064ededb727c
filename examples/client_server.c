/*
 * A server that listens on a socket address and sleeps until a client connects. It echoes the
 * client's message in capitals over a stream, and exits.
 *
 *     cc client_server.c -o client_server $(pkg-config --cflags --libs ucx)
 *     ./client_server listen 127.0.0.1 13337 &
 *     ./client_server connect 127.0.0.1 13337 'hello there'
 *
 * Port 0 takes any free port.
 */

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include "common.h"

#include <ctype.h>
#include <err.h>
#include <netdb.h>
#include <string.h>

enum { MESSAGE_SIZE = 256 };

static const ucp_request_param_t DEFAULTS;
static ucp_worker_h worker;

static void send_message(ucp_ep_h ep, const char message[MESSAGE_SIZE])
{
    check("send", finish(worker, ucp_stream_send_nbx(ep, message, MESSAGE_SIZE, &DEFAULTS)));
}

static void receive_message(ucp_ep_h ep, char message[MESSAGE_SIZE])
{
    ucp_request_param_t param = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
        .flags = UCP_STREAM_RECV_FLAG_WAITALL,
    };
    size_t length;
    ucs_status_ptr_t request = ucp_stream_recv_nbx(ep, message, MESSAGE_SIZE, &length, &param);

    check("receive", finish(worker, request));
    message[MESSAGE_SIZE - 1] = '\0';
}

static void on_disconnect(void *disconnected, ucp_ep_h ep, ucs_status_t status)
{
    (void)ep, (void)status;
    *(int *)disconnected = 1;
}

/* In peer error mode, requests fail when the peer is lost, and then the handler runs. */
static ucp_ep_h create_endpoint(ucp_ep_params_t params, int *disconnected)
{
    ucp_ep_h ep;

    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler = (ucp_err_handler_t){on_disconnect, disconnected};
    CHECK(ucp_ep_create(worker, &params, &ep));
    return ep;
}

static void close_endpoint(ucp_ep_h ep, uint32_t flags)
{
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};

    /* Whatever the status, the endpoint is gone. */
    finish(worker, ucp_ep_close_nbx(ep, &param));
}

static void sleep_until(const int *done)
{
    while (!*done) {
        if (ucp_worker_progress(worker) == 0 && !*done) {
            CHECK(ucp_worker_wait(worker));
        }
    }
}

struct server {
    ucp_listener_h listener;
    ucp_conn_request_h client;
    int has_client;
};

static void on_client(ucp_conn_request_h client, void *arg)
{
    struct server *server = arg;

    if (server->has_client) {
        ucp_listener_reject(server->listener, client);
    } else {
        server->client = client;
        server->has_client = 1;
    }
}

static void serve(ucs_sock_addr_t address)
{
    struct server server = {0};
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = address,
        .conn_handler = {on_client, &server},
    };
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_ep_params_t accept = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST};
    char port[NI_MAXSERV], message[MESSAGE_SIZE];
    int disconnected = 0;
    ucp_ep_h ep;

    CHECK(ucp_listener_create(worker, &params, &server.listener));
    CHECK(ucp_listener_query(server.listener, &bound));
    getnameinfo((struct sockaddr *)&bound.sockaddr, address.addrlen, NULL, 0, port, sizeof(port),
                NI_NUMERICSERV);
    printf("listening on port %s\n", port);
    fflush(stdout);

    sleep_until(&server.has_client);
    accept.conn_request = server.client;
    ep = create_endpoint(accept, &disconnected);

    receive_message(ep, message);
    for (char *c = message; *c; c++) {
        *c = toupper((unsigned char)*c);
    }
    send_message(ep, message);

    sleep_until(&disconnected);
    close_endpoint(ep, UCP_EP_CLOSE_FLAG_FORCE);
    ucp_listener_destroy(server.listener);
}

static void ask(ucs_sock_addr_t address, const char *text)
{
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
        .sockaddr = address,
    };
    char message[MESSAGE_SIZE] = "";
    int disconnected = 0;
    ucp_ep_h ep;

    if (snprintf(message, MESSAGE_SIZE, "%s", text) >= MESSAGE_SIZE) {
        errx(EXIT_FAILURE, "the message is longer than %d bytes", MESSAGE_SIZE - 1);
    }
    ep = create_endpoint(params, &disconnected);
    send_message(ep, message);
    receive_message(ep, message);
    puts(message);
    close_endpoint(ep, 0);
}

int main(int argc, char **argv)
{
    int is_server = argc == 4 && strcmp(argv[1], "listen") == 0;
    int is_client = argc == 5 && strcmp(argv[1], "connect") == 0;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM}, *found;
    ucs_sock_addr_t address;
    ucp_context_h context;
    int error;

    if (!is_server && !is_client) {
        errx(2, "usage: listen HOST PORT | connect HOST PORT MESSAGE");
    }
    if ((error = getaddrinfo(argv[2], argv[3], &hints, &found)) != 0) {
        errx(EXIT_FAILURE, "%s port %s: %s", argv[2], argv[3], gai_strerror(error));
    }
    address = (ucs_sock_addr_t){found->ai_addr, found->ai_addrlen};

    worker = open_worker(UCP_FEATURE_STREAM | UCP_FEATURE_WAKEUP, &context);
    if (is_server) {
        serve(address);
    } else {
        ask(address, argv[4]);
    }
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    freeaddrinfo(found);
    return EXIT_SUCCESS;
}
