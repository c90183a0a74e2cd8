/* face.h on a reliable datagram endpoint of libfabric. */
#include <errno.h>
#include <poll.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <string.h>

#include "face.h"

#define MUST(call)                                                       \
	do {                                                             \
		int code = (call);                                       \
		REQUIRE(code == 0, "%s: %s", #call, fi_strerror(-code)); \
	} while (0)

enum { BATCH = 16 };

struct face {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_cntr *counter;
	struct fid_ep *ep;
	uint64_t successes, next_key;
};

static int find_provider(struct face *face, const struct face_options *options)
{
	struct fi_info *hints = fi_allocinfo();
	if (!hints)
		return -FI_ENOMEM;
	hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SOURCE;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->domain_attr->threading = options->sleeps ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
	hints->domain_attr->data_progress = options->auto_progress ? FI_PROGRESS_AUTO : FI_PROGRESS_MANUAL;
	if (options->node)
		hints->addr_format = strchr(options->node, ':') ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
	uint64_t flags = options->node ? FI_SOURCE : 0;
	int code = fi_getinfo(FI_VERSION(1, 22), options->node, options->service, flags, hints, &face->info);
	fi_freeinfo(hints);
	if (!code && options->key) {
		face->info->ep_attr->auth_key = (uint8_t *)strdup(options->key);
		face->info->ep_attr->auth_key_size = strlen(options->key);
	}
	return code;
}

static int open_objects(struct face *face, const struct face_options *options)
{
	struct fi_av_attr av = {.type = FI_AV_TABLE};
	struct fi_cq_attr cq = {.format = FI_CQ_FORMAT_TAGGED, .size = options->queue_size};
	struct fi_cntr_attr counter = {.wait_obj = FI_WAIT_UNSPEC};
	cq.wait_obj = options->sleeps ? FI_WAIT_FD : FI_WAIT_NONE;

	int code = find_provider(face, options);
	code = code ?: fi_fabric(face->info->fabric_attr, &face->fabric, NULL);
	code = code ?: fi_domain(face->fabric, face->info, &face->domain, NULL);
	code = code ?: fi_av_open(face->domain, &av, &face->av, NULL);
	code = code ?: fi_cq_open(face->domain, &cq, &face->cq, NULL);
	code = code ?: fi_endpoint(face->domain, face->info, &face->ep, NULL);
	code = code ?: fi_ep_bind(face->ep, &face->av->fid, 0);
	code = code ?: fi_ep_bind(face->ep, &face->cq->fid, FI_TRANSMIT | FI_RECV);
	if (options->counter) {
		code = code ?: fi_cntr_open(face->domain, &counter, &face->counter, NULL);
		code = code ?: fi_ep_bind(face->ep, &face->counter->fid, FI_SEND | FI_RECV | FI_READ | FI_WRITE);
	}
	return code ?: fi_enable(face->ep);
}

int face_open(struct face **opened, const struct face_options *options)
{
	struct face *face = calloc(1, sizeof *face);
	int code = face ? open_objects(face, options) : -FI_ENOMEM;
	if (!code)
		*opened = face;
	else if (face)
		face_close(face);
	return -code;
}

void face_shut(struct face *face)
{
	if (face->ep)
		MUST(fi_close(&face->ep->fid));
	face->ep = NULL;
}

void face_close(struct face *face)
{
	face_shut(face);
	void *objects[] = {face->counter, face->cq, face->av, face->domain, face->fabric};
	for (size_t i = 0; i < sizeof objects / sizeof *objects; i++)
		if (objects[i])
			MUST(fi_close(objects[i]));
	fi_freeinfo(face->info);
	free(face);
}

void face_address(struct face *face, struct blob *address)
{
	address->length = sizeof address->bytes;
	MUST(fi_getname(&face->ep->fid, address->bytes, &address->length));
}

int face_insert(struct face *face, const struct blob *address, uint64_t *peer)
{
	int inserted = fi_av_insert(face->av, address->bytes, 1, peer, 0, NULL);
	return inserted == 1 ? 0 : -inserted ?: FI_EINVAL;
}

void face_remove(struct face *face, uint64_t peer)
{
	MUST(fi_av_remove(face->av, &peer, 1, 0));
}

static ssize_t start(struct fid_ep *ep, struct operation *op)
{
	static const uint64_t one = 1;
	const uint64_t *key = op->remote;
	struct iovec piece = {op->buffer, op->size};
	switch (op->verb) {
	case SEND:
		return fi_tsend(ep, op->buffer, op->size, NULL, op->peer, op->tag, op);
	case INJECT:
		return fi_tinject(ep, op->buffer, op->size, op->peer, op->tag);
	case SYNC_SEND: {
		struct fi_msg_tagged message = {.msg_iov = &piece, .iov_count = 1, .addr = op->peer, .tag = op->tag, .context = op};
		return fi_tsendmsg(ep, &message, FI_COMPLETION | FI_MATCH_COMPLETE);
	}
	case RECEIVE:
		return fi_trecv(ep, op->buffer, op->size, NULL, FI_ADDR_UNSPEC, op->tag, 0, op);
	case PLAIN_SEND:
		return fi_send(ep, op->buffer, op->size, NULL, op->peer, op);
	case PLAIN_RECEIVE:
		return fi_recv(ep, op->buffer, op->size, NULL, FI_ADDR_UNSPEC, op);
	case WRITE:
		return fi_write(ep, op->buffer, op->size, NULL, op->peer, op->offset, *key, op);
	case WRITE_DATA:
		return fi_writedata(ep, op->buffer, op->size, NULL, op->tag, op->peer, op->offset, *key, op);
	case READ:
		return fi_read(ep, op->buffer, op->size, NULL, op->peer, op->offset, *key, op);
	case FETCH_ADD:
		return fi_fetch_atomic(ep, &one, 1, NULL, op->buffer, NULL, op->peer, op->offset, *key, FI_UINT64, FI_SUM, op);
	}
	return -FI_ENOSYS;
}

int face_post(struct face *face, struct operation *op)
{
	op->error = 0;
	ssize_t code = start(face->ep, op);
	if (!code && op->verb == INJECT)
		on_outcome(op);
	return code == -FI_EAGAIN ? FACE_BUSY : -code;
}

void face_cancel(struct face *face, struct operation *op)
{
	int code = fi_cancel(&face->ep->fid, op);
	REQUIRE(code == 0 || code == -FI_ENOENT, "fi_cancel: %s", fi_strerror(-code));
}

static void finish(struct operation *op, int error, size_t length, fi_addr_t source)
{
	REQUIRE(op, "a completion (error %d) has no context", error);
	op->error = error == FI_ECANCELED ? FACE_CANCELLED : error;
	if (op->verb == RECEIVE || op->verb == PLAIN_RECEIVE) {
		op->size = length;
		op->peer = source;
	}
	on_outcome(op);
}

static bool read_queue(struct face *face, bool blocking)
{
	struct fi_cq_tagged_entry entries[BATCH];
	fi_addr_t sources[BATCH];
	ssize_t count = blocking ? fi_cq_sreadfrom(face->cq, entries, BATCH, sources, NULL, -1)
				 : fi_cq_readfrom(face->cq, entries, BATCH, sources);
	if (count == -FI_EAGAIN || (blocking && (count == -FI_EINTR || count == -FI_ECANCELED)))
		return false;
	if (count == -FI_EAVAIL) {
		struct fi_cq_err_entry failure = {0};
		REQUIRE(fi_cq_readerr(face->cq, &failure, 0) == 1, "the error entry is missing");
		finish(failure.op_context, failure.err, failure.len, failure.src_addr);
		return true;
	}
	REQUIRE(count > 0, "reading the queue: %s", fi_strerror(-count));
	for (ssize_t i = 0; i < count; i++) {
		if (entries[i].flags & FI_REMOTE_WRITE) {
			on_written(entries[i].data);
		} else {
			face->successes++;
			finish(entries[i].op_context, 0, entries[i].len, sources[i]);
		}
	}
	return true;
}

bool face_poll(struct face *face)
{
	return read_queue(face, false);
}

void face_sleep(struct face *face, enum sleep way)
{
	if (way == SLEEP_IN_CALL) {
		read_queue(face, true);
	} else if (way == SLEEP_ON_COUNTER) {
		int code = fi_cntr_wait(face->counter, face->successes + 1, -1);
		REQUIRE(code == 0 || code == -FI_EAVAIL, "fi_cntr_wait: %s", fi_strerror(-code));
	} else {
		struct fid *queue = &face->cq->fid;
		struct pollfd wait = {.events = POLLIN};
		MUST(fi_control(queue, FI_GETWAIT, &wait.fd));
		int code = fi_trywait(face->fabric, &queue, 1);
		REQUIRE(code == 0 || code == -FI_EAGAIN, "fi_trywait: %s", fi_strerror(-code));
		if (!code)
			poll(&wait, 1, -1);
	}
}

void face_wake(struct face *face)
{
	MUST(fi_cq_signal(face->cq));
}

void face_counter(struct face *face, uint64_t *successes, uint64_t *errors)
{
	*successes = face->counter ? fi_cntr_read(face->counter) : 0;
	*errors = face->counter ? fi_cntr_readerr(face->counter) : 0;
}

void *face_register(struct face *face, void *memory, size_t size, bool readable, bool writable, struct blob *key)
{
	struct fid_mr *region;
	uint64_t rights = (readable ? FI_REMOTE_READ : 0) | (writable ? FI_REMOTE_WRITE : 0);
	face->next_key += !getenv("ONE_KEY");
	MUST(fi_mr_reg(face->domain, memory, size, rights, 0, face->next_key, 0, &region, NULL));
	key->length = sizeof face->next_key;
	memcpy(key->bytes, &face->next_key, key->length);
	return region;
}

void face_unregister(struct face *face, void *region)
{
	MUST(fi_close(region));
}

void *face_import(struct face *face, uint64_t peer, const struct blob *key)
{
	return memcpy(malloc(key->length), key->bytes, key->length);
}

void face_forget(void *remote)
{
	free(remote);
}
