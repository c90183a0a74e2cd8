/* Puts, gets and atomics, on memory that the library allocates and on memory that the caller registers. */
#include "support.h"

#include <sys/mman.h>

static void put_and_get(ucp_mem_map_params_t memory)
{
    struct window window = open_window(memory);
    for (size_t at = 0; at < COUNT(SIZES); at++) {
        size_t size = SIZES[at];
        unsigned char *out = patterned(size, at), *in = malloc(size + 1);
        DONE(ucp_put_nbx(ep, out, size, window.remote + 1, window.key, &PLAIN));
        DONE(at % 2 ? ucp_ep_flush_nbx(ep, &PLAIN) : ucp_worker_flush_nbx(worker, &PLAIN));
        barrier();
        CHECK(window.local[0] == 0 && has_pattern(window.local + 1, size, at) && window.local[1 + size] == 0);
        DONE(ucp_get_nbx(ep, in, size, window.remote + 1, window.key, &PLAIN));
        CHECK(has_pattern(in, size, at));
        barrier();
        free(out);
        free(in);
    }
    close_window(window);
}

CASE(puts_and_gets_of_every_size)
{
    start_pair();
    put_and_get(allocated(LARGE + 2));
    put_and_get(registered(LARGE + 2));
}

CASE(puts_gather_from_vectors_and_lists)
{
    start_pair();
    struct window one = open_window(allocated(16)), two = open_window(registered(LARGE));
    ucp_dt_iov_t pieces[] = {{"ab", 2}, {"cd", 2}};
    ucp_request_param_t param = with_datatype(ucp_dt_make_iov());
    DONE(ucp_put_nbx(ep, pieces, COUNT(pieces), one.remote, one.key, &param));

    void *buffers[] = {"ef", patterned(LARGE, 1)};
    size_t lengths[] = {3, LARGE};
    uint64_t addresses[] = {one.remote + 4, two.remote};
    ucp_rkey_h keys[] = {one.key, two.key};
    ucp_dt_local_sgl_t local = {UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS, buffers, lengths};
    ucp_dt_remote_sgl_t remote = {
        UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_LENGTHS | UCP_DT_REMOTE_SGL_FIELD_RKEYS,
        addresses, lengths, keys};
    param = with_datatype(ucp_dt_make_sgl());
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT;
    param.remote_datatype = ucp_dt_make_sgl();
    param.remote = &remote;
    param.remote_count = 2;
    DONE(ucp_put_nbx(ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param));
    param.op_attr_mask &= ~UCP_OP_ATTR_FIELD_REMOTE_COUNT;
    DONE(ucp_put_nbx(ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param));
    OK(ucp_worker_flush(worker));
    barrier();
    CHECK(!strcmp((char *)one.local, "abcdef") && has_pattern(two.local, LARGE, 1));
}

enum { PAGES = 700, PAGE = 3000, REFUSED = 300 };

/* Moves each page to or from every second one of the window. One of them lies outside it. */
static void move_pages(struct window window, unsigned char *pages, bool puts)
{
    struct outcome outcomes[PAGES] = {0};
    void *requests[PAGES];
    for (size_t at = 0; at < PAGES; at++) {
        ucp_request_param_t param = on_send(&outcomes[at]);
        param.op_attr_mask |= UCP_OP_ATTR_FLAG_MULTI_SEND | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        uint64_t remote = window.remote + 2 * PAGE * (at == REFUSED && !puts ? PAGES : at);
        requests[at] = puts ? ucp_put_nbx(ep, pages + at * PAGE, PAGE, remote, window.key, &param)
                            : ucp_get_nbx(ep, pages + at * PAGE, PAGE, remote, window.key, &param);
    }
    for (size_t at = 0; at < PAGES; at++) {
        bool is_refused = at == REFUSED && !puts;
        if (is_refused && UCS_PTR_IS_ERR(requests[at]))
            continue;
        UNTIL(outcomes[at].calls);
        EQUAL(outcomes[at].status != UCS_OK, is_refused);
        ucp_request_free(requests[at]);
    }
    DONE(ucp_ep_flush_nbx(ep, &PLAIN));
    for (size_t at = 0; at < PAGES; at++)
        CHECK(outcomes[at].calls <= 1);
}

