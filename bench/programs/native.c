/* native domain|safe ROUNDS [alone]: small messages through libfabric's interface, under one threading model. */
#include <sys/socket.h>
#include <sys/wait.h>

#include "endpoint.h"

enum { WINDOW = 64 };

/* A receiver asks for each window once it has posted the receives. The Rust example small_messages has the same loops. */
static double stream(struct endpoint *own, fi_addr_t peer, int side, uint64_t windows)
{
	uint64_t arrived[WINDOW];
	double start = now();
	for (uint64_t window = 0; window < windows; window++) {
		if (side) {
			for (int i = 0; i < WINDOW; i++)
				post_receive(own, 1, &arrived[i]);
			inject(own, peer, 2, 0);
			complete(own, WINDOW);
			check(arrived[WINDOW - 1], window);
		} else {
			post_receive(own, 2, arrived);
			complete(own, 1);
			for (int i = 0; i < WINDOW; i++)
				inject(own, peer, 1, window);
		}
	}
	return (now() - start) / windows / WINDOW;
}

/* With both ends in one thread no cache line moves, so this is the library's own work for a send and a receive. */
static double in_one_thread(enum fi_threading threading, uint64_t count)
{
	struct endpoint sender = open_endpoint(threading), receiver = open_endpoint(threading);
	fi_addr_t peer = insert(&sender, &receiver.name);
	uint64_t arrived;
	double start = 0;
	for (uint64_t serial = 0; serial < 2 * count; serial++) {
		if (serial == count)
			start = now();
		post_receive(&receiver, 0, &arrived);
		inject(&sender, peer, 0, serial);
		complete(&receiver, 1);
		check(arrived, serial);
	}
	return (now() - start) / count;
}

int main(int argc, char **argv)
{
	enum fi_threading threading = strcmp(argv[1], "safe") ? FI_THREAD_DOMAIN : FI_THREAD_SAFE;
	uint64_t rounds = atoi(argv[2]);
	int sockets[2];
	MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
	int side = split();
	struct endpoint own = open_endpoint(threading);
	fi_addr_t peer = meet(&own, sockets[side]);

	ping_pong(&own, peer, side, rounds / 4);
	double latency = ping_pong(&own, peer, side, rounds), gap = stream(&own, peer, side, rounds / 8);
	if (side)
		return 0;
	wait(NULL);
	printf("latency-8B %g\nrate-8B %g\n", latency * 1e6, 1e-6 / gap);
	if (argc > 3 && !strcmp(argv[3], "alone"))
		printf("latency-in-one-thread %g\n", in_one_thread(threading, 4 * rounds) * 1e6);
	return 0;
}
