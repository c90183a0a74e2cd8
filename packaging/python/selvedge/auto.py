"""Importing this puts the process on Selvedge. It must come before NIXL, UCXX or mpi4py."""

import ctypes
import json
import os
import re
import subprocess
from pathlib import Path

from . import PREFIX, TOOL


def _activate() -> None:
    loaded = re.findall(r"/\S*/lib(?:ucp|fabric)[.-]\S*", Path("/proc/self/maps").read_text(errors="replace"))
    others = [path for path in loaded if not path.startswith(f"{PREFIX}/")]
    if others:
        raise ImportError(f"import selvedge.auto first: {others[0]} is loaded already")
    for library in ("libfabric.so.1", "libucp.so.0"):
        ctypes.CDLL(str(PREFIX / "lib" / library), ctypes.RTLD_GLOBAL)
    # Only an MPI needs variables, and only a rank can be sure to have one.
    if {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"} & os.environ.keys():
        plan = subprocess.run([TOOL, "run", "--dry-run", "--json", "true"], stdout=subprocess.PIPE, check=True)
        variables = json.loads(plan.stdout)["environment"]
        os.environ.update({name: value for name, value in variables.items() if "PRELOAD" not in name})


_activate()
