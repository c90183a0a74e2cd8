/* All ranks exchange, compute for long enough that their links close their sockets, exchange again, pause again and end. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { COUNT = 20000, PAUSE_SECONDS = 5 };

int main(void)
{
	int rank, size;
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	int *out = calloc(size * COUNT, sizeof *out), *in = calloc(size * COUNT, sizeof *in);
	for (int round = 0; round < 2; round++) {
		for (int i = 0; i < size * COUNT; i++)
			out[i] = round + rank + i;
		MPI_Alltoall(out, COUNT, MPI_INT, in, COUNT, MPI_INT, MPI_COMM_WORLD);
		for (int i = 0; i < size * COUNT; i++)
			if (in[i] != round + i / COUNT + rank * COUNT + i % COUNT)
				MPI_Abort(MPI_COMM_WORLD, 1);
		sleep(PAUSE_SECONDS);
	}
	MPI_Finalize();
	puts("passed");
}
