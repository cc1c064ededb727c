/* Bad input gets an error status and, from rucx, one line on stderr. Release builds of stock UCX
 * skip most such checks and crash, so those cases run on rucx only. */
#include "common.h"

#include <sys/mman.h>

static int real_stderr, captured;

static void capture_stderr(void)
{
    CHECK_SYS(real_stderr = dup(STDERR_FILENO));
    CHECK_SYS(captured = memfd_create("stderr", 0));
    CHECK_SYS(dup2(captured, STDERR_FILENO));
}

static void check_refusal(int line, const char *call, ucs_status_t status, ucs_status_t expected,
                          const char *word)
{
    char text[2048] = "";
    CHECK_SYS(dup2(real_stderr, STDERR_FILENO));
    CHECK_SYS(pread(captured, text, sizeof(text) - 1, 0));
    close(real_stderr);
    close(captured);
    if (status != expected) {
        fail_at(__FILE__, line, "%s gave \"%s\", expected \"%s\"; it printed: %s", call,
                ucs_status_string(status), ucs_status_string(expected), text);
    }
    const char *newline = strchr(text, '\n');
    if (is_rucx() && (!newline || newline[1] || !strcasestr(text, word))) {
        fail_at(__FILE__, line, "%s should print one line with \"%s\", not: %s", call, word, text);
    }
}

/* `word` is what the line must say of the cause. */
#define REFUSED(call, expected, word)                                                              \
    (capture_stderr(), check_refusal(__LINE__, #call, call, expected, word))
#define INVALID(call, word) REFUSED(call, UCS_ERR_INVALID_PARAM, word)

CASE(context)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context;
    ucp_config_t *config;
    setenv("UCX_RNDV_THRESH", "plenty", 1);
    INVALID(ucp_config_read(NULL, NULL, &config), "RNDV_THRESH");
    INVALID(ucp_init(&params, NULL, &context), "plenty");
}

CASE(context_and_worker_parameters, rucx_only)
{
    ucp_context_h context;
    ucp_worker_h worker;
    INVALID(ucp_init(&(ucp_params_t){0}, NULL, &context), "feature");
    INVALID(ucp_init(NULL, NULL, &context), "");
    struct node node = node_open(UCP_FEATURE_AM);
    ucp_worker_params_t params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = 17, .am_alignment = 24};
    INVALID(ucp_worker_create(node.context, &params, &worker), "thread");
    params.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT;
    INVALID(ucp_worker_create(node.context, &params, &worker), "align");
    node_close(&node);
}

static void ignore_request(ucp_conn_request_h request, void *arg) {}

CASE(endpoint_and_listener)
{
    struct node node = node_open(UCP_FEATURE_TAG);
    struct sockaddr_storage address = loopback(AF_INET, 0);
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                    .sockaddr = sock_addr(&address),
                                    .conn_handler.cb = ignore_request};
    ucp_listener_h listener;
    ucp_ep_h ep;
    INVALID(ucp_ep_create(node.worker, &(ucp_ep_params_t){0}, &ep), "addr");
    INVALID(ucp_listener_create(node.worker, &params, &listener), "addr");
    params.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR;
    INVALID(ucp_listener_create(node.worker, &params, &listener), "handler");
    node_close(&node);
}

static ucs_status_t try_map(ucp_context_h context, void *address, unsigned flags, uint64_t without)
{
    ucp_mem_map_params_t params = {.field_mask = ~without & (UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                             UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                             UCP_MEM_MAP_PARAM_FIELD_FLAGS),
                                   .address = address,
                                   .length = 4096,
                                   .flags = flags};
    ucp_mem_h memh;
    return ucp_mem_map(context, &params, &memh);
}

CASE(mapping)
{
    struct node node = node_open(UCP_FEATURE_RMA);
    ucp_context_h context = node.context;
    char *page = aligned_alloc(4096, 8192);
    INVALID(try_map(context, page, 0, UCP_MEM_MAP_PARAM_FIELD_LENGTH), "length");
    INVALID(try_map(context, NULL, 0, 0), "addr");
    INVALID(try_map(context, NULL, UCP_MEM_MAP_FIXED, 0), "");
    if (is_rucx()) { /* stock UCX reports a lack of memory */
        INVALID(try_map(context, NULL, UCP_MEM_MAP_FIXED | UCP_MEM_MAP_ALLOCATE, 0), "fixed");
    }
    INVALID(try_map(context, page, UCP_MEM_MAP_FIXED, 0), "fixed");
    INVALID(try_map(context, page + 1, UCP_MEM_MAP_FIXED | UCP_MEM_MAP_ALLOCATE, 0), "fixed");
    INVALID(try_map(context, page, UCP_MEM_MAP_LOCK | UCP_MEM_MAP_NONBLOCK, 0), "lock");

    struct region region = region_map(context, page, 4096);
    ucp_mem_advise_params_t advice = {UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS |
                                          UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                                          UCP_MEM_ADVISE_PARAM_FIELD_ADVICE,
                                      page, 8192, UCP_MADV_WILLNEED};
    INVALID(ucp_mem_advise(context, region.memh, &advice), "");
    region_unmap(&region);
    node_close(&node);
    free(page);
}

static ucs_status_t ignore_message(void *arg, const void *header, size_t header_length, void *data,
                                   size_t length, const ucp_am_recv_param_t *param)
{
    return UCS_OK;
}

