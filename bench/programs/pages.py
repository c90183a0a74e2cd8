"""One NIXL agent of a race: `pages.py target|initiator`. The two leave their metadata in the working folder.

The initiator reads and writes scattered pages, checks that the target holds what it wrote, and prints each rate.
"""

import os
import pickle
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import nixl_cu12
import numpy

PAGES, SIZES_KIB, ROUNDS = 4096, (4, 12, 16, 64), 7
role = sys.argv[1]
other = "target" if role == "initiator" else "initiator"


def scattered(base: int, size: int, seed: int) -> Any:
    slots = 2 * numpy.random.default_rng(seed).permutation(PAGES)
    return agent.get_xfer_descs([(base + int(slot) * size, size, 0) for slot in slots], "DRAM")


def rate(operation: str, size: int) -> float:
    handle = agent.initialize_xfer(operation, scattered(pool.ctypes.data, size, 1), scattered(far, size, 2), other)
    times = []
    for _ in range(ROUNDS):
        start, state = time.perf_counter(), agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        assert state == "DONE", state
        times.append(time.perf_counter() - start)
    handle.release()
    return PAGES * size / median(times) / 1e9


def race(kib: int) -> None:
    pages = pool[: 2 * PAGES * kib << 10].reshape(-1, kib << 10)[::2]
    marks = numpy.random.default_rng(kib).integers(1, 256, (PAGES, 1), numpy.uint8)
    pages[:] = marks
    print(f"bandwidth-write-{kib}KiB {rate('WRITE', kib << 10):.3f}", flush=True)
    pages[:] = 0
    print(f"bandwidth-read-{kib}KiB {rate('READ', kib << 10):.3f}", flush=True)
    assert (pages == marks).all()


agent = nixl_cu12.nixl_agent(role, nixl_cu12.nixl_agent_config(True, backends=["UCX"]))
pool = numpy.ones(2 * PAGES * max(SIZES_KIB) << 10, numpy.uint8)
agent.register_memory([(pool.ctypes.data, pool.size, 0, "")], "DRAM")
Path(f"{role}.new").write_bytes(pickle.dumps((agent.get_agent_metadata(), pool.ctypes.data)))
os.rename(f"{role}.new", role)
while not Path(other).exists():
    time.sleep(0.01)
metadata, far = pickle.loads(Path(other).read_bytes())
agent.add_remote_agent(metadata)

if role == "initiator":
    for kib in SIZES_KIB:
        race(kib)
    os._exit(0)  # NIXL on its own UCX can crash while the interpreter ends
else:
    sys.stdin.read()
