"""One NIXL agent of a race: `pages.py target|initiator [cuda]`. The two leave their metadata in the working folder.

The initiator reads and writes scattered pages, checks that the target holds what it wrote, and prints each rate.
With `cuda`, the pages are a PyTorch tensor on the first GPU.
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
role, on_gpu = sys.argv[1], sys.argv[2:] == ["cuda"]
memory = "VRAM" if on_gpu else "DRAM"
other = "target" if role == "initiator" else "initiator"


def placed(array: Any) -> Any:
    if not on_gpu:
        return array
    import torch

    return torch.from_numpy(array).cuda()


def fill(pages: Any, values: Any) -> None:
    pages[:] = values
    pages[0, 0].item()  # waits for a GPU


def scattered(base: int, size: int, seed: int) -> Any:
    slots = 2 * numpy.random.default_rng(seed).permutation(PAGES)
    return agent.get_xfer_descs([(base + int(slot) * size, size, 0) for slot in slots], memory)


def rate(operation: str, size: int) -> float:
    handle = agent.initialize_xfer(operation, scattered(near, size, 1), scattered(far, size, 2), other)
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
    marks = placed(numpy.random.default_rng(kib).integers(1, 256, (PAGES, 1), numpy.uint8))
    fill(pages, marks)
    print(f"bandwidth-write-{kib}KiB {rate('WRITE', kib << 10):.3f}", flush=True)
    fill(pages, 0)
    print(f"bandwidth-read-{kib}KiB {rate('READ', kib << 10):.3f}", flush=True)
    assert (pages == marks).all()


pool = placed(numpy.ones(2 * PAGES * max(SIZES_KIB) << 10, numpy.uint8))
near = pool.data_ptr() if on_gpu else pool.ctypes.data
agent = nixl_cu12.nixl_agent(role, nixl_cu12.nixl_agent_config(True, backends=["UCX"]))
agent.register_memory([(near, len(pool), 0, "")], memory)
Path(f"{role}.new").write_bytes(pickle.dumps((agent.get_agent_metadata(), near)))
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
