"""The tool's own suites, on each path."""

import json
import re
from pathlib import Path

import pytest

from faults.cast import Cast, exercise
from gpu.drivers import on_fakes
from harness import compile_c, staged
from harness.process import PATIENCE

from .networks import CHOICE, REAL, Network, only_on_the_card, software_card, traffic

SLOW = 20 * PATIENCE
# The quick part leaves out only sizes that take no other way through the library.
SUITE = ["test", "--exit-early", "--json", "--timeout", "5min", "--max-size", "4MiB" if CHOICE == "card" else "300KiB"]
SOME = [] if CHOICE else ["--only", "default/,tight/"]
# A path, a device, a kind of memory, and whether the device registers that as a dma-buf.
CARDS = [
    ("efa", "soft_efa", "cuda", True),
    ("efa", "soft_old_efa", "cuda", False),
    ("rc", "soft_ib", "rocm", True),
    ("rc", "soft_ib", "ze", True),
    ("rc", "soft_roce", "cuda", False),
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


@pytest.mark.skipif(not CHOICE, reason="runs with `make test-rdma` and `make test-card`")
def test_stress_never_stalls(sandbox, network):
    network.lose(2)
    duration, kill_every = ("40s", "10s") if REAL else ("8s", "2s")
    options = ["--duration", duration, "--kill-every", kill_every, "--stall", "60s", "--clients", 2, "--window", 8]
    result = sandbox.run(staged("tool"), "stress", "--json", *options, env=network.env, timeout=SLOW)
    assert json.loads(result.stdout.splitlines()[-1])["total"]["reads"] > 0


@only_on_the_card
@pytest.mark.parametrize(("path", "device", "kind", "dma_buf"), CARDS if CHOICE else CARDS[:1])
def test_a_card_carries_device_memory(sandbox, path, device, kind, dma_buf):
    env = on_fakes(kind) | Network(sandbox, path).env
    env |= {"SELVEDGE_RDMA_DEVICE": device, "SELVEDGE_STATS_DIR": sandbox.folder}
    options = ["--memory", kind, "--way", "d2d", *([] if CHOICE else ["--only", "default/"])]
    assert passed(sandbox.run(staged("tool"), *SUITE, *options, env=env, timeout=SLOW), path) > 20
    assert any(paths[path]["bytes_direct"] for paths in traffic(sandbox.folder) if paths) == dma_buf


@only_on_the_card
def test_a_card_without_dma_buf_reaches_device_memory_by_its_pointer(sandbox):
    env = on_fakes("cuda") | Network(sandbox, "rc").env
    env |= {"SELVEDGE_RDMA_DEVICE": "soft_roce", "SELVEDGE_STATS_DIR": sandbox.folder, "SOFT_CARD_PEERMEM": 1}
    options = ["--memory", "cuda", "--way", "d2d", "--only", "default/tagged"]
    assert passed(sandbox.run(staged("tool"), *SUITE, *options, env=env, timeout=SLOW), "rc") > 0
    assert any(paths["rc"]["bytes_direct"] for paths in traffic(sandbox.folder) if paths)


def test_qualifying_checks_and_times_every_path_and_port(sandbox):
    env = {} if REAL else software_card(sandbox) | {"SELVEDGE_RDMA_DEVICE": "soft_ib,soft_twin"}
    env["SELVEDGE_TRANSPORTS"] = ",".join(["shm", "tcp", *(REAL or ["rc"])])
    server = sandbox.spawn(staged("tool"), "test", "--listen", "7000", env=env)
    options = ["--qualify", "--only", "default/tagged", "--max-size", "8", "--timeout", "5min"]
    sandbox.run(staged("tool"), "test", "--connect", "127.0.0.1:7000", *options, env=env, timeout=SLOW)
    server.wait()
    report = json.loads((sandbox.folder / "selvedge-report.json").read_text())
    trials = {trial["name"]: trial for trial in report["trials"]}
    expected = REAL or ["rc", "rc from soft_ib:1 to soft_ib:1", "rc from soft_twin:1 to soft_twin:1"]
    assert trials.keys() >= {"tcp", *expected} and "shm" not in trials
    for name, trial in trials.items():
        assert (
            trial["passed"] and not trial["failed"] and {row["path"] for row in trial["timings"]} == {name.split()[0]}
        )
    assert report["server"]["info"]["rdma_devices"] and report["client"]["kernel"]


@only_on_the_card
def test_qualifying_reports_a_path_that_fails_and_goes_on(sandbox):
    env = software_card(sandbox) | {"SELVEDGE_TRANSPORTS": "rc,udp"}
    server = sandbox.spawn(staged("tool"), "test", "--listen", "7000", env=env | {"SELVEDGE_RDMA_DEVICE": "soft_ib"})
    options = ["--connect", "127.0.0.1:7000", "--qualify", "--only", "default/tagged", "--max-size", "8"]
    client = sandbox.run(staged("tool"), "test", *options, env=env | {"SELVEDGE_RDMA_DEVICE": "soft_roce"}, check=False)
    assert (client.returncode, server.wait(check=False).returncode) == (1, 1)
    trials = {it["name"]: it for it in json.loads((sandbox.folder / "selvedge-report.json").read_text())["trials"]}
    assert "InfiniBand" in trials["rc"]["error"] and trials["udp"]["timings"] and not trials["udp"]["error"]


@only_on_the_card
def test_fi_info_describes_the_card(sandbox):
    program = compile_c(Path(__file__).parent / "nic.c", libs=["fabric"])
    env = software_card(sandbox) | {"SELVEDGE_RDMA_DEVICE": "soft_ib,soft_roce"}
    sandbox.shell("mount -t tmpfs bus /sys/bus")
    assert not sandbox.run(program, env=env).stdout, "an address that is not on the bus makes MPICH crash"
    sandbox.shell("mkdir -p /sys/bus/pci/devices/0000:12:00.0")
    assert sandbox.run(program, env=env).stdout == "soft_ib InfiniBand 0000:12:00.0 400000000000 4096\n"
    assert sandbox.run(program, env=env | {"SELVEDGE_TRANSPORTS": "shm,tcp"}).stdout == "none\n"


@only_on_the_card
def test_info_lists_ports_and_why_one_is_unusable(sandbox):
    listed = sandbox.run(staged("tool"), "info", env=software_card(sandbox)).stdout
    for text in ["RoCE v2, GID 5 192.0.2.1", "EFA without RDMA read", "the port is not active"]:
        assert text in listed


@only_on_the_card
def test_pinned_pages_are_kept_from_children_on_a_kernel_that_would_share_them(sandbox):
    env = software_card(sandbox) | {"SELVEDGE_TRANSPORTS": "rc", "SELVEDGE_RDMA_DEVICE": "soft_ib"}
    cast = Cast(sandbox, "fabric", "tcp")
    cast.env |= env
    old, other = cast.actor(under=["setarch", "--uname-2.6"]), cast.actor()
    exercise(old, other, count=4)
    not_copied = [re.findall(r"^VmFlags:.* dc\b", (it.proc / "smaps").read_text(), re.M) for it in (old, other)]
    assert len(not_copied[0]) > len(not_copied[1])
