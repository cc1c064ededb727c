/* The bodies of the variadic exports, which stable Rust cannot define. See variadic.rs. */

#define _GNU_SOURCE
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(hidden)

void rucx_log_write(const char *file, unsigned line, unsigned level, void *component,
                    const char *message);
void rucx_string_append(void *buffer, const char *text);
void rucx_table_add_cell(void *table, unsigned row, unsigned span, unsigned align, const char *text);

/* Makes `call` with `arguments` holding those after `format`. */
#define WITH_ARGUMENTS(call)         \
    do {                             \
        va_list arguments;           \
        va_start(arguments, format); \
        call;                        \
        va_end(arguments);           \
    } while (0)

enum { LONGEST_MESSAGE = 2048, LEVEL_FATAL = 0 };

void rucx_log_dispatch(const char *file, unsigned line, const char *function, unsigned level,
                       void *component, const char *format, ...)
{
    char message[LONGEST_MESSAGE] = "";

    (void)function;
    WITH_ARGUMENTS(vsnprintf(message, sizeof(message), format, arguments));
    rucx_log_write(file, line, level, component, message);
}

void rucx_fatal_error_format(const char *file, unsigned line, const char *function,
                             const char *format, ...)
{
    char message[LONGEST_MESSAGE] = "";

    (void)function;
    WITH_ARGUMENTS(vsnprintf(message, sizeof(message), format, arguments));
    rucx_log_write(file, line, LEVEL_FATAL, NULL, message);
}

void rucx_snprintf_safe(char *buffer, size_t size, const char *format, ...)
{
    WITH_ARGUMENTS(vsnprintf(buffer, size, format, arguments));
}

void rucx_snprintf_zero(char *buffer, size_t size, const char *format, ...)
{
    memset(buffer, 0, size);
    WITH_ARGUMENTS(vsnprintf(buffer, size, format, arguments));
}

static char *formatted(const char *format, va_list arguments)
{
    char *text;

    return vasprintf(&text, format, arguments) < 0 ? NULL : text;
}

void rucx_string_buffer_appendf(void *buffer, const char *format, ...)
{
    char *text;

    WITH_ARGUMENTS(text = formatted(format, arguments));
    rucx_string_append(buffer, text);
    free(text);
}

void rucx_table_row_add_cell_fmt(void *table, unsigned row, unsigned span, unsigned align,
                                 const char *format, ...)
{
    char *text;

    WITH_ARGUMENTS(text = formatted(format, arguments));
    rucx_table_add_cell(table, row, span, align, text);
    free(text);
}
