/* fi_getinfo. The host has lo and eth0, which is 10.77.0.1/24. */

#include "support.h"

static int refusal(struct fi_info *hints, const char *node, const char *service, uint64_t flags)
{
    struct fi_info *info = hints;
    int result = fi_getinfo(API, node, service, flags, hints, &info);

    CHECK(!info);
    return result;
}

#define DECLINES(member, value) \
    do { \
        struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG); \
        hints->member = value; \
        EQUAL(refusal(hints, NULL, NULL, 0), -FI_ENODATA); \
    } while (0)

#define GRANTS(member, value) \
    do { \
        struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG); \
        hints->member = value; \
        EQUAL(discover(hints, NULL, NULL, 0)->member, value); \
    } while (0)

static const char *socket_text(const void *address)
{
    const struct sockaddr_in *v4 = address;
    const struct sockaddr_in6 *v6 = address;
    char host[INET6_ADDRSTRLEN], *text = zeros(64);

    CHECK(inet_ntop(v4->sin_family, v4->sin_family == AF_INET ? (void *)&v4->sin_addr : (void *)&v6->sin6_addr, host,
                    sizeof host));
    sprintf(text, "%s %d", host, ntohs(v4->sin_port));
    return text;
}

CASE(without_hints_every_type_is_listed_and_nothing_is_demanded)
{
    struct fi_info *list = discover(NULL, NULL, NULL, 0);
    int entries[FI_EP_RDM + 1] = {0};

    EQUAL(list->ep_attr->type, FI_EP_RDM);
    for (struct fi_info *info = list; info; info = info->next) {
        entries[info->ep_attr->type]++;
        SAME_TEXT(info->fabric_attr->prov_name, "selvedge");
        EQUAL(info->fabric_attr->api_version, API);
        EQUAL(info->mode | info->tx_attr->mode | info->rx_attr->mode | info->domain_attr->mr_mode, 0);
        EQUAL(info->tx_attr->inject_size, 4096);
        CHECK(info->src_addr && info->src_addrlen && !info->dest_addr);
    }
    /* With more than one, MPIs would give their ranks different entries. */
    EQUAL(entries[FI_EP_RDM], 1);
    CHECK(entries[FI_EP_MSG] && entries[FI_EP_DGRAM]);
}

/* A library that loads the plugin would like to put its own protocols on top, under names like "selvedge;ofi_rxm". */
CASE(only_our_own_entries_are_listed)
{
    for (struct fi_info *info = discover(hints_for(FI_EP_RDM, FI_MSG), NULL, NULL, 0); info; info = info->next)
        SAME_TEXT(info->fabric_attr->prov_name, "selvedge");
}

CASE(whatever_is_listed_can_be_asked_for_and_opened)
{
    for (struct fi_info *info = discover(NULL, NULL, NULL, 0); info; info = info->next) {
        struct fi_info *again = discover(free_at_end(fi_dupinfo(info)), NULL, NULL, 0);

        EQUAL(again->caps, info->caps);
        EQUAL(again->addr_format, info->addr_format);
        open_endpoint(open_domain(again));
    }
}

CASE(primary_capabilities_come_only_on_request)
{
    const uint64_t primary = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_NAMED_RX_CTX;
    const uint64_t modifiers = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
    struct fi_info *info = discover(hints_for(FI_EP_RDM, FI_TAGGED), NULL, NULL, 0);

    EQUAL(info->caps & (primary | modifiers | FI_SOURCE), FI_TAGGED | FI_SEND | FI_RECV);
    EQUAL(info->tx_attr->caps & (primary | modifiers), FI_TAGGED | FI_SEND);
    EQUAL(info->rx_attr->caps & (primary | modifiers), FI_TAGGED | FI_RECV);
    EQUAL(info->domain_attr->caps, FI_LOCAL_COMM | FI_REMOTE_COMM);

    info = discover(hints_for(FI_EP_RDM, FI_RMA | FI_WRITE), NULL, NULL, 0);
    EQUAL(info->caps & (primary | modifiers), FI_RMA | FI_WRITE);
}

