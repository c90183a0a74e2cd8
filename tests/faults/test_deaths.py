"""A peer leaves with work in flight. Each operation still has one outcome, and other peers go on."""

import itertools
import random
import time

import pytest

from .cast import ENDLESS, KIB, MANY, MIB, PEER_ERRORS, deliver, exercise, greet

WAYS = ["exit", "kill", "close"]
SIZES = [64 * KIB, 128 * KIB, MIB]
BURST = 12


def interrupt(sender, receiver, way, verb, **words):
    """Have `sender` leave amid a burst, and return how many operations had succeeded for it."""
    greet(sender, receiver)
    lost = receiver.watch(sender)
    sender.ask("polling", on=False)
    receiver.stop()  # so that the burst is cut wherever room ends
    sent = sender.start(verb, receiver, count=BURST, **words).report().ok
    sender.leave(way)
    receiver.resume()
    lost.lose_peer()
    sender.process.wait(check=way != "kill")
    return sent


@pytest.mark.parametrize("way", WAYS)
def test_a_sender_leaves_in_the_middle_of_a_message(cast, way):
    receiver, bystander = cast.actor(), cast.actor()
    verbs = [("send", "receive"), ("plain_send", "plain_receive")][: 2 if cast.face == "fabric" else 1]
    failures = 0
    for (send, receive), size, posted in itertools.product(verbs, SIZES, [True, False]):
        sender = cast.actor()
        receiving = posted and receiver.start(receive, size=size, count=BURST)
        sent = interrupt(sender, receiver, way, send, size=size)
        # A message that was only announced goes with its sender, though a later one may have come whole.
        report = (receiving or receiver.start(receive, size=size, count=BURST, gaps=BURST)).cancel()

        assert report.ok + report.failed + report.cancelled == BURST
        if way != "kill":
            assert report.ok >= sent, "a send that succeeded outlives its sender"
        if report.failed:
            assert report.error in PEER_ERRORS[cast.face]
            assert cast.face == "ucp" or report.source == receiver.peer(sender)
        failures += report.failed
        greet(bystander, receiver)
    assert failures or way != "kill", "no message was cut, so nothing was tested"


@pytest.mark.parametrize("way", WAYS)
def test_a_writer_leaves_in_the_middle_of_a_write(cast, way):
    """The actor checks the bytes of each write with data when it hears of it."""
    target, bystander = cast.actor(), cast.actor()
    for size in SIZES:
        region = target.register(BURST * size)
        verb = "write_data" if cast.face == "fabric" else "write"
        interrupt(cast.actor(), target, way, verb, size=size, stride=size, key=region["key"])
        assert target.ask("status")["notices"] <= BURST
        target.ask("unregister", region=region["region"])
        greet(bystander, target)
    target.process.wait()  # closing checks that nothing landed in the regions after their end


@pytest.mark.parametrize("way", WAYS)
def test_a_target_leaves_with_work_in_flight(cast, way, within):
    origin, target, bystander = cast.actor(counter=True), cast.actor(), cast.actor()
    source, sink, word = (target.register(size)["key"] for size in (MIB, MIB, 8))
    mixed = {"size": MIB, "mixed": True, "window": 8}
    target.start("receive", count=MANY, **mixed)
    jobs = [
        origin.start("send", target, count=ENDLESS, **mixed),
        origin.start("write", target, count=ENDLESS, key=sink, **mixed),
        origin.start("read", target, count=ENDLESS, key=source, **mixed),
        origin.start("fetch_add", target, count=ENDLESS, key=word),
    ]
    for job in jobs:
        job.reach(ok=20)
    unmatched, unheard = origin.start("receive", tag=5, count=3), origin.watch(target)

    with within(2):
        target.leave(way)
        reports = [job.lose_peer() for job in [*jobs, unheard]]
    assert reports[-1].failed == 1
    if cast.face == "fabric":
        counter = origin.ask("status")
        assert counter["errors"] == sum(report.failed for report in reports)
        assert counter["successes"] == sum(report.ok for report in reports)

    for verb, words in [("send", {}), ("send", {"size": MIB}), ("sync_send", {})]:
        later = origin.start(verb, target, count=4, **words).lose_peer()
        assert (later.ok, later.busy) == (0, 0)
    assert unmatched.cancel().cancelled == 3
    greet(origin, bystander)


