/* Registered memory. Pages are not pinned: a region follows its addresses. */
#include "card.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

/* EFA's local keys have 24 bits. */
enum { HUGE_PAGE = 2 << 20, GENERATIONS = (1 << 24) / MAX_REGIONS - 1 };

static size_t pinned;

static int pin(int domain, char *start, size_t len, uint64_t base, int access, uint32_t *key)
{
    struct rlimit limit;
    int absent = lacks(fabric->domains[domain].kind);
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (getenv("SOFT_CARD_MEMLOCK") && pinned + len > limit.rlim_cur)
        return ENOMEM;
    if ((absent & READS && access & IBV_ACCESS_REMOTE_READ) || (absent & WRITES && access & IBV_ACCESS_REMOTE_WRITE))
        return EOPNOTSUPP;
    REQUIRE(len > 0, "a region is not empty");
    REQUIRE(access & IBV_ACCESS_LOCAL_WRITE || !(access & IBV_ACCESS_REMOTE_WRITE), "remote writes need local ones");
    int index = CLAIM(regions);
    struct region *region = &fabric->regions[index];
    region->domain = domain;
    region->base = base;
    region->start = start;
    region->len = len;
    region->access = access;
    region->mapped = 0;
    *key = region->key = (region->generation++ % GENERATIONS + 1) * MAX_REGIONS + index;
    fabric->domains[domain].users++;
    pinned += len;
    soft_card.regions++;
    soft_card.registrations++;
    return 0;
}

int reg_mr(struct call *call)
{
    const struct ib_uverbs_reg_mr *in = call->in;
    struct ib_uverbs_reg_mr_resp *out = call->out;
    REQUIRE((in->start - in->hca_va) % HUGE_PAGE == 0, "a region and its base line up on huge pages");
    void *driver = getenv("SOFT_CARD_PEERMEM") ? dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) : NULL;
    char *(*peer_memory)(uint64_t) = driver ? dlsym(driver, "fake_gpu_peer_memory") : NULL;
    char *start = (peer_memory ? peer_memory(in->start) : NULL) ?: (char *)in->start, byte;
    if (!peek(getpid(), start, &byte, 1) || !peek(getpid(), start + in->length - 1, &byte, 1))
        return EFAULT;
    int error = pin(in->pd_handle, start, in->length, in->hca_va, in->access_flags, &out->lkey);
    out->mr_handle = out->rkey = out->lkey;
    return error;
}

/* The fake GPU drivers export files. A dma-buf is the whole file, or the part from the file's position. */
int reg_dma_buf(int domain, int file, uint64_t offset, size_t len, uint64_t base, int access, uint32_t *key)
{
    enum kind kind = fabric->domains[domain].kind;
    if (network_of(kind) != INFINIBAND && kind != EFA)
        return EOPNOTSUPP;
    off_t first = lseek(file, 0, SEEK_CUR) + offset, skip = first % getpagesize();
    struct stat status;
    REQUIRE(fstat(file, &status) == 0 && first + len <= status.st_size, "a region lies in its dma-buf");
    REQUIRE((offset - base) % getpagesize() == 0, "a dma-buf and its base line up on pages");
    char *start = mmap(NULL, skip + len, PROT_READ | PROT_WRITE, MAP_SHARED, file, first - skip);
    REQUIRE(start != MAP_FAILED, "a dma-buf can be mapped");
    int error = pin(domain, start + skip, len, base, access, key);
    if (error)
        munmap(start, skip + len);
    else
        region_of(*key)->mapped = skip + len;
    return error;
}

int dereg_mr(struct call *call)
{
    struct region *region = region_of(((const struct ib_uverbs_dereg_mr *)call->in)->mr_handle);
    REQUIRE(region, "a region is ended once");
    fabric->domains[region->domain].users--;
    pinned -= region->len;
    soft_card.regions--;
    region->key = 0;
    /* A card would fence these. A peer that plays its part may have been stopped or killed in the middle. */
    for (int waits = 0; region->copies > 0 && waits < 2000; waits++)
        usleep(500);
    region->copies = 0;
    if (region->mapped)
        munmap(region->start + region->len - region->mapped, region->mapped);
    region->pid = 0;
    return 0;
}

struct region *region_of(uint32_t key)
{
    struct region *region = &fabric->regions[key % MAX_REGIONS];
    return key && region->key == key ? region : NULL;
}

char *translate(int domain, uint32_t key, uint64_t address, size_t len, int access)
{
    struct region *region = region_of(key);
    if (!region || region->domain != domain || (region->access & access) != access)
        return NULL;
    bool inside = address >= region->base && len <= region->len && address - region->base <= region->len - len;
    return inside ? region->start + (address - region->base) : NULL;
}
