/* What takes a second process. */

#include "support.h"

#include <malloc.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

static int channel;
static pid_t child;

/* Call it before the library is used. True in the parent. */
static bool split(void)
{
    int ends[2];

    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    CHECK((child = fork()) >= 0);
    channel = ends[!child];
    close(ends[!!child]);
    return child;
}

static void swap(void *bytes, size_t len)
{
    EQUAL(write(channel, bytes, len), len);
    EQUAL(read(channel, bytes, len), len);
}

static void meet(void)
{
    swap(&(char){0}, 1);
}

static void join(void)
{
    int status;

    meet();
    if (child) {
        EQUAL(waitpid(child, &status, 0), child);
        EQUAL(status, 0);
    }
}

static struct node *open_side(uint32_t format)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_TAGGED | FI_RMA | FI_ATOMIC);

    hints->addr_format = format;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    struct node *node = open_node(hints);
    struct name name = name_of(&node->ep->fid);
    swap(&name, sizeof name);
    node->peer = insert(node, name);
    return node;
}

static void ping_pong(uint32_t format)
{
    bool first = split();
    struct node *node = open_side(format);

    for (size_t at = 0; at < COUNT(SIZES); at++) {
        for (int turn = 0; turn < 2; turn++) {
            size_t len = SIZES[at];
            char *bytes = turn == first ? zeros(len) : patterned(len, at + turn);

            if (turn == first)
                POST(fi_trecv(node->ep, bytes, len, NULL, FI_ADDR_UNSPEC, at, 0, bytes));
            else
                POST(fi_tsend(node->ep, bytes, len, NULL, node->peer, at, bytes));
            DONE(node, bytes);
            CHECK(has_pattern(bytes, len, at + turn));
        }
    }
    join();
}

CASE(ping_pong_with_full_addresses)
{
    ping_pong(FI_FORMAT_UNSPEC);
}

CASE(ping_pong_with_socket_addresses)
{
    ping_pong(FI_SOCKADDR_IN);
}

CASE(a_process_that_is_busy_elsewhere_is_written_read_and_counted)
{
    bool origin = split();
    struct node *node = open_side(FI_FORMAT_UNSPEC);
    const size_t len = 4 * MiB;
    char *memory = zeros(len);
    uint64_t counter = 0, one = 1, old;

    expose(node, memory, len, FI_REMOTE_READ | FI_REMOTE_WRITE, 1);
    expose(node, &counter, sizeof counter, FI_REMOTE_READ | FI_REMOTE_WRITE, 2);
    meet();
    if (origin) {
        POST(fi_write(node->ep, patterned(len, 1), len, NULL, node->peer, 0, 1, NULL));
        DONE(node, NULL);
        POST(fi_read(node->ep, memory, len, NULL, node->peer, 0, 1, NULL));
        DONE(node, NULL);
        for (uint64_t round = 0; round < 10; round++) {
            POST(fi_fetch_atomic(node->ep, &one, 1, NULL, &old, NULL, node->peer, 0, 2, FI_UINT64, FI_SUM, NULL));
            DONE(node, NULL);
            EQUAL(old, round);
        }
    }
    join();
    CHECK(has_pattern(memory, len, 1) && counter == (origin ? 0 : 10));
}

static void stop_child(void)
{
    OK(kill(child, SIGSTOP));
    EQUAL(waitpid(child, NULL, WUNTRACED), child);
}

static size_t heap_in_use(void)
{
    struct mallinfo2 heap = mallinfo2();

    return heap.uordblks + heap.hblkhd;
}

