/*
 * Closer to real programs: odd sizes and alignments, buffers that are wholly written and read, two-way traffic, messages
 * that come before their receives, probes, strides and sums.
 */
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

/* The receiver takes them in a scattered order, once all have come. */
static int early(size_t size, uint64_t serial)
{
	enum { COUNT = 512, LEAP = 197 };
	static MPI_Request requests[COUNT];
	for (int tag = 0; !rank && tag < COUNT; tag++)
		MPI_Isend(memset(out + tag * size, serial + tag, size), size, MPI_BYTE, peer, 10 + tag, MPI_COMM_WORLD, &requests[tag]);
	MPI_Barrier(MPI_COMM_WORLD);
	for (int left = COUNT, tag = 0; rank && left; left--, tag = (tag + LEAP) % COUNT) {
		MPI_Recv(in, size, MPI_BYTE, peer, 10 + tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		consume(in, size, serial + tag);
	}
	MPI_Waitall(rank ? 0 : COUNT, requests, MPI_STATUSES_IGNORE);
	go_ahead();
	return COUNT;
}

/* The sender runs ahead of a receiver that asks for each message's length. */
static int probed(size_t size, uint64_t serial)
{
	enum { COUNT = 512 };
	for (int i = 0, length; i < COUNT; i++) {
		MPI_Status status;
		if (!rank) {
			MPI_Send(memset(out, serial + i, size), size, MPI_BYTE, peer, 3, MPI_COMM_WORLD);
			continue;
		}
		MPI_Probe(MPI_ANY_SOURCE, 3, MPI_COMM_WORLD, &status);
		MPI_Get_count(&status, MPI_BYTE, &length);
		MPI_Recv(in, length, MPI_BYTE, status.MPI_SOURCE, 3, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		consume(in, size, serial + i);
	}
	go_ahead();
	return COUNT;
}

/* Both ranks swap a face of a grid, whose rows of 80 bytes lie apart. */
static int halo(size_t size, uint64_t serial)
{
	enum { ROW = 80, PITCH = 256 };
	static MPI_Datatype face;
	if (!face) {
		MPI_Type_vector(size / ROW, ROW, PITCH, MPI_BYTE, &face);
		MPI_Type_commit(&face);
	}
	size_t last = (size / ROW - 1) * PITCH;
	memset(out + last, serial, ROW);
	MPI_Sendrecv(out, 1, face, peer, 4, in, 1, face, peer, 4, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	consume(in + last, ROW, serial);
	return 1;
}

static int sum(size_t size, uint64_t serial)
{
	stamp(out, size, serial);
	MPI_Allreduce(out, in, size / 8, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
	check(in, size, 2 * serial);
	return 1;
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
		{"rate-early-40B", early, 40},
		{"rate-probed-20B", probed, 20},
		{"latency-strided-160kB", halo, 160000},
		{"latency-sum-1600kB", sum, 1600000},
		{0},
	});
	return MPI_Finalize();
}
