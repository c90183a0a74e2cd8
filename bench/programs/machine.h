/* A clock, a gauge of memory, and a pair of processes on two cores. */
#pragma once

#include <sched.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static inline double now(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec * 1e-9;
}

/* Forks, and pins parent and child to the first two allowed cores. Returns 1 in the child. */
static inline int split(void)
{
	cpu_set_t allowed, one;
	sched_getaffinity(0, sizeof allowed, &allowed);
	fflush(stdout);
	int side = !fork(), cpu = 0;
	for (int seen = 0; cpu < CPU_SETSIZE && (!CPU_ISSET(cpu, &allowed) || seen++ < side);)
		cpu++;
	CPU_ZERO(&one);
	CPU_SET(cpu, &one);
	sched_setaffinity(0, sizeof one, &one);
	return side;
}

static inline double resident_bytes(void)
{
	char line[256];
	long kib = 0;
	FILE *summary = fopen("/proc/self/smaps_rollup", "r");
	while (fgets(line, sizeof line, summary))
		sscanf(line, "Rss: %ld", &kib);
	fclose(summary);
	return 1024.0 * kib;
}
