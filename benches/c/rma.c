/* Put, get and fetch-and-add from rank 0 on memory of rank 1. */
#include "link.h"
#include "payload.h"
#include "ucp_cases.h"

enum { SOURCE_STAMP = 0x5a };

struct memory {
    bool allocated; /* By ucp_mem_map; otherwise it is the program's own. */
};

const struct memory allocated_memory = {true}, registered_memory = {false};

/* What the target tells the initiator. */
struct offer {
    uint64_t address;
    char key[TEAM_NOTE_SIZE - sizeof(uint64_t)];
};

static ucp_mem_h handle;
static char *region;
static ucp_rkey_h key;
static uint64_t remote;

static void offer_region(struct offer *offer)
{
    const struct memory *memory = this_round.variant;
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                 UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                   .address = memory->allocated ? NULL : payload.in,
                                   .length = payload.size,
                                   .flags = memory->allocated ? UCP_MEM_MAP_ALLOCATE : 0};
    check(ucp_mem_map(context, &params, &handle), "ucp_mem_map");
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    check(ucp_mem_query(handle, &attr), "ucp_mem_query");
    region = memory->allocated ? attr.address : payload.in;

    void *packed;
    size_t length;
    check(ucp_rkey_pack(context, handle, &packed, &length), "ucp_rkey_pack");
    if (length > sizeof offer->key) die("a key of %zu bytes", length);
    memcpy(offer->key, packed, length);
    ucp_rkey_buffer_release(packed);
    offer->address = (uintptr_t)region;
}

static void open_region(void)
{
    if (team.active != 2 || this_round.size < 8) die("this case needs two ranks and 8 bytes");
    payload_open(this_round.size);
    struct offer *offer = team_note(NOTE_CASE, 1);
    if (team.rank == 1) offer_region(offer);
    team_meet();
    if (team.rank == 0) check(ucp_ep_rkey_unpack(partner, offer->key, &key), "ucp_ep_rkey_unpack");
    remote = offer->address;
}

static void close_region(void)
{
    if (team.rank == 0) ucp_rkey_destroy(key);
    team_meet();
    if (team.rank == 1) check(ucp_mem_unmap(context, handle), "ucp_mem_unmap");
}

static void in_windows(long count, long limit, void (*transfer)(long window))
{
    for (; team.rank == 0 && count > 0; count -= limit) transfer(count < limit ? count : limit);
}

static void put_window(long window)
{
    payload_stamp(payload.out, ++payload.sent);
    while (window--)
        track_send(ucp_put_nbx(partner, payload.out, payload.size, remote, key, &send_param));
    track_send(ucp_ep_flush_nbx(partner, &send_param));
    link_wait();
}

static void run_put(long count) { in_windows(count, 1, put_window); }
static void run_puts(long count) { in_windows(count, this_round.window, put_window); }

static void poison_region(void)
{
    if (team.rank == 1) memset(region, 0xee, payload.size);
}

static void verify_put(void)
{
    uint64_t last = team_sum(payload.sent);
    if (team.rank == 1) payload_verify(region, last);
}

const struct pattern put_latency = {open_region, poison_region, run_put, verify_put, close_region};
const struct pattern put_bandwidth = {open_region, poison_region, run_puts,
                                      verify_put,  close_region,  .windowed = true};

static void open_source(void)
{
    open_region();
    if (team.rank == 0) return;
    memcpy(region, payload.out, payload.size);
    payload_stamp(region, SOURCE_STAMP);
}

static void get_window(long window)
{
    payload_stamp(payload.in, 0);
    while (window--)
        track_send(ucp_get_nbx(partner, payload.in, payload.size, remote, key, &send_param));
    link_wait();
    payload_check_stamp(payload.in, SOURCE_STAMP);
}

static void run_get(long count) { in_windows(count, 1, get_window); }
static void run_gets(long count) { in_windows(count, this_round.window, get_window); }

static void poison_initiator(void)
{
    if (team.rank == 0) payload_poison();
}

static void verify_get(void)
{
    if (team.rank == 0) payload_verify(payload.in, SOURCE_STAMP);
}

const struct pattern get_latency = {open_source, poison_initiator, run_get, verify_get,
                                    close_region};
const struct pattern get_bandwidth = {open_source, poison_initiator, run_gets,
                                      verify_get,  close_region,     .windowed = true};

static void open_counter(void)
{
    open_region();
    if (team.rank == 1) memset(region, 0, sizeof(uint64_t));
}

static void run_fetch_add(long count)
{
    uint64_t one = 1, before;
    ucp_request_param_t param = send_param;
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param.datatype = ucp_dt_make_contig(sizeof one);
    param.reply_buffer = &before;
    while (team.rank == 0 && count--) {
        track_send(ucp_atomic_op_nbx(partner, UCP_ATOMIC_OP_ADD, &one, 1, remote, key, &param));
        link_wait();
        if (before != payload.sent++) die("fetch-and-add returned a wrong value");
    }
}

static void verify_counter(void)
{
    uint64_t total = team_sum(payload.sent);
    if (team.rank == 1 && memcmp(region, &total, sizeof total)) die("the counter is wrong");
}

const struct pattern fetch_add = {open_counter, NULL, run_fetch_add, verify_counter, close_region};
