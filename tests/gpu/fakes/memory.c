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

struct block *block_new(enum kind kind, int device, size_t len) {
    static uint64_t next_id = 1;
    if (len > ARENA_SIZE || (kind == PINNED && fails("pin")))
        return NULL;
    char *start = kind == PINNED ? aligned_alloc(getpagesize(), whole_pages(len)) : find_room(len);
    if (!start)
        return NULL;
    struct block *block = malloc(sizeof *block);
    *block = (struct block){start, len, kind, device, .readers = 1u << device, .id = next_id++, .fd = -1};
    if (kind != MAPPED)
        block->bytes = kind == PINNED ? start : calloc(len, 1);

    size_t place = blocks_up_to(start);
    blocks = realloc(blocks, (block_count + 1) * sizeof *blocks);
    memmove(blocks + place + 1, blocks + place, (block_count++ - place) * sizeof *blocks);
    blocks[place] = block;
    return block;
}

void block_free(struct block *block) {
    REQUIRE(!block_is_busy(block), "memory is released while a copy uses it");
    if (block->on_free)
        block->on_free(block->start, block->on_free_data);
    size_t place = blocks_up_to(block->start) - 1;
    memmove(blocks + place, blocks + place + 1, (--block_count - place) * sizeof *blocks);
    if (block->kind == MAPPED) {
        count_change("close", 1);
        count_change("mappings", -1);
    }
    if (block->kind == MAPPED || block->fd >= 0)
        munmap(block->bytes, block->len);
    else
        free(block->bytes);
    if (block->fd >= 0)
        close(block->fd);
    free(block);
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

static char *bytes_at(const void *address, size_t len) {
    struct block *block = block_at(address);
    REQUIRE(block || !in_arena(address), "a copy uses device addresses that are not allocated");
    if (!block)
        return (char *)address;
    size_t offset = (const char *)address - block->start;
    REQUIRE(len <= block->len - offset, "a copy runs past the end of an allocation");
    return block->bytes + offset;
}

void copy_now(void *to, const void *from, size_t len) { memcpy(bytes_at(to, len), bytes_at(from, len), len); }

void fill_now(void *to, int byte, size_t len) { memset(bytes_at(to, len), byte, len); }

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

struct block *handle_open(const struct handle *handle, int fd, int device) {
    if (fails("open") || handle->magic != MAGIC || inode_of(fd) != handle->inode)
        return NULL;
    struct block *block = device_reaches(device, handle->device) ? block_new(MAPPED, handle->device, handle->len) : NULL;
    if (block) {
        block->bytes = map_file(fd, block->len);
        block->origin = *handle;
        block->readers = 1u << device;
        block->opens = 1;
        count_change("mappings", 1);
    }
    return block;
}

struct block *handle_open_by_pid(const struct handle *handle, int device) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle->pid, handle->fd);
    /* The handle may be stale, so look at what the path is before opening it for use. */
    struct stat status;
    int fd = !stat(path, &status) && (uint32_t)status.st_ino == handle->inode ? open(path, O_RDWR | O_CLOEXEC) : -1;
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

EXPORT void *fake_gpu_alloc(int device, size_t len) {
    LOCKED;
    return block_new(ON_DEVICE, device, len)->start;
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
