/*
 * A job is a series of like operations with up to `window` of them in flight. Their serial numbers decide the bytes,
 * so a receiving job also checks the order. One with `count=0` goes on until an operation fails.
 */
#define _GNU_SOURCE
#include <inttypes.h>
#include <poll.h>
#include <string.h>
#include <time.h>

#include "actor.h"

enum { MAX_JOBS = 1024, SEALED_FROM = 16 << 10, SPINS = 200, LONGEST_NAP_US = 5000 };

static const char *const VERBS[] = {"send",  "inject",     "sync_send", "receive",   "plain_send", "plain_receive",
				    "write", "write_data", "read",      "fetch_add", NULL};
static const char *const WAYS[] = {"call", "descriptor", "counter", NULL};

struct slot {
	struct operation operation;
	struct job *job;
	struct slot *next_free;
	uint64_t serial;
	bool prepared, in_flight, sealed;
};

struct job {
	struct operation model;
	uint64_t count, first, stride;
	uint64_t gaps; /* how many messages may vanish because their sender died before they arrived */
	bool mixed, endless;
	size_t window;
	struct slot *slots, *free;
	char *packed; /* the buffers, if they are too small to have pages of their own */

	uint64_t posted, ok, failed, cancelled, refused, busy, source;
	int error; /* the first */
};

static struct job *jobs[MAX_JOBS];
static size_t jobs_used;

static uint64_t microseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000000ull + now.tv_nsec / 1000;
}

/* With `mixed`, every power of two up to the job's size is equally likely. */
static size_t size_of(const struct job *job, uint64_t serial)
{
	if (!job->mixed)
		return job->model.size;
	uint64_t random = seed_of(job->model.tag, serial) >> 16;
	size_t bound = job->model.size >> random % (64 - __builtin_clzll(job->model.size));
	return bound - (random >> 8) % (bound / 2 + 1);
}

static bool receives(enum verb verb)
{
	return verb == RECEIVE || verb == PLAIN_RECEIVE;
}

static bool brings_bytes(enum verb verb)
{
	return receives(verb) || verb == READ || verb == FETCH_ADD;
}

static bool is_done(const struct job *job)
{
	return job->ok + job->failed + job->cancelled + job->refused == job->count;
}

static void note_error(struct job *job, int error)
{
	job->error = job->error ?: error;
	if (job->endless)
		job->count = job->posted;
}

static bool is_payload(const struct job *job, const struct operation *op, uint64_t serial)
{
	uint64_t seed = op->verb == READ ? 0 : op->verb == FETCH_ADD ? serial : seed_of(op->tag, serial);
	return op->size == size_of(job, serial) && holds(op->buffer, op->size, seed);
}

static void check_bytes(const struct slot *slot)
{
	const struct operation *op = &slot->operation;
	for (uint64_t gap = 0; !is_payload(slot->job, op, slot->serial + gap); gap++)
		REQUIRE(gap < slot->job->gaps, "%s %" PRIu64 " with tag %" PRIu64 " brought %zu wrong bytes", VERBS[op->verb],
			slot->serial, op->tag, op->size);
}

void on_outcome(struct operation *op)
{
	struct slot *slot = (struct slot *)op;
	struct job *job = slot->job;
	REQUIRE(slot->in_flight, "%s %" PRIu64 " had a second outcome", VERBS[op->verb], slot->serial);
	slot->in_flight = false;
	if (op->error == FACE_CANCELLED) {
		job->cancelled++;
	} else if (op->error) {
		job->failed++;
		job->source = op->peer;
		note_error(job, op->error);
	} else {
		job->ok++;
		if (brings_bytes(op->verb))
			check_bytes(slot);
	}
	if (job->posted < job->count) {
		slot->next_free = job->free;
		job->free = slot;
	} else if (!job->packed) {
		seal(op->buffer, job->model.size);
		slot->sealed = true;
	}
}

static void prepare(struct job *job, struct slot *slot)
{
	struct operation *op = &slot->operation;
	void *buffer = op->buffer;
	slot->serial = job->first + job->posted;
	*op = job->model;
	op->buffer = buffer;
	if (!receives(op->verb))
		op->size = size_of(job, slot->serial);
	op->offset += slot->serial * job->stride;
	if (op->verb == WRITE_DATA)
		op->tag = slot->serial << 32 | op->size;
	if (!brings_bytes(op->verb))
		fill(buffer, op->size, seed_of(job->model.tag, slot->serial));
}

static bool post_one(struct job *job)
{
	struct slot *slot = job->free;
	if (!slot || job->posted == job->count)
		return false;
	if (!slot->prepared || slot->serial != job->first + job->posted)
		prepare(job, slot);
	job->free = slot->next_free;
	job->posted++;
	slot->in_flight = true;
	int error = face_post(face, &slot->operation);
	slot->prepared = error == FACE_BUSY;
	if (!error)
		return true;

	slot->in_flight = false;
	slot->next_free = job->free;
	job->free = slot;
	if (error == FACE_BUSY) {
		job->posted--;
		job->busy++;
		return false;
	}
	job->refused++;
	note_error(job, error);
	return true;
}

static bool post_window(struct job *job)
{
	size_t posted = 0;
	while (posted < job->window && post_one(job))
		posted++;
	return posted;
}

bool advance(void)
{
	bool moved = false;
	for (size_t i = 0; i < jobs_used; i++)
		moved |= jobs[i] && post_window(jobs[i]);
	return face_poll(face) || moved;
}

void take_turn(int descriptor)
{
	static uint64_t empty_turns;
	empty_turns = advance() ? 0 : empty_turns + 1;
	if (empty_turns > SPINS) {
		uint64_t nap_us = (empty_turns - SPINS) * 20;
		struct timespec nap = {.tv_nsec = 1000 * (nap_us < LONGEST_NAP_US ? nap_us : LONGEST_NAP_US)};
		ppoll(&(struct pollfd){descriptor, POLLIN}, 1, &nap, NULL);
	}
}

