/* What the cases share. `CASE=NAME cases` runs one, alone or as two processes that run the same function. */
#pragma once
#define _GNU_SOURCE
#include <netinet/in.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include "../../harness/kept.h"

void add_case(const char *name, void (*body)(void));
#define CASE(name)                                                                                                    \
    static void name(void);                                                                                           \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); }                              \
    static void name(void)

_Noreturn void fail(const char *file, int line, const char *format, ...) __attribute__((format(printf, 3, 4)));
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, "%s", #condition))
#define EQUAL(actual, expected)                                                                                       \
    do {                                                                                                              \
        long long got_ = (long long)(actual), wanted_ = (long long)(expected);                                        \
        if (got_ != wanted_)                                                                                          \
            fail(__FILE__, __LINE__, "%s is %lld, not %lld", #actual, got_, wanted_);                                 \
    } while (0)
#define OK(status) EQUAL(status, UCS_OK)
/* Waits for what an operation returned, which must succeed. */
#define DONE(reply) OK(finish(reply))
#define UNTIL(condition)                                                                                              \
    while (!(condition))                                                                                              \
    ucp_worker_progress(worker)
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define EXACT ((ucp_tag_t)-1)
#define FEATURES                                                                                                      \
    (UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP |                 \
     UCP_FEATURE_STREAM | UCP_FEATURE_AM)
/* Above every path's rendezvous threshold. */
enum { LARGE = 5 << 20 };
/* Sizes on both sides of the protocols' thresholds. */
extern const size_t SIZES[10];
extern const ucp_request_param_t PLAIN, FORCE;

/* A case may change these before it starts. */
extern ucp_params_t context_params;
extern ucp_worker_params_t worker_params;

extern ucp_context_h context;
extern ucp_worker_h worker;
/* To the other process's worker, or to our own if we are alone. It is closed at the end unless it is null. */
extern ucp_ep_h ep;
extern ucp_address_t *far_address;
/* Which of the two processes this is. */
extern bool first;

void start_alone(void);
void start_pair(void);
/* Two processes with workers, and no endpoints yet. */
void start_strangers(void);
/* Closes everything. It runs after each case that has not called it. */
void stop(void);

/* These talk beside the library, and make progress while they wait. */
void tell(const void *bytes, size_t length);
void hear(void *bytes, size_t length);
void barrier(void);
/* The second process is killed, and the first returns when it is gone. */
void second_dies(void);
/* The second process stops here, until the first has called resume_second. */
void second_pauses(void);
void resume_second(void);

ucs_status_t finish(ucs_status_ptr_t reply);
ucp_ep_h connect_to(ucp_address_t *address, ucp_ep_params_t params);
void close_ep(void);
/* Whether SELVEDGE_TRANSPORTS allows shared memory. */
bool shm_allowed(void);

/* Bytes that depend on their place and on `seed`. */
unsigned char *patterned(size_t length, unsigned seed);
bool has_pattern(const void *bytes, size_t length, unsigned seed);

/* What an error handler has heard. */
struct failure {
    int calls;
    ucs_status_t status;
};
ucp_ep_params_t watched(struct failure *failure);

/* What a completion callback has heard. */
struct outcome {
    int calls;
    ucs_status_t status;
    size_t length;
    ucp_tag_t tag;
};
ucp_request_param_t on_send(struct outcome *outcome);
ucp_request_param_t on_tag(struct outcome *outcome);
ucp_request_param_t on_length(struct outcome *outcome);
ucp_request_param_t with_flags(unsigned flags);
ucp_request_param_t with_datatype(ucp_datatype_t datatype);
void set_handler(unsigned id, ucp_am_recv_callback_t handler, void *argument);

/* Memory of our own, and the matching memory of the other process. */
struct window {
    ucp_mem_h handle;
    unsigned char *local;
    uint64_t remote;
    ucp_rkey_h key;
};
struct window open_window(ucp_mem_map_params_t params);
ucp_mem_map_params_t allocated(size_t length);
ucp_mem_map_params_t registered(size_t length);
void close_window(struct window window);
