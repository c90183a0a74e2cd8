/* One endpoint behind either C interface, so that a test program is written once. Link fabric.c or ucp.c. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define REQUIRE(condition, ...)                                                  \
	do {                                                                     \
		if (!(condition)) {                                              \
			fprintf(stderr, "%s:%d: ", __FILE_NAME__, __LINE__);     \
			fprintf(stderr, __VA_ARGS__);                            \
			fputc('\n', stderr);                                     \
			_exit(1);                                                \
		}                                                                \
	} while (0)

/* An error is the interface's own code, made positive, or one of these. */
enum { FACE_BUSY = -1, FACE_CANCELLED = -2 };

#define NO_PEER UINT64_MAX

struct face;

/* An address or a remote key. */
struct blob {
	size_t length;
	unsigned char bytes[1024];
};

/* UCP has only `sleeps`. */
struct face_options {
	const char *node, *service; /* for a plain address */
	const char *key;
	size_t queue_size;
	bool counter, auto_progress, sleeps;
};

/* UCP lacks PLAIN_SEND, PLAIN_RECEIVE and WRITE_DATA. Writes end when the target has the bytes. */
enum verb { SEND, INJECT, SYNC_SEND, RECEIVE, PLAIN_SEND, PLAIN_RECEIVE, WRITE, WRITE_DATA, READ, FETCH_ADD };

enum sleep { SLEEP_IN_CALL, SLEEP_ON_DESCRIPTOR, SLEEP_ON_COUNTER };

struct operation {
	enum verb verb;
	uint64_t peer; /* for a receive that has ended: its source, if known */
	uint64_t tag;  /* for WRITE_DATA: the data */
	void *buffer;
	size_t size; /* for a receive that has ended: the length of the message */
	void *remote;
	uint64_t offset;
	int error;

	/* The face's own. */
	void *request;
	int parts;
};

int face_open(struct face **face, const struct face_options *options);
void face_shut(struct face *face); /* closes the endpoint alone, so that regions can outlive it */
void face_close(struct face *face);
void face_address(struct face *face, struct blob *address);
int face_insert(struct face *face, const struct blob *address, uint64_t *peer);
void face_remove(struct face *face, uint64_t peer);

/* Returns 0 if on_outcome follows, perhaps before the call returns. */
int face_post(struct face *face, struct operation *operation);
void face_cancel(struct face *face, struct operation *operation);
/* Returns whether anything happened. */
bool face_poll(struct face *face);
/* Waits, with no time limit, until something may have happened or face_wake is called. */
void face_sleep(struct face *face, enum sleep way);
void face_wake(struct face *face);
void face_counter(struct face *face, uint64_t *successes, uint64_t *errors);

void *face_register(struct face *face, void *memory, size_t size, bool readable, bool writable, struct blob *key);
void face_unregister(struct face *face, void *region);
void *face_import(struct face *face, uint64_t peer, const struct blob *key);
void face_forget(void *remote);

/* The program supplies these two. */
void on_outcome(struct operation *operation);
void on_written(uint64_t data);
