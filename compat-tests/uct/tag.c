/* Tag matching, which UCX has only on some InfiniBand adapters. */

#include "rig.h"

#include <sys/mman.h>

struct receive {
    uct_tag_context_t base;
    int consumed, ended;
    uct_tag_t tag;
    uint64_t imm;
    size_t length;
    ucs_status_t status;
    char *data;
};

static struct {
    int count;
    uct_tag_t tag;
    uint64_t imm, address;
    size_t length;
    char data[64 * KIB], key[MAX_PACKED];
} unexpected;

static void on_consumed(uct_tag_context_t *context)
{
    ((struct receive *)context)->consumed++;
}

static void on_completed(uct_tag_context_t *context, uct_tag_t tag, uint64_t imm, size_t length,
                         void *inline_data, ucs_status_t status)
{
    struct receive *receive = (struct receive *)context;
    CHECK(!inline_data && receive->consumed == (status != UCS_ERR_CANCELED || length > 0));
    receive->ended++;
    receive->tag = tag;
    receive->imm = imm;
    receive->length = length;
    receive->status = status;
}

static void on_request(uct_tag_context_t *context, uct_tag_t tag, const void *header,
                       unsigned length, ucs_status_t status, unsigned flags)
{
    CHECK(flags & UCT_TAG_RECV_CB_INLINE_DATA);
    memcpy(((struct receive *)context)->data, header, length);
    on_completed(context, tag, 0, length, NULL, status);
}

static ucs_status_t on_eager(void *argument, void *data, size_t length, unsigned flags,
                             uct_tag_t tag, uint64_t imm, void **context)
{
    CHECK(flags & UCT_CB_PARAM_FLAG_FIRST && !(flags & UCT_CB_PARAM_FLAG_MORE));
    memcpy(unexpected.data, data, unexpected.length = length);
    unexpected.tag = tag;
    unexpected.imm = imm;
    unexpected.count++;
    return UCS_OK;
}

static ucs_status_t on_rendezvous(void *argument, unsigned flags, uint64_t tag, const void *header,
                                  unsigned header_length, uint64_t address, size_t length,
                                  const void *key)
{
    memcpy(unexpected.data, header, header_length);
    if (key) {
        memcpy(unexpected.key, key, target->md_attr.rkey_packed_size);
    }
    unexpected.tag = tag;
    unexpected.address = address;
    unexpected.length = length;
    unexpected.count++;
    return UCS_OK;
}

static void open_for_tags(void)
{
    rig_open(&(uct_iface_params_t){.field_mask = UCT_IFACE_PARAM_FIELD_HW_TM_EAGER_CB |
                                                 UCT_IFACE_PARAM_FIELD_HW_TM_RNDV_CB,
                                   .eager_cb = on_eager,
                                   .rndv_cb = on_rendezvous});
}

static void post(struct receive *receive, uct_tag_t tag, uct_tag_t mask, size_t length)
{
    uct_iov_t iov;
    *receive = (struct receive){{on_consumed, on_completed, on_request}, .data = zeroed(length)};
    iov_split(&iov, 1, receive->data, length);
    CHECK_OK(uct_iface_tag_recv_zcopy(target->iface, tag, mask, &iov, 1, &receive->base));
}

static void expect(struct receive *receive, uct_tag_t tag, size_t length, uint64_t seed)
{
    DRIVE_UNTIL(receive->ended);
    CHECK_OK(receive->status);
    CHECK(receive->ended == 1 && receive->tag == tag && receive->length == length);
    CHECK_PATTERN(receive->data, length, seed);
    free(receive->data);
}

static void send_short(uct_tag_t tag, size_t length, uint64_t seed)
{
    void *data = pattern_new(length, seed);
    CHECK_OK(RETRY(uct_ep_tag_eager_short(origin->ep, tag, data, length)));
    free(data);
}

CASE(eager, self, posix, sysv, tcp, rucx_only)
{
    struct receive receive;
    open_for_tags();
    FOR_EACH_SIZE (size, 0, origin->attr.cap.tag.eager.max_zcopy) {
        struct bytes bytes = {pattern_new(size, size), size};
        uct_iov_t iov[2];
        iov_split(iov, 2, bytes.data, size);
        post(&receive, size, ~0ul, size);
        CHECK_OK(COMPLETE(uct_ep_tag_eager_zcopy(origin->ep, size, 5, iov, 2, 0, COMP)));
        expect(&receive, size, size, size);
        CHECK_EQ(receive.imm, 5);
        if (size <= origin->attr.cap.tag.eager.max_bcopy) {
            CHECK_EQ(RETRY(uct_ep_tag_eager_bcopy(origin->ep, 3, 6, pack_bytes, &bytes, 0)), size);
            DRIVE_UNTIL(unexpected.count);
            CHECK(unexpected.count-- == 1 && unexpected.tag == 3 && unexpected.imm == 6);
            CHECK_EQ(unexpected.length, size);
            CHECK_PATTERN(unexpected.data, size, size);
        }
        free(bytes.data);
    }
    rig_close();
}

