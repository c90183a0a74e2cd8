/* face.h on a UCP worker. */
#include <poll.h>
#include <string.h>
#include <ucp/api/ucp.h>

#include "face.h"

#define MUST(call)                                                         \
	do {                                                               \
		ucs_status_t status = (call);                              \
		REQUIRE(status == UCS_OK, "%s: status %d", #call, status); \
	} while (0)

struct face {
	ucp_context_h context;
	ucp_worker_h worker;
};

struct remote {
	uint64_t base;
	ucp_rkey_h key;
};

int face_open(struct face **opened, const struct face_options *options)
{
	ucp_params_t context = {
		.field_mask = UCP_PARAM_FIELD_FEATURES,
		.features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64 | (options->sleeps ? UCP_FEATURE_WAKEUP : 0),
	};
	ucp_worker_params_t worker = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
	struct face *face = calloc(1, sizeof *face);
	if (!face)
		return -UCS_ERR_NO_MEMORY;
	ucs_status_t status = ucp_init(&context, NULL, &face->context);
	status = status ?: ucp_worker_create(face->context, &worker, &face->worker);
	if (status)
		face_close(face);
	else
		*opened = face;
	return -status;
}

void face_shut(struct face *face)
{
	if (face->worker)
		ucp_worker_destroy(face->worker);
	face->worker = NULL;
}

void face_close(struct face *face)
{
	face_shut(face);
	if (face->context)
		ucp_cleanup(face->context);
	free(face);
}

void face_address(struct face *face, struct blob *address)
{
	ucp_address_t *bytes;
	MUST(ucp_worker_get_address(face->worker, &bytes, &address->length));
	REQUIRE(address->length <= sizeof address->bytes, "the address is too long");
	memcpy(address->bytes, bytes, address->length);
	ucp_worker_release_address(face->worker, bytes);
}

/* Operations report their own errors, but the failure mode wants a handler. */
static void on_failure(void *unused, ucp_ep_h ep, ucs_status_t status)
{
}

int face_insert(struct face *face, const struct blob *address, uint64_t *peer)
{
	ucp_ep_params_t params = {
		.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
			      UCP_EP_PARAM_FIELD_ERR_HANDLER,
		.address = (const ucp_address_t *)address->bytes,
		.err_mode = UCP_ERR_HANDLING_MODE_PEER,
		.err_handler.cb = on_failure,
	};
	ucp_ep_h ep = NULL;
	ucs_status_t status = ucp_ep_create(face->worker, &params, &ep);
	*peer = (uintptr_t)ep;
	return -status;
}

void face_remove(struct face *face, uint64_t peer)
{
	uint32_t flags = getenv("FLUSHING_CLOSE") ? 0 : UCP_EP_CLOSE_FLAG_FORCE;
	ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
	void *request = ucp_ep_close_nbx((ucp_ep_h)peer, &param);
	if (UCS_PTR_IS_PTR(request)) {
		while (ucp_request_check_status(request) == UCS_INPROGRESS)
			ucp_worker_progress(face->worker);
		ucp_request_free(request);
	}
}

static void finish_part(struct operation *op, ucs_status_t status)
{
	if (!op->error)
		op->error = status == UCS_ERR_CANCELED ? FACE_CANCELLED : -status;
	if (--op->parts <= 0)
		on_outcome(op);
}

static void on_sent(void *request, ucs_status_t status, void *op)
{
	ucp_request_free(request);
	finish_part(op, status);
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *context)
{
	struct operation *op = context;
	if (status == UCS_OK)
		op->size = info->length;
	on_sent(request, status, op);
}

static void *start(struct face *face, struct operation *op, ucp_request_param_t *param)
{
	static const uint64_t one = 1;
	const struct remote *remote = op->remote;
	ucp_ep_h ep = (ucp_ep_h)op->peer;
	switch (op->verb) {
	case SEND:
	case INJECT:
		return ucp_tag_send_nbx(ep, op->buffer, op->size, op->tag, param);
	case SYNC_SEND:
		return ucp_tag_send_sync_nbx(ep, op->buffer, op->size, op->tag, param);
	case RECEIVE:
		op->peer = NO_PEER;
		param->op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
		param->cb.recv = on_received;
		return ucp_tag_recv_nbx(face->worker, op->buffer, op->size, op->tag, UINT64_MAX, param);
	case WRITE:
		return ucp_put_nbx(ep, op->buffer, op->size, remote->base + op->offset, remote->key, param);
	case READ:
		return ucp_get_nbx(ep, op->buffer, op->size, remote->base + op->offset, remote->key, param);
	case FETCH_ADD:
		param->op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
		param->datatype = ucp_dt_make_contig(sizeof one);
		param->reply_buffer = op->buffer;
		return ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, &one, 1, remote->base + op->offset, remote->key, param);
	default:
		return UCS_STATUS_PTR(UCS_ERR_UNSUPPORTED);
	}
}

