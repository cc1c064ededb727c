/* Named cases and the checks that end them. This module owns main():
 *
 *     PROGRAM CASE [NAME=VALUE...]    runs one case; exits with 0, 1 (failed) or 77 (skipped)
 *     PROGRAM                         lists the cases
 *
 * The option library=rucx or library=ucx fails the case if the other library is mapped. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <string.h>
#include <ucp/api/ucp.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Defines a case. Further arguments are labels for the pytest file that collects it. */
#define CASE(name, ...)                                                                            \
    static void case_##name(void);                                                                 \
    __attribute__((constructor)) static void register_##name(void)                                 \
    {                                                                                              \
        case_register(#name, case_##name);                                                         \
    }                                                                                              \
    static void case_##name(void)

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECKF(condition, ...) ((condition) ? (void)0 : FAIL(__VA_ARGS__))
#define CHECK(condition) CHECKF(condition, "%s", #condition)

/* For system calls, which fail with a negative result and errno. */
#define CHECK_SYS(call) CHECKF((call) >= 0, "%s: %s", #call, strerror(errno))

#define CHECK_EQ(actual, expected)                                                                 \
    do {                                                                                           \
        long long actual_ = (long long)(actual), expected_ = (long long)(expected);                \
        CHECKF(actual_ == expected_, "%s is %lld (%#llx), expected %lld (%#llx)", #actual,         \
               actual_, actual_, expected_, expected_);                                            \
    } while (0)

#define CHECK_STATUS(actual, expected)                                                             \
    do {                                                                                           \
        ucs_status_t actual_ = (actual), expected_ = (expected);                                   \
        CHECKF(actual_ == expected_, "%s gave \"%s\", expected \"%s\"", #actual,                   \
               ucs_status_string(actual_), ucs_status_string(expected_));                          \
    } while (0)

#define CHECK_OK(actual) CHECK_STATUS(actual, UCS_OK)

void case_register(const char *name, void (*body)(void));

__attribute__((noreturn, format(printf, 3, 4))) void fail_at(const char *file, int line,
                                                             const char *format, ...);
__attribute__((noreturn)) void skip(const char *reason);

/* Sets the text that this thread adds to a failure, such as the size under test. */
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);

/* The value of NAME=VALUE on the command line. */
const char *option(const char *name, const char *fallback);
long option_long(const char *name, long fallback);

/* "rucx" or "ucx". */
const char *mapped_library(void);
/* Whether all processes of the case run on rucx. */
bool is_rucx(void);

static inline bool is_old_ucx(void)
{
    return !strncmp(ucp_get_version_string(), "1.13.", 5);
}

/* UCX 1.13 tells nothing of a tagged receive that ends within its call, and this flag rules those out. */
static inline uint32_t flag_for_receive_info(void)
{
    return is_old_ucx() ? UCP_OP_ATTR_FLAG_NO_IMM_CMPL : 0;
}

/* For the functions that a program gives the library. Fails on the thread that rucx starts. */
void check_own_thread(void);
