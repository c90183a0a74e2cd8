/* The exported functions besides fi_getinfo, and the older versions of the symbols. */

#define _GNU_SOURCE
#include "support.h"

#include <dlfcn.h>
#include <stddef.h>
#include <sys/mman.h>

#include <rdma/fi_ext.h>
#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

/* Zeros that end where an unreadable page starts. */
static void *before_guard_page(size_t len)
{
    size_t page = sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    CHECK(pages != MAP_FAILED);
    OK(mprotect(pages + page, page, PROT_NONE));
    return pages + page - len;
}

static void *symbol(const char *name, const char *version)
{
    void *found = dlvsym(RTLD_DEFAULT, name, version);

    CHECK(found);
    return found;
}

CASE(old_symbols_read_only_what_their_structs_have)
{
    static const struct {
        const char *name;
        uint32_t api;
        size_t info, tx, ep, domain, fabric;
    } versions[] = {
        {"FABRIC_1.0", FI_VERSION(1, 0), 112, 72, 80, 120, 32},  {"FABRIC_1.1", FI_VERSION(1, 5), 112, 72, 96, 184, 32},
        {"FABRIC_1.2", FI_VERSION(1, 7), 120, 72, 96, 184, 32},  {"FABRIC_1.3", FI_VERSION(1, 9), 120, 80, 96, 192, 32},
        {"FABRIC_1.7", FI_VERSION(1, 20), 120, 80, 96, 200, 32}, {"FABRIC_1.8", FI_VERSION(2, 0), 120, 80, 96, 208, 32},
        {"FABRIC_1.9", FI_VERSION(2, 6), 120, 80, 96, 224, 32},
    };

    for (size_t at = 0; at < COUNT(versions); at++) {
        typeof(fi_getinfo) *getinfo = symbol("fi_getinfo", versions[at].name);
        typeof(fi_dupinfo) *dupinfo = symbol("fi_dupinfo", versions[at].name);
        typeof(fi_freeinfo) *freeinfo = symbol("fi_freeinfo", versions[at].name);
        struct fi_info *hints = before_guard_page(versions[at].info), *info;

        hints->tx_attr = before_guard_page(versions[at].tx);
        hints->ep_attr = before_guard_page(versions[at].ep);
        hints->domain_attr = before_guard_page(versions[at].domain);
        hints->fabric_attr = before_guard_page(versions[at].fabric);
        hints->ep_attr->type = FI_EP_DGRAM;
        hints->domain_attr->max_ep_srx_ctx = 3;

        OK(getinfo(versions[at].api, NULL, NULL, 0, hints, &info));
        EQUAL(info->ep_attr->type, FI_EP_DGRAM);
        EQUAL(info->domain_attr->mr_mode, at == 0 ? FI_MR_SCALABLE : 0);
        freeinfo(info);
        info = dupinfo(hints);
        EQUAL(info->domain_attr->max_ep_srx_ctx, 3);
        freeinfo(info);
    }
}

CASE(the_first_fi_fabric_ignores_the_version_that_its_struct_lacks)
{
    typeof(fi_fabric) *first = symbol("fi_fabric", "FABRIC_1.0");
    int (*fi_fabric2)(struct fi_info *, struct fid_fabric **, uint64_t, void *) = symbol("fi_fabric2", "FABRIC_1.8");
    struct fi_info *info = discover(NULL, NULL, NULL, 0);
    struct fid_fabric *fabric;

    OK(first(info->fabric_attr, &fabric, NULL));
    EQUAL(fabric->api_version, FI_VERSION(1, 4));
    OK(fi_close(&fabric->fid));

    EQUAL(fi_fabric2(info, &fabric, 1, NULL), -FI_EINVAL);
    OK(fi_fabric2(info, &fabric, 0, info));
    EQUAL(fabric->api_version, API);
    CHECK(fabric->fid.context == info);
    OK(fi_close(&fabric->fid));
}

