"""One NIXL agent: `nixl_pages.py BACKEND DRAM|VRAM target|initiator`.

The initiator reads the target's even pages, and writes its own to the target's odd ones. The two leave their metadata
in the working folder. VRAM is the fake CUDA driver's.
"""

import ctypes
import os
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import nixl_cu12
import numpy

backend, memory, role = sys.argv[1:]
PAGES, PAGE = (128, 24 << 10) if memory == "DRAM" else (2 * 4096, 4 << 10)
other = "target" if role == "initiator" else "initiator"


def contents(owner: str) -> Any:
    return numpy.random.default_rng(list(owner.encode())).integers(0, 256, (PAGES, PAGE), numpy.uint8)


def every_second(base: int, first: int) -> Any:
    return agent.get_xfer_descs([(base + page * PAGE, PAGE, 0) for page in range(first, PAGES, 2)], memory)


def move(operation: str, first: int) -> None:
    lists = every_second(base, first), every_second(far_base, first)
    handle = agent.initialize_xfer(operation, *lists, other, operation.encode())
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    assert state == "DONE", state
    if (backend, memory) == ("UCX", "DRAM"):  # NIXL counts whole microseconds for each page
        assert agent.estimate_xfer_cost(handle)[0] > 0
    handle.release()


# Device copies in flight are counted. A thread that polls between the posts would leave that to the scheduler.
has_thread = (memory, role) != ("VRAM", "initiator")
agent = nixl_cu12.nixl_agent(role, nixl_cu12.nixl_agent_config(enable_prog_thread=has_thread, backends=[backend]))
pool = contents(role)
base = pool.ctypes.data
if memory == "VRAM":
    driver = ctypes.CDLL("libcuda.so.1")
    driver.fake_gpu_alloc.restype = ctypes.c_size_t
    driver.fake_gpu_copy.argtypes = [ctypes.c_size_t] * 3
    base = driver.fake_gpu_alloc(0, ctypes.c_size_t(pool.size))
    driver.fake_gpu_copy(base, pool.ctypes.data, pool.size)
region = agent.register_memory([(base, pool.size, 0, "")], memory)

Path(f"{role}.new").write_bytes(pickle.dumps((agent.get_agent_metadata(), base)))
os.rename(f"{role}.new", role)
while not Path(other).exists():
    time.sleep(0.01)
metadata, far_base = pickle.loads(Path(other).read_bytes())
agent.add_remote_agent(metadata)

if role == "initiator":
    move("READ", 0)
    move("WRITE", 1)
else:
    notices: list[bytes] = []
    while len(notices) < 2:
        notices += agent.get_new_notifs().get(other, [])
        time.sleep(0.001)
    assert notices == [b"READ", b"WRITE"], notices

if memory == "VRAM":
    driver.fake_gpu_copy(pool.ctypes.data, base, pool.size)
assert (pool[0::2] == contents("target")[0::2]).all()
assert (pool[1::2] == contents("initiator")[1::2]).all()
print("the pages are right", flush=True)
sys.stdin.read()  # until the other is done too
agent.remove_remote_agent(other)
agent.deregister_memory(region)