CASE(the_oldest_match_wins, posix, rucx_only)
{
    enum { COUNT = 100 };
    static struct receive exact[COUNT], any;
    open_for_tags();
    for (int i = 0; i < COUNT; i++) {
        post(&exact[i], i, 0xff, 8);
        if (i == COUNT / 2) {
            post(&any, 0, 0, 8);
        }
    }
    send_short(0xa00 + COUNT - 1, 8, 1);
    expect(&any, 0xa00 + COUNT - 1, 8, 1);
    for (int i = COUNT - 1; i >= 0; i--) {
        send_short(0xb00 + i, 8, i);
        expect(&exact[i], 0xb00 + i, 8, i);
    }
    CHECK_EQ(unexpected.count, 0);
    rig_close();
}

CASE(truncation_and_cancelling, posix, rucx_only)
{
    struct receive small, gentle, forced, last;
    open_for_tags();
    post(&small, 1, ~0ul, 7);
    send_short(1, 8, 1);
    DRIVE_UNTIL(small.ended);
    CHECK_STATUS(small.status, UCS_ERR_MESSAGE_TRUNCATED);

    post(&gentle, 2, ~0ul, 8);
    post(&forced, 2, ~0ul, 8);
    post(&last, 2, ~0ul, 8);
    CHECK_OK(uct_iface_tag_recv_cancel(target->iface, &gentle.base, 0));
    CHECK_OK(uct_iface_tag_recv_cancel(target->iface, &forced.base, 1));
    CHECK_OK(uct_iface_tag_recv_cancel(target->iface, &small.base, 0));
    send_short(2, 8, 2);
    expect(&last, 2, 8, 2);
    CHECK(gentle.ended == 1 && gentle.status == UCS_ERR_CANCELED);
    CHECK(forced.ended == 0 && small.ended == 1);
    free(small.data);
    free(gentle.data);
    free(forced.data);
    rig_close();
}

CASE(rendezvous_request, self, posix, tcp, rucx_only)
{
    struct receive receive;
    open_for_tags();
    size_t length = origin->attr.cap.tag.rndv.max_hdr;
    void *header = pattern_new(length, 4);
    post(&receive, 9, ~0ul, length);
    for (int i = 0; i < 2; i++) {
        CHECK_OK(RETRY(uct_ep_tag_rndv_request(origin->ep, 9, header, length, 0)));
    }
    expect(&receive, 9, length, 4);
    DRIVE_UNTIL(unexpected.count);
    CHECK(unexpected.tag == 9 && unexpected.address == 0);
    CHECK_PATTERN(unexpected.data, length, 4);
    free(header);
    rig_close();
}

static void *offer(uct_tag_t tag, void *data, size_t length, struct completion *completion)
{
    uct_iov_t iov;
    iov_split(&iov, 1, data, length);
    *completion = completion_for(1);
    void *operation = (void *)RETRY(
        (ssize_t)uct_ep_tag_rndv_zcopy(origin->ep, tag, "head", 5, &iov, 1, 0, &completion->base));
    CHECK(UCS_PTR_IS_PTR(operation));
    return operation;
}

CASE(rendezvous, self, tcp, rucx_only)
{
    struct receive receive;
    struct completion completion;
    struct area area;
    uct_iov_t iov;
    open_for_tags();
    char *data = pattern_new(MIB, 7), *copy = zeroed(MIB);
    post(&receive, 1, ~0ul, MIB + 1);
    offer(1, data, MIB, &completion);
    CHECK_OK(completion_wait(&completion, UCS_INPROGRESS));
    expect(&receive, 1, MIB, 7);

    /* With no receive, the target gets the data itself, and the origin withdraws its offer. */
    void *operation = offer(2, data, MIB, &completion);
    DRIVE_UNTIL(unexpected.count);
    CHECK(unexpected.tag == 2 && unexpected.length == MIB && !strcmp(unexpected.data, "head"));
    struct address address = side_address(origin);
    uct_ep_h back = side_connect(target, &address);
    memcpy(area.packed, unexpected.key, MAX_PACKED);
    area_unpack(&area, target);
    iov_split(&iov, 1, copy, MIB);
    CHECK_OK(COMPLETE(uct_ep_get_zcopy(back, &iov, 1, unexpected.address, area.key.rkey, COMP)));
    CHECK_PATTERN(copy, MIB, 7);
    CHECK_OK(uct_ep_tag_rndv_cancel(origin->ep, operation));
    CHECK_STATUS(uct_ep_tag_rndv_cancel(origin->ep, operation), UCS_ERR_INVALID_PARAM);
    drive();
    CHECK_EQ(completion.calls, 0);

    offer(3, data, MIB, &completion);
    uct_ep_destroy(origin->ep);
    origin->ep = NULL;
    DRIVE_UNTIL(completion.calls);
    CHECK(completion.calls == 1 && completion.base.status == UCS_ERR_CANCELED);
    CHECK_OK(uct_rkey_release(target->component, &area.key));
    uct_ep_destroy(back);
    free(data);
    free(copy);
    rig_close();
}

