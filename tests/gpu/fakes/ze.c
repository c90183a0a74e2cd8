/* A fake libze_loader.so.1 with two drivers of two devices each. It also has what fabtests looks up.
 *
 * As with Intel's driver, contexts of one driver share their allocations, and an IPC handle starts with a descriptor.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core.h"

enum {
    SUCCESS = 0,
    NOT_READY = 1,
    DEVICE_LOST = 0x70000001,
    OUT_OF_DEVICE_MEMORY = 0x70000003,
    UNINITIALIZED = 0x78000001,
    UNSUPPORTED_FEATURE = 0x78000003,
    INVALID_ARGUMENT = 0x78000004,
    UNSUPPORTED_SIZE = 0x78000009,
    UNKNOWN = 0x7ffffffe,
};
enum {
    DEVICE_PROPERTIES = 0x3,
    GROUP_PROPERTIES = 0x6,
    QUEUE_DESC = 0xe,
    LIST_DESC = 0xf,
    POOL_DESC = 0x10,
    EVENT_DESC = 0x11,
    DEVICE_ALLOC_DESC = 0x15,
    HOST_ALLOC_DESC = 0x16,
    ALLOCATION_PROPERTIES = 0x17,
    EXPORT_FD = 0x1a,
};
enum { DRIVERS = 2, GROUPS = 2, SYNCHRONOUS = 1, ASYNCHRONOUS = 2, HOST_VISIBLE = 1, SCOPE_HOST = 4, DMA_BUF = 2 };
enum { TYPE_UNKNOWN, TYPE_HOST, TYPE_DEVICE, TYPE_SHARED };

/* The public structs, as far as they are used. */
#define HEAD \
    uint32_t stype; \
    void *next
struct desc { HEAD; };
struct device_properties { HEAD; char unused[80], uuid[16], name[256]; };
struct group_properties { HEAD; uint32_t flags; size_t pattern; uint32_t queues; };
struct queue_desc { HEAD; uint32_t ordinal, index, flags, mode; };
struct pool_desc { HEAD; uint32_t flags, count; };
struct event_desc { HEAD; uint32_t index, signal, wait; };
struct allocation_properties { HEAD; uint32_t type; uint64_t id, page_size; };
struct export_fd { HEAD; uint32_t flags; int fd; };
typedef struct { uint64_t fd, pool_offset, pid; struct handle ours; char unused[8]; } ipc_handle;

/* What the handles point to. A device is its number across drivers. */
struct context { int driver; };
struct pool { struct context *context; uint32_t count; bool taken[]; };
struct ze_event { struct event event; struct context *context; struct pool *pool; bool used; };
struct list {
    struct context *context;
    int device;
    bool immediate, closed;
    /* A list that is not immediate holds one command: a copy, or without `from` a fill. */
    void *to;
    const void *from;
    size_t len;
    int byte;
};

static int drivers[DRIVERS] = {0, 1}, devices[2 * DRIVERS] = {0, 1, 2, 3};

#define ENTER \
    LOCKED; \
    if (!initialized) \
        return UNINITIALIZED; \
    if (fails(__func__)) \
        return UNKNOWN

#define DESCRIBED(description, type) REQUIRE((description)->stype == type, "a struct has the wrong stype")
#define OWNS(context, device) REQUIRE((device) / 2 == (context)->driver, "the device belongs to another driver")

static int list_handles(uint32_t *count, int **handles, int *first, uint32_t available) {
    if (!*count || *count > available) {
        handles = *count ? handles : NULL;
        *count = available;
    }
    for (uint32_t i = 0; handles && i < *count; i++)
        handles[i] = first + i;
    return SUCCESS;
}

/* The block at an address, if the context's driver knows it. */
static struct block *known(struct context *context, const void *address) {
    struct block *block = block_at(address);
    return block && block->device / 2 == context->driver ? block : NULL;
}

EXPORT int zeInit(uint32_t flags) {
    LOCKED;
    initialized |= !fails(__func__);
    return initialized ? SUCCESS : UNINITIALIZED;
}