CASE(feature_not_requested, self, rucx_only)
{
    pair_open(UCP_FEATURE_RMA);
    size_t length;
    int fd;
    INVALID(WAIT(ucp_tag_send_nbx(origin->ep, "", 1, 1, NO_PARAM)), "tag");
    INVALID(WAIT(ucp_tag_recv_nbx(origin->worker, &fd, 1, 1, 1, NO_PARAM)), "tag");
    INVALID(WAIT(ucp_am_send_nbx(origin->ep, 1, NULL, 0, "", 1, NO_PARAM)), "am");
    INVALID(WAIT(ucp_stream_recv_nbx(origin->ep, &fd, 1, &length, NO_PARAM)), "stream");
    INVALID(ucp_worker_get_efd(origin->worker, &fd), "wakeup");
    pair_close();
}

CASE(messages, self, rucx_only)
{
    pair_open(ALL_FEATURES);
    ucp_ep_h ep = origin->ep;
    ucp_request_param_t param = {0};
    char byte, *header = zeroed(16 * MIB);
    with_datatype(&param, UCP_DATATYPE_STRIDED);
    INVALID(WAIT(ucp_tag_send_nbx(ep, "", 1, 1, &param)), "type");
    INVALID(WAIT(ucp_tag_recv_nbx(origin->worker, &byte, 1, 1, 1, &param)), "type");
    with_datatype(&param, ucp_dt_make_contig(16));
    INVALID(WAIT(ucp_tag_send_nbx(ep, "", SIZE_MAX / 8, 1, &param)), "");
    INVALID(WAIT(ucp_tag_send_nbx(ep, NULL, 8, 1, NO_PARAM)), "null");

    INVALID(WAIT(ucp_am_send_nbx(ep, 1, header, 16 * MIB, NULL, 0, NO_PARAM)), "header");
    INVALID(WAIT(ucp_am_send_nbx(ep, UINT16_MAX + 1, NULL, 0, NULL, 0, NO_PARAM)), "id");
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_CB, .id = UINT16_MAX + 1, .cb = ignore_message};
    INVALID(ucp_worker_set_am_recv_handler(origin->worker, &handler), "id");
    handler.field_mask |= UCP_AM_HANDLER_PARAM_FIELD_ID;
    INVALID(ucp_worker_set_am_recv_handler(origin->worker, &handler), "id");
    pair_warm_up();
    free(header);
    pair_close();
}

static ucs_status_t try_atomic(struct window *window, unsigned opcode, size_t width, size_t count,
                               size_t offset)
{
    uint64_t operand[2] = {1, 1};
    return WAIT(ucp_atomic_op_nbx(origin->ep, opcode, operand, count, window->address + offset,
                                  window->rkey,
                                  with_atomic(&(ucp_request_param_t){0}, width, NULL)));
}

CASE(remote_memory, shm, tcp, rucx_only)
{
    pair_open(ALL_FEATURES);
    pair_warm_up();
    FOR_EACH_MEMORY (memory) {
        struct window window = window_open(memory, 4096);
        char data[16] = "must not arrive", zeros[4096] = {0};
        if (origin) {
            INVALID(try_atomic(&window, UCP_ATOMIC_OP_LAST, 8, 1, 0), "op");
            INVALID(try_atomic(&window, UCP_ATOMIC_OP_ADD, 2, 1, 0), "");
            INVALID(try_atomic(&window, UCP_ATOMIC_OP_ADD, 8, 2, 0), "");
            INVALID(try_atomic(&window, UCP_ATOMIC_OP_ADD, 8, 1, 4), "align");
            INVALID(try_atomic(&window, UCP_ATOMIC_OP_CSWAP, 8, 1, 0), "reply");
            INVALID(WAIT(ucp_put_nbx(origin->ep, data, 16, window.address, NULL, NO_PARAM)), "key");
            CHECK(UCS_PTR_IS_ERR(
                ucp_put_nbx(origin->ep, data, 16, window.address + 4090, window.rkey, NO_PARAM)));
            CHECK(UCS_PTR_IS_ERR(
                ucp_get_nbx(origin->ep, data, 16, window.address - 1, window.rkey, NO_PARAM)));
            CHECK_OK(ep_flush(origin->ep));
        }
        meet();
        CHECK(!target || !memcmp(window.local.base, zeros, sizeof(zeros)));
        window_close(&window);
    }
    pair_close();
}

CASE(noise_as_address_or_key, self, rucx_only)
{
    pair_open(ALL_FEATURES);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = pattern_new(4096, 1)};
    ucp_ep_h ep;
    ucp_rkey_h rkey;
    REFUSED(ucp_ep_create(origin->worker, &params, &ep), UCS_ERR_INVALID_ADDR, "address");
    INVALID(ucp_ep_rkey_unpack(origin->ep, params.address, &rkey), "key");
    free((void *)params.address);
    pair_close();
}

/* test_ucp.py runs this on stock UCX, and then the next case on rucx. */
CASE(save_address, scripted)
{
    struct node node = node_open(UCP_FEATURE_TAG);
    size_t length;
    void *address = worker_address(node.worker, &length);
    FILE *file = fopen(option("file", ""), "wb");
    CHECK(file && fwrite(address, 1, length, file) == length && !fclose(file));
    free(address);
    node_close(&node);
}

CASE(stock_address, scripted)
{
    struct node node = node_open(UCP_FEATURE_TAG);
    char address[4096] = {0};
    FILE *file = fopen(option("file", ""), "rb");
    CHECK(file && fread(address, 1, sizeof(address), file) && !fclose(file));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                              .address = (ucp_address_t *)address};
    ucp_ep_h ep;
    REFUSED(ucp_ep_create(node.worker, &params, &ep), UCS_ERR_INVALID_ADDR, "stock UCX");
    node_close(&node);
}
