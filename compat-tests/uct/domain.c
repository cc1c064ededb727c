/* Components, settings, workers, memory domains and what interfaces say of themselves. */

#include "rig.h"

#include <sys/mman.h>

CASE(attributes_agree_with_flags, self, posix, sysv, cma, tcp)
{
    rig_open(NULL);
    typeof(origin->attr.cap) cap = origin->attr.cap;
    const struct {
        uint64_t flag;
        size_t limit;
    } limits[] = {
        {UCT_IFACE_FLAG_AM_SHORT, cap.am.max_short},
        {UCT_IFACE_FLAG_AM_BCOPY, cap.am.max_bcopy},
        {UCT_IFACE_FLAG_AM_ZCOPY, cap.am.max_zcopy},
        {UCT_IFACE_FLAG_PUT_SHORT, cap.put.max_short},
        {UCT_IFACE_FLAG_PUT_BCOPY, cap.put.max_bcopy},
        {UCT_IFACE_FLAG_PUT_ZCOPY, cap.put.max_zcopy},
        {UCT_IFACE_FLAG_GET_SHORT, cap.get.max_short},
        {UCT_IFACE_FLAG_GET_BCOPY, cap.get.max_bcopy},
        {UCT_IFACE_FLAG_GET_ZCOPY, cap.get.max_zcopy},
        {UCT_IFACE_FLAG_TAG_EAGER_BCOPY, cap.tag.eager.max_bcopy},
        {UCT_IFACE_FLAG_TAG_RNDV_ZCOPY, cap.tag.rndv.max_zcopy},
        {UCT_IFACE_FLAG_CONNECT_TO_EP, origin->attr.ep_addr_len},
    };
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        note("flag %#lx", limits[i].flag);
        /* UCX states some limits for operations that it lacks. */
        CHECK(has(limits[i].flag) ? limits[i].limit > 0 : !is_rucx() || limits[i].limit == 0);
    }
    CHECK(has(UCT_IFACE_FLAG_CONNECT_TO_IFACE | UCT_IFACE_FLAG_PENDING));
    CHECK(origin->attr.bandwidth.dedicated + origin->attr.bandwidth.shared > 0);
    CHECK(!strcmp(origin->md_attr.component_name, option("link", "")));
    /* For the test that compares the two libraries. */
    printf("flags %lu\n", cap.flags);
    rig_close();
}

CASE(ucx_tls_hides_no_component, tcp)
{
    setenv("UCX_TLS", "self", 1);
    rig_open(NULL);
    rig_close();
}

CASE(settings, tcp)
{
    struct side side;
    uct_iface_config_t *config;
    char value[16];
    setenv("UCX_TCP_SNDBUF", "3M", 1);
    domain_open(&side);
    CHECK_OK(uct_md_iface_config_read(side.md, "tcp", NULL, NULL, &config));
    CHECK_OK(uct_config_get(config, "SNDBUF", value, sizeof(value)));
    CHECK(!strcmp(value, "3M"));
    CHECK_OK(uct_config_modify(config, is_rucx() ? "SNDBUF" : "TCP_SNDBUF", "5K"));
    CHECK_STATUS(uct_config_modify(config, "TCP_SNDBUF", "much"), UCS_ERR_INVALID_PARAM);
    CHECK_OK(uct_config_get(config, "SNDBUF", value, sizeof(value)));
    CHECK(!strcmp(value, "5K"));
    CHECK_STATUS(uct_config_modify(config, "NO_SUCH_THING", "1"), UCS_ERR_NO_ELEM);
    CHECK(UCS_STATUS_IS_ERR(uct_config_get(config, "NO_SUCH_THING", value, sizeof(value))));
    uct_config_release(config);
    uct_md_close(side.md);
}

static unsigned count_call(void *calls)
{
    ++*(int *)calls;
    return 1;
}

CASE(progress_callbacks)
{
    uct_worker_h worker = engine_open();
    uct_worker_cb_id_t ids[20];
    int calls[20] = {0};
    for (size_t i = 0; i < COUNT_OF(ids); i++) {
        ids[i] = UCS_CALLBACKQ_ID_NULL;
        uct_worker_progress_register_safe(worker, count_call, &calls[i], 0, &ids[i]);
        uct_worker_progress_register_safe(worker, count_call, &calls[i], 0, &ids[i]);
    }
    WAIT_IDLE_UNTIL(uct_worker_progress(worker) >= COUNT_OF(ids));
    for (size_t i = 0; i < COUNT_OF(ids); i += 2) {
        uct_worker_progress_unregister_safe(worker, &ids[i]);
        CHECK_EQ(ids[i], UCS_CALLBACKQ_ID_NULL);
    }
    uct_worker_progress(worker);
    memset(calls, 0, sizeof(calls));
    uct_worker_progress(worker);
    for (size_t i = 0; i < COUNT_OF(ids); i++) {
        CHECK_EQ(calls[i] > 0, i % 2);
        uct_worker_progress_unregister_safe(worker, &ids[i]);
    }
    engine_close(worker);
}

CASE(a_callback_for_one_call, rucx_only)
{
    uct_worker_h worker = engine_open();
    uct_worker_cb_id_t id = UCS_CALLBACKQ_ID_NULL;
    int calls = 0;
    uct_worker_progress_register_safe(worker, count_call, &calls, UCS_CALLBACKQ_FLAG_ONESHOT, &id);
    CHECK(uct_worker_progress(worker) == 1 && uct_worker_progress(worker) == 0 && calls == 1);
    engine_close(worker);
}

