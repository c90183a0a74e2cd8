/* The thread that plays the card, and what it does to a peer. It plays the peer's card too, so that may be stopped. */
#include "card.h"

#include <linux/futex.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* A doorbell is a plain store, so the thread has to look. It looks less often the longer nothing has come. */
enum { SHORTEST_NAP_US = 20, DROWSY_US = 100, LONGEST_NAP_US = 5000 };

/* A write with relaxed ordering that has been answered. It reaches memory only when a read follows it to that card. */
static struct unsettled {
    struct unsettled *next;
    int domain;
    struct work work;
    char bytes[];
} *unsettled;

static unsigned seed = 1;
static int host;

bool peek(pid_t pid, const void *from, void *to, size_t len)
{
    return process_vm_readv(pid, &(struct iovec){to, len}, 1, &(struct iovec){(void *)from, len}, 1, 0) == len;
}

static void rouse(int index)
{
    _Atomic uint32_t *drowsy = &fabric->hosts[index].drowsy;
    if (atomic_exchange(drowsy, 0))
        syscall(SYS_futex, drowsy, FUTEX_WAKE, 1);
}

static bool reaches(struct pair *pair, const struct work *work, struct endpoint *peer)
{
    struct endpoint *self = pair->endpoint;
    int state = peer->state;
    if (state < IBV_QPS_RTR || state == IBV_QPS_ERR || peer->type != self->type || peer->kind != work->port)
        return false;
    bool joined = soft_card.isolated ? peer->kind == self->kind : network_of(peer->kind) == network_of(self->kind);
    bool are_up = !(soft_card.down & (1 << peer->kind | 1 << self->kind));
    /* Two limited members of a partition cannot reach each other. */
    if (!joined || !are_up || (self->pkey ^ peer->pkey) & 0x7fff || !((self->pkey | peer->pkey) & 0x8000))
        return false;
    return self->type == IBV_QPT_RC ? peer->peer == pair->number && peer->psn == pair->psn : peer->key == work->qkey;
}

static void break_connection(struct endpoint *peer)
{
    int ready = IBV_QPS_RTS;
    if (peer->type == IBV_QPT_RC && atomic_compare_exchange_strong(&peer->state, &ready, IBV_QPS_ERR))
        rouse(peer->host);
}

static int fill(struct work *work, struct endpoint *peer, struct arrival *arrival)
{
    struct receives *receives = &fabric->receives[peer->receives];
    struct completions *queue = arrivals_of(peer);
    struct buffer buffer;
    int outcome = make_of(peer->kind)->next_buffer(receives, &buffer);
    soft_card.stalls += outcome == NO_BUFFER;
    if (outcome)
        return outcome;
    struct ibv_sge range = buffer.range;
    char *start = translate(peer->domain, range.lkey, range.addr, range.length, IBV_ACCESS_LOCAL_WRITE);
    REQUIRE(start, "a receive buffer is registered for writing");
    uint32_t skip = peer->type == IBV_QPT_UD ? GRH_LEN : 0;
    int status = skip + work->len <= range.length ? IBV_WC_SUCCESS : IBV_WC_LOC_LEN_ERR;
    REQUIRE(!status || peer->type == IBV_QPT_RC, "a datagram fits the receive buffer");
    arrival->to[0] = (struct iovec){start + skip, work->len};
    arrival->targets = !status && work->len;
    arrival->sources *= arrival->targets;
    if (!make_of(peer->kind)->announce(peer, &buffer, work, status, arrival))
        return NO_PEER;
    ssize_t len = 0;
    for (int index = 0; index < arrival->targets; index++)
        len += arrival->to[index].iov_len;
    struct delivery *delivery = &queue->delivery;
    struct iovec seal = arrival->to[arrival->targets - 1], last = arrival->from[arrival->sources - 1];
    *delivery = (struct delivery){false, seal, 0, queue->produced, peer->receives, receives->taken, receives->next};
    memcpy(&delivery->sealed, (char *)last.iov_base + last.iov_len - seal.iov_len, seal.iov_len);
    delivery->is_open = true;
    /* Counted first, the entry may raise an event a moment early. Counted after, it could be read before it exists. */
    queue->produced++;
    receives->taken++;
    receives->next = buffer.next;
    bool arrived = process_vm_writev(peer->pid, arrival->from, arrival->sources, arrival->to, arrival->targets, 0) == len;
    if (!arrived)
        take_back(queue);
    delivery->is_open = false;
    if (!arrived)
        return NO_PEER;
    if (status || (work->solicited && !soft_card.ignore_solicited))
        queue->solicited = queue->produced;
    if (status)
        break_connection(peer);
    return status ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_SUCCESS;
}