EXPORT int zeDriverGet(uint32_t *count, int **handles) {
    ENTER;
    return list_handles(count, handles, drivers, DRIVERS);
}

EXPORT int zeDeviceGet(int *driver, uint32_t *count, int **handles) {
    ENTER;
    return list_handles(count, handles, &devices[2 * *driver], 2);
}

EXPORT int zeDeviceGetSubDevices(int *device, uint32_t *count, int **handles) {
    ENTER;
    return list_handles(count, handles, NULL, 0);
}

EXPORT int zeDeviceGetProperties(int *device, struct device_properties *properties) {
    ENTER;
    DESCRIBED(properties, DEVICE_PROPERTIES);
    memset(properties->uuid, 'a' + *device, sizeof properties->uuid);
    sprintf(properties->name, "Fake Level Zero device %d of driver %d", *device % 2, *device / 2);
    return SUCCESS;
}

EXPORT int zeDeviceGetCommandQueueGroupProperties(int *device, uint32_t *count, struct group_properties *groups) {
    ENTER;
    enum { COMPUTE = 1, COPY = 2 };
    for (uint32_t i = 0; groups && i < *count && i < GROUPS; i++) {
        DESCRIBED(&groups[i], GROUP_PROPERTIES);
        groups[i].flags = i ? COPY : COMPUTE | COPY;
        groups[i].queues = 1;
    }
    return list_handles(count, NULL, NULL, GROUPS);
}

EXPORT int zeDeviceCanAccessPeer(int *device, int *peer, uint8_t *allowed) {
    ENTER;
    *allowed = device_reaches(*device, *peer);
    return SUCCESS;
}

EXPORT int zeContextCreate(int *driver, const struct desc *description, struct context **context) {
    ENTER;
    *context = malloc(sizeof **context);
    (*context)->driver = *driver;
    return SUCCESS;
}

static int new_list(struct context *context, int device, bool immediate, struct list **list) {
    OWNS(context, device);
    if (fails("context"))
        return OUT_OF_DEVICE_MEMORY;
    *list = malloc(sizeof **list);
    **list = (struct list){context, device, immediate};
    return SUCCESS;
}

EXPORT int zeCommandListCreateImmediate(struct context *context, int *device, const struct queue_desc *description,
                                        struct list **list) {
    ENTER;
    DESCRIBED(description, QUEUE_DESC);
    REQUIRE(description->mode == ASYNCHRONOUS, "appending to this list would block");
    return description->ordinal >= GROUPS || description->index ? INVALID_ARGUMENT : new_list(context, *device, true, list);
}

EXPORT int zeCommandListCreate(struct context *context, int *device, const struct desc *description, struct list **list) {
    ENTER;
    DESCRIBED(description, LIST_DESC);
    return new_list(context, *device, false, list);
}

EXPORT int zeCommandQueueCreate(struct context *context, int *device, const struct queue_desc *description,
                                struct list **queue) {
    ENTER;
    DESCRIBED(description, QUEUE_DESC);
    return description->mode == SYNCHRONOUS ? new_list(context, *device, false, queue) : UNSUPPORTED_FEATURE;
}

static void require_reach(const struct list *list, const void *address) {
    const struct block *block = block_at(address);
    if (!block)
        return;
    OWNS(list->context, block->device);
    if (block->kind == MAPPED)
        REQUIRE(block->readers >> list->device & 1, "the handle was opened for another device");
    if (block->kind == ON_DEVICE)
        REQUIRE(device_reaches(list->device, block->device), "the device cannot reach this memory");
}

static int record(struct list *list, void *to, const void *from, int byte, size_t len) {
    REQUIRE(!list->closed, "the list is closed");
    if (list->immediate || list->to)
        return UNSUPPORTED_FEATURE;
    list->to = to;
    list->from = from;
    list->byte = byte;
    list->len = len;
    return SUCCESS;
}