CASE(gathered_pages_each_keep_their_own_outcome)
{
    start_pair();
    struct window window = open_window(registered(2 * PAGES * PAGE));
    unsigned char *out = patterned(PAGES * PAGE, 1), *in = kept(calloc(PAGES, PAGE));
    move_pages(window, out, true);
    barrier();
    for (size_t at = 0; at < PAGES; at++)
        CHECK(!memcmp(window.local + 2 * at * PAGE, out + at * PAGE, PAGE) && !window.local[(2 * at + 1) * PAGE]);
    move_pages(window, in, false);
    memcpy(in + REFUSED * PAGE, out + REFUSED * PAGE, PAGE);
    CHECK(has_pattern(in, PAGES * PAGE, 1));
    barrier();
}

/* Applies an atomic with `size` bytes, and returns what was there. */
static uint64_t apply(struct window window, size_t size, ucp_atomic_op_t op, uint64_t operand, uint64_t swap)
{
    ucp_request_param_t param = with_datatype(ucp_dt_make_contig(size));
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    param.reply_buffer = &swap;
    DONE(ucp_atomic_op_nbx(ep, op, &operand, 1, window.remote, window.key, &param));
    return swap;
}

CASE(every_atomic_gives_the_old_value)
{
    start_pair();
    for (int round = 0; round < 4; round++) {
        struct window window = open_window(round % 2 ? allocated(8) : registered(8));
        size_t size = round / 2 ? 8 : 4;
        EQUAL(apply(window, size, UCP_ATOMIC_OP_SWAP, 0xffffffff, 0), 0);
        EQUAL(apply(window, size, UCP_ATOMIC_OP_ADD, 0x0d, 0), 0xffffffff);
        EQUAL(apply(window, size, UCP_ATOMIC_OP_AND, 0x06, 0), size == 8 ? 0x10000000c : 0x0c);
        EQUAL(apply(window, size, UCP_ATOMIC_OP_OR, 0x05, 0), 0x04);
        EQUAL(apply(window, size, UCP_ATOMIC_OP_XOR, 0x03, 0), 0x05);
        EQUAL(apply(window, size, UCP_ATOMIC_OP_CSWAP, 0x07, 0x50), 0x06);
        EQUAL(apply(window, size, UCP_ATOMIC_OP_CSWAP, 0x06, 0x60), 0x06);
        barrier();
        EQUAL(*(uint64_t *)window.local, 0x60);
        close_window(window);
    }
}

CASE(a_peers_atomics_and_the_owners_lose_no_update)
{
    enum { ROUNDS = 20000 };
    start_pair();
    struct window window = open_window(allocated(8));
    for (int round = 0; round < ROUNDS; round++) {
        OK(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, 8, window.remote, window.key));
        __atomic_fetch_add((uint64_t *)window.local, 1, __ATOMIC_SEQ_CST);
        ucp_worker_progress(worker);
    }
    OK(ucp_ep_flush(ep));
    barrier();
    EQUAL(*(uint64_t *)window.local, 2 * ROUNDS);
}

