/* The state that all processes share. */
#include "model.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

struct fabric *fabric;
static int bell;

void misuse(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("verbs double: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    abort();
}

static void map_fabric(void)
{
    int file = open("/dev/infiniband/uverbs0", O_RDWR | O_CLOEXEC);
    REQUIRE(file >= 0 && !flock(file, LOCK_EX) && !ftruncate(file, sizeof(*fabric)),
            "no fabric: %m");
    fabric = mmap(NULL, sizeof(*fabric), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(fabric != MAP_FAILED, "no fabric: %m");
    if (!fabric->object_count) {
        pthread_mutexattr_t attributes;
        pthread_mutexattr_init(&attributes);
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        pthread_mutex_init(&fabric->lock, &attributes);
        fabric->object_count = fabric->entry_count = 1;
    }
    flock(file, LOCK_UN);
    close(file);
    bell = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

void fabric_open(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, map_fabric);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
}

int fabric_lock(void)
{
    if (pthread_mutex_lock(&fabric->lock) == EOWNERDEAD) {
        pthread_mutex_consistent(&fabric->lock);
    }
    return 0;
}

void fabric_unlock(int *locked)
{
    pthread_mutex_unlock(&fabric->lock);
}

uint32_t object_new(enum kind kind, struct ibv_context *context, struct ibv_pd *pd)
{
    REQUIRE(fabric->object_count < sizeof(fabric->objects) / sizeof(struct object),
            "too many objects");
    uint32_t index = fabric->object_count++;
    *OBJECT(index) =
        (struct object){.kind = kind, .pid = getpid(), .pd = pd, .lid = lid_of(context)};
    return index;
}

uint32_t entry_new(void)
{
    uint32_t entry = fabric->free_entries ?: fabric->entry_count++;
    REQUIRE(entry < sizeof(fabric->entries) / sizeof(struct entry), "too many queue entries");
    fabric->free_entries = ENTRY(entry)->next;
    *ENTRY(entry) = (struct entry){0};
    return entry;
}

void entry_free(uint32_t entry)
{
    ENTRY(entry)->next = fabric->free_entries;
    fabric->free_entries = entry;
}

void list_push(struct list *list, uint32_t entry)
{
    REQUIRE(list->count < list->capacity, "a queue of %u entries overflows", list->capacity);
    ENTRY(entry)->next = 0;
    *(list->count++ ? &ENTRY(list->last)->next : &list->first) = entry;
    list->last = entry;
}

uint32_t list_pop(struct list *list)
{
    uint32_t entry = list->first;
    if (entry) {
        list->first = ENTRY(entry)->next;
        list->count--;
    }
    return entry;
}

/* A completion channel is a socket in the test's network namespace. */
static struct sockaddr_un channel_address(uint32_t name)
{
    struct sockaddr_un address = {AF_UNIX};
    sprintf(address.sun_path + 1, "verbs-double-%u", name);
    return address;
}

int channel_open(uint32_t *name)
{
    struct sockaddr_un address = channel_address(*name = fabric->object_count++);
    int channel = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    REQUIRE(!bind(channel, (struct sockaddr *)&address, sizeof(address)), "no channel: %m");
    return channel;
}

void complete(uint32_t index, uint32_t entry)
{
    struct object *cq = OBJECT(index);
    list_push(&cq->list, entry);
    if (cq->is_armed) {
        struct sockaddr_un address = channel_address(cq->channel);
        sendto(bell, "", 1, 0, (struct sockaddr *)&address, sizeof(address));
        cq->is_armed = false;
    }
}
