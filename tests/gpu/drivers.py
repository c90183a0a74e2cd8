"""The drivers, fake and real, the programs that run on them, and what this machine lets them do."""

import functools
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from harness import PREFIX, ROOT, Host, compile_c

FOLDER = Path(__file__).parent
REAL = os.environ.get("SELVEDGE_TEST_GPU") == "real"
KINDS = ["cuda", "ze", "rocm"]
WAYS = ["h2d", "d2d", "xd2d"]
PATHS = ["shm", "tcp"]

# A child takes one of its parent's descriptors, as the receiver of a Level Zero handle does.
TAKE_DESCRIPTOR = """
import ctypes, os
if os.fork():
    os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
PIDFD_GETFD = 438
os._exit(ctypes.CDLL(None).syscall(PIDFD_GETFD, os.pidfd_open(os.getppid()), 1, 0) < 0)
"""


def cases(program: str) -> list[str]:
    return re.findall(r"^CASE\((\w+)\)", (FOLDER / f"{program}.c").read_text(), re.M)


def with_libfabric(program: str) -> Path:
    return compile_c(FOLDER / f"{program}.c", FOLDER.parent / "libfabric/support.c", libs=["fabric"])


@functools.cache
def fakes() -> Path:
    subprocess.run(["make", "--silent", "--directory", ROOT, "fakes"], check=True)
    return ROOT / "target/fakes"


def on_fakes(kind: str, path: str = "shm") -> dict[str, str]:
    return {"LD_LIBRARY_PATH": f"{PREFIX}/lib:{fakes()}", "GPU_KIND": kind, "SELVEDGE_TRANSPORTS": path}


def on_real_gpus(path: str = "shm") -> dict[str, str]:
    libraries = filter(None, [f"{PREFIX}/lib", os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": ":".join(libraries), "SELVEDGE_TRANSPORTS": path}


def can_share(host: Host, kind: str) -> bool:
    """Whether local processes can open each other's handles."""
    return kind != "ze" or host.run(sys.executable, "-c", TAKE_DESCRIPTOR, check=False).returncode == 0


def total_counts(file: Path) -> Counter[str]:
    """The steps of all the processes that had `file` as their FAKE_GPU_COUNTS."""
    return sum((Counter(json.loads(line)) for line in file.read_text().splitlines()), Counter())
