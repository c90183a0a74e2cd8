/* Remote reads and writes, and the regions that they reach. */

#include "support.h"

#define KEY 0xfedcba9876543210
#define BOTH (FI_REMOTE_READ | FI_REMOTE_WRITE)

static struct node *origin, *target;

static void start(void)
{
    open_pair(hints_for(FI_EP_RDM, FI_RMA | FI_MSG), &origin, &target);
}

static void write_now(void *bytes, size_t len, uint64_t address, uint64_t key)
{
    POST(fi_write(origin->ep, bytes, len, NULL, origin->peer, address, key, bytes));
    EQUAL(DONE(origin, bytes).flags, FI_RMA | FI_WRITE);
}

static void *read_now(size_t len, uint64_t address, uint64_t key)
{
    void *bytes = zeros(len);

    POST(fi_read(origin->ep, bytes, len, NULL, origin->peer, address, key, bytes));
    EQUAL(DONE(origin, bytes).flags, FI_RMA | FI_READ);
    return bytes;
}

CASE(every_size_is_written_and_read_back)
{
    start();
    char *memory = zeros(3 * MiB);

    EQUAL(fi_mr_key(expose(target, memory, 3 * MiB, BOTH, KEY)), KEY);
    for (size_t at = 0; at < COUNT(SIZES); at++) {
        write_now(patterned(SIZES[at], at), SIZES[at], 5, KEY);
        CHECK(is_zero(memory, 5) && has_pattern(memory + 5, SIZES[at], at) && is_zero(memory + 5 + SIZES[at], 64));
        CHECK(has_pattern(read_now(SIZES[at], 5, KEY), SIZES[at], at));
    }
    QUIET(target);
}

CASE(vectors_gather_and_scatter_at_both_ends)
{
    start();
    for (size_t len = 64; len <= MiB; len *= 128) {
        char *first = zeros(len), *second = zeros(len), *out = patterned(len, 1), *in = zeros(len);
        struct iovec from[] = {{out, 7}, {out + 7, len - 7}}, to[] = {{in, len - 9}, {in + len - 9, 9}};
        struct fi_rma_iov halves[] = {{0, len / 2, len}, {len / 2, len / 2, len + 1}};

        expose(target, first, len, BOTH, len);
        expose(target, second, len, BOTH, len + 1);
        POST(fi_writemsg(origin->ep, &(struct fi_msg_rma){from, NULL, 2, origin->peer, halves, 2, out}, 0));
        DONE(origin, out);
        CHECK(!memcmp(first, out, len / 2) && !memcmp(second + len / 2, out + len / 2, len / 2));
        POST(fi_readmsg(origin->ep, &(struct fi_msg_rma){to, NULL, 2, origin->peer, halves, 2, in}, 0));
        DONE(origin, in);
        CHECK(has_pattern(in, len, 1));

        memset(in, 0, len);
        POST(fi_writev(origin->ep, from, NULL, 2, origin->peer, 0, len, out));
        DONE(origin, out);
        POST(fi_readv(origin->ep, to, NULL, 2, origin->peer, 0, len, in));
        DONE(origin, in);
        CHECK(has_pattern(in, len, 1));
    }
    QUIET(origin);
}

