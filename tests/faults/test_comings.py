"""Peers come, go, come back, stop and fall silent."""

import time

import pytest

from harness.paths import SANITIZER

from .cast import ENDLESS, KIB, MIB, SILENCE, deliver, greet, plain_address
from .marks import fabric_only, network_only

HOST, PORT = "10.77.0.1", 5000


@fabric_only
@pytest.mark.parametrize("way", ["kill", "close"])
def test_a_server_restarts_on_its_port(cast, way):
    client = cast.actor(node=HOST)
    for _ in range(3):
        server = cast.actor(node=HOST, service=PORT)
        greet(client, server)
        in_flight = client.start("sync_send", server, tag=1, size=MIB)
        server.leave(way)
        in_flight.lose_peer()
        server.process.wait(check=way != "kill")

    server = cast.actor(node=HOST, service=PORT)
    replayed = server.start("receive", tag=1, size=MIB)
    greet(client, server)
    assert replayed.cancel().cancelled == 1


@fabric_only
def test_a_client_restarts_on_its_port(cast):
    server = cast.actor(node=HOST)
    for _ in range(3):
        client = cast.actor(node=HOST, service=PORT)
        greet(client, server)
        lost = server.watch(client)
        client.kill()
        lost.lose_peer()


def test_a_full_address_never_reaches_a_successor_on_its_port(cast):
    client = cast.actor()
    cast.configure(port_range=f"{PORT}-{PORT}")
    first = cast.actor()
    first.kill()
    second = cast.actor()
    misdelivered = second.start("receive", tag=1)
    client.start("sync_send", first, tag=1).lose_peer()
    greet(client, second)
    assert misdelivered.cancel().cancelled == 1


@fabric_only
def test_a_client_sends_before_its_server_listens(cast):
    cast.configure(network_timeout="10min")
    client = cast.actor(node=HOST)
    words = {"count": 50, "size": 256 * KIB, "mixed": True}
    sending = client.start("send", plain_address(HOST, PORT), **words)
    time.sleep(0.2)  # long enough, as a rule, to be refused a few times
    cast.actor(node=HOST, service=PORT).start("receive", **words).succeed()
    sending.succeed()


@fabric_only
def test_a_server_that_never_listens_is_an_error(cast):
    cast.configure(network_timeout="500ms")
    assert cast.actor(node=HOST).watch(plain_address(HOST, PORT)).lose_peer().failed == 1


def test_both_sides_connect_at_once(cast, soak):
    pair = [cast.spawn(), cast.spawn()]
    words = {"count": 30, "size": 128 * KIB, "mixed": True}
    for attempt in range(300 if soak else 12):
        for actor in pair:
            actor.open(**({"node": HOST} if attempt % 2 else {}))
        receiving = [actor.start("receive", **words) for actor in pair]
        peers = [pair[0].peer(pair[1]), pair[1].peer(pair[0])]
        # In turn: as nearly together as we can, and with one hello waiting when its reader says its own.
        held = attempt % 4 >= 2
        if held:
            pair[1].stop()
        for actor, peer in zip(pair, peers, strict=True):
            actor.tell("start", verb="send", peer=peer, **words)
        sending = [pair[0].started()]
        if held:
            pair[1].resume()
        for job in [*sending, pair[1].started(), *receiving]:
            job.succeed()
        for actor in pair:
            actor.ask("close")


def test_peers_come_and_go_without_a_trace(cast, soak, record_property):
    # Left to itself, glibc raises this and then keeps megabytes of freed blocks, which would count as growth.
    cast.env["MALLOC_MMAP_THRESHOLD_"] = 128 * KIB
    server, visitors = cast.actor(), cast.actor()
    greet(server, visitors)
    # A device's ring of receive buffers is of a fixed size, but becomes resident only as packets pass through it.
    deliver(visitors, server, count=600, size=4 * KIB, window=4)
    holdings = server.holdings()

    def host(count):
        receiving = server.start("receive", count=count, window=1)
        visitors.ask("visit", address=server.address, count=count)
        receiving.succeed()
        server.return_to(holdings)
        return server.resident(), visitors.resident(), visitors.holdings()

    waves, count = (20, 500) if soak else (3, 50)
    before, *_, after = [host(count) for _ in range(1 + waves)]
    record_property("figures", f"{waves * count} peers, {(after[0] - before[0]) // KIB} KiB of growth")
    if not SANITIZER:  # which holds on to freed memory, and looks for leaks itself
        assert after[0] - before[0] < MIB
        assert after[1] - before[1] < 4 * MIB
    visitors.return_to(before[2])


def test_a_stopped_peer_is_not_dead_and_stalls_nobody(cast):
    cast.configure(network_timeout="2s")
    sender, linked, unlinked, bystander = (cast.actor() for _ in range(4))
    greet(sender, linked)
    words = {"count": 600, "size": 32 * KIB}  # more than rings, pools and socket buffers hold
    jobs = []
    for sleeper in (linked, unlinked):
        jobs.append(sleeper.start("receive", window=16, **words))
        sleeper.stop()
        jobs.append(sender.start("send", sleeper, window=200, **words))
    deliver(sender, bystander, size=MIB, mixed=True, count=100, window=4)
    time.sleep(5)
    for sleeper in (linked, unlinked):
        sleeper.resume()
    for job in jobs:
        job.succeed()


@network_only
@pytest.mark.parametrize("traffic", ["idle", "busy"])
@pytest.mark.parametrize("cut", ["both ways", "one way"])
def test_a_silent_network_is_a_death(cast, traffic, cut, within):
    cast.configure(network_timeout="2s")
    near, far, bystander = cast.actor(), cast.actor(cast.sandbox.remote), cast.actor()
    jobs = [near.watch(far), far.watch(near)]
    greet(near, far)
    if traffic == "busy":
        jobs.append(near.start("write", far, key=far.register(MIB)["key"], size=MIB, count=ENDLESS, window=4))
        jobs[-1].reach(ok=4)
    cast.sandbox.remote.shell(SILENCE)
    if cut == "both ways":
        cast.sandbox.shell(f"{SILENCE.replace('policy drop', 'policy accept')}; nft add rule inet cut in iif eth0 drop")
    # The side that still hears retransmissions counts its silence from the last of them.
    with within(2 + (1.5 if cut == "both ways" else 6)):
        for job in jobs:
            job.lose_peer()
    greet(near, bystander)
