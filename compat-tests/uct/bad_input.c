/* Bad input is refused, and the interface goes on working. A release build of UCX checks little. */

#include "rig.h"

#include <sys/resource.h>

#define REFUSED(call) CHECK_STATUS(call, UCS_ERR_INVALID_PARAM)

static int received;

static ucs_status_t count(void *argument, void *data, size_t length, unsigned flags)
{
    received++;
    return UCS_OK;
}

CASE(opening, posix, tcp)
{
    struct side side = {.worker = engine_open()};
    uct_iface_config_t *config;
    uct_iface_params_t params = device_params();
    domain_open(&side);
    CHECK_STATUS(uct_md_iface_config_read(side.md, "absent", NULL, NULL, &config),
                 UCS_ERR_NO_DEVICE);
    params.mode.device.tl_name = "absent";
    CHECK_STATUS(iface_try_open(&side, &params), UCS_ERR_NO_DEVICE);
    if (is_rucx()) {
        params = device_params();
        params.field_mask |= UCT_IFACE_PARAM_FIELD_AM_ALIGNMENT;
        params.am_alignment = 24;
        REFUSED(iface_try_open(&side, &params));
        params = device_params();
        params.mode.device.dev_name = "absent";
        CHECK_STATUS(iface_try_open(&side, &params), UCS_ERR_NO_DEVICE);
        params.open_mode = UCT_IFACE_OPEN_MODE_SOCKADDR_CLIENT;
        CHECK_STATUS(iface_try_open(&side, &params), UCS_ERR_UNSUPPORTED);
        params.field_mask = 0;
        REFUSED(iface_try_open(&side, &params));
    }
    uct_md_close(side.md);
    engine_close(side.worker);
}

CASE(null_handles, rucx_only)
{
    char room[4096] = {0};
    void *place = room;
    REFUSED(uct_query_components(NULL, place));
    REFUSED(uct_component_query(NULL, place));
    REFUSED(uct_md_open(NULL, "posix", NULL, place));
    REFUSED(uct_md_query(NULL, place));
    REFUSED(uct_md_mem_reg(NULL, room, 1, 0, place));
    REFUSED(uct_rkey_unpack(NULL, room, place));
    REFUSED(uct_worker_create(NULL, 99, place));
    REFUSED(uct_iface_query(NULL, place));
    REFUSED(uct_ep_create(NULL, place));
    REFUSED(uct_ep_create(place, place));
    REFUSED(uct_ep_disconnect(NULL, 0));
    REFUSED(uct_cm_query(NULL, place));
    REFUSED(uct_config_modify(NULL, "TLS", "all"));
    uct_ep_destroy(NULL);
    uct_iface_close(NULL);
}

CASE(messages, self, posix, tcp, rucx_only)
{
    static char data[128 * KIB];
    uct_iov_t iov[17];
    rig_open(NULL);
    uct_ep_h ep = origin->ep;
    typeof(origin->attr.cap.am) cap = origin->attr.cap.am;
    REFUSED(uct_iface_set_am_handler(target->iface, UCT_AM_ID_MAX, count, NULL, 0));
    CHECK_OK(uct_iface_set_am_handler(target->iface, AM_ID, count, NULL, 0));
    /* No handler has this id. */
    CHECK_OK(RETRY(uct_ep_am_short(ep, AM_ID + 1, 0, NULL, 0)));
    flush(origin);
    REFUSED(uct_ep_am_short(ep, UCT_AM_ID_MAX, 0, NULL, 0));
    REFUSED(uct_ep_am_short(ep, AM_ID, 0, NULL, 1));
    REFUSED(uct_ep_am_short(ep, AM_ID, 0, data, cap.max_short - 7));
    REFUSED(uct_ep_am_bcopy(ep, AM_ID, NULL, NULL, 0));
    iov_split(iov, cap.max_iov + 1, data, 100);
    REFUSED(uct_ep_am_zcopy(ep, AM_ID, NULL, 0, iov, cap.max_iov + 1, 0, NULL));
    REFUSED(uct_ep_am_zcopy(ep, AM_ID, data, cap.max_hdr + 1, iov, 1, 0, NULL));
    iov_split(iov, 1, data, cap.max_zcopy);
    REFUSED(uct_ep_am_zcopy(ep, AM_ID, data, 1, iov, 1, 0, NULL));
    iov[0] = (uct_iov_t){.buffer = data, .length = 4, .stride = 8, .count = 2};
    REFUSED(uct_ep_am_short_iov(ep, AM_ID, iov, 1));
    iov[0] = (uct_iov_t){.buffer = data, .length = SIZE_MAX, .stride = SIZE_MAX, .count = 2};
    REFUSED(uct_ep_am_short_iov(ep, AM_ID, iov, 1));
    CHECK_OK(RETRY(uct_ep_am_short(ep, AM_ID, 0, NULL, 0)));
    DRIVE_UNTIL(received);
    CHECK_EQ(received, 1);
    rig_close();
}

