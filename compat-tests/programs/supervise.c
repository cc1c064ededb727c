/* Forks the ranks of a job, continues those that are stopped, and tells how the job ended. */
#include "board.h"
#include "check.h"

#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* A job with a rank that waits inside the library has stalled after BUSY_TICKS without a step. */
enum { TICK_NS = 1000000, BUSY_TICKS = 30, EXIT_BROKEN = 2 };

const struct script *script;
const struct model *model;
struct board *board;
int me = ANY;

/* In a rank this fails the job; elsewhere it ends the whole run. */
void fail_at(const char *file, int line, const char *format, ...)
{
    char message[400];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof(message), format, args);
    va_end(args);
    if (me == ANY) {
        fprintf(stderr, "%s\n", message);
        exit(EXIT_BROKEN);
    }
    if (!atomic_exchange(&board->failing, true)) {
        snprintf(board->failure, sizeof(board->failure), "rank %d: %s", me, message);
        _exit(EXIT_FAILURE);
    }
    /* The supervisor ends the job when the first to fail has said why. */
    for (;;) {
        pause();
    }
}

static double seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Starts this rank again on the library in `directory`, with its script and the board as files. */
static void restart_on(const char *directory, int board_file)
{
    char words[3][32];
    int copy = memfd_create("script", 0);
    FILE *file = fdopen(copy, "w");
    CHECK(file);
    script_write(script, file);
    fflush(file);
    snprintf(words[0], sizeof(words[0]), "/proc/self/fd/%d", copy);
    snprintf(words[1], sizeof(words[1]), "%d", me);
    snprintf(words[2], sizeof(words[2]), "%d", board_file);
    setenv("EXPECTED_LIBRARY", strcmp(getenv("EXPECTED_LIBRARY"), "ucx") ? "ucx" : "rucx", 1);
    setenv("LD_LIBRARY_PATH", directory, 1);
    CHECK_SYS(execl("/proc/self/exe", "rank", "rank", words[0], words[1], words[2], NULL));
}

static void take_job(const struct script *job, const struct model *job_model, int board_file)
{
    script = job;
    model = job_model;
    board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED, board_file, 0);
    CHECK(board != MAP_FAILED);
}

void resume_rank(const struct script *job, const struct model *job_model, int rank, int board_file)
{
    take_job(job, job_model, board_file);
    me = rank;
    run_rank();
}

/* With $PEER_LIBRARY, the odd ranks run on the library in that directory. */
static void start_ranks(pid_t *pids, int log, int board_file)
{
    fflush(NULL);
    for (int rank = 0; rank < script->ranks; rank++) {
        board->places[rank].position = STARTING;
    }
    for (int rank = 0; rank < script->ranks; rank++) {
        CHECK_SYS(pids[rank] = fork());
        if (!pids[rank]) {
            me = rank;
            board->places[me].pid = getpid();
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            setrlimit(RLIMIT_CORE, &(struct rlimit){0});
            dup2(log, STDOUT_FILENO);
            dup2(log, STDERR_FILENO);
            if (rank % 2 && getenv("PEER_LIBRARY")) {
                restart_on(getenv("PEER_LIBRARY"), board_file);
            }
            run_rank();
        }
    }
}

/* Clears the ids of the ranks that have ended. Returns false if one ended badly. */
static bool reap(pid_t *pids)
{
    for (int rank = 0, status; rank < script->ranks; rank++) {
        if (!pids[rank] || waitpid(pids[rank], &status, WNOHANG) <= 0) {
            continue;
        }
        pids[rank] = 0;
        if (status && (WIFSIGNALED(status) || !board->failure[0])) {
            snprintf(board->failure, sizeof(board->failure), "rank %d: %s", rank,
                     WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "bad exit status");
        }
        if (status) {
            return false;
        }
        board->places[rank].position = FINISHED;
    }
    return true;
}

static void continue_ranks(const pid_t *pids, bool stalled)
{
    for (int rank = 0; rank < script->ranks; rank++) {
        struct place *place = &board->places[rank];
        int line = place->halted_at;
        bool thaws = stalled && (atomic_exchange(&place->frozen, false) || place->freezers);
        /* A rank clears `halted_at` itself, so a signal that came too early is sent again. */
        if (pids[rank] && (line ? has_passed(script->steps[line].peer, line) : thaws)) {
            kill(pids[rank], SIGCONT);
        }
    }
}

/* Returns "ok", "fail" or "hang". */
static const char *watch(pid_t *pids, double patience)
{
    long last_steps = -1, last_activity = -1;
    int ticks_without_step = 0;
    double deadline = 0;
    for (;; nanosleep(&(struct timespec){.tv_nsec = TICK_NS}, NULL)) {
        if (!reap(pids)) {
            return "fail";
        }
        long steps = 0, activity = 0, running = 0, starting = 0, busy = 0;
        for (int rank = 0; rank < script->ranks; rank++) {
            steps += board->places[rank].position + 1;
            activity += board->places[rank].activity;
            running += pids[rank] != 0;
            busy += pids[rank] && !board->places[rank].waiting && !board->places[rank].frozen;
            starting += board->places[rank].position == STARTING;
        }
        if (!running) {
            return "ok";
        }
        if (steps != last_steps) {
            ticks_without_step = 0;
            deadline = seconds() + patience + (starting ? 30 : 0);
        } else if (seconds() > deadline) {
            return "hang";
        }
        bool stalled = ++ticks_without_step % BUSY_TICKS == 0;
        stalled |= !busy && activity == last_activity;
        board->stalls += stalled;
        continue_ranks(pids, stalled);
        last_steps = steps;
        last_activity = activity;
    }
}

/* The first unfinished step is the one that the rules say can finish. */
static void describe_hang(void)
{
    int first = FINISHED;
    for (int rank = 0; rank < script->ranks; rank++) {
        int position = board->places[rank].position;
        first = position < first ? position : first;
    }
    if (first <= READY || first == FINISHED) {
        printf(" at the %s", first == FINISHED ? "end" : "start");
        return;
    }
    const struct step *step = &script->steps[first];
    printf(" in step %d: ", first);
    step_write(step, stdout);
    if (step->op && !starts_op(step->verb)) {
        printf(", of ");
        step_write(&model->ops[step->op].step, stdout);
    }
}

static void print_log(int log)
{
    char text[1024];
    ssize_t length = pread(log, text, sizeof(text) - 1, 0);
    text[length < 0 ? 0 : length] = '\0';
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n")) {
        printf("    %s\n", line);
    }
}

bool supervise(const char *name, const struct script *job, const struct model *job_model,
               double patience)
{
    pid_t pids[MAX_RANKS];
    int log = memfd_create("log", 0), board_file = memfd_create("board", 0);
    CHECK(log >= 0 && !ftruncate(board_file, sizeof(*board)));
    take_job(job, job_model, board_file);

    start_ranks(pids, log, board_file);
    close(board_file);
    const char *result = watch(pids, patience);
    bool passed = !strcmp(result, "ok");
    printf("%s %s %s", name, grade_name(model->grade), result);
    if (!strcmp(result, "hang")) {
        describe_hang();
    } else if (!passed) {
        printf(" %s", board->failure);
    }
    printf("\n");
    if (!passed) {
        print_log(log);
    }
    for (int rank = 0; rank < script->ranks; rank++) {
        if (pids[rank]) {
            kill(pids[rank], SIGKILL);
            waitpid(pids[rank], NULL, 0);
        }
    }
    fflush(stdout);
    close(log);
    munmap(board, sizeof(*board));
    return passed;
}
