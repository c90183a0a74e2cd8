/* A software card under rdma-core's own libibverbs, libmlx5 and libefa. Preload it.
 *
 * A shim answers for the kernel's driver, and a thread reads the rings and doorbells that the providers write. It aborts
 * on whatever a card would refuse or get wrong, unless that can happen to a correct program too.
 *
 *   SOFT_CARD_FABRIC     Processes that name the same file reach each other. Without it, a process reaches itself.
 *   SOFT_CARD_LOSS       The percentage of UD packets to drop.
 *   SOFT_CARD_EFA_LACKS  Any of "interrupts", "reads" and "writes". soft_old_efa lacks them all.
 *   SOFT_CARD_MEMLOCK    Makes RLIMIT_MEMLOCK bind root too.
 *   SOFT_CARD_PEERMEM    Lets the fake CUDA driver's pointers be registered.
 */
#pragma once

#define _GNU_SOURCE
#include <infiniband/mlx5dv.h>
#include <pthread.h>
#include <rdma/ib_user_verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/uio.h>

#define EXPORT __attribute__((visibility("default")))

enum { MAX_OBJECTS = 1024, MAX_REGIONS = 1 << 14, MAX_DEPTH = 4096, MAX_SGE = 4, MAX_REQUEST = 512, MAX_READS = 2 };
enum { EFA_MTU = 8928, EFA_COPY = 256 << 10, GRH_LEN = 40, FIRST_LID = 5, ROUTABLE_GID = 5, PKEYS = 4 };
enum { INTERRUPTS = 1, READS = 2, WRITES = 4 };

/* What a test in the same process may set and read. */
struct controls {
    /* With `isolated`, a port reaches only ports of its own name. `down` is set by soft_card_take_down.
     * While `held` is set, no doorbell is heard and no work is carried out. */
    _Atomic uint64_t loss_percent, cut, ignore_solicited, isolated, efa_lacks, down, held;
    _Atomic uint64_t requests, doorbells, signalled, inlined, bytes_in_place, bytes_copied, reordered, refused, regions;
    _Atomic uint64_t registrations, bytes_sent, stalls, pairs, destroyed_early, relaxed_writes;
    _Atomic uint64_t traffic_class, service_level, hop_limit; /* of the last route */
};

/* TWIN is a second port on the InfiniBand network. All but the two EFAs are mlx5. */
enum kind { DOWN, ROCE, INFINIBAND, EFA, OLD_EFA, TWIN, KINDS };

/* --- What other processes see. Each entry starts with its owner, and its pointers are the owner's. --- */

struct host {
    _Atomic pid_t pid;
    _Atomic uint32_t drowsy; /* its thread sleeps on this for long */
};

struct domain {
    _Atomic pid_t pid;
    enum kind kind;
    int users;
    _Atomic int addresses[KINDS]; /* how many handles it has for each port */
};

struct region {
    _Atomic pid_t pid;
    _Atomic uint32_t key; /* zero while it is not valid */
    _Atomic int copies;   /* by peers, under way */
    uint32_t generation;
    int domain, access;
    uint64_t base;
    char *start;
    size_t len;
    size_t mapped; /* of a dma-buf */
};

/* Memory of the device, which a provider maps at `key`. */
struct window {
    char *start;
    uint64_t key;
    size_t len;
};

/* Its lock also guards the receive queues that complete here. */
struct completions {
    _Atomic pid_t pid;
    pthread_mutex_t lock;
    char *ring;
    uint32_t count, entry;
    _Atomic uint32_t *record;
    _Atomic uint32_t produced, solicited; /* how many entries there are, and up to the last that must wake */
    /* A sender may exit halfway through a delivery. This is what the next holder of the lock needs to take it back. */
    struct delivery {
        _Atomic bool is_open;
        struct iovec seal; /* the bytes that give the entry to its owner */
        uint32_t sealed, produced, receives, taken, next;
    } delivery;

    struct completions *next;
    struct context *context;
    struct events *channel;
    struct window window;
    uint64_t handle;
    uint32_t events;
    bool armed;
    int users;
};

