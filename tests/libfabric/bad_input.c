/* A caller's mistakes get the error that the man page names, and leave the objects usable. */

#include "support.h"

static struct node *a, *b;

static void start(void)
{
    open_pair(hints_for(FI_EP_RDM, FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV), &a, &b);
}

static void still_works(void)
{
    QUIET(a);
    exchange(a, b);
    exchange(b, a);
}

CASE(null_arguments)
{
    start();
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_mr *region;
    struct fid_ep *ep;

    EQUAL(fi_fabric(NULL, &fabric, NULL), -FI_EINVAL);
    EQUAL(fi_fabric(a->info->fabric_attr, NULL, NULL), -FI_EINVAL);
    EQUAL(fi_domain(a->fabric, NULL, &domain, NULL), -FI_EINVAL);
    EQUAL(fi_domain(a->fabric, a->info, NULL, NULL), -FI_EINVAL);
    EQUAL(fi_av_open(a->domain, NULL, &av, NULL), -FI_EINVAL);
    EQUAL(fi_cq_open(a->domain, NULL, &cq, NULL), -FI_EINVAL);
    EQUAL(fi_mr_regattr(a->domain, NULL, 0, &region), -FI_EINVAL);
    EQUAL(fi_mr_reg(a->domain, &ep, 8, FI_SEND, 0, 0, 0, NULL, NULL), -FI_EINVAL);
    EQUAL(fi_endpoint(a->domain, NULL, &ep, NULL), -FI_EINVAL);
    EQUAL(fi_ep_bind(a->ep, NULL, 0), -FI_EINVAL);
    EQUAL(fi_av_insert(a->av, NULL, 1, NULL, 0, NULL), -FI_EINVAL);
    EQUAL(fi_getname(&a->ep->fid, &ep, NULL), -FI_EINVAL);
    EQUAL(fi_cq_readerr(a->cq, NULL, 0), -FI_EINVAL);

    EQUAL(fi_send(a->ep, NULL, 8, NULL, a->peer, NULL), -FI_EINVAL);
    EQUAL(fi_tinject(a->ep, NULL, 8, a->peer, 0), -FI_EINVAL);
    EQUAL(fi_trecv(a->ep, NULL, 8, NULL, a->peer, 0, 0, NULL), -FI_EINVAL);
    EQUAL(fi_sendv(a->ep, NULL, NULL, 2, a->peer, NULL), -FI_EINVAL);
    EQUAL(fi_sendmsg(a->ep, NULL, 0), -FI_EINVAL);
    EQUAL(fi_trecvmsg(a->ep, NULL, 0), -FI_EINVAL);
    EQUAL(fi_writemsg(a->ep, NULL, 0), -FI_EINVAL);
    EQUAL(fi_read(a->ep, NULL, 8, NULL, a->peer, 0, 0, NULL), -FI_EINVAL);
    EQUAL(fi_atomic(a->ep, NULL, 1, NULL, a->peer, 0, 0, FI_UINT64, FI_SUM, NULL), -FI_EINVAL);
    EQUAL(fi_fetch_atomic(a->ep, &ep, 1, NULL, NULL, NULL, a->peer, 0, 0, FI_UINT64, FI_SUM, NULL), -FI_EINVAL);
    still_works();
}

CASE(unknown_addresses)
{
    start();
    const fi_addr_t unknown[] = {1, 1 << 30, FI_ADDR_UNSPEC - 1};
    uint64_t word = 0;

    for (size_t at = 0; at < COUNT(unknown); at++) {
        EQUAL(fi_inject(a->ep, &word, 8, unknown[at]), -FI_EINVAL);
        EQUAL(fi_tsend(a->ep, &word, 8, NULL, unknown[at], 0, NULL), -FI_EINVAL);
        EQUAL(fi_trecv(a->ep, &word, 8, NULL, unknown[at], 0, 0, NULL), -FI_EINVAL);
        EQUAL(fi_write(a->ep, &word, 8, NULL, unknown[at], 0, 0, NULL), -FI_EINVAL);
        EQUAL(fi_inject_atomic(a->ep, &word, 1, unknown[at], 0, 0, FI_UINT64, FI_SUM), -FI_EINVAL);
    }
    EQUAL(fi_inject(a->ep, &word, 8, FI_ADDR_UNSPEC), -FI_EINVAL);
    still_works();
}

