/* Every UCP operation on device memory, between two workers of one process. */
#include <sys/mman.h>
#include <ucp/api/ucp.h>

#include "gpu.h"

#define COUNT(array) (sizeof(array) / sizeof(array)[0])
#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s is false\n", __FILE__, __LINE__, #condition), exit(1)))
#define OK(call) CHECK((call) == UCS_OK)
#define LARGE ((2 << 20) + 3)

static const size_t SIZES[] = {1, 8, 4097, 65537, LARGE};
static const int WAYS[][2] = {{HOST, 0}, {1, HOST}, {0, 0}, {0, 1}};
static const ucp_request_param_t PLAIN;

static ucp_context_h context;
static ucp_worker_h near, far;
static ucp_ep_h to_far, to_near;

static ucs_memory_type_t device_type(void)
{
    static const ucs_memory_type_t types[] = {UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_ZE_DEVICE, UCS_MEMORY_TYPE_ROCM};

    return types[gpu_kind()];
}

static void progress(void)
{
    ucp_worker_progress(near);
    ucp_worker_progress(far);
}

static ucs_status_t finish(ucs_status_ptr_t request)
{
    ucs_status_t status;

    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        progress();
    ucp_request_free(request);
    return status;
}

static ucp_ep_h link_to(ucp_worker_h from, ucp_worker_h to)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS};
    ucp_address_t *address;
    ucp_ep_h endpoint;
    size_t len;

    OK(ucp_worker_get_address(to, &address, &len));
    params.address = address;
    OK(ucp_ep_create(from, &params, &endpoint));
    ucp_worker_release_address(to, address);
    return endpoint;
}

static ucp_mem_h map(void *memory, size_t len)
{
    ucp_mem_map_params_t params = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, memory, len};
    ucp_mem_h region;

    OK(ucp_mem_map(context, &params, &region));
    kept(region);
    return region;
}

static ucp_rkey_h key_of(ucp_mem_h region)
{
    ucp_rkey_h key;
    void *packed;
    size_t len;

    OK(ucp_rkey_pack(context, region, &packed, &len));
    OK(ucp_ep_rkey_unpack(to_far, packed, &key));
    kept(key);
    ucp_rkey_buffer_release(packed);
    return key;
}

/* What a caller may say about its buffer: nothing, its type, or its region. */
static ucp_request_param_t described(int style, void *memory, int device)
{
    static const uint32_t masks[] = {0, UCP_OP_ATTR_FIELD_MEMORY_TYPE, UCP_OP_ATTR_FIELD_MEMH};

    return (ucp_request_param_t){
        .op_attr_mask = masks[style],
        .memory_type = device == HOST ? UCS_MEMORY_TYPE_HOST : device_type(),
        .memh = style == 2 ? map(memory, LARGE) : NULL,
    };
}

static void tagged(void *source, ucp_request_param_t *sending, void *target, ucp_request_param_t *receiving, size_t len)
{
    ucs_status_ptr_t sent = ucp_tag_send_nbx(to_far, source, len, 1, sending);
    ucp_tag_recv_info_t info;

    /* Odd sizes arrive unexpected. */
    while (len % 2 && !ucp_tag_probe_nb(far, 1, -1, 0, &info))
        progress();
    OK(finish(ucp_tag_recv_nbx(far, target, len, 1, -1, receiving)));
    OK(finish(sent));
}

static void streamed(void *source, ucp_request_param_t *sending, void *target, ucp_request_param_t *receiving, size_t len)
{
    ucs_status_ptr_t sent = ucp_stream_send_nbx(to_far, source, len, sending);
    ucp_request_param_t all = *receiving;
    size_t received;

    all.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    all.flags = UCP_STREAM_RECV_FLAG_WAITALL;
    OK(finish(ucp_stream_recv_nbx(to_near, target, len, &received, &all)));
    OK(finish(sent));
}

static ucs_status_t keep_message(void *kept, const void *header, size_t header_len, void *data, size_t len,
                                 const ucp_am_recv_param_t *param)
{
    *(void **)kept = data;
    return UCS_INPROGRESS;
}

static void active(void *source, ucp_request_param_t *sending, void *target, ucp_request_param_t *receiving, size_t len)
{
    void *kept = NULL;
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_CB |
                      UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .flags = UCP_AM_FLAG_PERSISTENT_DATA,
        .cb = keep_message,
        .arg = &kept,
    };

    OK(ucp_worker_set_am_recv_handler(far, &handler));
    ucs_status_ptr_t sent = ucp_am_send_nbx(to_far, 0, "head", 4, source, len, sending);
    while (!kept)
        progress();
    OK(finish(ucp_am_recv_data_nbx(far, kept, target, len, receiving)));
    OK(finish(sent));
}

static void put(void *source, ucp_request_param_t *sending, void *target, ucp_request_param_t *receiving, size_t len)
{
    OK(finish(ucp_put_nbx(to_far, source, len, (uintptr_t)target, key_of(map(target, len)), sending)));
    OK(finish(ucp_ep_flush_nbx(to_far, &PLAIN)));
}

