/*
 * The actor: a process with one endpoint, which does what the lines on its standard input say.
 *
 * A line is a command and NAME=VALUE words, and gets one line of JSON as its answer. Between commands the actor polls.
 * It ends with status 1 as soon as it sees a wrong byte, a second outcome or a buffer touched after its outcome.
 */
#pragma once

#include "face.h"

extern struct face *face;

/* words.c: the current command, and its answer. */
const char *read_command(void);
const char *text(const char *name); /* NULL if absent */
uint64_t number(const char *name, uint64_t otherwise);
size_t choice(const char *name, const char *const *choices); /* the index in a list that ends with NULL */
void bytes(const char *name, struct blob *blob);
void answer(const char *name, int64_t value);
void answer_bytes(const char *name, const struct blob *blob);
void end_answer(void);

/* payload.c: bytes that depend on a seed and on their place, and memory that shows late access. */
uint64_t seed_of(uint64_t tag, uint64_t serial);
void fill(void *buffer, size_t size, uint64_t seed);
bool holds(const void *buffer, size_t size, uint64_t seed);
void *map_pages(size_t size);
void seal(void *pages, size_t size);
void check_and_unmap(void *sealed, size_t size);

/* jobs.c: series of operations. */
bool advance(void); /* posts and polls once; returns whether anything happened */
void take_turn(int descriptor); /* advances, and naps if idle until the descriptor (or -1) is readable */
void start_job(void), await_job(void), cancel_job(void), drop_job(void);
void forget_jobs(void); /* in a child */
void rally(void), visit(void);

/* regions.c */
void add_region(void), close_region(void), check_region(void), close_regions(void);
extern uint64_t notices; /* of writes with data, each checked against its bytes */

/* hazards.c: what a host program may do to a library. */
void fork_child(void), start_signals(void), hoard_descriptors(void), return_descriptors(void);
void limit_memory(void), scribble_on_rings(void), wake_repeatedly(void);
extern volatile uint64_t signals_caught;
