/* A fake libhsa-runtime64.so.1 with two GPU agents and one CPU agent. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

enum {
    SUCCESS = 0,
    ERROR = 0x1000,
    INVALID_ARGUMENT = 0x1001,
    INVALID_ALLOCATION = 0x1003,
    OUT_OF_RESOURCES = 0x1008,
    NOT_INITIALIZED = 0x100b,
};
enum { AGENT_NAME = 0, AGENT_DEVICE = 17, POOL_SEGMENT = 0, POOL_FLAGS = 1, POOL_ALLOC_ALLOWED = 5 };
enum { GLOBAL = 0, GROUP = 3, FINE_GRAINED = 2, COARSE_GRAINED = 4 };
enum { NEVER_ALLOWED, ALLOWED_BY_DEFAULT, DISALLOWED_BY_DEFAULT };
enum { TYPE_UNKNOWN = 0, TYPE_HSA = 1, TYPE_IPC = 4 };

/* Handles point to these. An agent is its device's number, and the CPU comes last. */
enum { CPU = 2, AGENTS };
struct pool {
    int agent;
    uint32_t segment, flags;
};

struct signal {
    struct event event;
    int64_t value;
};

struct pointer_info {
    uint32_t size, type;
    void *agent_start, *host_start;
    size_t len;
    void *user_data;
    int *owner;
};

static int agents[AGENTS] = {0, 1, CPU};
static struct pool pools[] = {
    {0, GROUP}, {0, GLOBAL, COARSE_GRAINED}, {1, GROUP}, {1, GLOBAL, COARSE_GRAINED}, {CPU, GLOBAL, FINE_GRAINED},
};

#define ENTER \
    LOCKED; \
    if (!initialized) \
        return NOT_INITIALIZED; \
    if (fails(__func__)) \
        return ERROR

EXPORT int hsa_init(void) {
    LOCKED;
    initialized |= !fails(__func__);
    return initialized ? SUCCESS : OUT_OF_RESOURCES;
}

EXPORT int hsa_iterate_agents(int (*visit)(int *, void *), void *data) {
    ENTER;
    return visit(&agents[CPU], data) ?: visit(&agents[0], data) ?: visit(&agents[1], data);
}

EXPORT int hsa_agent_get_info(int *agent, int name, void *value) {
    ENTER;
    if (name == AGENT_NAME)
        sprintf(memset(value, 0, 64), "Fake HSA agent %d", *agent);
    else if (name == AGENT_DEVICE)
        *(int *)value = *agent != CPU;
    else
        return INVALID_ARGUMENT;
    return SUCCESS;
}

EXPORT int hsa_amd_agent_iterate_memory_pools(int *agent, int (*visit)(struct pool *, void *), void *data) {
    ENTER;
    /* HSA has no contexts. Looking for a device's pools is the first step towards using it. */
    int status = *agent != CPU && fails("context") ? ERROR : SUCCESS;
    for (size_t i = 0; !status && i < sizeof pools / sizeof *pools; i++)
        if (pools[i].agent == *agent)
            status = visit(&pools[i], data);
    return status;
}

EXPORT int hsa_amd_memory_pool_get_info(struct pool *pool, int name, void *value) {
    ENTER;
    REQUIRE(name != POOL_FLAGS || pool->segment == GLOBAL, "only global pools have flags");
    if (name == POOL_SEGMENT || name == POOL_FLAGS)
        *(uint32_t *)value = name == POOL_SEGMENT ? pool->segment : pool->flags;
    else if (name == POOL_ALLOC_ALLOWED)
        *(bool *)value = pool->segment == GLOBAL;
    else
        return INVALID_ARGUMENT;
    return SUCCESS;
}

static bool may_reach(int agent, int owner) { return owner == CPU || (agent != CPU && device_reaches(agent, owner)); }

EXPORT int hsa_amd_agent_memory_pool_get_info(int *agent, struct pool *pool, int name, int *access) {
    ENTER;
    int others = may_reach(*agent, pool->agent) ? DISALLOWED_BY_DEFAULT : NEVER_ALLOWED;
    *access = *agent == pool->agent ? ALLOWED_BY_DEFAULT : others;
    return name ? INVALID_ARGUMENT : SUCCESS;
}

EXPORT int hsa_amd_memory_pool_allocate(struct pool *pool, size_t len, uint32_t flags, void **address) {
    ENTER;
    if (!len || flags || pool->segment != GLOBAL)
        return pool->segment == GLOBAL ? INVALID_ARGUMENT : INVALID_ALLOCATION;
    struct block *block = block_new(pool->agent == CPU ? PINNED : ON_DEVICE, pool->agent, len);
    *address = block ? block->start : NULL;
    return block ? SUCCESS : OUT_OF_RESOURCES;
}

static struct block *allocation(const void *address) {
    struct block *block = block_starting(address, ON_DEVICE) ?: block_starting(address, PINNED);
    return is_piece(block) ? NULL : block;
}

EXPORT int hsa_amd_vmem_retain_alloc_handle(struct block **handle, void *address) {
    ENTER;
    *handle = block_starting(address, ON_DEVICE);
    count_change("retained", is_piece(*handle));
    return is_piece(*handle) ? SUCCESS : INVALID_ALLOCATION;
}

