/* Untagged messages on reliable datagram endpoints. */

#include "support.h"

static struct node *sender, *receiver;

static void start(uint64_t caps)
{
    open_pair(hints_for(FI_EP_RDM, FI_MSG | FI_TAGGED | caps), &sender, &receiver);
}

static void expect_message(void *buffer, size_t len, unsigned seed)
{
    struct fi_cq_tagged_entry entry = DONE(receiver, buffer);

    EQUAL(entry.flags, FI_MSG | FI_RECV);
    EQUAL(entry.len, len);
    CHECK(has_pattern(buffer, len, seed));
}

CASE(every_size_reaches_a_posted_receive)
{
    start(0);
    for (size_t at = 0; at < COUNT(SIZES); at++) {
        char *out = patterned(SIZES[at], at), *in = zeros(SIZES[at] + 8);

        POST(fi_recv(receiver->ep, in, SIZES[at] + 8, NULL, FI_ADDR_UNSPEC, in));
        POST(fi_send(sender->ep, out, SIZES[at], NULL, sender->peer, out));
        EQUAL(DONE(sender, out).flags, FI_MSG | FI_SEND);
        expect_message(in, SIZES[at], at);
        CHECK(is_zero(in + SIZES[at], 8));
    }
}

CASE(messages_that_come_early_wait_in_order)
{
    start(0);
    for (size_t at = 0; at < COUNT(SIZES); at++)
        POST(fi_send(sender->ep, patterned(SIZES[at], at), SIZES[at], NULL, sender->peer, NULL));
    exchange(sender, receiver);
    for (size_t at = 0; at < COUNT(SIZES); at++) {
        char *in = zeros(SIZES[at]);

        POST(fi_recv(receiver->ep, in, SIZES[at], NULL, FI_ADDR_UNSPEC, in));
        expect_message(in, SIZES[at], at);
        DONE(sender, NULL);
    }
}

CASE(vectors_may_be_cut_differently_at_each_end)
{
    start(0);
    for (size_t len = 30; len < 4 * MiB; len *= 40) {
        char *out = patterned(len, 1), *in = zeros(len);
        struct iovec from[] = {{out, 1}, {out + 1, 0}, {out + 1, len / 2}, {out + 1 + len / 2, len - 1 - len / 2}};
        struct iovec to[] = {{in, len / 3}, {in + len / 3, len - len / 3}};

        POST(fi_recvv(receiver->ep, to, NULL, COUNT(to), FI_ADDR_UNSPEC, in));
        POST(fi_sendv(sender->ep, from, NULL, COUNT(from), sender->peer, out));
        /* The arrays are the caller's again at once. */
        memset(from, 0, sizeof from);
        memset(to, 0, sizeof to);
        DONE(sender, out);
        expect_message(in, len, 1);
    }
}

CASE(an_injected_buffer_is_free_at_once_and_raises_no_completion)
{
    start(0);
    size_t len = sender->info->tx_attr->inject_size;
    char *out = patterned(len, 1), *flagged = patterned(len, 2), *in = zeros(len);
    struct fi_msg message = {&(struct iovec){flagged, len}, NULL, 1, sender->peer, flagged};

    POST(fi_inject(sender->ep, out, len, sender->peer));
    memset(out, 0, len);
    POST(fi_sendmsg(sender->ep, &message, FI_INJECT));
    memset(flagged, 0, len);
    for (unsigned seed = 1; seed <= 2; seed++) {
        POST(fi_recv(receiver->ep, in, len, NULL, FI_ADDR_UNSPEC, in));
        expect_message(in, len, seed);
    }
    DONE(sender, flagged);
    QUIET(sender);
}

