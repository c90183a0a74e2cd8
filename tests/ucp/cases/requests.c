/* How requests complete, and whose memory they are. */
#include "support.h"

#include <sys/wait.h>

CASE(a_small_send_completes_at_once_unless_that_is_denied)
{
    start_pair();
    long value = 7;
    struct outcome outcome = {0};
    ucp_request_param_t param = on_send(&outcome);
    DONE(ucp_tag_send_nbx(ep, &value, sizeof value, 1, &PLAIN));
    DONE(ucp_ep_flush_nbx(ep, &PLAIN));

    void *request = ucp_tag_send_nbx(ep, &value, sizeof value, 1, &param);
    CHECK(UCS_PTR_IS_PTR(request));
    DONE(request);
    EQUAL(outcome.calls, 1);

    param.op_attr_mask &= ~UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    CHECK(ucp_tag_send_nbx(ep, &value, sizeof value, 1, &param) == NULL);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    CHECK(ucp_tag_send_nbx(ep, &value, sizeof value, 1, &param) == NULL);
    EQUAL(finish(ucp_tag_send_nbx(ep, kept(malloc(LARGE)), LARGE, 1, &param)), UCS_ERR_NO_RESOURCE);
    EQUAL(outcome.calls, 1);
}

CASE(a_receive_of_a_waiting_message_completes_at_once)
{
    start_alone();
    char text[8];
    ucp_tag_recv_info_t info, probed;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_RECV_INFO, .recv_info.tag_info = &info};
    DONE(ucp_tag_send_nbx(ep, "abc", 4, 9, &PLAIN));
    UNTIL(ucp_tag_probe_nb(worker, 9, EXACT, 0, &probed));
    CHECK(ucp_tag_recv_nbx(worker, text, sizeof text, 0, 0, &param) == NULL);
    EQUAL(info.sender_tag, 9);
    EQUAL(info.length, 4);
    CHECK(!strcmp(text, "abc"));
}

CASE(a_request_may_lie_in_the_callers_memory)
{
    start_alone();
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    unsigned char *room = patterned(attr.request_size + 16, 0), *request = room + 8 + attr.request_size;
    unsigned char guard = *request;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST, .request = request};
    ucp_tag_recv_info_t info;
    char text[8];

    CHECK(ucp_tag_recv_nbx(worker, text, sizeof text, 1, EXACT, &param) == request);
    DONE(ucp_tag_send_nbx(ep, "ab", 3, 1, &PLAIN));
    UNTIL(ucp_tag_recv_request_test(request, &info) == UCS_OK);
    EQUAL(info.length, 3);

    /* Open MPI ignores the reply and tests its request, even if the message was waiting. */
    DONE(ucp_tag_send_nbx(ep, "abcd", 5, 1, &PLAIN));
    UNTIL(ucp_tag_probe_nb(worker, 1, EXACT, 0, &info));
    ucp_tag_recv_nbx(worker, text, sizeof text, 1, EXACT, &param);
    info.length = 0;
    OK(ucp_request_test(request, &info));
    EQUAL(info.length, 5);
    CHECK(has_pattern(room, 8, 0) && *request == guard);
}

static int inits, cleanups;

static void init_request(void *request)
{
    inits++;
    strcpy(request, "the caller's part");
}

static void clean_request(void *request)
{
    cleanups++;
    CHECK(!strcmp(request, "the caller's part"));
}

CASE(the_callers_part_is_set_up_once_and_outlives_the_worker)
{
    context_params.field_mask |=
        UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP;
    context_params.request_size = 100;
    context_params.request_init = init_request;
    context_params.request_cleanup = clean_request;
    start_alone();
    for (int round = 0; round < 100; round++) {
        void *request = ucp_tag_recv_nbx(worker, NULL, 0, 1, EXACT, &PLAIN);
        CHECK(!strcmp(request, "the caller's part"));
        DONE(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN));
        DONE(request);
    }
    CHECK(inits <= 2);

    /* Open MPI does this with partitioned requests. */
    void *forgotten = ucp_tag_recv_nbx(worker, NULL, 0, 2, EXACT, &PLAIN);
    stop();
    EQUAL(cleanups, inits - 1);
    CHECK(!strcmp(forgotten, "the caller's part"));
    EQUAL(ucp_request_check_status(forgotten), UCS_ERR_CANCELED);
    ucp_request_free(forgotten);
}

CASE(freeing_silences_a_callback_and_releasing_does_not)
{
    start_alone();
    struct outcome freed = {0}, released = {0};
    ucp_request_param_t silent = on_tag(&freed), heard = on_tag(&released);
    char one = 0, two = 0;
    ucp_request_free(ucp_tag_recv_nbx(worker, &one, 1, 1, EXACT, &silent));
    ucp_request_release(ucp_tag_recv_nbx(worker, &two, 1, 1, EXACT, &heard));
    DONE(ucp_tag_send_nbx(ep, "1", 1, 1, &PLAIN));
    DONE(ucp_tag_send_nbx(ep, "2", 1, 1, &PLAIN));
    UNTIL(released.calls);
    CHECK(one == '1' && two == '2');
    EQUAL(freed.calls, 0);
}

