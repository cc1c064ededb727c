/* The body of ucs_log_dispatch: stable Rust cannot define a variadic function. */

#include <stdarg.h>
#include <stdio.h>

void rucx_log_write(const char *file, unsigned line, unsigned level, const void *component,
                    const char *message);

__attribute__((visibility("hidden"))) void
rucx_log_format(const char *file, unsigned line, const char *function, unsigned level,
                const void *component, const char *format, ...)
{
    char message[2048] = "";
    va_list arguments;

    (void)function;
    va_start(arguments, format);
    vsnprintf(message, sizeof(message), format, arguments);
    va_end(arguments);
    rucx_log_write(file, line, level, component, message);
}
