/* What a flush or a close promises, what cancelling leaves alone, and what stays bounded. */
#include "support.h"

#include <malloc.h>
#include <pthread.h>

enum { MIB = 1 << 20 };

static void let_go(ucs_status_ptr_t reply)
{
    CHECK(!UCS_PTR_IS_ERR(reply));
    if (reply)
        ucp_request_free(reply);
}

static size_t heap(void)
{
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

/* Returns when the peer has served everything so far, but for messages that it has no room for. */
static void round_trip(void)
{
    char byte = 0;
    DONE(ucp_tag_send_nbx(ep, &byte, 1, 99, &PLAIN));
    DONE(ucp_tag_recv_nbx(worker, &byte, 1, 99, EXACT, &PLAIN));
}

CASE(a_flush_waits_until_the_receiver_has_room_for_every_eager_message)
{
    enum { SENT = 3000, SIZE = 1000 };
    setenv("SELVEDGE_PAYLOAD_BUDGET", "1m", 1);
    start_pair();
    unsigned char *bytes = patterned(SIZE, 1), back[SIZE];
    for (int number = 0; first && number < SENT; number++)
        let_go(ucp_tag_send_nbx(ep, bytes, SIZE, 1, &PLAIN));
    void *flush = first ? ucp_worker_flush_nbx(worker, &PLAIN) : NULL;
    round_trip();
    CHECK(!first || ucp_request_check_status(flush) == UCS_INPROGRESS);
    barrier();
    /* The rest fits the budget, so the flush ends although no receive takes it. */
    for (int number = 0; !first && number < SENT - 500; number++)
        DONE(ucp_tag_recv_nbx(worker, back, SIZE, 1, EXACT, &PLAIN));
    DONE(flush);
    if (first) {
        DONE(ucp_ep_close_nbx(ep, &FORCE));
        ep = NULL;
    }
    barrier();
    for (int number = 0; !first && number < 500; number++) {
        DONE(ucp_tag_recv_nbx(worker, back, SIZE, 1, EXACT, &PLAIN));
        CHECK(has_pattern(back, SIZE, 1));
    }
}

CASE(a_flush_waits_for_a_matched_rendezvous_and_for_no_other)
{
    start_pair();
    unsigned char *out = patterned(LARGE, 2), *in = kept(malloc(LARGE));
    void *matched = ucp_tag_recv_nbx(worker, in, LARGE, 1, EXACT, &PLAIN);
    barrier();
    void *sends[] = {ucp_tag_send_nbx(ep, out, LARGE, 2, &PLAIN), ucp_tag_send_nbx(ep, out, LARGE, 1, &PLAIN)};
    DONE(ucp_ep_flush_nbx(ep, &PLAIN));
    EQUAL(ucp_request_check_status(sends[0]), UCS_INPROGRESS);
    OK(ucp_request_check_status(sends[1]));
    barrier();
    DONE(matched);
    DONE(ucp_tag_recv_nbx(worker, in, LARGE, 2, EXACT, &PLAIN));
    DONE(sends[0]);
    DONE(sends[1]);
}

CASE(a_close_fails_when_nobody_receives_what_it_holds)
{
    setenv("SELVEDGE_CLOSE_TIMEOUT", "200ms", 1);
    start_pair();
    struct outcome sent = {0};
    ucp_request_param_t param = on_send(&sent);
    void *send = ucp_tag_send_nbx(ep, patterned(LARGE, 1), LARGE, 1, &param);
    EQUAL(finish(ucp_ep_close_nbx(ep, &PLAIN)), UCS_ERR_TIMED_OUT);
    CHECK(sent.calls == 1 && sent.status == UCS_ERR_TIMED_OUT);
    ucp_request_free(send);
    ep = connect_to(far_address, (ucp_ep_params_t){0});
    round_trip();
    CHECK(!ucp_tag_probe_nb(worker, 1, EXACT, 0, &(ucp_tag_recv_info_t){0}));
}

CASE(a_flush_reports_a_failure_once_unless_its_request_did)
{
    start_pair();
    struct window window = open_window(registered(4096));
    OK(ucp_mem_unmap(context, window.handle));
    barrier();
    char bytes[64];
    for (int of_worker = 0; of_worker < 2; of_worker++) {
        /* Freed before it fails, freed unseen after it has failed, and seen. */
        for (int way = 0; way < 3; way++) {
            void *get = ucp_get_nbx(ep, bytes, sizeof bytes, window.remote, window.key, &PLAIN);
            if (way == 0)
                let_go(get);
            EQUAL(finish(ucp_get_nbx(ep, bytes, 1, window.remote, window.key, &PLAIN)), UCS_ERR_INVALID_PARAM);
            if (way == 2)
                EQUAL(ucp_request_check_status(get), UCS_ERR_INVALID_PARAM);
            if (way != 0)
                let_go(get);
            void *flush = of_worker ? ucp_worker_flush_nbx(worker, &PLAIN) : ucp_ep_flush_nbx(ep, &PLAIN);
            EQUAL(finish(flush), way == 2 ? UCS_OK : UCS_ERR_INVALID_PARAM);
            DONE(ucp_ep_flush_nbx(ep, &PLAIN));
        }
    }
    /* A refused put is its own endpoint's affair. */
    ucp_ep_h other = connect_to(far_address, (ucp_ep_params_t){0});
    DONE(ucp_put_nbx(ep, bytes, 8, window.remote, window.key, &PLAIN));
    DONE(ucp_ep_close_nbx(other, &PLAIN));
    EQUAL(finish(ucp_ep_flush_nbx(ep, &PLAIN)), UCS_ERR_INVALID_PARAM);
    ucp_rkey_destroy(window.key);
}

CASE(a_forced_close_cancels_its_own_work_and_no_other)
{
    start_pair();
    struct window window = open_window(registered(LARGE));
    unsigned char *out = patterned(LARGE, 3), *fetched = kept(malloc(LARGE));
    round_trip();
    if (first) {
        second_pauses();
        ucp_ep_h doomed = connect_to(far_address, (ucp_ep_params_t){0});
        void *kept = ucp_tag_send_nbx(ep, out, LARGE, 1, &PLAIN);
        void *cancelled[] = {
            ucp_tag_send_sync_nbx(doomed, out, 8, 2, &PLAIN),
            ucp_tag_send_nbx(doomed, out, LARGE, 2, &PLAIN),
            ucp_get_nbx(doomed, fetched, LARGE, window.remote, window.key, &PLAIN),
            ucp_put_nbx(doomed, out, LARGE, window.remote, window.key, &PLAIN),
            ucp_ep_flush_nbx(doomed, &PLAIN),
        };
        DONE(ucp_ep_close_nbx(doomed, &FORCE));
        for (size_t at = 0; at < COUNT(cancelled); at++) {
            ucs_status_t status = finish(cancelled[at]);
            /* A socket may have taken all of the put. */
            CHECK(status == UCS_ERR_CANCELED || (at == 3 && status == UCS_OK));
        }
        memset(fetched, 7, LARGE);
        resume_second();
        round_trip();
        DONE(kept);
        for (size_t at = 0; at < LARGE; at++)
            EQUAL(fetched[at], 7);
    } else {
        second_pauses();
        round_trip();
        CHECK(!ucp_tag_probe_nb(worker, 2, EXACT, 0, &(ucp_tag_recv_info_t){0}));
        DONE(ucp_tag_recv_nbx(worker, fetched, LARGE, 1, EXACT, &PLAIN));
        CHECK(has_pattern(fetched, LARGE, 3));
    }
    close_window(window);
}

CASE(unmapping_local_memory_ends_the_operations_that_name_it)
{
    start_pair();
    struct window window = open_window(registered(LARGE));
    round_trip();
    second_pauses();
    if (first) {
        unsigned char *local = kept(malloc(2 * LARGE));
        ucp_mem_map_params_t mapping = {
            .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
            .address = local,
            .length = 2 * LARGE,
        };
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH};
        OK(ucp_mem_map(context, &mapping, &param.memh));
        void *requests[] = {
            ucp_get_nbx(ep, local, 8, window.remote, window.key, &param),
            ucp_get_nbx(ep, local, LARGE, window.remote, window.key, &param),
            ucp_tag_recv_nbx(worker, local + LARGE, LARGE, 1, EXACT, &param),
        };
        OK(ucp_mem_unmap(context, param.memh));
        memset(local, 7, 2 * LARGE);
        resume_second();
        for (size_t at = 0; at < COUNT(requests); at++)
            EQUAL(finish(requests[at]), UCS_ERR_CANCELED);
        round_trip();
        DONE(ucp_ep_flush_nbx(ep, &PLAIN));
        for (size_t at = 0; at < 2 * LARGE; at++)
            EQUAL(local[at], 7);
    } else {
        DONE(ucp_tag_send_nbx(ep, "late", 4, 1, &PLAIN));
        round_trip();
    }
    close_window(window);
}

