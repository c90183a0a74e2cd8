/* Passes a number round the ranks. Given "deadlock", rank 1 waits for a tag that rank 0 never sends. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SENT_TAG = 0x5e1, AWAITED_TAG = 0x7a9 };

static void deadlock(int rank)
{
	int number = 0;
	printf("rank %d is process %d\n", rank, getpid());
	fflush(stdout);
	if (rank == 0)
		MPI_Ssend(&number, 1, MPI_INT, 1, SENT_TAG, MPI_COMM_WORLD);
	else
		MPI_Recv(&number, 1, MPI_INT, 0, AWAITED_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv)
{
	int rank, ranks, number = 0;
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	if (argc > 1 && !strcmp(argv[1], "deadlock"))
		deadlock(rank);

	if (rank > 0)
		MPI_Recv(&number, 1, MPI_INT, rank - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	number++;
	MPI_Send(&number, 1, MPI_INT, (rank + 1) % ranks, 0, MPI_COMM_WORLD);
	if (rank == 0) {
		MPI_Recv(&number, 1, MPI_INT, ranks - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		printf("the ring has %d ranks\n", number);
	}
	return MPI_Finalize();
}
