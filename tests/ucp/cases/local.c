/* What happens on one host: mapped memory at scale, limits, signals, forks and bad buffers. */
#include "support.h"

#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

static int entries_in(const char *path)
{
    int count = 0;
    DIR *folder = opendir(path);
    CHECK(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static void exchange(size_t length)
{
    unsigned char *in = malloc(length), *out = patterned(length, first);
    void *receive = ucp_tag_recv_nbx(worker, in, length, 1, EXACT, &PLAIN);
    DONE(ucp_tag_send_nbx(ep, out, length, 1, &PLAIN));
    DONE(receive);
    CHECK(has_pattern(in, length, !first) && has_pattern(out, length, first));
    free(in);
    free(out);
}

CASE(thousands_of_allocations_are_mapped_and_leave_nothing)
{
    enum { WINDOWS = 2000 };
    static struct window windows[WINDOWS];
    EQUAL(setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128}), 0);
    start_pair();
    exchange(1);
    int descriptors = entries_in("/proc/self/fd");
    for (int at = 0; at < WINDOWS; at++) {
        int *mapped;
        windows[at] = open_window(allocated(sizeof at + at * 7));
        OK(ucp_rkey_ptr(windows[at].key, windows[at].remote, (void **)&mapped));
        EQUAL(*mapped, 0);
        *mapped = at + 1;
    }
    barrier();
    for (int at = 0; at < WINDOWS; at++) {
        EQUAL(*(int *)windows[at].local, at + 1);
        close_window(windows[at]);
    }
    /* A call that lost to the other side's may still have been open at the start. */
    CHECK(entries_in("/proc/self/fd") <= descriptors);
}

static void ignore(int unused)
{
}

CASE(unpacking_gives_up_on_a_stopped_owner_under_a_timer)
{
    start_pair();
    struct window window = open_window(allocated(8));
    void *packed, *mapped;
    size_t length;
    OK(ucp_memh_pack(window.handle, &(ucp_memh_pack_params_t){0}, &packed, &length));
    kept(packed);
    tell(packed, length);
    hear(packed, length);
    second_pauses();
    if (first) {
        ucp_rkey_h key;
        sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 20000}, {0, 20000}}, NULL);
        OK(ucp_ep_rkey_unpack(ep, packed, &key));
        EQUAL(ucp_rkey_ptr(key, window.remote, &mapped), UCS_ERR_UNREACHABLE);
        resume_second();
        OK(ucp_put(ep, "x", 1, window.remote, key));
        OK(ucp_ep_flush(ep));
        ucp_rkey_destroy(key);
    }
    barrier();
    EQUAL(window.local[0], first ? 0 : 'x');
}

static bool finished;

static void *keep_locks_busy(void *argument)
{
    struct window *window = argument;
    while (!__atomic_load_n(&finished, __ATOMIC_RELAXED)) {
        ucp_mem_h handle;
        ucp_mem_map_params_t params = allocated(8);
        OK(ucp_mem_map(context, &params, &handle));
        OK(ucp_put(ep, window->local + 4096, 4096, window->remote, window->key));
        OK(ucp_ep_flush(ep));
        OK(ucp_mem_unmap(context, handle));
    }
    return NULL;
}

CASE(a_child_closes_inherited_memory_whatever_other_threads_were_doing)
{
    worker_params = (ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI};
    start_alone();
    struct window window = open_window(registered(8192)), lent = open_window(allocated(8));
    lent.local[0] = 1;
    pthread_t thread;
    EQUAL(pthread_create(&thread, NULL, keep_locks_busy, &window), 0);
    for (int round = 0, status; round < 100; round++) {
        pid_t child = fork();
        if (!child) {
            ucp_mem_map_params_t params = allocated(8);
            OK(ucp_mem_unmap(context, window.handle));
            OK(ucp_mem_unmap(context, lent.handle));
            OK(ucp_mem_map(context, &params, &lent.handle));
            EQUAL(ucp_worker_progress(worker), 0);
            CHECK(UCS_PTR_IS_ERR(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN)));
            _exit(0);
        }
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    __atomic_store_n(&finished, true, __ATOMIC_RELAXED);
    pthread_join(thread, NULL);
    EQUAL(lent.local[0], 1);
}

CASE(long_messages_arrive_whole)
{
    start_pair();
    for (int round = 0; round < 4; round++)
        exchange(LARGE);
}

/* A preloaded library stops the second process as it is about to write a chunk, and makes the first wait for that. */
CASE(a_sender_that_stops_in_a_direct_copy_holds_up_nothing)
{
    start_pair();
    unsigned char *bytes = patterned(LARGE, first);
    if (first) {
        DONE(ucp_tag_recv_nbx(worker, bytes, LARGE, 1, EXACT, &PLAIN));
        CHECK(has_pattern(bytes, LARGE, 0));
        memcpy(bytes, patterned(LARGE, 2), LARGE);
        resume_second();
    } else {
        DONE(ucp_tag_send_nbx(ep, bytes, LARGE, 1, &PLAIN));
    }
    barrier();
    CHECK(has_pattern(bytes, LARGE, first ? 2 : 0));
}

