/* What objects say of themselves. */
#include "support.h"

static char *text;
static size_t text_length;

static FILE *capture(void)
{
    static FILE *last;
    if (last) {
        fclose(last);
        free(text);
    }
    return last = open_memstream(&text, &text_length);
}

static bool captured(FILE *stream, const char *part)
{
    fflush(stream);
    return strstr(text, part);
}

CASE(the_library_and_its_objects_have_names)
{
    unsigned major, minor, release;
    char version[32];
    ucp_get_version(&major, &minor, &release);
    snprintf(version, sizeof version, "%u.%u.%u", major, minor, release);
    CHECK(major == 1 && minor == 22 && !strcmp(version, ucp_get_version_string()));
    ucp_lib_attr_t library = {.field_mask = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL};
    OK(ucp_lib_query(&library));
    EQUAL(library.max_thread_level, UCS_THREAD_MODE_MULTI);

    context_params.field_mask |= UCP_PARAM_FIELD_NAME;
    context_params.name = "a name that is much longer than the field that holds it";
    worker_params = (ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_NAME, .name = "mine"};
    start_alone();
    ucp_context_attr_t of_context = {.field_mask = UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_MEMORY_TYPES};
    ucp_worker_attr_t of_worker = {.field_mask = UCP_WORKER_ATTR_FIELD_NAME | UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    ucp_ep_attr_t of_ep = {.field_mask = UCP_EP_ATTR_FIELD_NAME | UCP_EP_ATTR_FIELD_USER_DATA};
    ucp_ep_params_t named = {.field_mask = UCP_EP_PARAM_FIELD_NAME, .name = "that one"};
    OK(ucp_context_query(context, &of_context));
    OK(ucp_worker_query(worker, &of_worker));
    OK(ucp_ep_query(connect_to(far_address, named), &of_ep));
    CHECK(!strcmp(of_context.name, "a name that is much longer than"));
    CHECK(of_context.memory_types & 1 << UCS_MEMORY_TYPE_HOST);
    CHECK(!strcmp(of_worker.name, "mine") && of_worker.max_am_header == 8192);
    CHECK(!strcmp(of_ep.name, "that one") && of_ep.user_data == NULL);
}

CASE(an_address_names_its_worker)
{
    start_pair();
    ucp_address_t *address;
    size_t length;
    ucp_worker_address_attr_t own = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID}, far = own;
    OK(ucp_worker_get_address(worker, &address, &length));
    OK(ucp_worker_address_query(address, &own));
    OK(ucp_worker_address_query(far_address, &far));
    ucp_worker_release_address(worker, address);
    CHECK(own.worker_uid != far.worker_uid);
    tell(&own.worker_uid, sizeof own.worker_uid);
    hear(&own.worker_uid, sizeof own.worker_uid);
    EQUAL(own.worker_uid, far.worker_uid);
}

CASE(an_endpoint_names_its_transport)
{
    start_pair();
    const char *expected = shm_allowed() ? "shm" : "tcp";
    ucp_transport_entry_t entries[2];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {entries, 2, sizeof *entries}};
    DONE(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN));
    DONE(ucp_ep_flush_nbx(ep, &PLAIN));
    OK(ucp_ep_query(ep, &attr));
    EQUAL(attr.transports.num_entries, 1);
    CHECK(!strcmp(entries[0].transport_name, expected));

    FILE *stream = capture();
    ucp_ep_print_info(ep, stream);
    CHECK(captured(stream, entries[0].device_name) && captured(stream, "rendezvous from"));
    ucp_worker_print_info(worker, stream);
    CHECK(captured(stream, "transports: "));
    ucp_context_print_info(context, stream);
    CHECK(captured(stream, "flags -- tcp/") && captured(stream, "flags -- shm/memory") == shm_allowed());
    ucp_mem_print_info("1m", context, stream);
    CHECK(captured(stream, shm_allowed() ? "local peers map it" : "by messages"));
}

CASE(a_configuration_is_modified_and_printed)
{
    ucp_config_t *config;
    FILE *file = fopen("ucx.conf", "w");
    fputs("UCX_RNDV_THRESH = 1k\nUCX_NET_DEVICES=lo\n", file);
    fclose(file);
    setenv("UCX_RNDV_THRESH", "2k", 1);
    setenv("APP_UCX_RNDV_THRESH", "intra:3k,inter:4k", 1);
    OK(ucp_config_read("APP", "ucx.conf", &config));
    OK(ucp_config_modify(config, "ZCOPY_THRESH", "inf"));
    OK(ucp_config_modify(config, "SELVEDGE_RING_SLOTS", "64"));
    OK(ucp_config_modify(config, "IB_GID_INDEX", "3"));
    EQUAL(ucp_config_modify(config, "RNDV_THRESH", "soon"), UCS_ERR_INVALID_PARAM);
    EQUAL(ucp_config_modify(config, "TCP_TX_SEG_SIZE", "roomy"), UCS_ERR_INVALID_PARAM);

    FILE *stream = capture();
    ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG);
    CHECK(captured(stream, "UCX_RNDV_THRESH=intra:3k,inter:4k\n") && captured(stream, "UCX_NET_DEVICES=lo\n"));
    CHECK(captured(stream, "UCX_ZCOPY_THRESH=inf\n") && captured(stream, "UCX_IB_GID_INDEX=3\n"));
    /* The test has set SELVEDGE_TRANSPORTS, which wins. */
    CHECK(captured(stream, shm_allowed() ? "UCX_TLS=self,shm,tcp,cuda," : "UCX_TLS=self,tcp,cuda,"));
    for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n"))
        CHECK(!strncmp(line, "UCX_", 4) && strchr(line, '=') && !strstr(line, "roomy"));

    stream = capture();
    unsigned everything = UCS_CONFIG_PRINT_CONFIG | UCS_CONFIG_PRINT_HEADER | UCS_CONFIG_PRINT_DOC;
    ucp_config_print(config, stream, "A title", everything);
    CHECK(captured(stream, "# A title") && captured(stream, "SELVEDGE_INTERFACES=lo\n"));
    CHECK(captured(stream, "SELVEDGE_RENDEZVOUS_THRESHOLD=4") && captured(stream, "SELVEDGE_RING_SLOTS=64\n"));
    CHECK(captured(stream, "SELVEDGE_ZERO_COPY_THRESHOLD=inf\n"));
    context_params.features |= UCP_FEATURE_DEVICE;
    OK(ucp_init(&context_params, config, &context));
    ucp_config_release(config);
}

CASE(memory_of_no_length_has_no_address)
{
    start_alone();
    char byte;
    ucp_mem_h handle;
    ucp_mem_map_params_t params = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, &byte, 0};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    OK(ucp_mem_map(context, &params, &handle));
    OK(ucp_mem_query(handle, &attr));
    CHECK(attr.address == NULL && attr.length == 0);
    OK(ucp_mem_unmap(context, handle));
}
