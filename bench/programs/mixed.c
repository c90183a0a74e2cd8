/* Closer to real programs: odd sizes and alignments, buffers that are wholly written and read, and two-way traffic. */
#include "timing.h"

enum { WINDOW = 8, OUT_SHIFT = 24, IN_SHIFT = 3 };

static void consume(const char *buffer, size_t size, char value)
{
	require(buffer[0] == value && !memcmp(buffer, buffer + 1, size - 1));
}

static int ping_pong(size_t size, uint64_t serial)
{
	for (int sender = 0; sender < 2; sender++) {
		if (rank == sender) {
			MPI_Send(memset(out + OUT_SHIFT, serial, size), size, MPI_BYTE, peer, 1, MPI_COMM_WORLD);
		} else {
			MPI_Recv(in + IN_SHIFT, size, MPI_BYTE, peer, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			consume(in + IN_SHIFT, size, serial);
		}
	}
	return 2;
}

static int exchange(size_t size, uint64_t serial, int sends, int receives)
{
	MPI_Request requests[2 * WINDOW];
	for (int i = 0; i < receives; i++)
		MPI_Irecv(in + IN_SHIFT + i * size, size, MPI_BYTE, peer, 2, MPI_COMM_WORLD, &requests[i]);
	for (int i = 0; i < sends; i++) {
		char *buffer = memset(out + OUT_SHIFT + i * size, serial + i, size);
		MPI_Isend(buffer, size, MPI_BYTE, peer, 2, MPI_COMM_WORLD, &requests[receives + i]);
	}
	for (int i = 0; i < receives; i++) {
		MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
		consume(in + IN_SHIFT + i * size, size, serial + i);
	}
	MPI_Waitall(sends, requests + receives, MPI_STATUSES_IGNORE);
	return sends + receives;
}

static int one_way(size_t size, uint64_t serial)
{
	int count = exchange(size, serial, rank ? 0 : WINDOW, rank ? WINDOW : 0);
	go_ahead();
	return count;
}

static int both_ways(size_t size, uint64_t serial)
{
	return exchange(size, serial, WINDOW, WINDOW);
}

int main(void)
{
	begin(ARENA / 2);
	run((struct bench_case[]){
		{"latency-77B", ping_pong, 77},
		{"latency-5003B", ping_pong, 5003},
		{"latency-70kB", ping_pong, 70001},
		{"latency-700kB", ping_pong, 700001},
		{"bandwidth-23kB", one_way, 23003},
		{"bandwidth-3MB", one_way, 3000017},
		{"rate-both-ways-41B", both_ways, 41},
		{"bandwidth-both-ways-9kB", both_ways, 9001},
		{"bandwidth-both-ways-150kB", both_ways, 150001},
		{"bandwidth-both-ways-3MB", both_ways, 3000017},
		{0},
	});
	return MPI_Finalize();
}
