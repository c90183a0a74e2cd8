/* Rank 0 works on a window of rank 1, which waits in a barrier. Each operation is flushed. */
#include "timing.h"

enum { PUT_AT = 0, GET_AT = 64, ADD_AT = 128, WINDOW_BYTES = 4096 };
static MPI_Win window;

static int put(size_t size, uint64_t serial)
{
	if (!rank) {
		MPI_Put(&serial, size, MPI_BYTE, peer, PUT_AT, size, MPI_BYTE, window);
		MPI_Win_flush(peer, window);
	}
	return 1;
}

static int get(size_t size, uint64_t serial)
{
	if (!rank) {
		MPI_Get(&serial, size, MPI_BYTE, peer, GET_AT, size, MPI_BYTE, window);
		MPI_Win_flush(peer, window);
		require(serial == GET_AT);
	}
	return 1;
}

static int fetch_add(size_t size, uint64_t serial)
{
	static uint64_t adds;
	uint64_t one = 1, before;
	if (!rank) {
		MPI_Fetch_and_op(&one, &before, MPI_UINT64_T, peer, ADD_AT, MPI_SUM, window);
		MPI_Win_flush(peer, window);
		require(before == adds++);
	}
	return 1;
}

int main(void)
{
	begin(WINDOW_BYTES);
	stamp(in + GET_AT, 8, GET_AT);
	stamp(in + ADD_AT, 8, 0);
	/* Not MPI_Win_allocate, with which Open MPI shares the memory itself and calls no library. */
	MPI_Win_create(in, WINDOW_BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	MPI_Win_lock_all(0, window);
	run((struct bench_case[]){
		{"latency-put-8B", put, 8},
		{"latency-get-8B", get, 8},
		{"latency-fetch-add-8B", fetch_add, 8},
		{0},
	});
	MPI_Win_unlock_all(window);
	MPI_Win_free(&window);
	return MPI_Finalize();
}
