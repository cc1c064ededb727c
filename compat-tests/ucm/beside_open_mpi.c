/* rucx's hooks beside Open MPI's, which overwrite the same functions. The argument says whether
 * ours come "before" or "after". */

#include <dlfcn.h>
#include <mpi.h>

#include "mapped.h"
#include "watch.h"

int main(int argc, char **argv)
{
    set_handler_t *set_handler = dlsym(RTLD_DEFAULT, "ucm_set_event_handler");
    ucs_status_t (*test_events)(int) = dlsym(RTLD_DEFAULT, "ucm_test_events");
    int before = strcmp(argv[1], "before") == 0;
    char start[8];

    if (before) {
        watch(set_handler);
    }
    memcpy(start, munmap, sizeof(start));
    MPI_Init(&argc, &argv);
    check_mapped_library();
    assert(memcmp(start, munmap, sizeof(start)) != 0);
    if (!before) {
        watch(set_handler);
    }
    /* Open MPI reports it by ucm_vm_munmap, and then makes the call. */
    assert(check_free() == 2);
    MPI_Finalize();
    assert(test_events(UCM_EVENT_VM_MAPPED) == UCS_OK);
    assert(check_free() == 1);
    puts("passed");
    return 0;
}
