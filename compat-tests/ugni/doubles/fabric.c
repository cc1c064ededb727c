/* Communication domains, registered memory and endpoints. */
#include "double.h"

#include <sys/prctl.h>
#include <sys/uio.h>

/* The only credentials that the launcher is taken to have set up. */
enum { PTAG = 17, ARIES = 1, READ_ONLY = 1, STRICT_ORDER = 0x20, PAGE = 4096 };

struct fabric *fabric;
static unsigned seed = 1;

__attribute__((constructor)) static void join(void)
{
    const char *path = getenv("UGNI_DOUBLE_FABRIC");
    if (path) {
        fabric = shared_map(path, sizeof(*fabric), offsetof(struct fabric, lock));
    }
}

struct use enter(struct nic *nic, bool locks)
{
    DEMAND(!nic || !atomic_flag_test_and_set(&nic->is_in_use), "two threads use one NIC handle");
    DEMAND(!nic || !locks || nic->pid == getpid(), "a child uses its parent's NIC handle");
    if (locks) {
        shared_lock(&fabric->lock);
    }
    return (struct use){nic, locks};
}

void leave(struct use *use)
{
    if (use->locks) {
        shared_unlock(&fabric->lock);
    }
    if (use->nic) {
        atomic_flag_clear(&use->nic->is_in_use);
    }
}

bool once_in(unsigned times)
{
    return rand_r(&seed) % times == 0;
}

/* False if the process has ended. A page that it has unmapped is one that only the adapter holds. */
static bool copy(pid_t pid, uint64_t address, void *bytes, size_t length, bool writes)
{
    struct iovec near = {bytes, length}, far = {(void *)address, length};
    ssize_t moved = (writes ? process_vm_writev : process_vm_readv)(pid, &near, 1, &far, 1, 0);
    DEMAND(moved >= 0 || errno == ESRCH || errno == EFAULT, "the kernel denies cross-memory attach");
    return moved >= 0 || errno == EFAULT;
}

struct port *port_of(const struct nic *nic, uint32_t instance)
{
    for (struct port *port = fabric->ports; port < fabric->ports + fabric->ports_used; port++) {
        if (port->pid && port->instance == instance && port->cookie == nic->cookie &&
            copy(port->pid, port->pulse, &(char){0}, 1, false)) {
            return port;
        }
    }
    return NULL;
}

enum code GNI_GetDeviceType(uint32_t *type)
{
    *type = ARIES;
    return fabric ? SUCCESS : ERROR_RESOURCE;
}

enum code GNI_GetPtag(uint32_t device, uint32_t cookie, uint8_t *ptag)
{
    *ptag = PTAG;
    return device == 0 && cookie ? SUCCESS : NO_MATCH;
}

enum code GNI_CdmCreate(uint32_t instance, uint8_t ptag, uint32_t cookie, uint32_t modes, struct nic **cdm)
{
    DEMAND(__builtin_popcount(modes & 7) <= 1 && modes >> 28 == 0, "the modes contradict each other");
    DEMAND(modes & 8, "a dead peer would get this process killed");
    *cdm = calloc(1, sizeof(**cdm));
    **cdm = (struct nic){.pid = getpid(), .instance = instance, .cookie = ptag == PTAG ? cookie : 0};
    return SUCCESS;
}

enum code GNI_CdmAttach(struct nic *cdm, uint32_t device, uint32_t *node, struct nic **nic)
{
    USING(cdm, true);
    DEMAND(device == 0 && !cdm->port, "there is one device, to attach to once");
    if (!cdm->cookie || port_of(cdm, cdm->instance)) {
        return cdm->cookie ? INVALID_STATE : PERMISSION_ERROR;
    }
    int index = 0;
    while (index < NICS && fabric->ports[index].pid) {
        index++;
    }
    if (index == NICS) {
        return ERROR_RESOURCE;
    }
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    fabric->ports_used += index == fabric->ports_used;
    struct port *port = cdm->port = &fabric->ports[index];
    port->pid = cdm->pid, port->instance = cdm->instance, port->cookie = cdm->cookie;
    port->pulse = (uint64_t)&fabric;
    *node = NODE, *nic = cdm;
    return SUCCESS;
}

enum code GNI_CdmDestroy(struct nic *cdm)
{
    {
        USING(cdm, true);
        DEMAND(cdm->objects == 0, "it still has endpoints, queues or registrations");
        if (cdm->port) {
            cdm->port->pid = 0;
        }
    }
    free(cdm);
    return SUCCESS;
}

