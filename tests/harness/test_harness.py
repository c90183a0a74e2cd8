"""The harness keeps its own promises."""

import signal
from pathlib import Path

import pytest

from harness import Sandbox


def test_nothing_outlives_a_sandbox(sandbox, tmp_path):
    (tmp_path / "inner").mkdir()
    with Sandbox(tmp_path / "inner") as inner:
        running, stopped = inner.spawn("sleep", 600), inner.remote.spawn("sleep", 600)
        pids = [running.pid, stopped.pid]
        stopped.signal(signal.SIGSTOP)
    assert not [pid for pid in pids if Path(f"/proc/{pid}").exists()]


def test_hosts_have_their_own_addresses(sandbox):
    third = sandbox.add_host()
    sandbox.join(sandbox.remote, third, "eth1", "10.78.0")
    for host, address in [(sandbox, "10.77.0.1"), (sandbox.remote, "10.77.0.2"), (third, "10.78.0.2")]:
        assert host.address == address
        assert f" {address}/24 " in host.shell("ip -4 address")
    assert "10.77.0.1" not in third.shell("ip -4 address")


def test_a_hang_or_a_failure_shows_the_output(sandbox):
    with pytest.raises(AssertionError, match="still running"):
        sandbox.run("sleep", 600, timeout=0.1)
    with pytest.raises(AssertionError, match=r"ended with 3\n--- stdout\nwhy"):
        sandbox.run("sh", "-c", "echo why; exit 3")
