/* A fake libcuda.so.1 with two devices. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core.h"

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    MAP_FAILED = 205,
    ALREADY_MAPPED = 208,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    UNKNOWN = 999,
};
enum { MEMORY_TYPE = 2, SYNC_MEMOPS = 6, BUFFER_ID = 7, DEVICE_ORDINAL = 9, RANGE_START = 11, RANGE_SIZE = 12 };
enum { DEVICES = 2, TYPE_HOST = 1, TYPE_DEVICE = 2, NON_BLOCKING = 1, LAZY_PEER_ACCESS = 1, DMA_BUF = 1 };

struct context {
    int device;
    bool retained;
};

struct cu_stream {
    struct stream stream;
    struct context *context;
};

struct cu_event {
    struct event event;
    struct context *context;
};

typedef union {
    char reserved[64];
} ipc_handle;

static bool initialized;
static struct context contexts[DEVICES] = {{0}, {1}};
static __thread struct context *stack[8];
static __thread int depth;

#define ENTER \
    LOCKED; \
    if (!initialized) \
        return NOT_INITIALIZED; \
    if (fails(__func__)) \
        return UNKNOWN

#define ENTER_CONTEXT \
    ENTER; \
    if (!depth) \
        return INVALID_CONTEXT; \
    __attribute__((unused)) struct context *current = stack[depth - 1]

static bool is_device(int device) { return device >= 0 && device < DEVICES; }

EXPORT int cuInit(unsigned flags) {
    LOCKED;
    if (flags || fails(__func__))
        return flags ? INVALID_VALUE : NO_DEVICE;
    initialized = true;
    return SUCCESS;
}

EXPORT int cuDeviceGetCount(int *count) {
    ENTER;
    *count = DEVICES;
    return SUCCESS;
}

EXPORT int cuDeviceGet(int *device, int ordinal) {
    ENTER;
    *device = ordinal;
    return is_device(ordinal) ? SUCCESS : INVALID_DEVICE;
}

EXPORT int cuDeviceGetName(char *name, int len, int device) {
    ENTER;
    snprintf(name, len, "Fake CUDA device %d", device);
    return is_device(device) ? SUCCESS : INVALID_DEVICE;
}

EXPORT int cuDevicePrimaryCtxRetain(struct context **context, int device) {
    ENTER;
    if (!is_device(device))
        return INVALID_DEVICE;
    if (fails("context"))
        return OUT_OF_MEMORY;
    *context = &contexts[device];
    contexts[device].retained = true;
    return SUCCESS;
}

EXPORT int cuCtxPushCurrent_v2(struct context *context) {
    ENTER;
    if (!context || !context->retained)
        return INVALID_CONTEXT;
    REQUIRE(depth < 8, "contexts are pushed and never popped");
    stack[depth++] = context;
    return SUCCESS;
}

EXPORT int cuCtxPopCurrent_v2(struct context **context) {
    ENTER_CONTEXT;
    *context = stack[--depth];
    return SUCCESS;
}

EXPORT int cuPointerGetAttributes(unsigned count, const int *names, void **values, void *address) {
    ENTER;
    static const struct block unknown = {.device = -2};
    const struct block *block = block_at(address) ?: &unknown;
    for (unsigned i = 0; i < count; i++) {
        switch (names[i]) {
        case MEMORY_TYPE:
            *(unsigned *)values[i] = block == &unknown ? 0 : block->kind == PINNED ? TYPE_HOST : TYPE_DEVICE;
            break;
        case SYNC_MEMOPS:
            *(unsigned *)values[i] = block->synchronous;
            break;
        case BUFFER_ID:
            *(uint64_t *)values[i] = block->id;
            break;
        case DEVICE_ORDINAL:
            *(int *)values[i] = block->device;
            break;
        case RANGE_START:
            *(void **)values[i] = block->start;
            break;
        case RANGE_SIZE:
            *(size_t *)values[i] = block->len;
            break;
        default:
            return INVALID_VALUE;
        }
    }
    return SUCCESS;
}

EXPORT int cuPointerSetAttribute(const unsigned *value, int name, void *address) {
    ENTER;
    if (name != SYNC_MEMOPS || !block_at(address))
        return INVALID_VALUE;
    block_at(address)->synchronous = *value;
    return SUCCESS;
}

static int allocate(void **address, enum kind kind, int device, size_t len) {
    struct block *block = len ? block_new(kind, device, len) : NULL;
    if (!block)
        return len ? OUT_OF_MEMORY : INVALID_VALUE;
    *address = block->start;
    return SUCCESS;
}

static int release(void *address, enum kind kind) {
    struct block *block = block_starting(address, kind);
    if (!block)
        return INVALID_VALUE;
    if (kind != MAPPED || !--block->opens)
        block_free(block);
    return SUCCESS;
}

EXPORT int cuMemAlloc_v2(void **address, size_t len) {
    ENTER_CONTEXT;
    return allocate(address, ON_DEVICE, current->device, len);
}

EXPORT int cuMemFree_v2(void *address) {
    ENTER_CONTEXT;
    return release(address, ON_DEVICE);
}

EXPORT int cuMemHostAlloc(void **address, size_t len, unsigned flags) {
    ENTER_CONTEXT;
    return flags & ~7 ? INVALID_VALUE : allocate(address, PINNED, current->device, len);
}

EXPORT int cuMemFreeHost(void *address) {
    ENTER_CONTEXT;
    return release(address, PINNED);
}

EXPORT int cuStreamCreate(struct cu_stream **stream, unsigned flags) {
    ENTER_CONTEXT;
    REQUIRE(flags == NON_BLOCKING, "this stream would wait for the program's kernels");
    *stream = calloc(1, sizeof **stream);
    (*stream)->context = current;
    return SUCCESS;
}

EXPORT int cuStreamSynchronize(struct cu_stream *stream) {
    ENTER_CONTEXT;
    stream_drain(&stream->stream);
    return SUCCESS;
}

EXPORT int cuEventCreate(struct cu_event **event, unsigned flags) {
    ENTER_CONTEXT;
    *event = calloc(1, sizeof **event);
    (*event)->context = current;
    return SUCCESS;
}

EXPORT int cuEventRecord(struct cu_event *event, struct cu_stream *stream) {
    ENTER_CONTEXT;
    if (event->context != stream->context)
        return INVALID_HANDLE;
    stream_mark(&stream->stream, &event->event);
    return SUCCESS;
}

EXPORT int cuEventQuery(struct cu_event *event) {
    LOCKED;
    if (!event_poll(&event->event))
        return NOT_READY;
    return event->event.failed || fails(__func__) ? ILLEGAL_ADDRESS : SUCCESS;
}

EXPORT int cuMemcpyAsync(void *to, const void *from, size_t len, struct cu_stream *stream) {
    ENTER_CONTEXT;
    REQUIRE(stream, "the default stream would wait for the program's kernels");
    if (stream->context != current)
        return INVALID_HANDLE;
    const struct block *ends[] = {block_at(to), block_at(from)};
    for (int i = 0; i < 2; i++) {
        REQUIRE(ends[i], "a copy with pageable memory may block");
        if (ends[i]->kind == MAPPED && !(ends[i]->readers >> current->device & 1))
            return INVALID_VALUE;
    }
    return copy_start(&stream->stream, to, from, len, NULL) ? SUCCESS : UNKNOWN;
}

EXPORT int cuIpcGetMemHandle(ipc_handle *out, void *address) {
    ENTER_CONTEXT;
    struct block *block = block_starting(address, ON_DEVICE);
    struct handle handle;
    if (!block)
        return INVALID_VALUE;
    if (!handle_export(block, &handle))
        return MAP_FAILED;
    memcpy(memset(out, 0, sizeof *out), &handle, sizeof handle);
    return SUCCESS;
}

EXPORT int cuIpcOpenMemHandle_v2(void **address, ipc_handle given, unsigned flags) {
    ENTER_CONTEXT;
    struct handle handle;
    memcpy(&handle, &given, sizeof handle);
    if (flags != LAZY_PEER_ACCESS)
        return INVALID_VALUE;
    if (handle.pid == getpid())
        return INVALID_CONTEXT;
    struct block *block = mapping_overlapping(&handle, current->device);
    if (block && block->origin.inode != handle.inode)
        return ALREADY_MAPPED;
    if (block)
        block->opens++;
    else if (!(block = handle_open_by_pid(&handle, current->device)))
        return MAP_FAILED;
    *address = block->start;
    return SUCCESS;
}

EXPORT int cuIpcCloseMemHandle(void *address) {
    ENTER_CONTEXT;
    return release(address, MAPPED);
}

/* Unlike a real dma-buf, this file holds the whole allocation. Its position says where the range starts. */
EXPORT int cuMemGetHandleForAddressRange(int *fd, char *start, size_t len, int type, uint64_t flags) {
    ENTER_CONTEXT;
    struct block *block = block_at(start);
    size_t page = getpagesize();
    if (type != DMA_BUF || flags || !block || block->kind != ON_DEVICE || (uintptr_t)start % page || len % page)
        return INVALID_VALUE;
    if (!len || start + len - page >= block->start + block->len)
        return INVALID_VALUE;
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", block_descriptor(block));
    *fd = open(path, O_RDWR | O_CLOEXEC);
    return lseek(*fd, start - block->start, SEEK_SET) < 0 ? INVALID_VALUE : SUCCESS;
}
