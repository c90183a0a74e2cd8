/* Tagged messages: matching, peeking and claiming. */

#include "support.h"

static struct node *sender, *receiver;

static void start(uint64_t caps)
{
    open_pair(hints_for(FI_EP_RDM, FI_TAGGED | caps), &sender, &receiver);
}

static struct fi_cq_tagged_entry expect_tag(void *buffer, uint64_t tag, size_t len)
{
    struct fi_cq_tagged_entry entry = DONE(receiver, buffer);

    EQUAL(entry.flags & ~FI_REMOTE_CQ_DATA, FI_TAGGED | FI_RECV);
    EQUAL(entry.tag, tag);
    EQUAL(entry.len, len);
    CHECK(has_pattern(buffer, len, tag));
    return entry;
}

static void inject(uint64_t tag)
{
    POST(fi_tinject(sender->ep, patterned(8, tag), 8, sender->peer, tag));
}

static void *receive(uint64_t tag, uint64_t ignore, size_t len)
{
    void *buffer = zeros(len);

    POST(fi_trecv(receiver->ep, buffer, len, NULL, FI_ADDR_UNSPEC, tag, ignore, buffer));
    return buffer;
}

static void peek(uint64_t tag, void *context, uint64_t flags)
{
    struct fi_msg_tagged message = {.addr = FI_ADDR_UNSPEC, .tag = tag, .context = context};

    POST(fi_trecvmsg(receiver->ep, &message, flags));
}

CASE(early_messages_of_every_size_are_taken_in_any_order)
{
    start(0);
    for (size_t tag = 0; tag < COUNT(SIZES); tag++)
        POST(fi_tsend(sender->ep, patterned(SIZES[tag], tag), SIZES[tag], NULL, sender->peer, tag, NULL));
    exchange(sender, receiver);
    for (size_t tag = COUNT(SIZES); tag-- > 0;) {
        expect_tag(receive(tag, 0, SIZES[tag]), tag, SIZES[tag]);
        EQUAL(DONE(sender, NULL).flags, FI_TAGGED | FI_SEND);
    }
}

CASE(the_oldest_receive_that_fits_wins_whatever_its_mask)
{
    start(0);
    void *other = receive(0x21, 0, 8), *low_nibble = receive(0x10, 0x0f, 8), *exact = receive(0x12, 0, 8);
    void *anything = receive(0, ~0ULL, 8);

    for (int three = 0; three < 3; three++)
        inject(0x12);
    inject(0x21);
    expect_tag(low_nibble, 0x12, 8);
    expect_tag(exact, 0x12, 8);
    expect_tag(anything, 0x12, 8);
    expect_tag(other, 0x21, 8);
}

CASE(the_oldest_message_that_fits_wins_and_every_bit_counts)
{
    const uint64_t top = 1ULL << 63;

    start(0);
    inject(top | 1);
    inject(3);
    inject(1);
    exchange(sender, receiver);
    expect_tag(receive(0, 0xff, 8), 3, 8);
    expect_tag(receive(1, 0, 8), 1, 8);
    expect_tag(receive(1, top, 8), top | 1, 8);
}

CASE(tagged_and_untagged_messages_never_meet)
{
    start(FI_MSG);
    char *untagged = zeros(8), *tagged = receive(0, ~0ULL, 8);

    POST(fi_inject(sender->ep, patterned(8, 9), 8, sender->peer));
    inject(0);
    expect_tag(tagged, 0, 8);
    POST(fi_recv(receiver->ep, untagged, 8, NULL, FI_ADDR_UNSPEC, untagged));
    DONE(receiver, untagged);
    CHECK(has_pattern(untagged, 8, 9));
}

CASE(every_form_of_call_carries_tag_and_data)
{
    start(0);
    char *out = patterned(100, 5), *in = zeros(100);
    struct iovec from[] = {{out, 33}, {out + 33, 67}}, to[] = {{in, 90}, {in + 90, 10}};
    struct fi_msg_tagged sent = {from, NULL, 2, sender->peer, .tag = 5, .data = 13};
    struct fi_msg_tagged wanted = {to, NULL, 2, FI_ADDR_UNSPEC, .tag = 4, .ignore = 1, .context = in};

    POST(fi_tsendv(sender->ep, from, NULL, 2, sender->peer, 5, NULL));
    POST(fi_tsenddata(sender->ep, out, 100, NULL, 11, sender->peer, 5, NULL));
    POST(fi_tinjectdata(sender->ep, out, 100, 12, sender->peer, 5));
    POST(fi_tsendmsg(sender->ep, &sent, FI_REMOTE_CQ_DATA));

    POST(fi_trecvv(receiver->ep, to, NULL, 2, FI_ADDR_UNSPEC, 5, 0, in));
    EQUAL(expect_tag(in, 5, 100).flags & FI_REMOTE_CQ_DATA, 0);
    for (uint64_t data = 11; data <= 13; data++) {
        memset(in, 0, 100);
        POST(fi_trecvmsg(receiver->ep, &wanted, 0));
        struct fi_cq_tagged_entry entry = expect_tag(in, 5, 100);
        CHECK(entry.flags & FI_REMOTE_CQ_DATA && entry.data == data);
    }
}

