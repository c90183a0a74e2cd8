/* Copies that run as late as they may: when their end is about to be reported. */
#include <stdlib.h>

#include "core.h"

/* An event is not ready this many times. */
#define LATENESS 2

/* A copy, or with no length a mark in a stream. */
struct job {
    struct job *next;
    struct stream *stream;
    struct event *event;
    char *to;
    const char *from;
    size_t len;
};

static struct job *jobs, **last = &jobs;
static long in_flight;

static void enqueue(struct job job) {
    if (job.event) {
        REQUIRE(!job.event->pending, "an event is used again before its copy has ended");
        *job.event = (struct event){.pending = true};
    }
    *last = malloc(sizeof job);
    **last = job;
    last = &(*last)->next;
}

static bool on_device(const void *address) { return block_at(address) && block_at(address)->kind != PINNED; }

bool copy_start(struct stream *stream, void *to, const void *from, size_t len, struct event *event) {
    REQUIRE(len, "an empty copy");
    REQUIRE((char *)to + len <= (char *)from || (char *)from + len <= (char *)to, "the two ends of a copy overlap");
    if (fails("start"))
        return false;
    count_change("direct", on_device(to) && on_device(from));
    count_at_least("in_flight", ++in_flight);
    enqueue((struct job){NULL, stream, event, to, from, len});
    return true;
}

void stream_mark(struct stream *stream, struct event *event) { enqueue((struct job){NULL, stream, event}); }

static void run(struct job **link) {
    struct job *job = *link;
    if (!(*link = job->next))
        last = link;
    bool failed = job->len && fails("copy");
    if (job->len) {
        in_flight--;
        if (failed)
            fill_now(job->to, 0xee, job->len);
        else
            copy_now(job->to, job->from, job->len);
    }
    if (job->stream) {
        failed |= job->stream->failed;
        job->stream->failed = failed && !job->event;
    }
    if (job->event)
        *job->event = (struct event){.failed = failed};
    free(job);
}

void stream_drain(struct stream *stream) {
    for (struct job **link = &jobs; *link;) {
        if ((*link)->stream == stream)
            run(link);
        else
            link = &(*link)->next;
    }
    stream->failed = false;
}

bool event_poll(struct event *event) {
    if (event->pending && (event->polls++ < LATENESS || fails("finish")))
        return false;
    struct stream *stream = NULL;
    for (struct job *job = jobs; job && event->pending && !stream; job = job->next)
        if (job->event == event)
            stream = job->stream;
    for (struct job **link = &jobs; event->pending;) {
        if ((*link)->event == event || (stream && (*link)->stream == stream))
            run(link);
        else
            link = &(*link)->next;
    }
    return true;
}

bool block_is_busy(const struct block *block) {
    for (struct job *job = jobs; job; job = job->next)
        if (job->len && (block_at(job->to) == block || block_at(job->from) == block))
            return true;
    return false;
}
