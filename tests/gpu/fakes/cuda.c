/* A fake libcuda.so.1 with two devices. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "control.h"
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
    CONTEXT_IS_DESTROYED = 709,
    NOT_SUPPORTED = 801,
    UNKNOWN = 999,
};
enum {
    CONTEXT = 1,
    MEMORY_TYPE = 2,
    SYNC_MEMOPS = 6,
    BUFFER_ID = 7,
    IS_MANAGED = 8,
    DEVICE_ORDINAL = 9,
    IS_LEGACY_IPC = 10,
    RANGE_START = 11,
    RANGE_SIZE = 12,
    HANDLE_TYPES = 14,
    MEMPOOL = 17,
    MAPPING_SIZE = 18,
    MAPPING_BASE = 19,
};
enum { RDMA_SUPPORTED = 116, FLUSH_OPTIONS = 117, WRITES_ORDERING = 118, OWNER = 100 };
enum { DEVICES = 2, TYPE_HOST = 1, TYPE_DEVICE = 2, NON_BLOCKING = 1, LAZY_PEER_ACCESS = 1, DMA_BUF = 1 };
enum { DESCRIPTOR_HANDLE = 1, FABRIC_HANDLE = 8, RELAXED = 2, MAP_HOST = 8, CONTEXT_SYNC_MEMOPS = 0x80 };
#define DEFAULT_STREAM ((struct cu_stream *)1)

struct context {
    int device;
    bool retained;
    unsigned flags;
    uint64_t id;
    struct stream default_stream;
};

/* A handle for a piece of virtual memory: one of ours, or else the file of an imported one. */
struct piece {
    struct block *block;
    int fd;
};

struct cu_stream {
    uint64_t context_id;
    struct stream stream;
    struct context *context;
};

struct cu_event {
    uint64_t context_id;
    struct event event;
    struct context *context;
};

typedef union {
    char reserved[64];
} ipc_handle;

static bool is_capturing;
static __thread unsigned capture_mode;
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

#define MAY_BREAK_CAPTURES REQUIRE(!is_capturing || capture_mode == RELAXED, "this breaks the capture of a graph")
#define ALIVE(object) REQUIRE((object)->context_id == (object)->context->id, "this was freed by a reset")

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
    static uint64_t last_id;
    if (!contexts[device].retained)
        contexts[device] = (struct context){device, true, MAP_HOST, ++last_id};
    return SUCCESS;
}

EXPORT void fake_gpu_reset(int device) {
    LOCKED;
    blocks_free_all(device);
    contexts[device] = (struct context){device};
}

EXPORT int cuCtxGetId(struct context *context, uint64_t *id) {
    LOCKED;
    *id = context->id;
    return context->retained ? SUCCESS : CONTEXT_IS_DESTROYED;
}

EXPORT int cuCtxGetFlags(unsigned *flags) {
    ENTER_CONTEXT;
    *flags = current->flags;
    return SUCCESS;
}

EXPORT int cuCtxSetFlags(unsigned flags) {
    ENTER_CONTEXT;
    REQUIRE(flags & MAP_HOST, "the program's own flags are overwritten");
    current->flags = flags;
    return SUCCESS;
}

EXPORT int cuDeviceGetAttribute(int *value, int name, int device) {
    ENTER;
    *value = name == WRITES_ORDERING ? device * OWNER : 1;
    return name >= RDMA_SUPPORTED && name <= WRITES_ORDERING && is_device(device) ? SUCCESS : INVALID_VALUE;
}

EXPORT int cuDeviceGetPCIBusId(char *address, int len, int device) {
    ENTER;
    snprintf(address, len, "0000:%02X:00.0", 0xa0 + device);
    return SUCCESS;
}

EXPORT int cuFlushGPUDirectRDMAWrites(int target, int scope) {
    ENTER_CONTEXT;
    return !target && scope == OWNER ? SUCCESS : INVALID_VALUE;
}

EXPORT void fake_gpu_capture(int lasts) {
    LOCKED;
    is_capturing = lasts;
    REQUIRE(!capture_mode && !depth, "the thread is left as it was");
}

EXPORT int cuThreadExchangeStreamCaptureMode(unsigned *mode) {
    unsigned before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return SUCCESS;
}