EXPORT int zeCommandListAppendMemoryCopy(struct list *list, void *to, const void *from, size_t len,
                                         struct ze_event *event, uint32_t waits, void *wait_events) {
    ENTER;
    if (!to || !from || waits)
        return INVALID_ARGUMENT;
    require_reach(list, to);
    require_reach(list, from);
    if (!list->immediate)
        return record(list, to, from, 0, len);
    REQUIRE(event && event->context == list->context, "the event belongs to another context");
    REQUIRE(!event->used, "the event was not reset");
    event->used = copy_start(NULL, to, from, len, &event->event);
    return event->used ? SUCCESS : UNKNOWN;
}

EXPORT int zeCommandListAppendMemoryFill(struct list *list, void *to, const uint8_t *pattern, size_t pattern_len,
                                         size_t len, void *event, uint32_t waits, void *wait_events) {
    ENTER;
    require_reach(list, to);
    return pattern_len == 1 && !event && !waits ? record(list, to, NULL, *pattern, len) : UNSUPPORTED_FEATURE;
}

EXPORT int zeCommandListClose(struct list *list) {
    ENTER;
    list->closed = true;
    return SUCCESS;
}

EXPORT int zeCommandListReset(struct list *list) {
    ENTER;
    *list = (struct list){list->context, list->device, list->immediate};
    return SUCCESS;
}

EXPORT int zeCommandQueueExecuteCommandLists(struct list *queue, uint32_t count, struct list **lists, void *fence) {
    ENTER;
    for (uint32_t i = 0; i < count; i++) {
        const struct list *list = lists[i];
        REQUIRE(list->closed, "the list is still open");
        if (list->len && list->from)
            copy_now(list->to, list->from, list->len);
        else if (list->len)
            fill_now(list->to, list->byte, list->len);
    }
    return SUCCESS;
}

EXPORT int zeEventPoolCreate(struct context *context, const struct pool_desc *description, uint32_t count, int **users,
                             struct pool **pool) {
    ENTER;
    DESCRIBED(description, POOL_DESC);
    REQUIRE(description->flags & HOST_VISIBLE, "the host cannot query these events");
    for (uint32_t i = 0; i < count; i++)
        OWNS(context, *users[i]);
    *pool = calloc(1, sizeof **pool + description->count);
    (*pool)->context = context;
    (*pool)->count = description->count;
    return SUCCESS;
}

EXPORT int zeEventCreate(struct pool *pool, const struct event_desc *description, struct ze_event **event) {
    ENTER;
    DESCRIBED(description, EVENT_DESC);
    REQUIRE(description->index < pool->count && !pool->taken[description->index], "this place in the pool is not free");
    REQUIRE(description->signal & SCOPE_HOST, "the host might not see the copied bytes");
    pool->taken[description->index] = true;
    *event = calloc(1, sizeof **event);
    (*event)->context = pool->context;
    (*event)->pool = pool;
    return SUCCESS;
}

EXPORT int zeEventHostReset(struct ze_event *event) {
    ENTER;
    REQUIRE(!event->event.pending, "the event is reset before its copy has ended");
    event->used = false;
    return SUCCESS;
}

EXPORT int zeEventQueryStatus(struct ze_event *event) {
    LOCKED;
    if (!event->used || !event_poll(&event->event))
        return NOT_READY;
    return event->event.failed || fails(__func__) ? DEVICE_LOST : SUCCESS;
}

static int allocate(void **address, enum kind kind, int device, size_t len, size_t alignment) {
    if (!len || alignment & (alignment - 1))
        return UNSUPPORTED_SIZE;
    struct block *block = block_new(kind, device, len);
    *address = block ? block->start : NULL;
    return block ? SUCCESS : OUT_OF_DEVICE_MEMORY;
}

EXPORT int zeMemAllocDevice(struct context *context, const struct desc *description, size_t len, size_t alignment,
                            int *device, void **address) {
    ENTER;
    DESCRIBED(description, DEVICE_ALLOC_DESC);
    OWNS(context, *device);
    return allocate(address, ON_DEVICE, *device, len, alignment);
}

EXPORT int zeMemAllocHost(struct context *context, const struct desc *description, size_t len, size_t alignment,
                          void **address) {
    ENTER;
    DESCRIBED(description, HOST_ALLOC_DESC);
    return allocate(address, PINNED, 2 * context->driver, len, alignment);
}

