/* Completion queues, receive queues, and the life of a queue pair. */
#include "fake.h"

#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

struct pair *pairs;

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return NULL;
    struct channel *channel = malloc(sizeof *channel);
    *channel = (struct channel){.public = {.context = context, .fd = ends[0]}, .wake_fd = ends[1]};
    return &channel->public;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    REQUIRE(!channel->refcnt, "a channel outlives its completion queues");
    close(channel->fd);
    close(((struct channel *)channel)->wake_fd);
    free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *own, struct ibv_comp_channel *channel,
                             int vector)
{
    REQUIRE(size > 0 && size <= MAX_DEPTH, "a completion queue fits the device");
    if (channel && kind_of(context) == OLD_EFA) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    struct completions *queue = calloc(1, sizeof *queue + size * sizeof *queue->ring);
    queue->public = (struct ibv_cq){.context = context, .channel = channel, .cqe = size};
    if (channel)
        channel->refcnt++;
    return &queue->public;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    struct completions *queue = (struct completions *)cq;
    REQUIRE(!queue->users && !queue->intake, "a completion queue outlives the queues that use it");
    REQUIRE(!queue->unacknowledged, "every event is acknowledged");
    if (cq->channel)
        cq->channel->refcnt--;
    free(queue);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **own)
{
    if (read(channel->fd, cq, sizeof *cq) != sizeof *cq)
        return -1;
    ((struct completions *)*cq)->unacknowledged++;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    ((struct completions *)cq)->unacknowledged -= count;
}

int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    LOCKED;
    struct completions *queue = (struct completions *)cq;
    REQUIRE(!solicited_only || !is_efa(kind_of(cq->context)), "EFA has no solicited events");
    REQUIRE(cq->channel, "only a queue with a channel is armed");
    queue->armed = solicited_only ? ARMED_SOLICITED : ARMED;
    if (queue->intake)
        queue->intake->armed = queue->armed;
    return 0;
}

void complete(struct pair *pair, const struct work *work, enum ibv_wc_status status)
{
    struct ibv_qp *qp = &pair->public.qp_base;
    struct completions *queue = (struct completions *)qp->send_cq;
    pair->unsignalled++;
    if (status == IBV_WC_SUCCESS && !(work->flags & IBV_SEND_SIGNALED))
        return;
    REQUIRE(queue->count < queue->public.cqe, "a completion queue does not overrun");
    /* The opcode is left wrong, since a failed completion has none. */
    struct ibv_wc outcome = {.wr_id = work->id, .status = status, .qp_num = qp->qp_num, .opcode = IBV_WC_TSO};
    if (status == IBV_WC_SUCCESS)
        outcome.opcode = is_send(work->opcode)               ? IBV_WC_SEND
                         : work->opcode == IBV_WR_RDMA_READ ? IBV_WC_RDMA_READ
                                                            : IBV_WC_RDMA_WRITE;
    queue->ring[(queue->head + queue->count++) % queue->public.cqe] =
        (struct completion){outcome, pair, pair->unsignalled};
    pair->unsignalled = 0;
    if (queue->armed == ARMED || (queue->armed && status != IBV_WC_SUCCESS)) {
        queue->armed = UNARMED;
        int wake_fd = ((struct channel *)queue->public.channel)->wake_fd;
        REQUIRE(write(wake_fd, &queue, sizeof queue) > 0, "events are read");
    }
}

int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *out)
{
    LOCKED;
    struct completions *queue = (struct completions *)cq;
    struct intake *intake = queue->intake;
    int count = 0;
    run_work();
    for (; count < room && queue->count; queue->count--, queue->head = (queue->head + 1) % cq->cqe) {
        struct completion *completion = &queue->ring[queue->head];
        if (completion->pair) {
            completion->pair->taken -= completion->frees;
            out[count++] = completion->public;
        }
    }
    while (intake && count < room && intake->polled != intake->filled) {
        struct receive *receive = &intake->ring[intake->polled++ % MAX_DEPTH];
        out[count++] = (struct ibv_wc){
            .wr_id = receive->id, .opcode = IBV_WC_RECV, .byte_len = receive->len, .qp_num = receive->pair,
            .imm_data = receive->word};
    }
    return count;
}

static struct intake *open_intake(uint32_t depth)
{
    REQUIRE(depth > 0 && depth <= MAX_DEPTH, "a receive queue fits the device");
    struct intake *intake = &fabric->intakes[claim(fabric->intakes, sizeof *intake, MAX_INTAKES)];
    if (!intake->depth) {
        pthread_mutexattr_t attributes;
        pthread_mutexattr_init(&attributes);
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        pthread_mutex_init(&intake->lock, &attributes);
    }
    intake->posted = intake->filled = intake->polled = 0;
    intake->completions = NULL;
    intake->depth = depth;
    return intake;
}

bool lock_intake(struct intake *intake)
{
    int error = pthread_mutex_trylock(&intake->lock);
    return error == EOWNERDEAD ? !pthread_mutex_consistent(&intake->lock) : !error;
}

