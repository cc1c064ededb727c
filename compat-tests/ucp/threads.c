/* Thread modes, and several workers on one context. */
#include "common.h"

#include <pthread.h>

enum { THREADS = 4, MESSAGES = 150 };
#define MAX_SIZE (256 * KIB)

static ucp_worker_params_t in_mode(ucs_thread_mode_t mode)
{
    return (ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                 .thread_mode = mode};
}

static void open_in_mode(ucs_thread_mode_t mode, uint64_t features)
{
    pair_open_with((struct pair_setup){.context.features = features, .worker = in_mode(mode)});
}

static void run_threads(void *(*body)(void *index))
{
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++) {
        CHECK(!pthread_create(&threads[i], NULL, body, (void *)i));
    }
    for (size_t i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
    }
}

/* Sends and receives a series of messages under one tag. */
static void converse(ucp_worker_h worker, ucp_ep_h ep, ucp_tag_t tag, int messages)
{
    uint64_t rng = tag;
    for (int i = 0; i < messages; i++) {
        size_t size = random_size(&rng, MAX_SIZE);
        struct buffer *out = buffer_of_pattern(i % LAYOUTS, size, rng),
                      *in = buffer_new(CONTIG, size);
        struct op send, recv;
        buffer_send(&send, ep, out, tag);
        buffer_recv(&recv, worker, in, tag, WHOLE_TAG);
        CHECK_OK(OP_WAIT(&recv));
        CHECK_OK(OP_WAIT(&send));
        CHECK_BUFFER(in, size, rng);
        buffer_free(in);
        buffer_free(out);
    }
}

CASE(mode_is_granted)
{
    ucp_lib_attr_t library = {.field_mask = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL};
    CHECK_OK(ucp_lib_query(&library));
    CHECK_EQ(library.max_thread_level, UCS_THREAD_MODE_MULTI);
    struct node node = node_open(UCP_FEATURE_TAG);
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    CHECK_OK(ucp_worker_query(node.worker, &attr));
    CHECK_EQ(attr.thread_mode, UCS_THREAD_MODE_SINGLE);
    for (ucs_thread_mode_t mode = UCS_THREAD_MODE_SINGLE; mode <= UCS_THREAD_MODE_MULTI; mode++) {
        ucp_worker_params_t params = in_mode(mode);
        ucp_worker_h worker = worker_open(node.context, &params);
        CHECK_OK(ucp_worker_query(worker, &attr));
        CHECK_EQ(attr.thread_mode, mode);
        worker_close(worker);
    }
    node_close(&node);
}

static void *converse_with_progress(void *index)
{
    struct side *side = origin ?: target;
    progress_add(side->worker);
    converse(side->worker, side->ep, (uintptr_t)index, MESSAGES);
    return NULL;
}

CASE(serialized_worker_changes_threads, shm, tcp)
{
    open_in_mode(UCS_THREAD_MODE_SERIALIZED, UCP_FEATURE_TAG);
    for (uintptr_t i = 0; i < THREADS; i++) {
        pthread_t thread;
        CHECK(!pthread_create(&thread, NULL, converse_with_progress, (void *)i));
        pthread_join(thread, NULL);
    }
    pair_close();
}

CASE(every_thread_progresses, shm, tcp, self)
{
    open_in_mode(UCS_THREAD_MODE_MULTI, UCP_FEATURE_TAG);
    run_threads(converse_with_progress);
    pair_close();
}

static bool stop;

static void *converse_without_progress(void *index)
{
    struct side *side = origin ?: target;
    converse(side->worker, side->ep, (uintptr_t)index, MESSAGES / 5);
    return NULL;
}

static void *poll_without_pause(void *worker)
{
    while (!__atomic_load_n(&stop, __ATOMIC_RELAXED)) {
        ucp_worker_progress(worker);
    }
    return NULL;
}

static void *poll_with_sleep(void *worker)
{
    while (!__atomic_load_n(&stop, __ATOMIC_RELAXED)) {
        if (!ucp_worker_progress(worker)) {
            CHECK_OK(ucp_worker_wait(worker));
        }
    }
    return NULL;
}

