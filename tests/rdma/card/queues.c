/* The lives of completion queues, receive queues and queue pairs. */
#include "card.h"

#include <rdma/mlx5-abi.h>
#include <sched.h>
#include <stdlib.h>

struct completions *completion_queues;
struct pair *pairs;

int create_channel(struct call *call)
{
    struct events *channel = open_events(sizeof(struct ib_uverbs_comp_event_desc));
    if (channel)
        ((struct ib_uverbs_create_comp_channel_resp *)call->out)->fd = channel->theirs;
    return channel ? 0 : errno;
}

int create_cq(struct call *call)
{
    const struct ib_uverbs_create_cq *in = call->in;
    REQUIRE(in->cqe > 0 && in->cqe <= 4 * MAX_DEPTH, "a completion queue fits the device");
    int index = CLAIM(completions);
    struct completions *queue = &fabric->completions[index];
    if (!queue->count) {
        pthread_mutexattr_t attributes;
        pthread_mutexattr_init(&attributes);
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
        pthread_mutex_init(&queue->lock, &attributes);
    }
    queue->produced = queue->solicited = queue->events = queue->users = queue->armed = 0;
    queue->delivery.is_open = false;
    queue->window = (struct window){0};
    queue->context = call->context;
    queue->handle = in->user_handle;
    queue->channel = in->comp_channel < 0 ? NULL : events_at(in->comp_channel);
    if (queue->channel)
        queue->channel->users++;
    queue->next = completion_queues;
    completion_queues = queue;
    *(struct ib_uverbs_create_cq_resp *)call->out = (struct ib_uverbs_create_cq_resp){index, in->cqe};
    make_of(call->context->kind)->create_cq(queue, in->cqe, call);
    return 0;
}

int destroy_cq(struct call *call)
{
    struct completions *queue = &fabric->completions[((const struct ib_uverbs_destroy_cq *)call->in)->cq_handle];
    REQUIRE(!queue->users, "a completion queue outlives the queues that use it");
    if (queue->channel) {
        queue->events -= withdraw_events(queue->channel, queue->handle);
        queue->channel->users--;
    }
    ((struct ib_uverbs_destroy_cq_resp *)call->out)->comp_events_reported = queue->events;
    close_window(queue->context, &queue->window);
    UNLINK(completion_queues, queue);
    queue->pid = 0;
    return 0;
}

void take_back(struct completions *queue)
{
    struct delivery *delivery = &queue->delivery;
    queue->produced = delivery->produced;
    fabric->receives[delivery->receives].taken = delivery->taken;
    fabric->receives[delivery->receives].next = delivery->next;
}

bool try_lock(struct completions *queue)
{
    int error = pthread_mutex_trylock(&queue->lock);
    if (error != EOWNERDEAD)
        return !error;
    struct delivery *delivery = &queue->delivery;
    uint32_t found = 0;
    bool is_read = delivery->is_open && peek(queue->pid, delivery->seal.iov_base, &found, delivery->seal.iov_len);
    if (is_read && found != delivery->sealed)
        take_back(queue);
    delivery->is_open = false;
    queue->solicited = queue->produced;
    return !pthread_mutex_consistent(&queue->lock);
}

static struct receives *open_receives(void)
{
    struct receives *queue = &fabric->receives[CLAIM(receives)];
    queue->taken = queue->next = queue->completions = queue->users = queue->linked = 0;
    return queue;
}

int create_srq(struct call *call)
{
    const struct ib_uverbs_create_srq *in = call->in;
    const struct mlx5_ib_create_srq *driver = call->driver_in;
    REQUIRE(!is_efa(call->context->kind) && in->max_sge == 1, "a shared receive queue fits the device");
    struct receives *queue = open_receives();
    queue->ring = (char *)driver->buf_addr;
    queue->record = (void *)driver->db_addr;
    queue->count = in->max_wr + 1;
    queue->stride = sizeof(struct mlx5_wqe_srq_next_seg) + sizeof(struct mlx5_wqe_data_seg);
    queue->linked = true;
    int index = ((struct mlx5_ib_create_srq_resp *)call->driver_out)->srqn = queue - fabric->receives;
    *(struct ib_uverbs_create_srq_resp *)call->out = (struct ib_uverbs_create_srq_resp){index, in->max_wr, 1, index};
    return 0;
}

int destroy_srq(struct call *call)
{
    struct receives *queue = &fabric->receives[((const struct ib_uverbs_destroy_srq *)call->in)->srq_handle];
    REQUIRE(!queue->users, "a shared receive queue outlives its queue pairs");
    queue->pid = 0;
    return 0;
}

int create_qp(struct call *call)
{
    const struct ib_uverbs_create_qp *in = call->in;
    enum kind kind = call->context->kind;
    REQUIRE(is_efa(kind) ? in->qp_type == IBV_QPT_DRIVER : in->qp_type == IBV_QPT_RC || in->qp_type == IBV_QPT_UD,
            "the type is SRD on EFA, and else RC or UD");
    struct receives *receives = in->is_srq ? &fabric->receives[in->srq_handle] : open_receives();
    REQUIRE(!receives->users++ || receives->completions == in->recv_cq_handle,
            "(a limit of the card) a shared receive queue completes in one place");
    receives->completions = in->recv_cq_handle;

    /* The lowest number is taken, so a new queue pair gets the packets of one that has just gone. */
    int number = CLAIM(endpoints);
    struct endpoint *endpoint = &fabric->endpoints[number];
    endpoint->state = IBV_QPS_RESET;
    endpoint->kind = kind;
    endpoint->host = own_host();
    endpoint->domain = in->pd_handle;
    endpoint->type = in->qp_type;
    endpoint->receives = receives - fabric->receives;
    struct pair *pair = malloc(sizeof *pair);
    *pair = (struct pair){.next = pairs,
                          .context = call->context,
                          .endpoint = endpoint,
                          .sent = &fabric->completions[in->send_cq_handle],
                          .handle = in->user_handle,
                          .number = number,
                          .rnr_retry = 7,
                          .is_shared = in->is_srq};
    pairs = pair;
    pair->sent->users++;
    arrivals_of(endpoint)->users++;
    fabric->domains[in->pd_handle].users++;
    soft_card.pairs++;
    *(struct ib_uverbs_create_qp_resp *)call->out = (struct ib_uverbs_create_qp_resp){
        number, number, in->max_send_wr, in->max_recv_wr, in->max_send_sge, in->max_recv_sge, in->max_inline_data};
    make_of(kind)->create_qp(pair, in->is_srq ? NULL : receives, call);
    return 0;
}

