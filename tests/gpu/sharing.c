/* Messages, writes and reads between the devices of two local processes: what is copied, opened and closed. */
#include <linux/sched.h>
#include <signal.h>
#include <sys/syscall.h>

#include "pair.h"

#define LARGE (4 * MiB)

static void send_from(struct area *source, unsigned seed)
{
    gpu_fill(source->start, LARGE, seed);
    post_send(node, source, LARGE);
    DONE(node, source);
}

static void receive_into(struct area *target, unsigned seed)
{
    post_receive(node, target, LARGE);
    DONE(node, target);
    CHECK(gpu_holds(target->start, LARGE, seed));
}

/* The parent sends `count` messages from device 0, and the child receives them on `device`. */
static void stream(int device, unsigned count)
{
    struct area area = area_on(node, child ? 0 : device, LARGE + 100, 0);

    area.start += child ? 100 : 1;
    for (unsigned seed = 1; seed <= count; seed++)
        child ? send_from(&area, seed) : receive_into(&area, seed);
}

static void expect_direct(int device)
{
    bool sender = split();

    stream(device, 3);
    EQUAL(FAKE(count)("start"), sender ? 0 : 3);
    EQUAL(FAKE(count)("direct"), sender ? 0 : 3);
    EQUAL(FAKE(count)("open"), sender ? 0 : 1);
    join();
}

CASE(one_copy_and_one_open_within_a_device)
{
    expect_direct(0);
}

CASE(one_copy_and_one_open_across_devices)
{
    expect_direct(1);
}

static void expect_staged(const char *failing, int device)
{
    split();
    FAKE(fail)(failing);
    stream(device, 2);
    EQUAL(FAKE(count)("direct"), 0);
    CHECK(FAKE(count)("in_flight") >= 2);
    join();
}

CASE(staged_when_export_is_refused)
{
    expect_staged("export", 0);
}

CASE(staged_when_opening_is_refused)
{
    expect_staged("open", 0);
}

CASE(staged_when_peer_access_is_refused)
{
    expect_staged("peer", 1);
}

CASE(staged_when_the_direct_copy_fails)
{
    if (!split())
        FAKE(fail)("copy:1");
    stream(0, 1);
    EQUAL(FAKE(count)("direct"), child ? 0 : 1);
    UNTIL(FAKE(count)("mappings") == 0);
    join();
}

CASE(a_reused_address_is_opened_afresh)
{
    bool sender = split();
    struct area area = area_on(node, 0, LARGE, 0);

    for (unsigned seed = 1; seed <= 3; seed++) {
        if (sender) {
            char *freed = area.start;

            close_now(&area.region->fid);
            FAKE(free)(freed);
            area = area_on(node, 0, LARGE, 0);
            CHECK(area.start == freed);
            send_from(&area, seed);
        } else {
            receive_into(&area, seed);
            EQUAL(FAKE(count)("open"), seed);
            EQUAL(FAKE(count)("direct"), seed);
            UNTIL(FAKE(count)("mappings") == 1);
        }
    }
    join();
}

static struct area area_from(const char *allocator, size_t len, unsigned seed)
{
    struct area area = {gpu_fill(FAKE(alloc_from)(allocator, 0, len), len, seed), len};

    OK(describe(node, &area, 0));
    return area;
}

static void expect_no_staging(void)
{
    EQUAL(FAKE(count)("start"), FAKE(count)("direct"));
    EQUAL(FAKE(count)("retained"), 0);
}

CASE(every_allocator_gets_copies_between_devices)
{
    static const char *const allocators[] = {"pool", "managed", "virtual", "fabric", "private"};
    bool sender = split();

    for (size_t index = 0; index < (gpu_kind() == GPU_ZE ? 2 : 5); index++) {
        struct area area = area_from(allocators[index], LARGE + 100, 0);
        bool is_mapped = gpu_kind() == GPU_CUDA ? index == 2 || index == 3 : index <= (gpu_kind() == GPU_ROCM);
        long copies = FAKE(count)("direct"), opens = FAKE(count)("open");

        area.start += 100;
        for (unsigned seed = 1; seed <= 3; seed++)
            sender ? send_from(&area, seed) : receive_into(&area, seed);
        if (sender)
            EQUAL(FAKE(count)("direct") - copies, is_mapped ? 0 : 3);
        else
            CHECK(FAKE(count)("open") - opens <= 3);
        expect_no_staging();
    }
    join();
}

CASE(a_replaced_piece_is_opened_afresh)
{
    bool sender = split();
    struct area area = area_from(gpu_kind() == GPU_ZE ? "plain" : "virtual", LARGE, 0);

    for (unsigned seed = 1; seed <= 3; seed++) {
        if (sender)
            FAKE(replace)(area.start + (gpu_kind() == GPU_ZE ? 0 : FAKE_PIECE));
        sender ? send_from(&area, seed) : receive_into(&area, seed);
    }
    expect_no_staging();
    UNTIL(FAKE(count)("mappings") <= 2);
    join();
}

/* The fake's memory is a file, which only a descriptor or a mapping of ours could keep. */
static void expect_no_memory_held(void)
{
    char command[200];

    sprintf(command, "! (cat /proc/%d/maps; ls -l /proc/%d/fd) | grep memfd:fake-gpu", getpid(), getpid());
    OK(system(command));
}

CASE(a_piece_is_exported_once_and_let_go_with_its_peer)
{
    if (gpu_kind() != GPU_CUDA)
        return;
    bool sender = split();
    struct area area = area_from("virtual", LARGE, 0);

    for (unsigned seed = 1; seed <= 3; seed++)
        sender ? send_from(&area, seed) : receive_into(&area, seed);
    meet();
    if (!sender)
        pause();
    EQUAL(FAKE(count)("export"), LARGE / FAKE_PIECE);
    post_send(node, &area, LARGE);
    OK(kill(child, SIGKILL));
    FAILED(node, &area, 0);
    close_now(&area.region->fid);
    for (size_t at = 0; at < LARGE; at += FAKE_PIECE)
        FAKE(free)(area.start + at);
    expect_no_memory_held();
}

