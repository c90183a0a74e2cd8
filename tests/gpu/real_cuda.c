/* What only NVIDIA's own driver can show: its allocators, its waits for running kernels, captures and resets. */
#include <cuda.h>
#include <signal.h>

#include "pair.h"

#define LARGE (4 * MiB)
#define PIECE (2 * MiB)

/* The driver is opened at run time, so that this compiles on any machine. The header's macros pick each version. */
#define QUOTED(name) #name
#define CU(name, ...) OK(((__typeof__(name) *)gpu_function(QUOTED(name)))(__VA_ARGS__))

static CUcontext context;

static void enter_context(void)
{
    CU(cuInit, 0);
    CU(cuDevicePrimaryCtxRetain, &context, 0);
    CU(cuCtxSetCurrent, context);
}

static bool start_pair(void)
{
    bool is_parent = split();

    enter_context();
    return is_parent;
}

/* A plain copy from pageable memory may return before its bytes have landed. Nothing here waits for them. */
static void fill(struct area *area, size_t len, unsigned seed)
{
    uint8_t *bytes = gpu_pattern(len, seed);

    CU(cuMemcpyHtoD, (CUdeviceptr)area->start, bytes, len);
    free(bytes);
}

static void expect(struct area *area, size_t len, unsigned seed)
{
    uint8_t *wanted = gpu_pattern(len, seed), *found = gpu_pattern(len, 0);

    CU(cuMemcpyDtoH, found, (CUdeviceptr)area->start, len);
    CHECK(!memcmp(found, wanted, len));
    free(wanted);
    free(found);
}

enum allocator { PLAIN, POOL, MANAGED, VIRTUAL, PRIVATE, ALLOCATORS };

