/* A ConnectX card's rings, doorbells and completions, in the formats of mlx5dv.h. */
#include "card.h"

#include <rdma/mlx5-abi.h>
#include <string.h>
#include <unistd.h>

enum { REGISTERS_AT = 0x800, REGISTER = 512, SEGMENT = 16, BLOCK = MLX5_SEND_WQE_BB };

static void get_context(struct call *call)
{
    const struct mlx5_ib_alloc_ucontext_req_v2 *in = call->driver_in;
    REQUIRE(in->lib_caps & MLX5_LIB_CAP_DYN_UAR, "the provider allocates its own doorbell pages");
    *(struct mlx5_ib_alloc_ucontext_resp *)call->driver_out = (struct mlx5_ib_alloc_ucontext_resp){
        .qp_tab_size = MAX_OBJECTS,
        .bf_reg_size = REGISTER,
        .cache_line_size = 64,
        .max_sq_desc_sz = MAX_REQUEST,
        .max_rq_desc_sz = MAX_REQUEST,
        .max_send_wqebb = 8 * MAX_DEPTH,
        .max_recv_wr = MAX_DEPTH,
        .max_srq_recv_wr = 4 * MAX_DEPTH,
        .num_ports = 1,
        .response_length = sizeof(struct mlx5_ib_alloc_ucontext_resp),
        .cqe_version = 1,
        .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
        .log_uar_size = 12,
        .num_uars_per_page = 1,
    };
}

static void create_completions(struct completions *queue, uint32_t size, struct call *call)
{
    const struct mlx5_ib_create_cq *in = call->driver_in;
    REQUIRE(!(size & (size + 1)) && !in->cqe_comp_en, "a completion queue is a plain ring");
    queue->ring = (char *)in->buf_addr;
    queue->record = (void *)in->db_addr;
    queue->count = size + 1;
    queue->entry = in->cqe_size;
    /* All queues share the doorbell that arms, so we go by the record. Zeros there would ask for an event. */
    queue->record[1] = htobe32(3u << 28);
    ((struct mlx5_ib_create_cq_resp *)call->driver_out)->cqn = queue - fabric->completions;
}

static void create_pair(struct pair *pair, struct receives *own, struct call *call)
{
    const struct mlx5_ib_create_qp *in = call->driver_in;
    REQUIRE(in->flags & MLX5_QP_FLAG_UAR_PAGE_INDEX && in->bfreg_index < pair->context->bell_count, "a pair has a doorbell");
    pair->ring = (char *)in->buf_addr + (in->rq_wqe_count << in->rq_wqe_shift);
    pair->count = in->sq_wqe_count;
    pair->record = (_Atomic uint32_t *)in->db_addr + MLX5_SND_DBR;
    pair->bell = &pair->context->bells[in->bfreg_index];
    pair->endpoint->user_index = in->uidx;
    pair->endpoint->scatters = in->flags & MLX5_QP_FLAG_SCATTER_CQE && pair->endpoint->type == IBV_QPT_RC;
    if (own) {
        own->ring = (char *)in->buf_addr;
        own->record = (_Atomic uint32_t *)in->db_addr + MLX5_RCV_DBR;
        own->count = in->rq_wqe_count;
        own->stride = 1 << in->rq_wqe_shift;
    }
}

/* A page has two registers of two halves. A later ring may hide an earlier one, so all its queue pairs are looked at. */
bool hear_bells(struct context *context)
{
    bool any = false;
    for (struct bell *bell = context->bells; bell < context->bells + context->bell_count; bell++) {
        bell->rung = false;
        for (int half = 0; half < 4; half++) {
            _Atomic uint64_t *first = (void *)(bell->window.start + REGISTERS_AT + half * REGISTER / 2);
            if (*first && atomic_exchange(first, 0)) {
                any = bell->rung = true;
                soft_card.doorbells++;
            }
        }
    }
    for (struct pair *pair = pairs; any && pair; pair = pair->next) {
        if (pair->context != context || !pair->bell->rung)
            continue;
        uint32_t record = be32toh(*pair->record), ahead = (uint16_t)(record - pair->taken);
        REQUIRE(!(record >> 16) && ahead <= pair->count, "a send queue does not overflow");
        REQUIRE(!ahead || pair->endpoint->state >= IBV_QPS_RTS, "work is posted to a queue pair that is ready");
        pair->posted = pair->taken + ahead;
    }
    return any;
}

