/* A strict stand-in for libibverbs and libefa. It aborts on whatever a device would refuse or get wrong.
 *
 * Processes that name the same FAKE_VERBS_FABRIC file reach each other. Without one, a process reaches itself.
 * FAKE_VERBS_LOSS drops that percentage of UD packets, and FAKE_VERBS_MEMLOCK makes RLIMIT_MEMLOCK bind root too.
 * With FAKE_VERBS_PEERMEM, the fake CUDA driver's pointers can be registered.
 * Work is carried out after it is posted: by a poll, or by a thread that stands for the device.
 */
#pragma once

#define _GNU_SOURCE
#include <infiniband/efadv.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { MAX_PAIRS = 1024, MAX_INTAKES = 256, MAX_REGIONS = 1 << 14, MAX_DEPTH = 4096, MAX_SGE = 2, MAX_INLINE = 96 };
enum { EFA_MTU = 8928, EFA_INLINE = 32, EFA_COPY = 256 << 10, MAX_READS = 2, GRH_LEN = 40 };

/* What a test in the same process may set and read. */
struct controls {
    /* With `isolated`, a port reaches only ports of its own name. `down` is set by fake_verbs_take_down.
     * While `held` is set, no work is carried out. */
    _Atomic uint64_t loss_percent, cut, ignore_solicited, isolated, down, held;
    _Atomic uint64_t requests, doorbells, signalled, inlined, bytes_in_place, bytes_copied, reordered, refused, regions;
    _Atomic uint64_t registrations, bytes_sent, stalls, pairs, destroyed_early, relaxed_writes;
    _Atomic uint64_t traffic_class, service_level; /* of the last route */
};

/* The old EFA has no reads, writes or interrupts. TWIN is a second port on the InfiniBand network. */
enum kind { DOWN, ROCE, INFINIBAND, EFA, OLD_EFA, TWIN, KINDS };

/* --- What other processes see --- */

struct region {
    _Atomic pid_t pid;
    _Atomic uint32_t key; /* zero while it is not valid */
    _Atomic int copies; /* by peers, under way */
    uint32_t generation;
    struct domain *domain;
    uint64_t base;
    char *start;
    size_t len;
    int access;
    size_t mapped; /* of a dma-buf */
};

struct receive {
    uint64_t id;
    char *start;
    uint32_t room, len, pair, word;
};

/* A receive queue and its completions. Its owner posts and polls without the lock, which is for senders. */
struct intake {
    _Atomic pid_t pid;
    pthread_mutex_t lock;
    struct completions *completions;
    int wake_fd;
    _Atomic enum { UNARMED, ARMED, ARMED_SOLICITED } armed;
    _Atomic uint32_t posted, filled;
    uint32_t polled, depth;
    struct receive ring[MAX_DEPTH];
};

struct endpoint {
    _Atomic pid_t pid;
    _Atomic int state;
    enum kind kind;
    struct domain *domain;
    int intake;
    uint32_t type, key, peer, psn, access, pkey;
};

struct fabric {
    struct endpoint endpoints[MAX_PAIRS];
    struct region regions[MAX_REGIONS];
    struct intake intakes[MAX_INTAKES];
};

/* --- What only the owner sees --- */

struct context {
    struct ibv_context public;
    struct context *next;
    int events;
    struct ibv_async_event queue[MAX_PAIRS];
};

struct domain {
    struct ibv_pd public;
    enum kind kind;
    int users, addresses;
};

struct address {
    struct ibv_ah public;
    int users;
};

struct channel {
    struct ibv_comp_channel public;
    int wake_fd;
};

struct completion {
    struct ibv_wc public;
    struct pair *pair;
    uint32_t frees; /* how many places in the send queue */
};

struct completions {
    struct ibv_cq public;
    struct intake *intake;
    int armed, users, unacknowledged;
    uint32_t head, count;
    struct completion ring[];
};

struct shared_queue {
    struct ibv_srq public;
    struct intake *intake;
    int users;
};

struct work {
    uint64_t id, remote_address;
    uint32_t opcode, flags, remote_key, to, qkey, pieces, len, tries, word;
    struct address *address;
    struct ibv_sge list[MAX_SGE];
    char inlined[MAX_INLINE];
};

/* A write with relaxed ordering that has been answered. It reaches memory only when a read follows it. */
struct unsettled {
    struct unsettled *next;
    struct work work;
    char bytes[];
};

struct pair {
    struct ibv_qp_ex public;
    struct unsettled *unsettled;
    enum { NOT_READ, READ, ACKNOWLEDGED } last_event;
    struct endpoint *endpoint;
    struct ibv_qp_cap cap;
    uint64_t operations;
    bool signal_all, building;
    uint32_t psn, reads, rnr_retry;
    /* Places are taken by posting, and freed only by polling a completion. */
    uint32_t taken, unsignalled, pending, built;
    struct work *queue;
    struct pair *next;
};

extern struct controls fake_verbs;
extern struct fabric *fabric;
extern struct pair *pairs;
extern struct context *contexts;
extern pthread_mutex_t device_lock;

#define REQUIRE(condition, rule) ((condition) ? (void)0 : broken(rule))
_Noreturn void broken(const char *rule);

/* Holds the device's lock to the end of the block. */
#define LOCKED __attribute__((cleanup(unlock_device))) int held = pthread_mutex_lock(&device_lock)
void unlock_device(int *);

/* Takes the lowest free entry of a shared table whose entries start with a pid. */
int claim(void *table, size_t size, int count);
enum kind kind_of(struct ibv_context *context);
void check_route(enum kind kind, const struct ibv_ah_attr *route);
/* Where a range with this key lies in its owner, or NULL if the key does not allow the access. */
char *translate(pid_t pid, struct domain *domain, uint32_t key, uint64_t address, size_t len, int access);
/* The region that a local key names, unless that has ended. */
struct region *region_of(uint32_t key);
uint16_t pkey_at(enum kind kind, int index);
void raise_event(struct context *context, struct ibv_async_event event);
void forget_events(struct pair *pair);
void describe_in_sysfs(struct ibv_device *device, enum kind kind);
bool lock_intake(struct intake *intake);
void complete(struct pair *pair, const struct work *work, enum ibv_wc_status status);
void run_work(void);
void start_device(void);
void install_builder(struct ibv_qp_ex *pair);

int poll_cq(struct ibv_cq *queue, int room, struct ibv_wc *out);
int req_notify_cq(struct ibv_cq *queue, int solicited_only);
int post_send(struct ibv_qp *pair, struct ibv_send_wr *request, struct ibv_send_wr **refused);
int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);
int post_srq_recv(struct ibv_srq *queue, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);

static inline bool is_efa(enum kind kind)
{
    return kind == EFA || kind == OLD_EFA;
}

static inline enum kind network_of(enum kind kind)
{
    return kind == TWIN ? INFINIBAND : kind;
}

static inline bool is_send(uint32_t opcode)
{
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

static inline uint32_t mtu_of(enum kind kind)
{
    return is_efa(kind) ? EFA_MTU : kind == ROCE ? 1024 : 4096;
}