static size_t create(enum verb verb, uint64_t peer, uint64_t count, size_t window)
{
	struct job *job = malloc(sizeof *job);
	*job = (struct job){
		.model = {.verb = verb, .peer = peer, .tag = number("tag", 0), .size = number("size", 8)},
		.count = count ?: UINT64_MAX,
		.endless = !count,
		.first = number("first", 0),
		.stride = number("stride", 0),
		.gaps = number("gaps", 0),
		.mixed = number("mixed", 0),
		.window = window,
		.slots = calloc(window, sizeof *job->slots),
		.source = NO_PEER,
	};
	size_t size = job->model.size;
	job->model.offset = number("offset", 0);
	job->packed = size < SEALED_FROM ? malloc(window * size) : NULL;
	for (size_t i = window; i-- > 0; job->free = &job->slots[i]) {
		job->slots[i] = (struct slot){.job = job, .next_free = job->free};
		job->slots[i].operation.buffer = job->packed ? job->packed + i * size : map_pages(size);
	}
	if (text("key")) {
		struct blob key;
		bytes("key", &key);
		job->model.remote = face_import(face, peer, &key);
	}

	size_t id = 0;
	while (id < jobs_used && jobs[id])
		id++;
	REQUIRE(id < MAX_JOBS, "too many jobs");
	jobs_used += id == jobs_used;
	jobs[id] = job;
	return id;
}

static void destroy(size_t id)
{
	struct job *job = jobs[id];
	REQUIRE(is_done(job), "the job is not done");
	for (struct slot *slot = job->slots; !job->packed && slot < job->slots + job->window; slot++) {
		if (!slot->sealed)
			seal(slot->operation.buffer, job->model.size);
		check_and_unmap(slot->operation.buffer, job->model.size);
	}
	if (job->model.remote)
		face_forget(job->model.remote);
	free(job->packed);
	free(job->slots);
	free(job);
	jobs[id] = NULL;
}

static void idle(void)
{
	if (!text("sleep"))
		take_turn(-1);
	else if (!advance())
		face_sleep(face, choice("sleep", WAYS));
}

/* Posts the first window, without polling. */
void start_job(void)
{
	uint64_t count = number("count", 1);
	size_t id = create(choice("verb", VERBS), number("peer", NO_PEER), count, number("window", count ?: 16));
	post_window(jobs[id]);
	answer("job", id);
}

/* Reports when the job is done, when a count has reached its given value, or after `ms`. */
void await_job(void)
{
	struct job *job = jobs[number("job", 0)];
	uint64_t deadline = microseconds() + 1000 * number("ms", 0);
	uint64_t ok = number("ok", UINT64_MAX), posted = number("posted", UINT64_MAX), busy = number("busy", UINT64_MAX);
	while (!is_done(job) && job->ok < ok && job->posted < posted && job->busy < busy && microseconds() < deadline)
		idle();
	answer("done", is_done(job));
	answer("posted", job->posted);
	answer("ok", job->ok);
	answer("failed", job->failed);
	answer("cancelled", job->cancelled);
	answer("refused", job->refused);
	answer("busy", job->busy);
	answer("error", job->error);
	answer("source", job->source);
}

/* Posts no more, and withdraws the receives that are unmatched. */
void cancel_job(void)
{
	struct job *job = jobs[number("job", 0)];
	job->count = job->posted;
	for (struct slot *slot = job->slots; receives(job->model.verb) && slot < job->slots + job->window; slot++)
		if (slot->in_flight)
			face_cancel(face, &slot->operation);
}

void forget_jobs(void)
{
	memset(jobs, 0, sizeof jobs);
}

void drop_job(void)
{
	destroy(number("job", 0));
}

static size_t create_empty(enum verb verb, uint64_t peer)
{
	size_t id = create(verb, peer, 1, 1);
	jobs[id]->count = 0;
	return id;
}

/* Adds one operation to a job with one slot, and waits for its success. */
static void run_once_more(size_t id)
{
	struct job *job = jobs[id];
	REQUIRE(job->packed, "the size must be small");
	job->free = job->slots;
	job->free->next_free = NULL;
	job->count++;
	while (!is_done(job))
		idle();
	REQUIRE(!job->error, "%s failed with %d", VERBS[job->model.verb], job->error);
}

/* A ping-pong. Random delays make each message come at another point of the peer's way to sleep. */
void rally(void)
{
	size_t sends = create_empty(SEND, number("peer", NO_PEER)), receives = create_empty(RECEIVE, NO_PEER);
	uint64_t strokes = 2 * number("count", 1), serves = number("serves", 0);
	for (uint64_t stroke = 0; stroke < strokes; stroke++) {
		bool ours = stroke % 2 != serves;
		for (uint64_t until = microseconds() + rand() % 150; ours && microseconds() < until;)
			;
		run_once_more(ours ? sends : receives);
	}
	answer("received", jobs[receives]->ok);
	destroy(sends);
	destroy(receives);
}

/* Acts as `count` peers in turn. Each opens an endpoint, has one message matched at `address`, and closes. */
void visit(void)
{
	struct face *own = face;
	struct blob address;
	bytes("address", &address);
	size_t id = create_empty(SYNC_SEND, NO_PEER);
	for (uint64_t left = number("count", 1); left; left--) {
		REQUIRE(!face_open(&face, &(struct face_options){0}), "cannot open a visitor");
		REQUIRE(!face_insert(face, &address, &jobs[id]->model.peer), "cannot insert the address");
		run_once_more(id);
		face_close(face);
	}
	face = own;
	destroy(id);
}