static void decode_destination(struct pair *pair, const struct mlx5_wqe_av *route, struct work *work)
{
    uint16_t handle, lid = be16toh(route->rlid);
    memcpy(&handle, route->rmac, sizeof handle);
    REQUIRE(be32toh(route->dqp_dct) & MLX5_EXTENDED_UD_AV, "a datagram has a whole address");
    work->to = be32toh(route->dqp_dct) & 0xffffff;
    work->qkey = be32toh(route->key.qkey.qkey);
    work->port = pair->endpoint->kind == ROCE ? routes[handle % MAX_OBJECTS].to : lid - FIRST_LID;
}

static void decode_payload(const char *at, const char *end, struct work *work)
{
    uint32_t first = at < end ? be32toh(*(uint32_t *)at) : 0;
    if (first & MLX5_INLINE_SEG) {
        work->is_inline = true;
        work->len = first & ~MLX5_INLINE_SEG;
        REQUIRE(work->opcode != IBV_WR_RDMA_READ, "a read is not inline");
        REQUIRE((work->len + 4 + SEGMENT - 1) / SEGMENT * SEGMENT == end - at, "inline data fills its segments");
        memcpy(work->bytes, at + 4, work->len);
        return;
    }
    for (const struct mlx5_wqe_data_seg *piece = (void *)at; (char *)piece < end; piece++) {
        uint32_t len = be32toh(piece->byte_count);
        REQUIRE(len && !(len & MLX5_INLINE_SEG), "no piece is empty, which the card takes for 2 GiB");
        REQUIRE(work->pieces < MAX_SGE, "the pieces fit the card");
        work->list[work->pieces++] = (struct ibv_sge){be64toh(piece->addr), len, be32toh(piece->lkey)};
        work->len += len;
    }
}

/* A request is read when its turn comes, so one that has been overwritten shows. Returns the card's own opcode. */
static uint8_t decode(struct pair *pair, struct work *work)
{
    _Alignas(8) char bytes[MAX_REQUEST];
    const struct mlx5_wqe_ctrl_seg *control = (void *)bytes;
    memcpy(bytes, pair->ring + pair->taken % pair->count * BLOCK, BLOCK);
    uint32_t first = be32toh(control->opmod_idx_opcode), second = be32toh(control->qpn_ds), len = (second & 0xff) * SEGMENT;
    *work = (struct work){.place = pair->taken, .blocks = (len + BLOCK - 1) / BLOCK, .port = pair->port};
    REQUIRE(first >> 8 == (pair->taken & 0xffff) && second >> 8 == pair->number, "a request names its place and its pair");
    REQUIRE(len && len <= MAX_REQUEST && work->blocks <= pair->posted - pair->taken, "the record covers whole requests");
    REQUIRE(!(control->fm_ce_se & ~(MLX5_WQE_CTRL_CQ_UPDATE | MLX5_WQE_CTRL_SOLICITED | MLX5_WQE_CTRL_FENCE)) &&
                !control->dci_stream_channel_id,
            "reserved bits are zero");
    for (uint32_t block = 1; block < work->blocks; block++)
        memcpy(bytes + block * BLOCK, pair->ring + (pair->taken + block) % pair->count * BLOCK, BLOCK);
    work->signalled = control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
    work->solicited = control->fm_ce_se & MLX5_WQE_CTRL_SOLICITED;
    work->word = control->imm;
    switch (first & 0xff) {
    case MLX5_OPCODE_SEND: work->opcode = IBV_WR_SEND; break;
    case MLX5_OPCODE_SEND_IMM: work->opcode = IBV_WR_SEND_WITH_IMM; break;
    case MLX5_OPCODE_RDMA_WRITE: work->opcode = IBV_WR_RDMA_WRITE; break;
    case MLX5_OPCODE_RDMA_READ: work->opcode = IBV_WR_RDMA_READ; break;
    default: broken("(a limit of the card) a request is a send, a read or a write");
    }
    const char *at = (const char *)(control + 1);
    if (pair->endpoint->type == IBV_QPT_UD) {
        REQUIRE(is_send(work->opcode), "a datagram is a send");
        decode_destination(pair, (const void *)at, work);
        at += sizeof(struct mlx5_wqe_datagram_seg);
    } else if (!is_send(work->opcode)) {
        const struct mlx5_wqe_raddr_seg *remote = (const void *)at;
        REQUIRE(!remote->reserved && (work->opcode != IBV_WR_RDMA_READ || pair->reads), "the pair has the operation");
        work->remote_address = be64toh(remote->raddr);
        work->remote_key = be32toh(remote->rkey);
        at += sizeof *remote;
    }
    REQUIRE(at <= bytes + len, "a request has all its segments");
    decode_payload(at, bytes + len, work);
    return first;
}

