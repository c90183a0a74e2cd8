"""Faults and limits on one host: the cases of cases/local.c, and others under a file-size limit."""

import os
import platform
from pathlib import Path

import pytest

from harness import compile_c

HERE = Path(__file__).parent
YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
DIRECT = {"SELVEDGE_DIRECT_THRESHOLD": "128k", "SELVEDGE_ALLOW_PTRACE": "on"}
TCP = {"SELVEDGE_TRANSPORTS": "tcp"}

needs_direct_copy = pytest.mark.skipif(
    YAMA.exists() and int(YAMA.read_text()) > (2 if os.geteuid() == 0 else 1), reason="Yama forbids direct copies"
)


@pytest.fixture
def run(sandbox):
    program = compile_c(*sorted((HERE / "cases").glob("*.c")), libs=["ucp"], name="cases")

    def run(case, *wrapper, **settings):
        result = sandbox.run(*wrapper, program, env={"CASE": case, "SELVEDGE_LOG_LEVEL": "warn", **settings})
        return result.stdout + result.stderr

    return run


def meddling(what):
    return {"LD_PRELOAD": compile_c(HERE / "meddle.c", flags=["-shared", "-fPIC"]), "MEDDLE": what, **DIRECT}


def test_allocations_cost_no_descriptor_each(run):
    assert run("thousands_of_allocations_are_mapped_and_leave_nothing") == ""


@pytest.mark.parametrize("limit", [0, 1 << 20])
@pytest.mark.parametrize(
    "case",
    [
        "thousands_of_allocations_are_mapped_and_leave_nothing",
        "puts_and_gets_of_every_size",
        "memory_is_allocated_at_a_fixed_address",
    ],
)
def test_shared_memory_works_under_a_file_size_limit(run, case, limit):
    # Output goes to a file, to which the limit must not apply.
    wrapper = ["unshare", "--ipc", "bash", "-o", "pipefail", "-ec"]
    script = f'prlimit --fsize={limit} "$0" 2>&1 | cat; tail -n +2 /proc/sysvipc/shm'
    output = run(case, *wrapper, script, SELVEDGE_TRANSPORTS="shm")
    assert [line for line in output.splitlines() if "ucp_mem_advise" not in line] == []


def test_output_beyond_a_file_size_limit_kills_nobody(run):
    assert (
        run("long_messages_arrive_whole", "prlimit", "--fsize=0", SELVEDGE_LOG_LEVEL="debug", SELVEDGE_STATS="on") == ""
    )


def test_signals_do_not_prolong_the_wait_for_a_stopped_owner(run):
    assert "is not mapped" in run("unpacking_gives_up_on_a_stopped_owner_under_a_timer")


def test_a_forked_child_meets_no_held_lock(run):
    run("a_child_closes_inherited_memory_whatever_other_threads_were_doing")


def test_a_wrong_pid_gives_streams_and_one_line_in_each_process(run):
    lines = run("long_messages_arrive_whole", **meddling("pid")).splitlines()
    assert len(lines) == 2 and all("no direct copy" in line for line in lines)


@needs_direct_copy
def test_a_receive_ends_without_its_stopped_sender_which_writes_nothing_later(run):
    assert run("a_sender_that_stops_in_a_direct_copy_holds_up_nothing", **meddling("stop")) == ""


@pytest.mark.parametrize(
    "path", [pytest.param(DIRECT, id="direct", marks=needs_direct_copy), pytest.param(TCP, id="tcp")]
)
@pytest.mark.parametrize(("case", "cause"), [("a_send_from", "sending from"), ("a_receive_into", "receiving into")])
def test_a_bad_buffer_is_named(run, case, cause, path):
    assert f"{cause} a bad buffer" in run(f"{case}_a_bad_buffer_fails", **path)


def test_a_forced_close_to_a_stopped_peer_leaves_the_process_idle(run):
    run("a_socket_that_cannot_drain_lets_the_process_sleep", **TCP)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it steps through instructions as x86-64 does")
def test_a_put_stores_each_byte_once(run):
    run("a_put_stores_no_byte_twice_and_a_word_at_once")
