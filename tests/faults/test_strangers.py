"""Bytes from a socket or a peer are input to check. Bad ones harm only whoever sent them."""

import re
import sys

import pytest

from .cast import ENDLESS, HERE, KIB, MIB, PEER_ERRORS, deliver, greet, plain_address
from .marks import fabric_only, network_only, shm_only

HOST, PORT, RELAY_PORT = "10.77.0.1", 5000, 5001
KEY = "a-secret-of-the-test"
VERSION_BYTE = 8  # of a hello


def stranger(cast, *words):
    return cast.sandbox.spawn(sys.executable, "-S", HERE / "stranger.py", *words)


def door(cast, actor):
    """The socket on which the only actor so far meets its peers."""
    if cast.transport == "shm":
        ((kind, name),) = re.findall(
            r" 00010000 (\d+) 01 +\d+ @(selvedge/\d+/\d+)$", (actor.proc / "net/unix").read_text(), re.M
        )
        return f"{int(kind)}@{name}"
    tables = "".join(table.read_text() for table in actor.proc.glob("net/tcp*"))
    return int(re.findall(r":(\w{4}) 0+:0000 0A", tables)[0], 16)


def test_junk_is_turned_away(cast):
    server = cast.actor()
    target, friend = door(cast, server), cast.actor()
    greet(server, friend)
    holdings, anything = server.holdings(), server.start("receive")
    stranger(cast, "junk", target).wait()
    server.return_to(holdings)
    assert anything.cancel().cancelled == 1
    greet(server, friend)
    greet(server, cast.actor())


def test_silent_strangers_are_bounded_in_number(cast):
    """They outnumber the server's descriptors, and still a newcomer gets in."""
    server = cast.actor(under=["prlimit", "--nofile=1024"])
    crowd = cast.sandbox.spawn(
        "prlimit", "--nofile=2048", sys.executable, "-S", HERE / "stranger.py", "silence", door(cast, server), 1200
    )
    crowd.expect("^holding$")
    greet(cast.actor(), server)
    assert server.holdings()[0] < 1000


@fabric_only
def test_silent_strangers_are_bounded_in_time(cast):
    server = cast.actor()
    stranger(cast, "silence", door(cast, server), 5).wait()


@network_only
@fabric_only
def test_another_version_is_a_clear_error(cast):
    cast.configure(log_level="warn", network_timeout="10s")
    server, client = cast.actor(node=HOST, service=PORT), cast.actor(node=HOST)
    stranger(cast, "relay", PORT, RELAY_PORT, VERSION_BYTE).expect("^listening$")
    assert client.watch(plain_address(HOST, RELAY_PORT)).finish().failed == 1
    assert "version" in server.process.stderr + client.process.stderr
    greet(client, server)


def keyed(cast, how, key, **options):
    if how == "setting":
        cast.configure(key=key)
    elif key:
        options["auth_key"] = key
    return cast.actor(node=HOST, **options)


@fabric_only
@pytest.mark.parametrize("how", ["setting", "auth_key"])
def test_only_holders_of_the_key_get_in(cast, how):
    server = keyed(cast, how, KEY)
    intrusion = server.start("receive", tag=1)
    for wrong in ("", KEY[:-1], KEY + "!"):
        outsider = keyed(cast, how, wrong)
        assert outsider.start("sync_send", server, tag=1).finish().ok == 0
        leak = outsider.start("receive", tag=1)
        assert server.start("sync_send", outsider, tag=1).finish().ok == 0
        assert leak.cancel().cancelled == 1
    greet(keyed(cast, how, KEY), server)
    assert intrusion.cancel().cancelled == 1


@fabric_only
@pytest.mark.parametrize("transport", ["tcp"])
def test_the_key_never_crosses_the_wire_and_a_replay_is_refused(cast):
    server, client = keyed(cast, "setting", KEY, service=PORT), keyed(cast, "setting", KEY)
    relay = stranger(cast, "relay", PORT, RELAY_PORT)
    relay.expect("^listening$")
    receiving = server.start("receive", tag=1)
    client.start("sync_send", plain_address(HOST, RELAY_PORT), tag=1).succeed()
    receiving.succeed()
    client.kill()
    relay.wait()
    for record in ("caller.bytes", "callee.bytes"):
        heard = (cast.sandbox.folder / record).read_bytes()
        assert heard and KEY[:8].encode() not in heard

    again = server.start("receive", tag=1)
    stranger(cast, "replay", PORT).wait()
    greet(keyed(cast, "setting", KEY), server)
    assert again.cancel().cancelled == 1


@pytest.mark.parametrize("size", [8, MIB])
def test_wrong_keys_bounds_and_rights_fail_and_change_nothing(cast, size):
    origin, target = cast.actor(), cast.actor()
    closed, plain = target.register(size), target.register(size)
    read_only, write_only = target.register(size, writable=False), target.register(size, readable=False)
    target.ask("unregister", region=closed["region"])

    offences = [("write", read_only, 0), ("fetch_add", read_only, 0), ("read", write_only, 0)]
    for verb in ("write", "read", "fetch_add"):
        offences += [(verb, closed, 0), (verb, plain, size), (verb, plain, (1 << 64) - 8)]
    offences += [("write", plain, 1), ("read", plain, 1)]
    for verb, region, offset in offences:
        words = {"size": 8 if verb == "fetch_add" else size, "key": region["key"], "offset": offset, "tag": 1}
        report = origin.start(verb, target, **words).finish()
        assert report.error and report.error not in PEER_ERRORS[cast.face], (verb, region, offset, report)

    for region in (plain, read_only, write_only):
        assert target.ask("check", region=region["region"])["holds"]
    origin.start("read", target, size=size, key=plain["key"]).succeed()


@pytest.mark.parametrize("verb, size", [("write", 100), ("write", 4 * MIB), ("read", 4 * MIB), ("fetch_add", 8)])
def test_a_region_is_closed_while_in_use(cast, verb, size, soak):
    """The target seals the memory as soon as closing returns, so a late access would end it."""
    origin, target = cast.actor(), cast.actor()
    for _ in range(20 if soak else 2):
        region = target.register(size)
        using = origin.start(verb, target, size=size, key=region["key"], count=ENDLESS, window=3)
        using.reach(ok=2)
        target.ask("unregister", region=region["region"])
        assert using.finish().error not in {0, *PEER_ERRORS[cast.face]}
    greet(origin, target)
    target.process.wait()


@shm_only
def test_a_corrupted_ring_costs_only_that_peer(cast, soak):
    survivor, bystander = cast.actor(), cast.actor()
    for seed in range(300 if soak else 10):
        vandal = cast.actor()
        for sender, receiver in [(survivor, vandal), (vandal, survivor)]:
            deliver(sender, receiver, size=32 * KIB, mixed=True, count=1 + seed % 7)
        lost = survivor.watch(vandal)
        assert vandal.ask("scribble", seed=seed)["mappings"]
        more = survivor.start("send", vandal, size=32 * KIB, mixed=True, count=300, window=8)
        greet(survivor, bystander)
        vandal.kill()
        lost.finish()
        more.finish()
    deliver(survivor, bystander, size=MIB, mixed=True, count=100, window=4)
