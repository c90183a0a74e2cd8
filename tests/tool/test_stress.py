"""`selvedge stress`: it passes on a sound fabric, and notices one that is not."""

import json
import os
import signal
from pathlib import Path

from .support import descendants, document

SMALL = ["--clients", "2", "--window", "8", "--max-size", "300k"]
PATIENT = ["--stall", "60s"]


def seconds(output):
    whole_lines = output.stdout.split("\n")[:-1]
    return [second for second in map(json.loads, whole_lines) if "second" in second]


def kills(output):
    return [victim for second in seconds(output) for victim in second["killed"]]


def run_until_killed(host, command, count):
    """Interrupts a run once it has reported `count` kills and some traffic."""
    running = host.spawn(*command, *SMALL, *PATIENT, "--duration", "10min", "--kill-every", "150ms", "--json")
    while len(kills(running)) < count or sum(second["requests_per_second"] for second in seconds(running)) < 100:
        running.expect('"second"')
    running.signal(signal.SIGINT)
    result = running.wait(check=False)
    assert result.returncode == 130, result
    assert document(result)["total"]["reads"] > 0
    return kills(result)[:count]


def test_a_seed_makes_the_same_kills_on_one_host_and_between_two(sandbox, tool):
    here = run_until_killed(sandbox, [tool, "stress", "--seed", "5"], 5)
    server = sandbox.remote.spawn(tool, "stress", "--listen")
    assert run_until_killed(sandbox, [tool, "stress", "--seed", "5", "--connect", sandbox.remote.address], 5) == here
    server.wait()
    assert {victim.split()[0] for victim in here} == {"client", "server"}


def test_a_run_ends_by_itself(sandbox, tool, soak):
    duration = ["--duration", "10min" if soak else "200ms"]
    assert "\npassed: " in sandbox.run(tool, "stress", *SMALL, *PATIENT, *duration, timeout=900).stdout


def meddle(sandbox, tool, number, stall):
    """Signals a server behind the tool's back."""
    running = sandbox.spawn(tool, "stress", *SMALL, "--duration", "10min", "--no-kills", "--stall", stall)
    running.expect("requests/s")
    servers = [pid for pid in descendants(running.pid) if b"stress-server" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    os.kill(servers[0], number)
    return running.wait(120, check=False)


def test_a_death_that_it_did_not_cause_fails_the_run(sandbox, tool):
    result = meddle(sandbox, tool, signal.SIGKILL, "60s")
    assert (result.returncode, "server" in result.stderr, "--seed" in result.stderr) == (1, True, True), result


def test_a_stall_fails_the_run(sandbox, tool):
    result = meddle(sandbox, tool, signal.SIGSTOP, "15s")
    assert (result.returncode, "stalled" in result.stderr) == (1, True), result