CASE(operations_that_an_interface_lacks, cma, rucx_only)
{
    char address[MAX_PACKED];
    rig_open(NULL);
    CHECK_STATUS(uct_ep_am_short(origin->ep, AM_ID, 0, NULL, 0), UCS_ERR_UNSUPPORTED);
    CHECK_EQ(uct_ep_am_bcopy(origin->ep, AM_ID, pack_bytes, NULL, 0), UCS_ERR_UNSUPPORTED);
    CHECK(uct_ep_tag_rndv_zcopy(origin->ep, 0, NULL, 0, NULL, 0, 0, NULL) ==
          UCS_STATUS_PTR(UCS_ERR_UNSUPPORTED));
    CHECK_STATUS(uct_ep_get_address(origin->ep, (void *)address), UCS_ERR_UNSUPPORTED);
    CHECK_STATUS(uct_ep_disconnect(origin->ep, 0), UCS_ERR_UNSUPPORTED);
    rig_close();
}

static ucs_status_t put_word(uint64_t address, uct_rkey_t key)
{
    static uint64_t word = ~0ul;
    uct_iov_t iov;
    iov_split(&iov, 1, &word, sizeof(word));
    return has(UCT_IFACE_FLAG_PUT_SHORT)
               ? RETRY(uct_ep_put_short(origin->ep, &word, sizeof(word), address, key))
               : COMPLETE(uct_ep_put_zcopy(origin->ep, &iov, 1, address, key, COMP));
}

CASE(accesses, self, posix, cma, tcp, rucx_only)
{
    struct area area, readable;
    uint64_t word;
    rig_open(NULL);
    area_open(&area, 4096);
    area_allocate(&readable, target, 8, UCT_MD_MEM_ACCESS_REMOTE_GET);
    area_unpack(&readable, origin);
    CHECK_STATUS(put_word(AREA_AT(area, area.memory.length - 7)), UCS_ERR_OUT_OF_RANGE);
    CHECK_STATUS(put_word(AREA_AT(area, -1)), UCS_ERR_OUT_OF_RANGE);
    REFUSED(put_word(AREA_AT(readable, 0)));
    REFUSED(put_word((uintptr_t)&word, UCT_INVALID_RKEY));
    if (has(UCT_IFACE_FLAG_ATOMIC_CPU)) {
        uct_ep_h ep = origin->ep;
        REFUSED(RETRY(uct_ep_atomic64_post(ep, UCT_ATOMIC_OP_ADD, 1, AREA_AT(area, 4))));
        REFUSED(uct_ep_atomic64_post(ep, UCT_ATOMIC_OP_SWAP, 1, AREA_AT(area, 0)));
        REFUSED(uct_ep_atomic64_fetch(ep, UCT_ATOMIC_OP_LAST, 1, &word, AREA_AT(area, 0), NULL));
        REFUSED(uct_ep_atomic64_fetch(ep, UCT_ATOMIC_OP_ADD, 1, NULL, AREA_AT(area, 0), NULL));
    }
    CHECK_OK(put_word(AREA_AT(area, 8)));
    flush(origin);
    CHECK(!memcmp(area.memory.address, (uint64_t[]){0, ~0ul, 0}, 24));
    CHECK_EQ(*(uint64_t *)readable.memory.address, 0);
    area_close(&readable);

    /* Over a network, the next flush brings the target's refusal. cma does not ask the target. */
    uct_iface_mem_free(&area.memory);
    if (has(UCT_IFACE_FLAG_PUT_SHORT)) {
        CHECK_STATUS(put_word(AREA_AT(area, 0)) ?: COMPLETE(uct_ep_flush(origin->ep, 0, COMP)),
                     UCS_ERR_INVALID_ADDR);
    }
    CHECK_OK(uct_rkey_release(origin->component, &area.key));
    rig_close();
}

