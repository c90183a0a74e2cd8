/* The time of one collective call over all ranks. */
#include "timing.h"

enum { LARGEST = 64 << 10, MOST_RANKS = 16 };

static int all_to_all(size_t size, uint64_t serial)
{
	for (int to = 0; to < ranks; to++)
		stamp(out + to * size, size, serial + rank);
	MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
	for (int from = 0; from < ranks; from++)
		check(in + from * size, size, serial + from);
	return 1;
}

static int all_reduce(size_t size, uint64_t serial)
{
	stamp(out, size, serial);
	MPI_Allreduce(out, in, size / 8, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
	check(in, size, serial * ranks);
	return 1;
}

static MPI_Win window;
static uint64_t total, added;

/* Every rank adds to the same word of rank 0. */
static int accumulate(size_t size, uint64_t serial)
{
	static const uint64_t one = 1;
	MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
	MPI_Accumulate(&one, 1, MPI_UINT64_T, 0, 0, 1, MPI_UINT64_T, MPI_SUM, window);
	MPI_Win_unlock(0, window);
	added++;
	return 1;
}

static void contend(void)
{
	MPI_Win_create(&total, sizeof total, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	run((struct bench_case[]){{"latency-accumulate-8B", accumulate, 8}, {0}});
	MPI_Win_free(&window);
	require(rank || total == added * ranks);
}

/* With an argument, it also uses a window. */
int main(int argc, char **argv)
{
	begin(MOST_RANKS * LARGEST);
	require(ranks <= MOST_RANKS);
	all_to_all(LARGEST, 0); /* links every pair */
	run((struct bench_case[]){
		{"latency-alltoall-8B", all_to_all, 8},
		{"latency-alltoall-64KiB", all_to_all, LARGEST},
		{"latency-allreduce-8B", all_reduce, 8},
		{"latency-allreduce-64KiB", all_reduce, LARGEST},
		{0},
	});
	if (argc > 1)
		contend();
	return MPI_Finalize();
}