CASE(a_write_with_data_tells_the_target_once_its_bytes_are_there)
{
    start();
    char *memory = zeros(MiB), *out = patterned(MiB, 1);

    expose(target, memory, MiB, BOTH, KEY);
    POST(fi_writedata(origin->ep, out, MiB, NULL, 41, origin->peer, 0, KEY, out));
    struct fi_cq_tagged_entry entry = DONE(target, NULL);
    EQUAL(entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
    CHECK(entry.data == 41 && has_pattern(memory, MiB, 1));
    DONE(origin, out);

    POST(fi_inject_write(origin->ep, patterned(100, 2), 100, origin->peer, 0, KEY));
    POST(fi_inject_writedata(origin->ep, patterned(100, 3), 100, 42, origin->peer, 100, KEY));
    EQUAL(DONE(target, NULL).data, 42);
    CHECK(has_pattern(memory, 100, 2) && has_pattern(memory + 100, 100, 3));
    QUIET(origin);
}

CASE(reads_and_writes_follow_earlier_writes)
{
    start();
    char *memory = zeros(MiB), *in = zeros(8), *before = zeros(8);

    expose(target, memory, MiB, BOTH, KEY);
    POST(fi_read(origin->ep, before, 8, NULL, origin->peer, MiB - 8, KEY, NULL));
    POST(fi_write(origin->ep, patterned(MiB, 1), MiB, NULL, origin->peer, 0, KEY, NULL));
    POST(fi_write(origin->ep, patterned(8, 2), 8, NULL, origin->peer, MiB - 8, KEY, NULL));
    POST(fi_read(origin->ep, in, 8, NULL, origin->peer, MiB - 8, KEY, NULL));
    for (int four = 0; four < 4; four++)
        DONE(origin, NULL);
    CHECK(is_zero(before, 8) && has_pattern(in, 8, 2) && has_pattern(memory + MiB - 8, 8, 2));
}

CASE(a_fence_holds_a_write_until_a_long_read_has_ended)
{
    open_pair(hints_for(FI_EP_RDM, FI_RMA | FI_FENCE), &origin, &target);
    char *memory = patterned(4 * MiB, 1), *in = zeros(4 * MiB);
    struct fi_rma_iov end = {4 * MiB - 8, 8, KEY};
    struct fi_msg_rma clear_the_end = {&(struct iovec){zeros(8), 8}, NULL, 1, origin->peer, &end, 1};

    expose(target, memory, 4 * MiB, BOTH, KEY);
    POST(fi_read(origin->ep, in, 4 * MiB, NULL, origin->peer, 0, KEY, in));
    POST(fi_writemsg(origin->ep, &clear_the_end, FI_FENCE));
    DONE(origin, in);
    DONE(origin, NULL);
    CHECK(has_pattern(in, 4 * MiB, 1) && is_zero(memory + end.addr, 8));
}

CASE(the_target_checks_key_bounds_and_rights)
{
    start();
    char *memory = zeros(2 * MiB);
    const struct {
        uint64_t address, write_key, read_key;
        int number;
    } wrong[] = {
        {0, 99, 99, FI_EKEYREJECTED},
        {MiB - 1, 1, 1, FI_EACCES},
        {UINT64_MAX - 3, 1, 1, FI_EACCES},
        {0, 2, 3, FI_EACCES},
    };

    expose(target, memory, MiB, BOTH, 1);
    expose(target, memory, MiB, FI_REMOTE_READ, 2);
    expose(target, memory, MiB, FI_REMOTE_WRITE, 3);
    for (size_t len = 8; len <= MiB; len *= MiB / 8) {
        char *bytes = patterned(len, 1);

        for (size_t at = 0; at < COUNT(wrong); at++) {
            POST(fi_write(origin->ep, bytes, len, NULL, origin->peer, wrong[at].address, wrong[at].write_key, bytes));
            FAILED(origin, bytes, wrong[at].number);
            POST(fi_read(origin->ep, bytes, len, NULL, origin->peer, wrong[at].address, wrong[at].read_key, bytes));
            FAILED(origin, bytes, wrong[at].number);
        }
        CHECK(has_pattern(bytes, len, 1));
    }
    CHECK(is_zero(memory, 2 * MiB));
    exchange(origin, target);
}

CASE(an_injected_write_that_is_refused_gives_an_error_entry)
{
    start();
    exchange(origin, target);
    POST(fi_inject_write(origin->ep, "refused", 8, origin->peer, 0, KEY));
    EQUAL(FAILED(origin, NULL, FI_EKEYREJECTED).flags, FI_RMA | FI_WRITE);
    QUIET(origin);
}

CASE(a_key_belongs_to_one_region_until_that_is_closed)
{
    start();
    char *memory = zeros(8), *bytes = patterned(8, 1);
    struct fid_mr *region = expose(target, memory, 8, BOTH, KEY), *second;

    EQUAL(fi_mr_reg(target->domain, memory, 8, BOTH, 0, KEY, 0, &second, NULL), -FI_ENOKEY);
    close_now(&region->fid);
    POST(fi_write(origin->ep, bytes, 8, NULL, origin->peer, 0, KEY, bytes));
    FAILED(origin, bytes, FI_EKEYREJECTED);
    expose(target, memory, 8, BOTH, KEY);
    write_now(bytes, 8, 0, KEY);
}

CASE(a_region_may_have_several_parts)
{
    start();
    struct iovec parts[] = {{zeros(10), 10}, {zeros(MiB), MiB}};
    struct fi_mr_attr attr = {.mr_iov = parts, .iov_count = 2, .access = FI_REMOTE_READ, .requested_key = 2};
    struct fid_mr *writable, *readable;
    char *out = patterned(MiB, 1);

    OK(fi_mr_regv(target->domain, parts, 2, FI_REMOTE_WRITE, 0, 1, 0, &writable, NULL));
    close_at_end(&writable->fid);
    OK(fi_mr_regattr(target->domain, &attr, 0, &readable));
    close_at_end(&readable->fid);
    write_now(out, MiB, 0, 1);
    CHECK(!memcmp(parts[0].iov_base, out, 10) && !memcmp(parts[1].iov_base, out + 10, MiB - 10));
    CHECK(has_pattern(read_now(MiB, 0, 2), MiB, 1));
}

CASE(the_whole_address_space_can_be_one_region)
{
    start();
    char *memory = zeros(MiB);

    expose(target, NULL, SIZE_MAX, BOTH, 0);
    write_now(patterned(MiB, 1), MiB, (uintptr_t)memory, 0);
    CHECK(has_pattern(memory, MiB, 1));
}

CASE(basic_registration_picks_keys_and_uses_virtual_addresses)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_RMA);

    hints->domain_attr->mr_mode = FI_MR_BASIC;
    open_pair(hints, &origin, &target);
    char *memory = zeros(16), *out = patterned(8, 1);
    struct fid_mr *first = expose(target, memory, 8, BOTH, 0), *second = expose(target, memory + 8, 8, BOTH, 0);
    void *descriptor = fi_mr_desc(expose(origin, out, 8, FI_WRITE, 0));

    CHECK(fi_mr_key(first) != fi_mr_key(second));
    POST(fi_write(origin->ep, out, 8, descriptor, origin->peer, (uintptr_t)(memory + 8), fi_mr_key(second), out));
    DONE(origin, out);
    CHECK(has_pattern(memory + 8, 8, 1));
}

