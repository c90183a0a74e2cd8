"""The tool on device memory: on the fakes, or with SELVEDGE_TEST_GPU=real on this machine's GPUs."""

import json
import re

import pytest

from harness import staged

from .drivers import KINDS, PATHS, REAL, WAYS, can_share, on_fakes, on_real_gpus, total_counts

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
    env = on_real_gpus(path) if REAL else {**on_fakes(kind, path), "FAKE_GPU_COUNTS": counts}
    report = run_suite(sandbox, env, "--memory", kind, "--way", way)
    assert report["passed"] == len(sandbox.run(staged("tool"), "test", "--exit-early", "--list").stdout.split())
    if not REAL:
        steps = total_counts(counts)
        assert steps["copy"] > report["passed"]
        if path == "tcp" or way == "h2d":
            assert steps["open"] == 0
        elif can_share(sandbox, kind):
            assert steps["open"] > 0


if REAL:

    def test_this_machine_has_a_gpu(sandbox):
        listed = sandbox.run(staged("tool"), "info", env=on_real_gpus()).stdout
        assert re.search(rf"^ +({'|'.join(KINDS)}) +yes", listed, re.M), listed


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


@only_on_fakes
@pytest.mark.parametrize("kind", KINDS)
def test_perf(sandbox, tmp_path, kind):
    env = {**on_fakes(kind), "FAKE_GPU_COUNTS": tmp_path / "counts"}
    brief = ["--transport", "shm", "--sizes", "8,1M", "--time", "10ms", "--warmup", "1ms", "--no-pin", "--json"]
    command = [staged("tool"), "perf", "--op", "tagged,write,read", "--memory", kind, "--way", "xd2d", *brief]
    assert len(json.loads(sandbox.run(*command, env=env).stdout)["results"]) == 6
    assert total_counts(tmp_path / "counts")["copy"] > 0


@only_on_fakes
@pytest.mark.parametrize("kind", KINDS)
def test_stress_with_kills(sandbox, soak, kind):
    if not soak:
        pytest.skip("runs under --soak")
    sandbox.run(staged("tool"), "stress", "--memory", kind, "--way", "xd2d", "--stall", "30s", env=on_fakes(kind))
