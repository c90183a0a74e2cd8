"""Runs each case of the C programs here, on shared memory and on TCP."""

import shutil

import pytest

from .programs import PATHS, cases, run_case

LOCAL = ["discovery", "library", "declined"]
SENDING = ["addresses", "atomics", "bad_input", "connections", "contexts", "messages", "processes", "queues", "rma"]
SENDING += ["descriptors", "tagged", "threads", "triggers"]
# The cases that stage a fault, with what each line that they print must say. The others print nothing.
FAULTS = {
    "addresses.a_peer_must_know_the_auth_key": "different keys",
    "connections.connecting_to_nobody_fails": "nobody listens",
    "processes.an_inject_that_is_lost_gives_an_error_entry": "peer",
    "rma.an_injected_write_that_is_refused_gives_an_error_entry": "no region with this key",
}
VALGRIND = ["valgrind", "--quiet", "--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=definite"]
# It takes the unused last argument of epoll_pwait for an uninitialised value.
VALGRIND += ["--show-leak-kinds=definite", "--fair-sched=yes", "--undef-value-errors=no"]


@pytest.mark.parametrize("case", cases(*LOCAL))
def test_without_traffic(host, case):
    assert run_case(host, case).stderr == ""


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("case", cases(*SENDING))
def test_with_traffic(host, case, path):
    if "ipv6" in case and "::1" not in host.shell("ip address show lo"):
        pytest.skip("this kernel has no IPv6")
    lines = run_case(host, case, env={"SELVEDGE_TRANSPORTS": path}).stderr.splitlines()
    assert bool(lines) == (case in FAULTS), lines
    assert all(FAULTS[case] in line for line in lines), lines


@pytest.mark.parametrize(
    "case",
    [
        "messages.every_size_reaches_a_posted_receive",
        "messages.a_short_buffer_is_filled_and_the_rest_is_counted",
        "rma.every_size_is_written_and_read_back",
        "processes.ping_pong_with_full_addresses",
    ],
)
def test_without_direct_copy(host, case):
    run_case(host, case, env={"SELVEDGE_TRANSPORTS": "shm", "SELVEDGE_DIRECT_COPY": "off"})


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind is not installed")
@pytest.mark.parametrize(
    ("case", "path"),
    [
        ("library.a_copy_of_an_info_owns_its_members", "tcp"),
        ("library.settings_and_defined_variables_are_listed", "tcp"),
        ("tagged.every_form_of_call_carries_tag_and_data", "shm"),
        ("connections.a_shutdown_follows_the_last_message", "tcp"),
        ("triggers.deferred_work_of_every_kind_runs_in_a_chain", "tcp"),
    ],
)
@pytest.mark.unsanitized("valgrind cannot run beside a sanitizer")
def test_under_valgrind(host, case, path):
    run_case(host, case, env={"SELVEDGE_TRANSPORTS": path}, wrapper=VALGRIND)