int face_post(struct face *face, struct operation *op)
{
	ucp_request_param_t param = {
		.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
		.cb.send = on_sent,
		.user_data = op,
	};
	op->error = 0;
	op->parts = op->verb == WRITE ? 2 : 1;
	op->request = start(face, op, &param);
	if (UCS_PTR_IS_ERR(op->request))
		return -UCS_PTR_STATUS(op->request);
	if (!op->request)
		finish_part(op, UCS_OK);
	if (op->verb == WRITE) {
		void *flush = ucp_ep_flush_nbx((ucp_ep_h)op->peer, &param);
		if (!UCS_PTR_IS_PTR(flush))
			finish_part(op, UCS_PTR_STATUS(flush));
	}
	return 0;
}

void face_cancel(struct face *face, struct operation *op)
{
	ucp_request_cancel(face->worker, op->request);
}

bool face_poll(struct face *face)
{
	return ucp_worker_progress(face->worker);
}

void face_sleep(struct face *face, enum sleep way)
{
	if (way == SLEEP_IN_CALL) {
		MUST(ucp_worker_wait(face->worker));
		return;
	}
	struct pollfd wait = {.events = POLLIN};
	MUST(ucp_worker_get_efd(face->worker, &wait.fd));
	ucs_status_t armed = ucp_worker_arm(face->worker);
	REQUIRE(armed == UCS_OK || armed == UCS_ERR_BUSY, "ucp_worker_arm: status %d", armed);
	if (armed == UCS_OK)
		poll(&wait, 1, -1);
}

void face_wake(struct face *face)
{
	MUST(ucp_worker_signal(face->worker));
}

void face_counter(struct face *face, uint64_t *successes, uint64_t *errors)
{
	*successes = *errors = 0;
}

void *face_register(struct face *face, void *memory, size_t size, bool readable, bool writable, struct blob *key)
{
	ucp_mem_map_params_t params = {
		.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_PROT,
		.address = memory,
		.length = size,
		.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE |
			(readable ? UCP_MEM_MAP_PROT_REMOTE_READ : 0) | (writable ? UCP_MEM_MAP_PROT_REMOTE_WRITE : 0),
	};
	ucp_mem_h region;
	void *packed;
	size_t length;
	MUST(ucp_mem_map(face->context, &params, &region));
	MUST(ucp_rkey_pack(face->context, region, &packed, &length));
	key->length = sizeof memory + length;
	REQUIRE(key->length <= sizeof key->bytes, "the key is too long");
	memcpy(key->bytes, &memory, sizeof memory);
	memcpy(key->bytes + sizeof memory, packed, length);
	ucp_rkey_buffer_release(packed);
	return region;
}

void face_unregister(struct face *face, void *region)
{
	MUST(ucp_mem_unmap(face->context, region));
}

void *face_import(struct face *face, uint64_t peer, const struct blob *key)
{
	struct remote *remote = malloc(sizeof *remote);
	memcpy(&remote->base, key->bytes, sizeof remote->base);
	MUST(ucp_ep_rkey_unpack((ucp_ep_h)peer, key->bytes + sizeof remote->base, &remote->key));
	return remote;
}

void face_forget(void *imported)
{
	struct remote *remote = imported;
	ucp_rkey_destroy(remote->key);
	free(remote);
}
