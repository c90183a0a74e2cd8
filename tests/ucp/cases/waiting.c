/* Sleeping, signals and threads. */
#include "support.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>

static bool is_readable(int fd, int timeout)
{
    struct pollfd wanted = {fd, POLLIN};
    int ready;
    while ((ready = poll(&wanted, 1, timeout)) < 0)
        EQUAL(errno, EINTR);
    return ready;
}

/* Waits as ucp.h describes, on `fd` or else in the library. A lost wake-up hangs it. */
static void sleep_for(void *request, int fd)
{
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS) {
        if (ucp_worker_progress(worker))
            continue;
        if (fd < 0)
            OK(ucp_worker_wait(worker));
        else if (ucp_worker_arm(worker) == UCS_OK)
            is_readable(fd, -1);
    }
    DONE(request);
}

static void play_ping_pong(int fd)
{
    unsigned char *out = patterned(LARGE, 1), *in = kept(malloc(LARGE));
    for (int round = 0; round < 200; round++) {
        size_t size = round % 50 ? 8 : LARGE;
        if (round % 2 == first)
            sleep_for(ucp_tag_send_nbx(ep, out, size, 1, &PLAIN), fd);
        else
            sleep_for(ucp_tag_recv_nbx(worker, in, size, 1, EXACT, &PLAIN), fd);
    }
}

CASE(sleepers_wake_for_every_message)
{
    int fd;
    start_pair();
    OK(ucp_worker_get_efd(worker, &fd));
    play_ping_pong(fd);
    play_ping_pong(-1);
}

CASE(events_go_to_the_callers_epoll_set)
{
    int set = epoll_create1(0), fd;
    struct epoll_event event;
    worker_params.field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA;
    worker_params.event_fd = set;
    worker_params.user_data = &set;
    start_alone();
    EQUAL(ucp_worker_get_efd(worker, &fd), UCS_ERR_UNSUPPORTED);
    UNTIL(ucp_worker_arm(worker) == UCS_OK);
    OK(ucp_worker_signal(worker));
    EQUAL(epoll_wait(set, &event, 1, -1), 1);
    CHECK(event.data.ptr == &set);
}

static ucs_status_t count(void *calls, const void *header, size_t header_length, void *data, size_t length,
                          const ucp_am_recv_param_t *param)
{
    ++*(int *)calls;
    return UCS_OK;
}

CASE(arming_is_refused_while_a_handler_is_due)
{
    start_pair();
    int calls = 0;
    struct window window = open_window(registered(1));
    set_handler(1, count, &calls);
    if (first) {
        tell("", 1);
        while (!__atomic_load_n(window.local, __ATOMIC_ACQUIRE))
            ucp_worker_wait_mem(worker, window.local);
        EQUAL(ucp_worker_arm(worker), UCS_ERR_BUSY);
        EQUAL(ucp_worker_arm(worker), UCS_ERR_BUSY);
        CHECK(calls == 0 && ucp_worker_progress(worker) && calls == 1);
    } else {
        char ready;
        hear(&ready, 1);
        DONE(ucp_am_send_nbx(ep, 1, NULL, 0, NULL, 0, &PLAIN));
        OK(ucp_put(ep, "x", 1, window.remote, window.key));
    }
}

static bool signalled;

static void *signal_worker(void *unused)
{
    __atomic_store_n(&signalled, true, __ATOMIC_SEQ_CST);
    OK(ucp_worker_signal(worker));
    return NULL;
}

CASE(a_signal_is_never_lost)
{
    start_alone();
    int fd;
    OK(ucp_worker_get_efd(worker, &fd));
    OK(ucp_worker_signal(worker));
    CHECK(is_readable(fd, 0));
    EQUAL(ucp_worker_arm(worker), UCS_ERR_BUSY);
    UNTIL(ucp_worker_arm(worker) == UCS_OK && !is_readable(fd, 0));

    for (int round = 0; round < 100; round++) {
        pthread_t thread;
        signalled = false;
        EQUAL(pthread_create(&thread, NULL, signal_worker, NULL), 0);
        while (!__atomic_load_n(&signalled, __ATOMIC_SEQ_CST))
            OK(ucp_worker_wait(worker));
        pthread_join(thread, NULL);
    }
}

static void reject(ucp_conn_request_h request, void *listener)
{
    OK(ucp_listener_reject(*(ucp_listener_h *)listener, request));
    signalled = true;
}

CASE(a_connection_and_its_failure_wake_sleepers)
{
    start_strangers();
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucs_sock_addr_t place = {(struct sockaddr *)&address, sizeof address};
    struct failure failure = {0};
    ucp_listener_h listener;
    if (first) {
        ucp_listener_params_t params = {
            .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
            .sockaddr = place,
            .conn_handler = {reject, &listener},
        };
        ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
        OK(ucp_listener_create(worker, &params, &listener));
        OK(ucp_listener_query(listener, &attr));
        tell(&attr.sockaddr, sizeof address);
    } else {
        ucp_ep_params_t params = watched(&failure);
        ucp_ep_h client;
        hear(&address, sizeof address);
        params.field_mask |= UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
        params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
        params.sockaddr = place;
        OK(ucp_ep_create(worker, &params, &client));
    }
    while (!signalled && !failure.calls)
        if (!ucp_worker_progress(worker))
            OK(ucp_worker_wait(worker));
}

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static struct window counter;

/* Trades messages with the other process's thread of the same number, and counts them in its memory. */
static void *trade(void *number)
{
    bool take_turns = worker_params.thread_mode == UCS_THREAD_MODE_SERIALIZED;
    for (long round = 0; round < 200; round++) {
        long got = -1;
        if (take_turns)
            pthread_mutex_lock(&turn);
        void *requests[] = {
            ucp_tag_recv_nbx(worker, &got, sizeof got, (uintptr_t)number, EXACT, &PLAIN),
            ucp_tag_send_nbx(ep, &round, sizeof round, (uintptr_t)number, &PLAIN),
        };
        OK(ucp_atomic_add64(ep, 1, counter.remote, counter.key));
        for (size_t at = 0; at < COUNT(requests); at++) {
            while (take_turns && UCS_PTR_IS_PTR(requests[at]) && !ucp_request_is_completed(requests[at])) {
                ucp_worker_progress(worker);
                pthread_mutex_unlock(&turn);
                usleep(1);
                pthread_mutex_lock(&turn);
            }
            DONE(requests[at]);
        }
        if (take_turns)
            pthread_mutex_unlock(&turn);
        EQUAL(got, round);
    }
    return NULL;
}

static void trade_in_threads(ucs_thread_mode_t mode)
{
    pthread_t threads[3];
    worker_params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    worker_params.thread_mode = mode;
    start_pair();
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    OK(ucp_worker_query(worker, &attr));
    EQUAL(attr.thread_mode, mode);

    counter = open_window(registered(8));
    for (uintptr_t at = 0; at < COUNT(threads); at++)
        EQUAL(pthread_create(&threads[at], NULL, trade, (void *)at), 0);
    for (size_t at = 0; at < COUNT(threads); at++)
        pthread_join(threads[at], NULL);
    OK(ucp_worker_flush(worker));
    barrier();
    EQUAL(*(uint64_t *)counter.local, 200 * COUNT(threads));
}

CASE(threads_share_a_worker)
{
    trade_in_threads(UCS_THREAD_MODE_MULTI);
}

CASE(threads_take_turns_on_a_worker)
{
    trade_in_threads(UCS_THREAD_MODE_SERIALIZED);
}