CASE(sizes_above_their_limits)
{
    start();
    size_t len = a->info->tx_attr->inject_size + 1, parts = a->info->tx_attr->iov_limit + 1;
    struct iovec *vector = zeros(parts * sizeof *vector), whole = {zeros(len), len};
    struct iovec endless[] = {{whole.iov_base, SIZE_MAX}, {whole.iov_base, 2}};
    struct fi_rma_iov shorter = {0, len - 1, 0};

    EQUAL(fi_inject(a->ep, whole.iov_base, len, a->peer), -FI_EMSGSIZE);
    EQUAL(fi_inject_write(a->ep, whole.iov_base, len, a->peer, 0, 0), -FI_EMSGSIZE);
    EQUAL(fi_sendmsg(a->ep, &(struct fi_msg){&whole, NULL, 1, a->peer}, FI_INJECT), -FI_EMSGSIZE);
    EQUAL(fi_tsend(a->ep, whole.iov_base, SIZE_MAX, NULL, a->peer, 0, NULL), -FI_EMSGSIZE);
    EQUAL(fi_sendv(a->ep, endless, NULL, 2, a->peer, NULL), -FI_EMSGSIZE);
    EQUAL(fi_sendv(a->ep, vector, NULL, parts, a->peer, NULL), -FI_EINVAL);
    EQUAL(fi_recvv(a->ep, vector, NULL, parts, a->peer, NULL), -FI_EINVAL);
    EQUAL(fi_writemsg(a->ep, &(struct fi_msg_rma){&whole, NULL, 1, a->peer, &shorter, 1}, 0), -FI_EINVAL);
    still_works();
}

CASE(values_out_of_range)
{
    start();
    struct fi_context never_claimed = {0};
    struct fi_info *greedy = free_at_end(fi_dupinfo(a->info));
    struct fid_fabric *fabric;
    struct fid_cq *cq;
    struct fid_av *av;
    struct fid_ep *ep;

    EQUAL(fi_trecvmsg(a->ep, &(struct fi_msg_tagged){.context = &never_claimed}, FI_CLAIM), -FI_EINVAL);
    EQUAL(fi_cq_open(a->domain, &(struct fi_cq_attr){.format = 77}, &cq, NULL), -FI_EINVAL);
    EQUAL(fi_av_open(a->domain, &(struct fi_av_attr){.type = 77}, &av, NULL), -FI_EINVAL);
    greedy->caps |= FI_MULTICAST;
    EQUAL(fi_endpoint(a->domain, greedy, &ep, NULL), -FI_EINVAL);
    EQUAL(fi_fabric(&(struct fi_fabric_attr){.name = "x", .prov_name = "verbs"}, &fabric, NULL), -FI_ENODEV);
    still_works();
}

CASE(steps_in_the_wrong_order)
{
    start();
    struct node *late = open_domain(a->info);

    open_endpoint(late);
    EQUAL(fi_inject(late->ep, "", 1, 0), -FI_EOPBADSTATE);
    EQUAL(fi_recv(late->ep, zeros(8), 8, NULL, FI_ADDR_UNSPEC, NULL), -FI_EOPBADSTATE);
    EQUAL(fi_ep_bind(late->ep, &a->cq->fid, FI_TRANSMIT), -FI_EDOMAIN);
    OK(fi_ep_bind(late->ep, &open_cq(late, (struct fi_cq_attr){0})->fid, FI_TRANSMIT | FI_RECV));
    EQUAL(fi_enable(late->ep), -FI_ENOAV);
    EQUAL(fi_ep_bind(a->ep, &open_counter(a, FI_WAIT_NONE)->fid, FI_SEND), -FI_EOPBADSTATE);

    EQUAL(fi_close(&a->cq->fid), -FI_EBUSY);
    EQUAL(fi_close(&a->av->fid), -FI_EBUSY);
    EQUAL(fi_close(&a->domain->fid), -FI_EBUSY);
    EQUAL(fi_close(&a->fabric->fid), -FI_EBUSY);
    still_works();
}

CASE(closing_drops_unfinished_work_silently)
{
    start();
    POST(fi_recv(a->ep, zeros(8), 8, NULL, FI_ADDR_UNSPEC, NULL));
    POST(fi_tsend(a->ep, zeros(4 * MiB), 4 * MiB, NULL, a->peer, 1, NULL));
    exchange(a, b);
    close_now(&a->ep->fid);
    QUIET(a);
}