CASE(a_handle_that_names_its_process_is_left_as_it_is)
{
    split();
    FAKE(fail)("bare_handle");
    stream(0, 2);
    expect_no_staging();
    join();
}

enum { PAGES = 600, PAGE = 4096 };

static void post_page(bool writes, struct area *area, size_t page, uint64_t key)
{
    char *start = area->start + page * PAGE;

    if (writes)
        POST(fi_write(node->ep, start, PAGE, area->desc, node->peer, page * PAGE, key, area));
    else
        POST(fi_read(node->ep, start, PAGE, area->desc, node->peer, page * PAGE, key, area));
}

/* The parent writes or reads every page of the child's region, in a scattered order. */
static void move_pages(bool writes, const char *allocator, const char *failing)
{
    bool initiates = child;
    struct area area = area_from(allocator, PAGES * PAGE, initiates == writes);

    /* Before the other side can start. */
    FAKE(fail)(failing);
    uint64_t key = share_key(&area);
    for (size_t count = 0; initiates && count < PAGES; count++)
        post_page(writes, &area, count * 7 % PAGES, key);
    for (size_t count = 0; initiates && count < PAGES; count++)
        DONE(node, &area);
    meet();
    CHECK(gpu_holds(area.start, area.len, 1));
}

CASE(pages_are_written_and_read_by_many_copies_at_once)
{
    split();
    for (int writes = 0; writes < 2; writes++) {
        move_pages(writes, "plain", "");
        move_pages(writes, "pool", "");
        move_pages(writes, gpu_kind() == GPU_ZE ? "managed" : "virtual", "");
    }
    expect_no_staging();
    CHECK(child || FAKE(count)("in_flight") >= 100);
    join();
}

CASE(pages_are_staged_when_a_device_cannot_copy_them)
{
    split();
    for (int writes = 0; writes < 2; writes++) {
        move_pages(writes, "plain", "export");
        move_pages(writes, "plain", "open");
        move_pages(writes, "plain", (bool)child == writes ? "" : "copy:1");
    }
    CHECK(FAKE(count)("start") > FAKE(count)("direct"));
    join();
}

static void close_under_copies(bool writes)
{
    bool initiates = split();
    struct area area = area_on(node, 0, PAGES * PAGE, initiates == writes);
    uint64_t key = share_key(&area);

    FAKE(fail)("finish");
    if (initiates)
        post_page(writes, &area, 0, key);
    if (initiates != writes)
        UNTIL(FAKE(count)("direct") == 1);
    meet();
    if (!initiates) {
        FAKE(fail)("");
        close_now(&area.region->fid);
        FAKE(free)(area.start);
    }
    meet();
    FAKE(fail)("");
    if (initiates)
        FAILED(node, &area, 0);
    join();
}

CASE(a_read_fails_if_its_region_is_closed_under_its_copy)
{
    close_under_copies(false);
}

CASE(closing_a_region_waits_for_the_copies_of_a_write)
{
    close_under_copies(true);
}

CASE(a_dead_senders_mapping_is_closed)
{
    bool receiver = split();
    struct area area = area_on(node, 0, LARGE, 0);

    if (!receiver) {
        send_from(&area, 1);
        meet();
        pause();
    }
    receive_into(&area, 1);
    meet();
    EQUAL(FAKE(count)("mappings"), 1);
    OK(kill(child, SIGKILL));
    UNTIL(FAKE(count)("mappings") == 0);
}

/* As into another container. A process between the two passes the child's status on. */
static pid_t fork_into_pid_namespace(void)
{
    pid_t between = fork();
    int status;

    if (between)
        return between;
    OK(syscall(SYS_unshare, CLONE_NEWPID));
    if (!fork())
        return 0;
    wait(&status);
    _exit(status != 0);
}

CASE(a_mapping_is_closed_when_its_owner_leaves_another_container)
{
    int status;

    if (gpu_kind() == GPU_ZE)
        return;
    bool sender = split_by(fork_into_pid_namespace);
    stream(0, 1);
    EQUAL(FAKE(count)("mappings"), !sender);
    meet();
    if (!sender) {
        UNTIL(FAKE(count)("mappings") == 0);
        _exit(0);
    }
    close_all();
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}

CASE(a_running_kernel_holds_up_neither_a_message_nor_the_news_of_a_death)
{
    bool receiver = split();
    struct area area = area_on(node, 0, LARGE, 0);

    if (!receiver) {
        send_from(&area, 1);
        FAKE(replace)(area.start);
        send_from(&area, 2);
        meet();
        pause();
    }
    FAKE(fail)("idle");
    receive_into(&area, 1);
    receive_into(&area, 2);
    meet();
    post_send(node, &area, LARGE);
    OK(kill(child, SIGKILL));
    FAILED(node, &area, 0);
    FAKE(fail)("");
    UNTIL(FAKE(count)("mappings") == 0);
}

CASE(a_receiver_dies_in_the_middle_of_its_copy)
{
    bool sender = split();
    struct area area = area_on(node, 0, LARGE, 1);

    if (!sender) {
        FAKE(fail)("finish");
        post_receive(node, &area, LARGE);
        UNTIL(FAKE(count)("direct") == 1);
        raise(SIGKILL);
    }
    post_send(node, &area, LARGE);
    FAILED(node, &area, 0);
    close_now(&area.region->fid);
    FAKE(free)(area.start);
    expect_no_memory_held();
}