enum { RUN = 600, PAGE = 1000, BAD = 300 };

/* Posts a run of pages with FI_MORE, backwards. One lies outside the region. Each has its own bytes as its context. */
static void post_run(ssize_t (*post)(struct fid_ep *, const struct fi_msg_rma *, uint64_t), char *pages, uint64_t last)
{
    for (size_t at = 0; at < RUN; at++) {
        struct iovec local = {pages + at * PAGE, PAGE};
        struct fi_rma_iov remote = {at == BAD ? RUN * PAGE - 1 : (RUN - 1 - at) * PAGE, PAGE, KEY};
        struct fi_msg_rma message = {&local, NULL, 1, origin->peer, &remote, 1, local.iov_base};

        POST(post(origin->ep, &message, at + 1 < RUN ? FI_MORE : last));
    }
}

static void await_run(char *pages)
{
    for (size_t at = 0; at < RUN; at++)
        at == BAD ? (void)FAILED(origin, pages + at * PAGE, 0) : (void)DONE(origin, pages + at * PAGE);
}

CASE(each_of_a_run_with_fi_more_has_its_own_outcome)
{
    start();
    char *memory = zeros(RUN * PAGE), *out = patterned(RUN * PAGE, 1), *in = zeros(RUN * PAGE);

    expose(target, memory, RUN * PAGE, BOTH, KEY);
    post_run(fi_writemsg, out, 0);
    await_run(out);
    /* Even the last says that more come. */
    post_run(fi_readmsg, in, FI_MORE);
    await_run(in);
    for (size_t at = 0; at < RUN; at++) {
        char *there = memory + (RUN - 1 - at) * PAGE, *sent = out + at * PAGE, *back = in + at * PAGE;
        CHECK(at == BAD ? is_zero(there, PAGE) && is_zero(back, PAGE) : !memcmp(there, sent, PAGE) && !memcmp(back, sent, PAGE));
    }
}

