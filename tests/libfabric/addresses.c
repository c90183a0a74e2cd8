/* Address vectors, and addresses in the forms that callers build. */

#include "support.h"

static struct fi_info *hints_in(uint32_t format, uint64_t caps)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG | caps);

    hints->addr_format = format;
    return hints;
}

static struct node *serve(struct fi_info *hints, const char *node, const char *service)
{
    return enable(open_domain(discover(hints, node, service, FI_SOURCE)));
}

static const char *text_of(struct node *node, fi_addr_t address)
{
    struct name name = {.len = sizeof name.bytes};
    size_t room = 256;

    OK(fi_av_lookup(node->av, address, name.bytes, &name.len));
    return fi_av_straddr(node->av, name.bytes, zeros(room), &room);
}

static void talk_both_ways(struct node *a, struct node *b)
{
    exchange(a, b);
    exchange(b, a);
}

CASE(every_format_and_both_types_of_vector_carry_messages)
{
    const uint32_t formats[] = {FI_FORMAT_UNSPEC, FI_SOCKADDR, FI_SOCKADDR_IN, FI_ADDR_STR};
    const size_t lengths[] = {56, sizeof(struct sockaddr_in), sizeof(struct sockaddr_in)};

    for (size_t at = 0; at < COUNT(formats); at++) {
        struct node *a = open_domain(discover(hints_in(formats[at], 0), NULL, NULL, 0));
        struct node *b = open_node(hints_in(formats[at], 0));

        a->av = open_av(a, (struct fi_av_attr){.type = FI_AV_MAP});
        introduce(enable(a), b);
        talk_both_ways(a, b);
        struct name name = name_of(&a->ep->fid);
        EQUAL(name.len, formats[at] == FI_ADDR_STR ? strlen(name.bytes) + 1 : lengths[at]);
    }
}

CASE(ipv6_carries_messages)
{
    struct node *server = serve(hints_in(FI_SOCKADDR_IN6, 0), "::1", "7000");
    struct node *client = enable(open_domain(discover(hints_in(FI_FORMAT_UNSPEC, 0), "::1", "7000", 0)));

    EQUAL(client->info->addr_format, FI_SOCKADDR_IN6);
    EQUAL(fi_av_insert(client->av, client->info->dest_addr, 1, &client->peer, 0, NULL), 1);
    server->peer = insert(server, name_of(&client->ep->fid));
    talk_both_ways(client, server);
    SAME_TEXT(text_of(client, client->peer), "fi_sockaddr_in6://[::1]:7000");
}

CASE(a_table_fills_its_lowest_gap_and_an_address_can_come_back)
{
    struct node *a = open_node(hints_in(FI_FORMAT_UNSPEC, 0)), *others[3];
    char names[3][56], found[56];
    size_t len = sizeof found;

    for (int at = 0; at < 3; at++) {
        others[at] = open_node(a->info);
        memcpy(names[at], name_of(&others[at]->ep->fid).bytes, 56);
    }
    EQUAL(fi_av_insert(a->av, names, 3, NULL, 0, NULL), 3);
    OK(fi_av_lookup(a->av, 2, found, &len));
    CHECK(len == 56 && !memcmp(found, names[2], len));

    a->peer = 1;
    exchange(a, others[1]);
    OK(fi_av_remove(a->av, &a->peer, 1, 0));
    EQUAL(fi_av_lookup(a->av, 1, found, &len), -FI_EINVAL);
    EQUAL(fi_inject(a->ep, "", 1, 1), -FI_EINVAL);
    EQUAL(fi_av_remove(a->av, &a->peer, 1, 0), -FI_EINVAL);
    EQUAL(insert(a, name_of(&others[1]->ep->fid)), 1);
    exchange(a, others[1]);
}

CASE(a_short_buffer_learns_the_length_that_it_needs)
{
    struct node *a, *b;
    char *room = zeros(64);
    size_t len = 4;

    open_pair(hints_in(FI_FORMAT_UNSPEC, 0), &a, &b);
    EQUAL(fi_getname(&a->ep->fid, room, &len), -FI_ETOOSMALL);
    EQUAL(len, 56);
    len = 4;
    OK(fi_av_lookup(a->av, a->peer, room, &len));
    CHECK(len == 56 && is_zero(room + 4, 60));
    len = 4;
    SAME_TEXT(fi_av_straddr(a->av, name_of(&b->ep->fid).bytes, room, &len), "sel");
    EQUAL(len, strlen(text_of(a, a->peer)) + 1);
}

CASE(peers_can_be_inserted_by_name)
{
    struct node *server = serve(hints_in(FI_SOCKADDR_IN, 0), NULL, "7000");
    struct node *client = open_node(hints_in(FI_SOCKADDR_IN, 0));
    fi_addr_t range[4];

    EQUAL(fi_av_insertsvc(client->av, "localhost", "7000", &client->peer, 0, NULL), 1);
    exchange(client, server);
    EQUAL(fi_av_insertsvc(client->av, "fi_sockaddr_in://10.77.0.1:7000", NULL, &client->peer, 0, NULL), 1);
    exchange(client, server);

    EQUAL(fi_av_insertsym(client->av, "10.77.0.8", 2, "5000", 2, range, 0, NULL), 4);
    SAME_TEXT(text_of(client, range[1]), "fi_sockaddr_in://10.77.0.8:5001");
    SAME_TEXT(text_of(client, range[2]), "fi_sockaddr_in://10.77.0.9:5000");
}

