/* Connections to a worker and a listener from something that is not a peer. The sockets are those
 * that this process itself listens on. */
#include "common.h"

#include <arpa/inet.h>
#include <poll.h>

enum { MAX_SOCKETS = 16, SILENT_PER_SOCKET = 50, NOISY_PER_SOCKET = 50, LATE_TAG = 1 };

struct socket_name {
    struct sockaddr_storage address;
    socklen_t length;
    int type;
    bool is_for_clients;
};

static int socket_option(int fd, int name)
{
    int value = 0;
    getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof(value)});
    return value;
}

/* Linux takes a connection to the wildcard address for one to the loopback address. */
static size_t own_listening_sockets(struct socket_name *names)
{
    size_t count = 0;
    for (int fd = 0; fd < 1024; fd++) {
        if (socket_option(fd, SO_ACCEPTCONN)) {
            CHECK(count < MAX_SOCKETS);
            struct socket_name *name = &names[count++];
            name->length = sizeof(name->address);
            name->type = socket_option(fd, SO_TYPE);
            CHECK_SYS(getsockname(fd, (struct sockaddr *)&name->address, &name->length));
        }
    }
    return count;
}

static int dial(const struct socket_name *name, int mark)
{
    int fd = socket(name->address.ss_family, name->type, 0);
    struct timeval patience = {.tv_sec = 10};
    CHECK_SYS(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience)));
    if (mark) {
        CHECK_SYS(setsockopt(fd, SOL_SOCKET, SO_MARK, &mark, sizeof(mark)));
    }
    CHECK_SYS(connect(fd, (const struct sockaddr *)&name->address, name->length));
    return fd;
}

/* Discards whatever the other end has said. */
static bool was_dropped(int fd)
{
    char answer[4096];
    ssize_t count = recv(fd, answer, sizeof(answer), MSG_DONTWAIT);
    return count == 0 || (count < 0 && errno != EAGAIN);
}

static void say_and_be_dropped(const struct socket_name *name, const void *data, size_t length)
{
    int fd = dial(name, 0);
    /* The connection may be dropped before all of it is out. */
    send(fd, data, length, MSG_NOSIGNAL);
    WAIT_UNTIL(was_dropped(fd));
    close(fd);
}

static void make_noise(const struct socket_name *name)
{
    static char data[128 << 10];
    uint64_t random = 1;
    for (int i = 0; i < NOISY_PER_SOCKET; i++) {
        size_t length = KIB + random_size(&random, sizeof(data) - KIB);
        pattern_fill(data, length, i);
        say_and_be_dropped(name, data, length);
        /* A port scanner leaves at once, or after a few bytes. */
        int fd = dial(name, 0);
        send(fd, data, i, MSG_NOSIGNAL);
        close(fd);
    }
    say_and_be_dropped(name, memset(data, 0, sizeof(data)), sizeof(data));
    say_and_be_dropped(name, memset(data, 0xff, sizeof(data)), sizeof(data));
}

static void be_stranger(struct peer *parent, void *arg)
{
    static const char http[] = "GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n";
    const char *kind = option("kind", "noise");
    /* A listener waits for the silent ones, which may be clients on UCX. */
    int silent[MAX_SOCKETS * SILENT_PER_SOCKET], awaited[MAX_SOCKETS * SILENT_PER_SOCKET];
    size_t bytes, silent_count = 0, awaited_count = 0;
    struct socket_name *names = peer_recv_blob(parent, &bytes);
    for (size_t i = 0; i < bytes / sizeof(*names); i++) {
        note("socket %zu, of family %d", i, names[i].address.ss_family);
        if (!strcmp(kind, "noise")) {
            make_noise(&names[i]);
        } else if (!strcmp(kind, "http")) {
            say_and_be_dropped(&names[i], http, strlen(http));
        } else {
            for (int n = 0; n < SILENT_PER_SOCKET; n++) {
                int fd = dial(&names[i], 0);
                *(names[i].is_for_clients ? &awaited[awaited_count++] : &silent[silent_count++]) = fd;
            }
        }
    }
    peer_send(parent, "", 1);
    while (silent_count) {
        WAIT_UNTIL((usleep(1000), was_dropped(silent[silent_count - 1])));
        close(silent[--silent_count]);
    }
    while (awaited_count) {
        int fd = awaited[--awaited_count];
        CHECK(!was_dropped(fd));
        CHECK_SYS(shutdown(fd, SHUT_WR));
        WAIT_UNTIL(was_dropped(fd));
        close(fd);
    }
    peer_send(parent, "", 1);
    free(names);
}

enum command { EXCHANGE, CONNECT_ANEW, LEAVE };

