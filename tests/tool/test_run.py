"""`selvedge run` and `selvedge inspect`, on real MPI programs."""

import json
import shutil
import signal

import pytest

from harness import LAUNCHERS, PREFIX, ROOT, compile_on_face, staged, upstream, wait_until

from .support import BARE, RING, document, login

JOBS = {
    "openmpi": ("openmpi-ucp", [], "libucp.so.0"),
    "openmpi-fabric": ("openmpi-fabric", ["--face", "fabric"], "libfabric.so.1"),
    "mpich": ("mpich", [], "libfabric.so.1"),
}


def statistics(result):
    return json.loads(result.stderr.splitlines()[-1])


@pytest.mark.parametrize("job", JOBS)
def test_a_job_on_two_hosts_runs_on_selvedge(sandbox, tool, job):
    name, face, library = JOBS[job]
    mpi = LAUNCHERS[name]
    agent = login(sandbox)
    hosts = f"{sandbox.address}:2,{sandbox.remote.address}:2"
    if job == "mpich":
        placing = ["-launcher", "ssh", "-launcher-exec", agent, "-iface", "eth0", "-hosts", hosts]
    else:
        placing = ["--prtemca", "plm_ssh_agent", agent, "--prtemca", "prte_if_include", "eth0", "--host", hosts]
    command = [*face, "--", *mpi.mpiexec(), "-n", 4, *placing, mpi.compile(RING)]

    plan = document(sandbox.run(tool, "run", "--dry-run", "--json", *command, env=BARE))
    assert plan["environment"]["LD_PRELOAD"] == str(PREFIX / "lib" / library)
    result = sandbox.run(tool, "run", "--stats", "--json", *command, env=BARE)
    assert "the ring has 4 ranks" in result.stdout
    report = statistics(result)
    assert report["processes"] == 4
    assert report["paths"]["shm"]["frames_sent"] > 0 and report["paths"]["tcp"]["frames_sent"] > 0


@pytest.mark.parametrize("job", JOBS)
def test_inspect_shows_why_a_job_is_stuck(sandbox, tool, job):
    name, face, _ = JOBS[job]
    mpi = LAUNCHERS[name]
    running = sandbox.spawn(tool, "run", *face, "--", *mpi.mpiexec(), "-n", 2, mpi.compile(RING), "deadlock", env=BARE)
    pid = running.expect(r"^rank 1 is process (\d+)")[1]

    def stuck():
        text = sandbox.run(tool, "inspect", pid, check=False).stdout
        waiting, _, unmatched = text.partition("Unmatched messages")
        return "7a9" in waiting and "5e1" in unmatched and text

    assert "shm" in wait_until(stuck, "both tags to show")
    assert document(sandbox.run(tool, "inspect", pid, "--json"))["workers"]

    wait_until(lambda: "Cycle: " in sandbox.run(tool, "inspect").stdout, "the cycle to show")
    whole = document(sandbox.run(tool, "inspect", "--json"))
    [cycle] = whole["cycles"]
    assert int(pid) in cycle and {wait["rank"] for wait in whole["waits"] if wait["waits_for"] in cycle} == {0, 1}


def test_a_program_that_never_uses_selvedge_is_pointed_out(sandbox, tool):
    assert "never used Selvedge" in sandbox.run(tool, "run", "--", "true").stderr


def test_a_program_that_ends_without_closing_has_still_used_selvedge(sandbox, tool):
    program = compile_on_face("fabric", ROOT / "tests/tool/abrupt.c")
    assert not sandbox.run(tool, "run", "--strict", "--", program).stderr


def test_status_and_signals_pass_through(sandbox, tool):
    assert sandbox.run(tool, "run", "--", "sh", "-c", "exit 7", check=False).returncode == 7
    assert sandbox.run(tool, "run", "--", "./missing", check=False).returncode == 127
    running = sandbox.spawn(tool, "run", "--", "sh", "-c", "echo ready; exec sleep 600")
    running.expect("^ready")
    running.signal(signal.SIGTERM)
    assert running.wait(check=False).returncode == 128 + signal.SIGTERM


def test_the_users_own_variables_are_kept(sandbox, tool):
    own = {"MPIR_CVAR_NOLOCAL": "0", "LD_PRELOAD": "libm.so.6"}
    printed = sandbox.run(tool, "run", "--face", "fabric", "--", "printenv", *own, env=own).stdout
    assert printed.split() == ["0", f"{staged('fabric')}:libm.so.6"]


def test_missing_or_foreign_libraries_are_never_used(sandbox, tool):
    (sandbox.folder / "bin").mkdir()
    alone = shutil.copy(tool, sandbox.folder / "bin")
    result = sandbox.run(alone, "run", "--", "true", check=False)
    assert result.returncode == 2 and f"install PARTS='fabric plugin ucp' PREFIX={sandbox.folder}" in result.stderr

    result = sandbox.run(tool, "run", "--lib", upstream("fabric").parent, "--", "true", check=False)
    assert result.returncode == 2 and "Selvedge's libfabric.so.1 is not at" in result.stderr
