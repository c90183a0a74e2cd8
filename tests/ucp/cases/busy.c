/* Long conversations. Only those make a ring busy enough for messages to take the shortcuts. */
#include "support.h"

enum { TURNS = 600, SHORT = 70 };

static void send_turn(size_t turn)
{
    unsigned char *bytes = patterned(turn % SHORT, turn);
    DONE(ucp_tag_send_nbx(ep, bytes, turn % SHORT, turn, &PLAIN));
    free(bytes);
}

CASE(short_messages_of_every_length_are_expected_early_or_truncated)
{
    start_pair();
    for (size_t turn = 0; turn < TURNS; turn++) {
        size_t length = turn % SHORT, room = turn % 7 || !length ? length : length - 1;
        unsigned char in[SHORT + 1] = {0};
        struct outcome outcome = {0};
        ucp_request_param_t param = on_tag(&outcome);
        param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        ucp_tag_recv_info_t info;
        if (first)
            send_turn(turn);
        if (turn % 3 == 0)
            UNTIL(ucp_tag_probe_nb(worker, turn, EXACT, 0, &info));
        void *request = ucp_tag_recv_nbx(worker, in, room, turn, EXACT, &param);
        UNTIL(outcome.calls);
        ucp_request_free(request);
        CHECK(outcome.calls == 1 && outcome.tag == turn && outcome.length == length);
        EQUAL(outcome.status, room < length ? UCS_ERR_MESSAGE_TRUNCATED : UCS_OK);
        CHECK(has_pattern(in, room, turn) && !in[room]);
        if (!first)
            send_turn(turn);
    }
}

static void *held[TURNS];
static size_t handled;

static void send_active_turn(size_t turn)
{
    unsigned char *header = patterned(turn % 5, turn), *bytes = patterned(turn % SHORT, turn + 1);
    DONE(ucp_am_send_nbx(ep, 1, header, turn % 5, bytes, turn % SHORT, &PLAIN));
    free(header);
    free(bytes);
}

/* Answers, and now and then waits for the next message before it looks at its own. */
static ucs_status_t answer(void *unused, const void *header, size_t header_length, void *data, size_t length,
                           const ucp_am_recv_param_t *param)
{
    size_t turn = handled++;
    if (turn + first < TURNS)
        send_active_turn(turn + first);
    if (!first && turn % 10 == 1)
        UNTIL(handled > turn + 1);
    CHECK(header_length == turn % 5 && has_pattern(header, header_length, turn));
    CHECK(length == turn % SHORT && has_pattern(data, length, turn + 1) && param->recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA);
    held[turn] = turn % 3 ? NULL : data;
    return held[turn] ? UCS_INPROGRESS : UCS_OK;
}

CASE(a_handler_may_keep_a_short_message_or_poll_before_it_reads_one)
{
    start_pair();
    set_handler(1, answer, NULL);
    barrier();
    if (first)
        send_active_turn(0);
    UNTIL(handled == TURNS);
    for (size_t turn = 0; turn < TURNS; turn += 3) {
        CHECK(has_pattern(held[turn], turn % SHORT, turn + 1));
        ucp_am_data_release(worker, held[turn]);
    }
}

/* A generic datatype that takes only whole elements. Its count is its number of bytes. */
static size_t element, passes;
struct pass {
    unsigned char *bytes;
    size_t length;
};

static void *start_unpacking(void *context, void *buffer, size_t count)
{
    struct pass *pass = malloc(sizeof *pass);
    *pass = (struct pass){buffer, count};
    passes++;
    return pass;
}

static void *start_packing(void *context, const void *buffer, size_t count)
{
    return start_unpacking(context, (void *)buffer, count);
}

static size_t length_of(void *pass) { return ((struct pass *)pass)->length; }

static size_t pack_whole(void *pass, size_t offset, void *to, size_t room)
{
    EQUAL(offset % element, 0);
    memcpy(to, ((struct pass *)pass)->bytes + offset, room / element * element);
    return room / element * element;
}

static ucs_status_t unpack_whole(void *pass, size_t offset, const void *from, size_t length)
{
    CHECK(offset % element == 0 && length % element == 0);
    memcpy(((struct pass *)pass)->bytes + offset, from, length);
    return UCS_OK;
}

static void end(void *pass)
{
    passes--;
    free(pass);
}

static void bounce_elements(ucp_datatype_t datatype, size_t count)
{
    ucp_request_param_t param = with_datatype(datatype);
    size_t length = count * element;
    unsigned char *bytes = patterned(length + 1, first ? count : 0);
    if (first) {
        DONE(ucp_tag_send_nbx(ep, bytes, length, 1, &param));
        memset(bytes, 0, length);
    }
    void *receive = ucp_tag_recv_nbx(worker, bytes, length, 1, EXACT, &param);
    /* Meanwhile the service thread takes bytes in, which it may not unpack. */
    for (int turn = 0; first && length > 1000000 && turn < 4; turn++) {
        ucp_worker_progress(worker);
        usleep(30000);
    }
    DONE(receive);
    CHECK(has_pattern(bytes, length, count));
    if (!first)
        DONE(ucp_tag_send_nbx(ep, bytes, length, 1, &param));
    EQUAL(passes, 0);
    free(bytes);
}

CASE(generic_data_comes_in_whole_elements_of_any_size)
{
    start_pair();
    ucp_generic_dt_ops_t ops = {start_packing, start_unpacking, length_of, pack_whole, unpack_whole, end};
    ucp_datatype_t datatype;
    OK(ucp_dt_create_generic(&ops, NULL, &datatype));
    const size_t elements[] = {1, 11, 1000, 5000, 8193, 100003}, lengths[] = {0, 9000, 20000, 70000, 700000, 6000000};
    for (size_t at = 0; at < COUNT(elements) * COUNT(lengths); at++) {
        element = elements[at / COUNT(lengths)];
        bounce_elements(datatype, lengths[at % COUNT(lengths)] / element);
    }
    for (size_t turn = 0; turn < 100; turn++)
        bounce_elements(datatype, 0);
    ucp_dt_destroy(datatype);
}