/* It is refused, or gives the memory that it names. */
CASE(a_key_of_another_component, cma, rucx_only)
{
    struct area area;
    uct_component_h *components;
    unsigned count;
    rig_open(NULL);
    area_open(&area, MIB);
    pattern_fill(area.memory.address, MIB, 1);
    CHECK_OK(uct_query_components(&components, &count));
    for (unsigned i = 0; i < count; i++) {
        uct_component_attr_t attr = {UCT_COMPONENT_ATTR_FIELD_FLAGS};
        uct_rkey_bundle_t key;
        void *pointer;
        CHECK_OK(uct_component_query(components[i], &attr));
        if (attr.flags & UCT_COMPONENT_FLAG_RKEY_PTR &&
            uct_rkey_unpack(components[i], area.packed, &key) == UCS_OK) {
            CHECK_OK(uct_rkey_ptr(components[i], &key, (uintptr_t)area.memory.address, &pointer));
            CHECK_PATTERN(pointer, MIB, 1);
            CHECK_OK(uct_rkey_release(components[i], &key));
        }
    }
    uct_release_component_list(components);
    area_close(&area);
    rig_close();
}

/* For KNEM, which gives the next region the cookie of the last. */
CASE(a_stale_key_changes_nothing, scripted)
{
    struct area old, new;
    rig_open(NULL);
    area_open(&old, 4096);
    CHECK_OK(put_word(AREA_AT(old, 0)));
    uint64_t address = (uintptr_t)old.memory.address;
    uct_iface_mem_free(&old.memory);
    CHECK_STATUS(put_word(address, old.key.rkey), UCS_ERR_INVALID_ADDR);
    area_open(&new, 4096);
    CHECK_STATUS(put_word(address, old.key.rkey), UCS_ERR_INVALID_ADDR);
    CHECK_EQ(*(uint64_t *)new.memory.address, 0);
    CHECK_OK(uct_rkey_release(origin->component, &old.key));
    area_close(&new);
    rig_close();
}

/* For XPMEM, where each takes a descriptor. Some are left for allocated memory. */
CASE(too_many_registrations, scripted)
{
    enum { DESCRIPTORS = 128 };
    uct_mem_h handles[DESCRIPTORS];
    struct area area;
    ucs_status_t status;
    size_t count = 0;
    char *data = zeroed(8);
    CHECK_SYS(setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, DESCRIPTORS}));
    rig_open(NULL);
    do {
        status = uct_md_mem_reg(target->md, data, 8, UCT_MD_MEM_ACCESS_ALL, &handles[count]);
    } while (status == UCS_OK && ++count < DESCRIPTORS);
    CHECK_STATUS(status, UCS_ERR_EXCEEDS_LIMIT);
    CHECK_EQ(count, DESCRIPTORS / 4);
    area_open(&area, 8);
    area_close(&area);
    while (count) {
        CHECK_OK(uct_md_mem_dereg(target->md, handles[--count]));
    }
    free(data);
    rig_close();
}

CASE(damaged_addresses_and_keys, posix, tcp, rucx_only)
{
    struct area area;
    uct_rkey_bundle_t key;
    uct_ep_h ep;
    uct_mem_h handle;
    rig_open(NULL);
    area_open(&area, 8);
    for (size_t at = 0; at < 30; at++) {
        struct address address = side_address(target);
        uct_ep_params_t params = {
            .field_mask = UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_IFACE_ADDR,
            .iface = origin->iface,
            .iface_addr = (void *)address.iface};
        note("byte %zu", at);
        address.iface[at] ^= 0x10;
        CHECK(!uct_iface_is_reachable(origin->iface, (void *)address.device, params.iface_addr));
        CHECK_STATUS(uct_ep_create(&params, &ep), UCS_ERR_INVALID_ADDR);
        area.packed[at] ^= 0x10;
        REFUSED(uct_rkey_unpack(origin->component, area.packed, &key));
        area.packed[at] ^= 0x10;
    }
    CHECK_STATUS(uct_md_mem_reg(origin->md, NULL, 8, UCT_MD_MEM_ACCESS_ALL, &handle),
                 origin->md_attr.cap.flags & UCT_MD_FLAG_REG ? UCS_ERR_INVALID_PARAM
                                                             : UCS_ERR_UNSUPPORTED);
    area_close(&area);
    rig_close();
}

CASE(self_reaches_no_other_interface, self)
{
    struct side other;
    rig_open(NULL);
    side_open(&other, NULL);
    struct address address = side_address(&other);
    CHECK(!uct_iface_is_reachable(origin->iface, (void *)address.device, (void *)address.iface));
    side_close(&other);
    rig_close();
}