CASE(short_reads_with_fi_more_do_not_see_the_write_that_follows)
{
    start();
    char *memory = patterned(MiB, 1), *in = zeros(MiB), *out = zeros(16);

    expose(target, memory, MiB, BOTH, KEY);
    exchange(origin, target);
    for (size_t at = 0; at < MiB; at += 4096) {
        struct fi_rma_iov remote = {at, 4096, KEY};
        POST(fi_readmsg(origin->ep, &(struct fi_msg_rma){&(struct iovec){in + at, 4096}, NULL, 1, origin->peer, &remote, 1, in}, FI_MORE));
    }
    POST(fi_write(origin->ep, out, 16, NULL, origin->peer, MiB - 16, KEY, out));
    for (size_t at = 0; at < MiB; at += 4096)
        DONE(origin, in);
    DONE(origin, out);
    CHECK(has_pattern(in, MiB, 1) && is_zero(memory + MiB - 16, 16));
}

CASE(one_of_a_run_with_fi_more_is_cancelled_alone)
{
    start();
    char *memory = zeros(400), *out = patterned(400, 1);
    bool cancelled[4] = {0};

    expose(target, memory, 400, BOTH, KEY);
    for (size_t at = 0; at < 4; at++) {
        struct fi_rma_iov remote = {100 * at, 100, KEY};
        POST(fi_writemsg(origin->ep, &(struct fi_msg_rma){&(struct iovec){out + 100 * at, 100}, NULL, 1, origin->peer, &remote, 1, &cancelled[at]}, FI_MORE));
    }
    OK(fi_cancel(&origin->ep->fid, &cancelled[2]));
    OK(fi_cancel(&origin->ep->fid, &cancelled[0]));
    /* The link may have been made and used in the meantime, and then it is too late. */
    for (size_t ended = 0; ended < 4; ended++) {
        struct fi_cq_err_entry error = {0};

        if (RETRY(fi_cq_read(origin->cq, &(struct fi_cq_tagged_entry){0}, 1)) == -FI_EAVAIL) {
            EQUAL(fi_cq_readerr(origin->cq, &error, 0), 1);
            EQUAL(error.err, FI_ECANCELED);
            *(bool *)error.op_context = true;
        }
    }
    CHECK(!cancelled[1] && !cancelled[3]);
    for (size_t at = 0; at < 4; at++)
        CHECK(cancelled[at] ? is_zero(memory + 100 * at, 100) : !memcmp(memory + 100 * at, out + 100 * at, 100));
}

#define SELVEDGE_MR_ALLOCATE (1ULL << 60)
#define SELVEDGE_MR_ADDRESS ((int)(1U << 31 | 1))

