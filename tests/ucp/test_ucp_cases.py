"""Runs the C cases in cases/, each of which checks one feature of libucp.so.0."""

import re
from pathlib import Path

import pytest

from harness import LAUNCHERS, OPENMPI, ROOT, compile_c
from harness.sandbox import FORKS

HERE = Path(__file__).parent
SOURCES = sorted((HERE / "cases").glob("*.c"))
PATHS = {"shm": "shm,tcp", "tcp": "tcp"}


# A peer that dies before the handshake is over has never been heard of.
DIES_AT_FIRST_CONTACT = "the peer died|nobody listens"
# The cases that stage a fault, with what each line that they print must say. The others print nothing.
FAULTS = {
    "a_rendezvous_sender_hears_the_handlers_verdict": "which has no handler",
    "a_port_is_busy_while_it_is_listened_on_and_unreachable_after": "unreachable",
    "a_death_fails_a_connection": "the peer died",
    "a_death_fails_every_endpoint_to_that_worker": "the peer died",
    "an_error_handler_may_close_an_endpoint_that_never_sent": DIES_AT_FIRST_CONTACT,
    "rights_and_bounds_are_enforced": "lost one write",
    "a_put_to_a_dead_peers_memory_fails": DIES_AT_FIRST_CONTACT,
    "a_flush_reports_a_failure_once_unless_its_request_did": "lost one write|a request that was freed",
    "a_close_fails_when_nobody_receives_what_it_holds": "posted no receive",
}


def cases_in(*files):
    texts = [(HERE / f"cases/{file}.c").read_text() for file in files]
    return [name for text in texts for name in re.findall(r"^CASE\((\w+)\)", text, re.M)]


@pytest.fixture
def run(sandbox):
    program = compile_c(*SOURCES, libs=["ucp"], name="cases")
    return lambda case, **settings: sandbox.run(program, env={"CASE": case, **settings})


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "case",
    cases_in("requests", "tags", "active", "streams", "connections", "rma", "waiting", "queries", "delivery", "busy"),
)
def test_feature(run, case, path):
    result = run(case, SELVEDGE_TRANSPORTS=PATHS[path], **(FORKS if "forked" in case else {}))
    lines = result.stderr.splitlines()
    assert result.stdout == ""
    assert bool(lines) == (case in FAULTS), lines
    assert all(re.match(rf"selvedge\[.+:\d+\] .*({FAULTS[case]})", line) for line in lines), lines


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("zero_copy", ["1k", "64k", "inf"])
@pytest.mark.parametrize("rendezvous", ["64k", "512k"])
def test_active_messages_resume_at_any_thresholds(run, path, zero_copy, rendezvous):
    run(
        "a_burst_that_runs_out_of_room_resumes_and_completes_once",
        UCX_ZCOPY_THRESH=zero_copy,
        UCX_RNDV_THRESH=rendezvous,
        SELVEDGE_FRAGMENT_SIZE="8k",
        SELVEDGE_TRANSPORTS=PATHS[path],
    )


@pytest.mark.parametrize("case", cases_in("bad_input"))
def test_bad_input_logs_one_line_with_its_cause(run, case):
    result = run(case, UCX_LOG_LEVEL="warn")
    causes, lines = result.stdout.splitlines(), result.stderr.splitlines()
    assert causes
    for cause, line in zip(causes, lines, strict=True):
        assert cause in line


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("kind", ["cuda", "ze", "rocm"])
@pytest.mark.parametrize("case", cases_in("devices"))
def test_memory_types_on_fake_drivers(run, case, kind, path):
    driver = {"cuda": "libcuda.so.1", "ze": "libze_loader.so.1", "rocm": "libhsa-runtime64.so.1"}[kind]
    fake = ROOT / "target/fakes" / driver
    assert fake.exists(), "run `make fakes`"
    run(case, MEMORY_TYPE=kind, LD_PRELOAD=fake, SELVEDGE_TRANSPORTS=PATHS[path])


@pytest.mark.parametrize(
    "settings, transport",
    [
        ({}, "shm"),
        ({"UCX_TLS": "tcp,self"}, "tcp"),
        ({"UCX_TLS": "^sm"}, "tcp"),
        ({"UCX_TLS": "tcp", "SELVEDGE_TRANSPORTS": "shm"}, "shm"),
    ],
)
def test_ucx_tls_chooses_the_path_unless_ours_is_set(run, settings, transport):
    assert run("print_the_transport", **settings).stdout.split() == [transport] * 2


@pytest.mark.parametrize("path, linked", [("shm", [0.2e-6, 1 / 11]), ("tcp", [6e-6, 1 / 3])])
@pytest.mark.parametrize("megabits, seconds", [(1000, 8), (400_000, 1 / 3), (-1, 1 / 3)])
def test_an_estimate_follows_the_path_and_the_speed_of_the_link(sandbox, run, path, linked, megabits, seconds):
    interface = "/sys/class/net/eth0"
    sandbox.shell(f"mount -t tmpfs net /sys/class/net; mkdir {interface}; echo {megabits} > {interface}/speed")
    estimates = run("print_the_estimates", SELVEDGE_TRANSPORTS=PATHS[path]).stdout.split()
    assert list(map(float, estimates)) == pytest.approx([6e-6, seconds, *linked], rel=0.001)


def test_other_ucx_settings_are_logged_as_unused(run):
    result = run("print_the_transport", UCX_LOG_LEVEL="info", UCX_RC_TX_QUEUE_LEN=3, UCX_RNDV_THRESH="soon")
    assert "unused settings: UCX_RC_TX_QUEUE_LEN\n" in result.stderr
    assert 'UCX_RNDV_THRESH="soon" is not valid' in result.stderr


@pytest.mark.parametrize("path, mapped", [("shm", 2), ("tcp", 0)])
@pytest.mark.unsanitized("it runs a program that is not built with the sanitizer")
def test_openshmem(sandbox, path, mapped):
    program = compile_c(HERE / "openshmem.c", libs=["oshmem", "mpi"], flags=["-O2"])
    launcher = LAUNCHERS["openmpi-ucp"]
    settings = {"SELVEDGE_TRANSPORTS": PATHS[path], "OMPI_MCA_sshmem": "ucx", "SHMEM_SYMMETRIC_SIZE": "16M"}
    oshrun = [OPENMPI / "bin/oshrun", *launcher.mpiexec()[1:]]
    result = sandbox.run(*oshrun, "-n", 3, program, env=launcher.environment() | settings)
    assert result.stdout == f"mapped {mapped}\n"


def test_both_libraries_share_a_process(sandbox):
    face = ROOT / "tests/harness/face"
    program = compile_c(HERE / "both_faces.c", face / "fabric.c", libs=["ucp", "fabric"], flags=[f"-I{face}"])
    assert sandbox.run(program).stdout == "ucp fabric\n"
