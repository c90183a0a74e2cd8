"""`selvedge test`, on one host and between two."""

import json
import signal
import sys
import time
from xml.etree import ElementTree

import pytest

from harness import wait_until

from .support import PATIENT, await_remark, descendants, document, has_ended

BRIEF = ["--only", "default/tagged", "--max-size", "4k", *PATIENT]
TCP = {"SELVEDGE_TRANSPORTS": "tcp"}


def test_every_case_passes_on_shm(sandbox, tool):
    names = sandbox.run(tool, "test", "--exit-early", "--list").stdout.split()
    report = document(sandbox.run(tool, "test", "--exit-early", *PATIENT, "--json", "--junit", "out.xml", timeout=300))
    assert (report["path"], report["passed"], report["failed"]) == ("shm", len(names), 0)
    cases = ElementTree.parse(sandbox.folder / "out.xml").findall("testsuite/testcase")
    assert [f"{case.get('classname')}/{case.get('name')}" for case in cases] == names


def test_every_case_passes_between_hosts_with_a_late_server(sandbox, tool, soak):
    client = sandbox.remote.spawn(tool, "test", "--connect", sandbox.address, "--exit-early", *PATIENT, "--json")
    await_remark(client, "waiting up to")
    time.sleep(5 if soak else 0)
    server = sandbox.spawn(tool, "test", "--listen", "--json")
    report = document(client.wait(300))
    assert (report["path"], report["failed"]) == ("tcp", 0)
    assert document(server.wait())["clients"][0]["passed"] == report["passed"] > 100


def test_clients_that_die_or_stall_affect_no_other(sandbox, tool, soak):
    count, killed = (100, 10) if soak else (8, 2)
    server = sandbox.spawn(tool, "test", "--listen", "--clients", count + 1, "--json")
    connect = [tool, "test", "--connect", sandbox.address]

    def caught_midway():
        """A client whose output nobody reads. It cannot finish, since its first line fills the pipe."""
        script = "import fcntl, os, sys; r, w = os.pipe(); size = fcntl.fcntl(w, fcntl.F_SETPIPE_SZ, 4096)\n"
        script += (
            "os.write(w, bytes(size)); os.set_inheritable(r, True); os.dup2(w, 1); os.execv(sys.argv[1], sys.argv[1:])"
        )
        client = sandbox.remote.spawn(sys.executable, "-c", script, *connect, *PATIENT)
        wait_until(
            lambda: client.inner_pid and sandbox.remote.run(tool, "inspect", client.inner_pid, check=False).stdout
        )
        return client

    stalled = caught_midway()
    stalled.signal(signal.SIGSTOP)
    victims = [caught_midway() for _ in range(killed)]
    healthy = [sandbox.remote.spawn(*connect, *BRIEF, "--json") for _ in range(count - killed)]
    for victim in victims:
        victim.signal(signal.SIGKILL)
    assert [document(client.wait(300))["passed"] for client in healthy] == [1] * len(healthy)

    stalled.signal(signal.SIGKILL)
    summary = document(server.wait())
    assert (summary["passed"], summary["failed"], summary["lost"]) == (count - killed, 0, killed + 1)


@pytest.mark.parametrize(
    ("on_server", "on_client", "complaint"),
    [
        (["test", "--exit-early"], ["test"], "--exit-early is on on the server and off on the client"),
        (["test", "--max-size", "1k"], ["test", "--max-size", "2k"], "1KiB on the server and 2KiB on the client"),
        (["perf"], ["test"], "the server runs `perf` and the client runs `test`"),
    ],
)
def test_a_mismatch_is_reported_on_both_sides(sandbox, tool, on_server, on_client, complaint):
    server = sandbox.spawn(tool, *on_server, "--listen", "127.0.0.1:7000")
    client = sandbox.spawn(tool, *on_client, "--connect", "localhost:7000")
    for side in (client, server):
        result = side.wait(check=False)
        assert (result.returncode, complaint in result.stderr) == (2, True), result