static void get(void *source, ucp_request_param_t *sending, void *target, ucp_request_param_t *receiving, size_t len)
{
    OK(finish(ucp_get_nbx(to_far, target, len, (uintptr_t)source, key_of(map(source, len)), receiving)));
}

static void in_every_way(typeof(tagged) *move)
{
    for (size_t way = 0; way < COUNT(WAYS); way++) {
        void *source = gpu_memory(WAYS[way][0], LARGE, 0), *target = gpu_memory(WAYS[way][1], LARGE, 0);

        for (int style = 0; style < 3; style++) {
            ucp_request_param_t sending = described(style, source, WAYS[way][0]);
            ucp_request_param_t receiving = described(style, target, WAYS[way][1]);

            for (size_t size = 0; size < COUNT(SIZES); size++) {
                unsigned seed = 1 + size + 10 * style;

                move(gpu_fill(source, SIZES[size], seed), &sending, target, &receiving, SIZES[size]);
                CHECK(gpu_holds(target, SIZES[size], seed));
            }
        }
    }
}

static void vectors(void)
{
    char *source = gpu_memory(0, LARGE, 1), *target = gpu_memory(1, LARGE, 0);
    ucp_dt_iov_t sources[] = {{source, 10}, {source + 10, LARGE - 10}}, targets[] = {{target, 5000}, {target + 5000, LARGE - 5000}};
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};

    tagged(sources, &param, targets, &param, 2);
    CHECK(gpu_holds(target, LARGE, 1));
}

static void atomics(void)
{
    for (int mix = 0; mix < 8; mix++) {
        void *operand = gpu_set_word(gpu_memory(mix & 1 ? 0 : HOST, 8, 0), 40);
        void *reply = gpu_memory(mix & 2 ? 1 : HOST, 8, 0), *target = gpu_memory(mix & 4 ? 0 : HOST, 8, 0);
        ucp_rkey_h key = key_of(map(target, 8));
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_contig(8)};

        OK(finish(ucp_atomic_op_nbx(to_far, UCP_ATOMIC_OP_ADD, operand, 1, (uintptr_t)target, key, &param)));
        OK(finish(ucp_ep_flush_nbx(to_far, &PLAIN)));
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        param.reply_buffer = gpu_set_word(reply, 7);
        OK(finish(ucp_atomic_op_nbx(to_far, UCP_ATOMIC_OP_CSWAP, operand, 1, (uintptr_t)target, key, &param)));
        CHECK(gpu_word(reply) == 40 && gpu_word(target) == 7);
    }
}

static void memory_types(void)
{
    ucp_context_attr_t offered = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_MEM_TYPE};
    ucp_mem_map_params_t allocate = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        .length = 100,
        .flags = UCP_MEM_MAP_ALLOCATE,
        .memory_type = device_type(),
    };
    ucp_request_param_t untrue = described(1, NULL, 0), plain = PLAIN;
    ucp_mem_h region;
    /* The heap and the stack are known to be the host's, whatever a caller says. */
    char *host = mmap(NULL, 100, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    OK(ucp_context_query(context, &offered));
    CHECK(offered.memory_types >> device_type() & 1);
    OK(ucp_mem_map(context, &allocate, &region));
    OK(ucp_mem_query(region, &attr));
    CHECK(attr.mem_type == device_type());
    CHECK(finish(ucp_tag_send_nbx(to_far, host, 100, 1, &untrue)) == UCS_ERR_INVALID_PARAM);

    FAKE(fail)("copy:1");
    CHECK(finish(ucp_tag_send_nbx(to_far, attr.address, 100, 2, &plain)) == UCS_ERR_IO_ERROR);
    tagged(gpu_fill(attr.address, 100, 1), &plain, host, &plain, 100);
    CHECK(gpu_holds(host, 100, 1));
    OK(ucp_mem_unmap(context, region));
}

static void host_memory_wakes_no_driver(void)
{
    ucp_request_param_t plain = PLAIN;

    tagged(gpu_memory(HOST, LARGE, 1), &plain, gpu_memory(HOST, LARGE, 0), &plain, LARGE);
    CHECK(FAKE(count)("cuInit") + FAKE(count)("hsa_init") == 0);
}

int main(void)
{
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_STREAM | UCP_FEATURE_AM | UCP_FEATURE_RMA | UCP_FEATURE_AMO64,
    };

    OK(ucp_init(&params, NULL, &context));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &near));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &far));
    to_far = link_to(near, far);
    to_near = link_to(far, near);

    host_memory_wakes_no_driver();
    in_every_way(tagged);
    in_every_way(streamed);
    in_every_way(active);
    in_every_way(put);
    in_every_way(get);
    vectors();
    atomics();
    memory_types();
    puts("passed");
    return 0;
}
