/* Datagram endpoints, shared and scalable contexts, and objects that several endpoints use. */

#include "support.h"

/* Another endpoint on the same domain, address vector and queue, not yet enabled. */
static struct node *sibling(struct node *first)
{
    struct node *node = zeros(sizeof *node);

    *node = *first;
    open_endpoint(node);
    return node;
}

CASE(datagrams_carry_data_and_writes_up_to_their_limit)
{
    struct node *sender, *receiver;

    open_pair(hints_for(FI_EP_DGRAM, FI_MSG | FI_RMA), &sender, &receiver);
    size_t most = sender->info->ep_attr->max_msg_size;
    char *out = patterned(most + 1, 1), *in = zeros(most), *memory = zeros(most);

    EQUAL(most, 65536);
    POST(fi_recv(receiver->ep, in, most, NULL, FI_ADDR_UNSPEC, in));
    POST(fi_senddata(sender->ep, out, most, NULL, 9, sender->peer, out));
    CHECK(DONE(receiver, in).data == 9 && has_pattern(in, most, 1));
    DONE(sender, out);

    expose(receiver, memory, most, FI_REMOTE_WRITE, 1);
    POST(fi_writedata(sender->ep, out, most, NULL, 10, sender->peer, 0, 1, out));
    CHECK(DONE(receiver, NULL).data == 10 && has_pattern(memory, most, 1));
    DONE(sender, out);

    EQUAL(fi_send(sender->ep, out, most + 1, NULL, sender->peer, out), -FI_EMSGSIZE);
}

CASE(endpoints_on_one_queue_and_vector_keep_their_own_messages)
{
    struct node *first, *peer;

    open_pair(hints_for(FI_EP_RDM, FI_MSG), &first, &peer);
    struct node *second = enable(sibling(first));
    fi_addr_t to_second = insert(peer, name_of(&second->ep->fid));
    char *for_first = zeros(8), *for_second = zeros(8);

    POST(fi_recv(first->ep, for_first, 8, NULL, FI_ADDR_UNSPEC, for_first));
    POST(fi_recv(second->ep, for_second, 8, NULL, FI_ADDR_UNSPEC, for_second));
    POST(fi_inject(peer->ep, "second", 7, to_second));
    DONE(first, for_second);
    POST(fi_inject(peer->ep, "first", 6, peer->peer));
    DONE(first, for_first);

    close_now(&first->ep->fid);
    exchange(second, peer);
}

CASE(an_endpoint_can_have_a_queue_for_each_direction)
{
    struct node *peer = open_node(hints_for(FI_EP_RDM, FI_MSG)), *split = open_domain(peer->info);
    struct fid_cq *sends = open_cq(split, (struct fi_cq_attr){0});

    split->cq = open_cq(split, (struct fi_cq_attr){0});
    split->av = open_av(split, (struct fi_av_attr){0});
    OK(fi_ep_bind(open_endpoint(split), &split->av->fid, 0));
    OK(fi_ep_bind(split->ep, &sends->fid, FI_TRANSMIT));
    OK(fi_ep_bind(split->ep, &split->cq->fid, FI_RECV));
    OK(fi_enable(split->ep));
    introduce(split, peer);

    POST(fi_send(split->ep, "", 1, NULL, split->peer, sends));
    exchange(peer, split);
    DONE_ON(sends, sends);
    QUIET(split);
}

static void share_contexts(enum fi_ep_type type)
{
    struct fi_info *hints = hints_for(type, FI_MSG);
    struct node *peer = open_node(hints), *sharers[2];
    struct fid_stx *transmit;
    struct fid_ep *receive;
    int number;

    hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
    struct node *base = open_domain(discover(hints, NULL, NULL, 0));
    base->cq = open_cq(base, (struct fi_cq_attr){0});
    base->av = open_av(base, (struct fi_av_attr){0});
    base->peer = insert(base, name_of(&peer->ep->fid));
    OK(fi_stx_context(base->domain, base->info->tx_attr, &transmit, NULL));
    close_at_end(&transmit->fid);
    OK(fi_srx_context(base->domain, base->info->rx_attr, &receive, NULL));
    close_at_end(&receive->fid);

    for (int at = 0; at < 2; at++) {
        sharers[at] = sibling(base);
        OK(fi_ep_bind(sharers[at]->ep, &transmit->fid, 0));
        OK(fi_ep_bind(sharers[at]->ep, &receive->fid, 0));
        enable(sharers[at]);
    }
    EQUAL(fi_close(&receive->fid), -FI_EBUSY);
    for (int at = 0; at < 2; at++) {
        POST(fi_recv(receive, &number, sizeof number, NULL, FI_ADDR_UNSPEC, &number));
        POST(fi_inject(peer->ep, &at, sizeof at, insert(peer, name_of(&sharers[at]->ep->fid))));
        DONE(base, &number);
        EQUAL(number, at);
        exchange(sharers[at], peer);
    }
}