EXPORT int zeMemFree(struct context *context, void *address) {
    ENTER;
    struct block *block = known(context, address);
    if (!block || block->start != address || block->kind == MAPPED)
        return INVALID_ARGUMENT;
    block_free(block);
    return SUCCESS;
}

/* The pool's own dma-buf. No allocation's bytes are at the start of it. */
static int pool_descriptor(void) {
    static int fd = -1;
    if (fd < 0)
        REQUIRE(!ftruncate(fd = memfd_create("fake-pool", MFD_CLOEXEC), 2 << 20), "no room for a pool");
    return fd;
}

EXPORT int zeMemGetAllocProperties(struct context *context, const void *address,
                                   struct allocation_properties *properties, int **device) {
    ENTER;
    DESCRIBED(properties, ALLOCATION_PROPERTIES);
    if (!address)
        return INVALID_ARGUMENT;
    struct block *block = known(context, address);
    properties->type = !block ? TYPE_UNKNOWN : block->kind == PINNED ? TYPE_HOST : TYPE_DEVICE;
    if (block && block->allocator == MANAGED)
        properties->type = TYPE_SHARED;
    properties->id = block ? block->id : 0;
    /* The device of unknown memory is unspecified. */
    if (device)
        *device = !block ? &devices[2 * context->driver] : block->kind == PINNED ? NULL : &devices[block->device];
    struct export_fd *export = properties->next;
    if (export) {
        DESCRIBED(export, EXPORT_FD);
        if (export->flags != DMA_BUF || !block || block->kind != ON_DEVICE)
            return UNSUPPORTED_FEATURE;
        export->fd = block->allocator == POOL && block->len <= 2 << 20 ? pool_descriptor() : block_descriptor(block);
    }
    return SUCCESS;
}

EXPORT int zeMemGetAddressRange(struct context *context, const void *address, void **start, size_t *len) {
    ENTER;
    struct block *block = known(context, address);
    if (!block)
        return INVALID_ARGUMENT;
    *start = block->start;
    *len = block->len;
    return SUCCESS;
}

EXPORT int zeMemGetIpcHandle(struct context *context, const void *address, ipc_handle *out) {
    ENTER;
    struct block *block = block_starting(address, ON_DEVICE);
    struct handle handle;
    REQUIRE(block && known(context, address), "the pointer is not the base of a device allocation");
    if (!handle_export(block, &handle))
        return UNSUPPORTED_FEATURE;
    *out = (ipc_handle){.fd = handle.fd, .pid = fails("bare_handle") ? getpid() : 0, .ours = handle};
    return SUCCESS;
}

EXPORT int zeMemOpenIpcHandle(struct context *context, int *device, ipc_handle given, uint32_t flags, void **address) {
    ENTER;
    OWNS(context, *device);
    struct handle handle = given.ours;
    handle.fd = given.fd;
    struct block *block = given.pid ? handle_open_by_pid(&handle, *device) : handle_open(&handle, handle.fd, *device);
    *address = block ? block->start : NULL;
    return block ? SUCCESS : INVALID_ARGUMENT;
}

EXPORT int zeMemCloseIpcHandle(struct context *context, const void *address) {
    ENTER;
    struct block *block = block_starting(address, MAPPED);
    if (!block)
        return INVALID_ARGUMENT;
    block_free(block);
    return SUCCESS;
}

static int destroy(void *object) {
    free(object);
    return SUCCESS;
}

EXPORT int zeContextDestroy(struct context *context) { return destroy(context); }
EXPORT int zeCommandListDestroy(struct list *list) { return destroy(list); }
EXPORT int zeCommandQueueDestroy(struct list *queue) { return destroy(queue); }
/* Every queue is synchronous. */
EXPORT int zeCommandQueueSynchronize(struct list *queue, uint64_t timeout) { return SUCCESS; }
EXPORT int zeMemAllocShared(void) { return UNSUPPORTED_FEATURE; }
EXPORT int zeDriverGetExtensionFunctionAddress(void) { return UNSUPPORTED_FEATURE; }
