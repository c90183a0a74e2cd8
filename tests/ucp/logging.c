/* Uses libucs through libucp, as UCXX does. Given a path, it first loads UCX's own libucs from there, privately. */
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

static ucs_log_func_rc_t handler(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                                 const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    printf("the handler got: ");
    vprintf(format, arguments);
    puts("");
    return UCS_LOG_FUNC_RC_STOP;
}

int main(int argc, char **argv)
{
    static ucs_log_component_config_t own = {UCS_LOG_LEVEL_WARN, "APP", "*"};
    ucs_log_component_config_t *component = &own;
    /* Looked up by name, so that the linker does not add libucs. */
    __typeof__(ucs_log_dispatch) *dispatch = dlsym(RTLD_DEFAULT, "ucs_log_dispatch");
    __typeof__(ucs_status_string) *describe = dlsym(RTLD_DEFAULT, "ucs_status_string");
    if (argc > 1) {
        void *libucs = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
        __typeof__(ucs_log_push_handler) *push = dlsym(libucs, "ucs_log_push_handler");
        __typeof__(ucs_status_string) *theirs = dlsym(libucs, "ucs_status_string");
        push(handler);
        for (int status = UCS_ERR_LAST; status <= UCS_INPROGRESS; status++)
            if (strncmp(describe(status), theirs(status), strlen(describe(status))))
                printf("%d is \"%s\", not \"%s\"\n", status, describe(status), theirs(status));
        if (argc > 2) /* it starts with the component of libucs's own messages */
            component = dlsym(libucs, "ucs_global_opts");
    }
    dispatch("src/app.c", 7, "main", UCS_LOG_LEVEL_WARN, component, "%d%% of %.1f: %s", 50, 2.5,
             describe(UCS_ERR_CANCELED));
    return !ucp_get_version_string();
}
