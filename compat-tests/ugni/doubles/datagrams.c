/* Swaps of datagrams, matched as Cray's driver matches them. */
#include "double.h"

enum { PENDING, COMPLETED, TIMEOUT = 3 };

static struct swap *find(struct port *port, int state, uint32_t peer)
{
    for (struct swap *swap = port->swaps; swap < port->swaps + SWAPS; swap++) {
        if (swap->state == state && (state == FREE || state == LISTENING || swap->peer == peer)) {
            return swap;
        }
    }
    return NULL;
}

static void match(struct nic *nic, struct swap *own)
{
    struct port *peer = port_of(nic, own->peer);
    if (!peer) {
        own->state = UNANSWERED;
        return;
    }
    struct swap *other = find(peer, CALLING, nic->instance) ?: find(peer, LISTENING, 0);
    if (other) {
        memcpy(own->coming, other->going, DATAGRAM);
        memcpy(other->coming, own->going, DATAGRAM);
        other->peer = nic->instance;
        own->state = other->state = SWAPPED;
        fabric->count.datagrams++;
    }
}

enum code GNI_EpPostDataWId(struct ep *ep, void *going, uint16_t length, void *coming, uint16_t room,
                            uint64_t id)
{
    struct nic *nic = ep->nic;
    USING(nic, true);
    DEMAND(length <= DATAGRAM && room >= DATAGRAM && id != -1ULL, "a bad length or id");
    DEMAND(ep->swaps == 0, "an endpoint has one datagram at a time");
    DEMAND(!ep->is_bound || ep->peer != nic->instance, "a handle cannot swap with itself");
    struct swap *swap = find(nic->port, FREE, 0);
    for (int state = CALLING; ep->is_bound && state <= UNANSWERED; state++) {
        swap = find(nic->port, state, ep->peer) ? NULL : swap;
    }
    if (!swap) {
        return ERROR_RESOURCE;
    }
    nic->calls[swap - nic->port->swaps] = (struct call){ep, id, coming};
    memset(swap->going, 0, DATAGRAM);
    memcpy(swap->going, going, length);
    swap->peer = ep->peer;
    swap->state = ep->is_bound ? CALLING : LISTENING;
    ep->swaps++;
    if (ep->is_bound && !once_in(3)) {
        match(nic, swap);
    }
    return SUCCESS;
}

enum code GNI_PostDataProbeById(struct nic *nic, uint64_t *id)
{
    struct swap *swaps = nic->port->swaps;
    bool is_idle = true;
    for (int index = 0; index < SWAPS; index++) {
        is_idle &= swaps[index].state <= LISTENING;
    }
    USING(nic, !is_idle);
    for (int index = is_idle ? -1 : SWAPS - 1; index >= 0; index--) {
        if (swaps[index].state == CALLING) {
            match(nic, &swaps[index]);
        }
        if (swaps[index].state >= SWAPPED) {
            *id = nic->calls[index].id;
            return SUCCESS;
        }
    }
    return NO_MATCH;
}

static int index_of(const struct ep *ep, uint64_t id)
{
    int index = 0;
    while (index < SWAPS && (ep->nic->calls[index].ep != ep || ep->nic->calls[index].id != id)) {
        index++;
    }
    DEMAND(index < SWAPS, "the endpoint has no such datagram");
    return index;
}

static void forget(struct ep *ep, int index)
{
    ep->nic->port->swaps[index].state = FREE;
    ep->nic->calls[index].ep = NULL;
    ep->swaps--;
}

enum code GNI_EpPostDataTestById(struct ep *ep, uint64_t id, uint32_t *state, uint32_t *node,
                                 uint32_t *instance)
{
    USING(ep->nic, true);
    int index = index_of(ep, id);
    struct swap *swap = &ep->nic->port->swaps[index];
    *state = swap->state == SWAPPED ? COMPLETED : swap->state == UNANSWERED ? TIMEOUT : PENDING;
    if (*state == COMPLETED) {
        memcpy(ep->nic->calls[index].coming, swap->coming, DATAGRAM);
        *node = NODE, *instance = swap->peer;
    }
    if (*state != PENDING) {
        forget(ep, index);
    }
    return SUCCESS;
}

enum code GNI_EpPostDataCancelById(struct ep *ep, uint64_t id)
{
    USING(ep->nic, true);
    forget(ep, index_of(ep, id));
    return SUCCESS;
}
