"""Every way to wait is free while nothing happens, and wakes when something does."""

import time

import pytest

from harness import wait_until

from .cast import MIB, greet

WAYS = pytest.mark.parametrize(
    "face, way",
    [("fabric", "call"), ("fabric", "descriptor"), ("fabric", "counter"), ("ucp", "call"), ("ucp", "descriptor")],
)


def await_rest(actor):
    """Wait for a quarter of a second in which none of its threads runs at all."""

    def rests():
        before = actor.cpu_ns()
        time.sleep(0.25)
        return actor.cpu_ns() == before

    wait_until(rests, "the actor to use no CPU")


def sleeper(cast, way):
    return cast.actor(sleeps=True, counter=way == "counter")


@WAYS
def test_a_sleeper_uses_no_cpu_until_a_message_comes(cast, way):
    receiver, sender = sleeper(cast, way), cast.actor()
    for size in (8, MIB):  # the first also makes the link
        receiving = receiver.start("receive", size=size)
        receiving.sleep(way)
        await_rest(receiver)
        sender.start("send", receiver, size=size).succeed()
        assert receiver.answer()["ok"] == 1


@WAYS
def test_a_death_wakes_a_sleeper(cast, way):
    waiter, victim = sleeper(cast, way), cast.actor()
    greet(waiter, victim)
    waiter.watch(victim).sleep(way)
    await_rest(waiter)
    victim.kill()
    assert waiter.answer()["failed"] == 1


@WAYS
def test_room_wakes_a_sleeping_sender(cast, way):
    cast.configure(rendezvous_threshold="inf")
    sender, receiver = sleeper(cast, way), cast.actor()
    greet(sender, receiver)
    receiving = receiver.start("receive", size=MIB, count=24)
    receiver.stop()
    sender.start("send", receiver, size=MIB, count=24).sleep(way)
    await_rest(sender)
    receiver.resume()
    assert sender.answer()["ok"] == 24
    receiving.succeed()


@WAYS
def test_no_wake_up_is_lost(cast, way, soak):
    first, second = sleeper(cast, way), sleeper(cast, way)
    count = 20_000 if soak else 500
    first.tell("rally", peer=first.peer(second), count=count, sleep=way, serves=True)
    second.tell("rally", peer=second.peer(first), count=count, sleep=way)
    assert first.answer()["received"] == second.answer()["received"] == count


def test_no_signal_from_another_thread_is_lost(cast, soak):
    count = 20_000 if soak else 500
    assert sleeper(cast, "call").ask("wakes", count=count)["wakes"] == count


@pytest.mark.parametrize("face, auto_progress", [("fabric", True), ("fabric", False), ("ucp", False)])
def test_a_target_that_never_calls_serves_rma_and_then_rests(cast, auto_progress):
    origin, target = cast.actor(), cast.actor(auto_progress=auto_progress)
    source, sink, word = (target.register(size) for size in (MIB, MIB, 8))
    target.ask("polling", on=False)
    origin.start("read", target, key=source["key"], size=MIB, mixed=True, count=50, window=2).succeed()
    origin.start("write", target, key=sink["key"], size=MIB, tag=1).succeed()
    origin.start("fetch_add", target, key=word["key"], count=100, window=1).succeed()
    await_rest(target)
    assert target.ask("check", region=sink["region"], tag=1)["holds"]
