"""Races without MPI, between ways to call Selvedge itself."""

import json
from collections.abc import Callable

from harness import staged
from harness.sandbox import Word

from .running import Entry, Figures, Options, floor, program, sandbox
from .table import Table, race


def from_c(options: Options, threading: str) -> Entry:
    counts: list[Word] = [400_000, "alone"] if options.path == "shm" else [20_000]
    return Entry([program("native", "fabric"), threading, *counts], options.ours())


def threading(options: Options) -> Table:
    """FI_THREAD_SAFE with one thread, against FI_THREAD_DOMAIN"""
    field = {"floor": floor(options), "DOMAIN": from_c(options, "domain"), "SAFE": from_c(options, "safe")}
    return race(f"Threading models, {options.path}", field, {"SAFE": ["DOMAIN"]}, options.rounds)


def rust(options: Options) -> Table:
    """the Rust API, as `selvedge perf` drives it, against our libfabric interface from C"""

    def from_rust() -> Figures:
        with sandbox() as box:
            output = box.run(staged("tool"), "perf", "--json", "--sizes", 8, env=options.ours()).stdout
        (row,) = json.loads(output)["results"]
        return {"latency-8B": row["mean_us"], "rate-8B": row["messages_per_second"] / 1e6}

    field: dict[str, Callable[[], Figures]] = {"floor": floor(options), "C": from_c(options, "safe"), "Rust": from_rust}
    return race(f"Rust against C, {options.path}", field, {"Rust": ["C"]}, options.rounds)
