/* Two local processes with a node each. */
#pragma once

#include <sys/socket.h>
#include <sys/wait.h>

#include "fabric.h"

static struct node *node;
static pid_t child;
static int line;

/* Waits until the other process has come as far. */
static void meet(void)
{
    char byte = 0;

    EQUAL(write(line, &byte, 1), 1);
    while (recv(line, &byte, 1, MSG_DONTWAIT) < 0)
        drive();
}

/* Forks, and links the two processes. Returns true in the parent. */
static bool split_by(pid_t (*make_child)(void))
{
    int ends[2];

    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    child = make_child();
    line = ends[!child];
    close(ends[!!child]);
    node = open_node(device_hints(FI_MR_HMEM));
    struct name name = name_of(&node->ep->fid);
    EQUAL(write(line, &name, sizeof name), sizeof name);
    EQUAL(read(line, &name, sizeof name), sizeof name);
    node->peer = insert(node, name);
    return child;
}

static bool split(void)
{
    return split_by(fork);
}

/* The child ends here, and the parent sees that it passed. */
static void join(void)
{
    int status;

    meet();
    if (!child) {
        close_all();
        exit(0);
    }
    UNTIL(waitpid(child, &status, WNOHANG) == child);
    EQUAL(status, 0);
}

/* The parent gets the key to the child's region. */
static uint64_t share_key(struct area *area)
{
    uint64_t key = area->key;

    EQUAL(write(line, &key, sizeof key), sizeof key);
    EQUAL(read(line, &key, sizeof key), sizeof key);
    return key;
}
