"""A link outlives its rails: it goes on through resets and outages, and when its rail is parked."""

import os
import time

import pytest

from harness import wait_until
from harness.faults import PORTS, outage, reset_at_random, resetting, unplugged
from harness.networks import several_links

from .cast import KIB, MANY, MIB, deliver, exercise, greet
from .marks import fabric_only, network_only


@pytest.fixture
def hosts(cast):
    cast.configure(port_range=PORTS)
    return cast.sandbox, cast.sandbox.remote


def start_traffic(first, second):
    """Checked messages and reads of all sizes, both ways and without end."""
    jobs = []
    for one, other in [(first, second), (second, first)]:
        mixed = {"size": 4 * MIB, "mixed": True, "count": MANY, "window": 4, "tag": 78}
        jobs += [other.start("receive", None, **mixed), one.start("send", other, **mixed)]
        jobs += [one.start("read", other, key=other.register(4 * MIB)["key"], **mixed)]
        jobs += [one.start("fetch_add", other, key=other.register(8)["key"], count=MANY, window=4)]
    return jobs


def go_on(jobs):
    for job in jobs:
        report = job.reach(ok=job.report().ok + 20)
        assert not report.error, report


@network_only
def test_resets_at_random_moments_lose_and_repeat_nothing(cast, hosts, soak):
    pair = [cast.actor(host) for host in hosts]
    jobs = start_traffic(*pair)
    reset_at_random(hosts, 200 if soak else 10)
    go_on(jobs)
    assert "was made again" in pair[0].process.stderr + pair[1].process.stderr


@network_only
def test_a_first_contact_outlasts_resets(cast, hosts):
    sender, receiver = map(cast.actor, hosts)
    receiving = receiver.start("receive", count=3)
    with resetting(hosts[1]):
        sending = sender.start("send", receiver, count=3)
        time.sleep(0.3)
    sending.succeed()
    receiving.succeed()


@network_only
def test_an_outage_outlasts_the_rail_but_not_the_link(cast, hosts):
    cast.configure(network_timeout="9s")
    pair = [cast.actor(host) for host in hosts]
    jobs = start_traffic(*pair)
    go_on(jobs)
    with outage(hosts[1]):
        time.sleep(4.5)
    go_on(jobs)


@network_only
def test_a_rail_moves_to_an_interface_that_works(cast, hosts):
    cast.configure(network_timeout="6s")
    cast.sandbox.join(*hosts, "eth1", "10.78.0")
    jobs = start_traffic(*map(cast.actor, hosts))
    go_on(jobs)
    hosts[1].shell("ip link set eth0 down")
    go_on(jobs)


@network_only
def test_a_reset_while_the_peer_is_stopped_fails_nothing(cast, hosts):
    cast.configure(network_timeout="1s")
    sender, receiver = map(cast.actor, hosts)
    greet(sender, receiver)
    receiving = receiver.start("receive", count=8, size=MIB)
    receiver.stop()
    with resetting(hosts[1]):
        sending = sender.start("send", receiver, count=8, size=MIB)
        time.sleep(0.2)
    time.sleep(2.5)
    receiver.resume()
    sending.succeed()
    receiving.succeed()


@network_only
def test_a_lost_peer_is_named_and_tried_afresh(cast, hosts):
    cast.configure(network_timeout="2s")
    first, second = map(cast.actor, hosts)
    greet(first, second)
    with outage(hosts[1]):
        first.watch(second).lose_peer()
        assert hosts[1].address in first.process.stderr
        assert first.start("send", second).finish().error
        time.sleep(1.2)
    deliver(first, second, tag=5)


@network_only
def test_a_lost_peer_can_end_the_process(cast, hosts):
    cast.configure(network_timeout="2s", lost_peer="exit")
    first, second = map(cast.actor, hosts)
    greet(first, second)
    with outage(hosts[1]):
        wait_until(lambda: not first.process.running, "an exit")
    result = first.process.wait(check=False)
    assert result.returncode == 69 and f"since peer {hosts[1].address}:" in result.stderr


def test_a_peer_that_closes_is_not_lost(cast):
    cast.configure(lost_peer="exit")
    first, second = cast.actor(), cast.actor()
    greet(first, second)
    second.leave("close")
    second.process.wait()
    time.sleep(1.5)
    assert first.process.running and not first.process.stderr


LIMIT, CROWD = 64, 32


@pytest.fixture
def hub(cast):
    """An actor with more peers than its share of descriptors."""
    return cast.actor(under=["prlimit", f"--nofile={LIMIT}"])


