/* A libfabric endpoint with nothing in the way, for the benchmarks that do without MPI. */
#pragma once

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

#define MUST(call)                                                                      \
	do {                                                                            \
		long code = (call);                                                     \
		if (code < 0) {                                                         \
			fprintf(stderr, "%s: %s\n", #call, fi_strerror((int)-code));    \
			exit(1);                                                        \
		}                                                                       \
	} while (0)

struct name {
	char bytes[64];
};

struct endpoint {
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	struct name name;
	size_t name_length;
};

static inline struct endpoint open_endpoint(enum fi_threading threading)
{
	struct fi_info *info, *hints = fi_allocinfo();
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct endpoint made = {.name_length = sizeof made.name};
	hints->caps = FI_TAGGED;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->threading = threading;
	MUST(fi_getinfo(FI_VERSION(1, 22), NULL, NULL, 0, hints, &info));
	MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
	MUST(fi_domain(fabric, info, &domain, NULL));
	MUST(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &made.av, NULL));
	MUST(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &made.cq, NULL));
	MUST(fi_endpoint(domain, info, &made.ep, NULL));
	MUST(fi_ep_bind(made.ep, &made.av->fid, 0));
	MUST(fi_ep_bind(made.ep, &made.cq->fid, FI_TRANSMIT | FI_RECV));
	MUST(fi_enable(made.ep));
	MUST(fi_getname(&made.ep->fid, &made.name, &made.name_length));
	fi_freeinfo(info);
	fi_freeinfo(hints);
	return made;
}

static inline fi_addr_t insert(struct endpoint *own, const struct name *name)
{
	fi_addr_t peer;
	MUST(fi_av_insert(own->av, name, 1, &peer, 0, NULL) - 1);
	return peer;
}

/* Swaps names with the endpoint at the other end of `socket`. */
static inline fi_addr_t meet(struct endpoint *own, int socket)
{
	struct name theirs;
	MUST(write(socket, &own->name, sizeof theirs) - (long)sizeof theirs);
	MUST(read(socket, &theirs, sizeof theirs) - (long)sizeof theirs);
	return insert(own, &theirs);
}

static inline void post_receive(struct endpoint *own, uint64_t tag, uint64_t *value)
{
	MUST(fi_trecv(own->ep, value, sizeof *value, NULL, FI_ADDR_UNSPEC, tag, 0, value));
}

static inline void inject(struct endpoint *own, fi_addr_t peer, uint64_t tag, uint64_t value)
{
	ssize_t result;
	while ((result = fi_tinject(own->ep, &value, sizeof value, peer, tag)) == -FI_EAGAIN)
		fi_cq_read(own->cq, NULL, 0);
	MUST(result);
}

static inline void complete(struct endpoint *own, size_t count)
{
	struct fi_cq_tagged_entry entries[64];
	while (count) {
		ssize_t result = fi_cq_read(own->cq, entries, count < 64 ? count : 64);
		if (result != -FI_EAGAIN) {
			MUST(result);
			count -= result;
		}
	}
}

static inline void check(uint64_t arrived, uint64_t sent)
{
	MUST(arrived == sent ? 0 : -FI_ECRC);
}

/* Returns the seconds for one way. */
static inline double ping_pong(struct endpoint *own, fi_addr_t peer, int side, uint64_t rounds)
{
	uint64_t arrived;
	double start = now();
	for (uint64_t round = 0; round < rounds; round++) {
		post_receive(own, 0, &arrived);
		if (!side)
			inject(own, peer, 0, round);
		complete(own, 1);
		if (side)
			inject(own, peer, 0, round);
		check(arrived, round);
	}
	return (now() - start) / rounds / 2;
}