static int deliver(struct pair *pair, struct work *work, struct endpoint *peer, struct arrival *arrival)
{
    struct completions *queue = arrivals_of(peer);
    if (!try_lock(queue))
        return LATER;
    int outcome = reaches(pair, work, peer) && queue == arrivals_of(peer) ? fill(work, peer, arrival) : NO_PEER;
    pthread_mutex_unlock(&queue->lock);
    if (outcome >= 0)
        rouse(peer->host);
    return outcome;
}

static char *exposed(struct endpoint *peer, const struct work *work, int access)
{
    return translate(peer->domain, work->remote_key, work->remote_address, work->len, access);
}

static bool hold_back(struct endpoint *peer, const struct work *work, const struct arrival *local)
{
    struct region *region = region_of(work->remote_key);
    if (!region || !(region->access & IBV_ACCESS_RELAXED_ORDERING))
        return false;
    struct unsettled *write = malloc(sizeof *write + work->len);
    *write = (struct unsettled){unsettled, peer->domain, *work};
    process_vm_readv(getpid(), &(struct iovec){write->bytes, work->len}, 1, local->from, local->sources, 0);
    unsettled = write;
    soft_card.relaxed_writes++;
    return true;
}

/* The last write lands first. */
static void settle(struct endpoint *peer)
{
    for (struct unsettled **place = &unsettled, *write; (write = *place);) {
        if (write->domain != peer->domain) {
            place = &write->next;
            continue;
        }
        _Atomic int *copies = &fabric->regions[write->work.remote_key % MAX_REGIONS].copies;
        ++*copies;
        struct iovec remote = {exposed(peer, &write->work, IBV_ACCESS_REMOTE_WRITE), write->work.len};
        if (remote.iov_base)
            process_vm_writev(peer->pid, &(struct iovec){write->bytes, remote.iov_len}, 1, &remote, 1, 0);
        --*copies;
        *place = write->next;
        free(write);
    }
}

static int copy(struct pair *pair, struct work *work, struct endpoint *peer, struct arrival *local)
{
    bool is_read = work->opcode == IBV_WR_RDMA_READ;
    int access = is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    if (!peek(peer->pid, fabric->receives[peer->receives].record, &(char){0}, 1))
        return NO_PEER;
    /* EFA answers only those for whom it has an address handle. */
    if (peer->type != IBV_QPT_RC && !fabric->domains[peer->domain].addresses[pair->endpoint->kind])
        return IBV_WC_REM_OP_ERR;
    bool has_right = peer->type != IBV_QPT_RC || peer->access & access;
    if (!work->len && has_right)
        return IBV_WC_SUCCESS;
    struct iovec remote = {has_right ? exposed(peer, work, access) : NULL, work->len};
    if (remote.iov_base && is_read)
        settle(peer);
    __auto_type move = is_read ? process_vm_readv : process_vm_writev;
    if (remote.iov_base && ((!is_read && hold_back(peer, work, local)) ||
                            move(peer->pid, local->from, local->sources, &remote, 1, 0) == work->len)) {
        soft_card.bytes_copied += work->len;
        return IBV_WC_SUCCESS;
    }
    break_connection(peer);
    return IBV_WC_REM_ACCESS_ERR;
}

static int transfer(struct pair *pair, struct work *work)
{
    struct endpoint *self = pair->endpoint;
    struct arrival arrival = {.from = {{work->bytes, work->len}}, .sources = work->pieces ?: 1};
    for (uint32_t index = 0; index < work->pieces; index++) {
        struct ibv_sge *piece = &work->list[index];
        int access = work->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0;
        char *start = translate(self->domain, piece->lkey, piece->addr, piece->length, access);
        /* A key may have ended since the request was posted. */
        REQUIRE(start || (piece->lkey && !region_of(piece->lkey)), "a local key covers each piece");
        if (!start)
            return IBV_WC_LOC_PROT_ERR;
        arrival.from[index] = (struct iovec){start, piece->length};
    }
    REQUIRE(self->type == IBV_QPT_RC || !is_send(work->opcode) || work->len <= mtu_of(self->kind), "a datagram fits the MTU");
    struct endpoint *peer = &fabric->endpoints[(self->type == IBV_QPT_RC ? self->peer : work->to) % MAX_OBJECTS];
    if (soft_card.cut)
        return self->type == IBV_QPT_DRIVER ? LATER : NO_PEER;
    if (!reaches(pair, work, peer))
        return NO_PEER;
    if (is_send(work->opcode))
        return deliver(pair, work, peer, &arrival);
    _Atomic int *copies = &fabric->regions[work->remote_key % MAX_REGIONS].copies;
    ++*copies;
    int outcome = copy(pair, work, peer, &arrival);
    --*copies;
    return outcome;
}