CASE(remote_data_arrives_with_each_kind_of_send)
{
    start(0);
    const uint64_t data = 0xfedcba9876543210;
    char *out = patterned(MiB, 1), *in = zeros(MiB);
    struct fi_msg message = {&(struct iovec){out, 8}, NULL, 1, sender->peer, NULL, data + 2};

    POST(fi_injectdata(sender->ep, out, 8, data, sender->peer));
    POST(fi_senddata(sender->ep, out, MiB, NULL, data + 1, sender->peer, NULL));
    POST(fi_sendmsg(sender->ep, &message, FI_REMOTE_CQ_DATA | FI_MORE));
    POST(fi_sendmsg(sender->ep, &message, 0));
    for (int at = 0; at < 3; at++) {
        POST(fi_recv(receiver->ep, in, MiB, NULL, FI_ADDR_UNSPEC, in));
        struct fi_cq_tagged_entry entry = DONE(receiver, in);
        EQUAL(entry.flags, FI_MSG | FI_RECV | FI_REMOTE_CQ_DATA);
        EQUAL(entry.data, data + at);
    }
    POST(fi_recv(receiver->ep, in, MiB, NULL, FI_ADDR_UNSPEC, in));
    expect_message(in, 8, 1);
}

CASE(a_short_buffer_is_filled_and_the_rest_is_counted)
{
    start(0);
    for (size_t at = 2; at < COUNT(SIZES); at++) {
        size_t room = SIZES[at] / 2;
        char *out = patterned(SIZES[at], at), *in = zeros(SIZES[at]);

        POST(fi_recv(receiver->ep, in, room, NULL, FI_ADDR_UNSPEC, in));
        POST(fi_senddata(sender->ep, out, SIZES[at], NULL, 7, sender->peer, out));
        struct fi_cq_err_entry error = FAILED(receiver, in, FI_ETRUNC);
        EQUAL(error.len, room);
        EQUAL(error.olen, SIZES[at] - room);
        EQUAL(error.data, 7);
        CHECK(has_pattern(in, room, at) && is_zero(in + room, SIZES[at] - room));
        DONE(sender, out);
    }
}

CASE(a_cancelled_receive_takes_no_message)
{
    start(0);
    char *cancelled = zeros(8), *kept = zeros(8);

    POST(fi_recv(receiver->ep, cancelled, 8, NULL, FI_ADDR_UNSPEC, cancelled));
    POST(fi_recv(receiver->ep, kept, 8, NULL, FI_ADDR_UNSPEC, kept));
    OK(fi_cancel(&receiver->ep->fid, cancelled));
    EQUAL(FAILED(receiver, cancelled, FI_ECANCELED).flags, FI_MSG | FI_RECV);
    POST(fi_inject(sender->ep, patterned(8, 1), 8, sender->peer));
    expect_message(kept, 8, 1);
    CHECK(is_zero(cancelled, 8));

    fi_cancel(&receiver->ep->fid, kept);
    QUIET(receiver);
}

CASE(one_buffer_takes_messages_until_too_little_is_left)
{
    start(FI_MULTI_RECV);
    char *buffer = zeros(1000);
    struct fi_msg many = {&(struct iovec){buffer, 1000}, NULL, 1, FI_ADDR_UNSPEC, buffer};
    size_t least = 300, len = sizeof least;

    OK(fi_setopt(&receiver->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, len));
    least = 0;
    OK(fi_getopt(&receiver->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &least, &len));
    EQUAL(least, 300);

    POST(fi_inject(sender->ep, patterned(256, 0), 256, sender->peer));
    exchange(sender, receiver);
    POST(fi_recvmsg(receiver->ep, &many, FI_MULTI_RECV));
    for (unsigned seed = 1; seed < 4; seed++)
        POST(fi_inject(sender->ep, patterned(256, seed), 256, sender->peer));
    for (unsigned seed = 0; seed < 3; seed++) {
        struct fi_cq_tagged_entry entry = DONE(receiver, buffer);

        CHECK(entry.buf == buffer + 256 * seed && entry.len == 256 && has_pattern(entry.buf, 256, seed));
        EQUAL(entry.flags & FI_MULTI_RECV, seed == 2 ? FI_MULTI_RECV : 0);
    }

    POST(fi_recvmsg(receiver->ep, &many, FI_MULTI_RECV));
    CHECK(has_pattern(DONE(receiver, buffer).buf, 256, 3));
    OK(fi_cancel(&receiver->ep->fid, buffer));
    CHECK(FAILED(receiver, buffer, FI_ECANCELED).flags & FI_MULTI_RECV);
}

