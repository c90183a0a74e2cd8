/* An Elastic Fabric Adapter's rings, doorbells and completions. No public header has their formats. */
#include "card.h"

#include <rdma/efa-abi.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CAPS_RDMA_WRITE = 1 << 5 /* older headers lack it */, INLINE_MAX = 32, KEY_MASK = 0xffffff };
enum { SEND, READ, WRITE };
enum { SEND_QUEUE = 1, RECEIVE_QUEUE };

struct range {
    uint32_t len, key;
    uint64_t address;
};

struct request {
    uint16_t id;
    uint8_t operation : 4, has_word : 1, is_inline : 1, is_extended : 1, is_head : 1;
    uint8_t phase : 1, : 1, is_first : 1, is_last : 1, is_signalled : 1;
    uint16_t to, count;
    uint32_t word;
    uint16_t address, : 16;
    uint32_t qkey, unused[3];
    struct range ranges[2]; /* a read or write has the remote one first */
};

struct receive {
    uint64_t address;
    uint16_t id, len;
    uint32_t key : 24, : 6, is_first : 1, is_last : 1;
};

struct entry {
    uint16_t id;
    uint8_t status;
    uint8_t phase : 1, queue : 2, has_word : 1, operation : 3;
    uint16_t pair, len, address, from;
    uint32_t word;
};

_Static_assert(sizeof(struct request) == 64 && sizeof(struct receive) == 16 && sizeof(struct entry) == 16, "as the device's");

static unsigned seed = 1;

static void get_context(struct call *call)
{
    *(struct efa_ibv_alloc_ucontext_resp *)call->driver_out = (struct efa_ibv_alloc_ucontext_resp){
        .cmds_supp_udata_mask = EFA_USER_CMDS_SUPP_UDATA_QUERY_DEVICE | EFA_USER_CMDS_SUPP_UDATA_CREATE_AH,
        .sub_cqs_per_cq = 1,
        .inline_buf_size = INLINE_MAX,
        .max_llq_size = MAX_DEPTH * sizeof(struct request),
        .max_tx_batch = 16,
        .min_sq_wr = 32,
    };
}

void describe_efa(enum kind kind, void *driver_out)
{
    int absent = lacks(kind);
    *(struct efa_ibv_ex_query_device_resp *)driver_out = (struct efa_ibv_ex_query_device_resp){
        .max_sq_wr = MAX_DEPTH,
        .max_rq_wr = MAX_DEPTH,
        .max_sq_sge = 2,
        .max_rq_sge = 1,
        .max_rdma_size = absent & READS ? 0 : EFA_COPY,
        .device_caps = (absent & READS ? 0 : EFA_QUERY_DEVICE_CAPS_RDMA_READ) | (absent & WRITES ? 0 : CAPS_RDMA_WRITE) |
                       (absent & INTERRUPTS ? 0 : EFA_QUERY_DEVICE_CAPS_CQ_NOTIFICATIONS) |
                       (kind == EFA ? EFA_QUERY_DEVICE_CAPS_RNR_RETRY : 0),
    };
}

/* A window starts with a page for the doorbell. */
static void create_completions(struct completions *queue, uint32_t size, struct call *call)
{
    const struct efa_ibv_create_cq *in = call->driver_in;
    REQUIRE(in->cq_entry_size >= sizeof(struct entry) && !(size & (size - 1)), "a completion queue is a plain ring");
    size_t page = getpagesize();
    struct window window = queue->window = open_window(queue->context, page + size * in->cq_entry_size);
    queue->ring = window.start + page;
    queue->record = queue->channel ? (void *)window.start : NULL;
    queue->count = size;
    queue->entry = in->cq_entry_size;
    *(struct efa_ibv_create_cq_resp *)call->driver_out = (struct efa_ibv_create_cq_resp){
        .comp_mask = queue->channel ? EFA_CREATE_CQ_RESP_DB_OFF : 0,
        .q_mmap_key = window.key + page,
        .q_mmap_size = window.len - page,
        .cq_idx = queue - fabric->completions,
        .db_mmap_key = window.key,
    };
}

