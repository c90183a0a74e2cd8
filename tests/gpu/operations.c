/* Every libfabric operation on device memory, between two endpoints of one process. */
#include "fabric.h"

#define LARGE (2 * MiB + 3)

static struct node *a, *b;

/* Where the two ends lie. Only Level Zero has devices 2 and 3, those of its second driver. */
static const int WAYS[][2] = {{HOST, 0}, {1, HOST}, {0, 0}, {0, 1}, {3, 2}, {1, 2}};

static size_t way_count(void)
{
    return gpu_kind() == GPU_ZE ? COUNT(WAYS) : 4;
}

static void transfer(struct area *source, struct area *target, size_t len, unsigned seed)
{
    gpu_fill(source->start, len, seed);
    post_receive(b, target, target->len);
    post_send(a, source, len);
    EQUAL(DONE(b, target).len, len);
    CHECK(gpu_holds(target->start, len, seed));
    DONE(a, source);
}

CASE(messages)
{
    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    CHECK(a->info->domain_attr->mr_mode & FI_MR_HMEM);
    for (size_t way = 0; way < way_count(); way++) {
        struct area source = area_on(a, WAYS[way][0], LARGE, 0), target = area_on(b, WAYS[way][1], LARGE, 0);

        for (size_t size = 0; size < COUNT(SIZES); size++)
            transfer(&source, &target, SIZES[size], size + 1);
    }
}

CASE(unexpected_and_truncated)
{
    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    struct area source = area_on(a, 0, LARGE, 1), target = area_on(b, 0, LARGE, 0);

    for (size_t size = 2; size < COUNT(SIZES); size++) {
        size_t len = SIZES[size], room = len - 3;

        gpu_fill(target.start, len, 0);
        POST(fi_tsend(a->ep, source.start, len, source.desc, a->peer, 5, &source));
        exchange(a, b);
        POST(fi_trecv(b->ep, target.start, room, target.desc, FI_ADDR_UNSPEC, 5, 0, &target));
        EQUAL(FAILED(b, &target, FI_ETRUNC).olen, 3);
        CHECK(gpu_holds(target.start, room, 1) && gpu_holds(target.start + room, 3, 0));
        DONE(a, &source);
    }
}

CASE(vectors_mix_places)
{
    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    for (size_t third = 5; third < MiB; third *= 50) {
        const int from[] = {0, HOST, 1}, to[] = {HOST, 1, 0};
        const size_t sent[] = {third, third, third}, received[] = {third - 1, 2, 2 * third - 1};
        struct iovec sources[3], targets[3];
        void *source_descs[3], *target_descs[3];
        uint8_t *whole = gpu_pattern(3 * third, 1), *got = zeros(3 * third);

        for (int part = 0; part < 3; part++) {
            struct area source = area_on(a, from[part], sent[part], 0), target = area_on(b, to[part], received[part], 0);

            FAKE(copy)(source.start, whole + part * third, third);
            sources[part] = (struct iovec){source.start, source.len};
            targets[part] = (struct iovec){target.start, target.len};
            source_descs[part] = source.desc;
            target_descs[part] = target.desc;
        }
        POST(fi_recvv(b->ep, targets, target_descs, 3, FI_ADDR_UNSPEC, targets));
        POST(fi_sendv(a->ep, sources, source_descs, 3, a->peer, sources));
        DONE(b, targets);
        DONE(a, sources);
        for (size_t part = 0, at = 0; part < 3; at += received[part++])
            FAKE(copy)(got + at, targets[part].iov_base, received[part]);
        CHECK(!memcmp(got, whole, 3 * third));
        free(whole);
    }
}

/* Under FI_MR_HMEM, fi_msg(3) allows only host memory to be injected. */
CASE(inject_frees_the_buffer_at_once)
{
    open_pair(device_hints(0), &a, &b);
    size_t len = a->info->tx_attr->inject_size;
    struct area source = area_on(a, 0, len, 1), target = area_on(b, 1, len, 0);
    struct iovec range = {source.start, len};
    struct fi_msg message = {&range, &source.desc, 1, a->peer, &source};

    POST(fi_sendmsg(a->ep, &message, FI_INJECT | FI_COMPLETION));
    gpu_fill(source.start, len, 2);
    POST(fi_inject(a->ep, source.start, len, a->peer));
    gpu_fill(source.start, len, 3);
    DONE(a, &source);
    for (unsigned seed = 1; seed <= 2; seed++) {
        post_receive(b, &target, len);
        DONE(b, &target);
        CHECK(gpu_holds(target.start, len, seed));
    }
    POST(fi_inject_write(a->ep, source.start, len, a->peer, 0, target.key));
    gpu_fill(source.start, len, 4);
    exchange(a, b);
    CHECK(gpu_holds(target.start, len, 3));
    gpu_set_word(target.start, 6);
    POST(fi_inject_atomic(a->ep, gpu_set_word(source.start, 7), 1, a->peer, 0, target.key, FI_UINT64, FI_PROD));
    gpu_set_word(source.start, 0);
    exchange(a, b);
    EQUAL(gpu_word(target.start), 42);
}

