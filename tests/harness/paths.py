"""Where our build and the upstream packages are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PREFIX = Path(os.environ.get("SELVEDGE_TEST_PREFIX", ROOT / "target/stage")).resolve()
# "address" or "thread", if the libraries under PREFIX are built with that sanitizer.
SANITIZER = os.environ.get("SELVEDGE_TEST_SANITIZER", "")
CACHE = Path(os.environ.get("SELVEDGE_TEST_CACHE", Path.home() / ".cache/selvedge"))
OPENMPI = CACHE / "openmpi"  # with upstream's libfabric and UCX
MPICH = CACHE / "mpich"
HEADERS = CACHE / "headers"  # libfabric 1.22, the newest that conda-forge ships with headers
INCLUDES = [
    Path(folder)
    for folder in os.environ.get("SELVEDGE_TEST_INCLUDE", "").split(":") + [f"{HEADERS}/include", f"{OPENMPI}/include"]
    if folder
]
INCLUDE = next(
    (folder for folder in INCLUDES if (folder / "rdma/fabric.h").exists()), HEADERS / "include"
)  # libfabric's

PARTS = {
    "fabric": "lib/libfabric.so.1",
    "plugin": "lib/libfabric/libselvedge-fi.so",
    "ucp": "lib/libucp.so.0",
    "tool": "bin/selvedge",
}


def staged(part: str) -> Path:
    """Our build of one of `PARTS`."""
    path = PREFIX / PARTS[part]
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: run `make stage`")
    return path


def upstream(part: str) -> Path:
    """The library that our "fabric" or "ucp" replaces."""
    return OPENMPI / PARTS[part]
