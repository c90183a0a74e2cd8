/* Payloads and checks for the MPI programs. MPI's default error handler ends the job if a call fails. */
#pragma once

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks;

#define CHECK(condition)                                                                              \
	do {                                                                                          \
		if (!(condition)) {                                                                   \
			fprintf(stderr, "rank %d, line %d: not so: %s\n", rank, __LINE__, #condition); \
			MPI_Abort(MPI_COMM_WORLD, 1);                                                 \
		}                                                                                     \
	} while (0)

static inline unsigned char byte_at(size_t place, int seed)
{
	return place + place / 251 + 37 * seed;
}

static inline void fill(unsigned char *buffer, size_t size, int seed)
{
	for (size_t place = 0; place < size; place++)
		buffer[place] = byte_at(place, seed);
}

static inline int holds(const unsigned char *buffer, size_t size, int seed)
{
	for (size_t place = 0; place < size; place++)
		if (buffer[place] != byte_at(place, seed))
			return 0;
	return 1;
}

static inline void begin(void)
{
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

static inline int end(void)
{
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		printf("passed on %d ranks\n", ranks);
	return MPI_Finalize();
}
