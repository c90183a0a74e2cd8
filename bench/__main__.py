"""Run the benchmarks, on an otherwise idle machine with at least two cores.

A host may move the cores near to each other or far apart, so a race has a table for each distance that it has seen.
Each figure is the upper quartile of its samples' speeds. "lead" is our speed over that of the best rival in that row,
so above 1 we are ahead. "floor" is the machine with no library. Compare figures only within one table.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

from harness import ROOT

from . import native, pages, perftest, plot, scale, two_hosts, under_mpi
from .running import Options
from .table import Table

SECTIONS: dict[str, Callable[[Options], list[Table] | str]] = {
    "race": under_mpi.two_ranks,
    "mixed": under_mpi.mixed,
    "one-sided": under_mpi.one_sided,
    "crowd": under_mpi.crowd,
    "rails": two_hosts.rails,
    "cloud": two_hosts.cloud,
    "pages": pages.pages,
    "perftest": perftest.perftest,
    "threading": native.threading,
    "rust": native.rust,
    "scale": scale.scale,
}
ONLY_PATH = {"scale": "shm", "rails": "tcp", "cloud": "tcp"}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=",
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {name:12}{run.__doc__}" for name, run in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="all, unless some are named")
    parser.add_argument("--path", choices=["shm", "tcp"], help="both, unless given")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-direct-copy", action="store_true", help="run Selvedge as if the kernel denied it")
    parser.add_argument("--plots", type=Path, default=ROOT / "target/bench", help="the folder for SECTION-PATH.svg")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    settings = {"SELVEDGE_DIRECT_COPY": "off"} if args.no_direct_copy else {}
    args.plots.mkdir(parents=True, exist_ok=True)
    for name in args.sections or SECTIONS:
        for path in [ONLY_PATH[name]] if name in ONLY_PATH else [args.path] if args.path else ["shm", "tcp"]:
            result = SECTIONS[name](Options(path, args.rounds, settings))
            for part in [result] if isinstance(result, str) else result:
                print(part, end="\n\n", flush=True)
            if result and not isinstance(result, str):
                (args.plots / f"{name}-{path}.svg").write_text(plot.svg(result[0]))


main()