EXPORT int hsa_amd_vmem_handle_release(struct block *handle) {
    ENTER;
    count_change("retained", -1);
    return SUCCESS;
}

EXPORT int hsa_amd_memory_pool_free(void *address) {
    ENTER;
    REQUIRE(allocation(address), "not an allocation");
    block_free(allocation(address));
    return SUCCESS;
}

EXPORT int hsa_amd_agents_allow_access(uint32_t count, int **allowed, const uint32_t *flags, const void *address) {
    ENTER;
    struct block *block = allocation(address);
    if (!count || flags || !block)
        return INVALID_ARGUMENT;
    block->readers = 1u << block->device;
    for (uint32_t i = 0; i < count; i++) {
        if (!may_reach(*allowed[i], block->device))
            return INVALID_ARGUMENT;
        block->readers |= 1u << *allowed[i];
    }
    return SUCCESS;
}

EXPORT int hsa_signal_create(int64_t value, uint32_t count, int **consumers, struct signal **signal) {
    ENTER;
    *signal = calloc(1, sizeof **signal);
    (*signal)->value = value;
    return SUCCESS;
}

EXPORT void hsa_signal_store_screlease(struct signal *signal, int64_t value) {
    LOCKED;
    REQUIRE(!signal->event.pending, "the signal is set before its copy has ended");
    signal->value = value;
}

EXPORT int64_t hsa_signal_load_scacquire(struct signal *signal) {
    LOCKED;
    if (signal->event.pending && event_poll(&signal->event))
        signal->value = signal->event.failed ? -1 : signal->value - 1;
    return signal->value;
}

EXPORT int hsa_amd_memory_async_copy(void *to, int *receiver, const void *from, int *sender, size_t len, uint32_t waits,
                                     const void *wait_signals, struct signal *signal) {
    ENTER;
    if (!to || !from || !signal || waits)
        return INVALID_ARGUMENT;
    const struct block *target = block_at(to), *source = block_at(from);
    REQUIRE(target && source, "a device cannot reach pageable memory");
    unsigned gpus = (1u << *receiver | 1u << *sender) & ~(1u << CPU);
    REQUIRE((target->readers & source->readers & gpus) == gpus, "an agent cannot reach both ends");
    REQUIRE(*receiver != CPU || target->kind == PINNED, "device memory is said to be the CPU's");
    REQUIRE(*sender != CPU || source->kind == PINNED, "device memory is said to be the CPU's");
    return copy_start(NULL, to, from, len, &signal->event) ? SUCCESS : ERROR;
}

EXPORT int hsa_amd_pointer_info(const void *address, struct pointer_info *info, void *allocator, uint32_t *count,
                                void *readers) {
    ENTER;
    if (!address || info->size < sizeof *info)
        return INVALID_ARGUMENT;
    const struct block *block = block_at(address);
    /* The other fields mean nothing for unknown memory. */
    *info = (struct pointer_info){sizeof *info, TYPE_UNKNOWN, .owner = &agents[0]};
    if (block) {
        info->type = block->kind == MAPPED ? TYPE_IPC : TYPE_HSA;
        info->agent_start = block->start;
        info->host_start = block->kind == PINNED ? block->start : NULL;
        info->len = block->len;
        info->owner = &agents[block->device];
    }
    return SUCCESS;
}

EXPORT int hsa_amd_register_deallocation_callback(void *address, void (*callback)(void *, void *), void *data) {
    ENTER;
    struct block *block = allocation(address);
    if (!block)
        return INVALID_ALLOCATION;
    block->on_free = callback;
    block->on_free_data = data;
    return SUCCESS;
}

EXPORT int hsa_amd_ipc_memory_create(void *address, size_t len, void *out) {
    ENTER;
    struct block *block = block_starting(address, ON_DEVICE);
    struct handle handle;
    _Static_assert(sizeof handle == 32, "the size of hsa_amd_ipc_memory_t");
    if (!block || len != block->len || is_piece(block))
        return INVALID_ARGUMENT;
    if (!handle_export(block, &handle))
        return OUT_OF_RESOURCES;
    memcpy(out, &handle, sizeof handle);
    return SUCCESS;
}

EXPORT int hsa_amd_ipc_memory_attach(const void *given, size_t len, uint32_t count, int **users, void **address) {
    ENTER;
    struct handle handle;
    memcpy(&handle, given, sizeof handle);
    struct block *block = len == handle.len && count == 1 ? handle_open_by_pid(&handle, *users[0]) : NULL;
    *address = block ? block->start : NULL;
    return block ? SUCCESS : INVALID_ARGUMENT;
}

EXPORT int hsa_amd_ipc_memory_detach(void *address) {
    ENTER;
    struct block *block = block_starting(address, MAPPED);
    if (!block)
        return INVALID_ARGUMENT;
    block_free(block);
    return SUCCESS;
}

EXPORT int hsa_amd_portable_export_dmabuf(const char *address, size_t len, int *fd, uint64_t *offset) {
    ENTER;
    struct block *block = block_at(address);
    if (!block || block->kind != ON_DEVICE || block->allocator == MANAGED || address + len > block->start + block->len)
        return INVALID_ALLOCATION;
    *fd = fcntl(block_descriptor(block), F_DUPFD_CLOEXEC, 0);
    *offset = address - block->start;
    return SUCCESS;
}
