/* One client after another floods a server and is killed, while a steady client keeps talking. */
#include "common.h"

enum { WINDOW = 8, MAX_LENGTH = 1 << 20, WARM_UP_KILLS = 10 };

/* The top byte of a tag. */
enum kind { FLOOD = 1, INTRODUCTION };
static const ucp_tag_t KIND_MASK = 0xffULL << 56;

static ucp_tag_t tag_of(enum kind kind)
{
    return (ucp_tag_t)kind << 56;
}

/* What the server is told after each kill. */
enum command { CONTINUE, REPORT };

struct flooder {
    const void *server_address;
    uint64_t seed;
};

/* Every other flooder sends its address, so that the server holds an endpoint to it. */
static void be_flooder(struct peer *parent, void *arg)
{
    struct flooder *flooder = arg;
    struct node node = node_open(FEATURES);
    struct ep_failure failure;
    struct op sends[WINDOW];
    ucp_ep_h ep = ep_open(node.worker, flooder->server_address, &failure);
    ucp_tag_t tag = tag_of(FLOOD) | flooder->seed;
    void *data = pattern_new(MAX_LENGTH, tag);
    peer_send(parent, "", 1);
    if (flooder->seed % 2) {
        size_t length;
        void *address = worker_address(node.worker, &length);
        CHECK_OK(WAIT(ucp_tag_send_nbx(ep, address, length, tag_of(INTRODUCTION), NO_PARAM)));
    }
    for (size_t i = 0;; i++) {
        if (i >= WINDOW) {
            CHECK_OK(OP_WAIT(&sends[i % WINDOW]));
        }
        op_start_send(&sends[i % WINDOW], ep, data, random_size(&flooder->seed, MAX_LENGTH), tag);
    }
}

static struct {
    struct link steady;
    struct op receives[WINDOW], ping;
    char buffers[WINDOW][MAX_LENGTH];
    uint64_t ping_word;
    long flood_messages;
    long pings;
    long flooder_eps;
} server;

static void on_flooder_death(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    ucp_request_param_t force = {0};
    void *request = ucp_ep_close_nbx(ep, with_flags(&force, UCP_EP_CLOSE_FLAG_FORCE));
    if (UCS_PTR_IS_PTR(request)) {
        ucp_request_free(request);
    }
    server.flooder_eps--;
}

static void meet_flooder(ucp_worker_h worker)
{
    char address[4096];
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message = ucp_tag_probe_nb(worker, tag_of(INTRODUCTION), KIND_MASK, 1, &info);
    if (!message ||
        WAIT(ucp_tag_msg_recv_nbx(worker, address, sizeof(address), message, NO_PARAM)) != UCS_OK) {
        return;
    }
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (ucp_address_t *)address,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler.cb = on_flooder_death,
    };
    /* The flooder may be dead already. */
    server.flooder_eps += ucp_ep_create(worker, &params, &(ucp_ep_h){0}) == UCS_OK;
}

static void post_receive(ucp_worker_h worker, int i)
{
    struct op *op = &server.receives[i];
    op_start(op, ucp_tag_recv_nbx(worker, server.buffers[i], MAX_LENGTH, tag_of(FLOOD), KIND_MASK,
                                  op_tag_recv(op)));
}

static void post_ping(ucp_worker_h worker)
{
    op_start_recv(&server.ping, worker, &server.ping_word, sizeof(server.ping_word), 0);
}

/* A message cut short by the kill fails its receive; one that succeeds must be whole. */
static void serve_once(void)
{
    ucp_worker_h worker = server.steady.node.worker;
    for (int i = 0; i < WINDOW; i++) {
        struct op *op = &server.receives[i];
        if (op_done(op)) {
            if (OP_WAIT(op) == UCS_OK) {
                CHECK_PATTERN(server.buffers[i], op->info.length, op->info.sender_tag);
                server.flood_messages++;
            }
            post_receive(worker, i);
        }
    }
    if (op_done(&server.ping)) {
        CHECK_OK(OP_WAIT(&server.ping));
        send_pattern(server.steady.ep, 8, server.ping_word);
        server.pings++;
        post_ping(worker);
    }
    meet_flooder(worker);
}

