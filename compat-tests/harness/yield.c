/* Preloaded into jobs with more ranks than cores. MPICH never yields when idle, nor does Open MPI
 * in its one-sided waits, so every message would wait for a spinning rank's time slice to end. */
#include <dlfcn.h>
#include <sched.h>
#include <stddef.h>

unsigned ucp_worker_progress(void *worker)
{
    static unsigned (*_Atomic progress)(void *);
    unsigned events;

    if (progress == NULL) {
        /* RTLD_NEXT would miss a libucp that only a plug-in has loaded. */
        progress = dlsym(dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD), "ucp_worker_progress");
    }
    events = progress(worker);
    if (events == 0) {
        sched_yield();
    }
    return events;
}
