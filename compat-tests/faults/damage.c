/* Addresses and keys that were damaged on their way, and keys used beyond what they grant. */
#include "common.h"

#include <sys/mman.h>

/* Neither comes with a length. These are the buffers that MPICH and Open MPI keep them in. */
enum { ADDRESS_ROOM = 4096, KEY_ROOM = 1024 };
enum { REGION_LENGTH = 256 << 10, MARGIN = 4096, SEED = 5, OTHER_SEED };

struct sample {
    const void *intact;
    size_t length;
    unsigned char *room; /* zero-padded, and followed by a page that faults */
    void (*expect_refusal)(const void *damaged, void *arg);
    void *arg;
    long refused;
};

static void try_and_repair(struct sample *sample)
{
    if (memcmp(sample->room, sample->intact, sample->length)) {
        sample->expect_refusal(sample->room, sample->arg);
        sample->refused++;
    }
    memcpy(sample->room, sample->intact, sample->length);
}

static void damage_everywhere(struct sample sample, size_t room)
{
    size_t page = getpagesize();
    uint64_t random = 1;
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && sample.length <= room);
    CHECK_SYS(mprotect(pages + page, page, PROT_NONE));
    sample.room = memcpy(pages + page - room, sample.intact, sample.length);

    for (size_t at = 0; at < sample.length; at++) {
        for (int bit = 0; bit < 8; bit++) {
            note("bit %d of byte %zu flipped", bit, at);
            sample.room[at] ^= 1 << bit;
            try_and_repair(&sample);
        }
        note("byte %zu set to 0xff", at);
        sample.room[at] = 0xff;
        try_and_repair(&sample);
        note("zeros from byte %zu", at);
        memset(sample.room + at, 0, sample.length - at);
        try_and_repair(&sample);
        note("noise from byte %zu", at);
        pattern_fill(sample.room + at, sample.length - at, random_next(&random));
        try_and_repair(&sample);
    }
    note("the intact one");
    figure("refused", sample.refused);
    munmap(pages, 2 * page);
}

static void refuse_address(const void *address, void *worker)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    CHECK_STATUS(ucp_ep_create(worker, &params, &(ucp_ep_h){0}), UCS_ERR_INVALID_ADDR);
}

CASE(addresses)
{
    struct peer peer = peer_fork();
    struct node node = node_open(FEATURES);
    if (peer.is_parent) {
        send_address(node.worker, &peer);
        recv_delivery(node.worker, 0);
    } else {
        struct sample sample = {.expect_refusal = refuse_address, .arg = node.worker};
        void *address = peer_recv_blob(&peer, &sample.length);
        sample.intact = address;
        damage_everywhere(sample, ADDRESS_ROOM);
        CHECK_OK(deliver_once(node.worker, address, 0));
        free(address);
    }
    peer_barrier(&peer);
    node_close(&node);
}

/* The option allocated=1 has the library allocate. Otherwise the region has a margin each side. */
static char arena[MARGIN + REGION_LENGTH + MARGIN];

static struct region expose(ucp_context_h context, size_t length, unsigned remote_rights)
{
    bool allocated = option_long("allocated", 0);
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_PROT,
        .address = allocated ? NULL : arena + MARGIN,
        .length = length,
        .flags = allocated ? UCP_MEM_MAP_ALLOCATE : 0,
        .prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE | remote_rights,
    };
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    struct region region = {.length = length};
    CHECK_OK(ucp_mem_map(context, &params, &region.memh));
    CHECK_OK(ucp_mem_query(region.memh, &attr));
    region.base = allocated ? attr.address : params.address;
    pattern_fill(arena, sizeof(arena), SEED);
    pattern_fill_at(region.base, length, SEED, MARGIN);
    return region;
}

static const unsigned READ = UCP_MEM_MAP_PROT_REMOTE_READ, WRITE = UCP_MEM_MAP_PROT_REMOTE_WRITE;

