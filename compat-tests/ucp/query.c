/* Calls that report on the library and its objects. */
#include "common.h"

/* What `call` writes to `stream`, through stdio, as Open MPI captures it. */
#define PRINTED(call)                                                                              \
    ({                                                                                             \
        char *text_;                                                                               \
        size_t length_;                                                                            \
        FILE *stream = open_memstream(&text_, &length_);                                           \
        call;                                                                                      \
        fclose(stream);                                                                            \
        text_;                                                                                     \
    })

static void check_mentions(char *text, const char *word)
{
    CHECKF(strstr(text, word), "\"%s\" is missing from:\n%s", word, text);
    free(text);
}

CASE(version)
{
    unsigned major, minor, release;
    char text[32];
    ucp_get_version(&major, &minor, &release);
    CHECK(major == 1 && minor == 22);
    snprintf(text, sizeof(text), "%u.%u.%u", major, minor, release);
    CHECK(!strcmp(ucp_get_version_string(), text));
}

/* A binary built against 1.13 asks for that version, and leaves the later fields unallocated. */
CASE(older_caller)
{
    ucp_params_t *params = zeroed(offsetof(ucp_params_t, request_size));
    ucp_context_h context;
    memcpy(params, (uint64_t[]){UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG}, 2 * sizeof(uint64_t));
    CHECK_OK(ucp_init_version(1, 13, params, NULL, &context));
    ucp_cleanup(context);
    free(params);
}

CASE(names_and_attributes)
{
    ucp_params_t params = {.field_mask =
                               UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_NAME |
                               UCP_PARAM_FIELD_TAG_SENDER_MASK | UCP_PARAM_FIELD_ESTIMATED_NUM_EPS |
                               UCP_PARAM_FIELD_ESTIMATED_NUM_PPN | UCP_PARAM_FIELD_NODE_LOCAL_ID,
                           .features = ALL_FEATURES,
                           .name = "a name that is longer than the field that reports it",
                           .tag_sender_mask = 0xffff00,
                           .estimated_num_eps = 100,
                           .estimated_num_ppn = 4};
    ucp_worker_params_t worker_params = {.field_mask = UCP_WORKER_PARAM_FIELD_NAME |
                                                       UCP_WORKER_PARAM_FIELD_CPU_MASK,
                                         .name = "mine"};
    UCS_CPU_SET(0, &worker_params.cpu_mask);
    struct node node = node_open_with(&params, &worker_params);

    ucp_context_attr_t context = {.field_mask = UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_MEMORY_TYPES |
                                                UCP_ATTR_FIELD_THREAD_MODE};
    CHECK_OK(ucp_context_query(node.context, &context));
    CHECK_EQ(strlen(context.name), UCP_ENTITY_NAME_MAX - 1);
    CHECK(!strncmp(context.name, params.name, UCP_ENTITY_NAME_MAX - 1));
    CHECK(context.memory_types & UCS_BIT(UCS_MEMORY_TYPE_HOST));
    CHECK_EQ(context.thread_mode, UCS_THREAD_MODE_SINGLE);

    ucp_worker_attr_t worker = {.field_mask = UCP_WORKER_ATTR_FIELD_NAME |
                                              UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING};
    CHECK_OK(ucp_worker_query(node.worker, &worker));
    CHECK(!strcmp(worker.name, "mine"));
    CHECK(worker.max_debug_string > 0);

    void *address = worker_address(node.worker, NULL);
    ucp_ep_params_t ep_params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                               UCP_EP_PARAM_FIELD_NAME |
                                               UCP_EP_PARAM_FIELD_USER_DATA,
                                 .address = address,
                                 .name = "to myself",
                                 .user_data = &node};
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_NAME | UCP_EP_ATTR_FIELD_USER_DATA};
    ucp_ep_h ep;
    CHECK_OK(ucp_ep_create(node.worker, &ep_params, &ep));
    CHECK_OK(ucp_ep_query(ep, &attr));
    CHECK(attr.user_data == &node);
    /* Release builds of stock UCX do not keep an endpoint's name. */
    CHECK(is_rucx() ? !strcmp(attr.name, "to myself") : attr.name[0]);
    attr.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
    CHECK_STATUS(ucp_ep_query(ep, &attr), UCS_ERR_NOT_CONNECTED);
    node_close(&node);
    free(address);
}

/* With an empty mask, a query writes nothing. */
#define CHECK_LEAVES_ALONE(type, call)                                                             \
    do {                                                                                           \
        type attr;                                                                                 \
        pattern_fill(&attr, sizeof(attr), 1);                                                      \
        attr.field_mask = 0;                                                                       \
        CHECK_OK(call);                                                                            \
        CHECK_PATTERN_AT((char *)&attr + 8, sizeof(attr) - 8, 1, 8);                               \
    } while (0)

CASE(unmasked_fields_are_not_written, self)
{
    pair_open(ALL_FEATURES);
    struct region region = region_map(origin->context, NULL, 8);
    CHECK_LEAVES_ALONE(ucp_lib_attr_t, ucp_lib_query(&attr));
    CHECK_LEAVES_ALONE(ucp_context_attr_t, ucp_context_query(origin->context, &attr));
    CHECK_LEAVES_ALONE(ucp_worker_attr_t, ucp_worker_query(origin->worker, &attr));
    CHECK_LEAVES_ALONE(ucp_ep_attr_t, ucp_ep_query(origin->ep, &attr));
    CHECK_LEAVES_ALONE(ucp_mem_attr_t, ucp_mem_query(region.memh, &attr));
    CHECK_LEAVES_ALONE(ucp_datatype_attr_t, ucp_dt_query(ucp_dt_make_contig(1), &attr));
    region_unmap(&region);
    pair_close();
}

