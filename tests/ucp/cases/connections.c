/* Listeners, closing, and the deaths of peers. */
#include "support.h"

#include <arpa/inet.h>

static ucp_listener_h listener;
static ucp_conn_request_h offered;
static struct sockaddr_in server;
static struct failure failure;

static void keep_request(ucp_conn_request_h request, void *unused)
{
    offered = request;
}

static ucp_listener_params_t listening(void)
{
    return (ucp_listener_params_t){
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&server, sizeof server},
        .conn_handler.cb = keep_request,
    };
}

/* The first process listens, and both learn where. */
static void listen_with(ucp_listener_params_t params)
{
    start_strangers();
    if (first) {
        ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
        server = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
        OK(ucp_listener_create(worker, &params, &listener));
        OK(ucp_listener_query(listener, &attr));
        memcpy(&server, &attr.sockaddr, sizeof server);
        tell(&server, sizeof server);
    } else {
        hear(&server, sizeof server);
    }
}

static void dial(void)
{
    ucp_ep_params_t params = watched(&failure);
    params.field_mask |= UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
    params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
    params.sockaddr = (ucs_sock_addr_t){(struct sockaddr *)&server, sizeof server};
    OK(ucp_ep_create(worker, &params, &ep));
}

static void accept_offered(void)
{
    ucp_ep_params_t params = watched(&failure);
    UNTIL(offered);
    params.field_mask |= UCP_EP_PARAM_FIELD_CONN_REQUEST;
    params.conn_request = offered;
    OK(ucp_ep_create(worker, &params, &ep));
}

static void greet(void)
{
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    char text[3];
    size_t length;
    DONE(ucp_stream_send_nbx(ep, "hi", 3, &PLAIN));
    DONE(ucp_stream_recv_nbx(ep, text, sizeof text, &length, &all));
    CHECK(!strcmp(text, "hi"));
}

static void start_connected(void)
{
    listen_with(listening());
    first ? accept_offered() : dial();
    greet();
}

static void abandon_ep(void)
{
    DONE(ucp_ep_close_nbx(ep, &FORCE));
    ep = NULL;
}

CASE(a_connection_knows_its_client_and_its_ends)
{
    worker_params.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID;
    worker_params.client_id = 0x1122334455667788;
    listen_with(listening());
    ucp_conn_request_attr_t request = {
        .field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR | UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID,
    };
    if (first) {
        UNTIL(offered);
        OK(ucp_conn_request_query(offered, &request));
        EQUAL(request.client_id, worker_params.client_id);
        accept_offered();
        ucp_listener_destroy(listener);
    } else {
        dial();
    }
    greet();

    ucp_ep_attr_t ends = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    OK(ucp_ep_query(ep, &ends));
    CHECK(!memcmp(first ? &ends.local_sockaddr : &ends.remote_sockaddr, &server, sizeof server));
    CHECK(!first || !memcmp(&ends.remote_sockaddr, &request.client_address, sizeof server));
}

CASE(a_client_chooses_its_address_and_the_server_knows_it_at_once)
{
    struct sockaddr_in source = {.sin_family = AF_INET, .sin_port = htons(7001), .sin_addr.s_addr = inet_addr("127.0.0.9")};
    listen_with(listening());
    if (first) {
        ucp_ep_attr_t ends = {.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
        accept_offered();
        OK(ucp_ep_query(ep, &ends));
        CHECK(!memcmp(&ends.remote_sockaddr, &source, sizeof source));
    } else {
        ucp_ep_params_t params = watched(&failure);
        params.field_mask |= UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
        params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER;
        params.sockaddr = (ucs_sock_addr_t){(struct sockaddr *)&server, sizeof server};
        params.local_sockaddr = (ucs_sock_addr_t){(struct sockaddr *)&source, sizeof source};
        OK(ucp_ep_create(worker, &params, &ep));
    }
    greet();
}

static void take_endpoint(ucp_ep_h accepted, void *unused)
{
    ucp_ep_params_t params = watched(&failure);
    ep = accepted;
    DONE(ucp_ep_modify_nb(ep, &params));
    ucp_listener_destroy(listener);
}

CASE(an_older_listener_accepts_by_itself)
{
    ucp_listener_params_t params = listening();
    params.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER;
    params.accept_handler.cb = take_endpoint;
    listen_with(params);
    if (!first)
        dial();
    UNTIL(ep);
    greet();
    if (first) {
        UNTIL(failure.calls);
    } else {
        ucp_ep_destroy(ep);
        ep = NULL;
    }
}

CASE(a_rejected_client_is_told_so)
{
    listen_with(listening());
    if (first) {
        UNTIL(offered);
        OK(ucp_listener_reject(listener, offered));
    } else {
        dial();
        EQUAL(finish(ucp_ep_flush_nbx(ep, &PLAIN)), UCS_ERR_REJECTED);
        UNTIL(failure.calls);
        EQUAL(failure.status, UCS_ERR_REJECTED);
        abandon_ep();
    }
}

CASE(a_port_is_busy_while_it_is_listened_on_and_unreachable_after)
{
    listen_with(listening());
    ucp_listener_params_t same = listening();
    if (!first)
        EQUAL(ucp_listener_create(worker, &same, &listener), UCS_ERR_BUSY);
    barrier();
    if (first)
        ucp_listener_destroy(listener);
    barrier();
    dial();
    UNTIL(failure.calls);
    EQUAL(failure.status, UCS_ERR_UNREACHABLE);
    abandon_ep();
}

CASE(a_flushing_close_delivers_the_stream_before_its_end)
{
    start_connected();
    if (first) {
        ucp_request_free(ucp_stream_send_nbx(ep, patterned(LARGE, 1), LARGE, &PLAIN));
        close_ep();
        EQUAL(failure.calls, 0);
    } else {
        ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
        unsigned char *in = kept(malloc(LARGE));
        size_t length;
        UNTIL(failure.calls);
        EQUAL(failure.status, UCS_ERR_CONNECTION_RESET);
        DONE(ucp_stream_recv_nbx(ep, in, LARGE, &length, &all));
        CHECK(has_pattern(in, LARGE, 1));
        EQUAL(finish(ucp_stream_recv_nbx(ep, in, 1, &length, &all)), UCS_ERR_CONNECTION_RESET);
    }
}

CASE(a_forced_close_cancels_what_is_unfinished)
{
    start_connected();
    if (first) {
        void *unmatched = ucp_tag_send_nbx(ep, kept(malloc(LARGE)), LARGE, 1, &PLAIN);
        CHECK(ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FORCE) == NULL);
        ep = NULL;
        EQUAL(ucp_request_check_status(unmatched), UCS_ERR_CANCELED);
    } else {
        UNTIL(failure.calls);
    }
}