CASE(allocation_methods, posix, sysv)
{
    struct side side;
    domain_open(&side);
    uct_mem_alloc_params_t params = {
        .field_mask = UCT_MEM_ALLOC_PARAM_FIELD_FLAGS | UCT_MEM_ALLOC_PARAM_FIELD_MEM_TYPE |
                      UCT_MEM_ALLOC_PARAM_FIELD_MDS | UCT_MEM_ALLOC_PARAM_FIELD_NAME,
        .flags = UCT_MD_MEM_ACCESS_ALL,
        .mem_type = UCS_MEMORY_TYPE_HOST,
        .mds = {&side.md, 1},
        .name = "test"};
    uct_allocated_memory_t memory;
    for (uct_alloc_method_t method = 0; method < UCT_ALLOC_METHOD_LAST; method++) {
        uct_alloc_method_t methods[] = {method, UCT_ALLOC_METHOD_HEAP};
        bool is_huge = method == UCT_ALLOC_METHOD_THP || method == UCT_ALLOC_METHOD_HUGE;
        note("method %d", method);
        CHECK_OK(uct_mem_alloc(3 * MIB + 1, methods, 2, &params, &memory));
        CHECK(memory.length > 3 * MIB && memory.mem_type == UCS_MEMORY_TYPE_HOST);
        CHECK(memory.method == method || (is_huge && memory.method == UCT_ALLOC_METHOD_HEAP));
        CHECK(method != UCT_ALLOC_METHOD_MD || (memory.md == side.md && memory.memh));
        memset(memory.address, 1, memory.length);
        CHECK_OK(uct_mem_free(&memory));
    }

    uct_alloc_method_t method = UCT_ALLOC_METHOD_MMAP;
    CHECK_STATUS(uct_mem_alloc(0, &method, 1, &params, &memory), UCS_ERR_INVALID_PARAM);
    params.field_mask |= UCT_MEM_ALLOC_PARAM_FIELD_ADDRESS;
    params.flags |= UCT_MD_MEM_FLAG_FIXED;
    params.address = mmap(NULL, MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK_OK(uct_mem_alloc(MIB, &method, 1, &params, &memory));
    CHECK(memory.address == params.address);
    memset(memory.address, 1, MIB);
    CHECK_OK(uct_mem_free(&memory));
    params.address = (char *)params.address + 1;
    CHECK_STATUS(uct_mem_alloc(MIB, &method, 1, &params, &memory), UCS_ERR_INVALID_PARAM);
    uct_md_close(side.md);
}

CASE(names_of_allocation_methods)
{
    const char *names[] = {"thp", "md", "heap", "mmap", "huge"};
    CHECK_EQ(COUNT_OF(names), UCT_ALLOC_METHOD_LAST);
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        CHECK(!strcmp(uct_alloc_method_names[i], names[i]));
    }
}

CASE(an_allocation_fits_the_struct_of_an_older_client, posix, rucx_only)
{
    enum { OLD_SIZE = 40 };
    uint64_t room[8];
    uct_allocated_memory_t *memory = (void *)room;
    uct_alloc_method_t method = UCT_ALLOC_METHOD_HEAP;
    rig_open(NULL);
    pattern_fill((char *)room + OLD_SIZE, sizeof(room) - OLD_SIZE, 1);
    CHECK_OK(uct_mem_alloc(8, &method, 1, &(uct_mem_alloc_params_t){0}, memory));
    CHECK_OK(uct_mem_free(memory));
    CHECK_OK(uct_iface_mem_alloc(origin->iface, 8, UCT_MD_MEM_ACCESS_ALL, "test", memory));
    uct_iface_mem_free(memory);
    CHECK_PATTERN((char *)room + OLD_SIZE, sizeof(room) - OLD_SIZE, 1);
    rig_close();
}

CASE(a_pointer_to_remote_memory, self, posix, sysv)
{
    struct area area;
    void *pointer;
    uct_component_attr_t attr = {UCT_COMPONENT_ATTR_FIELD_FLAGS};
    rig_open(NULL);
    CHECK_OK(uct_component_query(origin->component, &attr));
    CHECK(attr.flags & UCT_COMPONENT_FLAG_RKEY_PTR);
    area_open(&area, 10000);
    char *owned = (char *)area.memory.address + 5000;
    CHECK_OK(uct_rkey_ptr(origin->component, &area.key, (uintptr_t)owned, &pointer));
    pattern_fill(pointer, 5000, 9);
    CHECK_PATTERN(owned, 5000, 9);
    if (target->md_attr.cap.flags & UCT_MD_FLAG_ADVISE) {
        CHECK_OK(uct_md_mem_advise(target->md, area.memory.memh, owned, 99, UCT_MADV_WILLNEED));
    }
    area_close(&area);
    rig_close();
}

static int system_v_segments_of(pid_t pid)
{
    FILE *table = fopen("/proc/sysvipc/shm", "r");
    char line[512];
    int count = 0, maker;
    CHECK(table);
    while (fgets(line, sizeof(line), table)) {
        count += sscanf(line, "%*d %*d %*o %*u %d", &maker) == 1 && maker == pid;
    }
    fclose(table);
    return count;
}

static void connect_and_wait(struct peer *parent, void *argument)
{
    rig_open(NULL);
    CHECK_OK(RETRY(uct_ep_am_short(origin->ep, AM_ID, 0, NULL, 0)));
    peer_barrier_idle(parent);
    pause();
}

CASE(no_segment_outlives_a_killed_process, sysv)
{
    struct peer child = peer_spawn(connect_and_wait, NULL);
    peer_barrier_idle(&child);
    CHECK(system_v_segments_of(child.pid) > 0);
    peer_kill(&child);
    CHECK_EQ(system_v_segments_of(child.pid), 0);
}