static void create_pair(struct pair *pair, struct receives *own, struct call *call)
{
    const struct efa_ibv_create_qp *in = call->driver_in;
    REQUIRE(own && in->driver_qp_type == EFA_QP_DRIVER_TYPE_SRD, "the type is SRD, with its own receive queue");
    size_t page = getpagesize(), receives_at = page + ((in->sq_ring_size + page - 1) & -page);
    struct window window = pair->window = open_window(pair->context, receives_at + in->rq_ring_size);
    pair->record = (void *)window.start;
    pair->ring = window.start + page;
    pair->count = in->sq_ring_size / sizeof(struct request);
    pair->pending = calloc(pair->count, sizeof *pair->pending);
    own->record = pair->record + 1;
    own->ring = window.start + receives_at;
    own->count = in->rq_ring_size / sizeof(struct receive);
    *(struct efa_ibv_create_qp_resp *)call->driver_out = (struct efa_ibv_create_qp_resp){
        .rq_db_offset = sizeof *pair->record,
        .rq_mmap_key = window.key + receives_at,
        .rq_mmap_size = window.len - receives_at,
        .rq_db_mmap_key = window.key,
        .sq_db_mmap_key = window.key,
        .llq_desc_mmap_key = window.key + page,
    };
}

static void decode(struct pair *pair, const struct request *request, struct work *work)
{
    static const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE};
    int absent = lacks(pair->endpoint->kind), is_copy = request->operation != SEND;
    REQUIRE(pair->endpoint->state >= IBV_QPS_RTS, "work is posted to a queue pair that is ready");
    REQUIRE(request->is_head && request->is_first && request->is_last && request->is_signalled, "a request is whole");
    REQUIRE(request->phase == !!(pair->taken & pair->count), "a request has the phase of its lap");
    REQUIRE(request->operation <= WRITE && !(is_copy && absent & (request->operation == READ ? READS : WRITES)),
            "the device has the operation");
    *work = (struct work){.opcode = request->has_word && !is_copy ? IBV_WR_SEND_WITH_IMM : opcodes[request->operation],
                          .signalled = true,
                          .is_inline = request->is_inline,
                          .place = request->id,
                          .word = request->word,
                          .to = request->to,
                          .qkey = request->qkey,
                          .address = request->address % MAX_OBJECTS};
    REQUIRE(routes[work->address].domain == pair->endpoint->domain, "an address handle is of the same domain");
    work->port = routes[work->address].to;
    if (request->is_inline) {
        REQUIRE(!is_copy && request->count <= INLINE_MAX, "inline data fits");
        memcpy(work->bytes, request->ranges, work->len = request->count);
        return;
    }
    REQUIRE(request->count && is_copy + request->count <= 2, "the pieces fit the card");
    for (const struct range *range = request->ranges + is_copy; work->pieces < request->count; work->len += range++->len)
        work->list[work->pieces++] = (struct ibv_sge){range->address, range->len, range->key & KEY_MASK};
    work->remote_address = request->ranges[0].address;
    work->remote_key = request->ranges[0].key;
    REQUIRE(!is_copy || (request->ranges[0].len == work->len && work->len <= EFA_COPY), "a copy fits the device");
}

static uint8_t device_status(int status)
{
    switch (status) {
    case IBV_WC_SUCCESS: return 0;
    case IBV_WC_WR_FLUSH_ERR: return 1;
    case IBV_WC_LOC_PROT_ERR: return 5;
    case IBV_WC_LOC_LEN_ERR: return 6;
    case IBV_WC_REM_ACCESS_ERR: return 7;
    case IBV_WC_RNR_RETRY_EXC_ERR: return 10;
    case IBV_WC_REM_INV_REQ_ERR: return 11;
    case IBV_WC_REM_OP_ERR: return 14;
    default: return 9; /* no such queue pair */
    }
}

/* Only a queue with a doorbell tells how far it has been read. */
static bool has_room(struct completions *queue)
{
    uint32_t record;
    return !queue->record || !peek(queue->pid, queue->record, &record, sizeof record) ||
           (uint16_t)(queue->produced - record) < 2 * queue->count;
}

static struct entry *next_place(struct completions *queue)
{
    return (struct entry *)(queue->ring + queue->produced % queue->count * queue->entry);
}

