/* ucs_log_dispatch, which is variadic. Its callers have already compared the level with their own setting. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

#define TEXT_MAX 2048

/* The start of ucs_log_component_config_t. */
struct component {
    int level;
    char name[16];
};

typedef void dispatch(const char *file, unsigned line, const char *function, int level,
                      const struct component *component, const char *format, ...);

/* In ucs.rs. It writes to standard error, and raises no signal. */
void selvedge_ucs_say(const char *text);

/* UCX's own function, if `library` is loaded and has it or depends on it. That libucs then stays loaded. */
static dispatch *upstream_in(const char *library)
{
    void *handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle)
        return NULL;
    void *found = dlsym(handle, "ucs_log_dispatch");
    Dl_info theirs, ours;
    bool is_theirs = found && dladdr(found, &theirs) && dladdr((void *)upstream_in, &ours) &&
                     theirs.dli_fbase != ours.dli_fbase && dlopen(theirs.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    dlclose(handle);
    return is_theirs ? (dispatch *)found : NULL;
}

/* Wheels load libucs privately and under other names, so the library that holds the component is asked first. */
static dispatch *upstream(const struct component *component)
{
    /* The search reads whole symbol tables. */
    static __thread const struct component *last;
    static __thread dispatch *found;
    if (component != last || !found) {
        Dl_info holder;
        found = dladdr(component, &holder) ? upstream_in(holder.dli_fname) : NULL;
        found = found ? found : upstream_in("libucs.so.0");
        last = component;
    }
    return found;
}

static const char *level_name(int level)
{
    static const char *const NAMES[] = {"fatal", "error", "warn", "diag", "info", "debug"};
    return level >= 0 && level < (int)(sizeof NAMES / sizeof *NAMES) ? NAMES[level] : "trace";
}

void selvedge_ucs_log(const char *file, unsigned line, const char *function, int level,
                      const struct component *component, const char *format, ...)
{
    int saved = errno;
    char text[TEXT_MAX] = "";
    va_list arguments;

    va_start(arguments, format);
    if (format)
        vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    /* A loaded libucs has the program's log handlers and UCX_LOG_FILE. */
    dispatch *theirs = component ? upstream(component) : NULL;
    if (theirs) {
        theirs(file, line, function, level, component, "%s", text);
    } else {
        const char *slash = file ? strrchr(file, '/') : NULL;
        char whole[TEXT_MAX + 512];
        snprintf(whole, sizeof whole, "%.16s[%d] %s: %.255s:%u: %s\n", component ? component->name : "UCX",
                 (int)getpid(), level_name(level), slash ? slash + 1 : file ? file : "", line, text);
        selvedge_ucs_say(whole);
    }
    errno = saved;
}