static void transfer_with_a_bad_buffer(bool source)
{
    struct failure failure = {0};
    start_strangers();
    ep = connect_to(far_address, watched(&failure));
    exchange(1);
    unsigned char *bytes = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    /* The kernel is the first to touch this page. */
    unsigned char *middle = bytes + LARGE / 2 + 8192;
    if (first)
        EQUAL(mprotect(middle, 4096, PROT_NONE), 0);
    ucs_status_t status = finish(first == source ? ucp_tag_send_nbx(ep, bytes, LARGE, 1, &PLAIN)
                                                 : ucp_tag_recv_nbx(worker, bytes, LARGE, 1, EXACT, &PLAIN));
    /* A sender over TCP may be done before its receiver fails. */
    CHECK(status != UCS_OK || (!first && !source));
    UNTIL(failure.calls);
    CHECK(finish(ucp_tag_send_nbx(ep, "x", 1, 1, &PLAIN)) != UCS_OK);
    finish(ucp_ep_close_nbx(ep, &FORCE));
    ep = NULL;
}

CASE(a_send_from_a_bad_buffer_fails)
{
    transfer_with_a_bad_buffer(true);
}

CASE(a_receive_into_a_bad_buffer_fails)
{
    transfer_with_a_bad_buffer(false);
}

static long wake_ups(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

CASE(a_socket_that_cannot_drain_lets_the_process_sleep)
{
    start_pair();
    struct window window = open_window(registered(400000));
    exchange(1);
    second_pauses();
    if (first) {
        CHECK(ucp_put_nbi(ep, window.local, 400000, window.remote, window.key) >= 0);
        for (int round = 0; round < 100; round++)
            ucp_worker_progress(worker);
        finish(ucp_ep_close_nbx(ep, &FORCE));
        usleep(500000);
        long before = wake_ups();
        usleep(500000);
        CHECK(wake_ups() - before < 50);
        resume_second();
    } else {
        finish(ucp_ep_close_nbx(ep, &FORCE));
    }
    ep = NULL;
}

#ifdef __x86_64__
enum { WATCHED = 512 };
static uint64_t *watched_words;
static int stores[WATCHED], steps_with_stores;

/* Runs after every instruction, as an owner that resets each byte the moment that it is set. */
static void collect(int unused)
{
    bool any = false;
    for (int at = 0; at < WATCHED / 8; at++) {
        uint64_t word = watched_words[at] ? __atomic_exchange_n(&watched_words[at], 0, __ATOMIC_SEQ_CST) : 0;
        for (int byte = 8 * at; word; word >>= 8, byte++, any = true)
            stores[byte] += word & 1;
    }
    steps_with_stores += any;
}

__attribute__((noinline)) static void toggle_single_steps(void)
{
    __asm__ volatile("pushfq; xorq $0x100, (%%rsp); popfq" ::: "memory", "cc");
}

CASE(a_put_stores_no_byte_twice_and_a_word_at_once)
{
    static const struct {
        int offset, length;
    } PUTS[] = {{0, 8}, {8, 8}, {4, 4}, {2, 2}, {0, 16}, {1, 11}, {0, 24}, {3, 37}, {5, 200}};
    char ones[WATCHED];
    memset(ones, 1, sizeof ones);
    signal(SIGTRAP, collect);
    start_alone();
    for (int mapped = 0; mapped < 2; mapped++) {
        struct window window = open_window(mapped ? allocated(WATCHED) : registered(WATCHED));
        watched_words = (uint64_t *)window.local;
        for (size_t at = 0; at < COUNT(PUTS); at++) {
            int offset = PUTS[at].offset, length = PUTS[at].length;
            memset(stores, 0, sizeof stores);
            steps_with_stores = 0;
            OK(ucp_ep_flush(ep));
            /* A vector arrives in pieces. */
            ucp_dt_iov_t halves[] = {{ones, length / 2}, {ones, length - length / 2}};
            ucp_request_param_t vector = with_datatype(ucp_dt_make_iov());
            uint64_t to = window.remote + offset;
            toggle_single_steps();
            ucs_status_t put = offset == 8 ? finish(ucp_put_nbx(ep, halves, 2, to, window.key, &vector))
                                           : ucp_put(ep, ones, length, to, window.key);
            ucs_status_t flush = ucp_ep_flush(ep);
            toggle_single_steps();
            CHECK(put == UCS_OK && flush == UCS_OK && (length > 8 || steps_with_stores == 1));
            for (int byte = 0; byte < WATCHED; byte++)
                EQUAL(stores[byte], byte >= offset && byte < offset + length);
        }
    }
}
#endif
