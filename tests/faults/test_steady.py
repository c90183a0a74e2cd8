"""A steady small ping-pong costs no allocation and, on shm, no system call on the calling thread.

The first batch warms up, and one in which the process lost its core for long hands over to the service thread and back.
So these tests ask for one clean batch, which is long enough to span every ring and credit cycle several times.
"""

import re

import pytest

from harness import compile_on_face

from .cast import HERE
from .marks import shm_only


@pytest.mark.unsanitized("it counts in an allocator of its own")
def test_it_allocates_nothing(cast):
    # On TCP, a batch this long also spans the housekeeping that a poll does ten times a second.
    result = cast.sandbox.run(compile_on_face(cast.face, HERE / "steady.c"), 3, 15000, env=cast.env)
    allocations = [int(line) for line in result.stdout.split()]
    assert len(allocations) == 3 and min(allocations) == 0


@shm_only
@pytest.mark.unsanitized("it counts in an allocator of its own")
def test_it_makes_no_system_call_but_an_idle_yield(cast):
    cast.sandbox.run("strace", "-o", "calls", compile_on_face(cast.face, HERE / "steady.c"), 30, 3000, env=cast.env)
    calls = " ".join(re.findall(r"^(\w+)\(", (cast.sandbox.folder / "calls").read_text(), re.M))
    batches = [set(batch.split()) - {"sched_yield"} for batch in calls.split("getppid")[1::2]]
    assert len(batches) == 30 and set() in batches
