/* Devices, protection domains, memory and addresses. */
#include "fake.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#undef ibv_query_port


struct controls fake_verbs;
struct fabric *fabric;
pthread_mutex_t device_lock = PTHREAD_MUTEX_INITIALIZER;

enum { LID = 7, ROUTABLE_GID = 5, PKEYS = 4, HUGE_PAGE = 2 << 20 };
enum { CAPS_RDMA_WRITE = 1 << 3 /* older headers lack it */ };
static size_t pinned;

static struct ibv_device devices[KINDS] = {
    [DOWN] = {.name = "fake_down"},
    [ROCE] = {.name = "fake_roce"},
    [INFINIBAND] = {.name = "fake_ib"},
    [EFA] = {.name = "fake_efa", .transport_type = IBV_TRANSPORT_UNSPECIFIED},
    [OLD_EFA] = {.name = "fake_old_efa", .transport_type = IBV_TRANSPORT_UNSPECIFIED},
    [TWIN] = {.name = "fake_twin"},
};

void broken(const char *rule)
{
    fprintf(stderr, "fake verbs: broken rule: %s\n", rule);
    abort();
}

void unlock_device(int *held)
{
    pthread_mutex_unlock(&device_lock);
}

__attribute__((constructor)) static void join_fabric(void)
{
    const char *path = getenv("FAKE_VERBS_FABRIC"), *loss = getenv("FAKE_VERBS_LOSS");
    int file = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : memfd_create("fabric", MFD_CLOEXEC);
    REQUIRE(file >= 0 && ftruncate(file, sizeof *fabric) == 0, "FAKE_VERBS_FABRIC names a writable file");
    fabric = mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(fabric != MAP_FAILED, "the fabric can be mapped");
    close(file);
    fake_verbs.loss_percent = loss ? atoi(loss) : 0;
    for (int kind = 0; kind < KINDS; kind++)
        describe_in_sysfs(&devices[kind], kind);
    if (path) /* Peers play the part of our device. */
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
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

enum kind kind_of(struct ibv_context *context)
{
    return context->device - devices;
}

struct ibv_device **ibv_get_device_list(int *count)
{
    struct ibv_device **list = calloc(KINDS + 1, sizeof *list);
    for (int kind = 0; kind < KINDS; kind++)
        list[kind] = &devices[kind];
    *count = KINDS;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    LOCKED;
    struct context *whole = calloc(1, sizeof *whole);
    struct ibv_context *context = &whole->public;
    whole->next = contexts;
    contexts = whole;
    context->async_fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    context->device = device;
    context->ops = (struct ibv_context_ops){.poll_cq = poll_cq,
                                            .req_notify_cq = req_notify_cq,
                                            .post_send = post_send,
                                            .post_recv = post_recv,
                                            .post_srq_recv = post_srq_recv};
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    LOCKED;
    struct context **place = &contexts;
    while (&(*place)->public != context)
        place = &(*place)->next;
    *place = (*place)->next;
    close(context->async_fd);
    free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *out)
{
    bool connects = !is_efa(kind_of(context));
    *out = (struct ibv_device_attr){.phys_port_cnt = 1,
                                    .max_qp = MAX_PAIRS,
                                    .max_qp_wr = MAX_DEPTH,
                                    .max_sge = MAX_SGE,
                                    .max_cqe = MAX_DEPTH,
                                    .max_qp_rd_atom = connects ? MAX_READS : 0,
                                    .max_qp_init_rd_atom = connects ? MAX_READS : 0,
                                    .max_srq = connects ? MAX_INTAKES : 0,
                                    .max_srq_wr = connects ? MAX_DEPTH : 0};
    return 0;
}

int efadv_query_device(struct ibv_context *context, struct efadv_device_attr *out, uint32_t size)
{
    enum kind kind = kind_of(context);
    if (!is_efa(kind))
        return EOPNOTSUPP;
    REQUIRE(size >= offsetof(struct efadv_device_attr, max_rdma_size) + 4, "the attributes have room");
    out->max_sq_wr = out->max_rq_wr = MAX_DEPTH;
    out->max_sq_sge = out->max_rq_sge = MAX_SGE;
    out->inline_buf_size = EFA_INLINE;
    int newer = EFADV_DEVICE_ATTR_CAPS_RDMA_READ | CAPS_RDMA_WRITE | EFADV_DEVICE_ATTR_CAPS_RNR_RETRY;
    out->device_caps = kind == EFA ? newer : 0;
    out->max_rdma_size = kind == EFA ? EFA_COPY : 0;
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *old)
{
    enum kind kind = kind_of(context);
    struct ibv_port_attr *out = (struct ibv_port_attr *)old;
    REQUIRE(port == 1, "ports count from one");
    out->state = kind == DOWN || fake_verbs.down >> kind & 1 ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
    out->max_mtu = IBV_MTU_4096;
    out->active_mtu = kind == ROCE ? IBV_MTU_1024 : IBV_MTU_4096;
    out->gid_tbl_len = kind == ROCE ? 8 : 1;
    out->max_msg_sz = is_efa(kind) ? EFA_MTU : 1 << 30;
    out->pkey_tbl_len = PKEYS;
    out->lid = network_of(kind) == INFINIBAND ? LID : 0;
    out->link_layer = kind == ROCE   ? IBV_LINK_LAYER_ETHERNET
                      : is_efa(kind) ? IBV_LINK_LAYER_UNSPECIFIED
                                     : IBV_LINK_LAYER_INFINIBAND;
    return 0;
}

/* As on a tenant's InfiniBand port: a limited member of the default partition, and a full one of its own. */
uint16_t pkey_at(enum kind kind, int index)
{
    static const uint16_t tenant[PKEYS] = {0x7fff, 0, 0x8012};
    return network_of(kind) == INFINIBAND ? tenant[index % PKEYS] : index ? 0 : 0xffff;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *out)
{
    *out = htobe16(pkey_at(kind_of(context), index));
    return 0;
}

/* RoCE lists each address as version 1 and as version 2: a link-local one, a gap, and then an IPv4 one. */
int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *out,
                      uint32_t flags, size_t size)
{
    static const union ibv_gid local = {.raw = {0xfe, 0x80, [15] = 1}};
    static const union ibv_gid routable = {.raw = {[10] = 0xff, 0xff, 192, 0, 2, 1}};
    bool roce = kind_of(context) == ROCE;
    if (roce ? index / 2 % 2 || index >= 8 : index > 0)
        return ENODATA;
    *out = (struct ibv_gid_entry){.gid = index < 2 ? local : routable, .gid_index = index, .port_num = port};
    out->gid_type = !roce ? IBV_GID_TYPE_IB : index % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
    return 0;
}

