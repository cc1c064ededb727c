/* Runs a test in each thread. Rank 0 prints a line each second and at the end:
 *   progress|final THREAD OPERATIONS SECONDS PERCENTILE
 * where the times are those of one way, if an operation is a round trip. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../payload.h"
#include "perftest.h"

/* The percentile is of the latest samples, as many as in UCX. */
enum { SAMPLES = 2048 };
static const double WARM_UP_SECONDS = 0.1;

struct parts parts;
static char **arguments;
static const struct api *api;

const char *text(const char *name)
{
    size_t length = strlen(name);
    for (char **word = arguments; *word; word++) {
        if (!strncmp(*word, name, length) && (*word)[length] == '=') return *word + length + 1;
    }
    return "";
}

size_t number(const char *name) { return strtoull(text(name), NULL, 10); }
bool is(const char *name, const char *value) { return !strcmp(text(name), value); }

struct test test_of(const struct channel *channel)
{
    bool round_trips = is("pattern", "ping-pong");
    return (struct test){team.size == 1 ? loopback : round_trips ? latency : bandwidth, channel};
}

static void read_parts(void)
{
    char *list = (char *)text("sizes");
    if (!(parts.lengths = calloc(strlen(list) + 1, sizeof(size_t)))) die("no memory for a list");
    do parts.total += parts.lengths[parts.count++] = strtoull(list, &list, 10);
    while (*list++ == ',');
}

/* A clock of unknown rate, cheap enough to read in every round trip. */
static inline uint64_t ticks(void)
{
#ifdef __x86_64__
    return __builtin_ia32_rdtsc();
#else
    return now() * 1e9;
#endif
}

struct timing {
    double start, reported;
    uint64_t first_tick;
    long steps;
    float samples[SAMPLES]; /* Ticks for one operation. */
};

static int ascending(const void *a, const void *b)
{
    return (*(float *)a > *(float *)b) - (*(float *)a < *(float *)b);
}

static void report(const char *kind, int thread, struct timing *timing, long done, int ways)
{
    timing->reported = now();
    double seconds = timing->reported - timing->start;
    double tick = seconds / (ticks() - timing->first_tick);
    long count = timing->steps < SAMPLES ? timing->steps : SAMPLES;
    float sorted[SAMPLES];
    qsort(memcpy(sorted, timing->samples, sizeof sorted), count, sizeof *sorted, ascending);
    long rank = (count - 1) * atof(text("percentile")) / 100 + 0.5;
    printf("%s %d %ld %.9g %.9g\n", kind, thread, done, seconds / ways, sorted[rank] * tick / ways);
}

/* Times each window, or else each operation. */
static void measure(const struct pattern *pattern, int thread, long count)
{
    enum { TICKS_PER_LOOK = 1 << 20 };
    long unit = pattern->windowed ? this_round.window : 1;
    int ways = pattern->round_trip ? 2 : 1;
    struct timing timing = {0};
    timing.start = timing.reported = now();
    uint64_t before = timing.first_tick = ticks(), looked = before;
    for (long done = 0; done < count;) {
        long step = count - done < unit ? count - done : unit;
        pattern->run(step);
        uint64_t after = ticks();
        timing.samples[timing.steps++ % SAMPLES] = (float)(after - before) / step;
        done += step;
        before = after;
        if (after - looked < TICKS_PER_LOOK) continue;
        if (done < count && now() - timing.reported >= 1)
            report("progress", thread, &timing, done, ways);
        before = looked = ticks();
    }
    report("final", thread, &timing, count, ways);
}

/* Runs `count` operations in the background of rank 0's, which are the ones that are timed. */
static void run_untimed(const struct pattern *pattern, long count)
{
    void (*progress)(void) = team.progress;
    pattern->run(count);
    if (team.rank == 1 && number("passive")) team.progress = NULL;
    team_meet();
    team.progress = progress;
}

/* Ends early once it has taken long enough, as with large messages it soon has. */
static void warm_up(const struct pattern *pattern, int thread, long count)
{
    static bool enough;
    double start = now();
    for (long step = 1; count > 0; count -= step, step *= 2) {
        run_untimed(pattern, step < count ? step : count);
        /* Threads meet together, so one decides for all. */
        bool late = team_sum(now() - start > WARM_UP_SECONDS) > 0;
        if (thread == 0) enough = late;
        team_meet();
        if (enough) break;
    }
}

static void *run_thread(void *index)
{
    int thread = (intptr_t)index;
    pair_join(thread, number("rank"), number("ranks"));
    struct test test = api->connect();
    this_round = (struct round){test.variant, parts.total, number("window")};
    if (number("stride")) {
        /* Buffers never shrink, so this leaves room for the gaps. */
        payload_open(number("stride") * parts.count);
        payload.unchecked = true;
    }
    test.pattern.open();
    if (test.pattern.reset) test.pattern.reset();
    team_meet();
    warm_up(&test.pattern, thread, number("warmup"));
    team_meet();
    if (team.rank == 0) measure(&test.pattern, thread, number("iterations"));
    run_untimed(&test.pattern, team.rank == 0 ? 0 : number("iterations"));
    if (test.pattern.verify && !payload.unchecked) test.pattern.verify();
    if (test.pattern.close) test.pattern.close();
    team_meet();
    api->disconnect();
    return NULL;
}

int main(int argc, char **argv)
{
    arguments = argv + 1;
    int threads = number("threads");
    if (threads < 1) die("this program is a part of ucx_perftest, which starts it");
    setlinebuf(stdout);
    read_parts();
    pair_create(threads);
    api = is("api", "uct") ? &uct_api : &ucp_api;
    api->start();
    pthread_t others[threads];
    for (intptr_t thread = 1; thread < threads; thread++) {
        if (pthread_create(&others[thread], NULL, run_thread, (void *)thread))
            die("cannot start %d threads", threads);
    }
    run_thread(0);
    for (int thread = 1; thread < threads; thread++) pthread_join(others[thread], NULL);
    api->finish();
    return 0;
}
