/* Generates and runs whole programs. oracle.py drives it.
 *
 *     main print TRANSPORT SEED                   prints the script of a seed
 *     main repair FILE                            prints a script less the steps that break a rule
 *     main run SECONDS FILE                       runs a script
 *     main seeds SECONDS TRANSPORT SEED...        runs seeds
 *
 * FILE may be "-". SECONDS is how long a job may go without ending a step. Each run prints a line
 * such as "17 promised ok", and after a failure the start of the ranks' output, indented. */
#include "board.h"
#include "check.h"
#include "generate.h"
#include "mapped.h"

/* A daring script often hangs by right, so its first run is not given long. */
static const double DARING_PATIENCE = 0.3;

static struct script job;
static struct model job_model;

static void load_seed(const char *transport, const char *seed)
{
    CHECKF(transport_named(transport) < TRANSPORTS, "%s is not a transport", transport);
    generate(&job, transport_named(transport), strtoull(seed, NULL, 10));
    CHECK(!model_script(&job_model, &job));
}

/* Returns the first step that breaks a rule, or 0. */
static int load_file(const char *path)
{
    FILE *file = strcmp(path, "-") ? fopen(path, "r") : stdin;
    CHECKF(file, "%s: %s", path, strerror(errno));
    script_read(&job, file);
    fclose(file);
    return model_script(&job_model, &job);
}

static void print(void)
{
    printf("# %s\n", grade_name(job_model.grade));
    script_write(&job, stdout);
}

static bool run(const char *name, double patience)
{
    check_mapped_library();
    return supervise(name, &job, &job_model, patience);
}

int main(int argc, char **argv)
{
    bool passed = true;
    if (argc == 4 && !strcmp(argv[1], "print")) {
        load_seed(argv[2], argv[3]);
        print();
    } else if (argc == 3 && !strcmp(argv[1], "repair")) {
        load_file(argv[2]);
        print();
    } else if (argc == 4 && !strcmp(argv[1], "run")) {
        int refused = load_file(argv[3]);
        CHECKF(!refused, "step %d of the script breaks a rule", refused);
        passed = run("script", atof(argv[2]));
    } else if (argc == 5 && !strcmp(argv[1], "rank")) {
        check_mapped_library();
        CHECK(!load_file(argv[2]));
        resume_rank(&job, &job_model, atoi(argv[3]), atoi(argv[4]));
    } else if (argc >= 5 && !strcmp(argv[1], "seeds")) {
        for (int i = 4; i < argc; i++) {
            load_seed(argv[3], argv[i]);
            passed &= run(argv[i], job_model.grade == DARING ? DARING_PATIENCE : atof(argv[2]));
        }
    } else {
        FAIL("usage: print TRANSPORT SEED | repair FILE | run SECONDS FILE | "
             "seeds SECONDS TRANSPORT SEED...");
    }
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
