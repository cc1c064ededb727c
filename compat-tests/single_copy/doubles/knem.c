/* A strict double of /dev/knem, for the synchronous commands of knem_io.h. It copies by
 * cross-memory attach, and so pins nothing. DOUBLE_ABI and DOUBLE_FORCED_FLAGS set what the driver
 * says of itself, and DOUBLE_REFUSED the number of a command that fails with EPERM. */
#include "ledger.h"

#include <errno.h>
#include <fcntl.h>
#include <knem_io.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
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
    REQUIRE(flags == (O_RDWR | O_CLOEXEC), "the device is opened with other flags");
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
    const struct knem_cmd_param_iovec *buffer = (void *)create->iovec_array;
    REQUIRE(create->iovec_nr == 1 && buffer->len, "the double takes one segment with bytes in it");
    REQUIRE(!create->flags, "a region is open to other users, or for a single use");
    REQUIRE(create->protection && !(create->protection & ~(PROT_READ | PROT_WRITE)), "bad rights");
    uint64_t skew = buffer->base % getpagesize();
    if (msync((void *)(buffer->base - skew), buffer->len + skew, MS_ASYNC)) {
        return refuse(EFAULT);
    }
    create->cookie = ledger_add(
        (struct entry){.base = buffer->base, .size = buffer->len, .rights = create->protection});
    return 0;
}

static int inline_copy(struct knem_cmd_inline_copy *copy)
{
    const struct knem_cmd_param_iovec *buffer = (void *)copy->local_iovec_array;
    struct entry region;
    REQUIRE(copy->local_iovec_nr == 1 && !copy->flags, "the double copies one segment, at once");
    if (!ledger_find(copy->remote_cookie, &region)) {
        return refuse(EINVAL);
    }
    REQUIRE(region.rights & (copy->write ? PROT_WRITE : PROT_READ), "the region forbids the copy");
    /* The driver would stop at the end, and report success. */
    REQUIRE(copy->remote_offset <= region.size && buffer->len <= region.size - copy->remote_offset,
            "the copy passes the region's end");
    struct iovec local = {(void *)buffer->base, buffer->len};
    struct iovec remote = {(void *)(region.base + copy->remote_offset), buffer->len};
    ssize_t copied = (copy->write ? process_vm_writev : process_vm_readv)(
        owner_of(copy->remote_cookie), &local, 1, &remote, 1, 0);
    copy->current_status = copied == buffer->len ? KNEM_STATUS_SUCCESS : KNEM_STATUS_FAILED;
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
    REQUIRE(file == device && opener == getpid(), "this process did not open the descriptor");
    REQUIRE(was_asked || request == KNEM_CMD_GET_INFO, "the ABI was not checked");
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
    misuse(__func__, "an unknown command");
}