/* Waits for a delivery that is under way. Later ones see that the queue pair has gone. */
static void close_intake(struct intake *intake)
{
    while (!lock_intake(intake))
        sched_yield();
    if (intake->completions)
        intake->completions->intake = NULL;
    pthread_mutex_unlock(&intake->lock);
    intake->pid = 0;
}

static int post_receives(struct intake *intake, struct ibv_pd *pd, struct ibv_recv_wr *request)
{
    for (; request; request = request->next) {
        struct ibv_sge *piece = request->sg_list;
        REQUIRE(request->num_sge == 1, "a receive has one piece");
        REQUIRE(intake->posted - intake->polled < intake->depth, "a receive queue does not overflow");
        char *start = translate(intake->pid, (struct domain *)pd, piece->lkey, piece->addr, piece->length,
                                IBV_ACCESS_LOCAL_WRITE);
        REQUIRE(start, "a receive buffer is registered for writing");
        intake->ring[intake->posted % MAX_DEPTH] = (struct receive){request->wr_id, start, piece->length};
        intake->posted++;
    }
    return 0;
}

int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    return post_receives(((struct shared_queue *)srq)->intake, srq->pd, request);
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    struct endpoint *endpoint = ((struct pair *)qp)->endpoint;
    REQUIRE(!qp->srq && endpoint->state != IBV_QPS_RESET, "the queue pair takes receives");
    return post_receives(&fabric->intakes[endpoint->intake], qp->pd, request);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attributes)
{
    REQUIRE(!is_efa(kind_of(pd->context)), "EFA has no shared receive queues");
    struct shared_queue *queue = calloc(1, sizeof *queue);
    queue->public = (struct ibv_srq){.context = pd->context, .pd = pd};
    queue->intake = open_intake(attributes->attr.max_wr);
    return &queue->public;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    struct shared_queue *queue = (struct shared_queue *)srq;
    REQUIRE(!queue->users, "a shared receive queue outlives its queue pairs");
    close_intake(queue->intake);
    free(queue);
    return 0;
}

static struct pair *open_pair(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
    LOCKED;
    struct ibv_qp_cap cap = wanted->cap;
    struct domain *domain = (struct domain *)pd;
    if (cap.max_inline_data > (is_efa(domain->kind) ? EFA_INLINE : MAX_INLINE)) {
        errno = EINVAL;
        return NULL;
    }
    REQUIRE(cap.max_send_wr <= MAX_DEPTH && cap.max_send_sge <= MAX_SGE, "a send queue fits the device");
    struct shared_queue *shared = (struct shared_queue *)wanted->srq;
    struct completions *received = (struct completions *)wanted->recv_cq;
    struct intake *intake = shared ? shared->intake : open_intake(cap.max_recv_wr);
    REQUIRE(received->public.cqe >= intake->depth, "a completion queue holds every receive");
    if (!received->intake) {
        intake->completions = received;
        intake->wake_fd = received->public.channel ? ((struct channel *)received->public.channel)->wake_fd : -1;
        intake->armed = received->armed;
        received->intake = intake;
    }
    REQUIRE(received->intake == intake, "(a limit of the fake) a completion queue serves one receive queue");

    /* The lowest number is taken, so a new queue pair gets the packets of one that has just gone. */
    int number = claim(fabric->endpoints, sizeof(struct endpoint), MAX_PAIRS);
    struct pair *pair = calloc(1, sizeof *pair);
    pair->public.qp_base = (struct ibv_qp){.context = pd->context,
                                           .pd = pd,
                                           .send_cq = wanted->send_cq,
                                           .recv_cq = wanted->recv_cq,
                                           .srq = wanted->srq,
                                           .qp_num = number,
                                           .qp_type = wanted->qp_type};
    pair->endpoint = &fabric->endpoints[number];
    pair->endpoint->state = IBV_QPS_RESET;
    pair->endpoint->kind = domain->kind;
    pair->endpoint->domain = domain;
    pair->endpoint->type = wanted->qp_type;
    pair->endpoint->intake = intake - fabric->intakes;
    pair->cap = cap;
    pair->signal_all = wanted->sq_sig_all;
    pair->rnr_retry = 7;
    pair->queue = calloc(cap.max_send_wr, sizeof *pair->queue);
    pair->next = pairs;
    pairs = pair;
    fake_verbs.pairs++;
    domain->users++;
    ((struct completions *)wanted->send_cq)->users++;
    if (shared)
        shared->users++;
    return pair;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
    REQUIRE(wanted->qp_type == IBV_QPT_RC || wanted->qp_type == IBV_QPT_UD, "the type is RC or UD");
    REQUIRE(!is_efa(kind_of(pd->context)), "EFA is used through SRD");
    return (struct ibv_qp *)open_pair(pd, wanted);
}

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *wanted,
                                  struct efadv_qp_init_attr *efa, uint32_t size)
{
    uint64_t newer = IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_RDMA_WRITE;
    uint64_t offered = IBV_QP_EX_WITH_SEND | (kind_of(context) == EFA ? newer : 0);
    REQUIRE(is_efa(kind_of(context)) && !wanted->srq, "SRD is EFA's, and has its own receive queue");
    REQUIRE(wanted->qp_type == IBV_QPT_DRIVER && efa->driver_qp_type == EFADV_QP_DRIVER_TYPE_SRD, "the type is SRD");
    REQUIRE(wanted->comp_mask == (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS), "the mask is right");
    REQUIRE(!(wanted->send_ops_flags & ~offered), "the device has the operations");
    struct pair *pair = open_pair(wanted->pd, (struct ibv_qp_init_attr *)wanted);
    if (pair) {
        pair->operations = wanted->send_ops_flags;
        install_builder(&pair->public);
    }
    return (struct ibv_qp *)pair;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
    return ((struct pair *)qp)->operations ? (struct ibv_qp_ex *)qp : NULL;
}