static void be_real_peer(struct peer *parent, void *arg)
{
    struct link link;
    uint16_t port;
    link_open(&link, parent, FEATURES, PEER_ERROR_MODE);
    peer_recv(parent, &port, sizeof(port));
    for (char command; peer_recv(parent, &command, 1), command != LEAVE;) {
        if (command == EXCHANGE) {
            exchange(link.node.worker, link.ep, 20000);
            continue;
        }
        struct node late = node_open(FEATURES);
        struct ep_failure failure;
        void *address = peer_recv_blob(parent, NULL);
        CHECK_OK(deliver_once(late.worker, address, LATE_TAG));
        ucp_ep_h ep = door_connect(late.worker, "127.0.0.1", port, &failure);
        send_delivery(ep, LATE_TAG);
        CHECK_OK(ep_close(ep, 0));
        node_close(&late);
        free(address);
    }
    link_close(&link, parent);
}

static void talk_until_stranger_speaks(struct link *link, struct peer *real, struct peer *stranger)
{
    do {
        peer_send(real, &(char){EXCHANGE}, 1);
        exchange(link->node.worker, link->ep, 20000);
        usleep(1000);
    } while (!peer_readable(stranger));
    peer_recv(stranger, &(char){0}, 1);
}

static void admit_newcomer(struct door *door, struct peer *real)
{
    struct ep_failure failure;
    CHECKF(!door->request, "a stranger got as far as the listener's owner");
    peer_send(real, &(char){CONNECT_ANEW}, 1);
    send_address(door->worker, real);
    recv_delivery(door->worker, LATE_TAG);
    ucp_ep_h ep = door_accept(door, &failure);
    recv_delivery(door->worker, LATE_TAG);
    WAIT_UNTIL(failure.calls);
    ep_close(ep, UCP_EP_CLOSE_FLAG_FORCE);
}

/* Option: kind, one of noise, http and silence. */
CASE(strangers)
{
    struct peer real = peer_spawn(be_real_peer, NULL);
    struct peer stranger = peer_spawn(be_stranger, NULL);
    struct socket_name names[MAX_SOCKETS] = {0};
    struct link link;
    struct door door;
    link_open(&link, &real, FEATURES, PEER_ERROR_MODE);
    door_open(&door, link.node.worker);
    peer_send(&real, &door.port, sizeof(door.port));
    admit_newcomer(&door, &real);
    progress_for(0.05);

    size_t count = own_listening_sockets(names), unix_count = 0;
    for (size_t i = 0; i < count; i++) {
        unix_count += names[i].address.ss_family == AF_UNIX;
        in_port_t port = ((struct sockaddr_in *)&names[i].address)->sin_port;
        names[i].is_for_clients = names[i].address.ss_family != AF_UNIX && ntohs(port) == door.port;
    }
    figure("unix_sockets", unix_count);
    figure("tcp_sockets", count - unix_count);
    struct usage before = usage_now();
    peer_send_blob(&stranger, names, count * sizeof(names[0]));

    talk_until_stranger_speaks(&link, &real, &stranger);
    figure("peak_bytes", resident_bytes() - before.bytes);
    admit_newcomer(&door, &real);
    talk_until_stranger_speaks(&link, &real, &stranger);
    usage_report_growth(before);

    CHECK(!door.request);
    ucp_listener_destroy(door.listener);
    peer_send(&real, &(char){LEAVE}, 1);
    link_close(&link, &real);
}

/* The test redirects connections without this mark to the relay's port. */
enum { DIRECT_MARK = 1, RELAY_PORT = 7000, WINDOW = 8 };
static const size_t UNCHANGED = SIZE_MAX;

struct flow {
    unsigned char bytes[4096];
    size_t length;
};

struct recording {
    struct flow said, answered;
    size_t hello;     /* how much the client said before the first answer */
    size_t handshake; /* and before the last */
};

static long deliveries;

static ucs_status_t count_delivery(void *arg, const void *header, size_t header_length, void *data,
                                   size_t length, const ucp_am_recv_param_t *param)
{
    deliveries++;
    return UCS_OK;
}

/* Sends one message, on a new connection, to each address that it is given. */
static void be_relayed_client(struct peer *parent, void *arg)
{
    for (bool again; peer_recv(parent, &again, sizeof(again)), again;) {
        struct node node = node_open(FEATURES);
        ucp_ep_h ep = ep_open_to_sent_address(node.worker, parent, NULL);
        WAIT(ucp_am_send_nbx(ep, 0, NULL, 0, "hello", 5, NO_PARAM));
        peer_barrier(parent);
        node_close(&node);
    }
}

static bool is_readable(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) > 0;
}