enum code GNI_MemRegister(struct nic *nic, uint64_t address, uint64_t length, struct cq *cq,
                          uint32_t flags, uint32_t index, struct handle *handle)
{
    USING(nic, true);
    DEMAND(length > 0 && (flags & ~(READ_ONLY | STRICT_ORDER)) == 0, "no bytes, or unknown flags");
    uint64_t start = address / PAGE * PAGE, end = (address + length + PAGE - 1) / PAGE * PAGE;
    if (msync((void *)start, end - start, MS_ASYNC) != 0) {
        return PERMISSION_ERROR;
    }
    for (int tries = 0; tries < REGIONS; tries++) {
        int number = fabric->last_region = (fabric->last_region + 1) % REGIONS;
        if (fabric->regions[number].secret) {
            continue;
        }
        if (cq) {
            DEMAND(cq->nic == nic && cq->use != LOCAL, "a queue serves one direction of one handle");
            if (cq->use == UNUSED) {
                nic->port->capacity = cq->capacity < EVENTS ? cq->capacity : EVENTS;
                nic->port->head = nic->port->tail;
            }
            cq->use = REMOTE;
            fabric->count.blocks++;
        }
        /* All 16 bytes count. */
        *handle = (struct handle){0xc4a7ULL << 48 | number, 1ULL << 63 | rand_r(&seed)};
        fabric->regions[number] = (struct region){handle->secret, start, end - start,
                                                  nic->port - fabric->ports, flags & READ_ONLY, cq};
        nic->objects++;
        return SUCCESS;
    }
    return ERROR_RESOURCE;
}

struct region *region_of(struct handle handle, uint64_t address, uint64_t length, int *status)
{
    uint64_t number = handle.number ^ 0xc4a7ULL << 48;
    struct region *region = &fabric->regions[number % REGIONS];
    uint64_t offset = address - region->start;
    *status = number >= REGIONS || !handle.secret || region->secret != handle.secret ? NO_SUCH_REGION
              : length && (offset > region->length || length > region->length - offset) ? OUT_OF_BOUNDS
                                                                                      : GOOD;
    return *status == GOOD ? region : NULL;
}

bool is_own(const struct nic *nic, struct handle handle, uint64_t address, uint64_t length, bool writes)
{
    const struct region *region = region_of(handle, address, length, &(int){0});
    return region && fabric->ports[region->nic].pid == nic->pid && !(writes && region->is_read_only);
}

enum code GNI_MemDeregister(struct nic *nic, struct handle *handle)
{
    USING(nic, true);
    struct region *region = region_of(*handle, 0, 0, &(int){0});
    DEMAND(region && &fabric->ports[region->nic] == nic->port, "it is not this handle's region");
    region->secret = 0;
    nic->objects--;
    return SUCCESS;
}

int reach(const struct ep *ep, struct handle handle, uint64_t address, void *bytes, size_t length,
          bool writes)
{
    int status;
    const struct region *region = region_of(handle, address, length, &status);
    if (!region || (writes && region->is_read_only)) {
        fabric->count.refused_writes += writes;
        return region ? NOT_WRITABLE : status;
    }
    const struct port *owner = &fabric->ports[region->nic];
    bool is_there = owner->cookie == ep->nic->cookie && copy(owner->pid, address, bytes, length, writes);
    return is_there ? GOOD : NO_SUCH_REGION;
}

enum code GNI_EpCreate(struct nic *nic, struct cq *cq, struct ep **ep)
{
    USING(nic, true);
    if (cq) {
        DEMAND(cq->nic == nic && cq->use != REMOTE, "a queue serves one direction of one handle");
        cq->use = LOCAL;
        cq->users++;
    }
    *ep = calloc(1, sizeof(**ep));
    **ep = (struct ep){.nic = nic, .cq = cq, .event = nic->instance};
    nic->objects++;
    return SUCCESS;
}

enum code GNI_EpBind(struct ep *ep, uint32_t node, uint32_t instance)
{
    USING(ep->nic, false);
    DEMAND(!ep->is_bound && node == NODE, "it is bound already, or there is no such node");
    ep->is_bound = true, ep->peer = instance;
    return SUCCESS;
}

enum code GNI_EpSetEventData(struct ep *ep, uint32_t local, uint32_t remote)
{
    USING(ep->nic, false);
    ep->event = remote;
    return SUCCESS;
}

enum code GNI_EpUnbind(struct ep *ep)
{
    USING(ep->nic, false);
    DEMAND(ep->is_bound && ep->under_way == 0, "it is not bound, or has transfers under way");
    if (ep->cq && ep->cq->polls < ep->credits_arrive) {
        return NOT_DONE;
    }
    ep->is_bound = false;
    return SUCCESS;
}

enum code GNI_EpDestroy(struct ep *ep)
{
    USING(ep->nic, true);
    DEMAND(!ep->is_bound && ep->swaps == 0, "it is still bound, or has a datagram posted");
    if (ep->cq) {
        ep->cq->users--;
    }
    ep->nic->objects--;
    free(ep);
    return SUCCESS;
}
