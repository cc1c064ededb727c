/* Devices, memory, routes and completion queues. A domain's `handle` counts what was made in it. */
#include "model.h"

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

/* The header wraps these. */
#undef ibv_query_port
#undef ibv_reg_mr

#define DEVICE(text) {.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB, .name = text}
/* The last has no DC. */
static struct ibv_device devices[DEVICES] = {DEVICE("mlx5_0"), DEVICE("mlx5_1"), DEVICE("mlx5_2")};

struct channel {
    struct ibv_comp_channel channel;
    uint32_t name;
    struct ibv_cq *cq;
};

unsigned lid_of(struct ibv_context *context)
{
    return context->device - devices + 1;
}

int ibv_fork_init(void)
{
    return 0;
}

struct ibv_device **ibv_get_device_list(int *count)
{
    struct ibv_device **list = calloc(DEVICES + 1, sizeof(*list));
    for (*count = 0; *count < DEVICES; ++*count) {
        list[*count] = &devices[*count];
    }
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *completions)
{
    struct list *list = &OBJECT(cq->handle)->list;
    if (adapter_is_idle() && !__atomic_load_n(&list->count, __ATOMIC_RELAXED)) {
        return 0;
    }
    LOCKED;
    adapter_work();
    int count = 0;
    for (uint32_t entry; count < room && (entry = list_pop(list)); entry_free(entry)) {
        completions[count++] = ENTRY(entry)->wc;
        if (ENTRY(entry)->pair) {
            ENTRY(entry)->pair->taken -= ENTRY(entry)->places;
        }
    }
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    LOCKED;
    DEMAND(cq->channel && !solicited_only, "a queue cannot be armed");
    OBJECT(cq->handle)->is_armed = true;
    return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    fabric_open();
    struct ibv_context *context = calloc(1, sizeof(*context));
    context->device = device;
    context->ops = (struct ibv_context_ops){.poll_cq = poll_cq,
                                            .req_notify_cq = req_notify_cq,
                                            .post_srq_recv = post_srq_recv,
                                            .post_send = post_send,
                                            .post_recv = post_recv};
    context->cmd_fd = eventfd(0, EFD_CLOEXEC);
    context->async_fd = eventfd(0, EFD_CLOEXEC);
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    close(context->cmd_fd);
    close(context->async_fd);
    free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){.node_guid = lid_of(context),
                                     .max_qp = 1 << 18,
                                     .max_qp_wr = 1 << 15,
                                     .max_sge = 2,
                                     .max_cqe = (1 << 22) - 1,
                                     .max_qp_rd_atom = RC_READS,
                                     .max_qp_init_rd_atom = RC_READS,
                                     .atomic_cap = IBV_ATOMIC_HCA,
                                     .max_srq = 1 << 18,
                                     .max_srq_wr = (1 << 15) - 1,
                                     .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
    DEMAND(port == 1, "no such port");
    enum ibv_mtu mtu = MTU - (lid_of(context) == 2 && getenv("TEST_SMALL_MTU"));
    *(struct ibv_port_attr *)attr = (struct ibv_port_attr){.state = IBV_PORT_ACTIVE,
                                                           .active_mtu = mtu,
                                                           .gid_tbl_len = 1,
                                                           .max_msg_sz = 1 << 30,
                                                           .pkey_tbl_len = 1,
                                                           .lid = lid_of(context),
                                                           .link_layer = IBV_LINK_LAYER_INFINIBAND};
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    *gid = (union ibv_gid){.raw = {0xfe, 0x80, [15] = lid_of(context)}};
    return port == 1 && index == 0 ? 0 : -1;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    *pkey = 0xffff;
    return port == 1 && index == 0 ? 0 : -1;
}

/* These adapters have no events. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    errno = EAGAIN;
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    MISUSE("an event is acknowledged that was not given");
}

const char *ibv_event_type_str(enum ibv_event_type event)
{
    return "unknown";
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
    return status == IBV_WC_RETRY_EXC_ERR    ? "no answer"
           : status == IBV_WC_REM_ACCESS_ERR ? "no access"
                                             : "flushed or aborted";
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *pd = calloc(1, sizeof(*pd));
    pd->context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    DEMAND(!pd->handle, "a domain is freed before %u of its objects", pd->handle);
    free(pd);
    return 0;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access)
{
    DEMAND(access & IBV_ACCESS_LOCAL_WRITE ||
               !(access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)),
           "peers may write to memory that the adapter may not");
    size_t offset = (uintptr_t)address % getpagesize();
    if (!length || msync((char *)address - offset, offset + length, MS_ASYNC)) {
        errno = EFAULT;
        return NULL;
    }
    LOCKED;
    uint32_t key = object_new(MR, pd->context, pd);
    OBJECT(key)->access = access;
    OBJECT(key)->start = (uintptr_t)address;
    OBJECT(key)->end = (uintptr_t)address + length;
    struct ibv_mr *mr = malloc(sizeof(*mr));
    *mr = (struct ibv_mr){pd->context, pd, address, length, key, key, key};
    pd->handle++;
    return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    LOCKED;
    OBJECT(mr->handle)->kind = GONE;
    mr->pd->handle--;
    free(mr);
    return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
    LOCKED;
    DEMAND(attr->port_num == 1, "a route has no port");
    struct route *route = malloc(sizeof(*route));
    *route = (struct route){{pd->context, pd}, attr->dlid};
    pd->handle++;
    return &route->ah;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    LOCKED;
    DEMAND(!((struct route *)ah)->requests, "a route is destroyed before its requests");
    ah->pd->handle--;
    free(ah);
    return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    LOCKED;
    struct channel *channel = calloc(1, sizeof(*channel));
    channel->channel = (struct ibv_comp_channel){context, channel_open(&channel->name)};
    return &channel->channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    DEMAND(!((struct channel *)channel)->cq, "a channel is destroyed before its queue");
    close(channel->fd);
    free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int length, void *user,
                             struct ibv_comp_channel *events, int vector)
{
    LOCKED;
    struct channel *channel = (struct channel *)events;
    DEMAND(length > 0 && !(channel && channel->cq), "no such completion queue");
    struct ibv_cq *cq = malloc(sizeof(*cq));
    *cq = (struct ibv_cq){context, events, user, object_new(CQ, context, NULL), length};
    OBJECT(cq->handle)->list.capacity = length;
    if (channel) {
        channel->cq = cq;
        OBJECT(cq->handle)->channel = channel->name;
    }
    return cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    LOCKED;
    DEMAND(!OBJECT(cq->handle)->users, "a completion queue is destroyed before its pairs");
    DEMAND(!cq->comp_events_completed, "a queue's event was not acknowledged");
    if (cq->channel) {
        ((struct channel *)cq->channel)->cq = NULL;
    }
    OBJECT(cq->handle)->kind = GONE;
    free(cq);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user)
{
    if (read(channel->fd, &(char){0}, 1) != 1) {
        return -1;
    }
    *cq = ((struct channel *)channel)->cq;
    *user = (*cq)->cq_context;
    (*cq)->comp_events_completed++;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    DEMAND(count <= cq->comp_events_completed, "an event is acknowledged that was not given");
    cq->comp_events_completed -= count;
}
