/* test_ucx_peers.py runs this with the origin on stock UCX and the target on rucx. */
#include "pair.h"

/* The target maps the first half of its memory, and the origin puts a word at the option `offset`.
 * UCX's keys name no range, so the origin uses one of its own. */
CASE(put_is_refused, scripted)
{
    static uint8_t memory[8192], zeroes[8192];
    pair_open(UCP_FEATURE_RMA);
    struct region region = region_map((origin ? origin : target)->context, memory, 4096);
    uint64_t address = (uintptr_t)memory, word = -1;
    if (origin) {
        struct remote_region remote = region_unpack(origin->ep, &region);
        peer_recv(other, &address, sizeof(address));
        address += atoi(option("offset", "0"));
        ucs_status_ptr_t put = ucp_put_nbx(origin->ep, &word, sizeof(word), address, remote.rkey,
                                           &(ucp_request_param_t){0});
        if (UCS_PTR_IS_PTR(put)) ucp_request_free(put);
        WAIT_UNTIL(origin->failure.calls);
        ucp_rkey_destroy(remote.rkey);
    } else {
        peer_send(other, &address, sizeof(address));
        WAIT_UNTIL(target->failure.calls);
        CHECK(!memcmp(memory, zeroes, sizeof(memory)));
    }
    region_unmap(&region);
    pair_close();
}