CASE(a_bad_address_fails_alone)
{
    struct node *node = open_node(hints_in(FI_FORMAT_UNSPEC, 0));
    char names[3][56] = {0};
    fi_addr_t addresses[3];
    int errors[3] = {1, 0, 1};

    memcpy(names[0], name_of(&node->ep->fid).bytes, 56);
    memset(names[1], 0x55, 56);
    memcpy(names[2], name_of(&open_node(node->info)->ep->fid).bytes, 56);
    EQUAL(fi_av_insert(node->av, names, 3, addresses, FI_SYNC_ERR, errors), 2);
    CHECK(!errors[0] && errors[1] && !errors[2]);
    CHECK(addresses[0] == 0 && addresses[1] == FI_ADDR_NOTAVAIL && addresses[2] == 1);
}

CASE(an_endpoint_takes_the_name_that_it_is_given)
{
    struct sockaddr_in wanted = {AF_INET, htons(7123), {htonl(INADDR_LOOPBACK)}};
    struct node *named = open_domain(discover(hints_in(FI_SOCKADDR_IN, 0), NULL, NULL, 0));
    struct node *client = open_node(named->info);

    OK(fi_setname(&open_endpoint(named)->fid, &wanted, sizeof wanted));
    enable(named);
    CHECK(!memcmp(name_of(&named->ep->fid).bytes, &wanted, sizeof wanted));
    EQUAL(fi_av_insert(client->av, &wanted, 1, &client->peer, 0, NULL), 1);
    exchange(client, named);
}

CASE(a_server_answers_a_client_that_it_has_never_heard_of)
{
    const uint32_t formats[] = {FI_SOCKADDR_IN, FI_FORMAT_UNSPEC};

    for (size_t at = 0; at < COUNT(formats); at++) {
        struct node *server = open_node(hints_in(formats[at], FI_SOURCE | FI_SOURCE_ERR));
        struct node *client = open_node(hints_in(formats[at], 0));
        char *in = zeros(8);
        fi_addr_t source;

        client->peer = insert(client, name_of(&server->ep->fid));
        POST(fi_recv(server->ep, in, 8, NULL, FI_ADDR_UNSPEC, in));
        POST(fi_inject(client->ep, "hello", 6, client->peer));
        struct fi_cq_err_entry stranger = FAILED(server, in, FI_EADDRNOTAVAIL);
        SAME_TEXT(in, "hello");
        EQUAL(stranger.len, 6);
        EQUAL(fi_av_insert(server->av, stranger.err_data, 1, &server->peer, 0, NULL), 1);
        exchange(server, client);

        POST(fi_recv(server->ep, in, 8, NULL, FI_ADDR_UNSPEC, in));
        POST(fi_inject(client->ep, "again", 6, client->peer));
        DONE_FROM(server, in, &source);
        EQUAL(source, server->peer);
    }
}

CASE(the_source_is_unknown_then_an_address_then_the_callers_own_number)
{
    struct fi_info *info = discover(hints_in(FI_FORMAT_UNSPEC, FI_SOURCE | FI_AV_USER_ID), NULL, NULL, 0);
    struct node *numbering = open_domain(info), *plain = open_node(hints_in(FI_FORMAT_UNSPEC, FI_SOURCE));
    fi_addr_t source;

    numbering->av = open_av(numbering, (struct fi_av_attr){.flags = FI_AV_USER_ID});
    enable(numbering)->peer = insert(numbering, name_of(&plain->ep->fid));
    for (int known = 0; known < 2; known++) {
        if (known)
            plain->peer = insert(plain, name_of(&numbering->ep->fid));
        POST(fi_recv(plain->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
        POST(fi_inject(numbering->ep, NULL, 0, numbering->peer));
        DONE_FROM(plain, NULL, &source);
        EQUAL(source, known ? plain->peer : FI_ADDR_NOTAVAIL);
    }

    OK(fi_av_set_user_id(numbering->av, numbering->peer, 4242, 0));
    POST(fi_recv(numbering->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
    POST(fi_inject(plain->ep, NULL, 0, plain->peer));
    DONE_FROM(numbering, NULL, &source);
    EQUAL(source, 4242);
}

CASE(a_peer_must_know_the_auth_key)
{
    const char *keys[] = {"right", "right", "wrong"};
    struct node *nodes[COUNT(keys)];

    for (size_t at = 0; at < COUNT(keys); at++) {
        struct fi_info *hints = hints_in(FI_SOCKADDR_IN, 0);

        hints->domain_attr->auth_key = (uint8_t *)strdup(keys[at]);
        hints->domain_attr->auth_key_size = strlen(keys[at]);
        nodes[at] = open_node(hints);
        nodes[at]->peer = insert(nodes[at], name_of(&nodes[0]->ep->fid));
    }
    exchange(nodes[1], nodes[0]);

    struct fi_msg message = {.addr = nodes[2]->peer, .context = &message};
    POST(fi_recv(nodes[0]->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, NULL));
    POST(fi_sendmsg(nodes[2]->ep, &message, FI_TRANSMIT_COMPLETE));
    FAILED(nodes[2], &message, FI_EHOSTUNREACH);
    QUIET(nodes[0]);
}
