/* Carries out posted work: in order on RC, with losses on UD, and in any order on SRD. */
#include "fake.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

/* Outcomes besides those of ibv_wc_status. */
enum { LATER = -1, NO_BUFFER = -2, NO_PEER = -3 };

static pthread_cond_t work_posted = PTHREAD_COND_INITIALIZER;
static unsigned seed = 1;
static bool started;

static bool reaches(struct pair *pair, const struct work *work, struct endpoint *peer)
{
    struct endpoint *self = pair->endpoint;
    int state = peer->state;
    if ((state != IBV_QPS_RTR && state != IBV_QPS_RTS) || peer->type != self->type)
        return false;
    bool joined = fake_verbs.isolated ? peer->kind == self->kind : network_of(peer->kind) == network_of(self->kind);
    bool are_up = !(fake_verbs.down & (1 << peer->kind | 1 << self->kind));
    /* Two limited members of a partition cannot reach each other. */
    if (!joined || !are_up || (self->pkey ^ peer->pkey) & 0x7fff || !((self->pkey | peer->pkey) & 0x8000))
        return false;
    if (self->type == IBV_QPT_RC)
        return peer->peer == pair->public.qp_base.qp_num && peer->psn == pair->psn;
    return peer->key == work->qkey;
}

static void wake(struct intake *intake, bool solicited)
{
    if (intake->armed == UNARMED || (intake->armed == ARMED_SOLICITED && !solicited))
        return;
    intake->armed = UNARMED;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", intake->pid, intake->wake_fd);
    int channel = open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (channel >= 0) {
        REQUIRE(write(channel, &intake->completions, sizeof intake->completions) > 0, "events are read");
        close(channel);
    }
}

static int fill(struct pair *pair, struct work *work, struct endpoint *peer, struct iovec *pieces, int count)
{
    struct intake *intake = &fabric->intakes[peer->intake];
    if (intake->filled == intake->posted) {
        fake_verbs.stalls++;
        return kill(peer->pid, 0) ? NO_PEER : NO_BUFFER;
    }
    struct receive *receive = &intake->ring[intake->filled % MAX_DEPTH];
    uint32_t skip = peer->type == IBV_QPT_UD ? GRH_LEN : 0;
    REQUIRE(skip + work->len <= receive->room, "a send fits the receive buffer");
    struct iovec target = {receive->start + skip, work->len};
    if (work->len ? process_vm_writev(peer->pid, pieces, count, &target, 1, 0) != work->len : kill(peer->pid, 0))
        return NO_PEER;
    receive->word = work->word;
    receive->len = skip + work->len;
    receive->pair = peer - fabric->endpoints;
    intake->filled++;
    wake(intake, work->flags & IBV_SEND_SOLICITED && !fake_verbs.ignore_solicited);
    return IBV_WC_SUCCESS;
}

static int deliver(struct pair *pair, struct work *work, struct endpoint *peer, struct iovec *pieces, int count)
{
    struct intake *intake = &fabric->intakes[peer->intake];
    if (!lock_intake(intake))
        return LATER;
    bool still_there = reaches(pair, work, peer) && intake == &fabric->intakes[peer->intake];
    int outcome = still_there ? fill(pair, work, peer, pieces, count) : NO_PEER;
    pthread_mutex_unlock(&intake->lock);
    return outcome;
}

static char *exposed(struct endpoint *peer, const struct work *work, int access)
{
    return translate(peer->pid, peer->domain, work->remote_key, work->remote_address, work->len, access);
}

static bool hold_back(struct pair *pair, const struct work *work, const struct iovec *local)
{
    struct region *region = region_of(~work->remote_key);
    if (!region || !(region->access & IBV_ACCESS_RELAXED_ORDERING))
        return false;
    struct unsettled *write = malloc(sizeof *write + work->len);
    *write = (struct unsettled){pair->unsettled, *work};
    memcpy(write->bytes, local->iov_base, work->len);
    pair->unsettled = write;
    fake_verbs.relaxed_writes++;
    return true;
}

/* The last write lands first. */
static void settle(struct pair *pair, struct endpoint *peer)
{
    for (struct unsettled *write; (write = pair->unsettled); free(write)) {
        _Atomic int *copies = &fabric->regions[~write->work.remote_key % MAX_REGIONS].copies;
        ++*copies;
        struct iovec remote = {exposed(peer, &write->work, IBV_ACCESS_REMOTE_WRITE), write->work.len};
        if (remote.iov_base)
            process_vm_writev(peer->pid, &(struct iovec){write->bytes, remote.iov_len}, 1, &remote, 1, 0);
        --*copies;
        pair->unsettled = write->next;
    }
}

