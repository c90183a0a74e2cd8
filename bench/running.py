"""Builds the benchmark programs and runs each in a sandbox of its own."""

import contextlib
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness import OPENMPI, Sandbox, compile_c
from harness.sandbox import Environment, Word

PROGRAMS = Path(__file__).parent / "programs"
UPSTREAM: Environment = {"LD_LIBRARY_PATH": OPENMPI / "lib"}
PEER_PATIENCE = 12.0  # seconds
Figures = dict[str, float]


@dataclass(frozen=True)
class Options:
    path: str
    rounds: int
    settings: Environment  # for Selvedge

    def ours(self) -> dict[str, Word]:
        return {"SELVEDGE_TRANSPORTS": self.path, **self.settings}


@dataclass(frozen=True)
class Entry:
    """One contender's run. `library` is the file that the program must report as loaded."""

    command: Sequence[Word]
    env: Environment = field(default_factory=dict)
    library: Path | None = None
    is_peer: bool = False
    launcher: Callable[[Sandbox], Sequence[Word]] = lambda _: []  # prepares the hosts, and leads the command

    def __call__(self) -> Figures:
        with sandbox() as box:
            process = box.spawn(*self.launcher(box), *self.command, env=self.env)
            try:
                process.wait(PEER_PATIENCE if self.is_peer else 10 * PEER_PATIENCE)
            except AssertionError as failure:
                if not self.is_peer:
                    raise
                # Only a peer may hang or fail, and it keeps the figures that it reached.
                print(f"bench: a peer's run {str(failure).splitlines()[1]}", file=sys.stderr)
            output = process.stdout
        figures = figures_in(output)
        if self.library and figures:
            loaded = re.findall(rf"^library (.*/{re.escape(self.library.name)})$", output, re.M)
            if [Path(path).resolve() for path in loaded] != [self.library.resolve()]:
                raise RuntimeError(f"wanted {self.library} alone, but the run loaded {loaded}")
        return figures


def figures_in(output: str) -> Figures:
    return {name: float(value) for name, value in re.findall(r"^([\w-]+) ([\d.e+-]+)$", output, re.M)}


@contextlib.contextmanager
def sandbox() -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory() as folder, Sandbox(Path(folder)) as box:
        yield box


def program(name: str, *libs: str, shared: bool = False) -> Path:
    flags = ["-O2", "-D_GNU_SOURCE", *(["-shared", "-fPIC"] if shared else [])]
    return compile_c(PROGRAMS / f"{name}.c", libs=libs, flags=flags)


def floor(options: Options) -> Entry:
    """The machine with no library."""
    return Entry([program("floors"), options.path])
