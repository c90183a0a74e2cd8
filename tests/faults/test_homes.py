"""The library is a good guest in containers, under forks and signals, and for an ordinary user."""

import itertools
import os
from pathlib import Path

import pytest

from harness import compile_c, staged, wait_until
from harness.sandbox import FORKS

from .cast import HERE, KIB, MIB, deliver, exercise, greet
from .marks import shm_only

NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if os.geteuid() == 0 else []


def denying(calls):
    return [compile_c(HERE / "deny.c"), calls]


@shm_only
@pytest.mark.parametrize("sides", [1, 2])
@pytest.mark.parametrize("calls", ["process_vm_readv", "process_vm_writev", "process_vm_readv,process_vm_writev"])
def test_direct_copy_is_denied(cast, calls, sides):
    exercise(cast.actor(under=denying(calls)), cast.actor(under=denying(calls) if sides == 2 else []))


def test_membarrier_and_pidfds_are_denied(cast):
    first, second = (cast.actor(under=denying("membarrier,pidfd_open,pidfd_getfd")) for _ in range(2))
    exercise(first, second)
    second.ask("polling", on=False)  # so that the service thread must take over
    first.start("read", second, key=second.register(MIB)["key"], size=MIB).succeed()
    lost = first.watch(second)
    second.kill()
    lost.lose_peer()


@pytest.mark.unsanitized("a sanitizer handles signals")
def test_a_tiny_dev_shm_is_enough_and_nothing_is_left(cast):
    cast.sandbox.shell("mount -t tmpfs -o size=1m shm /dev/shm")
    first, second = cast.actor(), cast.actor()
    exercise(first, second)
    caught = int(first.status_field("SigCgt"), 16)
    first.kill()
    assert caught & ((1 << 31) - 1) == 0, "the library handles a signal"  # those above are the C library's
    assert first.process.stderr == ""
    assert all(line.endswith("the peer died") for line in second.process.wait().stderr.splitlines())
    assert cast.sandbox.shell("ls -A /dev/shm . | grep -v : | xargs").split() == ["logs"]


@pytest.mark.parametrize("apart", [1, 2])
def test_separate_pid_namespaces(cast, apart):
    """With two, both actors have the same id, so a direct copy by id would reach the wrong process."""
    alone = ["unshare", "--pid", "--kill-child"]
    first, second = cast.actor(under=alone), cast.actor(under=alone if apart == 2 else [])
    exercise(first, second)
    lost = second.watch(first)
    first.kill()
    lost.lose_peer()


def test_a_child_disturbs_nothing_and_may_open_its_own_endpoint(cast):
    cast.env |= FORKS
    parent, other = cast.actor(), cast.actor()
    words = {"count": 300, "size": 256 * KIB, "mixed": True, "window": 8}
    greet(parent, other)
    for _ in range(3):
        jobs = [other.start("receive", tag=9)]
        for one, two in [(parent, other), (other, parent)]:
            jobs += [two.start("receive", **words), one.start("send", two, **words)]
        assert parent.ask("fork", peer=parent.peer(other), address=other.address, tag=9)["status"] == 0
        for job in jobs:
            job.succeed()


def test_a_child_does_not_keep_its_dead_parent_alive(cast, within):
    parent, other, newcomer = cast.actor(), cast.actor(), cast.actor()
    greet(parent, other)
    parent.ask("fork", stays=True)
    lost = other.watch(parent)
    with within(2):
        parent.kill()
        lost.lose_peer()
        newcomer.watch(parent).lose_peer()


def test_a_child_holds_none_of_its_parents_sockets(cast):
    parent, other = cast.actor(), cast.actor()
    greet(parent, other)
    parent.ask("fork", stays=True)
    [child] = (parent.proc / "task" / parent.proc.name / "children").read_text().split()

    def sockets():
        return [file for file in Path(f"/proc/{child}/fd").iterdir() if "socket:" in os.path.realpath(file)]

    wait_until(lambda: not sockets(), "the child to close them")


def test_signals_interrupt_every_call(cast):
    pair = [cast.spawn(), cast.spawn()]
    for actor in pair:
        actor.ask("signals")
        actor.open(sleeps=True)
    exercise(*pair)
    for actor, other in (pair, pair[::-1]):
        actor.tell("rally", peer=actor.peer(other), count=100, serves=actor is pair[0], sleep="call")
    assert [actor.answer()["received"] for actor in pair] == [100, 100]
    for actor in pair:
        assert actor.ask("status")["signals"] > 0
    for actor in pair:
        actor.process.wait()


@pytest.mark.parametrize("direct_copy", ["on", "off"])
def test_a_message_of_4_gib_and_a_byte(cast, soak, direct_copy):
    if not soak or (direct_copy == "off" and cast.transport != "shm"):
        pytest.skip("needs 9 GiB, so only --soak runs it; only shm has direct copy")
    cast.configure(direct_copy=direct_copy)
    deliver(cast.actor(), cast.actor(), size=(4 << 30) + 1)


def crowd(cast, count):
    """Actors of an ordinary user with 1024 descriptors each, run from copies that this user can read."""
    cast.sandbox.shell(f"install -m 755 {cast.program} {staged(cast.face)} /dev/shm")
    cast.program = Path("/dev/shm") / cast.program.name
    cast.env["LD_LIBRARY_PATH"] = "/dev/shm"
    actors = [cast.spawn(under=["prlimit", "--nofile=1024", *NOBODY]) for _ in range(count)]
    for actor in actors:
        actor.open()
        actor.ask("polling", on=False)
    return actors


def exchange(pairs):
    """Only the actor that is being awaited polls. The others' service threads do their part."""
    words = {"count": 4, "size": 256 * KIB, "mixed": True}
    jobs = [sender.start("send", receiver, tag=tag, **words) for tag, (sender, receiver) in enumerate(pairs)]
    jobs += [receiver.start("receive", tag=tag, **words) for tag, (_, receiver) in enumerate(pairs)]
    for job in jobs:
        job.succeed()


@pytest.mark.unsanitized("another user cannot write the reports")
def test_many_processes_exchange_with_one(cast, soak):
    hub, *others = crowd(cast, 1 + (300 if soak else 16))
    hub.stop()  # so that all their hellos wait at once
    first_words = [other.start("inject", hub, tag=10_000 + tag) for tag, other in enumerate(others)]
    hub.resume()
    for tag, job in enumerate(first_words):
        job.succeed()
        hub.start("receive", tag=10_000 + tag).succeed()
    exchange([pair for other in others for pair in [(other, hub), (hub, other)]])


@pytest.mark.unsanitized("another user cannot write the reports")
def test_all_exchange_with_all(cast, soak):
    exchange(list(itertools.permutations(crowd(cast, 64 if soak else 6), 2)))
