"""Races without MPI, between ways to call Selvedge itself."""

from harness.sandbox import Word

from .running import Entry, Options, floor, program
from .table import Table, race


def from_c(options: Options, threading: str) -> Entry:
    counts: list[Word] = [400_000, "alone"] if options.path == "shm" else [20_000]
    return Entry([program("native", "fabric"), threading, *counts], options.ours())


def threading(options: Options) -> Table:
    """FI_THREAD_SAFE with one thread, against FI_THREAD_DOMAIN"""
    field = {"floor": floor(options), "DOMAIN": from_c(options, "domain"), "SAFE": from_c(options, "safe")}
    return race(f"Threading models, {options.path}", field, {"SAFE": ["DOMAIN"]}, options.rounds)