CASE(a_copy_of_an_info_owns_its_members)
{
    struct fi_info *info;

    OK(fi_getinfo(API, "127.0.0.1", "7000", 0, hints_for(FI_EP_UNSPEC, FI_MSG), &info));
    info->ep_attr->auth_key = (uint8_t *)strdup("secret");
    info->ep_attr->auth_key_size = 7;
    struct fi_info *copy = fi_dupinfo(info);
    CHECK(info->next && !copy->next);
    fi_freeinfo(info);

    SAME_TEXT((char *)copy->ep_attr->auth_key, "secret");
    SAME_TEXT(copy->domain_attr->name, "lo");
    EQUAL(ntohs(((struct sockaddr_in *)copy->dest_addr)->sin_port), 7000);
    free(copy->fabric_attr->prov_name);
    copy->fabric_attr->prov_name = strdup("another");
    free(copy->tx_attr);
    copy->tx_attr = NULL;
    fi_freeinfo(copy);
    fi_freeinfo(NULL);
}

CASE(values_print_as_their_names)
{
    char small[8];

    EQUAL(fi_version(), FI_VERSION(2, 6));
    SAME_TEXT(fi_tostr(&(int){FI_EP_RDM}, FI_TYPE_EP_TYPE), "FI_EP_RDM");
    SAME_TEXT(fi_tostr(&(int){77}, FI_TYPE_EP_TYPE), "Unknown");
    SAME_TEXT(fi_tostr(&(int){FI_CSWAP}, FI_TYPE_ATOMIC_OP), "FI_CSWAP");
    SAME_TEXT(fi_tostr(&(int){FI_MR_LOCAL | FI_MR_RAW}, FI_TYPE_MR_MODE), "FI_MR_LOCAL, FI_MR_RAW");
    SAME_TEXT(fi_tostr(&(uint64_t){FI_MSG | FI_DIRECTED_RECV}, FI_TYPE_CAPS), "FI_MSG, FI_DIRECTED_RECV");
    SAME_TEXT(fi_tostr(&(uint64_t){FI_PEEK | FI_CLAIM}, FI_TYPE_OP_FLAGS), "FI_PEEK, FI_CLAIM");
    SAME_TEXT(fi_tostr(&(uint64_t){FI_CONTEXT}, FI_TYPE_MODE), "FI_CONTEXT");
    SAME_TEXT(fi_tostr(&(int){FI_LOG_WARN}, FI_TYPE_LOG_LEVEL), "warn");
    SAME_TEXT(fi_tostr(small, 999), "Unknown type");
    SAME_TEXT(fi_tostr_r(small, sizeof small, &(int){FI_THREAD_SAFE}, FI_TYPE_THREADING), "FI_THRE");
    CHECK(!fi_tostr(NULL, FI_TYPE_INFO));
}

CASE(an_info_prints_as_yaml)
{
    const char *text = fi_tostr(discover(hints_for(FI_EP_MSG, FI_MSG), "10.77.0.2", "7000", 0), FI_TYPE_INFO);

    CHECK(strstr(text, "fi_info:\n    caps: [ FI_MSG, ") == text);
    CHECK(strstr(text, "\n    dest_addr: fi_sockaddr_in://10.77.0.2:7000\n"));
    CHECK(strstr(text, "\n    fi_ep_attr:\n        type: FI_EP_MSG\n"));
    CHECK(strstr(text, "\n        prov_name: selvedge\n"));
    CHECK(strstr(fi_tostr(&(struct fi_info){0}, FI_TYPE_INFO), "src_addr: (null)"));
}

CASE(every_error_has_a_text)
{
    SAME_TEXT(fi_strerror(FI_EINVAL), strerror(EINVAL));
    SAME_TEXT(fi_strerror(-FI_ETRUNC), fi_strerror(FI_ETRUNC));
    for (int number = FI_ETOOSMALL; number <= FI_ENOMR; number++)
        CHECK(strcmp(fi_strerror(number), fi_strerror(FI_EOTHER)));
    SAME_TEXT(fi_strerror(INT32_MIN), "Unspecified error");
}