CASE(hints_that_we_meet_are_granted)
{
    GRANTS(domain_attr->threading, FI_THREAD_DOMAIN);
    GRANTS(domain_attr->data_progress, FI_PROGRESS_AUTO);
    GRANTS(domain_attr->data_progress, FI_PROGRESS_MANUAL);
    GRANTS(domain_attr->resource_mgmt, FI_RM_DISABLED);
    GRANTS(domain_attr->av_type, FI_AV_MAP);
    GRANTS(domain_attr->mr_mode, FI_MR_BASIC);
    GRANTS(domain_attr->mr_mode, FI_MR_SCALABLE);
    GRANTS(tx_attr->op_flags, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    GRANTS(tx_attr->size, 100000);
    GRANTS(ep_attr->tx_ctx_cnt, 4);
    GRANTS(ep_attr->rx_ctx_cnt, FI_SHARED_CONTEXT);
    GRANTS(ep_attr->mem_tag_format, 0xff00ffff);
}

CASE(hints_that_we_cannot_meet_are_declined)
{
    DECLINES(caps, FI_MSG | FI_MULTICAST);
    DECLINES(caps, FI_COLLECTIVE);
    DECLINES(addr_format, FI_SOCKADDR_IB);
    DECLINES(ep_attr->type, 77);
    DECLINES(ep_attr->protocol, FI_PROTO_UDP);
    DECLINES(ep_attr->max_order_war_size, 4097);
    DECLINES(ep_attr->tx_ctx_cnt, 100000);
    DECLINES(tx_attr->inject_size, 4097);
    DECLINES(tx_attr->iov_limit, 1000);
    DECLINES(tx_attr->op_flags, FI_COMMIT_COMPLETE);
    DECLINES(tx_attr->comp_order, FI_ORDER_STRICT);
    DECLINES(tx_attr->tclass, fi_tc_dscp_set(46));
    DECLINES(rx_attr->comp_order, FI_ORDER_DATA);
    DECLINES(rx_attr->caps, FI_RMA_PMEM);
    DECLINES(domain_attr->threading, 77);
    DECLINES(domain_attr->cq_data_size, 9);
    DECLINES(domain_attr->mr_key_size, 9);
    DECLINES(domain_attr->auth_key_size, FI_AV_AUTH_KEY);
    DECLINES(domain_attr->name, strdup("mlx5_0"));
    DECLINES(fabric_attr->name, strdup("192.0.2.0/24"));
    DECLINES(fabric_attr->prov_name, strdup("verbs"));
}

CASE(an_inject_size_that_is_too_large)
{
    DECLINES(tx_attr->inject_size, 5000);
}

CASE(scalable_endpoints_and_shared_contexts_are_shown_only_to_those_who_ask)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_TAGGED);
    struct fi_domain_attr *usual = discover(hints, NULL, NULL, 0)->domain_attr;

    EQUAL(usual->max_ep_tx_ctx, 1);
    EQUAL(usual->max_ep_stx_ctx, 0);
    hints->caps |= FI_NAMED_RX_CTX;
    hints->ep_attr->tx_ctx_cnt = FI_SHARED_CONTEXT;
    struct fi_domain_attr *asked = discover(hints, NULL, NULL, 0)->domain_attr;
    CHECK(asked->max_ep_tx_ctx > 1 && asked->max_ep_rx_ctx > 1 && asked->max_ep_stx_ctx > 0);
}

CASE(modes_that_the_caller_offers_are_not_taken)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_RMA);

    hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_MSG_PREFIX | FI_ASYNC_IOV | FI_RX_CQ_DATA;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    struct fi_info *info = discover(hints, NULL, NULL, 0);
    EQUAL(info->mode, 0);
    EQUAL(info->domain_attr->mr_mode, 0);
}

CASE(node_and_service_name_the_destination_or_the_source)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG);
    struct fi_info *info = discover(hints, "10.77.0.2", "7000", FI_NUMERICHOST);

    EQUAL(info->addr_format, FI_SOCKADDR_IN);
    EQUAL(info->dest_addrlen, sizeof(struct sockaddr_in));
    SAME_TEXT(socket_text(info->dest_addr), "10.77.0.2 7000");
    SAME_TEXT(socket_text(info->src_addr), "10.77.0.1 0");
    SAME_TEXT(info->domain_attr->name, "eth0");
    SAME_TEXT(info->fabric_attr->name, "10.77.0.0/24");

    info = discover(hints, "127.0.0.1", "7000", FI_SOURCE);
    SAME_TEXT(socket_text(info->src_addr), "127.0.0.1 7000");
    SAME_TEXT(info->domain_attr->name, "lo");
    CHECK(!info->dest_addr);

    SAME_TEXT(socket_text(discover(hints, NULL, "7000", FI_SOURCE)->src_addr), "0.0.0.0 7000");
    SAME_TEXT(socket_text(discover(hints, "fi_sockaddr://127.0.0.1:7001?qos=3", NULL, 0)->dest_addr), "127.0.0.1 7001");
}

