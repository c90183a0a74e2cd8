/* Device memory of the type in $MEMORY_TYPE. The fake drivers' pointers fault if the processor touches them. */
#include "support.h"

static ucs_memory_type_t type;

static struct window on_device(size_t length)
{
    ucp_mem_map_params_t params = allocated(length);
    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
    params.memory_type = type;
    return open_window(params);
}

static void start_with_devices(void)
{
    const char *names[] = {[UCS_MEMORY_TYPE_CUDA] = "cuda", [UCS_MEMORY_TYPE_ROCM] = "rocm",
                           [UCS_MEMORY_TYPE_ZE_DEVICE] = "ze"};
    while (!names[type] || strcmp(names[type], getenv("MEMORY_TYPE")))
        CHECK(++type < COUNT(names));
    start_pair();
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(context, &attr));
    CHECK(attr.memory_types & 1 << type);
}

static ucs_status_t keep(void *kept, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param)
{
    *(void **)kept = data;
    return UCS_INPROGRESS;
}

CASE(messages_pass_through_a_device)
{
    start_with_devices();
    unsigned char *one = on_device(LARGE).local, *two = on_device(LARGE).local;
    ucp_request_param_t typed = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = type};
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL), vector = with_datatype(ucp_dt_make_iov());
    void *held;
    set_handler(1, keep, &held);

    const size_t sizes[] = {8, 70001, LARGE};
    for (size_t at = 0; at < COUNT(sizes); at++) {
        size_t size = sizes[at], length;
        unsigned char *out = patterned(size, at), *in = kept(malloc(size));
        held = NULL;
        barrier();

        void *send = ucp_tag_send_nbx(ep, out, size, 1, &PLAIN);
        DONE(ucp_tag_recv_nbx(worker, one, size, 1, EXACT, &typed));
        DONE(send);

        send = ucp_am_send_nbx(ep, 1, NULL, 0, one, size, &PLAIN);
        UNTIL(held);
        DONE(ucp_am_recv_data_nbx(worker, held, two, size, &PLAIN));
        DONE(send);

        send = ucp_stream_send_nbx(ep, two, size, &typed);
        DONE(ucp_stream_recv_nbx(ep, one, size, &length, &all));
        DONE(send);

        ucp_dt_iov_t mixed[] = {{one, size - 3}, {out + size - 3, 3}};
        send = ucp_tag_send_nbx(ep, mixed, COUNT(mixed), 2, &vector);
        DONE(ucp_tag_recv_nbx(worker, in, size, 2, EXACT, &PLAIN));
        DONE(send);
        CHECK(has_pattern(in, size, at));
    }
    EQUAL(finish(ucp_tag_send_nbx(ep, "host", 5, 1, &typed)), UCS_ERR_INVALID_PARAM);
}

CASE(puts_gets_and_atomics_reach_a_device)
{
    start_with_devices();
    struct window target = on_device(LARGE), scratch = on_device(LARGE), host = open_window(allocated(LARGE));
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE};
    OK(ucp_mem_query(target.handle, &attr));
    EQUAL(attr.mem_type, type);

    OK(ucp_put(ep, patterned(LARGE, 1), LARGE, target.remote, target.key));
    OK(ucp_get(ep, scratch.local, LARGE, target.remote, target.key));
    OK(ucp_put(ep, scratch.local, LARGE, host.remote, host.key));
    OK(ucp_worker_flush(worker));
    barrier();
    CHECK(has_pattern(host.local, LARGE, 1));

    /* The value to compare, the new value and the target are all on devices. */
    uint64_t words[2], swapped;
    memcpy(words, host.local, sizeof words);
    ucp_request_param_t param = with_datatype(ucp_dt_make_contig(8));
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param.reply_buffer = scratch.local + 8;
    DONE(ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_CSWAP, scratch.local, 1, target.remote, target.key, &param));
    OK(ucp_atomic_fadd64(ep, 0, target.remote, target.key, &swapped));
    EQUAL(swapped, words[1]);
    barrier();
    OK(ucp_get(ep, &swapped, 8, scratch.remote + 8, scratch.key));
    EQUAL(swapped, words[0]);
}
