/*
 * remapping SEED ROUNDS: sends between two endpoints of one process, from and into buffers that keep their addresses
 * and get new pages in between. A pin that outlived its pages would deliver old bytes, or put new ones out of sight.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "face.h"

enum { PAGE = 4096, SIZE = 96 * PAGE, WAYS = 9 };

static struct face *faces[2];
static uint64_t peer;
static int pending;
static unsigned seed;
static atomic_bool ending;

void on_outcome(struct operation *operation)
{
	REQUIRE(!operation->error, "an operation failed with %d", operation->error);
	pending--;
}

void on_written(uint64_t data)
{
}

static char *map(char *at, size_t size)
{
	char *pages = mmap(at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
	REQUIRE(pages != MAP_FAILED, "mmap: %m");
	return pages;
}

static void post(int side, struct operation *operation)
{
	pending++;
	for (int error; (error = face_post(faces[side], operation)); face_poll(faces[side]))
		REQUIRE(error == FACE_BUSY, "posting failed with %d", error);
}

static void transfer(char *from, char *to, uint64_t round)
{
	size_t offset = rand_r(&seed) % 2 * 1000, size = SIZE / (1 + rand_r(&seed) % 2) - offset;
	for (size_t at = 0; at < SIZE; at += 8)
		*(uint64_t *)(from + at) = round << 32 | at;
	struct operation receive = {.verb = RECEIVE, .peer = NO_PEER, .tag = 1, .buffer = to + offset, .size = size};
	struct operation send = {.verb = SEND, .peer = peer, .tag = 1, .buffer = from + offset, .size = size};
	post(1, &receive);
	post(0, &send);
	while (pending)
		if (!(face_poll(faces[0]) | face_poll(faces[1])))
			sched_yield();
	REQUIRE(!memcmp(from + offset, to + offset, size), "round %lu delivered stale bytes", round);
}

static void *replace(void *pages)
{
	return map(pages, SIZE);
}

/* Gives some or all of a mapped buffer other pages. */
static void disturb(char *pages)
{
	char *part = pages + rand_r(&seed) % (SIZE / PAGE / 2) * PAGE, *other;
	pthread_t thread;
	pid_t child;
	switch (rand_r(&seed) % WAYS) {
	case 0:
		REQUIRE(!munmap(part, PAGE), "munmap: %m");
		map(part, PAGE);
		map(pages, SIZE); /* one mapping again, as mremap needs */
		break;
	case 1:
		REQUIRE(!madvise(part, PAGE, MADV_DONTNEED), "madvise: %m");
		break;
	case 2:
		REQUIRE(!madvise(pages, SIZE, MADV_FREE) && !madvise(pages, SIZE, MADV_PAGEOUT), "madvise: %m");
		break;
	case 3:
		other = memset(map(NULL, SIZE), 1, SIZE);
		REQUIRE(mremap(other, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, pages) == pages, "mremap over it: %m");
		break;
	case 4:
		other = mremap(pages, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL);
		REQUIRE(other != MAP_FAILED && !munmap(other, SIZE), "mremap away: %m");
		break;
	case 5:
		/* The child still shares the pages while the parent writes to them. */
		if (!(child = fork())) {
			usleep(20000);
			_exit(0);
		}
		memset(pages, 2, SIZE);
		waitpid(child, NULL, 0);
		break;
	case 6:
		pthread_create(&thread, NULL, replace, pages);
		pthread_join(thread, NULL);
		break;
	}
}

/* Lowers the program break below a buffer and raises it again, unless the allocator has gone past it. */
static char *from_heap(char *last)
{
	if (last && sbrk(0) == last + SIZE)
		sbrk(-SIZE);
	sbrk(-(uintptr_t)sbrk(0) % PAGE);
	char *pages = sbrk(SIZE);
	REQUIRE(pages != (void *)-1, "sbrk: %m");
	return pages;
}

/* Keeps changes under way in a mapping that is watched, while the main thread looks its pins up. */
static void *churn(void *page)
{
	for (; !ending; usleep(200))
		madvise(page, PAGE, MADV_DONTNEED);
	return NULL;
}

int main(int count, char **words)
{
	seed = atoi(words[1]);
	struct blob address;
	for (int side = 0; side < 2; side++)
		REQUIRE(!face_open(&faces[side], &(struct face_options){0}), "no endpoint");
	face_address(faces[1], &address);
	REQUIRE(!face_insert(faces[0], &address, &peer), "no peer");

	char *buffers[] = {map(NULL, SIZE), map(NULL, SIZE), NULL, map(NULL, SIZE + PAGE)};
	pthread_t thread;
	pthread_create(&thread, NULL, churn, buffers[3] + SIZE);
	for (int round = 1; round <= atoi(words[2]); round++) {
		if (round % 4 == 1)
			buffers[2] = from_heap(buffers[2]);
		disturb(buffers[rand_r(&seed) % 2]);
		int from = rand_r(&seed) % 4;
		transfer(buffers[from], buffers[(from + 1 + rand_r(&seed) % 3) % 4], round);
	}
	ending = true;
	pthread_join(thread, NULL);
	for (int side = 0; side < 2; side++)
		face_close(faces[side]);
	puts("no stale byte");
}
