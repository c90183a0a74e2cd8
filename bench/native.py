"""Races without MPI, between ways to call Selvedge itself."""

import os
import subprocess
from pathlib import Path

from harness import ROOT
from harness.sandbox import Word

from .running import Entry, Options, floor, program, with_distance
from .table import Field, Table, race

EXAMPLE = "small_messages"


def rounds_for(options: Options) -> int:
    return 400_000 if options.path == "shm" else 20_000


def from_c(options: Options, threading: str, *more: Word) -> Entry:
    return Entry([program("native", "fabric"), threading, rounds_for(options), *more], options.ours())


def threading(options: Options) -> list[Table]:
    """FI_THREAD_SAFE with one thread, against FI_THREAD_DOMAIN"""
    alone = ["alone"] if options.path == "shm" else []
    field = {name.upper(): with_distance(from_c(options, name, *alone)) for name in ("domain", "safe")}
    title = f"Threading models, {options.path}"
    return race(title, {"floor": floor(options), **field}, {"SAFE": ["DOMAIN"]}, options.rounds)


def rust(options: Options) -> list[Table]:
    """the Rust API, blocking and async, against our libfabric interface from C"""
    subprocess.run(["cargo", "build", "--quiet", "--release", "-p", "selvedge", "--example", EXAMPLE], check=True)
    example = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "release/examples" / EXAMPLE
    field: Field = {
        "floor": floor(options),
        "C": with_distance(from_c(options, "safe")),
        "Rust": with_distance(Entry([example, "blocking", rounds_for(options)], options.ours())),
        "async": with_distance(Entry([example, "async", rounds_for(options)], options.ours())),
    }
    return race(f"Rust against C, {options.path}", field, {"Rust": ["C"], "async": ["C"]}, options.rounds)
