"""A C program on NVIDIA's own driver, with SELVEDGE_TEST_GPU=real. Elsewhere it is only compiled."""

import ctypes.util

import pytest

from .drivers import PATHS, REAL, cases, on_real_gpus, with_libfabric


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("case", cases("real_cuda"))
def test_on_nvidias_driver(sandbox, case, path):
    program = with_libfabric("real_cuda")
    if not (REAL and ctypes.util.find_library("cuda")):
        pytest.skip("needs an NVIDIA GPU: run `make test-gpu` there")
    result = sandbox.run(program, case, env={**on_real_gpus(path), "GPU_KIND": "cuda", "SELVEDGE_LOG_LEVEL": "debug"})
    assert result.stdout == "passed\n"
    assert "staging a" not in result.stderr or "dies" in case, result.stderr