CASE(multi_receive)
{
    const size_t lens[] = {10, 5000, 300001, 8};

    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    struct area source = area_on(a, 0, MiB, 0), target = area_on(b, 0, MiB, 0);
    struct iovec range = {target.start, target.len};

    POST(fi_recvmsg(b->ep, &(struct fi_msg){&range, &target.desc, 1, FI_ADDR_UNSPEC, &target}, FI_MULTI_RECV));
    for (size_t at = 0; at < COUNT(lens); at++) {
        gpu_fill(source.start, lens[at], at + 1);
        post_send(a, &source, lens[at]);
        struct fi_cq_tagged_entry entry = DONE(b, &target);
        EQUAL(entry.len, lens[at]);
        CHECK(gpu_holds(entry.buf, entry.len, at + 1));
        DONE(a, &source);
    }
}

CASE(writes_and_reads)
{
    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    for (size_t way = 0; way < way_count(); way++) {
        struct area local = area_on(a, WAYS[way][0], LARGE, 0), remote = area_on(b, WAYS[way][1], LARGE + 7, 0);

        for (size_t size = 1; size < COUNT(SIZES); size++) {
            size_t len = SIZES[size];

            gpu_fill(local.start, len, size);
            POST(fi_write(a->ep, local.start, len, local.desc, a->peer, 7, remote.key, &local));
            DONE(a, &local);
            CHECK(gpu_holds(remote.start, 7, 0) && gpu_holds(remote.start + 7, len, size));
            gpu_fill(local.start, len, 0);
            POST(fi_read(a->ep, local.start, len, local.desc, a->peer, 7, remote.key, &local));
            DONE(a, &local);
            CHECK(gpu_holds(local.start, len, size));
        }
    }
}

static void expect_pipelined_target(bool writing)
{
    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    struct area local = area_on(a, HOST, LARGE, writing), remote = area_on(b, 0, LARGE, !writing);

    if (writing)
        POST(fi_write(a->ep, local.start, LARGE, NULL, a->peer, 0, remote.key, a));
    else
        POST(fi_read(a->ep, local.start, LARGE, NULL, a->peer, 0, remote.key, a));
    DONE(a, a);
    CHECK(gpu_holds(local.start, LARGE, 1) && gpu_holds(remote.start, LARGE, 1));
    CHECK(FAKE(count)("in_flight") >= 2);
}

CASE(a_long_write_is_pipelined_at_its_target)
{
    expect_pipelined_target(true);
}

CASE(a_long_read_is_pipelined_at_its_target)
{
    expect_pipelined_target(false);
}

CASE(atomics_with_each_part_anywhere)
{
    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    for (int mix = 0; mix < 16; mix++) {
        struct area operand = area_on(a, mix & 1 ? 0 : HOST, 8, 0), compare = area_on(a, mix & 2 ? 1 : HOST, 8, 0);
        struct area result = area_on(a, mix & 4 ? 0 : HOST, 8, 0), target = area_on(b, mix & 8 ? 1 : HOST, 8, 0);

        gpu_set_word(operand.start, 40);
        gpu_set_word(compare.start, 82);
        gpu_set_word(target.start, 2);
        POST(fi_atomic(a->ep, operand.start, 1, operand.desc, a->peer, 0, target.key, FI_UINT64, FI_SUM, a));
        DONE(a, a);
        POST(fi_fetch_atomic(a->ep, operand.start, 1, operand.desc, result.start, result.desc, a->peer, 0, target.key,
                             FI_UINT64, FI_SUM, a));
        DONE(a, a);
        EQUAL(gpu_word(result.start), 42);
        POST(fi_compare_atomic(a->ep, operand.start, 1, operand.desc, compare.start, compare.desc, result.start,
                               result.desc, a->peer, 0, target.key, FI_UINT64, FI_CSWAP, a));
        DONE(a, a);
        EQUAL(gpu_word(result.start), 82);
        EQUAL(gpu_word(target.start), 40);
    }
}

