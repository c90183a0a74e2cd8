"""Closing, meeting and choosing a path, through the C interfaces and MPI."""

import resource

import pytest

from faults.cast import KIB, MIB, Cast, deliver, exercise, greet, plain_address
from harness import LAUNCHERS, OPENMPI, ROOT, staged, wait_until
from harness.process import PATIENCE
from harness.sandbox import merged

from .networks import CHOICE, PATHS, Network, only_on_the_card, software_card, traffic

HOST, PORT = "10.77.0.1", 5000
# Messages between the two thresholds leave in several fragments, each from the caller's buffer.
CRAMPED = {"SELVEDGE_RDMA_QUEUE_DEPTH": 2, "UCX_ZCOPY_THRESH": "4k", "UCX_RNDV_THRESH": "256k"}
fabric_only = pytest.mark.parametrize("face", ["fabric"])


# With several queue pairs, `ibv_srq_pingpong` sends more than its peer waits for, and fails if that has left.
@only_on_the_card
@pytest.mark.parametrize(
    "program", [["ibv_rc_pingpong", "--chk"], ["ibv_srq_pingpong", "--events", "--num-qp=1"], ["ibv_ud_pingpong"]]
)
def test_rdma_cores_own_programs_run_on_the_card(sandbox, program):
    command = [*program, "--ib-dev=soft_roce", "--gid-idx=5", "--size=1000", "--iters=200", f"--port={PORT}"]
    server = sandbox.spawn(*command, env=software_card(sandbox))
    wait_until(lambda: sandbox.shell(f"ss -Htln sport = {PORT}"), "the server to listen")
    assert "200 iters in" in sandbox.run(*command, "127.0.0.1", env=software_card(sandbox)).stdout
    server.wait()


def close(*actors):
    for actor in actors:
        actor.ask("close")


@fabric_only
def test_a_client_names_its_server_before_it_is_up_and_another_follows(cast):
    cast.configure(network_timeout="10min")
    words = {"count": 20, "size": 300 * KIB, "mixed": True}
    server = None
    for _ in range(2):
        client = cast.actor(node=HOST)
        sending = client.start("send", plain_address(HOST, PORT), **words)
        server = server or cast.actor(node=HOST, service=PORT)
        server.start("receive", **words).succeed()
        sending.succeed()
        close(client)


@pytest.mark.parametrize("linked", [False, True])
def test_sends_followed_at_once_by_a_close_arrive_under_loss(network, cast, linked):
    network.lose(30)
    cast.env |= network.env
    sender, receiver = cast.actor(), cast.actor()
    if linked:
        greet(sender, receiver)
    words = {"count": 40, "size": 2 * KIB}
    sender.start("inject", receiver, **words).succeed()
    close(sender)
    receiver.start("receive", **words).succeed()


@pytest.mark.parametrize("path", PATHS if CHOICE else ["rc", "mlx5", "efa"])
def test_queues_of_two_keep_the_order(cast):
    cast.configure(rdma_queue_depth=2, zero_copy_threshold="9k", rendezvous_threshold="64k", direct_threshold="256k")
    exercise(cast.actor(), cast.actor(), count=12)


@pytest.mark.parametrize("name", ["openmpi-fabric", "openmpi-ucp", "mpich"] if CHOICE else ["openmpi-fabric"])
@pytest.mark.unsanitized("it runs a program that is not built with the sanitizer")
def test_mpi_passes_under_loss(sandbox, network, name):
    network.lose(2)
    launcher, env = LAUNCHERS[name], network.env | {"SELVEDGE_STATS_DIR": sandbox.folder}
    result = launcher.run(sandbox, 2, launcher.compile(ROOT / "tests/mpi/messages.c"), env=env, timeout=10 * PATIENCE)
    assert "passed on 2 ranks" in result.stdout
    assert set().union(*traffic(sandbox.folder)) == {network.path}


@only_on_the_card
def test_udp_crosses_a_small_mtu_and_an_outage_of_it_is_an_error(sandbox):
    cast = Cast(sandbox, "fabric", "tcp")
    cast.env |= Network(sandbox, "udp").env
    near, far = cast.actor(), cast.actor(sandbox.remote)
    exercise(near, far, count=8)
    cast.configure(network_timeout="3s")
    Network(sandbox, "udp").lose(100, sandbox.remote)
    cast.actor().watch(far).lose_peer()


