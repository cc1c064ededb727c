/* The channels and patterns that use UCP. */
#ifndef UCP_CASES_H
#define UCP_CASES_H

#include "traffic.h"

/* channels.c */
extern const struct channel tag_channel, iov_channel, generic_channel, am_channel, stream_channel;

/* rma.c: rank 0 reaches memory of rank 1, which only progresses. The variant is the memory. */
extern const struct memory allocated_memory, registered_memory;
extern const struct pattern put_latency, put_bandwidth, get_latency, get_bandwidth, fetch_add;

/* matching.c: the size is the length of the queue, and the variant is the receives' mask. */
extern const unsigned long exact_mask, any_source_mask;
extern const struct pattern match_posted, match_unexpected;

/* costs.c */
extern const struct pattern idle_progress, busy_sender;
extern const struct pattern create_time, create_and_pack_time, worker_memory, all_to_all_memory;
extern const struct pattern endpoint_memory, endpoint_descriptors;

#endif
