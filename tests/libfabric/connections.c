/* Connected endpoints and event queues. */

#include "support.h"

#include <poll.h>

#define CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC)

struct event {
    struct fi_eq_cm_entry *entry;
    size_t data_len;
};

static struct node *listening;
static struct fid_pep *listener;
static struct fid_eq *events; /* of all the endpoints of the server */

static struct fid_eq *open_events(struct node *node, uint64_t flags)
{
    struct fid_eq *queue;

    OK(fi_eq_open(node->fabric, &(struct fi_eq_attr){.flags = flags, .wait_obj = FI_WAIT_FD}, &queue, NULL));
    close_at_end(&queue->fid);
    return queue;
}

static struct event await(struct fid_eq *queue, uint32_t kind, struct fid *about)
{
    struct fi_eq_cm_entry *entry = zeros(2048);
    uint32_t found;
    ssize_t len = fi_eq_sread(queue, &found, entry, 2048, FOREVER, 0);

    EQUAL(len < 0 ? len : found, kind);
    CHECK(entry->fid == about);
    return (struct event){entry, len - sizeof *entry};
}

static struct fi_eq_err_entry await_error(struct fid_eq *queue, struct fid *about)
{
    struct fi_eq_err_entry error = {0};
    uint32_t kind;

    EQUAL(fi_eq_sread(queue, &kind, zeros(2048), 2048, FOREVER, 0), -FI_EAVAIL);
    EQUAL(fi_eq_readerr(queue, &error, 0), sizeof error);
    CHECK(error.fid == about);
    return error;
}

static void start_listening(void)
{
    listening = open_domain(discover(hints_for(FI_EP_MSG, CAPS), NULL, "7000", FI_SOURCE));
    events = open_events(listening, 0);
    OK(fi_passive_ep(listening->fabric, listening->info, &listener, NULL));
    close_at_end(&listener->fid);
    OK(fi_pep_bind(listener, &events->fid, 0));
    OK(fi_control(&listener->fid, FI_BACKLOG, &(int){16}));
    OK(fi_listen(listener));
}

static struct node *dial(struct fid_eq **queue, const void *data, size_t len)
{
    struct node *client = open_domain(discover(hints_for(FI_EP_MSG, CAPS), "127.0.0.1", "7000", 0));

    *queue = open_events(client, 0);
    OK(fi_ep_bind(open_endpoint(client), &(*queue)->fid, 0));
    OK(fi_connect(enable(client)->ep, client->info->dest_addr, data, len));
    return client;
}

/* An endpoint for the request, in the listener's domain and not yet enabled. */
static struct node *answer(struct event request)
{
    struct node *server = zeros(sizeof *server);

    *server = *listening;
    server->info = free_at_end(request.entry->info);
    OK(fi_ep_bind(open_endpoint(server), &events->fid, 0));
    return server;
}

static struct fid_eq *connect_pair(struct node **client, struct node **server)
{
    struct fid_eq *client_events;

    *client = dial(&client_events, NULL, 0);
    *server = enable(answer(await(events, FI_CONNREQ, &listener->fid)));
    OK(fi_accept((*server)->ep, NULL, 0));
    await(events, FI_CONNECTED, &(*server)->ep->fid);
    await(client_events, FI_CONNECTED, &(*client)->ep->fid);
    return client_events;
}

CASE(connection_data_goes_both_ways_and_a_receive_may_come_first)
{
    struct fid_eq *client_events;
    size_t most, len = sizeof most;
    char *in = zeros(8);

    start_listening();
    OK(fi_getopt(&listener->fid, FI_OPT_ENDPOINT, FI_OPT_CM_DATA_SIZE, &most, &len));
    struct node *client = dial(&client_events, patterned(most, 1), most);
    struct event request = await(events, FI_CONNREQ, &listener->fid);
    CHECK(request.data_len == most && has_pattern(request.entry->data, most, 1));

    struct node *server = enable(answer(request));
    POST(fi_recv(server->ep, in, 8, NULL, 0, in));
    OK(fi_accept(server->ep, patterned(most, 2), most));
    struct event accepted = await(client_events, FI_CONNECTED, &client->ep->fid);
    CHECK(accepted.data_len == most && has_pattern(accepted.entry->data, most, 2));
    await(events, FI_CONNECTED, &server->ep->fid);

    POST(fi_inject(client->ep, "first", 6, 0));
    DONE(server, in);
    SAME_TEXT(in, "first");

    struct sockaddr_in peer;
    len = sizeof peer;
    OK(fi_getpeer(client->ep, &peer, &len));
    EQUAL(ntohs(peer.sin_port), 7000);
    EQUAL(ntohs(((struct sockaddr_in *)name_of(&listener->fid).bytes)->sin_port), 7000);
}

