/* Active messages. */
#include "support.h"

/* What a handler has seen. It keeps the data, and returns `verdict`. */
struct arrival {
    int calls;
    ucs_status_t verdict;
    char header[4096];
    size_t header_length, length;
    void *data;
    uint64_t attributes;
    ucp_ep_h reply_ep;
};

static ucs_status_t note(void *argument, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param)
{
    struct arrival *arrival = argument;
    arrival->calls++;
    memcpy(arrival->header, header, header_length);
    arrival->header_length = header_length;
    arrival->data = data;
    arrival->length = length;
    arrival->attributes = param->recv_attr;
    arrival->reply_ep = param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP ? param->reply_ep : NULL;
    return arrival->verdict;
}

CASE(kept_data_of_every_size_is_received_later)
{
    start_pair();
    struct arrival arrival = {.verdict = UCS_INPROGRESS};
    set_handler(65535, note, &arrival);
    const unsigned protocols[] = {0, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV};
    for (int round = 0; round < COUNT(SIZES) * COUNT(protocols); round++) {
        size_t size = SIZES[round / COUNT(protocols)], header_length = round % 2 ? sizeof arrival.header : round;
        unsigned char *header = patterned(header_length, 1), *out = patterned(size, round), *in = malloc(size + 1);
        struct outcome outcome = {0};
        ucp_request_param_t param = with_flags(protocols[round % COUNT(protocols)]), receiving = on_length(&outcome);

        barrier();
        void *send = ucp_am_send_nbx(ep, 65535, header, header_length, out, size, &param);
        free(header);
        UNTIL(arrival.calls == round + 1);
        CHECK(arrival.header_length == header_length && has_pattern(arrival.header, header_length, 1));
        EQUAL(arrival.length, size);
        if (param.flags)
            EQUAL(arrival.attributes,
                  param.flags == UCP_AM_SEND_FLAG_RNDV ? UCP_AM_RECV_ATTR_FLAG_RNDV : UCP_AM_RECV_ATTR_FLAG_DATA);
        if (arrival.attributes & UCP_AM_RECV_ATTR_FLAG_DATA)
            CHECK(has_pattern(arrival.data, size, round));
        DONE(ucp_am_recv_data_nbx(worker, arrival.data, in, size, &receiving));
        DONE(send);
        CHECK(outcome.calls == 1 && outcome.length == size && has_pattern(in, size, round));
        free(out);
        free(in);
    }
}

enum { BURST = 150, BURST_SIZE = 100000 };
static int burst_started;
static struct outcome burst_received;
static unsigned char (*burst)[BURST_SIZE];

static ucs_status_t receive_in_handler(void *unused, const void *header, size_t header_length, void *data,
                                       size_t length, const ucp_am_recv_param_t *param)
{
    ucp_request_param_t receiving = on_length(&burst_received);
    int number = burst_started++;
    CHECK(!memcmp(header, &number, sizeof number));
    ucp_request_release(ucp_am_recv_data_nbx(worker, data, burst[number], length, &receiving));
    return number % 2 ? UCS_OK : UCS_INPROGRESS;
}

CASE(a_burst_that_runs_out_of_room_resumes_and_completes_once)
{
    start_pair();
    static struct outcome sent[BURST];
    burst = malloc(BURST * sizeof *burst);
    set_handler(0, receive_in_handler, NULL);
    DONE(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN));
    DONE(ucp_ep_flush_nbx(ep, &PLAIN));
    second_pauses();
    if (first) {
        for (int number = 0; number < BURST; number++) {
            ucp_request_param_t param = on_send(&sent[number]);
            unsigned char *out = patterned(BURST_SIZE, number);
            ucp_request_release(ucp_am_send_nbx(ep, 0, &number, sizeof number, out, BURST_SIZE, &param));
        }
        resume_second();
    } else {
        UNTIL(burst_received.calls == BURST);
    }
    for (int number = 0; first && number < BURST; number++)
        UNTIL(sent[number].calls);
    barrier();
    for (int number = 0; number < BURST; number++)
        CHECK(first ? sent[number].calls == 1 && sent[number].status == UCS_OK
                    : has_pattern(burst[number], BURST_SIZE, number));
}