struct receives {
    _Atomic pid_t pid;
    char *ring;
    uint32_t count, stride;
    _Atomic uint32_t *record;
    bool linked; /* a shared queue is a list, and the others are rings */
    uint32_t taken, next;
    int completions, users;
};

struct endpoint {
    _Atomic pid_t pid;
    _Atomic int state;
    enum kind kind;
    int host, domain, receives;
    uint32_t type, key, peer, psn, access, pkey, user_index;
    bool scatters; /* a short payload goes into its completion */
};

struct fabric {
    struct host hosts[MAX_OBJECTS];
    struct domain domains[MAX_OBJECTS];
    struct completions completions[MAX_OBJECTS];
    struct receives receives[MAX_OBJECTS];
    struct endpoint endpoints[MAX_OBJECTS];
    struct region regions[MAX_REGIONS];
};

/* --- What only the owner sees --- */

/* A pipe of events. The library reads `theirs`, and we both write and take back through `ours`. */
struct events {
    struct events *next;
    int theirs, ours, users;
    size_t size;
};

/* A page of mlx5 doorbells. */
struct bell {
    struct window window;
    bool rung;
};

struct context {
    struct context *next;
    enum kind kind;
    int file;
    uint64_t keys;
    struct events *events;
    struct bell bells[MAX_OBJECTS];
    int bell_count;
};

struct route {
    enum kind to; /* KINDS if it leads nowhere */
    int domain;
};

/* A request, as either kind of card understands it. */
struct work {
    enum ibv_wr_opcode opcode;
    bool signalled, solicited, is_inline;
    uint32_t place, blocks; /* in an mlx5 ring; for EFA the first is the request's id */
    uint32_t word, remote_key, to, qkey, pieces, len, tries;
    uint64_t remote_address;
    enum kind port;
    int address; /* EFA's handle */
    struct ibv_sge list[MAX_SGE];
    char bytes[MAX_REQUEST];
};

struct pair {
    struct pair *next;
    struct context *context;
    struct endpoint *endpoint;
    struct completions *sent;
    uint64_t handle;
    uint32_t number, psn, reads, rnr_retry, events;
    enum kind port; /* of a connection's peer */
    bool is_shared, has_stopped;

    char *ring;
    uint32_t count;
    _Atomic uint32_t *record;
    uint32_t posted, taken; /* how far the doorbell says, and how far we are */
    struct bell *bell;
    struct window window;
    struct work *pending; /* EFA's, in no order */
    uint32_t pending_count, tries;
};

/* One command to the driver. Its answers start out as zeros. */
struct call {
    struct context *context;
    const void *in, *driver_in;
    void *out, *driver_out;
};

/* A posted receive buffer. */
struct buffer {
    struct ibv_sge range;
    uint32_t id, next;
};

/* The writes into the receiver that make one packet arrive, in their order. */
struct arrival {
    struct iovec from[MAX_SGE + 2], to[3];
    int sources, targets;
    char entry[128];
};

/* Outcomes besides those of ibv_wc_status. */
enum { LATER = -1, NO_BUFFER = -2, NO_PEER = -3 };

extern EXPORT struct controls soft_card;
extern struct fabric *fabric;
extern struct context *contexts;
extern struct completions *completion_queues;
extern struct pair *pairs;
extern struct route routes[MAX_OBJECTS];
extern pthread_mutex_t card_lock;

#define REQUIRE(condition, rule) ((condition) ? (void)0 : broken(rule))
_Noreturn void broken(const char *rule);

/* Holds the card's lock to the end of the block. */
#define LOCKED __attribute__((cleanup(unlock_card))) int held = pthread_mutex_lock(&card_lock)
void unlock_card(int *);

/* Takes the lowest free entry of a table of the fabric. */
void take_back(struct completions *queue);
#define CLAIM(table) claim(fabric->table, sizeof *fabric->table, sizeof fabric->table / sizeof *fabric->table)
int claim(void *table, size_t size, int count);