CASE(a_worker_can_be_reached_again_after_a_close)
{
    start_pair();
    greet();
    DONE(ucp_disconnect_nb(ep));
    ep = connect_to(far_address, (ucp_ep_params_t){0});
    greet();
    abandon_ep();
    ep = connect_to(far_address, (ucp_ep_params_t){0});
    greet();

    /* Unless the close had to stop an operation. */
    barrier();
    void *unmatched = first ? ucp_tag_send_sync_nbx(ep, NULL, 0, 1, &PLAIN) : NULL;
    abandon_ep();
    EQUAL(finish(unmatched), first ? UCS_ERR_CANCELED : UCS_OK);
}

static void outlive_the_second(void)
{
    size_t length;
    char byte;
    void *send = NULL, *stream = NULL;
    if (first) {
        send = ucp_tag_send_nbx(ep, kept(calloc(LARGE, 1)), LARGE, 1, &PLAIN);
        stream = ucp_stream_recv_nbx(ep, &byte, 1, &length, &PLAIN);
    } else {
        DONE(ucp_tag_send_nbx(ep, "!", 1, 2, &PLAIN));
        DONE(ucp_ep_flush_nbx(ep, &PLAIN));
    }
    second_dies();
    UNTIL(failure.calls);
    EQUAL(failure.status, UCS_ERR_CONNECTION_RESET);
    EQUAL(finish(send), UCS_ERR_CONNECTION_RESET);
    EQUAL(finish(stream), UCS_ERR_CONNECTION_RESET);
    EQUAL(finish(ucp_tag_send_nbx(ep, "?", 1, 1, &PLAIN)), UCS_ERR_CONNECTION_RESET);
    EQUAL(finish(ucp_ep_flush_nbx(ep, &PLAIN)), UCS_ERR_CONNECTION_RESET);
    DONE(ucp_tag_recv_nbx(worker, &byte, 1, 2, EXACT, &PLAIN));
    EQUAL(byte, '!');
    EQUAL(failure.calls, 1);
}

CASE(a_death_fails_a_connection)
{
    start_connected();
    outlive_the_second();
}

CASE(a_death_fails_every_endpoint_to_that_worker)
{
    start_strangers();
    struct failure idle = {0}, late = {0};
    ep = connect_to(far_address, watched(&failure));
    connect_to(far_address, watched(&idle));
    outlive_the_second();
    EQUAL(idle.calls, 1);
    connect_to(far_address, watched(&late));
    UNTIL(late.calls);
    EQUAL(idle.calls + failure.calls, 2);
}

static void close_at_once(void *argument, ucp_ep_h failed, ucs_status_t status)
{
    CHECK(argument == &failure && failed == ep);
    abandon_ep();
}

CASE(an_error_handler_may_close_an_endpoint_that_never_sent)
{
    start_strangers();
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_USER_DATA,
        .err_handler.cb = close_at_once,
        .user_data = &failure,
    };
    barrier();
    if (first)
        ep = connect_to(far_address, params);
    second_dies();
    UNTIL(!ep);
}
