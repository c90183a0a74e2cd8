/* Stands in front of the real libibverbs, and counts what any library asks of it, in the file that COUNTS names. */
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_reg_mr

static struct counts {
	_Atomic uint64_t registrations, requests, doorbells;
} *counts;
static int (*real_post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
/* One call that registers may be written with another. */
static _Thread_local int depth;

#define REAL(name) ((__typeof__(name) *)dlsym(dlopen("libibverbs.so.1", RTLD_NOW), #name))

__attribute__((constructor)) static void open_counts(void)
{
	int file = open(getenv("COUNTS"), O_RDWR | O_CREAT, 0600);
	if (ftruncate(file, sizeof *counts))
		abort();
	counts = mmap(NULL, sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	close(file);
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *first, struct ibv_send_wr **refused)
{
	counts->doorbells++;
	for (struct ibv_send_wr *request = first; request; request = request->next)
		counts->requests++;
	return real_post_send(pair, first, refused);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = REAL(ibv_open_device)(device);
	if (context) {
		real_post_send = context->ops.post_send;
		context->ops.post_send = post_send;
	}
	return context;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t len, int access)
{
	counts->registrations += !depth++;
	struct ibv_mr *region = REAL(ibv_reg_mr)(domain, start, len, access);
	depth--;
	return region;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t len, uint64_t base, unsigned access)
{
	counts->registrations += !depth++;
	struct ibv_mr *region = REAL(ibv_reg_mr_iova2)(domain, start, len, base, access);
	depth--;
	return region;
}
