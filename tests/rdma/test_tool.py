"""The tool's own suites, on each path."""

import json

import pytest

from gpu.drivers import on_fakes
from harness import staged
from harness.process import PATIENCE

from .networks import CHOICE, REAL, Network, fake_devices, only_on_fakes, traffic

SLOW = 20 * PATIENCE
# The quick part leaves out only sizes that take no other way through the library.
SUITE = ["test", "--exit-early", "--json", "--timeout", "5min", "--max-size", "4MiB" if CHOICE == "fake" else "300KiB"]
SOME = [] if CHOICE else ["--only", "default/,tight/"]
# A path, a device, a kind of memory, and whether the device registers that as a dma-buf.
CARDS = [
    ("efa", "fake_efa", "cuda", True),
    ("efa", "fake_old_efa", "cuda", False),
    ("rc", "fake_ib", "rocm", True),
    ("rc", "fake_ib", "ze", True),
    ("rc", "fake_roce", "cuda", False),
]


def passed(result, path):
    report = json.loads(result.stdout)
    assert (report["path"], report["failed"]) == (path, 0)
    assert "TCP takes over" not in result.stderr
    return report["passed"]


def test_the_suite_passes_under_loss(sandbox, network):
    network.lose(5)
    assert passed(sandbox.run(staged("tool"), *SUITE, *SOME, env=network.env, timeout=SLOW), network.path) > 40


def test_a_server_takes_two_clients_in_turn(sandbox, network):
    server = sandbox.spawn(staged("tool"), "test", "--listen", "7000", "--clients", 2, env=network.env)
    for _ in range(2):
        client = [*SUITE, "--only", "default/tagged,exit-early", "--connect", "127.0.0.1:7000"]
        assert passed(sandbox.run(staged("tool"), *client, env=network.env, timeout=SLOW), network.path) > 1
    server.wait()


@pytest.mark.skipif(not CHOICE, reason="runs with `make test-rdma` and `make test-rdma-fake`")
def test_stress_never_stalls(sandbox, network):
    network.lose(2)
    duration, kill_every = ("40s", "10s") if REAL else ("8s", "2s")
    options = ["--duration", duration, "--kill-every", kill_every, "--stall", "60s", "--clients", 2, "--window", 8]
    result = sandbox.run(staged("tool"), "stress", "--json", *options, env=network.env, timeout=SLOW)
    assert json.loads(result.stdout.splitlines()[-1])["total"]["reads"] > 0


@only_on_fakes
@pytest.mark.parametrize(("path", "device", "kind", "dma_buf"), CARDS if CHOICE else CARDS[:1])
def test_a_card_carries_device_memory(sandbox, path, device, kind, dma_buf):
    env = on_fakes(kind) | Network(sandbox, path).env
    env |= {"SELVEDGE_RDMA_DEVICE": device, "SELVEDGE_STATS_DIR": sandbox.folder}
    options = ["--memory", kind, "--way", "d2d", *([] if CHOICE else ["--only", "default/"])]
    assert passed(sandbox.run(staged("tool"), *SUITE, *options, env=env, timeout=SLOW), path) > 20
    assert any(paths[path]["bytes_direct"] for paths in traffic(sandbox.folder) if paths) == dma_buf


@only_on_fakes
def test_info_lists_ports_and_why_one_is_unusable(sandbox):
    listed = sandbox.run(staged("tool"), "info", env=fake_devices(sandbox)).stdout
    for text in ["RoCE v2, GID 5 192.0.2.1", "EFA without RDMA read", "the port is not active"]:
        assert text in listed