CASE(a_fence_does_not_wait_for_an_unmatched_send)
{
    start_pair();
    struct window window = open_window(registered(LARGE));
    unsigned char *out = patterned(LARGE, 1), *in = kept(malloc(LARGE)), one = 1;
    window.local[0] = 0;
    barrier();
    void *send = ucp_tag_send_nbx(ep, out, LARGE, 1, &PLAIN);
    void *get = ucp_get_nbx(ep, in, LARGE, window.remote, window.key, &PLAIN);
    OK(ucp_worker_fence(worker));
    DONE(ucp_put_nbx(ep, &one, 1, window.remote, window.key, &PLAIN));
    UNTIL(*(volatile unsigned char *)window.local);
    DONE(get);
    EQUAL(in[0], 0);
    DONE(ucp_tag_recv_nbx(worker, in, LARGE, 1, EXACT, &PLAIN));
    DONE(send);
    close_window(window);
}

static void wait_for_the_other(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *other)
{
    UNTIL(ucp_request_check_status(*(void **)other) != UCS_INPROGRESS);
}

CASE(a_callback_that_polls_sees_requests_that_ended_with_its_own)
{
    start_alone();
    char bytes[2];
    void *second;
    ucp_request_param_t waits = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
        .cb.recv = wait_for_the_other,
        .user_data = &second,
    };
    round_trip();
    void *request = ucp_tag_recv_nbx(worker, bytes, 1, 1, EXACT, &waits);
    second = ucp_tag_recv_nbx(worker, bytes + 1, 1, 1, EXACT, &PLAIN);
    let_go(ucp_tag_send_nbx(ep, "a", 1, 1, &PLAIN));
    let_go(ucp_tag_send_nbx(ep, "b", 1, 1, &PLAIN));
    DONE(request);
    DONE(second);
}

