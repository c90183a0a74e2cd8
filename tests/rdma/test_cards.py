"""What the cards do by themselves: kept registrations, one-sided access, and several ports."""

import json
import os
import struct
import subprocess
import time
from pathlib import Path

import pytest

from faults.cast import KIB, MANY, MIB, deliver, exercise, greet
from harness import LAUNCHERS, OPENMPI, compile_c, compile_on_face, staged, wait_until
from harness.process import PATIENCE
from harness.sandbox import FORKS

from .networks import CHOICE, PATHS, REAL, only_on_the_card, rails, traffic

HERE = Path(__file__).parent
PORTS = sorted(path.name for path in Path("/sys/class/infiniband").glob("*")) if REAL else ["soft_ib", "soft_twin"]
IN_GUEST_WITH_TWO = Path("/sys/class/net/wire1").exists() and PORTS == ["rxe0", "rxe1"]
with_copies = pytest.mark.parametrize("path", [path for path in PATHS if path in ("rc", "mlx5", "efa")])
on_rc = pytest.mark.parametrize("path", [path for path in PATHS if path == "rc"])
on_cards = pytest.mark.parametrize("path", [path for path in PATHS if path != "udp"])
fabric_only = pytest.mark.parametrize("face", ["fabric"])
needs_a_device = pytest.mark.skipif(not REAL, reason="needs a real driver: see `make test-rdma`")


def sockets(actor):
    """How many TCP connections it has."""
    table = "".join((actor.proc / "net" / name).read_text() for name in ("tcp", "tcp6")).splitlines()
    connected = {f"socket:[{line.split()[9]}]" for line in table if line.split()[3] == "01"}
    return sum(os.path.realpath(file).rpartition("/")[2] in connected for file in (actor.proc / "fd").iterdir())


def rest(*actors):
    wait_until(lambda: not any(map(sockets, actors)), "idle links to close their sockets", 2 * actors[0].patience)


@with_copies
@pytest.mark.parametrize("size", [8, 20 * KIB, MIB])
def test_a_stopped_target_is_written_and_read_until_its_region_is_closed(cast, network, size):
    cast.env |= network.with_writes()
    initiator, target = cast.actor(), cast.actor()
    greet(initiator, target)
    source, sink = target.register(MIB), target.register(MIB)
    read, write = {"key": source["key"], "size": size}, {"key": sink["key"], "size": size}
    initiator.start("read", target, **read).succeed()
    initiator.start("write", target, tag=1, **write).succeed()

    target.stop()
    initiator.start("read", target, count=8, **read).succeed()
    initiator.start("write", target, tag=2, **write).succeed()
    target.resume()
    assert target.ask("check", region=sink["region"], size=size, tag=2)["holds"]

    target.ask("unregister", region=sink["region"])  # the actor checks at its end that nothing has touched it since
    assert initiator.start("write", target, tag=3, **write).finish().failed == 1
    if cast.face == "fabric":  # a UCP endpoint need not outlive an error
        greet(initiator, target)
        target.stop()
        initiator.start("read", target, **read).succeed()
        target.resume()
    target.ask("close")