/* The target's whole part: it waits while the initiator tries, and finds nothing changed. */
static void be_untouched(struct link *link, struct peer *peer, unsigned remote_rights)
{
    struct region region = expose(link->node.context, REGION_LENGTH, remote_rights);
    region_send(&region, peer);
    exchange(link->node.worker, link->ep, 8);
    CHECK_PATTERN(arena, sizeof(arena), SEED);
    CHECK_PATTERN_AT(region.base, REGION_LENGTH, SEED, MARGIN);
    CHECK_OK(ucp_mem_unmap(link->node.context, region.memh));
    link_close(link, peer);
    peer_exit();
}

/* The endpoint has survived, and what was sent before has reached the target. */
static void finish(struct link *link, struct peer *peer, ucp_rkey_h rkey)
{
    ucp_rkey_destroy(rkey);
    exchange(link->node.worker, link->ep, 8);
    link_close(link, peer);
}

static ucs_status_t put(ucp_ep_h ep, ucp_rkey_h rkey, uint64_t address, size_t length, int seed)
{
    void *data = zeroed(length);
    pattern_fill_at(data, length, seed, MARGIN);
    ucs_status_t status = WAIT(ucp_put_nbx(ep, data, length, address, rkey, NO_PARAM));
    ucs_status_t flushed = ep_flush(ep);
    free(data);
    return status != UCS_OK ? status : flushed;
}

static void get_start(ucp_ep_h ep, struct remote_region remote)
{
    char data[64];
    CHECK_OK(WAIT(ucp_get_nbx(ep, data, sizeof(data), remote.base, remote.rkey, NO_PARAM)));
    CHECK_PATTERN_AT(data, sizeof(data), SEED, MARGIN);
}

static void refuse_put(ucp_ep_h ep, ucp_rkey_h rkey, uint64_t address, size_t length)
{
    CHECK(UCS_STATUS_IS_ERR(put(ep, rkey, address, length, OTHER_SEED)));
}

static void refuse_get(ucp_ep_h ep, ucp_rkey_h rkey, uint64_t address, size_t length)
{
    void *data = pattern_new(length, OTHER_SEED);
    CHECK(UCS_STATUS_IS_ERR(WAIT(ucp_get_nbx(ep, data, length, address, rkey, NO_PARAM))));
    CHECK_PATTERN(data, length, OTHER_SEED);
    free(data);
}

static void refuse_atomic(ucp_ep_h ep, ucp_rkey_h rkey, uint64_t address)
{
    uint64_t old;
    CHECK(UCS_STATUS_IS_ERR(WAIT(fetch_add(ep, address, rkey, &old, &(ucp_request_param_t){0}))));
}

/* An atomic that fetches nothing needs only the right to write. */
static ucs_status_t add(ucp_ep_h ep, struct remote_region remote, uint64_t value)
{
    ucp_request_param_t param = {0};
    with_datatype(&param, ucp_dt_make_contig(8));
    ucs_status_t status =
        WAIT(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &value, 1, remote.base, remote.rkey, &param));
    ucs_status_t flushed = ep_flush(ep);
    return status != UCS_OK ? status : flushed;
}

static void refuse_key(const void *key, void *ep)
{
    CHECK_STATUS(ucp_ep_rkey_unpack(ep, key, &(ucp_rkey_h){0}), UCS_ERR_INVALID_PARAM);
}

static struct peer open_to_target(struct link *link, unsigned remote_rights)
{
    struct peer peer = peer_fork();
    link_open(link, &peer, FEATURES, NO_ERROR_MODE);
    if (peer.is_parent) {
        be_untouched(link, &peer, remote_rights);
    }
    return peer;
}

CASE(keys)
{
    struct link link;
    struct peer peer = open_to_target(&link, READ | WRITE);
    struct sample sample = {.expect_refusal = refuse_key, .arg = link.ep};
    struct remote_region remote;
    peer_recv(&peer, &remote.base, sizeof(remote.base));
    void *key = peer_recv_blob(&peer, &sample.length);
    sample.intact = key;
    damage_everywhere(sample, KEY_ROOM);
    CHECK_OK(ucp_ep_rkey_unpack(link.ep, key, &remote.rkey));
    get_start(link.ep, remote);
    finish(&link, &peer, remote.rkey);
    free(key);
}

