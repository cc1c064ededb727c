/* A strict double of libxpmem and its module.
 *
 * Only the kernel can share private pages, so the double puts malloc's heap in a file, and an
 * attachment maps that. All other memory counts as what the module cannot pin: touching it raises
 * SIGBUS, as does touching a dead owner's. An attachment outlasts the removal of its segment.
 * `bytes` counts the pages that were touched. With DOUBLE_REFUSED set, nobody gets a permit. */
#include "ledger.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xpmem.h>

enum { HEAP = 1 << 30, MOST = 1024 };

const char DEVICE[] = "/dev/xpmem";

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t page;
static char *heap;
static int heap_file, childs_file;

static struct permit {
    xpmem_apid_t id;
    xpmem_segid_t segment;
} permits[MOST];

static struct attachment {
    xpmem_apid_t permit;
    int owner;
    char *base;
    size_t size;
} attachments[MOST];

/* The owners whose memory is still there, each with a thread that waits for its end. */
static struct owner {
    _Atomic int pid;
    int pidfd, file;
} owners[MOST];

static int file_of(size_t size)
{
    int file = memfd_create("xpmem", MFD_CLOEXEC);
    DEMAND(file >= 0 && !ftruncate(file, size), "no file");
    return file;
}

static void map_at(void *address, size_t size, int file, off_t offset)
{
    DEMAND(mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, offset) ==
               address,
           "no mapping");
}

static int threads_awake(void)
{
    int count = 0;
    glob_t threads;
    DEMAND(!glob("/proc/self/task/*/stat", 0, NULL, &threads), "no threads");
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char line[64] = "";
        int file = open(threads.gl_pathv[i], O_RDONLY | O_CLOEXEC);
        count += read(file, line, sizeof(line) - 1) > 0 && !strstr(line, ") S ");
        close(file);
    }
    globfree(&threads);
    return count;
}

/* This runs before fork locks the heap, so other threads must have come to rest. */
static void copy_heap_for_child(void)
{
    while (threads_awake() > 1) {
        usleep(1000);
    }
    childs_file = file_of(HEAP);
    for (off_t at = 0; (at = lseek(heap_file, at, SEEK_DATA)) >= 0;) {
        size_t length = lseek(heap_file, at, SEEK_HOLE) - at;
        lseek(childs_file, at, SEEK_SET);
        DEMAND(sendfile(childs_file, heap_file, &at, length) > 0, "no copy of the heap");
    }
}

static void in_parent(void)
{
    close(childs_file);
}

static void in_child(void)
{
    close(heap_file);
    map_at(heap, HEAP, heap_file = childs_file, 0);
    memset(owners, 0, sizeof(owners));
    memset(permits, 0, sizeof(permits));
    memset(attachments, 0, sizeof(attachments));
}

/* Has glibc take all it will need at once, and swaps the untouched pages for the file's. */
__attribute__((constructor)) static void share_heap(void)
{
    page = getpagesize();
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_TRIM_THRESHOLD, -1);
    mallopt(M_TOP_PAD, HEAP + (1 << 20));
    char *volatile filler = malloc(1 << 20);
    heap = (char *)roundup((uintptr_t)filler + (1 << 20), page);
    DEMAND(heap + HEAP <= (char *)sbrk(0), "the heap did not grow");
    heap -= page;
    heap_file = file_of(HEAP);
    DEMAND(write(heap_file, heap, 2 * page) > 0, "no copy of the heap");
    map_at(heap, HEAP, heap_file, 0);
    pthread_atfork(copy_heap_for_child, in_parent, in_child);
}

int xpmem_version(void)
{
    return 0x27004;
}

xpmem_segid_t xpmem_make(void *address, size_t size, int permit_type, void *mode)
{
    uint64_t base = (uintptr_t)address;
    DEMAND(permit_type == XPMEM_PERMIT_MODE && (uintptr_t)mode == 0600, "not for the user alone");
    size = size == XPMEM_MAXADDR_SIZE ? (1ul << 48) - base : size;
    DEMAND(size && base % page == 0 && size % page == 0, "a segment is not whole pages");
    struct entry segment = {base, size, .heap = (uintptr_t)heap, .heap_file = heap_file};
    return ledger_add(segment, false);
}

int xpmem_remove(xpmem_segid_t segment)
{
    ledger_remove(segment);
    return 0;
}

static void count_touched(const struct attachment *one)
{
    int map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    uint64_t words[512], pages = one->size / page, first = (uintptr_t)one->base / page;
    for (uint64_t done = 0; done < pages; done += 512) {
        ssize_t length = pread(map, words, MIN(512, pages - done) * 8, (first + done) * 8);
        for (ssize_t i = 0; i < length / 8; i++) {
            counts.bytes += (words[i] >> 63) * page;
        }
    }
    close(map);
}

