/* Triggered operations and deferred work. */

#include "support.h"

static struct node *origin, *target;
static struct fid_cntr *trigger, *finished;

static void start(void)
{
    open_pair(hints_for(FI_EP_RDM, FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_TRIGGER), &origin, &target);
    trigger = open_counter(origin, FI_WAIT_UNSPEC);
    finished = open_counter(origin, FI_WAIT_UNSPEC);
}

static struct fi_triggered_context *send_at(size_t threshold, char *text)
{
    struct fi_triggered_context *context = zeros(sizeof *context);
    struct fi_msg message = {&(struct iovec){text, strlen(text) + 1}, NULL, 1, origin->peer, context};

    context->event_type = FI_TRIGGER_THRESHOLD;
    context->trigger.threshold = (struct fi_trigger_threshold){trigger, threshold};
    POST(fi_sendmsg(origin->ep, &message, FI_TRIGGER));
    return context;
}

static void expect_text(const char *text)
{
    char *in = zeros(16);

    POST(fi_recv(target->ep, in, 16, NULL, FI_ADDR_UNSPEC, in));
    DONE(target, in);
    SAME_TEXT(in, text);
}

static struct fi_deferred_work *defer(uint64_t threshold, enum fi_op_type type, void *operation)
{
    struct fi_deferred_work *work = zeros(sizeof *work);

    work->threshold = threshold;
    work->triggering_cntr = trigger;
    work->completion_cntr = type == FI_OP_CNTR_ADD || type == FI_OP_CNTR_SET ? NULL : finished;
    work->op_type = type;
    work->op.msg = operation;
    OK(fi_control(&origin->domain->fid, FI_QUEUE_WORK, work));
    return work;
}

CASE(sends_leave_in_the_order_of_their_thresholds)
{
    start();
    void *third = send_at(5, "third"), *first = send_at(2, "first"), *second = send_at(2, "second");

    OK(fi_cntr_add(trigger, 1));
    POST(fi_inject(origin->ep, "untriggered", 12, origin->peer));
    expect_text("untriggered");

    OK(fi_cntr_add(trigger, 10));
    expect_text("first");
    expect_text("second");
    expect_text("third");
    DONE(origin, first);
    DONE(origin, second);
    DONE(origin, third);

    send_at(11, "at once");
    expect_text("at once");
}

CASE(a_waiting_operation_can_be_cancelled)
{
    start();
    void *cancelled = send_at(1, "cancelled");

    send_at(1, "kept");
    OK(fi_cancel(&origin->ep->fid, cancelled));
    FAILED(origin, cancelled, FI_ECANCELED);
    OK(fi_cntr_add(trigger, 1));
    expect_text("kept");
}

CASE(a_receive_triggers_the_send_of_what_it_received)
{
    struct fi_info *hints = hints_for(FI_EP_RDM, FI_MSG | FI_TRIGGER);
    char relayed[] = "stale";

    target = open_node(hints);
    origin = open_domain(target->info);
    trigger = open_counter(origin, FI_WAIT_NONE);
    OK(fi_ep_bind(open_endpoint(origin), &trigger->fid, FI_RECV));
    introduce(enable(origin), target);

    POST(fi_recv(origin->ep, relayed, sizeof relayed, NULL, FI_ADDR_UNSPEC, NULL));
    send_at(1, relayed);
    POST(fi_inject(target->ep, "fresh", 6, target->peer));
    expect_text("fresh");
}

CASE(deferred_work_of_every_kind_runs_in_a_chain)
{
    start();
    uint64_t word = 0, five = 5, fifteen = 15, fetched = 0, swapped = 0, read_back = 0, untagged = 0, tagged = 0;
    struct fid_ep *ep = origin->ep;
    fi_addr_t peer = origin->peer;
    struct fi_rma_iov place = {0, 8, 1};
    struct fi_rma_ioc element = {0, 1, 1};
    struct fi_msg_atomic add = {&(struct fi_ioc){&five, 1}, NULL, 1, peer, &element, 1, FI_UINT64, FI_SUM}, swap = add;

    expose(target, &word, sizeof word, FI_REMOTE_READ | FI_REMOTE_WRITE, 1);
    swap.op = FI_CSWAP;
    finished = trigger; /* so each step starts the next */
    defer(1, FI_OP_WRITE, &(struct fi_op_rma){ep, {&(struct iovec){&five, 8}, NULL, 1, peer, &place, 1}});
    defer(2, FI_OP_ATOMIC, &(struct fi_op_atomic){ep, add});
    defer(3, FI_OP_FETCH_ATOMIC, &(struct fi_op_fetch_atomic){ep, add, {&(struct fi_ioc){&fetched, 1}, NULL, 1}});
    defer(4, FI_OP_COMPARE_ATOMIC,
          &(struct fi_op_compare_atomic){
              ep, swap, {&(struct fi_ioc){&swapped, 1}, NULL, 1}, {&(struct fi_ioc){&fifteen, 1}, NULL, 1}});
    defer(5, FI_OP_READ, &(struct fi_op_rma){ep, {&(struct iovec){&read_back, 8}, NULL, 1, peer, &place, 1}});
    defer(6, FI_OP_RECV, &(struct fi_op_msg){ep, {&(struct iovec){&untagged, 8}, NULL, 1, FI_ADDR_UNSPEC}});
    defer(7, FI_OP_TRECV, &(struct fi_op_tagged){ep, {&(struct iovec){&tagged, 8}, NULL, 1, FI_ADDR_UNSPEC, 3}});
    defer(8, FI_OP_TSEND, &(struct fi_op_tagged){ep, {&(struct iovec){&tagged, 8}, NULL, 1, peer, 4}});
    defer(9, FI_OP_SEND, &(struct fi_op_msg){ep, {&(struct iovec){"end", 4}, NULL, 1, peer}});

    POST(fi_inject(target->ep, &five, 8, target->peer));
    POST(fi_tinject(target->ep, &fifteen, 8, target->peer, 3));
    OK(fi_cntr_add(trigger, 1));
    expect_text("end");
    CHECK(fetched == 10 && swapped == 15 && read_back == 5 && untagged == 5);
    POST(fi_trecv(target->ep, &word, 8, NULL, FI_ADDR_UNSPEC, 4, 0, NULL));
    DONE(target, NULL);
    EQUAL(word, 15);
    OK(fi_cntr_wait(trigger, 10, FOREVER));
    QUIET(origin);
}

CASE(deferred_work_can_change_counters_and_be_withdrawn)
{
    start();
    struct fid *domain = &origin->domain->fid;
    struct fi_op_cntr ten = {finished, 10}, one = {finished, 1}, hundred = {finished, 100};

    defer(1, FI_OP_CNTR_SET, &ten);
    OK(fi_control(domain, FI_CANCEL_WORK, defer(2, FI_OP_CNTR_ADD, &hundred)));
    defer(2, FI_OP_CNTR_ADD, &one);
    defer(3, FI_OP_CNTR_ADD, &hundred);
    OK(fi_cntr_add(trigger, 1));
    OK(fi_cntr_adderr(trigger, 1));
    OK(fi_cntr_wait(finished, 11, FOREVER));

    OK(fi_control(domain, FI_FLUSH_WORK, NULL));
    defer(4, FI_OP_CNTR_ADD, &one);
    OK(fi_cntr_add(trigger, 10));
    OK(fi_cntr_wait(finished, 12, FOREVER));
    EQUAL(fi_cntr_read(finished), 12);
}