CASE(out_of_range)
{
    struct link link;
    struct peer peer = open_to_target(&link, READ | WRITE);
    struct remote_region remote = region_recv(link.ep, &peer);
    uint64_t end = remote.base + REGION_LENGTH;
    const struct {
        uint64_t address;
        size_t length;
    } ranges[] = {
        {end, 1}, {end - 7, 8}, {remote.base - 1, 8}, {remote.base, REGION_LENGTH + 1},
        {0, 8},   {-8, 16},     {end + 64 * MIB, 8},
    };
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        note("range %zu", i);
        refuse_put(link.ep, remote.rkey, ranges[i].address, ranges[i].length);
        refuse_get(link.ep, remote.rkey, ranges[i].address, ranges[i].length);
    }
    note("atomics");
    refuse_atomic(link.ep, remote.rkey, end);
    refuse_atomic(link.ep, remote.rkey, remote.base - 8);
    CHECK_OK(put(link.ep, remote.rkey, remote.base, REGION_LENGTH, SEED));
    finish(&link, &peer, remote.rkey);
}

CASE(read_only)
{
    struct link link;
    struct peer peer = open_to_target(&link, READ);
    struct remote_region remote = region_recv(link.ep, &peer);
    refuse_put(link.ep, remote.rkey, remote.base, 8);
    refuse_put(link.ep, remote.rkey, remote.base, REGION_LENGTH);
    refuse_atomic(link.ep, remote.rkey, remote.base);
    CHECK(UCS_STATUS_IS_ERR(add(link.ep, remote, 1)));
    get_start(link.ep, remote);
    finish(&link, &peer, remote.rkey);
}

CASE(write_only)
{
    struct link link;
    struct peer peer = open_to_target(&link, WRITE);
    struct remote_region remote = region_recv(link.ep, &peer);
    refuse_get(link.ep, remote.rkey, remote.base, 8);
    refuse_get(link.ep, remote.rkey, remote.base, REGION_LENGTH);
    refuse_atomic(link.ep, remote.rkey, remote.base);
    CHECK_OK(add(link.ep, remote, 1));
    CHECK_OK(put(link.ep, remote.rkey, remote.base, REGION_LENGTH, SEED));
    finish(&link, &peer, remote.rkey);
}

/* Only the target can know. With remapped=1 a new region lies where the old one did. */
CASE(after_unmap)
{
    struct peer peer = peer_fork();
    struct link link;
    link_open(&link, &peer, FEATURES, NO_ERROR_MODE);
    if (peer.is_parent) {
        struct region region = expose(link.node.context, REGION_LENGTH, READ | WRITE);
        region_send(&region, &peer);
        peer_barrier(&peer);
        CHECK_OK(ucp_mem_unmap(link.node.context, region.memh));
        if (option_long("remapped", 0)) {
            region = expose(link.node.context, REGION_LENGTH, READ | WRITE);
        }
        peer_barrier(&peer);
        exchange(link.node.worker, link.ep, 8);
        CHECK_PATTERN(arena, sizeof(arena), SEED);
        if (option_long("remapped", 0)) {
            CHECK_PATTERN_AT(region.base, REGION_LENGTH, SEED, MARGIN);
            CHECK_OK(ucp_mem_unmap(link.node.context, region.memh));
        }
        link_close(&link, &peer);
        peer_exit();
    }
    struct remote_region remote = region_recv(link.ep, &peer);
    get_start(link.ep, remote);
    peer_barrier(&peer);
    peer_barrier(&peer);
    for (size_t length = 8; length <= REGION_LENGTH; length *= 32) {
        note("%zu bytes", length);
        refuse_put(link.ep, remote.rkey, remote.base, length);
        refuse_get(link.ep, remote.rkey, remote.base, length);
    }
    refuse_atomic(link.ep, remote.rkey, remote.base);
    finish(&link, &peer, remote.rkey);
}
