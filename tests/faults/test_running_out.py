"""Queues, budgets, descriptors and memory run out. Work slows down or fails; it never hangs or loses its order."""

import pytest

from harness import wait_until

from .cast import KIB, MIB, deliver, greet
from .marks import fabric_only

WARNING = "new messages wait"
SMALL_SOCKETS = "for way in r w; do echo 4096 16384 65536 > /proc/sys/net/ipv4/tcp_${way}mem; done"


@fabric_only
@pytest.mark.parametrize("queue_size", [1, 2, 100])
def test_retrying_gets_through_in_both_directions(cast, queue_size, soak):
    cast.configure(send_queue=2, ring_slots=2)
    cast.sandbox.shell(SMALL_SOCKETS)
    first, second = cast.actor(queue_size=queue_size), cast.actor(queue_size=queue_size)
    words = {"count": 20_000 if soak else 400, "size": 128 * KIB, "mixed": True, "window": 200}
    jobs = []
    for one, other in [(first, second), (second, first)]:
        other.stop()
        jobs.append(one.start("send", other, **words))
        jobs[-1].reach(busy=1)
        other.resume()
    jobs += [actor.start("receive", **words) for actor in (first, second)]
    for job in jobs:
        job.succeed()


@pytest.mark.parametrize("rendezvous", ["inf", "16k"])
@pytest.mark.parametrize("fragment", [1000, "auto"])
def test_a_zero_copy_send_resumes_where_room_ended(cast, fragment, rendezvous, soak):
    cast.configure(zero_copy_threshold=1, inline_limit=64, fragment_size=fragment, ring_slots=8)
    cast.configure(rendezvous_threshold=rendezvous, direct_copy="off")
    cast.sandbox.shell(SMALL_SOCKETS)
    sender, receiver = cast.actor(), cast.actor()
    greet(sender, receiver)
    for tag in range(100 if soak else 3):  # each tag has other sizes, so room ends at another fragment
        words = {"tag": tag, "count": 48, "size": 256 * KIB, "mixed": True}
        receiving = receiver.start("receive", **words)
        receiver.stop()
        sending = sender.start("send", receiver, **words)
        sender.ask("status")
        receiver.resume()
        sending.succeed()
        receiving.succeed()


@pytest.mark.unsanitized("it measures resident memory")
def test_a_flood_is_held_to_the_budget_and_later_messages_pass(cast):
    sender, receiver = cast.actor(), cast.actor()
    greet(sender, receiver)
    before, size = receiver.resident(), 4 * KIB
    count = 128 * MIB // size
    flood = sender.start("send", receiver, size=size, count=count)
    flood.reach(posted=count)
    deliver(sender, receiver)

    assert 32 * MIB < receiver.resident() - before < 96 * MIB
    assert flood.report().ok * size <= 65 * MIB
    receiver.start("receive", size=size, count=count, window=64).succeed()
    flood.succeed()


def test_a_message_passes_a_quarter_of_a_million_unmatched_ones(cast):
    cast.configure(payload_budget="1MiB")
    sender, receiver = cast.actor(), cast.actor()
    flood = sender.start("send", receiver, count=250_000)
    flood.reach(posted=250_000)
    deliver(sender, receiver)
    receiver.start("receive", count=250_000, window=1024).succeed()
    flood.succeed()


def test_beyond_the_header_budget_messages_wait_and_the_log_says_so_once(cast):
    cast.configure(header_budget=1000, log_level="warn")
    sender, receiver = cast.actor(), cast.actor()
    flood = sender.start("send", receiver, count=20_000)
    wait_until(lambda: WARNING in receiver.process.stderr + sender.process.stderr, "the warning")
    assert flood.report().ok < 20_000
    deliver(receiver, sender, size=MIB)  # replies do not wait behind new messages
    receiver.start("receive", count=20_000, window=64).succeed()
    flood.succeed()
    assert all(actor.process.stderr.count(WARNING) <= 1 for actor in (sender, receiver))


def test_opening_without_descriptors_is_an_error(cast):
    actor, errors = cast.spawn(), []
    for spare in range(32):
        actor.ask("hoard", spare=spare)
        errors.append(actor.ask("open")["error"])
        actor.ask("close")
        actor.ask("unhoard")
    assert errors[0] and not errors[-1]
    actor.open()
    greet(actor, cast.actor())


@pytest.mark.parametrize("poor", ["sender", "receiver"])
def test_meeting_without_descriptors_is_an_error_in_the_end(cast, poor):
    cast.configure(network_timeout="500ms")
    starved, friend = cast.actor(), cast.actor()
    greet(starved, friend)
    outcomes = []
    for spare in (0, 1, 2, 32):
        other = cast.actor()
        sender, receiver = (starved, other) if poor == "sender" else (other, starved)
        starved.ask("hoard", spare=spare)
        receiving = receiver.start("receive", tag=spare)
        outcomes.append(sender.start("sync_send", receiver, tag=spare).finish().ok)
        receiving.cancel()
        greet(starved, friend)
        starved.ask("unhoard")
    assert (outcomes[0], outcomes[-1]) == (0, 1)


def test_a_message_that_cannot_be_kept_is_an_error(cast):
    """The messages are large, so that the first allocation to fail leaves room for small ones."""
    cast.configure(rendezvous_threshold="inf")
    sender, receiver = cast.actor(), cast.actor()
    deliver(sender, receiver, size=MIB, count=8, window=1)  # earns the sender credit for such messages
    unheard, lost = sender.watch(receiver), receiver.watch(sender)
    receiver.ask("memory", spare=5 * MIB // 2)
    flood = sender.start("send", receiver, size=MIB, count=60, window=1)
    unheard.lose_peer()
    receiver.ask("memory")
    assert lost.finish().error
    flood.finish()
    greet(receiver, cast.actor())
