/* Calls that are refused. test_ucp_cases.py checks that each one logs the line that REFUSED prints. */
#include "support.h"

#include <ucp/api/device/ucp_host.h>

#define REFUSED(call, status, cause)                                                                                  \
    do {                                                                                                              \
        EQUAL(call, status);                                                                                          \
        printf("%s\n", cause);                                                                                        \
    } while (0)
#define INVALID(call, cause) REFUSED(call, UCS_ERR_INVALID_PARAM, cause)
#define UNSUPPORTED(call, cause) REFUSED(call, UCS_ERR_UNSUPPORTED, cause)

static ucs_status_t create_ep(ucp_ep_params_t params)
{
    ucp_ep_h made;
    return ucp_ep_create(worker, &params, &made);
}

static ucs_status_t create_to(const void *address)
{
    return create_ep((ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address});
}

static ucs_status_t map(ucp_mem_map_params_t params)
{
    ucp_mem_h handle;
    return ucp_mem_map(context, &params, &handle);
}

CASE(required_fields_are_named)
{
    ucp_context_h other;
    ucp_listener_h listener;
    struct sockaddr_in any = {.sin_family = AF_INET};
    ucp_listener_params_t listening = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR};
    ucp_ep_params_t client = {.field_mask = UCP_EP_PARAM_FIELD_FLAGS, .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER};
    start_alone();
    INVALID(ucp_init(&(ucp_params_t){0}, NULL, &other), "`features` is required");
    INVALID(create_ep((ucp_ep_params_t){0}), "`address`, `conn_request`");
    INVALID(create_ep(client), "`sockaddr` is required");
    INVALID(map((ucp_mem_map_params_t){0}), "`length` is required");
    INVALID(ucp_ep_evaluate_perf(ep, &(ucp_ep_evaluate_perf_param_t){0}, &(ucp_ep_evaluate_perf_attr_t){0}),
            "`message_size` is required");
    INVALID(ucp_worker_set_am_recv_handler(worker, &(ucp_am_handler_param_t){0}), "`id` is required");
    INVALID(ucp_listener_create(worker, &(ucp_listener_params_t){0}, &listener), "`sockaddr` is required");
    listening.sockaddr = (ucs_sock_addr_t){(struct sockaddr *)&any, 4};
    INVALID(ucp_listener_create(worker, &listening, &listener), "not a whole IPv4 or IPv6 address");
    listening.sockaddr.addrlen = sizeof any;
    INVALID(ucp_listener_create(worker, &listening, &listener), "exactly one of `conn_handler`");
}

CASE(null_arguments_are_named)
{
    start_alone();
    INVALID(ucp_worker_create(context, &worker_params, NULL), "ucp_worker_create: `worker_p` is null");
    INVALID(finish(ucp_tag_send_nbx(NULL, "", 1, 1, &PLAIN)), "`ep` is null");
    INVALID(finish(ucp_tag_send_nbx(ep, "", 1, 1, NULL)), "`param` is null");
    INVALID(finish(ucp_tag_recv_nbx(worker, NULL, 1, 1, EXACT, &PLAIN)), "the address of a buffer is null");
    INVALID(finish(ucp_am_send_nbx(ep, 1, NULL, 1, NULL, 0, &PLAIN)), "`header` is null");
    INVALID(finish(ucp_put_nbx(ep, "", 1, 0, NULL, &PLAIN)), "`rkey` is null");
    INVALID(create_to(NULL), "`address` is null");
    INVALID(ucp_request_check_status(UCS_STATUS_PTR(UCS_ERR_CANCELED)), "a status was passed as a request");
}

CASE(foreign_and_cut_addresses_and_keys_are_refused)
{
    /* UCX's addresses start with a small version number, and its keys with a bitmap. */
    const unsigned char foreign[9] = {0x20, 0x01};
    start_alone();
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(worker, &address, &length));
    memset((char *)address + length / 2, 0, length - length / 2);
    REFUSED(create_to(foreign), UCS_ERR_INVALID_ADDR, "the peer may be running UCX itself");
    REFUSED(create_to(address), UCS_ERR_INVALID_ADDR, "the address is cut off or damaged");
    ucp_worker_release_address(worker, address);

    struct window window = open_window(allocated(8));
    ucp_rkey_h key;
    void *packed;
    OK(ucp_rkey_pack(context, window.handle, &packed, &length));
    ((char *)packed)[length - 1] = 0;
    INVALID(ucp_ep_rkey_unpack(ep, foreign, &key), "the peer may be running UCX itself");
    INVALID(ucp_ep_rkey_unpack(ep, packed, &key), "the key is cut off or damaged");
    ucp_rkey_buffer_release(packed);
}

