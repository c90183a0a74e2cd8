"""Compiles C programs and runs them against the staged libraries, in namespaces that nothing outlives."""

from .compiler import compile_c
from .mpi import LAUNCHERS, Launcher
from .paths import INCLUDE, MPICH, OPENMPI, PREFIX, ROOT, staged, upstream
from .process import Process, Result, wait_until
from .sandbox import Host, Sandbox, Unavailable

__all__ = [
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
    "staged",
    "upstream",
    "wait_until",
]
