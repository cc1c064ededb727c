#include "check.h"
#include "peer.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { MAX_CASES = 128, EXIT_SKIP = 77 };

static struct {
    const char *name;
    void (*body)(void);
} cases[MAX_CASES];
static size_t case_count;
static char **options;
static __thread char current_note[256];

void case_register(const char *name, void (*body)(void))
{
    CHECK(case_count < MAX_CASES);
    cases[case_count].name = name;
    cases[case_count++].body = body;
}

void fail_at(const char *file, int line, const char *format, ...)
{
    char message[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof(message), format, args);
    va_end(args);
    fflush(stdout);
    fprintf(stderr, "FAILED %s:%d (pid %d): %s%s%s\n", file, line, getpid(), message,
            current_note[0] ? "; at " : "", current_note);
    _exit(EXIT_FAILURE);
}

void skip(const char *reason)
{
    printf("skipped: %s\n", reason);
    fflush(stdout);
    _exit(EXIT_SKIP);
}

void note(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    vsnprintf(current_note, sizeof(current_note), format, args);
    va_end(args);
}

const char *option(const char *name, const char *fallback)
{
    size_t length = strlen(name);
    for (char **arg = options; *arg; arg++) {
        if (!strncmp(*arg, name, length) && (*arg)[length] == '=') {
            return *arg + length + 1;
        }
    }
    return fallback;
}

long option_long(const char *name, long fallback)
{
    const char *text = option(name, NULL);
    if (!text) {
        return fallback;
    }
    char *end;
    long value = strtol(text, &end, 0);
    CHECKF(*text && !*end, "%s=%s is not a number", name, text);
    return value;
}

const char *mapped_library(void)
{
    Dl_info info;
    CHECK(dladdr(dlsym(RTLD_NEXT, "ucp_init_version"), &info));
    return strstr(basename(info.dli_fname), "librucx") ? "rucx" : "ucx";
}

bool is_rucx(void)
{
    return !strcmp(mapped_library(), "rucx") && !option("peer_library", NULL);
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (argc < 2) {
        for (size_t i = 0; i < case_count; i++) {
            puts(cases[i].name);
        }
        return EXIT_SUCCESS;
    }
    options = argv + 2;

    const char *mapped = mapped_library();
    CHECKF(!strcmp(option("library", mapped), mapped), "the library in use is %s", mapped);

    for (size_t i = 0; i < case_count; i++) {
        if (!strcmp(argv[1], cases[i].name)) {
            cases[i].body();
            peer_join_all();
            return EXIT_SUCCESS;
        }
    }
    FAIL("there is no case named %s", argv[1]);
}

void check_own_thread(void)
{
    static _Thread_local char name[16];
    if (!name[0]) CHECK_SYS(prctl(PR_GET_NAME, name));
    CHECKF(strcmp(name, "rucx"), "the library's thread has called the program");
}
