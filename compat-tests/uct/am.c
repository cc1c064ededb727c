/* Active messages, pending requests, flushes and events. */

#include "rig.h"

#include <poll.h>

static struct {
    size_t count, length;
    char data[128 * KIB];
} got;

static ucs_status_t record(void *argument, void *data, size_t length, unsigned flags)
{
    CHECK(argument == &got && length <= sizeof(got.data));
    memcpy(got.data, data, got.length = length);
    got.count++;
    return UCS_OK;
}

static void open_with(uct_am_callback_t handler, const uct_iface_params_t *params)
{
    rig_open(params);
    CHECK_OK(uct_iface_set_am_handler(target->iface, AM_ID, handler, &got, 0));
}

static void expect(size_t length, uint64_t seed)
{
    DRIVE_UNTIL(got.count);
    CHECK_EQ(got.count--, 1);
    CHECK_EQ(got.length, length);
    CHECK_PATTERN(got.data, length, seed);
}

CASE(short_messages, self, posix, sysv, tcp)
{
    open_with(record, NULL);
    FOR_EACH_SIZE (size, 8, origin->attr.cap.am.max_short) {
        uint64_t *data = pattern_new(size, size);
        CHECK_OK(RETRY(uct_ep_am_short(origin->ep, AM_ID, data[0], data + 1, size - 8)));
        memset(data, 0, size);
        expect(size, size);

        uct_iov_t iov[3];
        size_t count = MIN(COUNT_OF(iov), origin->attr.cap.am.max_iov);
        pattern_fill(data, size, 1);
        iov_split(iov, count, data, size);
        CHECK_OK(RETRY(uct_ep_am_short_iov(origin->ep, AM_ID, iov, count)));
        free(data);
        expect(size, 1);
    }
    rig_close();
}

CASE(copied_messages, self, posix, sysv, tcp)
{
    open_with(record, NULL);
    FOR_EACH_SIZE (size, 0, origin->attr.cap.am.max_bcopy) {
        struct bytes bytes = {pattern_new(size, size), size};
        CHECK_EQ(RETRY(uct_ep_am_bcopy(origin->ep, AM_ID, pack_bytes, &bytes, 0)), size);
        free(bytes.data);
        expect(size, size);
    }
    rig_close();
}

CASE(zero_copy_messages, self, posix, sysv, tcp)
{
    open_with(record, NULL);
    need_any(UCT_IFACE_FLAG_AM_ZCOPY);
    FOR_EACH_SIZE (size, 1, origin->attr.cap.am.max_zcopy) {
        uct_iov_t iov[16];
        size_t count = 1 + size % MIN(COUNT_OF(iov), origin->attr.cap.am.max_iov);
        size_t header = size % 2 ? 0 : MIN(size / 2, origin->attr.cap.am.max_hdr);
        char *data = pattern_new(size, size);
        iov_split(iov, count, data + header, size - header);
        CHECK_OK(COMPLETE(uct_ep_am_zcopy(origin->ep, AM_ID, data, header, iov, count, 0, COMP)));
        free(data);
        expect(size, size);
    }
    rig_close();
}

enum { HEADROOM = 24, ALIGNMENT = 256, ALIGNED_AT = 8, KEPT = 20 };
static char *kept[KEPT];

static ucs_status_t keep(void *argument, void *data, size_t length, unsigned flags)
{
    CHECK(flags & UCT_CB_PARAM_FLAG_DESC);
    CHECK_EQ(((uintptr_t)data + ALIGNED_AT) % ALIGNMENT, 0);
    memset((char *)data - HEADROOM, 0xff, HEADROOM);
    kept[got.count++] = data;
    return UCS_INPROGRESS;
}

