"""Unmodified MPI libraries run on Selvedge, and its statistics show that it carried their traffic."""

import json
import os
from pathlib import Path

import pytest

from harness import LAUNCHERS
from harness.process import PATIENCE

HERE = Path(__file__).parent
launchers = pytest.mark.parametrize("launcher", LAUNCHERS.values(), ids=LAUNCHERS)
transports = pytest.mark.parametrize("transport", ["shm", "tcp"])


class Statistics:
    """What each process wrote about its workers when they closed."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {"SELVEDGE_STATS_DIR": folder}
        folder.mkdir()

    def workers(self):
        return [(file.name.split("-")[0], json.loads(file.read_text())) for file in self.folder.iterdir()]

    def paths(self):
        """For each process, the paths on which it sent."""
        found = {}
        for process, worker in self.workers():
            used = {name for name, path in worker["paths"].items() if path["frames_sent"] and name != "self"}
            found.setdefault(process, set()).update(used)
        return list(found.values())


@pytest.fixture
def statistics(tmp_path):
    return Statistics(tmp_path / "statistics")


@launchers
@transports
@pytest.mark.parametrize("program", ["messages", "windows"])
def test_programs_pass(sandbox, statistics, launcher, transport, program):
    env = statistics.env | {"SELVEDGE_TRANSPORTS": transport}
    assert "passed on 3 ranks" in launcher.run(sandbox, 3, launcher.compile(HERE / f"{program}.c"), env=env).stdout
    assert statistics.paths() == [{transport}] * 3


@launchers
def test_two_hosts_use_shm_within_and_tcp_between(sandbox, statistics, launcher):
    result = launcher.start_across(sandbox, 2, launcher.compile(HERE / "messages.c"), env=statistics.env).wait()
    assert "passed on 4 ranks" in result.stdout
    assert statistics.paths() == [{"shm", "tcp"}] * 4


@transports
@pytest.mark.parametrize("name", ["openmpi-fabric", "openmpi-ucp"])
def test_queues_of_two_carry_a_flood(sandbox, statistics, name, transport, soak, record_property):
    launcher, count = LAUNCHERS[name], 100_000 if soak else 1000
    env = statistics.env | {"SELVEDGE_TRANSPORTS": transport, "SELVEDGE_SEND_QUEUE": 2, "SELVEDGE_RING_SLOTS": 2}
    sandbox.shell("for way in r w; do echo 4096 8192 16384 > /proc/sys/net/ipv4/tcp_${way}mem; done")
    result = launcher.run(sandbox, 2, launcher.compile(HERE / "flood.c"), count, env=env, timeout=5 * PATIENCE)
    assert "passed on 2 ranks" in result.stdout
    if launcher.face == "fabric":  # UCP has no such answer: its sends wait in line
        refusals = sum(worker["busy"] for _, worker in statistics.workers())
        record_property("figures", f"{count} of each kind each way, {refusals} times -FI_EAGAIN")
        assert refusals > 0


@transports
def test_eight_mpich_ranks_share_two_cores(sandbox, statistics, transport):
    launcher, cores = LAUNCHERS["mpich"], ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    env = statistics.env | {"SELVEDGE_TRANSPORTS": transport}
    result = launcher.run(sandbox, 8, "taskset", "--cpu-list", cores, launcher.compile(HERE / "messages.c"), env=env)
    assert "passed on 8 ranks" in result.stdout
    assert statistics.paths() == [{transport}] * 8