static uint8_t syndrome(int status)
{
    switch (status) {
    case IBV_WC_LOC_LEN_ERR: return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    case IBV_WC_LOC_PROT_ERR: return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
    case IBV_WC_WR_FLUSH_ERR: return MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
    case IBV_WC_REM_INV_REQ_ERR: return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
    case IBV_WC_REM_ACCESS_ERR: return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
    case IBV_WC_RNR_RETRY_EXC_ERR: return MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR;
    default: return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    }
}

/* Starts the next entry. What a card leaves undefined is not zero. */
static struct mlx5_cqe64 *start_entry(struct completions *queue, char *entry, struct endpoint *of, int opcode, int status)
{
    struct mlx5_cqe64 *made = (void *)(entry + queue->entry - sizeof *made);
    memset(entry, 0xa5, queue->entry);
    made->srqn_uidx = htobe32(of->user_index);
    made->sop_drop_qpn = htobe32(of - fabric->endpoints);
    made->app = 0;
    made->op_own = opcode << 4 | !!(queue->produced & queue->count);
    if (status != IBV_WC_SUCCESS) {
        ((struct mlx5_err_cqe *)made)->syndrome = syndrome(status);
        ((struct mlx5_err_cqe *)made)->vendor_err_synd = 0x80 | status;
    }
    return made;
}

static void check_room(struct completions *queue, uint32_t record)
{
    REQUIRE(((queue->produced - be32toh(record)) & 0xffffff) < queue->count, "a completion queue does not overrun");
}

static char *next_place(struct completions *queue)
{
    return queue->ring + queue->produced % queue->count * queue->entry;
}

static void complete(struct pair *pair, const struct work *work, uint8_t opcode, int status)
{
    struct completions *queue = pair->sent;
    _Alignas(8) char entry[128];
    while (!try_lock(queue))
        usleep(10);
    check_room(queue, *queue->record);
    struct mlx5_cqe64 *made = start_entry(queue, entry, pair->endpoint, status ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ, status);
    made->sop_drop_qpn |= htobe32(opcode << 24);
    made->wqe_counter = htobe16(work->place);
    if (!status && work->opcode == IBV_WR_RDMA_READ)
        made->byte_cnt = htobe32(work->len);
    memcpy(next_place(queue), entry, queue->entry - 1);
    *(_Atomic char *)(next_place(queue) + queue->entry - 1) = made->op_own;
    queue->produced++;
    if (status)
        queue->solicited = queue->produced;
    pthread_mutex_unlock(&queue->lock);
}