void check_route(enum kind kind, const struct ibv_ah_attr *route)
{
    REQUIRE(route->port_num == 1, "a route names its port");
    fake_verbs.traffic_class = route->grh.traffic_class;
    fake_verbs.service_level = route->sl;
    REQUIRE(kind != ROCE || route->grh.traffic_class, "RoCE packets are marked for a lossless queue");
    if (network_of(kind) == INFINIBAND) {
        REQUIRE(route->dlid == LID, "an InfiniBand route has the peer's LID");
        return;
    }
    REQUIRE(route->is_global && route->grh.hop_limit > 1, "RoCE and EFA routes are global");
    REQUIRE(route->grh.sgid_index == (kind == ROCE ? ROUTABLE_GID : 0), "packets come from a GID that routers pass");
    REQUIRE(route->grh.dgid.raw[15] == 1, "a route has the peer's GID");
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct domain *domain = calloc(1, sizeof *domain);
    domain->public.context = context;
    domain->kind = kind_of(context);
    REQUIRE(domain->kind != DOWN, "a port that is down is not used");
    return &domain->public;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    struct domain *domain = (struct domain *)pd;
    REQUIRE(!domain->users && !domain->addresses, "a domain outlives its objects");
    free(domain);
    return 0;
}

static struct ibv_mr *pin(struct ibv_pd *pd, void *start, size_t len, uint64_t base, int access)
{
    LOCKED;
    struct rlimit limit;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (getenv("FAKE_VERBS_MEMLOCK") && pinned + len > limit.rlim_cur) {
        errno = ENOMEM;
        return NULL;
    }
    REQUIRE(len > 0, "a region is not empty");
    REQUIRE(access & IBV_ACCESS_LOCAL_WRITE || !(access & IBV_ACCESS_REMOTE_WRITE), "remote writes need local ones");
    int index = claim(fabric->regions, sizeof(struct region), MAX_REGIONS);
    struct region *region = &fabric->regions[index];
    region->domain = (struct domain *)pd;
    region->base = base;
    region->start = start;
    region->len = len;
    region->access = access;
    region->mapped = 0;
    region->key = ++region->generation * MAX_REGIONS + index;
    region->domain->users++;
    pinned += len;
    fake_verbs.regions++;
    fake_verbs.registrations++;

