/* scale matching|idle|addresses: how costs grow with receives, peers and addresses. Prints "NAME VALUE" lines. */
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "endpoint.h"

enum { FEW = 10, MANY = 100000, STEPS = 500000, IDLE_PEERS = 250, ROUNDS = 100000, BATCHES = 20, ADDRESSES = 1000000 };

/*
 * Nanoseconds for a send and a receive while `depth` receives, or `depth` unexpected messages, wait with other tags.
 * Each step matches one of the first `busy` of them, in a scattered order, and replaces it.
 */
static double match_cost(int unexpected, uint64_t depth, uint64_t busy)
{
	struct endpoint sender = open_endpoint(FI_THREAD_DOMAIN), receiver = open_endpoint(FI_THREAD_DOMAIN);
	fi_addr_t peer = insert(&sender, &receiver.name);
	uint64_t arrived;
	for (uint64_t tag = depth; tag-- > 0; fi_cq_read(receiver.cq, NULL, 0)) {
		if (unexpected)
			inject(&sender, peer, tag, tag);
		else
			post_receive(&receiver, tag, &arrived);
	}
	double start = 0;
	for (uint64_t step = 0; step < 2 * STEPS; step++) {
		uint64_t tag = step * 7919 % busy;
		if (step == STEPS)
			start = now();
		post_receive(&receiver, tag, &arrived);
		inject(&sender, peer, tag, tag);
		fi_cq_read(receiver.cq, NULL, 0);
		complete(&receiver, 1);
		check(arrived, tag);
	}
	double cost = (now() - start) / STEPS * 1e9;
	MUST(fi_close(&sender.ep->fid));
	MUST(fi_close(&receiver.ep->fid));
	return cost;
}

static void matching(void)
{
	for (int unexpected = 0; unexpected < 2; unexpected++) {
		const char *kind = unexpected ? "unexpected" : "posted";
		printf("%s-few %g\n", kind, match_cost(unexpected, FEW, FEW));
		printf("%s-behind-many %g\n", kind, match_cost(unexpected, MANY, FEW));
		printf("%s-among-many %g\n", kind, match_cost(unexpected, MANY, MANY));
	}
}

/* Enough to use every slot of a ring. */
static void chat(struct endpoint *own, int socket, int side)
{
	ping_pong(own, meet(own, socket), side, 300);
}

/* The host moves the cores about, which only ever slows a batch. */
static double best_latency(struct endpoint *own, fi_addr_t peer, int side)
{
	double best = 1;
	for (int batch = 0; batch < BATCHES; batch++) {
		double latency = ping_pong(own, peer, side, ROUNDS);
		best = latency < best ? latency : best;
	}
	return best;
}

/* A third process holds the idle peers. It links each to both ends of the ping-pong. */
static void idle(void)
{
	int pair[2], to_crowd[2][2];
	MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair));
	for (int side = 0; side < 2; side++)
		MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, to_crowd[side]));
	pid_t crowd = fork();
	if (!crowd) {
		for (int i = 0; i < IDLE_PEERS; i++) {
			struct endpoint own = open_endpoint(FI_THREAD_DOMAIN);
			for (int side = 0; side < 2; side++)
				chat(&own, to_crowd[side][1], 1);
		}
		pause();
	}

	int side = split();
	struct endpoint own = open_endpoint(FI_THREAD_DOMAIN);
	fi_addr_t peer = meet(&own, pair[side]);
	double alone = best_latency(&own, peer, side), resident = resident_bytes();
	for (int i = 0; i < IDLE_PEERS; i++)
		chat(&own, to_crowd[side][0], 0);
	meet(&own, pair[side]); /* waits without spinning */
	double crowded = best_latency(&own, peer, side);
	if (side)
		return;
	printf("alone %g\ncrowded %g\n", alone * 1e6, crowded * 1e6);
	printf("peer-KiB %g\n", (resident_bytes() - resident) / IDLE_PEERS / 1024);
	kill(crowd, SIGKILL);
	while (wait(NULL) > 0)
		;
}

/* The addresses differ in the bytes that tell endpoints apart. Nothing is sent to them. */
static void addresses(void)
{
	struct endpoint own = open_endpoint(FI_THREAD_DOMAIN);
	char *names = malloc(ADDRESSES * own.name_length);
	for (uint32_t i = 0; i < ADDRESSES; i++) {
		char *name = memcpy(names + i * own.name_length, &own.name, own.name_length);
		memcpy(name + 5, &i, 3);
	}
	double resident = resident_bytes(), start = now();
	MUST(fi_av_insert(own.av, names, ADDRESSES, NULL, 0, NULL) - ADDRESSES);
	printf("insert-seconds %g\n", now() - start);
	printf("address-bytes %g\n", (resident_bytes() - resident) / ADDRESSES);
}

int main(int argc, char **argv)
{
	if (!strcmp(argv[1], "matching"))
		matching();
	else if (!strcmp(argv[1], "idle"))
		idle();
	else
		addresses();
	return 0;
}