static void keep_messages(void)
{
    open_with(keep, &(uct_iface_params_t){.field_mask = UCT_IFACE_PARAM_FIELD_RX_HEADROOM |
                                                        UCT_IFACE_PARAM_FIELD_AM_ALIGNMENT |
                                                        UCT_IFACE_PARAM_FIELD_AM_ALIGN_OFFSET,
                                          .rx_headroom = HEADROOM,
                                          .am_alignment = ALIGNMENT,
                                          .am_align_offset = ALIGNED_AT});
    for (size_t i = 0; i < KEPT; i++) {
        struct bytes bytes = {pattern_new(1000, i), 1000};
        CHECK_EQ(RETRY(uct_ep_am_bcopy(origin->ep, AM_ID, pack_bytes, &bytes, 0)), 1000);
        free(bytes.data);
    }
    DRIVE_UNTIL(got.count == KEPT);
    for (size_t i = 0; i < KEPT; i++) {
        CHECK_PATTERN(kept[i], 1000, i);
        uct_iface_release_desc(kept[i] - HEADROOM);
    }
    rig_close();
}

CASE(kept_data, posix, sysv)
{
    keep_messages();
}

/* Of UCX's transports, only those of shared memory let a handler keep data. */
CASE(kept_data_elsewhere, self, tcp, rucx_only)
{
    keep_messages();
}

static ucs_status_t count_in_order(void *argument, void *data, size_t length, unsigned flags)
{
    uint64_t number;
    memcpy(&number, data, sizeof(number));
    CHECK_EQ(number, got.count++);
    return UCS_OK;
}

static uint64_t sent, packs;

static size_t pack_number(void *destination, void *argument)
{
    packs++;
    memset(destination, 0, origin->attr.cap.am.max_bcopy);
    memcpy(destination, argument, sizeof(sent));
    return origin->attr.cap.am.max_bcopy;
}

static ucs_status_t send_number(uint64_t number)
{
    ssize_t result = uct_ep_am_bcopy(origin->ep, AM_ID, pack_number, &number, 0);
    return result < 0 ? result : UCS_OK;
}

/* Sends, without the target's progress, until there is no room. */
static void fill_up(void)
{
    open_with(count_in_order, NULL);
    CHECK_OK(RETRY(send_number(sent)));
    sent++;
    flush(origin);
    ucs_status_t status;
    while ((status = send_number(sent)) == UCS_OK) {
        CHECKF(++sent < 100000, "the endpoint takes messages without bound");
    }
    CHECK_STATUS(status, UCS_ERR_NO_RESOURCE);
    CHECKF(packs == sent, "a message was packed and then turned down");
}

struct retry {
    uct_pending_req_t base;
    uint64_t number;
};

static ucs_status_t retry(uct_pending_req_t *request)
{
    return send_number(((struct retry *)request)->number);
}

static void queue(struct retry *retries, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        retries[i] = (struct retry){.base.func = retry, .number = sent++};
        CHECK_OK(uct_ep_pending_add(origin->ep, &retries[i].base, 0));
    }
}

CASE(pending_requests_keep_their_order, posix, sysv, tcp)
{
    static struct retry retries[500];
    fill_up();
    queue(retries, COUNT_OF(retries));
    CHECK_OK(RETRY(send_number(sent)));
    DRIVE_UNTIL(got.count == sent + 1);
    flush(origin);
    CHECK_STATUS(uct_ep_pending_add(origin->ep, &retries[0].base, 0), UCS_ERR_BUSY);
    rig_close();
}

static void take_back(uct_pending_req_t *request, void *count)
{
    ++*(size_t *)count;
}

CASE(purged_requests_are_not_retried, posix, sysv, tcp)
{
    struct retry retries[5];
    size_t purged = 0;
    fill_up();
    uint64_t taken = sent;
    queue(retries, COUNT_OF(retries));
    uct_ep_pending_purge(origin->ep, take_back, &purged);
    CHECK_EQ(purged, COUNT_OF(retries));
    CHECK_OK(RETRY(send_number(taken)));
    DRIVE_UNTIL(got.count == taken + 1);
    rig_close();
}

CASE(after_a_flush_the_sender_need_not_progress, posix, sysv, tcp)
{
    fill_up();
    ucs_status_t status;
    DRIVE_UNTIL((status = uct_iface_flush(origin->iface, 0, NULL)) == UCS_OK ||
                (status != UCS_INPROGRESS && status != UCS_ERR_NO_RESOURCE));
    CHECK_OK(status);
    WAIT_IDLE_UNTIL((uct_worker_progress(target->worker), got.count == sent));
    rig_close();
}