CASE(the_driver_is_asked_when_there_is_no_descriptor)
{
    open_pair(device_hints(0), &a, &b);
    EQUAL(a->info->domain_attr->mr_mode & FI_MR_HMEM, 0);
    for (size_t way = 0; way < way_count(); way++) {
        struct area source = {gpu_memory(WAYS[way][0], MiB, 0), MiB}, target = {gpu_memory(WAYS[way][1], MiB, 0), MiB};

        transfer(&source, &target, 8, 1);
        transfer(&source, &target, MiB, 2);
        expose(b, target.start, MiB, FI_REMOTE_WRITE, 100 + way);
        POST(fi_write(a->ep, gpu_fill(source.start, 100, 3), 100, NULL, a->peer, 0, 100 + way, a));
        DONE(a, a);
        CHECK(gpu_holds(target.start, 100, 3));
    }
}

CASE(a_wrong_description_is_refused)
{
    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    struct area host = {zeros(100), 100}, device = {gpu_memory(0, 100, 1), 100}, too_long = {device.start, MiB};

    EQUAL(describe(a, &host, 0), -FI_EINVAL);
    EQUAL(describe(a, &device, HOST), -FI_EINVAL);
    /* Older headers have no field for a ROCm device, so its number is ignored. */
    EQUAL(describe(a, &device, 1), gpu_kind() == GPU_ROCM ? 0 : -FI_EINVAL);
    EQUAL(describe(a, &device, 9), gpu_kind() == GPU_ROCM ? 0 : -FI_EINVAL);
    EQUAL(describe(a, &too_long, 0), -FI_EINVAL);
    OK(describe(a, &device, 0));
    EQUAL(RETRY(fi_send(a->ep, host.start, 100, device.desc, a->peer, NULL)), -FI_EINVAL);
    EQUAL(fi_recv(a->ep, host.start, 100, device.desc, FI_ADDR_UNSPEC, NULL), -FI_EINVAL);
    exchange(a, b);
}

/* An operation on a failing device is refused at once, or ends with an error. */
static void expect_failure(ssize_t posted, void *context)
{
    if (posted)
        EQUAL(posted, -FI_EIO);
    else
        FAILED(a, context, FI_EIO);
}

CASE(a_failed_copy_fails_one_receive)
{
    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    struct area source = area_on(a, HOST, LARGE, 1), target = area_on(b, 0, LARGE, 0);

    for (size_t size = 1; size < COUNT(SIZES); size++) {
        FAKE(fail)(size % 2 ? "copy:1" : "start:1");
        post_receive(b, &target, LARGE);
        post_send(a, &source, SIZES[size]);
        FAILED(b, &target, FI_EIO);
        /* Over a network, a rendezvous waits for its receiver's verdict. */
        if (SIZES[size] == LARGE && !strcmp(getenv("SELVEDGE_TRANSPORTS") ?: "", "tcp"))
            FAILED(a, &source, FI_EIO);
        else
            DONE(a, &source);
        transfer(&source, &target, SIZES[size], size);
    }
}

CASE(a_failed_copy_fails_one_send)
{
    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    struct area source = area_on(a, 0, LARGE, 1), target = area_on(b, HOST, LARGE, 0);

    for (size_t size = 1; size < COUNT(SIZES); size++) {
        FAKE(fail)(SIZES[size] == LARGE ? "copy:5" : "copy:1");
        POST(fi_trecv(b->ep, target.start, LARGE, NULL, FI_ADDR_UNSPEC, size, 0, &target));
        expect_failure(RETRY(fi_tsend(a->ep, source.start, SIZES[size], source.desc, a->peer, size, a)), a);
        /* Either the message never left, or its receive fails too. It must not succeed. */
        fi_cancel(&b->ep->fid, &target);
        FAILED(b, &target, 0);
        transfer(&source, &target, SIZES[size], size);
    }
}

