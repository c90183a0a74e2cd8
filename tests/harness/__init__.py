"""Compiles C programs and runs them against the staged libraries, in namespaces that nothing outlives."""

from .compiler import FACES, compile_c, compile_on_face
from .mpi import LAUNCHERS, Launcher
from .paths import INCLUDE, MPICH, OPENMPI, PREFIX, ROOT, staged, upstream
from .process import Process, Result, wait_until
from .sandbox import Host, Sandbox, Unavailable

__all__ = [
    "FACES",
    "INCLUDE",
    "LAUNCHERS",
    "MPICH",
    "OPENMPI",
    "PREFIX",
    "ROOT",
    "Host",
    "Launcher",
    "Process",
    "Result",
    "Sandbox",
    "Unavailable",
    "compile_c",
    "compile_on_face",
    "staged",
    "upstream",
    "wait_until",
]
