"""C programs that use device memory through libfabric and UCP, on each fake driver."""

import pytest

from harness import compile_c

from .drivers import FOLDER, KINDS, PATHS, can_share, cases, on_fakes, with_libfabric


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("kind", KINDS)
def test_libfabric_operations(sandbox, kind, path):
    program = with_libfabric("operations")
    for case in cases("operations"):
        assert sandbox.run(program, case, env=on_fakes(kind, path)).stdout == "passed\n"


@pytest.mark.parametrize("kind", KINDS)
def test_sharing_between_processes(sandbox, kind):
    if not can_share(sandbox, kind):
        pytest.skip("this kernel does not let one process take another's descriptor")
    program = with_libfabric("sharing")
    for case in cases("sharing"):
        assert sandbox.run(program, case, env=on_fakes(kind)).stdout == "passed\n"


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("kind", KINDS)
def test_ucp_operations(sandbox, kind, path):
    program = compile_c(FOLDER / "ucp.c", libs=["ucp"])
    assert sandbox.run(program, env=on_fakes(kind, path)).stdout == "passed\n"
