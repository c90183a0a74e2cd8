/* Byte streams. */
#include "support.h"

static size_t read_some(ucp_ep_h from, void *buffer, size_t count, ucp_request_param_t param)
{
    size_t length;
    void *request = ucp_stream_recv_nbx(from, buffer, count, &length, &param);
    if (UCS_PTR_IS_PTR(request))
        UNTIL(ucp_stream_recv_request_test(request, &length) != UCS_INPROGRESS);
    DONE(request);
    return length;
}

CASE(a_stream_keeps_its_bytes_and_not_their_boundaries)
{
    start_pair();
    size_t total = 0, done = 0;
    for (size_t at = 0; at < COUNT(SIZES); at++)
        total += SIZES[at];
    unsigned char *out = patterned(total, 1), *in = kept(malloc(total));

    /* Both sides send everything before either reads. */
    for (size_t at = COUNT(SIZES); at--; done += SIZES[at])
        DONE(ucp_stream_send_nbx(ep, out + done, SIZES[at], &PLAIN));
    done = read_some(ep, in, LARGE + 5, with_flags(UCP_STREAM_RECV_FLAG_WAITALL));
    EQUAL(done, LARGE + 5);
    while (done < total)
        done += read_some(ep, in + done, total - done < 9999 ? total - done : 9999, PLAIN);
    CHECK(has_pattern(in, total, 1));
}

CASE(a_stream_gives_whole_elements)
{
    start_alone();
    char in[13] = {0};
    ucp_request_param_t words = with_datatype(ucp_dt_make_contig(4));
    DONE(ucp_stream_send_nb(ep, "abcdef", 6, ucp_dt_make_contig(1), NULL, 0));
    EQUAL(read_some(ep, in, 3, words), 4);

    size_t length;
    void *request = ucp_stream_recv_nb(ep, in + 4, 2, words.datatype, NULL, &length, 0);
    CHECK(UCS_PTR_IS_PTR(request));
    DONE(ucp_stream_send_nbx(ep, "ghi", 3, &PLAIN));
    DONE(request);
    CHECK(!strcmp(in, "abcdefgh"));
}

CASE(polling_finds_the_endpoint_whose_data_is_read_in_place)
{
    start_pair();
    char marker;
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_USER_DATA, .user_data = &marker};
    ucp_ep_h other = connect_to(far_address, params);
    ucp_stream_poll_ep_t ready[2];
    size_t length;
    char start;
    EQUAL(ucp_stream_worker_poll(worker, ready, COUNT(ready), 0), 0);
    barrier();

    DONE(ucp_stream_send_nbx(other, "-text", 6, &PLAIN));
    UNTIL(ucp_stream_worker_poll(worker, ready, COUNT(ready), 0) == 1);
    CHECK(ready[0].ep == other && ready[0].user_data == &marker);
    CHECK(ucp_stream_recv_data_nb(ep, &length) == NULL);
    EQUAL(read_some(other, &start, 1, PLAIN), 1);
    char *data = ucp_stream_recv_data_nb(other, &length);
    CHECK(UCS_PTR_IS_PTR(data) && length == 5 && !strcmp(data, "text"));
    ucp_stream_data_release(other, data);
    CHECK(ucp_stream_recv_data_nb(other, &length) == NULL);
}

CASE(stream_data_waits_for_its_endpoint_to_be_created)
{
    start_strangers();
    if (first) {
        ep = connect_to(far_address, (ucp_ep_params_t){0});
        DONE(ucp_stream_send_nbx(ep, "early", 6, &PLAIN));
        DONE(ucp_ep_flush_nbx(ep, &PLAIN));
        barrier();
    } else {
        char text[6];
        barrier();
        ucp_worker_progress(worker);
        ep = connect_to(far_address, (ucp_ep_params_t){0});
        EQUAL(read_some(ep, text, sizeof text, PLAIN), 6);
        CHECK(!strcmp(text, "early"));
    }
}

CASE(endpoints_without_loopback_are_joined_in_twos)
{
    start_alone();
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_FLAGS, .flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK};
    ucp_ep_h left = connect_to(far_address, params), right = connect_to(far_address, params);
    char got;
    DONE(ucp_stream_send_nbx(left, "l", 1, &PLAIN));
    DONE(ucp_stream_send_nbx(right, "r", 1, &PLAIN));
    CHECK(read_some(left, &got, 1, PLAIN) == 1 && got == 'r');
    CHECK(read_some(right, &got, 1, PLAIN) == 1 && got == 'l');
}

CASE(a_sender_is_held_back_until_its_stream_is_read)
{
    setenv("SELVEDGE_PAYLOAD_BUDGET", "1M", 1);
    start_pair();
    unsigned char *out = patterned(LARGE, 1), *in = kept(malloc(LARGE));
    const size_t sizes[] = {500000, LARGE};
    DONE(ucp_stream_send_nbx(ep, out, sizes[0], &PLAIN));
    void *held = ucp_stream_send_nbx(ep, out, LARGE, &PLAIN);
    void *flush = ucp_ep_flush_nbx(ep, &PLAIN);
    DONE(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN));
    DONE(ucp_tag_recv_nbx(worker, NULL, 0, 1, EXACT, &PLAIN));
    EQUAL(ucp_request_check_status(held), UCS_INPROGRESS);
    EQUAL(ucp_request_check_status(flush), UCS_INPROGRESS);
    barrier();
    for (int round = 0; round < 2; round++) {
        EQUAL(read_some(ep, in, sizes[round], with_flags(UCP_STREAM_RECV_FLAG_WAITALL)), sizes[round]);
        CHECK(has_pattern(in, sizes[round], 1));
    }
    DONE(flush);
    OK(ucp_request_check_status(held));
    ucp_request_free(held);
}

CASE(closing_cancels_a_stream_receive)
{
    start_alone();
    struct outcome outcome = {0};
    ucp_request_param_t param = on_length(&outcome);
    size_t length;
    char byte;
    void *request = ucp_stream_recv_nbx(ep, &byte, 1, &length, &param);
    close_ep();
    EQUAL(outcome.calls, 1);
    EQUAL(finish(request), UCS_ERR_CANCELED);
}
