"""NIXL and UCXX, as their wheels come, under `selvedge run` with no setting."""

import json
from pathlib import Path

import pytest

from gpu.drivers import fakes, total_counts
from harness import compile_c, staged
from harness.paths import CACHE

HERE = Path(__file__).parent
PYTHON = CACHE / "wheels/bin/python"

on_each_path = pytest.mark.parametrize("path", ["shm", "tcp"])


def start(host, program, *arguments, libraries="", **settings):
    assert PYTHON.exists(), "run `make test-programs`, which installs the wheels"
    run = [staged("tool"), "run", "--stats", "--json", "--"]
    settings |= {"LD_LIBRARY_PATH": libraries, "OPENBLAS_NUM_THREADS": 1}
    return host.spawn(*run, PYTHON, HERE / program, *arguments, env=settings)


def received_by_path(*processes):
    """Waits for their end. The wheels hold a UCX of their own, so only our counters show that it was not used."""
    totals = {}
    for process in processes:
        for path, traffic in json.loads(process.wait().stderr.splitlines()[-1])["paths"].items():
            totals[path] = totals.get(path, 0) + traffic["bytes_received"]
    return totals


def cuda_without_a_gpu(folder):
    folder.mkdir()
    for name in ["libcuda.so.1", "libcudart.so.12"]:
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{name},--default-symver"]
        (folder / name).symlink_to(compile_c(HERE / "no_gpu.c", flags=flags, name=name))
    return folder


@on_each_path
@pytest.mark.parametrize("backend", ["UCX", "LIBFABRIC"])
def test_nixl_reads_and_writes_scattered_pages(sandbox, path, backend):
    libraries = cuda_without_a_gpu(sandbox.folder / "cuda") if backend == "LIBFABRIC" else ""
    hosts = {"target": sandbox, "initiator": sandbox.remote if path == "tcp" else sandbox}
    agents = [start(host, "nixl_pages.py", backend, "DRAM", role, libraries=libraries) for role, host in hosts.items()]
    for agent in reversed(agents):
        agent.expect("^the pages are right$")
    assert received_by_path(*agents)[path] >= 3 << 20


def test_nixl_moves_device_pages_with_no_staged_copy(sandbox):
    settings = {"libraries": fakes(), "FAKE_GPU_COUNTS": sandbox.folder / "counts"}
    agents = [start(sandbox, "nixl_pages.py", "UCX", "VRAM", role, **settings) for role in ("target", "initiator")]
    for agent in reversed(agents):
        agent.expect("^the pages are right$")
    assert received_by_path(*agents)["shm"] < 1 << 20
    steps = total_counts(sandbox.folder / "counts")
    assert (steps["start"], steps["direct"], steps["pin"]) == (2 * 4096, 2 * 4096, 0)
    assert steps["in_flight"] >= 2 * 200


@on_each_path
def test_ucxx_exchanges_messages(sandbox, path):
    far = sandbox.remote if path == "tcp" else sandbox
    server = start(sandbox, "ucxx_echo.py")
    server.expect("^listening$")
    client = start(far, "ucxx_echo.py", sandbox.address)
    for end in (client, server):
        end.expect("^the messages are right$")
    assert received_by_path(client, server)[path] >= 18 << 20
