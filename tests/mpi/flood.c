/* flood COUNT: two ranks start COUNT sends each way before either receives, with MPI_Isend and then with MPI_Issend. */
#include "check.h"

enum { SMALL = 8, LARGE = 20000 };
typedef int send_call(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static int size_of(int serial)
{
	return serial % 50 ? SMALL : LARGE;
}

static void flood(send_call *send, int count)
{
	static unsigned char in[LARGE];
	unsigned char *out = malloc((size_t)count * SMALL + (size_t)(count / 50 + 1) * LARGE), *at = out;
	MPI_Request *requests = malloc(count * sizeof *requests);
	for (int serial = 0; serial < count; at += size_of(serial++)) {
		fill(at, size_of(serial), serial);
		send(at, size_of(serial), MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[serial]);
	}
	for (int serial = 0; serial < count; serial++) {
		MPI_Recv(in, size_of(serial), MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		CHECK(holds(in, size_of(serial), serial));
	}
	MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
	free(requests);
	free(out);
}

int main(int argc, char **argv)
{
	begin();
	CHECK(ranks == 2 && argc == 2);
	flood(MPI_Isend, atoi(argv[1]));
	flood(MPI_Issend, atoi(argv[1]));
	return end();
}