CASE(an_allocated_region_works_and_its_key_can_be_used_again)
{
    struct fid_mr *region;
    char *memory, *out = patterned(MiB, 1);

    start();
    EQUAL(fi_mr_reg(target->domain, out, MiB, BOTH, 0, KEY, SELVEDGE_MR_ALLOCATE, &region, NULL), -FI_EINVAL);
    for (int round = 0; round < 2; round++) {
        OK(fi_mr_reg(target->domain, NULL, MiB, BOTH, 0, KEY, SELVEDGE_MR_ALLOCATE, &region, NULL));
        OK(fi_get_val(&region->fid, SELVEDGE_MR_ADDRESS, &memory));
        CHECK(is_zero(memory, MiB));
        for (int again = 0; again < 3; again++) {
            memset(memory, 0, MiB);
            write_now(out, MiB, 0, KEY);
            CHECK(has_pattern(memory, MiB, 1) && has_pattern(read_now(MiB, 0, KEY), MiB, 1));
        }
        OK(fi_close(&region->fid));
    }
    POST(fi_write(origin->ep, out, 8, NULL, origin->peer, 0, KEY, out));
    FAILED(origin, out, 0);
}

CASE(a_raw_key_maps_to_a_usable_one)
{
    start();
    char *memory = patterned(8, 1);
    struct fid_mr *region = expose(target, memory, 8, BOTH, KEY);
    uint64_t base, key;
    uint8_t raw[8];
    size_t len = 0;

    EQUAL(fi_mr_raw_attr(region, &base, raw, &len, 0), -FI_ETOOSMALL);
    EQUAL(len, sizeof raw);
    OK(fi_mr_raw_attr(region, &base, raw, &len, 0));
    OK(fi_mr_map_raw(origin->domain, base, raw, len, &key, 0));
    OK(fi_mr_refresh(region, &(struct iovec){memory, 8}, 1, 0));
    CHECK(has_pattern(read_now(8, base, key), 8, 1));
    OK(fi_mr_unmap_key(origin->domain, key));
}

CASE(counters_of_the_endpoint_and_of_a_region_count_what_peers_do)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_RMA | FI_RMA_EVENT);
    struct fid_mr *region;

    origin = open_node(hints);
    target = open_domain(discover(hints, NULL, NULL, 0));
    struct fid_cntr *reads = open_counter(target, FI_WAIT_NONE), *writes = open_counter(target, FI_WAIT_NONE);
    struct fid_cntr *of_region = open_counter(target, FI_WAIT_NONE);
    OK(fi_ep_bind(open_endpoint(target), &reads->fid, FI_REMOTE_READ));
    OK(fi_ep_bind(target->ep, &writes->fid, FI_REMOTE_WRITE));
    introduce(origin, enable(target));

    expose(target, zeros(MiB), MiB, BOTH, 1);
    OK(fi_mr_reg(target->domain, zeros(MiB), MiB, BOTH, 0, 2, FI_RMA_EVENT, &region, NULL));
    close_at_end(&region->fid);
    OK(fi_mr_bind(region, &of_region->fid, FI_REMOTE_WRITE));
    OK(fi_mr_enable(region));

    write_now(zeros(8), 8, 0, 1);
    write_now(zeros(8), 8, 0, 2);
    write_now(zeros(MiB), MiB, 0, 2);
    read_now(MiB, 0, 2);
    UNTIL(fi_cntr_read(reads) >= 1 && fi_cntr_read(writes) >= 3 && fi_cntr_read(of_region) >= 2);
    CHECK(fi_cntr_read(reads) == 1 && fi_cntr_read(writes) == 3 && fi_cntr_read(of_region) == 2);
}

CASE(a_target_that_never_polls_still_answers)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_RMA);
    struct fi_cq_tagged_entry entry;
    char *in = zeros(MiB);
    ssize_t result;

    hints->domain_attr->data_progress = FI_PROGRESS_AUTO;
    open_pair(hints, &origin, &target);
    expose(target, patterned(MiB, 1), MiB, BOTH, KEY);
    OK(fi_read(origin->ep, in, MiB, NULL, origin->peer, 0, KEY, in));
    while ((result = fi_cq_read(origin->cq, &entry, 1)) == -FI_EAGAIN)
        continue;
    CHECK(result == 1 && has_pattern(in, MiB, 1));
}
