"""The functions of libucs that our libucp has, with and without UCX's own libucs in the process."""

import re
from pathlib import Path

import pytest

from harness import OPENMPI, compile_c

LIBUCS = OPENMPI / "lib/libucs.so.0"
TEXT = "50% of 2.5: Request canceled"


@pytest.fixture
def program():
    return compile_c(Path(__file__).parent / "logging.c", libs=["ucp"])


def test_alone_it_prints_a_callers_line(sandbox, program):
    assert re.fullmatch(rf"APP\[\d+\] warn: app.c:7: {TEXT}\n", sandbox.run(program).stderr)


def test_a_line_beyond_the_file_size_limit_kills_nobody(sandbox, program):
    sandbox.run("sh", "-c", 'ulimit -f 0; exec "$0" 2>"$1"', program, sandbox.folder / "log")
    assert (sandbox.folder / "log").read_text() == ""


def test_a_loaded_libucs_gets_the_line_and_has_the_same_texts(sandbox, program):
    result = sandbox.run(program, LIBUCS)
    assert (result.stdout, result.stderr) == (f"the handler got: {TEXT}\n", "")


def test_a_libucs_that_a_wheel_has_renamed_keeps_its_own_lines(sandbox, program):
    renamed = sandbox.folder / "renamed.so"
    renamed.write_bytes(LIBUCS.read_bytes().replace(b"libucs.so.0\0", b"libxyz.so.0\0"))
    (sandbox.folder / "libucm.so.0").symlink_to(OPENMPI / "lib/libucm.so.0")
    result = sandbox.run(program, renamed, "own")
    assert (result.stdout, result.stderr) == (f"the handler got: {TEXT}\n", "")
