/* Allocations, and sharing them between processes. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "control.h"
#include "core.h"

#define ARENA_SIZE ((size_t)16 << 30)
#define MAGIC 0x9b0d

static char *arena;
static struct block **blocks; /* by address */
static size_t block_count;

static bool in_arena(const char *address) { return arena && address >= arena && address < arena + ARENA_SIZE; }

static size_t whole_pages(size_t len) { return (len + getpagesize() - 1) & ~(size_t)(getpagesize() - 1); }

/* The lowest free addresses, so that a new allocation is likely to get those of one just freed. */
static char *find_room(size_t len) {
    if (!arena)
        arena = mmap(NULL, ARENA_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(arena != MAP_FAILED, "no address space for the device");
    char *start = arena;
    for (size_t i = 0; i < block_count; i++) {
        if (!in_arena(blocks[i]->start))
            continue;
        if (start + len < blocks[i]->start)
            break;
        start = blocks[i]->start + whole_pages(blocks[i]->len + 1);
    }
    return len <= (size_t)(arena + ARENA_SIZE - start) ? start : NULL;
}

/* How many blocks start at or before an address. */
static size_t blocks_up_to(const char *address) {
    size_t low = 0, high = block_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (blocks[middle]->start <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static uint64_t next_id = 1;

static struct block *block_placed(enum kind kind, int device, char *start, size_t len) {
    struct block *block = malloc(sizeof *block);
    *block = (struct block){start, len, kind, device, .readers = 1u << device, .id = next_id++, .fd = -1};
    block->range = start;
    block->range_len = len;
    if (kind != MAPPED && kind != RESERVED)
        block->bytes = kind == PINNED ? start : calloc(len, 1);

    size_t place = blocks_up_to(start);
    blocks = realloc(blocks, (block_count + 1) * sizeof *blocks);
    memmove(blocks + place + 1, blocks + place, (block_count++ - place) * sizeof *blocks);
    blocks[place] = block;
    return block;
}

struct block *block_new(enum kind kind, int device, size_t len) {
    if (len > ARENA_SIZE || (kind == PINNED && fails("pin")))
        return NULL;
    char *start = kind == PINNED ? aligned_alloc(getpagesize(), whole_pages(len)) : find_room(len);
    return start ? block_placed(kind, device, start, len) : NULL;
}

void block_free(struct block *block) {
    REQUIRE(!block_is_busy(block), "memory is released while a copy uses it");
    if (block->on_free)
        block->on_free(block->start, block->on_free_data);
    size_t place = blocks_up_to(block->start) - 1;
    memmove(blocks + place, blocks + place + 1, (--block_count - place) * sizeof *blocks);
    if (block->kind == MAPPED)
        block_unmap(block);
    if (block->fd >= 0)
        munmap(block->bytes, block->len);
    else
        free(block->bytes);
    if (block->fd >= 0)
        close(block->fd);
    free(block);
}

void blocks_free_all(int device) {
    for (size_t i = block_count; i--;)
        if (blocks[i]->kind == MAPPED ? blocks[i]->readers >> device & 1 : blocks[i]->device == device)
            block_free(blocks[i]);
}

struct block *block_at(const void *address) {
    size_t before = blocks_up_to(address);
    struct block *block = before ? blocks[before - 1] : NULL;
    return block && (const char *)address < block->start + block->len ? block : NULL;
}

struct block *block_starting(const void *address, enum kind kind) {
    struct block *block = block_at(address);
    return block && block->start == address && block->kind == kind ? block : NULL;
}

/* Cuts `len` short where a piece ends and the next goes on. */
static char *bytes_at(const char *address, size_t *len) {
    struct block *block = block_at(address);
    REQUIRE(block ? block->bytes != NULL : !in_arena(address), "a copy uses device addresses that are not allocated");
    if (!block)
        return (char *)address;
    size_t rest = block->start + block->len - address;
    REQUIRE(*len <= (size_t)(block->range + block->range_len - address), "a copy runs past the end of an allocation");
    *len = *len < rest ? *len : rest;
    return block->bytes + (address - block->start);
}

void copy_now(void *to, const void *from, size_t len) {
    for (size_t done = 0, now; (now = len - done); done += now) {
        char *target = bytes_at((char *)to + done, &now), *source = bytes_at((const char *)from + done, &now);
        memcpy(target, source, now);
    }
}

void fill_now(void *to, int byte, size_t len) {
    for (size_t done = 0, now; (now = len - done); done += now) {
        char *target = bytes_at((char *)to + done, &now);
        memset(target, byte, now);
    }
}

static char *map_file(int fd, size_t len) {
    char *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    REQUIRE(bytes != MAP_FAILED, "no room to map an allocation");
    return bytes;
}

/* Most allocations are never shared, so each moves into a file only when it is. */
int block_descriptor(struct block *block) {
    if (block->fd < 0) {
        block->fd = memfd_create("fake-gpu", MFD_CLOEXEC);
        REQUIRE(block->fd >= 0, "no descriptor for an allocation");
        REQUIRE(pwrite(block->fd, block->bytes, block->len, 0) == (ssize_t)block->len, "no room to share an allocation");
        free(block->bytes);
        block->bytes = map_file(block->fd, block->len);
    }
    return block->fd;
}

/* What nvidia-peermem does for the fake network cards: the bytes behind a device pointer, or null. */
EXPORT char *fake_gpu_peer_memory(const char *address) {
    LOCKED;
    struct block *block = block_at(address);
    if (!block || block->kind != ON_DEVICE)
        return NULL;
    REQUIRE(block->allocator != MANAGED, "a card is given pages that move");
    block_descriptor(block); /* after which they move no more */
    return block->bytes + (address - block->start);
}

static uint32_t inode_of(int fd) {
    struct stat status;
    return fstat(fd, &status) ? 0 : status.st_ino;
}

bool handle_export(struct block *block, struct handle *handle) {
    if (fails("export"))
        return false;
    int fd = block_descriptor(block);
    *handle = (struct handle){fd, getpid(), inode_of(fd), MAGIC, block->device, (uintptr_t)block->start, block->len};
    return true;
}

/* Devices come in pairs, one pair to a driver. */
bool device_reaches(int device, int other) { return device == other || (device / 2 == other / 2 && !fails("peer")); }

void block_map(struct block *block, int fd) {
    block->kind = MAPPED;
    block->bytes = map_file(fd, block->len);
    count_change("mappings", 1);
}

void block_unmap(struct block *block) {
    REQUIRE(!block_is_busy(block), "memory is unmapped while a copy uses it");
    munmap(block->bytes, block->len);
    block->kind = RESERVED;
    block->bytes = NULL;
    count_change("close", 1);
    count_change("mappings", -1);
}

struct block *handle_open(const struct handle *handle, int fd, int device) {
    if (fails("open") || handle->magic != MAGIC || inode_of(fd) != handle->inode)
        return NULL;
    struct block *block = device_reaches(device, handle->device) ? block_new(MAPPED, handle->device, handle->len) : NULL;
    if (block) {
        block_map(block, fd);
        block->origin = *handle;
        block->readers = 1u << device;
        block->opens = 1;
    }
    return block;
}

int handle_fetch(const struct handle *handle) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle->pid, handle->fd);
    /* The handle may be stale, so look at what the path is before opening it for use. */
    struct stat status;
    return !stat(path, &status) && (uint32_t)status.st_ino == handle->inode ? open(path, O_RDWR | O_CLOEXEC) : -1;
}

struct block *handle_open_by_pid(const struct handle *handle, int device) {
    int fd = handle_fetch(handle);
    struct block *block = handle_open(handle, fd, device);
    if (fd >= 0)
        close(fd);
    return block;
}

struct block *mapping_overlapping(const struct handle *handle, int device) {
    for (size_t i = 0; i < block_count; i++) {
        const struct handle *origin = &blocks[i]->origin;
        bool overlaps = origin->start < handle->start + handle->len && handle->start < origin->start + origin->len;
        if (blocks[i]->kind == MAPPED && origin->pid == handle->pid && overlaps && blocks[i]->readers >> device & 1)
            return blocks[i];
    }
    return NULL;
}

EXPORT void *fake_gpu_alloc(int device, size_t len) { return fake_gpu_alloc_from("plain", device, len); }

EXPORT void *fake_gpu_alloc_from(const char *name, int device, size_t len) {
    LOCKED;
    static const char *const names[] = {"plain", "virtual", "fabric", "private", "pool", "managed"};
    enum allocator allocator = PLAIN;
    initialized = true;
    while (strcmp(name, names[allocator]))
        REQUIRE(++allocator <= MANAGED, "there is no such allocator");
    size_t piece = is_piece(&(struct block){.allocator = allocator}) ? FAKE_PIECE : len;
    len = (len + piece - 1) / piece * piece;
    char *range = find_room(len);
    for (size_t offset = 0; offset < len; offset += piece) {
        struct block *block = block_placed(ON_DEVICE, device, range + offset, piece);
        block->allocator = allocator;
        block->range = range;
        block->range_len = len;
    }
    return range;
}

EXPORT void fake_gpu_replace(void *piece) {
    LOCKED;
    struct block old = *block_starting(piece, ON_DEVICE);
    block_free(block_at(piece));
    struct block *block = block_placed(ON_DEVICE, old.device, old.start, old.len);
    block->allocator = old.allocator;
    block->range = old.range;
    block->range_len = old.range_len;
}

EXPORT void fake_gpu_free(void *memory) {
    LOCKED;
    struct block *block = block_starting(memory, ON_DEVICE);
    REQUIRE(block, "not an allocation");
    block_free(block);
}

EXPORT void fake_gpu_copy(void *to, const void *from, size_t len) {
    LOCKED;
    if (len)
        copy_now(to, from, len);
}