/* The driver's own copy of pageable bytes. */
static void *staged(const void *from, size_t len) {
    static struct staging {
        struct staging *next;
        char bytes[];
    } *all;
    struct staging *staging = malloc(sizeof *staging + len);
    staging->next = all;
    all = staging;
    return memcpy(staging->bytes, from, len);
}

EXPORT void fake_gpu_copy_lazily(void *to, const void *from, size_t len) {
    LOCKED;
    struct context *context = &contexts[block_at(to)->device];
    if (block_at(to)->synchronous || context->flags & CONTEXT_SYNC_MEMOPS)
        copy_now(to, from, len);
    else
        copy_start(&context->default_stream, to, staged(from, len), len, NULL);
}

static int handle_types(const struct block *block) {
    return block->allocator == VIRTUAL ? DESCRIPTOR_HANDLE : block->allocator == FABRIC ? FABRIC_HANDLE : 0;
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
        case CONTEXT:
            *(void **)values[i] = block == &unknown || block->allocator != PLAIN ? NULL : &contexts[block->device];
            break;
        case IS_MANAGED:
            *(unsigned *)values[i] = block->allocator == MANAGED;
            break;
        case IS_LEGACY_IPC:
            *(unsigned *)values[i] = block->kind == ON_DEVICE && block != &unknown && block->allocator == PLAIN;
            break;
        case HANDLE_TYPES:
            *(uint64_t *)values[i] = handle_types(block);
            break;
        case MEMPOOL:
            *(void **)values[i] = block->allocator == POOL ? contexts : NULL;
            break;
        case RANGE_START:
        case MAPPING_BASE:
            *(void **)values[i] = names[i] == RANGE_START ? block->range : block->start;
            break;
        case RANGE_SIZE:
        case MAPPING_SIZE:
            *(size_t *)values[i] = names[i] == RANGE_SIZE ? block->range_len : block->len;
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
    if (is_piece(block_at(address)))
        return NOT_SUPPORTED;
    block_at(address)->synchronous = *value;
    return SUCCESS;
}

static int allocate(void **address, enum kind kind, int device, size_t len) {
    MAY_BREAK_CAPTURES;
    struct block *block = len ? block_new(kind, device, len) : NULL;
    if (!block)
        return len ? OUT_OF_MEMORY : INVALID_VALUE;
    *address = block->start;
    return SUCCESS;
}

static int release(void *address, enum kind kind) {
    MAY_BREAK_CAPTURES;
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
    (*stream)->context_id = current->id;
    return SUCCESS;
}

EXPORT int cuStreamSynchronize(struct cu_stream *stream) {
    ENTER_CONTEXT;
    MAY_BREAK_CAPTURES;
    count_change("default_stream", stream == DEFAULT_STREAM);
    stream_drain(stream == DEFAULT_STREAM ? &current->default_stream : &stream->stream);
    return SUCCESS;
}

EXPORT int cuEventCreate(struct cu_event **event, unsigned flags) {
    ENTER_CONTEXT;
    *event = calloc(1, sizeof **event);
    (*event)->context = current;
    (*event)->context_id = current->id;
    return SUCCESS;
}

EXPORT int cuEventRecord(struct cu_event *event, struct cu_stream *stream) {
    ENTER_CONTEXT;
    ALIVE(event);
    if (event->context != stream->context)
        return INVALID_HANDLE;
    stream_mark(&stream->stream, &event->event);
    return SUCCESS;
}

EXPORT int cuEventQuery(struct cu_event *event) {
    LOCKED;
    MAY_BREAK_CAPTURES;
    if (!event_poll(&event->event))
        return NOT_READY;
    return event->event.failed || fails(__func__) ? ILLEGAL_ADDRESS : SUCCESS;
}