@pytest.mark.parametrize("way", ["exit", "close"])
@pytest.mark.parametrize("verb", ["send", "inject"])
def test_first_messages_outlive_their_sender(cast, way, verb):
    receiver, sender = cast.actor(), cast.actor()
    receiver.ask("polling", on=False)
    sender.start(verb, receiver, count=500, size=100).succeed()
    sender.leave(way)
    sender.process.wait()
    receiver.start("receive", count=500, size=100).succeed()


def test_messages_that_arrived_outlive_a_killed_sender(cast):
    receiver, sender = cast.actor(), cast.actor()
    sender.start("send", receiver, count=100, size=4 * KIB).succeed()
    deliver(sender, receiver)
    lost = receiver.watch(sender)
    sender.kill()
    lost.lose_peer()
    receiver.start("receive", count=100, size=4 * KIB).succeed()


def test_a_burst_leaves_though_its_sender_never_calls_again(cast, within):
    receiver, sender = cast.actor(), cast.actor()
    sender.ask("polling", on=False)
    for _ in ("first contact", "linked"):
        receiving = receiver.start("receive", count=20)
        with within(0.1):
            assert sender.start("inject", receiver, count=20).report().posted == 20
            receiving.succeed()


def test_kills_at_random_moments(cast, soak, within, record_property):
    survivor, bystander = cast.actor(), cast.actor()
    keys = [survivor.register(MIB)["key"] for _ in range(2)]
    greet(survivor, bystander)
    deliver(bystander, survivor, size=MIB)  # a card's queues for copies are made at first use, and kept
    holdings, resident, operations = survivor.holdings(), [], 0
    moments = random.Random(1)

    for tag in range(100, 100 + (250 if soak else 12)):
        victim = cast.actor()
        mixed = {"size": 512 * KIB, "mixed": True, "window": 4, "tag": tag}
        receiving = survivor.start("receive", count=MANY, gaps=4, **mixed)
        victim.start("receive", count=MANY, **mixed)
        jobs = {}
        for one, other, (source, sink) in [
            (victim, survivor, keys),
            (survivor, victim, [victim.register(MIB)["key"] for _ in range(2)]),
        ]:
            verbs = moments.sample([("send", {}), ("read", {"key": source}), ("write", {"key": sink})], k=2)
            jobs[one] = [one.start(verb, other, count=ENDLESS, **mixed, **words) for verb, words in verbs]
        time.sleep(moments.uniform(0, 0.01))

        with within(2):
            victim.kill()
            operations += sum(job.lose_peer().posted for job in jobs[survivor])
        survivor.ask("status")  # takes the messages that are left
        operations += receiving.cancel().posted
        survivor.remove(victim)
        resident.append(survivor.resident())

    greet(survivor, bystander)
    survivor.return_to(holdings)
    growth = resident[-1] - max(resident[: len(resident) // 4])
    record_property("figures", f"{len(resident)} kills, {operations} operations, {growth // KIB} KiB of growth")
    assert not soak or growth < 8 * MIB


def test_valgrind_finds_no_fault_in_a_survivor(cast, soak):
    if not soak:
        pytest.skip("valgrind is slow, so only --soak runs it")
    checks = ["--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=definite", "--show-possibly-lost=no"]
    # It sees no write by a peer, and takes an unused argument of epoll_pwait for an undefined one.
    checks.append("--undef-value-errors=no")
    survivor, victim = cast.actor(under=["valgrind", "--quiet", "--fair-sched=yes", *checks]), cast.actor()
    exercise(survivor, victim, count=12)
    receiving = survivor.start("receive", size=MIB, count=BURST // 2)
    interrupt(victim, survivor, "kill", "send", size=MIB)
    receiving.cancel()
    survivor.process.wait()
