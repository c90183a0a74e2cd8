/* Threading models. Each thread polls only what it may, so these cases do without `drive`. */

#include "support.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#define THREADS 4
#define ROUNDS 200

struct talker {
    struct node *from, *to;
    uint64_t tag;
};

/* A completion's context is a flag, which whoever reads the queue sets. */
static void poll_queue(struct node *node)
{
    struct fi_cq_tagged_entry entries[8];
    ssize_t count = fi_cq_read(node->cq, entries, COUNT(entries));

    if (count == -FI_EAGAIN)
        sched_yield();
    else
        CHECK(count > 0);
    for (ssize_t at = 0; at < count; at++)
        CHECK(!atomic_exchange((atomic_bool *)entries[at].op_context, true));
}

static void *talk(void *argument)
{
    struct talker *self = argument;
    const size_t most = 100000;
    char *out = malloc(most), *in = malloc(most);

    for (int round = 0; round < ROUNDS; round++) {
        size_t len = round % 16 ? 8 : most;
        atomic_bool sent = false, received = false;
        ssize_t result;

        memset(out, round + self->tag, len);
        OK(fi_trecv(self->to->ep, in, most, NULL, FI_ADDR_UNSPEC, self->tag, 0, &received));
        while ((result = fi_tsend(self->from->ep, out, len, NULL, self->from->peer, self->tag, &sent)) == -FI_EAGAIN)
            poll_queue(self->from);
        OK(result);
        while (!sent || !received) {
            poll_queue(self->from);
            poll_queue(self->to);
        }
        CHECK(!memcmp(in, out, len));
    }
    free(out);
    free(in);
    return NULL;
}

static void talk_at_once(struct talker talkers[THREADS])
{
    pthread_t threads[THREADS];

    for (int at = 0; at < THREADS; at++) {
        talkers[at].tag = at;
        OK(pthread_create(&threads[at], NULL, talk, &talkers[at]));
    }
    for (int at = 0; at < THREADS; at++)
        OK(pthread_join(threads[at], NULL));
}

static struct fi_info *hints_with(enum fi_threading model)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_TAGGED);

    hints->domain_attr->threading = model;
    return hints;
}

/* Another endpoint and queue on the same domain and address vector. */
static struct node *beside(struct node *first)
{
    struct node *node = zeros(sizeof *node);

    *node = (struct node){first->info, first->fabric, first->domain, first->av};
    return enable(node);
}

CASE(threads_share_a_safe_endpoint)
{
    struct talker talkers[THREADS];

    open_pair(hints_with(FI_THREAD_SAFE), &talkers[0].from, &talkers[0].to);
    for (int at = 1; at < THREADS; at++)
        talkers[at] = talkers[0];
    talk_at_once(talkers);
}

CASE(threads_share_a_domain_and_keep_their_own_endpoints)
{
    const enum fi_threading models[] = {FI_THREAD_FID, FI_THREAD_ENDPOINT, FI_THREAD_COMPLETION};
    struct talker talkers[THREADS];

    for (size_t model = 0; model < COUNT(models); model++) {
        struct node *first = open_node(hints_with(models[model]));

        for (int at = 0; at < THREADS; at++)
            introduce(talkers[at].from = beside(first), talkers[at].to = beside(first));
        talk_at_once(talkers);
        close_all();
    }
}

CASE(threads_keep_their_own_domains)
{
    struct talker talkers[THREADS];

    for (int at = 0; at < THREADS; at++)
        open_pair(hints_with(FI_THREAD_DOMAIN), &talkers[at].from, &talkers[at].to);
    talk_at_once(talkers);
}