static int handled;
static size_t most_heap;

static ucs_status_t take_in_order(void *unused, const void *header, size_t header_length, void *data, size_t length,
                                  const ucp_am_recv_param_t *param)
{
    CHECK(!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) && has_pattern(data, length, 1));
    CHECK(header_length == 8192 && !memcmp(header, &handled, sizeof handled));
    handled++;
    most_heap = heap() > most_heap ? heap() : most_heap;
    return UCS_OK;
}

CASE(eager_active_messages_come_whole_and_in_order_within_the_budget)
{
    enum { SENT = 400 };
    setenv("SELVEDGE_PAYLOAD_BUDGET", "1m", 1);
    start_pair();
    set_handler(1, take_in_order, NULL);
    unsigned char *bytes = patterned(MIB, 1);
    round_trip();
    size_t before = heap();
    /* Unmatched messages take all of the budget first. */
    for (int number = 0; first && number < 1200; number++)
        let_go(ucp_tag_send_nbx(ep, bytes, 1000, 1, &PLAIN));
    for (int number = 0; first && number < SENT; number++) {
        static int header[2048];
        header[0] = number;
        ucp_request_param_t param = with_flags(number % 8 ? 0 : UCP_AM_SEND_FLAG_EAGER);
        let_go(ucp_am_send_nbx(ep, 1, header, sizeof header, bytes, number % 8 ? number : MIB, &param));
    }
    UNTIL(first || handled == SENT);
    CHECK(first || most_heap < before + 16 * MIB);
    for (int number = 0; !first && number < 1200; number++)
        DONE(ucp_tag_recv_nbx(worker, bytes, 1000, 1, EXACT, &PLAIN));
}

CASE(an_unread_stream_stays_with_its_sender)
{
    enum { SIZE = 40 * MIB };
    setenv("SELVEDGE_PAYLOAD_BUDGET", "1m", 1);
    start_pair();
    unsigned char *bytes = patterned(SIZE, first);
    round_trip();
    size_t before = heap(), length;
    void *send = first ? ucp_stream_send_nbx(ep, bytes, SIZE, &PLAIN) : NULL;
    for (int round = 0; round < 50; round++)
        round_trip();
    CHECK(heap() < before + 8 * MIB);
    barrier();
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    DONE(first ? send : ucp_stream_recv_nbx(ep, bytes, SIZE, &length, &all));
    CHECK(has_pattern(bytes, SIZE, 1));
}

/* A generic datatype of 12-byte elements, whose functions insist on the program's own thread and on whole elements. */
enum { ELEMENT = 12, ELEMENTS = 4 * MIB };
static pthread_t owner;