#define UNLINK(list, item) \
    do { \
        __auto_type place = &(list); \
        while (*place != (item)) \
            place = &(*place)->next; \
        *place = (item)->next; \
    } while (0)

/* shim.c */
void close_own(int file);

/* sysfs.c */
const char *make_sysfs(void);
void gid_of(enum kind kind, int index, uint8_t gid[16]);
uint16_t pkey_at(enum kind kind, int index);

/* devices.c. A command returns an errno. */
struct context *open_context(enum kind kind);
void close_context(struct context *context);
struct window open_window(struct context *context, size_t len);
void close_window(struct context *context, struct window *window);
int lacks(enum kind kind);
enum kind follow_route(enum kind kind, const struct ib_uverbs_qp_dest *route);
int query_device(struct call *call), query_device_ex(struct call *call), query_port(struct call *call);
int alloc_pd(struct call *call), dealloc_pd(struct call *call), create_ah(struct call *call), destroy_ah(struct call *call);

/* memory.c */
int reg_mr(struct call *call), dereg_mr(struct call *call);
int reg_dma_buf(int domain, int file, uint64_t offset, size_t len, uint64_t base, int access, uint32_t *key);
/* The region that a key names, unless that has ended. */
struct region *region_of(uint32_t key);
/* Where a range lies in the domain's process, or NULL if the key does not allow the access. */
char *translate(int domain, uint32_t key, uint64_t address, size_t len, int access);

/* events.c */
struct events *open_events(size_t size);
struct events *events_at(int file);
void close_events(struct events *events);
void raise_event(struct events *events, uint64_t element, uint32_t type);
/* Takes back the events about `element` that have not been read, and counts them. */
uint32_t withdraw_events(struct events *events, uint64_t element);
void forget_events(void);

/* queues.c */
int create_channel(struct call *call), create_cq(struct call *call), destroy_cq(struct call *call);
int create_srq(struct call *call), destroy_srq(struct call *call);
int create_qp(struct call *call), modify_qp(struct call *call), destroy_qp(struct call *call);
bool try_lock(struct completions *queue);

/* network.c */
void start_card(void);
int own_host(void);
bool peek(pid_t pid, const void *from, void *to, size_t len);
/* Carries out a request, and returns its status or LATER. */
int attempt(struct pair *pair, struct work *work);
EXPORT bool soft_card_run(void);

/* What differs between mlx5.c and efa.c. */
struct make {
    void (*get_context)(struct call *call);
    void (*create_cq)(struct completions *queue, uint32_t size, struct call *call);
    void (*create_qp)(struct pair *pair, struct receives *own, struct call *call);
    /* Does what a queue pair has to do, and says whether that was anything. */
    bool (*run)(struct pair *pair);
    bool (*wants_event)(struct completions *queue);
    /* These two act on any process. The first gives a status, NO_BUFFER or NO_PEER. */
    int (*next_buffer)(struct receives *queue, struct buffer *buffer);
    /* Adds the completion to an arrival whose payload, if it has any, is already in it. */
    bool (*announce)(struct endpoint *to, const struct buffer *buffer, const struct work *work, int status,
                     struct arrival *arrival);
};
extern const struct make mlx5, efa;
bool hear_bells(struct context *context);
void describe_efa(enum kind kind, void *driver_out);

static inline bool is_efa(enum kind kind)
{
    return kind == EFA || kind == OLD_EFA;
}

static inline const struct make *make_of(enum kind kind)
{
    return is_efa(kind) ? &efa : &mlx5;
}

static inline enum kind network_of(enum kind kind)
{
    return kind == TWIN ? INFINIBAND : kind;
}

static inline bool is_send(enum ibv_wr_opcode opcode)
{
    return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
}

static inline uint32_t mtu_of(enum kind kind)
{
    return is_efa(kind) ? EFA_MTU : kind == ROCE ? 1024 : 4096;
}

static inline struct completions *arrivals_of(const struct endpoint *endpoint)
{
    return &fabric->completions[fabric->receives[endpoint->receives].completions];
}