CASE(reliable_endpoints_share_contexts)
{
    share_contexts(FI_EP_RDM);
}

CASE(datagram_endpoints_share_contexts)
{
    share_contexts(FI_EP_DGRAM);
}

#define CONTEXT_BITS 2
#define CONTEXTS 3

struct scalable {
    struct node *node;
    struct fid_ep *transmit[CONTEXTS], *receive[CONTEXTS];
    struct fid_cq *queues[CONTEXTS];
    struct fid_cntr *sent[CONTEXTS], *arrived[CONTEXTS];
};

static struct scalable open_scalable(void)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_TAGGED | FI_RMA | FI_ATOMIC | FI_RMA_EVENT | FI_NAMED_RX_CTX);

    hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = CONTEXTS;
    struct node *node = open_domain(discover(hints, NULL, NULL, 0));
    struct scalable self = {node};
    struct fid_ep *beyond;

    node->av = open_av(node, (struct fi_av_attr){.rx_ctx_bits = CONTEXT_BITS});
    OK(fi_scalable_ep(node->domain, node->info, &node->ep, NULL));
    close_at_end(&node->ep->fid);
    OK(fi_scalable_ep_bind(node->ep, &node->av->fid, 0));
    for (int at = 0; at < CONTEXTS; at++) {
        self.queues[at] = open_cq(node, (struct fi_cq_attr){0});
        OK(fi_tx_context(node->ep, at, NULL, &self.transmit[at], NULL));
        close_at_end(&self.transmit[at]->fid);
        OK(fi_rx_context(node->ep, at, NULL, &self.receive[at], NULL));
        close_at_end(&self.receive[at]->fid);
        OK(fi_ep_bind(self.transmit[at], &self.queues[at]->fid, FI_TRANSMIT));
        OK(fi_ep_bind(self.receive[at], &self.queues[at]->fid, FI_RECV));
        self.sent[at] = open_counter(node, FI_WAIT_NONE);
        self.arrived[at] = open_counter(node, FI_WAIT_NONE);
        OK(fi_ep_bind(self.transmit[at], &self.sent[at]->fid, FI_SEND | FI_READ | FI_WRITE));
        OK(fi_ep_bind(self.receive[at], &self.arrived[at]->fid, FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE));
        OK(fi_enable(self.transmit[at]));
        OK(fi_enable(self.receive[at]));
    }
    OK(fi_enable(node->ep));
    EQUAL(fi_rx_context(node->ep, CONTEXTS, NULL, &beyond, NULL), -FI_EINVAL);
    return self;
}

CASE(each_context_of_a_scalable_endpoint_reaches_each_of_its_peers)
{
    struct scalable a = open_scalable(), b = open_scalable();

    introduce(a.node, b.node);
    for (int from = 0; from < CONTEXTS; from++) {
        for (int to = 0; to < CONTEXTS; to++) {
            size_t len = from == to ? MiB : 8;
            char *out = patterned(len, to), *in = zeros(len);

            POST(fi_tsend(a.transmit[from], out, len, NULL, fi_rx_addr(a.node->peer, to, CONTEXT_BITS), 1, out));
            POST(fi_trecv(b.receive[to], in, len, NULL, FI_ADDR_UNSPEC, 1, 0, in));
            DONE_ON(b.queues[to], in);
            DONE_ON(a.queues[from], out);
            CHECK(has_pattern(in, len, to));
        }
    }
}