static void *begin_pass(void *context, const void *buffer, size_t count) { return (void *)buffer; }
static void *begin_unpacking(void *context, void *buffer, size_t count) { return buffer; }
static size_t whole_size(void *state) { return (size_t)ELEMENT * ELEMENTS; }
static void end_pass(void *state) { CHECK(pthread_equal(owner, pthread_self())); }

static size_t pack_elements(void *state, size_t offset, void *to, size_t room)
{
    CHECK(pthread_equal(owner, pthread_self()) && offset % ELEMENT == 0);
    most_heap = heap() > most_heap ? heap() : most_heap;
    memcpy(to, (char *)state + offset, room / ELEMENT * ELEMENT);
    return room / ELEMENT * ELEMENT;
}

static ucs_status_t unpack_elements(void *state, size_t offset, const void *from, size_t length)
{
    CHECK(pthread_equal(owner, pthread_self()) && offset % ELEMENT == 0 && length % ELEMENT == 0);
    most_heap = heap() > most_heap ? heap() : most_heap;
    memcpy((char *)state + offset, from, length);
    return UCS_OK;
}

CASE(generic_data_costs_no_copy_of_itself_while_either_side_computes)
{
    start_pair();
    owner = pthread_self();
    ucp_generic_dt_ops_t ops = {begin_pass, begin_unpacking, whole_size, pack_elements, unpack_elements, end_pass};
    ucp_datatype_t datatype;
    OK(ucp_dt_create_generic(&ops, NULL, &datatype));
    ucp_request_param_t param = with_datatype(datatype);
    for (int sleeper = 0; sleeper < 2; sleeper++) {
        unsigned char *bytes = patterned(whole_size(NULL), first ? sleeper : 9);
        round_trip();
        size_t before = heap();
        most_heap = 0;
        void *request = first ? ucp_tag_send_nbx(ep, bytes, 1, 1, &param)
                              : ucp_tag_recv_nbx(worker, bytes, 1, 1, EXACT, &param);
        if (first == sleeper)
            usleep(200000);
        DONE(request);
        CHECK(most_heap < before + 16 * MIB && has_pattern(bytes, whole_size(NULL), sleeper));
        free(bytes);
    }
    ucp_dt_destroy(datatype);
}

static ucs_status_t keep_reply_ep(void *kept, const void *header, size_t header_length, void *data, size_t length,
                                  const ucp_am_recv_param_t *param)
{
    *(ucp_ep_h *)kept = param->reply_ep;
    return UCS_OK;
}

CASE(a_reply_endpoint_outlives_its_peer_at_little_cost)
{
    start_alone();
    ucp_ep_h reply_ep = NULL, oldest = NULL;
    set_handler(1, keep_reply_ep, &reply_ep);
    ucp_request_param_t reply = with_flags(UCP_AM_SEND_FLAG_REPLY);
    size_t before = 0;
    for (int client = 0; client < 1020; client++) {
        ucp_worker_h server = worker;
        OK(ucp_worker_create(context, &worker_params, &worker));
        ucp_ep_h to_server = connect_to(far_address, (ucp_ep_params_t){0});
        DONE(ucp_am_send_nbx(to_server, 1, NULL, 0, "x", 1, &reply));
        ucp_worker_h own = worker;
        worker = server;
        UNTIL(reply_ep);
        ucp_worker_destroy(own);
        UNTIL(finish(ucp_am_send_nbx(reply_ep, 1, NULL, 0, "y", 1, &PLAIN)) != UCS_OK);
        ucp_worker_progress(worker);
        oldest = oldest ? oldest : reply_ep;
        reply_ep = NULL;
        before = client == 19 ? heap() : before;
    }
    /* The allocator's own caches vary by some 20 kB, so it takes many clients to show what each costs. */
    CHECK(heap() < before + 1000 * 400);
    CHECK(UCS_PTR_IS_ERR(ucp_am_send_nbx(oldest, 1, NULL, 0, "y", 1, &PLAIN)));
}

CASE(a_send_that_must_finish_at_once_succeeds_when_retried)
{
    start_pair();
    ucp_request_param_t now = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    char byte = 0;
    if (first)
        UNTIL(ucp_tag_send_nbx(ep, &byte, 1, 1, &now) == NULL);
    else
        DONE(ucp_tag_recv_nbx(worker, &byte, 1, 1, EXACT, &PLAIN));
}
