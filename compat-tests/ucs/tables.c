/* A client's own table of settings. Each argument is NAME=value to set, or a number of print flags.
 * Run on both libraries, it must print the same. */

#include <ucs/config/parser.h>
#include <ucs/debug/log_def.h>

#include <assert.h>
#include <stddef.h>

#include "mapped.h"

struct link {
    size_t size;
    unsigned depth;
    char *label;
};

struct options {
    struct link left, right;
    unsigned long count, limit;
    int on, attempt, mode;
    unsigned colour;
    uint64_t colours;
    ucs_config_names_array_t words;
    struct {
        size_t *items;
        unsigned count, truncated;
    } sizes;
    ucs_config_allow_list_t allowed;
    ucs_log_component_config_t log;
};

static const char *colours[] = {"red", "green", "blue", NULL};
UCS_CONFIG_DEFINE_ARRAY(sizes, sizeof(size_t), UCS_CONFIG_TYPE_MEMUNITS)

static ucs_config_field_t link_table[] = {
    {"SIZE", "8k", "A size.", offsetof(struct link, size), UCS_CONFIG_TYPE_MEMUNITS},
    {"DEPTH", "inf", "A depth.", offsetof(struct link, depth), UCS_CONFIG_TYPE_UINT},
    {"LABEL", "", "A label.", offsetof(struct link, label), UCS_CONFIG_TYPE_STRING},
    {NULL},
};

#define AT(field) "Two\nlines.", offsetof(struct options, field)
static ucs_config_field_t table[] = {
    {"LEFT_", "", AT(left), UCS_CONFIG_TYPE_TABLE(link_table)},
    {"RIGHT_", "DEPTH=3;LABEL=r", AT(right), UCS_CONFIG_TYPE_TABLE(link_table)},
    {"COUNT", "7", AT(count), UCS_CONFIG_TYPE_ULONG},
    {"OLD_COUNT", NULL, AT(count), UCS_CONFIG_TYPE_ULONG},
    {"LIMIT", "auto", AT(limit), UCS_CONFIG_TYPE_ULUNITS},
    {"ON", "y", AT(on), UCS_CONFIG_TYPE_BOOL},
    {"ATTEMPT", "try", AT(attempt), UCS_CONFIG_TYPE_TERNARY},
    {"MODE", "auto", AT(mode), UCS_CONFIG_TYPE_ON_OFF_AUTO},
    {"COLOUR", "green", AT(colour), UCS_CONFIG_TYPE_ENUM(colours)},
    {"COLOURS", "", AT(colours), UCS_CONFIG_TYPE_BITMAP(colours)},
    {"WORDS", "a,b", AT(words), UCS_CONFIG_TYPE_STRING_ARRAY},
    {"SIZES", "1,2k", AT(sizes), UCS_CONFIG_TYPE_ARRAY(sizes)},
    {"ALLOWED", "all", AT(allowed), UCS_CONFIG_TYPE_ALLOW_LIST},
    {"LOG", "warn", AT(log), UCS_CONFIG_TYPE_LOG_COMP},
    {NULL},
};
UCS_CONFIG_DECLARE_TABLE(table, "Test", "T_", struct options)

int main(int argc, char **argv)
{
    struct options first = {0}, copy = {0};
    ucs_status_t status;
    UCS_LIST_HEAD(list);

    check_mapped_library();
    status = ucs_config_parser_fill_opts(&first, UCS_CONFIG_GET_TABLE(table), "APP_LIB_",
                                         getenv("IGNORE_ERRORS") != NULL);
    printf("fill: %s\n", ucs_status_string(status));
    if (status != UCS_OK) {
        return 0;
    }
    assert(ucs_config_clone_table(&first, &copy, table) == UCS_OK);
    ucs_config_parser_release_opts(&first, table);

    for (int i = 1; i < argc; i++) {
        char *value = strchr(argv[i], '=');

        if (value != NULL) {
            *value++ = '\0';
            status = ucs_config_parser_set_value(&copy, table, NULL, argv[i], value);
            printf("%s: %s\n", argv[i], ucs_status_string(status));
        } else if (strcmp(argv[i], "list") == 0) {
            ucs_list_add_tail(&list, &table_config_entry.list);
            ucs_config_parser_print_all_opts(stdout, "LIB_", UCS_CONFIG_PRINT_CONFIG, &list, "SIZE");
        } else {
            ucs_config_parser_print_opts(stdout, "Title", &copy, table, "T_", "LIB_", atoi(argv[i]),
                                         NULL);
        }
    }
    printf("values: %zu %u %lu %lu %d %d %d %u %lu %u %u %d %d\n", copy.left.size, copy.left.depth,
           copy.count, copy.limit, copy.on, copy.attempt, copy.mode, copy.colour, copy.colours,
           copy.words.count, copy.sizes.count, copy.allowed.mode, copy.log.log_level);
    ucs_config_parser_release_opts(&copy, table);
    return 0;
}
