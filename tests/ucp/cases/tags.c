/* Tagged messages and datatypes. */
#include "support.h"

CASE(tags_of_every_size_arrive_early_or_late)
{
    start_pair();
    for (unsigned round = 0; round < 2 * COUNT(SIZES); round++) {
        size_t size = SIZES[round / 2];
        bool unexpected = round % 2;
        unsigned char *out = patterned(size, round), *in = malloc(size + 1);
        struct outcome outcome = {0};
        ucp_request_param_t param = on_tag(&outcome);
        ucp_tag_recv_info_t info;

        void *receive = unexpected ? NULL : ucp_tag_recv_nbx(worker, in, size + 1, round, EXACT, &param);
        barrier();
        void *send = ucp_tag_send_nbx(ep, out, size, round, &PLAIN);
        if (unexpected) {
            UNTIL(ucp_tag_probe_nb(worker, round, EXACT, 0, &info));
            EQUAL(info.length, size);
            receive = ucp_tag_recv_nbx(worker, in, size + 1, round, EXACT, &param);
        }
        DONE(receive);
        DONE(send);
        EQUAL(outcome.calls, 1);
        EQUAL(outcome.tag, round);
        EQUAL(outcome.length, size);
        CHECK(has_pattern(in, size, round));
        free(out);
        free(in);
    }
}

CASE(masks_choose_the_oldest_match)
{
    start_pair();
    const ucp_tag_t sent[] = {0x1a, 0x2a, 0x2b, 0x1b};
    const struct {
        ucp_tag_t tag, mask, matches;
    } receives[] = {{0x0b, 0x0f, 0x2b}, {0x20, 0xf0, 0x2a}, {0x1b, EXACT, 0x1b}, {0x77, 0, 0x1a}};
    for (size_t at = 0; at < COUNT(sent); at++)
        DONE(ucp_tag_send_nbx(ep, &sent[at], sizeof *sent, sent[at], &PLAIN));
    for (size_t at = 0; at < COUNT(receives); at++) {
        ucp_tag_t payload;
        DONE(ucp_tag_recv_nbx(worker, &payload, sizeof payload, receives[at].tag, receives[at].mask, &PLAIN));
        EQUAL(payload, receives[at].matches);
    }
}

CASE(a_long_message_is_truncated)
{
    start_pair();
    const size_t sizes[] = {16, 70000, LARGE};
    for (size_t at = 0; at < COUNT(sizes); at++) {
        size_t room = sizes[at] / 2;
        unsigned char *in = kept(calloc(room + 1, 1));
        struct outcome outcome = {0};
        ucp_request_param_t param = on_tag(&outcome);
        void *send = ucp_tag_send_nbx(ep, patterned(sizes[at], 1), sizes[at], 1, &PLAIN);
        EQUAL(finish(ucp_tag_recv_nbx(worker, in, room, 1, EXACT, &param)), UCS_ERR_MESSAGE_TRUNCATED);
        EQUAL(outcome.length, sizes[at]);
        CHECK(has_pattern(in, room, 1) && in[room] == 0);
        DONE(send);
    }
}

CASE(a_synchronous_send_waits_for_its_match)
{
    start_pair();
    ucp_tag_recv_info_t info;
    char text[3];
    void *send = ucp_tag_send_sync_nbx(ep, "hi", 3, 1, &PLAIN);
    UNTIL(ucp_tag_probe_nb(worker, 1, EXACT, 0, &info));
    DONE(ucp_ep_flush_nbx(ep, &PLAIN));
    EQUAL(ucp_request_check_status(send), UCS_INPROGRESS);
    barrier();
    DONE(ucp_tag_recv_nbx(worker, text, sizeof text, 1, EXACT, &PLAIN));
    DONE(send);
}

CASE(a_removed_message_is_received_only_by_its_handle)
{
    start_pair();
    const size_t sizes[] = {8, LARGE};
    for (size_t at = 0; at < COUNT(sizes); at++) {
        size_t size = sizes[at];
        unsigned char *in = kept(malloc(size));
        ucp_tag_recv_info_t info;
        ucp_tag_message_h message;
        void *claimed = ucp_tag_send_nbx(ep, patterned(size, 1), size, at, &PLAIN);
        void *following = ucp_tag_send_nbx(ep, patterned(size, 2), size, at, &PLAIN);
        UNTIL(message = ucp_tag_probe_nb(worker, at, EXACT, 1, &info));
        EQUAL(info.length, size);
        DONE(ucp_tag_recv_nbx(worker, in, size, at, EXACT, &PLAIN));
        CHECK(has_pattern(in, size, 2));
        DONE(ucp_tag_msg_recv_nbx(worker, in, size, message, &PLAIN));
        CHECK(has_pattern(in, size, 1));
        EQUAL(finish(ucp_tag_msg_recv_nbx(worker, in, size, message, &PLAIN)), UCS_ERR_INVALID_PARAM);
        DONE(claimed);
        DONE(following);
    }
}