CASE(cancelling_completes_that_receive_alone)
{
    start_alone();
    struct outcome cancelled = {0}, other = {0};
    ucp_request_param_t param = on_tag(&cancelled), other_param = on_tag(&other);
    void *request = ucp_tag_recv_nbx(worker, NULL, 0, 1, EXACT, &param);
    void *other_request = ucp_tag_recv_nbx(worker, NULL, 0, 1, EXACT, &other_param);
    ucp_request_cancel(worker, request);
    ucp_request_cancel(worker, request);
    EQUAL(cancelled.calls, 1);
    EQUAL(finish(request), UCS_ERR_CANCELED);

    DONE(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN));
    UNTIL(other.calls);
    ucp_request_cancel(worker, other_request);
    DONE(other_request);
    EQUAL(other.calls, 1);
}

CASE(sends_to_a_stopped_peer_wait_in_line)
{
    enum { MANY = 20000 };
    static long values[MANY];
    static void *requests[MANY];
    start_pair();
    second_pauses();
    if (first) {
        for (long at = 0; at < MANY; at++) {
            values[at] = at;
            requests[at] = ucp_tag_send_nbx(ep, &values[at], sizeof(long), 1, &PLAIN);
            CHECK(!UCS_PTR_IS_ERR(requests[at]));
        }
        CHECK(UCS_PTR_IS_PTR(requests[MANY - 1]));
        resume_second();
    }
    for (long at = 0; at < MANY; at++) {
        DONE(first ? requests[at] : ucp_tag_recv_nbx(worker, &values[at], sizeof(long), 1, EXACT, &PLAIN));
        EQUAL(values[at], at);
    }
}

static void *closing;

static void answer_and_close(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user_data)
{
    OK(status);
    ucp_request_free(request);
    void *sent = ucp_tag_send_nbx(ep, "bye", 4, 2, &PLAIN);
    if (UCS_PTR_IS_PTR(sent))
        ucp_request_free(sent);
    closing = ucp_ep_close_nbx(ep, &PLAIN);
    ep = NULL;
}

CASE(a_callback_may_send_and_close_its_endpoint)
{
    start_pair();
    if (first) {
        ucp_request_param_t param = {
            .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
            .cb.recv = answer_and_close,
        };
        ucp_tag_recv_nbx(worker, NULL, 0, 1, EXACT, &param);
        UNTIL(!ep);
        DONE(closing);
    } else {
        char text[4];
        DONE(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN));
        DONE(ucp_tag_recv_nbx(worker, text, sizeof text, 2, EXACT, &PLAIN));
        CHECK(!strcmp(text, "bye"));
    }
}

CASE(callbacks_wait_for_the_callers_own_progress)
{
    start_pair();
    if (first) {
        /* The service thread takes the message, and then the put, while we make no call. */
        struct outcome outcome = {0};
        ucp_request_param_t param = on_tag(&outcome);
        struct window window = open_window(registered(1));
        void *request = ucp_tag_recv_nbx(worker, NULL, 0, 1, EXACT, &param);
        tell("", 1);
        while (!__atomic_load_n(window.local, __ATOMIC_ACQUIRE))
            usleep(1000);
        EQUAL(outcome.calls, 0);
        EQUAL(ucp_request_check_status(request), UCS_INPROGRESS);
        CHECK(ucp_worker_progress(worker));
        EQUAL(outcome.calls, 1);
        DONE(request);
    } else {
        char posted;
        struct window window = open_window(registered(1));
        hear(&posted, 1);
        DONE(ucp_tag_send_sync_nbx(ep, NULL, 0, 1, &PLAIN));
        OK(ucp_put(ep, "x", 1, window.remote, window.key));
    }
}

CASE(a_request_describes_itself)
{
    start_alone();
    char text[5];
    void *request = ucp_tag_recv_nbx(worker, NULL, 0, 1, EXACT, &PLAIN);
    ucp_request_attr_t attr = {
        .field_mask = UCP_REQUEST_ATTR_FIELD_STATUS | UCP_REQUEST_ATTR_FIELD_INFO_STRING |
                      UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE,
        .debug_string = text,
        .debug_string_size = sizeof text,
    };
    OK(ucp_request_query(request, &attr));
    EQUAL(attr.status, UCS_INPROGRESS);
    CHECK(!strcmp(text, "selv"));
    CHECK(!ucp_request_is_completed(request));
    ucp_request_cancel(worker, request);
    CHECK(ucp_request_is_completed(request));
    ucp_request_free(request);
    CHECK(ucp_request_alloc(worker) == NULL);
}

CASE(a_forked_child_gets_errors_and_leaves_its_parent_alone)
{
    start_alone();
    struct window window = open_window(allocated(8));
    int status;
    pid_t child = fork();
    if (!child) {
        CHECK(UCS_PTR_IS_ERR(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN)));
        EQUAL(ucp_worker_progress(worker), 0);
        exit(0);
    }
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
    DONE(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN));
    DONE(ucp_tag_recv_nbx(worker, NULL, 0, 1, EXACT, &PLAIN));
    close_window(window);
}

/* MPICH does this when it cancels a send that it never gave to UCP. */
CASE(cancelling_what_is_no_request_writes_nothing)
{
    start_alone();
    _Alignas(16) unsigned char memory[1024];
    for (int byte = 0; byte < 256; byte++) {
        memset(memory, byte, sizeof memory);
        ucp_request_cancel(worker, memory + sizeof memory / 2);
        for (size_t at = 0; at < sizeof memory; at++)
            EQUAL(memory[at], byte);
    }
}
