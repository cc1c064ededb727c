/* Runs the library's kernel from its PTX text, one thread after another. A kernel may touch only
 * what its context reaches, at aligned addresses. */
#include "model.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NAMES = 64, MAX_STEPS = 128, MAX_OPERANDS = 4 };
enum { PARAMETER, BLOCK, THREAD, THREADS };
enum opcode { MOVE, MAD, LOAD, STORE, OR, AND, SHL, ADD, NE, GE, BRANCH, RETURN };

static const struct {
    const char *name;
    enum opcode opcode;
    size_t width;
} known[] = {
    {"ld.param.u64", MOVE}, {"mov.u32", MOVE},        {"cvt.u64.u32", MOVE},
    {"mad.wide.u32", MAD},  {"ld.u8", LOAD, 1},       {"ld.u32", LOAD, 4},
    {"ld.u64", LOAD, 8},    {"ld.v2.u64", LOAD, 16},  {"st.u8", STORE, 1},
    {"st.u32", STORE, 4},   {"st.v2.u64", STORE, 16}, {"or.b64", OR},
    {"and.b64", AND},       {"shl.b64", SHL},         {"add.u64", ADD},
    {"setp.ne.u64", NE},    {"setp.ge.u64", GE},      {"bra", BRANCH},
    {"ret", RETURN},
};

struct step {
    enum opcode opcode;
    size_t width;
    int guard, operands[MAX_OPERANDS];
    uint64_t offset;
};

/* Registers, numbers and labels are all named values. */
struct kernel {
    struct context *context;
    char entry[64], names[MAX_NAMES][64];
    uint64_t values[MAX_NAMES];
    int name_count, step_count;
    struct step steps[MAX_STEPS];
};

static int value_named(struct kernel *kernel, const char *name)
{
    int index = 0;
    while (index < kernel->name_count && strcmp(kernel->names[index], name)) {
        index++;
    }
    if (index == MAX_NAMES) {
        MISUSE("the kernel has too many names for the interpreter");
    }
    if (index == kernel->name_count) {
        snprintf(kernel->names[kernel->name_count++], sizeof(kernel->names[0]), "%s", name);
        kernel->values[index] = isdigit(*name) ? strtoull(name, NULL, 0) : 0xdeadbeefdeadbeef;
    }
    return index;
}

static bool parse_step(struct kernel *kernel, char *word, char **rest)
{
    struct step *step = &kernel->steps[kernel->step_count];
    *step = (struct step){.guard = *word == '@' ? value_named(kernel, word + 1) : -1};
    word = *word == '@' ? strtok_r(NULL, " ", rest) : word;
    size_t index = 0, count = sizeof(known) / sizeof(known[0]);
    while (index < count && strcmp(known[index].name, word)) {
        index++;
    }
    if (index == count || ++kernel->step_count == MAX_STEPS) {
        return false;
    }
    step->opcode = known[index].opcode;
    step->width = known[index].width;
    for (int i = 0; i < MAX_OPERANDS && (word = strtok_r(NULL, " ,[]{};", rest)); i++) {
        char *plus = strchr(word, '+');
        if (plus) {
            *plus = '\0';
            step->offset = atoi(plus + 1);
        }
        step->operands[i] = value_named(kernel, word);
    }
    return true;
}

struct kernel *kernel_parse(struct context *context, const char *source)
{
    struct kernel *kernel = calloc(1, sizeof(*kernel));
    char *text = strdup(source), *lines, *rest, parameter[64];
    const char *entry = strstr(source, ".entry");
    bool good = entry && sscanf(entry, ".entry %63[^(](.param .u64 %63[^)])", kernel->entry,
                                parameter) == 2;
    const char *fixed[] = {parameter, "%ctaid.x", "%tid.x", "%ntid.x"};
    for (int i = 0; good && i <= THREADS; i++) {
        value_named(kernel, fixed[i]);
    }
    for (char *line = strtok_r(text, "\n", &lines); good && line;
         line = strtok_r(NULL, "\n", &lines)) {
        char *word = strtok_r(line, " ;", &rest), *colon = word ? strchr(word, ':') : NULL;
        if (!word || strchr("/.{}", *word)) {
            continue;
        } else if (colon) {
            *colon = '\0';
            kernel->values[value_named(kernel, word)] = kernel->step_count;
        } else {
            good = parse_step(kernel, word, &rest);
        }
    }
    free(text);
    kernel->context = context;
    return good ? kernel : NULL;
}

bool kernel_is(const struct kernel *kernel, const struct context *context, const char *name)
{
    return kernel->context == context && (!name || !strcmp(kernel->entry, name));
}

static char *reach(const struct kernel *kernel, uint64_t address, size_t width)
{
    struct allocation *it = find((void *)address);
    bool reached = it && (it->kind == PINNED || it->kind == MANAGED ||
                          it->context->device == kernel->context->device);
    if (!reached || address % width || address + width > (uintptr_t)it->base + it->length) {
        MISUSE("a kernel touches %zu bytes at %#lx", width, address);
    }
    return it->bytes + (address - (uintptr_t)it->base);
}

static void run_thread(const struct kernel *kernel, uint64_t *v)
{
    for (const struct step *next = kernel->steps, *step; (step = next++)->opcode != RETURN;) {
        const int *o = step->operands;
        bool is_pair = step->width == 16;
        uint64_t words[2] = {0};
        if (step->guard >= 0 && !v[step->guard]) {
            continue;
        }
        switch (step->opcode) {
        case MOVE: v[o[0]] = v[o[1]]; break;
        case MAD: v[o[0]] = v[o[1]] * v[o[2]] + v[o[3]]; break;
        case OR: v[o[0]] = v[o[1]] | v[o[2]]; break;
        case AND: v[o[0]] = v[o[1]] & v[o[2]]; break;
        case SHL: v[o[0]] = v[o[1]] << v[o[2]]; break;
        case ADD: v[o[0]] = v[o[1]] + v[o[2]]; break;
        case NE: v[o[0]] = v[o[1]] != v[o[2]]; break;
        case GE: v[o[0]] = v[o[1]] >= v[o[2]]; break;
        case BRANCH: next = &kernel->steps[v[o[0]]]; break;
        case LOAD:
            memcpy(words, reach(kernel, v[o[1 + is_pair]] + step->offset, step->width), step->width);
            v[o[is_pair]] = words[is_pair];
            v[o[0]] = words[0];
            break;
        case STORE:
            words[0] = v[o[1]];
            words[1] = v[o[1 + is_pair]];
            memcpy(reach(kernel, v[o[0]] + step->offset, step->width), words, step->width);
            break;
        case RETURN: break;
        }
    }
}

void kernel_run(const struct kernel *kernel, unsigned blocks, unsigned threads, uint64_t argument)
{
    for (uint64_t number = 0; number < (uint64_t)blocks * threads; number++) {
        uint64_t values[MAX_NAMES];
        memcpy(values, kernel->values, kernel->name_count * sizeof(values[0]));
        values[PARAMETER] = argument;
        values[BLOCK] = number / threads;
        values[THREAD] = number % threads;
        values[THREADS] = threads;
        run_thread(kernel, values);
    }
}
