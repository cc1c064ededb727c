#include "rig.h"

enum { MAX_WORKERS = 8 };

struct side *origin, *target;
static struct side sides[2];
static uct_worker_h workers[MAX_WORKERS];
static ucs_async_context_t *async;

void drive(void)
{
    for (unsigned work = 1, round = 0; work && round < 64; round++) {
        work = 0;
        for (size_t i = 0; i < MAX_WORKERS; i++) {
            work += workers[i] ? uct_worker_progress(workers[i]) : 0;
        }
    }
}

static void on_completion(uct_completion_t *completion)
{
    ((struct completion *)completion)->calls++;
}

struct completion completion_for(int count)
{
    return (struct completion){.base = {.func = on_completion, .count = count, .status = UCS_OK}};
}

ucs_status_t completion_wait(struct completion *completion, ucs_status_t started)
{
    CHECKF(completion->calls == 0, "an operation called back within the call that started it");
    if (started != UCS_INPROGRESS) {
        return started;
    }
    DRIVE_UNTIL(completion->calls);
    CHECK(completion->calls == 1 && completion->base.count == 0);
    return completion->base.status;
}

uct_worker_h engine_open(void)
{
    size_t i = 0;
    while (workers[i]) {
        CHECK(++i < MAX_WORKERS);
    }
    if (!async) {
        CHECK_OK(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
    }
    CHECK_OK(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &workers[i]));
    return workers[i];
}

void engine_close(uct_worker_h worker)
{
    for (size_t i = 0; i < MAX_WORKERS; i++) {
        workers[i] = workers[i] == worker ? NULL : workers[i];
    }
    uct_worker_destroy(worker);
}

uct_iface_params_t device_params(void)
{
    const char *transport = option("link", "posix");
    const char *device = option("device", strcmp(transport, "tcp") ? "memory" : "lo");
    return (uct_iface_params_t){
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {transport, device}};
}

static bool has_device(uct_md_h md)
{
    uct_iface_params_t wanted = device_params();
    uct_tl_resource_desc_t *list;
    unsigned count;
    bool found = false;
    CHECK_OK(uct_md_query_tl_resources(md, &list, &count));
    while (count--) {
        found |= !strcmp(list[count].tl_name, wanted.mode.device.tl_name) &&
                 !strcmp(list[count].dev_name, wanted.mode.device.dev_name);
    }
    uct_release_tl_resource_list(list);
    return found;
}

