/* Completion queues, and the disorder in which transfers get there. */
#include "double.h"

enum { STATUS_SHIFT = 48 };
#define OVERRUN (1ULL << 63)

_Atomic bool ugni_double_holds;

enum code GNI_CqCreate(struct nic *nic, uint32_t capacity, uint32_t delay, uint32_t mode,
                       void *handler, void *context, struct cq **cq)
{
    USING(nic, false);
    DEMAND(capacity > 0 && mode == 0 && !handler, "only plain queues are imitated");
    *cq = calloc(1, sizeof(**cq));
    **cq = (struct cq){.nic = nic, .capacity = capacity, .ended = calloc(capacity, sizeof(void *))};
    nic->objects++;
    return SUCCESS;
}

enum code GNI_CqDestroy(struct cq *cq)
{
    USING(cq->nic, true);
    DEMAND(cq->users == 0, "it still has endpoints");
    cq->nic->objects--;
    free(cq->ended);
    free(cq);
    return SUCCESS;
}

struct transfer *begin(struct ep *ep, int (*step)(struct transfer *), size_t room)
{
    DEMAND(ep->is_bound && ep->cq, "the endpoint is not bound, or has no queue");
    DEMAND(ep->cq->promised++ < ep->cq->capacity, "more is under way than the queue holds");
    struct transfer *new = calloc(1, sizeof(*new) + room), *last = ep->nic->transfers;
    new->ep = ep, new->step = step;
    ep->under_way++;
    while (last && last->next) {
        last = last->next;
    }
    if (last) {
        last->next = new;
    } else {
        ep->nic->transfers = new;
    }
    return new;
}

void tick(struct nic *nic)
{
    struct transfer *before = NULL, *next;
    for (struct transfer *it = nic->transfers; it; it = next) {
        next = it->next;
        int status = -1;
        while (status < 0 && !ugni_double_holds && !once_in(3)) {
            status = it->step(it);
        }
        if (status < 0) {
            before = it;
            continue;
        }
        if (before) {
            fabric->count.overtakes++;
            before->next = next;
        } else {
            nic->transfers = next;
        }
        it->entry |= (uint64_t)status << STATUS_SHIFT;
        it->ep->cq->ended[it->ep->cq->tail++ % it->ep->cq->capacity] = it;
    }
}

void ring(const struct ep *ep, struct handle handle)
{
    const struct region *region = region_of(handle, 0, 0, &(int){0});
    if (!region) {
        return;
    }
    DEMAND(region->has_queue, "the peer's region has no queue for the event");
    struct port *port = &fabric->ports[region->nic];
    if (port->tail - port->head == port->capacity || once_in(200)) {
        fabric->count.overruns++;
        port->is_overrun = true;
    } else {
        port->events[port->tail % EVENTS] = ep->event;
        port->tail++;
    }
}

static void retire(struct cq *cq)
{
    cq->taken->ep->under_way--;
    cq->promised--;
    free(cq->taken);
    cq->taken = NULL;
}

enum code GNI_CqGetEvent(struct cq *cq, uint64_t *entry)
{
    struct port *port = cq->nic->port;
    USING(cq->nic, cq->use == LOCAL && cq->nic->transfers);
    if (cq->use == REMOTE) {
        if (atomic_exchange(&port->is_overrun, false)) {
            *entry = OVERRUN;
            return ERROR_RESOURCE;
        }
        if (port->head == port->tail) {
            return NOT_DONE;
        }
        *entry = port->events[port->head % EVENTS];
        port->head++;
        return SUCCESS;
    }
    DEMAND(!cq->taken, "the last event's post was not taken");
    cq->polls++;
    if (use_.locks) {
        tick(cq->nic);
    }
    if (cq->head == cq->tail) {
        return NOT_DONE;
    }
    cq->taken = cq->ended[cq->head++ % cq->capacity];
    *entry = cq->taken->entry;
    if (!cq->taken->post) {
        retire(cq);
    }
    return *entry >> STATUS_SHIFT ? TRANSACTION_ERROR : SUCCESS;
}

enum code GNI_GetCompleted(struct cq *cq, uint64_t entry, struct post **post)
{
    USING(cq->nic, false);
    DEMAND(cq->taken && cq->taken->entry == entry, "that is not the event of a post");
    *post = cq->taken->post;
    retire(cq);
    return entry >> STATUS_SHIFT ? TRANSACTION_ERROR : SUCCESS;
}

uint64_t gni_cq_get_type(uint64_t entry)
{
    return (entry & ENTRY_OF_MESSAGE) != 0;
}

uint64_t gni_cq_get_status(uint64_t entry)
{
    return entry >> STATUS_SHIFT & 0xf;
}

uint64_t gni_cq_get_msg_id(uint64_t entry)
{
    return entry & 0xffffff;
}

uint64_t gni_cq_get_inst_id(uint64_t entry)
{
    return entry & 0xffffff;
}

uint64_t gni_cq_overrun(uint64_t entry)
{
    return (entry & OVERRUN) != 0;
}

enum code GNI_CqErrorStr(uint64_t entry, char *text, uint32_t room)
{
    const char *names[] = {"good", "no such region", "out of bounds", "not writable", "rerouted"};
    snprintf(text, room, "%s", names[gni_cq_get_status(entry)]);
    return SUCCESS;
}

enum code GNI_CqErrorRecoverable(uint64_t entry, uint32_t *is_recoverable)
{
    *is_recoverable = gni_cq_get_status(entry) == REROUTED;
    return SUCCESS;
}
