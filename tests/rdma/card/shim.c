/* Stands in for the kernel: the calls of the C library by which libibverbs reaches a uverbs device. */
#include "card.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define DEVICES "/dev/infiniband"
enum { MAJOR = 231, MAX_FILES = 1 << 16 };

/* Which descriptors are ours, so that calls on the others take no lock. */
static _Atomic bool is_ours[MAX_FILES];

#define NEXT(name) \
    ({ \
        static __typeof__(name) *_Atomic next; \
        next ?: (next = dlsym(RTLD_NEXT, #name)); \
    })

static bool owns(int file)
{
    return file >= 0 && file < MAX_FILES && is_ours[file];
}

static int adopt(int file)
{
    REQUIRE(file < MAX_FILES, "(a limit of the card) descriptors are below 65,536");
    is_ours[file] = true;
    return file;
}

static struct context *context_at(int file)
{
    struct context *context = contexts;
    while (context && context->file != file)
        context = context->next;
    return context;
}

static void disown(void)
{
    memset(is_ours, 0, sizeof is_ours);
}

__attribute__((constructor)) static void redirect_discovery(void)
{
    setenv("SYSFS_PATH", make_sysfs(), 1);
    pthread_atfork(NULL, NULL, disown);
}

/* --- Finding and opening a device --- */

EXPORT int socket(int family, int type, int protocol)
{
    if (family != AF_NETLINK || protocol != NETLINK_RDMA)
        return NEXT(socket)(family, type, protocol);
    errno = EPROTONOSUPPORT;
    return -1;
}

static const char *present(const char *path)
{
    return path && !strncmp(path, DEVICES, strlen(DEVICES)) ? "/dev/null" : path;
}

EXPORT int stat(const char *path, struct stat *out)
{
    return fstatat(AT_FDCWD, present(path), out, 0);
}

EXPORT int statx(int folder, const char *path, int flags, unsigned mask, struct statx *out)
{
    const char *volatile maybe_null = path; /* Rust's library probes with a null path */
    return NEXT(statx)(folder, present(maybe_null), flags, mask, out);
}

EXPORT int fstat(int file, struct stat *out)
{
    int result = syscall(SYS_fstat, file, out);
    if (!result && owns(file) && S_ISREG(out->st_mode)) {
        LOCKED;
        out->st_mode = S_IFCHR | 0666;
        out->st_rdev = makedev(MAJOR, context_at(file)->kind);
    }
    return result;
}

/* What a library calls that was built for glibc 2.32 or older. */
EXPORT int __xstat(int version, const char *path, struct stat *out)
{
    return stat(path, out);
}

EXPORT int __fxstat(int version, int file, struct stat *out)
{
    return fstat(file, out);
}

EXPORT int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int), kind;
    va_end(rest);
    if (sscanf(path, DEVICES "/uverbs%d", &kind) != 1 || kind >= KINDS)
        return NEXT(open)(path, flags, mode);
    LOCKED;
    struct context *context = open_context(kind);
    return context ? adopt(context->file) : -1;
}

void close_own(int file)
{
    NEXT(close)(file);
}

EXPORT int close(int file)
{
    if (owns(file)) {
        LOCKED;
        struct context *context = context_at(file);
        context ? close_context(context) : close_events(events_at(file));
        is_ours[file] = false;
    }
    return NEXT(close)(file);
}

/* --- Commands --- */

static struct ib_uverbs_attr *attribute(struct ib_uverbs_ioctl_hdr *header, int id)
{
    for (int index = 0; index < header->num_attrs; index++)
        if (header->attrs[index].attr_id == id)
            return &header->attrs[index];
    return NULL;
}

static void *input(struct ib_uverbs_ioctl_hdr *header, int id)
{
    struct ib_uverbs_attr *found = attribute(header, id);
    return !found ? NULL : found->len <= sizeof found->data ? (void *)&found->data : (void *)found->data;
}

#define INPUT(type, id) (*(type *)input(header, id))

/* Copies as much of an answer as the library has room for. */
static void answer(struct ib_uverbs_ioctl_hdr *header, int id, const void *bytes, size_t len)
{
    struct ib_uverbs_attr *found = attribute(header, id);
    if (found) {
        memset((void *)found->data, 0, found->len);
        memcpy((void *)found->data, bytes, len < found->len ? len : found->len);
        found->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
    }
}

#define ANSWER(type, id, value) answer(header, id, &(type){value}, sizeof(type))

static int create_own_channel(struct call *call)
{
    int error = create_channel(call);
    if (!error)
        adopt(((struct ib_uverbs_create_comp_channel_resp *)call->out)->fd);
    return error;
}