CASE(values_out_of_range_are_refused)
{
    start_alone();
    struct window window = open_window(allocated(64));
    static char header[8193];
    uint64_t operand = 1;
    ucp_worker_h other;
    ucp_worker_params_t odd = {.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = 3};
    ucp_request_param_t wide = with_datatype(ucp_dt_make_contig(8));
    ucp_request_param_t both = with_flags(UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV);
    ucp_mem_map_params_t fixed = allocated(4096);
    fixed.flags |= UCP_MEM_MAP_FIXED;

    INVALID(ucp_worker_create(context, &odd, &other), "not a power of two");
    INVALID(finish(ucp_tag_send_nbx(ep, "", SIZE_MAX / 2, 1, &wide)), "too large");
    INVALID(finish(ucp_am_send_nbx(ep, 65536, NULL, 0, NULL, 0, &PLAIN)), "above 65535");
    INVALID(finish(ucp_am_send_nbx(ep, 1, header, sizeof header, NULL, 0, &PLAIN)), "`max_am_header`");
    INVALID(finish(ucp_am_send_nbx(ep, 1, NULL, 0, NULL, 0, &both)), "both the eager and the rendezvous");
    INVALID(finish(ucp_am_recv_data_nbx(worker, header, header, 1, &PLAIN)), "not from this worker");
    INVALID(map(fixed), "UCP_MEM_MAP_FIXED needs");
    INVALID(finish(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &operand, 2, window.remote, window.key, &wide)),
            "one element");
    INVALID(finish(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &operand, 1, window.remote, window.key, &PLAIN)),
            "4 or 8 bytes");
    INVALID(finish(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_SWAP, &operand, 1, window.remote, window.key, &wide)),
            "`reply_buffer` is null");
    INVALID(ucp_atomic_add64(ep, 1, window.remote + 4, window.key), "not aligned");
}

CASE(waiting_needs_its_feature)
{
    context_params.features = UCP_FEATURE_TAG;
    start_alone();
    INVALID(ucp_worker_wait(worker), "without UCP_FEATURE_WAKEUP");
}

/* test_ucp_manual.py checks that the names after "lacks" are those that docs/ucp.md says are missing. */
CASE(what_is_missing_is_unsupported)
{
    start_alone();
    struct window window = open_window(allocated(8));
    ucp_context_h other;
    void *packed;
    size_t length;

    /* lacks UCP_FEATURE_EXPORTED_MEMH */
    context_params.features = UCP_FEATURE_TAG | UCP_FEATURE_EXPORTED_MEMH;
    UNSUPPORTED(ucp_init(&context_params, NULL, &other), "not supported");

    /* lacks ucp_device_local_mem_list_create, ucp_device_remote_mem_list_create, ucp_device_counter_init */
    ucp_device_local_mem_list_h local;
    ucp_device_remote_mem_list_h remote;
    UNSUPPORTED(ucp_device_local_mem_list_create(&(ucp_device_mem_list_params_t){0}, &local), "a GPU starts");
    UNSUPPORTED(ucp_device_remote_mem_list_create(&(ucp_device_mem_list_params_t){0}, &remote), "a GPU starts");
    UNSUPPORTED(ucp_device_counter_init(worker, &(ucp_device_counter_params_t){0}, window.local), "a GPU starts");

    /* lacks ucp_device_counter_read, ucp_device_get_mem_list_length, ucp_device_mem_list_release */
    REFUSED(ucp_device_counter_read(worker, &(ucp_device_counter_params_t){0}, window.local), 0, "a GPU starts");
    REFUSED(ucp_device_get_mem_list_length(NULL), 0, "a GPU starts");
    ucp_device_mem_list_release(NULL);
    puts("a GPU starts");

    /* lacks UCP_MEMH_PACK_FLAG_EXPORT, UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER */
    ucp_memh_pack_params_t export = {UCP_MEMH_PACK_PARAM_FIELD_FLAGS, UCP_MEMH_PACK_FLAG_EXPORT};
    UNSUPPORTED(ucp_memh_pack(window.handle, &export, &packed, &length), "exported memory handles");
    UNSUPPORTED(map((ucp_mem_map_params_t){UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER}), "exported memory handles");

    /* lacks UCP_ERR_HANDLING_MODE_FAILOVER */
    ucp_ep_params_t failover = {UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE, .err_mode = UCP_ERR_HANDLING_MODE_FAILOVER};
    UNSUPPORTED(create_ep(failover), "failover");

    /* lacks UCP_DATATYPE_STRIDED */
    ucp_request_param_t param = with_datatype(UCP_DATATYPE_STRIDED);
    UNSUPPORTED(finish(ucp_tag_send_nbx(ep, "", 1, 1, &param)), "this datatype");

    /* lacks UCP_DT_LOCAL_SGL_FIELD_COUNTS, UCP_DT_LOCAL_SGL_FIELD_STRIDES */
    ucp_dt_local_sgl_t strided = {UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES};
    param = with_datatype(ucp_dt_make_sgl());
    UNSUPPORTED(finish(ucp_put_nbx(ep, &strided, 1, 0, NULL, &param)), "counts and strides");
}

CASE(another_major_version_is_only_remarked_on)
{
    OK(ucp_init_version(UCP_API_MAJOR + 1, 0, &context_params, NULL, &context));
    puts("built for UCX 2");
}