CASE(vectors_are_gathered_and_scattered)
{
    start_pair();
    ucp_request_param_t param = with_datatype(ucp_dt_make_iov());
    for (size_t at = 2; at < COUNT(SIZES); at++) {
        size_t size = SIZES[at];
        unsigned char *out = patterned(size, at), *in = kept(malloc(size));
        ucp_dt_iov_t from[] = {{out, 3}, {NULL, 0}, {out + 3, size - 3}};
        ucp_dt_iov_t to[] = {{in, size / 2}, {in + size / 2, size - size / 2}};
        void *send = ucp_tag_send_nbx(ep, from, COUNT(from), 1, &param);
        DONE(ucp_tag_recv_nbx(worker, to, COUNT(to), 1, EXACT, &param));
        DONE(send);
        CHECK(has_pattern(in, size, at));
        ucp_datatype_attr_t attr = {
            .field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE | UCP_DATATYPE_ATTR_FIELD_BUFFER |
                          UCP_DATATYPE_ATTR_FIELD_COUNT,
            .buffer = from,
            .count = COUNT(from),
        };
        OK(ucp_dt_query(ucp_dt_make_iov(), &attr));
        EQUAL(attr.packed_size, size);
    }
}

/* A datatype whose elements are every second byte. It packs at most 1000 in a call. */
struct cursor {
    unsigned char *bytes;
    size_t count;
};
static int open_cursors;

static void *start_unpack(void *unused, void *buffer, size_t count)
{
    struct cursor *cursor = malloc(sizeof *cursor);
    *cursor = (struct cursor){buffer, count};
    open_cursors++;
    return cursor;
}

static void *start_pack(void *unused, const void *buffer, size_t count)
{
    return start_unpack(unused, (void *)buffer, count);
}

static size_t packed_size(void *state)
{
    return ((struct cursor *)state)->count;
}

static size_t pack(void *state, size_t offset, void *to, size_t room)
{
    size_t length = room < 1000 ? room : 1000;
    for (size_t at = 0; at < length; at++)
        ((unsigned char *)to)[at] = ((struct cursor *)state)->bytes[2 * (offset + at)];
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t length)
{
    CHECK(offset + length <= packed_size(state));
    for (size_t at = 0; at < length; at++)
        ((struct cursor *)state)->bytes[2 * (offset + at)] = ((const unsigned char *)from)[at];
    return UCS_OK;
}

static void finish_cursor(void *state)
{
    open_cursors--;
    free(state);
}

CASE(generic_datatypes_are_packed_and_unpacked)
{
    start_pair();
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, finish_cursor};
    ucp_datatype_t strided;
    OK(ucp_dt_create_generic(&ops, NULL, &strided));
    ucp_request_param_t param = with_datatype(strided);
    for (size_t at = 0; at < COUNT(SIZES); at++) {
        size_t size = SIZES[at];
        unsigned char *spread = kept(calloc(2 * size + 1, 1)), *back = kept(malloc(size + 1));
        void *send = ucp_tag_send_nbx(ep, patterned(size, at), size, 1, &PLAIN);
        DONE(ucp_tag_recv_nbx(worker, spread, size, 1, EXACT, &param));
        DONE(send);
        send = ucp_tag_send_nbx(ep, spread, size, 2, &param);
        DONE(ucp_tag_recv_nbx(worker, back, size, 2, EXACT, &PLAIN));
        DONE(send);
        CHECK(has_pattern(back, size, at));
        CHECK(size < 2 || (spread[1] == 0 && spread[2] == back[1]));
    }

    char small[4];
    DONE(ucp_tag_send_nbx(ep, "abcdef", 6, 3, &PLAIN));
    EQUAL(finish(ucp_tag_recv_nbx(worker, small, 2, 3, EXACT, &param)), UCS_ERR_MESSAGE_TRUNCATED);
    void *cancelled = ucp_tag_recv_nbx(worker, small, 2, 4, EXACT, &param);
    ucp_dt_destroy(strided);
    ucp_request_cancel(worker, cancelled);
    EQUAL(finish(cancelled), UCS_ERR_CANCELED);
    EQUAL(open_cursors, 0);
}

static int older_calls;

static void older_sent(void *request, ucs_status_t status)
{
    OK(status);
    older_calls++;
}

static void older_received(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    EQUAL(info->length, 8);
    older_sent(request, status);
}

CASE(the_older_tag_functions_work)
{
    start_pair();
    ucp_datatype_t ints = ucp_dt_make_contig(4);
    int out[] = {1, 2}, in[3][2];
    _Alignas(16) char rooms[2][256];
    ucp_tag_recv_info_t info;
    ucp_tag_message_h message;

    DONE(ucp_tag_send_nb(ep, out, 2, ints, 1, NULL));
    UNTIL(message = ucp_tag_probe_nb(worker, 1, EXACT, 1, &info));
    DONE(ucp_tag_msg_recv_nb(worker, in[0], 2, ints, message, older_received));

    void *send = ucp_tag_send_sync_nb(ep, out, 2, ints, 2, older_sent);
    DONE(ucp_tag_recv_nb(worker, in[1], 2, ints, 2, EXACT, older_received));
    DONE(send);
    EQUAL(older_calls, 3);

    OK(ucp_tag_recv_nbr(worker, in[2], 2, ints, 3, EXACT, rooms[0] + sizeof rooms[0]));
    if (ucp_tag_send_nbr(ep, out, 2, ints, 3, rooms[1] + sizeof rooms[1]) == UCS_INPROGRESS)
        UNTIL(ucp_request_check_status(rooms[1] + sizeof rooms[1]) == UCS_OK);
    UNTIL(ucp_request_check_status(rooms[0] + sizeof rooms[0]) == UCS_OK);
    for (size_t at = 0; at < COUNT(in); at++)
        CHECK(!memcmp(in[at], out, sizeof out));
}