/* Takes a dead owner's memory away. */
static void *mourn(void *argument)
{
    struct owner *owner = argument;
    while (poll(&(struct pollfd){.fd = owner->pidfd, .events = POLLIN}, 1, -1) < 1) {
    }
    pthread_mutex_lock(&lock);
    for (struct attachment *one = attachments; one < attachments + MOST; one++) {
        if (one->owner == owner->pid) {
            count_touched(one);
        }
    }
    DEMAND(!ftruncate(owner->file, 0), "the heap outlives its owner");
    pthread_mutex_unlock(&lock);
    close(owner->file);
    close(owner->pidfd);
    owner->pid = 0;
    return NULL;
}

/* The module takes it away before the owner's parent learns of the death. */
pid_t waitpid(pid_t pid, int *status, int options)
{
    pid_t ended = wait4(pid, status, options, NULL);
    for (struct owner *owner = owners; owner < owners + MOST; owner++) {
        while (ended > 0 && !(options & (WUNTRACED | WCONTINUED)) && owner->pid == ended) {
            usleep(1000);
        }
    }
    return ended;
}

static struct permit *permit_of(xpmem_apid_t id)
{
    for (struct permit *permit = permits; permit < permits + MOST; permit++) {
        if (permit->id == id) {
            return permit;
        }
    }
    MISUSE("%s", id ? "the permit is released, or another process's" : "too many permits");
}

xpmem_apid_t xpmem_get(xpmem_segid_t segment, int flags, int permit_type, void *value)
{
    static _Atomic xpmem_apid_t last_number;
    struct entry entry;
    pthread_t thread;
    DEMAND(flags == XPMEM_RDWR, "the module attaches only with the right to write");
    DEMAND(permit_type == XPMEM_PERMIT_MODE && !value, "a bad permit");
    if (getenv("DOUBLE_REFUSED")) {
        return refuse(EACCES);
    }
    int pidfd = syscall(SYS_pidfd_open, owner_of(segment), 0), file;
    if (!ledger_find(segment, &entry) || (file = reopen(owner_of(segment), entry.heap_file)) < 0) {
        close(pidfd);
        return refuse(ENOENT);
    }
    struct owner *owner = owners;
    while (!__sync_bool_compare_and_swap((int *)&owner->pid, 0, owner_of(segment))) {
        DEMAND(++owner < owners + MOST, "too many permits");
    }
    owner->pidfd = pidfd;
    owner->file = file;
    DEMAND(!pthread_create(&thread, NULL, mourn, owner), "no thread");
    pthread_detach(thread);
    xpmem_apid_t id = ++last_number << 32 | getpid();
    pthread_mutex_lock(&lock);
    *permit_of(0) = (struct permit){id, segment};
    pthread_mutex_unlock(&lock);
    return id;
}

static struct attachment *attachment_at(void *base)
{
    for (struct attachment *one = attachments; one < attachments + MOST; one++) {
        if (one->base == base) {
            return one;
        }
    }
    MISUSE("%s", base ? "nothing is attached there" : "too many attachments");
}

static void *attach(struct xpmem_addr from, size_t size)
{
    xpmem_segid_t segment = permit_of(from.apid)->segment;
    struct entry entry;
    int file;
    if (!ledger_find(segment, &entry) || (file = reopen(owner_of(segment), entry.heap_file)) < 0) {
        return (void *)(intptr_t)refuse(ENOENT);
    }
    if (from.offset < 0 || from.offset > entry.size || size > entry.size - from.offset) {
        close(file);
        return (void *)(intptr_t)refuse(EINVAL);
    }
    /* All that lies beyond a file's end raises SIGBUS. */
    char *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, HEAP);
    DEMAND(base != MAP_FAILED, "no mapping");
    uint64_t start = entry.base + from.offset;
    uint64_t first = MAX(start, entry.heap), end = MIN(start + size, entry.heap + HEAP);
    if (first < end) {
        map_at(base + (first - start), end - first, file, first - entry.heap);
    }
    close(file);
    madvise(base, size, MADV_DONTFORK);
    struct attachment *place = attachment_at(NULL);
    *place = (struct attachment){from.apid, owner_of(segment), base, size};
    counts.attached++;
    counts.most_attached = MAX(counts.most_attached, place - attachments + 1);
    return base;
}

void *xpmem_attach(struct xpmem_addr from, size_t size, void *address)
{
    DEMAND(from.apid > 0 && !address, "no permit, or an address that replaces what is there");
    DEMAND(size && from.offset % page == 0, "an attachment is empty, or starts within a page");
    pthread_mutex_lock(&lock);
    void *base = attach(from, roundup(size, page));
    pthread_mutex_unlock(&lock);
    return base;
}

static void detach(struct attachment *one)
{
    count_touched(one);
    munmap(one->base, one->size);
    *one = (struct attachment){0};
}

int xpmem_detach(void *base)
{
    DEMAND(base, "no address");
    pthread_mutex_lock(&lock);
    detach(attachment_at(base));
    pthread_mutex_unlock(&lock);
    return 0;
}

int xpmem_release(xpmem_apid_t id)
{
    DEMAND(id > 0, "no permit");
    pthread_mutex_lock(&lock);
    *permit_of(id) = (struct permit){0};
    for (struct attachment *one = attachments; one < attachments + MOST; one++) {
        if (one->permit == id) {
            detach(one);
        }
    }
    pthread_mutex_unlock(&lock);
    return 0;
}
