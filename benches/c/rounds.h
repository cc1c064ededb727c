/* Cases, and the loop that measures one round of a case at a time. */
#ifndef ROUNDS_H
#define ROUNDS_H

#include <getopt.h>
#include <stdbool.h>
#include <stddef.h>

#include "team.h"

/* What the active ranks do in a round. Only `run` is timed, and any step may be absent. */
struct pattern {
    void (*open)(void);
    void (*reset)(void);
    void (*run)(long count);
    void (*verify)(void);
    void (*close)(void);
    double (*gauge)(void); /* In place of `run`: a figure that is taken once. */
    bool round_trip;       /* Report half the time of an operation. */
    bool windowed;         /* Time whole windows. */
};

struct bench_case {
    const char *name;
    const struct pattern *pattern;
    const void *variant; /* Belongs to the pattern. */
};

/* The round in progress. */
extern PER_THREAD struct round {
    const void *variant;
    size_t size;
    long window;
} this_round;

/* The options that every program takes, for getopt_long and for its usage text. */
#define ROUNDS_OPTIONS                                                                             \
    {"ms", required_argument, NULL, 'm'}, {"count", required_argument, NULL, 'c'},                 \
        {"window", required_argument, NULL, 'w'}, {"help", no_argument, NULL, 'h'}, {0}

long parse_number(const char *text);
/* Handles one of ROUNDS_OPTIONS; anything else prints the usage and ends the process. */
void rounds_option(int option, const char *own_usage, const struct bench_case *cases);
/* Takes the optional CASE SIZE that follow the options. */
void rounds_operands(int count, char **operands, const struct bench_case *cases);
/* Runs the case of the command line, or else one round for each line of standard input.
 * `cases` ends with a zeroed entry. Returns in all ranks together. */
void rounds_serve(const struct bench_case *cases);

#endif
