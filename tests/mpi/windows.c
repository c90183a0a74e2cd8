/* One-sided calls, with fences and with locks. */
#include "check.h"

enum { LARGEST = 1 << 20, ADDS = 20 };
static unsigned char memory[LARGEST], local[LARGEST];

static void put_and_get(void)
{
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	MPI_Win window;
	MPI_Win_create(memory, LARGEST, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	for (int size = 1; size < LARGEST; size = size * 9 + 2) {
		fill(local, size, rank + size);
		MPI_Win_fence(0, window);
		MPI_Put(local, size, MPI_BYTE, next, 3, size, MPI_BYTE, window);
		MPI_Win_fence(0, window);
		CHECK(holds(memory + 3, size, previous + size));
		MPI_Get(local, size, MPI_BYTE, previous, 3, size, MPI_BYTE, window);
		MPI_Win_fence(0, window);
		CHECK(holds(local, size, (previous + ranks - 1) % ranks + size));
	}
	MPI_Win_free(&window);
}

/* All ranks draw tickets from one counter; then one of them wins a compare-and-swap. */
static void atomics(void)
{
	static long counter;
	long one = 1, total = ADDS * ranks, tickets = 0, before;
	MPI_Win window;
	MPI_Win_create(&counter, sizeof counter, sizeof counter, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_lock_all(0, window);
	for (int i = 0; i < ADDS; i++) {
		MPI_Fetch_and_op(&one, &before, MPI_LONG, 0, 0, MPI_SUM, window);
		MPI_Win_flush(0, window);
		tickets += before;
	}
	MPI_Allreduce(MPI_IN_PLACE, &tickets, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	CHECK(tickets == total * (total - 1) / 2);

	MPI_Compare_and_swap(&one, &total, &before, MPI_LONG, 0, 0, window);
	MPI_Win_unlock_all(window);
	int winners = before == total;
	MPI_Allreduce(MPI_IN_PLACE, &winners, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	CHECK(winners == 1);
	MPI_Win_free(&window);
}

int main(void)
{
	begin();
	put_and_get();
	atomics();
	return end();
}