static bool run(struct pair *pair)
{
    uint32_t before = pair->taken;
    for (struct work work; pair->taken != pair->posted; pair->taken += work.blocks) {
        uint8_t opcode = decode(pair, &work);
        work.tries = pair->tries;
        int status = attempt(pair, &work);
        pair->tries = status == LATER ? work.tries : 0;
        if (status == LATER)
            break;
        if (status && status != IBV_WC_WR_FLUSH_ERR)
            pair->endpoint->state = pair->endpoint->type == IBV_QPT_UD ? IBV_QPS_SQE : IBV_QPS_ERR;
        if (status || work.signalled)
            complete(pair, &work, opcode, status);
    }
    if (pair->endpoint->state == IBV_QPS_ERR && pair->is_shared && !pair->has_stopped) {
        raise_event(pair->context->events, pair->handle, IBV_EVENT_QP_LAST_WQE_REACHED);
        pair->has_stopped = ++pair->events;
    }
    return pair->taken != before;
}

/* A request for an event counts only with the number of events so far, and is met by any entry beyond its index. */
static bool wants_event(struct completions *queue)
{
    uint32_t request = be32toh(queue->record[1]);
    uint32_t ahead = ((request & MLX5_CQ_DB_REQ_NOT_SOL ? queue->solicited : queue->produced) - request) & 0xffffff;
    return request >> 28 == (queue->events & 3) && ahead && ahead < 1 << 23;
}

static int next_buffer(struct receives *queue, struct buffer *buffer)
{
    struct {
        struct mlx5_wqe_srq_next_seg link;
        struct mlx5_wqe_data_seg data;
    } entry;
    uint32_t record, index = queue->linked ? queue->next : queue->taken % queue->count;
    if (!peek(queue->pid, queue->record, &record, sizeof record))
        return NO_PEER;
    uint16_t posted = be32toh(record) - queue->taken;
    REQUIRE(posted <= queue->count && index < queue->count, "a receive queue does not overflow");
    if (!posted)
        return NO_BUFFER;
    size_t skip = queue->linked ? 0 : sizeof entry.link;
    if (!peek(queue->pid, queue->ring + index * queue->stride, (char *)&entry + skip, sizeof entry - skip))
        return NO_PEER;
    buffer->range = (struct ibv_sge){be64toh(entry.data.addr), be32toh(entry.data.byte_count), be32toh(entry.data.lkey)};
    buffer->id = queue->linked ? index : queue->taken;
    buffer->next = queue->linked ? be16toh(entry.link.next_wqe_index) : 0;
    return IBV_WC_SUCCESS;
}

static bool announce(struct endpoint *to, const struct buffer *buffer, const struct work *work, int status,
                     struct arrival *arrival)
{
    struct completions *queue = arrivals_of(to);
    uint32_t record;
    if (!peek(queue->pid, queue->record, &record, sizeof record))
        return false;
    check_room(queue, record);
    int opcode = status ? MLX5_CQE_RESP_ERR : work->opcode == IBV_WR_SEND ? MLX5_CQE_RESP_SEND : MLX5_CQE_RESP_SEND_IMM;
    struct mlx5_cqe64 *made = start_entry(queue, arrival->entry, to, opcode, status);
    made->wqe_counter = htobe16(buffer->id);
    if (!status) {
        made->byte_cnt = htobe32(work->len + (to->type == IBV_QPT_UD ? GRH_LEN : 0));
        made->imm_inval_pkey = work->word;
        made->op_own |= work->solicited << 1;
    }
    if (!status && to->scatters && work->len && work->len <= queue->entry / 2) {
        struct iovec inside = {work->len <= 32 ? (char *)made : arrival->entry, work->len};
        if (process_vm_readv(getpid(), &inside, 1, arrival->from, arrival->sources, 0) != work->len)
            return false;
        made->op_own |= work->len <= 32 ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
        arrival->sources = arrival->targets = 0;
    }
    /* The byte that gives the entry to the owner comes last. */
    arrival->from[arrival->sources++] = (struct iovec){arrival->entry, queue->entry};
    arrival->to[arrival->targets++] = (struct iovec){next_place(queue), queue->entry - 1};
    arrival->to[arrival->targets++] = (struct iovec){next_place(queue) + queue->entry - 1, 1};
    return true;
}

const struct make mlx5 = {get_context, create_completions, create_pair, run, wants_event, next_buffer, announce};
