"""The packages and the wheel, made from the staged build and used somewhere else."""

import gzip
import os
import re
import shutil
import sys

import pytest

from harness import LAUNCHERS, PREFIX, ROOT
from harness.paths import CACHE

from .support import RING


def test_each_package_runs_an_mpi_job_and_replaces_nothing(sandbox):
    if not all(map(shutil.which, ["dpkg-deb", "rpmbuild"])):
        pytest.skip("dpkg-deb or rpmbuild is not installed")
    tarball, rpm, deb = sandbox.run(
        ROOT / "packaging/build", PREFIX, "out", env={"TMPDIR": sandbox.folder}, timeout=300
    ).stdout.split()
    sandbox.shell(f"mkdir tar && tar -xf {tarball} -C tar --strip-components=1 && dpkg-deb --extract {deb} deb")
    sandbox.shell(f"mkdir rpm && rpm2archive - <{rpm} | tar -xz -C rpm")
    assert "libfabric" not in sandbox.run("rpm", "--query", "--provides", "--package", rpm).stdout

    mpi = LAUNCHERS["mpich"]
    for root in (sandbox.folder / "tar", sandbox.folder / "deb/usr", sandbox.folder / "rpm/usr"):
        job = [*mpi.mpiexec(), "-n", 2, mpi.compile(RING)]
        result = sandbox.run(root / "bin/selvedge", "run", "--stats", "--", *job, env={"LD_LIBRARY_PATH": ""})
        assert "the ring has 2 ranks" in result.stdout and "shm" in result.stderr
        assert b"exit\\-early" in gzip.decompress((root / "share/man/man1/selvedge.1.gz").read_bytes())
        assert "--exit-early" in (root / "share/bash-completion/completions/selvedge").read_text()

    assert [path.name for path in (sandbox.folder / "deb/usr/lib").iterdir()] == ["selvedge"]


def test_the_wheel_gives_the_command_and_one_line_for_python(sandbox):
    build = f"cd {ROOT} && WHEEL_FROM={PREFIX} {sys.executable} -m hatchling build -t wheel -d {sandbox.folder}"
    sandbox.shell(build)
    [wheel] = sandbox.folder.glob("selvedge-*-py3-none-manylinux_2_*.whl")
    sandbox.run(sys.executable, "-m", "venv", "--without-pip", "venv")
    sandbox.run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-index", wheel)
    bare, mpi = {"LD_LIBRARY_PATH": ""}, LAUNCHERS["openmpi-ucp"]
    job = [*mpi.mpiexec(), "-n", 2, mpi.compile(RING)]
    assert "has 2 ranks" in sandbox.run("venv/bin/selvedge", "run", "--strict", "--", *job, env=bare).stdout

    [nixl] = (CACHE / "wheels/lib").glob("python*/site-packages")
    line = f"import selvedge.auto, runpy; runpy.run_path('{ROOT}/tests/ai/nixl_pages.py')"
    env = bare | {"PYTHONPATH": nixl, "SELVEDGE_STATS": "on", "OPENBLAS_NUM_THREADS": 1}
    roles = ("initiator", "target")
    agents = [sandbox.spawn("venv/bin/python", "-c", line, "UCX", "DRAM", role, env=env) for role in roles]
    for agent in agents:
        agent.expect("^the pages are right$")
    assert all("shm: 1 peers" in agent.wait().stderr for agent in agents)


@pytest.mark.parametrize("face", ["fabric", "ucp"])
def test_the_guides_c_programs_build_with_pkg_config(sandbox, face):
    guide = (ROOT / "docs/guide.md").read_text()
    (sandbox.folder / f"{face}.c").write_text(re.search(rf"```c\n(/\* {face}\.c.*?)```", guide, re.S)[1])
    command = re.search(rf"^cc {face}\.c .*", guide, re.M)[0]
    places = f"PKG_CONFIG_PATH={PREFIX}/lib/pkgconfig CPATH={os.environ['SELVEDGE_TEST_INCLUDE']}"
    sandbox.shell(f"export {places}; {command} -Wall -Werror")
    assert "selvedge" in sandbox.run(f"./{face}", env={"LD_LIBRARY_PATH": ""}).stdout.lower()