/* Passes on what has arrived, with byte `changed` altered. False once `from` is closed. */
static bool pass_on(int from, int to, struct flow *flow, size_t changed)
{
    unsigned char *end = flow->bytes + flow->length;
    ssize_t count = recv(from, end, sizeof(flow->bytes) - flow->length, MSG_DONTWAIT);
    if (count <= 0) {
        return count < 0 && errno == EAGAIN;
    }
    if (changed >= flow->length && changed < flow->length + count) {
        flow->bytes[changed] ^= 1;
    }
    flow->length += count;
    send(to, end, count, MSG_NOSIGNAL);
    return true;
}

static bool relay_once(int client, int server, struct recording *recording, size_t changed)
{
    size_t answered = recording->answered.length;
    bool open = pass_on(server, client, &recording->answered, UNCHANGED);
    if (recording->answered.length > answered) {
        recording->hello = recording->hello ?: recording->said.length;
        recording->handshake = recording->said.length;
    }
    return open && pass_on(client, server, &recording->said, changed);
}

struct target {
    ucp_worker_h worker;
    struct socket_name socket;
};

/* Whether a client's message arrives through a relay that alters its byte `changed`. */
static bool relay(struct target *target, struct peer *peer, struct recording *recording,
                  size_t changed)
{
    struct sockaddr_in name = {.sin_family = AF_INET, .sin_port = htons(RELAY_PORT)};
    long before = deliveries;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK_SYS(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    CHECK_SYS(bind(listener, (struct sockaddr *)&name, sizeof(name)));
    CHECK_SYS(listen(listener, 1));
    peer_send(peer, &(bool){true}, sizeof(bool));
    send_address(target->worker, peer);
    WAIT_UNTIL(is_readable(listener));
    int client = accept(listener, NULL, NULL), server = dial(&target->socket, DIRECT_MARK);
    /* The client gets no second try. */
    close(listener);
    WAIT_UNTIL(deliveries > before || !relay_once(client, server, recording, changed));
    close(server);
    close(client);
    peer_barrier(peer);
    return deliveries > before;
}

/* Whether the message arrives again before the connection is dropped. */
static bool replay(struct target *target, const struct recording *recording)
{
    const struct flow *said = &recording->said;
    long before = deliveries;
    int fd = dial(&target->socket, DIRECT_MARK);
    send(fd, said->bytes, recording->hello, MSG_NOSIGNAL);
    WAIT_UNTIL(is_readable(fd) || deliveries > before);
    send(fd, said->bytes + recording->hello, said->length - recording->hello, MSG_NOSIGNAL);
    WAIT_UNTIL(was_dropped(fd) || deliveries > before);
    close(fd);
    progress_for(0.005);
    return deliveries > before;
}

static bool looks_random(const unsigned char *window)
{
    int repeats = 0;
    for (int i = 1; i < WINDOW; i++) {
        repeats += memchr(window, window[i], i) != NULL;
    }
    return repeats <= 2;
}

static size_t random_windows_on_the_wire(ucp_worker_h worker, const struct recording *recording)
{
    size_t length, count = 0;
    unsigned char *address = worker_address(worker, &length);
    for (unsigned char *window = address; window + WINDOW <= address + length; window++) {
        count += looks_random(window) &&
                 (memmem(recording->said.bytes, recording->said.length, window, WINDOW) ||
                  memmem(recording->answered.bytes, recording->answered.length, window, WINDOW));
    }
    free(address);
    return count;
}

/* Without knowing the wire: a client with a wrong secret is one whose handshake differs somewhere
 * from the right one, and an eavesdropper can only repeat an earlier one. */
CASE(wrong_secret)
{
    struct peer peer = peer_spawn(be_relayed_client, NULL);
    struct node node = node_open(FEATURES);
    struct socket_name names[MAX_SOCKETS];
    struct recording honest = {0};
    free(worker_address(node.worker, NULL));
    set_am_handler(node.worker, 0, count_delivery, NULL, 0);
    CHECK(own_listening_sockets(names) > 0 && names[0].address.ss_family != AF_UNIX);
    struct target target = {node.worker, names[0]};

    CHECK(relay(&target, &peer, &honest, UNCHANGED));
    figure("proof_bytes", honest.handshake - honest.hello);
    figure("address_windows", random_windows_on_the_wire(node.worker, &honest));
    CHECKF(!replay(&target, &honest), "a replayed handshake is accepted");
    for (size_t at = 0; at < honest.handshake; at++) {
        note("byte %zu changed", at);
        CHECK(!relay(&target, &peer, &(struct recording){0}, at));
    }
    note("afterwards");
    CHECK(relay(&target, &peer, &(struct recording){0}, UNCHANGED));
    CHECK_EQ(deliveries, 2);
    peer_send(&peer, &(bool){false}, sizeof(bool));
    peer_join(&peer);
    node_close(&node);
}
