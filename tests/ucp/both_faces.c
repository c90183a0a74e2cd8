/* Two workers of libucp and two endpoints of libfabric in one process, each pair trading a message. */
#include <ucp/api/ucp.h>

#include "face.h"

static int outcomes;

void on_outcome(struct operation *operation)
{
    REQUIRE(!operation->error, "an operation failed with %d", operation->error);
    outcomes++;
}

void on_written(uint64_t data)
{
}

int main(void)
{
    char over_ucp[4] = "", over_fabric[7] = "";
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_context_h context;
    ucp_worker_h workers[2];
    struct face *faces[2];
    REQUIRE(!ucp_init(&params, NULL, &context), "ucp_init failed");
    for (int at = 0; at < 2; at++) {
        REQUIRE(!ucp_worker_create(context, &(ucp_worker_params_t){0}, &workers[at]), "no worker");
        REQUIRE(!face_open(&faces[at], &(struct face_options){0}), "no endpoint");
    }

    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucp_request_param_t plain = {0};
    ucp_ep_h ep;
    REQUIRE(!ucp_worker_query(workers[1], &attr), "no address");
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = attr.address};
    REQUIRE(!ucp_ep_create(workers[0], &to, &ep), "ucp_ep_create failed");
    void *request = ucp_tag_recv_nbx(workers[1], over_ucp, sizeof over_ucp, 1, UINT64_MAX, &plain);
    void *sent = ucp_tag_send_nbx(ep, "ucp", sizeof over_ucp, 1, &plain);
    REQUIRE(!UCS_PTR_IS_ERR(sent), "the send failed");
    if (sent)
        ucp_request_free(sent);

    struct blob address;
    struct operation send = {.verb = SEND, .tag = 1, .buffer = "fabric", .size = sizeof over_fabric};
    struct operation receive = {.verb = RECEIVE, .tag = 1, .buffer = over_fabric, .size = sizeof over_fabric};
    face_address(faces[1], &address);
    REQUIRE(!face_insert(faces[0], &address, &send.peer), "the address was refused");
    REQUIRE(!face_post(faces[1], &receive) && !face_post(faces[0], &send), "an operation was refused");

    while (outcomes < 2 || ucp_request_check_status(request) == UCS_INPROGRESS) {
        for (int at = 0; at < 2; at++) {
            ucp_worker_progress(workers[at]);
            face_poll(faces[at]);
        }
    }
    printf("%s %s\n", over_ucp, over_fabric);
    ucp_request_free(request);
    ucp_worker_release_address(workers[1], attr.address);
    for (int at = 0; at < 2; at++) {
        ucp_worker_destroy(workers[at]);
        face_close(faces[at]);
    }
    ucp_cleanup(context);
    return 0;
}
