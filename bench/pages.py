"""Races NIXL on Selvedge against NIXL on the UCX that its wheel holds."""

from harness import staged
from harness.paths import CACHE
from harness.sandbox import Word

from .running import PEER_PATIENCE, PROGRAMS, Options, Sample, samples_in, sandbox, with_distance
from .table import Table, race


def pages(options: Options) -> list[Table]:
    """reads and writes of 4,096 scattered pages under NIXL"""

    def run(*under: Word) -> list[Sample]:
        command = [*under, CACHE / "wheels/bin/python", PROGRAMS / "pages.py"]
        env = {"LD_LIBRARY_PATH": "", "OPENBLAS_NUM_THREADS": 1, **options.ours()}
        if options.path == "tcp":
            env["UCX_TLS"] = "tcp"
        with sandbox() as box:
            (box.remote if options.path == "tcp" else box).spawn(*command, "target", env=env)
            return samples_in(box.run(*command, "initiator", env=env, timeout=10 * PEER_PATIENCE).stdout)

    field = {"UCX": with_distance(run), "Selvedge": with_distance(lambda: run(staged("tool"), "run", "--"))}
    return race(f"Pages under NIXL, {options.path}", field, {"Selvedge": ["UCX"]}, options.rounds)