@only_on_the_card
@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        (["auto", "auto"], "efa"),
        (["auto", "soft_roce"], "rc"),
        (["soft_ib", "auto"], "rc"),
        (["soft_ib", "soft_roce"], "tcp"),
        (["auto", "none"], "tcp"),
    ],
)
def test_local_peers_use_shm_and_remote_ones_the_best_path(sandbox, devices, expected):
    cast = Cast(sandbox, "fabric", "tcp")
    # With TCP left to try, a stalled machine may fail a path's probe. So TCP is allowed only where it is expected.
    allowed = "all" if expected == "tcp" else "shm,rc,efa"
    cast.env |= software_card(sandbox)
    cast.configure(transports=allowed, stats_dir=sandbox.folder, rdma_device=devices[0])
    first, local = cast.actor(), cast.actor()
    cast.configure(rdma_device=devices[1])
    remote = cast.actor(sandbox.remote)
    for other in (local, remote):
        deliver(first, other, size=MIB, count=2)
    close(first)
    assert [set(paths) for paths in traffic(sandbox.folder)] == [{"shm", expected}]


@only_on_the_card
@pytest.mark.parametrize(("device", "direct"), [("soft_ib", True), ("soft_efa", True), ("soft_old_efa", False)])
def test_a_large_message_is_read_where_the_device_can(sandbox, device, direct):
    cast = Cast(sandbox, "fabric", "tcp")
    cast.env |= software_card(sandbox)
    cast.configure(transports="rc,efa", rdma_device=device, stats_dir=sandbox.folder)
    sender, receiver = cast.actor(), cast.actor()
    deliver(sender, receiver, size=3 * MIB)
    close(receiver)
    [[path]] = [paths.values() for paths in traffic(sandbox.folder)]
    assert path["bytes_direct"] == (3 * MIB if direct else 0)


@fabric_only
@pytest.mark.parametrize("path", [path for path in PATHS if path in ("rc", "mlx5", "efa")])
def test_the_targets_card_moves_a_large_write_and_a_large_read(sandbox, cast, network, path):
    cast.env |= network.with_writes()
    cast.configure(stats_dir=sandbox.folder / "target")
    (sandbox.folder / "target").mkdir()
    target = cast.actor()
    cast.configure(stats_dir=sandbox.folder)
    initiator = cast.actor()
    greet(initiator, target)  # a request that outruns the agreement on a path is answered with frames
    source, sink = target.register(3 * MIB), target.register(3 * MIB)
    initiator.start("read", target, key=source["key"], size=3 * MIB).succeed()
    initiator.start("write", target, key=sink["key"], size=3 * MIB, tag=79).succeed()
    assert target.ask("check", region=sink["region"], tag=79)["holds"]
    close(initiator, target)
    [ours], [theirs] = traffic(sandbox.folder), traffic(sandbox.folder / "target")
    assert ours[path]["bytes_sent"] + ours[path]["bytes_received"] < KIB
    assert theirs[path]["bytes_direct"] == 3 * MIB


@only_on_the_card
@pytest.mark.parametrize(("limit", "allowed"), [(64 * KIB, "rc,tcp"), (2 * MIB, "rc")])
def test_a_low_memlock_limit_is_named_and_survived(sandbox, limit, allowed):
    """The first limit stops the device from opening, and the second only large messages from being registered."""
    if 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] < limit:
        pytest.skip("RLIMIT_MEMLOCK is lower than this test sets it")
    cast = Cast(sandbox, "fabric", "tcp")
    cast.env |= Network(sandbox, "rc").env | {"SOFT_CARD_MEMLOCK": 1}
    cast.configure(transports=allowed, rdma_queue_depth=16, log_level="warn")
    sender, receiver = cast.actor(under=["prlimit", f"--memlock={limit}"]), cast.actor()
    deliver(sender, receiver, size=3 * MIB, count=2)
    assert "RLIMIT_MEMLOCK is too low" in sender.process.stderr


@pytest.mark.skipif(not CHOICE, reason="runs with `make test-rdma` and `make test-card`")
@pytest.mark.parametrize("way", [[], ["-A"]], ids=["tags", "active"])
@pytest.mark.parametrize("settings", [{}, CRAMPED], ids=["default", "cramped"])
def test_io_demo_checks_every_byte(sandbox, network, way, settings):
    env = merged(network.env, {"LD_PRELOAD": staged("ucp"), **settings})
    demo = [OPENMPI / "bin/io_demo", "-q", "-d", "1:1M", "-p", PORT, *way]
    sandbox.spawn(*demo, env=env)
    wait_until(lambda: sandbox.shell(f"ss -Htln sport = {PORT}"), "the server to listen")
    work = ["-i", 100, "-c", 1, "-o", "read,write", "-w", 4, "-t", 120, "127.0.0.1"]
    assert "status 'OK'" in sandbox.run(*demo, *work, env=env, timeout=10 * PATIENCE).stdout
