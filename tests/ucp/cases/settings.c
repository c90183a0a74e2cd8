/* Shows the tests of settings what those led to. */
#include "support.h"

CASE(print_the_transport)
{
    start_pair();
    ucp_transport_entry_t entry;
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS, .transports = {&entry, 1, sizeof entry}};
    DONE(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN));
    DONE(ucp_ep_flush_nbx(ep, &PLAIN));
    OK(ucp_ep_query(ep, &attr));
    puts(entry.transport_name);
}

static void print_estimates(void)
{
    for (size_t size = 0; size <= 1000000000; size += 1000000000) {
        ucp_ep_evaluate_perf_param_t question = {UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, size};
        ucp_ep_evaluate_perf_attr_t answer = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME};
        OK(ucp_ep_evaluate_perf(ep, &question, &answer));
        printf("%g\n", answer.estimated_time);
    }
}

/* The seconds for no bytes and for a gigabyte: before the path is known, and after. */
CASE(print_the_estimates)
{
    start_strangers();
    if (first) {
        ep = connect_to(far_address, (ucp_ep_params_t){0});
        print_estimates();
        DONE(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN));
        DONE(ucp_ep_flush_nbx(ep, &PLAIN));
        print_estimates();
    }
    barrier();
}