def test_another_version_is_named_and_a_stranger_ignored(sandbox, tool):
    server = sandbox.spawn(tool, "test", "--listen", "7000")
    await_remark(server, "listening on port 7000")
    hello = json.dumps({"Ok": {"version": "99.0.0", "command": "test", "plan": {}}})
    say = "import socket, sys; s = socket.create_connection(('127.0.0.1', 7000)).makefile('rw')\n"
    say += "print(sys.argv[1], file=s, flush=True); print(s.readline())"
    sandbox.run(sys.executable, "-c", say, "GET / HTTP/1.0")
    assert "the client is version 99.0.0" in sandbox.run(sys.executable, "-c", say, hello).stdout
    result = server.wait(check=False)
    assert (result.returncode, "the client is version 99.0.0" in result.stderr) == (2, True), result


def test_a_case_that_runs_out_of_time_fails_and_the_next_runs(sandbox, tool):
    hurried = ["--only", "default/send,default/read", "--timeout", "1ns", "--junit", "out.xml"]
    result = sandbox.run(tool, "test", *hurried, "--json", check=False)
    assert (result.returncode, document(result)["failed"]) == (1, 2)
    failures = ElementTree.parse(sandbox.folder / "out.xml").findall("testsuite/testcase/failure")
    assert ["timed out" in failure.get("message") for failure in failures] == [True, True]


@pytest.mark.parametrize(
    "words", [["test", "--only", "default/tagged", "--max-size", "1000"], ["perf", "--sizes", "1000", "--no-pin"]]
)
def test_one_wrong_byte_is_noticed(sandbox, tool, words):
    # This clears one byte in the middle of every 1000-byte message.
    damage = "meta l4proto tcp ip length > 1000 @th,2000,8 set 0"
    sandbox.shell(f"nft 'table ip damage {{ chain out {{ type filter hook output priority 0; {damage}; }}; }}'")
    result = sandbox.run(tool, *words, env=TCP, check=False)
    assert (result.returncode, "wrong data: byte" in result.stdout + result.stderr) == (1, True), result


def test_two_sides_without_a_common_path_both_say_so(sandbox, tool):
    server = sandbox.spawn(tool, "test", "--listen", env={"SELVEDGE_TRANSPORTS": "shm"})
    client = sandbox.remote.spawn(tool, "test", "--connect", sandbox.address, env=TCP)
    for side in (client, server):
        result = side.wait(check=False)
        assert result.returncode and "no link to the server's endpoint" in result.stderr, result


def test_ctrl_c_ends_the_tool_and_its_helper(sandbox, tool):
    running = sandbox.spawn(tool, "perf", "--time", "10min", "--no-pin")
    running.expect("^path")
    (helper,) = descendants(running.pid)
    running.signal(signal.SIGINT)
    result = running.wait(check=False)
    assert (result.returncode, result.stderr.endswith("selvedge: interrupted\n")) == (130, True)
    wait_until(lambda: has_ended(helper), "the helper to end")


@pytest.mark.parametrize(
    ("words", "env", "status", "complaint"),
    [
        (["test", "--only", "nothing"], {}, 2, "no case matches"),
        (["test", "--junit", "missing/out.xml"], {}, 2, "cannot write missing/out.xml"),
        (["test", "--max-size", "lots"], {}, 2, "expected a size"),
        (["test", "--connect", "127.0.0.1:7000", "--wait", "10ms"], {}, 3, "no server at 127.0.0.1:7000"),
        (["test", "--memory", "cuda", "--devices", "99"], {}, 2, "--memory cuda d2d: "),
        (["test"], {"SELVEDGE_TRANSPORTS": "pigeon"}, 2, "SELVEDGE_TRANSPORTS"),
        (["perf", "--cpus", "1023,1023"], {}, 2, "may not run on processor 1023"),
        (["stress", "--clients", "0"], {}, 2, "--clients"),
        (["inspect", "1"], {}, 3, "process 1"),
    ],
)
def test_bad_input_is_named(sandbox, tool, words, env, status, complaint):
    result = sandbox.run(tool, *words, env=env, check=False)
    assert (result.returncode, complaint in result.stderr) == (status, True), result