CASE(each_context_counts_only_its_own_operations)
{
    struct scalable a = open_scalable(), b = open_scalable();
    char *bytes = zeros(MiB);

    introduce(a.node, b.node);
    expose(b.node, zeros(MiB), MiB, FI_REMOTE_READ | FI_REMOTE_WRITE, 1);
    for (int from = 0; from < CONTEXTS; from++) {
        int to = CONTEXTS - 1 - from;
        fi_addr_t address = fi_rx_addr(a.node->peer, to, CONTEXT_BITS);

        for (size_t len = 8; len <= MiB; len += MiB - 8) {
            POST(fi_write(a.transmit[from], bytes, len, NULL, address, 0, 1, NULL));
            DONE_ON(a.queues[from], NULL);
            POST(fi_read(a.transmit[from], bytes, len, NULL, address, 0, 1, NULL));
            DONE_ON(a.queues[from], NULL);
        }
        POST(fi_inject_atomic(a.transmit[from], bytes, 1, address, 0, 1, FI_UINT64, FI_SUM));
        POST(fi_tinject(a.transmit[from], bytes, 8, address, 1));
        POST(fi_trecv(b.receive[to], zeros(8), 8, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
        UNTIL(fi_cntr_read(b.arrived[to]) >= 6 && fi_cntr_read(a.sent[from]) >= 6);
        for (int at = 0; at < CONTEXTS; at++) {
            EQUAL(fi_cntr_read(a.sent[at]), at <= from ? 6 : 0);
            EQUAL(fi_cntr_read(b.arrived[at]), at >= to ? 6 : 0);
        }
    }
}

CASE(a_key_means_nothing_in_another_domain)
{
    struct node *origin, *target;

    open_pair(hints_for(FI_EP_RDM, FI_RMA), &origin, &target);
    struct node *bystander = open_node(target->info);
    char *theirs = zeros(8), *bytes = patterned(8, 1);

    expose(bystander, theirs, 8, FI_REMOTE_WRITE, 1);
    POST(fi_write(origin->ep, bytes, 8, NULL, origin->peer, 0, 1, bytes));
    FAILED(origin, bytes, FI_EKEYREJECTED);
    CHECK(is_zero(theirs, 8));
}

CASE(options_can_be_read_and_lowered)
{
    struct node *node = open_domain(discover(hints_for(FI_EP_RDM, FI_MSG), NULL, NULL, 0));
    struct node *peer = open_node(node->info);
    struct fid *endpoint = &open_endpoint(node)->fid;
    size_t value, len = sizeof value;

    OK(fi_getopt(endpoint, FI_OPT_ENDPOINT, FI_OPT_MAX_MSG_SIZE, &value, &len));
    EQUAL(value, node->info->ep_attr->max_msg_size);
    len = 1;
    EQUAL(fi_getopt(endpoint, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &value, &len), -FI_ETOOSMALL);
    EQUAL(fi_getopt(endpoint, 9999, FI_OPT_MIN_MULTI_RECV, &value, &len), -FI_ENOPROTOOPT);
    OK(fi_setopt(endpoint, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &(int){FI_HMEM_P2P_DISABLED}, sizeof(int)));

    EQUAL(fi_setopt(endpoint, FI_OPT_ENDPOINT, FI_OPT_INJECT_MSG_SIZE, &(size_t){MiB}, sizeof value), -FI_EINVAL);
    OK(fi_setopt(endpoint, FI_OPT_ENDPOINT, FI_OPT_INJECT_MSG_SIZE, &(size_t){16}, sizeof value));
    introduce(enable(node), peer);
    exchange(node, peer);
    EQUAL(fi_inject(node->ep, zeros(17), 17, node->peer), -FI_EMSGSIZE);
}

CASE(the_calls_that_take_flags_open_the_same_objects)
{
    struct node *node = open_domain(discover(hints_for(FI_EP_RDM, FI_MSG), NULL, NULL, 0));
    struct node *peer = open_node(node->info);
    struct fid *alias = NULL;

    EQUAL(fi_domain2(node->fabric, node->info, &node->domain, FI_PEER, NULL), -FI_EBADFLAGS);
    OK(fi_domain2(node->fabric, node->info, &node->domain, 0, NULL));
    close_at_end(&node->domain->fid);
    EQUAL(fi_endpoint2(node->domain, node->info, &node->ep, FI_PEER_TRANSFER, NULL), -FI_EBADFLAGS);
    OK(fi_endpoint2(node->domain, node->info, &node->ep, 0, NULL));
    close_at_end(&node->ep->fid);
    introduce(enable(node), peer);

    OK(fi_alias(&node->ep->fid, &alias, FI_TRANSMIT));
    close_at_end(alias);
    node->ep = (struct fid_ep *)alias;
    exchange(node, peer);
}
