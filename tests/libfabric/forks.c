/* The child of a fork has one thread, and copies of the locks that the others held. */

#include "support.h"

#include <pthread.h>
#include <sys/wait.h>

static struct node *node;
static bool finished;

static void *keep_locks_busy(void *memory)
{
    struct name name = name_of(&node->ep->fid);

    while (!__atomic_load_n(&finished, __ATOMIC_RELAXED)) {
        struct fid_mr *region;
        char address[128];

        OK(fi_mr_reg(node->domain, memory, 8, FI_REMOTE_WRITE, 0, 2, 0, &region, NULL));
        OK(fi_av_lookup(node->av, node->peer, address, &name.len));
        POST(fi_write(node->ep, memory + 4096, 4096, NULL, node->peer, 0, 1, NULL));
        DONE(node, NULL);
        OK(fi_close(&region->fid));
    }
    return NULL;
}

CASE(a_child_closes_what_it_inherits_and_gets_errors_from_the_rest)
{
    node = open_node(hints_for(FI_EP_RDM, FI_RMA));
    struct name name = name_of(&node->ep->fid);
    char *memory = zeros(8192);
    struct fid_mr *region = expose(node, memory, 4096, FI_REMOTE_WRITE, 1);
    pthread_t thread;

    node->peer = insert(node, name);
    OK(pthread_create(&thread, NULL, keep_locks_busy, memory));
    for (int round = 0, status; round < 100; round++) {
        pid_t child = fork();

        if (!child) {
            OK(fi_close(&region->fid));
            EQUAL(fi_mr_reg(node->domain, memory, 8, FI_REMOTE_WRITE, 0, 3, 0, &region, NULL), -FI_EOPBADSTATE);
            EQUAL(fi_av_lookup(node->av, node->peer, name.bytes, &name.len), -FI_EOPBADSTATE);
            struct fid *rest[] = {&node->ep->fid, &node->cq->fid, &node->av->fid, &node->domain->fid};
            for (size_t at = 0; at < COUNT(rest); at++)
                OK(fi_close(rest[at]));
            _exit(0);
        }
        CHECK(waitpid(child, &status, 0) == child && status == 0);
    }
    __atomic_store_n(&finished, true, __ATOMIC_RELAXED);
    pthread_join(thread, NULL);
}