CASE(allocated_memory_is_mapped_by_local_holders_of_its_key)
{
    start_pair();
    struct window window = open_window(allocated(4096)), other = open_window(registered(8));
    char *mapped;
    EQUAL(ucp_rkey_ptr(other.key, other.remote, (void **)&mapped), UCS_ERR_UNREACHABLE);
    if (!shm_allowed()) {
        EQUAL(ucp_rkey_ptr(window.key, window.remote, (void **)&mapped), UCS_ERR_UNREACHABLE);
        return;
    }
    EQUAL(ucp_rkey_ptr(window.key, window.remote + 4096, (void **)&mapped), UCS_ERR_INVALID_ADDR);
    OK(ucp_rkey_ptr(window.key, window.remote + 8, (void **)&mapped));

    /* None of this needs the owner to run. */
    second_pauses();
    if (first) {
        char back[4];
        strcpy(mapped, "abc");
        CHECK(ucp_get_nbx(ep, back, 4, window.remote + 8, window.key, &PLAIN) == NULL && !strcmp(back, "abc"));
        CHECK(ucp_put_nbx(ep, "def", 4, window.remote + 11, window.key, &PLAIN) == NULL);
        EQUAL(apply(window, 8, UCP_ATOMIC_OP_ADD, 5, 0), 0);
        CHECK(ucp_worker_flush_nbx(worker, &PLAIN) == NULL);
        resume_second();
    } else {
        CHECK(window.local[0] == 5 && !strcmp((char *)window.local + 8, "abcdef"));
    }
}

CASE(a_fence_keeps_a_store_behind_a_message)
{
    start_pair();
    struct window flag = open_window(allocated(8)), data = open_window(registered(LARGE));
    second_pauses();
    if (first) {
        char *mapped = "";
        ucp_rkey_ptr(flag.key, flag.remote, (void **)&mapped);
        CHECK(ucp_put_nbi(ep, patterned(LARGE, 1), LARGE, data.remote, data.key) >= 0);
        OK(ucp_worker_fence(worker));
        CHECK(ucp_put_nbi(ep, "!", 1, flag.remote, flag.key) >= 0);
        EQUAL(*mapped, 0);
        resume_second();
        DONE(ucp_worker_flush_nb(worker, 0, NULL));
    } else {
        UNTIL(__atomic_load_n(flag.local, __ATOMIC_ACQUIRE));
        CHECK(has_pattern(data.local, LARGE, 1));
    }
}

CASE(a_fence_keeps_a_put_behind_a_long_get)
{
    start_pair();
    struct window window = open_window(registered(LARGE));
    unsigned char *in = kept(malloc(LARGE));
    memcpy(window.local, patterned(LARGE, 1), LARGE);
    barrier();
    CHECK(ucp_get_nbi(ep, in, LARGE, window.remote, window.key) >= 0);
    OK(ucp_worker_fence(worker));
    DONE(ucp_put_nb(ep, "overwritten", 12, window.remote + LARGE - 12, window.key, NULL));
    DONE(ucp_ep_flush_nb(ep, 0, NULL));
    CHECK(has_pattern(in, LARGE, 1));
}

CASE(rights_and_bounds_are_enforced)
{
    start_pair();
    ucp_mem_map_params_t params = allocated(64);
    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
    params.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_READ;
    struct window readable = open_window(params), open = open_window(allocated(64));
    char byte;
    void *mapped;
    EQUAL(ucp_rkey_ptr(readable.key, readable.remote, &mapped), UCS_ERR_UNREACHABLE);
    OK(ucp_get(ep, &byte, 1, readable.remote, readable.key));
    OK(ucp_put(ep, "x", 1, readable.remote, readable.key));
    EQUAL(ucp_ep_flush(ep), UCS_ERR_INVALID_PARAM);
    EQUAL(ucp_put(ep, "xy", 2, open.remote + 63, open.key), UCS_ERR_OUT_OF_RANGE);
    EQUAL(ucp_get(ep, &byte, 1, open.remote - 1, open.key), UCS_ERR_OUT_OF_RANGE);
    EQUAL(ucp_atomic_add64(ep, 1, open.remote + 64, open.key), UCS_ERR_OUT_OF_RANGE);
    barrier();
    EQUAL(readable.local[0] | open.local[63], 0);

    OK(ucp_mem_unmap(context, readable.handle));
    barrier();
    EQUAL(ucp_get(ep, &byte, 1, readable.remote, readable.key), UCS_ERR_INVALID_PARAM);
}

