"""`selvedge run` and `selvedge env` among the settings and habits of a site."""

import json
from pathlib import Path

import pytest

from harness import LAUNCHERS, compile_c, staged

from .support import BARE, RING, login

OPEN_MPI, MPICH = LAUNCHERS["openmpi-ucp"], LAUNCHERS["mpich"]
NEEDS = Path(__file__).with_name("needs.c")


def ring(mpi, *options):
    return [*mpi.mpiexec(), *options, "-n", 2, mpi.compile(RING)]


def across(sandbox, slots=1):
    hosts = f"{sandbox.address}:1,{sandbox.remote.address}:{slots}"
    return ["--prtemca", "plm_ssh_agent", login(sandbox), "--prtemca", "prte_if_include", "eth0", "--host", hosts]


def run(sandbox, *command, options=("--strict",), check=True, **env):
    return sandbox.run(
        staged("tool"), "run", "--stats", "--json", *options, "--", *command, env=BARE | env, check=check
    )


def ranks_on_selvedge(result):
    return json.loads(result.stderr.splitlines()[-1])["processes"]


@pytest.mark.parametrize("wrapper", [["nice", "-n", 1], ["sh", "-c", 'exec "$0" -x HOME "$@"'], "script"])
def test_remote_ranks_get_selvedge_and_its_settings_through_a_wrapper(sandbox, wrapper):
    job = ring(OPEN_MPI, *across(sandbox))
    if wrapper == "script":
        (sandbox.folder / "job.sh").write_text(" ".join(map(str, job)))
        wrapper, job = ["sh"], ["job.sh"]
    result = run(sandbox, *wrapper, *job, SELVEDGE_STATS="on")
    assert ranks_on_selvedge(result) == 2 and result.stderr.count(": tcp: 1 peers") == 2


def test_a_child_that_is_spawned_on_another_host_has_selvedge(sandbox):
    job = [*OPEN_MPI.mpiexec(), *across(sandbox), "-n", 1, OPEN_MPI.compile(NEEDS), sandbox.remote.address]
    # Whatever the transport, Open MPI 5.0's launcher misreads a buffer as it connects the two, and may crash.
    run(sandbox, *job, check=False)
    assert str(staged("ucp")) in (sandbox.folder / "child").read_text()


@pytest.mark.parametrize(
    ("mpi", "options"),
    [
        (OPEN_MPI, ["-x", "LD_PRELOAD=libresolv.so.2"]),
        (MPICH, ["-genv", "LD_PRELOAD", "libresolv.so.2"]),
        (MPICH, ["-genvnone", "-genv", "LD_PRELOAD", "libresolv.so.2"]),
    ],
)
def test_the_users_preload_stands_beside_ours(sandbox, mpi, options):
    maps = run(sandbox, *mpi.mpiexec(), *options, "-n", 1, "/bin/cat", "/proc/self/maps", options=[]).stdout
    assert "libresolv" in maps and f"{staged(mpi.face).parent}/" in maps


def test_a_program_with_address_sanitizer_runs(sandbox):
    program = compile_c(RING, libs=["mpi"], flags=["-fsanitize=address"], packages=MPICH.packages)
    assert ranks_on_selvedge(run(sandbox, *MPICH.mpiexec(), "-n", 2, program, ASAN_OPTIONS="detect_leaks=0")) == 2


@pytest.mark.parametrize(
    ("mpi", "env"),
    [
        (OPEN_MPI, {"OMPI_MCA_pml": "^ucx", "FI_PROVIDER": "verbs", "OMPI_MCA_mtl_ofi_provider_include": "verbs"}),
        (OPEN_MPI, {"OMPI_MCA_pml": "ob1,ucx", "OMPI_MCA_btl": "^openib", "OMPI_MCA_opal_common_ucx_tls": "rc_verbs"}),
        (MPICH, {"FI_PROVIDER": "psm3", "TMPDIR": "/nonexistent"}),
        (MPICH, {"MPIR_CVAR_CH4_NETMOD": "ucx"}),
    ],
)
def test_a_sites_settings_choose_the_face(sandbox, mpi, env):
    assert ranks_on_selvedge(run(sandbox, *ring(mpi), **env)) == 2


def test_another_mpi_on_the_path_misleads_nobody(sandbox):
    (sandbox.folder / "bin").mkdir()
    liar = sandbox.folder / "bin/ompi_info"
    liar.write_text("#!/bin/sh\necho mca:pml:ob1:\n")
    liar.chmod(0o755)
    plan = run(sandbox, *ring(OPEN_MPI), options=["--dry-run"], PATH=f"{liar.parent}:/usr/bin:/bin")
    assert json.loads(plan.stdout)["environment"]["OMPI_MCA_pml"] == "ucx"


@pytest.mark.parametrize(
    ("options", "env", "reason"),
    [
        ([], {"OMPI_MCA_pml": "ob1"}, "pml=ob1"),
        (["--mca", "pml", "ob1"], {}, "pml=ob1"),
        (["--with-ft", "ulfm"], {}, "ULFM"),
    ],
)
def test_a_job_that_cannot_use_selvedge_runs_without_unless_strict(sandbox, options, env, reason):
    result = run(sandbox, *ring(OPEN_MPI, *options), options=[], **env)
    assert "has 2 ranks" in result.stdout and reason in result.stderr
    result = run(sandbox, *ring(OPEN_MPI, *options), check=False, **env)
    assert result.returncode == 2 and "has 2 ranks" not in result.stdout and reason in result.stdout + result.stderr


def test_a_script_that_chooses_another_layer_runs_and_strict_fails_it(sandbox):
    script = ["sh", "-c", " ".join(map(str, ring(OPEN_MPI, "--mca", "pml", "ob1")))]
    assert "has 2 ranks" in run(sandbox, *script, options=["--face", "ucp"]).stdout
    result = run(sandbox, *script, options=["--face", "ucp", "--strict"], check=False)
    assert result.returncode != 0 and "never used Selvedge, and SELVEDGE_STRICT is on" in result.stderr
    assert run(sandbox, "true", check=False).returncode == 1


def test_sessions_get_the_face_that_has_them(sandbox):
    job = [
        *OPEN_MPI.mpiexec(),
        "-n",
        2,
        compile_c(NEEDS, libs=["mpi"], flags=["-DSESSIONS"], packages=OPEN_MPI.packages),
    ]
    assert run(sandbox, *job).stdout.count("the sum is 2") == 2
    result = run(sandbox, *job, options=["--face", "ucp"], check=False)
    assert result.returncode == 2 and "no sessions over UCX" in result.stdout + result.stderr


@pytest.mark.parametrize("mpi", [OPEN_MPI, MPICH])
def test_env_does_what_run_does(sandbox, mpi):
    job = " ".join(map(str, ring(mpi, *(across(sandbox) if mpi is OPEN_MPI else []))))
    env = BARE | {"PATH": f"{mpi.packages}/bin:/usr/sbin:/usr/bin:/bin", "SELVEDGE_STATS": "on", "SELVEDGE_KEY": "hush"}
    assert (
        sandbox.run("sh", "-c", f'eval "$({staged("tool")} env)"; {job}', env=env).stderr.count(": 1 peers, sent") >= 2
    )
    for language in ["sh", "csh", "fish", "tcl", "lua"]:
        text = sandbox.run(staged("tool"), "env", "--format", language, env=env).stdout
        assert str(staged(mpi.face)) in text and "hush" not in text