static void greet(struct node *node)
{
    POST(fi_tinject(node->ep, NULL, 0, node->peer, 0));
    POST(fi_trecv(node->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
    DONE(node, NULL);
    meet();
}

/* Injects numbered messages until they are refused for good, and gives their count. */
static uint64_t inject_until_full(struct node *node, size_t len)
{
    uint64_t *message = zeros(len);

    for (int refusals = 0; refusals < 1000; drive()) {
        ssize_t result = fi_tinject(node->ep, message, len, node->peer, 1);

        CHECK(result == 0 || result == -FI_EAGAIN);
        refusals = result ? refusals + 1 : 0;
        CHECK((*message += !result) * len < 256 * MiB);
    }
    return *message;
}

static void inject_to_a_stopped_peer(bool linked)
{
    bool sender = split();
    struct node *node = open_side(FI_FORMAT_UNSPEC);
    uint64_t count = 0, *in = zeros(4096);

    if (linked)
        greet(node);
    if (sender) {
        size_t before = heap_in_use();

        stop_child();
        CHECK((count = inject_until_full(node, 4096)) > 0);
        CHECK(heap_in_use() < before + 32 * MiB);
        OK(kill(child, SIGCONT));
    }
    swap(&count, sizeof count);
    for (uint64_t at = 0; at < count; at++) {
        POST(fi_trecv(node->ep, in, 4096, NULL, FI_ADDR_UNSPEC, 1, 0, in));
        DONE(node, in);
        EQUAL(*in, at);
    }
    join();
}

CASE(injects_to_a_stopped_peer_are_bounded_and_arrive_later)
{
    inject_to_a_stopped_peer(true);
}

CASE(injects_to_a_peer_that_was_stopped_unmet_are_bounded_and_arrive_later)
{
    inject_to_a_stopped_peer(false);
}

CASE(a_send_that_has_not_left_can_be_cancelled)
{
    bool sender = split();
    struct node *node = open_side(FI_FORMAT_UNSPEC);
    char *texts[] = {"first", "cancelled", "last"}, *in = zeros(16);

    if (sender) {
        stop_child();
        for (size_t at = 0; at < COUNT(texts); at++)
            POST(fi_tsend(node->ep, texts[at], strlen(texts[at]) + 1, NULL, node->peer, 1, texts[at]));
        OK(fi_cancel(&node->ep->fid, texts[1]));
        FAILED(node, texts[1], FI_ECANCELED);
        OK(kill(child, SIGCONT));
    }
    for (size_t at = 0; at < COUNT(texts); at += 2) {
        if (!sender)
            POST(fi_trecv(node->ep, in, 16, NULL, FI_ADDR_UNSPEC, 1, 0, texts[at]));
        DONE(node, texts[at]);
        SAME_TEXT(sender ? texts[at] : in, texts[at]);
    }
    join();
}

CASE(an_inject_that_is_lost_gives_an_error_entry)
{
    bool sender = split();
    struct node *node = open_side(FI_FORMAT_UNSPEC);

    if (!sender)
        pause();
    stop_child();
    POST(fi_tinject(node->ep, "lost", 5, node->peer, 1));
    OK(kill(child, SIGKILL));
    EQUAL(waitpid(child, NULL, 0), child);
    CHECK(FAILED(node, NULL, 0).flags & FI_SEND);
    QUIET(node);
}

CASE(a_named_address_vector_is_shared)
{
    bool writer = split();
    struct node *node = open_domain(discover(hints_for(FI_EP_RDM, FI_MSG | FI_SHARED_AV), NULL, NULL, 0));
    struct fi_av_attr attr = {.type = FI_AV_TABLE, .count = 8, .name = "shared", .flags = writer ? 0 : FI_READ};
    char *in = zeros(8);

    if (writer) {
        node->av = open_av(node, attr);
        EQUAL(insert(node, name_of(&enable(node)->ep->fid)), 0);
        POST(fi_recv(node->ep, in, 8, NULL, FI_ADDR_UNSPEC, in));
        meet();
        DONE(node, in);
        SAME_TEXT(in, "found");
    } else {
        meet();
        node->av = open_av(node, attr);
        enable(node);
        POST(fi_inject(node->ep, "found", 6, 0));
        attr.name = "unknown";
        CHECK(fi_av_open(node->domain, &attr, &(struct fid_av *){NULL}, NULL) < 0);
    }
    join();
}