CASE(the_server_sees_each_client_under_the_name_that_it_has)
{
    struct sockaddr_in seen[2];

    start_listening();
    for (size_t at = 0; at < COUNT(seen); at++) {
        struct node *client, *server;
        size_t len = sizeof *seen;

        connect_pair(&client, &server);
        OK(fi_getpeer(server->ep, &seen[at], &len));
        CHECK(seen[at].sin_port && !memcmp(&seen[at], name_of(&client->ep->fid).bytes, sizeof *seen));
    }
    CHECK(seen[0].sin_port != seen[1].sin_port);
}

CASE(a_connection_carries_every_kind_of_transfer)
{
    struct node *client, *server;
    uint64_t counter = 40, two = 2, old;

    start_listening();
    connect_pair(&client, &server);
    for (size_t at = 0; at < COUNT(SIZES); at++) {
        size_t len = SIZES[at];
        char *in = zeros(len), *back = zeros(len);

        POST(fi_trecv(server->ep, in, len, NULL, 0, at, 0, in));
        POST(fi_tsend(client->ep, patterned(len, at), len, NULL, 0, at, NULL));
        DONE(server, in);
        DONE(client, NULL);
        expose(server, in, len, FI_REMOTE_READ, at);
        POST(fi_read(client->ep, back, len, NULL, 0, 0, at, back));
        DONE(client, back);
        CHECK(has_pattern(back, len, at));
    }
    expose(client, &counter, sizeof counter, FI_REMOTE_READ | FI_REMOTE_WRITE, 1);
    POST(fi_fetch_atomic(server->ep, &two, 1, NULL, &old, NULL, 0, 0, 1, FI_UINT64, FI_SUM, &old));
    DONE(server, &old);
    CHECK(old == 40 && counter == 42);
}

CASE(connections_do_not_see_each_others_messages)
{
    struct node *clients[3], *servers[3];

    start_listening();
    for (int at = 0; at < 3; at++)
        connect_pair(&clients[at], &servers[at]);
    for (int at = 0; at < 3; at++)
        POST(fi_inject(clients[at]->ep, &at, sizeof at, 0));
    for (int at = 2, number; at >= 0; at--) {
        POST(fi_recv(servers[at]->ep, &number, sizeof number, NULL, 0, NULL));
        DONE(servers[at], NULL);
        EQUAL(number, at);
    }
}

CASE(connections_can_share_a_receive_context)
{
    struct fid_eq *client_events;
    struct fid_ep *shared;
    int seen = 0, number;

    start_listening();
    listening->cq = open_cq(listening, (struct fi_cq_attr){0});
    OK(fi_srx_context(listening->domain, listening->info->rx_attr, &shared, NULL));
    close_at_end(&shared->fid);
    for (int bit = 1; bit <= 2; bit++) {
        struct node *client = dial(&client_events, NULL, 0);
        struct event request = await(events, FI_CONNREQ, &listener->fid);

        request.entry->info->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
        struct node *server = answer(request);
        OK(fi_ep_bind(server->ep, &shared->fid, 0));
        OK(fi_accept(enable(server)->ep, NULL, 0));
        await(events, FI_CONNECTED, &server->ep->fid);
        await(client_events, FI_CONNECTED, &client->ep->fid);
        POST(fi_inject(client->ep, &bit, sizeof bit, 0));
    }
    for (int both = 0; both < 2; both++) {
        POST(fi_recv(shared, &number, sizeof number, NULL, FI_ADDR_UNSPEC, NULL));
        DONE(listening, NULL);
        seen |= number;
    }
    EQUAL(seen, 3);
}

CASE(a_rejection_carries_its_data)
{
    struct fid_eq *client_events;
    char text[128];

    start_listening();
    struct node *client = dial(&client_events, NULL, 0);
    struct fi_info *request = free_at_end(await(events, FI_CONNREQ, &listener->fid).entry->info);
    OK(fi_reject(listener, request->handle, "full", 5));

    struct fi_eq_err_entry error = await_error(client_events, &client->ep->fid);
    EQUAL(error.err, FI_ECONNREFUSED);
    EQUAL(error.err_data_size, 5);
    SAME_TEXT(error.err_data, "full");
    CHECK(strlen(fi_eq_strerror(client_events, error.prov_errno, error.err_data, text, sizeof text)));
    CHECK(fi_inject(client->ep, "", 1, 0) < 0);
}

