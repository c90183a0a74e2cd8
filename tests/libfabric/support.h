/*
 * What the libfabric tests share. A program holds named cases, and runs the one that its argument names.
 *
 * A node is an endpoint with a fabric, domain, address vector and completion queue of its own. Nodes in one process
 * reach each other as those in two would, over shared memory or TCP, and every wait here drives them all.
 * Objects are closed, newest first, when the case ends.
 */
#pragma once

#include <arpa/inet.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rdma/fi_trigger.h>

#ifndef API
#define API FI_VERSION(1, 22)
#endif
#define FOREVER (-1)
#define MiB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof(array)[0])

/* From libfabric 2, whose headers are not packaged. */
#ifndef FI_TAGGED_MULTI_RECV
#define FI_TAGGED_DIRECTED_RECV (1ULL << 45)
#define FI_TAGGED_MULTI_RECV (1ULL << 46)
#define FI_EXACT_DIRECTED_RECV (1ULL << 48)
#define FI_SOCKADDR_IP 17
#define FI_FLOAT16 16
#define FI_BFLOAT16 17
#define FI_FLOAT8_E4M3 18
#define FI_FLOAT8_E5M2 19
#define FI_DIFF 19
#endif

#define CASE(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)

#define FAIL(...) fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))
#define EQUAL(actual, expected) check_equal(__FILE__, __LINE__, #actual, (int64_t)(actual), (int64_t)(expected))
#define SAME_TEXT(actual, expected) check_text(__FILE__, __LINE__, actual, expected)
#define OK(call) EQUAL(call, 0)

/* Repeats a call, making progress, for as long as it says -FI_EAGAIN. Gives what it says then. */
#define RETRY(call) \
    ({ \
        ssize_t result_; \
        while ((result_ = (call)) == -FI_EAGAIN) \
            drive(); \
        result_; \
    })
#define POST(call) check_equal(__FILE__, __LINE__, #call, RETRY(call), 0)
#define UNTIL(condition) \
    while (!(condition)) \
        drive()

/* The node's next completion, which must be a success with this context, or an error with this context and number. */
#define DONE(node, context) next_success(__FILE__, __LINE__, (node)->cq, context, NULL)
#define DONE_ON(cq, context) next_success(__FILE__, __LINE__, cq, context, NULL)
#define DONE_FROM(node, context, source) next_success(__FILE__, __LINE__, (node)->cq, context, source)
#define FAILED(node, context, number) next_error(__FILE__, __LINE__, (node)->cq, context, number)
#define QUIET(node) EQUAL(fi_cq_read((node)->cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN)

struct node {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    fi_addr_t peer; /* the other node of a pair */
};

struct name {
    char bytes[128];
    size_t len;
};

/* One size for each protocol, and sizes on each side of their borders. */
extern const size_t SIZES[12];

void add_case(const char *name, void (*run)(void));
__attribute__((noreturn, format(printf, 3, 4))) void fail(const char *file, int line, const char *format, ...);
void check_equal(const char *file, int line, const char *what, int64_t actual, int64_t expected);
void check_text(const char *file, int line, const char *actual, const char *expected);

/* Memory that lasts until the case ends: zeros, or bytes that depend on `seed` and on their position. */
void *zeros(size_t len);
void *patterned(size_t len, unsigned seed);
bool has_pattern(const void *bytes, size_t len, unsigned seed);
bool is_zero(const void *bytes, size_t len);

struct fi_info *hints_for(enum fi_ep_type type, uint64_t caps);
struct fi_info *discover(struct fi_info *hints, const char *node, const char *service, uint64_t flags);
struct fi_info *free_at_end(struct fi_info *info);
void close_at_end(struct fid *object);
void close_now(struct fid *object);
void close_all(void);

/* The steps of making a node. A case that changes one step takes the others one by one. */
struct node *open_domain(struct fi_info *info);
struct fid_av *open_av(struct node *node, struct fi_av_attr attr);
struct fid_cq *open_cq(struct node *node, struct fi_cq_attr attr);
struct fid_cntr *open_counter(struct node *node, enum fi_wait_obj wait);
struct fid_ep *open_endpoint(struct node *node);
/* Opens what the node still lacks, binds the address vector and the queue, and enables the endpoint. */
struct node *enable(struct node *node);

struct node *open_node(struct fi_info *hints);
struct name name_of(struct fid *endpoint);
fi_addr_t insert(struct node *node, struct name name);
void introduce(struct node *a, struct node *b);
void open_pair(struct fi_info *hints, struct node **a, struct node **b);
struct fid_mr *expose(struct node *node, void *memory, size_t len, uint64_t access, uint64_t key);

void drive(void);
/* Sends a message that `to` receives. All that `from` sent earlier has arrived by then. Uses both queues. */
void exchange(struct node *from, struct node *to);
struct fi_cq_tagged_entry next_success(const char *file, int line, struct fid_cq *cq, void *context, fi_addr_t *source);
/* A `number` of 0 stands for any. */
struct fi_cq_err_entry next_error(const char *file, int line, struct fid_cq *cq, void *context, int number);
