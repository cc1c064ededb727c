/* The memory that the ranks of a job share with each other and with their supervisor. */
#pragma once

#include "rules.h"

#include <stdatomic.h>
#include <stdint.h>
#include <sys/types.h>

/* Positions before the first step and after the last. */
enum { STARTING = -1, READY = 0, FINISHED = MAX_STEPS + 1 };

struct place {
    _Alignas(64) atomic_int position; /* the rank's next step */
    atomic_uint activity;             /* grows whenever the rank gets something done */
    atomic_bool waiting;              /* it has found nothing to do since then */
    atomic_int freezers;              /* how many ranks are about to stop it */
    atomic_bool frozen;               /* another rank has stopped it */
    atomic_int halted_at;             /* the RETURN step before which it has stopped itself */
    _Atomic pid_t pid;
    char address[4096];
    struct {
        uint64_t base;
        char key[1024];
    } regions[2];
};

struct board {
    struct place places[MAX_RANKS];
    atomic_uint stalls; /* grows whenever all ranks have been waiting for a moment */
    atomic_bool cancelled[MAX_OPS], received[MAX_OPS];
    atomic_bool failing;
    char failure[512];
};

/* The job of this process. `me` is ANY in the supervisor. */
extern const struct script *script;
extern const struct model *model;
extern struct board *board;
extern int me;

static inline bool has_passed(int rank, int line)
{
    return board->places[rank].position > line;
}

static inline void note_activity(void)
{
    board->places[me].waiting = false;
    board->places[me].activity++;
}

/* Runs a script and prints its name and result. It hangs if no step ends for `patience` seconds. */
bool supervise(const char *name, const struct script *script, const struct model *model,
               double patience);

__attribute__((noreturn)) void run_rank(void);
/* Goes on as a rank that has been started again on another library. */
void resume_rank(const struct script *job, const struct model *job_model, int rank, int board_file);
