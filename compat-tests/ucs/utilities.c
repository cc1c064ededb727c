/* UCS's data structures and helpers. The argument names the check. Run on both libraries, each must
 * pass and print the same. */

#include <ucs/datastruct/mpool.h>
#include <ucs/datastruct/pgtable.h>
#include <ucs/datastruct/string_set.h>
#include <ucs/profile/profile_defs.h>
#include <ucs/sys/sock.h>
#include <ucs/sys/string.h>
#include <ucs/sys/topo/base/topo.h>
#include <ucs/sys/uid.h>
#include <ucs/type/class.h>

#include <assert.h>
#include <fcntl.h>
#include <netinet/in.h>

#include "mapped.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

static int made, cleaned;

static void make_object(ucs_mpool_t *pool, void *object, void *chunk)
{
    assert(*(int *)ucs_mpool_priv(pool) == 42 && (char *)object > (char *)chunk);
    made++;
}

static void clean_object(ucs_mpool_t *pool, void *object)
{
    cleaned++;
}

static void pools(void)
{
    static const ucs_mpool_ops_t ops = {ucs_mpool_hugetlb_malloc, ucs_mpool_hugetlb_free,
                                        make_object, clean_object};
    enum { MOST = 50, SIZE = 101, OFFSET = 24 };
    ucs_mpool_params_t params;
    ucs_mpool_t pool;
    char *objects[MOST];

    ucs_mpool_params_reset(&params);
    printf("%zu %u %zu %u\n", params.alignment, params.elems_per_chunk, params.max_chunk_size,
           params.max_elems);
    params.ops = &ops;
    assert(ucs_mpool_init(&params, &pool) == UCS_ERR_INVALID_PARAM);
    params.priv_size = sizeof(int);
    params.elem_size = SIZE;
    params.align_offset = OFFSET;
    params.elems_per_chunk = 3;
    params.max_elems = MOST;
    params.grow_factor = 1.5;
    for (params.alignment = 8; params.alignment <= 4096; params.alignment *= 8) {
        assert(ucs_mpool_init(&params, &pool) == UCS_OK && pool.data->ops == &ops);
        *(int *)ucs_mpool_priv(&pool) = 42;
        made = cleaned = 0;
        for (int i = 0; i < MOST; i++) {
            objects[i] = memset(ucs_mpool_get(&pool), i, SIZE);
            assert((uintptr_t)(objects[i] + OFFSET) % params.alignment == 0);
        }
        assert(ucs_mpool_get(&pool) == NULL && made == MOST);
        for (int i = 0; i < MOST; i++) {
            assert(objects[i][0] == i && objects[i][SIZE - 1] == i);
            assert(((ucs_mpool_elem_t *)objects[i] - 1)->mpool == &pool);
            ucs_mpool_put(objects[i]);
        }
        assert(ucs_mpool_get(&pool) == objects[MOST - 1]);
        ucs_mpool_cleanup(&pool, 0);
        assert(cleaned == MOST - 1);
    }
}

static ucs_pgt_dir_t *new_node(const ucs_pgtable_t *table)
{
    return malloc(sizeof(ucs_pgt_dir_t));
}

static void free_node(const ucs_pgtable_t *table, ucs_pgt_dir_t *node)
{
    free(node);
}

static void show_region(const ucs_pgtable_t *table, ucs_pgt_region_t *region, void *label)
{
    printf("%s %lu\n", (char *)label, region->start);
}

static void regions(void)
{
    static ucs_pgt_region_t all[200];
    ucs_pgt_region_t odd = {8, 32};
    ucs_pgtable_t table;

    assert(ucs_pgtable_init(&table, new_node, free_node) == UCS_OK);
    assert(ucs_pgtable_insert(&table, &odd) == UCS_ERR_INVALID_PARAM);
    srand(1);
    for (size_t i = 0; i < COUNT(all); i++) {
        ucs_pgt_addr_t probe = rand() % 20000;
        ucs_pgt_region_t *found;

        all[i].start = rand() % 1000 * 16;
        all[i].end = all[i].start + (1 + rand() % 20) * 16;
        printf("insert %d\n", ucs_pgtable_insert(&table, &all[i]));
        found = ucs_pgtable_lookup(&table, probe);
        printf("lookup %ld\n", found ? found - all : -1);
        ucs_pgtable_search_range(&table, probe, probe + 500, show_region, "search");
        if (found != NULL && i % 2 == 0) {
            assert(ucs_pgtable_remove(&table, found) == UCS_OK);
            assert(ucs_pgtable_remove(&table, found) == UCS_ERR_NO_ELEM);
        }
    }
    printf("%u regions\n", ucs_pgtable_num_regions(&table));
    ucs_pgtable_purge(&table, show_region, "purge");
    assert(ucs_pgtable_num_regions(&table) == 0);
    ucs_pgtable_cleanup(&table);
}

