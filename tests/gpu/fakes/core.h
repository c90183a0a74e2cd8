/* The device behind all three fake drivers.
 *
 * Its addresses fault if the CPU touches them, and are reused as soon as they are free. A copy moves no byte until its
 * event has been polled a few times. What a real driver would report is an error code here too; what its documentation
 * leaves undefined aborts the process.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* Takes the one lock until the end of the block. */
#define LOCKED __attribute__((cleanup(core_unlock), unused)) int locked = core_lock()
int core_lock(void);
void core_unlock(int *);

/* A program that has allocated has initialised its driver. */
extern bool initialized;

/* Counts a step, and says whether it was told to fail. */
bool fails(const char *step);

#define REQUIRE(condition, rule) ((condition) ? (void)0 : violated(__func__, rule))
_Noreturn void violated(const char *function, const char *rule);

enum kind { ON_DEVICE, PINNED, MAPPED, RESERVED };
enum allocator { PLAIN, VIRTUAL, FABRIC, PRIVATE, POOL, MANAGED };

/* What every vendor's IPC handle holds. */
struct handle {
    int32_t fd, pid;
    uint32_t inode;
    uint16_t magic, device;
    uintptr_t start;
    size_t len;
};

struct block {
    char *start;
    size_t len;
    enum kind kind;
    int device;       /* that holds it; for pinned memory, one of its driver's */
    unsigned readers; /* a bit for each device that may reach it */
    uint64_t id;
    char *bytes;
    int fd;               /* behind `bytes`, once it has been exported */
    struct handle origin; /* of a mapping */
    int opens;            /* of a mapping */
    void (*on_free)(void *, void *), *on_free_data;
    bool synchronous;
    enum allocator allocator;
    char *range; /* the addresses that a piece is a part of */
    size_t range_len;
};

static inline bool is_piece(const struct block *block) {
    return block && block->allocator >= VIRTUAL && block->allocator <= PRIVATE;
}

struct block *block_new(enum kind kind, int device, size_t len);
void block_free(struct block *block);
void blocks_free_all(int device);
/* The block that holds an address, or null for ordinary host memory. */
struct block *block_at(const void *address);
/* The block of this kind that starts at an address, or null. */
struct block *block_starting(const void *address, enum kind kind);
int block_descriptor(struct block *block);

/* These return false or null if they were told to fail, or if the handle is bad or out of the device's reach. */
bool handle_export(struct block *block, struct handle *handle);
struct block *handle_open(const struct handle *handle, int fd, int device);
struct block *handle_open_by_pid(const struct handle *handle, int device);
/* A descriptor for the memory that the handle's own process has under its number, or -1. */
int handle_fetch(const struct handle *handle);
/* Maps a file at addresses that are reserved. */
void block_map(struct block *block, int fd);
void block_unmap(struct block *block);
/* An open mapping of the same addresses in the same process, whichever allocation had them. */
struct block *mapping_overlapping(const struct handle *handle, int device);

bool device_reaches(int device, int other);

/* Copies in one stream run in order. Without a stream they run in no order. */
struct stream {
    bool failed;
};

struct event {
    bool pending, failed;
    int polls;
};

/* Returns false if it was told to fail. */
bool copy_start(struct stream *stream, void *to, const void *from, size_t len, struct event *event);
void copy_now(void *to, const void *from, size_t len);
void fill_now(void *to, int byte, size_t len);
void stream_mark(struct stream *stream, struct event *event);
void stream_drain(struct stream *stream);
/* Returns whether the event's work has ended. */
bool event_poll(struct event *event);
bool block_is_busy(const struct block *block);
void count_change(const char *step, long by);
void count_at_least(const char *step, long value);
