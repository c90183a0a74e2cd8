/* Device memory between two endpoints that have only an RDMA card in common. */
#include "fabric.h"

#define LARGE (1 * MiB)

static struct node *a, *b;

static struct node *open_with(bool permitted)
{
    struct node *node = open_domain(discover(device_hints(FI_MR_HMEM), NULL, NULL, 0));

    OK(fi_setopt(&open_endpoint(node)->fid, FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED, &permitted, sizeof permitted));
    return enable(node);
}

static void transfer(struct area *source, struct area *target, size_t len, unsigned seed)
{
    gpu_fill(source->start, len, seed);
    post_receive(b, target, len);
    post_send(a, source, len);
    DONE(b, target);
    DONE(a, source);
    CHECK(gpu_holds(target->start, len, seed));
}

CASE(without_the_cuda_api_the_card_moves_messages_of_every_size)
{
    a = open_with(false);
    introduce(a, b = open_with(false));
    struct area source = area_on(a, 0, LARGE, 0), target = area_on(b, 1, LARGE, 0);

    for (size_t len = 1; len <= LARGE; len *= 32)
        transfer(&source, &target, len, len);
    EQUAL(FAKE(count)("start"), 0);
}

CASE(an_ampere_is_flushed_before_a_completion)
{
    a = open_with(true);
    introduce(a, b = open_with(true));
    for (int device = 1; device >= 0; device--) {
        struct area near = area_on(a, device, LARGE, 0), far = area_on(b, device, LARGE, 0);
        long flushes = 0;

        /* The first read and write go through the target, and the later ones by its keys. */
        for (int round = 0; round < 3; round++) {
            transfer(&near, &far, LARGE, 1 + round);
            EQUAL(FAKE(count)("cuFlushGPUDirectRDMAWrites"), flushes += !device);
            POST(fi_read(a->ep, near.start, LARGE, near.desc, a->peer, 0, far.key, &near));
            DONE(a, &near);
            EQUAL(FAKE(count)("cuFlushGPUDirectRDMAWrites"), flushes += !device);
            POST(fi_writedata(a->ep, near.start, LARGE, near.desc, 5, a->peer, 0, far.key, &near));
            DONE(a, &near);
            DONE(b, NULL);
            EQUAL(FAKE(count)("cuFlushGPUDirectRDMAWrites"), flushes += !device);
        }
    }
    EQUAL(FAKE(count)("start"), 0);
}

CASE(an_ampere_is_flushed_when_it_has_only_the_first_range_of_a_write)
{
    a = open_with(true);
    introduce(a, b = open_with(true));
    struct area near = area_on(a, 1, 2 * LARGE, 0), ampere = area_on(b, 0, LARGE, 0), newer = area_on(b, 1, LARGE, 0);
    struct iovec source = {near.start, 2 * LARGE};
    struct fi_rma_iov targets[] = {{0, LARGE, ampere.key}, {0, LARGE, newer.key}};
    struct fi_msg_rma write = {&source, &near.desc, 1, a->peer, targets, 2, &near, 5};

    /* The answers to these bring the keys. */
    for (size_t at = 0; at < 4 * COUNT(targets); at++) {
        POST(fi_write(a->ep, near.start, LARGE, near.desc, a->peer, 0, targets[at % 2].key, &near));
        DONE(a, &near);
    }
    long flushes = FAKE(count)("cuFlushGPUDirectRDMAWrites");
    POST(fi_writemsg(a->ep, &write, FI_COMPLETION | FI_REMOTE_CQ_DATA));
    DONE(a, &near);
    DONE(b, NULL);
    EQUAL(FAKE(count)("cuFlushGPUDirectRDMAWrites"), flushes + 1);
    EQUAL(FAKE(count)("start"), 0);
}

CASE(memory_that_a_card_would_miss_is_staged)
{
    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    const char *allocator = gpu_kind() == GPU_ZE ? "pool" : "managed";
    struct area source = {FAKE(alloc_from)(allocator, 0, LARGE), LARGE};
    struct area target = {FAKE(alloc_from)(allocator, 0, LARGE), LARGE};

    OK(describe(a, &source, 0));
    OK(describe(b, &target, 0));
    transfer(&source, &target, LARGE, 1);
}
