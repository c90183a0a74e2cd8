"""Builds the benchmark programs and runs each in a sandbox of its own."""

import contextlib
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness import OPENMPI, Sandbox, compile_c
from harness.sandbox import Environment, Word

PROGRAMS = Path(__file__).parent / "programs"
UPSTREAM: Environment = {"LD_LIBRARY_PATH": OPENMPI / "lib"}
PEER_PATIENCE = 20.0  # seconds


@dataclass(frozen=True)
class Sample:
    case: str
    figure: float
    trips: tuple[float, ...] = ()  # the microseconds that a bare cache line took just before and after, if known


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

    def __call__(self) -> list[Sample]:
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
        samples = samples_in(output)
        if self.library and samples:
            loaded = re.findall(rf"^library (.*/{re.escape(self.library.name)})$", output, re.M)
            if [Path(path).resolve() for path in loaded] != [self.library.resolve()]:
                raise RuntimeError(f"wanted {self.library} alone, but the run loaded {loaded}")
        return samples


def samples_in(output: str) -> list[Sample]:
    lines = (line.split() for line in re.findall(r"^[\w-]+(?: [\d.e+-]+)+$", output, re.M))
    return [Sample(case, float(figure), tuple(map(float, trips))) for case, figure, *trips in lines]


def with_distance(run: Callable[[], list[Sample]]) -> Callable[[], list[Sample]]:
    """For a short run that does not measure the distance between its cores."""
    probe = Entry([program("floors"), "distance"])

    def probed() -> list[Sample]:
        (before,), samples, (after,) = probe(), run(), probe()
        return [replace(sample, trips=(before.figure, after.figure)) for sample in samples]

    return probed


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
