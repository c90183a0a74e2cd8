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
