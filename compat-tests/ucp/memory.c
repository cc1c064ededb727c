/* Mapping memory, and the keys that give access to it. */
#include "common.h"

#include <sys/mman.h>

static ucp_mem_map_params_t map_params(void *address, size_t length, unsigned flags)
{
    return (ucp_mem_map_params_t){.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                  .address = address,
                                  .length = length,
                                  .flags = flags};
}

static struct region map(ucp_context_h context, ucp_mem_map_params_t params)
{
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH |
                                         UCP_MEM_ATTR_FIELD_MEM_TYPE};
    ucp_mem_h memh;
    CHECK_OK(ucp_mem_map(context, &params, &memh));
    CHECK_OK(ucp_mem_query(memh, &attr));
    CHECK_EQ(attr.mem_type, UCS_MEMORY_TYPE_HOST);
    return (struct region){context, memh, attr.address, attr.length};
}

static void *free_address(size_t length)
{
    void *address = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(address != MAP_FAILED);
    CHECK_SYS(munmap(address, length));
    return address;
}

/* Maps at the target, and proves by a get and a put that the key reaches that memory. */
static void check_mapping(void *address, size_t length, unsigned flags)
{
    struct region region = {0};
    note("flags %#x, length %zu", flags, length);
    if (target) {
        region = map(target->context, map_params(address, length, flags));
        CHECK(region.base && region.length >= length);
        if (flags & UCP_MEM_MAP_FIXED || !(flags & UCP_MEM_MAP_ALLOCATE)) {
            CHECK(region.base == address);
        }
        ucp_mem_advise_params_t advice = {UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS |
                                              UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                                              UCP_MEM_ADVISE_PARAM_FIELD_ADVICE,
                                          region.base, length, UCP_MADV_WILLNEED};
        pattern_fill(region.base, length, 1);
        CHECK_OK(ucp_mem_advise(target->context, region.memh, &advice));
    }
    struct window window = window_share(region);
    if (origin) {
        void *data = zeroed(length);
        CHECK_OK(
            WAIT(ucp_get_nbx(origin->ep, data, length, window.address, window.rkey, NO_PARAM)));
        CHECK_PATTERN(data, length, 1);
        pattern_fill(data, length, 2);
        CHECK_OK(
            WAIT(ucp_put_nbx(origin->ep, data, length, window.address, window.rkey, NO_PARAM)));
        CHECK_OK(ep_flush(origin->ep));
        free(data);
    }
    meet();
    if (target) {
        CHECK_PATTERN(region.base, length, 2);
    }
    window_close(&window);
}

CASE(modes, shm, tcp, self)
{
    static const unsigned extras[] = {0, UCP_MEM_MAP_NONBLOCK, UCP_MEM_MAP_LOCK,
                                      UCP_MEM_MAP_SYMMETRIC_RKEY};
    static const size_t lengths[] = {1, 4096, 100001};
    pair_open(UCP_FEATURE_RMA);
    char *heap = zeroed(MIB), stack[64];
    for (size_t i = 0; i < COUNT_OF(extras) * COUNT_OF(lengths); i++) {
        unsigned extra = extras[i % COUNT_OF(extras)], allocate = extra | UCP_MEM_MAP_ALLOCATE;
        size_t length = lengths[i / COUNT_OF(extras)];
        check_mapping(heap + 3, length, extra);
        check_mapping(NULL, length, allocate);
        check_mapping(free_address(4 * MIB), length, allocate);
        check_mapping(free_address(4 * MIB), length, allocate | UCP_MEM_MAP_FIXED);
    }
    check_mapping(stack, sizeof(stack), 0);
    free(heap);
    pair_close();
}

CASE(hint_leaves_occupied_memory_alone, rucx_only)
{
    struct node node = node_open(UCP_FEATURE_RMA);
    char *used = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pattern_fill(used, MIB, 1);
    struct region region = map(node.context, map_params(used, MIB, UCP_MEM_MAP_ALLOCATE));
    memset(region.base, 0, MIB);
    region_unmap(&region);
    CHECK_PATTERN(used, MIB, 1);
    node_close(&node);
}

