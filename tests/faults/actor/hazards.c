/* What a host program may do around the library: fork, take signals, use up resources, or have a wild pointer. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "actor.h"

volatile uint64_t signals_caught;

/*
 * With `stays`, the child sleeps for good. Otherwise it must be refused by the inherited endpoint; then it visits
 * `address` with one of its own and calls exit.
 */
void fork_child(void)
{
	pid_t child = fork();
	REQUIRE(child >= 0, "fork: %m");
	if (!child) {
		while (number("stays", 0))
			pause();
		struct operation op = {.verb = SEND, .peer = number("peer", 0), .buffer = "inherited", .size = 8};
		REQUIRE(face_post(face, &op) > 0, "the child could send on its parent's endpoint");
		forget_jobs();
		visit();
		exit(0);
	}
	int status = 0;
	if (!number("stays", 0))
		waitpid(child, &status, 0);
	answer("status", status);
}

static void count_signal(int unused)
{
	signals_caught++;
}

/* Without SA_RESTART, so system calls end with EINTR. */
void start_signals(void)
{
	struct timeval period = {.tv_usec = 250};
	sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_signal}, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL);
}

static int hoard[128];
static size_t hoarded;

/* Leaves `spare` descriptors. */
void hoard_descriptors(void)
{
	struct rlimit limit = {sizeof hoard / sizeof *hoard, sizeof hoard / sizeof *hoard};
	REQUIRE(!setrlimit(RLIMIT_NOFILE, &limit), "setrlimit: %m");
	while ((hoard[hoarded] = dup(STDIN_FILENO)) >= 0)
		hoarded++;
	for (uint64_t spare = number("spare", 0); spare; spare--)
		close(hoard[--hoarded]);
}

void return_descriptors(void)
{
	while (hoarded)
		close(hoard[--hoarded]);
}

/* Lets private, writable memory grow by `spare` bytes, or without that word by any amount. */
void limit_memory(void)
{
	struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
	if (text("spare")) {
		char line[256];
		size_t used_kib = 0;
		FILE *status = fopen("/proc/self/status", "r");
		while (fgets(line, sizeof line, status))
			sscanf(line, "VmData: %zu", &used_kib);
		fclose(status);
		limit.rlim_cur = used_kib * 1024 + number("spare", 0);
	}
	REQUIRE(!setrlimit(RLIMIT_DATA, &limit), "setrlimit: %m");
}

/* Overwrites this process's shared mappings with junk, answers, and stops, since its own state is now lost too. */
void scribble_on_rings(void)
{
	char line[512], rights[5];
	uint32_t *starts[16], *start, *end;
	size_t sizes[16];
	int spoiled = 0;
	srand48(number("seed", 0));
	FILE *maps = fopen("/proc/self/maps", "r");
	while (fgets(line, sizeof line, maps) && spoiled < 16) {
		sscanf(line, "%p-%p %4s", (void **)&start, (void **)&end, rights);
		if (!strcmp(rights, "rw-s") && strstr(line, "memfd:")) {
			starts[spoiled] = start;
			sizes[spoiled++] = (char *)end - (char *)start;
		}
	}
	/* The service thread unmaps a ring once it finds junk there, so we write through mappings of our own. */
	for (int at = 0; at < spoiled; at++)
		starts[at] = mremap(starts[at], 0, sizes[at], MREMAP_MAYMOVE);
	for (int at = 0; at < spoiled; at++) {
		/* Small numbers pass more checks than large ones. */
		for (size_t word = 0; starts[at] != MAP_FAILED && word < sizes[at] / sizeof *start; word++)
			starts[at][word] = (uint32_t)mrand48() >> lrand48() % 32;
	}
	answer("mappings", spoiled);
	end_answer();
	raise(SIGSTOP);
}

static sem_t awake;
static _Atomic uint64_t wakes_sent;

static void *wake_each_round(void *rounds)
{
	for (uint64_t left = *(uint64_t *)rounds; left; left--) {
		for (volatile int delay = rand() % 100000; delay; delay--)
			;
		wakes_sent++;
		face_wake(face);
		sem_wait(&awake);
	}
	return NULL;
}

/* A second thread wakes this one `count` times: before, while and after it falls asleep. */
void wake_repeatedly(void)
{
	uint64_t rounds = number("count", 1);
	pthread_t waker;
	sem_init(&awake, 0, 0);
	pthread_create(&waker, NULL, wake_each_round, &rounds);
	for (uint64_t round = 0; round < rounds; round++) {
		while (wakes_sent == round)
			face_sleep(face, SLEEP_IN_CALL);
		sem_post(&awake);
	}
	pthread_join(waker, NULL);
	answer("wakes", wakes_sent);
}