/* Too long to move within one progress call. */
static const size_t LONG = 64 * MIB;

static char *map_long(void)
{
    char *data = mmap(NULL, LONG, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(data != MAP_FAILED);
    return data;
}

static void drive_once(void)
{
    uct_worker_progress(origin->worker);
    if (target != origin) {
        uct_worker_progress(target->worker);
    }
}

static void check_that_messages_pass(void)
{
    struct receive receive;
    post(&receive, 99, ~0ul, 8);
    send_short(99, 8, 1);
    expect(&receive, 99, 8, 1);
}

CASE(a_cancelled_rendezvous_gives_its_buffer_back, self, tcp, rucx_only)
{
    open_for_tags();
    for (int is_moving = 0; is_moving < 2; is_moving++) {
        struct receive receive;
        struct completion completion;
        char *data = map_long();
        data[0] = 1;
        post(&receive, 1, ~0ul, LONG);
        void *operation = offer(1, data, LONG, &completion);
        WAIT_IDLE_UNTIL(!is_moving || (drive_once(), receive.data[0]));
        CHECK_OK(uct_ep_tag_rndv_cancel(origin->ep, operation));
        CHECK(!mprotect(data, LONG, PROT_NONE));
        check_that_messages_pass();
        DRIVE_UNTIL(receive.ended);
        /* A direct copy cannot tell why its source has gone. */
        CHECK(receive.status == UCS_ERR_CANCELED ||
              (is_moving && origin == target && receive.status == UCS_ERR_CONNECTION_RESET));
        CHECK_EQ(completion.calls, 0);
        munmap(data, LONG);
        free(receive.data);
    }
    rig_close();
}

CASE(a_receive_cancelled_by_force_gives_its_buffer_back, self, tcp, rucx_only)
{
    struct receive receive = {{on_consumed, on_completed, on_request}};
    struct completion completion;
    uct_iov_t iov;
    char *data = map_long(), *room = map_long();
    open_for_tags();
    iov_split(&iov, 1, room, LONG);
    CHECK_OK(uct_iface_tag_recv_zcopy(target->iface, 1, ~0ul, &iov, 1, &receive.base));
    offer(1, data, LONG, &completion);
    WAIT_IDLE_UNTIL((drive_once(), receive.consumed));
    CHECK_OK(uct_iface_tag_recv_cancel(target->iface, &receive.base, 1));
    CHECK(!mprotect(room, LONG, PROT_NONE));
    DRIVE_UNTIL(completion.calls);
    CHECK_STATUS(completion.base.status, UCS_ERR_CANCELED);
    check_that_messages_pass();
    CHECK_EQ(receive.ended, 0);
    munmap(data, LONG);
    munmap(room, LONG);
    rig_close();
}

static void cancel_by_force(uct_tag_context_t *context)
{
    CHECK_OK(uct_iface_tag_recv_cancel(target->iface, context, 1));
}

static void cancel_the_next(uct_tag_context_t *context, uct_tag_t tag, uint64_t imm, size_t length,
                            void *inline_data, ucs_status_t status)
{
    cancel_by_force(&((struct receive *)context)[1].base);
    on_completed(context, tag, imm, length, inline_data, status);
}

CASE(a_callback_may_cancel_by_force, posix, rucx_only)
{
    struct receive receives[3];
    open_for_tags();
    for (int i = 0; i < 3; i++) {
        post(&receives[i], i, ~0ul, 8);
    }
    receives[0].base.completed_cb = cancel_the_next;
    receives[2].base.tag_consumed_cb = cancel_by_force;
    CHECK_OK(uct_iface_tag_recv_cancel(target->iface, &receives[0].base, 0));
    CHECK_OK(uct_iface_tag_recv_cancel(target->iface, &receives[1].base, 0));
    send_short(2, 8, 1);
    DRIVE_UNTIL(unexpected.count);
    for (int i = 0; i < 3; i++) {
        CHECK_EQ(receives[i].ended, i == 0);
        free(receives[i].data);
    }
    rig_close();
}
