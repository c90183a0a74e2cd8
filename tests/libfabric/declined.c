/* What docs/libfabric.md lists as missing. Each must say so, and none may crash. */

#include "support.h"

#include <rdma/fi_collective.h>
#include <rdma/fi_ext.h>

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

#define MISSING(call) EQUAL(call, -FI_ENOSYS)

CASE(missing_calls_say_so)
{
    struct node *node = open_node(hints_for(FI_EP_RDM, FI_MSG));
    struct fid_ep *ep = node->ep;
    struct fid *object = &node->domain->fid;
    struct fid_av_set *set;
    struct fid_mc *group;
    void *out;

    MISSING(fi_join(ep, &out, 0, &group, NULL));
    MISSING(fi_av_set(node->av, &(struct fi_av_set_attr){0}, &set, NULL));
    MISSING(fi_join_collective(ep, 0, NULL, 0, &group, NULL));
    MISSING(fi_query_collective(node->domain, FI_BARRIER, &(struct fi_collective_attr){0}, 0));
    MISSING(fi_barrier(ep, 0, NULL));
    MISSING(fi_barrier2(ep, 0, FI_COMPLETION, NULL));
    MISSING(fi_broadcast(ep, NULL, 0, NULL, 0, 0, FI_UINT8, 0, NULL));
    MISSING(fi_alltoall(ep, NULL, 0, NULL, NULL, NULL, 0, FI_UINT8, 0, NULL));
    MISSING(fi_allreduce(ep, NULL, 0, NULL, NULL, NULL, 0, FI_UINT8, FI_SUM, 0, NULL));
    MISSING(fi_allgather(ep, NULL, 0, NULL, NULL, NULL, 0, FI_UINT8, 0, NULL));
    MISSING(fi_reduce_scatter(ep, NULL, 0, NULL, NULL, NULL, 0, FI_UINT8, FI_SUM, 0, NULL));
    MISSING(fi_reduce(ep, NULL, 0, NULL, NULL, NULL, 0, 0, FI_UINT8, FI_SUM, 0, NULL));
    MISSING(fi_scatter(ep, NULL, 0, NULL, NULL, NULL, 0, 0, FI_UINT8, 0, NULL));
    MISSING(fi_gather(ep, NULL, 0, NULL, NULL, NULL, 0, 0, FI_UINT8, 0, NULL));

    MISSING(fi_tx_size_left(ep));
    MISSING(fi_rx_size_left(ep));
    MISSING(fi_av_bind(node->av, object, 0));
    MISSING(fi_av_insert_auth_key(node->av, "key", 3, &(fi_addr_t){0}, 0));
    MISSING(fi_av_lookup_auth_key(node->av, 0, &out, &(size_t){sizeof out}));
    MISSING(fi_get_val(object, 0, &out));
    MISSING(fi_set_val(object, 0, &out));
    MISSING(fi_open_ops(object, "any", 0, &out, NULL));
    MISSING(fi_set_ops(object, "any", 0, &out, NULL));
    MISSING(fi_export_fid(object, 0, &(struct fid *){NULL}, NULL));
}

CASE(missing_flags_and_options_say_so)
{
    struct node *node, *peer;
    const int options[] = {FI_OPT_BUFFERED_LIMIT, FI_OPT_SEND_BUF_SIZE, FI_OPT_XPU_TRIGGER};
    struct fid_cntr *counter;
    struct fid_cq *cq;
    struct fid_av *av;
    size_t value = 0;

    open_pair(hints_for(FI_EP_RDM, FI_MSG), &node, &peer);
    EQUAL(fi_sendmsg(node->ep, &(struct fi_msg){.addr = node->peer}, FI_COMMIT_COMPLETE), -FI_EBADFLAGS);
    EQUAL(fi_sendmsg(node->ep, &(struct fi_msg){.addr = node->peer}, FI_MULTICAST), -FI_EBADFLAGS);
    EQUAL(fi_recvmsg(node->ep, &(struct fi_msg){.addr = node->peer}, FI_AUTH_KEY), -FI_EBADFLAGS);
    MISSING(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.events = FI_CNTR_EVENTS_BYTES}, &counter, NULL));
    MISSING(fi_cq_open(node->domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_MUTEX_COND}, &cq, NULL));
    MISSING(fi_av_open(node->domain, &(struct fi_av_attr){.flags = FI_EVENT}, &av, NULL));
    MISSING(fi_control(&node->ep->fid, FI_DUP, &value));
    for (size_t at = 0; at < COUNT(options); at++)
        EQUAL(fi_setopt(&node->ep->fid, FI_OPT_ENDPOINT, options[at], &value, sizeof value), -FI_ENOPROTOOPT);
}
