/* Completion queues and counters, and the ways to wait for them. */

#include "support.h"

#include <poll.h>
#include <pthread.h>

static struct node *sender, *receiver;

/* Leaves both nodes with a domain and an endpoint, so that a case can add to them before `finish`. */
static void prepare(void)
{
    struct fi_info *info = discover(hints_for(FI_EP_RDM, FI_MSG | FI_TAGGED | FI_RMA | FI_SOURCE), NULL, NULL, 0);

    open_endpoint(sender = open_domain(info));
    open_endpoint(receiver = open_domain(info));
}

static void finish(void)
{
    introduce(enable(sender), enable(receiver));
}

static void post_receive(void *context)
{
    POST(fi_recv(receiver->ep, zeros(8), 8, NULL, FI_ADDR_UNSPEC, context));
}

static void *send_one(void *unused)
{
    ssize_t result;

    while ((result = fi_inject(sender->ep, "1234567", 8, sender->peer)) == -FI_EAGAIN)
        fi_cq_read(sender->cq, NULL, 0);
    OK(result);
    return NULL;
}

static pthread_t in_thread(void *(*run)(void *))
{
    pthread_t thread;

    OK(pthread_create(&thread, NULL, run, NULL));
    return thread;
}

CASE(each_format_writes_its_own_size_of_entry)
{
    const size_t sizes[] = {
        [FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
        [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
        [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
        [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
    };

    for (int format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
        struct fi_cq_tagged_entry expected = {&format, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, 3, NULL, 11, 12};
        char *entries = zeros(256);
        size_t size = sizes[format];

        prepare();
        receiver->cq = open_cq(receiver, (struct fi_cq_attr){.format = format});
        finish();
        for (int both = 0; both < 2; both++) {
            POST(fi_trecv(receiver->ep, zeros(8), 8, NULL, FI_ADDR_UNSPEC, 12, 0, &format));
            POST(fi_tinjectdata(sender->ep, "ab", 3, 11, sender->peer, 12));
        }
        for (size_t got = 0; got < 2;)
            got += RETRY(fi_cq_read(receiver->cq, entries + got * size, 4 - got));
        for (int at = 0; at < 2; at++) {
            struct fi_cq_tagged_entry entry = expected;

            memcpy(&entry, entries + at * size, size);
            entry.buf = NULL; /* defined only for a buffer that takes many messages */
            CHECK(!memcmp(&entry, &expected, sizeof entry));
        }
        CHECK(is_zero(entries + 2 * size, 256 - 2 * size));
    }
}

CASE(a_small_queue_loses_nothing)
{
    const uintptr_t count = 5000;

    prepare();
    sender->cq = open_cq(sender, (struct fi_cq_attr){.size = 4});
    finish();
    for (uintptr_t at = 1; at <= count; at++)
        POST(fi_send(sender->ep, "", 1, NULL, sender->peer, (void *)at));
    for (uintptr_t at = 1; at <= count; at++)
        DONE(sender, (void *)at);
    QUIET(sender);
}

CASE(an_error_entry_names_its_cause_and_its_peer)
{
    struct fi_cq_err_entry error = {0};
    char text[256], small[8];

    prepare();
    finish();
    EQUAL(fi_cq_readerr(sender->cq, &error, 0), -FI_EAGAIN);
    POST(fi_write(sender->ep, text, 8, NULL, sender->peer, 0, 5, text));
    error = FAILED(sender, text, FI_EKEYREJECTED);
    CHECK(fi_cq_strerror(sender->cq, error.prov_errno, error.err_data, text, sizeof text) == text);
    CHECK(strstr(text, "no region with this key") && strstr(text, "10.77.0.1"));
    EQUAL(strlen(fi_cq_strerror(sender->cq, error.prov_errno, error.err_data, small, sizeof small)), sizeof small - 1);
    QUIET(sender);
}

CASE(an_old_caller_gets_an_error_entry_of_its_own_size)
{
    const struct {
        uint32_t api;
        size_t size;
    } versions[] = {{FI_VERSION(1, 4), 72}, {FI_VERSION(1, 19), 80}};

    for (size_t at = 0; at < COUNT(versions); at++) {
        struct fi_cq_err_entry *error = patterned(128, 1);
        struct fi_info *info;

        OK(fi_getinfo(versions[at].api, NULL, NULL, 0, hints_for(FI_EP_RDM, FI_MSG), &info));
        receiver = enable(open_domain(free_at_end(info)));
        post_receive(error);
        OK(fi_cancel(&receiver->ep->fid, error));
        memset(error, 0, versions[at].size);
        /* The header's own wrapper would write to the newest field. */
        EQUAL(RETRY(receiver->cq->ops->readerr(receiver->cq, error, 0)), 1);
        EQUAL(error->err, FI_ECANCELED);
        CHECK(!memcmp((char *)error + versions[at].size, (char *)patterned(128, 1) + versions[at].size, 16));
    }
}

CASE(selective_completion_reports_only_requests_and_errors)
{
    struct fi_msg message = {&(struct iovec){"abc", 4}, NULL, 1};
    struct fid_ep *reporting = NULL;
    uint64_t flags = FI_TRANSMIT;

    prepare();
    sender->av = open_av(sender, (struct fi_av_attr){0});
    sender->cq = open_cq(sender, (struct fi_cq_attr){0});
    OK(fi_ep_bind(sender->ep, &sender->av->fid, 0));
    OK(fi_ep_bind(sender->ep, &sender->cq->fid, FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION));
    OK(fi_enable(sender->ep));
    introduce(sender, enable(receiver));
    message.addr = sender->peer;

    POST(fi_send(sender->ep, "abc", 4, NULL, sender->peer, "silent"));
    POST(fi_sendmsg(sender->ep, &message, 0));
    message.context = &message;
    POST(fi_sendmsg(sender->ep, &message, FI_COMPLETION));
    DONE(sender, &message);
    POST(fi_write(sender->ep, "abc", 4, NULL, sender->peer, 0, 5, &flags));
    FAILED(sender, &flags, FI_EKEYREJECTED);

    OK(fi_ep_alias(sender->ep, &reporting, FI_TRANSMIT | FI_COMPLETION));
    close_at_end(&reporting->fid);
    POST(fi_send(reporting, "abc", 4, NULL, sender->peer, reporting));
    DONE(sender, reporting);

    OK(fi_control(&sender->ep->fid, FI_GETOPSFLAG, &flags));
    EQUAL(flags & FI_COMPLETION, 0);
    flags = FI_TRANSMIT | FI_COMPLETION;
    OK(fi_control(&sender->ep->fid, FI_SETOPSFLAG, &flags));
    POST(fi_send(sender->ep, "abc", 4, NULL, sender->peer, sender));
    DONE(sender, sender);
    QUIET(sender);
}

CASE(counters_count_each_kind_of_operation_and_errors_apart)
{
    prepare();
    struct fid_cntr *sends = open_counter(sender, FI_WAIT_NONE), *writes = open_counter(sender, FI_WAIT_NONE);
    struct fid_cntr *reads = open_counter(sender, FI_WAIT_NONE), *receives = open_counter(receiver, FI_WAIT_NONE);
    char *bytes = zeros(MiB);

    OK(fi_ep_bind(sender->ep, &sends->fid, FI_SEND));
    OK(fi_ep_bind(sender->ep, &writes->fid, FI_WRITE));
    OK(fi_ep_bind(sender->ep, &reads->fid, FI_READ));
    OK(fi_ep_bind(receiver->ep, &receives->fid, FI_RECV));
    finish();
    expose(receiver, zeros(8), 8, FI_REMOTE_READ | FI_REMOTE_WRITE, 1);

    post_receive(NULL);
    POST(fi_recv(receiver->ep, zeros(MiB), MiB, NULL, FI_ADDR_UNSPEC, NULL));
    post_receive(NULL);
    POST(fi_inject(sender->ep, bytes, 8, sender->peer));
    POST(fi_send(sender->ep, bytes, MiB, NULL, sender->peer, NULL));
    POST(fi_inject(sender->ep, bytes, 9, sender->peer));
    POST(fi_inject_write(sender->ep, bytes, 8, sender->peer, 0, 1));
    POST(fi_write(sender->ep, bytes, 8, NULL, sender->peer, 0, 2, NULL));
    POST(fi_read(sender->ep, zeros(8), 8, NULL, sender->peer, 0, 1, NULL));

    UNTIL(fi_cntr_read(sends) >= 3 && fi_cntr_read(receives) >= 2 && fi_cntr_readerr(receives) && fi_cntr_read(reads) &&
          fi_cntr_read(writes) && fi_cntr_readerr(writes));
    CHECK(fi_cntr_read(sends) == 3 && fi_cntr_readerr(sends) == 0);
    CHECK(fi_cntr_read(receives) == 2 && fi_cntr_readerr(receives) == 1);
    CHECK(fi_cntr_read(writes) == 1 && fi_cntr_readerr(writes) == 1 && fi_cntr_read(reads) == 1);
}

CASE(a_counter_can_be_set_and_waited_for)
{
    prepare();
    struct fid_cntr *counter = open_counter(receiver, FI_WAIT_UNSPEC);
    OK(fi_ep_bind(receiver->ep, &counter->fid, FI_RECV));
    finish();

    OK(fi_cntr_set(counter, 40));
    OK(fi_cntr_add(counter, 2));
    OK(fi_cntr_seterr(counter, 5));
    OK(fi_cntr_adderr(counter, 1));
    CHECK(fi_cntr_read(counter) == 42 && fi_cntr_readerr(counter) == 6);
    OK(fi_cntr_wait(counter, 42, 0));
    EQUAL(fi_cntr_wait(counter, 43, 5), -FI_ETIMEDOUT);

    post_receive(NULL);
    pthread_t thread = in_thread(send_one);
    OK(fi_cntr_wait(counter, 43, FOREVER));
    OK(pthread_join(thread, NULL));
}

static void *signal_receiver(void *unused)
{
    OK(fi_cq_signal(receiver->cq));
    return NULL;
}

CASE(a_blocking_read_ends_with_an_entry_a_signal_or_its_time)
{
    const enum fi_wait_obj kinds[] = {FI_WAIT_UNSPEC, FI_WAIT_FD, FI_WAIT_YIELD};
    struct fi_cq_tagged_entry entry;
    fi_addr_t source;

    for (size_t at = 0; at < COUNT(kinds); at++) {
        prepare();
        receiver->cq = open_cq(receiver, (struct fi_cq_attr){.wait_obj = kinds[at]});
        finish();
        EQUAL(fi_cq_sread(receiver->cq, &entry, 1, NULL, 5), -FI_EAGAIN);

        post_receive(&entry);
        pthread_t thread = in_thread(send_one);
        EQUAL(fi_cq_sreadfrom(receiver->cq, &entry, 1, &source, NULL, FOREVER), 1);
        CHECK(entry.op_context == &entry && source == receiver->peer);
        OK(pthread_join(thread, NULL));

        thread = in_thread(signal_receiver);
        EQUAL(fi_cq_sread(receiver->cq, &entry, 1, NULL, FOREVER), -FI_EAGAIN);
        OK(pthread_join(thread, NULL));
    }
}

CASE(a_descriptor_wakes_its_sleeper)
{
    struct pollfd wanted = {.events = POLLIN};
    struct fi_cq_tagged_entry entry;
    enum fi_wait_obj kind;

    prepare();
    receiver->cq = open_cq(receiver, (struct fi_cq_attr){.wait_obj = FI_WAIT_FD});
    finish();
    struct fid *queue = &receiver->cq->fid;
    OK(fi_control(queue, FI_GETWAITOBJ, &kind));
    EQUAL(kind, FI_WAIT_FD);
    OK(fi_control(queue, FI_GETWAIT, &wanted.fd));

    for (int round = 0; round < 50; round++) {
        post_receive(NULL);
        pthread_t thread = in_thread(send_one);
        while (fi_cq_read(receiver->cq, &entry, 1) == -FI_EAGAIN)
            if (fi_trywait(receiver->fabric, &queue, 1) == 0)
                EQUAL(poll(&wanted, 1, FOREVER), 1);
        OK(pthread_join(thread, NULL));
    }

    /* With an entry unread, it is not safe to sleep. */
    post_receive(&entry);
    OK(fi_cancel(&receiver->ep->fid, &entry));
    EQUAL(fi_trywait(receiver->fabric, &queue, 1), -FI_EAGAIN);
}

CASE(a_wait_set_wakes_for_its_members)
{
    struct fi_cq_tagged_entry entry;
    struct fid_wait *set;

    prepare();
    OK(fi_wait_open(receiver->fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_UNSPEC}, &set));
    close_at_end(&set->fid);
    receiver->cq = open_cq(receiver, (struct fi_cq_attr){.wait_obj = FI_WAIT_SET, .wait_set = set});
    finish();
    EQUAL(fi_wait(set, 5), -FI_ETIMEDOUT);

    post_receive(NULL);
    pthread_t thread = in_thread(send_one);
    do
        OK(fi_wait(set, FOREVER));
    while (fi_cq_read(receiver->cq, &entry, 1) == -FI_EAGAIN);
    OK(pthread_join(thread, NULL));
}

CASE(a_poll_set_names_the_members_that_have_news)
{
    struct fi_cq_attr attr = {0};
    struct fid_poll *set;
    struct fid_cq *idle;
    void *contexts[4];
    int count;

    prepare();
    OK(fi_cq_open(receiver->domain, &attr, &idle, "idle"));
    close_at_end(&idle->fid);
    OK(fi_cq_open(receiver->domain, &attr, &receiver->cq, "busy"));
    close_at_end(&receiver->cq->fid);
    finish();
    OK(fi_poll_open(receiver->domain, &(struct fi_poll_attr){0}, &set));
    close_at_end(&set->fid);
    OK(fi_poll_add(set, &idle->fid, 0));
    OK(fi_poll_add(set, &receiver->cq->fid, 0));
    EQUAL(fi_poll(set, contexts, 4), 0);

    post_receive(NULL);
    send_one(NULL);
    while (!(count = fi_poll(set, contexts, 4)))
        fi_cq_read(sender->cq, NULL, 0);
    EQUAL(count, 1);
    SAME_TEXT(contexts[0], "busy");
    OK(fi_poll_del(set, &receiver->cq->fid, 0));
    EQUAL(fi_poll(set, contexts, 4), 0);
    OK(fi_poll_del(set, &idle->fid, 0));
}
