#include "peer.h"
#include "check.h"
#include "data.h"
#include "wait.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_CHILDREN = 512 };

static struct peer children[MAX_CHILDREN];
static size_t child_count;

/* With the option peer_library=DIRECTORY, the child starts the case again on that library. Its own
 * first peer_fork() then finds the socket in the environment. */
static void restart_on(const char *directory, int socket)
{
    static char line[4096];
    char *argv[64] = {0}, number[16];
    FILE *file = fopen("/proc/self/cmdline", "r");
    CHECK(file);
    size_t length = fread(line, 1, sizeof(line) - 1, file), count = 0;
    for (char *word = line; word < line + length && count < 63; word += strlen(word) + 1) {
        if (strncmp(word, "library=", 8)) argv[count++] = word;
    }
    argv[count] = strcmp(mapped_library(), "ucx") ? "library=ucx" : "library=rucx";
    snprintf(number, sizeof(number), "%d", dup(socket));
    setenv("PARENT_SOCKET", number, 1);
    setenv("LD_LIBRARY_PATH", directory, 1);
    CHECK_SYS(execv("/proc/self/exe", argv));
}

struct peer peer_fork(void)
{
    int sockets[2];
    if (option("peer_library", NULL)) {
        static int forks;
        CHECKF(!forks++, "a case on two libraries can have only one child");
        if (getenv("PARENT_SOCKET")) {
            int socket = atoi(getenv("PARENT_SOCKET"));
            return (struct peer){.pid = getppid(), .socket = socket, .is_parent = true};
        }
    }
    CHECK(child_count < MAX_CHILDREN);
    CHECK_SYS(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets));
    fflush(NULL);
    pid_t parent = getpid(), pid = fork();
    CHECK_SYS(pid);
    if (pid > 0) {
        close(sockets[1]);
        return children[child_count++] = (struct peer){.pid = pid, .socket = sockets[0]};
    }
    CHECK_SYS(prctl(PR_SET_PDEATHSIG, SIGKILL));
    close(sockets[0]);
    while (child_count) {
        close(children[--child_count].socket);
    }
    if (option("peer_library", NULL)) {
        restart_on(option("peer_library", NULL), sockets[1]);
    }
    progress_forget_all();
    if (option("peer_devices", NULL)) {
        setenv("UCX_NET_DEVICES", option("peer_devices", NULL), 1);
    }
    return (struct peer){.pid = parent, .socket = sockets[1], .is_parent = true};
}

struct peer peer_spawn(void (*body)(struct peer *parent, void *arg), void *arg)
{
    struct peer peer = peer_fork();
    if (peer.is_parent) {
        body(&peer, arg);
        peer_exit();
    }
    return peer;
}

void peer_exit(void)
{
    peer_join_all();
    exit(EXIT_SUCCESS);
}

static void forget(struct peer child)
{
    close(child.socket);
    for (size_t i = 0; i < child_count; i++) {
        if (children[i].pid == child.pid) {
            children[i] = children[--child_count];
            return;
        }
    }
}

/* Leaves the child to be reaped. SIGKILL is how tests end peers on purpose. */
static bool has_ended(pid_t pid)
{
    siginfo_t info = {0};
    if (waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) < 0 || info.si_pid == 0) {
        return false;
    }
    if (info.si_code == CLD_EXITED) {
        CHECKF(info.si_status == 0, "peer %d exited with %d", pid, info.si_status);
    } else {
        CHECKF(info.si_status == SIGKILL, "peer %d died: %s", pid, strsignal(info.si_status));
    }
    return true;
}

void peer_join(struct peer *child)
{
    int status;
    WAIT_UNTIL(has_ended(child->pid));
    CHECK_SYS(waitpid(child->pid, &status, 0));
    CHECKF(WIFEXITED(status), "peer %d was killed", child->pid);
    forget(*child);
}

void peer_kill(struct peer *child)
{
    has_ended(child->pid);
    CHECK_SYS(kill(child->pid, SIGKILL));
    CHECK_SYS(waitpid(child->pid, NULL, 0));
    forget(*child);
}

void peer_join_all(void)
{
    while (child_count) {
        peer_join(&children[0]);
    }
}

void peer_check_all(void)
{
    for (size_t i = 0; i < child_count; i++) {
        has_ended(children[i].pid);
    }
}

void peer_send(struct peer *peer, const void *data, size_t length)
{
    CHECKF(send(peer->socket, data, length, MSG_NOSIGNAL) == (ssize_t)length, "peer %d has gone",
           peer->pid);
}

bool peer_readable(struct peer *peer)
{
    return poll(&(struct pollfd){.fd = peer->socket, .events = POLLIN}, 1, 0) > 0;
}

static void receive(struct peer *peer, char *data, size_t length, bool with_progress)
{
    while (length) {
        WAIT_WITH(with_progress, peer_readable(peer));
        ssize_t count = recv(peer->socket, data, length, 0);
        if (count <= 0) {
            peer_check_all();
            FAIL("peer %d has gone", peer->pid);
        }
        data += count;
        length -= count;
    }
}

void peer_recv(struct peer *peer, void *data, size_t length)
{
    receive(peer, data, length, true);
}

void peer_recv_idle(struct peer *peer, void *data, size_t length)
{
    receive(peer, data, length, false);
}

void peer_send_blob(struct peer *peer, const void *data, size_t length)
{
    peer_send(peer, &length, sizeof(length));
    if (length) {
        peer_send(peer, data, length);
    }
}

void *peer_recv_blob(struct peer *peer, size_t *length)
{
    size_t size;
    peer_recv(peer, &size, sizeof(size));
    void *data = zeroed(size);
    peer_recv(peer, data, size);
    if (length) {
        *length = size;
    }
    return data;
}

static void barrier(struct peer *peer, bool with_progress)
{
    char token = 'B';
    peer_send(peer, &token, 1);
    receive(peer, &token, 1, with_progress);
    CHECKF(token == 'B', "peer %d is not at a barrier", peer->pid);
}

void peer_barrier(struct peer *peer)
{
    barrier(peer, true);
}

void peer_barrier_idle(struct peer *peer)
{
    barrier(peer, false);
}
