"""The tarball and the .deb, made from the staged build and used somewhere else."""

import gzip
import shutil

import pytest

from harness import LAUNCHERS, PREFIX, ROOT

from .support import RING


def test_both_packages_run_an_mpi_job_and_replace_nothing(sandbox):
    if not shutil.which("dpkg-deb"):
        pytest.skip("dpkg-deb is not installed")
    tarball, deb = sandbox.run(
        ROOT / "packaging/build", PREFIX, "out", env={"TMPDIR": sandbox.folder}, timeout=300
    ).stdout.split()
    sandbox.shell(f"mkdir tar && tar -xf {tarball} -C tar --strip-components=1 && dpkg-deb --extract {deb} deb")

    mpi = LAUNCHERS["mpich"]
    for root in (sandbox.folder / "tar", sandbox.folder / "deb/usr"):
        job = [*mpi.mpiexec(), "-n", 2, mpi.compile(RING)]
        result = sandbox.run(root / "bin/selvedge", "run", "--stats", "--", *job, env={"LD_LIBRARY_PATH": ""})
        assert "the ring has 2 ranks" in result.stdout and "shm" in result.stderr
        assert b"exit\\-early" in gzip.decompress((root / "share/man/man1/selvedge.1.gz").read_bytes())
        assert "--exit-early" in (root / "share/bash-completion/completions/selvedge").read_text()

    assert [path.name for path in (sandbox.folder / "deb/usr/lib").iterdir()] == ["selvedge"]