CASE(a_rendezvous_sender_hears_the_handlers_verdict)
{
    start_pair();
    struct arrival arrival = {0};
    ucp_request_param_t param = with_flags(UCP_AM_SEND_FLAG_RNDV);
    set_handler(1, note, &arrival);
    const ucs_status_t verdicts[] = {UCS_OK, UCS_ERR_NO_MEMORY, UCS_INPROGRESS};
    for (int at = 0; at < COUNT(verdicts); at++) {
        arrival.verdict = verdicts[at];
        barrier();
        void *send = ucp_am_send_nbx(ep, 1, NULL, 0, "payload", 8, &param);
        UNTIL(arrival.calls == at + 1);
        if (arrival.verdict == UCS_INPROGRESS)
            ucp_am_data_release(worker, arrival.data);
        EQUAL(finish(send), arrival.verdict == UCS_INPROGRESS ? UCS_OK : arrival.verdict);
    }
    /* A message for which there is no handler is dropped. */
    DONE(ucp_am_send_nbx(ep, 2, NULL, 0, "payload", 8, &param));
    EQUAL(arrival.calls, COUNT(verdicts));
}

CASE(the_reply_endpoint_is_the_one_created_in_the_same_turn)
{
    start_strangers();
    struct arrival arrival = {0};
    ucp_request_param_t reply = with_flags(UCP_AM_SEND_FLAG_REPLY);
    set_handler(1, note, &arrival);
    barrier();
    ucp_ep_h one = connect_to(far_address, (ucp_ep_params_t){0});
    if (first) {
        ep = connect_to(far_address, (ucp_ep_params_t){0});
        DONE(ucp_am_send_nbx(ep, 1, NULL, 0, NULL, 0, &reply));
        UNTIL(arrival.calls);
        CHECK(arrival.reply_ep == ep);
    } else {
        /* This one replies before it has created its second endpoint. */
        UNTIL(arrival.calls);
        CHECK(arrival.reply_ep && arrival.reply_ep != one);
        DONE(ucp_am_send_nbx(arrival.reply_ep, 1, NULL, 0, NULL, 0, &reply));
        ep = connect_to(far_address, (ucp_ep_params_t){0});
        CHECK(ep == arrival.reply_ep);
    }
}

CASE(data_is_aligned_as_the_worker_asks)
{
    worker_params.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT;
    worker_params.am_alignment = 4096;
    start_alone();
    struct arrival arrival = {.verdict = UCS_INPROGRESS};
    set_handler(1, note, &arrival);
    for (int round = 0; round < 8; round++) {
        DONE(ucp_am_send_nbx(ep, 1, "odd", 3, patterned(round * 100, round), round * 100, &PLAIN));
        UNTIL(arrival.calls == round + 1);
        EQUAL((uintptr_t)arrival.data % 4096, 0);
        CHECK(has_pattern(arrival.data, round * 100, round));
        ucp_am_data_release(worker, arrival.data);
    }
}

static ucs_status_t older_handler(void *argument, void *data, size_t length, ucp_ep_h reply_ep, unsigned flags)
{
    CHECK(reply_ep == ep && flags == UCP_CB_PARAM_FLAG_DATA && has_pattern(data, length, 1));
    *(size_t *)argument += length;
    return UCS_OK;
}

CASE(an_older_handler_always_gets_the_whole_message)
{
    start_pair();
    size_t received = 0;
    OK(ucp_worker_set_am_handler(worker, 3, older_handler, &received, UCP_AM_FLAG_WHOLE_MSG));
    barrier();
    DONE(ucp_am_send_nb(ep, 3, patterned(10, 1), 10, ucp_dt_make_contig(1), NULL, UCP_AM_SEND_REPLY));
    DONE(ucp_am_send_nb(ep, 3, patterned(LARGE, 1), LARGE, ucp_dt_make_contig(1), NULL, UCP_AM_SEND_REPLY));
    UNTIL(received == 10 + LARGE);
}
