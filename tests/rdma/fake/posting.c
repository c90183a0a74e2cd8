/* The two ways to post work: ibv_post_send, and the builder calls that EFA uses. */
#include "fake.h"

#include <string.h>

static struct work *start_work(struct pair *pair, uint64_t id, uint32_t opcode, uint32_t flags)
{
    REQUIRE(pair->endpoint->state >= IBV_QPS_RTS, "work is posted to a queue pair that is ready");
    REQUIRE(pair->taken++ < pair->cap.max_send_wr, "a send queue does not overflow");
    struct work *work = &pair->queue[pair->pending + pair->built++];
    *work = (struct work){.id = id, .opcode = opcode, .flags = flags | (pair->signal_all ? IBV_SEND_SIGNALED : 0)};
    return work;
}

static void set_pieces(struct pair *pair, struct work *work, const struct ibv_sge *list, size_t count)
{
    struct endpoint *endpoint = pair->endpoint;
    bool is_read = work->opcode == IBV_WR_RDMA_READ, is_copy = !is_send(work->opcode);
    REQUIRE(count <= (is_copy ? 1 : pair->cap.max_send_sge), "the pieces fit the queue pair");
    for (const struct ibv_sge *piece = list; piece < list + count; work->len += piece++->length) {
        REQUIRE(piece->length > 0, "no piece is empty, which some devices take for 2 GiB");
        if (work->flags & IBV_SEND_INLINE) {
            REQUIRE(!is_read && work->len + piece->length <= pair->cap.max_inline_data, "inline data fits");
            memcpy(work->inlined + work->len, (void *)piece->addr, piece->length);
            continue;
        }
        int access = is_read ? IBV_ACCESS_LOCAL_WRITE : 0;
        /* Another thread may just have ended a key, and the request then fails. */
        REQUIRE(translate(endpoint->pid, endpoint->domain, piece->lkey, piece->addr, piece->length, access) ||
                    (piece->lkey && !region_of(piece->lkey)),
                "a local key covers each piece");
        work->list[work->pieces++] = *piece;
    }
    if (endpoint->type != IBV_QPT_RC)
        REQUIRE(work->len <= (is_copy ? EFA_COPY : mtu_of(endpoint->kind)), "a datagram fits the MTU");
}

static void set_destination(struct pair *pair, struct work *work, struct ibv_ah *ah, uint32_t to, uint32_t qkey)
{
    REQUIRE(ah && ah->pd == pair->public.qp_base.pd, "an address handle is of the same domain");
    work->address = (struct address *)ah;
    work->address->users++;
    work->to = to;
    work->qkey = qkey;
}

static void ring_doorbell(struct pair *pair)
{
    for (; pair->built; pair->built--) {
        struct work *work = &pair->queue[pair->pending++];
        REQUIRE((work->len && work->address) || pair->endpoint->type == IBV_QPT_RC, "a request is complete");
        if (is_efa(pair->endpoint->kind))
            REQUIRE(work->flags == IBV_SEND_SIGNALED, "EFA signals every request, and has no other flags");
        fake_verbs.requests++;
        fake_verbs.signalled += !!(work->flags & IBV_SEND_SIGNALED);
        fake_verbs.inlined += !!(work->flags & IBV_SEND_INLINE);
        fake_verbs.bytes_sent += is_send(work->opcode) ? work->len : 0;
        for (uint32_t index = 0; is_send(work->opcode) && index < work->pieces; index++) {
            struct region *region = region_of(work->list[index].lkey);
            if (region && !(region->access & IBV_ACCESS_LOCAL_WRITE))
                fake_verbs.bytes_in_place += work->list[index].length;
        }
    }
    fake_verbs.doorbells++;
    start_device();
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    LOCKED;
    struct pair *pair = (struct pair *)qp;
    for (; request; request = request->next) {
        struct work *work = start_work(pair, request->wr_id, request->opcode, request->send_flags);
        work->word = request->opcode == IBV_WR_SEND_WITH_IMM ? request->imm_data : 0;
        if (!is_send(request->opcode)) {
            bool has = request->opcode == IBV_WR_RDMA_READ ? pair->reads : request->opcode == IBV_WR_RDMA_WRITE;
            REQUIRE(has && qp->qp_type == IBV_QPT_RC, "the queue pair has the operation");
            work->remote_key = request->wr.rdma.rkey;
            work->remote_address = request->wr.rdma.remote_addr;
        }
        set_pieces(pair, work, request->sg_list, request->num_sge);
        if (qp->qp_type != IBV_QPT_RC)
            set_destination(pair, work, request->wr.ud.ah, request->wr.ud.remote_qpn, request->wr.ud.remote_qkey);
    }
    ring_doorbell(pair);
    return 0;
}

static void build_start(struct ibv_qp_ex *qp)
{
    pthread_mutex_lock(&device_lock);
    ((struct pair *)qp)->building = true;
}

static struct work *build(struct ibv_qp_ex *qp, uint64_t operation, uint32_t opcode)
{
    struct pair *pair = (struct pair *)qp;
    REQUIRE(pair->building && pair->operations & operation, "the operation was asked for, and follows ibv_wr_start");
    return start_work(pair, qp->wr_id, opcode, qp->wr_flags);
}

static void build_send(struct ibv_qp_ex *qp)
{
    build(qp, IBV_QP_EX_WITH_SEND, IBV_WR_SEND);
}

static void build_read(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
    struct work *work = build(qp, IBV_QP_EX_WITH_RDMA_READ, IBV_WR_RDMA_READ);
    work->remote_key = key;
    work->remote_address = address;
}

static void build_write(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
    struct work *work = build(qp, IBV_QP_EX_WITH_RDMA_WRITE, IBV_WR_RDMA_WRITE);
    work->remote_key = key;
    work->remote_address = address;
}

static struct work *being_built(struct pair *pair)
{
    REQUIRE(pair->built, "a setter follows an operation");
    return &pair->queue[pair->pending + pair->built - 1];
}

static void build_pieces(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list)
{
    set_pieces((struct pair *)qp, being_built((struct pair *)qp), list, count);
}

static void build_destination(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t to, uint32_t qkey)
{
    set_destination((struct pair *)qp, being_built((struct pair *)qp), ah, to, qkey);
}

static int build_complete(struct ibv_qp_ex *qp)
{
    ring_doorbell((struct pair *)qp);
    ((struct pair *)qp)->building = false;
    return pthread_mutex_unlock(&device_lock);
}

void install_builder(struct ibv_qp_ex *qp)
{
    qp->wr_start = build_start;
    qp->wr_send = build_send;
    qp->wr_rdma_read = build_read;
    qp->wr_rdma_write = build_write;
    qp->wr_set_sge_list = build_pieces;
    qp->wr_set_ud_addr = build_destination;
    qp->wr_complete = build_complete;
}
