"""An MPI job on two hosts outlives its network's faults, and ends by itself when a peer is really lost."""

import time
from pathlib import Path

import pytest

from harness import LAUNCHERS
from harness.faults import PORTS, outage, reset_at_random

pytestmark = pytest.mark.parametrize("name", ["openmpi-fabric", "openmpi-ucp", "mpich"])


def start(sandbox, name, **settings):
    launcher = LAUNCHERS[name]
    env = {f"SELVEDGE_{name.upper()}": value for name, value in {"port_range": PORTS, **settings}.items()}
    program = launcher.compile(Path(__file__).parent / "endure.c")
    job = launcher.start_across(sandbox, 1, program, sandbox.folder / "stop", env=env)
    job.expect("^running$")
    return job


def finish(sandbox, job):
    (sandbox.folder / "stop").touch()
    assert "passed on 2 ranks" in job.wait().stdout


def test_resets_at_random_moments(sandbox, name, soak):
    job = start(sandbox, name, lost_peer="exit")
    reset_at_random((sandbox, sandbox.remote), 200 if soak else 10)
    finish(sandbox, job)


def test_an_outage_of_two_minutes(sandbox, name, soak):
    if not soak:
        pytest.skip("it takes minutes, so only --soak runs it")
    job = start(sandbox, name, lost_peer="exit")
    with outage(sandbox.remote):
        time.sleep(120)
    finish(sandbox, job)
    assert "still trying" in job.stderr


def test_a_lasting_cut_ends_the_job_with_a_line(sandbox, name):
    job = start(sandbox, name, lost_peer="exit", network_timeout="2s")
    with outage(sandbox.remote):
        result = job.wait(check=False)
    assert result.returncode != 0
    lines = [(host, f"since peer {peer}:") for host, peer in [("localhost", "10.77.0.2"), ("remote", "10.77.0.1")]]
    assert any(f"selvedge[{host}:" in result.stderr and words in result.stderr for host, words in lines), result.stderr
