/* The descriptors of local memory, and what closing its region does to the operations that name it. */

#include "support.h"

#include <sys/mman.h>

#define KEY 7
#define LONG (3 * MiB)

static struct node *origin, *target;

/* Registered memory that faults once it is closed. */
struct local {
    char *bytes;
    size_t len;
    struct fid_mr *region;
    void *desc;
};

static void start(void)
{
    open_pair(hints_for(FI_EP_RDM, FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_MULTI_RECV | FI_TRIGGER), &origin, &target);
    expose(target, patterned(LONG, 1), LONG, FI_REMOTE_READ | FI_REMOTE_WRITE, KEY);
    exchange(origin, target);
}

static struct local open_local(size_t len)
{
    struct local local = {mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), len};

    CHECK(local.bytes != MAP_FAILED);
    local.region = expose(origin, local.bytes, len, FI_SEND | FI_RECV | FI_READ | FI_WRITE, 0);
    CHECK((local.desc = fi_mr_desc(local.region)));
    return local;
}

static void close_local(struct local local)
{
    close_now(&local.region->fid);
    OK(mprotect(local.bytes, local.len, PROT_NONE));
}

/* The target's service thread may have been quicker than the close. Either way the operation has ended. */
static void ended(void *context)
{
    struct fi_cq_tagged_entry entry;
    ssize_t count = fi_cq_read(origin->cq, &entry, 1);

    if (count == 1)
        CHECK(entry.op_context == context);
    else
        EQUAL(count, -FI_EAVAIL), FAILED(origin, context, FI_ECANCELED);
}