CASE(cancelling_returns_the_buffers, posix, tcp, rucx_only)
{
    static char data[8 * KIB];
    struct completion completion = completion_for(1);
    uct_iov_t iov;
    open_with(record, NULL);
    iov_split(&iov, 1, data, sizeof(data));
    ucs_status_t status = RETRY(uct_ep_am_zcopy(origin->ep, AM_ID, NULL, 0, &iov, 1, 0, NULL));
    CHECK(!UCS_STATUS_IS_ERR(status));
    flush(origin);
    while ((status = uct_ep_am_zcopy(origin->ep, AM_ID, NULL, 0, &iov, 1, 0, &completion.base)) ==
           UCS_INPROGRESS) {
        completion.base.count++;
    }
    CHECK_STATUS(status, UCS_ERR_NO_RESOURCE);
    CHECK_OK(uct_ep_flush(origin->ep, UCT_FLUSH_FLAG_CANCEL, NULL));
    CHECK_EQ(completion.base.count, 1);
    CHECK_STATUS(completion.base.status, UCS_ERR_CANCELED);
    CHECK_STATUS(uct_ep_am_short(origin->ep, AM_ID, 0, NULL, 0), UCS_ERR_CANCELED);
    /* Closing would wait for the target to read what has left. */
    drive();
    rig_close();
}

CASE(no_completion_outlasts_its_endpoint, self, posix, tcp, rucx_only)
{
    enum { CANCEL, DESTROY, DESTROY_IN_ORDER, WAYS };
    uct_iov_t iov;
    open_with(record, NULL);
    struct address address = side_address(target);
    iov_split(&iov, 1, &address, 8);
    for (int way = 0; way < WAYS; way++) {
        struct completion message = completion_for(1), flushed = completion_for(1);
        uct_ep_h ep = side_connect(origin, &address);
        note("way %d", way);
        CHECK_OK(RETRY(uct_ep_am_short(ep, AM_ID, 0, NULL, 0)));
        if (way != DESTROY_IN_ORDER) {
            CHECK_STATUS(RETRY(uct_ep_am_zcopy(ep, AM_ID, NULL, 0, &iov, 1, 0, &message.base)),
                         UCS_INPROGRESS);
        } else if (!strcmp(option("link", ""), "tcp")) {
            /* The flush of a put waits for the target. */
            struct area area;
            area_open(&area, 8);
            CHECK_OK(RETRY(uct_ep_put_short(ep, "", 1, AREA_AT(area, 0))));
            area_close(&area);
        }
        bool flushes = uct_ep_flush(ep, 0, &flushed.base) == UCS_INPROGRESS;
        if (way == CANCEL) {
            CHECK_OK(uct_ep_flush(ep, UCT_FLUSH_FLAG_CANCEL, NULL));
        } else {
            uct_ep_destroy(ep);
        }
        for (int round = 0; round < 2; round++, drive()) {
            CHECK_EQ(message.calls, way != DESTROY_IN_ORDER);
            CHECK_EQ(flushed.calls, flushes);
        }
        CHECK_OK(message.base.status);
        if (way == CANCEL) {
            uct_ep_destroy(ep);
        }
    }
    rig_close();
}