static void map_piece(CUdeviceptr at, enum allocator allocator)
{
    CUmemLocation device = {CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemAllocationHandleType shared = allocator == VIRTUAL ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0;
    CUmemGenericAllocationHandle piece;

    CU(cuMemCreate, &piece, PIECE, &(CUmemAllocationProp){CU_MEM_ALLOCATION_TYPE_PINNED, shared, device}, 0);
    CU(cuMemMap, at, PIECE, 0, piece, 0);
    CU(cuMemSetAccess, at, PIECE, &(CUmemAccessDesc){device, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1);
    CU(cuMemRelease, piece);
}

static struct area area_from(enum allocator allocator, size_t len)
{
    CUdeviceptr start;

    if (allocator == PLAIN) {
        CU(cuMemAlloc, &start, len);
    } else if (allocator == POOL) {
        CU(cuMemAllocAsync, &start, len, NULL);
        CU(cuStreamSynchronize, NULL);
    } else if (allocator == MANAGED) {
        CU(cuMemAllocManaged, &start, len, CU_MEM_ATTACH_GLOBAL);
    } else {
        CU(cuMemAddressReserve, &start, len, 0, 0, 0);
        for (size_t at = 0; at < len; at += PIECE)
            map_piece(start + at, allocator);
    }
    struct area area = {(char *)start, len};
    OK(describe(node, &area, 0));
    return area;
}

static void free_area(struct area *area)
{
    close_now(&area->region->fid);
    CU(cuMemFree, (CUdeviceptr)area->start);
}

static void move(bool sends, struct area *area, size_t len)
{
    sends ? post_send(node, area, len) : post_receive(node, area, len);
    DONE(node, area);
}

/* A message from the parent to the child, with every byte checked. */
static void pass(struct area *area, size_t len, unsigned seed)
{
    if (child)
        fill(area, len, seed);
    move(child, area, len);
    expect(area, len, seed);
}

CASE(messages_between_every_two_allocators)
{
    bool sender = start_pair();
    struct area areas[ALLOCATORS];
    unsigned seed = 0;

    for (int allocator = 0; allocator < ALLOCATORS; allocator++) {
        areas[allocator] = area_from(allocator, LARGE + PIECE);
        areas[allocator].start += sender ? 100 : 1;
    }
    for (int pair = 0; pair < ALLOCATORS * ALLOCATORS; pair++)
        for (size_t len = 8; len <= LARGE; len *= 80)
            pass(&areas[sender ? pair / ALLOCATORS : pair % ALLOCATORS], len, ++seed);
    join();
}

CASE(scattered_pages_of_every_allocator)
{
    enum { PAGE = 4096, PAGES = LARGE / PAGE };
    bool initiates = start_pair();

    for (int turn = 0; turn < 2 * ALLOCATORS; turn++) {
        bool writes = turn % 2;
        struct area area = area_from(turn / 2, LARGE);

        fill(&area, LARGE, initiates == writes ? turn + 1 : 0);
        uint64_t key = share_key(&area);
        for (size_t count = 0; initiates && count < PAGES; count++) {
            size_t at = count * 7 % PAGES * PAGE;

            POST(writes ? fi_write(node->ep, area.start + at, PAGE, area.desc, node->peer, at, key, &area)
                        : fi_read(node->ep, area.start + at, PAGE, area.desc, node->peer, at, key, &area));
        }
        for (size_t count = 0; initiates && count < PAGES; count++)
            DONE(node, &area);
        meet();
        expect(&area, LARGE, turn + 1);
    }
    join();
}

CASE(a_reused_address_is_opened_afresh)
{
    bool sender = start_pair();
    struct area area = area_from(PLAIN, LARGE);
    int reused = 0;

    /* Short allocations share a block of the driver's, which this one keeps alive. */
    area_from(PLAIN, 8);
    for (unsigned seed = 1; seed <= 10; seed++) {
        char *before = area.start;

        pass(&area, area.len, seed);
        free_area(&area);
        area = area_from(PLAIN, seed < 5 ? LARGE : MiB / 2);
        reused += area.start == before;
    }
    CHECK(!sender || reused);
    join();
}

CASE(a_replaced_piece_is_opened_afresh)
{
    start_pair();
    struct area area = area_from(VIRTUAL, LARGE);

    for (unsigned seed = 1; seed <= 5; seed++) {
        pass(&area, LARGE, seed);
        CU(cuMemUnmap, (CUdeviceptr)area.start + PIECE, PIECE);
        map_piece((CUdeviceptr)area.start + PIECE, VIRTUAL);
    }
    join();
}

/* Spins until a word is not zero, but for at most 5 s. Leaves what it last saw in `seen`. */
static const char WAITER[] = ".version 7.0\n.target sm_60\n.address_size 64\n"
                             ".entry waiter(.param .u64 word, .param .u64 seen) {\n"
                             "  .reg .u64 from, to, value, now, end; .reg .pred again;\n"
                             "  ld.param.u64 from, [word]; ld.param.u64 to, [seen];\n"
                             "  mov.u64 end, %globaltimer; add.u64 end, end, 5000000000;\n"
                             "spin:\n"
                             "  ld.volatile.global.u64 value, [from]; mov.u64 now, %globaltimer;\n"
                             "  setp.eq.u64 again, value, 0; setp.lt.and.u64 again, now, end, again;\n"
                             "  @again bra spin;\n"
                             "  st.global.u64 [to], value;\n"
                             "}\n";

static CUfunction waiter;
static CUdeviceptr seen;

/* Loading waits for kernels, so it comes first. */
static void load_waiter(void)
{
    CUmodule module;

    CU(cuModuleLoadData, &module, WAITER);
    CU(cuModuleGetFunction, &waiter, module, "waiter");
    CU(cuMemAlloc, &seen, 8);
}

static void launch_waiter(void *word)
{
    CU(cuLaunchKernel, waiter, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&word, &seen}, NULL);
}

static bool waiter_gave_up(void)
{
    uint64_t value;

    CU(cuMemcpyDtoH, &value, seen, 8);
    return !value;
}

/* The receiver has a kernel that waits for the message, and the sender one that waits for the receiver's answer. */
static void pass_under_kernels(struct area *area, size_t len, unsigned seed)
{
    static struct area answer;

    answer = answer.start ? answer : area_from(PLAIN, 8);
    fill(area, len, child ? seed : 0);
    fill(&answer, 8, !child);
    meet();
    launch_waiter(child ? answer.start : area->start);
    meet();
    move(child, area, len);
    move(!child, &answer, 8);
    if (waiter_gave_up())
        FAIL("message %u, of %zu bytes, waited for a kernel", seed, len);
    expect(area, len, seed);
}

CASE(no_message_waits_for_a_kernel)
{
    unsigned seed = 0;

    start_pair();
    load_waiter();
    for (int allocator = 0; allocator < ALLOCATORS; allocator++) {
        struct area area = area_from(allocator, LARGE);

        for (size_t len = 8; len <= LARGE; len *= 80)
            pass_under_kernels(&area, len, ++seed);
    }
    join();
}

CASE(a_message_from_a_reused_address_waits_for_no_kernel)
{
    start_pair();
    load_waiter();
    struct area plain = area_from(PLAIN, LARGE), pieces = area_from(VIRTUAL, LARGE);

    for (unsigned seed = 1; seed <= 3; seed++) {
        pass_under_kernels(&pieces, LARGE, seed);
        CU(cuMemUnmap, (CUdeviceptr)pieces.start, PIECE);
        map_piece((CUdeviceptr)pieces.start, VIRTUAL);
    }
    for (unsigned seed = 4; seed <= 6; seed++) {
        pass_under_kernels(&plain, LARGE, seed);
        free_area(&plain);
        plain = area_from(PLAIN, LARGE);
    }
    join();
}

/* As when a collective's kernel waits for the dead rank, until the program hears of the death and aborts it. */
CASE(a_death_is_reported_while_a_kernel_runs)
{
    bool survives = start_pair();
    struct area area = area_from(PLAIN, LARGE);
    volatile uint64_t *aborted;

    fill(&area, LARGE, !survives);
    move(!survives, &area, LARGE);
    meet();
    if (!survives)
        pause();
    load_waiter();
    CU(cuMemAllocHost, (void **)&aborted, 8);
    *aborted = 0;
    launch_waiter((void *)aborted);
    post_send(node, &area, LARGE);
    OK(kill(child, SIGKILL));
    FAILED(node, &area, 0);
    *aborted = 1;
    CHECK(!waiter_gave_up());
}

CASE(a_graph_that_is_being_captured_is_left_whole)
{
    CUdeviceptr scratch;
    CUstream stream;
    CUgraph graph;

    start_pair();
    CU(cuMemAlloc, &scratch, 8);
    CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    struct area areas[] = {area_from(PLAIN, LARGE), area_from(POOL, LARGE), area_from(VIRTUAL, LARGE)};
    for (size_t index = 0; index < COUNT(areas); index++) {
        fill(&areas[index], LARGE, child ? index + 1 : 0);
        CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
        CU(cuMemsetD8Async, scratch, 1, 8, stream);
        move(child, &areas[index], 8);
        move(child, &areas[index], LARGE);
        CU(cuStreamEndCapture, stream, &graph);
        expect(&areas[index], LARGE, index + 1);
    }
    join();
}

CASE(a_device_works_after_a_reset)
{
    start_pair();
    for (unsigned seed = 1; seed <= 2; seed++) {
        struct area area = area_from(PLAIN, LARGE);

        pass(&area, 8, seed);
        pass(&area, LARGE, seed);
        close_now(&area.region->fid);
        meet();
        CU(cuDevicePrimaryCtxReset, 0);
        enter_context();
    }
    join();
}

CASE(a_sender_dies_while_its_memory_is_read)
{
    enum { MESSAGES = 64 };
    bool receiver = start_pair();
    struct area area = area_from(PLAIN, 256 * MiB);
    struct fi_cq_tagged_entry entry;

    if (!receiver) {
        fill(&area, area.len, 1);
        for (int count = 0; count < MESSAGES; count++)
            post_send(node, &area, area.len);
        meet();
        raise(SIGKILL);
    }
    meet();
    /* Each ends one way or the other, unless its message never came. */
    for (int count = 0; count < MESSAGES; count++) {
        ssize_t status;

        post_receive(node, &area, area.len);
        fi_cancel(&node->ep->fid, &area);
        if ((status = RETRY(fi_cq_read(node->cq, &entry, 1))) != 1)
            FAILED(node, &area, 0);
        else if (count % 16 == 0)
            expect(&area, area.len, 1);
    }
    fill(&area, LARGE, 2);
    expect(&area, LARGE, 2);
}