static const struct fi_param *find_param(const struct fi_param *params, int count, const char *name)
{
    for (int at = 0; at < count; at++)
        if (!strcmp(params[at].name, name))
            return &params[at];
    FAIL("%s is not listed", name);
}

CASE(settings_and_defined_variables_are_listed)
{
    struct fi_provider provider = {.name = "mine"};
    struct fi_param *params;
    int count, depth;

    setenv("SELVEDGE_KEY", "secret", 1);
    setenv("SELVEDGE_SEND_QUEUE", "77", 1);
    EQUAL(fi_param_get(&provider, "depth", &depth), -FI_ENOENT);
    OK(fi_param_define(&provider, "depth", FI_PARAM_INT, "How deep (default %d)", 4));
    EQUAL(fi_param_get(&provider, "depth", &depth), -FI_ENODATA);
    setenv("FI_MINE_DEPTH", "deep", 1);
    EQUAL(fi_param_get(&provider, "depth", &depth), -FI_EINVAL);
    setenv("FI_MINE_DEPTH", "0x10", 1);
    OK(fi_param_get(&provider, "depth", &depth));
    EQUAL(depth, 16);

    OK(fi_getparams(&params, &count));
    SAME_TEXT(find_param(params, count, "SELVEDGE_SEND_QUEUE")->value, "77");
    SAME_TEXT(find_param(params, count, "SELVEDGE_KEY")->value, "(hidden)");
    SAME_TEXT(find_param(params, count, "FI_MINE_DEPTH")->help_string, "How deep (default 4)");
    CHECK(!find_param(params, count, "FI_PROVIDER")->value);
    fi_freeparams(params);
    EQUAL(fi_getparams(NULL, &count), -FI_EINVAL);
}

static char logged[1024];

static void keep_entry(const struct fi_provider *provider, enum fi_log_level level, enum fi_log_subsys subsystem,
                       const char *function, int line, const char *text)
{
    snprintf(logged, sizeof logged, "%s %s", provider->name, text);
}

CASE(a_caller_can_take_over_the_log)
{
    struct fi_provider provider = {.name = "mine"};
    struct fi_ops_log ops = {.log = keep_entry};
    struct fid_logging log = {.ops = &ops};
    struct fi_info *info;
    struct fid *service;
    uint64_t next_time = 0;

    setenv("FI_LOG_LEVEL", "info", 1);
    CHECK(fi_log_enabled(&provider, FI_LOG_INFO, FI_LOG_CORE) && !fi_log_enabled(&provider, FI_LOG_DEBUG, FI_LOG_CORE));
    CHECK(fi_log_ready(&provider, FI_LOG_WARN, FI_LOG_CORE, &next_time) && next_time);

    OK(fi_import_log(API, 0, &log));
    EQUAL(fi_open(API, "logging", NULL, 0, 0, &service, NULL), -FI_EALREADY);
    fi_log(&provider, FI_LOG_WARN, FI_LOG_CORE, __func__, __LINE__, "%d %.1f", 7, 0.5);
    SAME_TEXT(logged, "mine 7 0.5");
    EQUAL(fi_getinfo(API, NULL, NULL, 0, hints_for(FI_EP_RDM, FI_MULTICAST), &info), -FI_ENODATA);
    SAME_TEXT(logged, "selvedge fi_getinfo offers nothing: caps has FI_MULTICAST\n");

    OK(fi_close(&log.fid));
    logged[0] = 0;
    fi_log(&provider, FI_LOG_DEBUG, FI_LOG_CORE, __func__, __LINE__, "unheard");
    SAME_TEXT(logged, "");
    EQUAL(fi_open(API, "mr_cache", NULL, 0, 0, &service, NULL), -FI_ENOSYS);
}