static int copy(struct pair *pair, struct work *work, struct endpoint *peer, struct iovec *local)
{
    bool is_read = work->opcode == IBV_WR_RDMA_READ;
    int access = is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    struct domain domain;
    struct iovec remote = {exposed(peer, work, access), work->len};
    if (process_vm_readv(peer->pid, &(struct iovec){&domain, sizeof domain}, 1,
                         &(struct iovec){peer->domain, sizeof domain}, 1, 0) < 0)
        return NO_PEER;
    if (!work->len && peer->access & access)
        return IBV_WC_SUCCESS;
    if (is_read)
        settle(pair, peer);
    /* EFA answers only those for whom it has an address handle. */
    bool allowed = remote.iov_base && (peer->type == IBV_QPT_RC ? peer->access & access : domain.addresses);
    bool is_held = allowed && !is_read && hold_back(pair, work, local);
    __auto_type move = is_read ? process_vm_readv : process_vm_writev;
    if (is_held || (allowed && move(peer->pid, local, 1, &remote, 1, 0) == work->len && exposed(peer, work, access))) {
        fake_verbs.bytes_copied += work->len;
        return IBV_WC_SUCCESS;
    }
    int ready = IBV_QPS_RTS;
    if (peer->type == IBV_QPT_RC)
        atomic_compare_exchange_strong(&peer->state, &ready, IBV_QPS_ERR);
    return IBV_WC_REM_ACCESS_ERR;
}

static int transfer(struct pair *pair, struct work *work)
{
    struct endpoint *self = pair->endpoint;
    struct iovec pieces[MAX_SGE] = {{work->inlined, work->len}};
    for (uint32_t index = 0; index < work->pieces; index++) {
        struct ibv_sge *piece = &work->list[index];
        pieces[index].iov_base = translate(self->pid, self->domain, piece->lkey, piece->addr, piece->length, 0);
        pieces[index].iov_len = piece->length;
        if (!pieces[index].iov_base)
            return IBV_WC_LOC_PROT_ERR;
    }
    struct endpoint *peer = &fabric->endpoints[(self->type == IBV_QPT_RC ? self->peer : work->to) % MAX_PAIRS];
    if (fake_verbs.cut)
        return self->type == IBV_QPT_DRIVER ? LATER : NO_PEER;
    if (!reaches(pair, work, peer))
        return NO_PEER;
    if (!is_send(work->opcode)) {
        _Atomic int *copies = &fabric->regions[~work->remote_key % MAX_REGIONS].copies;
        ++*copies;
        int outcome = copy(pair, work, peer, pieces);
        --*copies;
        return outcome;
    }
    return deliver(pair, work, peer, pieces, work->pieces ? work->pieces : 1);
}

/* The status of a piece of work, or LATER. */
static int attempt(struct pair *pair, struct work *work)
{
    uint32_t type = pair->endpoint->type;
    if (pair->endpoint->state == IBV_QPS_ERR)
        return IBV_WC_WR_FLUSH_ERR;
    if (fake_verbs.held)
        return LATER;
    if (type == IBV_QPT_UD && rand_r(&seed) % 100 < fake_verbs.loss_percent)
        return IBV_WC_SUCCESS;
    int outcome = transfer(pair, work);
    if (outcome != NO_PEER && outcome != NO_BUFFER)
        return outcome;
    if (type == IBV_QPT_UD)
        return IBV_WC_SUCCESS;
    if (outcome == NO_PEER)
        return type == IBV_QPT_RC ? IBV_WC_RETRY_EXC_ERR : IBV_WC_REM_INV_RD_REQ_ERR;
    if (pair->rnr_retry == 7 || work->tries++ < pair->rnr_retry)
        return LATER;
    fake_verbs.refused++;
    return IBV_WC_RNR_RETRY_EXC_ERR;
}

static void run_pair(struct pair *pair)
{
    bool ordered = pair->endpoint->type != IBV_QPT_DRIVER;
    uint32_t kept = 0;
    for (uint32_t index = 0; index < pair->pending; index++) {
        struct work *work = &pair->queue[index];
        bool waits = ordered ? kept > 0 : rand_r(&seed) % 4 == 0;
        int status = waits ? LATER : attempt(pair, work);
        if (status == LATER) {
            pair->queue[kept++] = *work;
            continue;
        }
        fake_verbs.reordered += kept > 0;
        if (status != IBV_WC_SUCCESS && ordered)
            pair->endpoint->state = IBV_QPS_ERR;
        if (work->address)
            work->address->users--;
        complete(pair, work, status);
    }
    pair->pending = kept;
}

void run_work(void)
{
    for (struct pair *pair = pairs; pair; pair = pair->next)
        run_pair(pair);
}

static bool has_work(void)
{
    struct pair *pair = pairs;
    while (pair && !pair->pending)
        pair = pair->next;
    return pair;
}

static void *device(void *unused)
{
    for (;; usleep(200)) {
        LOCKED;
        while (!has_work())
            pthread_cond_wait(&work_posted, &device_lock);
        run_work();
    }
    return NULL;
}

void start_device(void)
{
    if (!started) {
        pthread_t thread;
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        started = !pthread_create(&thread, NULL, device, NULL);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    pthread_cond_signal(&work_posted);
}

/* The child of a fork has none of its parent's queue pairs. */
static void start_afresh(void)
{
    device_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    work_posted = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pairs = NULL;
    started = false;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, start_afresh);
}
