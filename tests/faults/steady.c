/*
 * steady BATCHES ROUNDS [early]: an 8-byte tagged ping-pong between two endpoints of one thread. If they are early,
 * messages arrive before their receives.
 *
 * Prints how often it allocated in each batch. A call to getppid marks the ends of batches for strace, and the instruction
 * gauge counts inside `batch`.
 */
#include <string.h>

#include "face.h"

enum { WARM_UP = 256 };

static _Thread_local size_t allocations;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

void *malloc(size_t size)
{
	allocations++;
	return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
	allocations++;
	return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size)
{
	allocations++;
	return __libc_realloc(old, size);
}

int posix_memalign(void **memory, size_t alignment, size_t size)
{
	allocations++;
	*memory = __libc_memalign(alignment, size);
	return !*memory;
}

static struct face *faces[2];
static uint64_t peers[2];
static int unfinished;
static bool early;

void on_outcome(struct operation *op)
{
	REQUIRE(!op->error, "an operation failed with %d", op->error);
	unfinished--;
}

void on_written(uint64_t data)
{
}

static void pass(int from, uint64_t value)
{
	uint64_t arrived = 0;
	struct operation receive = {.verb = RECEIVE, .tag = 1, .buffer = &arrived, .size = sizeof arrived};
	struct operation send = {.verb = INJECT, .tag = 1, .buffer = &value, .size = sizeof value, .peer = peers[from]};
	unfinished = 2;
	REQUIRE(early || !face_post(faces[!from], &receive), "cannot receive");
	REQUIRE(!face_post(faces[from], &send), "cannot send");
	if (early) {
		face_poll(faces[!from]);
		REQUIRE(!face_post(faces[!from], &receive), "cannot receive");
	}
	while (unfinished) {
		face_poll(faces[!from]);
		if (unfinished)
			face_poll(faces[from]);
	}
	REQUIRE(arrived == value, "wrong bytes");
}

static void ping_pong(uint64_t rounds)
{
	for (uint64_t message = 1; message <= 2 * rounds; message++)
		pass(message % 2, message);
}

__attribute__((noipa)) void batch(uint64_t rounds)
{
	ping_pong(rounds);
}

int main(int argc, char **argv)
{
	struct blob addresses[2];
	early = argc > 3 && !strcmp(argv[3], "early");
	for (int side = 0; side < 2; side++) {
		REQUIRE(!face_open(&faces[side], &(struct face_options){0}), "cannot open an endpoint");
		face_address(faces[side], &addresses[side]);
	}
	REQUIRE(allocations, "allocations are not being counted");
	for (int side = 0; side < 2; side++)
		REQUIRE(!face_insert(faces[side], &addresses[!side], &peers[side]), "cannot insert an address");

	for (int left = atoi(argv[1]); left; left--) {
		ping_pong(WARM_UP); /* takes the endpoints back, if the service thread has stood in */
		size_t before = allocations;
		getppid();
		batch(atoi(argv[2]));
		getppid();
		printf("%zu\n", allocations - before);
	}
	face_close(faces[0]);
	face_close(faces[1]);
	return 0;
}