void domain_open(struct side *side)
{
    uct_component_h *components;
    unsigned count;
    CHECK_OK(uct_query_components(&components, &count));
    for (unsigned i = 0; i < count; i++) {
        uct_md_resource_desc_t names[16];
        uct_component_attr_t attr = {UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
        CHECK_OK(uct_component_query(components[i], &attr));
        CHECK(attr.md_resource_count <= COUNT_OF(names));
        attr.field_mask |= UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
        attr.md_resources = names;
        CHECK_OK(uct_component_query(components[i], &attr));
        for (unsigned j = 0; j < attr.md_resource_count; j++) {
            uct_md_config_t *config;
            CHECK_OK(uct_md_config_read(components[i], NULL, NULL, &config));
            CHECK_OK(uct_md_open(components[i], names[j].md_name, config, &side->md));
            uct_config_release(config);
            if (has_device(side->md)) {
                side->component = components[i];
                CHECK_OK(uct_md_query(side->md, &side->md_attr));
                CHECK(side->md_attr.rkey_packed_size <= MAX_PACKED);
                uct_release_component_list(components);
                return;
            }
            uct_md_close(side->md);
        }
    }
    FAIL("no memory domain has the transport %s", option("link", "posix"));
}

ucs_status_t iface_try_open(struct side *side, const uct_iface_params_t *params)
{
    uct_iface_config_t *config;
    CHECK_OK(uct_md_iface_config_read(side->md, option("link", "posix"), NULL, NULL, &config));
    ucs_status_t status = uct_iface_open(side->md, side->worker, params, config, &side->iface);
    uct_config_release(config);
    return status;
}

void side_open(struct side *side, const uct_iface_params_t *params)
{
    uct_iface_params_t device = device_params(), all = params ? *params : device;
    all.field_mask |= device.field_mask;
    all.open_mode = device.open_mode;
    all.mode = device.mode;
    *side = (struct side){.worker = engine_open()};
    domain_open(side);
    CHECK_OK(iface_try_open(side, &all));
    CHECK_OK(uct_iface_query(side->iface, &side->attr));
    uct_iface_progress_enable(side->iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
}

void side_close(struct side *side)
{
    if (side->ep) {
        uct_ep_destroy(side->ep);
    }
    uct_iface_close(side->iface);
    uct_md_close(side->md);
    engine_close(side->worker);
}

struct address side_address(struct side *side)
{
    struct address address = {0};
    CHECK(side->attr.device_addr_len <= MAX_PACKED && side->attr.iface_addr_len <= MAX_PACKED);
    CHECK_OK(uct_iface_get_device_address(side->iface, (void *)address.device));
    CHECK_OK(uct_iface_get_address(side->iface, (void *)address.iface));
    return address;
}

uct_ep_h side_connect(struct side *side, const struct address *address)
{
    uct_ep_h ep;
    uct_ep_params_t params = {
        .field_mask =
            UCT_EP_PARAM_FIELD_IFACE | UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR,
        .iface = side->iface,
        .dev_addr = (const void *)address->device,
        .iface_addr = (const void *)address->iface};
    CHECK(uct_iface_is_reachable(side->iface, params.dev_addr, params.iface_addr));
    CHECK_OK(uct_ep_create(&params, &ep));
    return ep;
}

void rig_open(const uct_iface_params_t *params)
{
    side_open(origin = target = &sides[0], params);
    if (strcmp(option("link", "posix"), "self")) {
        side_open(target = &sides[1], params);
    }
    struct address address = side_address(target);
    origin->ep = side_connect(origin, &address);
}

void rig_close(void)
{
    side_close(origin);
    if (target != origin) {
        side_close(target);
    }
}

bool has(uint64_t flags)
{
    return (origin->attr.cap.flags & flags) == flags;
}

void need_any(uint64_t flags)
{
    if (!(origin->attr.cap.flags & flags)) {
        CHECKF(!is_rucx(), "the interface has none of the flags %#lx", flags);
        skip("this transport of UCX lacks the operation");
    }
}

void flush(struct side *side)
{
    CHECK_OK(COMPLETE(uct_ep_flush(side->ep, 0, COMP)));
}

void area_allocate(struct area *area, struct side *owner, size_t length, unsigned rights)
{
    uct_allocated_memory_t *memory = &area->memory;
    *area = (struct area){0};
    CHECK_OK(uct_iface_mem_alloc(owner->iface, length, rights, "test", memory));
    CHECK(memory->length >= length);
    memset(memory->address, 0, length);
    if (owner->md_attr.cap.flags & UCT_MD_FLAG_NEED_RKEY) {
        CHECK_OK(uct_md_mkey_pack(owner->md, memory->memh, area->packed));
    }
}

void area_unpack(struct area *area, struct side *user)
{
    area->key.rkey = UCT_INVALID_RKEY;
    if (user->md_attr.cap.flags & UCT_MD_FLAG_NEED_RKEY) {
        CHECK_OK(uct_rkey_unpack(user->component, area->packed, &area->key));
    }
}

void area_open(struct area *area, size_t length)
{
    area_allocate(area, target, length, UCT_MD_MEM_ACCESS_ALL);
    area_unpack(area, origin);
}

void area_close(struct area *area)
{
    if (origin->md_attr.cap.flags & UCT_MD_FLAG_NEED_RKEY) {
        CHECK_OK(uct_rkey_release(origin->component, &area->key));
    }
    uct_iface_mem_free(&area->memory);
}

size_t pack_bytes(void *destination, void *argument)
{
    struct bytes *bytes = argument;
    memcpy(destination, bytes->data, bytes->length);
    return bytes->length;
}

void unpack_bytes(void *buffer, const void *data, size_t length)
{
    memcpy(buffer, data, length);
}

void iov_split(uct_iov_t *iov, size_t count, void *data, size_t length)
{
    CHECK(!(origin->md_attr.cap.flags & UCT_MD_FLAG_NEED_MEMH));
    for (size_t i = 0; i < count; i++) {
        size_t start = length * i / count, end = length * (i + 1) / count;
        iov[i] = (uct_iov_t){.buffer = (char *)data + start, .length = end - start, .count = 1};
    }
}