/* MPI maps and shares empty windows. */
CASE(empty_region, shm, tcp, self)
{
    pair_open(UCP_FEATURE_RMA);
    for (unsigned flags = 0; flags <= UCP_MEM_MAP_ALLOCATE; flags += UCP_MEM_MAP_ALLOCATE) {
        struct region region = {0};
        if (target) {
            region = map(target->context, map_params(NULL, 0, flags));
            CHECK_EQ(region.length, 0);
        }
        struct window window = window_share(region);
        if (origin) {
            CHECK_OK(WAIT(ucp_put_nbx(origin->ep, NULL, 0, window.address, window.rkey, NO_PARAM)));
            CHECK_OK(WAIT(ucp_get_nbx(origin->ep, NULL, 0, window.address, window.rkey, NO_PARAM)));
        }
        window_close(&window);
    }
    pair_close();
}

/* Open MPI registers parts of memory that it had the library allocate. */
CASE(overlapping_regions, shm, tcp, self)
{
    pair_open(UCP_FEATURE_RMA);
    FOR_EACH_MEMORY (memory) {
        struct window outer = window_open(memory, MIB);
        check_mapping(target ? outer.local.base + 5000 : NULL, 70000, 0);
        if (origin) {
            char part[100];
            CHECK_OK(WAIT(ucp_get_nbx(origin->ep, part, sizeof(part), outer.address + 5000,
                                      outer.rkey, NO_PARAM)));
            CHECK_PATTERN(part, sizeof(part), 2);
        }
        window_close(&outer);
    }
    pair_close();
}

CASE(read_only_region, shm, tcp)
{
    static const char text[] = "lies in a read-only page";
    pair_open(UCP_FEATURE_RMA);
    struct region region = {0};
    if (target) {
        ucp_mem_map_params_t params = map_params((void *)text, sizeof(text), 0);
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        params.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ;
        params.memory_type = UCS_MEMORY_TYPE_UNKNOWN;
        region = map(target->context, params);
    }
    struct window window = window_share(region);
    if (origin) {
        char copy[sizeof(text)];
        CHECK_OK(WAIT(
            ucp_get_nbx(origin->ep, copy, sizeof(copy), window.address, window.rkey, NO_PARAM)));
        CHECK(!strcmp(copy, text));
    }
    window_close(&window);
    pair_close();
}

/* The owner sits outside the library from the moment it has sent the key. */
CASE(rkey_ptr, shm, workers)
{
    pair_open(UCP_FEATURE_RMA);
    struct window window = window_open(ALLOCATED, MIB);
    void *pointer = NULL;
    if (origin) {
        CHECK_OK(ucp_rkey_ptr(window.rkey, window.address + 777, &pointer));
        pattern_fill(pointer, MIB - 777, 1);
    }
    meet_idle();
    if (target) {
        CHECK_PATTERN(window.local.base + 777, MIB - 777, 1);
        pattern_fill(window.local.base + 777, 64, 2);
    }
    meet_idle();
    if (origin) {
        CHECK_PATTERN(pointer, 64, 2);
    }
    window_close(&window);
    pair_close();
}

/* OpenSHMEM asks for every segment, and falls back to put and get when refused. */
CASE(rkey_ptr_needs_shared_memory, shm, tcp)
{
    pair_open(UCP_FEATURE_RMA);
    struct window window = window_open(link_is("tcp") ? ALLOCATED : REGISTERED, 4096);
    void *pointer;
    if (origin) {
        CHECK_STATUS(ucp_rkey_ptr(window.rkey, window.address, &pointer), UCS_ERR_UNREACHABLE);
    }
    window_close(&window);
    pair_close();
}

static int compare_keys(ucp_rkey_h a, ucp_rkey_h b)
{
    int result;
    CHECK_OK(ucp_rkey_compare(origin->worker, a, b, &(ucp_rkey_compare_params_t){0}, &result));
    return (result > 0) - (result < 0);
}