EXPORT int cuMemcpyAsync(void *to, const void *from, size_t len, struct cu_stream *stream) {
    ENTER_CONTEXT;
    REQUIRE(stream, "the default stream would wait for the program's kernels");
    ALIVE(stream);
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
    if (!block || block->allocator != PLAIN)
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

static bool kernel_runs(void) {
    LOCKED;
    return fails("idle");
}

EXPORT int cuIpcCloseMemHandle(void *address) {
    while (kernel_runs())
        usleep(1000);
    ENTER_CONTEXT;
    return release(address, MAPPED);
}

static int give_piece(struct piece **handle, struct piece piece) {
    *(*handle = malloc(sizeof piece)) = piece;
    count_change("retained", 1);
    return SUCCESS;
}

EXPORT int cuMemRetainAllocationHandle(struct piece **handle, void *address) {
    ENTER;
    return is_piece(block_at(address)) ? give_piece(handle, (struct piece){block_at(address), -1}) : INVALID_VALUE;
}

EXPORT int cuMemRelease(struct piece *piece) {
    ENTER;
    count_change("retained", -1);
    if (!piece->block)
        close(piece->fd);
    free(piece);
    return SUCCESS;
}

EXPORT int cuMemExportToShareableHandle(void *out, struct piece *piece, int type, uint64_t flags) {
    ENTER;
    struct handle handle;
    if (flags || !(handle_types(piece->block) & type) || !handle_export(piece->block, &handle))
        return INVALID_VALUE;
    if (type == FABRIC_HANDLE)
        memcpy(memset(out, 0, sizeof(ipc_handle)), &handle, sizeof handle);
    else
        *(int *)out = fcntl(handle.fd, F_DUPFD_CLOEXEC, 0);
    return SUCCESS;
}

EXPORT int cuMemImportFromShareableHandle(struct piece **handle, void *shared, int type) {
    ENTER;
    if (fails("open"))
        return MAP_FAILED;
    int fd = type == FABRIC_HANDLE ? handle_fetch(shared) : fcntl((intptr_t)shared, F_DUPFD_CLOEXEC, 0);
    return fd < 0 ? INVALID_VALUE : give_piece(handle, (struct piece){NULL, fd});
}

EXPORT int cuMemAddressReserve(void **address, size_t len, size_t alignment, void *hint, uint64_t flags) {
    ENTER;
    return len % FAKE_PIECE || flags ? INVALID_VALUE : allocate(address, RESERVED, 0, len);
}

EXPORT int cuMemAddressFree(void *address, size_t len) {
    ENTER;
    return release(address, RESERVED);
}

EXPORT int cuMemMap(void *address, size_t len, size_t offset, struct piece *piece, uint64_t flags) {
    ENTER;
    struct block *block = block_starting(address, RESERVED);
    struct stat status;
    if (!block || offset || flags || len != block->len || fstat(piece->fd, &status) || status.st_size != len)
        return INVALID_VALUE;
    block_map(block, piece->fd);
    block->allocator = PRIVATE;
    block->readers = 0;
    return SUCCESS;
}

EXPORT int cuMemSetAccess(void *address, size_t len, const int access[3], size_t count) {
    ENTER;
    struct block *block = block_starting(address, MAPPED);
    if (!block || len != block->len || count != 1 || access[0] != 1 || !access[2] || !is_device(access[1]))
        return INVALID_VALUE;
    block->readers = 1u << access[1];
    return SUCCESS;
}


EXPORT int cuMemUnmap(void *address, size_t len) {
    ENTER;
    struct block *block = block_starting(address, MAPPED);
    if (!is_piece(block) || len != block->len)
        return INVALID_VALUE;
    block_unmap(block);
    return SUCCESS;
}

/* Unlike a real dma-buf, this file holds the whole allocation. Its position says where the range starts. */
EXPORT int cuMemGetHandleForAddressRange(int *fd, char *start, size_t len, int type, uint64_t flags) {
    ENTER_CONTEXT;
    struct block *block = block_at(start);
    size_t page = getpagesize();
    if (type != DMA_BUF || flags || !block || block->kind != ON_DEVICE || (uintptr_t)start % page || len % page)
        return INVALID_VALUE;
    if (!len || block->allocator == MANAGED || start + len - page >= block->start + block->len)
        return INVALID_VALUE;
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", block_descriptor(block));
    *fd = open(path, O_RDWR | O_CLOEXEC);
    return lseek(*fd, start - block->start, SEEK_SET) < 0 ? INVALID_VALUE : SUCCESS;
}
