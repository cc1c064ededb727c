#include "gpu.h"

#include <dlfcn.h>
#include <stdlib.h>

const char *const memory_names[] = {"host", "device", "managed", "pool", "pinned"};
const struct vendor *gpu;
int gpu_count;
struct double_control *control;

static void *library;

void gpu_load(void)
{
    gpu = strcmp(option("gpu", "cuda"), "rocm") ? &cuda_vendor : &hip_vendor;
    library = dlopen(option("runtime", gpu->library), RTLD_NOW);
    CHECKF(library, "%s", dlerror());
    control = dlsym(library, "double_control");
}

void gpu_start(void)
{
    gpu_load();
    gpu_count = gpu->start();
    CHECKF(gpu_count > 0, "%s finds no GPU", gpu->library);
    gpu->use(0);
}

void require_double(void)
{
    gpu_load();
    if (!control) {
        skip("it needs the test double");
    }
}

void *gpu_function(const char *name)
{
    void *function = dlsym(library, name);
    CHECKF(function, "%s", dlerror());
    return function;
}

struct block block_new(enum memory kind, size_t length)
{
    struct block block = {kind, kind == HOST ? malloc(length) : gpu->allocate(kind, length), length};
    CHECK(block.bytes);
    return block;
}

void block_free(struct block *block)
{
    block->kind == HOST ? free(block->bytes) : gpu->release(block->kind, block->bytes);
    block->bytes = NULL;
}

static bool is_host(const struct block *block)
{
    return block->kind == HOST || block->kind == PINNED;
}

void block_write(const struct block *block, size_t offset, const void *bytes, size_t length)
{
    char *to = block->bytes + offset;
    is_host(block) ? (void)memcpy(to, bytes, length) : gpu->copy(to, bytes, length);
}

void block_read(const struct block *block, size_t offset, void *bytes, size_t length)
{
    const char *from = block->bytes + offset;
    is_host(block) ? (void)memcpy(bytes, from, length) : gpu->copy(bytes, from, length);
}

void block_fill(const struct block *block, size_t offset, int value, size_t length)
{
    char *to = block->bytes + offset;
    is_host(block) ? (void)memset(to, value, length) : gpu->fill(to, value, length);
}

void block_check(const struct block *block, size_t offset, const void *expected, size_t length)
{
    static __thread char part[256 << 10];
    for (size_t done = 0, now; done < length; done += now) {
        now = length - done < sizeof(part) ? length - done : sizeof(part);
        block_read(block, offset + done, part, now);
        CHECKF(!memcmp(part, (const char *)expected + done, now),
               "%s memory is wrong in the %zu bytes at %zu", memory_names[block->kind], now,
               offset + done);
    }
}

struct block block_of_pattern(enum memory kind, size_t length, uint64_t seed)
{
    struct block block = block_new(kind, length);
    void *pattern = pattern_new(length, seed);
    block_write(&block, 0, pattern, length);
    free(pattern);
    return block;
}

void block_check_pattern(const struct block *block, size_t length, uint64_t seed)
{
    void *pattern = pattern_new(length, seed);
    block_check(block, 0, pattern, length);
    free(pattern);
}

struct duo duo_open(struct ep_failure *failure)
{
    struct duo duo = {.peer = peer_fork()};
    duo.is_first = !duo.peer.is_parent;
    gpu_start();
    duo.node = node_open(ALL_FEATURES);
    duo.ep = ep_open_to_peer(duo.node.worker, &duo.peer, failure);
    char byte = 0;
    CHECK_OK(duo_tag(&duo, &byte, 1, BYTES));
    peer_barrier(&duo.peer);
    return duo;
}

void duo_close(struct duo *duo)
{
    peer_barrier(&duo->peer);
    if (duo->ep) {
        ep_close(duo->ep, 0);
    }
    peer_barrier(&duo->peer);
    node_close(&duo->node);
    if (control) {
        const unsigned *pending = control->counts.pending;
        /* A fault may have hit the closing of a handle. */
        CHECK(control->counts.open_now <= control->counts.faults);
        CHECK_EQ(pending[TO_HOST] + pending[TO_DEVICE] + pending[BETWEEN_DEVICES], 0);
    }
    if (!duo->is_first) {
        peer_exit();
    }
}

bool has_ipc(void)
{
    const char *transports = getenv("UCX_TLS");
    return !transports || (strstr(transports, "sm") && !strstr(transports, "_copy"));
}

ucs_status_t duo_tag(struct duo *duo, void *buffer, size_t count, ucp_datatype_t datatype)
{
    struct op op;
    op_start(&op, duo->is_first ? ucp_tag_send_nbx(duo->ep, buffer, count, 1,
                                                   with_datatype(op_send(&op), datatype))
                                : ucp_tag_recv_nbx(duo->node.worker, buffer, count, 1, UINT64_MAX,
                                                   with_datatype(op_tag_recv(&op), datatype)));
    return OP_WAIT(&op);
}
