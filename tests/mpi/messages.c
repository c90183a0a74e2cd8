/* Point-to-point and collective calls, with every byte checked. Every rank talks to every other. */
#include "check.h"

enum { LARGEST = (3 << 20) + 5 };
static const int SIZES[] = {0, 1, 8, 33, 1000, 4096, 4097, 20001, 65536, 300007, LARGEST};
#define FOR_EACH_SIZE(size) for (int i = 0, size; i < sizeof SIZES / sizeof *SIZES && (size = SIZES[i], 1); i++)

static unsigned char out[LARGEST], in[LARGEST + 1];
static int next, previous;

static int length(const MPI_Status *status)
{
	int count;
	MPI_Get_count(status, MPI_BYTE, &count);
	return count;
}

static void every_pair(void)
{
	for (int distance = 0; distance < ranks; distance++) {
		int to = (rank + distance) % ranks, from = (rank + ranks - distance) % ranks;
		FOR_EACH_SIZE(size) {
			MPI_Status status;
			fill(out, size, rank + size);
			MPI_Sendrecv(out, size, MPI_BYTE, to, 1, in + 1, LARGEST, MPI_BYTE, from, 1, MPI_COMM_WORLD, &status);
			CHECK(length(&status) == size && holds(in + 1, size, from + size));
		}
	}
}

static void probes(void)
{
	FOR_EACH_SIZE(size) {
		MPI_Request sending;
		MPI_Message message;
		MPI_Status status;
		fill(out, size, size);
		MPI_Isend(out, size, MPI_BYTE, next, 2, MPI_COMM_WORLD, &sending);
		MPI_Probe(previous, 2, MPI_COMM_WORLD, &status);
		CHECK(length(&status) == size);
		MPI_Mprobe(MPI_ANY_SOURCE, 2, MPI_COMM_WORLD, &message, &status);
		MPI_Mrecv(in, size, MPI_BYTE, &message, &status);
		CHECK(status.MPI_SOURCE == previous && holds(in, size, size));
		MPI_Wait(&sending, MPI_STATUS_IGNORE);
	}
}

/* Wildcards see each sender's messages in the order of sending, large or small. */
static void wildcards(void)
{
	enum { COUNT = 20 };
	MPI_Barrier(MPI_COMM_WORLD);
	for (int tag = 0; rank && tag < COUNT; tag++)
		MPI_Send(out, tag % 5 ? 8 : 300000, MPI_BYTE, 0, tag, MPI_COMM_WORLD);
	int *seen = calloc(ranks, sizeof *seen);
	for (int left = rank ? 0 : COUNT * (ranks - 1); left; left--) {
		MPI_Status status;
		MPI_Recv(in, LARGEST, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
		CHECK(status.MPI_TAG == seen[status.MPI_SOURCE]++);
	}
	free(seen);
	MPI_Barrier(MPI_COMM_WORLD);
}

static void synchronous_send_and_cancel(void)
{
	MPI_Request sending, receiving;
	MPI_Status status;
	int done, cancelled;
	MPI_Issend(out, 8, MPI_BYTE, next, 3, MPI_COMM_WORLD, &sending);
	MPI_Irecv(in, 8, MPI_BYTE, previous, 4, MPI_COMM_WORLD, &receiving);
	MPI_Barrier(MPI_COMM_WORLD);
	MPI_Test(&sending, &done, MPI_STATUS_IGNORE);
	CHECK(!done);
	MPI_Barrier(MPI_COMM_WORLD);
	MPI_Cancel(&receiving);
	MPI_Wait(&receiving, &status);
	MPI_Test_cancelled(&status, &cancelled);
	CHECK(cancelled);
	MPI_Recv(in, 8, MPI_BYTE, previous, 3, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	MPI_Wait(&sending, MPI_STATUS_IGNORE);
}

static void strided_type(void)
{
	enum { BLOCKS = 5000, BLOCK = 24, STRIDE = 40 };
	MPI_Datatype strided;
	MPI_Type_vector(BLOCKS, BLOCK, STRIDE, MPI_BYTE, &strided);
	MPI_Type_commit(&strided);
	for (int block = 0; block < BLOCKS; block++)
		fill(out + block * STRIDE, BLOCK, block + rank);
	MPI_Sendrecv(out, 1, strided, next, 5, in, BLOCKS * BLOCK, MPI_BYTE, previous, 5, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	for (int block = 0; block < BLOCKS; block++)
		CHECK(holds(in + block * BLOCK, BLOCK, block + previous));
	MPI_Type_free(&strided);
}

static void collectives(void)
{
	enum { SHARE = 70001, TERMS = 50000 };
	CHECK(ranks * SHARE <= LARGEST);
	for (int to = 0; to < ranks; to++)
		fill(out + to * SHARE, SHARE, rank * ranks + to);
	MPI_Alltoall(out, SHARE, MPI_BYTE, in, SHARE, MPI_BYTE, MPI_COMM_WORLD);
	for (int from = 0; from < ranks; from++)
		CHECK(holds(in + from * SHARE, SHARE, from * ranks + rank));

	fill(in, LARGEST, rank);
	MPI_Bcast(in, LARGEST, MPI_BYTE, ranks - 1, MPI_COMM_WORLD);
	CHECK(holds(in, LARGEST, ranks - 1));

	static int sums[TERMS];
	for (int i = 0; i < TERMS; i++)
		sums[i] = i + rank;
	MPI_Allreduce(MPI_IN_PLACE, sums, TERMS, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < TERMS; i++)
		CHECK(sums[i] == i * ranks + ranks * (ranks - 1) / 2);
}

int main(void)
{
	begin();
	next = (rank + 1) % ranks;
	previous = (rank + ranks - 1) % ranks;
	every_pair();
	probes();
	wildcards();
	synchronous_send_and_cancel();
	strided_type();
	collectives();
	return end();
}
