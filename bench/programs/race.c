/* Latency, message rate and bandwidth between two ranks. Both ends of every payload are checked. */
#include "timing.h"

enum { WINDOW = 64, DEPTH = 1024 };

static int ping_pong(size_t size, uint64_t step)
{
	for (int sender = 0; sender < 2; sender++) {
		if (rank == sender) {
			stamp(out, size, step);
			MPI_Send(out, size, MPI_BYTE, peer, 1, MPI_COMM_WORLD);
		} else {
			MPI_Recv(in, size, MPI_BYTE, peer, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			check(in, size, step);
		}
	}
	return 2;
}

static int stream(size_t size, uint64_t step)
{
	MPI_Request requests[WINDOW];
	int count = size * WINDOW > ARENA / 8 ? (size >= ARENA / 8 ? 2 : ARENA / 8 / size) : WINDOW;
	for (int i = 0; i < count; i++) {
		if (rank) {
			MPI_Irecv(in + i * size, size, MPI_BYTE, peer, 2, MPI_COMM_WORLD, &requests[i]);
		} else {
			stamp(out + i * size, size, step + i);
			MPI_Isend(out + i * size, size, MPI_BYTE, peer, 2, MPI_COMM_WORLD, &requests[i]);
		}
	}
	MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
	for (int i = 0; rank && i < count; i++)
		check(in + i * size, size, step + i);
	go_ahead();
	return count;
}

/* Many receives with distinct tags, matched in the reverse of their posting order. */
static int deep_match(size_t size, uint64_t step)
{
	static MPI_Request requests[DEPTH];
	for (int i = 0; rank && i < DEPTH; i++)
		MPI_Irecv(in + i * size, size, MPI_BYTE, peer, 10 + i, MPI_COMM_WORLD, &requests[i]);
	go_ahead();
	for (int i = DEPTH - 1; !rank && i >= 0; i--) {
		stamp(out + i * size, size, step + i);
		MPI_Isend(out + i * size, size, MPI_BYTE, peer, 10 + i, MPI_COMM_WORLD, &requests[i]);
	}
	MPI_Waitall(DEPTH, requests, MPI_STATUSES_IGNORE);
	for (int i = 0; rank && i < DEPTH; i++)
		check(in + i * size, size, step + i);
	return DEPTH;
}

int main(void)
{
	begin(ARENA);
	run((struct bench_case[]){
		{"latency-8B", ping_pong, 8},
		{"latency-1KiB", ping_pong, 1 << 10},
		{"latency-16KiB", ping_pong, 16 << 10},
		{"latency-256KiB", ping_pong, 256 << 10},
		{"rate-8B", stream, 8},
		{"rate-deep-match", deep_match, 8},
		{"bandwidth-4KiB", stream, 4 << 10},
		{"bandwidth-64KiB", stream, 64 << 10},
		{"bandwidth-1MiB", stream, 1 << 20},
		{"bandwidth-32MiB", stream, 32 << 20},
		{0},
	});
	return MPI_Finalize();
}
