/*
 * Times the cases of an MPI benchmark, and prints a "NAME VALUE" line for each sample. With two ranks, the line also has the
 * distance between their cores before and after.
 */
#pragma once

#include <fcntl.h>
#include <link.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "distance.h"

enum { ARENA = 64 << 20, SAMPLES = 3 };
static const double SAMPLE_SECONDS = 0.02;

/* The name starts with latency (µs), rate (million/s) or bandwidth (GB/s). A step returns its number of messages. */
struct bench_case {
	const char *name;
	int (*step)(size_t size, uint64_t serial);
	size_t size;
};

static int rank, ranks, peer;
static char *out, *in;
static struct trips *trips;

static inline void require(int right)
{
	if (!right) {
		fprintf(stderr, "wrong payload\n");
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

static inline void stamp(char *buffer, size_t size, uint64_t value)
{
	memcpy(buffer, &value, 8);
	memcpy(buffer + size - 8, &value, 8);
}

static inline void check(const char *buffer, size_t size, uint64_t value)
{
	require(!memcmp(buffer, &value, 8) && !memcmp(buffer + size - 8, &value, 8));
}

/* Rank 0 waits for rank 1. */
static inline void go_ahead(void)
{
	if (rank)
		MPI_Send(NULL, 0, MPI_BYTE, peer, 0, MPI_COMM_WORLD);
	else
		MPI_Recv(NULL, 0, MPI_BYTE, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* The library may still hold this rank's part of a barrier. */
static void stir(void)
{
	int found;
	MPI_Iprobe(peer, 0, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

static double distance(void)
{
	return trips ? trip_time(trips, rank, stir) : 0;
}

/* Doubles the step count until a batch is long enough; the shorter ones are the warm-up. */
static void sample(const struct bench_case *bench)
{
	uint64_t steps = 2, serial = 0;
	for (int taken = 0; taken < SAMPLES;) {
		double messages = 0, before = distance();
		MPI_Barrier(MPI_COMM_WORLD);
		double start = MPI_Wtime();
		for (uint64_t i = 0; i < steps; i++)
			messages += bench->step(bench->size, ++serial);
		MPI_Barrier(MPI_COMM_WORLD);
		double took = MPI_Wtime() - start, after = distance(), seconds = took / messages;
		MPI_Bcast(&took, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
		if (!taken && (took < SAMPLE_SECONDS || steps == 2)) {
			steps *= 2;
			continue;
		}
		taken++;
		char kind = bench->name[0];
		double figure = kind == 'l' ? seconds * 1e6 : kind == 'r' ? 1e-6 / seconds : bench->size / seconds / 1e9;
		if (!rank)
			printf(trips ? "%s %g %g %g\n" : "%s %g\n", bench->name, figure, before, after);
	}
}

static int print_library(struct dl_phdr_info *object, size_t size, void *unused)
{
	if (strstr(object->dlpi_name, "libfabric.so") || strstr(object->dlpi_name, "libucp.so"))
		printf("library %s\n", object->dlpi_name);
	return 0;
}

static void begin(size_t arena)
{
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	peer = !rank;
	out = memset(aligned_alloc(4096, arena), 1, arena);
	in = memset(aligned_alloc(4096, arena), 2, arena);
	if (ranks == 2) {
		int file = open("trips", O_CREAT | O_RDWR, 0600);
		require(!ftruncate(file, sizeof *trips));
		trips = mmap(NULL, sizeof *trips, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	}
	setlinebuf(stdout);
	if (!rank)
		dl_iterate_phdr(print_library, NULL);
}

/* The list ends with an empty case. If the variable CASES is set, only those that it names run. */
static void run(const struct bench_case *cases)
{
	for (const struct bench_case *bench = cases; bench->name; bench++)
		if (!getenv("CASES") || strstr(getenv("CASES"), bench->name))
			sample(bench);
}