static void beside_a_poller(void *(*poll)(void *worker), void *(*body)(void *index))
{
    open_in_mode(UCS_THREAD_MODE_MULTI, UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP);
    ucp_worker_h worker = (origin ?: target)->worker;
    pthread_t poller;
    CHECK(!pthread_create(&poller, NULL, poll, worker));
    run_threads(body);
    __atomic_store_n(&stop, true, __ATOMIC_RELAXED);
    CHECK_OK(ucp_worker_signal(worker));
    pthread_join(poller, NULL);
    pair_close();
}

CASE(polling_thread_does_not_starve_senders, shm, tcp, self)
{
    beside_a_poller(poll_without_pause, converse_without_progress);
}

/* A thread that sleeps in the worker must not hold its lock. */
CASE(sleeping_thread_does_not_block_senders, shm, tcp)
{
    beside_a_poller(poll_with_sleep, converse_with_progress);
}

static struct window counter;

static void *add_and_flush(void *index)
{
    uint64_t one = 1, fetched = UINT64_MAX;
    progress_add(origin->worker);
    for (int i = 0; i < MESSAGES; i++) {
        ucp_request_param_t param = {0};
        with_atomic(&param, 8, i % 3 ? NULL : &fetched);
        CHECK_OK(WAIT(ucp_atomic_op_nbx(origin->ep, UCP_ATOMIC_OP_ADD, &one, 1, counter.address,
                                        counter.rkey, &param)));
        CHECK(i % 3 || (fetched >= (uint64_t)i && fetched < THREADS * MESSAGES));
        CHECK_OK(i % 2 ? ep_flush(origin->ep)
                       : WAIT(ucp_worker_flush_nbx(origin->worker, NO_PARAM)));
    }
    return NULL;
}

CASE(concurrent_flushes, shm, tcp)
{
    open_in_mode(UCS_THREAD_MODE_MULTI, UCP_FEATURE_RMA | UCP_FEATURE_AMO64);
    counter = window_open(REGISTERED, 8);
    if (origin) {
        run_threads(add_and_flush);
    }
    meet();
    CHECK(!target || *(uint64_t *)counter.local.base == THREADS * MESSAGES);
    window_close(&counter);
    pair_close();
}

static ucp_context_h shared_context;
static void *addresses[THREADS];
static unsigned arrivals;

static void thread_barrier(unsigned round)
{
    __atomic_add_fetch(&arrivals, 1, __ATOMIC_ACQ_REL);
    WAIT_UNTIL(__atomic_load_n(&arrivals, __ATOMIC_ACQUIRE) >= round * THREADS);
}

/* Each thread sends to the next one's worker, and maps memory on the common context meanwhile. */
static void *own_worker(void *argument)
{
    uintptr_t index = (uintptr_t)argument;
    ucp_worker_h worker = worker_open(shared_context, NULL);
    addresses[index] = worker_address(worker, NULL);
    thread_barrier(1);
    ucp_ep_h ep = ep_open(worker, addresses[(index + 1) % THREADS], NULL);
    for (int i = 0; i < 20; i++) {
        struct region region = region_map(shared_context, NULL, 4096);
        struct remote_region remote = region_unpack(ep, &region);
        CHECK_OK(WAIT(ucp_put_nbx(ep, &index, sizeof(index), remote.base, remote.rkey, NO_PARAM)));
        CHECK_OK(ep_flush(ep));
        CHECK_EQ(*(uintptr_t *)region.base, index);
        ucp_rkey_destroy(remote.rkey);
        region_unmap(&region);
        converse(worker, ep, i, 5);
    }
    CHECK_OK(ep_close(ep, 0));
    thread_barrier(2);
    worker_close(worker);
    free(addresses[index]);
    return NULL;
}

CASE(worker_per_thread, shm, tcp)
{
    link_apply();
    ucp_params_t params = {.field_mask =
                               UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA,
                           .mt_workers_shared = 1};
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_THREAD_MODE};
    CHECK_OK(ucp_init(&params, NULL, &shared_context));
    CHECK_OK(ucp_context_query(shared_context, &attr));
    CHECK_EQ(attr.thread_mode, UCS_THREAD_MODE_MULTI);
    run_threads(own_worker);
    ucp_cleanup(shared_context);
}
