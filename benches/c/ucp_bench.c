/* The UCP benchmark. One binary runs on any library with UCX's ABI, and forks its own ranks. */
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "link.h"
#include "ucp_cases.h"

static const struct bench_case cases[] = {
    {"tag_lat", &latency, &tag_channel},
    {"tag_touch", &touched_latency, &tag_channel},
    {"tag_bw", &bandwidth, &tag_channel},
    {"iov_lat", &latency, &iov_channel},
    {"iov_bw", &bandwidth, &iov_channel},
    {"generic_lat", &latency, &generic_channel},
    {"generic_bw", &bandwidth, &generic_channel},
    {"am_lat", &latency, &am_channel},
    {"am_bw", &bandwidth, &am_channel},
    {"stream_lat", &latency, &stream_channel},
    {"stream_bw", &bandwidth, &stream_channel},
    {"put_lat_allocated", &put_latency, &allocated_memory},
    {"put_lat_registered", &put_latency, &registered_memory},
    {"put_bw_allocated", &put_bandwidth, &allocated_memory},
    {"put_bw_registered", &put_bandwidth, &registered_memory},
    {"get_lat_allocated", &get_latency, &allocated_memory},
    {"get_lat_registered", &get_latency, &registered_memory},
    {"get_bw_allocated", &get_bandwidth, &allocated_memory},
    {"get_bw_registered", &get_bandwidth, &registered_memory},
    {"fadd_allocated", &fetch_add, &allocated_memory},
    {"fadd_registered", &fetch_add, &registered_memory},
    {"posted_exact", &match_posted, &exact_mask},
    {"posted_any", &match_posted, &any_source_mask},
    {"unexpected_exact", &match_unexpected, &exact_mask},
    {"unexpected_any", &match_unexpected, &any_source_mask},
    {"queue_cancel", &queue_cancel},
    {"queue_masks", &queue_masks},
    {"queue_close", &queue_close},
    {"queue_close_stream", &queue_close_stream},
    {"queue_flush", &queue_flush},
    {"idle_progress", &idle_progress},
    {"busy_sender", &busy_sender},
    {"busy_get", &busy_get, &registered_memory},
    {"busy_fadd", &busy_fetch_add, &registered_memory},
    {"both_polling", &both_polling},
    {"both_asleep", &both_asleep},
    {"thread_share", &thread_share},
    {"create", &create_time},
    {"create_and_pack", &create_and_pack_time},
    {"worker_memory", &worker_memory},
    {"all_to_all_memory", &all_to_all_memory},
    {"endpoint_memory", &endpoint_memory},
    {"endpoint_descriptors", &endpoint_descriptors},
    {0},
};

static const char usage[] =
    "  --ranks N       ranks that take part (2)\n"
    "  --idle N        further ranks, which connect to those and then block (0)\n"
    "  --multi         use a MULTI worker\n"
    "  --sleep         wait on the worker's descriptor\n"
    "  --peer-errors   use endpoints in peer error mode\n"
    "  --deny-cma      deny cross-memory attach with seccomp\n"
    "  --netns PATH    run every rank but the first in this network namespace\n"
    "  --second DIR    run the second of two ranks on the library in this directory\n";

static void deny_cross_memory_attach(void)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    struct sock_fprog program = {sizeof filter / sizeof filter[0], filter};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
        die("cannot install a seccomp filter: %m");
}

static void enter_network(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0 || setns(fd, CLONE_NEWNET)) die("cannot enter %s: %m", path);
    close(fd);
}

/* The program starts again, and finds the team's page in its environment. */
static void restart_on(const char *directory, int page, char **argv)
{
    char number[16];
    snprintf(number, sizeof number, "%d", dup(page));
    setenv("TEAM_PAGE", number, 1);
    setenv("LD_LIBRARY_PATH", directory, 1);
    execv(argv[0], argv);
    die("cannot start the second rank: %m");
}

/* Ranks 0 and 1 exchange a message, as does every idle rank with every active one. */
static void connect_ranks(void)
{
    link_create_worker();
    link_publish_address();
    team_meet_all();
    if (team.rank < 2) {
        partner = link_ep(!team.rank);
        link_greet(!team.rank);
    }
    for (int rank = 0; rank < team.size; rank++) {
        if ((rank < team.active) != (team.rank < team.active)) link_greet(rank);
    }
    link_wait();
}

int main(int argc, char **argv)
{
    static const struct option options[] = {
        {"ranks", required_argument, NULL, 'r'}, {"idle", required_argument, NULL, 'i'},
        {"multi", no_argument, NULL, 'M'},       {"sleep", no_argument, NULL, 'S'},
        {"peer-errors", no_argument, NULL, 'P'}, {"deny-cma", no_argument, NULL, 'D'},
        {"netns", required_argument, NULL, 'n'}, {"second", required_argument, NULL, '2'},
        ROUNDS_OPTIONS};
    long ranks = 2, idle = 0;
    const char *network = NULL, *second = NULL, *inherited = getenv("TEAM_PAGE");
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 'r': ranks = parse_number(optarg); break;
        case 'i': idle = parse_number(optarg); break;
        case 'M': link_options.thread_mode = UCS_THREAD_MODE_MULTI; break;
        case 'S': link_options.sleep = true; break;
        case 'P': link_options.peer_errors = true; break;
        case 'D': deny_cross_memory_attach(); break;
        case 'n': network = optarg; break;
        case '2': second = optarg; break;
        default: rounds_option(option, usage, cases);
        }
    }
    rounds_operands(argc - optind, argv + optind, cases);
    if (ranks < 1 || ranks + idle > TEAM_MAX_RANKS) die("a team has 1 to %d ranks", TEAM_MAX_RANKS);
    if (second && ranks + idle != 2) die("--second needs two ranks");

    int size = ranks + idle, page = inherited ? parse_number(inherited) : team_create(size);
    int rank = inherited ? 1 : team_fork(size);
    if (second && rank == 1 && !inherited) restart_on(second, page, argv);
    team_join(page, rank, size, ranks);
    if (network && team.rank > 0) enter_network(network);
    /* A lone rank's cases make the worker themselves, since some of them measure that. */
    if (size > 1) connect_ranks();
    rounds_serve(cases);
    link_close();
    team_leave();
    return 0;
}