@needs_a_device
@on_rc
@pytest.mark.parametrize("face", ["ucp"])
def test_warm_transfers_cost_no_more_than_with_ucx(sandbox, cast, soak):
    shim = compile_c(HERE / "counting.c", flags=["-shared", "-fPIC", "-Wl,--no-as-needed", "-libverbs"])
    ucx = {"LD_LIBRARY_PATH": OPENMPI / "lib", "LD_PRELOAD": shim, "UCX_TLS": "rc_verbs,ud_verbs"}
    ucx["UCX_IB_ROCE_REACHABILITY_MODE"] = "all"  # the sandbox lacks the port's interface, and so its routes
    libraries = {"Selvedge": {"SELVEDGE_VERBS_LIBRARY": shim}, "UCX": ucx | {"UCX_NET_DEVICES": f"{PORTS[0]}:1"}}
    costs, env = {}, cast.env | {"SELVEDGE_RDMA_DEVICE": PORTS[0]}
    for name, library in libraries.items():
        file = Path("/dev/shm") / name
        cast.env = env | library | {"COUNTS": file}
        one, other = cast.actor(), cast.actor()
        greet(one, other)
        key = other.register(MIB)["key"]

        def cost(verb, count, one=one, other=other, key=key, file=Path(f"/proc/{one.process.pid}/root{file}")):
            before = struct.unpack("3Q", file.read_bytes())
            words = {"size": MIB, "count": count, "window": 1}
            job = other.start("receive", **words) if verb == "send" else None
            one.start(verb, other, **words, **({} if job else {"key": key})).succeed()
            job and job.succeed()
            return [
                after - before for before, after in zip(before, struct.unpack("3Q", file.read_bytes()), strict=True)
            ]

        for verb in ("send", "read", "write"):
            count = 1000 if soak and (name, verb) == ("Selvedge", "send") else 50
            cost(verb, 4)
            # Each job has buffers of its own, so the cost of a short one is taken off.
            short, long = cost(verb, 4), cost(verb, 4 + count)
            costs[name, verb] = [(long - short) / count for short, long in zip(short, long, strict=True)]
            assert name != "Selvedge" or long[0] <= short[0], f"a warm {verb} registers memory"
    print("registrations, work requests and doorbells for each operation:", costs)
    for verb in ("send", "read", "write"):
        # In a short run, one frame of flow control or of setting up would show as a difference.
        pairs = zip(costs["Selvedge", verb], costs["UCX", verb], strict=True)
        assert all(round(ours, 1) <= round(theirs, 1) for ours, theirs in pairs), costs


@on_rc
@pytest.mark.parametrize("watched", [True, False])
def test_memory_that_changes_its_pages_never_delivers_stale_bytes(sandbox, network, face, watched, soak):
    """Only a real driver pins pages. The software card shows that nothing hangs or fails."""
    program = compile_on_face(face, HERE / "remapping.c", flags=["-D_GNU_SOURCE", "-pthread"])
    env = network.env | {"SELVEDGE_DIRECT_THRESHOLD": "32k", "SELVEDGE_STATS_DIR": sandbox.folder}
    deny = [] if watched else [compile_c(HERE.parent / "faults/deny.c"), "userfaultfd"]
    sandbox.run(*deny, program, 7, 2000 if soak else 120, env=env, timeout=40 * PATIENCE)
    assert any(paths["rc"]["bytes_direct"] for paths in traffic(sandbox.folder))


@on_rc
@fabric_only
@pytest.mark.skipif(bool(REAL) and not IN_GUEST_WITH_TWO, reason="needs `rdma-vm --devices 2`")
def test_two_ports_carry_one_message_and_outlive_the_loss_of_either(sandbox, cast):
    cast.configure(rdma_device=",".join(PORTS), log_level="warn")
    sender, receiver = cast.actor(), cast.actor()
    words = {"size": 4 * MIB, "count": MANY, "window": 2, "tag": 5}
    receiving, sending = receiver.start("receive", **words), sender.start("send", receiver, **words)

    def read_by(port):
        seen = json.loads(sandbox.run(staged("tool"), "inspect", "--json", receiver.process.inner_pid).stdout)
        return sum(rail["bytes_received"] for rail in rails(seen) if rail["interface"] == f"{port}:1")

    def both_carry():
        before = {port: read_by(port) for port in PORTS}
        for port in PORTS:
            wait_until(lambda port=port: read_by(port) > before[port] + 4 * MIB, f"{port} to carry", 4 * cast.patience)

    both_carry()
    for index, port in enumerate(PORTS if REAL else []):
        subprocess.run(["ip", "link", "set", f"roce{index}", "down"], check=True)
        try:
            receiving.reach(ok=receiving.report().ok + 4)
        finally:
            subprocess.run(["ip", "link", "set", f"roce{index}", "up"], check=True)
        both_carry()
        assert f"{port}:1 is active again" in receiver.process.stderr
    assert not sending.report().failed and not receiving.report().failed


