/* A strict double of /dev/knem, for the synchronous commands of knem_io.h. It copies by
 * cross-memory attach, and so pins nothing. Like the driver it reuses cookies at once, and it loses
 * writes to a region whose owner has forked, as if the owner had stored to every page since.
 * DOUBLE_ABI and DOUBLE_FORCED_FLAGS set what the driver says of itself, and DOUBLE_REFUSED the
 * number of a command that fails with EPERM. */
#include "ledger.h"

#include <errno.h>
#include <fcntl.h>
#include <knem_io.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

const char DEVICE[] = KNEM_DEVICE_FILENAME;

static int device = -1, opener;
static bool was_asked;

static unsigned long setting(const char *name, unsigned long fallback)
{
    return getenv(name) ? strtoul(getenv(name), NULL, 0) : fallback;
}

int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    mode_t mode = va_arg(rest, mode_t);
    va_end(rest);
    if (strcmp(path, DEVICE)) {
        return openat(AT_FDCWD, path, flags, mode);
    }
    DEMAND(flags == (O_RDWR | O_CLOEXEC), "the device is opened with other flags");
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    opener = getpid();
    was_asked = false;
    return device = memfd_create("knem", MFD_CLOEXEC);
}

static int get_info(struct knem_cmd_info *info)
{
    *info = (struct knem_cmd_info){.abi = setting("DOUBLE_ABI", KNEM_ABI_VERSION),
                                   .forced_flags = setting("DOUBLE_FORCED_FLAGS", 0)};
    was_asked = true;
    return 0;
}

static int create_region(struct knem_cmd_create_region *create)
{
    DEMAND(create->iovec_nr == 1 || create->iovec_nr == 2, "the double takes one or two segments");
    const struct knem_cmd_param_iovec *head = (void *)create->iovec_array;
    const struct knem_cmd_param_iovec *buffer = head + create->iovec_nr - 1;
    DEMAND(head->len && buffer->len, "a segment is empty");
    DEMAND(!create->flags, "a region is open to other users, or for a single use");
    DEMAND(create->protection && !(create->protection & ~(PROT_READ | PROT_WRITE)), "bad rights");
    uint64_t skew = buffer->base % getpagesize();
    if (msync((void *)(buffer->base - skew), buffer->len + skew, MS_ASYNC)) {
        return refuse(EFAULT);
    }
    struct entry region = {buffer->base, buffer->len, create->protection, .head = head->base,
                           .head_size = head == buffer ? 0 : head->len};
    create->cookie = ledger_add(region, true);
    return 0;
}

static int inline_copy(struct knem_cmd_inline_copy *copy)
{
    const struct knem_cmd_param_iovec *buffer = (void *)copy->local_iovec_array;
    struct entry region;
    DEMAND(copy->local_iovec_nr == 1 && !copy->flags, "the double copies one segment, at once");
    if (!ledger_find(copy->remote_cookie, &region)) {
        return refuse(EINVAL);
    }
    if (!(region.rights & (copy->write ? PROT_WRITE : PROT_READ))) {
        return refuse(EACCES);
    }
    copy->current_status = KNEM_STATUS_SUCCESS;
    if (copy->write && ledger_has_forked(copy->remote_cookie, &region)) {
        return 0;
    }
    /* The driver stops at the region's end, and reports success. */
    uint64_t in_head = MIN(copy->remote_offset, region.head_size);
    uint64_t in_rest = MIN(copy->remote_offset - in_head, region.size);
    struct iovec local = {(void *)buffer->base, buffer->len};
    struct iovec remote[] = {{(void *)(region.head + in_head), region.head_size - in_head},
                             {(void *)(region.base + in_rest), region.size - in_rest}};
    ssize_t copied = (copy->write ? process_vm_writev : process_vm_readv)(
        owner_of(copy->remote_cookie), &local, 1, remote, 2, 0);
    if (copied != MIN(buffer->len, remote[0].iov_len + remote[1].iov_len)) {
        copy->current_status = KNEM_STATUS_FAILED;
    }
    counts.bytes += copied > 0 ? copied : 0;
    return 0;
}

int ioctl(int file, unsigned long request, ...)
{
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (_IOC_TYPE(request) != KNEM_CMD_MAGIC) {
        return syscall(SYS_ioctl, file, request, argument);
    }
    DEMAND(file == device && opener == getpid(), "this process did not open the descriptor");
    DEMAND(was_asked || request == KNEM_CMD_GET_INFO, "the ABI was not checked");
    if (_IOC_NR(request) == setting("DOUBLE_REFUSED", 0)) {
        return refuse(EPERM);
    }
    switch (request) {
    case KNEM_CMD_GET_INFO:
        return get_info(argument);
    case KNEM_CMD_CREATE_REGION:
        return create_region(argument);
    case KNEM_CMD_DESTROY_REGION:
        ledger_remove(*(knem_cookie_t *)argument);
        return 0;
    case KNEM_CMD_INLINE_COPY:
        return inline_copy(argument);
    }
    MISUSE("an unknown command");
}