CASE(a_peek_describes_a_message_and_leaves_it)
{
    struct fi_context context;

    start(0);
    peek(1, &context, FI_PEEK);
    FAILED(receiver, &context, FI_ENOMSG);

    POST(fi_tsenddata(sender->ep, patterned(MiB, 1), MiB, NULL, 77, sender->peer, 1, NULL));
    exchange(sender, receiver);
    for (int twice = 0; twice < 2; twice++) {
        peek(1, &context, FI_PEEK);
        struct fi_cq_tagged_entry entry = DONE(receiver, &context);
        CHECK(entry.len == MiB && entry.tag == 1 && entry.data == 77);
    }
    expect_tag(receive(1, 0, MiB), 1, MiB);
}

CASE(a_claimed_message_is_found_by_its_context_alone)
{
    start(0);
    for (size_t len = 8; len <= MiB; len *= MiB / 8) {
        struct fi_context context;
        char *in = zeros(len);
        /* Open MPI passes a stale tag and address. */
        struct fi_msg_tagged claim = {&(struct iovec){in, len}, NULL, 1, 0, .tag = 999, .context = &context};

        POST(fi_tsend(sender->ep, patterned(len, 1), len, NULL, sender->peer, 1, NULL));
        exchange(sender, receiver);
        peek(1, &context, FI_PEEK | FI_CLAIM);
        EQUAL(DONE(receiver, &context).len, len);
        peek(1, in, FI_PEEK);
        FAILED(receiver, in, FI_ENOMSG);

        POST(fi_trecvmsg(receiver->ep, &claim, FI_CLAIM));
        EQUAL(DONE(receiver, &context).tag, 1);
        CHECK(has_pattern(in, len, 1));
        DONE(sender, NULL);
    }
}

CASE(a_discarded_message_is_gone_and_its_send_succeeds)
{
    struct fi_context context;

    start(0);
    for (int twice = 0; twice < 2; twice++)
        POST(fi_tsend(sender->ep, patterned(MiB, 1), MiB, NULL, sender->peer, 1, NULL));
    exchange(sender, receiver);

    peek(1, &context, FI_PEEK | FI_DISCARD);
    DONE(receiver, &context);
    peek(1, &context, FI_PEEK | FI_CLAIM);
    DONE(receiver, &context);
    peek(1, &context, FI_CLAIM | FI_DISCARD);
    DONE(receiver, &context);

    peek(1, &context, FI_PEEK);
    FAILED(receiver, &context, FI_ENOMSG);
    DONE(sender, NULL);
    DONE(sender, NULL);
}

CASE(truncation_and_cancelling_name_the_receive)
{
    start(0);
    void *small = receive(0, 0xff, 4), *unwanted = receive(0x100, 0, 8);

    inject(7);
    struct fi_cq_err_entry error = FAILED(receiver, small, FI_ETRUNC);
    CHECK(error.tag == 7 && error.len == 4 && error.olen == 4);
    OK(fi_cancel(&receiver->ep->fid, unwanted));
    EQUAL(FAILED(receiver, unwanted, FI_ECANCELED).flags, FI_TAGGED | FI_RECV);
}

CASE(tagged_receives_alone_can_be_directed)
{
    start(FI_TAGGED_DIRECTED_RECV);
    struct node *other = open_node(sender->info);
    void *in = zeros(8);

    other->peer = insert(other, name_of(&receiver->ep->fid));
    POST(fi_trecv(receiver->ep, in, 8, NULL, receiver->peer, 1, 0, in));
    POST(fi_tinject(other->ep, "other", 6, other->peer, 1));
    exchange(other, receiver);
    inject(1);
    expect_tag(in, 1, 8);
}

CASE(one_buffer_takes_many_tagged_messages)
{
    start(FI_TAGGED_MULTI_RECV);
    char *buffer = zeros(MiB);
    struct fi_msg_tagged many = {&(struct iovec){buffer, MiB}, NULL, 1, FI_ADDR_UNSPEC, 0, 3, buffer};

    POST(fi_trecvmsg(receiver->ep, &many, FI_MULTI_RECV));
    inject(4);
    for (uint64_t tag = 1; tag <= 3; tag++) {
        inject(tag);
        struct fi_cq_tagged_entry entry = DONE(receiver, buffer);
        CHECK(entry.tag == tag && has_pattern(entry.buf, 8, tag));
    }
}
