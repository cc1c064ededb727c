/* The exports of libucs and libucm. The argument names the check. */

#include <ucm/api/ucm.h>
#include <ucs/debug/log_def.h>

#include <assert.h>
#include <string.h>

static void print_names(void)
{
    for (int status = -128; status < 128; status++) {
        puts(ucs_status_string(status));
    }
    for (int type = 0; type <= UCS_MEMORY_TYPE_UNKNOWN; type++) {
        puts(ucs_memory_type_names[type]);
    }
    for (int level = 0; level <= UCS_LOG_LEVEL_PRINT; level++) {
        puts(ucs_log_level_names[level] ? ucs_log_level_names[level] : "NULL");
    }
}

static void write_log(void)
{
    ucs_log_component_config_t component = {UCS_LOG_LEVEL_DEBUG, "CLIENT", "*"};
    static char long_text[10000];

    /* Enough arguments to spill from both kinds of register. */
    ucs_log_component(UCS_LOG_LEVEL_DEBUG, &component, "%s %d %.1f %g %g %g %g %g %g %g %g %ld",
                      "shown", 1, 2.5, 3., 4., 5., 6., 7., 8., 9., 10., 11l);
    ucs_log_component(UCS_LOG_LEVEL_TRACE, &component, "hidden");
    memset(long_text, 'x', sizeof(long_text) - 1);
    ucs_log_component(UCS_LOG_LEVEL_ERROR, &component, "%s", long_text);
}

static void write_fatal(void)
{
    ucs_log_component_config_t component = {UCS_LOG_LEVEL_WARN, "CLIENT", "*"};

    ucs_log_component(UCS_LOG_LEVEL_WARN, &component, "one\ntwo");
    ucs_log_component(UCS_LOG_LEVEL_FATAL, &component, "the end");
    puts("returned");
}

static char region[64];

static void on_event(ucm_event_type_t type, ucm_event_t *event, void *name)
{
    int is_map = type == UCM_EVENT_VM_MAPPED;

    if ((is_map ? event->vm_mapped.address : event->vm_unmapped.address) == region) {
        printf("%s %s %zu\n", (char *)name, is_map ? "map" : "unmap", event->vm_unmapped.size);
    }
}

static void dispatch_events(void)
{
    const int both = UCM_EVENT_VM_MAPPED | UCM_EVENT_VM_UNMAPPED;
    static char late[] = "late", early[] = "early";

    ucm_set_external_event(both);
    assert(ucm_set_event_handler(both, 20, on_event, late) == UCS_OK);
    assert(ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED, 10, on_event, early) == UCS_OK);
    ucm_vm_mmap(region, 1);
    ucm_vm_munmap(region, 2);
    ucm_unset_event_handler(UCM_EVENT_VM_UNMAPPED, on_event, late);
    ucm_vm_mmap(region, 3);
    ucm_vm_munmap(region, 4);
    ucm_unset_event_handler(both, on_event, late);
    ucm_unset_event_handler(both, on_event, early);
    ucm_vm_mmap(region, 5);
    ucm_vm_munmap(region, 6);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } checks[] = {
        {"names", print_names},
        {"log", write_log},
        {"fatal", write_fatal},
        {"events", dispatch_events},
    };

    for (size_t i = 0; argc == 2 && i < ucs_static_array_size(checks); i++) {
        if (strcmp(argv[1], checks[i].name) == 0) {
            checks[i].run();
            return 0;
        }
    }
    return 2;
}