CASE(connecting_to_nobody_fails)
{
    struct fid_eq *client_events;

    setenv("SELVEDGE_NETWORK_TIMEOUT", "300ms", 1);
    struct node *client = dial(&client_events, NULL, 0);
    EQUAL(await_error(client_events, &client->ep->fid).err, FI_ECONNREFUSED);
}

CASE(a_shutdown_follows_the_last_message)
{
    struct node *client, *server;
    char *in = zeros(8);

    start_listening();
    connect_pair(&client, &server);
    POST(fi_recv(server->ep, in, 8, NULL, 0, in));
    POST(fi_inject(client->ep, "last", 5, 0));
    OK(fi_shutdown(client->ep, 0));
    await(events, FI_SHUTDOWN, &server->ep->fid);
    DONE(server, in);
    SAME_TEXT(in, "last");
    EQUAL(fi_inject(server->ep, "", 1, 0), -FI_ENOTCONN);
    EQUAL(fi_inject(client->ep, "", 1, 0), -FI_ENOTCONN);
}

CASE(closing_an_endpoint_shuts_its_connection_down)
{
    struct node *client, *server;

    start_listening();
    struct fid_eq *client_events = connect_pair(&client, &server);
    close_now(&server->ep->fid);
    await(client_events, FI_SHUTDOWN, &client->ep->fid);
}

CASE(a_port_has_one_listener_and_data_has_a_limit)
{
    struct fid_pep *second;
    int result;

    start_listening();
    if (!(result = fi_passive_ep(listening->fabric, listening->info, &second, NULL))) {
        close_at_end(&second->fid);
        OK(fi_pep_bind(second, &events->fid, 0));
        result = fi_listen(second);
    }
    EQUAL(result, -FI_EADDRINUSE);

    struct node *client = open_domain(discover(hints_for(FI_EP_MSG, CAPS), "127.0.0.1", "7000", 0));
    OK(fi_ep_bind(open_endpoint(client), &open_events(client, 0)->fid, 0));
    EQUAL(fi_inject(enable(client)->ep, "", 1, 0), -FI_ENOTCONN);
    EQUAL(fi_connect(client->ep, client->info->dest_addr, zeros(MiB), MiB), -FI_EINVAL);
    EQUAL(fi_accept(client->ep, NULL, 0), -FI_EOPBADSTATE);
}

CASE(a_caller_can_write_peek_and_wait_for_its_own_events)
{
    struct node *node = open_domain(discover(hints_for(FI_EP_MSG, CAPS), NULL, NULL, 0));
    struct fid_eq *queue = open_events(node, FI_WRITE);
    struct fi_eq_entry written = {.data = 7}, entry;
    struct pollfd wanted = {.events = POLLIN};
    uint32_t kind;

    OK(fi_control(&queue->fid, FI_GETWAIT, &wanted.fd));
    EQUAL(fi_eq_read(queue, &kind, &entry, sizeof entry, 0), -FI_EAGAIN);
    EQUAL(fi_eq_sread(queue, &kind, &entry, sizeof entry, 5, 0), -FI_EAGAIN);
    OK(fi_trywait(node->fabric, &(struct fid *){&queue->fid}, 1));

    EQUAL(fi_eq_write(queue, FI_NOTIFY, &written, sizeof written, 0), sizeof written);
    EQUAL(poll(&wanted, 1, FOREVER), 1);
    EQUAL(fi_eq_read(queue, &kind, &entry, sizeof entry, FI_PEEK), sizeof entry);
    EQUAL(fi_eq_read(queue, &kind, &entry, sizeof entry, 0), sizeof entry);
    CHECK(kind == FI_NOTIFY && entry.data == 7);
    EQUAL(fi_eq_read(queue, &kind, &entry, sizeof entry, 0), -FI_EAGAIN);

    OK(fi_domain_bind(node->domain, &queue->fid, 0));
    EQUAL(fi_close(&queue->fid), -FI_EBUSY);
    close_now(&node->domain->fid);
}
