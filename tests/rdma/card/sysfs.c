/* The tree in which libibverbs finds the devices, their addresses and their partitions. */
#include "card.h"

#include <dlfcn.h>
#include <ftw.h>
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const NAMES[KINDS] = {
    [DOWN] = "soft_down", [ROCE] = "soft_roce",       [INFINIBAND] = "soft_ib",
    [EFA] = "soft_efa",   [OLD_EFA] = "soft_old_efa", [TWIN] = "soft_twin",
};

/* RoCE lists each address as version 1 and as version 2: a link-local one, a gap, and then an IPv4 one. */
void gid_of(enum kind kind, int index, uint8_t gid[16])
{
    const uint8_t local[16] = {0xfe, 0x80, [15] = kind}, routable[16] = {[10] = 0xff, 0xff, 192, 0, 2, 1}, none[16] = {0};
    memcpy(gid, index < 2 ? local : index / 2 == ROUTABLE_GID / 2 ? routable : none, 16);
}

/* As on a tenant's InfiniBand port: a limited member of the default partition, and a full one of its own. */
uint16_t pkey_at(enum kind kind, int index)
{
    static const uint16_t tenant[PKEYS] = {0x7fff, 0, 0x8012};
    return network_of(kind) == INFINIBAND ? tenant[index % PKEYS] : index ? 0 : 0xffff;
}

__attribute__((format(printf, 1, 2))) static char *text(const char *format, ...)
{
    static char texts[16][PATH_MAX];
    static int turn;
    char *made = texts[turn++ % 16];
    va_list rest;
    va_start(rest, format);
    vsnprintf(made, PATH_MAX, format, rest);
    va_end(rest);
    return made;
}

static void put(const char *folder, const char *name, const char *line)
{
    char *path = text("%s/%s", folder, name);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0755);
    }
    FILE *file = fopen(path, "we");
    REQUIRE(file && fprintf(file, "%s\n", line) > 0 && !fclose(file), "the card's sysfs can be written");
}

static void describe_port(const char *port, enum kind kind)
{
    put(port, "rate", is_efa(kind) ? "100 Gb/sec" : kind == ROCE ? "25 Gb/sec" : "400 Gb/sec");
    for (int index = 0; index < PKEYS; index++)
        put(port, text("pkeys/%d", index), text("0x%04x", pkey_at(kind, index)));
    for (int index = 0; index < (kind == ROCE ? 8 : 1); index++) {
        uint8_t gid[16];
        char line[48], *end = line;
        gid_of(kind, index, gid);
        for (int byte = 0; byte < 16; byte += 2)
            end += sprintf(end, "%s%02x%02x", byte ? ":" : "", gid[byte], gid[byte + 1]);
        put(port, text("gids/%d", index), line);
        put(port, text("gid_attrs/types/%d", index), index % 2 ? "RoCE v2" : "IB/RoCE v1");
    }
}

static void describe(const char *root, enum kind kind)
{
    char slot[64], device[PATH_MAX], port[PATH_MAX];
    const char *verbs = text("%s/class/infiniband_verbs/uverbs%d", root, kind);
    put(verbs, "ibdev", NAMES[kind]);
    put(verbs, "dev", text("231:%d", kind));
    put(verbs, "abi_version", "1");
    snprintf(slot, sizeof slot, "devices/pci0000:00/0000:1%d:00.0", kind);
    put(root, text("%s/numa_node", slot), "-1");
    put(root, text("%s/modalias", slot), is_efa(kind) ? "pci:v00001D0Fd0000EFA1sv0" : "pci:v000015B3d00001021sv0");
    strcpy(device, text("%s/class/infiniband/%s", root, NAMES[kind]));
    put(device, "node_type", is_efa(kind) ? "7: unspecified" : "1: CA");
    REQUIRE(!symlink(text("../../../%s", slot), text("%s/device", device)), "the card's sysfs can be linked");
    describe_port(strcpy(port, text("%s/ports/1", device)), kind);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    return remove(path);
}

/* It lies beside the library. Whichever process comes first makes it. */
const char *make_sysfs(void)
{
    static char root[PATH_MAX];
    char draft[PATH_MAX];
    Dl_info self;
    REQUIRE(dladdr(make_sysfs, &self), "the library has a file");
    strcpy(root, text("%s/sys", dirname(text("%s", self.dli_fname))));
    if (access(root, F_OK)) {
        REQUIRE(mkdtemp(strcpy(draft, text("%s.XXXXXX", root))) && !chmod(draft, 0755), "the library's folder is writable");
        put(draft, "class/infiniband_verbs/abi_version", "6");
        for (int kind = 0; kind < KINDS; kind++)
            describe(draft, kind);
        if (rename(draft, root))
            nftw(draft, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    }
    return root;
}