CASE(a_put_to_a_dead_peers_memory_fails)
{
    struct failure failure = {0};
    start_strangers();
    ep = connect_to(far_address, watched(&failure));
    struct window window = open_window(allocated(8));
    second_dies();
    UNTIL(failure.calls);
    EQUAL(ucp_put(ep, "x", 1, window.remote, window.key), failure.status);
    EQUAL(ucp_atomic_add64(ep, 1, window.remote, window.key), failure.status);
}

CASE(memory_is_allocated_at_a_fixed_address)
{
    start_alone();
    ucp_mem_map_params_t params = allocated(1 << 20);
    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_ADDRESS;
    params.flags |= UCP_MEM_MAP_FIXED | UCP_MEM_MAP_NONBLOCK;
    params.address = mmap(NULL, params.length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct window window = open_window(params), empty = open_window(allocated(0));
    CHECK(window.local == params.address);
    OK(ucp_put(ep, "x", 1, window.remote + 5, window.key));
    OK(ucp_put(ep, NULL, 0, empty.remote, empty.key));
    OK(ucp_ep_flush(ep));
    EQUAL(window.local[5], 'x');

    ucp_mem_advise_params_t advice = {
        UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH | UCP_MEM_ADVISE_PARAM_FIELD_ADVICE,
        window.local, params.length, UCP_MADV_WILLNEED};
    OK(ucp_mem_advise(context, window.handle, &advice));
    EQUAL(ucp_mem_advise(context, empty.handle, &advice), UCS_ERR_INVALID_PARAM);

    int same, before, after;
    ucp_rkey_compare_params_t plain = {0};
    OK(ucp_rkey_compare(worker, window.key, window.key, &plain, &same));
    OK(ucp_rkey_compare(worker, window.key, empty.key, &plain, &before));
    OK(ucp_rkey_compare(worker, empty.key, window.key, &plain, &after));
    CHECK(same == 0 && before * after < 0);
    close_window(window);
}

static long locked_kilobytes(void)
{
    long kilobytes = -1;
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        sscanf(line, "VmLck: %ld", &kilobytes);
    fclose(status);
    return kilobytes;
}

CASE(memory_is_locked_while_it_is_mapped)
{
    start_alone();
    ucp_mem_map_params_t params = allocated(4096);
    params.flags |= UCP_MEM_MAP_LOCK;
    struct window window = open_window(params);
    CHECK(locked_kilobytes() >= 4);
    close_window(window);
    EQUAL(locked_kilobytes(), 0);
}

CASE(the_older_atomics_work)
{
    start_pair();
    struct window window = open_window(registered(16));
    uint64_t wide = window.remote, narrow = window.remote + 8, old;
    uint32_t half;
    OK(ucp_atomic_add64(ep, 1ull << 40, wide, window.key));
    OK(ucp_atomic_fadd64(ep, 2, wide, window.key, &old));
    EQUAL(old, 1ull << 40);
    OK(ucp_atomic_swap64(ep, 3, wide, window.key, &old));
    EQUAL(old, (1ull << 40) + 2);
    OK(ucp_atomic_cswap64(ep, 3, 12, wide, window.key, &old));
    EQUAL(old, 3);
    OK(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_XOR, 6, 8, wide, window.key));
    DONE(ucp_atomic_fetch_nb(ep, UCP_ATOMIC_FETCH_OP_FOR, 1, &old, 8, wide, window.key, NULL));
    EQUAL(old, 10);

    OK(ucp_atomic_add32(ep, 1, narrow, window.key));
    OK(ucp_atomic_fadd32(ep, 2, narrow, window.key, &half));
    EQUAL(half, 1);
    OK(ucp_atomic_swap32(ep, 7, narrow, window.key, &half));
    EQUAL(half, 3);
    OK(ucp_atomic_cswap32(ep, 7, 9, narrow, window.key, &half));
    EQUAL(half, 7);
    DONE(ucp_get_nb(ep, &half, sizeof half, narrow, window.key, NULL));
    EQUAL(half, 9);
}
