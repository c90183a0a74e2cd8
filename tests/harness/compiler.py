"""Builds each C program once, however many tests and pytest workers ask for it."""

import fcntl
import hashlib
import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from .paths import HEADERS, INCLUDE, INCLUDES, OPENMPI, PARTS, PREFIX, ROOT, SANITIZER, staged, upstream

PROGRAMS = ROOT / "target/test-programs"
FACES = ["fabric", "ucp"]
FACE_LAYER = Path(__file__).parent / "face"
FLAGS = ["-std=gnu11", "-O1", "-g", "-Wall", "-Werror", "-pthread"]


def compile_c(
    *sources: Path, libs: Sequence[str] = (), flags: Sequence[str] = (), name: str = "", packages: Path = OPENMPI
) -> Path:
    """Compile `sources` into one program (or a library, given -shared -fPIC) and return its path.

    It is built with upstream's headers and linked to upstream's `libs`, as an existing program would be. Our
    libraries take their place at run time, through the LD_LIBRARY_PATH that a sandbox sets.
    """
    for replaced in set(libs) & set(PARTS):
        staged(replaced)  # or the program would quietly run on upstream
    includes = dict.fromkeys(INCLUDES) if packages == OPENMPI else [packages / "include"]
    command = [os.environ.get("CC", "cc"), *FLAGS, *(f"-isystem{folder}" for folder in includes), *flags]
    if SANITIZER and "-shared" not in flags:
        # The runtime is rustc's, which the staged libraries find in the program.
        command += [f"-fsanitize={SANITIZER}", f"-static-lib{SANITIZER[0]}san", f"-L{PREFIX}/runtime", "-rdynamic"]
    command += map(str, sources)
    if libs:
        command += [f"-L{packages}/lib", f"-Wl,--enable-new-dtags,--allow-shlib-undefined,-rpath,{packages}/lib"]
        command += [str(_libfabric()) if lib == "fabric" else f"-l{lib}" for lib in libs]

    digest = hashlib.sha256("\0".join(command).encode())
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
    for path in sorted(_with_local_headers(sources, folders)):
        digest.update(path.read_bytes())
    program = PROGRAMS / digest.hexdigest()[:16] / (name or sources[0].stem)
    program.parent.mkdir(parents=True, exist_ok=True)
    with open(program.parent / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            partial = program.with_name("partial")
            done = subprocess.run([*command, "-o", partial], capture_output=True, text=True, timeout=300)
            if done.returncode:
                raise RuntimeError(f"{' '.join(command)}\n{done.stderr}")
            partial.rename(program)
    return program


def compile_on_face(face: str, *sources: Path, flags: Sequence[str] = ()) -> Path:
    """Compile a program that is written against face/face.h, for "fabric" or "ucp"."""
    return compile_c(*sources, FACE_LAYER / f"{face}.c", libs=[face], flags=["-O2", f"-I{FACE_LAYER}", *flags])


def _libfabric() -> Path:
    """The library that goes with the headers, so that symbol versions and the sizes of structs agree."""
    return HEADERS / PARTS["fabric"] if INCLUDE.is_relative_to(HEADERS) else upstream("fabric")


def _with_local_headers(sources: Iterable[Path], folders: Sequence[Path]) -> set[Path]:
    found: set[Path] = set()
    waiting = list(sources)
    while waiting:
        path = waiting.pop().resolve()
        if path not in found:
            found.add(path)
            for header in re.findall(r'^\s*#\s*include "(.+)"', path.read_text(), re.M):
                waiting += [folder / header for folder in (path.parent, *folders) if (folder / header).exists()]
    return found