CASE(a_failed_copy_fails_one_remote_access)
{
    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    for (size_t way = 0; way < 2; way++) {
        struct area local = area_on(a, WAYS[way][0], LARGE, 1), remote = area_on(b, WAYS[way][1], LARGE, 1);

        for (size_t size = 1; size < COUNT(SIZES); size++) {
            FAKE(fail)("copy:1");
            expect_failure(RETRY(fi_write(a->ep, local.start, SIZES[size], local.desc, a->peer, 0, remote.key, a)), a);
            FAKE(fail)("copy:1");
            expect_failure(RETRY(fi_read(a->ep, local.start, SIZES[size], local.desc, a->peer, 0, remote.key, a)), a);
        }
        FAKE(fail)("copy:1");
        expect_failure(RETRY(fi_atomic(a->ep, local.start, 1, local.desc, a->peer, 0, remote.key, FI_UINT64, FI_SUM, a)), a);
        transfer(&local, &remote, LARGE, 2);
    }
}

CASE(a_slow_copy_holds_up_nothing_else)
{
    open_pair(device_hints(FI_MR_HMEM), &a, &b);
    struct area source = area_on(a, 0, 16 * MiB, 1), target = area_on(b, 0, 16 * MiB, 0);

    exchange(a, b);
    long before = FAKE(count)("start");
    FAKE(fail)("finish");
    post_receive(b, &target, target.len);
    post_send(a, &source, source.len);
    UNTIL(FAKE(count)("start") > before);
    exchange(a, b);
    exchange(b, a);
    QUIET(a);
    QUIET(b);
    FAKE(fail)("");
    DONE(b, &target);
    DONE(a, &source);
    CHECK(gpu_holds(target.start, target.len, 1));
}

CASE(a_sleeping_receiver_sees_its_copy_end)
{
    struct fi_cq_tagged_entry entry;

    a = open_node(device_hints(FI_MR_HMEM));
    b = open_domain(a->info);
    b->cq = open_cq(b, (struct fi_cq_attr){.wait_obj = FI_WAIT_UNSPEC});
    introduce(a, enable(b));
    struct area source = area_on(a, 0, LARGE, 1), target = area_on(b, 1, LARGE, 0);

    /* Nobody polls the sender, so the service thread must see its copies end too. */
    for (size_t size = 1; size < COUNT(SIZES); size += 5) {
        post_receive(b, &target, LARGE);
        post_send(a, &source, SIZES[size]);
        EQUAL(fi_cq_sread(b->cq, &entry, 1, NULL, FOREVER), 1);
        CHECK(gpu_holds(target.start, SIZES[size], 1));
        DONE(a, &source);
    }
}

CASE(options)
{
    bool permitted = true;
    int peer_to_peer = FI_HMEM_P2P_REQUIRED;

    a = open_domain(discover(device_hints(FI_MR_HMEM), NULL, NULL, 0));
    struct fid *endpoint = &open_endpoint(a)->fid;
    OK(fi_setopt(endpoint, FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED, &permitted, sizeof permitted));
    permitted = false;
    EQUAL(fi_setopt(endpoint, FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED, &permitted, sizeof permitted), -FI_EOPNOTSUPP);
    EQUAL(fi_setopt(endpoint, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &peer_to_peer, sizeof(int)), -FI_EOPNOTSUPP);
    peer_to_peer = FI_HMEM_P2P_DISABLED;
    OK(fi_setopt(endpoint, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &peer_to_peer, sizeof(int)));
    b = open_node(device_hints(FI_MR_HMEM));
    introduce(enable(a), b);

    struct area source = area_on(a, 0, LARGE, 0), target = area_on(b, 0, LARGE, 0);
    transfer(&source, &target, LARGE, 1);
    EQUAL(FAKE(count)("direct"), 0);
}

CASE(host_memory_makes_no_context)
{
    open_pair(device_hints(0), &a, &b);
    struct area source = area_on(a, HOST, LARGE, 0), target = area_on(b, HOST, LARGE, 0);

    transfer(&source, &target, LARGE, 1);
    EQUAL(FAKE(count)("context") + FAKE(count)("pin"), 0);
}

CASE(without_a_driver_nothing_is_offered)
{
    struct fi_info *info;

    setenv("FAKE_GPU_FAIL", "cuInit,zeInit,hsa_init", 1);
    EQUAL(fi_getinfo(API, NULL, NULL, 0, device_hints(FI_MR_HMEM), &info), -FI_ENODATA);
    for (info = discover(NULL, NULL, NULL, 0); info; info = info->next)
        EQUAL(info->caps & FI_HMEM, 0);
}