    struct ibv_mr *mr = malloc(sizeof *mr);
    *mr = (struct ibv_mr){.context = pd->context, .pd = pd, .addr = start, .length = len, .lkey = region->key};
    mr->rkey = ~region->key;
    return mr;
}

static bool is_mapped(char *byte)
{
    return process_vm_readv(getpid(), &(struct iovec){&(char){0}, 1}, 1, &(struct iovec){byte, 1}, 1, 0) == 1;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t len, uint64_t base, unsigned access)
{
    REQUIRE(((uintptr_t)start - base) % HUGE_PAGE == 0, "a region and its base line up on huge pages");
    void *driver = getenv("FAKE_VERBS_PEERMEM") ? dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) : NULL;
    char *(*peer_memory)(void *) = driver ? dlsym(driver, "fake_gpu_peer_memory") : NULL;
    char *bytes = (peer_memory ? peer_memory(start) : NULL) ?: start;
    if (is_mapped(bytes) && is_mapped(bytes + len - 1))
        return pin(pd, bytes, len, base, access);
    errno = EFAULT;
    return NULL;
}

/* The fake GPU drivers export files, whose position says where the dma-buf starts. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t base, int file, int access)
{
    enum kind kind = ((struct domain *)pd)->kind;
    if (network_of(kind) != INFINIBAND && kind != EFA) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    off_t first = lseek(file, 0, SEEK_CUR) + offset, skip = first % getpagesize();
    struct stat status;
    REQUIRE(fstat(file, &status) == 0 && first + len <= status.st_size, "a region lies in its dma-buf");
    char *start = mmap(NULL, skip + len, PROT_READ | PROT_WRITE, MAP_SHARED, file, first - skip);
    REQUIRE(start != MAP_FAILED, "a dma-buf can be mapped");
    REQUIRE((offset - base) % getpagesize() == 0, "a dma-buf and its base line up on pages");
    struct ibv_mr *mr = pin(pd, start + skip, len, base, access);
    if (mr)
        fabric->regions[mr->lkey % MAX_REGIONS].mapped = skip + len;
    else
        munmap(start, skip + len);
    return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    LOCKED;
    struct region *region = &fabric->regions[mr->lkey % MAX_REGIONS];
    region->domain->users--;
    pinned -= region->len;
    fake_verbs.regions--;
    region->key = 0;
    /* A device would fence these. A peer that plays its part may have been stopped or killed in the middle. */
    for (int waits = 0; region->copies > 0 && waits < 2000; waits++)
        usleep(500);
    region->copies = 0;
    if (region->mapped)
        munmap(region->start + region->len - region->mapped, region->mapped);
    region->pid = 0;
    free(mr);
    return 0;
}

struct region *region_of(uint32_t key)
{
    struct region *region = &fabric->regions[key % MAX_REGIONS];
    return key && region->key == key ? region : NULL;
}

char *translate(pid_t pid, struct domain *domain, uint32_t key, uint64_t address, size_t len, int access)
{
    key = access & (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE) ? ~key : key;
    struct region *region = &fabric->regions[key % MAX_REGIONS];
    bool valid = key && region->key == key && region->pid == pid && region->domain == domain;
    bool inside = address >= region->base && len <= region->len && address - region->base <= region->len - len;
    return valid && inside && (region->access & access) == access ? region->start + (address - region->base) : NULL;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *route)
{
    LOCKED;
    struct domain *domain = (struct domain *)pd;
    check_route(domain->kind, route);
    struct address *address = calloc(1, sizeof *address);
    address->public.pd = pd;
    domain->addresses++;
    return &address->public;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    LOCKED;
    REQUIRE(!((struct address *)ah)->users, "an address handle outlives the work that uses it");
    ((struct domain *)ah->pd)->addresses--;
    free(ah);
    return 0;
}
