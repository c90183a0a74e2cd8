/* Registered device memory for the libfabric tests. */
#pragma once

#include "../libfabric/support.h"
#include "gpu.h"

#define ANY_ACCESS (FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)

struct area {
    char *start;
    size_t len;
    void *desc;
    uint64_t key;
    struct fid_mr *region;
};

static inline struct fi_info *device_hints(int mr_mode)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_MULTI_RECV | FI_HMEM);

    hints->domain_attr->mr_mode = mr_mode;
    return hints;
}

/* Registers memory as that of `device`, truly or not. */
static inline int describe(struct node *node, struct area *area, int device)
{
    static const enum fi_hmem_iface interfaces[] = {FI_HMEM_CUDA, FI_HMEM_ZE, FI_HMEM_ROCR};
    static uint64_t next_key = 1;
    struct iovec range = {area->start, area->len};
    struct fi_mr_attr attr = {.mr_iov = &range, .iov_count = 1, .access = ANY_ACCESS, .requested_key = next_key++};

    if (device != HOST) {
        attr.iface = interfaces[gpu_kind()];
        attr.device.cuda = gpu_kind() == GPU_ZE ? fi_hmem_ze_device(device / 2, device % 2) : device;
    }
    int result = fi_mr_regattr(node->domain, &attr, 0, &area->region);
    if (!result) {
        close_at_end(&area->region->fid);
        area->desc = fi_mr_desc(area->region);
        area->key = fi_mr_key(area->region);
    }
    return result;
}

static inline struct area area_on(struct node *node, int device, size_t len, unsigned seed)
{
    struct area area = {gpu_memory(device, len, seed), len};

    OK(describe(node, &area, device));
    return area;
}

static inline void post_send(struct node *node, struct area *area, size_t len)
{
    POST(fi_send(node->ep, area->start, len, area->desc, node->peer, area));
}

static inline void post_receive(struct node *node, struct area *area, size_t len)
{
    POST(fi_recv(node->ep, area->start, len, area->desc, FI_ADDR_UNSPEC, area));
}