CASE(a_directed_receive_waits_for_its_peer)
{
    start(FI_DIRECTED_RECV | FI_SOURCE);
    struct node *other = open_node(sender->info);
    char *in = zeros(8);
    fi_addr_t source;

    /* The message comes before the receiver knows its sender. */
    other->peer = insert(other, name_of(&receiver->ep->fid));
    POST(fi_inject(other->ep, patterned(8, 2), 8, other->peer));
    exchange(other, receiver);

    POST(fi_recv(receiver->ep, in, 8, NULL, receiver->peer, in));
    POST(fi_inject(sender->ep, patterned(8, 1), 8, sender->peer));
    DONE_FROM(receiver, in, &source);
    CHECK(has_pattern(in, 8, 1) && source == receiver->peer);

    fi_addr_t late = insert(receiver, name_of(&other->ep->fid));
    POST(fi_recv(receiver->ep, in, 8, NULL, late, in));
    DONE_FROM(receiver, in, &source);
    CHECK(has_pattern(in, 8, 2) && source == late);
}

CASE(without_directed_receives_the_source_is_ignored)
{
    start(0);
    char *in = zeros(8);

    POST(fi_recv(receiver->ep, in, 8, NULL, 12345, in));
    POST(fi_inject(sender->ep, patterned(8, 1), 8, sender->peer));
    expect_message(in, 8, 1);
}

CASE(an_endpoint_can_send_to_itself)
{
    receiver = open_node(hints_for(FI_EP_RDM, FI_MSG));
    struct fi_cq_tagged_entry entry;
    fi_addr_t self = insert(receiver, name_of(&receiver->ep->fid));

    for (size_t at = 0; at < COUNT(SIZES); at++) {
        char *in = zeros(SIZES[at]);

        POST(fi_send(receiver->ep, patterned(SIZES[at], at), SIZES[at], NULL, self, NULL));
        POST(fi_recv(receiver->ep, in, SIZES[at], NULL, FI_ADDR_UNSPEC, in));
        for (int both = 0; both < 2; both++)
            EQUAL(RETRY(fi_cq_read(receiver->cq, &entry, 1)), 1);
        CHECK(has_pattern(in, SIZES[at], at));
    }
}

CASE(a_flood_keeps_its_order)
{
    start(0);
    const uint64_t count = 20000;
    uint64_t in;

    for (uint64_t number = 0; number < count; number++)
        POST(fi_inject(sender->ep, &number, sizeof number, sender->peer));
    for (uint64_t number = 0; number < count; number++) {
        POST(fi_recv(receiver->ep, &in, sizeof in, NULL, FI_ADDR_UNSPEC, &in));
        DONE(receiver, &in);
        EQUAL(in, number);
    }
}

CASE(each_level_of_completion_waits_for_its_event)
{
    start(0);
    char *out = patterned(8, 1), *in = zeros(8);
    struct fi_msg message = {&(struct iovec){out, 8}, NULL, 1, sender->peer, out};

    POST(fi_sendmsg(sender->ep, &message, FI_INJECT_COMPLETE));
    DONE(sender, out);
    POST(fi_sendmsg(sender->ep, &message, FI_TRANSMIT_COMPLETE));
    DONE(sender, out);
    for (int both = 0; both < 2; both++) {
        POST(fi_recv(receiver->ep, in, 8, NULL, FI_ADDR_UNSPEC, in));
        expect_message(in, 8, 1);
    }

    memset(in, 0, 8);
    POST(fi_recv(receiver->ep, in, 8, NULL, FI_ADDR_UNSPEC, in));
    POST(fi_sendmsg(sender->ep, &message, FI_DELIVERY_COMPLETE));
    DONE(sender, out);
    CHECK(has_pattern(in, 8, 1));
    DONE(receiver, in);

    POST(fi_sendmsg(sender->ep, &message, FI_MATCH_COMPLETE));
    exchange(sender, receiver);
    exchange(receiver, sender);
    QUIET(sender);
    POST(fi_recv(receiver->ep, in, 8, NULL, FI_ADDR_UNSPEC, in));
    DONE(sender, out);
}
