"""UCX's own benchmark, on its own library and on ours."""

import os
import re
from functools import partial
from pathlib import Path

from harness import OPENMPI, staged, wait_until
from harness.sandbox import Environment

from .running import UPSTREAM, Options, Sample, sandbox, with_distance
from .table import Table, race

PORT = 13337
# For each case: the test, the size, and the iterations on shm and on tcp.
CASES = {
    "latency-tag-8B": ("tag_lat", 8, 200_000, 8000),
    "rate-tag-8B": ("tag_bw", 8, 1_000_000, 40_000),
    "bandwidth-tag-1MiB": ("tag_bw", 1 << 20, 1500, 400),
    "latency-am-8B": ("ucp_am_lat", 8, 200_000, 8000),
    "rate-am-8B": ("ucp_am_bw", 8, 1_000_000, 40_000),
    "bandwidth-am-1MiB": ("ucp_am_bw", 1 << 20, 1500, 400),
    "latency-put-8B": ("ucp_put_lat", 8, 200_000, 8000),
    "rate-put-8B": ("ucp_put_bw", 8, 1_000_000, 40_000),
    "bandwidth-put-1MiB": ("ucp_put_bw", 1 << 20, 1500, 400),
    "latency-get-8B": ("ucp_get", 8, 200_000, 8000),
}


def run_case(case: str, path: str, env: Environment) -> list[Sample]:
    perftest, cores = OPENMPI / "bin/ucx_perftest", sorted(os.sched_getaffinity(0))
    test, size, on_shm, on_tcp = CASES[case]
    count = on_shm if path == "shm" else on_tcp
    with sandbox() as box:
        sockets = Path(f"/proc/{box.holder.pid}/net/tcp")
        server = box.spawn(perftest, "-p", PORT, "-c", cores[0], env=env)
        wait_until(lambda: f":{PORT:04X} 00000000:0000 0A" in sockets.read_text(), "the server to listen")
        flags = f"-p {PORT} -c {cores[1]} -t {test} -s {size} -n {count} -w {count // 10}".split()
        output = box.run(perftest, *flags, "127.0.0.1", env=env).stdout
        server.wait()
    per_second = float(re.findall(r"^Final:.* (\S+)\s*$", output, re.M)[0])  # it counts one-way trips
    kinds = {"latency": 1e6 / per_second, "rate": per_second / 1e6, "bandwidth": per_second * size / 1e9}
    return [Sample(case, kinds[case.split("-")[0]])]


def run(path: str, env: Environment) -> list[Sample]:
    return [sample for case in CASES for sample in with_distance(partial(run_case, case, path, env))()]


def perftest(options: Options) -> list[Table]:
    """ucx_perftest on UCX and on Selvedge"""
    transports = "sm,self" if options.path == "shm" else "tcp,self"
    field = {
        "UCX": partial(run, options.path, {**UPSTREAM, "UCX_TLS": transports}),
        "Selvedge": partial(run, options.path, {**options.ours(), "LD_PRELOAD": staged("ucp")}),
    }
    return race(f"ucx_perftest, {options.path}", field, {"Selvedge": ["UCX"]}, options.rounds)