static void complete(struct pair *pair, const struct work *work, int status)
{
    struct completions *queue = pair->sent;
    while (!try_lock(queue))
        usleep(10);
    REQUIRE(has_room(queue), "a completion queue does not overrun");
    struct entry made = {.id = work->place,
                         .status = device_status(status),
                         .phase = !(queue->produced & queue->count),
                         .queue = SEND_QUEUE,
                         .operation = is_send(work->opcode) ? SEND : work->opcode == IBV_WR_RDMA_READ ? READ : WRITE,
                         .pair = pair->number};
    uint64_t first;
    memcpy(&first, &made, sizeof first);
    *(_Atomic uint64_t *)next_place(queue) = first;
    queue->produced++;
    pthread_mutex_unlock(&queue->lock);
}

static bool run(struct pair *pair)
{
    uint32_t kept = 0, before = pair->taken;
    soft_card.doorbells += (uint16_t)*pair->record != (uint16_t)pair->taken;
    for (uint16_t posted = *pair->record; (uint16_t)pair->taken != posted; pair->taken++) {
        REQUIRE(pair->pending_count < pair->count, "a send queue does not overflow");
        decode(pair, (struct request *)pair->ring + pair->taken % pair->count, &pair->pending[pair->pending_count++]);
    }
    bool moved = pair->taken != before;
    for (struct work *work = pair->pending; work < pair->pending + pair->pending_count; work++) {
        REQUIRE(routes[work->address].domain, "an address handle outlives the work that uses it");
        bool is_overtaken = rand_r(&seed) % 4 == 0;
        int status = is_overtaken ? LATER : attempt(pair, work);
        if (status == LATER) {
            pair->pending[kept++] = *work;
            continue;
        }
        soft_card.reordered += kept > 0;
        complete(pair, work, status);
        moved = true;
    }
    pair->pending_count = kept;
    return moved;
}

/* The doorbell has the index that has been read up to, and the number of events so far. A later poll does not disarm. */
static bool wants_event(struct completions *queue)
{
    uint32_t bell = *queue->record;
    queue->armed |= bell >> 31 && (bell >> 29 & 3) == (queue->events & 3);
    bool is_due = queue->armed && (uint16_t)(queue->produced - bell);
    queue->armed &= !is_due;
    return is_due;
}

static int next_buffer(struct receives *queue, struct buffer *buffer)
{
    uint32_t record;
    struct receive posted;
    if (!peek(queue->pid, queue->record, &record, sizeof record))
        return NO_PEER;
    REQUIRE((uint16_t)(record - queue->taken) <= queue->count, "a receive queue does not overflow");
    if ((uint16_t)record == (uint16_t)queue->taken)
        return NO_BUFFER;
    if (!peek(queue->pid, (struct receive *)queue->ring + queue->taken % queue->count, &posted, sizeof posted))
        return NO_PEER;
    REQUIRE(posted.is_first && posted.is_last, "a receive has one piece");
    *buffer = (struct buffer){.range = {posted.address, posted.len, posted.key}, .id = posted.id};
    return IBV_WC_SUCCESS;
}

static bool announce(struct endpoint *to, const struct buffer *buffer, const struct work *work, int status,
                     struct arrival *arrival)
{
    struct completions *queue = arrivals_of(to);
    REQUIRE(has_room(queue), "a completion queue does not overrun");
    struct entry made = {.id = buffer->id,
                         .status = device_status(status),
                         .phase = !(queue->produced & queue->count),
                         .queue = RECEIVE_QUEUE,
                         .has_word = work->opcode == IBV_WR_SEND_WITH_IMM,
                         .pair = to - fabric->endpoints,
                         .len = work->len,
                         .address = 0xffff,
                         .word = work->word};
    /* The first word has the phase, and comes last. */
    char *place = (char *)next_place(queue), *bytes = memcpy(arrival->entry, &made, sizeof made);
    arrival->from[arrival->sources++] = (struct iovec){bytes + 4, sizeof made - 4};
    arrival->from[arrival->sources++] = (struct iovec){bytes, 4};
    arrival->to[arrival->targets++] = (struct iovec){place + 4, sizeof made - 4};
    arrival->to[arrival->targets++] = (struct iovec){place, 4};
    return true;
}

const struct make efa = {get_context, create_completions, create_pair, run, wants_event, next_buffer, announce};
