/* What a device says apart from completions, and what sysfs says of it. */
#include "fake.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

struct context *contexts;

void raise_event(struct context *context, struct ibv_async_event event)
{
    REQUIRE(context->events < MAX_PAIRS, "a device's events are read");
    context->queue[context->events++] = event;
    eventfd_write(context->public.async_fd, 1);
}

static void drop_event(struct context *context, int index)
{
    memmove(context->queue + index, context->queue + index + 1, (--context->events - index) * sizeof *context->queue);
    eventfd_read(context->public.async_fd, &(eventfd_t){0});
}

void forget_events(struct pair *pair)
{
    struct context *context = (struct context *)pair->public.qp_base.context;
    for (int index = context->events; index--;)
        if (context->queue[index].element.qp == &pair->public.qp_base)
            drop_event(context, index);
}

int ibv_get_async_event(struct ibv_context *public, struct ibv_async_event *out)
{
    LOCKED;
    struct context *context = (struct context *)public;
    REQUIRE(fcntl(public->async_fd, F_GETFL) & O_NONBLOCK, "asking for an event does not block");
    if (!context->events)
        return -1;
    *out = context->queue[0];
    drop_event(context, 0);
    if (out->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
        ((struct pair *)out->element.qp)->last_event = READ;
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    if (event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
        ((struct pair *)event->element.qp)->last_event = ACKNOWLEDGED;
}

/* For a test in the same process: takes the ports of a mask of kinds down, and brings the others up. */
void fake_verbs_take_down(uint64_t kinds)
{
    LOCKED;
    for (struct context *context = contexts; context; context = context->next) {
        uint64_t bit = 1 << kind_of(&context->public);
        enum ibv_event_type type = kinds & bit ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE;
        if ((kinds ^ fake_verbs.down) & bit)
            raise_event(context, (struct ibv_async_event){.element.port_num = 1, .event_type = type});
    }
    fake_verbs.down = kinds;
}

static void make_folders(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0755);
    }
}

/* Every process writes the same bytes, beside the library. */
static void write_file(const char *folder, const char *name, const char *text)
{
    char path[1024];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    make_folders(path);
    int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    if (file >= 0) {
        REQUIRE(write(file, text, strlen(text)) > 0, "the fake's sysfs can be written");
        close(file);
    }
}

void describe_in_sysfs(struct ibv_device *device, enum kind kind)
{
    Dl_info self;
    REQUIRE(dladdr(describe_in_sysfs, &self), "the library has a file");
    char *file = strdup(self.dli_fname), *root = dirname(file), slot[512], link[512];
    snprintf(device->ibdev_path, sizeof device->ibdev_path, "%.150s/sys/class/infiniband/%.63s", root, device->name);
    snprintf(slot, sizeof slot, "%s/sys/devices/pci0000:00/0000:1%d:00.0", root, kind);
    snprintf(link, sizeof link, "%s/device", device->ibdev_path);
    write_file(slot, "numa_node", "-1\n");
    const char *rate = is_efa(kind) ? "100 Gb/sec\n" : kind == ROCE ? "25 Gb/sec\n" : "400 Gb/sec\n";
    write_file(device->ibdev_path, "ports/1/rate", rate);
    if (symlink(slot, link))
        REQUIRE(!access(link, F_OK), "the fake's sysfs can be made");
    free(file);
}
