/* Stable Rust cannot define variadic functions. These two format their text and call Rust. */

#include <stdarg.h>
#include <stdio.h>

#pragma GCC visibility push(hidden)

#define TEXT_MAX 1024

void selvedge_log_text(const void *provider, unsigned level, unsigned subsystem, const char *function, int line,
                       const char *text);
int selvedge_define_text(const void *provider, const char *name, unsigned type, const char *help);

void selvedge_log(const void *provider, unsigned level, unsigned subsystem, const char *function, int line,
                  const char *format, ...)
{
    char text[TEXT_MAX] = "";
    va_list arguments;

    va_start(arguments, format);
    if (format)
        vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    selvedge_log_text(provider, level, subsystem, function, line, text);
}

int selvedge_define(const void *provider, const char *name, unsigned type, const char *format, ...)
{
    char help[TEXT_MAX] = "";
    va_list arguments;

    va_start(arguments, format);
    if (format)
        vsnprintf(help, sizeof help, format, arguments);
    va_end(arguments);
    return selvedge_define_text(provider, name, type, help);
}
