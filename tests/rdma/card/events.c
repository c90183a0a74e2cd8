/* The descriptors on which a device sends its own events, and those of completion queues. */
#include "card.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct events *all;

struct events *open_events(size_t size)
{
    int ends[2];
    char path[64];
    if (pipe2(ends, O_CLOEXEC))
        return NULL;
    /* Opened afresh, our end does not block whatever the library does with its own. */
    snprintf(path, sizeof path, "/proc/self/fd/%d", ends[0]);
    close_own(ends[1]);
    int ours = openat(AT_FDCWD, path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (ours < 0) {
        close_own(ends[0]);
        return NULL;
    }
    struct events *events = malloc(sizeof *events);
    *events = (struct events){.next = all, .theirs = ends[0], .ours = ours, .size = size};
    return all = events;
}

struct events *events_at(int file)
{
    struct events *events = all;
    while (events && events->theirs != file)
        events = events->next;
    REQUIRE(events, "a channel is one of the device's");
    return events;
}

void close_events(struct events *events)
{
    REQUIRE(!events->users, "a channel outlives its completion queues");
    UNLINK(all, events);
    close_own(events->ours);
    free(events);
}

/* A completion queue's event is only the first field. */
void raise_event(struct events *events, uint64_t element, uint32_t type)
{
    struct ib_uverbs_async_event_desc event = {.element = element, .event_type = type};
    REQUIRE(write(events->ours, &event, events->size) == events->size, "events are read");
}

uint32_t withdraw_events(struct events *events, uint64_t element)
{
    static char unread[1 << 16];
    uint32_t count = 0;
    for (ssize_t len = read(events->ours, unread, sizeof unread), at = 0; at < len; at += events->size) {
        struct ib_uverbs_async_event_desc event;
        memcpy(&event, unread + at, events->size);
        if (event.element == element)
            count++;
        else
            raise_event(events, event.element, event.event_type);
    }
    return count;
}

void forget_events(void)
{
    all = NULL;
}