/* The order is total, and keys that compare equal are interchangeable. */
CASE(rkey_compare, shm, tcp)
{
    enum { KEYS = 6 };
    pair_open(UCP_FEATURE_RMA);
    struct window windows[KEYS];
    for (int i = 0; i < KEYS; i++) {
        windows[i] = window_open(i % 2 ? ALLOCATED : REGISTERED, 4096);
        if (target) {
            windows[i].local.base[0] = i;
        }
    }
    meet();
    for (int i = 0; origin && i < KEYS * KEYS * KEYS; i++) {
        struct window *a = &windows[i % KEYS], *b = &windows[i / KEYS % KEYS];
        ucp_rkey_h c = windows[i / KEYS / KEYS].rkey;
        int order = compare_keys(a->rkey, b->rkey);
        CHECK_EQ(compare_keys(b->rkey, a->rkey), -order);
        if (order == compare_keys(b->rkey, c)) {
            CHECK_EQ(compare_keys(a->rkey, c), order);
        }
        if (order == 0) {
            char first;
            CHECK_OK(WAIT(ucp_get_nbx(origin->ep, &first, 1, a->address, b->rkey, NO_PARAM)));
            CHECK_EQ(first, a - windows);
        }
    }
    for (int i = 0; i < KEYS; i++) {
        window_close(&windows[i]);
    }
    pair_close();
}

/* Clients move keys in padded slots of 1,024 bytes, at any alignment. */
static void use_packed_key(const struct region *region, const void *key, size_t length)
{
    char slot[1 + 1024];
    ucp_rkey_h rkey;
    CHECK(length > 0 && length < sizeof(slot));
    pattern_fill(slot, sizeof(slot), 1);
    CHECK_OK(ucp_ep_rkey_unpack(origin->ep, memcpy(slot + 1, key, length), &rkey));
    pattern_fill(slot, sizeof(slot), length);
    CHECK_OK(WAIT(ucp_put_nbx(origin->ep, slot, 64, (uintptr_t)region->base, rkey, NO_PARAM)));
    CHECK_OK(ep_flush(origin->ep));
    CHECK_PATTERN(region->base, 64, length);
    ucp_rkey_destroy(rkey);
}

CASE(rkey_pack, workers)
{
    pair_open(UCP_FEATURE_RMA);
    char stack[64];
    FOR_EACH_MEMORY (memory) {
        struct region region = region_map(target->context, memory == ALLOCATED ? NULL : stack, 64);
        void *key;
        size_t length;
        CHECK_OK(ucp_rkey_pack(target->context, region.memh, &key, &length));
        use_packed_key(&region, key, length);
        ucp_rkey_buffer_release(key);
        region_unmap(&region);
    }
    pair_close();
}

/* Stock UCX aborts, although its header names this as the successor of ucp_rkey_pack. */
CASE(memh_pack_gives_a_key, workers, rucx_only)
{
    pair_open(UCP_FEATURE_RMA);
    struct region region = region_map(target->context, NULL, 64);
    void *key;
    size_t length;
    CHECK_OK(ucp_memh_pack(region.memh, &(ucp_memh_pack_params_t){0}, &key, &length));
    use_packed_key(&region, key, length);
    ucp_memh_buffer_release(key, &(ucp_memh_buffer_release_params_t){0});
    region_unmap(&region);
    pair_close();
}

/* The origin imports the target's memory and sends from it. Stock UCX needs an adapter for this. */
CASE(exported_handle, shm, rucx_only)
{
    const size_t length = 100000;
    pair_open(UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_EXPORTED_MEMH);
    struct region region;
    void *packed;
    if (target) {
        ucp_memh_pack_params_t params = {UCP_MEMH_PACK_PARAM_FIELD_FLAGS,
                                         UCP_MEMH_PACK_FLAG_EXPORT};
        size_t size;
        region = region_map(target->context, NULL, length);
        pattern_fill(region.base, length, 1);
        CHECK_OK(ucp_memh_pack(region.memh, &params, &packed, &size));
        peer_send_blob(other, packed, size);
        ucp_memh_buffer_release(packed, &(ucp_memh_buffer_release_params_t){0});
        recv_pattern(target->worker, length, 1);
    } else {
        packed = peer_recv_blob(other, NULL);
        region =
            map(origin->context,
                (ucp_mem_map_params_t){.field_mask = UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER,
                                       .exported_memh_buffer = packed});
        free(packed);
        CHECK(region.length >= length);
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = region.memh};
        CHECK_OK(WAIT(ucp_tag_send_nbx(origin->ep, region.base, length, 1, &param)));
    }
    meet();
    region_unmap(&region);
    pair_close();
}
