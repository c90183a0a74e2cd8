/* What takes a second process. */

#include "support.h"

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