@on_cards
def test_an_idle_link_holds_no_socket_and_still_works_closes_and_hears_of_a_death(cast):
    hub, worker, closing, dying = (cast.actor() for _ in range(4))
    for other in (worker, closing, dying):
        greet(hub, other)
    watch = hub.watch(dying)
    assert sockets(hub) > 0
    rest(hub, worker, closing, dying)

    exercise(hub, worker, count=4)
    assert sockets(worker) == 0
    words = {"count": 40, "size": 2 * KIB}
    closing.start("inject", hub, **words).succeed()
    closing.ask("close")
    hub.start("receive", **words).succeed()
    dying.kill()
    watch.lose_peer()
    assert "made again" not in hub.process.stderr


@on_cards
@fabric_only
def test_a_link_needs_its_socket_once_a_child_could_hold_its_queues_open(cast):
    cast.env |= FORKS
    parent, caller, called = cast.actor(), cast.actor(), cast.actor()
    greet(caller, parent)
    greet(parent, called)
    watches = [other.watch(parent) for other in (caller, called)]
    rest(parent, caller, called)
    parent.ask("fork", stays=True)
    wait_until(lambda: sockets(parent) == 2, "both links to have sockets again")
    exercise(parent, caller, count=4)
    parent.kill()
    for watch in watches:
        watch.lose_peer()


@on_cards
@fabric_only
@pytest.mark.skipif(not CHOICE, reason="runs with `make test-rdma` and `make test-card`")
def test_a_peer_that_stops_after_its_socket_has_gone_fails_nothing(cast):
    cast.configure(network_timeout="3s")
    sender, receiver = cast.actor(), cast.actor()
    greet(sender, receiver)
    rest(sender, receiver)
    receiver.stop()
    words = {"count": 200, "size": 9 * KIB}
    sending = sender.start("send", receiver, **words)
    time.sleep(5)
    receiver.resume()
    receiver.start("receive", **words).succeed()
    sending.succeed()


@on_cards
@pytest.mark.parametrize("name", ["openmpi-fabric", "openmpi-ucp"])
@pytest.mark.skipif(not CHOICE, reason="runs with `make test-rdma` and `make test-card`")
def test_an_mpi_job_goes_on_and_ends_quietly_after_long_pauses(sandbox, network, name):
    launcher = LAUNCHERS[name]
    result = launcher.run(sandbox, 3, launcher.compile(HERE / "pausing.c"), env=network.env, timeout=10 * PATIENCE)
    assert result.stdout.count("passed") == 3 and "selvedge" not in result.stderr


@only_on_the_card
@on_rc
@fabric_only
def test_quiet_peers_beyond_the_connections_go_by_datagrams_until_they_are_busy(sandbox, cast):
    cast.configure(transports="rc,ud")
    others = [cast.actor() for _ in range(4)]
    cast.configure(rdma_connections=2)
    hub = cast.actor()

    def paths():
        seen = json.loads(sandbox.run(staged("tool"), "inspect", "--json", hub.process.inner_pid).stdout)
        return [peer["path"] for worker in seen["workers"] for peer in worker["peers"]]

    for other in others:
        greet(hub, other)
    assert paths() == ["rc", "ud", "ud", "ud"]
    words = {"size": 64 * KIB, "count": MANY, "window": 4, "tag": 5}
    jobs = [job for busy in others[2:] for job in (busy.start("receive", **words), hub.start("send", busy, **words))]
    wait_until(lambda: paths() == ["ud", "ud", "rc", "rc"], "the busy peers to get the connections", cast.patience)
    for other in others:
        deliver(other, hub)
    assert not any(job.report().failed for job in jobs) and not hub.process.stderr