CASE(addresses_come_in_the_format_that_was_asked_for)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG);

    hints->addr_format = FI_ADDR_STR;
    struct fi_info *info = discover(hints, "10.77.0.2", "7000", 0);
    SAME_TEXT(info->dest_addr, "fi_sockaddr_in://10.77.0.2:7000");
    EQUAL(info->dest_addrlen, strlen(info->dest_addr) + 1);

    hints->addr_format = FI_SOCKADDR;
    EQUAL(discover(hints, "10.77.0.2", "7000", 0)->addr_format, FI_SOCKADDR_IN);
    hints->addr_format = FI_SOCKADDR_IP;
    EQUAL(discover(hints, "10.77.0.2", "7000", 0)->addr_format, FI_SOCKADDR_IP);
    hints->addr_format = FI_SOCKADDR_IN6;
    EQUAL(refusal(hints, "10.77.0.2", "7000", 0), -FI_ENODATA);
}

CASE(a_domain_is_an_interface)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG);

    hints->addr_format = FI_SOCKADDR_IN;
    SAME_TEXT(discover(hints, NULL, NULL, 0)->domain_attr->name, "eth0");
    hints->domain_attr->name = strdup("lo");
    struct fi_info *info = discover(hints, NULL, NULL, 0);
    SAME_TEXT(socket_text(info->src_addr), "127.0.0.1 0");
    CHECK(!info->next);
}

CASE(tcp_and_shm_are_names_for_those_who_ask)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG);
    struct node *a, *b;

    hints->fabric_attr->prov_name = strdup("tcp");
    hints->ep_attr->protocol = FI_PROTO_XNET;
    open_pair(hints, &a, &b);
    SAME_TEXT(a->info->fabric_attr->prov_name, "tcp");
    exchange(a, b);

    setenv("FI_PROVIDER", "shm", 1);
    EQUAL(refusal(hints, NULL, NULL, 0), -FI_ENODATA);
    open_pair(hints_for(FI_EP_RDM, FI_MSG), &a, &b);
    SAME_TEXT(a->info->fabric_attr->prov_name, "shm");
    exchange(a, b);

    setenv("FI_PROVIDER", "^selvedge", 1);
    EQUAL(refusal(NULL, NULL, NULL, 0), -FI_ENODATA);
}

/* MPICH and Intel MPI ask for all that this call lists. */
CASE(a_survey_with_version_zero)
{
    struct fi_info *info;

    OK(fi_getinfo(0, NULL, NULL, 0, NULL, &info));
    EQUAL(free_at_end(info)->caps & (FI_TAGGED | FI_TRIGGER | FI_SOURCE), FI_TAGGED);
    puts(fi_tostr(&info->caps, FI_TYPE_CAPS));
}

CASE(providers_can_be_listed_alone)
{
    struct fi_info *info = discover(NULL, NULL, NULL, FI_PROV_ATTR_ONLY);

    SAME_TEXT(info->fabric_attr->prov_name, "selvedge");
    CHECK(!info->next && !info->caps && info->fabric_attr->prov_version);
}

CASE(bad_arguments_are_refused)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG), *info;

    EQUAL(fi_getinfo(API, NULL, NULL, 0, hints, NULL), -FI_EINVAL);
    EQUAL(fi_getinfo(FI_VERSION(2, 7), NULL, NULL, 0, hints, &info), -FI_ENOSYS);
    EQUAL(refusal(hints, NULL, NULL, FI_INJECT), -FI_EBADFLAGS);
    EQUAL(refusal(hints_for(FI_EP_RDM, FI_MSG | FI_SOURCE_ERR), NULL, NULL, 0), -FI_EBADFLAGS);
    EQUAL(refusal(hints, "localhost", NULL, FI_NUMERICHOST), -FI_ENODATA);
    EQUAL(refusal(hints, "127.0.0.1", "65536", 0), -FI_ENODATA);
    EQUAL(refusal(hints, "10.77.0.9", "7000", FI_SOURCE), -FI_ENODATA);
    EQUAL(refusal(hints, "selvedge://00", NULL, 0), -FI_ENODATA);
    EQUAL(refusal(hints, "fi_sockaddr://127.0.0.1:7000", "7000", 0), -FI_ENODATA);

    hints->addr_format = FI_SOCKADDR_IN;
    hints->src_addr = calloc(1, hints->src_addrlen = 4);
    *(sa_family_t *)hints->src_addr = AF_INET; /* and cut off after the port */
    EQUAL(refusal(hints, NULL, NULL, 0), -FI_ENODATA);
}
