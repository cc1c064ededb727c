/* A job whose ranks are confined as containers confine them. */
#include "common.h"

#include <sched.h>
#include <sys/prctl.h>

enum { REGION_LENGTH = 2 << 20, OTHER_USER = 54321 };

/* Whether `word` is in the comma-separated option `confine`. */
static bool confined(const char *word)
{
    char list[256], wanted[64];
    snprintf(list, sizeof(list), ",%s,", option("confine", ""));
    snprintf(wanted, sizeof(wanted), ",%s,", word);
    return strstr(list, wanted);
}

static void confine(int index)
{
    if (confined("pid")) {
        own_pid_namespace();
    }
    if (confined("net")) {
        CHECK_SYS(unshare(CLONE_NEWNET));
    }
    if (confined("ipc")) {
        CHECK_SYS(unshare(CLONE_NEWIPC | CLONE_NEWUTS));
        char name[32];
        CHECK_SYS(sethostname(name, snprintf(name, sizeof(name), "container%d", index)));
    }
    if (confined("own_tmp")) {
        own_directory("/tmp");
    }
    if (confined("own_shm")) {
        own_directory("/dev/shm");
    }
    if (confined("empty_sys")) {
        own_directory("/sys");
    }
    if (confined("user") || confined("unmapped_user")) {
        own_user_namespace(confined("user"));
    }
    if (confined("other_user") && index == 1) {
        CHECK(become_user(OTHER_USER));
    }
    if (confined("undumpable")) {
        drop_capabilities();
        CHECK_SYS(prctl(PR_SET_DUMPABLE, 0));
    }
    if (confined("seccomp") || (confined("seccomp_one") && index == 0)) {
        deny_cross_memory_attach();
    }
}

static void send_messages(struct rank *rank)
{
    job_all_to_all(rank, 8);
    job_all_to_all(rank, 5000);
    job_all_to_all(rank, 70000);
    job_shift(rank, MIB);
    job_shift(rank, 3 * MIB + 1);
}

/* Touches every page of allocated memory, which raises SIGBUS if nothing backs one. */
static void put_to_next_rank(struct rank *rank)
{
    int next = (rank->index + 1) % rank->count;
    struct region region = region_map(rank->node.context, NULL, REGION_LENGTH);
    void *key;
    size_t key_length;
    ucp_rkey_h rkey;
    CHECK_OK(ucp_rkey_pack(rank->node.context, region.memh, &key, &key_length));
    uint64_t *base = job_share(rank, &region.base, sizeof(region.base), next);
    void *next_key = job_share(rank, key, key_length, next);
    CHECK_OK(ucp_ep_rkey_unpack(rank->eps[next], next_key, &rkey));

    void *data = pattern_new(REGION_LENGTH, next);
    CHECK_OK(WAIT(ucp_put_nbx(rank->eps[next], data, REGION_LENGTH, *base, rkey, NO_PARAM)));
    CHECK_OK(ep_flush(rank->eps[next]));
    ucp_rkey_destroy(rkey);
    job_barrier(rank);
    CHECK_PATTERN(region.base, REGION_LENGTH, rank->index);

    ucp_rkey_buffer_release(key);
    CHECK_OK(ucp_mem_unmap(rank->node.context, region.memh));
    free(data);
    free(next_key);
    free(base);
}

static void work(struct rank *rank)
{
    send_messages(rank);
    if (confined("seccomp_later")) {
        deny_cross_memory_attach();
    }
    if (confined("undumpable_later")) {
        CHECK_SYS(prctl(PR_SET_DUMPABLE, 0));
    }
    send_messages(rank);
    put_to_next_rank(rank);
    report_lane(rank->eps[(rank->index + 1) % rank->count]);
}

/* Options: ranks, confine. The job gets its own /tmp, so that no setting need change. */
CASE(confined_job)
{
    own_directory("/tmp");
    if (confined("undumpable_later")) {
        drop_capabilities();
    }
    job_run(option_long("ranks", 3), confine, work);
}
