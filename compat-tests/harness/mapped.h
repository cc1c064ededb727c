/* Proves which library a test program runs on. */
#ifndef HARNESS_MAPPED_H
#define HARNESS_MAPPED_H

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Finds a mapped file whose name starts with `stem`, outside the directory `except`,
 * and writes its directory to `directory`, which holds PATH_MAX bytes. */
static inline int mapped_find(const char *stem, const char *except, char *directory)
{
    char line[PATH_MAX];
    int found = 0;
    FILE *maps = fopen("/proc/self/maps", "r");

    if (maps == NULL) {
        perror("/proc/self/maps");
        exit(1);
    }
    while (!found && fgets(line, sizeof(line), maps) != NULL) {
        char *path = strchr(line, '/'), *slash = strrchr(line, '/');

        if (path == NULL || strncmp(slash + 1, stem, strlen(stem)) != 0) {
            continue;
        }
        *slash = '\0';
        if (strcmp(path, except) != 0) {
            strcpy(directory, path);
            found = 1;
        }
    }
    fclose(maps);
    return found;
}

/* Whether the harness runs this program on rucx, for the deliberate differences. */
static inline int on_rucx(void)
{
    const char *expected = getenv("EXPECTED_LIBRARY");

    return expected != NULL && strcmp(expected, "rucx") == 0;
}

/* Exits unless the library that $EXPECTED_LIBRARY names, "ucx" or "rucx", is the only one
 * mapped. An MPI program calls this after MPI_Init, which may be what loads UCX. */
static inline void check_mapped_library(void)
{
    static const char *const stems[] = {"libucp", "libuct", "libucs", "libucm"};
    char rucx_dir[PATH_MAX] = "", stock_dir[PATH_MAX] = "";
    const char *expected = getenv("EXPECTED_LIBRARY");
    int rucx = mapped_find("librucx.so", "", rucx_dir), stock = 0;

    if (expected == NULL) {
        fprintf(stderr, "set EXPECTED_LIBRARY to ucx or rucx\n");
        exit(1);
    }
    /* rucx's own libucp and its siblings lie beside its core. */
    for (size_t i = 0; i < sizeof(stems) / sizeof(stems[0]) && !stock; i++) {
        stock = mapped_find(stems[i], rucx_dir, stock_dir);
    }
    if (rucx != on_rucx() || stock == on_rucx()) {
        fprintf(stderr, "expected only %s to be mapped; rucx: %s; stock UCX: %s\n", expected,
                rucx ? rucx_dir : "absent", stock ? stock_dir : "absent");
        exit(1);
    }
}

#endif
