/* Writes that a NIC makes by the target's keys store what frames would: each byte once, and in order. */
#include "../libfabric/support.h"

#include <sched.h>

static struct node *a, *b;
static char *memory, *source;

static void write_to(uint64_t key, size_t len)
{
    POST(fi_write(a->ep, source, len, NULL, a->peer, 0, key, NULL));
    DONE(a, NULL);
}

/* After this the writer has the hardware keys of the region. */
static struct fid_mr *share(void *start, uint64_t key)
{
    struct fid_mr *region = expose(b, start, MiB, FI_REMOTE_READ | FI_REMOTE_WRITE, key);

    for (int round = 0; round < 4; round++)
        write_to(key, MiB);
    return region;
}

static void start(void)
{
    open_pair(hints_for(FI_EP_RDM, FI_MSG | FI_TAGGED | FI_RMA), &a, &b);
    memory = zeros(2 * MiB);
    source = zeros(MiB);
    share(memory, 1);
}

/* One write of 64 ones by key 1, and then 64 twos by key 2. */
static void write_to_both(void)
{
    struct iovec bytes = {source, 128};
    struct fi_rma_iov targets[] = {{0, 64, 1}, {0, 64, 2}};

    memset(source, 1, 64);
    memset(source + 64, 2, 64);
    POST(fi_writemsg(a->ep, &(struct fi_msg_rma){&bytes, NULL, 1, a->peer, targets, 2}, FI_COMPLETION));
    DONE(a, NULL);
}

CASE(the_later_range_wins_though_two_keys_name_the_bytes)
{
    start();
    share(memory, 2);
    write_to_both();
    exchange(a, b);
    EQUAL(memory[0], 2);
}

CASE(a_write_that_met_a_stale_key_does_not_land_again_later)
{
    start();
    close_now(&share(memory + MiB, 2)->fid);
    expose(b, memory + MiB, MiB, FI_REMOTE_WRITE, 2);
    write_to_both();
    memset(source, 3, 64);
    write_to(1, 64);
    for (int round = 0; round < 4; round++) {
        POST(fi_read(a->ep, source, 64, NULL, a->peer, 4096, 1, NULL));
        DONE(a, NULL);
    }
    EQUAL(memory[0], 3);
}

CASE(a_flag_is_stored_once_though_another_write_is_cancelled)
{
    start();
    struct fid_mr *local = expose(a, source, MiB, FI_WRITE, 9);
    uint64_t seven = 7, *flag = (uint64_t *)memory;

    POST(fi_write(a->ep, &seven, sizeof seven, NULL, a->peer, 0, 1, flag));
    POST(fi_write(a->ep, source, MiB / 2, fi_mr_desc(local), a->peer, MiB / 2, 1, source));
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) != seven)
        sched_yield();
    *flag = 0;
    close_now(&local->fid);
    /* The other write may have ended before its region was closed. */
    for (int outcomes = 0; outcomes < 2; outcomes++)
        if (RETRY(fi_cq_read(a->cq, &(struct fi_cq_tagged_entry){0}, 1)) < 0)
            FAILED(a, source, FI_ECANCELED);
    exchange(a, b);
    EQUAL(*flag, 0);
}
