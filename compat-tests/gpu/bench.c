/* Bandwidth between two local processes, against the runtime's own copy of the same bytes. */
#include "gpu.h"

#include <stdlib.h>

enum { ROUNDS = 15, WINDOW = 16 };

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values)
{
    qsort(values, ROUNDS, sizeof(values[0]), by_value);
    return values[ROUNDS / 2];
}

/* The seconds that a window of messages or puts takes. */
static double transfer(struct duo *duo, const struct block *block, const struct remote_region *remote)
{
    void *requests[WINDOW] = {0};
    peer_barrier(&duo->peer);
    double start = now();
    for (int i = 0; i < WINDOW; i++) {
        if (duo->is_first && remote) {
            requests[i] = ucp_put_nbx(duo->ep, block->bytes, block->length, remote->base,
                                      remote->rkey, NO_PARAM);
        } else if (duo->is_first) {
            requests[i] = ucp_tag_send_nbx(duo->ep, block->bytes, block->length, 1, NO_PARAM);
        } else if (!remote) {
            requests[i] = ucp_tag_recv_nbx(duo->node.worker, block->bytes, block->length, 1,
                                           UINT64_MAX, NO_PARAM);
        }
    }
    for (int i = 0; i < WINDOW; i++) {
        while (UCS_PTR_IS_PTR(requests[i]) &&
               ucp_request_check_status(requests[i]) == UCS_INPROGRESS) {
            ucp_worker_progress(duo->node.worker);
        }
        CHECK_OK(WAIT(requests[i]));
    }
    CHECK_OK(ep_flush(duo->ep));
    double seconds = now() - start;
    peer_barrier(&duo->peer);
    return seconds;
}

/* False if a real GPU misses the target. */
static bool measure(struct duo *duo, enum memory from, enum memory to, bool puts, double target)
{
    size_t length = option_long("size", 64 * MIB);
    struct block block = block_of_pattern(duo->is_first ? from : to, length, duo->is_first);
    struct block other = block_new(to, length);
    struct region region = region_map(duo->node.context, block.bytes, length);
    region_send(&region, &duo->peer);
    struct remote_region remote = region_recv(duo->ep, &duo->peer);
    double ours[ROUNDS], plain[ROUNDS], ratios[ROUNDS], gigabytes = WINDOW * length * 1e-9;
    for (int round = 0; round < ROUNDS; round++) {
        ours[round] = gigabytes / transfer(duo, &block, puts ? &remote : NULL);
        double start = now();
        for (int i = 0; i < WINDOW && duo->is_first; i++) {
            gpu->copy(other.bytes, block.bytes, length);
        }
        plain[round] = gigabytes / (now() - start);
        ratios[round] = ours[round] / plain[round];
    }
    block_check_pattern(&block, length, 1);
    bool is_met = control || median(ratios) >= target;
    if (duo->is_first) {
        printf("%-4s %-7s -> %-7s %9.1f GB/s, plain copy %9.1f GB/s: %3.0f%%", puts ? "put" : "tag",
               memory_names[from], memory_names[to], median(ours), median(plain),
               100 * median(ratios));
        printf(target > 0 && !control ? " (target %.0f%%%s)\n" : "\n", 100 * target,
               is_met ? "" : ", missed");
    }
    ucp_rkey_destroy(remote.rkey);
    peer_barrier(&duo->peer);
    region_unmap(&region);
    block_free(&other);
    block_free(&block);
    return is_met || !duo->is_first;
}

CASE(bandwidth)
{
    struct duo duo = duo_open(NULL);
    bool is_met = true;
    if (duo.is_first && control) {
        puts("This is the test double, so the figures say nothing of a GPU.");
    }
    for (int puts = 0; puts < 2; puts++) {
        is_met &= measure(&duo, DEVICE, DEVICE, puts, 0.90);
        is_met &= measure(&duo, PINNED, DEVICE, puts, 0.85);
        is_met &= measure(&duo, DEVICE, PINNED, puts, 0);
        is_met &= measure(&duo, POOL, POOL, puts, 0);
    }
    duo_close(&duo);
    CHECKF(is_met, "a target was missed");
}