static int status_of(struct pair *pair, struct work *work)
{
    uint32_t type = pair->endpoint->type;
    if (pair->endpoint->state != IBV_QPS_RTS)
        return IBV_WC_WR_FLUSH_ERR;
    if (type == IBV_QPT_UD && rand_r(&seed) % 100 < soft_card.loss_percent)
        return IBV_WC_SUCCESS;
    int outcome = transfer(pair, work);
    if (outcome != NO_PEER && outcome != NO_BUFFER)
        return outcome;
    if (type == IBV_QPT_UD)
        return IBV_WC_SUCCESS;
    if (outcome == NO_PEER)
        return IBV_WC_RETRY_EXC_ERR;
    if (pair->rnr_retry == 7 || work->tries++ < pair->rnr_retry)
        return LATER;
    soft_card.refused++;
    return IBV_WC_RNR_RETRY_EXC_ERR;
}

int attempt(struct pair *pair, struct work *work)
{
    int status = status_of(pair, work);
    if (status == LATER)
        return status;
    soft_card.requests++;
    soft_card.signalled += work->signalled;
    soft_card.inlined += work->is_inline;
    soft_card.bytes_sent += is_send(work->opcode) ? work->len : 0;
    for (uint32_t index = 0; is_send(work->opcode) && index < work->pieces; index++) {
        struct region *region = region_of(work->list[index].lkey);
        if (region && !(region->access & IBV_ACCESS_LOCAL_WRITE))
            soft_card.bytes_in_place += work->list[index].length;
    }
    return status;
}

/* Does all that is due, and says whether that was anything. A test may call it, to be in step with the card. */
bool soft_card_run(void)
{
    LOCKED;
    bool moved = false;
    if (soft_card.held)
        return false;
    for (struct context *context = contexts; context; context = context->next)
        hear_bells(context);
    for (struct pair *pair = pairs; pair; pair = pair->next)
        moved |= make_of(pair->context->kind)->run(pair);
    for (struct completions *queue = completion_queues; queue; queue = queue->next) {
        /* A peer that holds the lock may have counted an entry that is not there yet. */
        if (!queue->channel || !try_lock(queue))
            continue;
        if (make_of(queue->context->kind)->wants_event(queue)) {
            raise_event(queue->channel, queue->handle, 0);
            queue->events++;
            moved = true;
        }
        pthread_mutex_unlock(&queue->lock);
    }
    return moved;
}

static void *play(void *unused)
{
    _Atomic uint32_t *drowsy = &fabric->hosts[host].drowsy;
    prctl(PR_SET_NAME, "soft-card");
    prctl(PR_SET_TIMERSLACK, 1000);
    for (long idle_us = 0;;) {
        long nap_us = SHORTEST_NAP_US + idle_us / 8 < LONGEST_NAP_US ? SHORTEST_NAP_US + idle_us / 8 : LONGEST_NAP_US;
        uint32_t is_drowsy = *drowsy = nap_us > DROWSY_US;
        if (soft_card_run()) {
            idle_us = 0;
            continue;
        }
        syscall(SYS_futex, drowsy, FUTEX_WAIT, is_drowsy, &(struct timespec){.tv_nsec = 1000 * nap_us});
        idle_us = *drowsy == is_drowsy ? idle_us + nap_us : 0;
    }
    return NULL;
}

void start_card(void)
{
    if (host)
        return;
    pthread_t thread;
    sigset_t all, before;
    host = CLAIM(hosts);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    REQUIRE(!pthread_create(&thread, NULL, play, NULL), "the card's thread starts");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int own_host(void)
{
    rouse(host);
    return host;
}

/* The child of a fork has none of its parent's devices. */
static void start_afresh(void)
{
    card_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    contexts = NULL;
    completion_queues = NULL;
    pairs = NULL;
    unsettled = NULL;
    host = 0;
    forget_events();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, start_afresh);
}
