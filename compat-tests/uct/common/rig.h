/* Interfaces of the transport under test, which the options link=NAME and device=NAME choose.
 * Cases use only what an interface says that it can do. */
#pragma once

#include "support.h"

#include <sys/param.h>
#include <uct/api/uct.h>

enum { AM_ID = 7, MAX_PACKED = 1024 };

struct side {
    uct_component_h component;
    uct_md_h md;
    uct_md_attr_t md_attr;
    uct_worker_h worker;
    uct_iface_h iface;
    uct_iface_attr_t attr;
    uct_ep_h ep;
};

struct address {
    char device[MAX_PACKED], iface[MAX_PACKED];
};

/* Memory that a peer can access. */
struct area {
    uct_allocated_memory_t memory;
    char packed[MAX_PACKED];
    uct_rkey_bundle_t key;
};

/* With `self` they are one. */
extern struct side *origin, *target;

/* Progresses every worker until none finds work. */
void drive(void);
#define DRIVE_UNTIL(condition) WAIT_IDLE_UNTIL((condition) || (drive(), false))

/* The result of an operation, tried again for as long as there is no room. */
#define RETRY(operation)                                                                           \
    ({                                                                                             \
        ssize_t result_;                                                                           \
        DRIVE_UNTIL((result_ = (operation)) != UCS_ERR_NO_RESOURCE);                               \
        result_;                                                                                   \
    })

struct completion {
    uct_completion_t base;
    int calls;
};

/* Starts an operation that is given `COMP`, and returns its final status. */
#define COMPLETE(operation)                                                                        \
    ({                                                                                             \
        struct completion completion_ = completion_for(1);                                         \
        uct_completion_t *COMP = &completion_.base;                                                \
        completion_wait(&completion_, RETRY(operation));                                           \
    })

struct completion completion_for(int count);
ucs_status_t completion_wait(struct completion *completion, ucs_status_t started);

uct_worker_h engine_open(void);
void engine_close(uct_worker_h worker);
/* Fills in the component, the memory domain and its attributes. */
void domain_open(struct side *side);
uct_iface_params_t device_params(void);
ucs_status_t iface_try_open(struct side *side, const uct_iface_params_t *params);
/* `params` may be NULL, and need not name the device. */
void side_open(struct side *side, const uct_iface_params_t *params);
void side_close(struct side *side);
struct address side_address(struct side *side);
uct_ep_h side_connect(struct side *side, const struct address *address);

/* Opens the origin and the target in this process, with an endpoint from one to the other. */
void rig_open(const uct_iface_params_t *params);
void rig_close(void);

bool has(uint64_t flags);
/* Unless the origin has one of the flags, fails the case on rucx and skips it on UCX. */
void need_any(uint64_t flags);
void flush(struct side *side);

void area_allocate(struct area *area, struct side *owner, size_t length, unsigned rights);
void area_unpack(struct area *area, struct side *user);
/* Both, for the target and the origin, with all rights. */
void area_open(struct area *area, size_t length);
void area_close(struct area *area);
#define AREA_AT(area, offset)                                                                  \
    (uintptr_t)(area).memory.address + (offset), (area).key.rkey

struct bytes {
    void *data;
    size_t length;
};

/* A pack callback whose argument is a `struct bytes`, and an unpack callback for a buffer. */
size_t pack_bytes(void *destination, void *bytes);
void unpack_bytes(void *buffer, const void *data, size_t length);

/* Describes local memory in `count` pieces. No domain under test needs it registered. */
void iov_split(uct_iov_t *iov, size_t count, void *data, size_t length);

/* Sizes from `least` to `most`: both ends, and many between. */
#define FOR_EACH_SIZE(size, least, most)                                                           \
    for (size_t size = (least), last_ = (most); size <= last_ && (note("%zu bytes", size), 1);     \
         size = size == last_ ? size + 1 : MIN(last_, size * 3 / 2 + 1))