static void strings(void)
{
    static const char *texts[] = {"0", "1023", "1024", "3k", "4KB", "1536k", "2g", "1t", "inf",
                                  "AUTO", "", "k", "4q", "host"};
    static const char *flags[] = {"a", "b", "c", NULL};
    char text[32], small[8];
    ucs_string_buffer_t grown = UCS_STRING_BUFFER_INITIALIZER;
    UCS_STRING_BUFFER_FIXED(fixed, small, sizeof(small));
    ucs_string_set_t set;

    for (size_t i = 0; i < COUNT(texts); i++) {
        size_t size = 5;

        printf("%d ", ucs_str_to_memunits(texts[i], &size));
        printf("%zu %s ", size, ucs_memunits_to_str(size, text, sizeof(text)));
        puts(ucs_memunits_range_str(1024, size, text, sizeof(text)));
    }
    puts(ucs_flags_str(text, sizeof(text), 5, flags));
    puts(ucs_strncpy_safe(text, "truncated", 6));
    ucs_snprintf_safe(text, 8, "%s %.1f", "abc", 2.5e3);
    puts(text);
    memset(text, 'x', sizeof(text));
    ucs_snprintf_zero(text, 20, "%d", 12);
    ucs_strncpy_zero(text + 20, "ab", 8);
    assert(memcmp(text + 17, "\0\0\0ab\0\0\0\0\0\0x", 12) == 0 && strcmp(text, "12") == 0);

    assert(*ucs_string_buffer_cstr(&grown) == '\0');
    for (int i = 0; i < 1000; i++) {
        ucs_string_buffer_appendf(&grown, "%d,%g; \n", i, i / 4.0);
        ucs_string_buffer_rtrim(&grown, i % 2 ? NULL : "; \n");
        ucs_string_buffer_appendf(&fixed, "%d-", i);
    }
    ucs_string_set_init(&set);
    assert(ucs_string_set_is_empty(&set));
    for (size_t i = 0; i < 2 * COUNT(texts); i++) {
        assert(ucs_string_set_add(&set, texts[i % COUNT(texts)]) == UCS_OK);
    }
    assert(set.size == COUNT(texts) && ucs_string_set_print_sorted(&set, &grown, "|") == UCS_OK);
    printf("%s\n%s\n", ucs_string_buffer_cstr(&grown), ucs_string_buffer_cstr(&fixed));
    ucs_string_set_cleanup(&set);
    ucs_string_buffer_cleanup(&grown);
}

static void sockets(void)
{
    static const char *texts[] = {"192.0.2.1", "192.0.2.1:80", "::1", "[2001:db8::1]:81",
                                  "192.0.2", "192.0.2.1:65536", ""};
    struct sockaddr_storage storage;
    struct sockaddr *address = (struct sockaddr *)&storage;
    int fd = socket(AF_INET, SOCK_STREAM, 0), old = fd, on = 1;
    char text[64];
    uint16_t port;
    size_t size;

    for (size_t i = 0; i < COUNT(texts); i++) {
        memset(&storage, 0, sizeof(storage));
        printf("%d ", ucs_sock_ipstr_to_sockaddr(texts[i], &storage));
        if (ucs_sock_ipportstr_to_sockaddr(texts[i], 7, &storage) != UCS_OK) {
            puts("refused");
            continue;
        }
        assert(ucs_sockaddr_sizeof(address, &size) == UCS_OK);
        assert(ucs_sockaddr_get_port(address, &port) == UCS_OK);
        printf("%zu %s ", size, ucs_sockaddr_str(address, text, sizeof(text)));
        assert(ucs_sockaddr_set_inaddr_any(address, address->sa_family) == UCS_OK);
        assert(ucs_sockaddr_set_port(address, port + 1) == UCS_OK);
        puts(ucs_sockaddr_str(address, text, sizeof(text)));
    }
    address->sa_family = AF_UNIX;
    printf("%d %s\n", ucs_sockaddr_sizeof(address, &size), ucs_sockaddr_str(address, text, 64));
    assert(ucs_sock_port_from_string("65535", &port) == UCS_OK && port == 65535);
    assert(ucs_sock_port_from_string("65536", &port) == UCS_ERR_INVALID_ADDR);
    assert(ucs_socket_setopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == UCS_OK);
    ucs_close_fd(&fd);
    assert(fd == -1 && fcntl(old, F_GETFD) == -1);
    assert(ucs_socket_setopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) == UCS_ERR_IO_ERROR);
}

static void clean_base(void *object)
{
    puts("base");
}

static void clean_derived(void *object)
{
    puts("derived");
}

static void classes(void)
{
    ucs_class_t base = {"base", 8, &void_class, NULL, clean_base};
    ucs_class_t derived = {"derived", 100, &base, NULL, clean_derived};
    void *object = memset(ucs_class_malloc(&derived), 0, derived.size);

    ucs_class_check_new_func_result(UCS_OK, object);
    for (int limit = -1; limit < 5; limit++) {
        printf("limit %d\n", limit);
        ucs_class_call_cleanup_chain(&derived, object, limit);
    }
    ucs_class_free(object);
}

static void host(void)
{
    ucs_sys_dev_distance_t distance;
    ucs_profile_context_t *profile;

    assert(ucs_get_system_id() != 0 && ucs_get_system_id() == ucs_get_system_id());
    assert(ucs_topo_get_distance(UCS_SYS_DEVICE_ID_UNKNOWN, 0, &distance) == UCS_OK);
    printf("%g %g ", distance.latency, distance.bandwidth);
    ucs_topo_get_memory_distance(UCS_SYS_DEVICE_ID_UNKNOWN, &distance);
    printf("%g %s\n", distance.latency, ucs_topo_sys_device_get_name(UCS_SYS_DEVICE_ID_UNKNOWN));
    assert(ucs_profile_init(0, "", 0, &profile) == UCS_OK);
    ucs_profile_cleanup(profile);
    assert(!on_rucx() || ucs_profile_init(1, "", 0, &profile) == UCS_ERR_UNSUPPORTED);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } checks[] = {{"pools", pools},     {"regions", regions}, {"strings", strings},
                  {"sockets", sockets}, {"classes", classes}, {"host", host}};

    check_mapped_library();
    for (size_t i = 0; argc == 2 && i < COUNT(checks); i++) {
        if (strcmp(argv[1], checks[i].name) == 0) {
            checks[i].run();
            return 0;
        }
    }
    return 2;
}
