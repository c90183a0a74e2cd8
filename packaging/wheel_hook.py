"""Puts the tool and the libraries into the wheel: those under $WHEEL_FROM, or else a fresh build."""

import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FILES = ["bin/selvedge", "lib/libfabric.so.1", "lib/libucp.so.0", "lib/libfabric/libselvedge-fi.so"]


class Hook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        prefix = Path(os.environ.get("WHEEL_FROM") or Path(self.root) / "target/wheel")
        if "WHEEL_FROM" not in os.environ:
            subprocess.run(["make", "-C", self.root, "install", f"PREFIX={prefix}", "DESTDIR="], check=True)
        files = {prefix / name: f"selvedge/{name}" for name in FILES}
        glibc = max(int(minor) for file in files for minor in re.findall(rb"GLIBC_2\.(\d+)\b", file.read_bytes()))
        build_data["force_include"] |= {str(file): name for file, name in files.items()}
        build_data |= {"pure_python": False, "tag": f"py3-none-manylinux_2_{glibc}_{platform.machine()}"}
