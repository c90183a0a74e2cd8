"""The tool on device memory: on the fakes, or with SELVEDGE_TEST_GPU=real on this machine's GPUs."""

import json
import os

import pytest

from harness import staged

from .drivers import KINDS, PATHS, WAYS, can_share, on_fakes, total_counts

REAL = os.environ.get("SELVEDGE_TEST_GPU") == "real"
NO_SUCH_DEVICE = 2
only_on_fakes = pytest.mark.skipif(REAL, reason="needs the fake drivers")


def run_suite(sandbox, env, *options):
    command = [staged("tool"), "test", "--exit-early", "--json", "--timeout", "60s", *options]
    result = sandbox.run(*command, env=env, timeout=600, check=False)
    if REAL and result.returncode == NO_SUCH_DEVICE:
        pytest.skip(result.stderr.strip())
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    report = json.loads(result.stdout)
    assert report["path"] == env["SELVEDGE_TRANSPORTS"]
    return report


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_whole_suite(sandbox, tmp_path, kind, way, path):
    counts = tmp_path / "counts"
    real = {"SELVEDGE_TRANSPORTS": path, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    env = real if REAL else {**on_fakes(kind, path), "FAKE_GPU_COUNTS": counts}
    report = run_suite(sandbox, env, "--memory", kind, "--way", way)
    assert report["passed"] == len(sandbox.run(staged("tool"), "test", "--exit-early", "--list").stdout.split())
    if not REAL:
        steps = total_counts(counts)
        assert steps["copy"] > report["passed"]
        assert (steps["open"] > 0) == (path == "shm" and way != "h2d" and can_share(sandbox, kind))


@only_on_fakes
@pytest.mark.parametrize("devices", ["2,3", "1,2"])
def test_level_zeros_second_driver(sandbox, devices):
    options = ["--memory", "ze", "--way", "xd2d", "--devices", devices, "--only", "default/tagged,default/atomic"]
    assert run_suite(sandbox, on_fakes("ze"), *options)["passed"] > 0


@only_on_fakes
def test_host_memory_opens_no_device(sandbox, tmp_path):
    run_suite(sandbox, {**on_fakes("cuda"), "FAKE_GPU_COUNTS": tmp_path / "counts"}, "--only", "default/tagged")
    assert not (tmp_path / "counts").exists(), "a driver was loaded"


@only_on_fakes
def test_info_lists_devices_or_says_why_there_are_none(sandbox):
    listed = sandbox.run(staged("tool"), "info", env={**on_fakes("cuda"), "FAKE_GPU_FAIL": "hsa_init"}).stdout
    for text in ["Fake CUDA device 1", "Fake Level Zero device 0 of driver 1", "hsa_init failed"]:
        assert text in listed
