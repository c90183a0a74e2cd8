#include "support.h"

#include <inttypes.h>
#include <stdarg.h>

#define ROOM 1024

const size_t SIZES[] = {0, 1, 8, 41, 1000, 4096, 4097, 16384, 65536, 65537, 300001, 2 * MiB + 3};

static struct {
    const char *name;
    void (*run)(void);
} cases[ROOM];
static struct fid *objects[ROOM];
static struct fi_info *infos[ROOM];
static void *blocks[ROOM];
static size_t case_count, object_count, info_count, block_count;

void add_case(const char *name, void (*run)(void))
{
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void fail(const char *file, int line, const char *format, ...)
{
    va_list arguments;

    fprintf(stderr, "%s:%d: ", file, line);
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _exit(1);
}

void check_equal(const char *file, int line, const char *what, int64_t actual, int64_t expected)
{
    if (actual != expected)
        fail(file, line, "%s is %" PRId64 " (%s), not %" PRId64, what, actual,
             actual < 0 ? fi_strerror(-actual) : "no error", expected);
}

void check_text(const char *file, int line, const char *actual, const char *expected)
{
    if (!actual || strcmp(actual, expected))
        fail(file, line, "the text is \"%s\", not \"%s\"", actual ? actual : "(null)", expected);
}

void *zeros(size_t len)
{
    CHECK(block_count < ROOM);
    return blocks[block_count++] = calloc(len + 1, 1);
}

/* Never zero, and with a period that no size of fragment shares. */
static uint8_t pattern_at(size_t at, unsigned seed)
{
    return 1 + (at + at / 251 + seed * 37) % 251;
}

void *patterned(size_t len, unsigned seed)
{
    uint8_t *bytes = zeros(len);

    for (size_t at = 0; at < len; at++)
        bytes[at] = pattern_at(at, seed);
    return bytes;
}

bool has_pattern(const void *bytes, size_t len, unsigned seed)
{
    for (size_t at = 0; at < len; at++)
        if (((const uint8_t *)bytes)[at] != pattern_at(at, seed))
            return false;
    return true;
}

bool is_zero(const void *bytes, size_t len)
{
    for (size_t at = 0; at < len; at++)
        if (((const uint8_t *)bytes)[at])
            return false;
    return true;
}

struct fi_info *free_at_end(struct fi_info *info)
{
    CHECK(info && info_count < ROOM);
    return infos[info_count++] = info;
}

struct fi_info *hints_for(enum fi_ep_type type, uint64_t caps)
{
    struct fi_info *hints = free_at_end(fi_allocinfo());

    hints->ep_attr->type = type;
    hints->caps = caps;
    return hints;
}

struct fi_info *discover(struct fi_info *hints, const char *node, const char *service, uint64_t flags)
{
    struct fi_info *info;

    OK(fi_getinfo(API, node, service, flags, hints, &info));
    return free_at_end(info);
}

void close_at_end(struct fid *object)
{
    CHECK(object_count < ROOM);
    objects[object_count++] = object;
}

void close_now(struct fid *object)
{
    for (size_t at = 0; at < object_count; at++)
        if (objects[at] == object)
            objects[at] = NULL;
    OK(fi_close(object));
}

/* An object must outlive those that are bound to it, in whichever order they were opened. */
void close_all(void)
{
    static const size_t first[] = {
        FI_CLASS_TX_CTX, FI_CLASS_RX_CTX, FI_CLASS_EP, FI_CLASS_SEP, FI_CLASS_PEP, FI_CLASS_MR,
    };

    for (size_t round = 0; round <= COUNT(first); round++)
        for (size_t at = object_count; at-- > 0;)
            if (objects[at] && (round == COUNT(first) || objects[at]->fclass == first[round]))
                close_now(objects[at]);
    object_count = 0;
}

struct node *open_domain(struct fi_info *info)
{
    struct node *node = zeros(sizeof *node);

    node->info = info;
    node->peer = FI_ADDR_UNSPEC;
    OK(fi_fabric(info->fabric_attr, &node->fabric, NULL));
    close_at_end(&node->fabric->fid);
    OK(fi_domain(node->fabric, info, &node->domain, NULL));
    close_at_end(&node->domain->fid);
    return node;
}

struct fid_av *open_av(struct node *node, struct fi_av_attr attr)
{
    struct fid_av *av;

    OK(fi_av_open(node->domain, &attr, &av, NULL));
    close_at_end(&av->fid);
    return av;
}

struct fid_cq *open_cq(struct node *node, struct fi_cq_attr attr)
{
    struct fid_cq *cq;

    attr.format = attr.format ? attr.format : FI_CQ_FORMAT_TAGGED;
    OK(fi_cq_open(node->domain, &attr, &cq, NULL));
    close_at_end(&cq->fid);
    return cq;
}

struct fid_cntr *open_counter(struct node *node, enum fi_wait_obj wait)
{
    struct fi_cntr_attr attr = {.events = FI_CNTR_EVENTS_COMP, .wait_obj = wait};
    struct fid_cntr *counter;

    OK(fi_cntr_open(node->domain, &attr, &counter, NULL));
    close_at_end(&counter->fid);
    return counter;
}

struct fid_ep *open_endpoint(struct node *node)
{
    OK(fi_endpoint(node->domain, node->info, &node->ep, NULL));
    close_at_end(&node->ep->fid);
    return node->ep;
}

struct node *enable(struct node *node)
{
    if (!node->cq)
        node->cq = open_cq(node, (struct fi_cq_attr){0});
    if (!node->ep)
        open_endpoint(node);
    if (node->info->ep_attr->type != FI_EP_MSG) {
        if (!node->av)
            node->av = open_av(node, (struct fi_av_attr){.type = FI_AV_TABLE});
        OK(fi_ep_bind(node->ep, &node->av->fid, 0));
    }
    OK(fi_ep_bind(node->ep, &node->cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(node->ep));
    return node;
}

struct node *open_node(struct fi_info *hints)
{
    return enable(open_domain(discover(hints, NULL, NULL, 0)));
}

struct name name_of(struct fid *endpoint)
{
    struct name name = {.len = sizeof name.bytes};

    OK(fi_getname(endpoint, name.bytes, &name.len));
    return name;
}

fi_addr_t insert(struct node *node, struct name name)
{
    char *text = name.bytes;
    void *array = node->info->addr_format == FI_ADDR_STR ? (void *)&text : name.bytes;
    fi_addr_t address;

    EQUAL(fi_av_insert(node->av, array, 1, &address, 0, NULL), 1);
    return address;
}

void introduce(struct node *a, struct node *b)
{
    a->peer = insert(a, name_of(&b->ep->fid));
    b->peer = insert(b, name_of(&a->ep->fid));
}

void open_pair(struct fi_info *hints, struct node **a, struct node **b)
{
    *a = open_node(hints);
    *b = open_node(hints);
    introduce(*a, *b);
}

struct fid_mr *expose(struct node *node, void *memory, size_t len, uint64_t access, uint64_t key)
{
    struct fid_mr *region;

    OK(fi_mr_reg(node->domain, memory, len, access, 0, key, 0, &region, NULL));
    close_at_end(&region->fid);
    return region;
}

void drive(void)
{
    for (size_t at = 0; at < object_count; at++)
        if (objects[at] && objects[at]->fclass == FI_CLASS_CQ)
            fi_cq_read((struct fid_cq *)objects[at], NULL, 0);
}

void exchange(struct node *from, struct node *to)
{
    static const uint64_t tag = 0x7e57ab1e;
    char sent[] = "marker", received[sizeof sent] = "";

    if (from->info->caps & FI_TAGGED) {
        POST(fi_trecv(to->ep, received, sizeof received, NULL, FI_ADDR_UNSPEC, tag, 0, received));
        POST(fi_tinject(from->ep, sent, sizeof sent, from->peer, tag));
    } else {
        POST(fi_recv(to->ep, received, sizeof received, NULL, FI_ADDR_UNSPEC, received));
        POST(fi_inject(from->ep, sent, sizeof sent, from->peer));
    }
    DONE(to, received);
    SAME_TEXT(received, sent);
}

struct fi_cq_tagged_entry next_success(const char *file, int line, struct fid_cq *cq, void *context, fi_addr_t *source)
{
    struct fi_cq_tagged_entry entry = {0};
    struct fi_cq_err_entry error = {0};
    ssize_t count = RETRY(source ? fi_cq_readfrom(cq, &entry, 1, source) : fi_cq_read(cq, &entry, 1));

    if (count == -FI_EAVAIL && fi_cq_readerr(cq, &error, 0) == 1)
        fail(file, line, "an operation failed: %s", fi_cq_strerror(cq, error.prov_errno, error.err_data, NULL, 0));
    check_equal(file, line, "the count of completions", count, 1);
    check_equal(file, line, "the context", (intptr_t)entry.op_context, (intptr_t)context);
    return entry;
}

struct fi_cq_err_entry next_error(const char *file, int line, struct fid_cq *cq, void *context, int number)
{
    struct fi_cq_tagged_entry entry;
    struct fi_cq_err_entry error = {0};

    check_equal(file, line, "reading the queue", RETRY(fi_cq_read(cq, &entry, 1)), -FI_EAVAIL);
    check_equal(file, line, "reading the error", fi_cq_readerr(cq, &error, 0), 1);
    check_equal(file, line, "the context", (intptr_t)error.op_context, (intptr_t)context);
    if (number)
        check_equal(file, line, "the error", -error.err, -number);
    return error;
}

int main(int count, char **arguments)
{
    for (size_t at = 0; at < case_count; at++) {
        if (count != 2 || strcmp(arguments[1], cases[at].name))
            continue;
        cases[at].run();
        close_all();
        while (info_count)
            fi_freeinfo(infos[--info_count]);
        while (block_count)
            free(blocks[--block_count]);
        puts("passed");
        return 0;
    }
    fprintf(stderr, "usage: %s CASE\n", arguments[0]);
    return 2;
}