static uint64_t uid_of(void *address)
{
    ucp_worker_address_attr_t attr = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID};
    CHECK_OK(ucp_worker_address_query(address, &attr));
    return attr.worker_uid;
}

/* MPICH passes addresses in padded slots of 4,096 bytes, at any alignment. */
CASE(addresses)
{
    struct node a = node_open(UCP_FEATURE_TAG), b = node_open(UCP_FEATURE_TAG);
    void *own = worker_address(a.worker, NULL), *full = worker_address(b.worker, NULL);
    CHECK(uid_of(own) != uid_of(full));
    for (uint32_t flags = 0; flags <= UCP_WORKER_ADDRESS_FLAG_NET_ONLY; flags++) {
        ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS |
                                                UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
                                  .address_flags = flags};
        char *slot = pattern_new(1 + 4096, 1);
        CHECK_OK(ucp_worker_query(b.worker, &attr));
        CHECK(attr.address_length <= 4096);
        memcpy(slot + 1, attr.address, attr.address_length);
        ucp_worker_release_address(b.worker, attr.address);
        CHECK_EQ(uid_of(slot + 1), uid_of(full));
        ucp_ep_h ep = ep_open(a.worker, slot + 1, NULL);
        free(slot);
        send_pattern(ep, 100, 1);
        recv_pattern(b.worker, 100, 1);
        CHECK(!flags || ep_uses(ep, "tcp"));
        CHECK_OK(ep_close(ep, 0));
    }
    node_close(&a);
    node_close(&b);
    free(own);
    free(full);
}

CASE(endpoint_transports, shm, tcp, self)
{
    pair_open(UCP_FEATURE_TAG);
    pair_warm_up();
    ucp_ep_h ep = (origin ?: target)->ep;
    const char *expected = link_is("shm") ? (is_rucx() ? "posix" : "sysv") : option("link", "");
    CHECK(ep_uses(ep, expected));
    check_mentions(PRINTED(ucp_ep_print_info(ep, stream)), expected);

    /* A caller whose entry has only the first field, and room for one entry. */
    const char *names[2] = {NULL, NULL};
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS,
                          .transports = {(ucp_transport_entry_t *)names, 1, sizeof(names[0])}};
    CHECK_OK(ucp_ep_query(ep, &attr));
    CHECK(attr.transports.num_entries == 1 && names[0] && !names[1]);
    pair_close();
}

static void check_system_v(void)
{
    setenv("UCX_TLS", link_is("shm") ? "sysv" : "sysv,tcp", 1);
    pair_open(UCP_FEATURE_TAG);
    pair_warm_up();
    CHECK(ep_uses((origin ?: target)->ep, "sysv"));
    pair_close();
}

CASE(system_v_alone, shm)
{
    check_system_v();
}

CASE(system_v_for_a_local_client, client, rucx_only)
{
    check_system_v();
}

static double estimate(size_t size)
{
    ucp_ep_evaluate_perf_param_t param = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, size};
    ucp_ep_evaluate_perf_attr_t attr = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME};
    CHECK_OK(ucp_ep_evaluate_perf((origin ?: target)->ep, &param, &attr));
    return attr.estimated_time;
}

CASE(evaluate_perf, shm, tcp)
{
    pair_open(UCP_FEATURE_TAG);
    pair_warm_up();
    CHECK(estimate(8) > 1e-9 && estimate(8) < 1e-3);
    CHECK(estimate(64 * MIB) > 1e-4 && estimate(64 * MIB) < 100);
    pair_close();
}

/* Open MPI decides whether to use UCX from these lines. */
CASE(context_info_as_open_mpi_reads_it)
{
    struct node node = node_open(UCP_FEATURE_TAG);
    char *text = PRINTED(ucp_context_print_info(node.context, stream)), *rest = text, *line;
    char found[1024] = "", transport[64], device[64];
    while ((line = strsep(&rest, "\n"))) {
        if (sscanf(line, "# resource %*d : md %*d dev %*d flags -- %63[^/ \n\r]/%63[^/ \n\r]",
                   transport, device) == 2) {
            CHECK(strlen(line) < 127);
            size_t used = strlen(found);
            snprintf(found + used, sizeof(found) - used, " %s/%s", transport, device);
        }
    }
    static const char *const wanted[] = {" self/memory", " posix/memory", " cma/memory", " tcp/lo"};
    for (size_t i = 0; i < COUNT_OF(wanted); i++) {
        check_mentions(strdup(found), wanted[i]);
    }
    free(text);
    node_close(&node);
}

CASE(worker_and_memory_info)
{
    struct node node = node_open(ALL_FEATURES);
    check_mentions(PRINTED(ucp_worker_print_info(node.worker, stream)), "worker");
    check_mentions(PRINTED(ucp_mem_print_info("1m", node.context, stream)), "alloc");
    node_close(&node);
}

CASE(datatype_sizes)
{
    ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE, .count = 9};
    CHECK_OK(ucp_dt_query(ucp_dt_make_contig(12), &attr));
    CHECK_EQ(attr.packed_size, 12);
    attr.field_mask |= UCP_DATATYPE_ATTR_FIELD_BUFFER | UCP_DATATYPE_ATTR_FIELD_COUNT;
    FOR_EACH_LAYOUT (layout) {
        struct buffer *buffer = buffer_new(layout, 1000);
        attr.buffer = buffer->pointer;
        attr.count = buffer->count;
        CHECK_OK(ucp_dt_query(buffer->datatype, &attr));
        CHECK_EQ(attr.packed_size, 1000);
        buffer_free(buffer);
    }
}
