#include "team.h"

#include <errno.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

struct barrier {
    _Alignas(128) atomic_long arrivals;
};

struct member {
    sem_t wake;
    pid_t pid;
    double term;
    _Alignas(128) char note[NOTE_KINDS][TEAM_NOTE_SIZE];
};

static struct page {
    struct barrier of_active, of_all;
    struct member member[];
} *page;

static int cores;

static size_t page_size(int size) { return sizeof *page + size * sizeof page->member[0]; }

int team_create(int size)
{
    if (size < 1 || size > TEAM_MAX_RANKS) die("a team has 1 to %d ranks", TEAM_MAX_RANKS);
    int fd = memfd_create("bench-team", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, page_size(size))) die("cannot make the team's page: %m");
    return fd;
}

static void reap(int options)
{
    static const char message[] = "a rank failed\n";
    for (int status; waitpid(-1, &status, options) > 0;) {
        if (status != 0) _exit(write(STDERR_FILENO, message, sizeof message - 1) < 0 ? 2 : 1);
    }
}

static void on_child(int signal)
{
    int saved = errno;
    reap(WNOHANG);
    errno = saved;
}

int team_fork(int size)
{
    signal(SIGCHLD, on_child);
    for (int rank = 1; rank < size; rank++) {
        pid_t child = fork();
        if (child < 0) die("fork: %m");
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            return rank;
        }
    }
    return 0;
}

/* Ranks take the allowed cores in turn, so taskset chooses where a benchmark runs. */
static void pin(int rank)
{
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set)) die("sched_getaffinity: %m");
    cores = CPU_COUNT(&set);
    int cpu = -1;
    for (int left = rank % cores; left >= 0; left -= CPU_ISSET(cpu, &set)) cpu++;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof set, &set)) die("sched_setaffinity: %m");
}

void team_join(int fd, int rank, int size, int active)
{
    team.rank = rank;
    team.size = size;
    team.active = active;
    page = mmap(NULL, page_size(size), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED) die("cannot map the team's page: %m");
    page->member[rank].pid = getpid();
    sem_init(&page->member[rank].wake, 1, 0);
    pin(rank);
    team.crowded = size > cores;
}

void team_leave(void) { reap(0); }

static void meet(struct barrier *barrier, int ranks)
{
    long everyone = (atomic_fetch_add(&barrier->arrivals, 1) / ranks + 1) * ranks;
    while (atomic_load(&barrier->arrivals) < everyone) {
        if (team.progress) team.progress();
        if (team.crowded) sched_yield();
    }
}

void team_meet(void)
{
    team.crowded = team.active > cores;
    meet(&page->of_active, team.active);
}

void team_meet_all(void)
{
    team.crowded = team.size > cores;
    meet(&page->of_all, team.size);
}

void team_block(void)
{
    while (sem_wait(&page->member[team.rank].wake)) {
        if (errno != EINTR) die("sem_wait: %m");
    }
}

void team_wake(int rank) { sem_post(&page->member[rank].wake); }

void *team_note(enum team_note kind, int rank) { return page->member[rank].note[kind]; }

pid_t team_pid(int rank) { return page->member[rank].pid; }

double team_sum(double value)
{
    page->member[team.rank].term = value;
    team_meet();
    double sum = 0;
    for (int rank = 0; rank < team.active; rank++) sum += page->member[rank].term;
    team_meet();
    return sum;
}