static bool serve_until_command(struct peer *parent)
{
    serve_once();
    return peer_readable(parent);
}

/* A receive that waits for the rest of a dead client's message cannot be cancelled, and hangs this. */
static void cancel_receive(ucp_worker_h worker, int i)
{
    for (struct op *op = &server.receives[i];; post_receive(worker, i)) {
        if (!op_done(op)) {
            ucp_request_cancel(worker, op->request);
        }
        if (OP_WAIT(op) == UCS_ERR_CANCELED) {
            return;
        }
    }
}

static void ping_steadily(struct peer *parent, void *arg)
{
    struct link link;
    double longest = 0;
    uint64_t pings = 0;
    link_open(&link, parent, FEATURES, PEER_ERROR_MODE);
    for (; !peer_readable(parent); usleep(500)) {
        double start = now();
        pings++;
        CHECK_OK(WAIT(ucp_tag_send_nbx(link.ep, &pings, sizeof(pings), 0, NO_PARAM)));
        recv_pattern(link.node.worker, 8, pings);
        longest = now() - start > longest ? now() - start : longest;
    }
    figure("pings", pings);
    figure("longest_ping_ms", longest * 1e3);
    peer_recv(parent, &(char){0}, 1);
    peer_send(parent, "", 1);
    link_close(&link, parent);
}

static void serve(struct peer *parent, void *arg)
{
    struct peer client = peer_spawn(ping_steadily, NULL);
    struct usage before = {0};
    long kills = 0;
    link_open(&server.steady, &client, FEATURES, PEER_ERROR_MODE);
    ucp_worker_h worker = server.steady.node.worker;
    memset(server.buffers, 0, sizeof(server.buffers));
    for (int i = 0; i < WINDOW; i++) {
        post_receive(worker, i);
    }
    post_ping(worker);
    send_address(worker, parent);

    for (char command = CONTINUE; command == CONTINUE;) {
        /* One wait per kill, so that the deadline does not depend on their number. */
        WAIT_UNTIL(serve_until_command(parent));
        peer_recv(parent, &command, 1);
        long pings = server.pings;
        WAIT_UNTIL((serve_once(), server.flooder_eps == 0 && server.pings > pings));
        if (++kills == WARM_UP_KILLS) {
            before = usage_now();
        }
        peer_send(parent, "", 1);
    }
    peer_send(&client, "", 1);
    WAIT_UNTIL(serve_until_command(&client));
    peer_recv(&client, &(char){0}, 1);
    WAIT_UNTIL((serve_once(), open_descriptors() <= before.descriptors));
    for (int i = 0; i < WINDOW; i++) {
        cancel_receive(worker, i);
    }
    usage_report_growth(before);
    figure("flood_messages", server.flood_messages);

    ucp_request_cancel(worker, server.ping.request);
    CHECK_STATUS(OP_WAIT(&server.ping), UCS_ERR_CANCELED);
    link_close(&server.steady, &client);
}

/* Options: kills, seed. */
CASE(flood)
{
    uint64_t random = option_long("seed", 1);
    long kills = WARM_UP_KILLS + option_long("kills", 30);
    struct peer server = peer_spawn(serve, NULL);
    void *address = peer_recv_blob(&server, NULL);
    for (long kill = 1; kill <= kills; kill++) {
        struct peer flooder = peer_spawn(be_flooder, &(struct flooder){address, kill});
        peer_recv(&flooder, &(char){0}, 1);
        /* Every third delay is short enough to hit the handshake. */
        usleep(kill % 3 ? random_below(&random, 30000) : random_size(&random, 4000));
        peer_kill(&flooder);
        peer_send(&server, &(char){kill < kills ? CONTINUE : REPORT}, 1);
        peer_recv(&server, &(char){0}, 1);
    }
    free(address);
}
