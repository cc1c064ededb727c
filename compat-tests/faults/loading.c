/* What loading the four libraries, and then making a worker, does to a process. This program is
 * not linked against them, so it stands without the support layer. */
#include <dirent.h>
#include <dlfcn.h>
#include <link.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucp/api/ucp.h>

#include "mapped.h"

#define FUNCTION(name) ((__typeof__(name) *)dlsym(RTLD_DEFAULT, #name))

struct snapshot {
    int threads;
    int descriptors;
    void (*handlers[NSIG])(int);
    sigset_t blocked;
    uint64_t code_hash;
};

static int count_entries(const char *path)
{
    int count = 0;
    DIR *directory = opendir(path);
    while (readdir(directory)) {
        count++;
    }
    closedir(directory);
    return count;
}

/* Hooks rewrite either libc's code or its callers' offset tables, which -z now puts in RELRO. */
static int hash_code(struct dl_phdr_info *object, size_t size, void *arg)
{
    uint64_t *hash = arg;
    if (object->dlpi_name[0] && !strstr(object->dlpi_name, "/libc.so")) {
        return 0;
    }
    for (int i = 0; i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        const unsigned char *bytes = (unsigned char *)(object->dlpi_addr + segment->p_vaddr);
        int is_code = segment->p_type == PT_LOAD && segment->p_flags & PF_X;
        if (is_code || (segment->p_type == PT_GNU_RELRO && !object->dlpi_name[0])) {
            for (size_t at = 0; at < segment->p_filesz; at++) {
                *hash = *hash * 31 + bytes[at];
            }
        }
    }
    return 0;
}

static struct snapshot take_snapshot(void)
{
    struct snapshot snapshot = {.threads = count_entries("/proc/self/task"),
                                .descriptors = count_entries("/proc/self/fd")};
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action = {0};
        sigaction(number, NULL, &action);
        snapshot.handlers[number] = action.sa_handler;
    }
    sigprocmask(SIG_BLOCK, NULL, &snapshot.blocked);
    dl_iterate_phdr(hash_code, &snapshot.code_hash);
    return snapshot;
}

static void report_changes(const char *stage, const struct snapshot *before)
{
    struct snapshot after = take_snapshot();
    int signals = 0;
    for (int number = 1; number < NSIG; number++) {
        signals += after.handlers[number] != before->handlers[number] ||
                   sigismember(&after.blocked, number) != sigismember(&before->blocked, number);
    }
    printf("%s_threads=%d\n", stage, after.threads - before->threads);
    printf("%s_descriptors=%d\n", stage, after.descriptors - before->descriptors);
    printf("%s_signals=%d\n", stage, signals);
    printf("%s_patched=%d\n", stage, after.code_hash != before->code_hash);
}

static void check(ucs_status_t status)
{
    if (status != UCS_OK) {
        fprintf(stderr, "%s\n", FUNCTION(ucs_status_string)(status));
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    static const char *const names[] = {"libucp.so.0", "libuct.so.0", "libucs.so.0", "libucm.so.0"};
    struct snapshot before = take_snapshot();
    struct timespec start, end;

    clock_gettime(CLOCK_MONOTONIC, &start);
    for (size_t i = 0; i < sizeof(names) / sizeof(names[0]); i++) {
        if (!dlopen(names[i], RTLD_NOW | RTLD_GLOBAL)) {
            fprintf(stderr, "%s\n", dlerror());
            return EXIT_FAILURE;
        }
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("load_ms=%.3f\n",
           (end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6);
    check_mapped_library();
    report_changes("loaded", &before);

    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucp_context_h context;
    ucp_worker_h worker;
    check(FUNCTION(ucp_init_version)(UCP_API_MAJOR, UCP_API_MINOR, &params, NULL, &context));
    check(FUNCTION(ucp_worker_create)(context, &(ucp_worker_params_t){0}, &worker));
    check(FUNCTION(ucp_worker_query)(worker, &attr));
    report_changes("working", &before);

    FUNCTION(ucp_worker_release_address)(worker, attr.address);
    FUNCTION(ucp_worker_destroy)(worker);
    FUNCTION(ucp_cleanup)(context);
    return EXIT_SUCCESS;
}
