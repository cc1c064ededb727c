/*
 * Short messages. A mailbox is a line in which the peer counts what it has released, and then a
 * slot for each credit: a line with the message's number, and its bytes. The first line also names
 * the peer, so that a message from an earlier one shows.
 */
#include "double.h"

enum { LINE = 64, PEER = 8, AUTO_RETRANSMIT = 2 };

static uint32_t slot_at(const struct mailbox *box, uint64_t slot)
{
    return LINE + slot * (LINE + (box->longest + LINE - 1) / LINE * LINE);
}

static char *start_of(const struct mailbox *box)
{
    return box->buffer + box->offset;
}

enum code GNI_SmsgBufferSizeNeeded(const struct mailbox *box, uint32_t *size)
{
    DEMAND(box->type == AUTO_RETRANSMIT && box->credits >= 2 && box->longest - 1 < 65535,
           "a bad type, number of credits or size");
    *size = slot_at(box, box->credits);
    return SUCCESS;
}

enum code GNI_SmsgInit(struct ep *ep, const struct mailbox *own, const struct mailbox *remote)
{
    USING(ep->nic, true);
    uint32_t size;
    GNI_SmsgBufferSizeNeeded(own, &size);
    DEMAND(ep->is_bound && !ep->has_mailbox, "the endpoint is not bound, or has a mailbox");
    DEMAND(own->size >= size && remote->size >= size, "a mailbox is too small");
    DEMAND(own->type == remote->type && own->credits == remote->credits &&
               own->longest == remote->longest, "the two mailboxes differ");
    DEMAND(((uint64_t)start_of(own) | (uint64_t)start_of(remote)) % LINE == 0, "a mailbox is not aligned");
    DEMAND(is_own(ep->nic, own->handle, (uint64_t)start_of(own), own->size, true),
           "the mailbox is not registered");
    /* The peer may have begun, but not gone round. */
    DEMAND(*(uint64_t *)start_of(own) == 0, "the mailbox was not zeroed");
    for (uint64_t slot = 0; slot < own->credits; slot++) {
        uint64_t number = *(uint64_t *)(start_of(own) + slot_at(own, slot));
        DEMAND(number == 0 || number == slot + 1, "the mailbox was not zeroed");
    }
    *(uint32_t *)(start_of(own) + PEER) = ep->peer;
    ep->own = *own, ep->remote = *remote, ep->has_mailbox = true;
    return SUCCESS;
}

static int deliver(struct transfer *it)
{
    const struct mailbox *box = &it->ep->remote;
    uint64_t slot = (uint64_t)start_of(box) + slot_at(box, (it->number - 1) % box->credits);
    DEMAND(memcmp(it->bytes, it->copy, it->length) == 0, "a message changed before its event");
    uint32_t peer = 0;
    reach(it->ep, box->handle, (uint64_t)start_of(box) + PEER, &peer, sizeof(peer), false);
    DEMAND(!peer || peer == it->ep->nic->instance, "the mailbox has gone to another peer");
    switch (it->steps++) {
    case 0:
        return reach(it->ep, box->handle, slot + LINE, it->copy, it->length, true) ?: -1;
    case 1: {
        int status = reach(it->ep, box->handle, slot, &it->number, 8, true);
        ring(it->ep, box->handle);
        return status ?: -1;
    }
    default:
        return GOOD;
    }
}

enum code GNI_SmsgSend(struct ep *ep, const void *header, uint32_t length, const void *data,
                       uint32_t data_length, uint32_t id)
{
    DEMAND(ep->has_mailbox && length <= ep->remote.longest, "no mailbox, or too long a message");
    DEMAND(data_length == 0 && id < 1 << 24, "only one part and 24 bits of id are imitated");
    bool has_credit = ep->sent - *(_Atomic uint64_t *)start_of(&ep->own) < ep->remote.credits;
    USING(ep->nic, has_credit);
    if (!has_credit) {
        return NOT_DONE;
    }
    struct transfer *it = begin(ep, deliver, length);
    it->entry = ENTRY_OF_MESSAGE | id, it->number = ++ep->sent;
    it->bytes = header, it->length = length;
    memcpy(it->copy, header, length);
    fabric->count.messages++;
    tick(ep->nic);
    return SUCCESS;
}

static char *next_slot(const struct ep *ep)
{
    return start_of(&ep->own) + slot_at(&ep->own, ep->released % ep->own.credits);
}

enum code GNI_SmsgGetNext(struct ep *ep, void **message)
{
    USING(ep->nic, false);
    DEMAND(ep->has_mailbox && !ep->holds_message, "no mailbox, or the last message was not released");
    ep->holds_message = *(_Atomic uint64_t *)next_slot(ep) == ep->released + 1;
    *message = ep->holds_message ? next_slot(ep) + LINE : NULL;
    return ep->holds_message ? SUCCESS : NOT_DONE;
}

/* Credits go back by halves, and make no event. Any release may keep the endpoint busy. */
enum code GNI_SmsgRelease(struct ep *ep)
{
    DEMAND(ep->holds_message, "there is no message");
    USING(ep->nic, (ep->released + 1) % (ep->own.credits / 2) == 0);
    memset(next_slot(ep) + LINE, 0xdd, ep->own.longest);
    ep->holds_message = false;
    ep->released++;
    if (use_.locks) {
        reach(ep, ep->remote.handle, (uint64_t)start_of(&ep->remote), &ep->released, 8, true);
    }
    ep->credits_arrive = ep->cq->polls + 8;
    return SUCCESS;
}
