/* Open devices, their ports, protection domains and routes. */
#include "card.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

struct controls soft_card;
struct fabric *fabric;
struct context *contexts;
struct route routes[MAX_OBJECTS];
pthread_mutex_t card_lock = PTHREAD_MUTEX_INITIALIZER;

void broken(const char *rule)
{
    fprintf(stderr, "software card: broken rule: %s\n", rule);
    abort();
}

void unlock_card(int *held)
{
    pthread_mutex_unlock(&card_lock);
}

__attribute__((constructor)) static void read_environment(void)
{
    const char *absent = getenv("SOFT_CARD_EFA_LACKS") ?: "";
    soft_card.loss_percent = atoi(getenv("SOFT_CARD_LOSS") ?: "0");
    soft_card.efa_lacks = (strstr(absent, "interrupts") ? INTERRUPTS : 0) | (strstr(absent, "reads") ? READS : 0) |
                          (strstr(absent, "writes") ? WRITES : 0);
}

static bool join_fabric(void)
{
    const char *path = getenv("SOFT_CARD_FABRIC");
    int file = path ? openat(AT_FDCWD, path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : memfd_create("fabric", MFD_CLOEXEC);
    if (file < 0)
        return false;
    REQUIRE(ftruncate(file, sizeof *fabric) == 0, "SOFT_CARD_FABRIC names a writable file");
    fabric = mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(fabric != MAP_FAILED, "the fabric can be mapped");
    close_own(file);
    if (path) /* Peers write what our card would. */
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    return true;
}

int claim(void *table, size_t size, int count)
{
    for (int from_the_dead = 0; from_the_dead < 2; from_the_dead++) {
        for (int index = 1; index < count; index++) {
            _Atomic pid_t *entry = (_Atomic pid_t *)((char *)table + index * size);
            pid_t owner = *entry;
            bool vacant = !owner || (from_the_dead && kill(owner, 0));
            if (vacant && atomic_compare_exchange_strong(entry, &owner, getpid()))
                return index;
        }
    }
    broken("objects are destroyed, so that the tables do not fill");
}

/* The device's descriptor is a sparse file, so that the library's own mmap finds each window. */
struct context *open_context(enum kind kind)
{
    int file = fabric || join_fabric() ? memfd_create("soft-card", MFD_CLOEXEC) : -1;
    if (file < 0)
        return NULL;
    struct context *context = calloc(1, sizeof *context);
    context->next = contexts;
    context->kind = kind;
    context->file = file;
    return contexts = context;
}

void close_context(struct context *context)
{
    for (struct completions *queue = completion_queues; queue; queue = queue->next)
        REQUIRE(queue->context != context, "a device outlives its queues");
    for (int index = 0; index < context->bell_count; index++)
        close_window(context, &context->bells[index].window);
    UNLINK(contexts, context);
    free(context);
}

struct window open_window(struct context *context, size_t len)
{
    struct window window = {.key = context->keys, .len = (len + getpagesize() - 1) & -getpagesize()};
    REQUIRE(!ftruncate(context->file, context->keys += window.len), "the device's memory can grow");
    window.start = mmap(NULL, window.len, PROT_READ | PROT_WRITE, MAP_SHARED, context->file, window.key);
    REQUIRE(window.start != MAP_FAILED, "the device's memory can be mapped");
    return window;
}

void close_window(struct context *context, struct window *window)
{
    if (window->start) {
        munmap(window->start, window->len);
        fallocate(context->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, window->key, window->len);
    }
}

int lacks(enum kind kind)
{
    return kind == OLD_EFA ? INTERRUPTS | READS | WRITES : kind == EFA ? soft_card.efa_lacks : 0;
}

int query_device(struct call *call)
{
    bool connects = !is_efa(call->context->kind);
    *(struct ib_uverbs_query_device_resp *)call->out = (struct ib_uverbs_query_device_resp){
        .node_guid = htobe64(call->context->kind + 1),
        .vendor_id = connects ? 0x2c9 : 0x1d0f,
        .vendor_part_id = connects ? 0x1021 : 0xefa1,
        .phys_port_cnt = 1,
        .max_mr_size = UINT64_MAX,
        .max_qp = MAX_OBJECTS,
        .max_qp_wr = MAX_DEPTH,
        .max_sge = connects ? MAX_SGE : 2,
        .max_sge_rd = 1,
        .max_cqe = 2 * MAX_DEPTH,
        .max_qp_rd_atom = connects ? MAX_READS : 0,
        .max_qp_init_rd_atom = connects ? MAX_READS : 0,
        .max_srq = connects ? MAX_OBJECTS : 0,
        .max_srq_wr = connects ? MAX_DEPTH : 0,
        .max_srq_sge = connects,
        .max_pkeys = PKEYS,
    };
    return 0;
}

int query_device_ex(struct call *call)
{
    struct ib_uverbs_ex_query_device_resp *out = call->out;
    out->response_length = offsetof(struct ib_uverbs_ex_query_device_resp, odp_caps);
    if (is_efa(call->context->kind))
        describe_efa(call->context->kind, call->driver_out);
    return query_device(call);
}

int query_port(struct call *call)
{
    enum kind kind = call->context->kind;
    REQUIRE(((const struct ib_uverbs_query_port *)call->in)->port_num == 1, "ports count from one");
    *(struct ib_uverbs_query_port_resp *)call->out = (struct ib_uverbs_query_port_resp){
        .state = kind == DOWN || soft_card.down >> kind & 1 ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = kind == ROCE ? IBV_MTU_1024 : IBV_MTU_4096,
        .gid_tbl_len = kind == ROCE ? 8 : 1,
        .max_msg_sz = is_efa(kind) ? EFA_MTU : 1 << 30,
        .pkey_tbl_len = PKEYS,
        .lid = network_of(kind) == INFINIBAND ? FIRST_LID + kind : 0,
        .flags = kind == ROCE ? IBV_QPF_GRH_REQUIRED : 0,
        .link_layer = kind == ROCE   ? IBV_LINK_LAYER_ETHERNET
                      : is_efa(kind) ? IBV_LINK_LAYER_UNSPECIFIED
                                     : IBV_LINK_LAYER_INFINIBAND,
    };
    return 0;
}

/* For a test in the same process: takes the ports of a mask of kinds down, and brings the others up. */
EXPORT void soft_card_take_down(uint64_t kinds)
{
    LOCKED;
    uint64_t before = atomic_exchange(&soft_card.down, kinds);
    for (struct context *context = contexts; context; context = context->next)
        if ((kinds ^ before) >> context->kind & 1)
            raise_event(context->events, 1, kinds >> context->kind & 1 ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
}

int alloc_pd(struct call *call)
{
    REQUIRE(call->context->kind != DOWN, "a port that is down is not used");
    int index = CLAIM(domains);
    struct domain *domain = &fabric->domains[index];
    domain->kind = call->context->kind;
    domain->users = 0;
    memset(domain->addresses, 0, sizeof domain->addresses);
    ((struct ib_uverbs_alloc_pd_resp *)call->out)->pd_handle = index;
    start_card();
    return 0;
}

int dealloc_pd(struct call *call)
{
    struct domain *domain = &fabric->domains[((const struct ib_uverbs_dealloc_pd *)call->in)->pd_handle];
    REQUIRE(!domain->users, "a domain outlives its objects");
    domain->pid = 0;
    return 0;
}

enum kind follow_route(enum kind kind, const struct ib_uverbs_qp_dest *route)
{
    REQUIRE(route->port_num == 1, "a route names its port");
    soft_card.traffic_class = route->traffic_class;
    soft_card.service_level = route->sl;
    soft_card.hop_limit = route->hop_limit;
    if (network_of(kind) == INFINIBAND)
        return route->dlid >= FIRST_LID && route->dlid < FIRST_LID + KINDS ? route->dlid - FIRST_LID : KINDS;
    REQUIRE(route->is_global, "RoCE and EFA routes are global");
    int index = kind == ROCE ? ROUTABLE_GID : 0;
    enum kind to = 0;
    for (uint8_t gid[16]; to < KINDS; to++) {
        gid_of(to, index, gid);
        if (network_of(to) == network_of(kind) && !memcmp(gid, route->dgid, sizeof gid))
            break;
    }
    REQUIRE(route->sgid_index == index, "packets come from a GID that routers pass");
    return to;
}

int create_ah(struct call *call)
{
    const struct ib_uverbs_create_ah *in = call->in;
    const struct ib_uverbs_global_route *global = &in->attr.grh;
    struct ib_uverbs_qp_dest route = {.sgid_index = global->sgid_index,
                                      .hop_limit = global->hop_limit,
                                      .traffic_class = global->traffic_class,
                                      .sl = in->attr.sl,
                                      .is_global = in->attr.is_global,
                                      .port_num = in->attr.port_num};
    memcpy(route.dgid, global->dgid, sizeof route.dgid);
    enum kind to = follow_route(call->context->kind, &route);
    int index = 1;
    while (index < MAX_OBJECTS && routes[index].domain)
        index++;
    if (to == KINDS || index == MAX_OBJECTS)
        return to == KINDS ? EHOSTUNREACH : ENOMEM;
    routes[index] = (struct route){to, in->pd_handle};
    fabric->domains[in->pd_handle].users++;
    fabric->domains[in->pd_handle].addresses[to]++;
    ((struct ib_uverbs_create_ah_resp *)call->out)->ah_handle = index;
    /* Both providers keep two bytes from here: as EFA's handle, or as the start of RoCE's MAC address. */
    ((uint16_t *)call->driver_out)[2] = index;
    return 0;
}

int destroy_ah(struct call *call)
{
    int index = ((const struct ib_uverbs_destroy_ah *)call->in)->ah_handle;
    fabric->domains[routes[index].domain].users--;
    fabric->domains[routes[index].domain].addresses[routes[index].to]--;
    routes[index].domain = 0;
    return 0;
}