/* The attributes that ibv_modify_qp(3) requires for each step. */
static int required(bool connected, int state)
{
    switch (state) {
    case IBV_QPS_INIT:
        return IBV_QP_PKEY_INDEX | IBV_QP_PORT | (connected ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY);
    case IBV_QPS_RTR:
        return !connected ? 0
                          : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                                IBV_QP_MIN_RNR_TIMER;
    case IBV_QPS_RTS:
        return IBV_QP_SQ_PSN |
               (connected ? IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT : 0);
    default:
        return 0;
    }
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask)
{
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    struct endpoint *endpoint = pair->endpoint;
    int state = wanted->qp_state, optional = endpoint->kind == EFA && state == IBV_QPS_RTS ? IBV_QP_RNR_RETRY : 0;
    REQUIRE(state == IBV_QPS_ERR || (state == endpoint->state + 1 && state <= IBV_QPS_RTS), "states come in order");
    REQUIRE((mask & ~optional) == (IBV_QP_STATE | required(qp->qp_type == IBV_QPT_RC, state)), "the mask is right");
    if (mask & IBV_QP_PORT)
        REQUIRE(wanted->port_num == 1, "ports count from one");
    if (mask & IBV_QP_PKEY_INDEX)
        endpoint->pkey = pkey_at(endpoint->kind, wanted->pkey_index);
    if (mask & IBV_QP_TIMEOUT)
        REQUIRE(wanted->retry_cnt < 7 && 4.096e-6 * (1ull << wanted->timeout) * (wanted->retry_cnt + 1) > 5,
                "a connection outlasts a pause of some seconds, and not for ever");
    if (mask & IBV_QP_QKEY) {
        REQUIRE(!(wanted->qkey >> 31), "a queue's key is not privileged");
        endpoint->key = wanted->qkey;
    }
    if (mask & IBV_QP_ACCESS_FLAGS)
        endpoint->access = wanted->qp_access_flags;
    if (mask & IBV_QP_AV) {
        check_route(endpoint->kind, &wanted->ah_attr);
        REQUIRE(wanted->path_mtu && 128u << wanted->path_mtu <= mtu_of(endpoint->kind), "the MTU fits the port");
        REQUIRE(wanted->max_dest_rd_atomic <= MAX_READS, "the reads served fit the device");
        REQUIRE(!(wanted->rq_psn >> 24), "a sequence number has 24 bits");
        endpoint->peer = wanted->dest_qp_num;
        endpoint->psn = wanted->rq_psn;
    }
    if (mask & IBV_QP_SQ_PSN)
        pair->psn = wanted->sq_psn;
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC) {
        REQUIRE(wanted->max_rd_atomic <= MAX_READS, "the reads started fit the device");
        pair->reads = wanted->max_rd_atomic;
    }
    if (mask & IBV_QP_RNR_RETRY)
        pair->rnr_retry = wanted->rnr_retry;
    endpoint->state = state;
    if (state != IBV_QPS_ERR)
        return 0;
    run_work();
    if (qp->srq)
        raise_event((struct context *)qp->context,
                    (struct ibv_async_event){.element.qp = qp, .event_type = IBV_EVENT_QP_LAST_WQE_REACHED});
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    LOCKED;
    struct pair *pair = (struct pair *)qp, **place = &pairs;
    struct completions *sent = (struct completions *)qp->send_cq;
    while (*place != pair)
        place = &(*place)->next;
    *place = pair->next;
    REQUIRE(pair->last_event != READ, "an event is acknowledged before its queue pair is destroyed");
    /* It may take buffers of the shared queue with it. */
    fake_verbs.destroyed_early += qp->srq && pair->last_event == NOT_READ;
    fake_verbs.pairs--;
    forget_events(pair);
    for (struct unsettled *write; (write = pair->unsettled); free(write))
        pair->unsettled = write->next;
    for (uint32_t index = 0; index < pair->pending; index++)
        if (pair->queue[index].address)
            pair->queue[index].address->users--;
    for (int index = 0; index < sent->public.cqe; index++)
        if (sent->ring[index].pair == pair)
            sent->ring[index].pair = NULL;
    pair->endpoint->state = IBV_QPS_RESET;
    if (qp->srq)
        ((struct shared_queue *)qp->srq)->users--;
    else
        close_intake(&fabric->intakes[pair->endpoint->intake]);
    sent->users--;
    pair->endpoint->domain->users--;
    pair->endpoint->pid = 0;
    free(pair->queue);
    free(pair);
    return 0;
}