static struct pair *pair_at(uint32_t number)
{
    struct pair *pair = pairs;
    while (pair && pair->number != number)
        pair = pair->next;
    REQUIRE(pair, "a queue pair exists");
    return pair;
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

static void set_attributes(struct pair *pair, const struct ib_uverbs_modify_qp *in)
{
    struct endpoint *endpoint = pair->endpoint;
    if (in->attr_mask & IBV_QP_PORT)
        REQUIRE(in->port_num == 1, "ports count from one");
    if (in->attr_mask & IBV_QP_PKEY_INDEX)
        endpoint->pkey = pkey_at(endpoint->kind, in->pkey_index);
    /* Seven tries are for ever to some cards. A program that asks for them has chosen that. */
    if (in->attr_mask & IBV_QP_TIMEOUT && in->retry_cnt < 7)
        REQUIRE(4.096e-6 * (1ull << in->timeout) * (in->retry_cnt + 1) > 5, "a connection outlasts a pause of some seconds");
    if (in->attr_mask & IBV_QP_QKEY) {
        REQUIRE(!(in->qkey >> 31), "a queue's key is not privileged");
        endpoint->key = in->qkey;
    }
    if (in->attr_mask & IBV_QP_ACCESS_FLAGS)
        endpoint->access = in->qp_access_flags;
    if (in->attr_mask & IBV_QP_AV) {
        REQUIRE(in->path_mtu && 128u << in->path_mtu <= mtu_of(endpoint->kind), "the MTU fits the port");
        REQUIRE(in->max_dest_rd_atomic <= MAX_READS, "the reads served fit the device");
        REQUIRE(!(in->rq_psn >> 24), "a sequence number has 24 bits");
        pair->port = follow_route(endpoint->kind, &in->dest);
        endpoint->peer = in->dest_qp_num;
        endpoint->psn = in->rq_psn;
    }
    if (in->attr_mask & IBV_QP_SQ_PSN)
        pair->psn = in->sq_psn;
    if (in->attr_mask & IBV_QP_MAX_QP_RD_ATOMIC) {
        REQUIRE(in->max_rd_atomic <= MAX_READS, "the reads started fit the device");
        pair->reads = in->max_rd_atomic;
    }
    if (in->attr_mask & IBV_QP_RNR_RETRY)
        pair->rnr_retry = in->rnr_retry;
}

int modify_qp(struct call *call)
{
    const struct ib_uverbs_modify_qp *in = call->in;
    struct pair *pair = pair_at(in->qp_handle);
    struct endpoint *endpoint = pair->endpoint;
    /* A card would have heard the doorbells that came before. */
    if (!soft_card.held)
        hear_bells(pair->context), make_of(endpoint->kind)->run(pair);
    int state = in->qp_state, optional = endpoint->kind == EFA && state == IBV_QPS_RTS ? IBV_QP_RNR_RETRY : 0;
    bool resumes = endpoint->state == IBV_QPS_SQE && state == IBV_QPS_RTS;
    REQUIRE(resumes || state == IBV_QPS_ERR || (state == endpoint->state + 1 && state <= IBV_QPS_RTS), "states come in order");
    int needed = resumes ? 0 : required(endpoint->type == IBV_QPT_RC, state);
    REQUIRE((in->attr_mask & ~optional) == (IBV_QP_STATE | needed), "the mask is right");
    set_attributes(pair, in);
    endpoint->state = state;
    return 0;
}

int destroy_qp(struct call *call)
{
    struct pair *pair = pair_at(((const struct ib_uverbs_destroy_qp *)call->in)->qp_handle);
    struct endpoint *endpoint = pair->endpoint;
    struct completions *arrivals = arrivals_of(endpoint);
    struct receives *receives = &fabric->receives[endpoint->receives];
    /* Waits for a delivery that is under way. Later ones see that the queue pair has gone. */
    endpoint->state = IBV_QPS_RESET;
    while (!try_lock(arrivals))
        sched_yield();
    pthread_mutex_unlock(&arrivals->lock);

    pair->events -= withdraw_events(pair->context->events, pair->handle);
    ((struct ib_uverbs_destroy_qp_resp *)call->out)->events_reported = pair->events;
    /* It may take buffers of the shared queue with it. */
    soft_card.destroyed_early += pair->is_shared && !pair->events;
    soft_card.pairs--;
    pair->sent->users--;
    arrivals->users--;
    receives->users--;
    fabric->domains[endpoint->domain].users--;
    if (!pair->is_shared)
        receives->pid = 0;
    close_window(pair->context, &pair->window);
    UNLINK(pairs, pair);
    endpoint->pid = 0;
    free(pair->pending);
    free(pair);
    return 0;
}