CASE(closing_a_region_cancels_only_the_receives_that_name_it)
{
    start();
    struct local local = open_local(4096);
    void *twin = fi_mr_desc(expose(origin, local.bytes, 4096, FI_RECV, 0));
    struct fi_msg many = {&(struct iovec){local.bytes, 4096}, &local.desc, 1, FI_ADDR_UNSPEC, &many};

    POST(fi_trecv(origin->ep, local.bytes, 8, local.desc, FI_ADDR_UNSPEC, 1, 0, &local));
    POST(fi_recvmsg(origin->ep, &many, FI_MULTI_RECV));
    POST(fi_trecv(origin->ep, local.bytes + 8, 8, twin, FI_ADDR_UNSPEC, 1, 0, twin));
    POST(fi_trecv(origin->ep, local.bytes + 16, 8, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
    close_now(&local.region->fid);
    FAILED(origin, &local, FI_ECANCELED);
    CHECK(FAILED(origin, &many, FI_ECANCELED).flags & FI_MULTI_RECV);
    POST(fi_inject(target->ep, "unread", 7, target->peer));
    POST(fi_tinject(target->ep, "first", 6, target->peer, 1));
    POST(fi_tinject(target->ep, "second", 7, target->peer, 1));
    DONE(origin, twin);
    DONE(origin, NULL);
    CHECK(is_zero(local.bytes, 8) && !strcmp(local.bytes + 8, "first") && !strcmp(local.bytes + 16, "second"));
}

CASE(a_vector_is_cancelled_by_any_of_its_regions)
{
    start();
    for (int closed = 0; closed < 3; closed++) {
        struct local parts[] = {open_local(8), open_local(8), open_local(8)};
        struct iovec ranges[] = {{parts[0].bytes, 8}, {parts[1].bytes, 8}, {parts[2].bytes, 8}};
        void *descs[] = {parts[0].desc, parts[1].desc, parts[2].desc};

        POST(fi_recvv(origin->ep, ranges, descs, 3, FI_ADDR_UNSPEC, ranges));
        close_local(parts[closed]);
        FAILED(origin, ranges, FI_ECANCELED);
    }
    exchange(target, origin);
}

CASE(nothing_moves_after_the_close_of_a_read_a_write_or_a_fetch)
{
    start();
    for (int round = 0; round < 12; round++) {
        struct local local = open_local(round < 4 ? 8 : LONG);

        if (round % 4 == 0)
            POST(fi_read(origin->ep, local.bytes, local.len, local.desc, origin->peer, 0, KEY, &local));
        else if (round % 4 == 1)
            POST(fi_write(origin->ep, local.bytes, local.len, local.desc, origin->peer, 0, KEY, &local));
        else if (round % 4 == 2)
            POST(fi_fetch_atomic(origin->ep, &(uint64_t){1}, 1, NULL, local.bytes, local.desc, origin->peer, 0, KEY,
                                 FI_UINT64, FI_SUM, &local));
        else
            POST(fi_readmsg(origin->ep,
                            &(struct fi_msg_rma){&(struct iovec){local.bytes, local.len}, &local.desc, 1, origin->peer,
                                                 (struct fi_rma_iov[]){{0, 4, KEY}, {0, local.len - 4, KEY}}, 2, &local},
                            0));
        if (round >= 8)
            drive();
        close_local(local);
        ended(&local);
        exchange(origin, target);
        exchange(target, origin);
    }
}

CASE(a_send_that_waits_for_its_receive_fails_at_both_ends)
{
    start();
    struct local local = open_local(LONG);
    char *in = zeros(LONG);

    POST(fi_tsend(origin->ep, local.bytes, LONG, local.desc, origin->peer, 1, &local));
    exchange(origin, target);
    close_local(local);
    FAILED(origin, &local, FI_ECANCELED);
    exchange(origin, target);
    POST(fi_trecv(target->ep, in, LONG, NULL, FI_ADDR_UNSPEC, 1, 0, in));
    FAILED(target, in, 0);
    CHECK(is_zero(in, LONG));
    exchange(origin, target);
}

CASE(a_receive_that_has_matched_takes_no_more_bytes)
{
    start();
    struct local local = open_local(LONG);
    struct fi_cq_tagged_entry entry;

    POST(fi_tsend(target->ep, patterned(LONG, 2), LONG, NULL, target->peer, 1, NULL));
    exchange(target, origin);
    POST(fi_trecv(origin->ep, local.bytes, LONG, local.desc, FI_ADDR_UNSPEC, 1, 0, &local));
    close_local(local);
    ended(&local);
    if (RETRY(fi_cq_read(target->cq, &entry, 1)) != 1)
        FAILED(target, NULL, 0);
    exchange(target, origin);
}

CASE(a_triggered_operation_is_cancelled_before_it_starts)
{
    start();
    struct local local = open_local(8);
    struct fid_cntr *trigger = open_counter(origin, FI_WAIT_NONE);
    struct fi_triggered_context context = {FI_TRIGGER_THRESHOLD, {.threshold = {trigger, 1}}};
    struct fi_msg message = {&(struct iovec){local.bytes, 8}, &local.desc, 1, origin->peer, &context};

    POST(fi_sendmsg(origin->ep, &message, FI_TRIGGER));
    close_local(local);
    FAILED(origin, &context, FI_ECANCELED);
    OK(fi_cntr_add(trigger, 1));
    close_now(&trigger->fid);
    QUIET(origin);
}

CASE(stale_foreign_and_senseless_descriptors_count_as_none)
{
    start();
    struct local closed = open_local(8);
    close_local(closed);
    struct local successor = open_local(8);
    struct fid_mr *foreign = expose(target, zeros(8), 8, FI_RECV, 0);
    void *descs[] = {closed.desc, fi_mr_desc(foreign), (void *)1, (void *)-1, (void *)0xdeadbeefdeadbee8};
    char *in = zeros(COUNT(descs) * 16);

    for (size_t at = 0; at < COUNT(descs); at++) {
        POST(fi_recv(origin->ep, in + 16 * at, 8, descs[at], FI_ADDR_UNSPEC, NULL));
        POST(fi_recvv(origin->ep, &(struct iovec){in + 16 * at + 8, 8}, descs[at], 1, FI_ADDR_UNSPEC, NULL));
    }
    close_local(successor);
    close_now(&foreign->fid);
    for (size_t at = 0; at < 2 * COUNT(descs); at++) {
        POST(fi_send(target->ep, "arrived", 8, descs[at / 2], target->peer, NULL));
        DONE(target, NULL);
        DONE(origin, NULL);
        SAME_TEXT(in + 8 * at, "arrived");
    }
}