static int write_command(struct call *call, uint32_t command)
{
    static int (*const commands[])(struct call *) = {
        [IB_USER_VERBS_CMD_QUERY_DEVICE] = query_device,
        [IB_USER_VERBS_CMD_QUERY_PORT] = query_port,
        [IB_USER_VERBS_CMD_ALLOC_PD] = alloc_pd,
        [IB_USER_VERBS_CMD_DEALLOC_PD] = dealloc_pd,
        [IB_USER_VERBS_CMD_CREATE_AH] = create_ah,
        [IB_USER_VERBS_CMD_DESTROY_AH] = destroy_ah,
        [IB_USER_VERBS_CMD_REG_MR] = reg_mr,
        [IB_USER_VERBS_CMD_DEREG_MR] = dereg_mr,
        [IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL] = create_own_channel,
        [IB_USER_VERBS_CMD_CREATE_CQ] = create_cq,
        [IB_USER_VERBS_CMD_DESTROY_CQ] = destroy_cq,
        [IB_USER_VERBS_CMD_CREATE_SRQ] = create_srq,
        [IB_USER_VERBS_CMD_DESTROY_SRQ] = destroy_srq,
        [IB_USER_VERBS_CMD_CREATE_QP] = create_qp,
        [IB_USER_VERBS_CMD_MODIFY_QP] = modify_qp,
        [IB_USER_VERBS_CMD_DESTROY_QP] = destroy_qp,
    };
    if (!call->in) /* so the library asks whether commands may come this way */
        return ENOSPC;
    if (command == (IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE))
        return query_device_ex(call);
    return command < sizeof commands / sizeof *commands && commands[command] ? commands[command](call) : EOPNOTSUPP;
}

static int register_dma_buf(struct ib_uverbs_ioctl_hdr *header)
{
    uint32_t key;
    int error = reg_dma_buf(attribute(header, UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE)->data,
                            INPUT(uint32_t, UVERBS_ATTR_REG_DMABUF_MR_FD), INPUT(uint64_t, UVERBS_ATTR_REG_DMABUF_MR_OFFSET),
                            INPUT(uint64_t, UVERBS_ATTR_REG_DMABUF_MR_LENGTH), INPUT(uint64_t, UVERBS_ATTR_REG_DMABUF_MR_IOVA),
                            INPUT(uint32_t, UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS), &key);
    if (!error) {
        attribute(header, UVERBS_ATTR_REG_DMABUF_MR_HANDLE)->data = key;
        ANSWER(uint32_t, UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, key);
        ANSWER(uint32_t, UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, key);
    }
    return error;
}

static int allocate_bell(struct context *context, struct ib_uverbs_ioctl_hdr *header)
{
    if (context->bell_count == MAX_OBJECTS)
        return ENOMEM;
    int index = context->bell_count++;
    struct window window = context->bells[index].window = open_window(context, getpagesize());
    attribute(header, MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE)->data = index;
    ANSWER(uint64_t, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, window.key);
    ANSWER(uint32_t, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, window.len);
    ANSWER(uint32_t, MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, index);
    return 0;
}

#define METHOD(object, method) ((object) << 16 | (method))

/* The library takes EPROTONOSUPPORT to mean that it should send the older command, or read sysfs. */
static int method(struct context *context, struct ib_uverbs_ioctl_hdr *header)
{
    uint64_t out[64] = {0}, driver_out[64] = {0};
    struct call call = {.context = context, .out = out, .driver_out = driver_out};
    int error = 0;
    switch (METHOD(header->object_id, header->method_id)) {
    case METHOD(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE):
        call.in = input(header, UVERBS_ATTR_CORE_IN);
        call.driver_in = input(header, UVERBS_ATTR_UHW_IN);
        error = write_command(&call, INPUT(uint64_t, UVERBS_ATTR_WRITE_CMD));
        answer(header, UVERBS_ATTR_CORE_OUT, out, sizeof out);
        break;
    case METHOD(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT):
        call.driver_in = input(header, UVERBS_ATTR_UHW_IN);
        make_of(context->kind)->get_context(&call);
        ANSWER(uint32_t, UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, 1);
        ANSWER(uint64_t, UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS);
        break;
    case METHOD(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC):
        if (!(context->events = open_events(sizeof(struct ib_uverbs_async_event_desc))))
            return errno;
        attribute(header, UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE)->data = adopt(context->events->theirs);
        return 0;
    case METHOD(UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR):
        return register_dma_buf(header);
    case METHOD(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC):
        return allocate_bell(context, header);
    case METHOD(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY):
        return 0;
    default:
        return EPROTONOSUPPORT;
    }
    answer(header, UVERBS_ATTR_UHW_OUT, driver_out, sizeof driver_out);
    return error;
}

EXPORT int ioctl(int file, unsigned long request, ...)
{
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (!owns(file) || (unsigned)request != RDMA_VERBS_IOCTL)
        return NEXT(ioctl)(file, request, argument);
    LOCKED;
    int error = method(context_at(file), argument);
    errno = error ?: errno;
    return error ? -1 : 0;
}
