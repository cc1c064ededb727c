/* Puts, gets and atomics. */
#include "double.h"

enum { RDMA_PUT = 1, RDMA_GET, FMA_PUT, FMA_GET = 5, AMO };
enum { FETCH_ADD = 0x8, COMPARE_SWAP = 0xd, GLOBAL_EVENT = 2, REMOTE_EVENT = 4 };

struct post {
    void *links[2];
    uint64_t id, status;
    uint16_t completed;
    uint32_t type;
    uint16_t events, routing;
    uint64_t local;
    struct handle local_handle;
    uint64_t remote;
    struct handle remote_handle;
    uint64_t length;
    uint16_t rdma_mode;
    struct cq *cq;
    uint64_t flag_value, flag_address;
    uint32_t command;
    uint64_t first, second, cq_write;
    uint32_t collective_command, collective_mode;
    uint64_t reduction;
};

static bool is_put(const struct post *post)
{
    return post->type == FMA_PUT || post->type == RDMA_PUT;
}

static void check_local(const struct ep *ep, const struct post *post)
{
    DEMAND(post->type == FMA_PUT ||
               is_own(ep->nic, post->local_handle, post->local, post->length, !is_put(post)),
           "the local bytes are not registered for this");
}

static int run_atomic(const struct ep *ep, const struct post *post)
{
    uint64_t old;
    int status = reach(ep, post->remote_handle, post->remote, &old, 8, false);
    if (status != GOOD) {
        return status;
    }
    uint64_t new = post->command == FETCH_ADD ? old + post->first : old == post->first ? post->second : old;
    *(uint64_t *)post->local = old;
    return reach(ep, post->remote_handle, post->remote, &new, 8, true);
}

/* By chance it strikes only what may be repeated, since anything else ends its connection. */
static bool is_disturbed(const struct post *post)
{
    const char *type = getenv("UGNI_DOUBLE_DISTURBS");
    bool is_get = post->type == FMA_GET || post->type == RDMA_GET;
    if (post->events & REMOTE_EVENT) {
        return once_in(50);
    }
    return (type && atoi(type) == (int)post->type) || (is_get && once_in(50));
}

/* The second half goes first. No word is cut. */
static int carry_out(struct transfer *it)
{
    struct post *post = it->post;
    check_local(it->ep, post);
    DEMAND(memcmp(post, it->copy, sizeof(*post)) == 0, "a descriptor changed before its event");
    uint64_t half = post->length <= 8 ? 0 : ((post->remote + post->length / 2 + 7) & ~7ULL) - post->remote;
    half = half < post->length ? half : 0;
    uint64_t offset = it->steps == 0 ? half : 0, length = it->steps == 0 ? post->length - half : half;
    int step = it->steps++, status = GOOD;
    if (step >= 2) {
        return GOOD;
    } else if (step == 1 && is_disturbed(post)) {
        fabric->count.disturbances++;
        status = REROUTED;
    } else if (post->type == AMO) {
        status = step == 0 ? run_atomic(it->ep, post) : GOOD;
    } else if (length > 0) {
        status = reach(it->ep, post->remote_handle, post->remote + offset,
                       (char *)post->local + offset, length, is_put(post));
    }
    if (step == 1 && status == GOOD && (post->events & REMOTE_EVENT)) {
        ring(it->ep, post->remote_handle);
    }
    return status ?: -1;
}

static enum code submit(struct ep *ep, struct post *post, uint64_t *counter)
{
    USING(ep->nic, true);
    uint64_t alignment = post->type == AMO ? 8 : is_put(post) ? 1 : 4;
    DEMAND((post->local | post->remote | post->length) % alignment == 0, "it is not aligned");
    DEMAND(post->length > 0 && post->length <= 1 << 30, "a bad length");
    DEMAND((post->events & ~REMOTE_EVENT) == GLOBAL_EVENT, "only global events are imitated");
    DEMAND(post->type != AMO ||
               (post->length == 8 && (post->command == FETCH_ADD || post->command == COMPARE_SWAP)),
           "an unknown atomic");
    check_local(ep, post);
    if (once_in(100)) {
        return ERROR_RESOURCE;
    }
    struct transfer *it = begin(ep, carry_out, sizeof(*post));
    it->post = post;
    memcpy(it->copy, post, sizeof(*post));
    ++*counter;
    tick(ep->nic);
    return SUCCESS;
}

enum code GNI_PostFma(struct ep *ep, struct post *post)
{
    DEMAND(post->type == FMA_PUT || post->type == FMA_GET || post->type == AMO, "it is not for FMA");
    return submit(ep, post, post->type == AMO ? &fabric->count.atomics
                            : is_put(post)    ? &fabric->count.fma_puts
                                              : &fabric->count.fma_gets);
}

enum code GNI_PostRdma(struct ep *ep, struct post *post)
{
    DEMAND(post->type == RDMA_PUT || post->type == RDMA_GET, "it is not for the BTE");
    DEMAND(!post->cq || post->cq == ep->cq, "only the endpoint's queue is imitated");
    return submit(ep, post, is_put(post) ? &fabric->count.bte_puts : &fabric->count.bte_gets);
}
