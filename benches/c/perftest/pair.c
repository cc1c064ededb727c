/* Teams of two ranks on two hosts, or of one rank. Each thread of a process is in a team of its
 * own, and all teams meet together: thread 0 trades everyone's notes over standard input. */
#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "perftest.h"

/* A target of one-sided operations waits in a meeting, where system calls would slow it down. */
enum { POLLS_PER_CALL = 1024 };

struct member {
    double term;
    char note[NOTE_KINDS][TEAM_NOTE_SIZE];
};

static struct member *members[2];
static int thread_count;
static PER_THREAD int this_thread;

void pair_create(int threads)
{
    thread_count = threads;
    for (int rank = 0; rank < 2; rank++) {
        if (!(members[rank] = calloc(threads, sizeof **members))) die("no memory for the notes");
    }
}

void pair_join(int thread, int rank, int size)
{
    this_thread = thread;
    team = (struct team){rank, size, size, .crowded = number("crowded")};
}

static void idle(void)
{
    if (team.progress) team.progress();
    if (team.crowded) sched_yield();
}

static void meet_threads(void)
{
    static atomic_long arrivals;
    long everyone = (atomic_fetch_add(&arrivals, 1) / thread_count + 1) * thread_count;
    while (atomic_load(&arrivals) < everyone) idle();
}

static size_t moved(ssize_t result)
{
    if (result > 0) return result;
    if (result == 0 || (errno != EAGAIN && errno != EINTR)) die("the other side has gone");
    return 0;
}

static void trade_notes(void)
{
    char *mine = (char *)members[team.rank], *theirs = (char *)members[!team.rank];
    size_t size = thread_count * sizeof **members;
    for (size_t sent = 0, received = 0, before = 0; sent < size || received < size;) {
        if (sent < size)
            sent += moved(send(STDIN_FILENO, mine + sent, size - sent, MSG_DONTWAIT | MSG_NOSIGNAL));
        if (received < size)
            received += moved(recv(STDIN_FILENO, theirs + received, size - received, MSG_DONTWAIT));
        int polls = sent + received > before ? 0 : team.crowded ? 1 : POLLS_PER_CALL;
        while (polls--) idle();
        before = sent + received;
    }
}

void team_meet(void)
{
    meet_threads();
    if (this_thread == 0 && team.size == 2) trade_notes();
    meet_threads();
}

void team_meet_all(void) { team_meet(); }

void *team_note(enum team_note kind, int rank) { return members[rank][this_thread].note[kind]; }

double team_sum(double value)
{
    members[team.rank][this_thread].term = value;
    team_meet();
    return members[0][this_thread].term + members[1][this_thread].term;
}
