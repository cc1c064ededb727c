#include "common.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

void deny_cross_memory_attach(void)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    struct sock_fprog program = {.len = COUNT_OF(code), .filter = code};
    CHECK_SYS(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    CHECK_EQ(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program), 0);
    CHECK(process_vm_readv(getpid(), NULL, 0, NULL, 0, 0) < 0 && errno == EPERM);
}

void drop_capabilities(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    CHECK_SYS(syscall(SYS_capset, &header, none));
}

bool become_user(uid_t user)
{
    if (setresgid(user, user, user) < 0) {
        return false;
    }
    CHECK_SYS(setresuid(user, user, user));
    /* The kernel clears both when the user changes. */
    CHECK_SYS(prctl(PR_SET_DUMPABLE, 1));
    CHECK_SYS(prctl(PR_SET_PDEATHSIG, SIGKILL));
    return true;
}

void limit_descriptors(long count)
{
    CHECK_SYS(setrlimit(RLIMIT_NOFILE, &(struct rlimit){count, count}));
}

static void map_to_root(const char *path, unsigned outer_id)
{
    int file = open(path, O_WRONLY);
    CHECK_SYS(dprintf(file, "0 %u 1", outer_id));
    close(file);
}

void own_user_namespace(bool map_user)
{
    uid_t user = geteuid();
    gid_t group = getegid();
    CHECK_SYS(unshare(CLONE_NEWUSER));
    if (map_user) {
        int file = open("/proc/self/setgroups", O_WRONLY);
        CHECK_SYS(dprintf(file, "deny"));
        close(file);
        map_to_root("/proc/self/uid_map", user);
        map_to_root("/proc/self/gid_map", group);
    }
}

static void own_mount_namespace(void)
{
    CHECK_SYS(unshare(CLONE_NEWNS));
    CHECK_SYS(mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL));
}

void own_pid_namespace(void)
{
    CHECK_SYS(unshare(CLONE_NEWPID));
    pid_t child = fork();
    CHECK_SYS(child);
    if (child > 0) {
        int status;
        CHECK_SYS(waitpid(child, &status, 0));
        CHECKF(WIFEXITED(status), "process 1 died: %s", strsignal(WTERMSIG(status)));
        _exit(WEXITSTATUS(status));
    }
    CHECK_SYS(prctl(PR_SET_PDEATHSIG, SIGKILL));
    own_mount_namespace();
    CHECK_SYS(mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL));
}

void own_directory(const char *path)
{
    own_mount_namespace();
    CHECK_SYS(mount("tmpfs", path, "tmpfs", 0, NULL));
}

static void join_namespace(long pid, const char *kind)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%ld/ns/%s", pid, kind);
    int file = open(path, O_RDONLY);
    CHECK_SYS(setns(file, 0));
    close(file);
}

void move_to_peer_host(void)
{
    long pid = option_long("peer_host", 0);
    if (pid) {
        join_namespace(pid, "net");
        join_namespace(pid, "mnt");
    }
}
