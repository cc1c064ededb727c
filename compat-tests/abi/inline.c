/* Prints what the headers' macros and inline functions compute, to compare two sets of headers. */

#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

#define SHOW(expression) printf("%s = %lld\n", #expression, (long long)(expression))

static unsigned add(void *amount)
{
    return *(unsigned *)amount;
}

static void release(uct_recv_desc_t *owner, void *data)
{
    SHOW((*(uct_recv_desc_t **)((char *)data - sizeof(void *))) == owner);
}

static void statuses(void)
{
    for (intptr_t value = -102; value <= 3; value++) {
        void *result = (void *)value;
        SHOW(UCS_PTR_IS_ERR(result));
        SHOW(UCS_PTR_IS_PTR(result));
        SHOW(UCS_PTR_STATUS(result));
        SHOW(UCS_PTR_RAW_STATUS(result));
        SHOW(UCS_STATUS_PTR((ucs_status_t)value));
        SHOW(UCS_STATUS_IS_ERR(value));
        SHOW(UCS_IS_LINK_ERROR(value));
        SHOW(UCS_IS_ENDPOINT_ERROR(value));
    }
}

static void cpu_sets(void)
{
    static const int cpus[] = {1024, 1023, 130, 64, 63, 5, 0};
    ucs_cpu_set_t set;

    UCS_CPU_ZERO(&set);
    for (size_t i = 0; i < ucs_static_array_size(cpus); i++) {
        UCS_CPU_SET(cpus[i], &set);
        UCS_CPU_CLR(64, &set);
        SHOW(ucs_cpu_is_set(cpus[i], &set));
        SHOW(ucs_cpu_set_is_empty(&set));
        SHOW(ucs_cpu_set_find_lcs(&set));
        SHOW(set.ucs_bits[0]);
    }
}

static void transports(void)
{
    unsigned amounts[] = {3, 40};
    uct_worker_t worker = {.progress_q.fast_elems = {{add, &amounts[0]}, {add, &amounts[1]}}};
    uct_recv_desc_t owner = {release};
    void *message[2] = {&owner};
    uct_completion_t completion = {.status = UCS_OK};

    SHOW(uct_worker_progress(&worker));
    uct_iface_release_desc(&message[1]);
    uct_completion_update_status(&completion, UCS_ERR_CANCELED);
    uct_completion_update_status(&completion, UCS_ERR_BUSY);
    uct_completion_update_status(&completion, UCS_OK);
    SHOW(completion.status);
    SHOW(ucs_linear_func_apply(ucs_linear_func_make(2, 30), 4));
}

int main(void)
{
    ucs_memory_type_t type;

    statuses();
    cpu_sets();
    transports();
    for (int bits = 0; bits <= 64; bits++) {
        SHOW(UCS_MASK(bits));
        SHOW(ucp_dt_make_contig(bits));
    }
    ucs_memory_type_for_each(type) {
        SHOW(type);
    }
    SHOW(ucp_dt_make_iov());
    SHOW(ucp_dt_make_sgl());
    SHOW(UCP_VERSION(1, 13));
    SHOW(UCT_VERSION(1, 13));
    SHOW(UCS_PTR_BYTE_DIFF(&type, UCS_PTR_BYTE_OFFSET(&type, -3)));
#if UCT_API >= UCT_VERSION(1, 7) && UCP_API_VERSION == UCP_VERSION(1, 22)
    puts("versions work in #if");
#endif
    return 0;
}