@pytest.fixture
def crowd(cast):
    actors = [cast.actor() for _ in range(CROWD)]
    for actor in actors:
        actor.ask("polling", on=False)
    return actors


def test_rails_are_parked_so_that_the_program_keeps_half_its_descriptors(hub, crowd):
    standard = 3
    early = hub.start("sync_send", crowd[0], tag=9, size=MIB)
    for _ in range(2):
        receiving = [hub.start("receive", tag=100 + at, size=300 * KIB) for at in range(CROWD)]
        sending = [other.start("send", hub, tag=100 + at, size=300 * KIB) for at, other in enumerate(crowd)]
        for other, *jobs in zip(crowd, receiving, sending, strict=True):
            deliver(hub, other)
            assert len(os.listdir(hub.proc / "fd")) - standard <= LIMIT // 2
            for job in jobs:
                job.succeed()
    crowd[0].start("receive", tag=9, size=MIB).succeed()
    early.succeed()
    crowd[1].ask("polling", on=True)
    exercise(hub, crowd[1])
    hub.leave("close")
    assert not hub.process.wait().stderr + "".join(other.process.stderr for other in crowd)


def test_the_death_of_a_parked_peer_is_noticed(hub, crowd):
    watching = [hub.watch(other) for other in crowd]
    for other in crowd:
        deliver(hub, other)
    for other in crowd:
        other.kill()
    for job in watching:
        job.lose_peer()


@network_only
@fabric_only
def test_the_death_of_a_parked_peer_is_noticed_though_one_of_its_networks_is_silent(cast, sandbox, hub):
    several_links(sandbox, ["1gbit"] * 2)
    with unplugged(sandbox.remote, "eth1"):
        crowd = [cast.actor(sandbox.remote) for _ in range(CROWD)]
        for other in crowd:
            deliver(hub, other)
            other.ask("polling", on=False)
        for other in crowd:
            other.kill()
        for job in [hub.watch(other) for other in crowd]:
            job.lose_peer()


@network_only
@fabric_only
def test_a_death_that_resets_is_noticed_and_found_again_though_one_network_is_silent(cast, sandbox):
    several_links(sandbox, ["1gbit"] * 2)
    with unplugged(sandbox.remote, "eth1"):
        survivor, victim = cast.actor(), cast.actor(sandbox.remote)
        deliver(survivor, victim)
        victim.stop()
        watching = survivor.watch(victim)
        time.sleep(0.5)  # so that it dies with bytes unread
        victim.kill()
        watching.lose_peer()
        time.sleep(1.5)  # so that the next send tries afresh
        survivor.watch(victim).lose_peer()


@network_only
@pytest.mark.parametrize("way", ["close", "exit"])
def test_the_last_message_leaves_by_the_network_that_works(cast, sandbox, way):
    several_links(sandbox, ["1gbit"] * 2)
    cast.configure(close_timeout="8s")  # before the silence of 10 s ends the rail
    sender, receiver = cast.actor(), cast.actor(sandbox.remote)
    greet(sender, receiver)
    receiving = receiver.start("receive")
    with unplugged(sandbox.remote, "eth0" if "10.77.0.2" in sandbox.shell("ss -Htn state established") else "eth1"):
        sender.start("send", receiver).succeed()
        sender.leave(way)
        assert "without waiting" not in sender.process.wait().stderr
        receiving.succeed()


@network_only
def test_exit_names_a_peer_that_it_could_not_reach(cast, hosts):
    cast.configure(close_timeout="200ms")
    sender, receiver = cast.actor(hosts[0]), cast.actor(hosts[1])
    greet(sender, receiver)
    with outage(hosts[1]):
        sender.start("send", receiver).succeed()
        sender.leave("exit")
        assert "closing without waiting longer for 10.77.0.2" in sender.process.wait().stderr


@network_only
@pytest.mark.parametrize("face", ["ucp"])
def test_an_outage_does_not_count_as_a_receive_that_was_never_posted(cast, hosts):
    cast.configure(close_timeout="1s")
    cast.env["FLUSHING_CLOSE"] = 1
    sender, receiver = cast.actor(hosts[0]), cast.actor(hosts[1])
    greet(sender, receiver)
    sending = sender.start("send", receiver, size=4 * MIB)
    sender.tell("remove", peer=sender.peer(receiver))
    time.sleep(0.1)
    with outage(hosts[0]), outage(hosts[1]):
        receiving = receiver.start("receive", size=4 * MIB)
        time.sleep(1.5)
    sender.answer()
    sending.succeed()
    receiving.succeed()