CASE(a_disabled_interface_is_left_alone, posix, tcp)
{
    open_with(record, NULL);
    CHECK_OK(RETRY(uct_ep_am_short(origin->ep, AM_ID, 0, NULL, 0)));
    DRIVE_UNTIL(got.count == 1);
    uct_iface_progress_disable(target->iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    CHECK_OK(RETRY(uct_ep_am_short(origin->ep, AM_ID, 0, NULL, 0)));
    drive();
    CHECK_EQ(got.count, 1);
    WAIT_IDLE_UNTIL((uct_iface_progress(target->iface), got.count == 2));
    rig_close();
}

CASE(a_message_ends_a_sleep, posix, sysv, tcp)
{
    struct pollfd event = {.events = POLLIN};
    open_with(record, NULL);
    CHECK(target->attr.cap.event_flags & UCT_IFACE_FLAG_EVENT_FD);
    CHECK_OK(uct_iface_event_fd_get(target->iface, &event.fd));
    for (size_t round = 0; round < 20; round++) {
        CHECK_OK(RETRY(uct_ep_am_short(origin->ep, AM_ID, 0, NULL, 0)));
        CHECK(round == 0 || poll(&event, 1, 30000) == 1);
        DRIVE_UNTIL(got.count == round + 1);
        DRIVE_UNTIL(uct_iface_event_arm(target->iface, UCT_EVENT_RECV) == UCS_OK &&
                    poll(&event, 1, 0) == 0);
    }
    rig_close();
}

CASE(endpoints_connect_in_pairs, tcp)
{
    char addresses[2][MAX_PACKED];
    open_with(record, NULL);
    need_any(UCT_IFACE_FLAG_CONNECT_TO_EP);
    uct_ep_destroy(origin->ep);
    struct side *sides[] = {origin, target};
    for (int i = 0; i < 2; i++) {
        uct_ep_params_t params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = sides[i]->iface};
        CHECK_OK(uct_ep_create(&params, &sides[i]->ep));
        CHECK_OK(uct_ep_get_address(sides[i]->ep, (void *)addresses[i]));
        CHECK_OK(uct_iface_set_am_handler(sides[i]->iface, AM_ID, record, &got, 0));
    }
    for (int i = 0; i < 2; i++) {
        struct address peer = side_address(sides[!i]);
        CHECK_OK(uct_ep_connect_to_ep(sides[i]->ep, (void *)peer.device, (void *)addresses[!i]));
    }
    for (int i = 0; i < 2; i++) {
        struct bytes bytes = {pattern_new(100, i), 100};
        CHECK_EQ(RETRY(uct_ep_am_bcopy(sides[i]->ep, AM_ID, pack_bytes, &bytes, 0)), 100);
        expect(100, i);
        free(bytes.data);
    }
    rig_close();
}

static ucs_status_t answer(void *argument, void *data, size_t length, unsigned flags)
{
    uint64_t number;
    memcpy(&number, data, sizeof(number));
    CHECK_OK(uct_ep_am_short(target->ep, AM_ID, number, NULL, 0));
    return UCS_OK;
}

CASE(a_handler_may_send, posix, sysv, tcp)
{
    open_with(answer, NULL);
    struct address address = side_address(origin);
    target->ep = side_connect(target, &address);
    CHECK_OK(uct_iface_set_am_handler(origin->iface, AM_ID, count_in_order, NULL, 0));
    CHECK_OK(RETRY(uct_ep_am_short(target->ep, AM_ID, 0, NULL, 0)));
    for (uint64_t number = 1; number < 1000; number++) {
        DRIVE_UNTIL(got.count == number);
        CHECK_OK(RETRY(uct_ep_am_short(origin->ep, AM_ID, number, NULL, 0)));
    }
    DRIVE_UNTIL(got.count == 1000);
    rig_close();
}

static void describe(void *argument, uct_am_trace_type_t kind, uint8_t id, const void *data,
                     size_t length, char *text, size_t max)
{
    CHECK(id == AM_ID && length == 9);
    ((int *)argument)[kind]++;
    snprintf(text, max, "traced");
}

CASE(tracer, self, rucx_only)
{
    int calls[UCT_AM_TRACE_TYPE_LAST] = {0};
    setenv("UCX_LOG_LEVEL", "data", 1);
    open_with(record, NULL);
    CHECK_OK(uct_iface_set_am_tracer(origin->iface, describe, calls));
    CHECK_OK(RETRY(uct_ep_am_short(origin->ep, AM_ID, 0, "x", 1)));
    DRIVE_UNTIL(got.count);
    CHECK(calls[UCT_AM_TRACE_TYPE_SEND] == 1 && calls[UCT_AM_TRACE_TYPE_RECV] == 1);
    rig_close();
}
