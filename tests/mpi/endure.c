/* Exchanges checked messages of all sizes, and reduces, until the file argv[1] exists. */
#include <unistd.h>

#include "check.h"

enum { LONGEST = 3 << 20, WINDOW = 4 };

static size_t size_of(int round, int slot)
{
	unsigned mixed = (round * WINDOW + slot) * 2654435761u;
	return (LONGEST >> (mixed >> 8) % 22) - mixed % 2;
}

int main(int count, char **arguments)
{
	begin();
	static unsigned char out[WINDOW][LONGEST], in[WINDOW][LONGEST];
	int next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks;
	for (int round = 0, stop = 0; !stop; round++) {
		MPI_Request requests[2 * WINDOW];
		for (int slot = 0; slot < WINDOW; slot++) {
			fill(out[slot], size_of(round, slot), round + slot + rank);
			MPI_Irecv(in[slot], LONGEST, MPI_BYTE, last, 0, MPI_COMM_WORLD, &requests[2 * slot]);
			MPI_Isend(out[slot], size_of(round, slot), MPI_BYTE, next, 0, MPI_COMM_WORLD, &requests[2 * slot + 1]);
		}
		MPI_Status statuses[2 * WINDOW];
		MPI_Waitall(2 * WINDOW, requests, statuses);
		for (int slot = 0, size; slot < WINDOW; slot++) {
			MPI_Get_count(&statuses[2 * slot], MPI_BYTE, &size);
			CHECK((size_t)size == size_of(round, slot) && holds(in[slot], size, round + slot + last));
		}
		int sums[2] = {round + rank, !access(arguments[1], F_OK)};
		MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		CHECK(sums[0] == round * ranks + ranks * (ranks - 1) / 2);
		stop = sums[1];
		if (round == 0 && rank == 0) {
			puts("running");
			fflush(stdout);
		}
	}
	return end();
}
