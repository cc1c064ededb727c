#include "uct_link.h"

#include <sched.h>
#include <stdlib.h>

#include "../check.h"
#include "../payload.h"

enum { ADDRESS_SIZE = TEAM_NOTE_SIZE / 4 };

/* What a rank tells its partner. */
struct offer {
    uint64_t memory;
    char device[ADDRESS_SIZE], address[ADDRESS_SIZE], key[ADDRESS_SIZE];
};

struct uct_link uct;
static uct_component_h *components, component;
static uct_md_h md;
static uct_md_attr_t md_attr;
static ucs_async_context_t *async;

static bool has_resource(void)
{
    uct_tl_resource_desc_t *resources;
    unsigned count;
    bool found = false;
    check(uct_md_query_tl_resources(md, &resources, &count), "uct_md_query_tl_resources");
    while (count--)
        found |= is("transport", resources[count].tl_name) && is("device", resources[count].dev_name);
    uct_release_tl_resource_list(resources);
    return found;
}

/* Leaves `md` open if one of the component's domains has the transport and the device. */
static bool open_md(void)
{
    uct_component_attr_t attr = {.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
    check(uct_component_query(component, &attr), "uct_component_query");
    uct_md_resource_desc_t domains[attr.md_resource_count + 1];
    attr.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
    attr.md_resources = domains;
    check(uct_component_query(component, &attr), "uct_component_query");
    for (unsigned index = 0; index < attr.md_resource_count; index++) {
        uct_md_config_t *config;
        check(uct_md_config_read(component, NULL, NULL, &config), "uct_md_config_read");
        ucs_status_t status = uct_md_open(component, domains[index].md_name, config, &md);
        uct_config_release(config);
        if (status != UCS_OK) continue;
        if (has_resource()) return true;
        uct_md_close(md);
    }
    return false;
}

void uct_link_open(void)
{
    unsigned count, index = 0;
    check(uct_query_components(&components, &count), "uct_query_components");
    do {
        if (index == count)
            die("there is no %s/%s; `ucx_info -d` lists the transports and their devices",
                text("transport"), text("device"));
        component = components[index++];
    } while (!open_md());
    check(uct_md_query(md, &md_attr), "uct_md_query");

    ucs_async_mode_t mode = is("async", "signal")         ? UCS_ASYNC_MODE_SIGNAL
                            : is("async", "thread_mutex") ? UCS_ASYNC_MODE_THREAD_MUTEX
                                                          : UCS_ASYNC_MODE_THREAD_SPINLOCK;
    check(ucs_async_context_create(mode, &async), "ucs_async_context_create");
    check(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &uct.worker), "uct_worker_create");
    uct_iface_config_t *config;
    check(uct_md_iface_config_read(md, text("transport"), NULL, NULL, &config),
          "uct_md_iface_config_read");
    uct_iface_params_t params = {.field_mask =
                                     UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE,
                                 .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
                                 .mode.device = {text("transport"), text("device")}};
    check(uct_iface_open(md, uct.worker, &params, config, &uct.iface), "uct_iface_open");
    uct_config_release(config);
    check(uct_iface_query(uct.iface, &uct.attr), "uct_iface_query");
    uct_iface_progress_enable(uct.iface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
}

void uct_link_step(void)
{
    if (!uct_worker_progress(uct.worker) && team.crowded) sched_yield();
}

static void allocate(uct_allocated_memory_t *memory)
{
    unsigned flags = UCT_MD_MEM_ACCESS_ALL | (number("nonblock") ? UCT_MD_MEM_FLAG_NONBLOCK : 0);
    size_t span = number("stride") * parts.count ?: parts.total;
    check(uct_iface_mem_alloc(uct.iface, span + sizeof(uint64_t), flags, "payload", memory),
          "uct_iface_mem_alloc");
}

static bool has_keys(void)
{
    return md_attr.rkey_packed_size > 0 && md_attr.cap.flags & (UCT_MD_FLAG_ALLOC | UCT_MD_FLAG_REG);
}

void uct_link_connect(void)
{
    struct offer *mine = team_note(NOTE_ADDRESS, team.rank);
    struct offer *theirs = team_note(NOTE_ADDRESS, team_partner());
    if (uct.attr.device_addr_len > ADDRESS_SIZE || uct.attr.iface_addr_len > ADDRESS_SIZE ||
        uct.attr.ep_addr_len > ADDRESS_SIZE || md_attr.rkey_packed_size > ADDRESS_SIZE)
        die("an address or key is over %d bytes", ADDRESS_SIZE);
    allocate(&uct.out);
    allocate(&uct.in);
    const uct_allocated_memory_t *shared = is("operation", "get") ? &uct.out : &uct.in;
    mine->memory = (uintptr_t)shared->address;
    if (has_keys()) check(uct_md_mkey_pack(md, shared->memh, mine->key), "uct_md_mkey_pack");
    check(uct_iface_get_device_address(uct.iface, (void *)mine->device), "a device address");

    team.progress = uct_link_step;
    uct_ep_params_t params = {.field_mask = UCT_EP_PARAM_FIELD_IFACE,
                              .iface = uct.iface,
                              .dev_addr = (void *)theirs->device,
                              .iface_addr = (void *)theirs->address};
    if (uct.attr.cap.flags & UCT_IFACE_FLAG_CONNECT_TO_IFACE) {
        check(uct_iface_get_address(uct.iface, (void *)mine->address), "uct_iface_get_address");
        team_meet();
        if (!uct_iface_is_reachable(uct.iface, params.dev_addr, params.iface_addr))
            die("%s/%s does not reach the other side", text("transport"), text("device"));
        params.field_mask |= UCT_EP_PARAM_FIELD_DEV_ADDR | UCT_EP_PARAM_FIELD_IFACE_ADDR;
        check(uct_ep_create(&params, &uct.ep), "uct_ep_create");
    } else {
        check(uct_ep_create(&params, &uct.ep), "uct_ep_create");
        check(uct_ep_get_address(uct.ep, (void *)mine->address), "uct_ep_get_address");
        team_meet();
        check(uct_ep_connect_to_ep(uct.ep, params.dev_addr, (void *)theirs->address),
              "uct_ep_connect_to_ep");
    }
    if (has_keys()) check(uct_rkey_unpack(component, theirs->key, &uct.key), "uct_rkey_unpack");
    uct.remote = theirs->memory;
    team_meet();
}

void uct_link_adopt_payload(void)
{
    memcpy(uct.out.address, payload.out, payload.size);
    free(payload.out);
    free(payload.in);
    payload.out = uct.out.address;
    payload.in = uct.in.address;
}

void uct_link_flush(void)
{
    ucs_status_t status;
    while ((status = uct_ep_flush(uct.ep, 0, NULL)) == UCS_INPROGRESS ||
           status == UCS_ERR_NO_RESOURCE)
        uct_link_step();
    check(status, "uct_ep_flush");
}

void uct_link_disconnect(void)
{
    uct_link_flush();
    team_meet();
    team.progress = NULL;
    team_meet();
    if (has_keys()) check(uct_rkey_release(component, &uct.key), "uct_rkey_release");
    uct_ep_destroy(uct.ep);
}

void uct_link_close(void)
{
    uct_iface_mem_free(&uct.out);
    uct_iface_mem_free(&uct.in);
    uct_iface_close(uct.iface);
    uct_worker_destroy(uct.worker);
    ucs_async_context_destroy(async);
    uct_md_close(md);
    uct_release_component_list(components);
}
